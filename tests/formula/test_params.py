"""Formulas with several parameters: their generated code, their layers, and code that has them."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from timm.models.metaformer import StarReLU
from torch import nn
from transformers.activations import XIELUActivation

import actfuse
from actfuse.accuracy import error_share
from actfuse.activations import get_activation, initial_params
from actfuse.activations.formula import registry
from actfuse.fusing import find_mlps
from actfuse.kernels.launch import launch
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


@pytest.fixture
def several(monkeypatch):
    """Lifts the ops' limit, and forgets afterwards the texts that it let through."""
    monkeypatch.setattr(registry, "MAX_OP_PARAMS", 16)
    monkeypatch.setattr(registry, "_keys", {})


def test_the_ops_take_one_parameter_and_fuse_leaves_more():
    with pytest.raises(ValueError, match="take one learnable parameter, found s, b"):
        get_activation(CASES["starrelu"][0])
    report = actfuse.fuse(nn.Sequential(nn.Linear(4, 8), StarReLU(), nn.Linear(8, 4)))
    assert report.left and not report.fused


@triton.jit
def apply_kernel(z_ptr, param_ptr, out_ptr, ACT: tl.constexpr, COUNT: tl.constexpr):
    """The value and each derivative, as rows, for 256 inputs."""
    offsets, a = tl.arange(0, 256), ()
    for index in tl.static_range(COUNT):
        a += (tl.load(param_ptr + index),)
    value, by_z, by_a = ACT(tl.load(z_ptr + offsets), a, True)
    tl.store(out_ptr + offsets, value)
    tl.store(out_ptr + 256 + offsets, by_z)
    for index in tl.static_range(COUNT):
        tl.store(out_ptr + 256 * (2 + index) + offsets, by_a[index])


@pytest.mark.parametrize("name", CASES)
def test_generated_code_agrees_with_float64(name, several, device):
    text, function = CASES[name]
    act = get_activation(text)
    params = torch.tensor(list(initial_params(act).values()), device=device)
    z = torch.linspace(-4, 4, 256, device=device).sinh()

    def with_derivatives(function, dtype):
        leaves = [t.to(dtype).expand(256).clone().requires_grad_() for t in (z, *params)]
        y = function(*leaves)
        return torch.stack([y.detach(), *torch.autograd.grad(y.sum(), leaves)])

    truth = with_derivatives(function, torch.float64)
    eager = with_derivatives(lambda z, *a: act.reference(z, a), torch.float32)
    fused, constants = torch.zeros_like(eager), {"ACT": act.kernel, "COUNT": len(params)}
    launch(apply_kernel, 1, constants, z_ptr=z, param_ptr=params, out_ptr=fused)
    torch.testing.assert_close(value_and_slope(text, z), tuple(eager[:2]))
    assert error_share(fused, truth) <= 1 and error_share(eager, truth) <= 1


def test_keywords_declare_parameters(several, monkeypatch):
    monkeypatch.setattr("actfuse.activations.lookup.defined", {})
    text = actfuse.define_activation("starrelu", "s * relu(x)^2 + b", s=0.8944, b=-0.4472)
    assert text == "s * relu(x)^2 + b; s = 0.8944, b = -0.4472"
    with pytest.raises(ValueError, match=r"parameter t .* cannot be learned"):
        get_activation("s x (x > t); s = 1, t = 0")


def test_a_layer_holds_each_parameter_under_its_name(several):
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
def test_a_modules_parameters_carry_over(name, several):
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
