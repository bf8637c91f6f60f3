"""Tiny-ImageNet (Stanford CS231n). Its `test/` has no labels, so `val/` is the test split."""

import dataclasses
import os
import shutil
from pathlib import Path

from actfuse_training.data.dataset import DataError, ReadOptions
from actfuse_training.data.download import Download
from actfuse_training.data.files import Scanner
from actfuse_training.data.listing import Listing, decode_listing, listing_source
from actfuse_training.data.source import Contents, Source

NAME = "tiny-imagenet"
FOLDER = "tiny-imagenet-200"
ARCHIVE = Download(
    f"http://cs231n.stanford.edu/{FOLDER}.zip", f"{FOLDER}.zip", "90528d7ca1a48142e341f4ef8d21d0de"
)
ANNOTATIONS = "val/val_annotations.txt"


def tiny_imagenet(img_size: int | None) -> Source:
    size = img_size or 64

    def read(scratch: Path) -> Contents:
        shutil.unpack_archive(ARCHIVE.fetch(scratch), scratch)
        return decode_listing(_list(scratch / FOLDER), size, ReadOptions())

    return Source(
        name=NAME, origin=NAME, signature=ARCHIVE.md5, img_size=size, style="imagenet", read=read
    )


def is_tiny_imagenet(root: Path) -> bool:
    return (root / "wnids.txt").is_file() and (root / ANNOTATIONS).is_file()


def tiny_imagenet_folder(root: Path, img_size: int | None) -> Source:
    source = listing_source(root, _list(root), img_size, ReadOptions(smallest_size=32))
    return dataclasses.replace(source, style="imagenet")


def _rows(path: Path) -> list[list[str]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise DataError(f"cannot read {path}: {error}") from error
    return [fields for line in lines if (fields := line.split())]


def _list(root: Path) -> Listing:
    classes = sorted({row[0] for row in _rows(root / "wnids.txt")})
    labels = {name: label for label, name in enumerate(classes)}
    scanner = Scanner()
    train = []
    for name, label in labels.items():
        if not (images := scanner.images(str(root / "train" / name))):
            raise DataError(f"the class folder {root / 'train' / name} has no images")
        train += [(path, label) for path in images]

    # By file name, which also serves copies whose val/ has been sorted into class folders.
    annotations = root / ANNOTATIONS
    unlabelled = {os.path.basename(path): path for path in scanner.images(str(root / "val"))}
    test = []
    for filename, *fields in _rows(annotations):
        if not fields or fields[0] not in labels:
            raise DataError(f"{annotations}: the class of {filename} is not in wnids.txt")
        if filename not in unlabelled:
            raise DataError(f"{annotations}: {filename} is missing from val/ or is listed twice")
        test.append((unlabelled.pop(filename), labels[fields[0]]))
    if unlabelled:
        raise DataError(f"{next(iter(unlabelled.values()))} has no line in {annotations}")
    if not test:
        raise DataError(f"{root / 'val'} has no images")
    return Listing(classes, {"train": train, "test": test})
