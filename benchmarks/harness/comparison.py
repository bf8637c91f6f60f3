"""Checks several ways to compute one differentiable function, then times them side by side."""

import contextlib
import statistics
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actfuse.accuracy import allowed_sum_error, relative_error
from actfuse.kernels.launch import record_launches
from harness.machine import Gpu, Timed, Work
from harness.results import Failure, Key, Row, tells_of_no_memory, timed_row

PASSES = ("fwd", "bwd", "fwd_bwd")
MAX_INPUT_SETS = 64
GROSS_ERROR = 0.1


class Inputs(NamedTuple):
    argument: Any  # what an implementation is called with
    leaves: list[Tensor]  # x, then the parameters: all that takes a gradient
    dy: Tensor


class Impl(NamedTuple):
    call: Callable[[Any], Tensor]
    fused: bool = False  # then it must be seen to launch our kernels
    forward_only: bool = False
    context: Callable[[], AbstractContextManager] = contextlib.nullcontext
    plan: Callable[[Any], str] = lambda argument: ""


def forward(call: Callable[[Any], Tensor], sets: Sequence[Inputs]) -> list[Tensor]:
    # All outputs are kept to the end: one reused buffer would never leave the L2 cache.
    with torch.no_grad():
        return [call(inputs.argument) for inputs in sets]


def _gradients(y: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
    return torch.autograd.grad(y, inputs.leaves, inputs.dy.to(y.dtype))


def forward_backward(call: Callable[[Any], Tensor], sets: Sequence[Inputs]) -> list[Tensor]:
    results = []
    for inputs in sets:
        y = call(inputs.argument)
        results += [y.detach(), *_gradients(y, inputs)]
    return results


def kept_bytes(call: Callable[[Any], Tensor], inputs: Inputs) -> float:
    """What autograd holds between the passes for each row of x, without the parameters."""
    saved = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()  # a saved output would otherwise keep its own graph alive

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        call(inputs.argument)
    x, *parameters = inputs.leaves
    for parameter in parameters:
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(saved.values()) / x.shape[:-1].numel()


def _replay(capture: Callable[[Work], Work], pass_: str, impl: Impl, sets: list[Inputs]) -> Timed:
    call, timed = impl.call, partial(Timed, calls=len(sets), context=impl.context)
    if pass_ != "bwd":
        return timed(capture(partial(forward if pass_ == "fwd" else forward_backward, call, sets)))
    # A backward pass may overwrite what was saved for it, so each replay gets a forward of its own.
    outputs: list[Tensor] = []

    def backward() -> list[tuple[Tensor, ...]]:
        return [_gradients(outputs.pop(0), inputs) for inputs in sets]

    before = capture(lambda: outputs.extend(call(inputs.argument) for inputs in sets))
    return timed(capture(backward), before=before)


@dataclass
class Comparison:
    key: Key
    draw: Callable[[], Inputs]
    truth: Callable[[Inputs], list[Tensor]]  # as `forward_backward`, in a wider type
    impls: dict[str, Impl]  # the first one's error sets the bound for all
    work: dict[str, dict[str, int]]  # by pass to be timed: its fewest `bytes` and `flops`
    dtype: torch.dtype
    counts_kept: tuple[str, ...] = ()  # impls whose saved bytes are counted
    wall_clock: bool = False

    def run(self, machine: Gpu) -> None:
        inputs = self.draw()
        for name in list(self.impls):  # compiles, which other workers need not wait for
            with self._dropped_on_failure(name, machine):
                self._results(name, inputs)
            machine.free_memory()
        with machine.alone():
            columns = self._check(inputs, machine)
            read = sum(leaf.nbytes for leaf in inputs.leaves)
            count = min(MAX_INPUT_SETS, 1 + 2 * machine.l2_bytes // read)
            sets = [inputs, *(self.draw() for _ in range(count - 1))]
            rows = [row for p in self.work for row in self._time(p, sets, columns, machine)]
            machine.free_memory()
        machine.emit(rows)

    @contextlib.contextmanager
    def _dropped_on_failure(self, name: str, machine: Gpu) -> Iterator[None]:
        try:
            with self.impls[name].context():
                yield
        except Exception:
            trace = traceback.format_exc()
            if tells_of_no_memory(trace) or name == next(iter(self.impls)):
                raise
            machine.emit(Failure(f"{name}: {trace}"))
            del self.impls[name]

    def _results(self, name: str, inputs: Inputs) -> list[Tensor]:
        """The output without autograd, then the output and the gradients with it."""
        impl = self.impls[name]
        with record_launches() as launches:
            results = forward(impl.call, [inputs])
            if not impl.forward_only:
                results += forward_backward(impl.call, [inputs])
        if impl.fused and not launches:
            raise RuntimeError("none of actfuse's kernels ran")
        return results

    def _check(self, inputs: Inputs, machine: Gpu) -> dict[str, dict[str, Any]]:
        """Drops each implementation whose results are wrong. Returns the others' CSV columns."""
        truths = self.truth(inputs)
        truths, bounds = [truths[0], *truths], [GROSS_ERROR] * (1 + len(truths))
        columns: dict[str, dict[str, Any]] = {}
        for name, impl in list(self.impls.items()):
            with self._dropped_on_failure(name, machine):
                errors = list(map(partial(_error, inputs), self._results(name, inputs), truths))
                for index, (error, bound) in enumerate(zip(errors, bounds, strict=False)):
                    if not error <= bound:
                        what = "the output" if index < 2 else f"gradient {index - 2}"
                        raise RuntimeError(f"wrong result: {what} is off by {error:.2g}")
                if not columns:
                    bounds = [self._bound(*pair) for pair in zip(errors, truths, strict=True)]
                columns[name] = {"error": max(errors), "plan": impl.plan(inputs.argument)}
                if name in self.counts_kept:
                    columns[name]["kept_bytes"] = kept_bytes(impl.call, inputs)
        return columns

    def _bound(self, eager_error: float, truth: Tensor) -> float:
        """A rounding wider than the tests' bound, which a peer need not meet."""
        if truth.numel() == 1:
            return GROSS_ERROR
        return allowed_sum_error(eager_error) + torch.finfo(self.dtype).eps

    def _time(
        self, pass_: str, sets: list[Inputs], columns: dict[str, dict[str, Any]], machine: Gpu
    ) -> Iterator[Row]:
        capture, replays, calls = machine.capturer(), {}, {}
        for name, impl in self.impls.items():
            if pass_ == "fwd" or not impl.forward_only:
                with impl.context():
                    replays[name] = _replay(capture, pass_, impl, sets)
                if self.wall_clock and pass_ != "bwd":
                    run = forward if pass_ == "fwd" else forward_backward
                    some = sets[:16]
                    work = partial(run, impl.call, some)
                    calls[name] = Timed(work, len(some), context=impl.context)
        walls = machine.wall_times(calls, seconds=0.004) if calls else {}
        for name, times in machine.device_times(replays).items():
            wall = statistics.median(walls[name]) if walls else None
            extra = self.work[pass_] | columns[name]
            yield timed_row(self.key, pass_, name, times, wall_us=wall, **extra)


def _error(inputs: Inputs, found: Tensor, truth: Tensor) -> float:
    """Relative. A scalar's terms can cancel by chance, so it counts as no less than is usual."""
    if truth.numel() == 1:
        usual = 0.1 * inputs.dy.numel() ** 0.5
        return ((found - truth).abs() / truth.abs().clamp(min=usual)).item()
    return relative_error(found, truth)
