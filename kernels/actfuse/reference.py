"""The ops in plain PyTorch: what the kernels are measured against, and what runs on the CPU.

The steps cast as autocast would, so that a backward pass can repeat them outside autocast.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from actfuse import arguments
from actfuse.activations import Act
from actfuse.arguments import Bias, Param, Weight
from actfuse.dispatch.attention import sdpa
from actfuse.spec import Spec, Tensors


def _cast_like(tensor: Tensor | None, other: Tensor) -> Tensor | None:
    return None if tensor is None else tensor.to(other.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.to(x.dtype), _cast_like(bias, x))


def fc1_input(tensors: Tensors, spec: Spec) -> Tensor:
    """x after the norm, in the matmuls' type."""
    x = tensors.x
    if spec.norm is not None:
        affine = [t for t in (tensors.norm_weight, tensors.norm_bias) if t is not None]
        mixed_types = x.dtype != spec.dtype or any(t.dtype != x.dtype for t in affine)
        if mixed_types and x.dtype.itemsize == 2:
            x = x.float()
        weight, bias = _cast_like(tensors.norm_weight, x), _cast_like(tensors.norm_bias, x)
        if spec.norm == "layer":
            x = F.layer_norm(x, x.shape[-1:], weight, bias, spec.eps)
        else:
            x = F.rms_norm(x, x.shape[-1:], weight, spec.eps)
            x = x if bias is None else x + bias
    return x.to(spec.dtype)


def pre_activation(tensors: Tensors, spec: Spec) -> tuple[Tensor, ...]:
    """(z,), or with a gate (z, up)."""
    x = fc1_input(tensors, spec)
    if not spec.has_fc1:
        return (x if tensors.b1 is None else x + tensors.b1.to(x.dtype),)
    z = _linear(x, tensors.w1, tensors.b1)
    if not spec.gated:
        return (z,)
    return z.chunk(2, -1) if spec.packed else (z, _linear(x, tensors.w_up, tensors.b_up))


def output(z_and_up: tuple[Tensor, ...], tensors: Tensors, spec: Spec) -> Tensor:
    """All that follows `pre_activation`."""
    y = spec.act.reference(z_and_up[0], tensors.param).to(spec.dtype)
    if spec.gated:
        y = y * z_and_up[1]
    if spec.has_fc2:
        y = _linear(y, tensors.w2, tensors.b2)
    return add_residual(tensors.x, y, tensors.scale, tensors.keep) if spec.residual else y


def add_residual(
    x: Tensor, branch: Tensor, scale: Tensor | None = None, keep: Tensor | None = None
) -> Tensor:
    """x + keep * scale * branch, with `scale` on the last axis and `keep` on the first."""
    if scale is not None:
        branch = branch * scale
    if keep is None:
        return x + branch
    keep = keep.to(torch.promote_types(x.dtype, branch.dtype))  # it must not widen the result
    return torch.addcmul(x, branch, keep.view(-1, *[1] * (branch.dim() - 1)))


def evaluate(tensors: Tensors, spec: Spec) -> Tensor:
    """Any op, from its checked arguments."""
    return output(pre_activation(tensors, spec), tensors, spec)


def bias_act(x: Tensor, bias: Tensor | None, act: Act, *, param: Param = None) -> Tensor:
    """Eager twin of `actfuse.bias_act`."""
    return evaluate(*arguments.bias_act(x, bias, act, param))


def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None, act: Act, *, param: Param = None
) -> Tensor:
    """Eager twin of `actfuse.linear_act`."""
    return evaluate(*arguments.linear_act(x, weight, bias, act, param))


def mlp(
    x: Tensor,
    w1: Weight,
    b1: Bias,
    w2: Tensor,
    b2: Tensor | None,
    act: Act,
    *,
    param: Param = None,
    gated: bool = False,
) -> Tensor:
    """Eager twin of `actfuse.mlp`."""
    tensors = Tensors(x=x, w1=w1, b1=b1, w2=w2, b2=b2, param=param)
    return evaluate(*arguments.mlp(tensors, act, gated))


def norm_mlp(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    w1: Weight,
    b1: Bias,
    w2: Tensor,
    b2: Tensor | None,
    act: Act,
    *,
    norm: str = "layer",
    eps: float = 1e-5,
    scale: Tensor | None = None,
    keep: Tensor | None = None,
    param: Param = None,
    gated: bool = False,
) -> Tensor:
    """Eager twin of `actfuse.norm_mlp`."""
    tensors = Tensors(
        x=x, w1=w1, b1=b1, w2=w2, b2=b2, param=param,
        norm_weight=norm_weight, norm_bias=norm_bias, scale=scale, keep=keep,
    )  # fmt: skip
    return evaluate(*arguments.norm_mlp(tensors, act, gated, norm, eps))


def attention(qkv: Tensor, heads: int, *, bias: Tensor | None = None) -> Tensor:
    """Eager twin of `actfuse.attention`, through `F.scaled_dot_product_attention`."""
    return sdpa(*arguments.attention(qkv, heads, bias))
