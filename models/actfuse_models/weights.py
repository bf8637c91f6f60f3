"""Moving a model's weights: to a file, from a file, and into timm's own class.

A model file is timm's state_dict, with the `ModelSpec` and the notes in its metadata.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from actfuse_models import storage
from actfuse_models.backbones import Backbone
from actfuse_models.factory import create_model, set_mlps
from actfuse_models.spec import ModelSpec
from actfuse_models.verify import current_spec

MODEL_FILE = "model.safetensors"


def save_model(model: Backbone, path: Path | str, **notes: Any) -> None:
    """Raises `ValueError` if `load_model` would not give the same model back.

    `notes` are added to `model.notes`, which hold those of the file that the model came from.
    """
    spec, kept = current_spec(model), dict(model.notes)
    if spec.num_classes != model.spec.num_classes and not model.classes:  # replaced by hand
        kept.pop("classes", None)
    fields = {name: value for name, value in dataclasses.asdict(spec).items() if value is not None}
    header = {"model": fields, "notes": kept | notes}
    storage.save_tensors(Path(path), model.state_dict(), header)


def to_timm(model: Backbone) -> nn.Module:
    """A copy of `model` in timm's own class, with the same MLPs, weights and preprocessing."""
    spec = current_spec(model)
    copy = model.build_timm(**spec.timm_arguments())
    set_mlps(copy, spec.act, gated=bool(spec.gated))
    copy.pretrained_cfg = dict(model.pretrained_cfg)  # type: ignore[assignment]
    copy.to(next(model.parameters())).load_state_dict(model.state_dict())
    return copy.train(model.training)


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
                raise ValueError(f"{path} holds no {MODEL_FILE}, which a completed run leaves")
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
        model.notes = dict(self.notes)
        return model.eval()

    def copy_backbone(self, model: Backbone, *, allow_act_change: bool = False) -> None:
        """Copies every weight except the classifier's into `model`.

        If `model` has another activation, a learnable activation parameter keeps its initial value.
        """
        needed = _structure(model.spec)
        for name, saved in _structure(self.spec).items():
            if saved != needed[name]:
                raise ValueError(f"{self.path} has {name} {saved}, but this run has {needed[name]}")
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


def _structure(spec: ModelSpec) -> dict[str, Any]:
    """What two models must agree on for the weights of one to mean the same in the other."""
    sizes = {name: getattr(spec, name) for name in ("arch", "preset", "depth", "img_size")}
    free = ("drop_path", "layer_scale")  # a rate in training, and an initial value
    return sizes | {name: value for name, value in spec.settings().items() if name not in free}


def load_model(path: Path | str, *, fused: bool = False) -> Backbone:
    """The saved model, in eval mode. Whether it was trained fused makes no difference."""
    return SavedModel.read(path).build(fused=fused)
