"""Times a layer's candidates on its GPU, after checking each against the simple path."""

import functools
import os
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from actfuse.dispatch import passes
from actfuse.dispatch.attention import example_inputs, sdpa
from actfuse.dispatch.candidates import Candidates
from actfuse.dispatch.examples import example_tensors
from actfuse.dispatch.plans import SIMPLE, SIMPLE_PLAN, Plan, Step
from actfuse.dispatch.saved import Saved
from actfuse.dispatch.weights import ready_weights
from actfuse.kernels import attention
from actfuse.kernels.config import cdiv
from actfuse.kernels.launch import Launch, dry_run
from actfuse.spec import AnySpec, AttentionSpec, Spec, Tensors

FEW_ROWS = 1024  # up to here a call takes the plan for few rows
MANY_ROWS = 16384  # what the other plan is timed on, unless the first call has many rows itself
_CALLS_PER_GRAPH = 4
_REPLAYS = 8

Work = Callable[[], list[Tensor]]  # runs one pass, and returns the results to check


def forward_work(tensors: Tensors, spec: Spec, step: Step) -> list[Tensor]:
    """A forward pass as in training."""
    save = Saved(z=step.makes_z, normalised=spec.norm_shrinks_x and not step.makes_z)
    return [passes.forward(tensors, spec, step, save)[0]]


def backward_work(
    dy: Tensor, saved: Saved, tensors: Tensors, spec: Spec, step: Step
) -> list[Tensor]:
    """A backward pass that computes every gradient."""
    trainable = zip(tensors._replace(keep=None), spec.dtypes, strict=True)
    grads = Tensors(*(t if t is None else torch.empty_like(t, dtype=d) for t, d in trainable))
    passes.backward(dy, saved, tensors, spec, step, grads)
    return [grad for grad in grads if grad is not None]


def _binary_key(launch: Launch) -> str:
    """The same for two launches of one search that share a binary."""

    def signature(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(signature, value))
        return value.dtype if isinstance(value, Tensor) else value

    return f"{launch.name} {[signature(value) for value in launch.arguments.values()]}"


def _compile_in_parallel(works: Iterable[Work], device: torch.device) -> None:
    """Not through `triton.AsyncCompileMode`, which keeps a failure for the rest of the process."""

    def compile_one(launch: Launch) -> None:
        # A kernel that fails here is compiled again when it runs, and its error is reported then.
        with suppress(Exception), torch.cuda.device(device):
            launch.compile()

    launches = {_binary_key(launch): launch for work in works for launch in dry_run(work)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, launches.values()))


def _time(work: Work) -> float:
    """Milliseconds on the GPU, by graph replay: launches from Python would hide the kernels."""
    graph, events = torch.cuda.CUDAGraph(), []
    graph.capture_begin(capture_error_mode="thread_local")  # a data loader may be pinning memory
    try:
        for _ in range(_CALLS_PER_GRAPH):
            work()
    finally:
        graph.capture_end()
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        events.append((start, end))
    torch.cuda.current_stream().synchronize()
    del graph
    torch.cuda.empty_cache()  # or each graph's memory would stay reserved
    return statistics.median(start.elapsed_time(end) for start, end in events) / _CALLS_PER_GRAPH


def _agrees(found: Tensor, expected: Tensor) -> bool:
    """False for a gross error, overall or in any row. Rounding stays far below these limits."""
    finite = expected.isfinite()
    error, size = (
        t.where(finite, 0).reshape(-1, t.shape[-1]).norm(dim=1, dtype=torch.float64)
        for t in (found.float() - expected.float(), expected)
    )
    if expected.numel() == 1:  # the terms of a single sum can cancel to any degree
        return bool(error.isfinite())
    typical = size.square().mean().sqrt()
    return bool(error.norm() <= 0.1 * size.norm() and (error <= 0.25 * (size + typical)).all())


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def time_steps(works: dict[Step, Work]) -> dict[Step, float]:
    """The time of each step that fits the GPU, is deterministic and agrees with the simple one."""
    expected, times = works[SIMPLE](), {}
    for step, work in works.items():
        try:
            first, second = work(), work()
            repeats = step == SIMPLE or all(map(_same_bits, first, second))  # SDPA need not
            if not (repeats and all(map(_agrees, first, expected))):
                raise RuntimeError("its results differ from the simple path's, or between calls")
        except OutOfResources:
            continue
        except torch.OutOfMemoryError:  # not the candidate's fault
            raise
        except (RuntimeError, triton.TritonError) as error:
            warnings.warn(f"actfuse will not use {step}: {error}", stacklevel=1)
            continue
        del first, second
        times[step] = _time(work)
    return times


def _fastest_plan(spec: Spec, device: torch.device, rows: int, steps: Candidates) -> Plan:
    generator = torch.Generator(device).manual_seed(0)  # leaves the global generator alone
    tensors = example_tensors(spec, (rows,), device, generator)
    tensors = ready_weights(tensors, spec, contiguous=True)  # casts cost each candidate the same
    dy, saved = passes.forward(tensors, spec, SIMPLE, Saved(True, spec.norm_shrinks_x))
    dy.normal_(std=0.1, generator=generator)

    def backward_works(saved: Saved) -> dict[Step, Work]:
        return {
            step: partial(backward_work, dy, saved, tensors, spec, step) for step in steps.backward
        }

    forwards: dict[Step, Work] = {
        step: partial(forward_work, tensors, spec, step) for step in steps.forward
    }
    # The key is whether forward saved z. If it did not, the layered paths must recompute it.
    saved_by = {True: Saved(z=saved.z), False: Saved(normalised=saved.normalised)}
    backwards = {step.makes_z: backward_works(saved_by[step.makes_z]) for step in forwards}
    _compile_in_parallel(
        [work for works in (forwards, *backwards.values()) for work in works.values()], device
    )
    backward_times = {has_z: time_steps(works) for has_z, works in backwards.items()}
    totals = {
        Plan(forward, backward): forward_time + backward_time
        for forward, forward_time in time_steps(forwards).items()
        for backward, backward_time in backward_times[forward.makes_z].items()
    }
    return min(totals, key=totals.__getitem__, default=SIMPLE_PLAN)


def attention_work(
    dout: Tensor, qkv: Tensor, bias: Tensor | None, spec: AttentionSpec, step: Step
) -> list[Tensor]:
    """Forward and backward. SDPA's backward needs its own forward, so the two are timed as one."""
    if step != SIMPLE:
        (config,) = step.configs
        out = attention.forward(qkv, bias, spec, config)
        grads = attention.backward(dout, qkv, bias, spec, config)
        return [out, *(grad for grad in grads if grad is not None)]
    leaves = [qkv.detach().requires_grad_()]
    if bias is not None and spec.trains_bias:
        leaves.append(bias := bias.detach().requires_grad_())
    # Autograd's own thread may be the very caller that is waiting for this search.
    with torch.autograd.set_multithreading_enabled(False):
        out = sdpa(leaves[0], bias, spec)
        return [out.detach(), *torch.autograd.grad(out, leaves, dout)]


def _fastest_attention_plan(
    spec: AttentionSpec, device: torch.device, rows: int, steps: Candidates
) -> Plan:
    generator = torch.Generator(device).manual_seed(0)
    batch = cdiv(rows, spec.tokens)
    spec = spec._replace(bias_groups=min(spec.bias_groups, batch))
    qkv, bias = example_inputs(spec, batch - batch % spec.bias_groups, device, generator)
    dout = torch.empty_like(qkv[..., : spec.width]).normal_(generator=generator)
    works: dict[Step, Work] = {
        step: partial(attention_work, dout, qkv, bias, spec, step) for step in steps.forward
    }
    _compile_in_parallel(works.values(), device)
    times = time_steps(works)
    fastest = min(times, key=times.__getitem__, default=SIMPLE)
    return Plan(fastest, fastest)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all searches. Its priority keeps it apart from those that callers capture on:
    cuBLAS has a workspace for each stream, and freeing a graph can free that workspace."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _alone_on(device: torch.device) -> Iterator[None]:
    """On a stream that can be captured, once the caller's queued work is done."""
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        torch.cuda.synchronize()
        yield
        torch.cuda.synchronize()


def is_capturing(device: torch.device) -> bool:
    """Nothing can be timed while a CUDA graph is being captured."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def fastest_plans(
    spec: AnySpec, device: torch.device, rows: int, steps: Candidates
) -> tuple[Plan, Plan]:
    """The fastest plan for few rows, and the fastest for many. `rows` is the first call's count."""
    few = rows if 0 < rows <= FEW_ROWS else FEW_ROWS // 4
    many = max(rows, 4 * FEW_ROWS) if rows > FEW_ROWS else MANY_ROWS
    widest = spec.hidden if isinstance(spec, Spec) else 3 * spec.width
    many = min(many, max(2 * FEW_ROWS, 2**25 // widest))  # bounds the time and the memory
    fastest: Any = _fastest_plan if isinstance(spec, Spec) else _fastest_attention_plan

    def search() -> tuple[Plan, Plan]:
        with _alone_on(device):
            return fastest(spec, device, few, steps), fastest(spec, device, many, steps)

    # A new thread is free of the caller's tracing, autocast and hooks.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(search).result()
