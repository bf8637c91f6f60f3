"""From pixel values to a model's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from actfuse_training.config import choices

INPUT_SCALES = tuple(choices("input_scale"))


class Normalise(nn.Module):
    """Maps (N, 3, H, W) pixels in 0-255 to fp32; evaluation uses no other transform.

    `standard` gives zero mean and unit variance per channel, `unit` 0.01 to 1.0, and `raw` 0 to
    255. `mean` and `std` are on the scale 0 to 1.
    """

    gain: Tensor
    offset: Tensor
    mean_colour: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], scale: str = "standard"):
        super().__init__()
        centre, spread = torch.tensor([mean, std], dtype=torch.float32).view(2, -1, 1, 1)
        ones = torch.ones_like(centre)
        if scale == "standard":
            spread = torch.where(spread > 0, spread, ones)  # a constant channel is only centred
            gain, offset = 1 / (255 * spread), -centre / spread
        elif scale == "unit":
            gain, offset = ones * (0.99 / 255), ones * 0.01
        elif scale == "raw":
            gain, offset = ones, ones * 0
        else:
            raise ValueError(
                f"unknown input scale {scale!r}: choose from {', '.join(INPUT_SCALES)}"
            )
        self.register_buffer("gain", gain, persistent=False)
        self.register_buffer("offset", offset, persistent=False)
        self.register_buffer("mean_colour", 255 * centre, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return torch.addcmul(self.offset, images.float(), self.gain)
