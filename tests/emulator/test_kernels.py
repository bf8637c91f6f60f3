"""The compiled kernels, run by the emulator, against float64. Any kernel fault fails too."""

import math

import pytest
import torch
import triton
from packaging.version import Version

import actfuse
from actfuse import reference
from actfuse.accuracy import activation_errors
from actfuse.dispatch.attention import attention_candidates, example_inputs
from actfuse.dispatch.candidates import candidates
from actfuse.dispatch.examples import example_spec
from cases import DTYPES, assert_as_accurate, call_for, doubled, pooled, results, three_ways
from example_layers import (
    ATTENTION,
    LARGE_ATTENTION,
    RAGGED,
    STUDY,
    VARIANTS,
    bare,
    block,
    candidate_plans,
)
from ptx_emulator.numbers import ApproximationError, approximation_error

pytestmark = pytest.mark.emulator
slow = pytest.mark.slow
ARCHS = [80, 89, 90, 120]
WORST_CASES = [ApproximationError.HIGH, ApproximationError.LOW, ApproximationError.MIXED]


def check_layer(spec, plan, lead=(3, 47)):
    """141 rows: more than one tile, and the last one ragged."""
    op, autocast = (
        "norm_mlp" if spec.norm else "mlp",
        spec.dtype if spec.dtypes.x != spec.dtype else None,
    )
    with approximation_error(ApproximationError.MIXED):
        fused, eager, truth, names = three_ways(
            op, call_for(spec, lead, "cpu"), str(plan), autocast
        )
    if "param" in truth and not spec.per_unit:  # see `test_a_scalar_parameters_gradient`
        one_rounding_each = torch.finfo(spec.dtype).eps * (math.prod(lead) * spec.hidden) ** 0.5
        assert abs(fused["param"] - truth.pop("param")) <= max(one_rounding_each, 1e-3)
    assert_as_accurate(fused, eager, truth)
    return names


@pytest.mark.oldest_triton
@pytest.mark.parametrize("name", STUDY)
def test_the_first_candidates_for_the_study(gpu, name):
    names = check_layer(STUDY[name], candidates(STUDY[name], 90).first_plan("whole"))
    assert [counts.kernel for counts in gpu.launches] == names


def test_the_simple_path_and_layer_scale(gpu):
    names = check_layer(VARIANTS["gated rms"], "simple")
    assert {"bias_act_backward_kernel", "layer_scale_kernel"} <= set(names)


@pytest.mark.parametrize(("gpu", "name"), [(90, "odd"), (80, "gated rms")], indirect=["gpu"])
def test_awkward_layers(gpu, name):
    check_layer((RAGGED | VARIANTS)[name], "whole")


def test_a_layer_so_small_that_the_final_sums_branch_by_a_table(gpu, monkeypatch):
    texts = []
    monkeypatch.setattr(gpu, "edit_ptx", lambda text: texts.append(text) or text)
    check_layer(example_spec("norm_mlp", "prelu", 24, 75, torch.float32, scaled=True), "whole")
    assert any("brx.idx" in text for text in texts)


@slow
@pytest.mark.parametrize("name", STUDY | VARIANTS | RAGGED)
@pytest.mark.parametrize("gpu", ARCHS, indirect=True)
def test_every_candidate(gpu, name):
    spec = (STUDY | VARIANTS | RAGGED)[name]
    for plan in candidate_plans(spec, gpu.arch):
        check_layer(spec, plan)


@slow
@pytest.mark.parametrize("path", ["whole", "epilogue", "simple"])
@pytest.mark.parametrize("gpu", [80, 90], indirect=True)
def test_a_scalar_parameters_gradient(gpu, path):
    """The bound for sums holds for so small a result only over many draws."""
    calls = (call_for(block(32, "swish_beta"), (3, 47), "cpu") for _ in range(32))
    assert_as_accurate(*pooled("norm_mlp", calls, path, torch.bfloat16))


@slow
@pytest.mark.parametrize("path", ["whole", "epilogue"])
@pytest.mark.parametrize("act", actfuse.list_activations())
@pytest.mark.parametrize("gpu", ARCHS, indirect=True)
def test_every_activation_inside_the_matmul_kernels(gpu, act, path):
    spec = block(192, act, per_unit=True) if gpu.arch == 90 else bare(32, act, per_unit=True)
    assert f"{path}_backward_kernel" in check_layer(spec, path)


def check_activation(gpu, act, dtype):
    for error in WORST_CASES:
        with approximation_error(error):
            errors = activation_errors(act, dtype, "cpu")
        assert errors.in_bounds, (error, errors)
    assert {counts.kernel for counts in gpu.launches} >= {"bias_act_backward_kernel"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gelu_on_every_input_with_the_hardwares_worst_error(gpu, dtype):
    check_activation(gpu, "gelu", dtype)


@slow
@pytest.mark.parametrize("act", actfuse.list_activations())
@pytest.mark.parametrize("gpu", ARCHS, indirect=True)
def test_every_activation_on_every_input_with_the_hardwares_worst_error(gpu, act):
    for dtype in DTYPES:
        check_activation(gpu, act, dtype)


def check_attention(gpu, spec, batch=2):
    qkv, bias = example_inputs(spec, batch, "cpu")
    bias = bias if bias is None else bias.requires_grad_(spec.trains_bias)
    call = {"qkv": qkv.requires_grad_(), "heads": spec.heads, "bias": bias}
    eager, truth = (results(reference.attention, c) for c in (call, doubled(call)))
    for step in attention_candidates(spec, interpreted=False).forward[:-1]:
        gpu.launches.clear()
        with approximation_error(ApproximationError.MIXED), actfuse.force_path(f"{step} {step}"):
            assert_as_accurate(results(actfuse.attention, call), eager, truth)
        assert gpu.launches[1].kernel == "attention_backward_kernel"


@pytest.mark.oldest_triton
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(gpu, name):
    """For Swin, so many samples that a program sums the bias's gradient over several."""
    check_attention(gpu, ATTENTION[name], batch=26 if name == "swin" else 2)


@slow
@pytest.mark.parametrize("name", ATTENTION | LARGE_ATTENTION)
@pytest.mark.parametrize("gpu", ARCHS, indirect=True)
def test_attention_on_every_architecture(gpu, name):
    check_attention(gpu, (ATTENTION | LARGE_ATTENTION)[name])


def test_what_256_more_rows_of_the_vit_block_cost(gpu):
    totals = []
    for rows in (256, 512):
        gpu.launches.clear()
        results(actfuse.norm_mlp, call_for(STUDY["vit"], (4, rows // 4), "cpu"), torch.bfloat16)
        moved = sum(counts.bytes_loaded + counts.bytes_stored for counts in gpu.launches)
        totals.append((sum(counts.barriers for counts in gpu.launches), moved))
    barriers, moved = (more - fewer for fewer, more in zip(*totals, strict=True))
    assert moved <= 4.68e6
    # Triton 3.9 puts twice as many barriers into the main loops, and so misses the goal of 326.
    assert barriers <= (326 if Version(triton.__version__) < Version("3.9") else 480)
