"""Reads a Python function or a module as a formula."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from actfuse._private import constant_for_dynamo
from actfuse.activations.tracing.elementwise import read_module
from actfuse.activations.tracing.expression import Expression, names_for
from actfuse.activations.tracing.introspection import Unfusable, child, hooked, tensor_at
from actfuse.activations.tracing.verify import check_activation

Code = Callable[..., Any]

_formulas: dict[Any, str] = {}  # by `_cache_key`. Tracing takes far longer than an op


@constant_for_dynamo
def formula_of(code: Code, initial: dict[str, float] | None = None) -> str:
    """The text for a function, a module, or what makes a module, such as its class.

    A module's parameters start at their present values, or at those in `initial`. Its buffers and
    frozen parameters become constants.
    """
    key = None if initial else _cache_key(code)
    if key is None:
        return _formula_of(code, initial)
    if key not in _formulas:
        _formulas[key] = _formula_of(code, None)
    return _formulas[key]


def _cache_key(code: Any) -> Any:
    """All that a function's result depends on, or None if it reads something that may change."""
    if _is_fixed(code):
        return code
    if not inspect.isfunction(code) or code.__kwdefaults__ or _takes_no_arguments(code):
        return None
    names = code.__code__.co_names
    read = [code.__globals__[name] for name in names if name in code.__globals__]
    read += [*(code.__defaults__ or ()), *(cell.cell_contents for cell in code.__closure__ or ())]
    has_inner_function = any(map(inspect.iscode, code.__code__.co_consts))
    return (code.__code__, *read) if all(map(_is_fixed, read)) and not has_inner_function else None


def _is_fixed(value: Any) -> bool:
    """True for a number, and for PyTorch's and `math`'s modules and functions."""
    if inspect.ismodule(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
        home = value.__name__ if inspect.ismodule(value) else value.__module__ or ""
        return home.partition(".")[0] in ("torch", "math")
    return type(value) in (int, float, bool)


def _formula_of(code: Code, initial: dict[str, float] | None) -> str:
    with refusing(code):
        module = _as_module(code)
        expression = read_unhooked(module)
        tensors = {path: _scalar(module, path) for path in expression.tensors}
        order = [name for name, _ in module.named_parameters(remove_duplicate=False)]
        learned = [path for path, tensor in tensors.items() if _is_learned(module, path)]
        learned.sort(key=lambda path: order.index(path.partition("[")[0]))
        names = {"weight": "a"} if learned == ["weight"] else names_for(learned)
        words = {path: f"({_shortest(tensor)!r})" for path, tensor in tensors.items()} | names
        values = {name: _shortest(tensors[path]) for path, name in names.items()}
        for name in (initial or {}).keys() - values.keys():
            raise Unfusable(f"it has no parameter {name}, only {', '.join(values) or 'x'}")
        text = expression.formula(words, values)
        paths = {name: path for path, name in names.items()}
        check_activation(module, text, paths, own_values=True)
        return expression.formula(words, values | initial) if initial else text


@contextlib.contextmanager
def refusing(code: Code) -> Iterator[None]:
    try:
        yield
    except Unfusable as error:
        label = getattr(code, "__name__", type(code).__name__)
        raise ValueError(f"{label} cannot be an activation: {error}") from error


class _Function(nn.Module):
    def __init__(self, function: Code) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return vars(self)["function"](x)  # the tracer would refuse an attribute it cannot watch


def _as_module(code: Code) -> nn.Module:
    if isinstance(code, nn.Module):
        return code
    if not _takes_no_arguments(code):
        return _Function(code)
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            made = code()
    except Exception as error:  # the user's own code
        raise Unfusable(f"calling it without arguments failed ({error})") from error
    if not callable(made) or _takes_no_arguments(made):
        raise Unfusable("it takes no tensor, and does not make a module")
    return _as_module(made)


def _takes_no_arguments(code: Code) -> bool:
    """True for a class, and for timm's `partial(nn.GELU, ...)` and `lambda: nn.ELU(0.5)`."""
    while isinstance(code, functools.partial):
        code = code.func
    if inspect.isfunction(code):
        return not (code.__code__.co_argcount or code.__code__.co_flags & inspect.CO_VARARGS)
    return isinstance(code, type)


def read_unhooked(module: nn.Module) -> Expression:
    expression, _ = read_module(module)
    if any(hooked(child(module, path)) for path in expression.bypassed):
        raise Unfusable("it has hooks, which a formula would not run")
    return expression


def _scalar(module: nn.Module, path: str) -> Tensor:
    tensor = tensor_at(module, path)
    if tensor.is_meta:
        raise Unfusable(f"{path} is on the meta device, and so has no value")
    if tensor.numel() != 1:
        raise Unfusable(
            f"{path} has {tensor.numel()} elements, and a formula holds only scalars. For one "
            "value for each hidden unit, give the module to an op, or call fuse on a model with it"
        )
    return tensor


def _is_learned(module: nn.Module, path: str) -> bool:
    tensor = tensor_at(module, path.partition("[")[0])
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _shortest(tensor: Tensor) -> float:
    """0.8944 for the fp32 number 0.89440000057. A 16-bit number keeps its exact value."""
    value = tensor.item()
    if not math.isfinite(value):
        raise Unfusable(f"one of its tensors is {value}")
    for digits in range(1, 10):
        short = float(f"{value:.{digits}g}")
        if (
            tensor.dtype != torch.float64
            and torch.tensor(short, dtype=torch.float32, device="cpu").item() == value
        ):
            return short
    return value
