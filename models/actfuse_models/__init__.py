"""ViT, CaiT and Swin for small images, on timm's classes, with any activation, fused or eager.

The names below are imported on first use, so that the command line can read
`actfuse_models.architectures` without loading torch, timm or Triton.
"""

import importlib
from typing import TYPE_CHECKING, Any

from actfuse_models.architectures import ARCHITECTURES

if TYPE_CHECKING:
    from actfuse_models.backbones import Backbone
    from actfuse_models.dino_head import DinoHead
    from actfuse_models.factory import create_model
    from actfuse_models.spec import ModelSpec
    from actfuse_models.weights import SavedModel, load_model, save_model, to_timm

__all__ = [
    "ARCHITECTURES",
    "Backbone",
    "DinoHead",
    "ModelSpec",
    "SavedModel",
    "create_model",
    "load_model",
    "save_model",
    "to_timm",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module_name in ("spec", "backbones", "dino_head", "factory", "weights"):
            module = importlib.import_module(f"{__name__}.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
