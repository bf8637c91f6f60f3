"""Checks a trace numerically: runs a copy of the module beside what would replace it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actfuse import _private, reference
from actfuse._private import tree_flatten
from actfuse.activations import stored_activation
from actfuse.children import tensor_at
from actfuse.fusing.layers import Unfusable, names_used_by, original_class, shallow_copy
from actfuse.fusing.program import Program
from actfuse.fusing.tracing import RandomState


def _clone(module: nn.Module, training: bool, convert: Callable[[Tensor], Tensor]) -> Any:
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
            None if part is None else _clone(part, training, convert)
        )
    return clone


def _run_with_gradients(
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
def same_activation(module: nn.Module, act: str, param: str | None) -> bool:
    """Whether `module` has the values and slopes of `act` in float64, its kink at zero included."""

    def sample_values(tensor: Tensor) -> Tensor:
        return torch.full(tensor.shape, 0.75, dtype=torch.float64, device="cpu")

    clone = _clone(module, False, sample_values)
    a = None if param is None else tensor_at(clone, param).reshape(-1)
    z = torch.arange(-200, 201, dtype=torch.float64, device="cpu").div(49.3).sinh()[:, None]
    z = z.expand(-1, 1 if a is None else len(a))
    try:
        _, expected = _run_with_gradients(clone.forward, [z])
    except Exception:  # the model's own code
        return False
    _, found = _run_with_gradients(lambda z: stored_activation(act).reference(z, a), [z])
    return all(
        ours.shape == theirs.shape and torch.allclose(ours, theirs, 1e-6, 1e-8, equal_nan=True)
        for ours, theirs in zip(found[::2], expected[::2], strict=True)
    )


@torch.inference_mode(False)
def same_linear_map(layer: nn.Module) -> bool:
    """Whether `layer` computes x @ weight + bias."""
    generator = torch.Generator().manual_seed(0)

    def sample_values(tensor: Tensor) -> Tensor:  # expanded, since the real weights may be huge
        column = torch.randn(tensor.shape[-1:], generator=generator, device="cpu")
        return column.expand(tensor.shape)

    clone = _clone(layer, False, sample_values)
    x = torch.randn(2, 3, clone.weight.shape[0], generator=generator, device="cpu")
    try:
        return _close(clone.forward(x), x @ clone.weight + clone.bias)
    except Exception:  # the model's own code
        return False


@torch.inference_mode(False)
def check_program(module: nn.Module, method: str, program: Program, training: bool) -> None:
    """Raises `Unfusable` unless `program` repeats the method on a few rows, with its gradients."""
    weight, _ = program.mlps[0].first.tensors(module)
    type_checks = {"isinstance", "is_tensor"}.intersection(
        names_used_by(original_class(module), method)
    )
    if (
        weight.is_meta and type_checks
    ):  # a trace gets the wrong answer, which only a real run would show
        raise Unfusable(f"{method} checks types, which cannot be verified on the meta device")
    if weight.is_meta or program.obstacle(module):  # no values, or it will not be fused
        return

    def frozen(tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.is_inference() else tensor.detach()

    def replacement(*inputs: Tensor) -> Any:
        return program.run(_clone(module, training, frozen), list(inputs), reference)

    generator = torch.Generator().manual_seed(0)
    for rows in ((2, 3), (3,), (2, 2, 2)):
        shape = (*rows, weight.shape[1])
        drawn = [torch.randn(shape, generator=generator, device="cpu") for _ in program.inputs]
        inputs = [tensor.to(weight.device, weight.dtype) for tensor in drawn]
        try:
            structure, expected = _run_with_gradients(
                getattr(_clone(module, training, frozen), method), inputs
            )
        except Exception:  # the model's own code, which may want another shape
            continue
        try:
            our_structure, found = _run_with_gradients(replacement, inputs)
        except Exception as error:  # the ops' own checks, such as for mixed dtypes
            raise Unfusable(f"the fused op refuses it ({error})") from error
        if (our_structure, len(found)) != (structure, len(expected)) or not all(
            map(_close, found, expected)
        ):
            raise Unfusable(f"on a sample input, {method} does not do what its trace says")
        return
    raise Unfusable(f"{method} does not run on a sample input of width {weight.shape[1]}")


def _close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    bound = 1e-3 if expected.dtype.itemsize > 2 else 5e-2  # with room for TF32 and for bf16
    error = (found.float() - expected.float()).norm()
    return bool(error <= bound * expected.float().norm())
