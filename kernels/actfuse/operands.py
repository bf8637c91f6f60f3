"""The one description of a call that all four ops share."""

from typing import Any, NamedTuple

import torch

from actfuse.activations import Activation


class Operands(NamedTuple):
    """The tensors of `x + keep * scale * (act(norm(x) w1' + b1) w2' + b2)`, or their gradients.

    Each field is a tensor or None: an op fills those that it has. With a gate, `w1` and `b1` hold
    both halves, unless `w_up` and `b_up` hold the second.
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

    @property
    def hidden(self) -> int:
        if self.w2 is not None:
            return self.w2.shape[1]
        return self.x.shape[-1] if self.w1 is None else self.w1.shape[0]

    @property
    def out_width(self) -> int:
        return self.hidden if self.w2 is None else self.w2.shape[0]

    @property
    def reach_input(self) -> bool:
        """Of gradients: whether any of them lies beyond the first product."""
        return not (self.x is None and self.norm_weight is None and self.norm_bias is None)

    def unpacked(self, hidden: int) -> "Operands":
        """With the halves of a packed gate as views of their own."""
        halves = {}
        for first, second in (("w1", "w_up"), ("b1", "b_up")):
            packed = getattr(self, first)
            if packed is not None and packed.shape[0] != hidden:
                halves[first], halves[second] = packed[:hidden], packed[hidden:]
        return self._replace(**halves) if halves else self


class Settings(NamedTuple):
    """What a call needs beside its tensors."""

    act: Activation
    dtype: torch.dtype  # of the products' operands and of the hidden value
    gated: bool = False
    eps: float | None = None  # None: no LayerNorm and no residual

    @property
    def parts(self) -> int:
        """Pre-activations for each hidden unit."""
        return 2 if self.gated else 1


def output_dtype(o: Operands, dtype: torch.dtype, residual: bool) -> torch.dtype:
    """What eager's type promotion makes of a branch in `dtype`."""
    if not residual:
        return dtype
    dtype = torch.promote_types(dtype, o.x.dtype)
    return dtype if o.scale is None else torch.promote_types(dtype, o.scale.dtype)
