"""The processes of a run: one, or those that torchrun started."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from actfuse_training.devices import choose_device

T = TypeVar("T")


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_first_rank() -> bool:
    """Works before the process group exists."""
    return launched_ranks() == 1 or int(os.environ.get("RANK", 0)) == 0


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. With one rank, the collectives do nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device_name: str | None = None) -> "World":
        device = choose_device(device_name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if launched_ranks() > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
        if dist.is_initialized():
            return cls(device, dist.get_rank(), dist.get_world_size())
        return cls(device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def mean_(self, tensor: Tensor) -> Tensor:
        return self.sum_(tensor).div_(self.size) if self.size > 1 else tensor

    def broadcast_(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def largest(self, value: int) -> int:
        if self.size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0. Every rank gets its result or its error, so none is left
        waiting, and only rank 0 needs access to the run folder."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except (ValueError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def local_rows(self, batch_size: int) -> slice:
        """This rank's rows of the global batch."""
        # Mixup and CutMix pair neighbouring images, so each rank needs an even number.
        if self.size > 1 and batch_size % (2 * self.size):
            raise ValueError(
                f"--batch-size is {batch_size}, but {self.size} ranks need a multiple of "
                f"{2 * self.size}"
            )
        rows = batch_size // self.size
        return slice(self.rank * rows, (self.rank + 1) * rows)
