"""`--set`: every key changes what a step computes, and a run keeps its values."""

import dataclasses

import pytest
import torch

from actfuse_training import overrides
from actfuse_training.cli import main
from actfuse_training.config import RunConfig
from actfuse_training.data import Split, load_dataset
from actfuse_training.resolve import describe, preset_values, resolve
from actfuse_training.run_folder import read_config
from actfuse_training.schedules import Plan, schedules
from actfuse_training.step import TrainingStep

SMALL = RunConfig(preset="tiny", depth=2, batch_size=8, max_steps=3, augment="cifar", device="cpu")
ARCH = {"layer_scale": "cait", "window_size": "swin"}
VALUES = {"width": 32, "heads": 2, "patch_size": 2, "window_size": 2, "padding": 0, "clip": 0.001}
VALUES |= {"warmup_epochs": 0.4, "freeze_epochs": 0, "teacher_warmup_epochs": 0, "passes": 2}
VALUES |= {"mixup_p": 1, "cutmix_p": 1, "min_local_area": 0.45, "flip_p": 0, "jitter_p": 0.1}
# What a key needs in order to matter.
BESIDE = {
    "start_lr": {"warmup_epochs": 0.4},
    "teacher_warmup_epochs": {"teacher_temperature": 0.5},
    "window_size": {"patch_size": 2},
}


@pytest.fixture(scope="module")
def state_after(few_digits):
    states = {}
    colour = torch.randint(256, few_digits.train.images.shape, dtype=torch.uint8)
    data = dataclasses.replace(few_digits, train=Split(colour, few_digits.train.labels))

    def train(config):
        if config not in states:
            step = TrainingStep(config, data)
            for _ in range(2):
                step()
            # Not the metrics: they would show a learning rate that no weight had felt.
            tensors = step.objective.state().values()
            states[config] = torch.cat([tensor.flatten() for tensor in tensors])
        return states[config]

    return train


@pytest.mark.parametrize("name", [n for n in overrides.KEYS if not n.startswith("pretrain_")])
def test_each_key_changes_training(name, state_after):
    phase = "pretrain" if name in overrides.DINO_KEYS else "finetune"
    config = SMALL.replace(phase=phase, arch=ARCH.get(name, "vit"), overrides=BESIDE.get(name, {}))
    value = VALUES.get(name, {bool: True, int: 3, float: 0.6}[overrides.KEYS[name].kind])
    changed = config.replace(overrides={**config.overrides, name: 1e-3 if "_lr" in name else value})
    if name == "passes":
        assert Plan.of(changed, 48).steps_per_epoch == 12
    else:
        assert not torch.equal(state_after(changed), state_after(config))


@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
def test_a_key_at_the_preset_s_value_is_no_override(arch, either_phase, few_digits):
    def resolved(config):
        return resolve(config, few_digits, torch.device("cpu"))

    plain = resolved(either_phase.replace(arch=arch))
    assert resolved(plain.replace(overrides=preset_values(plain))) == plain


def test_given_values_reach_the_schedules_as_they_are():
    given = {"warmup_epochs": 5, "weight_decay": 0.2, "pretrain_weight_decay": 0.1}
    config = RunConfig(preset="paper", epochs=20, overrides=given | {"final_weight_decay": 0.3})
    tuning, dino = (schedules(c, Plan.of(c, 2560)) for c in (config, config.for_pretraining()))
    assert (tuning["lr"].argmax(), dino["lr"].argmax()) == (5 * 30, 3 * 10)
    assert tuning["weight_decay"][[0, -1]].tolist() == pytest.approx([0.2, 0.2])
    assert dino["weight_decay"][[0, -1]].tolist() == pytest.approx([0.1, 0.3], abs=1e-4)


def test_no_augmentation_leaves_the_images_as_they_are(quick, few_digits):
    step = TrainingStep(quick.replace(augment="none", preset="paper", depth=1), few_digits)
    images, labels, draws, _ = step._next_inputs()
    inputs, targets = step.objective.augment(images, labels, draws)
    assert torch.equal(inputs, step.normalise(images)) and torch.equal(
        targets, torch.eye(10)[labels]
    )
    assert describe(step.config) == "Fine-tuning: the paper preset at 8 px. Augmentation: none."


@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
def test_dino_takes_an_odd_grid_of_patches(arch):
    config = SMALL.replace(phase="pretrain", arch=arch, overrides={"patch_size": 4, "gated": True})
    step = TrainingStep(config, load_dataset("digits", img_size=12))
    step()
    assert step.objective.augment.local_size == 4 and step.read()["loss"].isfinite().all()


def test_a_run_keeps_its_values(quick_options, tmp_path, capsys):
    def finetune(*words):
        return main(["finetune", *quick_options, "--max-steps=1", f"--out={tmp_path}", *words])

    assert finetune("--set", "mlp-ratio=3/2", "--set", "gated=TRUE", "--set", "clip=3") == 0
    assert (
        "at 8 px, mlp_ratio=1.5, gated=true. Augmentation: digits (shift)"
        in capsys.readouterr().err
    )
    assert read_config(tmp_path).overrides == {"mlp_ratio": 1.5, "gated": True}
    assert finetune("--resume") == finetune("--resume", "--set", "gated=true") == 0
    assert main(["evaluate", str(tmp_path), "--device", "cpu"]) == 0
    assert finetune("--resume", "--set", "mlp_ratio=2") == 2
    assert "--set mlp_ratio was 1.5" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["pretrain", "finetune", "study"])
def test_the_help_lists_the_keys_that_the_command_takes(command, capsys):
    assert main([command, "--help"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()}
    keys = overrides.PHASE_KEYS.get(command, overrides.KEYS)
    assert listed & overrides.KEYS.keys() == {k for k in keys if not k.startswith("pretrain_")}
