"""Accuracy of a classifier, and k-NN accuracy of a backbone, with every image counted once."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import actfuse
from actfuse_models import Backbone, SavedModel
from actfuse_training.augment import Normalise
from actfuse_training.config import Precision, RunConfig
from actfuse_training.data import BatchSource, Dataset, Split
from actfuse_training.devices import default_precision
from actfuse_training.distributed import World
from actfuse_training.model_data import evaluation_data
from actfuse_training.step import forward_context

BATCH_SIZE = {"cuda": 1024, "cpu": 256}
NEIGHBOURS = 20
NEIGHBOUR_TEMPERATURE = 0.07
MAX_BANK = 50_000  # training images among which k-NN looks for neighbours


class NonFiniteOutput(ValueError):
    """The model overflows on some image, so it has no accuracy."""


def batch_size(model: Backbone, device: torch.device) -> int:
    """Smaller beyond the presets' 16 x 16 patches: attention's memory grows with tokens squared."""
    side = model.spec.img_size // model.spec.settings()["patch_size"]
    return math.ceil(BATCH_SIZE[device.type] * min(1, (16 / side) ** 4))


def _percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, classes: int) -> Tensor:
    """Each query's class by the similarity-weighted vote of its nearest neighbours, as in DINO."""
    bank = F.normalize(bank, dim=1)
    predictions = []
    for chunk in F.normalize(queries, dim=1).split(1024):
        similarity, nearest = (chunk @ bank.T).topk(min(NEIGHBOURS, len(bank)))
        weights = (similarity / NEIGHBOUR_TEMPERATURE).exp()
        votes = chunk.new_zeros(len(chunk), classes).scatter_add_(1, labels[nearest], weights)
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


def class_balanced_scores(logits: Tensor, labels: Tensor) -> dict[str, float | None]:
    """Mean recall in percent, and mean one-vs-rest AUC, over the classes that occur."""
    from sklearn.metrics import roc_auc_score  # slow to import, and needed once a run

    present = labels.unique()
    members = labels[:, None] == present
    hits = (logits.argmax(1) == labels)[:, None] & members
    scores = logits.double().log_softmax(1)[:, present]
    return {
        "test_balanced_accuracy": 100 * float((hits.sum(0).double() / members.sum(0)).mean()),
        "test_auc": float(roc_auc_score(members, scores)) if len(present) > 1 else None,
    }


class Evaluator:
    """Scores models on one data set. `limit` takes a fixed subset of each split."""

    def __init__(
        self,
        dataset: Dataset,
        normalise: Normalise,
        world: World,
        precision: Precision,
        limit: int | None = None,
    ) -> None:
        self.normalise, self.world, self.precision = normalise, world, precision
        self._dataset, self._limit = dataset, limit
        self._sources: dict[str, BatchSource] = {}

    def source(self, name: str) -> BatchSource:
        if name not in self._sources:
            split: Split = getattr(self._dataset, name).labelled()
            limit = self._limit or (MAX_BANK if name == "train" else len(split))
            self._sources[name] = BatchSource(split.subset(limit), self.world.device)
        return self._sources[name]

    @torch.no_grad()
    def _outputs(self, model: Backbone, name: str) -> tuple[Tensor, Tensor]:
        """Logits, or features if the model has no classifier, and labels: the same on all ranks."""
        source, world = self.source(name), self.world
        width = model.spec.num_classes or model.num_features
        outputs = torch.zeros(len(source), width, device=world.device)
        row = len(source) * world.rank // world.size
        was_training = model.training
        model.eval()
        for images, _ in source.in_order(batch_size(model, world.device), world.rank, world.size):
            with forward_context(world.device, self.precision):
                outputs[row : row + len(images)] = model.logits(self.normalise(images))
            row += len(images)
        model.train(was_training)
        if not world.sum_(outputs).isfinite().all():
            raise NonFiniteOutput(f"the model's output is not finite on some of the {name} images")
        return outputs, source.labels.to(world.device)

    def scores(self, model: Backbone, *, final: bool = False) -> dict[str, Any]:
        """A classifier's accuracy and loss, or else a backbone's k-NN accuracy."""
        if not model.spec.num_classes:
            bank, bank_labels = self._outputs(model, "train")
            features, labels = self._outputs(model, "test")
            predictions = knn_predict(bank, bank_labels, features, self._dataset.num_classes)
            return {"knn_accuracy": _percent(predictions == labels)}
        scores: dict[str, Any] = {}
        for name in ("test",) if self._dataset.val is None else ("val", "test"):
            logits, labels = self._outputs(model, name)
            scores[f"{name}_accuracy"] = _percent(logits.argmax(1) == labels)
            scores[f"{name}_loss"] = float(F.cross_entropy(logits.double(), labels))
        if final:
            scores |= class_balanced_scores(logits.cpu(), labels.cpu())
        return scores


def evaluate(
    path: Path | str,
    *,
    data: str | None = None,
    fused_act: bool = False,
    device: str | None = None,
    precision: Precision | None = None,
    eval_images: int | None = None,
    bit_depth: int | None = None,
    class_level: int | None = None,
    labels: str | None = None,
    label_column: str | None = None,
) -> dict[str, Any]:
    """Rebuilds a run's model and scores it on the test split of `data`, by default its own."""
    reading: dict[str, Any] = {"bit_depth": bit_depth, "class_level": class_level}
    reading |= {"labels": labels, "label_column": label_column}
    RunConfig(precision=precision, eval_images=eval_images).replace(**reading)  # checks the values
    saved = SavedModel.read(path)
    model, notes = saved.build(fused=fused_act), saved.notes
    dataset = evaluation_data(saved, data, **reading)
    world = World.join(device)
    normalise = Normalise(notes["mean"], notes["std"], notes["input_scale"]).to(world.device)
    precision = precision or default_precision(world.device)
    evaluator = Evaluator(dataset, normalise, world, precision, eval_images)
    return {
        "arch": saved.spec.arch,
        "act": saved.spec.act,
        "data": dataset.name,
        "backend": actfuse.backend(world.device) if fused_act else "eager",
        "test_images": len(evaluator.source("test")),
        **evaluator.scores(model.to(world.device), final=True),
    }
