"""What a user would write without actfuse: textbook formulas between linear layers."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from actfuse.spec import Tensors

Call = Callable[[Tensors], Tensor]
EPS = 1e-6
SERF = "x * erf(softplus(x))"  # no built-in computes it, so its kernel is generated

# Not actfuse.reference, whose guards against overflow would slow the peers down.
TEXTBOOK: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda x, a: x,
    "relu": lambda x, a: F.relu(x),
    "relu2": lambda x, a: F.relu(x).square(),
    "prelu": lambda x, a: F.prelu(x, a),
    "leaky_relu": lambda x, a: F.leaky_relu(x),
    "elu": lambda x, a: F.elu(x),
    "selu": lambda x, a: F.selu(x),
    "sigmoid": lambda x, a: torch.sigmoid(x),
    "tanh": lambda x, a: torch.tanh(x),
    "softplus": lambda x, a: F.softplus(x),
    "gelu": lambda x, a: F.gelu(x),
    "gelu_tanh": lambda x, a: F.gelu(x, approximate="tanh"),
    "swish_beta": lambda x, a: x * torch.sigmoid(a * x),
    "silu": lambda x, a: F.silu(x),
    "quick_gelu": lambda x, a: x * torch.sigmoid(1.702 * x),
    "mish": lambda x, a: F.mish(x),
    "x2_sigmoid": lambda x, a: x * x * torch.sigmoid(x),
    "expm1_rational": lambda x, a: torch.expm1(x) / (1 + x * x),
    SERF: lambda x, a: x * torch.erf(F.softplus(x)),
}


def _layers(hidden: Callable[[Tensor, Tensors], Tensor]) -> Call:
    """The op around a hidden value. `F.linear` is all that `nn.Linear` runs."""

    def call(tensors: Tensors) -> Tensor:
        if tensors.norm_weight is None:
            h = hidden(tensors.x, tensors)
            return h if tensors.w2 is None else F.linear(h, tensors.w2, tensors.b2)
        normed = F.layer_norm(
            tensors.x, tensors.x.shape[-1:], tensors.norm_weight, tensors.norm_bias, EPS
        )
        branch = F.linear(hidden(normed, tensors), tensors.w2, tensors.b2)
        if tensors.scale is not None:
            branch = tensors.scale * branch
        return tensors.x + branch * tensors.keep.to(branch.dtype).view(-1, 1, 1)

    return call


def _first(x: Tensor, tensors: Tensors) -> Tensor:
    return x + tensors.b1 if tensors.w1 is None else F.linear(x, tensors.w1, tensors.b1)


def eager(act: str) -> Call:
    function = TEXTBOOK[act]

    def hidden(x: Tensor, tensors: Tensors) -> Tensor:
        h = function(_first(x, tensors), tensors.param)
        return h if tensors.w_up is None else h * F.linear(x, tensors.w_up, tensors.b_up)

    return _layers(hidden)


def addmm_activation(op: str, act: str) -> Call | None:
    """cuBLAS's own epilogue, which has no backward. Its GELU is the tanh one."""
    if op not in ("linear_act", "mlp") or act not in ("relu", "gelu_tanh"):
        return None
    return _layers(
        lambda x, tensors: torch._addmm_activation(
            tensors.b1, x, tensors.w1.T, use_gelu=act != "relu"
        )
    )


def liger(op: str, act: str) -> Call | None:
    """Where liger-kernel is installed and has the function. Its GELU is the tanh one too."""
    gated = op == "gated_mlp"
    known = {"silu": "SiLUMul", "gelu_tanh": "GELUMul"} if gated else {"relu2": "ReLUSquared"}
    if act not in known or find_spec("liger_kernel") is None:
        return None
    import liger_kernel.ops

    apply = getattr(liger_kernel.ops, f"Liger{known[act]}Function").apply
    if gated:
        return _layers(
            lambda x, tensors: apply(_first(x, tensors), F.linear(x, tensors.w_up, tensors.b_up))
        )
    return _layers(lambda x, tensors: apply(_first(x, tensors)))
