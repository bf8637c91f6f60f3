"""The built-in activations: a PyTorch reference, and a function that the kernels inline.

A kernel function takes an fp32 tile `z` and the learnable parameter `a`, and returns the value and
its derivatives by `z` and by `a`. The compiler drops what a kernel does not use, so one function
serves forward and backward, and value and derivative share their terms.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from actfuse.kernels.launch import device_function
from actfuse.kernels.maths import (
    LOG2E,
    exp,
    expm1,
    expm1_series,
    log1p_unit,
    logistic,
    maximum,
    minimum,
    normal_tail,
    normal_tail_for_bf16,
    reciprocal,
)
from actfuse.spec import Activation, Reference

ValueAndSlopes = tuple[tl.tensor, tl.tensor, tl.tensor]

BUILT_IN: dict[str, Activation] = {}


def _activation(
    reference: Reference, param_init: float | None = None, **options: Any
) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        name, kernel = function.__name__, device_function(function)
        params = {} if param_init is None else {"a": param_init}
        BUILT_IN[name] = Activation(name, reference, kernel, params, **options)
        return kernel

    return register


def _at_least_fp32(z: Tensor) -> Tensor:
    """As PyTorch's own activations do, composed ones compute in fp32 and round once."""
    return z.to(torch.promote_types(z.dtype, torch.float32))


@_activation(lambda z, a: z)
def identity(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    return z, 1.0, 0.0


@_activation(lambda z, a: F.relu(z), piecewise=True)
def relu(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    return maximum(z, 0.0), tl.where(z <= 0, 0.0, 1.0), 0.0


@_activation(lambda z, a: F.relu(z).square().to(z.dtype), piecewise=True)
def relu2(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    positive = maximum(z, 0.0)
    return positive * positive, positive * 2.0, 0.0


@_activation(lambda z, a: torch.where(z > 0, z, z * a.to(z.dtype)), param_init=0.25, piecewise=True)
def prelu(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    slope = tl.where(z > 0, 1.0, a)
    return z * slope, slope, minimum(z, 0.0)


@_activation(lambda z, a: F.leaky_relu(z))
def leaky_relu(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    return prelu(z, 0.01, PRECISE)


@_activation(lambda z, a: F.elu(z))
def elu(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    return tl.where(z > 0, z, expm1(z, PRECISE)), tl.where(z > 0, 1.0, exp(z)), 0.0


@_activation(lambda z, a: F.selu(z))
def selu(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    value, slope, _ = elu(z, a, PRECISE)
    scale = tl.where(z > 0, 1.0507009873554805, 1.7580993408473766)
    return value * scale, slope * scale, 0.0


@_activation(lambda z, a: torch.sigmoid(z))
def sigmoid(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    s, one_minus_s = logistic(z, 1.0)
    return s, s * one_minus_s, 0.0


@_activation(lambda z, a: torch.tanh(z))
def tanh(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    # 2 sigmoid(2 z) - 1, and near zero, where that cancels, the Taylor series.
    s, one_minus_s = logistic(z, 2.0)
    if PRECISE:
        q = z * z
        series = (((q * (-17 / 315) + 2 / 15) * q - 1 / 3) * q + 1.0) * z
        value = tl.where(tl.abs(z) < 0.25, series, s * 2.0 - 1.0)
    else:
        value = tl.where(tl.abs(z) < 1 / 64, z, s * 2.0 - 1.0)
    return value, s * one_minus_s * 4.0, 0.0


@_activation(lambda z, a: F.softplus(z).to(z.dtype))
def softplus(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    e = tl.exp2(tl.abs(z) * -LOG2E)
    slope = reciprocal(e + 1.0) * tl.where(z > 0, 1.0, e)
    return maximum(z, 0.0) + log1p_unit(e, PRECISE), slope, 0.0


def _gelu(z: Tensor, a: None) -> Tensor:
    y = F.gelu(z)
    if z.device.type == "cpu":
        # With AVX-512, oneDNN overflows from half the largest float on, where GELU(z) is z. Only
        # the value is wrong, so it is corrected out of autograd's sight, which then saves no mask.
        value = y.detach()
        value.copy_(torch.where(value.isinf(), z.detach(), value))
    return y


@device_function
def _gelu_from_tail(z: tl.tensor, tail: tl.tensor) -> "ValueAndSlopes":
    # z Phi(z), with derivative Phi(z) + z phi(z). The constant is log2 of 1 / sqrt(2 pi).
    cdf = tl.abs(tl.where(z > 0, 1.0, 0.0) - tail)
    density = tl.exp2(z * z * (LOG2E * -0.5) - 1.3257480647361595)
    return z * cdf, cdf + z * density, 0.0


@device_function
def _gelu_for_bf16(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    return _gelu_from_tail(z, normal_tail_for_bf16(tl.abs(z)))


@_activation(_gelu, bf16_kernel=_gelu_for_bf16)
def gelu(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    return _gelu_from_tail(z, normal_tail(tl.abs(z), PRECISE))


def _gelu_tanh(z: Tensor, a: None) -> Tensor:
    # PyTorch's derivative is NaN once z^2 overflows; past 10 the function is ReLU to the last bit.
    return torch.where(z > 10, z, F.gelu(z.clamp(-20, 20), approximate="tanh"))


@_activation(_gelu_tanh)
def gelu_tanh(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    # z sigmoid(u) with u = 2 sqrt(2 / pi) (z + 0.044715 z^3).
    q = z * z
    s, one_minus_s = logistic((q * 0.044715 + 1.0) * z, 1.5957691216057308)
    du = minimum(q, 1e4) * (3 * 0.044715 * 1.5957691216057308) + 1.5957691216057308
    return z * s, s + z * s * one_minus_s * du, 0.0


@_activation(lambda z, a: z * torch.sigmoid(z * a.to(z.dtype)), param_init=1.0)
def swish_beta(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    s, one_minus_s = logistic(z, a)
    value = z * s
    bump = value * one_minus_s
    return value, s + bump * a, bump * z


@_activation(lambda z, a: F.silu(z))
def silu(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    return swish_beta(z, 1.0, PRECISE)


@_activation(lambda z, a: z * torch.sigmoid(z * 1.702))
def quick_gelu(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    return swish_beta(z, 1.702, PRECISE)


@_activation(lambda z, a: F.mish(z))
def mish(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    # tanh(softplus(z)) = n / (n + 2) with n = e^z (e^z + 2). It is 1 from z = 20 on.
    capped = minimum(z, 20.0)
    e = exp(capped)
    n = e * (e + 2.0)
    r = reciprocal(n + 2.0)
    gate = n * r
    return z * gate, gate + (n - e) * r * r * capped * 4.0, 0.0


def _x2_sigmoid(z: Tensor, a: None) -> Tensor:
    # Where z^2 overflows, the clamp stops it from meeting the sigmoid's zero slope in backward.
    wide = _at_least_fp32(z)
    return (wide * (wide * torch.sigmoid(wide.clamp(-1000, 1000)))).to(z.dtype)


@_activation(_x2_sigmoid)
def x2_sigmoid(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    s, one_minus_s = logistic(z, 1.0)
    swish = z * s
    return z * swish, swish * (z * one_minus_s + 2.0), 0.0


def _expm1_rational(z: Tensor, a: None) -> Tensor:
    wide = _at_least_fp32(z)
    # At the cap, value and slope have already overflowed, but not yet the terms that backward
    # subtracts. The cap passes gradients unchanged, so that both stay infinite beyond it.
    limit = math.log(torch.finfo(wide.dtype).max)
    cap = limit + 2 * math.log(limit) + 2
    wide = wide.detach().clamp(max=cap) + (wide - wide.detach())
    denominator = 1 + wide * wide
    large = torch.exp(wide - 40) / denominator * math.exp(40)  # e^z overflows before the quotient
    return torch.where(wide > 40, large, torch.expm1(wide.clamp(max=41)) / denominator).to(z.dtype)


@_activation(_expm1_rational)
def expm1_rational(z: tl.tensor, a: tl.tensor, PRECISE: tl.constexpr) -> "ValueAndSlopes":
    # (e^z - 1) r with r = 1 / (1 + z^2). e^z overflows before the product does, so r goes between
    # two factors of it. The product is infinite at the cap, where r is not yet zero.
    z = minimum(z, 120.0)
    r = reciprocal(z * z + 1.0)
    if PRECISE:
        grown = tl.exp2(z) * r * tl.exp2(z * (LOG2E - 1))  # rounds a smaller exponent than z log2 e
    else:
        root = tl.exp2(z * (LOG2E * 0.5))
        grown = root * r * root
    small, series = expm1_series(z, PRECISE)
    w = z * r * 2.0
    return tl.where(small, series * r, grown - r), grown * (1.0 - w) + w * r, 0.0
