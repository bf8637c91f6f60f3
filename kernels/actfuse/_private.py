"""Every private name of torch and Triton that actfuse uses, each with its reason.

When a new release of either breaks actfuse, look here first.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module_globals
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_flatten

__all__ = ["is_in_torch_dispatch_mode", "tree_flatten"]  # neither has a public name in torch 2.11

Function = TypeVar("Function", bound=Callable[..., Any])

# What torch.compile and torch.export turn ordinary tensors into while they trace.
TRACING_TENSOR_TYPES = (FakeTensor, FunctionalTensor)


def constant_for_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_function_transform() -> bool:
    """True under `torch.func` or forward-mode autograd. torch has no public way to ask."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(gradient: Tensor) -> bool:
    """True for a gradient from `vmap` or `is_grads_batched`, which looks like a plain tensor."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_functorch_wrapped_tensor(
        gradient
    )


def is_zero_tensor(gradient: Tensor) -> bool:
    """True for the zeros without memory that some derivatives return, such as that of `sgn`."""
    return gradient._is_zerotensor()


def change_count(tensor: Tensor) -> int:
    """How often it has been changed in place. A tensor from inference mode does not count."""
    return 0 if tensor.is_inference() else tensor._version


def autograd_node_count() -> int:
    """How many autograd nodes this thread has made. It shows that code ran outside a trace."""
    return torch.autograd._get_sequence_nr()


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies, and casts, many tensors in one launch. Only torch's optimisers expose this."""
    torch._foreach_copy_(targets, sources)


def foreach_norm(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Likewise for each tensor's L2 norm."""
    return torch._foreach_norm(tensors)


def has_hooks(module: nn.Module) -> bool:
    """Hooks can be registered, but not listed."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """The same for the hooks that apply to every module."""
    return bool(
        _module_globals._global_forward_hooks
        or _module_globals._global_forward_pre_hooks
        or _module_globals._global_backward_hooks
        or _module_globals._global_backward_pre_hooks
    )


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The live dict of children. Reading it is ten times as fast as `module.name`."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live dict of parameters. Unlike `named_parameters`, it includes those that are None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The live dict of buffers."""
    return module._buffers


def inductor_timers() -> tuple[Any, list[str]]:
    """The object that times Inductor's candidates, and the names of its methods that do so.

    The benchmarks wrap these, so that nothing else uses the GPU while a peer is being tuned.
    """
    from torch._inductor.runtime.benchmarking import benchmarker

    return benchmarker, [name for name in dir(benchmarker) if name.startswith("benchmark")]


@contextmanager
def triton_driver(driver: Any) -> Iterator[None]:
    """Activates `driver` for a while. The public way to ask for the current one looks for a GPU."""
    previous = triton.runtime.driver._active
    triton.runtime.driver.set_active(driver)
    try:
        yield
    finally:
        triton.runtime.driver.set_active(previous)


@contextmanager
def interpreter_without_overflow_checks() -> Iterator[None]:
    """Triton's interpreter spends half its time on integer overflow checks that it then ignores."""
    from triton.runtime.interpreter import interpreter_builder as builder

    options = builder.options
    builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)
    try:
        yield
    finally:
        builder.options = options
