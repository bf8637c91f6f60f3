"""A validation split for data that comes without one."""

import dataclasses
from pathlib import Path

import numpy as np

from actfuse_training.data import cache
from actfuse_training.data.dataset import DataError, Dataset
from actfuse_training.data.decode import CHUNK
from actfuse_training.data.holdout import held_out
from actfuse_training.data.seen import image_hashes
from actfuse_training.data.source import Contents, Part, Source, digest


def with_validation(dataset: Dataset, fraction: float) -> Dataset:
    """Moves that fraction of each class from the training split to a new validation split.

    The two are a cache entry of their own, since a training split may not fit in memory.
    """
    if not fraction:
        return dataset
    if dataset.val is not None or not dataset.classes:
        has = "a validation split" if dataset.classes else "no labels"
        raise DataError(f"--val-fraction does not apply: {dataset.name} has {has}")

    def part(rows: np.ndarray) -> Part:
        images, starts = dataset.train.images.numpy(), range(0, len(rows), CHUNK)
        chunks = (images[rows[start : start + CHUNK]] for start in starts)
        return Part(dataset.train.labels.numpy()[rows], chunks)

    def read(scratch: Path) -> Contents:
        labelled = dataset.train.labelled()
        keys = [str(value) for value in image_hashes(labelled)]
        val = np.flatnonzero(held_out(labelled.labels.numpy(), keys, fraction))
        if not len(val):
            raise DataError(f"{dataset.name} has too few training images for --val-fraction")
        train = np.delete(np.arange(len(dataset.train)), val)
        return Contents(list(dataset.classes), {"train": part(train), "val": part(val)})

    origin = f"{dataset.fingerprint} with {fraction} for validation"
    source = Source(
        name=dataset.name,
        origin=origin,
        signature=origin,
        img_size=dataset.img_size,
        style=dataset.style,
        read=read,
        drops_copies=True,
    )
    divided = cache.load(source)
    fingerprint = digest([dataset.fingerprint, divided.fingerprint])
    return dataclasses.replace(
        dataset, train=divided.train, val=divided.val, fingerprint=fingerprint
    )
