import dataclasses
import functools

import pytest
import torch
import triton.language as tl

import actfuse
from actfuse import activations
from actfuse.kernels.launch import device_function
from actfuse_training.cli import main
from actfuse_training.gradient_check import check_gradients
from actfuse_training.run_folder import read_result


@pytest.fixture
def compare(quick_options, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(actfuse, "list_activations", lambda: ["relu"])  # and the run's own
    options = [*quick_options, "--device", device.type, "--max-steps", "2", "--depth", "1"]
    return lambda *more: main(["compare", *options, *more])


def test_compare_passes_and_can_be_repeated(compare, device, tmp_path, capsys):
    assert compare() == 0
    shown = capsys.readouterr().out
    for expected in ("relu", "gelu", "DINO fp32", "test accuracy", "largest loss difference"):
        assert expected in shown
    assert ("peak memory" in shown) == (device.type == "cuda")
    for phase in ("pretrain", "."):
        fused, eager = (
            read_result(tmp_path / "runs/compare" / s / phase) for s in ("fused", "eager")
        )
        assert (fused["backend"], eager["backend"]) == (actfuse.backend(device), "eager")
        assert not fused["compiled"] and not eager["compiled"]
        close = 1e-5 if device.type == "cpu" else 2e-2
        assert fused["train_loss"] == pytest.approx(eager["train_loss"], rel=close)

    first = read_result(tmp_path / "runs/compare/fused")
    assert compare("--out", "runs/compare") == 2
    assert compare("--pretrain-epochs", "0") == 0
    assert read_result(tmp_path / "runs/compare/fused") == first
    assert read_result(tmp_path / "runs/compare-2/fused")["steps"] == 2


GELU = activations.get_activation("gelu").kernel


@device_function
def doubled_derivative(z, a, PRECISE: tl.constexpr):
    value, slope, by_a = GELU(z, a, PRECISE)
    return value, slope * 2.0, by_a


@pytest.mark.parametrize(
    "kernel",
    [activations.get_activation("tanh").kernel, doubled_derivative],
    ids=["tanh", "doubled"],
)
def test_a_wrong_kernel_fails_both_checks(kernel, compare, monkeypatch, capsys):
    wrong = dataclasses.replace(activations.get_activation("gelu"), name="wrong", kernel=kernel)
    monkeypatch.setitem(activations.builtin.BUILT_IN, "wrong", wrong)
    assert compare("--act", "wrong", "--arch", "cait") == 1
    verdict = capsys.readouterr().out.splitlines()[-1]
    for culprit in ("the activation wrong", "DINO fp32 gradients", "Fine-tuning fp32 gradients"):
        assert culprit in verdict


def test_layer_scale_does_not_hide_a_wrong_kernel(quick, few_digits, device, monkeypatch):
    config = quick.replace(arch="cait", preset="paper", depth=1, batch_size=2, device=device.type)
    check = functools.partial(check_gradients, config, few_digits, "fp32")
    assert check().passed
    residual = actfuse.FusedMlp.residual

    def slightly_off(mlp, x, norm, scale, keep):
        """No MLP's own gradient changes; what passes through it to its input is 1% too large."""
        through = x + 0.01 * (x - x.detach())
        return residual(mlp, through, norm, scale, keep) + (x - through)

    monkeypatch.setattr(actfuse.FusedMlp, "residual", slightly_off)
    assert not check().passed


@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
def test_gradients_pass_in_16_bits(arch, quick, few_digits, device):
    config = quick.replace(arch=arch, act="prelu", batch_size=4, device=device.type)
    precisions = ["fp16", "bf16"] if device == torch.device("cuda") else ["fp16"]
    for precision in precisions:
        check = check_gradients(config, few_digits, precision)
        assert check.passed and check.error > 0, check
