"""From one image to square RGB uint8 pixels, the same way in training and in use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

# Image formats that Pillow does not read. Skipping them would silently train on part of the data.
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm", ".nii", ".nii.gz", ".dng", ".cr2", ".nef")
_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation, and Pillow's default for it
_MAX_CLIPPED = 0.001  # the fraction of an image's pixels that may exceed the bit depth


class ImageError(ValueError):
    """A file cannot be read as an image. The message names it and the cause."""


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """The image in a file. Whatever goes wrong while it is in use is reported with its path."""
    try:
        if os.path.islink(path) and not os.path.exists(path):
            raise ValueError("it is a broken link")
        if path.lower().endswith(UNSUPPORTED_SUFFIXES):
            raise ValueError("convert this format to PNG or JPEG")
        with Image.open(path) as image:
            _seek_main_frame(image)
            yield image
    except UnidentifiedImageError as error:
        raise ImageError(f"cannot read {path}: it is damaged or not an image") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise ImageError(f"cannot read {path}: {error}") from error


def _seek_main_frame(image: Any) -> None:
    frames = getattr(image, "n_frames", 1)
    if frames == 1 or image.format == "MPO":  # a camera's JPEG, followed by previews or depth maps
        return
    if image.format == "TIFF":
        sizes = {}
        for page in range(frames):
            image.seek(page)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1:  # marked as a preview
                sizes[page] = image.size
        main = max(sizes, key=lambda page: sizes[page], default=0)
        others = [size for page, size in sizes.items() if page != main]
        if all(width < sizes[main][0] and height < sizes[main][1] for width, height in others):
            image.seek(main)
            return
    raise ValueError(f"it has {frames} frames: a 3-D stack or an animation, not one image")


def grey_values(image: Image.Image) -> np.ndarray | None:
    """The pixels of a grey image of more than 8 bits; None for any other image."""
    if not image.mode.startswith("I"):
        return None
    values = np.asarray(image)
    if values.min() < 0 or values.max() > 65535:
        raise ValueError("its values are outside 0 to 65535; save it with 8 or 16 bits")
    return values


def _to_8_bits(values: np.ndarray, bit_depth: int, *, invert: bool) -> Image.Image:
    """Pillow's own conversion would clip 16-bit values at 255."""
    levels = values >> (bit_depth - 8)
    if (levels > 255).mean() > _MAX_CLIPPED:
        raise ValueError(
            f"its values reach {values.max()}, which does not fit in {bit_depth} bits: "
            "give a larger --bit-depth"
        )
    levels = levels.clip(max=255).astype(np.uint8)
    return Image.fromarray(255 - levels if invert else levels)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.has_transparency_data:  # the colour under transparent pixels is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def centre_square(image: Image.Image, size: int) -> np.ndarray:
    """(3, size, size): the central square of an 8-bit image, resized."""
    image = _to_rgb(image)
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    return np.asarray(image).transpose(2, 0, 1)


def _is_white_zero_tiff(image: Any) -> bool:
    """Pillow inverts such a file if it has 8 bits, but not if it has 16."""
    tag = ExifTags.Base.PhotometricInterpretation
    return image.format == "TIFF" and image.tag_v2.get(tag, _WHITE_IS_ZERO) == _WHITE_IS_ZERO


@dataclass(frozen=True)
class Decoder:
    """Gives (3, size, size) pixels: the central square of an image, turned upright."""

    size: int
    bit_depth: int | None = None  # the bits in use in 16-bit images; None refuses those
    inverts_white_zero: bool = True  # 0.1.0 did not, so its models saw such TIFFs as negatives

    def from_file(self, path: str) -> np.ndarray:
        with opened(path) as image:
            # A large JPEG decodes faster at a smaller scale. Its size is then rounded up, which
            # would move the centre unless the true extent is cut out.
            draft = image.draft(None, (4 * self.size, 4 * self.size))
            if draft and draft[1][2:] != image.size:
                image = image.resize(image.size, Image.Resampling.BICUBIC, box=draft[1])
            return self.from_image(image)

    def from_image(self, image: Image.Image) -> np.ndarray:
        invert = self.inverts_white_zero and _is_white_zero_tiff(image)
        image = ImageOps.exif_transpose(image)
        if (values := grey_values(image)) is not None:
            if self.bit_depth is None:
                raise ValueError("it has 16-bit pixels: set bit_depth to the bits that they use")
            image = _to_8_bits(values, self.bit_depth, invert=invert)
        return centre_square(image, self.size)
