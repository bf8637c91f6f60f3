"""Image folders: a folder per class, with or without split folders above them."""

import dataclasses
import os
import unicodedata
from itertools import compress
from pathlib import Path

import numpy as np

from actfuse_training.data.ambiguity import require_classes
from actfuse_training.data.dataset import DataError, ReadOptions
from actfuse_training.data.files import Listing, Scanner, listing_source
from actfuse_training.data.holdout import held_out
from actfuse_training.data.source import Source, note

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

Classes = dict[str, list[str]]  # the image paths of each class name


def image_folder(root: Path, img_size: int | None, options: ReadOptions) -> Source:
    scanner = Scanner()
    splits = _scan(str(root), scanner, options.fixed_class_level)
    if scanner.skipped:
        note(f"skipped {len(scanner.skipped)} file(s) that are not images: {scanner.skipped[0]}")
    source = listing_source(root, _label(root, splits), img_size, "cifar", options)
    return dataclasses.replace(source, drops_copies=options.data_version > 1)


def is_held_out_split(path: Path) -> bool:
    """Whether `path` is a validation or test folder beside a train folder."""
    if not path.is_dir() or SPLIT_NAMES.get(path.name.lower(), "train") == "train":
        return False
    return any(SPLIT_NAMES.get(other.name.lower()) == "train" for other in path.parent.iterdir())


def _composed(text: str) -> str:
    # macOS stores an accented letter as two characters, and other systems as one.
    return unicodedata.normalize("NFC", text)


def _no_classes(folder: str) -> DataError:
    return DataError(f"{folder} has no class folders: expected images in {folder}/<class>/")


def _classes(
    folders: list[str], scanner: Scanner, level: int | None, *, is_train: bool = True
) -> Classes:
    """The classes of one split, whose top folders are `folders`."""
    if level == 2:
        folders = [inner for folder in folders for inner in _class_folders(folder, scanner)]
    found = {}
    for folder in folders:
        images = scanner.images(folder)
        if not images and any(Path(folder).rglob("*.safetensors")):
            continue  # `--data .` puts runs/ beside the classes
        found[folder] = images
    if level is None and len(found) > 1:
        require_classes(found)
    classes: Classes = {}
    for folder, images in found.items():
        if is_train and not images:
            raise DataError(f"the class folder {folder} has no images")
        # A name that is not valid UTF-8 keeps its bytes as escapes, so that it can be printed.
        name = os.fsencode(os.path.basename(folder)).decode(errors="backslashreplace")
        classes.setdefault(_composed(name), []).extend(images)
    return classes


def _class_folders(parent: str, scanner: Scanner) -> list[str]:
    folders, images = scanner.children(parent)
    if images:
        raise DataError(f"{images[0]} has no class: --class-level 2 expects it in a subfolder")
    return folders


def _scan(root: str, scanner: Scanner, level: int | None) -> dict[str, Classes]:
    """The classes of each labelled split. Data without split folders is all `train`."""
    folders, loose = scanner.children(root)
    if not folders:
        raise _no_classes(root)
    if loose:
        note(f"skipped {len(loose)} image(s) outside any class folder: {loose[0]}")
    named = [folder for folder in folders if os.path.basename(folder).lower() in SPLIT_NAMES]
    others = [folder for folder in folders if folder not in named]
    inside = {folder: scanner.children(folder) for folder in named}
    # `train` beside `bus` and `car`, with images directly in it, is a class.
    if not named or (len(named) == 1 and others and not inside[named[0]][0]):
        if not (classes := _classes(folders, scanner, level)):
            raise _no_classes(root)
        return {"train": classes}

    places: dict[str, str] = {}
    for folder in named:
        split = SPLIT_NAMES[os.path.basename(folder).lower()]
        if places.setdefault(split, folder) != folder:
            raise DataError(f"{places[split]} and {folder} could each be the {split} split")
    if "train" not in places:
        raise DataError(f"{named[0]} looks like a split, but {root} has no train folder")

    splits = {}
    for split, folder in places.items():
        class_folders, images = inside[folder]
        if class_folders and images:
            raise DataError(f"{images[0]} has no class: it is beside the class folders")
        classes = _classes(class_folders, scanner, level, is_train=split == "train")
        if any(classes.values()):
            splits[split] = classes
        elif split == "train":
            raise _no_classes(folder)
        else:
            note(f"skipped {folder}: it has no images in class folders")
    for folder in others:
        if len(places) == 1 and Scanner().images(folder):
            raise DataError(
                f"{folder} could be a split or a class beside {places['train']}: "
                "name it val or test, or move it"
            )
        note(f"skipped {folder}: it is not a train, val or test folder")
    return splits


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


def _label(root: Path, splits: dict[str, Classes]) -> Listing:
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


def _hold_out(root: Path, files: list[tuple[str, int]]) -> dict[str, list[tuple[str, int]]]:
    prefix = os.path.join(root, "")
    keys = [_composed(path.removeprefix(prefix)) for path, _ in files]
    test = held_out(np.array([label for _, label in files]), keys)
    if not test.any():
        raise DataError(f"{root} has one image per class, which leaves none to test on")
    note(f"{root} has no test split: holding out {test.sum()} of its {len(files)} images")
    return {"train": list(compress(files, ~test)), "test": list(compress(files, test))}
