"""Checks a trace numerically: runs a copy of the module beside what would replace it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from actfuse import reference
from actfuse.activations.tracing.introspection import Unfusable, names_used_by, original_class
from actfuse.activations.tracing.verify import run_with_gradients, runnable_copy
from actfuse.fusing.program import Program


@torch.inference_mode(False)
def same_linear_map(layer: nn.Module) -> bool:
    """Whether `layer` computes x @ weight + bias."""
    generator = torch.Generator().manual_seed(0)

    def sample_values(tensor: Tensor) -> Tensor:  # expanded, since the real weights may be huge
        column = torch.randn(tensor.shape[-1:], generator=generator, device="cpu")
        return column.expand(tensor.shape)

    clone = runnable_copy(layer, False, sample_values)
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

    # With room for TF32, or for what eager rounds to 16 bits.
    dtypes = {tensor.dtype for tensor in (*module.parameters(), *module.buffers())}
    bound = 5e-2 if dtypes & {torch.float16, torch.bfloat16} else 1e-3

    def frozen(tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.is_inference() else tensor.detach()

    def replacement(*inputs: Tensor) -> Any:
        return program.run(runnable_copy(module, training, frozen), list(inputs), reference)

    generator = torch.Generator().manual_seed(0)
    for rows in ((2, 3), (3,), (2, 2, 2)):
        shape = (*rows, weight.shape[1])
        drawn = [torch.randn(shape, generator=generator, device="cpu") for _ in program.inputs]
        inputs = [tensor.to(weight.device, weight.dtype) for tensor in drawn]
        try:
            structure, expected = run_with_gradients(
                getattr(runnable_copy(module, training, frozen), method), inputs
            )
        except Exception:  # the model's own code, which may want another shape
            continue
        try:
            our_structure, found = run_with_gradients(replacement, inputs)
        except Exception as error:  # the ops' own checks, such as for mixed dtypes
            raise Unfusable(f"the fused op refuses it ({error})") from error
        if (our_structure, len(found)) != (structure, len(expected)) or not all(
            map(functools.partial(_close, bound=bound), found, expected)
        ):
            raise Unfusable(f"on a sample input, {method} does not do what its trace says")
        return
    raise Unfusable(f"{method} does not run on a sample input of width {weight.shape[1]}")


def _close(found: Tensor, expected: Tensor, bound: float = 1e-3) -> bool:
    if found.shape != expected.shape:
        return False
    bound = bound if expected.dtype.itemsize > 2 else 5e-2  # under autocast too
    error = (found.float() - expected.float()).norm()
    return bool(error <= bound * expected.float().norm())
