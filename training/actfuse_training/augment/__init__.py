"""Augmentation of whole batches on their device.

Each transform is a pure function of uint8 images and `draws`, a table of uniform random numbers
with one row per image. So it can be compiled and captured as part of a step, and the same draws
give the same views whatever the backend or the number of ranks.
"""

from actfuse_training.augment.finetune import FinetuneAugment
from actfuse_training.augment.multicrop import MultiCrop
from actfuse_training.augment.normalise import INPUT_SCALES, Normalise
from actfuse_training.augment.styles import STYLE_NAMES, Style, get_style

__all__ = [
    "INPUT_SCALES",
    "STYLE_NAMES",
    "FinetuneAugment",
    "MultiCrop",
    "Normalise",
    "Style",
    "get_style",
]
