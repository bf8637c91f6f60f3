"""From an image to a trained model's input."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from actfuse_models.pixels import Decoder

Channels = tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Preprocess(Decoder):
    """Call it on a path or a PIL image for the (3, size, size) tensor that training would give."""

    mean: Channels  # the input is (pixels / 255 - mean) / std
    std: Channels

    @classmethod
    def from_notes(cls, size: int, notes: Mapping[str, Any]) -> "Preprocess | None":
        """None if the notes of a model file do not say how its images were scaled."""
        if not {"mean", "std", "input_scale"} <= notes.keys():
            return None
        mean, std = _mean_and_std(notes["input_scale"], notes["mean"], notes["std"])
        if notes.get("data_version", 1) == 1:
            bit_depth = notes.get("bit_depth") or 16
            return cls(size, bit_depth, inverts_white_zero=False, mean=mean, std=std)
        return cls(size, notes.get("bit_depth"), mean=mean, std=std)

    def __call__(self, image: Image.Image | str | os.PathLike[str]) -> Tensor:
        if isinstance(image, Image.Image):
            return self.scale(torch.tensor(self.from_image(image)))
        return self.scale(torch.tensor(self.from_file(os.fspath(image))))

    def scale(self, pixels: Tensor) -> Tensor:
        """For uint8 pixels of shape (..., 3, size, size), on any device."""
        mean, std = torch.tensor([self.mean, self.std], device=pixels.device).view(2, 3, 1, 1)
        return (pixels / 255 - mean) / std


def _mean_and_std(
    input_scale: str, mean: Sequence[float], std: Sequence[float]
) -> tuple[Channels, Channels]:
    if input_scale == "unit":  # from 0.01 to 1
        return (-0.01 / 0.99,) * 3, (1 / 0.99,) * 3
    if input_scale == "raw":  # from 0 to 255
        return (0.0,) * 3, (1 / 255,) * 3
    return tuple(mean), tuple(value or 1.0 for value in std)  # a constant channel is only centred
