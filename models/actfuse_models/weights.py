"""A model's weights on disk: timm's state_dict, with what rebuilds the model in the metadata."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from actfuse_models import storage
from actfuse_models.backbones import Backbone
from actfuse_models.factory import ModelSpec, create_model

MODEL_FILE = "model.safetensors"


def save_model(model: Backbone, path: Path | str, **notes: Any) -> None:
    """`notes` are kept in the metadata, and come back as `SavedModel.notes`."""
    header = {"model": dataclasses.asdict(model.spec), "notes": notes}
    storage.save_tensors(Path(path), model.state_dict(), header)


@dataclass(frozen=True)
class SavedModel:
    path: Path
    spec: ModelSpec
    tensors: dict[str, Tensor]
    notes: dict[str, Any]

    @classmethod
    def read(cls, path: Path | str) -> "SavedModel":
        """From a weights file, or from the run folder that holds one."""
        path = Path(path)
        if path.is_dir():
            if not (path / MODEL_FILE).is_file():
                raise ValueError(f"{path} holds no {MODEL_FILE}: a run writes it when it finishes")
            path = path / MODEL_FILE
        if not path.is_file():
            raise ValueError(f"there are no weights at {path}")
        tensors, header = storage.load_tensors(path)
        if "model" not in header:
            raise ValueError(f"{path} is for resuming a run: give that run's {MODEL_FILE}")
        try:
            return cls(path, ModelSpec(**header["model"]), tensors, dict(header["notes"]))
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} has damaged metadata ({error})") from error

    def build(self, *, fused: bool = False) -> Backbone:
        model = create_model(**dataclasses.asdict(self.spec), fused=fused)
        storage.require_same_layout(self.tensors, model.state_dict(), self.path)
        model.load_state_dict(self.tensors)
        return model.eval()

    def copy_backbone(self, model: Backbone, *, allow_act_change: bool = False) -> None:
        """Gives `model` every weight but the classifier's.

        Under another activation, a learnable activation parameter keeps its initial value.
        """
        for name in ("arch", "preset", "depth", "img_size"):
            saved, needed = getattr(self.spec, name), getattr(model.spec, name)
            if saved != needed:
                raise ValueError(f"{self.path} has {name} {saved}, but this run has {needed}")
        act_changes = self.spec.act != model.spec.act
        if act_changes and not allow_act_change:
            raise ValueError(
                f"{self.path} was trained with {self.spec.act!r}, not {model.spec.act!r}: "
                "give the same --act, or --allow-act-change"
            )

        def backbone(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {
                name: tensor
                for name, tensor in tensors.items()
                if not name.startswith("head.") and not (act_changes and ".mlp.act." in name)
            }

        found = backbone(self.tensors)
        storage.require_same_layout(found, backbone(model.state_dict()), self.path)
        model.load_state_dict(found, strict=False)


def load_model(path: Path | str, *, fused: bool = False) -> Backbone:
    """The saved model, in eval mode. Whether it was trained fused makes no difference."""
    return SavedModel.read(path).build(fused=fused)
