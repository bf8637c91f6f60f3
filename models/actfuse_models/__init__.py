"""ViT, CaiT and Swin for small images, on timm's classes, with any activation, fused or eager."""

from actfuse_models.backbones import Backbone
from actfuse_models.dino_head import DinoHead
from actfuse_models.factory import ARCHITECTURES, ModelSpec, create_model
from actfuse_models.weights import SavedModel, load_model, save_model

__all__ = [
    "ARCHITECTURES",
    "Backbone",
    "DinoHead",
    "ModelSpec",
    "SavedModel",
    "create_model",
    "load_model",
    "save_model",
]
