"""Fine-tuning's augmentation: flip, padded crop, AutoAugment, erase, and Mixup or CutMix."""

import torch
from torch import Tensor

from actfuse_training.augment.autoaugment import POLICY_DRAWS, AutoAugment
from actfuse_training.augment.draws import (
    BOX_DRAWS,
    Box,
    RandomTransform,
    per_image,
    random_box,
    random_int,
)
from actfuse_training.augment.normalise import Normalise
from actfuse_training.augment.resample import identity_pixels, read_pixels, shifted_pixels
from actfuse_training.augment.styles import Style

ERASE_AREA = (0.02, 0.4)
ERASE_ASPECT = (0.3, 1 / 0.3)
MIX_DRAWS = 4  # the kind, the weight, and the row and column of CutMix's centre
# The draws of one image: flip and shift (whether, rows, columns), policy, erase, mix.
_COLUMNS = [4, POLICY_DRAWS, 1 + BOX_DRAWS, MIX_DRAWS]


def erase(images: Tensor, draws: Tensor, p: float, fill: Tensor) -> Tensor:
    """Paints a random box of some images in the colour `fill`."""
    size = images.shape[-1]
    box = random_box(draws[:, 1:], size, ERASE_AREA, ERASE_ASPECT, longest=size - 1, fallback=0)
    box = box._replace(height=box.height * (draws[:, 0] < p))
    return torch.where(box.mask(size), fill, images)


def mix(
    images: Tensor, targets: Tensor, draws: Tensor, cutmix_p: float, mixup_p: float
) -> tuple[Tensor, Tensor]:
    """CutMix or Mixup of each image with its neighbour; the last of an odd batch stays unmixed.

    Batches are shuffled, so a neighbour is a random partner, and is on the same rank.
    """
    n, _, size, _ = images.shape
    kind, weight, centre = draws[:, 0], draws[:, 1], draws[:, 2:]  # Beta(1, 1) is uniform
    cuts, blends = kind < cutmix_p, (kind >= cutmix_p) & (kind < cutmix_p + mixup_p)
    middle, half_side = (
        random_int(centre, size),
        (random_int(weight.sqrt(), size / 2) * cuts)[:, None],
    )
    start = (middle - half_side).clamp(min=0)
    extent = (middle + half_side).clamp(max=size) - start
    box = Box(start[:, 0], start[:, 1], extent[:, 0], extent[:, 1])
    blended = weight * blends

    partner = (torch.arange(n, device=images.device) ^ 1).clamp(max=n - 1)
    pixel_weight = box.mask(size) + per_image(blended)
    label_weight = box.height * box.width / size**2 + blended
    return (
        torch.lerp(images, images.index_select(0, partner), pixel_weight),
        torch.lerp(targets, targets.index_select(0, partner), label_weight[:, None]),
    )


class FinetuneAugment(RandomTransform):
    """Turns a uint8 batch and its labels into normalised images and soft targets."""

    def __init__(self, style: Style, img_size: int, normalise: Normalise, num_classes: int):
        super().__init__(img_size, normalise, sum(_COLUMNS))
        self.style = style
        self.num_classes = num_classes
        self.padding = min(style.padding, img_size // 8)
        self.policy = AutoAugment(style.policy, img_size) if style.autoaugment else None

    def draw(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Mixing is chosen once per batch, and copied to every row so that each rank has it."""
        draws = super().draw(n, generator)
        draws[1:, -MIX_DRAWS:] = draws[:1, -MIX_DRAWS:]
        return draws

    def forward(self, images: Tensor, labels: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """(N, 3, S, S) images and (N, classes) targets. Label smoothing is left to the loss."""
        self.check(images, draws)
        place, policy, erasing, mixing = draws.split(_COLUMNS, dim=1)
        x = self._transform(images, place, policy).float()
        if self.style.erase_p:
            x = erase(x, erasing, self.style.erase_p, self.normalise.mean_colour)
        # Not `one_hot`, which reads the labels on the host to check their range.
        targets = (labels[:, None] == torch.arange(self.num_classes, device=labels.device)).float()
        if self.style.cutmix_p or self.style.mixup_p:
            x, targets = mix(x, targets, mixing, self.style.cutmix_p, self.style.mixup_p)
        return self.normalise(x), targets

    def _transform(self, images: Tensor, place: Tensor, policy: Tensor) -> Tensor:
        size = self.img_size
        flip = place[:, 0] < self.style.flip_p
        shift = random_int(place[:, 2:], 2 * self.padding + 1) - self.padding
        shift = shift * (place[:, 1:2] < self.style.shift_p)
        if self.policy is None:
            pixels = identity_pixels(size, images.device)
            return read_pixels(images, shifted_pixels(pixels, size, shift, flip))
        first, second = self.policy.choose(policy)
        pixels = shifted_pixels(self.policy.first.pixels(first), size, shift, flip)
        images = self.policy.first.recolour(read_pixels(images, pixels), first)
        return self.policy.second(images, second)
