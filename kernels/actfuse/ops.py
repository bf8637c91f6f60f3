"""The fused ops. CUDA tensors take the kernels; float64 and the CPU take the reference."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from actfuse import checks, library
from actfuse.activations import Activation, get_activation
from actfuse.checks import Bias, Call, Weight
from actfuse.choice import plan_for
from actfuse.kernels.launch import backend
from actfuse.reference import evaluate


def _is_transformed() -> bool:
    """Under `torch.func` or forward-mode differentiation, whose tangents a kernel would drop."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _run(call: Call, act: Activation) -> Tensor:
    if (
        call.dtype == torch.float64
        or backend(call.operands.x.device) == "eager"
        or _is_transformed()
    ):
        return evaluate(call, act)
    return library.apply(call, act.name, plan_for(call, act.name))


def bias_act(x: Tensor, bias: Tensor | None, act: str, *, param: Tensor | None = None) -> Tensor:
    """act(x + bias), with the bias on the last axis.

    `param` is the learnable tensor of an activation that has one, of shape (1,) or (hidden,).
    """
    found = get_activation(act)
    return _run(checks.bias_act(x, bias, found, param), found)


def linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None, act: str, *, param: Tensor | None = None
) -> Tensor:
    """act(x @ weight.T + bias)."""
    found = get_activation(act)
    return _run(checks.linear_act(x, weight, bias, found, param), found)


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
    """act(x @ w1.T + b1) @ w2.T + b2.

    With `gated`, w1 is (2 * hidden, in) and the hidden value is act(first half) * second half;
    w1 and b1 may also each be a (gate, up) pair.
    """
    found = get_activation(act)
    return _run(checks.mlp(x, w1, b1, w2, b2, found, param, gated), found)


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
    """x + keep * scale * mlp(layer_norm(x)): the second half of a transformer block.

    `scale` is LayerScale's vector. `keep` is stochastic depth's factor for each sample, of shape
    (batch,): 0 or 1 / keep_prob, drawn by the caller.
    """
    found = get_activation(act)
    branch = checks.mlp(x, w1, b1, w2, b2, found, param, gated)
    return _run(checks.norm_mlp(branch, norm_weight, norm_bias, eps, scale, keep), found)
