"""Chooses which functions in a formula may take their cheaper form when the result is 16-bit.

A cheaper form is good enough by itself, but the rest of the formula may magnify its error. So each
is tried, and kept only if the value and the derivative move by a part of what is allowed.
"""

import torch

from actfuse.activations.formula.kernel_code import KernelCode
from actfuse.activations.formula.simulation import simulate

# Of an error of 1 ulp + 2e-5, rounding takes half an ulp. An ulp of fp16 is at least 2^-11.
_RELATIVE, _ABSOLUTE = 0.4 * 2.0**-11, 1.5e-5


def cheap_functions(code: KernelCode) -> list[str]:
    """For a formula without parameters. A parameter's gradient is an fp32 sum, with its bound."""
    if not code.approximated:
        return []
    bits = torch.arange(-(2**15), 2**15, 3, device="cpu").to(torch.int16)
    z = torch.cat([bits.view(torch.float16).float(), bits.view(torch.bfloat16).float()])
    z = z[z.isfinite()]
    precise = simulate(code.function(), z, None)
    absolute = _ABSOLUTE * z.abs().clamp(max=1) + 1e-31, torch.full_like(z, _ABSOLUTE)

    def is_accurate(cheap: list[str]) -> bool:
        found = simulate(code.function(cheap), z, None, precise=False)
        for ours, true, allowed in zip(found, precise, absolute, strict=True):
            close = ((ours - true).abs() <= _RELATIVE * true.abs() + allowed) & true.isfinite()
            if not (close | (ours == true) | true.isnan()).all():
                return False
        return True

    if is_accurate(code.approximated):
        return code.approximated
    cheap: list[str] = []
    for name in code.approximated:
        if is_accurate([*cheap, name]):
            cheap.append(name)
    return cheap
