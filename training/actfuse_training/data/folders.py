"""Labels from folder names: a folder per class, with or without split folders above them."""

import os

from actfuse_training.data.ambiguity import require_classes
from actfuse_training.data.dataset import DataError, ReadOptions
from actfuse_training.data.files import Scanner, composed
from actfuse_training.data.layout import exact_split, split_folders, without_repeat
from actfuse_training.data.listing import Classes
from actfuse_training.data.source import note


def _no_classes(folder: str) -> DataError:
    return DataError(
        f"{folder} has no class folders: put the images in {folder}/<class>/, "
        "or name a CSV file of their labels with --labels"
    )


def _classes(
    folders: list[str], scanner: Scanner, level: int | None, *, is_train: bool = True
) -> Classes:
    """The classes of one split, whose top folders are `folders`."""
    if level == 2:
        folders = [inner for folder in folders for inner in _class_folders(folder, scanner)]
    found = {f: scanner.images(f) for f in folders if not scanner.holds_only_runs(f)}
    if level is None and len(found) > 1:
        require_classes(found)
    classes: Classes = {}
    for folder, images in found.items():
        if is_train and not images:
            raise DataError(f"the class folder {folder} has no images")
        # A name that is not valid UTF-8 keeps its bytes as escapes, so that it can be printed.
        name = os.fsencode(os.path.basename(folder)).decode(errors="backslashreplace")
        classes.setdefault(composed(name), []).extend(images)
    return classes


def _class_folders(parent: str, scanner: Scanner) -> list[str]:
    folders, images = scanner.children(parent)
    if images:
        raise DataError(f"{images[0]} has no class: --class-level 2 expects it in a subfolder")
    return folders


def _named_splits(folders: list[str], scanner: Scanner, options: ReadOptions) -> dict[str, str]:
    """A name such as `training_set` is a split's only if that folder holds class folders."""
    named = split_folders(folders)
    trains = [without_repeat(f, scanner) for f, split in named.items() if split == "train"]
    if options.data_version > 1 and all(scanner.children(folder)[0] for folder in trains):
        return named
    return {folder: split for folder, split in named.items() if exact_split(folder)}


def class_folders(root: str, scanner: Scanner, options: ReadOptions) -> dict[str, Classes]:
    """The classes of each labelled split. Data without split folders is all `train`."""
    level = options.fixed_class_level
    folders, loose = scanner.children(root)
    if not folders:
        raise _no_classes(root)
    if loose:
        note(f"skipped {len(loose)} image(s) outside any class folder: {loose[0]}")
    named = _named_splits(folders, scanner, options)
    others = [folder for folder in folders if folder not in named]
    inside = {folder: scanner.children(without_repeat(folder, scanner)) for folder in named}
    # `train` beside `bus` and `car`, with images directly in it, is a class.
    if not named or (len(named) == 1 and others and not inside[min(named)][0]):
        if not (classes := _classes(folders, scanner, level)):
            raise _no_classes(root)
        return {"train": classes}

    places: dict[str, str] = {}
    for folder, split in named.items():
        if places.setdefault(split, folder) != folder:
            raise DataError(f"{places[split]} and {folder} could each be the {split} split")
    if "train" not in places:
        raise DataError(f"{min(named)} looks like a split, but {root} has no train folder")

    splits = {}
    for split, folder in places.items():
        inner, images = inside[folder]
        if inner and images:
            raise DataError(f"{images[0]} has no class: it is beside the class folders")
        classes = _classes(inner, scanner, level, is_train=split == "train")
        if any(classes.values()):
            splits[split] = classes
        elif split == "train":
            raise _no_classes(folder)
        else:
            note(f"skipped {folder}: it has no images in class folders")
    for folder in others:
        if len(places) == 1 and scanner.images(folder):
            raise DataError(
                f"{folder} could be a split or a class beside {places['train']}: "
                "name it val or test, or move it"
            )
        note(f"skipped {folder}: it is not a train, val or test folder")
    return splits
