"""Colour operations with one setting per image.

Images are (N, 3, H, W) with values from 0 to 255, and settings are (N,). Results are not rounded.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from actfuse_training.augment.draws import per_image


def grey(images: Tensor) -> Tensor:
    """(N, 1, H, W) luma, with torchvision's weights."""
    red, green, blue = images.split(1, dim=1)
    return (red * 0.2989).add(green, alpha=0.587).add(blue, alpha=0.114)


def image_mean(images: Tensor) -> Tensor:
    return images.mean((1, 2, 3), keepdim=True)


def blend(images: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    """`other` at factor 0, exactly `images` at 1, and away from `other` beyond."""
    return torch.lerp(other, images, per_image(factor)).clamp_(0, 255)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * per_image(factor)).clamp_(0, 255)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return blend(images, image_mean(grey(images)), factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return blend(images, grey(images), factor)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotates HSV hue, which leaves each pixel's highest and lowest channel values as they are."""
    red, green, blue = images.split(1, dim=1)
    high = torch.maximum(torch.maximum(red, green), blue)
    chroma = high - torch.minimum(torch.minimum(red, green), blue)
    scaled_hue = torch.where(
        high == red,
        green - blue,
        torch.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    angle = scaled_hue / (6 * chroma).clamp(min=1e-12) + per_image(turns)
    # A channel is highest within a sixth of a turn of its own hue, and lowest beyond a third.
    offset = angle - torch.arange(3, device=images.device)[:, None, None] / 3
    distance = (offset - offset.round()).abs_()
    return torch.addcmul(high, chroma, distance.mul_(-6).add_(1).clamp_(-1, 0))


def solarise(images: Tensor, threshold: Tensor) -> Tensor:
    """Inverts values from the threshold up: 0 inverts all, and 256 none."""
    return torch.where(images >= per_image(threshold), 255 - images, images)


def smooth(images: Tensor) -> Tensor:
    """What sharpness blends with: a 3 x 3 mean with weight 5 in the middle; the border is kept."""
    rows = images[..., :-2, :] + images[..., 1:-1, :] + images[..., 2:, :]
    around = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    change = around.sub(images[..., 1:-1, 1:-1], alpha=9) / 13
    return images + F.pad(change, (1, 1, 1, 1))
