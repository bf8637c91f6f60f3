"""Filling in the settings that a `RunConfig` leaves to the preset, the data or the machine."""

import dataclasses
from typing import Any

import torch

from actfuse.activations import get_activation
from actfuse_models import ARCHITECTURES, ModelSpec
from actfuse_training import overrides
from actfuse_training.augment import Style, get_style
from actfuse_training.config import READ_OPTIONS, RunConfig
from actfuse_training.data import Dataset, ReadOptions, data_location, labels_location, load_dataset
from actfuse_training.data.validation import with_validation
from actfuse_training.devices import default_precision

_SMALLEST_PAPER_SIZE = 32  # the paper's models cut an image into as many as 16 x 16 patches


def dataset_for(config: RunConfig) -> Dataset:
    options = ReadOptions(
        **{name: getattr(config, name) for name in READ_OPTIONS},
        takes_unlabelled=config.phase == "pretrain",
    )
    if config.preset_name == "paper":
        options = dataclasses.replace(options, smallest_size=_SMALLEST_PAPER_SIZE)
    dataset = load_dataset(config.data, img_size=config.img_size, options=options)
    return with_validation(dataset, config.val_fraction)


def resolve(config: RunConfig, dataset: Dataset, device: torch.device) -> RunConfig:
    """The settings as a run stores them, which mean the same in any folder and on any machine."""
    config = config.with_preset().replace(
        act=get_activation(config.act).name,
        data=data_location(config.data),
        labels=labels_location(config.labels),
        img_size=dataset.img_size,
        bit_depth=dataset.bit_depth,
        augment=config.augment or dataset.style,
        precision=config.precision or default_precision(device),
    )
    preset = preset_values(config)
    for name in config.own_overrides:
        if name not in preset:
            title = ARCHITECTURES[config.arch].title
            raise ValueError(f"--set {name} has no effect on a {title} with --loss {config.loss}")
    changed = {name: value for name, value in config.own_overrides.items() if value != preset[name]}
    return config.replace(overrides=changed)


def model_spec(config: RunConfig, num_classes: int = 0) -> ModelSpec:
    """Of a resolved config."""
    assert config.depth and config.img_size
    return ModelSpec(
        arch=config.arch,
        act=config.act,
        preset=config.preset_name,
        depth=config.depth,
        img_size=config.img_size,
        num_classes=num_classes,
        **overrides.changed_fields(config.own_overrides, "model"),
    )


def style_for(config: RunConfig) -> Style:
    """The augmentation of a resolved config."""
    assert config.augment and config.img_size
    if config.own_overrides.get("padding", 0) > (most := config.img_size // 8):
        raise ValueError(f"--set padding can be at most {most} at {config.img_size} px")
    style = get_style(config.augment, light=config.preset_name == "tiny")
    fields = overrides.changed_fields(config.own_overrides, "style", style)
    return dataclasses.replace(style, **fields)


def preset_values(config: RunConfig) -> dict[str, Any]:
    """What a resolved config has without `--set`, for each key that has an effect on it.

    The lengths are None, because the preset's shrink with the run and a given one does not.
    """
    plain = config.replace(overrides={})
    values, owners = model_spec(plain).preset_settings(), (plain.recipe, style_for(plain))
    for name, key in overrides.PHASE_KEYS[config.phase].items():
        if name.endswith("_epochs"):
            values[name] = None
        elif key.owner != "model":
            values[name] = overrides.read(name, owners[key.owner == "style"])
    if "padding" in values:
        values["padding"] = min(values["padding"], model_spec(plain).img_size // 8)
    if config.loss == "sigmoid":
        del values["label_smoothing"]
    return values


def describe(config: RunConfig) -> str:
    """The size and the augmentation of a resolved config, in one line."""
    dino = config.phase == "pretrain"
    steps = ", ".join(style_for(config).steps(dino=dino))
    changes = "".join(f", {name}={overrides.as_text(v)}" for name, v in config.overrides.items())
    return (
        f"{'DINO' if dino else 'Fine-tuning'}: the {config.preset} preset at {config.img_size} px"
        f"{changes}. Augmentation: {config.augment}{f' ({steps})' if steps else ''}."
    )
