"""What a model file records about its training data, and which images it may be tested on."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actfuse_models import SavedModel
from actfuse_training.config import ADDED_SETTINGS, DATA_ACCESS, NO_LABELS, READ_OPTIONS, RunConfig
from actfuse_training.data import DataError, Dataset, ReadOptions, Split, load_dataset
from actfuse_training.data.bit_depth import TOO_DARK_BITS, bits_for
from actfuse_training.data.layout import is_held_out_split
from actfuse_training.data.seen import NO_HASHES, SeenImages, found_in
from actfuse_training.data.source import note
from actfuse_training.data.validation import with_validation

_SEEN = "seen_images"


def data_notes(config: RunConfig, dataset: Dataset, pretraining: np.ndarray) -> dict[str, Any]:
    """For `save_model`. `pretraining` has the hashes of images that earlier runs trained on."""
    return {
        **{name: getattr(config, name) for name in (*DATA_ACCESS, "input_scale", "val_fraction")},
        "classes": dataset.classes,
        "mean": dataset.mean,
        "std": dataset.std,
        _SEEN: SeenImages.of(dataset, pretraining).as_note(),
    }


def training_hashes(saved: SavedModel) -> np.ndarray:
    """Of the images that the model was trained on, as far as its file records them."""
    return SeenImages.from_note(saved.notes[_SEEN]).train if saved.notes.get(_SEEN) else NO_HASHES


def require_unseen_images(
    dataset: Dataset, hashes: np.ndarray, model: Path | str, remedy: str = ""
) -> None:
    if len(hashes) and len(dataset.test) and found_in(dataset.test, hashes).all():
        raise DataError(f"{model} was trained on all the test images of {dataset.name}{remedy}")


def without_trained_images(dataset: Dataset, hashes: np.ndarray, model: Path | str) -> Dataset:
    """Leaves the images that `model` was trained on out of the test split."""
    require_unseen_images(dataset, hashes, model)
    if not len(hashes) or not (seen := found_in(dataset.test, hashes)).any():
        return dataset
    note(f"leaving out {int(seen.sum())} of {len(seen)} test images: {model} was trained on them")
    return dataclasses.replace(dataset, test=dataset.test.select(~seen))


def evaluation_data(saved: SavedModel, data: str | None, **reading: Any) -> Dataset:
    """`data`, by default the model's own, read as in training and with a fair test split.

    `reading` has fields of `ReadOptions`, which replace the model's unless they are None.
    """
    notes = ADDED_SETTINGS | saved.notes
    if missing := {"data", "classes", "mean", "std", "input_scale"} - notes.keys():
        raise ValueError(
            f"{saved.path} lacks the notes {', '.join(sorted(missing))}: a run records them, "
            "and save_model takes them as keywords"
        )
    data = data or str(notes["data"])
    folder = Path(data).expanduser().absolute()
    is_own = folder.resolve() == Path(notes["data"]).resolve()
    if not is_own and is_held_out_split(folder):
        # As a set of its own it would be split again, and only a fifth of it scored.
        raise ValueError(f"{folder} is one split of a set: give --data {folder.parent}")
    if not notes["classes"] and is_own and not (reading["labels"] or reading["label_column"]):
        raise ValueError(f"{saved.path} was trained without labels: give --data with labels")
    dataset = _load(saved, data, is_own=is_own, **reading)

    if _has_same_training_images(saved, dataset):
        if not saved.spec.num_classes:  # k-NN's neighbours
            dataset = with_validation(dataset, notes["val_fraction"])
        dataset = without_trained_images(dataset, training_hashes(saved), saved.path)
    else:
        if not reading["bit_depth"]:
            require_bright_enough(dataset.bit_depth, dataset.largest_16_bit_value, saved.path)
        dataset = _with_fair_test_split(saved, dataset, is_own=is_own)
    return _relabelled(dataset, notes["classes"], saved.path) if saved.spec.num_classes else dataset


def _load(saved: SavedModel, data: str, *, is_own: bool = True, **given: Any) -> Dataset:
    stored = {name: (ADDED_SETTINGS | saved.notes)[name] for name in READ_OPTIONS}
    if not is_own or stored["labels"] == NO_LABELS:
        stored |= {"labels": None, "label_column": None}
    stored["takes_unlabelled"] = bool(
        is_own and saved.notes["classes"] and not saved.spec.num_classes
    )
    options = ReadOptions(**stored | {name: value for name, value in given.items() if value})
    dataset = load_dataset(data, img_size=saved.spec.img_size, options=options)
    if not dataset.classes:
        raise DataError(f"{dataset.name} has no labels to score against")
    return dataset


def _has_same_training_images(saved: SavedModel, dataset: Dataset) -> bool:
    """The mean and standard deviation are exact in float64, so they identify a training split."""
    found, stored = [dataset.mean, dataset.std], [saved.notes["mean"], saved.notes["std"]]
    return np.array_equal(found, stored)


def require_bright_enough(bit_depth: int | None, largest_value: int | None, model: Path) -> None:
    if bit_depth and largest_value and bit_depth - bits_for(largest_value) >= TOO_DARK_BITS:
        raise DataError(
            f"{model} reads 16-bit files as {bit_depth}-bit, but these use only "
            f"{bits_for(largest_value)} bits: give --bit-depth"
        )


def _seen_images(saved: SavedModel) -> SeenImages | None:
    """From the model file, or for one without that record, from its data if that is unchanged."""
    if saved.notes.get(_SEEN):
        return SeenImages.from_note(saved.notes[_SEEN])
    location = Path(saved.notes["data"])
    if not location.is_absolute():  # a built-in set, which loading could download
        return SeenImages(NO_HASHES, NO_HASHES)
    try:
        dataset = _load(saved, str(location))
    except DataError:
        return None
    return SeenImages.of(dataset) if _has_same_training_images(saved, dataset) else None


def _with_fair_test_split(saved: SavedModel, dataset: Dataset, *, is_own: bool) -> Dataset:
    """For data whose training split is not the model's."""
    seen = _seen_images(saved)
    if seen is None:
        if dataset.held_out:
            raise DataError(
                f"{saved.path} does not record its training images, and {saved.notes['data']} is "
                f"gone or has changed, so any image of {dataset.name} could be one of them: "
                "restore that folder, or give --data a folder with train/ and test/"
            )
        return dataset
    if dataset.held_out and len(seen.test):
        # Renaming or adding files changes the hold-out, so look for the run's own test images.
        splits = [dataset.train.labelled(), dataset.test]
        tested = [found_in(split, seen.test) for split in splits]
        has_tested = any(mask.any() for mask in tested)
        if is_own and not has_tested:
            raise DataError(f"{dataset.name} no longer holds the test images of {saved.path}")
        if is_own or (has_tested and found_in(dataset.train, seen.train).any()):
            test = _join(splits, tested)
            note(f"scoring {len(test)} images of {dataset.name} that the run itself held out")
            # Only k-NN reads the training split, and selecting copies it into memory.
            train = dataset.train if saved.spec.num_classes else _join(splits, [~m for m in tested])
            return dataclasses.replace(dataset, train=train, test=test)
    return without_trained_images(dataset, seen.train, saved.path)


def _join(splits: list[Split], masks: list[torch.Tensor]) -> Split:
    parts = [split.select(mask) for split, mask in zip(splits, masks, strict=True)]
    return Split(torch.cat([p.images for p in parts]), torch.cat([p.labels for p in parts]))


def _relabelled(dataset: Dataset, classes: list[str], path: Path) -> Dataset:
    """The test split with the model's own class numbers, matched by name."""
    if unknown := [name for name in dataset.classes if name not in classes]:
        raise ValueError(f"{dataset.name} has the class {unknown[0]!r}, unknown to {path}")
    numbers = torch.tensor([classes.index(name) for name in dataset.classes])
    test = Split(dataset.test.images, numbers[dataset.test.labels])
    return dataclasses.replace(dataset, classes=tuple(classes), val=None, test=test)
