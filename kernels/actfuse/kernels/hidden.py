"""The hidden layer of an MLP on one tile, forward and backward, as every kernel computes it.

With a gate the pre-activation has two parts, `z` and `up`, side by side in memory, and the hidden
value is act(z) up. Without one, `up` is never read.
"""

from typing import Any

import torch
import triton.language as tl

from actfuse.kernels.launch import inline
from actfuse.kernels.tiles import Pair, load_tile, load_vector, store_tile, widen
from actfuse.operands import Operands, Settings


def activation_options(o: Operands, s: Settings) -> dict[str, Any]:
    """The compile-time arguments that the functions below take."""
    return {
        "H": o.hidden,
        "ACT": s.act.kernel,
        "PRECISE": s.dtype == torch.float32,
        "PER_UNIT": o.param is not None and o.param.shape[0] > 1,
        "GATED": s.gated,
    }


@inline
def load_param(
    param_ptr: tl.tensor, col: tl.tensor, H: tl.constexpr, C: tl.constexpr, PER_UNIT: tl.constexpr
) -> tl.tensor:
    if param_ptr is None:
        a = 0.0
    elif PER_UNIT:
        a = load_vector(param_ptr, col, H, C)
    else:
        a = widen(tl.load(param_ptr))
    return a


@inline
def activate(
    z: tl.tensor,
    up: tl.tensor,
    a: tl.tensor,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    h, _, _ = ACT(z, a, PRECISE)
    if GATED:
        h *= up
    return h


@inline
def differentiate(
    z: tl.tensor,
    up: tl.tensor,
    a: tl.tensor,
    dh: tl.tensor,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The hidden value again, and the gradients of z, up and a."""
    h, by_z, by_a = ACT(z, a, PRECISE)
    dup = dh * h
    if GATED:
        h, dh = h * up, dh * up
    return h, dh * by_z, dup, dh * by_a


@inline
def load_parts(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    GATED: tl.constexpr,
) -> "Pair":
    """A stored pre-activation, in fp32."""
    z = widen(load_tile(ptr, row, col, rows, H, 2 * H if GATED else H, R, C))
    up = z
    if GATED:
        up = widen(load_tile(ptr + H, row, col, rows, H, 2 * H, R, C))
    return z, up


@inline
def store_parts(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    z: tl.tensor,
    up: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    """Store a pre-activation or its gradient."""
    if ptr is not None:
        store_tile(ptr, row, col, rows, H, 2 * H if GATED else H, z)
        if GATED:
            store_tile(ptr + H, row, col, rows, H, 2 * H, up)
