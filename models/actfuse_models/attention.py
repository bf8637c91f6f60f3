"""timm's attention layers, with `actfuse.attention` between their two Linears.

The classes add no state, so the state_dict is timm's. Whenever timm's own code would do more than
plain attention (a mask, dropout, a norm of q or k, a hook on any of those), they run that code.
"""

from typing import Any

from timm.layers import Attention
from timm.models.swin_transformer import WindowAttention
from torch import Tensor, nn

import actfuse
from actfuse.children import child, hooked, passes_through


def _is_plain(layer: Any, *skipped: str) -> bool:
    """True if the children that the kernel skips would do nothing."""
    idle = all(child(layer, name) is None or passes_through(child(layer, name)) for name in skipped)
    head_width = layer.qkv.out_features // (3 * layer.num_heads)
    return idle and layer.scale == head_width**-0.5


class FusedAttention(Attention):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        skipped = ("q_norm", "k_norm", "attn_drop", "norm", "gate")
        if args or kwargs or not _is_plain(self, *skipped):
            return super().forward(x, *args, **kwargs)
        return self.proj_drop(self.proj(actfuse.attention(self.qkv(x), self.num_heads)))


class FusedWindowAttention(WindowAttention):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is (windows, tokens, tokens), and x holds the windows image by image."""
        if hooked(self.softmax) or not _is_plain(self, "attn_drop"):
            return super().forward(x, mask)
        bias = self._get_rel_pos_bias()
        if mask is not None:
            bias = bias + mask[:, None]
        return self.proj_drop(self.proj(actfuse.attention(self.qkv(x), self.num_heads, bias=bias)))


_FUSED: dict[type, type] = {Attention: FusedAttention, WindowAttention: FusedWindowAttention}


def use_fused_attention(model: nn.Module, fused: bool = True) -> None:
    """Switches ViT's and Swin's attention. CaiT's talking heads have no kernel."""
    classes = _FUSED if fused else {ours: timms for timms, ours in _FUSED.items()}
    for module in model.modules():
        module.__class__ = classes.get(type(module), type(module))
