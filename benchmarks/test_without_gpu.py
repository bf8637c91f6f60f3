"""What can be had without a GPU. None of it is the kernels' speed, and none of it is saved."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import catalogue
from harness.contest import forward_backward
from harness.op_cases import OPERANDS, OpCase, Shape, call_op
from harness.tables import table

import actfuse
from actfuse import offline
from actfuse.dispatch.candidates import candidates
from actfuse.dispatch.plans import PATHS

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


@pytest.fixture(scope="module")
def throughput(show):
    lines = []
    yield lines
    title = f"actfuse.reference on the CPU, forward + backward, {torch.get_num_threads()} threads"
    show(title, table(["case", "ms", "million hidden values/s"], lines))


@pytest.mark.benchmark(group="plain PyTorch on the CPU, not the kernels", max_time=0.2)
@pytest.mark.parametrize("case", REFERENCE_CASES, ids=lambda case: str(case.key))
def test_reference_on_cpu(benchmark, case, throughput):
    reference = call_op(actfuse.reference, case.op, case.act)
    results = benchmark(forward_backward, reference, [case.draw("cpu")])
    assert all(result.isfinite().all() for result in results)
    if benchmark.enabled:
        seconds, values = benchmark.stats["median"], CPU_SHAPE.rows * CPU_SHAPE.hidden
        throughput.append([case.key, f"{1e3 * seconds:.1f}", f"{values / seconds / 1e6:.0f}"])


def test_bytes_kept_for_backward(untimed, show):
    # This process compiles kernels, so another must interpret them.
    command = [sys.executable, "-m", "harness.kept"]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    output = untimed(subprocess.check_output, command, env=env, cwd=Path(__file__).parent)
    kept = json.loads(output)
    lines = [[case, *(f"{n:,.0f}" for n in counts.values())] for case, counts in kept.items()]
    title = f"bytes kept for backward per token: bf16, width {VIT.width}, hidden {VIT.hidden}"
    show(title, table(["case", *kept["mlp gelu"]], lines))
    assert kept["mlp gelu"]["actfuse:whole"] == 2 * VIT.width


def test_compiled_bias_act(untimed, show):
    lines = []
    for act in actfuse.list_activations():
        passes = [offline.resources(launch, 90) for launch in offline.bias_act_launches(act)[:2]]
        counts = [(f"{p.instructions_per_element:.1f}", p.registers, p.spill_bytes) for p in passes]
        lines.append([act, *counts[0], *counts[1]])
        assert all(p.count_of("LDG") for p in passes)
    columns = ["instructions per element", "registers", "spilled bytes"]
    header = ["activation", f"forward: {columns[0]}", *columns[1:], f"backward: {columns[0]}"]
    untimed(show, "bias_act in bf16, compiled for sm_90", table(header + columns[1:], lines))


def test_compiled_mlp(untimed, show):
    """Each path's first candidate, at each of the study's widths."""
    lines = []
    for shape in {shape.width: shape for shape in catalogue.STUDY}.values():
        layer = OpCase("mlp", "gelu", shape).spec
        for path in PATHS[:2]:
            forward, backward, _ = candidates(layer, 90).first_plan(path)
            launches = partial(offline.layer_launches, layer, shape.rows)
            both = launches(forward) + launches(backward, backward=True, keeps_z=path != "whole")
            for found in (offline.resources(launch, 90) for launch in both):
                if products := found.count_of("HGMMA"):
                    sizes = found.registers, found.spill_bytes, f"{found.shared_bytes:,}"
                    lines.append([shape.width, path, found.name, *sizes, products])
    header = ["width", "path", "kernel", "registers", "spilled bytes", "shared bytes", "HGMMA"]
    untimed(show, "mlp with GELU in bf16, compiled for sm_90", table(header, lines))
    assert lines
