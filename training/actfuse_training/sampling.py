"""Which images and random numbers a step gets: a function of the seed and the step alone.

So a checkpoint needs no generator state, and any number of ranks sees the same global batch.
"""

import numpy as np
import torch
from torch import Tensor

from actfuse_training.config import RunConfig
from actfuse_training.schedules import Plan

REPEATS = 3
_STREAMS = ("weights", "order", "draws")


def stream_seed(config: RunConfig, stream: str, index: int = 0) -> int:
    """Independent seeds for each use, phase and step, whatever the activation and backend."""
    key = (_STREAMS.index(stream), int(config.phase == "finetune"), index)
    return int(np.random.SeedSequence(config.seed, spawn_key=key).generate_state(1, np.uint64)[0])


def epoch_order(config: RunConfig, plan: Plan, images: int, epoch: int) -> Tensor:
    """(steps, batch) indices: repeated shuffles, so that even a small set fills a batch."""
    generator = torch.Generator().manual_seed(stream_seed(config, "order", epoch))
    repeats = REPEATS if config.repeats_in_batch else 1
    distinct = -(-plan.batch_size // repeats)
    needed = plan.steps_per_epoch * distinct
    shuffles = [torch.randperm(images, generator=generator) for _ in range(-(-needed // images))]
    order = torch.cat(shuffles)[:needed].view(-1, distinct)
    # Repeats are kept apart, because Mixup and CutMix pair neighbouring images.
    return order.repeat(1, repeats)[:, : plan.batch_size]
