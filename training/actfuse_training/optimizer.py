"""Clipping, weight decay and AdamW over one flat buffer, with no value read by the host.

A model of several hundred tensors then costs a handful of launches, and one all-reduce.
"""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from actfuse._private import foreach_copy, foreach_norm
from actfuse_training.distributed import World

_ROW = 64  # every tensor starts on a row of this many elements, which aligns it for any kernel


def _rows(tensor: Tensor) -> int:
    return -(-tensor.numel() // _ROW)


def _views(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([_rows(tensor) for tensor in tensors])
    return [piece.view(-1)[: t.numel()] for piece, t in zip(pieces, tensors, strict=True)]


@torch.no_grad()
def flatten(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Moves the parameters into one new buffer, which they then view."""
    flat = parameters[0].new_zeros(sum(map(_rows, parameters)), _ROW)
    for parameter, view in zip(parameters, _views(flat, parameters), strict=True):
        parameter.data = view.view(parameter.shape).copy_(parameter)
    return flat


class FlatAdamW:
    """`torch.optim.AdamW` without decay on 1-D tensors, taking its settings as device tensors.

    The last `freezable` parameters skip any step for which `frozen` is 1.
    """

    def __init__(
        self,
        named: Mapping[str, nn.Parameter],
        *,
        clip: float,
        clip_each: bool,
        freezable: int = 0,
    ) -> None:
        self.clip, self.clip_each = clip, clip_each
        self.names, self.parameters = list(named), list(named.values())
        parameters = self.parameters
        self.weights = flatten(parameters)
        self.gradients, self.exp_avg, self.exp_avg_sq = (
            torch.zeros_like(self.weights) for _ in range(3)
        )
        self._gradient_views = _views(self.gradients, parameters)

        device = self.weights.device
        rows = [_rows(parameter) for parameter in parameters]
        owners = torch.repeat_interleave(torch.tensor(rows))  # row -> index of its parameter
        self._owners = owners.to(device)
        self._decays = torch.tensor([float(p.ndim > 1) for p in parameters])[owners].to(device)
        edges = sorted({0, sum(rows[: len(rows) - freezable]), sum(rows)})
        self._groups = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.counts = torch.zeros(len(self._groups), device=device)

    def state(self) -> dict[str, Tensor]:
        """Views of the moments, under their parameters' names."""
        return {"adamw_steps": self.counts} | {
            f"{moment}.{name}": view
            for moment, flat in (("exp_avg", self.exp_avg), ("exp_avg_sq", self.exp_avg_sq))
            for name, view in zip(self.names, _views(flat, self.parameters), strict=True)
        }

    @torch.no_grad()
    def step(
        self,
        gradients: Sequence[Tensor],
        world: World,
        *,
        lr: Tensor,
        weight_decay: Tensor,
        loss_scale: Tensor,
        frozen: Tensor | None = None,
    ) -> Tensor:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        foreach_copy(self._gradient_views, [gradient.reshape(-1) for gradient in gradients])
        world.mean_(self.gradients)
        norms = torch.stack(list(foreach_norm(self._gradient_views))) / loss_scale
        norm = torch.linalg.vector_norm(norms)
        clipped = norms[self._owners, None] if self.clip_each else norm
        self.gradients.mul_((self.clip / (clipped + 1e-6)).clamp(max=1) / loss_scale)

        overflow = (~norm.isfinite()).float()
        skips = [overflow] if frozen is None else [overflow, torch.maximum(overflow, frozen)]
        for index, (rows, skip) in enumerate(zip(self._groups, skips, strict=True)):
            # The fused kernel takes weight decay only as a float, which a CUDA graph would fix.
            self.weights[rows].mul_(1 - lr * weight_decay * (1 - skip) * self._decays[rows, None])
            adamw(
                [self.weights[rows]],
                [self.gradients[rows]],
                [self.exp_avg[rows]],
                [self.exp_avg_sq[rows]],
                [],
                [self.counts[index]],
                fused=True,
                found_inf=skip,
                lr=lr,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )
        return norm
