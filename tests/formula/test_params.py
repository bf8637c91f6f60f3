"""Formulas with several parameters, on every op and path, in layers and from modules."""

import functools

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from timm.models.metaformer import StarReLU
from torch import nn
from transformers.activations import XIELUActivation

import actfuse
import cases
from actfuse.accuracy import activation_errors, error_share
from actfuse.activations import get_activation
from actfuse.fusing import find_mlps
from actfuse.kernels.launch import record_launches
from actfuse.saturation import value_and_slope


def star_relu(x, s, b):
    return s * x.relu() ** 2 + b


def xielu(x, p, n):
    negative = (0.5 + F.softplus(n)) * (x.clamp(max=-1e-6).expm1() - x)
    return torch.where(x > 0, F.softplus(p) * x * x, negative) + 0.5 * x


def pade(x, *c):
    above = sum(c[i] * x**i for i in range(6))
    return above / (1 + sum(c[5 + i] * x**i for i in range(1, 5)).abs())


CASES = {
    "starrelu": ("s relu(x)^2 + b; s = 0.8944, b = -0.4472", star_relu),
    "xielu": (
        "0.5x + (softplus(α_p) x² if x > 0 else (0.5 + softplus(α_n)) (e^min(x, -1e-6) - 1 - x)); "  # noqa: RUF001
        "alpha_p = 0.2, alpha_n = -1.05",
        xielu,
    ),
    "pade": (
        "(a0 + a1x + a2x^2 + a3x^3 + a4x^4 + a5x^5) / (1 + |b1x + b2x^2 + b3x^3 + b4x^4|); "
        "a0 = 0.03, a1 = 0.62, a2 = 2.32, a3 = 3.05, a4 = 1.49, a5 = 0.25, "
        "b1 = 1.14, b2 = 4.39, b3 = 0.87, b4 = 0.35",
        pade,
    ),
}

SIXTEEN = " + ".join(f"c{i} tanh({i + 1}x / 8)" for i in range(15)) + " + x / c15; "
SIXTEEN += ", ".join(f"c{i} = {1 + i / 8}" for i in range(16))
STAR_RELU = CASES["starrelu"][0]


@pytest.mark.parametrize("name", CASES)
def test_each_element_agrees_with_float64(name, device):
    """With a value of each parameter for each element, no gradient is a sum."""
    text, function = CASES[name]
    initial = get_activation(text).params
    z = torch.linspace(-4, 4, 256, device=device).sinh()

    def with_derivatives(function, dtype):
        given = [z, *(torch.full_like(z, value) for value in initial.values())]
        leaves = [tensor.to(dtype).clone().requires_grad_() for tensor in given]
        y = function(*leaves)
        return torch.stack([y.detach(), *torch.autograd.grad(y.sum(), leaves)])

    def through(op):
        return lambda z, *a: op(z, None, text, param=dict(zip(initial, a, strict=True)))

    truth = with_derivatives(function, torch.float64)
    with record_launches() as launches:
        fused = with_derivatives(through(actfuse.bias_act), torch.float32)
    eager = with_derivatives(through(actfuse.reference.bias_act), torch.float32)
    assert len(launches) == 3
    assert error_share(fused, truth) <= 1 and error_share(eager, truth) <= 1
    torch.testing.assert_close(value_and_slope(text, z), tuple(eager[:2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_star_relu_is_within_the_bounds_for_every_input(dtype, device):
    with record_launches() as launches:
        assert activation_errors(STAR_RELU, dtype, device).in_bounds and launches


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("per_unit", [False, True])
@pytest.mark.parametrize(
    ("op", "path", "text", "gated"),
    [
        ("bias_act", "simple", SIXTEEN, False),
        ("linear_act", "epilogue", CASES["xielu"][0], False),
        ("mlp", "whole", CASES["pade"][0], False),
        ("norm_mlp", "whole", STAR_RELU, True),
        *(
            slow(op, path, text, gated)
            for op, gated in (("mlp", True), ("norm_mlp", False))
            for path in ("simple", "epilogue", "whole")
            for text in (*(text for text, _ in CASES.values()), SIXTEEN)
        ),
    ],
    ids=lambda value: str(value)[:10],
)
def test_every_op_and_path(op, path, text, gated, per_unit, device):
    """The sizes leave padding in every tile, where x / c15 is not finite."""
    options = {"act": text, "per_unit": per_unit} | ({"gated": True} if gated else {})
    call = cases.make(op, device, lead=(5, 29), width=24, hidden=75, **options)
    cases.check(op, call, path)
    with actfuse.force_path(path):
        first, second = (cases.results(getattr(actfuse, op), call) for _ in range(2))
    assert torch.equal(first["param"], second["param"])


def test_scalars_per_unit_values_and_frozen_parameters_mix(device):
    x = torch.randn(6, 10, device=device)
    s, b = torch.rand(10, device=device, requires_grad=True), x.new_ones(1).requires_grad_()
    for param in ({"s": s, "b": b}, {"b": s, "s": b.detach()}):
        leaves = [tensor for tensor in param.values() if tensor.requires_grad]
        with record_launches() as launches:
            outputs = actfuse.bias_act(x, None, STAR_RELU, param=param), star_relu(x, **param)
        assert launches
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), leaves)) for y in outputs))


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("act", "param", "message"),
    [
        (STAR_RELU, None, r"must be a dict, where s, b each have shape \(1,\) or \(2,\)"),
        (STAR_RELU, torch.ones(2), "must be a dict"),
        (STAR_RELU, {"s": ONE}, r"must have the keys \['s', 'b'\] .* found \['s'\]"),
        (STAR_RELU, {"s": ONE, "b": torch.ones(3)}, r"shape \(1,\) or \(2,\)"),
        (STAR_RELU, {"s": torch.ones(2), "b": torch.ones(3)}, r"param\['b'\] must have shape"),
        (STAR_RELU, {"s": ONE, "b": 0.5}, r"param\['b'\] must be a tensor"),
        (STAR_RELU, [ONE, ONE], "must be a tensor or a dict, found list"),
        ("gelu", {"a": ONE}, "must be None"),
        ("prelu", torch.tensor(1.0), r"must have shape \(1,\)"),
    ],
)
def test_a_wrong_param_is_named(act, param, message):
    with pytest.raises((ValueError, TypeError), match=message):
        actfuse.bias_act(torch.ones(4, 2), None, act, param=param)


def test_a_fused_mlp_trades_weights_with_timm_and_compiles(device):
    stock = timm.layers.Mlp(8, 16, act_layer=lambda: StarReLU(0.8, -0.4)).to(device)
    fused, x = actfuse.FusedMlp(8, 16, StarReLU, device=device), torch.randn(5, 8, device=device)
    fused.load_state_dict(stock.state_dict())
    expected = with_gradients(stock, stock, x)
    exported = torch.export.export(fused, (x,)).module()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for owner, call in ((fused, fused), (fused, compiled), (exported, exported)):
        with record_launches() as launches:
            torch.testing.assert_close(with_gradients(owner, call, x), expected)
        assert launches


def with_gradients(module, call, x):
    y, names = call(x), dict(module.named_parameters())
    return y, dict(zip(names, torch.autograd.grad(y.sum(), list(names.values())), strict=True))


def test_a_module_given_to_an_op_brings_its_tensors(device):
    module = nn.Sequential(nn.LeakyReLU(0.2), StarReLU(0.8, -0.4)).to(device)
    module[1].relu = nn.Tanh()
    module[1].scale = nn.Parameter(torch.rand(8, device=device))
    x, kernels = torch.randn(5, 8, device=device), []
    changes = (
        lambda: None,
        lambda: nn.init.normal_(module[1].bias),  # training must not build another kernel
        lambda: setattr(module[0], "negative_slope", 0.5),
        lambda: setattr(module[1], "relu", nn.Sigmoid()),
    )
    for change in changes:
        change()
        with record_launches() as launches:
            found = with_gradients(module, lambda x: actfuse.bias_act(x, None, module), x)
        torch.testing.assert_close(found, with_gradients(module, module, x))
        kernels.append(launches[0].arguments["ACT"])
    assert kernels[0] is kernels[1] and len(set(kernels)) == 3


def test_keywords_declare_parameters():
    text = actfuse.define_activation("starrelu", "s * relu(x)^2 + b", s=0.8944, b=-0.4472)
    assert text == "s * relu(x)^2 + b; s = 0.8944, b = -0.4472"
    with pytest.raises(ValueError, match=r"parameter t .* cannot be learned"):
        get_activation("s x (x > t); s = 1, t = 0")


def test_a_layer_holds_each_parameter_under_its_name():
    layer = actfuse.ActivationLayer("type x + a tanh(x) + weight; type = 2, a = 3, weight = 4")
    assert {k: v.item() for k, v in layer.state_dict().items()} == {"weight": 4, "type_": 2, "a": 3}
    x = torch.randn(5)
    torch.testing.assert_close(layer(x), 2 * x + 3 * x.tanh() + 4)


class Rational(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = nn.Parameter(torch.tensor([0.5, 2.0]))

    def forward(self, x):
        return self.c[0] * x / (1 + (self.c[1] * x) ** 2)


MODULES = {
    "StarReLU": (lambda: StarReLU(0.8944, -0.4472), ["scale", "bias"], []),
    "xIELU": (
        lambda: XIELUActivation(dtype=torch.float32),
        ["alpha_p", "alpha_n"],
        ["beta", "eps"],
    ),
    "elements": (Rational, ["c_0", "c_1"], []),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_parameters_carry_over(name):
    make, learned, buffers = MODULES[name]
    module, x = make(), torch.randn(3, 8) * 3
    layer = actfuse.ActivationLayer(module)
    assert list(layer.state_dict()) == learned
    results = []
    for each in (layer, module):
        y = each(x)
        results.append((y, torch.cat(torch.autograd.grad(y.sum(), list(each.parameters())))))
    torch.testing.assert_close(*results)

    (found,) = find_mlps(nn.Sequential(nn.Linear(4, 8), module, nn.Linear(8, 4)))
    assert set(found.param) == {*learned, *buffers}
    torch.testing.assert_close(value_and_slope(found.act, x, found.param)[0], module(x))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo cannot pass a module on")
def test_a_module_given_to_an_op_under_compile(device):
    module, x = StarReLU(0.8, -0.4).to(device), torch.randn(5, 8, device=device)
    compiled = torch.compile(
        lambda x: actfuse.bias_act(x, None, module), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(
        with_gradients(module, compiled, x), with_gradients(module, module, x)
    )
