"""The training step that the benchmarks time. Run as a program, it takes one step and exits."""

import os
import sys
from typing import Any

import torch

from actfuse_models.attention import use_fused_attention
from actfuse_training.config import Arch, Phase, RunConfig
from actfuse_training.data import Dataset, Split
from actfuse_training.step import TrainingStep


def noise(rehearsal: bool) -> Dataset:
    """Random images in CIFAR-10's shape and number: speed does not depend on what they show."""
    count, size = (16, 16) if rehearsal else (50_000, 32)
    images = torch.randint(256, (count, 3, size, size), dtype=torch.uint8)
    split = Split(images, torch.randint(10, (count,)))
    return Dataset(
        *("noise", tuple("0123456789"), split, None, split),
        mean=(0.5,) * 3,
        std=(0.29,) * 3,
        fingerprint="noise",
        style="cifar",
    )


def build(
    phase: Phase, arch: Arch, data: Dataset, rehearsal: bool, *, attention: bool = True
) -> TrainingStep:
    """What `--fused-act` runs by default. Without `attention`, only the MLPs are fused."""
    config = RunConfig(phase=phase, arch=arch, fused_act=True, preset="paper", device="cuda:0")
    if rehearsal:
        depth = 2 if arch == "swin" else 1
        config = config.replace(preset="tiny", device="cpu", batch_size=2, depth=depth)
    step = TrainingStep(config, data)
    for model in (step.objective.model, step.objective.output_model):
        use_fused_attention(model, attention)
    return step


def require_healthy(step: TrainingStep) -> None:
    """Waits for the steps so far."""
    if step.backend == "eager":
        raise RuntimeError("none of actfuse's kernels ran in the training step")
    if step.read()["diverged"].any():
        raise RuntimeError("the training step's loss or gradients are not finite")


if __name__ == "__main__":
    words: list[Any] = sys.argv[1:]
    rehearsed = words[2:] == ["--rehearse"]
    first = build(words[0], words[1], noise(rehearsed), rehearsed)
    first()
    require_healthy(first)
    os._exit(0)  # shutting the compilers down is no part of starting
