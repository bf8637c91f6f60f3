"""The emulator catches faults that are planted in a real kernel's PTX."""

import re

import pytest
import torch

import actfuse
from cases import call_for, results
from example_layers import STUDY
from ptx_emulator.errors import KernelFault
from ptx_emulator.numbers import ApproximationError, approximation_error

pytestmark = pytest.mark.emulator

# For each fault: what to replace in the whole-MLP forward kernel, with what, and the error.
FAULTS = {
    "no barriers": (r"bar\.sync\s+0;", "", "race in shared memory"),
    "no mask on stores": (r"@%p\d+ (st\.global)", r"\1", "out-of-bounds access to global"),
    "no mask on loads": (r"@%p\d+ (ld\.global)", r"\1", "out-of-bounds access to global"),
    "misaligned": (r"(ld\.global\.v4.*)\+ 0 \]", r"\1+ 4 ]", "misaligned"),
    "no wait for copies": (r"cp\.async\.wait_group\s+\d+;", "", "unfinished cp.async"),
    "no wait for wgmma": (r"wgmma\.wait_group\S+ \d+;", "", "wgmma"),
    "programs overlap": (r"%ctaid\.x", "0", "by different programs|at once"),
    "unknown instruction": (r"ex2\.approx", "tanh.approx", "unknown instruction: tanh"),
    "unknown modifier": (r"fma\.rn", "fma.rz", "unknown instruction: fma.rz"),
}


def forward():
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return actfuse.norm_mlp(**call_for(STUDY["vit"], (3, 47), "cpu"))


def plant(gpu, monkeypatch, kernel, pattern, replacement):
    def edit(text):
        if f".entry {kernel}(" not in text:
            return text
        text, changes = re.subn(pattern, replacement, text)
        assert changes
        return text

    monkeypatch.setattr(gpu, "edit_ptx", edit)


@pytest.mark.parametrize(("pattern", "replacement", "error"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(gpu, monkeypatch, pattern, replacement, error):
    plant(gpu, monkeypatch, "whole_forward_kernel", pattern, replacement)
    with pytest.raises(KernelFault, match=error):
        forward()


def test_one_removed_barrier_is_caught(gpu, monkeypatch):
    """The last one, inside the sum of the bias's gradient across warps."""
    x, bias = (torch.randn(shape, requires_grad=True) for shape in ((64, 128), (128,)))
    call = {"x": x, "bias": bias, "act": "relu"}
    results(actfuse.bias_act, call)
    plant(gpu, monkeypatch, "bias_act_backward_kernel", r"(?s)(.*)bar\.sync\s+0;", r"\1")
    with pytest.raises(KernelFault, match=r"bias_act_backward_kernel: race .*no barrier"):
        results(actfuse.bias_act, call)


def test_the_worst_case_error_reaches_the_result(gpu):
    x, outputs = torch.linspace(-4, 4, 256), {}
    for error in ApproximationError:
        with approximation_error(error):
            outputs[error] = actfuse.bias_act(x, None, "sigmoid")
    exact = outputs.pop(ApproximationError.NONE)
    assert all(0 < ((y - exact) / exact).abs().max() < 1e-6 for y in outputs.values())
