"""The table of architectures, which the models, the command line and the reports all read.

To add one, give it a row here, a class in backbones.py and a block in blocks.py.
"""

from dataclasses import dataclass
from typing import Any, Literal

Preset = Literal["paper", "tiny"]
Init = Literal["default", "uniform", "fan-in"]


@dataclass(frozen=True)
class Size:
    grid: int  # patches along a side, so the patch grows with the image
    timm_arguments: dict[str, Any]  # with `depth`, or with `depths` for a model that has stages

    @property
    def depth(self) -> int:
        return self.timm_arguments.get("depth") or sum(self.timm_arguments["depths"])


@dataclass(frozen=True, kw_only=True)
class Architecture:
    title: str  # as papers write it
    class_name: str  # in backbones.py, which this module must not import: that would load torch
    sizes: dict[str, Size]  # for each preset


ARCHITECTURES = {
    "vit": Architecture(
        title="ViT",
        class_name="Vit",
        sizes={
            "paper": Size(8, {"embed_dim": 192, "depth": 9, "num_heads": 12}),
            "tiny": Size(4, {"embed_dim": 64, "depth": 2, "num_heads": 4}),
        },
    ),
    "cait": Architecture(
        title="CaiT",
        class_name="Cait",
        sizes={
            "paper": Size(8, {"embed_dim": 192, "depth": 24, "num_heads": 4, "init_values": 1e-5}),
            "tiny": Size(
                4,
                {
                    "embed_dim": 64,
                    "depth": 1,
                    "depth_token_only": 1,
                    "num_heads": 4,
                    "init_values": 0.5,  # a few hundred steps could not grow LayerScale from 1e-5
                },
            ),
        },
    ),
    "swin": Architecture(
        title="Swin",
        class_name="Swin",
        sizes={
            "paper": Size(
                16,
                {"embed_dim": 96, "depths": (2, 6, 4), "num_heads": (3, 6, 12), "window_size": 4},
            ),
            "tiny": Size(
                4, {"embed_dim": 32, "depths": (1, 1), "num_heads": (2, 4), "window_size": 4}
            ),
        },
    ),
}
