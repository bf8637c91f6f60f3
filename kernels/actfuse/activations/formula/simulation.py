"""Runs a device function's own source on CPU tensors, so that any machine can check a formula.

Triton's interpreter cannot serve: it is chosen for a whole process, before Triton is imported.
"""

import functools
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from actfuse.activations.formula import primitives
from actfuse.activations.formula.writer import SMALLEST_NORMAL


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else _full((), value, torch.float32)


def _full(shape: Any, value: float, dtype: torch.dtype) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device="cpu")


def _flushed(x: Any) -> Tensor:
    """Zero for a subnormal, as a GPU's one-instruction functions read and write it."""
    return torch.where(_tensor(x).abs() < SMALLEST_NORMAL, 0.0, _tensor(x))


def _cast(x: Tensor, dtype: torch.dtype, bitcast: bool = False) -> Tensor:
    return x.view(dtype) if bitcast else x.to(dtype)


_TL = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("float32", "int32")},
    **{name: getattr(torch, name) for name in ("abs", "log", "log2", "max")},
    PropagateNan=tl.PropagateNan,
    broadcast_to=torch.broadcast_to,
    cast=_cast,
    exp2=lambda x: _flushed(_tensor(x).exp2()),
    full=_full,
    maximum=lambda x, y, propagate_nan: torch.maximum(_tensor(x), _tensor(y)),
    minimum=lambda x, y, propagate_nan: torch.minimum(_tensor(x), _tensor(y)),
    rsqrt=lambda x: _flushed(x).rsqrt(),
    sqrt=lambda x: _flushed(x).sqrt(),
    static_range=range,
    where=lambda test, x, y: torch.where(
        torch.as_tensor(test, device="cpu"), _tensor(x), _tensor(y)
    ),
    zeros=lambda shape, dtype: _full(shape, 0, dtype),
)


def _in_torch(value: Any) -> Any:
    """What a global name in a device function means here."""
    if value is tl:
        return _TL
    if isinstance(value, tl.constexpr):
        return value.value
    if value is primitives.hardware_log2:
        return lambda x: _flushed(x).log2() + 2.0**-22  # with its largest error
    function = getattr(value, "fn", value)  # the Python function inside a jitted one
    if isinstance(function, FunctionType):
        return lambda *args, **kwargs: _rebound(function)(*args, **kwargs)
    return value


@functools.lru_cache(maxsize=256)
def _rebound(function: Any) -> Callable[..., Any]:
    used = function.__globals__.keys() & function.__code__.co_names
    namespace = {name: _in_torch(function.__globals__[name]) for name in used}
    return FunctionType(function.__code__, namespace, argdefs=function.__defaults__)


def simulate(kernel: Any, z: Tensor, a: Any, precise: bool = True) -> list[Tensor]:
    """An activation's value and derivatives at an fp32 `z`: by z, then by each parameter."""
    value, by_z, by_a = _in_torch(kernel)(z, a, precise)
    by_params = by_a if isinstance(by_a, tuple) else () if a is None else (by_a,)
    return [_tensor(result).expand(z.shape) for result in (value, by_z, *by_params)]
