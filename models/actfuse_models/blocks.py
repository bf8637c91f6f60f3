"""timm's blocks, with norm, MLP and residual sum in one call, and stochastic depth as an argument.

The classes add no state, so the state_dict is timm's. `keep` has shape (2, batch), with a row for
the attention branch and one for the MLP branch. Each value is 0 or 1 / (keep probability). Without
`keep`, a block in training mode draws the same random numbers as timm's.

If a child that these classes would skip has been replaced or hooked, they run timm's own code.
"""

from typing import Any

import torch
from timm.layers import DropPath
from timm.models import cait, swin_transformer, vision_transformer
from torch import Tensor, nn

from actfuse import FusedMlp
from actfuse.children import module_obstacle, passes_through
from actfuse.reference import add_residual


def _add_mlp(
    x: Tensor, norm: Any, mlp: nn.Module, scale: Tensor | None, keep: Tensor | None
) -> Tensor:
    if isinstance(mlp, FusedMlp):
        return mlp.residual(x, norm, scale, keep)
    return add_residual(x, mlp(norm(x)), scale, keep)


def _is_drop_path(module: nn.Module) -> bool:
    return passes_through(module) or module_obstacle(module, DropPath, "") is None


def _multipliers(
    x: Tensor, keep: Tensor | None, *drop_paths: nn.Module
) -> tuple[Tensor | None, ...]:
    """One for each branch."""
    if keep is not None:
        return keep[0], keep[1]
    return tuple(
        drop(x.new_ones(x.shape[0])) if drop.training and isinstance(drop, DropPath) else None
        for drop in drop_paths
    )


class VitBlock(vision_transformer.Block):
    def forward(  # type: ignore[override]
        self, x: Tensor, keep: Tensor | None = None, class_token_only: bool = False, **options: Any
    ) -> Tensor:
        """`options` are timm's, such as `attn_mask`."""
        drop_paths = self.drop_path1, self.drop_path2
        no_layer_scale = passes_through(self.ls1) and passes_through(self.ls2)
        if not (no_layer_scale and all(map(_is_drop_path, drop_paths))):
            return super().forward(x, **options)
        keep_attn, keep_mlp = _multipliers(x, keep, *drop_paths)
        x = add_residual(x, self.attn(self.norm1(x), **options), None, keep_attn)
        if class_token_only:
            x = x[:, :1]
        return _add_mlp(x, self.norm2, self.mlp, None, keep_mlp)


class CaitBlock(cait.LayerScaleBlock):
    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        if not _is_drop_path(self.drop_path):
            return super().forward(x)
        keep_attn, keep_mlp = _multipliers(x, keep, self.drop_path, self.drop_path)
        x = add_residual(x, self.attn(self.norm1(x)), self.gamma_1, keep_attn)
        return _add_mlp(x, self.norm2, self.mlp, self.gamma_2, keep_mlp)


class CaitClassBlock(cait.LayerScaleBlockClassAttn):
    """CaiT gives its class-attention blocks no stochastic depth."""

    def forward(self, x: Tensor, x_cls: Tensor) -> Tensor:
        if not passes_through(self.drop_path):
            return super().forward(x, x_cls)
        attended = self.attn(self.norm1(torch.cat((x_cls, x), dim=1)))
        x_cls = add_residual(x_cls, attended, self.gamma_1, None)
        return _add_mlp(x_cls, self.norm2, self.mlp, self.gamma_2, None)


class SwinBlock(swin_transformer.SwinTransformerBlock):
    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        drop_paths = self.drop_path1, self.drop_path2
        if not all(map(_is_drop_path, drop_paths)):
            return super().forward(x)
        keep_attn, keep_mlp = _multipliers(x, keep, *drop_paths)
        x = add_residual(x, self._attn(self.norm1(x)), None, keep_attn)  # (B, H, W, C)
        return _add_mlp(x.flatten(1, 2), self.norm2, self.mlp, None, keep_mlp).view(x.shape)


# Each of timm's blocks, and the subclass that takes its place.
BLOCKS: dict[type[nn.Module], type[nn.Module]] = {
    block.__bases__[0]: block for block in (VitBlock, CaitBlock, CaitClassBlock, SwinBlock)
}
