"""From image files, grouped by split and class, to a source that the cache can decode."""

import contextlib
import os
import statistics
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actfuse_models.pixels import Decoder, ImageError, opened
from actfuse_training.data.bit_depth import choose_bit_depth
from actfuse_training.data.dataset import UNLABELLED, DataError, ReadOptions
from actfuse_training.data.decode import decode_files
from actfuse_training.data.defaults import LARGEST_GLYPH, default_size, default_style
from actfuse_training.data.files import composed
from actfuse_training.data.holdout import held_out
from actfuse_training.data.source import Contents, Part, Source, digest, file_state, note

Classes = dict[str, list[str]]  # the image paths of each class name
Files = list[tuple[str, int]]  # paths and labels


class Listing(NamedTuple):
    classes: list[str]
    splits: dict[str, Files]
    held_out: bool = False  # True if actfuse chose the test split

    def with_unlabelled(self, paths: list[str]) -> "Listing":
        train = self.splits.get("train", []) + [(path, UNLABELLED) for path in paths]
        return self._replace(splits=self.splits | {"train": train})


def _check_against_train(root: Path, train: Classes, split: str, classes: Classes) -> None:
    spellings = {name.casefold().strip(): name for name in train}
    unseen = [name for name in classes if name not in train]
    for name in unseen:
        if twin := spellings.get(name.casefold().strip()):
            raise DataError(
                f"{root}: is {name!r} in {split} the class {twin!r} in train? Rename it"
            )
        if not classes[name]:
            raise DataError(f"{root}: the class folder {name!r} in {split} has no images")
    if len(unseen) == len(classes):
        raise DataError(f"{root}: no class in {split}, such as {unseen[0]!r}, is in train")
    if unseen:
        note(f"no training images for {', '.join(map(repr, unseen))}, found in {split}")


def labelled_listing(root: Path, splits: dict[str, Classes]) -> Listing:
    """Numbers the classes of all splits together, so that a label means the same in each."""
    for split, classes in splits.items():
        _check_against_train(root, splits["train"], split, classes)
    if len(splits["train"]) < 2:
        raise DataError(
            f"{root} has one class to train on, {next(iter(splits['train']))!r}; "
            "give the folder that directly holds the class folders, or train and test"
        )
    names = sorted({name for classes in splits.values() for name in classes})
    files = {
        split: [(path, label) for label, name in enumerate(names) for path in classes.get(name, [])]
        for split, classes in splits.items()
    }
    if "test" not in files:
        if "val" in files:
            files["test"] = files.pop("val")
        else:
            return Listing(names, _hold_out(root, files["train"]), held_out=True)
    return Listing(names, files)


def _hold_out(root: Path, files: Files) -> dict[str, Files]:
    prefix = os.path.join(root, "")
    keys = [composed(path.removeprefix(prefix)) for path, _ in files]
    test = held_out(np.array([label for _, label in files]), keys)
    if not test.any():
        raise DataError(f"{root} has one image per class, which leaves none to test on")
    note(f"{root} has no test split: holding out {test.sum()} of its {len(files)} images")
    return {"train": list(compress(files, ~test)), "test": list(compress(files, test))}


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


def _side_and_greyness(files: Files) -> tuple[float, bool]:
    """The typical shorter side of a sample, and whether its small images are all grey."""
    sides, grey = [], True
    for path, _ in files[:: max(1, len(files) // 32)]:
        with contextlib.suppress(ImageError), opened(path) as image:  # decoding reports bad files
            sides.append(min(image.size))
            if grey and sides[-1] <= LARGEST_GLYPH:
                grey = not np.ptp(np.asarray(image.convert("RGBA"))[..., :3], axis=-1).any()
    return statistics.median(sides or [0]), grey


def listing_source(
    root: Path, listing: Listing, img_size: int | None, options: ReadOptions
) -> Source:
    names = dict(enumerate(listing.classes))
    signature = digest(
        f"{split} {names.get(label)} {file_state(path)}"
        for split, files in listing.splits.items()
        for path, label in files
    )
    side, grey = _side_and_greyness(listing.splits["train"])
    size = img_size or default_size(side, options.smallest_size)
    # Pretraining on more images than fine-tuning must not evict fine-tuning's entry.
    unlabelled = listing.splits["train"][-1][1] == UNLABELLED
    return Source(
        name=root.name,
        origin=f"{root} with unlabelled images" if unlabelled else str(root),
        signature=digest([signature, str(options.data_version), *listing.classes]),
        img_size=size,
        style=default_style(side, grey=grey),
        read=lambda scratch: decode_listing(listing, size, options),
        bit_depth=options.fixed_bit_depth,
        held_out=listing.held_out,
    )
