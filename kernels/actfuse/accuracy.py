"""The accuracy that the ops promise (docs/accuracy.md), and how to measure an activation's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from actfuse import ops, reference
from actfuse.activations import Act, get_activation, initial_param


class Errors(NamedTuple):
    """The worst error over all inputs, as a share of the allowed error: at most 1 is in bounds."""

    value: float
    derivative: float


class ActivationErrors(NamedTuple):
    kernel: Errors
    eager: Errors

    @property
    def in_bounds(self) -> bool:
        return self.kernel.value <= 1 and self.kernel.derivative <= 1


def probe_inputs(dtype: torch.dtype) -> Tensor:
    """Every finite 16-bit value. For fp32: every magnitude, and densely where functions bend."""
    if dtype.itemsize == 2:
        values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
        return torch.where(values.isfinite(), values, 0).view(-1, 256)
    sizes = torch.logspace(-37, 38.53, 2**13, dtype=torch.float64)
    dense = (torch.linspace(-8, 8, 2**15 - 1), torch.zeros(1), torch.linspace(-120, 120, 2**14))
    return torch.cat([sizes.float(), -sizes.float(), *dense]).view(-1, 256)


def error_share(found: Tensor, truth: Tensor, z: Tensor | None = None) -> float:
    """The worst error as a share of the bound. For a value, give `z`; for a derivative, do not."""
    info, size = torch.finfo(found.dtype), truth.abs()
    if found.dtype == torch.float32:
        relative, absolute = 1e-5 * size, 1e-6
    else:
        relative, absolute = info.eps * size.clamp(min=info.tiny).log2().floor().exp2(), 2e-5
    allowed = relative + absolute * (1 if z is None else z.double().abs().clamp(max=1))
    share = ((found.double() - truth).abs() / allowed).nan_to_num(torch.inf, torch.inf)
    exact = (found == truth) | (truth.isnan() & ~found.isfinite())  # a formula may be undefined
    flushed = (size < 1e-30) & (found.double().abs() < 1e-30)
    overflowed = (size >= 0.9 * info.max) & (found == truth.sign() * torch.inf)
    return share.masked_fill(exact | flushed | overflowed, 0).max().item()


def relative_error(found: Tensor, truth: Tensor) -> float:
    """Relative L2 error, for results that hold a sum."""
    return ((found.double() - truth).norm() / truth.norm().clamp(min=1e-300)).item()


def allowed_sum_error(eager_error: float) -> float:
    return 1.5 * eager_error + 2e-6


def activation_errors(act: Act, dtype: torch.dtype, device: torch.device | str) -> ActivationErrors:
    """`bias_act` and its eager twin against float64, over `probe_inputs`."""
    z, activation = probe_inputs(dtype).to(device), get_activation(act)
    act, param = activation.name, initial_param(activation, z)

    def run(op: Callable[..., Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            y = op(x, None, act, param=param)
        return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]

    value, slope = run(reference.bias_act, z.double())
    results = run(ops.bias_act, z), run(reference.bias_act, z)
    return ActivationErrors(
        *(Errors(error_share(y, value, z), error_share(dz, slope)) for y, dz in results)
    )
