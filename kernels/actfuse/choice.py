"""The one place that decides which plan a call takes.

A layer gets two plans, for few rows and for many, the first time it is called on a GPU. They come
from a stored table or from a measured search, and stay for the life of the process.
"""

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from actfuse import plans, search
from actfuse.checks import Call
from actfuse.kernels.launch import INTERPRETED
from actfuse.plans import PATHS, SIMPLE_PLAN, Layer, Plan
from actfuse.search import FEW_ROWS, Details

_chosen: dict[tuple[torch.device, tuple], tuple[str, str]] = {}
_forced: str | None = os.environ.get("ACTFUSE_PATH") or None


@contextmanager
def force_path(path: str | None) -> Iterator[None]:
    """Take `whole`, `epilogue`, `simple` or a plan's text inside the block, without a search.

    A layer to which the path does not apply takes the next of those three. Backward follows the
    plan of its forward pass, and a compiled model keeps the plans it was traced with. Activation
    checkpointing runs forward again during backward, so there the block must hold both.
    """
    global _forced
    if path is not None and path not in PATHS:
        Plan.parse(path)
    previous, _forced = _forced, path
    try:
        yield
    finally:
        _forced = previous


def chosen_plans() -> dict[str, dict[str, str]]:
    """The plans that this process has settled on, by device and layer. Forced ones are not kept."""
    return {
        f"{device} {layer}": {"few rows": few, "many rows": many}
        for (device, layer), (few, many) in _chosen.items()
    }


def plan_for(call: Call, act: str) -> str:
    o = call.operands
    if o.w1 is None:
        return SIMPLE_PLAN
    transposed = not all(w is None or w.is_contiguous() for w in (o.w1, o.w_up, o.w2))
    # Under torch.compile, `index` makes a size a constant of the graph. The rows stay symbolic.
    index = operator.index
    layer = (
        *(act, call.dtype, o.x.dtype, index(o.w1.shape[1]), index(o.hidden)),
        *(0 if o.w2 is None else index(o.w2.shape[0]), call.gated),
        *(call.eps is not None, o.scale is not None, transposed),
    )
    rows = o.x.numel() // layer[3]
    traced = torch.compiler.is_compiling() or not isinstance(rows, int)
    if not (traced or _forced or INTERPRETED) and (known := _chosen.get((o.x.device, layer))):
        return known[rows > FEW_ROWS]
    per_unit = o.param is not None and index(o.param.shape[0]) > 1
    details = tuple(None if t is None else t.dtype for t in o), per_unit, call.eps
    if not traced:
        return choose(o.x.device, layer, rows, details)
    from actfuse import tracing

    return tracing.traced_plan(o.x.device, layer, rows, details)


def choose(device: torch.device, fields: tuple, rows: int, details: tuple) -> str:
    """The plan for a `Layer` and its `Details`, given as plain tuples."""
    layer = Layer(*fields)
    if _forced is not None:
        return str(_forced_plan(_forced, device, layer, rows))
    if INTERPRETED:
        plan = str(_forced_plan("whole", device, layer, rows))
        _chosen[device, layer] = plan, plan
        return plan
    if (device, layer) not in _chosen:
        _chosen[device, layer] = _settle(device, layer, rows, Details(*details))
    return _chosen[device, layer][rows > FEW_ROWS]


def _forced_plan(path: str, device: torch.device, layer: Layer, rows: int) -> Plan:
    if path not in PATHS:
        plan = Plan.parse(path)
        if plan.forward.path in plans.forward_paths(layer) and (
            plan.backward.path in plans.backward_paths(layer)
        ):
            return plan
        path = plan.forward.path
    if INTERPRETED:
        return plans.first_plan(plans.interpreter_candidates(layer, rows), path)
    return plans.first_plan(plans.candidates(layer, search.architecture(device)), path)


def _settle(device: torch.device, layer: Layer, rows: int, details: Details) -> tuple[str, str]:
    # The kernels multiply fp32 without tensor cores and would copy a transposed weight, and cuBLAS
    # needs neither. It also follows PyTorch's TF32 setting.
    if layer.dtype == torch.float32 or layer.transposed:
        return SIMPLE_PLAN, SIMPLE_PLAN
    if (stored := search.stored_plans(device, layer)) is not None:
        return stored
    if search.capturing(device):  # nothing can be timed inside a CUDA graph
        return SIMPLE_PLAN, SIMPLE_PLAN
    return search.find_plans(device, layer, rows, details)
