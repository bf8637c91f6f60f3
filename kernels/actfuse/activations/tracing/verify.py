"""Checks a formula against the module that it was read from, by running a copy of that module."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actfuse import _private
from actfuse._private import tree_flatten
from actfuse.activations.formula.params import as_argument
from actfuse.activations.lookup import stored_activation
from actfuse.activations.tracing.expression import ParamPaths
from actfuse.activations.tracing.introspection import Unfusable, shallow_copy, tensor_at
from actfuse.activations.tracing.tracer import RandomState


def runnable_copy(module: nn.Module, training: bool, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy whose calls fire no hook and update no running statistic of `module`."""
    if isinstance(module, torch.jit.ScriptModule):  # a bare copy would write through to it
        return copy.deepcopy(module).train(training)
    clone = shallow_copy(module, training)
    for name, value in vars(clone).items():
        if isinstance(value, Tensor):
            vars(clone)[name] = convert(value).clone()
    for name, tensor in _private.own_parameters(clone).items():
        _private.own_parameters(clone)[name] = None if tensor is None else convert(tensor)
    for name, tensor in _private.own_buffers(clone).items():
        _private.own_buffers(clone)[name] = None if tensor is None else convert(tensor).clone()
    for name, part in _private.own_modules(clone).items():
        _private.own_modules(clone)[name] = (
            None if part is None else runnable_copy(part, training, convert)
        )
    return clone


def run_with_gradients(
    function: Callable[..., Any], inputs: list[Tensor]
) -> tuple[Any, list[Tensor]]:
    """The result's structure, and a list: its tensors, the inputs afterwards, their gradients."""
    device = inputs[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        given = [leaf.clone() for leaf in leaves]
        random_state = RandomState()
        try:
            items, structure = tree_flatten(function(*given))
        finally:
            random_state.restore()
        outputs = [item for item in items if isinstance(item, Tensor)]
        weighted = [out * _uneven_weights(out) for out in outputs if out.requires_grad]
        total = torch.stack([term.sum().float() for term in weighted]).sum()
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    return structure, [tensor.detach() for tensor in (*outputs, *given, *gradients)]


def _uneven_weights(like: Tensor) -> Tensor:
    """Unequal weights: through a final LayerNorm, a plain sum has no gradient."""
    return torch.arange(like.numel(), device=like.device).cos().to(like.dtype).view(like.shape)


@torch.inference_mode(False)
def check_activation(module: nn.Module, act: str, paths: ParamPaths, own_values: bool) -> None:
    """Raises `Unfusable` unless `module` has the values and slopes of `act`, also at a kink at 0.

    Without `own_values`, its tensors get arbitrary ones, and so may be on the meta device.
    """
    arbitrary = itertools.count(0.75, 0.0625)

    def in_float64(tensor: Tensor) -> Tensor:
        if own_values:
            return tensor.detach().to("cpu", torch.float64)
        return torch.full(tensor.shape, next(arbitrary), dtype=torch.float64, device="cpu")

    clone = runnable_copy(module, False, in_float64)
    given = [paths] if isinstance(paths, str) else list((paths or {}).values())
    params = [tensor_at(clone, path).reshape(-1) for path in given]
    z = torch.arange(-200, 201, dtype=torch.float64, device="cpu").div(49.3).sinh()[:, None]
    z = z.expand(-1, max(map(len, params), default=1))
    reference = stored_activation(act).reference

    def observed(function: Callable[[Tensor], Tensor], scale: float) -> list[Tensor]:
        value, _, slope = run_with_gradients(lambda z: function(z).double() * scale, [z])[1]
        return [value / scale, slope.masked_fill(value.isnan(), 0) / scale]

    for scale in (1.0, 1e9):  # a large gradient shows a backward that clips it
        try:
            expected = observed(clone.forward, scale)
        except Exception as error:  # the user's own code
            raise Unfusable(f"it fails on a sample input ({error})") from error
        found = observed(lambda z: reference(z, as_argument(params)), scale)
        for what, ours, theirs in zip(("values", "gradients"), found, expected, strict=True):
            # With room for code that computes in fp32.
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 2e-6, 1e-6, True):
                raise Unfusable(f"its {what} are not those of its traced formula, {act}")
