"""Turns the arguments of an op into checked operands, for the kernels and the reference alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from actfuse.activations import Activation
from actfuse.operands import Operands

MAX_WIDTH = 2**30
MAX_NORM_WIDTH = 2**14  # LayerNorm holds a row in registers
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Weight = Tensor | tuple[Tensor, Tensor]
Bias = Tensor | tuple[Tensor | None, Tensor | None] | None


class Call(NamedTuple):
    operands: Operands
    dtype: torch.dtype
    gated: bool = False
    eps: float | None = None


def _tensor(name: str, value: object, x: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, found {type(value).__name__}")
    if value.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must be float32, float16, bfloat16 or float64, found {value.dtype}"
        )
    if value is not x and value.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, found {value.device}")
    return value


def _input(x: Tensor) -> int:
    if _tensor("x", x, x).dim() == 0 or not 0 < x.shape[-1] <= MAX_WIDTH:
        raise ValueError(
            f"x must have a last axis of 1 to {MAX_WIDTH} elements, found shape {tuple(x.shape)}"
        )
    return x.shape[-1]


def _vector(name: str, value: object, length: int, x: Tensor) -> None:
    if value is not None:
        shape = _tensor(name, value, x).shape
        if shape != (length,):
            raise ValueError(f"{name} must have shape ({length},), found {tuple(shape)}")


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type that `nn.Linear` would cast this tensor to, if any."""
    kind = tensor.device.type
    if kind == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def _weight(name: str, value: object, cols: int, x: Tensor, autocast: torch.dtype | None) -> int:
    """Check a weight that takes `cols` features; return how many it gives."""
    w = _tensor(name, value, x)
    if w.dim() != 2 or w.shape[1] != cols or w.shape[0] == 0:
        raise ValueError(f"{name} must have shape (outputs, {cols}), found {tuple(w.shape)}")
    if w.dtype != x.dtype and (autocast is None or w.dtype == torch.float64):
        raise TypeError(
            f"{name} must have x's dtype, {x.dtype}, or both must fall under autocast; "
            f"found {w.dtype}"
        )
    return w.shape[0]


def _param(param: Tensor | None, act: Activation, hidden: int, x: Tensor) -> None:
    if act.param_init is None:
        if param is not None:
            raise ValueError(f"param must be None: {act.name!r} has no learnable parameter")
    elif param is None or _tensor("param", param, x).shape not in ((1,), (hidden,)):
        found = None if param is None else tuple(param.shape)
        raise ValueError(
            f"param must have shape (1,) or ({hidden},) for {act.name!r}, found {found}"
        )


def bias_act(x: Tensor, bias: Tensor | None, act: Activation, param: Tensor | None) -> Call:
    width = _input(x)
    _vector("bias", bias, width, x)
    _param(param, act, width, x)
    # Under autocast the bias follows x, as a Linear's does.
    promotes = bias is not None and bias.dtype != x.dtype and _autocast_dtype(bias) is None
    dtype = torch.promote_types(x.dtype, bias.dtype) if bias is not None and promotes else x.dtype
    return Call(Operands(x, b1=bias, param=param), dtype)


def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None, act: Activation, param: Tensor | None
) -> Call:
    width, autocast = _input(x), _autocast_dtype(x)
    hidden = _weight("weight", weight, width, x, autocast)
    _vector("bias", bias, hidden, x)
    _param(param, act, hidden, x)
    return Call(Operands(x, weight, bias, param=param), autocast or x.dtype)


def _pair(name: str, value: object, gated: bool) -> tuple | None:
    if not isinstance(value, (tuple, list)):
        return None
    if not gated or len(value) != 2:
        raise TypeError(
            f"{name} must be a tensor, or with gated=True a (gate, up) pair; "
            f"found {len(value)} items with gated={gated}"
        )
    return tuple(value)


def mlp(
    x: Tensor,
    w1: Weight,
    b1: Bias,
    w2: Tensor,
    b2: Tensor | None,
    act: Activation,
    param: Tensor | None,
    gated: bool,
) -> Call:
    width, autocast = _input(x), _autocast_dtype(x)
    weights, biases = _pair("w1", w1, gated), _pair("b1", b1, gated)
    if weights is None:
        outputs = _weight("w1", w1, width, x, autocast)
        if gated and outputs % 2:
            raise ValueError(f"w1 must have an even number of rows if gated, found {outputs}")
        hidden = outputs // 2 if gated else outputs
    else:
        hidden = _weight("w1[0]", weights[0], width, x, autocast)
        if (found := _weight("w1[1]", weights[1], width, x, autocast)) != hidden:
            raise ValueError(f"w1[1] must have {hidden} rows, as w1[0] has, found {found}")
    if biases is None:
        _vector("b1", b1, 2 * hidden if gated else hidden, x)
    else:
        _vector("b1[0]", biases[0], hidden, x)
        _vector("b1[1]", biases[1], hidden, x)
    _vector("b2", b2, _weight("w2", w2, hidden, x, autocast), x)
    _param(param, act, hidden, x)

    w_up = b_up = None
    if weights is not None or biases is not None:  # one form for both: packed, or in halves
        w1, w_up = weights or _halves(w1)
        b1, b_up = biases or _halves(b1)
    return Call(Operands(x, w1, b1, w_up, b_up, param, w2, b2), autocast or x.dtype, bool(gated))


def _halves(packed: object) -> tuple:
    return packed.chunk(2) if isinstance(packed, Tensor) else (None, None)


def norm_mlp(
    branch: Call,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    scale: Tensor | None,
    keep: Tensor | None,
) -> Call:
    """Add what surrounds the MLP to a checked `mlp` call."""
    o = branch.operands
    x, width = o.x, o.x.shape[-1]
    if o.w2.shape[0] != width:
        raise ValueError(f"w2 must have {width} rows to be added to x, found {o.w2.shape[0]}")
    if width > MAX_NORM_WIDTH:
        raise ValueError(f"x must be at most {MAX_NORM_WIDTH} wide for norm_mlp, found {width}")
    if not isinstance(eps, (int, float)) or not eps >= 0:
        raise ValueError(f"eps must be a number of at least 0, found {eps!r}")
    for name, value in (("norm_weight", norm_weight), ("norm_bias", norm_bias), ("scale", scale)):
        _vector(name, value, width, x)
    if scale is not None and scale.dtype == torch.float64 and x.dtype != torch.float64:
        raise TypeError(f"scale must not be float64 unless x is, found x in {x.dtype}")
    if keep is not None:
        if x.dim() < 2:
            raise ValueError(f"x must have a batch axis for keep, found shape {tuple(x.shape)}")
        _vector("keep", keep, x.shape[0], x)
        if keep.requires_grad:
            raise ValueError("keep must be a constant, found a tensor that requires grad")
    o = Operands(*o[:8], norm_weight, norm_bias, scale, keep)
    return Call(o, branch.dtype, branch.gated, float(eps))
