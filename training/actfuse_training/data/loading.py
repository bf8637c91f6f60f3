"""Finding the reader for a name or a path."""

from pathlib import Path

from actfuse_training.data import cache
from actfuse_training.data.dataset import Dataset
from actfuse_training.data.digits import digits

DATASET_NAMES = ("digits",)


def load_dataset(name_or_path: str | Path, *, img_size: int | None = None) -> Dataset:
    if name_or_path != "digits":
        raise ValueError(f"unknown data set {name_or_path}")
    return cache.load(digits(img_size))
