"""Whole steps of the paper preset, against plain PyTorch with the recipe's numbers written out."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F

from actfuse_models import create_model
from actfuse_training.augment import FinetuneAugment, Normalise, get_style
from actfuse_training.step import TrainingStep

BATCH = 4


@pytest.fixture
def paper(quick):
    """`fan-in` gives gradients that are large enough to be clipped."""
    return quick.replace(preset="paper", augment="cifar", depth=2, batch_size=BATCH, init="fan-in")


def adamw(module):
    matrices, vectors = ([p for p in module.parameters() if (p.ndim > 1) == m] for m in (1, 0))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}])


def next_batch(step):
    """Images, labels, the augmentation's numbers, and drop path's multipliers by view."""
    images, labels, draws, drops = step._next_inputs()
    drops[...] = drops.round()  # so that half of the last block's branches are dropped
    keep_probs = torch.tensor([1.0, 1.0, 0.9, 0.9])
    keep = ((drops < keep_probs) / keep_probs).permute(2, 1, 0).reshape(2, 2, -1)
    step._next_inputs = lambda: [images, labels, draws, drops]
    return images, labels, draws, keep


def assert_same_update(step, loss, module, optimizer):
    step()
    assert step.read()["loss"][-1] == pytest.approx(loss.item(), rel=1e-5)
    assert step.read()["grad_norm"][-1] > 3
    state = step.state()
    for name, weight in module.named_parameters():
        for moment, expected in optimizer.state[weight].items():
            if moment != "step":
                error = (state[f"{moment}.{name}"] - expected.flatten()).norm()
                assert error <= 1e-3 * expected.norm(), (moment, name)


def test_a_fine_tuning_step(paper, few_digits):
    step = TrainingStep(paper, few_digits)
    model = copy.deepcopy(step.objective.model)
    optimizer = adamw(model)
    images, labels, draws, keep = next_batch(step)
    inputs, targets = step.objective.augment(images, labels, draws)
    log_probs = model.logits(inputs, keep).log_softmax(1)
    loss = -((0.9 * targets + 0.1 / 10) * log_probs).sum(1).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 3.0)
    optimizer.step()
    assert_same_update(step, loss, model, optimizer)


def test_a_dino_step(paper, few_digits):
    step = TrainingStep(paper.for_pretraining(), few_digits)
    dino = step.objective
    dino.centre.normal_(std=0.02)
    dino.teacher_head.prototypes.data.normal_()  # a teacher that differs from the student
    student, teacher = copy.deepcopy(dino.student), copy.deepcopy(dino.teacher)
    shapes = [tuple(p.shape) for p in student["head"].parameters() if p.ndim > 1]
    assert shapes == [(1024, 256), (512, 192), (512, 512), (256, 512)]

    images, _, draws, keep = next_batch(step)
    full, small = dino.augment(images, draws)
    views = [*full.split(BATCH), *small.split(BATCH)]
    outputs = [
        student["head"](student["backbone"].features(view, view_keep))
        for view, view_keep in zip(views, keep.split(BATCH, dim=-1), strict=True)
    ]
    targets = [teacher["head"](teacher["backbone"](view)) for view in views[:2]]
    loss = sum(
        F.cross_entropy(output / 0.1, ((target - dino.centre) / 0.04).softmax(1)) / 18
        for t, target in enumerate(targets)
        for s, output in enumerate(outputs)
        if s != t
    )
    loss.backward()
    student["head"].prototypes.grad = None  # frozen in the first epoch
    for weight in student.parameters():
        torch.nn.utils.clip_grad_norm_(weight, 3.0)
    (optimizer := adamw(student)).step()
    assert_same_update(step, loss, student, optimizer)


def test_the_schedules_reach_the_optimizer(paper, few_digits, monkeypatch):
    step, calls = TrainingStep(paper.replace(max_steps=20), few_digits), []
    monkeypatch.setattr(
        step.objective.optimizer,
        "step",
        lambda *_, **values: calls.append(values) or torch.ones(()),
    )
    for _ in range(3):
        step()
    assert [float(call["lr"]) for call in calls] == pytest.approx([1e-6, 5.005e-4, 1e-3])
    assert [float(call["weight_decay"]) for call in calls] == pytest.approx([0.04] * 3)


def test_each_step_and_seed_gets_its_own_batch_and_random_numbers(quick, few_digits):
    def inputs(config, done):
        step = TrainingStep(config, few_digits)
        step.done = done
        return step._next_inputs()

    first = inputs(quick, 0)
    for other in (inputs(quick, 1), inputs(quick, 3), inputs(quick.replace(seed=1), 0)):
        assert not any(map(torch.equal, first, other))
    assert all(map(torch.equal, first, inputs(quick.replace(act="relu"), 0)))
    weights = [TrainingStep(quick.replace(seed=s), few_digits).state() for s in (0, 1)]
    assert not torch.equal(*(state["model.pos_embed"] for state in weights))


def test_the_options_for_the_loss_inputs_and_weights_take_effect(quick, few_digits):
    config = quick.replace(loss="sigmoid", input_scale="raw", init="uniform", depth=1)
    step = TrainingStep(config, few_digits)
    assert step.objective.model.head.weight.max() > 0.9
    images, labels, draws, _ = step._next_inputs()
    inputs, targets = step.objective.augment(images, labels, draws)
    errors = step.objective.model(inputs).sigmoid() - (0.01 + 0.98 * targets)
    step()
    assert inputs.max() == 255
    assert step.read()["loss"][0] == pytest.approx(errors.square().sum(1).mean().item(), rel=1e-5)


@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
def test_stochastic_depth_reaches_a_tenth(arch):
    assert create_model(arch, depth=3).keep_probs[-1] == pytest.approx(0.9)


def test_the_paper_s_augmentation_erases_a_quarter_of_the_images(paper, few_digits):
    style = TrainingStep(paper, few_digits).objective.augment.style
    assert style == get_style("cifar")
    assert (style.policy, get_style("imagenet").policy) == ("cifar10", "imagenet")
    normalise = Normalise((0.3,) * 3, (1,) * 3, "raw")
    augment = FinetuneAugment(dataclasses.replace(style, cutmix_p=0, mixup_p=0), 32, normalise, 2)
    images = torch.zeros(1000, 3, 32, 32, dtype=torch.uint8)
    inputs, _ = augment(images, torch.zeros(1000), augment.draw(1000))
    erased = inputs[:, 0] == normalise.mean_colour[0]
    erased = erased[erased.any((1, 2))]
    heights, widths = erased.any(2).sum(1), erased.any(1).sum(1)
    assert len(erased) == pytest.approx(250, abs=50)
    assert (heights * widths).max() > 0.37 * 32**2
    assert (heights / widths).min() < 0.35 and (heights / widths).max() > 2.9
