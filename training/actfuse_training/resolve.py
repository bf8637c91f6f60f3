"""Filling in the settings that a `RunConfig` leaves to the preset, the data or the machine."""

import torch

from actfuse.activations import get_activation
from actfuse_training.config import RunConfig
from actfuse_training.data import Dataset, ReadOptions, data_location, load_dataset
from actfuse_training.devices import default_precision

_PAPER_DIGITS_SIZE = 32  # the paper's models need more pixels than digits have


def dataset_for(config: RunConfig) -> Dataset:
    upscales = config.on_digits and config.preset_name == "paper"
    img_size = config.img_size or (_PAPER_DIGITS_SIZE if upscales else None)
    options = ReadOptions(
        bit_depth=config.bit_depth, class_level=config.class_level, data_version=config.data_version
    )
    return load_dataset(config.data, img_size=img_size, options=options)


def resolve(config: RunConfig, dataset: Dataset, device: torch.device) -> RunConfig:
    """The settings as a run stores them, which mean the same in any folder and on any machine."""
    return config.with_preset().replace(
        act=get_activation(config.act).name,
        data=data_location(config.data),
        img_size=dataset.img_size,
        bit_depth=dataset.bit_depth,
        augment=config.augment or dataset.style,
        precision=config.precision or default_precision(device),
    )
