"""The MLPs of timm, torchvision, transformers and PyTorch, in small random models."""

import copy
import re
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from timm import layers
from timm.models import metaformer
from torch import nn

import actfuse

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = {"image_size": 8, "patch_size": 4, **SIZES}
TEXT = {"vocab_size": 10, "intermediate_size": 24, **SIZES}
IDS = {"bos_token_id": 0, "eos_token_id": 0}


def image():
    return torch.randn(2, 3, 8, 8)


def tokens():
    return torch.randint(10, (2, 5))


def features():
    return torch.randn(2, 5, 16)


def hugging_face(name, **config):
    config = getattr(transformers, name + "Config")(**config, initializer_range=0.3)
    return transformers.AutoModel.from_config(config)


def torchvision_vit():
    model = torchvision.models.VisionTransformer(8, 4, 1, 2, 16, 24, num_classes=3)
    nn.init.normal_(model.heads.head.weight)  # it starts at zero, which would hide everything
    return model


MODELS = {
    "timm vit": (
        lambda: timm.models.VisionTransformer(8, 4, embed_dim=16, depth=1, num_heads=2),
        image,
        "gelu",
    ),
    "timm glu": (lambda: layers.GluMlp(16, 48), features, "sigmoid"),
    "timm packed swiglu": (lambda: layers.SwiGLUPacked(16, 48), features, "silu"),
    "timm swiglu": (lambda: layers.SwiGLU(16, 24, bias=False), features, "silu"),
    "torchvision vit": (torchvision_vit, image, "gelu"),
    "torchvision swin": (
        lambda: torchvision.models.SwinTransformer([2, 2], 16, [2], [2], [2, 2], num_classes=3),
        image,
        "gelu",
    ),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(16, 2, 24, 0.0), features, "relu"),
    "vit": (lambda: hugging_face("ViT", intermediate_size=24, **IMAGES), image, "gelu"),
    "dinov2": (lambda: hugging_face("Dinov2", **IMAGES), image, "gelu"),
    "dinov2 swiglu": (lambda: hugging_face("Dinov2", use_swiglu_ffn=True, **IMAGES), image, "silu"),
    "bert": (lambda: hugging_face("Bert", **TEXT), tokens, "gelu"),
    "gpt2": (lambda: hugging_face("GPT2", vocab_size=10, **SIZES, **IDS), tokens, "gelu_tanh"),
    "llama": (lambda: hugging_face("Llama", **TEXT), tokens, "silu"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_whole_mlp_is_fused(name, fuse_checked):
    make, make_input, act = MODELS[name]
    model = make()
    report, ran = fuse_checked(model, make_input())
    assert {(entry.op, entry.act, entry.reason) for entry in report.fused} == {("mlp", act, None)}
    assert (report.left, ran) == ([], ["mlp"] * (2 if "swin" in name else 1))
    assert actfuse.fuse(model) == report


@pytest.mark.parametrize("act", ["gelu_fast", "gelu_10", "quick_gelu", "relu2", "laplace", "prelu"])
def test_activations_of_transformers(act, fuse_checked):
    layer = transformers.activations.ACT2FN[act]
    _, ran = fuse_checked(nn.Sequential(nn.Linear(16, 24), layer, nn.Linear(24, 4)), features())
    assert ran == ["mlp"]


SEVERAL_PARAMETERS = {
    "StarReLU": (lambda: metaformer.Mlp(16, 24, act_layer=metaformer.StarReLU), features),
    "xIELU": (
        lambda: hugging_face("Apertus", **TEXT, **IDS, num_key_value_heads=2).float(),
        tokens,
    ),
}


@pytest.mark.parametrize("name", SEVERAL_PARAMETERS)
def test_activations_with_several_parameters(name, fuse_checked):
    make, make_input = SEVERAL_PARAMETERS[name]
    model = make()
    report, ran = fuse_checked(model, make_input())
    assert (report.left, ran) == ([], ["mlp"])
    assert actfuse.measure_saturation(model, make_input().to(next(model.parameters()).device))


def test_parameters_in_bf16_in_an_fp32_model(device):
    """Eager rounds softplus(alpha) to bf16, and the formula does not."""
    model = layers.Mlp(16, 24, act_layer=transformers.activations.XIELUActivation).to(device)
    x = features().to(device)
    truth, eager = copy.deepcopy(model).double()(x.double()), model(x)
    assert actfuse.fuse(model).fused
    assert (model(x) - truth).norm() < (eager - truth).norm()


def test_a_hook_on_half_of_a_split_mlp_still_fires(fuse_checked):
    model, widths = hugging_face("Bert", **TEXT), []
    half = model.encoder.layer[0].intermediate
    half.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[-1]))
    _, ran = fuse_checked(model, tokens())
    assert (ran, widths) == (["linear_act"], [24, 24])


def test_transformers_can_checkpoint_chunk_and_save_a_fused_model(fuse_checked, tmp_path):
    model = hugging_face("Bert", chunk_size_feed_forward=2, **TEXT)
    model.gradient_checkpointing_enable()
    _, ran = fuse_checked(model, torch.randint(10, (2, 4)))
    assert ran == ["mlp"] * 4
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.cpu().state_dict())


def test_the_report_groups_like_layers():
    model = timm.models.VisionTransformer(8, 4, embed_dim=16, depth=5, num_heads=2)
    model.blocks[2].mlp = layers.ConvMlp(16, 16)
    assert str(actfuse.fuse(model)).split("\n") == [
        "MLPs fused: 4, left: 1",
        "  fused blocks.*.mlp (4): mlp with gelu",
        "  left blocks.2.mlp: fc1 (Conv2d) is not a plain Linear",
    ]


def test_the_examples_in_the_docs_run():
    page = (Path(__file__).parents[2] / "docs/fuse.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert "".join(f"# {line}\n" for line in str(names["report"]).split("\n")) in page
