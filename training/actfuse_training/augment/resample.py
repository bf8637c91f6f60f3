"""Geometric operations with one setting per image, on square (N, 3, S, S) images."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actfuse_training.augment.draws import Box

Pixels = tuple[Tensor, Tensor]  # row and column to read, each broadcastable to (N, S, S)


def identity_pixels(size: int, device: torch.device) -> Pixels:
    position = torch.arange(size, device=device, dtype=torch.int32)
    return position.view(1, size, 1), position.view(1, 1, size)


def affine_pixels(matrix: Tensor, size: int) -> Pixels:
    """The nearest source pixel under (N, 6) maps from the output's (column, row, 1)."""
    row, column = identity_pixels(size, matrix.device)
    a, b, c, d, e, f = matrix[:, :, None, None].unbind(1)
    source_column = (a * column + c) + b * row
    source_row = (d * column + f) + e * row
    return source_row.round().int(), source_column.round().int()


def shifted_pixels(pixels: Pixels, size: int, shift: Tensor, flip: Tensor) -> Pixels:
    """Where `pixels` of a flipped, then shifted image are in the original. `shift` is (N, 2).

    Composing coordinates lets a flip, a padded crop and an affine map share one `read_pixels`.
    """
    moved = [
        torch.where((axis >= 0) & (axis < size), axis + step, -1)
        for axis, step in zip(pixels, shift.int()[:, :, None, None].unbind(1), strict=True)
    ]
    return moved[0], torch.where(flip[:, None, None], size - 1 - moved[1], moved[1])


def read_pixels(images: Tensor, pixels: Pixels) -> Tensor:
    """The values at `pixels`, black outside the image."""
    size = images.shape[-1]
    row, column = (axis.clamp(0, size - 1) for axis in pixels)
    inside = (row == pixels[0]) & (column == pixels[1])
    index = (row * size + column).long().flatten(1)[:, None].expand(-1, 3, -1)
    return images.flatten(2).gather(2, index).view(images.shape) * inside[:, None]


def _separable(images: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """vertical @ image @ horizontal.T for V pairs of (out, S) matrices per image: (N V, 3, ...).

    With channels between rows and columns, each side is one matmul, and the V views read their
    image without copying it.
    """
    n, _, size, _ = images.shape
    count, out, _ = vertical.shape
    with torch.autocast(images.device.type, enabled=False):
        rows = vertical.reshape(n, -1, size) @ images.transpose(1, 2).reshape(n, size, 3 * size)
        both = rows.view(count, 3 * out, size) @ horizontal.mT
    return both.view(count, out, 3, out).transpose(1, 2)


class ResizedCrop(nn.Module):
    """Crop, antialiased bicubic resize and flip, as two small matmuls."""

    weights: Tensor

    def __init__(self, size: int, out_size: int):
        super().__init__()
        self.size = size
        # The resize matrix of each crop length, plain and flipped. It starts at column `size`, so
        # the window that starts `offset` earlier is the matrix of the crop at that offset.
        weights = torch.zeros(2, size + 1, out_size, 2 * size)
        for length in range(1, size + 1):
            identity = torch.eye(length)[None, None]
            matrix = F.interpolate(identity, (out_size, length), mode="bicubic", antialias=True)
            weights[0, length, :, size : size + length] = matrix[0, 0]
        weights[1] = weights[0].flip(1)
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, images: Tensor, box: Box, flip: Tensor) -> Tensor:
        """V views of each image, from N V boxes and flips ordered by image."""
        windows = self.weights.unfold(3, self.size, 1).transpose(2, 3)
        vertical = windows[0][box.height, self.size - box.top]
        horizontal = windows[flip.long(), box.width, self.size - box.left]
        return _separable(images, vertical, horizontal).clamp_(0, 255)


class GaussianBlur(nn.Module):
    """A blur with reflected borders, cut off at three times the largest sigma."""

    taps: Tensor
    half_squares: Tensor

    def __init__(self, size: int, max_sigma: float):
        super().__init__()
        self.radius = min(math.ceil(3 * max_sigma), size - 1)
        offsets = torch.arange(-self.radius, self.radius + 1)
        source = (offsets[:, None] + torch.arange(size)).abs()
        source = torch.minimum(source, 2 * (size - 1) - source)
        # One (size, size) matrix per tap, so that their weighted sum is the whole filter.
        self.register_buffer("taps", F.one_hot(source, size).float(), persistent=False)
        self.register_buffer("half_squares", offsets.square() / 2, persistent=False)

    def forward(self, images: Tensor, sigma: Tensor) -> Tensor:
        """Sigma 0 leaves an image as it is."""
        exponent = self.half_squares / sigma.square().clamp(min=1e-6)[:, None]
        # The far tail is dropped: it would be denormal, which slows matmuls on a CPU.
        weights = torch.where(exponent < 20, -exponent, -math.inf).softmax(1)
        with torch.autocast(images.device.type, enabled=False):
            matrix = torch.tensordot(weights, self.taps, dims=1)
        return _separable(images, matrix, matrix)
