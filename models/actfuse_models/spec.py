"""What a model file records about a model, and the timm arguments that follow from it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from actfuse_models.architectures import ARCHITECTURES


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
        """The sizes, as timm's class takes them. `to_timm` also sets the activation."""
        architecture = ARCHITECTURES[self.arch]
        size = architecture.sizes[self.preset]
        arguments, grid = dict(size.timm_arguments), size.grid
        if self.preset == "tiny" and self.img_size < 16:
            grid = 2  # smaller patches carry so little information that DINO collapses
        if self.img_size < grid or self.img_size % grid:
            raise ValueError(
                f"img_size is {self.img_size}, but the {self.preset} {self.arch} needs a "
                f"multiple of {grid}: resize the images"
            )
        if stages := arguments.get("depths"):
            if self.depth < len(stages):
                raise ValueError(
                    f"depth is {self.depth}, but this {architecture.title} needs a block in "
                    f"{len(stages)} stages"
                )
            arguments["depths"] = _blocks_per_stage(self.depth, stages)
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


def _blocks_per_stage(depth: int, proportions: tuple[int, ...]) -> tuple[int, ...]:
    """One block in each stage, and the rest of `depth` in the given proportions."""
    depths = [1] * len(proportions)
    while sum(depths) < depth:
        depths[min(range(len(depths)), key=lambda i: depths[i] / proportions[i])] += 1
    return tuple(depths)
