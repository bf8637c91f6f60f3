"""Batches on the device, from a split that is stored there or streamed from its memory map."""

from collections.abc import Iterator

import torch
from torch import Tensor

from actfuse_training.data.dataset import Split

# Of the GPU's total memory. Going by free memory, ranks or a resumed run could decide differently.
RESIDENT_FRACTION = 0.25


class BatchSource:
    """Hands out uint8 images and their labels by index.

    A split stays on the device if it fits, unless `resident` says otherwise.
    """

    def __init__(self, split: Split, device: torch.device | str, *, resident: bool | None = None):
        self.device = torch.device(device)
        self.resident = self._fits(split) if resident is None else resident
        location = self.device if self.resident else torch.device("cpu")
        self.images, self.labels = split.images.to(location), split.labels.to(location)

    def _fits(self, split: Split) -> bool:
        if self.device.type != "cuda":
            return True  # a memory map is already where a CPU needs it
        total = torch.cuda.get_device_properties(self.device).total_memory
        return split.images.nbytes <= RESIDENT_FRACTION * total

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The images and labels at `indices`.

        Resident, with indices on the device, this is a gather that a CUDA graph can capture.
        Streaming belongs outside the graph, and with indices on the CPU it never waits for the GPU.
        """
        indices = indices.to(self.images.device)
        return self._take(self.images, indices), self._take(self.labels, indices)

    def _take(self, table: Tensor, indices: Tensor) -> Tensor:
        if self.resident:
            return table.index_select(0, indices)
        # PyTorch reuses a pinned block only once the copy from it has run, so the host can gather
        # the next batches while the GPU is busy.
        shape = (len(indices), *table.shape[1:])
        staging = torch.empty(shape, dtype=table.dtype, pin_memory=self.device.type == "cuda")
        torch.index_select(table, 0, indices, out=staging)
        return staging.to(self.device, non_blocking=True)

    def in_order(
        self, batch_size: int, rank: int = 0, world_size: int = 1
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's part of the split. Over all ranks, every image comes exactly once."""
        first, end = (len(self) * r // world_size for r in (rank, rank + 1))
        for start in range(first, end, batch_size):
            stop = min(start + batch_size, end)
            yield self.batch(torch.arange(start, stop, device=self.images.device))
