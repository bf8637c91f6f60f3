"""Data sets by name or path, decoded once into uint8 and served in batches on the device."""

from actfuse_training.data.batches import BatchSource
from actfuse_training.data.dataset import DataError, Dataset, ReadOptions, Split
from actfuse_training.data.loading import (
    DATASET_NAMES,
    data_location,
    labels_location,
    load_dataset,
)

__all__ = [
    "DATASET_NAMES",
    "BatchSource",
    "DataError",
    "Dataset",
    "ReadOptions",
    "Split",
    "data_location",
    "labels_location",
    "load_dataset",
]
