"""The recipe's arithmetic, against plain and slow statements of it."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from actfuse_training.config import RunConfig
from actfuse_training.distributed import World
from actfuse_training.objectives import dino_loss, sigmoid_error
from actfuse_training.optimizer import FlatAdamW
from actfuse_training.sampling import epoch_order
from actfuse_training.schedules import Plan, schedules
from actfuse_training.step import TrainingStep

PAPER = RunConfig(data="cifar10")


def table(config, images=50_000):
    return schedules(config, Plan.of(config, images))


def test_the_paper_s_dino_schedules():
    values = table(PAPER.for_pretraining())
    ends = {name: [float(v[0]), float(v[-1])] for name, v in values.items()}
    assert len(values["lr"]) == 39_000
    assert ends["lr"] == pytest.approx([0, 1e-6], abs=1e-9)
    assert values["lr"][30 * 195] == values["lr"].max() == pytest.approx(1e-4)
    assert ends["weight_decay"] == pytest.approx([0.04, 0.4])
    assert ends["momentum"] == pytest.approx([0.996, 1])
    quarter = (1 - math.cos(math.pi / 4)) / 2  # of a cosine schedule's change, a quarter of the way
    assert 1 - values["momentum"][9750] == pytest.approx(0.004 * (1 - quarter), rel=1e-3)
    assert values["weight_decay"][9750] == pytest.approx(0.04 + 0.36 * quarter)
    temperatures = values["teacher_temperature"][[0, 5 * 195, 10 * 195, -1]]
    assert temperatures.tolist() == pytest.approx([0.04, 0.055, 0.07, 0.07])
    assert values["frozen"][:195].all() and values["frozen"].sum() == 195
    assert table(PAPER.for_pretraining().replace(batch_size=512))["lr"].max() == pytest.approx(2e-4)


def test_the_paper_s_fine_tuning_schedules():
    lr = table(PAPER)["lr"]
    assert len(lr) == 58_500
    assert lr[[0, 5850, 5850 + 52_650 // 2, -1]].tolist() == pytest.approx(
        [1e-6, 1e-3, 5.005e-4, 1e-6], rel=1e-3
    )
    assert table(PAPER.replace(epochs=10))["lr"].argmax() == 585
    restarted = table(PAPER.replace(restarts=2))["lr"]
    assert (restarted.diff() > 9e-4).sum() == 2


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 10, 195])
@pytest.mark.parametrize("phase", ["pretrain", "finetune"])
def test_schedules_hold_on_short_runs(phase, steps):
    config = PAPER.replace(phase=phase, max_steps=steps)
    values = table(config)
    assert all(len(v) == steps and v.isfinite().all() for v in values.values())
    assert values["lr"].max() == pytest.approx(config.peak_lr)
    assert phase == "finetune" or values["frozen"].sum() == 1


def test_an_epoch_is_three_shuffled_passes():
    plan = Plan.of(PAPER, 512)
    first, second = (epoch_order(PAPER, plan, 512, epoch) for epoch in (0, 1))
    assert first.shape == (6, 256)
    assert (first.flatten().bincount() == 3).all()
    assert not torch.equal(first, second)
    repeated = epoch_order(PAPER.replace(repeats_in_batch=True), plan, 512, 0)
    assert len(repeated[0].unique()) == 86
    assert (repeated[:, ::2] != repeated[:, 1::2])[0].all()


def test_dino_loss_is_the_mean_over_18_pairs():
    student, teacher, centre = torch.rand(10, 4, 32), torch.rand(2, 4, 32), torch.rand(32)
    pairs = [
        F.cross_entropy(student[s] / 0.1, ((teacher[t] - centre) / 0.05).softmax(-1))
        for t in range(2)
        for s in range(10)
        if s != t
    ]
    loss = dino_loss(student, teacher, centre, torch.tensor(0.05))[0]
    assert len(pairs) == 18
    torch.testing.assert_close(loss, torch.stack(pairs).mean())
    half = dino_loss(student.half(), teacher.half(), centre, torch.tensor(0.04))[0]
    assert half.dtype == torch.float32 and half.isfinite()


def test_the_sigmoid_loss_is_least_at_its_targets():
    targets = torch.eye(3)
    assert sigmoid_error(torch.logit(0.01 + 0.98 * targets), targets) < 1e-10
    assert sigmoid_error(torch.zeros(3, 3), targets) == pytest.approx(3 * 0.49**2)


@pytest.mark.parametrize("clip_each", [False, True])
def test_the_flat_optimizer_is_adamw(clip_each, device):
    ours = torch.nn.Sequential(torch.nn.Linear(7, 30), torch.nn.Linear(30, 5, bias=False)).to(
        device
    )
    stock = copy.deepcopy(ours)
    flat = FlatAdamW(dict(ours.named_parameters()), clip=3.0, clip_each=clip_each, freezable=1)
    weight, bias, last = stock.parameters()
    adamw = torch.optim.AdamW([{"params": [weight, last]}, {"params": [bias], "weight_decay": 0}])
    for index in range(5):
        lr, decay, frozen = 0.01 * (index + 1), 0.1 * (index + 1), index < 2
        for p in (weight, bias, last):
            p.grad = torch.randn_like(p) * 0.15 * (index + 1)
        settings = {"lr": lr, "weight_decay": decay, "loss_scale": 8.0, "frozen": float(frozen)}
        settings = {name: torch.tensor(value, device=device) for name, value in settings.items()}
        gradients = [8 * p.grad for p in (weight, bias, last)]
        flat.step(gradients, World(device), **settings)
        gradients[1][0] = math.inf  # a step that overflows must leave no trace
        assert not flat.step(gradients, World(device), **settings).isfinite()

        for group in [[weight], [bias], [last]] if clip_each else [[weight, bias, last]]:
            torch.nn.utils.clip_grad_norm_(group, 3.0)
        if frozen:
            last.grad = None
        adamw.param_groups[0].update(lr=lr, weight_decay=decay)
        adamw.param_groups[1].update(lr=lr)
        adamw.step()
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_the_teacher_is_a_copy_that_follows_the_student(quick, few_digits):
    step = TrainingStep(quick.for_pretraining(), few_digits)
    dino = step.objective
    teacher, student = dino.teacher.state_dict(), dino.student.state_dict()
    torch.testing.assert_close(teacher, student, rtol=0, atol=0)
    assert not {t.data_ptr() for t in teacher.values()} & {t.data_ptr() for t in student.values()}
    assert dino.student.training and not any(m.training for m in dino.teacher.modules())
    assert dino.output_model is dino.teacher["backbone"]

    outputs = []
    dino.teacher_head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    values = schedules(step.config, step.plan)
    for index in range(4):
        before = {name: tensor.clone() for name, tensor in step.state().items()}
        step()
        momentum = values["momentum"][index]
        for name in teacher:
            expected = momentum * before[f"teacher.{name}"] + (1 - momentum) * student[name]
            torch.testing.assert_close(teacher[name], expected, rtol=1e-6, atol=1e-8)
        torch.testing.assert_close(dino.centre, 0.9 * before["centre"] + 0.1 * outputs[-1].mean(0))
        still = torch.equal(student["head.prototypes"], before["student.head.prototypes"])
        assert still == (index < 3)  # frozen in the first epoch


def test_a_set_smaller_than_a_batch_trains(either_phase, few_digits):
    three = dataclasses.replace(few_digits, train=few_digits.train.subset(3))
    step = TrainingStep(either_phase, three)
    before = step.objective.optimizer.weights.clone()
    step()
    step()
    assert step.plan.steps == 2 and step.read()["loss"].isfinite().all()
    assert not torch.equal(step.objective.optimizer.weights, before)
