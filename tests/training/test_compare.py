import dataclasses
import functools
import math

import pytest
import torch
import triton.language as tl

import actfuse
from actfuse import activations, layer_check
from actfuse.dispatch import passes
from actfuse.dispatch.examples import example_spec
from actfuse.kernels import attention
from actfuse.kernels.launch import device_function
from actfuse.layer_check import check_layers
from actfuse.spec import AttentionSpec
from actfuse_training import comparison
from actfuse_training.cli import main
from actfuse_training.comparison import Comparison, Side
from actfuse_training.gradient_check import check_gradients
from actfuse_training.run_folder import read_result


@pytest.fixture
def compare(quick_options, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(actfuse, "list_activations", lambda: ["relu"])  # and the run's own
    options = [device.type if option == "cpu" else option for option in quick_options]
    options += ["--max-steps", "2", "--depth", "1"]
    return lambda *more: main(["compare", *options, *more])


def test_compare_passes_and_can_be_repeated(compare, device, tmp_path, capsys):
    assert compare() == 0
    shown = capsys.readouterr().out
    for expected in ("relu", "gelu", "DINO fp32", "test accuracy", "first 2 steps"):
        assert expected in shown
    assert shown.index("gelu") < shown.index("relu") and "attention 5x4x16" in shown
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
def test_a_wrong_activation_fails_every_check(kernel, compare, monkeypatch, capsys):
    wrong = dataclasses.replace(activations.get_activation("gelu"), kernel=kernel, bf16_kernel=None)
    monkeypatch.setitem(activations.builtin.BUILT_IN, "gelu", wrong)
    assert compare("--arch", "cait") == 1
    verdict = capsys.readouterr().out.splitlines()[-1]
    for culprit in ("the activation gelu", "on plan", "DINO fp32 gr", "Fine-tuning fp32 gr"):
        assert culprit in verdict


def in_backward(change, path=None):
    """A backward pass that sees changed tensors, on one path or on all."""

    def backward(dy, saved, tensors, spec, step, grads, real=passes.backward):
        wrong = change(tensors) if path in (None, step.path) else tensors
        real(dy, saved, wrong, spec, step, grads)

    return backward


def doubled_bias_gradient(dy, saved, tensors, spec, step, grads, real=passes.backward):
    real(dy, saved, tensors, spec, step, grads)
    if step.path == "simple":
        grads.b1.mul_(2)


# Each is right at a model's initial values, or on the path that a run happens to take.
MUTANTS = {
    "norm weight ignored": in_backward(lambda t: t._replace(norm_weight=t.norm_weight**0)),
    "recomputed without b1": in_backward(lambda t: t._replace(b1=t.b1 * 0)),
    "LayerScale ignored": in_backward(lambda t: t._replace(scale=t.scale**0)),
    "epilogue ignores the norm's bias": in_backward(
        lambda t: t._replace(norm_bias=t.norm_bias * 0), "epilogue"
    ),
    "simple path doubles db1": doubled_bias_gradient,
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_wrong_backward_pass_is_caught(name, quick, device, monkeypatch):
    config = quick.replace(arch="cait", depth=1, batch_size=4, device=device.type)
    monkeypatch.setattr(passes, "backward", MUTANTS[name])
    models, layers = Comparison(config, pretrain_epochs=0).gradient_checks()
    assert not layers[-1].passed
    if device.type == "cpu":  # there a run takes the whole path
        assert models[0].passed == name.startswith(("epilogue", "simple"))


def test_wrong_attention_is_caught(device, monkeypatch):
    spec = AttentionSpec(16, 2, 32, torch.float16, torch.float32, bias_groups=4, trains_bias=True)
    assert check_layers([spec], device)[0].passed
    real = attention.backward
    monkeypatch.setattr(attention, "backward", lambda *a: (real(*a)[0], real(*a)[1] * 1.02))
    (check,) = check_layers([spec], device)
    assert (check.passed, check.result) == (False, "dbias")


def test_a_pre_activation_on_a_kink_may_take_either_slope(device, monkeypatch):
    spec = example_spec("mlp", "relu", 24, 40, torch.float32)
    real = layer_check.example_tensors

    def with_one_z_near_zero(*arguments):
        tensors = real(*arguments)
        tensors.b1[0] = 1e-6 - tensors.x[0, 0] @ tensors.w1[0]
        return tensors

    monkeypatch.setattr(layer_check, "example_tensors", with_one_z_near_zero)
    rounded_down = in_backward(lambda t: t._replace(b1=t.b1 - 3e-6))
    monkeypatch.setattr(passes, "backward", rounded_down)
    (check,) = check_layers([spec], device)
    assert check.passed and check.error > 1e-4


@pytest.mark.parametrize("setting", ["high", "medium"])
def test_reduced_fp32_precision_is_off_during_the_checks(setting, compare, monkeypatch):
    seen, real = set(), torch.nn.functional.linear

    def linear(*arguments):
        seen.add(torch.get_float32_matmul_precision())
        return real(*arguments)

    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    torch.set_float32_matmul_precision(setting)
    try:
        assert compare("--pretrain-epochs", "0") == 0
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, setting)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("losses", "status", "failed"),
    [
        ([[2.001] * 12, [1.1] * 12], "completed", []),
        ([[2.0] * 9 + [2.01] * 3, [1.0] * 12], "completed", ["first 10 steps"]),
        ([[2.0] * 12, [1.3] * 12], "completed", ["each epoch's mean"]),
        ([[2.0] * 3 + [math.nan]], "diverged", ["only fused diverged"]),
    ],
)
def test_losses_that_part_fail(losses, status, failed, quick, device):
    quick = quick.replace(device=device.type, precision="fp32")
    eager = Side({"finetune": {"status": "completed"}}, {"finetune": [[2.0] * 12, [1.0] * 12]})
    fused = Side({"finetune": {"status": status}}, {"finetune": losses})
    checks = Comparison(quick.replace(precision="fp32"), pretrain_epochs=0).loss_checks(
        fused, eager
    )
    assert [check.compared for check in checks if not check.passed] == failed


def test_a_loss_difference_fails_the_command(compare, monkeypatch, capsys):
    monkeypatch.setitem(comparison.EARLY_BOUNDS, "fp16", 0)
    assert compare("--pretrain-epochs", "0", "--precision", "fp16") == 1
    assert capsys.readouterr().out.endswith("are Fine-tuning loss (first 2 steps).\n")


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
