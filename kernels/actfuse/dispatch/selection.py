"""The one place that decides which plan a call takes.

A layer gets two plans, for few rows and for many, the first time it is called on a GPU. They come
from a stored table or from a search, and stay for the life of the process.
"""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from actfuse.dispatch import devices, search, tables
from actfuse.dispatch.attention import attention_candidates
from actfuse.dispatch.candidates import (
    Candidates,
    candidates,
    interpreter_candidates,
)
from actfuse.dispatch.plans import PATHS, SIMPLE, SIMPLE_PLAN, Plan, Step
from actfuse.dispatch.tables import PlanPair, layer_key
from actfuse.kernels.launch import INTERPRETED
from actfuse.spec import AnySpec, AttentionSpec, Spec

_chosen: dict[tuple[torch.device, str], PlanPair] = {}  # by device and `layer_key`
_recorders: list[list[AnySpec]] = []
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
    """The plans that this process runs, by device and layer. Forced ones are not listed."""
    return {
        f"{device} {layer}": {"few rows": str(few), "many rows": str(many)}
        for (device, layer), (few, many) in _chosen.items()
    }


@contextmanager
def record_layers() -> Iterator[list[AnySpec]]:
    """Collects the spec of each call that asks for a plan inside the block."""
    layers: list[AnySpec] = []
    _recorders.append(layers)
    try:
        yield layers
    finally:
        _recorders.pop()


def is_always_simple(spec: AnySpec) -> bool:
    """The kernels multiply fp32 without tensor cores, and would copy a transposed weight. cuBLAS
    does neither, and it also follows PyTorch's TF32 setting. The interpreter takes the kernels."""
    slower = spec.dtype == torch.float32 or (isinstance(spec, Spec) and spec.transposed)
    return slower and not INTERPRETED


def candidates_on(device: torch.device, spec: AnySpec, rows: int) -> Candidates:
    if isinstance(spec, AttentionSpec):
        return attention_candidates(spec, INTERPRETED)
    if INTERPRETED:
        return interpreter_candidates(spec, rows)
    arch = devices.architecture(device)
    if arch is None:
        raise ValueError(f"actfuse's kernels cannot run on {device}: it is not a CUDA GPU")
    return candidates(spec, arch)


def plan_for(spec: AnySpec, device: torch.device, rows: int) -> Plan:
    if isinstance(spec, Spec) and not spec.has_fc1:
        return SIMPLE_PLAN
    for layers in _recorders:
        layers.append(spec)
    if _forced in PATHS:
        return candidates_on(device, spec, rows).first_plan(_forced)._replace(forced=True)
    if _forced is not None:
        return runnable(Plan.parse(_forced)._replace(forced=True), spec, device, rows)
    key = device, layer_key(spec)
    if INTERPRETED:
        plan = _interpreter_plan(spec, device, rows)
        _chosen[key] = plan, plan
    elif key not in _chosen:
        _chosen[key] = _choose(spec, device, rows)
    return _chosen[key][rows > search.FEW_ROWS]


@functools.lru_cache(maxsize=1024)
def _interpreter_plan(spec: AnySpec, device: torch.device, rows: int) -> Plan:
    return candidates_on(device, spec, rows).first_plan("whole")


def runnable(plan: Plan, spec: AnySpec, device: torch.device, rows: int) -> Plan:
    """`plan` if it suits this layer on this device, or else the first candidates on its path.

    A plan in a table or an exported graph may come from another GPU or from other kernels, so its
    steps must be candidates here. A forced plan for an MLP may have any tile sizes.
    """
    if plan == SIMPLE_PLAN:
        return plan
    offered, (forward, backward, forced) = candidates_on(device, spec, rows), plan
    if forced and isinstance(spec, Spec):
        suits = _has_like(offered.forward, forward) and _has_like(offered.backward, backward)
    else:
        suits = forward in offered.forward and backward in offered.backward
    return plan if suits else offered.first_plan(forward.path)._replace(forced=forced)


def _has_like(steps: list[Step], step: Step) -> bool:
    return any(own.path == step.path and len(own.configs) == len(step.configs) for own in steps)


def abandon(step: Step, spec: AnySpec, device: torch.device, reason: Exception) -> None:
    """Puts the simple path in the place of a step that has turned out not to fit the GPU."""
    key = device, layer_key(spec)
    warnings.warn(f"actfuse takes the simple path for {key[1]}: {step}: {reason}", stacklevel=1)

    def without_step(plan: Plan) -> Plan:
        forward, backward = (
            SIMPLE if own == step else own for own in (plan.forward, plan.backward)
        )
        return Plan(forward, backward)

    if key in _chosen:
        few, many = _chosen[key]
        _chosen[key] = without_step(few), without_step(many)


def _choose(spec: AnySpec, device: torch.device, rows: int) -> PlanPair:
    if is_always_simple(spec):
        return SIMPLE_PLAN, SIMPLE_PLAN
    stored = tables.stored_plans(spec, device)
    if stored is not None and all(plan == runnable(plan, spec, device, rows) for plan in stored):
        return stored
    if search.is_capturing(device):
        return SIMPLE_PLAN, SIMPLE_PLAN
    try:
        found = search.fastest_plans(spec, device, rows, candidates_on(device, spec, rows))
    except RuntimeError as error:  # such as a full GPU. Nothing is stored, so a later run retries
        warnings.warn(f"actfuse takes the simple path for {layer_key(spec)}: {error}", stacklevel=1)
        return SIMPLE_PLAN, SIMPLE_PLAN
    tables.store_plans(spec, device, found)
    return found
