"""The device functions that formulas need beyond the built-ins, to the digits of an fp32 result."""

import triton.language as tl

from actfuse.kernels.launch import device_function
from actfuse.kernels.maths import LOG2E, normal_tail, reciprocal

# A GPU's sqrt and rsqrt read a smaller input as zero, so such an input is scaled up first.
SMALLEST_NORMAL = tl.constexpr(2.0**-126)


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
def normal_cdf(x: tl.tensor, RELATIVE: tl.constexpr) -> tl.tensor:
    """`RELATIVE` keeps the digits of the far tail, where `normal_tail` is only close to zero."""
    if RELATIVE:  # e^(-x^2 / 2) times a minimax fit in u, good to 1.5e-7 of itself
        u = reciprocal(tl.abs(x) * 0.3 + 1.0)
        p = ((u * 0.0356763032 - 0.157209252) * u + 0.206363822) * u - 0.0536928814
        p = (((p * u + 0.128566393) * u + 0.0999120798) * u + 0.120754178) * u + 0.119629285
        tail = p * u * tl.exp2(x * x * (LOG2E * -0.5))
    else:
        tail = normal_tail(tl.abs(x), True)
    return tl.where(x > 0, 1.0 - tail, tail)


@device_function
def erf(x: tl.tensor) -> tl.tensor:
    # 2 Phi(sqrt(2) x) - 1, and near zero, where that cancels, the Taylor series.
    size, q = tl.abs(x), x * x
    far = 1.0 - normal_tail(size * 1.4142135623730951, True) * 2.0
    series = (((q * -0.0268661706 + 0.1128379167) * q - 0.376126389) * q + 1.1283791671) * x
    return tl.where(size < 0.25, series, tl.where(x < 0, -far, far))


@device_function
def log1p(x: tl.tensor) -> tl.tensor:
    series = (((x * -0.25 + 1 / 3) * x - 0.5) * x + 1.0) * x
    return tl.where(tl.abs(x) < 1 / 32, series, tl.log(x + 1.0))


@device_function
def atan(x: tl.tensor) -> tl.tensor:
    # Abramowitz and Stegun 4.4.49 on [-1, 1]; beyond it, atan(x) = +-pi / 2 - atan(1 / x).
    far = tl.abs(x) > 1
    t = tl.where(far, 1.0 / x, x)
    q = t * t
    p = (((q * 0.0028662257 - 0.0161657367) * q + 0.0429096138) * q - 0.07528964) * q + 0.1065626393
    near = ((((p * q - 0.1420889944) * q + 0.1999355085) * q - 0.3333314528) * q + 1.0) * t
    return tl.where(far, tl.where(x < 0, -1.5707963267948966, 1.5707963267948966) - near, near)


@device_function
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x^y for x >= 0."""
    return tl.exp2(tl.where(tl.abs(x) + tl.abs(y) == 0, 0.0, tl.log2(x) * y))  # 0^0 is 1
