"""ViT, CaiT and Swin as subclasses of timm's.

Calling a model runs timm's own forward pass, so timm's options, hooks and adapters work as they do
there. Training calls `features` or `logits`, which compute the same for a model as `create_model`
builds it, in pieces that compile separately and with stochastic depth as an argument.
"""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed, resample_abs_pos_embed
from timm.models import cait, checkpoint_seq, swin_transformer, vision_transformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from actfuse_models.preprocess import Preprocess
from actfuse_models.spec import ModelSpec

# run(function, *args) calls the function. A model passes each of its pieces (stem, block, pooling)
# through it, so a compiled `run` compiles a block once for all the blocks of that shape.
Run = Callable[..., Any]


class Backbone(nn.Module):
    """What the architectures have in common."""

    build_timm: ClassVar[Callable[..., nn.Module]]  # timm's own class
    spec: ModelSpec
    notes: Mapping[str, Any] = MappingProxyType({})  # from `load_model`, for `save_model` to keep
    num_features: int
    keep_probs: Tensor  # (blocks with stochastic depth,)

    def features(
        self, images: Tensor, keep: Tensor | None = None, run: Run = operator.call
    ) -> Tensor:
        """Pooled features, (batch, num_features). `keep` comes from `keep_from`."""
        raise NotImplementedError

    def logits(
        self, images: Tensor, keep: Tensor | None = None, run: Run = operator.call
    ) -> Tensor:
        """The classifier applied to `features`. Without a classifier, the features themselves."""
        return self.classifier(self.features(images, keep, run))

    @property
    def classifier(self) -> nn.Module:
        return self.get_submodule("head")

    @property
    def classes(self) -> list[str] | None:
        """The name of each of the classifier's outputs, if they are known."""
        names = self.notes.get("classes")
        fits = names and len(names) == getattr(self.classifier, "out_features", 0)
        return list(self.notes["classes"]) if fits else None

    @classes.setter
    def classes(self, names: Sequence[str]) -> None:
        self.notes = {**self.notes, "classes": list(names)}

    @property
    def preprocess(self) -> Preprocess | None:
        """Turns a path or a PIL image into an input. None for a model that no run has trained."""
        return Preprocess.from_notes(self.spec.img_size, self.notes)

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """The preprocessing and the class names, where timm's tools look for them."""
        if "pretrained_cfg" in vars(self):
            return vars(self)["pretrained_cfg"]
        config: dict[str, Any] = {
            "input_size": (3, self.spec.img_size, self.spec.img_size),
            "interpolation": "bicubic",
            "crop_mode": "center",
            "crop_pct": 1.0,
        }
        if preprocess := self.preprocess:
            config |= {"mean": preprocess.mean, "std": preprocess.std}
        if classes := self.classes:
            config |= {"num_classes": len(classes), "label_names": classes}
        return config

    @pretrained_cfg.setter
    def pretrained_cfg(self, config: dict[str, Any]) -> None:
        vars(self)["pretrained_cfg"] = config

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """timm's method. The old classifier's class names no longer apply."""
        super().reset_classifier(num_classes, global_pool)  # type: ignore[misc]
        self.spec = dataclasses.replace(self.spec, num_classes=num_classes)
        self.notes = {name: note for name, note in self.notes.items() if name != "classes"}

    @property
    def draws_per_image(self) -> int:
        """The uniform random numbers that stochastic depth needs: one for each branch."""
        return 2 * len(self.keep_probs)

    def keep_from(self, uniforms: Tensor) -> Tensor:
        """Stochastic depth's multipliers, (blocks, 2, batch), from (batch, draws_per_image)."""
        probs = self.keep_probs.view(-1, 1, 1)
        return ((uniforms.T.unflatten(0, (-1, 2)) < probs) / probs).contiguous()

    def _register_keep_probs(self, drop_paths: Sequence[Any]) -> None:
        probs = [1.0 - getattr(layer, "drop_prob", 0.0) for layer in drop_paths]
        self.register_buffer("keep_probs", torch.tensor(probs), persistent=False)

    def _per_block(self, keep: Tensor | None) -> Sequence[Tensor | None]:
        return [None] * len(self.keep_probs) if keep is None else keep.unbind(0)


def _with_checkpointing(run: Run, owner: nn.Module) -> Run:
    """`run` for the blocks of `owner`, on which timm's `set_grad_checkpointing` sets the flag."""
    return partial(checkpoint, run, use_reentrant=False) if owner.grad_checkpointing else run


def _embed_patches(embed: PatchEmbed, images: Tensor) -> Tensor:
    """(B, H, W, width). A matmul needs no layout change, and unlike cuDNN's convolution it does not
    default to TF32 and has a deterministic weight gradient."""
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
    """timm's resampling of a position embedding. For half-size crops it is a precomputed matrix,
    because on a GPU the interpolation's backward pass is not deterministic."""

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


class Vit(Backbone, vision_transformer.VisionTransformer):
    build_timm = staticmethod(partial(vision_transformer.VisionTransformer, dynamic_img_size=True))
    cls_token: nn.Parameter
    pos_embed: nn.Parameter

    def __init__(self, **arguments: Any) -> None:
        super().__init__(dynamic_img_size=True, **arguments)
        nn.init.trunc_normal_(self.cls_token, std=0.02)
        self.positions = _PositionResampler(self.patch_embed.grid_size[0])
        self._register_keep_probs([block.drop_path1 for block in self.blocks])

    def _stem(self, images: Tensor) -> Tensor:
        x = _embed_patches(self.patch_embed, images)
        x = x.flatten(1, 2) + self.positions(self.pos_embed[:, 1:], x.shape[1], x.shape[2])
        token = self.cls_token + self.pos_embed[:, :1]
        return torch.cat((token.expand(x.shape[0], -1, -1), x), dim=1)

    def features(
        self, images: Tensor, keep: Tensor | None = None, run: Run = operator.call
    ) -> Tensor:
        x = run(self._stem, images)
        run_block = _with_checkpointing(run, self)
        for block, block_keep in zip(self.blocks, self._per_block(keep), strict=True):
            # Nothing reads the last block's patch tokens, so its MLP skips them.
            x = run_block(block, x, block_keep, block is self.blocks[-1])
        return self.norm(x[:, 0])


class Cait(Backbone, cait.Cait):
    build_timm = cait.Cait
    patch_embed: PatchEmbed

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        nn.init.trunc_normal_(self.patch_embed.proj.weight, std=0.02)
        self.patch_embed.strict_img_size = False
        self.positions = _PositionResampler(self.patch_embed.grid_size[0])
        self._register_keep_probs([block.drop_path for block in self.blocks])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.patch_embed.strict_img_size = False  # models pickled by 0.1.0 have it set

    def _stem(self, images: Tensor) -> Tensor:
        x = _embed_patches(self.patch_embed, images)
        return x.flatten(1, 2) + self.positions(self.pos_embed, x.shape[1], x.shape[2])

    def _class_token(self, x: Tensor, run: Run) -> Tensor:
        token = self.cls_token.repeat(x.shape[0], 1, 1)
        for block in self.blocks_token_only:
            token = run(block, x, token)
        return token

    def features(
        self, images: Tensor, keep: Tensor | None = None, run: Run = operator.call
    ) -> Tensor:
        x = run(self._stem, images)
        run_block = _with_checkpointing(run, self)
        for block, block_keep in zip(self.blocks, self._per_block(keep), strict=True):
            x = run_block(block, x, block_keep)
        return self.norm(self._class_token(x, run)[:, 0])

    def forward_features(self, x: Tensor) -> Tensor:
        """As timm's method, which takes images of one size only, with resampled positions."""
        height, width = (side // self.patch_embed.patch_size[0] for side in x.shape[2:])
        x = self.pos_drop(self.patch_embed(x) + self.positions(self.pos_embed, height, width))
        x = checkpoint_seq(self.blocks, x) if self.grad_checkpointing else self.blocks(x)
        return self.norm(torch.cat((self._class_token(x, operator.call), x), dim=1))


class Swin(Backbone, swin_transformer.SwinTransformer):
    build_timm = staticmethod(partial(swin_transformer.SwinTransformer, strict_img_size=False))
    layers: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(strict_img_size=False, **arguments)
        self._register_keep_probs(
            [block.drop_path1 for stage in self.layers for block in stage.blocks]
        )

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
                x = _with_checkpointing(run, stage)(block, x, next(keeps))
        return run(self._pool, x)
