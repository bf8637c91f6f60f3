"""The learning rate and the other schedules, computed in advance for every step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from actfuse_training.config import MAX_STEPS, RunConfig
from actfuse_training.overrides import read


@dataclass(frozen=True)
class Plan:
    """The length of a run."""

    batch_size: int
    steps_per_epoch: int
    steps: int

    @classmethod
    def of(cls, config: RunConfig, train_images: int) -> "Plan":
        config = config.with_preset()
        batch_size, epochs = config.batch_size, config.epochs
        assert batch_size and epochs
        per_epoch = max(1, train_images * config.recipe.passes // batch_size)
        steps = epochs * per_epoch
        steps = min(steps, config.max_steps or steps)
        if steps > MAX_STEPS:
            raise ValueError(f"the run has {steps:,} steps, and the limit is {MAX_STEPS:,}")
        plan = cls(batch_size, per_epoch, steps)
        if plan.span(config, "warmup_epochs") >= steps:
            raise ValueError(
                f"--set warmup_epochs is {config.recipe.warmup:g}, "
                f"but the whole run has {steps / per_epoch:.3g} epochs"
            )
        return plan

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    def span(self, config: RunConfig, key: str) -> float:
        """The steps in one of the recipe's lengths. The preset's own shrink with a shorter run."""
        recipe, steps = config.recipe, float(self.steps_per_epoch)
        if key not in config.overrides:
            steps = min(steps, self.steps / recipe.epochs)
        return read(key, recipe) * steps


def _cosine(start: float, end: float, progress: Tensor) -> Tensor:
    return end + (start - end) * (1 + torch.cos(math.pi * progress)) / 2


def _linear(start: float, end: float, progress: Tensor) -> Tensor:
    return start + (end - start) * progress.clamp(max=1)


def schedules(config: RunConfig, plan: Plan) -> dict[str, Tensor]:
    """Each schedule's value at every step, in float32."""
    recipe = config.recipe
    step = torch.arange(plan.steps, dtype=torch.float64)
    peak = config.peak_lr
    warmup = int(plan.span(config, "warmup_epochs"))
    cycle = ((step - warmup) * (config.restarts + 1) / (plan.steps - warmup)) % 1
    table = {
        "lr": torch.where(
            step < warmup,
            _linear(min(recipe.start_lr, peak), peak, step / max(warmup, 1)),
            _cosine(peak, min(recipe.final_lr, peak), cycle),
        ),
        "weight_decay": _cosine(*recipe.weight_decay, step / plan.steps),
    }
    if config.phase == "pretrain":
        teacher_warmup = plan.span(config, "teacher_warmup_epochs")
        warmed = step / teacher_warmup if teacher_warmup else torch.ones_like(step)
        table["teacher_temperature"] = _linear(*recipe.teacher_temperature, warmed)
        table["momentum"] = _cosine(recipe.momentum, 1.0, step / plan.steps)
        table["frozen"] = step < plan.span(config, "freeze_epochs")
    return {name: values.float() for name, values in table.items()}
