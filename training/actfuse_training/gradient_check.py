"""Every parameter's gradient on one batch, fused against eager.

Early losses hide a wrong kernel: warm-up barely moves the weights, and CaiT's LayerScale starts at
1e-5. Initial values hide one too, since biases are 0 and norm weights are 1. So this compares
gradients, with random values in those places.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from actfuse.layer_check import NUDGE, without_tf32
from actfuse_training.config import Phase, Precision, RunConfig
from actfuse_training.data import Dataset
from actfuse_training.step import TrainingStep

# The truth is eager in fp32. On top of these comes twice the largest error of eager itself: in the
# 16-bit type, and with each pre-activation nudged by a rounding error.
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


@torch.no_grad()
def _set_generic_values(model: nn.Module, nudge: float) -> None:
    generator = torch.Generator().manual_seed(0)
    parameters = dict(model.named_parameters())
    for name, tensor in sorted(parameters.items()):
        is_factor = tensor.dim() == 1 and name.endswith(("weight", "gamma_1", "gamma_2"))
        if ".act." not in name and (is_factor or name.endswith(("bias", "bias_table"))):
            tensor.copy_(is_factor + 0.2 * torch.randn(tensor.shape, generator=generator))
        if name.endswith("mlp.fc1.bias"):  # the norm of a row of weights is the size of z
            tensor.add_(nudge * parameters[name.replace("bias", "weight")].norm(dim=1))


def _gradients(
    config: RunConfig, dataset: Dataset, precision: Precision, *, fused: bool, nudge: float = 0
) -> dict[str, Tensor]:
    config = config.replace(compile=False, cuda_graph=False, precision=precision, fused_act=fused)
    step = TrainingStep(config, dataset)
    _set_generic_values(step.objective.model, nudge)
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


@without_tf32()
def check_gradients(config: RunConfig, dataset: Dataset, precision: Precision) -> GradientCheck:
    """On the first batch of the run that `config` describes, with its weights and its draws."""
    gradients = functools.partial(_gradients, config, dataset)
    truth = gradients("fp32", fused=False)
    errors = _errors(gradients(precision, fused=True), truth)
    own = [_errors(gradients("fp32", fused=False, nudge=n), truth) for n in (NUDGE, -NUDGE)]
    if precision != "fp32":
        own.append(_errors(gradients(precision, fused=False), truth))
    bounds = {name: BOUNDS[precision] + 2 * min(max(e[name] for e in own), 1) for name in truth}
    worst = max(truth, key=lambda name: errors[name] / bounds[name])
    return GradientCheck(config.phase, precision, len(truth), worst, errors[worst], bounds[worst])
