import errno
import json
import os

import pytest
import safetensors.torch
import torch
from torch import nn

import actfuse
from actfuse_models import SavedModel, create_model, load_model, save_model, storage


def tiny(arch="vit", **options):
    return create_model(arch, preset="tiny", img_size=8, **options)


@pytest.fixture
def path(tmp_path):
    save_model(tiny(act="prelu"), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    tensors, header = storage.load_tensors(path)
    storage.save_tensors(path, change(tensors), header)


@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
@pytest.mark.parametrize("fused", [False, True])
def test_weights_move_between_fused_and_eager(arch, fused, tmp_path):
    model = tiny(arch, act="swish_beta", fused=fused, depth=3, num_classes=7).eval()
    save_model(model, tmp_path / "model.safetensors")
    loaded, images = load_model(tmp_path, fused=not fused), torch.randn(2, 3, 8, 8)
    assert loaded.spec == model.spec
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == (
        model.state_dict().keys()
    )
    torch.testing.assert_close(loaded(images), model(images))


def test_a_defined_activation_is_saved_as_its_formula(tmp_path):
    actfuse.define_activation("saved_serf", "x * erf(softplus(x))")
    model, images = tiny(act="saved_serf").eval(), torch.randn(2, 3, 8, 8)
    save_model(model, tmp_path / "model.safetensors")
    assert b"saved_serf" not in (tmp_path / "model.safetensors").read_bytes()
    assert torch.equal(load_model(tmp_path)(images), model(images))


def test_a_backbone_pairs_by_name_and_leaves_the_classifier(path):
    rewrite(path, lambda tensors: dict(reversed(tensors.items())))
    saved, model = SavedModel.read(path), tiny(act="prelu", num_classes=3)
    head = model.head.weight.clone()
    saved.copy_backbone(model)
    for name, weight in model.state_dict().items():
        assert name.startswith("head.") or torch.equal(weight, saved.tensors[name])
    assert torch.equal(model.head.weight, head)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: {f"module.{k}": v for k, v in t.items()}, "cls_token is missing"),
        (lambda t: t | {"pos_embed": torch.zeros(1, 9, 64)}, r"pos_embed has shape \(1, 9, 64\)"),
        (lambda t: t | {"extra": torch.zeros(1)}, "extra is unexpected"),
    ],
)
def test_no_weight_is_dropped_for_its_shape_or_prefix(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        SavedModel.read(path).copy_backbone(tiny(act="prelu"))
    with pytest.raises(ValueError, match=message):
        load_model(path)


def test_another_activation_is_refused_unless_asked(path):
    saved, model = SavedModel.read(path), tiny(act="swish_beta")
    with pytest.raises(ValueError, match="'prelu', not 'swish_beta'"):
        saved.copy_backbone(model)
    saved.copy_backbone(model, allow_act_change=True)
    assert torch.equal(model.pos_embed, saved.tensors["pos_embed"])
    assert model.blocks[0].mlp.act.weight.item() == 1.0  # not PReLU's slope


def test_another_architecture_is_refused(path):
    with pytest.raises(ValueError, match="has arch vit, but this run has cait"):
        SavedModel.read(path).copy_backbone(tiny("cait", act="prelu"))


def test_other_heads_are_refused_though_the_weights_would_fit(path):
    saved = SavedModel.read(path)
    saved.copy_backbone(tiny(act="prelu", heads=4, drop_path=0.3))  # the preset's heads
    with pytest.raises(ValueError, match="has heads 4, but this run has 2"):
        saved.copy_backbone(tiny(act="prelu", heads=2))


def test_files_that_are_not_ours_are_refused_without_unpickling(path):
    weights, whole = tiny().state_dict(), path.read_bytes()
    torch.save(weights, path)
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        load_model(path)
    path.write_bytes(whole[:-10])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        load_model(path)
    safetensors.torch.save_file(weights, path)
    with pytest.raises(ValueError, match="records no architecture"):
        load_model(path)
    safetensors.torch.save_file(weights, path, {"actfuse": json.dumps({"version": 99})})
    with pytest.raises(ValueError, match="format version 99"):
        load_model(path)


def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.safetensors"):
        save_model(tiny(), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def every_activation(act):
    def change(model):
        for name, module in list(model.named_modules()):
            if name.endswith(".mlp"):
                module.act = actfuse.ActivationLayer(act)

    return change


def replace(name, module):
    return lambda model: model.set_submodule(name, module)


def set_attribute(name, attribute, value):
    return lambda model: setattr(model.get_submodule(name), attribute, value)


@pytest.mark.parametrize(
    "arch, change",
    [
        *[(arch, lambda model: model.reset_classifier(7)) for arch in ("vit", "cait", "swin")],
        ("swin", lambda model: model.reset_classifier(0)),
        ("vit", replace("head", nn.Linear(64, 7))),
        ("cait", every_activation("prelu")),
        ("swin", lambda model: model.set_grad_checkpointing()),
        ("vit", actfuse.fuse),
    ],
)
def test_a_changed_model_loads_as_it_was_saved(arch, change, path):
    model, images = tiny(arch, init="fan-in").eval(), torch.randn(2, 3, 8, 8)
    change(model)
    generator_state = torch.get_rng_state()
    save_model(model, path)
    assert torch.equal(torch.get_rng_state(), generator_state)
    torch.testing.assert_close(load_model(path)(images), model(images))


class ShiftedNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "change, message",
    [
        (replace("blocks.1.mlp.act", nn.Tanhshrink()), r"blocks\.1\.mlp\.act is .*Tanhshrink"),
        (replace("blocks.0.mlp.act", actfuse.ActivationLayer("relu")), "is relu, not gelu"),
        (replace("norm", ShiftedNorm(64, eps=1e-6)), "class of norm is .*ShiftedNorm"),
        (replace("head", nn.Sequential(nn.Linear(64, 3))), "class of head"),
        (replace("head", nn.Linear(64, 3, bias=False)), r"head\.bias is missing"),
        (set_attribute("norm", "eps", 0.1), r"eps of norm is 0\.1"),
        (set_attribute("norm", "forward", torch.sin), "forward method of norm is patched"),
        (lambda model: model.reset_classifier(10, "avg"), "global_pool of the model is avg"),
        (lambda model: model.blocks.append(nn.Tanh()), r"blocks\.2 was added"),
        (lambda model: model.blocks.pop(1), r"blocks\.1 was removed"),
    ],
)
def test_a_model_that_would_load_as_another_is_not_saved(change, message, fused, path):
    model, before = tiny(fused=fused), path.read_bytes()
    change(model)
    with pytest.raises(ValueError, match=message):
        save_model(model, path)
    assert path.read_bytes() == before


def test_notes_survive_loading_and_saving_while_they_hold(path):
    save_model(tiny(num_classes=2), path, classes=["cat", "dog"], mean=[0.5], author="a")
    save_model(load_model(path), path, author="b")
    assert SavedModel.read(path).notes == {"classes": ["cat", "dog"], "mean": [0.5], "author": "b"}
    for change in (lambda model: model.reset_classifier(2), replace("head", nn.Linear(64, 3))):
        change(model := load_model(path))
        save_model(model, path.with_name("other"))
        assert load_model(path.with_name("other")).notes == {"mean": [0.5], "author": "b"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:-100] + bytes(100),
        lambda whole: whole[:-50_000] + bytes([whole[-50_000] ^ 1]) + whole[-49_999:],
        lambda whole: whole.replace(b"prelu", b"relu2"),
    ],
)
def test_a_damaged_file_is_refused(damage, path):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="is damaged"):
        load_model(path)
