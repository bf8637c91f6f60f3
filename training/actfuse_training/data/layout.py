"""Recognising the folders above the classes: wrappers, and train, validation and test splits."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from actfuse_training.data.dataset import DataError
from actfuse_training.data.files import MAX_DEPTH, Scanner

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Words that describe files, not what an image shows.
FILLER = r"(images?|imgs?|photos?|pictures?|files|data(set)?|set|split|\d+)"
_SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_NAMES)}){FILLER}*")


def words(path: str) -> list[str]:
    """Of its last component: `TrainSet_01` gives train, set and 01."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", os.path.basename(path))
    return re.findall(r"[^\W\d_]+|\d+", spaced.lower())


def exact_split(path: str) -> str | None:
    return SPLIT_NAMES.get(os.path.basename(path).lower())


def split_in_name(path: str) -> tuple[str, str] | None:
    """The split, and the rest of the name without filler: `seg_test_set` gives test and seg."""
    found = [match for word in words(path) if (match := _SPLIT_WORD.fullmatch(word))]
    if len(found) != 1:
        return None
    rest = [word for word in words(path) if word != found[0][0] and not re.fullmatch(FILLER, word)]
    return SPLIT_NAMES[found[0][1]], " ".join(rest)


def matching_splits(train: str, others: Iterable[str]) -> dict[str, str]:
    """The split of each name that differs from `train` only in that word and in filler."""
    split, rest = split_in_name(train) or (None, None)
    names = {other: split_in_name(other) for other in others} if split == "train" else {}
    return {other: name[0] for other, name in names.items() if name and name[1] == rest}


def split_folders(folders: list[str]) -> dict[str, str]:
    """The split of each of these siblings that is named as one: `val`, or `test_set` if there is
    a `training_set`. Beside `test`, a `test_set` or `test2` is not."""
    exact = {folder: split for folder in folders if (split := exact_split(folder))}
    for folder in sorted(folders, key=lambda folder: folder not in exact):
        group = matching_splits(folder, folders)
        if len(set(group.values())) > 1:
            return exact | {f: split for f, split in group.items() if split not in exact.values()}
    return exact


def is_held_out_split(path: Path) -> bool:
    """Whether `path` is a validation or test folder beside a train folder."""
    if not path.is_dir():
        return False
    while path.name and path.name.lower() == path.parent.name.lower():
        path = path.parent
    if not split_in_name(str(path)):
        return False
    splits = split_folders([str(other) for other in path.parent.iterdir() if other.is_dir()])
    return splits.get(str(path), "train") != "train" and "train" in splits.values()


def _only_folder(parent: str, scanner: Scanner) -> str | None:
    folders, images = scanner.children(parent)
    kept = (folder for folder in folders if not scanner.holds_only_runs(folder))
    first = None if images else next(kept, None)
    return None if first is None or next(kept, None) else first


def wrappers(root: str, scanner: Scanner) -> Iterator[str]:
    """`root`, and then each folder that is alone in the last, as unpacking an archive leaves it."""
    for _ in range(MAX_DEPTH + 1):
        yield root
        inner = _only_folder(root, scanner)
        if inner is None or exact_split(inner):
            return
        root = inner
    raise DataError(f"{root} is over {MAX_DEPTH} folders deep; is it a loop of links?")


def without_repeat(split: str, scanner: Scanner) -> str:
    """`train/train` for a `train` that holds nothing else."""
    inner = _only_folder(split, scanner)
    repeats = inner and os.path.basename(inner).lower() == os.path.basename(split).lower()
    return inner if inner and repeats else split


def images_by_split(root: str, scanner: Scanner) -> dict[str, str]:
    """Every image below `root`, and its split: train, unless its top folder is named as another."""
    folders, loose = scanner.children(root)
    splits = split_folders(folders)
    if "train" not in splits.values():  # a lone `test` is not held out from anything
        splits = {}
    found = dict.fromkeys(loose, "train")
    for folder in folders:
        found |= dict.fromkeys(scanner.images(folder), splits.get(folder, "train"))
    return found
