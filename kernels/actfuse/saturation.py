"""How much of each MLP sits where its activation is flat, and so passes no gradient."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from actfuse.activations import stored_activation
from actfuse.activations.formula.params import as_argument
from actfuse.fusing import FoundMlp, find_mlps, record_preactivations

FLAT_BELOW = 0.01  # |derivative|
# Healthy ReLU layers of large transformers can be flat on well over 90% of their inputs.
STALLED_FLAT = 0.99
STALLED_DEAD = 0.9
VANISHED_BELOW = 1e-10  # a gradient norm; Adam's epsilon swamps it


@dataclass(frozen=True)
class Saturation:
    """One MLP on one batch."""

    layer: str
    flat: float  # fraction of pre-activations whose derivative is under 0.01 in magnitude
    dead: float  # fraction of hidden units that are flat on every row
    mean: float  # of the pre-activations
    spread: float  # their standard deviation
    grad_norm: float | None  # over the MLP's parameters; None without a loss, or if all are frozen

    @property
    def problem(self) -> str | None:
        """Why the layer has stopped learning, if it has."""
        if self.dead >= STALLED_DEAD:
            return f"{self.dead:.0%} of its units are dead"
        if self.flat >= STALLED_FLAT:
            return f"{self.flat:.1%} of its pre-activations are where the activation is flat"
        if self.grad_norm is not None and self.grad_norm < VANISHED_BELOW:
            return f"its gradient has vanished (norm {self.grad_norm:.1g})"
        return None


def value_and_slope(act: str, z: Tensor, param: Any = None) -> tuple[Tensor, Tensor]:
    """The activation and its derivative at `z`.

    `param` is a tensor, or several by name. It defaults to the initial values.
    """
    activation = stored_activation(act)
    initial = activation.params
    if param is None:
        params = [z.new_full((1,), value) for value in initial.values()]
    else:
        given = [param[name] for name in initial] if isinstance(param, Mapping) else [param]
        params = [tensor.detach().to(z.dtype) for tensor in given]
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        value = activation.reference(z, as_argument(params))
        slope = torch.autograd.grad(value.sum(), z)[0] if value.requires_grad else z * 0
    return value.detach(), slope.detach()


def measure_saturation(
    model: nn.Module,
    inputs: Any,
    loss: Callable[[Any], Tensor] | None = None,
    *,
    mlps: list[FoundMlp] | None = None,
) -> list[Saturation]:
    """Runs `model` once, in eval mode, and measures each MLP that `fuse` recognises and that ran.

    `inputs` is a tensor, a tuple of arguments or a mapping of keywords. `loss` makes a scalar of
    the model's output, for the gradient norms. Weights, `.grad`, buffers, modes and random
    generators stay as they were. `mlps`, from `find_mlps`, saves finding them again.
    """
    with torch.inference_mode(False), _in_eval_mode(model):
        mlps = find_mlps(model) if mlps is None else mlps
        if not mlps:
            raise ValueError(
                f"found no MLP in this {type(model).__name__}: actfuse.fuse(model) reports why"
            )
        with torch.set_grad_enabled(loss is not None), record_preactivations(model, mlps) as seen:
            output = _call(model, inputs)
            mlps = [mlp for mlp in mlps if len(seen.get(mlp.name, ()))]
            rows = [_statistics(mlp, seen.pop(mlp.name)) for mlp in mlps]
            norms = [None] * len(mlps) if loss is None else _gradient_norms(loss(output), mlps)
    # Read only now, so that the host waits for the device once.
    return [
        Saturation(mlp.name, *row.tolist(), grad_norm=None if norm is None else float(norm))  # type: ignore[misc]
        for mlp, row, norm in zip(mlps, rows, norms, strict=True)
    ]


def _call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(devices=list(gpus), device_type="cuda"):
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _statistics(mlp: FoundMlp, z: Tensor) -> Tensor:
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    flat = value_and_slope(mlp.act, z, mlp.param)[1].abs() < FLAT_BELOW
    fractions = flat.to(z.dtype).mean(), flat.all(0).to(z.dtype).mean()
    return torch.stack([*fractions, z.mean(), z.std(correction=0)])


def _gradient_norms(loss: Tensor, mlps: list[FoundMlp]) -> list[Tensor | None]:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss must return a tensor of one element, found {found}")
    groups = [[weight for weight in mlp.parameters() if weight.requires_grad] for mlp in mlps]
    weights = list({weight: None for group in groups for weight in group})
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True) if weights else ()
    # In float64, since the square of a vanishing or exploding gradient leaves float32.
    norms = {
        weight: torch.linalg.vector_norm(gradient, dtype=torch.float64)
        for weight, gradient in zip(weights, gradients, strict=True)
    }
    return [torch.stack([norms[w] for w in group]).norm() if group else None for group in groups]
