"""What forward keeps for backward: x, z, both or neither, and never more bytes than eager keeps.

Eager keeps a matmul's input only if its weight is trained, a norm's input only if a gradient passes
through the norm, and one tensor of the hidden width or two. Here z serves for all of the last kind,
and x can stand in for z, which backward then recomputes.
"""

from typing import NamedTuple

from actfuse.dispatch.plans import SIMPLE, Plan
from actfuse.spec import Spec, Tensors


class Needs(NamedTuple):
    """What the wanted gradients depend on."""

    x: bool  # directly, not only through z
    z: bool


class Route(NamedTuple):
    """How one call runs, given which of its tensors are trained."""

    plan: Plan
    keep_z: bool = False
    # The kernels run fc1 to fc2, and eager PyTorch the cast, norm and residual around them. That
    # keeps fc1's input in the place of a wider x, or fc2's output in the place of z.
    mlp_only: bool = False


def _through_norm(spec: Spec, wanted: Tensors) -> bool:
    return spec.norm is not None and bool(wanted.x or wanted.norm_weight or wanted.norm_bias)


def backward_needs(spec: Spec, wanted: Tensors) -> Needs:
    """`wanted` holds True for each tensor that gets a gradient."""
    x = bool(wanted.w1 or wanted.w_up) or _through_norm(spec, wanted)
    needs_slope = x or wanted.x or wanted.b1 or wanted.b_up
    constant_slope = spec.act.name == "identity" and not spec.gated
    z = (needs_slope and not constant_slope) or wanted.param or wanted.w2 or wanted.scale
    return Needs(x=x, z=bool(z))


def keeps_x(spec: Spec, wanted: Tensors, has_z: bool) -> bool:
    needs = backward_needs(spec, wanted)
    return needs.x or (needs.z and not has_z)


def route_for(plan: Plan, spec: Spec, wanted: Tensors) -> Route:
    if not spec.has_fc1:
        return Route(plan)
    if wanted.scale and not backward_needs(spec, wanted._replace(scale=False)).z:
        return Route(plan, mlp_only=True)
    needs = backward_needs(spec, wanted)
    x_bytes, z_bytes = spec.width * spec.dtypes.x.itemsize, spec.z_width * spec.dtype.itemsize
    if needs.z and not needs.x and x_bytes > z_bytes and not plan.forward.makes_z:
        plan = plan._replace(forward=SIMPLE)
    keep_z = needs.z and plan.forward.makes_z
    kept_bytes = x_bytes + keep_z * z_bytes
    eager_bytes = spec.width * spec.dtype.itemsize + needs.z * z_bytes
    only_for_fc1 = needs.x and not _through_norm(spec, wanted)
    return Route(plan, keep_z, mlp_only=only_for_fc1 and kept_bytes > eager_bytes)
