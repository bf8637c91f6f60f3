"""ViT, CaiT and Swin as subclasses of timm's, behind the one interface that training uses."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed, resample_abs_pos_embed
from timm.models import cait, swin_transformer, vision_transformer
from torch import Tensor, nn

if TYPE_CHECKING:
    from actfuse_models.factory import ModelSpec

# run(function, *args) calls the function. A model hands each of its regions (stem, block, pooling)
# to it, so one compiled `run` compiles a block once for all the blocks of that shape.
Run = Callable[..., Any]


class Backbone(nn.Module):
    """What the three architectures have in common."""

    spec: "ModelSpec"
    num_features: int
    keep_probs: Tensor  # (blocks with stochastic depth,)

    def features(
        self, images: Tensor, keep: Tensor | None = None, run: Run = operator.call
    ) -> Tensor:
        """Pooled features, (batch, num_features). `keep` comes from `keep_from`."""
        raise NotImplementedError

    @property
    def classifier(self) -> nn.Module:
        return self.get_submodule("head")

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images))

    @property
    def draws_per_image(self) -> int:
        return 2 * len(self.keep_probs)

    def keep_from(self, uniforms: Tensor) -> Tensor:
        """Stochastic depth's multipliers, (blocks, 2, batch), from (batch, draws_per_image)."""
        probs = self.keep_probs.view(-1, 1, 1)
        return ((uniforms.T.unflatten(0, (-1, 2)) < probs) / probs).contiguous()

    def _note_keep_probs(self, drop_paths: Sequence[Any]) -> None:
        probs = [1.0 - getattr(layer, "drop_prob", 0.0) for layer in drop_paths]
        self.register_buffer("keep_probs", torch.tensor(probs), persistent=False)

    def _per_block(self, keep: Tensor | None) -> Sequence[Tensor | None]:
        return [None] * len(self.keep_probs) if keep is None else keep.unbind(0)


def _embed_patches(embed: PatchEmbed, images: Tensor) -> Tensor:
    """(B, H, W, width). As a product it needs no layout change, and unlike cuDNN's convolution it
    neither uses TF32 unasked nor sums its weight gradient in a varying order."""
    size = embed.patch_size[0]
    if images.shape[2] % size or images.shape[3] % size:
        raise ValueError(
            f"images of {images.shape[2]} x {images.shape[3]} px do not divide into "
            f"patches of {size} px"
        )
    patches = images.unflatten(2, (-1, size)).unflatten(4, (-1, size))  # (B, C, H, p, W, p)
    patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3)
    return embed.norm(F.linear(patches, embed.proj.weight.flatten(1), embed.proj.bias))


class _PositionResampler(nn.Module):
    """timm's resampling of a position table. It is linear, so for half-size crops it is a stored
    matrix: on a GPU the interpolation's own backward pass uses atomics."""

    halve: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side
        halve = self._resample(torch.eye(side * side)[None], side // 2, side // 2)[0]
        self.register_buffer("halve", halve.contiguous(), persistent=False)

    def _resample(self, table: Tensor, height: int, width: int) -> Tensor:
        return resample_abs_pos_embed(table, [height, width], [self.side] * 2, num_prefix_tokens=0)

    def forward(self, table: Tensor, height: int, width: int) -> Tensor:
        if height == width == self.side // 2:
            with torch.autocast(table.device.type, enabled=False):
                return self.halve @ table
        return self._resample(table, height, width)


class Vit(Backbone, vision_transformer.VisionTransformer):  # type: ignore[misc]
    cls_token: nn.Parameter
    pos_embed: nn.Parameter

    def __init__(self, **arguments: Any) -> None:
        super().__init__(dynamic_img_size=True, **arguments)
        nn.init.trunc_normal_(self.cls_token, std=0.02)
        self.positions = _PositionResampler(self.patch_embed.grid_size[0])
        self._note_keep_probs([block.drop_path1 for block in self.blocks])

    def _stem(self, images: Tensor) -> Tensor:
        x = _embed_patches(self.patch_embed, images)
        x = x.flatten(1, 2) + self.positions(self.pos_embed[:, 1:], x.shape[1], x.shape[2])
        token = self.cls_token + self.pos_embed[:, :1]
        return torch.cat((token.expand(x.shape[0], -1, -1), x), dim=1)

    def features(
        self, images: Tensor, keep: Tensor | None = None, run: Run = operator.call
    ) -> Tensor:
        x = run(self._stem, images)
        for block, block_keep in zip(self.blocks, self._per_block(keep), strict=True):
            # Nothing reads the last block's patch tokens, so its MLP skips them.
            x = run(block, x, block_keep, block is self.blocks[-1])
        return self.norm(x[:, 0])


class Cait(Backbone, cait.Cait):
    patch_embed: PatchEmbed

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        nn.init.trunc_normal_(self.patch_embed.proj.weight, std=0.02)
        self.positions = _PositionResampler(self.patch_embed.grid_size[0])
        self._note_keep_probs([block.drop_path for block in self.blocks])

    def _stem(self, images: Tensor) -> Tensor:
        x = _embed_patches(self.patch_embed, images)
        return x.flatten(1, 2) + self.positions(self.pos_embed, x.shape[1], x.shape[2])

    def _tokens(self, images: Tensor, keep: Tensor | None, run: Run) -> tuple[Tensor, Tensor]:
        x = run(self._stem, images)
        for block, block_keep in zip(self.blocks, self._per_block(keep), strict=True):
            x = run(block, x, block_keep)
        token = self.cls_token.repeat(x.shape[0], 1, 1)
        for block in self.blocks_token_only:
            token = run(block, x, token)
        return token, x

    def features(
        self, images: Tensor, keep: Tensor | None = None, run: Run = operator.call
    ) -> Tensor:
        return self.norm(self._tokens(images, keep, run)[0][:, 0])

    def forward_features(self, x: Tensor) -> Tensor:
        """timm's method, which there takes images of one size only."""
        return self.norm(torch.cat(self._tokens(x, None, operator.call), dim=1))


class Swin(Backbone, swin_transformer.SwinTransformer):
    layers: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(strict_img_size=False, **arguments)
        self._note_keep_probs([block.drop_path1 for stage in self.layers for block in stage.blocks])

    @property
    def classifier(self) -> nn.Module:
        return self.head.fc

    def _pool(self, x: Tensor) -> Tensor:
        return self.norm(x).mean((1, 2))

    def features(
        self, images: Tensor, keep: Tensor | None = None, run: Run = operator.call
    ) -> Tensor:
        x = run(_embed_patches, self.patch_embed, images)
        keeps = iter(self._per_block(keep))
        for stage in self.layers:
            if not isinstance(stage.downsample, nn.Identity):
                x = run(stage.downsample, x)
            for block in stage.blocks:
                x = run(block, x, next(keeps))
        return run(self._pool, x)
