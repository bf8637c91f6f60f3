"""Data sets by name or path, decoded once into uint8 and served in batches on the device."""

from actfuse_training.data.batches import BatchSource
from actfuse_training.data.dataset import DataError, Dataset, Split
from actfuse_training.data.loading import DATASET_NAMES, load_dataset

__all__ = ["DATASET_NAMES", "BatchSource", "DataError", "Dataset", "Split", "load_dataset"]
