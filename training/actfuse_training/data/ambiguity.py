"""Recognising folders that may not be classes: splits, folds, masks and the like.

Read as classes, they would train without an error and give a score that means nothing.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from actfuse_training.data.dataset import DataError
from actfuse_training.data.layout import FILLER, words

_TRAIN = re.compile("train(ing)?")
_HELD_OUT = re.compile("test(ing)?|val(id(ation)?)?|eval(uation)?|dev|holdout")
_NOT_A_CLASS = re.compile(
    "training|test(ing)?|val(idation)?"  # `train` and `valid` are also names of real classes
    "|(all|jpeg|png|raw)?(images|imgs)|annotations|thumbnails|unlabell?ed|unsorted"
)
_NUMBERED_PART = re.compile(r"(^| )(fold|part|batch|shard|chunk|split|(sub)?set|images) \d+$")

_AS_CLASSES = "If they are classes, give --class-level 1"


def _rest_of_name(folder: str, split: re.Pattern[str]) -> str | None:
    """The name without its split word and filler; None if it has no such split word."""
    pattern = re.compile(f"({split.pattern}){FILLER}*")
    parts = words(folder)
    if not any(pattern.fullmatch(word) for word in parts):
        return None
    return " ".join(w for w in parts if not (pattern.fullmatch(w) or re.fullmatch(FILLER, w)))


def _subfolders(folder: str, images: Sequence[str]) -> set[str]:
    """The names of the folders directly inside `folder` that hold images."""
    paths = (image[len(folder) + 1 :].partition(os.sep) for image in images)
    return {name for name, separator, _ in paths if separator}


def require_classes(folders: Mapping[str, Sequence[str]]) -> None:
    """Raises `DataError` if these sibling folders, with their images, may not be the classes."""
    inside = {folder: _subfolders(folder, images) for folder, images in folders.items()}
    _refuse_splits(inside)
    _refuse_shared_subfolders(inside)
    for folder in folders:
        parts = words(folder)
        if _NOT_A_CLASS.fullmatch("".join(parts)) or _NUMBERED_PART.search(" ".join(parts)):
            raise DataError(
                f"{folder} does not look like a class. Put each class's images in its own folder "
                f"and move other folders away, or name a CSV file with --labels. {_AS_CLASSES}"
            )


def _refuse_splits(inside: Mapping[str, set[str]]) -> None:
    """As `train_images` and `test_images`, or `seg_train/cat` and `TestSet/cat`."""
    trains, tests = (
        {folder: rest for folder in inside if (rest := _rest_of_name(folder, split)) is not None}
        for split in (_TRAIN, _HELD_OUT)
    )
    for train, train_rest in trains.items():
        for test, test_rest in tests.items():
            if train != test and (train_rest == test_rest or (inside[train] and inside[test])):
                raise DataError(
                    f"{train} and {test} could be splits or classes. Name splits train, val and "
                    "test, with a folder for each class in them, or name a CSV file with --labels. "
                    f"{_AS_CLASSES}"
                )


def _refuse_shared_subfolders(inside: Mapping[str, set[str]]) -> None:
    """As `fold_0/cat` and `fold_1/cat`, `cat/train` and `dog/train`, or `cat/masks`."""
    counts = Counter(name for names in inside.values() for name in sorted(names))
    if len(counts) < 2:  # one name, as in <class>/images, can be no set of classes
        return
    (shared, count), (other, _) = counts.most_common(2)
    if count > 1:
        first, second = [folder for folder, names in inside.items() if shared in names][:2]
        raise DataError(
            f"{first} and {second} both hold a folder {shared!r}, so the classes could be at "
            f"either level. Give --class-level 1 for classes like {os.path.basename(first)!r}, "
            f"with every image below them, or --class-level 2 for {shared!r} and {other!r}"
        )
