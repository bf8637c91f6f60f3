"""The fused ops. CUDA tensors take the kernels; float64 and the CPU take the reference."""

from torch import Tensor

from actfuse import arguments
from actfuse.activations import Act
from actfuse.arguments import Bias, Param, Weight
from actfuse.ops import fused_attention
from actfuse.ops.routing import run
from actfuse.spec import Tensors


def bias_act(x: Tensor, bias: Tensor | None, act: Act, *, param: Param = None) -> Tensor:
    """act(x + bias), with the bias on the last axis.

    `param` holds the activation's learnable tensors by name, each of shape (1,) or (hidden,). A
    bare tensor serves if there is one. A module given as `act` brings its own.
    """
    return run(*arguments.bias_act(x, bias, act, param))


def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None, act: Act, *, param: Param = None
) -> Tensor:
    """act(x @ weight.T + bias)."""
    return run(*arguments.linear_act(x, weight, bias, act, param))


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
    """act(x @ w1.T + b1) @ w2.T + b2.

    With `gated`, w1 is (2 * hidden, in) and the hidden value is act(first half) * second half;
    w1 and b1 may also each be a (gate, up) pair.
    """
    tensors = Tensors(x=x, w1=w1, b1=b1, w2=w2, b2=b2, param=param)
    return run(*arguments.mlp(tensors, act, gated))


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
    """x + keep * scale * mlp(norm(x)): the second half of a transformer block.

    `norm` is "layer" for LayerNorm or "rms" for RMSNorm.
    `scale` is LayerScale's vector. `keep` is stochastic depth's factor for each sample, of shape
    (batch,): 0 or 1 / keep_prob, drawn by the caller.
    """
    tensors = Tensors(
        x=x, w1=w1, b1=b1, w2=w2, b2=b2, param=param,
        norm_weight=norm_weight, norm_bias=norm_bias, scale=scale, keep=keep,
    )  # fmt: skip
    return run(*arguments.norm_mlp(tensors, act, gated, norm, eps))


def attention(qkv: Tensor, heads: int, *, bias: Tensor | None = None) -> Tensor:
    """softmax(q @ k.T / sqrt(head width) + bias) @ v for each head, as (batch, tokens, width).

    `qkv` is (batch, tokens, 3 * width), laid out as timm's: q, k and v, each head by head. `bias`
    broadcasts to (groups, heads, tokens, tokens), where sample i uses group i % groups. The groups
    may be the samples themselves, or the windows of one image in Swin.
    """
    return fused_attention.run(*arguments.attention(qkv, heads, bias))
