"""Times a layer's candidates on its GPU, and keeps the winners in a table on disk."""

import json
import os
import re
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from actfuse import passes, plans
from actfuse.activations import get_activation
from actfuse.cache import cache_dir
from actfuse.kernels.launch import dry_run
from actfuse.operands import Operands, Settings
from actfuse.plans import SIMPLE, SIMPLE_PLAN, Layer, Plan, Step

FEW_ROWS = 1024  # up to here a call takes the plan for few rows
MANY_ROWS = 16384  # what the other plan is timed on when the first call does not say
TABLE_VERSION = 1
SHIPPED_TABLES = Path(__file__).parent / "tables"

Work = Callable[[], list[Tensor]]


class Details(NamedTuple):
    """What shapes the compiled kernels but not the choice. The search compiles them for reuse."""

    dtypes: tuple[torch.dtype | None, ...]  # by operand; None where it is absent
    per_unit: bool = False
    eps: float | None = None


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def device_name(device: torch.device) -> str:
    """As a file's name."""
    return re.sub(r"[^a-z0-9]+", "-", torch.cuda.get_device_name(device).lower()).strip("-")


@cache
def _build() -> str:
    """Changes with whatever could change the timings."""
    sources = [Path(plans.__file__), *sorted((Path(__file__).parent / "kernels").glob("*.py"))]
    digest = sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    return f"torch-{torch.__version__}-triton-{triton.__version__}-{digest}"


def table_path(device: torch.device) -> Path:
    """This machine's table. Copied into `SHIPPED_TABLES`, it serves every GPU of the same name."""
    return cache_dir() / "plans" / _build() / f"{device_name(device)}.json"


def _read_table(path: Path) -> dict[str, tuple[str, str]]:
    """A table that is missing, damaged or of another version is empty: a search replaces it."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        table = json.loads(path.read_bytes())
        if table["version"] == TABLE_VERSION:
            pairs = table["plans"].items()
            return {key: (str(Plan.parse(a)), str(Plan.parse(b))) for key, (a, b) in pairs}
    return {}


def stored_plans(device: torch.device, layer: Layer) -> tuple[str, str] | None:
    path = table_path(device)
    return (_read_table(SHIPPED_TABLES / path.name) | _read_table(path)).get(str(layer))


def _store(device: torch.device, layer: Layer, found: tuple[str, str]) -> None:
    path = table_path(device)
    table = {"version": TABLE_VERSION, "plans": _read_table(path) | {str(layer): found}}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(table, file, indent=1, sort_keys=True)
        os.replace(file.name, path)
    except OSError as error:
        warnings.warn(f"actfuse will search again in each process: {error}", stacklevel=1)


def example(
    layer: Layer, rows: int, details: Details, device: torch.device
) -> tuple[Operands, Settings]:
    """Random operands for a layer, drawn without touching the global generator."""
    act, dtypes = get_activation(layer.act), Operands(*details.dtypes)
    first = layer.hidden * (2 if layer.gated and dtypes.w_up is None else 1)
    width, hidden, out = layer.width, layer.hidden, layer.out_width
    shapes = Operands(
        *((rows, width), (first, width), (first,), (hidden, width), (hidden,)),
        *((hidden if details.per_unit else 1,), (out, hidden), (out,)),
        *((width,), (width,), (width,), (rows,)),
    )
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def draw(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if name == "param":
            return torch.full(shape, act.param_init or 0.0, dtype=dtype, device=device)
        values = torch.randn(shape, dtype=dtype, device=device, generator=generator)
        return values.mul_(shape[1] ** -0.5) if name in ("w1", "w_up", "w2") else values

    fields = zip(Operands._fields, shapes, dtypes, strict=True)
    o = Operands(*(None if dtype is None else draw(n, shape, dtype) for n, shape, dtype in fields))
    return o, Settings(act, layer.dtype, layer.gated, details.eps)


def forward_work(o: Operands, s: Settings, step: Step) -> list[Tensor]:
    return list(passes.forward(o, s, step, keep_z=step.keeps_z))


def backward_work(
    dy: Tensor, z: Tensor | None, o: Operands, s: Settings, step: Step
) -> list[Tensor]:
    grads = Operands(*(None if t is None else torch.empty_like(t) for t in o[:-1]))
    passes.backward(dy, z, o, s, step, grads)
    return [grad for grad in grads if grad is not None]


def _compile(works: list[Work]) -> None:
    """On all cores. A kernel that fails here fails again when it is run, and is dropped then."""
    with (
        ThreadPoolExecutor(os.cpu_count()) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        for work in works:
            for launch in dry_run(work):
                launch.compile()


def _time(work: Work) -> float:
    """Milliseconds on the GPU, by graph replay: launches from Python would hide the kernels."""
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin(capture_error_mode="thread_local")  # a data loader may be pinning memory
    try:
        for _ in range(4):
            work()
    finally:
        graph.capture_end()
    for _ in range(8):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        times.append((start, end))
    torch.cuda.current_stream().synchronize()
    del graph
    torch.cuda.empty_cache()  # or each graph's memory would stay reserved
    return statistics.median(start.elapsed_time(end) for start, end in times) / 4


def _agrees(found: Tensor, expected: Tensor) -> bool:
    """A net for gross faults in the whole or in any row. Kinks and rounding stay well below it."""
    finite = expected.isfinite()
    error, size = (
        t.where(finite, 0).view(-1, t.shape[-1]).norm(dim=1, dtype=torch.float64)
        for t in (found.float() - expected.float(), expected)
    )
    if expected.numel() == 1:  # one sum can cancel to any degree
        return bool(error.isfinite())
    typical = size.square().mean().sqrt()
    return bool(error.norm() <= 0.1 * size.norm() and (error <= 0.25 * (size + typical)).all())


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def _timings(works: dict[Step, Work], compared: slice) -> dict[Step, float]:
    """The time of each step that fits the device, repeats itself and agrees with the simple one."""
    expected, times = works[SIMPLE]()[compared], {}
    for step, work in works.items():
        try:
            first, second = work()[compared], work()[compared]
            if not all(map(_agrees, first, expected)) or not all(map(_same_bits, first, second)):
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


def _fastest_plan(o: Operands, s: Settings, forward: list[Step], backward: list[Step]) -> Plan:
    dy, z = forward_work(o, s, SIMPLE)
    dy.normal_(std=0.1, generator=torch.Generator(dy.device).manual_seed(1))
    forwards: dict[Step, Work] = {step: partial(forward_work, o, s, step) for step in forward}
    # After a whole-MLP forward there is no z. The whole-MLP backward never reads it.
    kept: dict[Step, Work] = {step: partial(backward_work, dy, z, o, s, step) for step in backward}
    unkept: dict[Step, Work] = {step: partial(backward_work, dy, None, o, s, step) for step in kept}
    whole = not all(step.keeps_z for step in forward)
    _compile([*forwards.values(), *kept.values(), *(unkept.values() if whole else ())])
    after_kept = _timings(kept, slice(None))
    after_whole = _timings(unkept, slice(None)) if whole else {}
    totals = {
        Plan(first, second): first_time + second_time
        for first, first_time in _timings(forwards, slice(1)).items()
        for second, second_time in (after_kept if first.keeps_z else after_whole).items()
    }
    return min(totals, key=totals.__getitem__, default=Plan(SIMPLE, SIMPLE))


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all searches, from another pool than the streams that callers capture on: cuBLAS
    keeps a workspace for each stream, and freeing a graph can free that of its stream."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _alone_on(device: torch.device) -> Iterator[None]:
    """On a stream that can be captured, once the caller's queued work is done."""
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        torch.cuda.synchronize()
        yield
        torch.cuda.synchronize()


def _search(device: torch.device, layer: Layer, rows: int, details: Details) -> tuple[str, str]:
    few = rows if 0 < rows <= FEW_ROWS else FEW_ROWS // 4
    many = max(rows, 4 * FEW_ROWS) if rows > FEW_ROWS else MANY_ROWS
    many = min(many, max(2 * FEW_ROWS, 2**25 // layer.hidden))  # bounds the time and the memory
    steps = plans.candidates(layer, architecture(device))
    with _alone_on(device):
        found = [_fastest_plan(*example(layer, n, details, device), *steps) for n in (few, many)]
    return str(found[0]), str(found[1])


def find_plans(device: torch.device, layer: Layer, rows: int, details: Details) -> tuple[str, str]:
    """Search, and store the plans for few and for many rows.

    The search has a thread of its own, which is free of the caller's tracing, autocast and hooks.
    """
    try:
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(_search, device, layer, rows, details).result()
    except RuntimeError as error:  # such as a full GPU: the next process may fare better
        warnings.warn(f"actfuse takes the simple path for {layer}: {error}", stacklevel=1)
        return SIMPLE_PLAN, SIMPLE_PLAN
    _store(device, layer, found)
    return found
