import errno
import json
import os

import pytest
import safetensors.torch
import torch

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
