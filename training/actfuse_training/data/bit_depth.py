"""How many bits a set's 16-bit files use. Cameras and scanners often fill only 10, 12 or 14."""

import contextlib
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actfuse_models.pixels import ImageError, grey_values, opened
from actfuse_training.data.dataset import DataError
from actfuse_training.data.decode import map_chunks
from actfuse_training.data.source import BitDepth

_DEPTHS = (8, 10, 12, 14, 16)
_ALWAYS_8_BITS = (".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".avif")
TOO_DARK_BITS = 4  # with this many of its high bits unused, an image keeps 16 levels or fewer


class _Range(NamedTuple):
    """The values of one 16-bit file."""

    path: str
    largest: int
    bright: int  # the 99.9th percentile, which a few hot pixels do not move
    is_colour: bool


def _is_16_bit_colour(image: Any) -> bool:
    """Pillow decodes such a file to its high 8 bits. Only the raw mode, as RGB;16B, shows it."""
    return any(re.search(";16[BLN]", str(tile.args)) for tile in image.tile)


def _ranges(paths: Sequence[str]) -> list[_Range]:
    ranges = []
    for path in paths:
        with contextlib.suppress(ImageError), opened(path) as image:  # decoding reports bad files
            values = grey_values(image)
            is_colour = values is None and _is_16_bit_colour(image)
            if is_colour:
                values = np.asarray(image.convert("RGB")).astype(np.uint16) << 8
            if values is not None:
                bright = int(np.quantile(values, 0.999, method="lower"))
                ranges.append(_Range(path, int(values.max()), bright, is_colour))
    return ranges


def bits_for(value: float) -> int:
    return next(depth for depth in _DEPTHS if value < 2**depth)


def choose_bit_depth(paths: Sequence[str], given: int | None) -> BitDepth | None:
    """`given`, or else the smallest depth that holds every value. None if no file has 16 bits."""
    candidates = [path for path in paths if not path.lower().endswith(_ALWAYS_8_BITS)]
    ranges = [found for chunk in map_chunks(_ranges, candidates) for found in chunk]
    if not ranges:
        return None
    brightest = max(ranges, key=lambda found: found.largest)
    bits = given or bits_for(brightest.largest)
    typical = bits_for(statistics.median_low(found.bright for found in ranges))
    if not given and bits - typical >= TOO_DARK_BITS:
        raise DataError(
            f"the 16-bit images could have {typical} or {bits} bits: most of their pixels fit in "
            f"{typical}, but {brightest.path} reaches {brightest.largest}. Give --bit-depth"
        )
    colour = next((found for found in ranges if found.is_colour), None)
    if colour and bits < 16:
        raise DataError(
            f"{colour.path} holds {bits}-bit colour in a 16-bit file, of which Pillow reads only "
            "the high 8 bits: save such files with 8 bits, or accept the loss with --bit-depth 16"
        )
    return BitDepth(bits, detected=not given, largest_value=brightest.largest)
