"""Measures saturation after every epoch, always on the same images and augmentations."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from actfuse import Saturation, measure_saturation
from actfuse.fusing import find_mlps
from actfuse_models import Backbone
from actfuse_training.data import Dataset
from actfuse_training.run_folder import Record
from actfuse_training.step import TrainingStep, forward_context

PROBE_IMAGES = 64  # or one batch, if that is smaller


class _TrainingForward(nn.Module):
    """The forward pass as training runs it, in which ViT's last MLP sees only the class token."""

    def __init__(self, model: Backbone) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.logits(images)


class Probe:
    """Pre-activations come from plain training images, and gradients from the phase's own loss."""

    def __init__(self, step: TrainingStep, dataset: Dataset) -> None:
        self.step, objective = step, step.objective
        split = dataset.train.subset(min(PROBE_IMAGES, step.plan.batch_size))
        self._images, self._labels = split.images.to(step.device), split.labels.to(step.device)
        generator = torch.Generator(step.device).manual_seed(0)
        self._draws = objective.augment.draw(len(split), generator)
        shape = (len(objective.model.keep_probs), 2, objective.views * len(split))
        self._keep = torch.ones(shape, device=step.device)
        temperature = torch.tensor(step.config.recipe.teacher_temperature[1], device=step.device)
        self._values = {"teacher_temperature": temperature}
        self._mlps = find_mlps(objective.model)

    def _scaled_loss(self, output: Tensor) -> Tensor:
        batch = self._images, self._labels, self._draws, self._keep
        loss, _ = self.step.objective.loss(*batch, self._values, operator.call)
        return loss * self.step.loss_scale

    def layers(self) -> list[Saturation]:
        step = self.step
        with forward_context(step.device, step.precision):
            inputs = step.normalise(self._images)
            layers = measure_saturation(
                _TrainingForward(step.objective.model), inputs, self._scaled_loss, mlps=self._mlps
            )
        scale = float(step.loss_scale)
        return [
            dataclasses.replace(layer, grad_norm=layer.grad_norm and layer.grad_norm / scale)
            for layer in layers
        ]

    def measure(self, past: Sequence[Record], warn: Callable[[str], None]) -> Record:
        """This epoch's saturation figures. Warns about stalled layers, but only once in a run."""
        layers = self.layers()
        stalled = [layer for layer in layers if layer.problem]
        if stalled and not any(record.get("stalled_layers") for record in past):
            others = f" ({len(stalled)} layers in all)" if len(stalled) > 1 else ""
            warn(
                f"{stalled[0].layer} has stopped learning in epoch {len(past) + 1}{others}: "
                f"{stalled[0].problem}. Try {self._remedy()}."
            )
        return {
            "saturation": [_entry(layer) for layer in layers],
            "stalled_layers": [layer.layer for layer in stalled],
            "largest_flat_share": max(layer.flat for layer in layers),
            "largest_dead_share": max(layer.dead for layer in layers),
        }

    def _remedy(self) -> str:
        config = self.step.config
        remedies = ["--init fan-in"] if config.init == "uniform" else []
        remedies += ["--input-scale standard"] if config.input_scale == "raw" else []
        return " and ".join(remedies) or (
            "a lower --lr, or an activation that keeps a slope, such as leaky_relu"
        )


def _entry(layer: Saturation) -> Record:
    """JSON has no infinity, which an fp16 gradient can reach."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in dataclasses.asdict(layer).items()
    }
