"""The formula for each elementwise operation of PyTorch, with PyTorch's derivative at a kink.

Each entry takes the operation's own arguments, with a formula's text in the place of each tensor.
It raises TypeError for arguments that would make it another function.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

DTYPE = "<dtype>"  # stands for `x.dtype`, which only a cast may use


def _clamp(u: str, min: Any = None, max: Any = None) -> str:
    for name, sign, bound in (("max", "<", min), ("min", ">", max)):
        if isinstance(bound, str):  # for a tensor, a tie has yet another derivative
            raise TypeError("a tensor as a bound")
        if bound is not None and _clamp_slope():
            u = f"where({u} {sign} {bound}, {bound}, {u})"
        elif bound is not None:
            u = f"{name}({u}, {bound})"
    return u


@functools.cache
@torch.inference_mode(False)
@torch.enable_grad()
def _clamp_slope() -> float:
    """At the bound itself, which is 1 or 0 by the release of PyTorch."""
    z = torch.zeros((), device="cpu", requires_grad=True)
    return torch.autograd.grad(z.clamp(min=0), z)[0].item()


def _extreme(name: str, u: str, other: Any) -> str:
    if not isinstance(other, str):
        raise TypeError("a dimension, where a tensor would make it elementwise")
    return f"where({u} == {other}, ({u} + {other}) / 2, {name}({u}, {other}))"  # a tie is split


def _softplus(u: str, beta: float = 1.0, threshold: float = 20.0) -> str:
    smooth = f"softplus({u})" if beta == 1 else f"softplus({u}, {beta})"
    # From 20 on, the two branches agree to 2e-9.
    return smooth if threshold >= 20 else f"where({beta} * {u} > {threshold}, {u}, {smooth})"


def _cast(u: str, dtype: Any) -> str:
    if dtype != DTYPE:
        raise TypeError("a cast to a fixed type")
    return u


def _call(name: str, *args: Any, **options: Any) -> str:
    """A function that formulas know by PyTorch's name, with the same optional arguments."""
    if "out" in options:
        raise TypeError("an output tensor")
    return f"{name}({', '.join([*map(str, args), *(f'{k}={v}' for k, v in options.items())])})"


_SAME_NAME = (
    *("relu", "selu", "silu", "mish", "tanh", "sigmoid", "elu", "celu", "leaky_relu", "prelu"),
    *("relu6", "hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "softsign"),
    *("tanhshrink", "log_sigmoid", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sqrt", "rsqrt", "square", "abs", "sign", "sgn", "sin", "cos", "tan", "atan", "arctan"),
    *("sinh", "cosh", "asinh", "arcsinh", "acosh", "atanh", "erf", "erfc", "ndtr", "expit"),
)
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/"}
CONDITIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
CONDITIONS |= {"and_": "and", "or_": "or", "logical_and": "and", "logical_or": "or"}

# Keyed by the name of a function of torch, torch.nn.functional or operator, or of a tensor method.
TEXTS: dict[str, Callable[..., str]] = {
    **{name: functools.partial(_call, name) for name in _SAME_NAME},
    **{
        name: lambda u, v, sign=sign: f"{u} {sign} {v}"
        for name, sign in (_OPERATORS | CONDITIONS).items()
    },
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("max", "maximum"), functools.partial(_extreme, "max")),
    **dict.fromkeys(("min", "minimum"), functools.partial(_extreme, "min")),
    "clamp_min": lambda u, min: _clamp(u, min=min),
    "clamp_max": lambda u, max: _clamp(u, max=max),
    "neg": lambda u: f"-{u}",
    "pow": lambda u, v: f"({u})^{v}",
    "reciprocal": lambda u: f"1 / {u}",
    "where": lambda test, u, v: f"where({test}, {u}, {v})",
    "threshold": lambda u, threshold, value: f"where({u} <= {threshold}, {value}, {u})",
    "gelu": lambda u, approximate="none": f"gelu{'' if approximate == 'none' else '_tanh'}({u})",
    "softplus": _softplus,
    "zeros_like": lambda u: "0",
    "ones_like": lambda u: "1",
    "full_like": lambda u, fill_value: f"{fill_value}",
    # A formula is computed in at least fp32 anyway.
    **dict.fromkeys(("float", "clone", "contiguous"), lambda u: u),
    "type_as": lambda u, other: u,
    "to": _cast,
}
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}


def operation(node: fx.Node) -> str:
    """The name of the PyTorch function or tensor method that `node` calls, or ""."""
    if node.op == "call_method":
        return str(node.target)
    home = (getattr(node.target, "__module__", "") or "").partition(".")[0]
    ours = node.op == "call_function" and home in ("torch", "_operator")
    return getattr(node.target, "__name__", "").removeprefix("special_") if ours else ""


def out_of_place(node: fx.Node) -> str:
    """The key in `TEXTS`: add for both `add_` and `+=`."""
    name = operation(node)
    return name if name in TEXTS else _IN_PLACE.get(name, name.strip("_"))


def is_in_place(node: fx.Node) -> bool:
    return out_of_place(node) != operation(node) or bool(node.kwargs.get("inplace"))
