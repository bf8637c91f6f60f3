"""Finding image files, and turning labelled lists of them into a source."""

import contextlib
import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actfuse_models.pixels import UNSUPPORTED_SUFFIXES, Decoder, ImageError, opened
from actfuse_training.data.bit_depth import choose_bit_depth
from actfuse_training.data.dataset import DataError, ReadOptions
from actfuse_training.data.decode import decode_files
from actfuse_training.data.source import Contents, Part, Source, default_size, digest, file_state

MAX_DEPTH = 16  # of folders inside a class
_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif", ".jp2")
_NETPBM = (".pbm", ".pgm", ".ppm", ".pnm")
IMAGE_SUFFIXES = (*_JPEG, *_NETPBM, ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
_SYSTEM_NAMES = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "__pycache__",
    "desktop.ini",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}


class Listing(NamedTuple):
    classes: list[str]
    splits: dict[str, list[tuple[str, int]]]  # paths and labels
    held_out: bool = False  # True if actfuse chose the test split


@dataclass
class Scanner:
    """Walks folders in sorted order, and ignores hidden and system entries."""

    skipped: list[str] = field(default_factory=list)  # visible files that are not images

    def children(self, folder: str) -> tuple[list[str], list[str]]:
        """The folders and the images directly in `folder`."""
        folders, images = [], []
        try:
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                name = entry.name.lower()
                if name.startswith(".") or name in _SYSTEM_NAMES:
                    continue
                if entry.is_dir():
                    folders.append(entry.path)
                elif name.endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES):
                    images.append(entry.path)
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    raise DataError(f"cannot read {entry.path}: it is a broken link")
                else:
                    self.skipped.append(entry.path)
        except OSError as error:
            raise DataError(f"cannot read {error.filename or folder}: {error.strerror}") from error
        return folders, images

    def images(self, folder: str, depth: int = 0) -> list[str]:
        """The images anywhere below `folder`."""
        if depth > MAX_DEPTH:
            raise DataError(f"{folder} is over {MAX_DEPTH} folders deep; is it a loop of links?")
        folders, images = self.children(folder)
        return images + [path for inner in folders for path in self.images(inner, depth + 1)]


def decode_listing(listing: Listing, size: int, options: ReadOptions) -> Contents:
    paths = [path for files in listing.splits.values() for path, _ in files]
    depth = choose_bit_depth(paths, options.fixed_bit_depth)
    decoder = Decoder(size, depth.bits if depth else None, options.data_version > 1)
    parts = {
        split: Part(
            np.array([label for _, label in files]),
            decode_files([path for path, _ in files], decoder),
        )
        for split, files in listing.splits.items()
    }
    return Contents(listing.classes, parts, depth)


def _typical_side(files: list[tuple[str, int]]) -> float:
    sides = []
    for path, _ in files[:: max(1, len(files) // 32)]:
        with contextlib.suppress(ImageError), opened(path) as image:  # decoding reports bad files
            sides.append(min(image.size))
    return statistics.median(sides or [0])


def listing_source(
    root: Path, listing: Listing, img_size: int | None, style: str, options: ReadOptions
) -> Source:
    signature = digest(
        f"{split} {listing.classes[label]} {file_state(path)}"
        for split, files in listing.splits.items()
        for path, label in files
    )
    size = img_size or default_size(_typical_side(listing.splits["train"]))
    return Source(
        name=root.name,
        origin=str(root),
        signature=digest([signature, str(options.data_version), *listing.classes]),
        img_size=size,
        style=style,
        read=lambda scratch: decode_listing(listing, size, options),
        bit_depth=options.fixed_bit_depth,
        held_out=listing.held_out,
    )
