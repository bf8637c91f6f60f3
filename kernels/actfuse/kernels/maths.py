"""Lean fp32 arithmetic from which the activations are built.

Everything rests on `exp2` and `rsqrt`, which are one instruction each and also run in the
interpreter. `PRECISE` asks for the digits of an fp32 result; without it, those of fp16 are enough.
The polynomials are minimax fits, weighted by the error that docs/accuracy.md allows.
"""

import triton.language as tl

from actfuse.kernels.launch import device_function

LOG2E = tl.constexpr(1.4426950408889634)


@device_function
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E)


@device_function
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for x > 0, in two instructions."""
    root = tl.rsqrt(x)
    return root * root


@device_function
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Unlike `tl.minimum`, keeps NaN."""
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@device_function
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Unlike `tl.maximum`, keeps NaN."""
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@device_function
def logistic(x: tl.tensor, slope: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """s = sigmoid(slope x) and 1 - s, each with its digits in both tails."""
    e = tl.exp2(x * (slope * -LOG2E))
    s = reciprocal(e + 1.0)
    return s, minimum(e, 1e38) * s  # an infinite e would meet s = 0


@device_function
def expm1_series(x: tl.tensor, PRECISE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where e^x - 1 cancels too many digits, and its Taylor series there."""
    if PRECISE:
        small = tl.abs(x) < 0.25
        tail = (((x * (1 / 720) + 1 / 120) * x + 1 / 24) * x + 1 / 6) * x + 0.5
    else:
        small = tl.abs(x) < 1 / 128
        tail = 0.5
    return small, (x * tail + 1.0) * x


@device_function
def expm1(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    small, series = expm1_series(x, PRECISE)
    return tl.where(small, series, exp(x) - 1.0)


@device_function
def log1p_unit(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """log(1 + x) for x in [0, 1]."""
    if PRECISE:
        p = ((x * -0.00853915937 + 0.0440894481) * x - 0.107681442) * x + 0.177452216
        p = (((p * x - 0.244954554) * x + 0.332754785) * x - 0.499974053) * x + 0.999999806
    else:
        p = (((x * 0.0413472746 - 0.15742716) * x + 0.30630091) * x - 0.496977806) * x + 0.999943278
    return p * x


@device_function
def normal_tail(t: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """P(X > t) for a standard normal X and t >= 0.

    Its logarithm is nearly a parabola, so one `exp2` of a polynomial replaces erf. The leading
    coefficients are negative: beyond the fitted range the result falls to zero without a clamp.
    """
    if PRECISE:
        p = ((t * -1.47513784e-6 + 2.35860879e-5) * t - 1.13811147e-4) * t - 3.04425866e-4
        p = ((p * t + 0.00727140512) * t - 0.0526319624) * t - 0.459165923
        p = (p * t - 1.15111013) * t - 0.999999899
    else:
        p = ((t * -3.87031843e-4 + 0.00655990783) * t - 0.0507699267) * t - 0.460799864
        p = (p * t - 1.1506031) * t - 1.00002791
    return tl.exp2(p)


@device_function
def normal_tail_for_bf16(t: tl.tensor) -> tl.tensor:
    """The same with a cubic, which has the digits of bf16 but not those of fp16."""
    return tl.exp2(((t * -0.0229016468 - 0.503346264) * t - 1.12868690) * t - 1.00235569)
