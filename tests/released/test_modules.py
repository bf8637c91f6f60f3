"""Modules and exported programs that version 0.1.0 stored still give the same results."""

from pathlib import Path

import pytest
import torch

import actfuse
from actfuse.dispatch.tables import read_table
from actfuse.kernels.launch import record_launches

SAMPLES = Path(__file__).with_name("modules")
EXPECTED = torch.load(SAMPLES / "expected.pt")


def test_pickled_modules(device):
    modules = torch.load(SAMPLES / "modules.pt", weights_only=False)
    assert len(modules) == 7
    for name, module in modules.items():
        with record_launches() as launches:
            y = module.to(device)(EXPECTED["x"].to(device))
        torch.testing.assert_close(y.cpu(), EXPECTED["outputs"][name])
        assert launches or isinstance(module, actfuse.ActivationLayer), name


@pytest.mark.parametrize("name", ["mlp.pt2", "norm_mlp.pt2", "epilogue.pt2"])
def test_exported_programs(device, name):
    if device.type != "cpu":
        pytest.skip("they were exported on the CPU")
    module = torch.export.load(SAMPLES / name).module()
    x = EXPECTED["x"].clone().requires_grad_()
    with record_launches() as launches:
        y = module(x)
        (dx,) = torch.autograd.grad(y.square().sum(), x)
    torch.testing.assert_close((y, dx), EXPECTED["outputs"][name])
    path = "epilogue" if name == "epilogue.pt2" else "whole"
    assert {f"{path}_forward_kernel", f"{path}_backward_kernel"} <= {run.name for run in launches}


def test_plan_table():
    table = read_table(SAMPLES / "plans.json")
    few, many = table["192x384x192 float32>bfloat16 normed gelu"]
    assert (few.forward.configs[0].block_k, many.forward.configs[0].block_n) == (64, 64)
    assert many.backward.configs[1].num_stages == 4
