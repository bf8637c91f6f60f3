"""What forward keeps for backward. It is never more bytes than eager keeps.

Eager keeps a matmul's input only if its weight is trained, a norm's input only if a gradient passes
through the norm, and one tensor of the hidden width or two. Here z serves for all of the last kind,
and x can stand in for z, which backward then recomputes. Under autocast, the normalised input (see
`actfuse.kernels.normalised`) can in turn stand in for x, at half the size.

`wanted` always holds True for each tensor that gets a gradient.
"""

from typing import Any, NamedTuple

from actfuse.dispatch.plans import SIMPLE, Plan
from actfuse.spec import Spec, Tensors


class Saved(NamedTuple):
    """The tensors that forward makes for backward, or whether it is to make each."""

    z: Any = None
    normalised: Any = None


NOTHING = Saved()


class Route(NamedTuple):
    """How one call runs, given which of its tensors are trained."""

    plan: Plan
    save: Saved = NOTHING
    # The kernels run fc1 to fc2, and eager PyTorch the cast, norm and residual around them. That
    # keeps fc1's input in the place of a wider x, or fc2's output in the place of z.
    mlp_only: bool = False


def needs_dinput(wanted: Tensors) -> bool:
    """True if backward must compute the gradient of fc1's input."""
    return bool(wanted.x or wanted.norm_weight or wanted.norm_bias)


def needs_dh(wanted: Tensors) -> bool:
    fc1 = wanted.w1 or wanted.b1 or wanted.w_up or wanted.b_up
    return bool(needs_dinput(wanted) or fc1 or wanted.param)


def _needs_x(spec: Spec, wanted: Tensors) -> bool:
    """True if backward needs x even when it has z."""
    return bool(wanted.w1 or wanted.w_up) or (spec.norm is not None and needs_dinput(wanted))


def _needs_z(spec: Spec, wanted: Tensors) -> bool:
    constant_slope = spec.act.name == "identity" and not spec.gated
    return bool((needs_dh(wanted) and not constant_slope) or wanted.w2 or wanted.scale)


def suits_whole_backward(spec: Spec, wanted: Tensors) -> bool:
    """The whole-MLP kernels give the gradients of all weights, or only those of x and `param`."""
    if wanted.w1 and wanted.w2:
        return bool(wanted.w_up) == (spec.dtypes.w_up is not None)
    return bool(wanted.x) and not any(wanted._replace(x=False, param=False))


def keeps_x(spec: Spec, wanted: Tensors, saved: Saved) -> bool:
    if saved.normalised is not None:
        return False
    return _needs_x(spec, wanted) or (saved.z is None and _needs_z(spec, wanted))


def kept_copies(copies: dict[str, Any], wanted: Tensors) -> dict[str, Any]:
    """Those of the weights' 16-bit copies that eager would keep. Backward casts any other again."""
    used = {"w1": needs_dinput(wanted), "w_up": needs_dinput(wanted), "w2": needs_dh(wanted)}
    return {name: copy for name, copy in copies.items() if used[name]}


def route_for(plan: Plan, spec: Spec, wanted: Tensors) -> Route:
    if not spec.has_fc1:
        return Route(plan)
    all_whole = plan.forward.path == plan.backward.path == "whole"
    if all_whole and spec.norm_shrinks_x and suits_whole_backward(spec, wanted):
        return Route(plan, Saved(normalised=True))
    if wanted.scale and not _needs_z(spec, wanted._replace(scale=False)):
        return Route(plan, mlp_only=True)

    needs_x, needs_z = _needs_x(spec, wanted), _needs_z(spec, wanted)
    x_bytes, z_bytes = spec.width * spec.dtypes.x.itemsize, spec.z_width * spec.dtype.itemsize
    if needs_z and not needs_x and x_bytes > z_bytes and not plan.forward.makes_z:
        plan = plan._replace(forward=SIMPLE)
    keep_z = needs_z and plan.forward.makes_z
    eager_bytes = spec.width * spec.dtype.itemsize + needs_z * z_bytes
    only_for_w1 = needs_x and not (spec.norm is not None and needs_dinput(wanted))
    too_much = only_for_w1 and x_bytes + keep_z * z_bytes > eager_bytes
    return Route(plan, Saved(z=True) if keep_z else NOTHING, mlp_only=too_much)
