"""Every op on every path against the bound for sums, on ragged shapes."""

from functools import partial

import pytest
import torch

import actfuse
from actfuse.activations import get_activation
from actfuse.arguments import checked_spec
from actfuse.dispatch.examples import OP_TENSORS, example_spec
from actfuse.dispatch.plans import PATHS, Plan
from actfuse.kernels.launch import record_launches
from actfuse.ops import routing
from actfuse.reference import evaluate
from actfuse.spec import Tensors
from cases import (
    DTYPES,
    ROUTES,
    assert_as_accurate,
    check,
    leaves,
    make,
    pooled,
    results,
    three_ways,
)
from example_layers import candidate_plans

STUDY_WIDTHS = (96, 192, 384)
BACKWARD_KERNEL = {
    "whole": "weight_grads_kernel",
    "epilogue": "epilogue_backward_kernel",
    "simple": "bias_act_backward_kernel",
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_ragged_shapes(device, op, path, dtype):
    check(op, make(op, device, dtype, lead=(5, 13), width=70, hidden=431, act="swish_beta"), path)


@pytest.mark.parametrize("path", ["whole", "epilogue"])
@pytest.mark.parametrize("act", actfuse.list_activations())
def test_every_activation_inside_the_products(device, act, path):
    names = check("mlp", make("mlp", device, torch.float16, lead=(67,), act=act), path)
    assert f"{path}_backward_kernel" in names


@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_gpu_tiles_over_several_programs(device, gpu_tiles, op, path):
    call = make(op, device, torch.bfloat16, lead=(7, 19), width=40, hidden=150, act="prelu")
    check(op, call, path)


def test_programs_that_walk_several_row_tiles(device, gpu_tiles):
    check("bias_act", make("bias_act", device, lead=(1700,), hidden=128, act="prelu"))
    check("norm_mlp", make("norm_mlp", device, lead=(3, 27), width=512, hidden=16), "simple")


def study_plans(archs, op, act="gelu", **flags):
    layers = [example_spec(op, act, w, 2 * w, torch.bfloat16, **flags) for w in STUDY_WIDTHS]
    return [
        (a.width, str(plan)) for a in layers for arch in archs for plan in candidate_plans(a, arch)
    ]


@pytest.mark.parametrize(("width", "plan"), study_plans([90, 80], "norm_mlp"))
def test_every_candidates_tiles(device, width, plan):
    shape = {"lead": (3, 47), "width": width, "hidden": 72}
    check("norm_mlp", make("norm_mlp", device, torch.float16, **shape, scaled=False), plan)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("op", "dtype", "options", "width", "plan"),
    [
        (op, dtype, options, *case)
        for op, dtype, options in [
            ("mlp", torch.bfloat16, {}),
            ("mlp", torch.float16, {"gated": True}),
            ("norm_mlp", torch.bfloat16, {"scaled": False}),
            ("norm_mlp", torch.float32, {"scaled": False}),
            ("norm_mlp", torch.float32, {"scaled": True, "act": "swish_beta"}),
        ]
        for case in study_plans([90], op, **options)
    ],
    ids=str,
)
def test_every_candidate_at_full_size(op, dtype, options, width, plan):
    """Deep pipelines only fill, and so only fail, on many tiles. fp32 is under autocast."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these tiles are for sm_90")
    call = make(op, "cuda", dtype, lead=(255, 65), width=width, hidden=2 * width, **options)
    autocast = torch.bfloat16 if dtype == torch.float32 else None
    first, *others, names = three_ways(op, call, plan, autocast)
    assert BACKWARD_KERNEL[Plan.parse(plan).backward.path] in names
    assert_as_accurate(first, *others)
    with actfuse.force_path(plan):
        again = results(getattr(actfuse, op), call, autocast)
    torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("width", "out"), [(1, 5), (16, 200), (200, 16), (385, 33)])
def test_other_widths_in_and_out(device, width, out, path):
    call = make("mlp", device, lead=(9,), width=width, hidden=33, out_width=out)
    with actfuse.force_path(path):
        check("mlp", call)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("form", ["packed", "pairs", "weight pair", "bias pair", "no bias"])
def test_gated(device, form, path):
    op = "norm_mlp" if form == "pairs" else "mlp"
    call = make(op, device, torch.bfloat16, lead=(5, 13), gated=True, act="swish_beta")
    halves = {n: tuple(h.detach().requires_grad_() for h in call[n].chunk(2)) for n in ("w1", "b1")}
    call |= {
        "packed": {},
        "pairs": halves,
        "weight pair": {"w1": halves["w1"]},
        "bias pair": {"b1": (None, halves["b1"][1])},
        "no bias": {"w1": halves["w1"], "b1": None, "b2": None},
    }[form]
    check(op, call, path)


def test_the_twins_compute_what_the_docs_say():
    c = make("norm_mlp", "cpu", torch.float64, gated=True, act="silu")
    x, F = c["x"], torch.nn.functional
    gate, up = F.linear(
        F.layer_norm(x, (24,), c["norm_weight"], c["norm_bias"]), c["w1"], c["b1"]
    ).chunk(2, -1)
    branch = F.linear(F.silu(gate) * up, c["w2"], c["b2"])
    expected = x + c["keep"][:, None, None] * c["scale"] * branch
    torch.testing.assert_close(actfuse.reference.norm_mlp(**c), expected)
    c = make("norm_mlp", "cpu", torch.float64, norm="rms", act="identity", scaled=False)
    normed = c["x"] * (c["x"].square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    z = F.linear(normed * c["norm_weight"] + c["norm_bias"], c["w1"], c["b1"])
    expected = c["x"] + c["keep"][:, None, None] * F.linear(z, c["w2"], c["b2"])
    torch.testing.assert_close(actfuse.reference.norm_mlp(**c), expected)
    c = make("linear_act", "cpu", torch.float64)
    expected = F.gelu(c["x"] @ c["weight"].T + c["bias"])
    torch.testing.assert_close(actfuse.reference.linear_act(**c), expected)


@pytest.mark.parametrize(
    ("op", "path", "dtype", "act"),
    [
        ("bias_act", "simple", torch.float32, "swish_beta"),
        ("bias_act", "simple", torch.float16, "prelu"),
        ("mlp", "whole", torch.bfloat16, "swish_beta"),
        ("mlp", "epilogue", torch.float16, "prelu"),
    ],
)
def test_scalar_gradient_pooled_over_seeds(device, op, path, dtype, act):
    def draw():
        call = make(op, device, dtype, act=act, per_unit=False)
        for name, tensor in leaves(call).items():
            tensor.requires_grad_(name == "param" or (name == "x" and path == "whole"))
        return call

    found = pooled(op, (draw() for _ in range(32)), path)
    assert_as_accurate(*({"param": way["param"]} for way in found))


def test_a_kink_under_autocast_pooled_over_seeds(device):
    """Here the error comes from the few slopes that rounding flips, so one draw is a lottery."""
    shape = {"lead": (3, 47), "width": 75, "hidden": 151}
    calls = (make("norm_mlp", device, act="prelu", **shape) for _ in range(8))
    assert_as_accurate(*pooled("norm_mlp", calls, "whole", torch.bfloat16))


@pytest.mark.parametrize("path", PATHS)
def test_small_and_zero_layer_scale(device, path):
    call = make("norm_mlp", device)
    call["scale"] = (torch.arange(24, device=device) % 2 * 1e-5).requires_grad_()
    check("norm_mlp", call, path, autocast=torch.bfloat16)


@pytest.mark.parametrize("path", PATHS)
def test_layer_norm_keeps_its_digits_far_from_zero(device, path):
    call = make("norm_mlp", device, lead=(3, 21), width=40)
    call["x"] = (call["x"].detach() + 100).requires_grad_()
    check("norm_mlp", call | {"eps": 0.0}, path, autocast=torch.float16)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("path", PATHS)
def test_a_norm_weight_of_zero(device, path, autocast):
    call = make("norm_mlp", device, lead=(5, 13))
    for zeros in (slice(None, None, 2), slice(None)):
        call["norm_weight"].detach()[zeros] = 0
        check("norm_mlp", call, path, autocast)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_rms_norm(device, path, dtype):
    call = make("norm_mlp", device, dtype, lead=(5, 13), width=72, hidden=80, norm="rms")
    call["x"] = (call["x"].detach() + 1).requires_grad_()  # a mean that it must not subtract
    check("norm_mlp", call, path)
    check("norm_mlp", call | {"norm_bias": None}, path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("norm", "residual"), [("layer", False), (None, True)])
def test_norm_and_residual_are_separate_settings(device, norm, residual, path):
    """No public op has one without the other, but the kernels and the reference do."""
    call = make("norm_mlp", device)
    names = [*OP_TENSORS["mlp"], *(["norm_weight", "norm_bias"] if norm else ["scale", "keep"])]
    call = {name: call[name] for name in names}

    def op(run, **tensors):
        settings = {"act": get_activation("gelu"), "norm": norm, "eps": 1e-5, "residual": residual}
        tensors = Tensors(**tensors)
        return run(tensors, checked_spec(tensors, False, dtype=torch.float32, **settings))

    with actfuse.force_path(path), record_launches() as launches:
        fused, eager = (results(partial(op, run), call) for run in (routing.run, evaluate))
    assert launches
    torch.testing.assert_close(fused, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("path", ["whole", "simple"])
def test_layer_norm_of_constant_rows(device, path):
    call = make("norm_mlp", device, width=96)
    call["x"] = torch.full_like(call["x"], 1000.1).requires_grad_()
    fused, eager, truth, _ = three_ways("norm_mlp", call | {"eps": 1e-6}, path)
    assert fused.pop("norm_weight").abs().max() < 1e-6  # the truth is 0: no relative error
    del truth["norm_weight"]
    assert_as_accurate(fused, eager, truth)


@pytest.mark.parametrize("plan", PATHS)
def test_padding_never_reaches_a_sum(device, plan):
    """The rows past the end see z = bias, which overflows here while no real row does."""
    call = make("mlp", device, lead=(5,), act="expm1_rational")
    with torch.no_grad():
        call["x"][:, 0], call["w1"][:, 0], call["b1"][:] = 1, -110, 110
    fused, _, truth, _ = three_ways("mlp", call, plan)
    torch.testing.assert_close(fused, truth, check_dtype=False, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_same_bits_on_every_call(device, op, path):
    call = make(op, device, torch.bfloat16, act="prelu", per_unit=False)
    with actfuse.force_path(path):
        first, second = (results(getattr(actfuse, op), call) for _ in range(2))
        with torch.no_grad():
            assert torch.equal(getattr(actfuse, op)(**call), first["y"])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
