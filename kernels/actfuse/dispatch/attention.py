"""The two paths of `attention`: `whole` is the kernels, and `simple` is PyTorch's own (SDPA).

Here the bias has shape (groups, heads, tokens, tokens), and sample i uses group i % groups.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from actfuse.dispatch.candidates import Candidates
from actfuse.dispatch.plans import SIMPLE, Step
from actfuse.kernels.config import TileConfig, cdiv, next_power_of_two
from actfuse.spec import AttentionSpec

MAX_TOKENS = 128
HEAD_WIDTHS = (16, 32, 64)
_ONE_WARP_ELEMENTS = 80 * 16  # of K or V: what one warp's registers hold beside their gradients


def has_kernel(spec: AttentionSpec) -> bool:
    return 0 < spec.tokens <= MAX_TOKENS and spec.head_width in HEAD_WIDTHS


def sdpa(qkv: Tensor, bias: Tensor | None, spec: AttentionSpec) -> Tensor:
    """PyTorch's attention on packed qkv, called as timm calls it."""
    batch = qkv.shape[0]
    q, k, v = qkv.unflatten(2, (3, spec.heads, spec.head_width)).permute(2, 0, 3, 1, 4).unbind()
    if bias is not None:
        bias = bias.to(qkv.dtype)
        if bias.shape[0] not in (1, batch):
            bias = bias.repeat(batch // bias.shape[0], 1, 1, 1)
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


def _configs(spec: AttentionSpec, interpreted: bool) -> list[TileConfig]:
    side = max(16, next_power_of_two(spec.tokens))
    # One tile for all keys, with a warp for each 16 of them.
    square = TileConfig(side, side, num_warps=side // 16, num_stages=2 if side <= 32 else 1)
    if interpreted or side == 16 or spec.trains_bias:  # dbias needs all queries in one tile
        return [square]
    if cdiv(spec.tokens, 16) * 16 * spec.head_width > _ONE_WARP_ELEMENTS:
        return [square._replace(block_m=min(side, 64))]
    # Small tiles pad least: 65 tokens take five of 16, where the square one would take 128.
    one_warp = TileConfig(block_m=16, block_n=16, num_warps=1, num_stages=2)
    return [one_warp, square] if side <= 64 else [one_warp]


def attention_candidates(spec: AttentionSpec, interpreted: bool) -> Candidates:
    steps = [*(Step("whole", (config,)) for config in _configs(spec, interpreted)), SIMPLE]
    return Candidates(steps, steps)


def example_inputs(
    spec: AttentionSpec,
    batch: int,
    device: torch.device | str,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Random qkv and bias. `batch` must be a multiple of the bias's groups."""

    def draw(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, device=device, generator=generator).to(dtype)

    qkv = draw((batch, spec.tokens, 3 * spec.width), spec.dtype)
    if spec.bias_dtype is None:
        return qkv, None
    return qkv, draw((spec.bias_groups, spec.heads, spec.tokens, spec.tokens), spec.bias_dtype)
