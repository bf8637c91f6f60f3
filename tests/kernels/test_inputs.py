"""Inputs that users pass and fused ops tend to get wrong."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import actfuse
from actfuse import reference
from actfuse.dispatch.plans import PATHS
from actfuse.kernels.launch import dry_run, record_launches
from cases import OPS, ROUTES, assert_as_accurate, check, doubled, leaves, make, results


def assert_as_eager(op, path, use):
    """`use(function)` returns tensors; the kernels must run and give eager's."""
    with actfuse.force_path(path or "whole"), record_launches() as launches:
        fused = use(getattr(actfuse, op))
    assert launches
    torch.testing.assert_close(fused, use(getattr(reference, op)), rtol=1e-4, atol=1e-4)


def gradients(y, call, **options):
    return torch.autograd.grad(y, list(leaves(call).values()), **options)


@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_strides_and_a_gradient_of_stride_zero(device, op, path):
    call = make(op, device)

    def strided(tensor):
        """The same values, with a step of two in the last axis and the first two axes swapped."""
        spread = torch.stack([tensor, tensor], -1).flatten(-2)
        swapped = (
            spread.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() > 1 else spread
        )
        return swapped[..., ::2]

    def use(function):
        y = function(**{k: strided(v) if torch.is_tensor(v) else v for k, v in call.items()})
        return y, gradients(y.sum(), call)

    assert_as_eager(op, path, use)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 0], lambda x: x[0, 0], lambda x: x.flatten()[1 : 1 + 3 * 24].view(3, 1, 1, 24)],
    ids=["class token", "vector", "unaligned"],
)
def test_views_of_other_ranks(device, op, view):
    call = make(op, device, hidden=24)
    call.pop("keep", None)

    def use(function):
        y = function(**call | {"x": view(call["x"])})
        return y, gradients(y.square().sum(), call)

    assert_as_eager(op, None, use)


@pytest.mark.parametrize("path", PATHS)
def test_transposed_weights(device, path):
    call = make("mlp", device)
    call |= {w: call[w].detach().T.contiguous().T.requires_grad_() for w in ("w1", "w2")}
    check("mlp", call, path)


@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_two_backward_passes_overwrite_nothing(device, op, path):
    call = make(op, device)
    before = {name: tensor.detach().clone() for name, tensor in leaves(call).items()}

    def use(function):
        y = function(**call | {"x": call["x"].exp()})  # exp's backward reads its output
        dy, output = torch.ones_like(y), y.detach().clone()
        passes = [gradients(y, call, grad_outputs=dy, retain_graph=True) for _ in range(2)]
        assert torch.equal(y, output) and (dy == 1).all()
        return passes

    assert_as_eager(op, path, use)
    torch.testing.assert_close(leaves(call), before, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_the_output_can_be_changed_in_place(device, op):
    call = make(op, device)
    assert_as_eager(op, None, lambda f: gradients(f(**call).mul_(2).sum(), call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_autocast_with_fp32_parameters(device, op, path, dtype):
    call = make(op, device, lead=(5, 13), act="swish_beta")
    if op == "bias_act" or dtype == torch.float16:  # as the layer before would leave it
        call["x"] = call["x"].detach().to(dtype).requires_grad_()
    check(op, call, path, autocast=dtype)


def test_autocast_does_not_reach_a_backward_pass_begun_without_it(device):
    call = make("mlp", device)
    with actfuse.force_path("simple"):
        y = actfuse.mlp(**call).sum()
    expected = gradients(y, call, retain_graph=True)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(gradients(y, call), expected, rtol=0, atol=0)


def test_a_wider_bias_promotes_outside_autocast(device):
    call = make("bias_act", device)
    call["x"] = call["x"].detach().half().requires_grad_()
    assert actfuse.bias_act(**call).dtype == torch.float32
    check("bias_act", call)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("lead", [(0,), (3, 0)])
def test_no_rows(device, op, lead):
    call = make(op, device, lead=lead, width=384, hidden=384, act="prelu", per_unit=False)
    found = results(getattr(actfuse, op), call)
    assert found.pop("y").shape == (*lead, 384)
    torch.testing.assert_close(found, {k: torch.zeros_like(v) for k, v in leaves(call).items()})


@pytest.mark.parametrize(("op", "path"), ROUTES[:6])
def test_the_bias_is_added_once(device, op, path):
    x, one, eye = (t.to(device) for t in (torch.zeros(4, 300), torch.ones(300), torch.eye(300)))
    args = {"bias_act": (one,), "linear_act": (eye, one), "mlp": (eye, one, eye, one)}[op]
    with actfuse.force_path(path):
        y = getattr(actfuse, op)(x, *args, "identity")
    assert (y == (2 if op == "mlp" else 1)).all()


@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_nothing_optional(device, op, path):
    call = make(op, device)
    optional = {"bias", "b1", "b2", "norm_weight", "norm_bias", "scale", "keep"}
    check(op, call | dict.fromkeys(optional & call.keys()), path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "trained", ["x", "w1", "w2", "b1", "b2", "scale", "param", "norm_bias", "w1 w2", "x b2"]
)
def test_frozen_tensors(device, trained, path):
    call = make("norm_mlp", device, act="prelu")
    for name, tensor in leaves(call).items():
        tensor.requires_grad_(name in trained.split())
    check("norm_mlp", call, path)


@pytest.mark.parametrize(
    ("path", "trained", "products"),
    [("whole", "x", 0), ("epilogue", "x", 1), ("simple", "x", 2), ("simple", "w2", 1)],
)
def test_unneeded_gradients_are_not_computed(device, path, trained, products):
    call = make("mlp", device)
    for name, tensor in leaves(call).items():
        tensor.requires_grad_(name == trained)
    with actfuse.force_path(path):
        y = actfuse.mlp(**call).sum()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with record_launches() as launches, torch.profiler.profile(activities=activities) as profile:
        y.backward()
    assert len(launches) == 1
    assert sum(event.name == "aten::mm" for event in profile.events()) == products


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_without_grad(device, op, path, mode):
    call = make(op, device)
    assert_as_eager(op, path, mode()(lambda function: function(**call)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_activation_checkpointing(device, op, reentrant):
    call = make(op, device)

    def use(function):
        y = checkpoint(lambda x: function(**call | {"x": x}), call["x"], use_reentrant=reentrant)
        y.square().sum().backward()
        grads = [tensor.grad for tensor in leaves(call).values()]
        for tensor in leaves(call).values():
            tensor.grad = None
        return grads

    assert_as_eager(op, None, use)


@pytest.mark.parametrize("op", OPS)
def test_second_derivatives(device, op):
    call = make(op, device, act="swish_beta")

    def use(function):
        first = gradients(function(**call).square().mean(), call, create_graph=True)
        return first, gradients(sum(grad.square().sum() for grad in first), call)

    assert_as_eager(op, None, use)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("trained", ["x", "x b1 w2", "b1 param", "w2 b2", "w1"])
@pytest.mark.parametrize(("op", "gated"), [("mlp", False), ("mlp", True), ("norm_mlp", False)])
def test_second_derivatives_with_frozen_tensors(device, op, gated, trained, path):
    """Forward then keeps the pre-activation in the place of x."""
    call = make(op, device, act="swish_beta", gated=gated)
    for name, tensor in leaves(call).items():
        tensor.requires_grad_(name in trained.split())

    def use(function):
        first = gradients(function(**call).square().mean(), call, create_graph=True)
        return first, gradients(sum(grad.square().sum() for grad in first), call)

    assert_as_eager(op, path, use)


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_second_derivatives_under_autocast(device, norm):
    """Forward then keeps the normalised input in the place of x."""
    call = make("norm_mlp", device, lead=(5, 13), norm=norm)
    call["x"] = (3 * call["x"].detach() + 1).requires_grad_()

    def derivatives(function, call):
        with torch.autocast(device.type, torch.bfloat16), actfuse.force_path("whole"):
            y = function(**call)
        first = gradients(y.square().mean(), call, create_graph=True)
        second = gradients(sum(grad.square().sum() for grad in first), call)
        return dict(enumerate([*first, *second]))

    with record_launches() as launches:
        fused = derivatives(actfuse.norm_mlp, call)
    assert launches[1].arguments["keep_normalised"]
    eager, truth = (derivatives(reference.norm_mlp, c) for c in (call, doubled(call)))
    assert_as_accurate(fused, eager, truth)


@pytest.mark.parametrize("op", OPS)
def test_identity_with_nothing_kept(device, op):
    call = make(op, device, act="identity")
    for name, tensor in leaves(call).items():
        tensor.requires_grad_(name in ("bias", "b1", "b2") or (name == "x" and op != "norm_mlp"))
    check(op, call, "simple")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("op", ["mlp", "norm_mlp"])
def test_only_the_weights_trained_under_autocast(device, op, path):
    call = make(op, device, lead=(5, 13))
    for name, tensor in leaves(call).items():
        tensor.requires_grad_(name in ("w1", "w2"))
    check(op, call, path, autocast=torch.bfloat16)


@pytest.mark.parametrize(("op", "path"), ROUTES[:3])
@pytest.mark.parametrize("act", ["relu", "relu2"])
def test_an_infinite_gradient_through_a_flat_piece(device, act, op, path):
    call = make(op, device, act=act)
    assert_as_eager(op, path, lambda function: gradients(function(**call).sqrt().sum(), call))


def test_an_infinite_gradient_where_the_parameter_has_no_effect(device):
    x, slope = torch.tensor([2.0, -3.0], device=device), torch.tensor([0.25], device=device)
    y = actfuse.bias_act(x, None, "prelu", param=slope.requires_grad_())
    assert torch.autograd.grad(y, slope, x.new_tensor([torch.inf, 1]))[0].item() == -3


@pytest.mark.parametrize("shape", [(), (3, 0)])
def test_bias_act_of_a_scalar_or_an_empty_last_axis(device, shape):
    x = torch.randn(shape, device=device)
    assert torch.equal(actfuse.bias_act(x, None, "silu"), torch.nn.functional.silu(x))


def test_second_derivatives_of_a_tensor_passed_twice(device):
    call = make("mlp", device, hidden=24)
    tied = call | {"w2": call.pop("w2").detach() * 0 + call["w1"], "b2": call["b1"]}
    del call["b2"]

    def use(function):
        return gradients(function(**tied).square().mean(), call, create_graph=True)

    assert_as_eager("mlp", None, use)


@pytest.mark.parametrize("op", OPS)
def test_float64_passes_gradcheck(device, op):
    call = make(op, device, torch.float64, lead=(2, 2), width=3, hidden=4, act="swish_beta")
    names, tensors = zip(*leaves(call).items(), strict=True)

    def function(*values):
        return getattr(actfuse, op)(**call | dict(zip(names, values, strict=True)))

    assert torch.autograd.gradcheck(function, tensors)


def test_a_gradient_of_zeros_without_memory(device):
    call = make("mlp", device)
    assert_as_eager("mlp", None, lambda function: gradients(function(**call).sgn().sum(), call))


def test_batched_gradients(device):
    call = make("mlp", device, lead=(2,))
    dys = torch.randn(3, 2, 24, device=device)

    def use(function):
        y = function(**call)
        mapped = torch.vmap(lambda dy: gradients(y, call, grad_outputs=dy, retain_graph=True))(dys)
        return mapped, gradients(y, call, grad_outputs=dys, is_grads_batched=True)

    assert_as_eager("mlp", None, use)


def test_function_transforms_and_tangents(device):
    call = make("mlp", device)
    x = call.pop("x").detach()

    def use(function):
        def f(x):
            return function(x, **call)

        with torch.no_grad(), forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent
        return tangent, torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(x)

    torch.testing.assert_close(use(actfuse.mlp), use(reference.mlp))


def changed(name, change):
    return lambda call: call | {name: change(call[name])}


@pytest.mark.parametrize("module", [actfuse, reference])
@pytest.mark.parametrize(
    ("op", "spoil", "error", "message"),
    [
        ("bias_act", changed("bias", lambda b: b[:-1]), ValueError, r"bias .*\(40,\).*\(39,\)"),
        ("bias_act", changed("bias", lambda b: b.to("meta")), ValueError, "bias .*cpu.*meta"),
        ("bias_act", changed("bias", lambda b: 1.0), TypeError, "bias .*tensor.*float"),
        ("bias_act", changed("x", lambda x: x.long()), TypeError, "x .*float32.*int64"),
        ("linear_act", changed("x", lambda x: x.sum()), ValueError, "x .*last axis"),
        ("linear_act", changed("weight", lambda w: None), TypeError, "weight .*tensor.*NoneType"),
        ("bias_act", changed("act", lambda _: "geluu"), ValueError, "geluu"),
        ("bias_act", changed("act", lambda _: 3), TypeError, "act .*int"),
        ("bias_act", changed("act", lambda _: "prelu"), ValueError, r"param .*\(40,\).*None"),
        ("bias_act", lambda c: c | {"param": c["bias"]}, ValueError, "param .*'gelu'"),
        ("linear_act", changed("weight", torch.t), ValueError, r"weight .*24\).*\(24, 40\)"),
        ("linear_act", changed("weight", lambda w: w.half()), TypeError, "weight .*32.*float16"),
        ("mlp", changed("b2", lambda b: b[:1]), ValueError, r"b2 .*\(24,\).*\(1,\)"),
        ("mlp", changed("w1", lambda w: (w, w)), TypeError, "w1 .*gated=False"),
        ("mlp", changed("gated", lambda _: True), ValueError, r"w2 .*20\).*\(24, 40\)"),
        ("mlp", lambda c: c | {"gated": True, "w1": c["w1"][1:]}, ValueError, "w1 .*even.*39"),
        ("norm_mlp", changed("keep", lambda k: k[:2]), ValueError, r"keep .*\(3,\).*\(2,\)"),
        ("norm_mlp", changed("keep", lambda k: k > 0), TypeError, "keep .*bool"),
        ("norm_mlp", changed("keep", lambda k: k.requires_grad_()), ValueError, "keep .*grad"),
        ("norm_mlp", lambda c: c | {"w2": c["w2"][1:], "b2": None}, ValueError, "w2 .*24.*23"),
        ("norm_mlp", changed("norm", lambda _: "batch"), ValueError, "norm .*'rms'.*'batch'"),
        ("norm_mlp", lambda c: c | {"eps": -1}, ValueError, "eps .*-1"),
    ],
)
def test_bad_arguments_are_named(module, op, spoil, error, message):
    with pytest.raises(error, match=message):
        getattr(module, op)(**spoil(make(op, "cpu")))


def test_offsets_past_2_to_the_31_in_the_interpreter(device):
    """The last programs of a launch over 2^31 elements, on memory that is otherwise untouched."""
    if device.type == "cuda":
        pytest.skip("test_more_than_2_to_the_31_elements runs the whole launch")
    from triton.runtime.interpreter import interpreter_builder

    x, bias = torch.empty(2**22 + 1, 512, dtype=torch.bfloat16), torch.randn(512).bfloat16()
    x[-1] = torch.randn(512)
    (launch,) = dry_run(lambda: actfuse.bias_act(x, bias, "identity"))
    place = interpreter_builder.set_grid_idx
    with pytest.MonkeyPatch.context() as patch:
        last = launch.programs - 1
        patch.setattr(interpreter_builder, "set_grid_dim", lambda *_: None)
        patch.setattr(interpreter_builder, "grid_dim", (launch.programs, 1, 1), raising=False)
        patch.setattr(interpreter_builder, "set_grid_idx", lambda *_: place(last, 0, 0))
        launch.kernel[(1,)](**launch.arguments)
    assert torch.equal(launch.arguments["h_ptr"][-1], x[-1] + bias)


@pytest.mark.cuda
@pytest.mark.parametrize(("op", "path"), ROUTES)
def test_more_than_2_to_the_31_elements(op, path):
    if torch.cuda.get_device_properties(0).total_memory < 60e9:
        pytest.skip("needs 60 GB of GPU memory")
    small = make(op, "cuda", torch.bfloat16, lead=(1,), width=192, hidden=512)
    x = torch.zeros(2**22 + 1, small["x"].shape[1], dtype=torch.bfloat16, device="cuda")
    x[-1] = small["x"].detach()
    small.pop("keep", None)
    call = small | {"x": x.requires_grad_()}
    with actfuse.force_path(path):
        y, expected = getattr(actfuse, op)(**call), getattr(reference, op)(**small)
    dy = torch.zeros_like(y)
    dy[-1] = 1
    dx, *others = gradients(y, call, grad_outputs=dy)
    found = y[-1:], (dx[-1:], *others)
    torch.testing.assert_close(
        found, (expected, gradients(expected.sum(), small)), rtol=0.03, atol=0.1
    )


@pytest.mark.cuda
@pytest.mark.parametrize("op", OPS)
def test_a_device_that_is_not_current(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check(op, make(op, "cuda:1", torch.float16))
