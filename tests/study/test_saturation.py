import copy
import math

import pytest
import torch
from torch import nn

import actfuse
from actfuse import Saturation, measure_saturation
from actfuse_models import create_model, storage
from actfuse_training.config import RunConfig
from actfuse_training.monitor import Monitor
from actfuse_training.probe import Probe
from actfuse_training.run import run_phase
from actfuse_training.run_folder import CHECKPOINT, read_metrics

QUICK = RunConfig(preset="tiny", batch_size=16, epochs=2, device="cpu")


def squared(output):
    return output.square().mean()


@pytest.mark.parametrize(
    ("act", "slope"),
    [
        (nn.ReLU(inplace=True), lambda z: (z > 0).float()),
        (nn.Tanh(), lambda z: 1 - z.tanh() ** 2),
        (nn.PReLU(init=0.001), lambda z: torch.where(z > 0, 1, 0.001)),  # its value, not 0.25
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_figures_match_their_definitions(act, slope, fused):
    model, x = nn.Sequential(nn.Linear(16, 32), act, nn.Linear(32, 16)), 5 * torch.randn(3, 20, 16)
    with torch.no_grad():
        model[0].bias[:8] = -100
        z = model[0](x)
    gradients = torch.autograd.grad(squared(model(x)), list(model.parameters()))
    if fused:
        assert actfuse.fuse(model).fused

    (found,) = measure_saturation(model, x, squared)

    assert found.flat == pytest.approx(float((slope(z) < 0.01).float().mean()))
    assert found.dead == 8 / 32
    assert found.mean == pytest.approx(float(z.mean()))
    assert found.spread == pytest.approx(float(z.std(correction=0)))
    assert found.grad_norm == pytest.approx(math.hypot(*(g.norm() for g in gradients)), rel=1e-5)


def test_a_fused_mlp_module_and_every_form_of_input(device):
    mlp, x = actfuse.FusedMlp(16, 32, act="tanh").to(device), torch.randn(8, 16, device=device)
    spread = float(mlp.fc1(x).detach().std(correction=0))
    with torch.inference_mode():
        for inputs in (x, (x,), {"x": x}):
            (found,) = measure_saturation(mlp, inputs)
            assert (found.spread, found.grad_norm) == (pytest.approx(spread), None)
    with torch.no_grad():
        assert measure_saturation(mlp, x, squared)[0].grad_norm > 0
    assert measure_saturation(mlp.requires_grad_(False), x, squared)[0].grad_norm is None


@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
def test_fused_and_eager_models_agree_on_every_layer(arch):
    eager, x = create_model(arch, act="relu", preset="tiny", img_size=16), torch.randn(4, 3, 16, 16)
    fused = copy.deepcopy(eager)
    actfuse.fuse(fused)
    ours, theirs = (measure_saturation(model, x, squared) for model in (fused, eager))
    assert len(ours) == 2
    assert ours == theirs


def test_the_model_and_the_generator_stay_as_they_were():
    model = nn.Sequential(
        nn.BatchNorm1d(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Dropout().eval()
    )
    x = torch.randn(4, 8)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    measure_saturation(model, x, lambda y: (y * torch.rand(8)).sum())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [layer.training for layer in model] == [True, True, True, True, False]
    assert all(weight.grad is None for weight in model.parameters())
    assert not model[1]._forward_hooks


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="found no MLP in this Linear"):
        measure_saturation(nn.Linear(4, 4), torch.ones(2, 4))
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"one element, found \(2, 4\)"):
        measure_saturation(model, torch.ones(2, 4), lambda y: y)


@pytest.mark.parametrize(
    ("flat", "dead", "norm", "words"),
    [(0.97, 0.3, 1e-6, None), (0.95, 0.9, 1, "dead"), (0.995, 0, 1, "flat"), (0, 0, 0, "vanished")],
)
def test_what_counts_as_a_stalled_layer(flat, dead, norm, words):
    problem = Saturation("mlp", flat, dead, 0.0, 1.0, norm).problem
    assert problem is None if words is None else words in problem


@pytest.mark.parametrize("phase", ["pretrain", "finetune"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_probe_changes_no_bit_of_a_run(phase, where, few_digits, tmp_path, monkeypatch):
    config = QUICK.replace(phase=phase, act="prelu", device=where, fused_act=where == "cuda")
    run_phase(config, tmp_path / "probed", dataset=few_digits)
    monkeypatch.setattr(Probe, "__init__", lambda *arguments: None)
    monkeypatch.setattr(Probe, "measure", lambda *arguments: {})
    run_phase(config, tmp_path / "plain", dataset=few_digits)

    probed, plain = (
        storage.load_tensors(tmp_path / n / CHECKPOINT)[0] for n in ("probed", "plain")
    )
    torch.testing.assert_close(probed, plain, rtol=0, atol=0)
    for record in read_metrics(tmp_path / "probed"):
        assert [row["layer"] for row in record["saturation"]] == ["blocks.0.mlp", "blocks.1.mlp"]
        assert all(row["grad_norm"] > 0 and row["spread"] > 0 for row in record["saturation"])


def test_the_logged_gradient_norm_is_free_of_the_loss_scale(few_digits, tmp_path):
    norms = []
    for precision in ("fp32", "fp16"):
        config = QUICK.replace(precision=precision, max_steps=1, lr=1e-9)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("actfuse_training.step.INITIAL_LOSS_SCALE", 256.0)
            run_phase(config, tmp_path / precision, dataset=few_digits)
        norms.append(read_metrics(tmp_path / precision)[0]["saturation"][0]["grad_norm"])
    assert norms[1] == pytest.approx(norms[0], rel=0.02)


@pytest.mark.parametrize(("act", "warnings"), [("relu(x - 99)", 1), ("relu", 0)])
def test_a_run_warns_once_of_a_stalled_layer(act, warnings, few_digits, tmp_path):
    monitor, notes = Monitor(), []
    monitor.note, monitor.announce = notes.append, print
    run_phase(QUICK.replace(act=act, init="uniform"), tmp_path, dataset=few_digits, monitor=monitor)
    assert len(notes) == warnings
    for note in notes:
        assert note.startswith("blocks.0.mlp has stopped learning in epoch 1")
        assert "100% of its units are dead" in note and "--init fan-in" in note
