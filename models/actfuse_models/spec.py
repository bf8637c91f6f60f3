"""What a model file records about a model, and the timm arguments that follow from it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from actfuse_models.architectures import ARCHITECTURES

MAX_GRID = 64  # patches along a side


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Everything that decides a model's function and the shapes of its weights."""

    arch: str
    act: str
    preset: str
    depth: int
    img_size: int
    num_classes: int

    # `None` is the preset's value.
    width: int | None = None  # in Swin, of the first stage; each later stage doubles it
    heads: int | None = None  # likewise
    patch_size: int | None = None
    mlp_ratio: float | None = None  # hidden units over width
    gated: bool | None = None
    drop_path: float | None = None  # stochastic depth's rate at the last block
    layer_scale: float | None = None  # CaiT only
    window_size: int | None = None  # Swin only

    def preset_settings(self) -> dict[str, Any]:
        """The preset's value of each optional field that this architecture has.

        `patch_size` is None if the preset's grid does not divide the image.
        """
        size = ARCHITECTURES[self.arch].sizes[self.preset]
        heads, grid = size.timm_arguments["num_heads"], self._preset_grid()
        own = {"layer_scale": "init_values", "window_size": "window_size"}
        return {
            "width": size.timm_arguments["embed_dim"],
            "heads": heads if isinstance(heads, int) else heads[0],
            "patch_size": None if self.img_size % grid else self.img_size // grid,
            "mlp_ratio": 2,
            "gated": False,
            "drop_path": 0.1 if self.preset == "paper" else 0.02,
        } | {
            name: size.timm_arguments[argument]
            for name, argument in own.items()
            if argument in size.timm_arguments
        }

    def _preset_grid(self) -> int:
        if self.preset == "tiny" and self.img_size < 16:
            return 2  # smaller patches carry so little information that DINO collapses
        return ARCHITECTURES[self.arch].sizes[self.preset].grid

    def settings(self) -> dict[str, Any]:
        """`preset_settings`, with this model's own values."""
        settings = self.preset_settings()
        for name in ("layer_scale", "window_size"):
            if name not in settings and getattr(self, name) is not None:
                raise ValueError(f"{ARCHITECTURES[self.arch].title} has no {name}")
        own = {name: getattr(self, name) for name in settings}
        return settings | {name: value for name, value in own.items() if value is not None}

    def timm_arguments(self) -> dict[str, Any]:
        """The sizes, as timm's class takes them. `to_timm` also sets the activation and gating."""
        architecture, settings = ARCHITECTURES[self.arch], self.settings()
        arguments = dict(architecture.sizes[self.preset].timm_arguments)
        width, heads, stages = settings["width"], settings["heads"], arguments.get("depths")
        self._check_patches(settings["patch_size"], len(stages) if stages else 1)
        if heads < 1 or width % heads:
            raise ValueError(f"width is {width}, but must be a multiple of the {heads} heads")
        if width * settings["mlp_ratio"] < 1:
            raise ValueError(f"mlp_ratio is {settings['mlp_ratio']}, which leaves no hidden unit")
        if stages:
            if self.depth < len(stages):
                raise ValueError(
                    f"depth is {self.depth}, but this {architecture.title} needs a block in "
                    f"{len(stages)} stages"
                )
            arguments["depths"] = _blocks_per_stage(self.depth, stages)
            arguments["num_heads"] = tuple(heads * 2**stage for stage in range(len(stages)))
            arguments["window_size"] = settings["window_size"]
        else:
            arguments |= {"depth": self.depth, "num_heads": heads}
        if "layer_scale" in settings:
            arguments["init_values"] = settings["layer_scale"]
        return arguments | {
            "embed_dim": width,
            "img_size": self.img_size,
            "patch_size": settings["patch_size"],
            "num_classes": self.num_classes,
            "mlp_ratio": settings["mlp_ratio"],
            "drop_path_rate": settings["drop_path"],
            "norm_layer": partial(nn.LayerNorm, eps=1e-6),
        }

    def _check_patches(self, patch_size: int | None, stages: int) -> None:
        if not patch_size:
            raise ValueError(
                f"img_size is {self.img_size}, but the {self.preset} {self.arch} needs a "
                f"multiple of {self._preset_grid()}: resize the images"
            )
        grid, remainder = divmod(self.img_size, patch_size)
        fewest = max(2, 2 ** (stages - 1))  # each stage after the first halves the grid
        if remainder or not fewest <= grid <= MAX_GRID:
            raise ValueError(
                f"patch_size is {patch_size}, but must divide the side of {self.img_size} px into "
                f"{fewest} to {MAX_GRID} patches"
            )


def _blocks_per_stage(depth: int, proportions: tuple[int, ...]) -> tuple[int, ...]:
    """One block in each stage, and the rest of `depth` in the given proportions."""
    depths = [1] * len(proportions)
    while sum(depths) < depth:
        depths[min(range(len(depths)), key=lambda i: depths[i] / proportions[i])] += 1
    return tuple(depths)
