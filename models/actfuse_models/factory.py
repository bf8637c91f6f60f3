"""The sizes of the three architectures, and how one is built."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timm.layers import Mlp
from torch import nn

import actfuse
from actfuse_models.backbones import Backbone, Cait, Swin, Vit
from actfuse_models.blocks import BLOCKS

ARCHITECTURES: dict[str, type[Backbone]] = {"vit": Vit, "cait": Cait, "swin": Swin}
INITS = ("default", "uniform", "fan-in")
MAX_DEPTH = 256

# `grid` is the number of patches along a side, so the patch grows with the image.
_SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {
        "vit": {"grid": 8, "embed_dim": 192, "depth": 9, "num_heads": 12},
        "cait": {"grid": 8, "embed_dim": 192, "depth": 24, "num_heads": 4, "init_values": 1e-5},
        "swin": {
            "grid": 16,
            "embed_dim": 96,
            "depths": (2, 6, 4),
            "num_heads": (3, 6, 12),
            "window_size": 4,
        },
    },
    "tiny": {
        "vit": {"grid": 4, "embed_dim": 64, "depth": 2, "num_heads": 4},
        # A few hundred steps could not grow LayerScale from 1e-5.
        "cait": {
            "grid": 4,
            "embed_dim": 64,
            "depth": 1,
            "depth_token_only": 1,
            "num_heads": 4,
            "init_values": 0.5,
        },
        "swin": {
            "grid": 4,
            "embed_dim": 32,
            "depths": (1, 1),
            "num_heads": (2, 4),
            "window_size": 4,
        },
    },
}


def _require(what: str, value: str, known: Any) -> None:
    if value not in known:
        raise ValueError(f"unknown {what} {value!r}: choose from {', '.join(known)}")


def _spread(depth: int, stages: tuple[int, ...]) -> tuple[int, ...]:
    """`depth` blocks over Swin's stages: one each, the rest in the proportions of `stages`."""
    if depth < len(stages):
        raise ValueError(f"depth is {depth}, but this Swin needs a block in {len(stages)} stages")
    depths = [1] * len(stages)
    while sum(depths) < depth:
        depths[min(range(len(stages)), key=lambda i: depths[i] / stages[i])] += 1
    return tuple(depths)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Everything that decides a model's function and the shapes of its weights."""

    arch: str
    act: str
    preset: str
    depth: int
    img_size: int
    num_classes: int

    def timm_arguments(self) -> dict[str, Any]:
        """What builds the same network from timm's own class."""
        arguments = dict(_SIZES[self.preset][self.arch])
        grid = arguments.pop("grid")
        if self.preset == "tiny" and self.img_size < 16:
            grid = 2  # smaller patches tell a new model so little that DINO collapses
        if self.img_size < grid or self.img_size % grid:
            raise ValueError(
                f"img_size is {self.img_size}, but the {self.preset} {self.arch} needs a "
                f"multiple of {grid}: resize the images"
            )
        if "depths" in arguments:
            arguments["depths"] = _spread(self.depth, arguments["depths"])
        else:
            arguments["depth"] = self.depth
        return arguments | {
            "img_size": self.img_size,
            "patch_size": self.img_size // grid,
            "num_classes": self.num_classes,
            "mlp_ratio": 2,
            "drop_path_rate": 0.1 if self.preset == "paper" else 0.02,
            "norm_layer": partial(nn.LayerNorm, eps=1e-6),
        }


@torch.no_grad()
def _draw_uniform(model: nn.Module, *, by_fan_in: bool) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            bound = layer.weight[0].numel() ** -0.5 if by_fan_in else 1.0
            layer.weight.uniform_(-bound, bound)


def create_model(
    arch: str,
    *,
    act: str = "gelu",
    fused: bool = False,
    img_size: int = 32,
    num_classes: int = 10,
    preset: str = "paper",
    depth: int | None = None,
    init: str = "default",
) -> Backbone:
    """A ViT, CaiT or Swin with `act` in every block's MLP. It also takes half-size crops.

    `num_classes=0` leaves out the classifier. `depth` counts blocks, without CaiT's two for class
    attention. `init` draws every layer's weights from -1 to 1 ("uniform") or from that range over
    the root of the fan-in ("fan-in"). A seed gives the same weights whatever `act` and `fused` are.
    """
    _require("architecture", arch, ARCHITECTURES)
    _require("preset", preset, _SIZES)
    _require("init", init, INITS)
    size = _SIZES[preset][arch]
    if depth is None:
        depth = sum(size["depths"]) if "depths" in size else size["depth"]
    if not 1 <= depth <= MAX_DEPTH:
        raise ValueError(f"depth is {depth}, but must be from 1 to {MAX_DEPTH}")
    if num_classes < 0:
        raise ValueError(f"num_classes is {num_classes}, but must be 0 or more")
    spec = ModelSpec(
        arch=arch,
        act=actfuse.ActivationLayer(act).name,
        preset=preset,
        depth=depth,
        img_size=img_size,
        num_classes=num_classes,
    )

    model = ARCHITECTURES[arch](**spec.timm_arguments())
    model.spec = spec
    # timm's Swin takes no block or activation class, so all three get theirs afterwards.
    for module in list(model.modules()):
        if type(module) in BLOCKS:
            module.__class__ = BLOCKS[type(module)]
        elif isinstance(module, Mlp):
            module.act = actfuse.ActivationLayer(act)
    if init != "default":
        _draw_uniform(model, by_fan_in=init == "fan-in")
    if fused:
        report = actfuse.fuse(model)
        blocks = [module for module in model.modules() if type(module) in BLOCKS.values()]
        if not all(isinstance(block.mlp, actfuse.FusedMlp) for block in blocks):
            raise RuntimeError(f"some of the {arch}'s MLPs could not be fused:\n{report}")
    return model
