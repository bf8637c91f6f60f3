"""A fused model computes what timm's own code does with the same children."""

import copy

import pytest
import torch
from torch import nn

from actfuse.kernels.launch import record_launches
from actfuse_models import create_model
from actfuse_models.attention import use_fused_attention
from actfuse_models.blocks import BLOCKS


def through_timms_classes(model):
    plain, timms = copy.deepcopy(model), {ours: theirs for theirs, ours in BLOCKS.items()}
    use_fused_attention(plain, False)
    for module in plain.modules():
        module.__class__ = timms.get(type(module), type(module))
    return plain


@pytest.fixture
def fused(device):
    sizes = {"img_size": 8, "num_classes": 3, "preset": "tiny"}
    return lambda arch: create_model(arch, fused=True, **sizes).to(device).eval()


@pytest.mark.parametrize(
    ("arch", "path"),
    [
        *(("vit", f"blocks.0.{name}") for name in ("ls1", "ls2", "drop_path2", "attn.qkv")),
        ("vit", "blocks.0.attn.q_norm"),
        ("cait", "blocks.0.drop_path"),
        ("cait", "blocks_token_only.0.drop_path"),
        *(("swin", f"layers.0.blocks.0.{name}") for name in ("drop_path2", "attn.softmax")),
    ],
)
def test_a_wrapped_child_is_called(fused, device, arch, path):
    model, images = fused(arch), torch.randn(2, 3, 8, 8, device=device)
    before = model(images)
    model.set_submodule(path, nn.Sequential(model.get_submodule(path), nn.Sigmoid()))
    assert not torch.equal(model(images), before)
    torch.testing.assert_close(model(images), through_timms_classes(model)(images))


def test_vit_takes_timms_attention_mask(fused, device):
    model, images = fused("vit"), torch.randn(2, 3, 8, 8, device=device)
    mask = torch.eye(model.pos_embed.shape[1], dtype=torch.bool, device=device)
    with record_launches() as launches:
        masked = model(images, attn_mask=mask)
    assert launches and not torch.allclose(masked, model(images))
    torch.testing.assert_close(masked, through_timms_classes(model)(images, attn_mask=mask))
