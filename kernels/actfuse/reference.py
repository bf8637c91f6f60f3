"""The ops in plain PyTorch: what the kernels are measured against, and what runs on the CPU."""

import torch.nn.functional as F
from torch import Tensor

from actfuse import checks
from actfuse.activations import Activation, get_activation
from actfuse.checks import Bias, Call, Weight


def evaluate(call: Call, act: Activation) -> Tensor:
    """Any checked call. It casts as autocast would, so that backward can repeat it outside one."""
    o, dtype = call.operands, call.dtype

    def cast(tensor: Tensor | None, like: Tensor) -> Tensor | None:
        return None if tensor is None else tensor.to(like.dtype)

    def linear(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        return F.linear(x, w.to(dtype), cast(b, x))

    x = o.x
    if call.eps is not None:
        affine = [t for t in (o.norm_weight, o.norm_bias) if t is not None]
        if x.dtype != dtype or any(t.dtype != x.dtype for t in affine):
            x = x if x.dtype.itemsize > 2 else x.float()
        x = F.layer_norm(x, x.shape[-1:], cast(o.norm_weight, x), cast(o.norm_bias, x), call.eps)
    x = x.to(dtype)
    if o.w1 is None:
        return act.reference(x if o.b1 is None else x + o.b1.to(dtype), o.param).to(dtype)

    z = linear(x, o.w1, o.b1)
    if call.gated:
        z, up = z.chunk(2, -1) if o.w_up is None else (z, linear(x, o.w_up, o.b_up))
    y = act.reference(z, o.param).to(dtype)
    if call.gated:
        y = y * up
    if o.w2 is not None:
        y = linear(y, o.w2, o.b2)
    if o.scale is not None:
        y = y * o.scale
    if o.keep is not None:
        y = y * o.keep.to(y.dtype).view(-1, *[1] * (y.dim() - 1))
    return y if call.eps is None else o.x + y


def bias_act(x: Tensor, bias: Tensor | None, act: str, *, param: Tensor | None = None) -> Tensor:
    """Eager twin of `actfuse.bias_act`."""
    found = get_activation(act)
    return evaluate(checks.bias_act(x, bias, found, param), found)


def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None, act: str, *, param: Tensor | None = None
) -> Tensor:
    """Eager twin of `actfuse.linear_act`."""
    found = get_activation(act)
    return evaluate(checks.linear_act(x, weight, bias, found, param), found)


def mlp(
    x: Tensor,
    w1: Weight,
    b1: Bias,
    w2: Tensor,
    b2: Tensor | None,
    act: str,
    *,
    param: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """Eager twin of `actfuse.mlp`."""
    found = get_activation(act)
    return evaluate(checks.mlp(x, w1, b1, w2, b2, found, param, gated), found)


def norm_mlp(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    w1: Weight,
    b1: Bias,
    w2: Tensor,
    b2: Tensor | None,
    act: str,
    *,
    eps: float = 1e-5,
    scale: Tensor | None = None,
    keep: Tensor | None = None,
    param: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """Eager twin of `actfuse.norm_mlp`."""
    found = get_activation(act)
    branch = checks.mlp(x, w1, b1, w2, b2, found, param, gated)
    return evaluate(checks.norm_mlp(branch, norm_weight, norm_bias, eps, scale, keep), found)
