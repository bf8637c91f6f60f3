"""DINO's views: two at full size and several at half size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from actfuse_training.augment import colour
from actfuse_training.augment.draws import BOX_DRAWS, RandomTransform, random_box, uniform
from actfuse_training.augment.normalise import Normalise
from actfuse_training.augment.resample import GaussianBlur, ResizedCrop
from actfuse_training.augment.styles import Style

ASPECT = (3 / 4, 4 / 3)
SIGMA = (0.1, 2.0)
SOLARISE_FROM = 128.0
# The draws of one view: box, flip, jitter (whether, and four amounts), grey, blur (whether, and
# sigma), solarise.
_COLUMNS = [BOX_DRAWS, 1, 5, 1, 2, 1]
VIEW_DRAWS = sum(_COLUMNS)


class Views(nn.Module):
    """All views of one size, made as one batch. `blur_p` and `solarise_p` are per view."""

    probabilities: Tensor
    jitter_range: Tensor

    def __init__(
        self,
        style: Style,
        size: int,
        out_size: int,
        *,
        area: tuple[float, float],
        blur_p: Sequence[float],
        solarise_p: Sequence[float],
    ):
        super().__init__()
        self.style = style
        self.area = area
        self.crop = ResizedCrop(size, out_size)
        self.blur = GaussianBlur(out_size, SIGMA[1]) if any(blur_p) else None
        self.solarises = any(solarise_p)
        jitter_range = torch.tensor([*style.jitter, style.hue])
        self.register_buffer("probabilities", torch.tensor([blur_p, solarise_p]), persistent=False)
        self.register_buffer("jitter_range", jitter_range, persistent=False)

    def forward(self, images: Tensor, draws: Tensor) -> Tensor:
        """(V, N, 3, out, out) views in 0-255, from (N, V, VIEW_DRAWS) draws."""
        n, views, _ = draws.shape
        size = images.shape[-1]
        place, flip, jitter, grey, blur, solarise = draws.flatten(0, 1).split(_COLUMNS, dim=1)
        blur_p, solarise_p = self.probabilities.repeat(1, n)

        box = random_box(place, size, self.area, ASPECT, longest=size, fallback=size)
        x = self.crop(images, box, flip[:, 0] < self.style.flip_p)
        x = self._jitter(x, jitter)
        if self.style.grey_p:
            x = colour.saturation(x, (grey[:, 0] >= self.style.grey_p).float())
        if self.blur is not None:
            x = self.blur(x, uniform(blur[:, 1], *SIGMA) * (blur[:, 0] < blur_p))
        if self.solarises:
            x = colour.solarise(x, torch.where(solarise[:, 0] < solarise_p, SOLARISE_FROM, 256.0))
        return x.unflatten(0, (n, views)).transpose(0, 1)

    def _jitter(self, x: Tensor, draws: Tensor) -> Tensor:
        # The order is fixed: an order per image would cost four passes of all four operations.
        amounts = uniform(draws[:, 1:], -1, 1) * self.jitter_range
        amounts = amounts * (draws[:, :1] < self.style.jitter_p)
        for i, operation in enumerate((colour.brightness, colour.contrast, colour.saturation)):
            if self.style.jitter[i]:
                x = operation(x, 1 + amounts[:, i])
        return colour.hue(x, amounts[:, 3]) if self.style.hue else x


class MultiCrop(RandomTransform):
    """Turns a uint8 batch into normalised global and local views.

    A local view has half the side of the image, rounded down to a multiple of `patch_size`.
    """

    def __init__(self, style: Style, img_size: int, normalise: Normalise, patch_size: int = 1):
        local = style.local_views
        blur_p = style.blur_p if style.blur else (0.0, 0.0, 0.0)
        super().__init__(img_size, normalise, (2 + local) * VIEW_DRAWS)
        self.style = style
        self.local_size = img_size // 2 // patch_size * patch_size
        self.full = Views(
            style,
            img_size,
            img_size,
            area=style.global_area,
            blur_p=blur_p[:2],
            solarise_p=(0.0, style.solarise_p),
        )
        self.small = Views(
            style,
            img_size,
            self.local_size,
            area=style.local_area,
            blur_p=[blur_p[2]] * local,
            solarise_p=[0.0] * local,
        )

    def forward(self, images: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """(2 N, 3, S, S) and (local_views N, 3, S / 2, S / 2), one whole view after another."""
        self.check(images, draws)
        # Laid out once as the resize reads it: rows, channels, columns.
        pixels = images.transpose(1, 2).contiguous().float().transpose(1, 2)
        draws = draws.unflatten(1, (-1, VIEW_DRAWS))
        full = self._finish(self.full(pixels, draws[:, :2]))
        if not self.style.local_views:
            return full, full.new_empty(0, 3, self.local_size, self.local_size)
        return full, self._finish(self.small(pixels, draws[:, 2:]))

    def _finish(self, views: Tensor) -> Tensor:
        return self.normalise(views.contiguous().flatten(0, 1))
