"""timm's attention layers, with `actfuse.attention` between their two Linears.

The classes add no state, so the state_dict is timm's. Whenever timm's own code would do more than
plain attention (a mask, dropout, a norm of q or k, a hook on any of those), they run that code.
"""

from typing import Any

from timm.layers import Attention
from timm.models.swin_transformer import WindowAttention
from torch import Tensor, nn

import actfuse
from actfuse.children import child, module_obstacle, passes_through


def _is_plain(layer: Any, *skipped: str) -> bool:
    """True if the children that the kernel skips would do nothing."""
    return all(child(layer, name) is None or passes_through(child(layer, name)) for name in skipped)


def _attend(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return layer.proj_drop(layer.proj(actfuse.attention(layer.qkv(x), layer.num_heads, bias=bias)))


class FusedAttention(Attention):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        skipped = ("q_norm", "k_norm", "attn_drop", "norm", "gate")
        if args or kwargs or self.scale != self.head_dim**-0.5 or not _is_plain(self, *skipped):
            return super().forward(x, *args, **kwargs)
        return _attend(self, x)


class FusedWindowAttention(WindowAttention):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is (windows, tokens, tokens), and x holds the windows image by image."""
        softmax_changed = module_obstacle(self.softmax, nn.Softmax, "") or self.softmax.dim != -1
        scale_changed = self.scale != (self.dim // self.num_heads) ** -0.5
        if softmax_changed or scale_changed or not _is_plain(self, "attn_drop"):
            return super().forward(x, mask)
        bias = self._get_rel_pos_bias()
        return _attend(self, x, bias if mask is None else bias + mask[:, None])


_FUSED: dict[type, type] = {Attention: FusedAttention, WindowAttention: FusedWindowAttention}


def use_fused_attention(model: nn.Module, fused: bool = True) -> None:
    """Switches ViT's and Swin's attention. CaiT's talking heads have no kernel."""
    classes = _FUSED if fused else {ours: timms for timms, ours in _FUSED.items()}
    for module in model.modules():
        module.__class__ = classes.get(type(module), type(module))
