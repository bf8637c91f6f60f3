"""Turns the arguments of each op into `Tensors` and a `Spec`, and refuses bad ones by name.

The fused ops and their reference twins both start here.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from actfuse.activations import Act, activation_of, live_module
from actfuse.spec import NORMS, WEIGHTS, Activation, AttentionSpec, Spec, Tensors

MAX_WIDTH = 2**30
MAX_NORM_WIDTH = 2**14  # the norm holds a whole row in registers
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MAX_CACHED = 4096

Weight = Tensor | tuple[Tensor, Tensor]
Bias = Tensor | tuple[Tensor | None, Tensor | None] | None
Param = Tensor | Mapping[str, Tensor] | None

# By the settings and the tensors' metadata. Checking costs the host more than a small layer does.
_checked: dict[tuple[Any, ...], Spec] = {}


def bias_act(x: Tensor, bias: Tensor | None, act: Act, param: Any) -> tuple[Tensors, Spec]:
    _require_tensor("x", x)
    dtype = x.dtype
    # Under autocast the bias follows x, as a Linear's does.
    if isinstance(bias, Tensor) and bias.dtype != dtype and autocast_dtype(bias) is None:
        dtype = torch.promote_types(dtype, bias.dtype)
    tensors, activation = _with_activation(Tensors(x=x, b1=bias, param=param), act)
    return tensors, checked_spec(tensors, False, act=activation, dtype=dtype)


def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None, act: Act, param: Any
) -> tuple[Tensors, Spec]:
    _require_tensor("weight", weight)
    return _with_matmuls(Tensors(x=x, w1=weight, b1=bias, param=param), act)


def mlp(tensors: Tensors, act: Act, gated: bool, **settings: Any) -> tuple[Tensors, Spec]:
    """`tensors.w1` and `tensors.b1` may each still be a (gate, up) pair."""
    if isinstance(tensors.w1, tuple | list) or isinstance(tensors.b1, tuple | list):
        w1, w_up = _gate_and_up("w1", tensors.w1, gated)
        b1, b_up = _gate_and_up("b1", tensors.b1, gated)
        _require_tensor("w1[1]", w_up)
        tensors = tensors._replace(w1=w1, b1=b1, w_up=w_up, b_up=b_up)
    _require_tensor("w1", tensors.w1)
    _require_tensor("w2", tensors.w2)
    return _with_matmuls(tensors, act, gated=bool(gated), **settings)


def norm_mlp(
    tensors: Tensors, act: Act, gated: bool, norm: str, eps: float
) -> tuple[Tensors, Spec]:
    if not isinstance(norm, str) or norm not in NORMS:
        raise ValueError(f"norm must be one of {', '.join(map(repr, NORMS))}, found {norm!r}")
    if not isinstance(eps, int | float) or not eps >= 0:
        raise ValueError(f"eps must be a number of at least 0, found {eps!r}")
    if isinstance(tensors.keep, Tensor) and tensors.keep.requires_grad:
        raise ValueError("keep must be a constant, found a tensor that requires grad")
    return mlp(tensors, act, gated, norm=norm, eps=float(eps), residual=True)


def attention(
    qkv: Tensor, heads: int, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, AttentionSpec]:
    """qkv as autocast would cast it, the bias as (groups, heads, tokens, tokens), and the spec."""
    _check_type_and_device("qkv", qkv, qkv)
    if isinstance(heads, bool) or not isinstance(heads, int | torch.SymInt) or heads < 1:
        raise ValueError(f"heads must be a whole number of at least 1, found {heads!r}")
    if qkv.dim() != 3 or qkv.shape[2] == 0 or qkv.shape[2] % (3 * heads):
        raise ValueError(
            f"qkv must have shape (batch, tokens, 3 * width), with a width that {heads} heads "
            f"divide; found {tuple(qkv.shape)}"
        )
    if (autocast := autocast_dtype(qkv)) not in (None, qkv.dtype):
        qkv = qkv.to(autocast)
    if bias is not None:
        bias = _attention_bias(bias, qkv, heads)
    trains_bias = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    return qkv, bias, describe_attention(qkv, bias, heads, trains_bias)


def _attention_bias(bias: Tensor, qkv: Tensor, heads: int) -> Tensor:
    _check_type_and_device("bias", bias, qkv)
    batch, tokens, _ = qkv.shape
    needed = (heads, tokens, tokens)
    groups, *sizes = (1,) * (4 - bias.dim()) + tuple(bias.shape)
    broadcasts = all(size in (1, full) for size, full in zip(sizes, needed, strict=False))
    if bias.dim() > 4 or not broadcasts or (groups != batch and (groups == 0 or batch % groups)):
        raise ValueError(
            f"bias must broadcast to (groups, {heads}, {tokens}, {tokens}), with groups that "
            f"divide the batch of {batch}; found {tuple(bias.shape)}"
        )
    return bias.expand(groups, *needed)


def describe_attention(
    qkv: Tensor, bias: Tensor | None, heads: int, trains_bias: bool
) -> AttentionSpec:
    _, tokens, packed = qkv.shape
    spec = AttentionSpec(tokens, heads, packed // (3 * heads), qkv.dtype)
    if bias is None:
        return spec
    return spec._replace(bias_dtype=bias.dtype, bias_groups=bias.shape[0], trains_bias=trains_bias)


def _with_matmuls(tensors: Tensors, act: Act, **settings: Any) -> tuple[Tensors, Spec]:
    _require_tensor("x", tensors.x)
    autocast = autocast_dtype(tensors.x)
    dtype = autocast or tensors.x.dtype
    casts = autocast is not None
    tensors, activation = _with_activation(tensors, act)
    return tensors, checked_spec(tensors, casts, act=activation, dtype=dtype, **settings)


def _with_activation(tensors: Tensors, act: Act) -> tuple[Tensors, Activation]:
    """Looks `act` up, and makes its parameters one tensor."""
    param = tensors.param
    if isinstance(act, nn.Module):
        act, param = live_module(act, param)
    activation = activation_of(act)
    if param is None:
        return tensors, activation
    if not isinstance(param, Tensor):
        param = _stacked(param, activation, tensors.x)
    return tensors._replace(param=param.contiguous()), activation


def _stacked(params: Mapping[str, Tensor], act: Activation, x: Tensor) -> Tensor:
    """A row for each parameter. If any has a value for each unit, the scalars are repeated."""
    if not isinstance(params, Mapping):
        raise TypeError(f"param must be a tensor or a dict, found {type(params).__name__}")
    if set(params) != set(act.params) or not params:
        needed = f"have the keys {list(act.params)}" if act.params else "be None"
        raise ValueError(f"param must {needed} for {act.name!r}, found {list(params)}")
    rows, units = [params[name] for name in act.params], 1
    for name, row in zip(act.params, rows, strict=True):
        _check_type_and_device(f"param[{name!r}]", row, x)
        if row.dim() != 1 or (row.shape[0] != 1 and units not in (1, row.shape[0])):
            found = tuple(row.shape)
            raise ValueError(f"param[{name!r}] must have shape (1,) or (hidden,), found {found}")
        units = units if row.shape[0] == 1 else row.shape[0]
    if units != 1:  # in fp32, since a scalar's gradient is the sum over its row
        rows = [row.to(torch.promote_types(row.dtype, torch.float32)).expand(units) for row in rows]
    return torch.stack(rows) if len(rows) > 1 else params[next(iter(act.params))]


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, found {type(value).__name__}")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type that `nn.Linear` would cast this tensor to, if any."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind) or tensor.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(kind)


def _gate_and_up(name: str, value: Any, gated: bool) -> tuple[Any, ...]:
    if value is None:
        return None, None
    if isinstance(value, tuple | list):
        if not gated or len(value) != 2:
            raise TypeError(
                f"{name} must be a tensor, or with gated=True a (gate, up) pair; "
                f"found {len(value)} items with gated={gated}"
            )
        return tuple(value)
    _require_tensor(name, value)
    _require_even_rows(name, value)
    return value.chunk(2)


def _require_even_rows(name: str, packed: Tensor) -> None:
    if packed.dim() == 0 or packed.shape[0] == 0 or packed.shape[0] % 2:
        found = tuple(packed.shape)
        raise ValueError(f"{name} must have an even number of rows if gated, found shape {found}")


def describe(tensors: Tensors, **settings: Any) -> Spec:
    """The spec of a call: the given settings, and the sizes and types that its tensors show."""
    x, w1, w2, param = tensors.x, tensors.w1, tensors.w2, tensors.param
    width = x.shape[-1] if x.dim() else 1
    hidden = width if w1 is None else w1.shape[0]
    if settings.get("gated") and tensors.w_up is None:
        hidden = hidden // 2
    return Spec(
        dtypes=Tensors(*[None if tensor is None else tensor.dtype for tensor in tensors]),
        width=width,
        hidden=hidden,
        out_width=hidden if w2 is None else w2.shape[0],
        per_unit=param is not None and bool(param.shape[-1:] != (1,)),
        transposed=not all(w is None or w.is_contiguous() for w in (w1, tensors.w_up, w2)),
        **settings,
    )


def checked_spec(tensors: Tensors, casts: bool, **settings: Any) -> Spec:
    """`describe`, after checking the tensors. With `casts`, weights may differ from x in type."""
    if torch.compiler.is_compiling():
        return _check(tensors, casts, settings)
    try:
        metadata = [
            t if t is None else (t.shape, t.dtype, t.device, t.is_contiguous()) for t in tensors
        ]
        key = (casts, *settings.items(), *metadata)
        spec = _checked.get(key)
    except (AttributeError, TypeError):  # not a tensor, or one with a symbolic size
        return _check(tensors, casts, settings)
    if spec is None:
        if len(_checked) >= _MAX_CACHED:
            _checked.clear()
        spec = _checked[key] = _check(tensors, casts, settings)
    return spec


def _user_names(tensors: Tensors) -> dict[str, str]:
    """What the caller's op calls each tensor."""
    names = {field: field for field in Tensors._fields}
    if tensors.w2 is None:
        names.update(w1="weight", b1="bias")
    elif tensors.w_up is not None:
        names.update(w1="w1[0]", w_up="w1[1]", b1="b1[0]", b_up="b1[1]")
    return names


def _check(tensors: Tensors, casts: bool, settings: dict[str, Any]) -> Spec:
    x, names = tensors.x, _user_names(tensors)
    for field, tensor in zip(Tensors._fields, tensors, strict=True):
        if tensor is not None:
            _check_type_and_device(names[field], tensor, x)
            if field in WEIGHTS:
                _check_weight(names[field], tensor, x, casts)
    if settings.get("gated") and tensors.w_up is None:
        _require_even_rows("w1", tensors.w1)
    spec = describe(tensors, **settings)
    _check_sizes(tensors, spec)
    _check_param(tensors.param, spec)
    shapes = spec.shapes(tuple(x.shape[:-1]))
    for field, tensor, shape in zip(Tensors._fields, tensors, shapes, strict=True):
        if tensor is not None and field != "x" and tensor.shape != shape:
            raise ValueError(f"{names[field]} must have shape {shape}, found {tuple(tensor.shape)}")
    if spec.dtypes.scale == torch.float64 and x.dtype != torch.float64:
        raise TypeError(f"scale must not be float64 unless x is, found x in {x.dtype}")
    return spec


def _check_type_and_device(name: str, tensor: Tensor, x: Tensor) -> None:
    _require_tensor(name, tensor)
    if tensor.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must be float32, float16, bfloat16 or float64, found {tensor.dtype}"
        )
    if tensor.device != x.device:
        raise ValueError(f"{name} must be on the input's device, {x.device}, found {tensor.device}")


def _check_weight(name: str, weight: Tensor, x: Tensor, casts: bool) -> None:
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise ValueError(f"{name} must have shape (outputs, inputs), found {tuple(weight.shape)}")
    if weight.dtype != x.dtype and (not casts or weight.dtype == torch.float64):
        raise TypeError(
            f"{name} must have x's dtype, {x.dtype}, or both must fall under autocast; "
            f"found {weight.dtype}"
        )


def _check_sizes(tensors: Tensors, spec: Spec) -> None:
    x, limit = tensors.x, MAX_NORM_WIDTH if spec.norm else MAX_WIDTH
    if spec.width > limit or (spec.has_fc1 and (x.dim() == 0 or spec.width == 0)):
        raise ValueError(
            f"x must have a last axis of 1 to {limit} elements, found shape {tuple(x.shape)}"
        )
    if spec.residual and spec.out_width != spec.width:
        raise ValueError(f"w2 must have {spec.width} rows to be added to x, found {spec.out_width}")
    if tensors.keep is not None and x.dim() < 2:
        raise ValueError(f"x must have a batch axis for keep, found shape {tuple(x.shape)}")


def _check_param(param: Tensor | None, spec: Spec) -> None:
    name, names, hidden = spec.act.name, list(spec.act.params), spec.hidden
    if not names:
        if param is not None:
            raise ValueError(f"param must be None: {name!r} has no learnable parameter")
        return
    rows = (len(names),) if len(names) > 1 else ()
    if param is None or param.shape not in ((*rows, 1), (*rows, hidden)):
        found = None if param is None else tuple(param.shape)
        subject = f"param must be a dict, where {', '.join(names)} each" if rows else "param must"
        raise ValueError(f"{subject} have shape (1,) or ({hidden},) for {name!r}, found {found}")
