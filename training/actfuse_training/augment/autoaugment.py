"""AutoAugment (Cubuk et al., 2019) with its own sub-policy for every image.

A sub-policy has two stages of one operation each. Every operation is expressed as three steps: an
affine transform, a blend with another image, and a lookup table for the 256 pixel values. A stage
looks up each image's parameters and runs each step on the whole batch. An image whose operation
does not use a step gets the parameters that leave it unchanged.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision import transforms

from actfuse_training.augment import colour
from actfuse_training.augment.draws import per_image, random_int
from actfuse_training.augment.resample import Pixels, affine_pixels, read_pixels

POLICY_DRAWS = 5  # the sub-policy, then for each stage whether it applies and its sign
_GEOMETRIC = {"ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"}
_BLENDS = ("Color", "Contrast", "Sharpness")
_FROM_HISTOGRAM = ("Equalize", "AutoContrast")
_KINDS = ("Identity", *_BLENDS, *_FROM_HISTOGRAM)


class Operation(NamedTuple):
    """A name and a signed magnitude, both as in torchvision."""

    name: str
    magnitude: float = 0.0

    def matrix(self, size: int) -> list[float]:
        """The map from an output pixel's (column, row, 1) to its source's column and row."""
        m = self.magnitude
        if self.name == "Rotate":
            cos, sin, mid = math.cos(math.radians(m)), math.sin(math.radians(m)), (size - 1) / 2
            return [cos, -sin, mid * (1 - cos + sin), sin, cos, mid * (1 - cos - sin)]
        maps: dict[str, list[float]] = {
            # Shears keep the image's corner fixed, which is half a pixel before the first centre.
            "ShearX": [1, m, m / 2, 0, 1, 0],
            "ShearY": [1, 0, 0, m, 1, m / 2],
            "TranslateX": [1, 0, -int(m), 0, 1, 0],
            "TranslateY": [1, 0, 0, 0, 1, -int(m)],
        }
        return maps.get(self.name, [1, 0, 0, 0, 1, 0])

    def levels(self) -> Tensor:
        """The lookup table, for operations where it does not depend on the image."""
        ramp = torch.arange(256.0).view(1, 1, 1, 256)
        magnitude = torch.tensor([self.magnitude])
        if self.name == "Brightness":
            ramp = colour.brightness(ramp, 1 + magnitude)
        elif self.name == "Solarize":
            ramp = colour.solarise(ramp, magnitude)
        elif self.name == "Posterize":
            ramp = ramp - ramp % 2 ** (8 - int(self.magnitude))
        elif self.name == "Invert":
            ramp = 255 - ramp
        return ramp.flatten().to(torch.uint8)


def _histogram_levels(values: Tensor) -> tuple[Tensor, Tensor]:
    """The (N, 3, 256) tables of Equalize and AutoContrast for (N, 3, pixels) int64 values."""
    pixels = values.shape[2]
    level = torch.arange(256, device=values.device, dtype=torch.float32)
    # Counts are whole numbers far below 2^24, so their fp32 sums are exact in any order.
    counts = level.new_zeros(*values.shape[:2], 256)
    counts = counts.scatter_add(2, values, level.new_ones(()).expand(values.shape))
    cumulative = counts.cumsum(2)
    darker = cumulative - counts
    low = (cumulative == 0).sum(2, keepdim=True)
    high = (cumulative < pixels).sum(2, keepdim=True)

    def quotient(numerator: Tensor, denominator: Tensor) -> Tensor:
        # Adding 0.5 keeps an exact quotient from rounding down under approximate division.
        return ((numerator + 0.5) / denominator.clamp(min=1)).floor().clamp(0, 255)

    step = ((darker.gather(2, high) + 0.5) / 255).floor()
    equalised = torch.where(step > 0, quotient(darker + (step / 2).floor(), step), level)
    stretched = torch.where(high > low, quotient((level - low) * 255, high - low), level)
    return equalised.to(torch.uint8), stretched.to(torch.uint8)


class Stage(nn.Module):
    """Applies to each uint8 image the operation at its index in `operations`."""

    matrices: Tensor
    factors: Tensor
    levels: Tensor
    kinds: Tensor

    def __init__(self, operations: Sequence[Operation], size: int):
        super().__init__()
        self.size = size
        names = {operation.name for operation in operations}
        self.has_affine = bool(names & _GEOMETRIC)
        self.blends = tuple(name for name in _BLENDS if name in names)
        self.needs_histogram = bool(names.intersection(_FROM_HISTOGRAM))
        tables = {
            "matrices": torch.tensor([op.matrix(size) for op in operations], dtype=torch.float32),
            "factors": torch.tensor(
                [1.0 + op.magnitude * (op.name in _BLENDS) for op in operations]
            ),
            "levels": torch.stack([op.levels() for op in operations]),
            "kinds": torch.tensor(
                [_KINDS.index(op.name) if op.name in _KINDS else 0 for op in operations]
            ),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, images: Tensor, choice: Tensor) -> Tensor:
        if self.has_affine:
            images = read_pixels(images, self.pixels(choice))
        return self.recolour(images, choice)

    def pixels(self, choice: Tensor) -> Pixels:
        return affine_pixels(self.matrices[choice], self.size)

    def recolour(self, images: Tensor, choice: Tensor) -> Tensor:
        kind = self.kinds[choice]
        if self.blends:
            images = self._blend(images.float(), kind, self.factors[choice])
        values = images.flatten(2).long()
        levels = self.levels[choice][:, None].expand(-1, 3, -1)
        if self.needs_histogram:
            for name, table in zip(_FROM_HISTOGRAM, _histogram_levels(values), strict=True):
                levels = torch.where((kind == _KINDS.index(name))[:, None, None], table, levels)
        return levels.gather(2, values).view(images.shape)

    def _blend(self, images: Tensor, kind: Tensor, factor: Tensor) -> Tensor:
        other = colour.grey(images).floor()
        if "Contrast" in self.blends:
            chosen = per_image(kind == _KINDS.index("Contrast"))
            other = torch.where(chosen, colour.image_mean(other), other)
        if "Sharpness" in self.blends:
            chosen = per_image(kind == _KINDS.index("Sharpness"))
            other = torch.lerp(other, colour.smooth(images).round(), chosen.float())
        return colour.blend(images, other, factor)


class AutoAugment(nn.Module):
    """The two stages of one of torchvision's policies, and each image's choice in them."""

    probabilities: Tensor

    def __init__(self, policy: str, size: int):
        super().__init__()
        source = transforms.AutoAugment(transforms.AutoAugmentPolicy(policy))
        space = source._augmentation_space(10, (size, size))
        stages = []
        for steps in zip(*source.policies, strict=True):
            operations = [Operation("Identity")]  # then each sub-policy's, negative and positive
            for name, _, strength in steps:
                magnitudes, signed = space[name]
                m = 0.0 if strength is None else float(magnitudes[strength])
                operations += [Operation(name, -m if signed else m), Operation(name, m)]
            stages.append(Stage(operations, size))
        self.first, self.second = stages
        probabilities = [[p for _, p, _ in steps] for steps in source.policies]
        self.register_buffer("probabilities", torch.tensor(probabilities), persistent=False)

    def choose(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's operation in the first and second stage, from (N, POLICY_DRAWS) draws."""
        policy = random_int(draws[:, 0], self.probabilities.shape[0])
        applies, positive = draws[:, 1:3] < self.probabilities[policy], draws[:, 3:] >= 0.5
        choice = (1 + 2 * policy[:, None] + positive) * applies
        return choice[:, 0], choice[:, 1]
