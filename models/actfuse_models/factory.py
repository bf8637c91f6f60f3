"""Building a model."""

from collections.abc import Collection
from typing import Any, get_args

import torch
from timm.layers import GluMlp, Mlp
from torch import nn

import actfuse
from actfuse_models import backbones
from actfuse_models.architectures import ARCHITECTURES, Init
from actfuse_models.attention import use_fused_attention
from actfuse_models.backbones import Backbone
from actfuse_models.blocks import BLOCKS
from actfuse_models.spec import ModelSpec  # models pickled by 0.1.0 look for it in this module

MAX_DEPTH = 256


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
    **settings: Any,
) -> Backbone:
    """One of `ARCHITECTURES` with `act` in every block's MLP. It also takes half-size crops.

    `num_classes=0` leaves out the classifier. `depth` counts blocks, without CaiT's class-attention
    blocks. `init` draws every layer's weights from U(-1, 1) ("uniform"), or from that range divided
    by sqrt(fan-in) ("fan-in"). A seed gives the same weights whatever `act` and `fused` are.
    `settings` are the optional fields of `ModelSpec`, such as `width` or `gated`.
    """
    _require_one_of("architecture", arch, ARCHITECTURES)
    architecture = ARCHITECTURES[arch]
    _require_one_of("preset", preset, architecture.sizes)
    _require_one_of("init", init, get_args(Init))
    if depth is None:
        depth = architecture.sizes[preset].depth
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
        **settings,
    )

    model: Backbone = getattr(backbones, architecture.class_name)(**spec.timm_arguments())
    model.spec = spec
    # timm's Swin takes no block, MLP or activation class, so every model gets its own afterwards.
    for module in model.modules():
        if type(module) in BLOCKS:
            module.__class__ = BLOCKS[type(module)]
    set_mlps(model, act, gated=bool(spec.gated))
    if init != "default":
        _init_uniform(model, by_fan_in=init == "fan-in")
    if fused:
        use_kernels(model)
    return model


def set_mlps(model: nn.Module, act: str, *, gated: bool) -> None:
    """Gives each block's MLP the activation `act`, and a gate if asked."""
    for block in list(model.modules()):
        mlp = getattr(block, "mlp", None)
        if isinstance(mlp, Mlp):
            if gated:
                mlp = block.mlp = _gated(mlp)
            mlp.act = actfuse.ActivationLayer(act)


def _gated(mlp: Mlp) -> GluMlp:
    """fc2(act(gate) * up), with as many hidden units as `mlp` and initialised as timm did it."""
    width, hidden = mlp.fc2.weight.shape
    gated = GluMlp(width, 2 * hidden, gate_last=False)
    nn.init.trunc_normal_(gated.fc1.weight, std=0.02)
    nn.init.zeros_(gated.get_parameter("fc1.bias"))
    gated.fc2 = mlp.fc2
    return gated


def use_kernels(model: nn.Module) -> None:
    """Gives each block a `FusedMlp` that has the same layers, and fused attention."""
    use_fused_attention(model)
    for block in list(model.modules()):
        mlp: Any = getattr(block, "mlp", None)
        if type(mlp) in (Mlp, GluMlp):
            with torch.device("meta"):  # draws no random numbers
                fused = actfuse.FusedMlp(*mlp.fc2.weight.shape, gated=type(mlp) is GluMlp)
            for name in ("fc1", "act", "fc2"):
                setattr(fused, name, getattr(mlp, name))
            block.mlp = fused


def _require_one_of(what: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise ValueError(f"unknown {what} {value!r}: choose from {', '.join(known)}")


@torch.no_grad()
def _init_uniform(model: nn.Module, *, by_fan_in: bool) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            bound = layer.weight[0].numel() ** -0.5 if by_fan_in else 1.0
            layer.weight.uniform_(-bound, bound)
