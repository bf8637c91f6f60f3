"""What can be had without a GPU. None of it is the kernels' speed, and none of it is saved."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import catalogue, counts
from harness.comparison import forward_backward
from harness.op_cases import OPERANDS, OpCase, Shape, call_op
from harness.tables import table

import actfuse

VIT = catalogue.STUDY[0]
CPU_SHAPE = Shape(2048, VIT.width, VIT.hidden)
REFERENCE_CASES = [
    *(OpCase("bias_act", act, CPU_SHAPE, "fp32") for act in actfuse.list_activations()),
    *(OpCase(op, "gelu", CPU_SHAPE, "fp32") for op in OPERANDS if op != "bias_act"),
]


@pytest.fixture(scope="module", autouse=True)
def say_so(show):
    yield
    show(
        "no GPU", "There is no CUDA GPU: the kernels' speed was not measured, and no file written."
    )


@pytest.fixture
def untimed(benchmark):
    """`--benchmark-only` skips a test without the fixture. This one leaves no time behind."""
    benchmark.disabled = True
    return benchmark


@pytest.mark.benchmark(group="plain PyTorch on the CPU, not the kernels", max_time=0.2)
@pytest.mark.parametrize("case", REFERENCE_CASES, ids=lambda case: str(case.key))
def test_reference_on_cpu(benchmark, case):
    reference = call_op(actfuse.reference, case.op, case.act)
    results = benchmark(forward_backward, reference, [case.draw("cpu")])
    assert all(result.isfinite().all() for result in results)


def test_bytes_kept_for_backward(untimed, show):
    # This process compiles kernels, so another must interpret them.
    command = [sys.executable, "-m", "harness.kept"]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    output = untimed(subprocess.check_output, command, env=env, cwd=Path(__file__).parent)
    kept = json.loads(output)
    lines = [[case, *(f"{n:,.0f}" for n in found.values())] for case, found in kept.items()]
    title = f"bytes kept for backward per token: bf16, width {VIT.width}, hidden {VIT.hidden}"
    show(title, table(["case", *kept["mlp gelu"]], lines))
    assert kept["mlp gelu"]["actfuse:whole"] == 2 * VIT.width


def test_compiled_kernels(untimed, show):
    lines = untimed(lambda: list(counts.lines()))
    title = "counts of the bf16 kernels, compiled for sm_90. They are not speed"
    show(title, f"{table(counts.HEADER, lines)}\n\n{counts.LEGEND}")
    assert all(line[counts.HEADER.index("blocks/SM")] >= 1 for line in lines)
