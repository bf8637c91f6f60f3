"""What an op is: one record of tensors, one table of their shapes, and one record of settings.

All four ops are special cases of

    y = x + keep * scale * (act(norm(x) @ w1.T + b1) @ w2.T + b2)

Throughout the package, z is the pre-activation, h = act(z) is the hidden tensor, and fc1 and fc2
are the two matmuls. The gradient of a tensor t is called dt.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

NORMS = ("layer", "rms")

Reference = Callable[[Tensor, Any], Tensor]


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    reference: Reference  # (z, param) -> h, in PyTorch. Several parameters are param[0], ...
    kernel: Any  # the Triton function that the kernels inline
    params: dict[str, float]  # each learnable parameter's initial value
    # It has a flat piece, where PyTorch selects a gradient of zero even if dy is infinite.
    piecewise: bool = False
    bf16_kernel: Any = None  # a cheaper `kernel`, which is accurate enough only for bf16

    @property
    def param_init(self) -> float | None:
        """The first parameter's initial value, or None if there is no parameter."""
        return next(iter(self.params.values()), None)


class Tensors(NamedTuple):
    """One value for each tensor of an op: the tensor itself, or its gradient, type or shape.

    A field is None if the op lacks that tensor. In a gated MLP, h = act(z) * up. There `w1` and
    `b1` make both z and up ("packed"), unless `w_up` and `b_up` make up.
    """

    x: Any = None
    w1: Any = None
    b1: Any = None
    w_up: Any = None
    b_up: Any = None
    param: Any = None
    w2: Any = None
    b2: Any = None
    norm_weight: Any = None
    norm_bias: Any = None
    scale: Any = None
    keep: Any = None

    def unpacked(self, spec: "Spec") -> "Tensors":
        """Moves the second half of a packed `w1` and `b1` to `w_up` and `b_up`, as views."""
        if not spec.packed:
            return self
        w1, w_up = (None, None) if self.w1 is None else self.w1.chunk(2)
        b1, b_up = (None, None) if self.b1 is None else self.b1.chunk(2)
        return self._replace(w1=w1, b1=b1, w_up=w_up, b_up=b_up)


# Each tensor's axes, by the names in `Spec.shapes`. The argument checks and the example inputs
# follow this table.
SHAPES = Tensors(
    x=("...", "width"),
    w1=("fc1_outputs", "width"),
    b1=("fc1_outputs",),
    w_up=("hidden", "width"),
    b_up=("hidden",),
    param=("params", "units"),  # the first axis only if there are several
    w2=("out_width", "hidden"),
    b2=("out_width",),
    norm_weight=("width",),
    norm_bias=("width",),
    scale=("out_width",),
    keep=("batch",),
)
WEIGHTS = ("w1", "w_up", "w2")


class Spec(NamedTuple):
    """Everything about a call except its number of rows, its device and its values."""

    act: Activation
    dtype: torch.dtype  # of the matmuls' operands, and of z and h in memory
    dtypes: Tensors  # of each tensor as the caller gave it
    width: int  # of x
    hidden: int  # of h
    out_width: int  # of y
    gated: bool = False
    per_unit: bool = False  # the activation's parameters have a value for each hidden unit
    transposed: bool = False  # some weight is not contiguous
    norm: str | None = None  # one of NORMS
    eps: float = 0.0  # of the norm
    residual: bool = False  # y = x + keep * scale * branch

    @property
    def has_fc1(self) -> bool:
        return self.dtypes.w1 is not None

    @property
    def has_fc2(self) -> bool:
        return self.dtypes.w2 is not None

    @property
    def packed(self) -> bool:
        return self.gated and self.dtypes.w_up is None

    @property
    def z_width(self) -> int:
        """Columns of the pre-activation in memory. With a gate, up lies beside z."""
        return 2 * self.hidden if self.gated else self.hidden

    @property
    def norm_shrinks_x(self) -> bool:
        """True if x has a norm and a wider type than the matmuls, as it has under autocast."""
        return self.norm is not None and self.dtypes.x.itemsize > self.dtype.itemsize

    @property
    def output_dtype(self) -> torch.dtype:
        """The type of y, by PyTorch's rules of promotion."""
        if not self.residual:
            return self.dtype
        dtype = torch.promote_types(self.dtype, self.dtypes.x)
        return dtype if self.dtypes.scale is None else torch.promote_types(dtype, self.dtypes.scale)

    def shapes(self, leading: tuple[int, ...]) -> Tensors:
        """The shape of each tensor that the op has, given the axes of x before the last."""
        sizes = {
            "...": leading,
            "batch": leading[:1],
            "width": (self.width,),
            "fc1_outputs": (self.z_width if self.packed else self.hidden,),
            "hidden": (self.hidden,),
            "params": (len(self.act.params),) if len(self.act.params) > 1 else (),
            "units": (self.hidden if self.per_unit else 1,),
            "out_width": (self.out_width,),
        }
        shapes = [
            None if dtype is None else tuple([size for axis in axes for size in sizes[axis]])
            for axes, dtype in zip(SHAPES, self.dtypes, strict=True)
        ]
        return Tensors(*shapes)


class AttentionSpec(NamedTuple):
    """Everything about a call of `attention` except its batch size, its device and its values."""

    tokens: int
    heads: int
    head_width: int
    dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    bias_groups: int = 1  # the length of the bias's first axis
    trains_bias: bool = False

    @property
    def width(self) -> int:
        return self.heads * self.head_width


AnySpec = Spec | AttentionSpec  # what a plan is chosen for
