"""How work is timed: on a GPU, or in a rehearsal that runs the same steps and times nothing."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from actfuse.dispatch.devices import device_name
from harness.results import REHEARSAL

Work = Callable[[], object]
Times = dict[str, list[float]]  # microseconds for one call, by implementation


class Timed(NamedTuple):
    run: Work
    calls: int = 1  # that one `run` makes
    before: Work | None = None  # untimed
    context: Callable[[], AbstractContextManager] = contextlib.nullcontext


def _in_turns(names: list[str], rounds: int) -> Iterator[str]:
    """Each round starts with another implementation, so that none always meets a cool chip."""
    for turn in range(rounds):
        yield from names[turn % len(names) :] + names[: turn % len(names)]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Gpu:
    """`emit` takes a case's reports. Inside `alone()`, nothing else of ours uses the machine."""

    rehearsal = False

    def __init__(
        self,
        emit: Callable[[object], None],
        alone: Callable[[], AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        self.emit, self.alone = emit, alone

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0)

    @property
    def name(self) -> str:
        return device_name(self.device)

    @property
    def l2_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.device).L2_cache_size

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def stream(self) -> AbstractContextManager:
        """For a whole case. Capture needs a side stream, and both autograd and cuBLAS's workspace
        stay with the stream on which they were warmed up."""
        return torch.cuda.stream(_side_stream(self.device))

    def compile(self, function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
        return torch.compile(function, mode=mode, fullgraph=True, dynamic=False)

    def capturer(self) -> Callable[[Work], Work]:
        """A function that turns warm work into a graph's replay. Its graphs share their memory."""
        pool = torch.cuda.graph_pool_handle()

        def capture(work: Work) -> Work:
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                work()
            return graph.replay

        return capture

    def device_times(self, works: Mapping[str, Timed], seconds: float = 0.1) -> Times:
        """Times by CUDA events, with all work queued ahead so that the GPU never waits."""
        self._by_events(works, 1)  # a graph's first replay uploads it
        first = self._by_events(works, 1)
        one_round = sum(first[name][0] * work.calls for name, work in works.items()) / 1e6
        return self._by_events(works, max(7, min(31, int(seconds / one_round))))

    def _by_events(self, works: Mapping[str, Timed], rounds: int) -> Times:
        marks = []
        for name in _in_turns(list(works), rounds):
            work = works[name]
            if work.before is not None:
                work.before()
            start = self._mark()
            work.run()
            marks.append((name, start, self._mark()))
        self.synchronize()
        times: Times = {name: [] for name in works}
        for name, start, end in marks:
            times[name].append(1e3 * start.elapsed_time(end) / works[name].calls)
        return times

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wall_times(self, works: Mapping[str, Timed], seconds: float, rounds: int = 7) -> Times:
        """Times by the host's clock. A sample repeats `run` for about `seconds`, and waits."""
        repeats = {}
        for name, work in works.items():
            self._on_wall(work, 1)
            repeats[name] = math.ceil(1e6 * seconds / (self._on_wall(work, 1) * work.calls))
        times: Times = {name: [] for name in works}
        for name in _in_turns(list(works), rounds):
            times[name].append(self._on_wall(works[name], repeats[name]))
        return times

    def _on_wall(self, work: Timed, repeats: int) -> float:
        with work.context():
            self.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                work.run()
            self.synchronize()
            return 1e6 * (time.perf_counter() - start) / (repeats * work.calls)

    def reading(self, microseconds: float) -> float:
        """A time that a case took by itself."""
        return microseconds


class Rehearsal(Gpu):
    """Runs everything once, on the CPU. Every time that it gives is 1."""

    rehearsal = True
    device = torch.device("cpu")
    name = REHEARSAL
    l2_bytes = 0

    def synchronize(self) -> None:
        pass

    def free_memory(self) -> None:
        pass

    def stream(self) -> AbstractContextManager:
        return contextlib.nullcontext()

    def compile(self, function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
        return torch.compile(function, backend="eager", fullgraph=True, dynamic=False)

    def capturer(self) -> Callable[[Work], Work]:
        return lambda work: work

    def device_times(self, works: Mapping[str, Timed], seconds: float = 0) -> Times:
        for work in works.values():
            with work.context():
                for step in filter(None, (work.before, work.run)):
                    step()
        return {name: [1.0] for name in works}

    def wall_times(self, works: Mapping[str, Timed], seconds: float, rounds: int = 1) -> Times:
        return self.device_times(works)

    def reading(self, microseconds: float) -> float:
        return 1.0
