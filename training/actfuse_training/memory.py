"""The peak GPU memory of a run's training steps, whatever ran earlier in the process."""

import contextlib
import gc
from collections.abc import Iterator

import torch


class PeakMemory:
    """Create it before the run's tensors.

    Memory that was allocated before then is subtracted from the peak, and so is whatever an
    `excluded` block leaves allocated. That covers cuBLAS's workspaces: torch keeps one for each
    stream and thread, so their number depends on which runs came earlier.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device if device.type == "cuda" else None
        self._peak = self._baseline = 0
        if self._device is not None:
            gc.collect()  # or an earlier run's tensors could be freed during this one
            self._baseline = torch.cuda.memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)

    def read(self) -> int | None:
        """In bytes; None on the CPU."""
        if self._device is None:
            return None
        self._peak = max(self._peak, torch.cuda.max_memory_allocated(self._device) - self._baseline)
        return self._peak

    @contextlib.contextmanager
    def excluded(self) -> Iterator[None]:
        """For work that is not a training step: warm-up, tuning, evaluation and probing."""
        if self._device is None:
            yield
            return
        self.read()
        before = torch.cuda.memory_allocated(self._device)
        try:
            yield
        finally:
            self._baseline += torch.cuda.memory_allocated(self._device) - before
            torch.cuda.reset_peak_memory_stats(self._device)
