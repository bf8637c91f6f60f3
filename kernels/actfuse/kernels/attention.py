"""Attention for short sequences, read from and written to packed qkv.

A program takes one head of one sample. It holds all keys and values, as tuples of tiles, and loops
over the queries. A whole row of scores is in registers at once, so the softmax is the plain one,
and backward recomputes it from qkv alone.

The bias has shape (groups, heads, tokens, tokens), and sample i uses group i % groups.

In the interpreter, whose cost is per program, a program takes BLOCK_B samples, and every tile has
a leading axis for them. On a GPU BLOCK_B is 1, and the tiles are matrices.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import TileConfig, cdiv, multiprocessors, next_power_of_two
from actfuse.kernels.launch import INTERPRETED, device_function, launch
from actfuse.kernels.maths import LOG2E
from actfuse.kernels.partial_sums import sum_rows
from actfuse.kernels.rows import Tiles, add_rows
from actfuse.kernels.tiles import Pair, dot, round_to, to_fp32
from actfuse.spec import AttentionSpec


@device_function
def _zeros(BLOCK_B: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS, COLS) if BLOCK_B == 1 else (BLOCK_B, ROWS, COLS), 0.0, tl.float32)


@device_function
def _transposed(tile: tl.tensor) -> tl.tensor:
    return tl.trans(tile) if len(tile.shape) == 2 else tl.permute(tile, (0, 2, 1))


@device_function
def _samples(
    repeat: tl.tensor,
    repeats: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    BLOCK_B: tl.constexpr,
) -> "Pair":
    """The samples of a group from its `repeat`-th on, and which of them exist."""
    exists = tl.full((1, 1), 1, tl.int1)
    if BLOCK_B > 1:
        repeat = repeat + tl.arange(0, BLOCK_B)[:, None, None]
        exists = repeat < repeats
    return tl.cast(repeat, tl.int64) * groups + group, exists


@device_function
def _load(
    ptr: tl.tensor,
    exists: tl.tensor,
    row: tl.tensor,
    TOKENS: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
) -> tl.tensor:
    """ROWS tokens of one head."""
    tokens = row + tl.arange(0, ROWS)[:, None]
    offsets = tokens * STRIDE + tl.arange(0, HEAD_WIDTH)[None, :]
    return tl.load(ptr + offsets, exists & (tokens < TOKENS), 0.0)


@device_function
def _store(
    ptr: tl.tensor,
    exists: tl.tensor,
    row: tl.tensor,
    TOKENS: tl.constexpr,
    STRIDE: tl.constexpr,
    tile: tl.tensor,
) -> None:
    RANK: tl.constexpr = len(tile.shape)
    tokens = row + tl.arange(0, tile.shape[RANK - 2])[:, None]
    ptrs = ptr + (tokens * STRIDE + tl.arange(0, tile.shape[RANK - 1])[None, :])
    tl.store(ptrs, round_to(tile, ptrs.dtype.element_ty), exists & (tokens < TOKENS))


@device_function
def _load_all(
    ptr: tl.tensor,
    exists: tl.tensor,
    TOKENS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
) -> "Tiles":
    """All keys, or all values, of one head."""
    tiles = ()
    for row in tl.static_range(0, TOKENS, BLOCK_N):
        tiles += (_load(ptr, exists, row, TOKENS, STRIDE, BLOCK_N, HEAD_WIDTH),)
    return tiles


@device_function
def _score_offsets(
    row: tl.tensor,
    col: tl.tensor,
    TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> "Pair":
    """The offsets and the mask of a tile in one head's (tokens, tokens) matrix."""
    queries, keys = row + tl.arange(0, BLOCK_M)[:, None], col + tl.arange(0, BLOCK_N)[None, :]
    return queries * TOKENS + keys, (queries < TOKENS) & (keys < TOKENS)


@device_function
def _softmax(
    q: tl.tensor,
    k: "Tiles",
    bias_ptr: tl.tensor,
    row: tl.tensor,
    TOKENS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple["Tiles", tl.tensor]:
    """exp(scores - their maximum), and the factor that makes each row of that sum to 1."""
    SCALE: tl.constexpr = HEAD_WIDTH**-0.5
    scores = ()
    for i in tl.static_range(len(k)):
        tile = dot(q, _transposed(k[i]))
        if bias_ptr is not None:
            offsets, mask = _score_offsets(row, i * BLOCK_N, TOKENS, BLOCK_M, BLOCK_N)
            tile = tile * SCALE + to_fp32(tl.load(bias_ptr + offsets, mask, 0.0))
        if (i + 1) * BLOCK_N > TOKENS:
            tile = tl.where(i * BLOCK_N + tl.arange(0, BLOCK_N) < TOKENS, tile, float("-inf"))
        scores += (tile,)
        largest = tile if i == 0 else tl.maximum(largest, tile)  # noqa: F821
    largest = tl.max(largest, -1, keep_dims=True)
    largest = tl.where(largest == float("-inf"), 0.0, largest)
    weights = ()
    for i in tl.static_range(len(k)):
        if bias_ptr is None:  # the scale is still to be applied. This is one instruction
            weight = tl.exp2(scores[i] * (LOG2E * SCALE) - largest * (LOG2E * SCALE))
        else:
            weight = tl.exp2((scores[i] - largest) * LOG2E)
        weights += (weight,)
        total = weight if i == 0 else total + weight  # noqa: F821
    total = tl.sum(total, -1, keep_dims=True)
    # As in PyTorch, a query that may attend to no key gives zeros.
    return weights, tl.where(total == 0, 0.0, 1.0 / total)


@triton.jit(do_not_specialize=["repeats", "groups"])
def attention_forward_kernel(
    qkv_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    repeats: tl.tensor,
    groups: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * HEAD_WIDTH
    head, rest = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    group = rest % groups
    sample, exists = _samples(rest // groups * BLOCK_B, repeats, group, groups, BLOCK_B)
    q_ptr = qkv_ptr + (sample * (TOKENS * 3 * WIDTH) + head * HEAD_WIDTH)
    own_out_ptr = out_ptr + (sample * (TOKENS * WIDTH) + head * HEAD_WIDTH)
    if bias_ptr is not None:
        bias_ptr += (group * HEADS + head).to(tl.int64) * (TOKENS * TOKENS)
    k = _load_all(q_ptr + WIDTH, exists, TOKENS, 3 * WIDTH, BLOCK_N, HEAD_WIDTH)
    v = _load_all(q_ptr + 2 * WIDTH, exists, TOKENS, 3 * WIDTH, BLOCK_N, HEAD_WIDTH)
    for row in range(0, TOKENS, BLOCK_M):
        q = _load(q_ptr, exists, row, TOKENS, 3 * WIDTH, BLOCK_M, HEAD_WIDTH)
        weights, factor = _softmax(q, k, bias_ptr, row, TOKENS, HEAD_WIDTH, BLOCK_M, BLOCK_N)
        out = _zeros(BLOCK_B, BLOCK_M, HEAD_WIDTH)
        for i in tl.static_range(len(v)):
            out = dot(round_to(weights[i], q.dtype), v[i], out)
        _store(own_out_ptr, exists, row, TOKENS, WIDTH, out * factor)


@device_function
def _zero_tiles(
    TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_B: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> "Tiles":
    """One accumulator for each tile of keys."""
    tiles = ()
    for _ in tl.static_range(0, TOKENS, BLOCK_N):
        tiles += (_zeros(BLOCK_B, ROWS, COLS),)
    return tiles


@device_function
def _score_gradients(
    dout: tl.tensor, v: "Tiles", weights: "Tiles", factor: tl.tensor
) -> tuple["Tiles", "Tiles"]:
    """The probabilities p, and dscores = p * (dp - sum(p * dp)) with dp = dout @ v.T."""
    p, dp = (), ()
    for i in tl.static_range(len(v)):
        p += (weights[i] * factor,)
        dp += (dot(dout, _transposed(v[i])),)
        total = p[i] * dp[i] if i == 0 else total + p[i] * dp[i]  # noqa: F821
    total = tl.sum(total, -1, keep_dims=True)
    dscores = ()
    for i in tl.static_range(len(v)):
        dscores += (p[i] * (dp[i] - total),)
    return p, dscores


@triton.jit(do_not_specialize=["repeats", "groups", "splits"])
def attention_backward_kernel(
    qkv_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    dqkv_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    repeats: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program takes every `splits`-th sample of its group, and sums dbias over those.

    That sum stays in registers, so with `dbias_ptr` all queries must fit in one tile.
    """
    WIDTH: tl.constexpr = HEADS * HEAD_WIDTH
    SCALE: tl.constexpr = HEAD_WIDTH**-0.5
    tl.static_assert(dbias_ptr is None or BLOCK_M >= TOKENS)
    head, rest = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    group = rest % groups
    if bias_ptr is not None:
        bias_ptr += (group * HEADS + head).to(tl.int64) * (TOKENS * TOKENS)
    dbias = _zero_tiles(TOKENS, BLOCK_N, BLOCK_B, BLOCK_M, BLOCK_N)
    for repeat in range(rest // groups * BLOCK_B, repeats, splits * BLOCK_B):
        sample, exists = _samples(repeat, repeats, group, groups, BLOCK_B)
        start = sample * (TOKENS * 3 * WIDTH) + head * HEAD_WIDTH
        own_dout_ptr = dout_ptr + (sample * (TOKENS * WIDTH) + head * HEAD_WIDTH)
        k = _load_all(qkv_ptr + start + WIDTH, exists, TOKENS, 3 * WIDTH, BLOCK_N, HEAD_WIDTH)
        v = _load_all(qkv_ptr + start + 2 * WIDTH, exists, TOKENS, 3 * WIDTH, BLOCK_N, HEAD_WIDTH)
        dk = _zero_tiles(TOKENS, BLOCK_N, BLOCK_B, BLOCK_N, HEAD_WIDTH)
        dv = dk
        for row in range(0, TOKENS, BLOCK_M):
            q = _load(qkv_ptr + start, exists, row, TOKENS, 3 * WIDTH, BLOCK_M, HEAD_WIDTH)
            dout = _load(own_dout_ptr, exists, row, TOKENS, WIDTH, BLOCK_M, HEAD_WIDTH)
            weights, factor = _softmax(q, k, bias_ptr, row, TOKENS, HEAD_WIDTH, BLOCK_M, BLOCK_N)
            p, dscores = _score_gradients(dout, v, weights, factor)
            dq, new_dk, new_dv = _zeros(BLOCK_B, BLOCK_M, HEAD_WIDTH), (), ()
            for i in tl.static_range(len(k)):
                ds = round_to(dscores[i], q.dtype)
                dq = dot(ds, k[i], dq)
                new_dk += (dot(_transposed(ds), q, dk[i]),)
                new_dv += (dot(_transposed(round_to(p[i], q.dtype)), dout, dv[i]),)
            dk, dv = new_dk, new_dv
            if dbias_ptr is not None:
                dbias = add_rows(dbias, dscores)
            _store(dqkv_ptr + start, exists, row, TOKENS, 3 * WIDTH, dq * SCALE)
        for i in tl.static_range(len(k)):
            _store(dqkv_ptr + start + WIDTH, exists, i * BLOCK_N, TOKENS, 3 * WIDTH, dk[i] * SCALE)
            _store(dqkv_ptr + start + 2 * WIDTH, exists, i * BLOCK_N, TOKENS, 3 * WIDTH, dv[i])
    if dbias_ptr is not None:
        dbias_ptr += tl.program_id(0).to(tl.int64) * (TOKENS * TOKENS)
        for i in tl.static_range(len(dbias)):
            offsets, mask = _score_offsets(0, i * BLOCK_N, TOKENS, BLOCK_M, BLOCK_N)
            tl.store(dbias_ptr + offsets, dbias[i] if BLOCK_B == 1 else tl.sum(dbias[i], 0), mask)


def _samples_per_program(repeats: int, config: TileConfig) -> int:
    if not INTERPRETED:
        return 1
    return min(
        next_power_of_two(repeats), max(1, 2**18 // (config.block_m * max(config.block_n, 64)))
    )


@functools.cache
def _constants(spec: AttentionSpec, config: TileConfig, block_b: int) -> dict[str, Any]:
    return {
        "TOKENS": spec.tokens,
        "HEADS": spec.heads,
        "HEAD_WIDTH": spec.head_width,
        "BLOCK_B": block_b,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        **config.options,
    }


def forward(qkv: Tensor, bias: Tensor | None, spec: AttentionSpec, config: TileConfig) -> Tensor:
    batch, groups = qkv.shape[0], 1 if bias is None else bias.shape[0]
    out = qkv.new_empty((batch, spec.tokens, spec.width))
    repeats = batch // groups
    block_b = _samples_per_program(repeats, config)
    launch(
        attention_forward_kernel,
        cdiv(repeats, block_b) * groups * spec.heads,
        _constants(spec, config, block_b),
        qkv_ptr=qkv,
        bias_ptr=bias,
        out_ptr=out,
        repeats=repeats,
        groups=groups,
    )
    return out


def backward(
    dout: Tensor, qkv: Tensor, bias: Tensor | None, spec: AttentionSpec, config: TileConfig
) -> tuple[Tensor, Tensor | None]:
    """dqkv, and dbias if the spec trains the bias."""
    groups = 1 if bias is None else bias.shape[0]
    repeats = qkv.shape[0] // groups
    block_b = _samples_per_program(repeats, config)
    dqkv, splits, partial_sums = torch.empty_like(qkv), cdiv(repeats, block_b), None
    if bias is not None and spec.trains_bias:  # as many programs as fill the GPU with warps once
        wanted = 16 * multiprocessors(qkv.device) // (config.num_warps * groups * spec.heads)
        splits = max(1, min(splits, wanted))
        partial_sums = bias.new_empty((splits, bias.numel()), dtype=torch.float32)
    launch(
        attention_backward_kernel,
        splits * groups * spec.heads,
        _constants(spec, config, block_b),
        qkv_ptr=qkv,
        bias_ptr=bias,
        dout_ptr=dout,
        dqkv_ptr=dqkv,
        dbias_ptr=partial_sums,
        repeats=repeats,
        groups=groups,
        splits=splits,
    )
    if bias is None or partial_sums is None:
        return dqkv, None
    dbias = torch.empty_like(bias)
    sum_rows([partial_sums], [dbias], [splits])
    return dqkv, dbias
