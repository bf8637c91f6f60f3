"""Sends a checked call of `attention` to the kernels or to SDPA, with operators and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import register_flop_formula

from actfuse import _private, arguments
from actfuse.dispatch import selection
from actfuse.dispatch.attention import has_kernel, sdpa
from actfuse.dispatch.plans import SIMPLE, SIMPLE_PLAN, Plan
from actfuse.kernels import attention as kernels
from actfuse.ops import operators
from actfuse.ops.execution import dense_rows, run_step
from actfuse.ops.routing import kernels_can_take
from actfuse.spec import AttentionSpec

_SCHEMA = "Tensor qkv, Tensor? bias, int heads, bool trains_bias, str plan"
operators.library.define(f"attention_forward({_SCHEMA}) -> Tensor")
operators.library.define(f"attention_backward(Tensor dout, {_SCHEMA}) -> Tensor[]")
forward_op = torch.ops.actfuse.attention_forward.default
backward_op = torch.ops.actfuse.attention_backward.default


def run(qkv: Tensor, bias: Tensor | None, spec: AttentionSpec) -> Tensor:
    types = [type(qkv), type(bias)]
    if not (has_kernel(spec) and qkv.shape[0] > 0 and kernels_can_take(qkv, spec.dtype, types)):
        return _through_sdpa(qkv, bias, spec)
    rows = qkv.shape[0] * spec.tokens
    if not operators.PLAIN_TYPES.issuperset(types) or operators.is_watched(qkv):
        from actfuse.ops import tracing  # imports Dynamo, which is slow

        text = tracing.constant_attention_plan(spec, qkv.device, rows)
        if text is None:
            return sdpa(qkv, bias, spec)
        return forward_op(qkv, bias, spec.heads, spec.trains_bias, text)
    plan = selection.plan_for(spec, qkv.device, rows)
    if SIMPLE in (plan.forward, plan.backward):
        return _through_sdpa(qkv, bias, spec)
    return _Direct.apply(qkv, bias, spec, plan)


def _through_sdpa(qkv: Tensor, bias: Tensor | None, spec: AttentionSpec) -> Tensor:
    """SDPA with second and forward-mode derivatives, which only its math backend has."""
    if torch.compiler.is_compiling():
        return sdpa(qkv, bias, spec)
    if _private.in_function_transform():
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(qkv, bias, spec)
    out = sdpa(qkv, bias, spec)
    if not out.requires_grad or type(out) is not Tensor or operators.is_watched(out):
        return out
    return _TwiceDifferentiable.apply(out, qkv, bias, spec)


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes SDPA's output through. With `create_graph`, backward goes around SDPA's own."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, qkv: Tensor, bias: Tensor | None, spec: AttentionSpec
    ) -> Tensor:
        _save(ctx, qkv, bias, spec, SIMPLE_PLAN)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            qkv, bias = ctx.saved_tensors
            return None, *_reference_gradients(dout, qkv, bias, ctx.spec), None
        return dout, None, None, None


def _forward(qkv: Tensor, bias: Tensor | None, spec: AttentionSpec, plan: Plan) -> Tensor:
    qkv, bias = dense_rows(qkv, plan.forward), None if bias is None else bias.contiguous()

    def work(step: Any) -> Tensor:
        if step == SIMPLE:
            return sdpa(qkv, bias, spec).contiguous()
        return kernels.forward(qkv, bias, spec, step.configs[0])

    return run_step(work, plan.forward, plan, spec, qkv)


def _backward(
    dout: Tensor, qkv: Tensor, bias: Tensor | None, spec: AttentionSpec, plan: Plan
) -> tuple[Tensor, Tensor | None]:
    dout, qkv = dense_rows(dout, plan.backward), dense_rows(qkv, plan.backward)
    bias = None if bias is None else bias.contiguous()

    def work(step: Any) -> tuple[Tensor, Tensor | None]:
        if step == SIMPLE:
            return _reference_gradients(dout, qkv, bias, spec)
        return kernels.backward(dout, qkv, bias, spec, step.configs[0])

    return run_step(work, plan.backward, plan, spec, qkv)


def _reference_gradients(
    dout: Tensor, qkv: Tensor, bias: Tensor | None, spec: AttentionSpec
) -> tuple[Tensor, Tensor | None]:
    """Gradients that can be differentiated again.

    Unlike `torch.autograd.grad`, `vjp` also works inside an operator.
    """
    with sdpa_kernel(SDPBackend.MATH), torch.autocast(qkv.device.type, enabled=False):
        if spec.trains_bias:
            return torch.func.vjp(lambda qkv, bias: sdpa(qkv, bias, spec), qkv, bias)[1](dout)
        return torch.func.vjp(lambda qkv: sdpa(qkv, bias, spec), qkv)[1](dout)[0], None


def _save(ctx: Any, qkv: Tensor, bias: Tensor | None, spec: AttentionSpec, plan: Plan) -> None:
    ctx.save_for_backward(qkv, bias)
    ctx.spec, ctx.plan = spec, plan


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    (qkv, bias), spec = ctx.saved_tensors, ctx.spec
    if torch.is_grad_enabled() or (not torch.compiler.is_compiling() and _private.is_batched(dout)):
        grads = _reference_gradients(dout, qkv, bias, spec)
    elif operators.needs_dispatcher(dout):
        dqkv, *dbias = backward_op(dout, qkv, bias, spec.heads, spec.trains_bias, str(ctx.plan))
        grads = dqkv, dbias[0] if dbias else None
    else:
        grads = _backward(dout, qkv, bias, spec, ctx.plan)
    return *grads, *[None] * (len(ctx.needs_input_grad) - 2)


class _Direct(torch.autograd.Function):
    """The same as the operator, without the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, bias: Tensor | None, spec: AttentionSpec, plan: Plan
    ) -> Tensor:
        _save(ctx, qkv, bias, spec, plan)
        return _forward(qkv, bias, spec, plan)

    backward = staticmethod(_gradients)


def _unpack(
    qkv: Tensor, bias: Tensor | None, heads: int, trains_bias: bool, text: str
) -> tuple[Tensor, Tensor | None, AttentionSpec, Plan]:
    spec = arguments.describe_attention(qkv, bias, heads, trains_bias)
    rows = qkv.shape[0] * spec.tokens
    return qkv, bias, spec, selection.runnable(Plan.parse(text), spec, qkv.device, rows)


def _backward_operator(dout: Tensor, *args: Any) -> list[Tensor]:
    return [grad.contiguous() for grad in _backward(dout, *_unpack(*args)) if grad is not None]


def _fake_forward(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty((*qkv.shape[:2], qkv.shape[2] // 3))


def _fake_backward(
    dout: Tensor, qkv: Tensor, bias: Any, heads: int, trains_bias: bool, _: str
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in ((qkv, bias) if trains_bias else (qkv,))]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    qkv, bias, heads, _, text = inputs
    # Not the traced flag: a program exported with a frozen bias may be trained later.
    trains_bias = bias is not None and bias.requires_grad
    _save(
        ctx,
        qkv,
        bias,
        arguments.describe_attention(qkv, bias, heads, trains_bias),
        Plan.parse(text),
    )


@register_flop_formula(torch.ops.actfuse.attention_forward)
def _forward_flops(qkv_shape: tuple[int, ...], *_: Any, **__: Any) -> int:
    batch, tokens, packed = qkv_shape
    return 4 * batch * tokens * tokens * (packed // 3)


@register_flop_formula(torch.ops.actfuse.attention_backward)
def _backward_flops(dout_shape: tuple[int, ...], *_: Any, **__: Any) -> int:
    """Five matmuls for forward's two, as PyTorch counts for SDPA's fused backends."""
    batch, tokens, width = dout_shape
    return 10 * batch * tokens * tokens * width


for _device in ("CPU", "CUDA"):
    operators.library.impl("attention_forward", lambda *args: _forward(*_unpack(*args)), _device)
    operators.library.impl("attention_backward", _backward_operator, _device)
torch.library.register_fake(forward_op, _fake_forward, lib=operators.library)
torch.library.register_fake(backward_op, _fake_backward, lib=operators.library)
torch.library.register_autograd(
    forward_op, _gradients, setup_context=_setup_context, lib=operators.library
)
