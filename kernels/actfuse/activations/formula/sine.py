"""The sine and cosine of any fp32 number, as a device function.

`tl.sin` repeats its long code for huge arguments for each element. Here that code is a short loop,
which runs only for a tile that holds such an argument.
"""

import triton.language as tl

from actfuse.kernels.launch import device_function

# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = tl.constexpr(1.5 * 2.0**23)
_LARGE = tl.constexpr(4096.0)

# Floats that lie very near a multiple of 2 pi, each with its excess over that multiple. They come
# from continued fractions, and each is at most 2^9 times the one before.
_MODULI = tl.constexpr(
    (
        (150.79645, 3.8159618e-07), (35814.156, -9.236429e-07),
        (10838702.0, 7.640095e-08), (2.4801866e09, 9.1621246e-08),
        (7.039803e11, 6.4404674e-08), (2.7318339e14, -1.591391e-07),
        (4.059067e16, -1.1297551e-05), (9.780921e18, 8.500209e-07),
        (8.710796e21, -1.5171977e-07), (6.494101e23, 5.8658905e-08),
        (1.8552734e26, 2.5871428e-08), (6.618427e28, -7.663962e-07),
        (1.5182283e31, -6.670323e-08), (6.658797e33, -2.3717028e-07),
        (9.995035e35, -5.566068e-07),
    )
)  # fmt: skip
_MODULUS_COUNT = tl.constexpr(len(_MODULI.value))


@device_function
def sin_cos(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Minimax polynomials in r, where x = r + k pi / 2 and |r| <= pi / 4."""
    largest, correction = tl.max(tl.abs(x)), tl.zeros(x.shape, tl.float32)
    if largest > _LARGE:  # Triton does not pipeline a loop that holds another, except under an `if`
        x, correction = _without_whole_turns(x, largest)
    shifted = x * 0.6366197723675814 + _ROUNDER
    k, quadrant = shifted - _ROUNDER, tl.cast(shifted, tl.int32, bitcast=True)
    # pi / 2 in three parts. The first two have 12 bits, so that k times either is exact.
    r = x - k * 1.57080078125 + k * 4.453584551811218e-06 + k * 8.705515695504166e-10 + correction
    q = r * r
    sine = ((q * -0.000195143695 + 0.00833215415) * q - 0.166666545) * q * r + r
    cosine = ((q * -0.0013591009 + 0.0416557146) * q - 0.499998837) * q + 1.0
    odd = (quadrant & 1) == 1
    sine, cosine = tl.where(odd, cosine, sine), tl.where(odd, -sine, cosine)
    first_half = (quadrant & 2) == 0
    return tl.where(first_half, sine, -sine), tl.where(first_half, cosine, -cosine)


@device_function
def _without_whole_turns(x: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A number up to `_LARGE` and a small correction, whose sum is x minus a multiple of 2 pi."""
    correction = tl.zeros(x.shape, tl.float32)
    while largest > _LARGE:
        modulus, excess = 0.0, 0.0
        for index in tl.static_range(_MODULUS_COUNT):
            fits = largest > _MODULI[index][0]
            modulus = tl.where(fits, _MODULI[index][0], modulus)
            excess = tl.where(fits, _MODULI[index][1], excess)
        # Each half of the modulus has 12 bits, so both products and the remainder are exact.
        head = tl.cast(tl.cast(modulus, tl.int32, bitcast=True) & -4096, tl.float32, bitcast=True)
        quotient = x * (1.0 / modulus) + _ROUNDER - _ROUNDER
        x = x - quotient * head - quotient * (modulus - head)
        correction += quotient * excess
        largest = modulus * 0.51
    return x, correction
