"""Makes a call's route a constant of a traced graph. Only tracing imports this module."""

import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from actfuse.activations import stored_activation
from actfuse.dispatch import selection
from actfuse.dispatch.plans import SIMPLE
from actfuse.dispatch.saved import NOTHING, Saved, route_for
from actfuse.dispatch.search import MANY_ROWS
from actfuse.spec import AttentionSpec, Spec, Tensors


def _constant_rows(rows: int) -> int:
    """A graph for any number of rows takes the plan for many, and so needs no guard on it."""
    return operator.index(rows) if has_static_value(rows) else MANY_ROWS


def constant_route(
    spec: Spec, device: torch.device, rows: int, wanted: Tensors
) -> tuple[str, Saved, bool]:
    """A `Route`, with its plan as text."""
    if not spec.has_fc1:  # it has one plan, so its width can stay symbolic
        return "simple simple", NOTHING, False
    # `operator.index` and `guard_scalar` turn symbolic numbers into constants of the graph.
    constants = spec._replace(
        act=spec.act.name,  # type: ignore[arg-type]
        dtypes=tuple(spec.dtypes),  # type: ignore[arg-type]
        width=operator.index(spec.width),
        hidden=operator.index(spec.hidden),
        out_width=operator.index(spec.out_width),
        per_unit=True if spec.per_unit else False,  # noqa: SIM210 (`bool` would stay symbolic)
        eps=guard_scalar(spec.eps),
    )
    plan, save_z, save_normalised, mlp_only = _route(
        tuple(constants), device, _constant_rows(rows), tuple(wanted)
    )
    return plan, Saved(save_z, save_normalised), mlp_only


@torch.compiler.assume_constant_result
def _route(
    fields: tuple[Any, ...], device: torch.device, rows: int, wanted: tuple[bool, ...]
) -> tuple[str, bool, bool, bool]:
    """Dynamo can pass such a function only plain tuples and strings."""
    plain: Any = Spec(*fields)
    spec = plain._replace(act=stored_activation(plain.act), dtypes=Tensors(*plain.dtypes))
    route = route_for(selection.plan_for(spec, device, rows), spec, Tensors(*wanted))
    return str(route.plan), bool(route.save.z), bool(route.save.normalised), route.mlp_only


def constant_attention_plan(spec: AttentionSpec, device: torch.device, rows: int) -> str | None:
    """The plan's text, or None for SDPA."""
    constants = spec._replace(
        tokens=operator.index(spec.tokens),
        heads=operator.index(spec.heads),
        head_width=operator.index(spec.head_width),
        bias_groups=operator.index(spec.bias_groups) if has_static_value(spec.bias_groups) else 1,
    )
    return _attention_plan(tuple(constants), device, _constant_rows(rows)) or None


@torch.compiler.assume_constant_result
def _attention_plan(fields: tuple[Any, ...], device: torch.device, rows: int) -> str:
    plan = selection.plan_for(AttentionSpec(*fields), device, rows)
    return "" if SIMPLE in (plan.forward, plan.backward) else str(plan)
