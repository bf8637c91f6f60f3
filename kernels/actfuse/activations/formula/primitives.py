"""The device functions that formulas need beyond the built-ins.

As in `kernels.maths`, `PRECISE` asks for the digits of an fp32 result, and the polynomials are
minimax fits. A new function of `tl` used here must be added to `simulation` too.
"""

import torch
import triton.language as tl
from triton.language.extra import libdevice

from actfuse.kernels.launch import INTERPRETED, device_function
from actfuse.kernels.maths import LOG2E, exp, maximum, minimum, normal_tail, reciprocal

LN2 = tl.constexpr(0.6931471805599453)
# A GPU's sqrt, rsqrt and log2 read a smaller input as zero, so such an input is scaled up first.
SMALLEST_NORMAL = tl.constexpr(2.0**-126)
_IS_NVIDIA = tl.constexpr(not INTERPRETED and torch.version.hip is None)


@device_function
def sqrt(x: tl.tensor) -> tl.tensor:
    tiny = x < SMALLEST_NORMAL
    root = tl.sqrt(tl.where(tiny, x * 2.0**24, x))
    return tl.where(tiny, root * 2.0**-12, root)


@device_function
def rsqrt(x: tl.tensor) -> tl.tensor:
    tiny = x < SMALLEST_NORMAL
    root = tl.rsqrt(tl.where(tiny, x * 2.0**24, x))
    return tl.where(tiny, root * 2.0**12, root)


@device_function
def hardware_log2(x: tl.tensor) -> tl.tensor:
    """One instruction, where `tl.log2` takes some twenty. Near x = 1 its error is up to 2^-22."""
    return libdevice.fast_log2f(x) if _IS_NVIDIA else tl.log2(x)


@device_function
def log2(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE:
        result = tl.log2(x)
    else:
        tiny = x < SMALLEST_NORMAL
        result = hardware_log2(tl.where(tiny, x * 2.0**24, x))
        result = tl.where(tiny, result - 24.0, result)
    return result


@device_function
def log(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    return tl.log(x) if PRECISE else log2(x, False) * LN2


@device_function
def log1p(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    # Near zero, where 1 + x drops digits of x, the Taylor series.
    if PRECISE:
        series = (((x * -0.25 + 1 / 3) * x - 0.5) * x + 1.0) * x
        result = tl.where(tl.abs(x) < 1 / 32, series, tl.log(x + 1.0))
    else:
        series = (x * -0.5 + 1.0) * x
        result = tl.where(tl.abs(x) < 1 / 128, series, hardware_log2(x + 1.0) * LN2)
    return result


@device_function
def power(x: tl.tensor, y: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """x^y for x >= 0."""
    return tl.exp2(tl.where(tl.abs(x) + tl.abs(y) == 0, 0.0, log2(x, PRECISE) * y))  # 0^0 is 1


@device_function
def normal_cdf(x: tl.tensor, RELATIVE: tl.constexpr, PRECISE: tl.constexpr) -> tl.tensor:
    """`RELATIVE` keeps the digits of the far tail, where `normal_tail` is only close to zero."""
    if RELATIVE:  # e^(-x^2 / 2) times a polynomial in u, with a relative error of 1.5e-7
        u = reciprocal(tl.abs(x) * 0.3 + 1.0)
        p = ((u * 0.0356763032 - 0.157209252) * u + 0.206363822) * u - 0.0536928814
        p = (((p * u + 0.128566393) * u + 0.0999120798) * u + 0.120754178) * u + 0.119629285
        tail = p * u * tl.exp2(x * x * (LOG2E * -0.5))
    else:
        tail = normal_tail(tl.abs(x), PRECISE)
    return tl.where(x > 0, 1.0 - tail, tail)


@device_function
def erf(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE:  # 2 Phi(sqrt(2) x) - 1, and near zero, where that cancels, the Taylor series
        size, q = tl.abs(x), x * x
        far = 1.0 - normal_tail(size * 1.4142135623730951, True) * 2.0
        series = (((q * -0.0268661706 + 0.1128379167) * q - 0.376126389) * q + 1.1283791671) * x
        result = tl.where(size < 0.25, series, tl.where(x < 0, -far, far))
    else:  # x / sqrt(x^2 + g), where log2(g) is nearly a cubic in x^2. This cancels nowhere
        x = minimum(maximum(x, -4.0), 4.0)
        q = x * x
        g = tl.exp2(((q * 0.00459790798 - 0.0735625388) * q - 0.875322617) * q - 0.348463911)
        result = x * tl.rsqrt(q + g)
    return result


@device_function
def atan(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    # A polynomial on [-1, 1]; beyond it, atan(x) = +-pi / 2 - atan(1 / x).
    size = tl.abs(x)
    t = tl.where(size > 1, reciprocal(size), size)
    q = t * t
    if PRECISE:  # Abramowitz and Stegun 4.4.49
        p = (((q * 0.0028662257 - 0.0161657367) * q + 0.0429096138) * q - 0.07528964) * q
        p = ((((p + 0.1065626393) * q - 0.1420889944) * q + 0.1999355085) * q - 0.3333314528) * q
        p += 1.0
    else:
        p = (((q * 0.0238635215 - 0.0919267853) * q + 0.185215781) * q - 0.331700852) * q
        p += 0.999970033
    angle = tl.where(size > 1, 1.5707963267948966 - p * t, p * t)
    return tl.where(x < 0, -angle, angle)


@device_function
def cosh(x: tl.tensor) -> tl.tensor:
    root = exp(tl.abs(x) * 0.5)  # e^x overflows before e^x / 2 does
    return root * 0.5 * root + exp(-tl.abs(x)) * 0.5


@device_function
def sinh(x: tl.tensor) -> tl.tensor:
    q, far = x * x, cosh(x) - exp(-tl.abs(x))
    series = (((q * (1 / 5040) + 1 / 120) * q + 1 / 6) * q + 1.0) * x
    return tl.where(tl.abs(x) < 0.5, series, tl.where(x < 0, -far, far))


@device_function
def asinh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    # log(|x| + sqrt(1 + x^2)), less 1 inside log1p. Where x^2 may overflow, log(|x|) + log(2).
    size, q = tl.abs(x), x * x
    near = size + q * reciprocal(tl.sqrt(q + 1.0) + 1.0)
    result = log1p(tl.where(size > 1e9, size, near), PRECISE) + tl.where(size > 1e9, LN2, 0.0)
    return tl.where(x < 0, -result, result)
