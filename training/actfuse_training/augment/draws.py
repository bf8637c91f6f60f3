"""Turning `draws`, uniform random numbers in [0, 1), into an augmentation's random choices."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from actfuse_training.augment.normalise import Normalise

BOX_ATTEMPTS = 10  # as torchvision's RandomResizedCrop and RandomErasing
BOX_DRAWS = 2 * BOX_ATTEMPTS + 2


class RandomTransform(nn.Module):
    """A transform that takes its random numbers as an argument: `n_draws` for each image."""

    def __init__(self, img_size: int, normalise: Normalise, n_draws: int):
        super().__init__()
        self.img_size = img_size
        self.normalise = normalise
        self.n_draws = n_draws

    def draw(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """The numbers for one batch of `n` images. Call it outside any compiled region."""
        device = self.normalise.gain.device if generator is None else generator.device
        return torch.rand(n, self.n_draws, generator=generator, device=device)

    def check(self, images: Tensor, draws: Tensor) -> None:
        shape = (3, self.img_size, self.img_size)
        if images.dtype != torch.uint8 or images.shape[1:] != shape:
            raise ValueError(
                f"expected uint8 images of shape {shape}, got {images.dtype} {images.shape[1:]}"
            )
        if draws.shape != (images.shape[0], self.n_draws):
            raise ValueError(f"expected {self.n_draws} draws per image, got shape {draws.shape}")


class Box(NamedTuple):
    """One rectangle per image, in whole pixels."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor

    def mask(self, size: int) -> Tensor:
        """(N, 1, size, size), true inside the box."""
        position = torch.arange(size, device=self.top.device)

        def covered(start: Tensor, length: Tensor) -> Tensor:
            return (position >= start[:, None]) & (position < (start + length)[:, None])

        rows, columns = covered(self.top, self.height), covered(self.left, self.width)
        return rows[:, None, :, None] & columns[:, None, None, :]


def uniform(draws: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * draws


def random_int(draws: Tensor, count: Tensor | float) -> Tensor:
    """Integers from 0 to count - 1. In fp32, a draw under 1 times `count` stays under `count`."""
    return (draws * count).long()


def per_image(values: Tensor) -> Tensor:
    """(N,) values, shaped to broadcast over (N, C, H, W)."""
    return values[:, None, None, None]


def random_box(
    draws: Tensor,
    size: int,
    area: tuple[float, float],
    aspect: tuple[float, float],
    *,
    longest: int,
    fallback: int,
) -> Box:
    """From (N, BOX_DRAWS) draws, the first attempt with no side over `longest`, placed anywhere.

    If no attempt fits, the box is a square of side `fallback`.
    """
    areas, aspects, place = draws.split([BOX_ATTEMPTS, BOX_ATTEMPTS, 2], dim=1)
    side = uniform(areas, *area).sqrt() * size
    stretch = uniform(aspects, math.log(aspect[0]) / 2, math.log(aspect[1]) / 2).exp()
    heights, widths = (side / stretch).round().long(), (side * stretch).round().long()
    fits = (torch.maximum(heights, widths) <= longest) & (torch.minimum(heights, widths) > 0)
    # Attempt, height and width as the digits of one number: a single minimum picks all three.
    base = size + 1
    attempt = torch.arange(BOX_ATTEMPTS, device=draws.device)
    none = (BOX_ATTEMPTS * base + fallback) * base + fallback
    first = torch.where(fits, (attempt * base + heights) * base + widths, none).amin(1)
    height, width = first // base % base, first % base
    top, left = random_int(place[:, 0], base - height), random_int(place[:, 1], base - width)
    return Box(top, left, height, width)
