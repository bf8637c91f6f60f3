"""Every parameter's gradient on one batch, fused against eager.

Early losses hide a wrong kernel: warm-up barely moves the weights, and CaiT's LayerScale starts at
1e-5. Gradients with LayerScale at 1 do not.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from actfuse_training.config import Phase, Precision, RunConfig
from actfuse_training.data import Dataset
from actfuse_training.step import TrainingStep

# The truth is eager in fp32. In a 16-bit type, twice eager's own error is allowed on top.
BOUNDS: dict[Precision, float] = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 4e-2}
# Some gradients are zero but for rounding, such as a key's bias, so the size that an error is
# measured against is at least this share of a typical gradient's.
FLOOR = 0.1
_FP16_LOSS_SCALE = 256.0


@dataclass(frozen=True)
class GradientCheck:
    """The parameter that came closest to its bound, or went furthest past it."""

    phase: Phase
    precision: Precision
    tensors: int
    parameter: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


def _gradients(config: RunConfig, dataset: Dataset, **changes: object) -> dict[str, Tensor]:
    step = TrainingStep(config.replace(compile=False, cuda_graph=False, **changes), dataset)
    for name, tensor in step.state().items():
        if name.endswith(("gamma_1", "gamma_2")) and not name.startswith("exp_avg"):
            tensor.fill_(1)
    step.loss_scale.clamp_(max=_FP16_LOSS_SCALE)  # training would lower it on overflow
    return {name: gradient.double() for name, gradient in step.gradients().items()}


def _errors(found: dict[str, Tensor], truth: dict[str, Tensor]) -> dict[str, float]:
    """Each tensor's relative L2 error."""

    def rms(tensor: Tensor) -> Tensor:
        return tensor.square().mean().sqrt()

    floor = FLOOR * torch.stack([rms(gradient) for gradient in truth.values()]).median()
    floor = floor.clamp(min=torch.finfo(torch.float32).tiny)
    return {
        name: float((rms(found[name] - true) / rms(true).maximum(floor)).nan_to_num(math.inf))
        for name, true in truth.items()
    }


def check_gradients(config: RunConfig, dataset: Dataset, precision: Precision) -> GradientCheck:
    """On the first batch of the run that `config` describes, with its weights and its draws."""
    truth = _gradients(config, dataset, fused_act=False, precision="fp32")
    errors = _errors(_gradients(config, dataset, fused_act=True, precision=precision), truth)
    bounds = dict.fromkeys(truth, BOUNDS[precision])
    if precision != "fp32":
        own = _errors(_gradients(config, dataset, fused_act=False, precision=precision), truth)
        bounds = {name: bounds[name] + 2 * min(own[name], 1) for name in truth}
    worst = max(truth, key=lambda name: errors[name] / bounds[name])
    return GradientCheck(config.phase, precision, len(truth), worst, errors[worst], bounds[worst])
