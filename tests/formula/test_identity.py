"""A formula on every path, and wherever its text has to travel."""

import copy
import functools
import io
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import actfuse
from actfuse.activations import get_activation
from actfuse.kernels.launch import record_launches

SERF = "x * erf(softplus(a * x))"


def results(op, tensors, *args, **kwargs):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = op(*leaves[:-1], *args, param=leaves[-1], **kwargs)
    return y, *torch.autograd.grad(y.square().sum(), leaves)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("path", ["simple", "epilogue", "whole"])
def test_a_formula_runs_on_every_path(path, gated, device):
    rows = 48 * (1 + gated)
    shapes = [(2, 9, 32), (32,), (32,), (rows, 32), (rows,), (32, 48), (32,), (48,)]
    tensors = [torch.randn(shape, device=device) * 0.3 for shape in shapes]
    with actfuse.force_path(path), record_launches() as launches:
        found = results(actfuse.norm_mlp, tensors, SERF, gated=gated)
    assert any(get_activation(SERF).kernel is run.arguments.get("ACT") for run in launches)
    expected = results(actfuse.reference.norm_mlp, tensors, SERF, gated=gated)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_name_is_a_shorthand_for_its_text():
    text = actfuse.define_activation("serf_a", "x erf(softplus(ax))", a=0.5)
    assert text == SERF + "; a = 0.5"
    layer = actfuse.ActivationLayer("serf_a")
    assert (layer.name, layer.weight.tolist()) == (text, [0.5])
    assert get_activation("serf_a") is get_activation(text)
    assert actfuse.activations.defined_activations()["serf_a"] == text


@pytest.mark.parametrize("name", ["gelu", "swish", "exp", "x", "two words", "x * x", ""])
def test_a_name_cannot_shadow_anything(name):
    with pytest.raises(ValueError, match="name must"):
        actfuse.define_activation(name, "2x")


def test_redefining_a_name_changes_new_calls_and_no_existing_module(device):
    x = torch.randn(4, 16, device=device)
    actfuse.define_activation("mine", "x + sin(x)")
    old = actfuse.FusedMlp(16, 32, "mine").to(device)
    before = old(x)
    copies = copy.deepcopy(old), pickle.loads(pickle.dumps(old))
    compiled = torch.compile(
        lambda x: actfuse.bias_act(x, None, "mine"), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(x), x + x.sin())

    actfuse.define_activation("mine", "x + cos(x)")
    torch.testing.assert_close(actfuse.bias_act(x, None, "mine"), x + x.cos())
    torch.testing.assert_close(compiled(x), x + x.cos())
    assert all(torch.equal(module(x), before) for module in (old, *copies))
    with pytest.raises(ValueError):
        actfuse.define_activation("mine", "x +")
    assert get_activation("mine").name == "x + cos(x)"


def test_formulas_first_met_under_compile(device):
    def function(x, a):
        fused = actfuse.bias_act(x, None, "x * atan(1.25x)")
        return fused + actfuse.reference.bias_act(x, None, "where(x > 0, a sqrt(x), 0)", param=a)

    tensors = torch.randn(4, 16, device=device), torch.tensor([0.7], device=device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with record_launches() as launches:
        found = results(lambda x, param: compiled(x, param), tensors)
    assert launches
    torch.testing.assert_close(found, results(lambda x, param: function(x, param), tensors))


class _Calls(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x):
        return actfuse.bias_act(x, None, self.act)


def test_formulas_first_met_under_export_autocast_and_inference_mode(device):
    x = torch.randn(4, 16, device=device)
    exported = torch.export.export(_Calls("x * atan(1.5x)"), (x,))
    assert "x * atan(1.5 * x)" in str(exported.graph)
    torch.testing.assert_close(exported.module()(x), x * (1.5 * x).atan())
    with torch.inference_mode(), torch.autocast(device.type):
        y = actfuse.bias_act(x, None, "x * atan(1.75x)")
    torch.testing.assert_close(y, x * (1.75 * x).atan())


NEW_PROCESS = """
import io, pickle, sys
import actfuse
assert not {"sympy", "timm", "transformers", "torchvision"} & set(sys.modules)
import torch
from actfuse import offline

model, program, x, expected = pickle.load(sys.stdin.buffer)
actfuse.define_activation("travels", "2x")  # another meaning for the name must not matter
torch.testing.assert_close(model(x), expected)
loaded = torch.export.load(io.BytesIO(program)).module()
if x.is_cuda:  # without the interpreter, a CPU has no kernel for the exported op
    torch.testing.assert_close(loaded(x), expected)

every = (
    "erf(x) + atan(x) * log1p(|x|) + |x|^a + sqrt(2 + sin(x)) / (3 + cos(x)) + log(2 + x^2) / "
    "sqrt(1 + x^4) + min(expm1(x), 1) + max(prelu(x), e^-x) + where(x == 1, 2, x (1 + erf(2x)))"
)
assert offline.resources(offline.bias_act_launches(every, torch.float32)[0]).count_of("MUFU")


def exponentials(act):
    return offline.resources(offline.bias_act_launches(act)[0]).count_of("MUFU.EX2")


actfuse.define_activation("changing", "x sigmoid(2x)")
first = exponentials("changing")
actfuse.define_activation("changing", "x sigmoid(2x) + sigmoid(3x)")
assert exponentials("changing") == 2 * first
"""


def test_a_new_process_loads_formulas_and_compiles_them_for_a_gpu(device, tmp_path):
    actfuse.define_activation("travels", SERF, a=0.5)
    plain = nn.Sequential(nn.Linear(16, 16), actfuse.ActivationLayer("travels"), nn.Linear(16, 16))
    model = nn.Sequential(actfuse.FusedMlp(16, 32, "travels"), plain).to(device)
    assert len(actfuse.fuse(model).fused) == 2
    x, program = torch.randn(4, 16, device=device), io.BytesIO()
    exported = torch.export.export(model, (x,))
    assert str(exported.graph).count("actfuse.forward") == 2
    torch.export.save(exported, program)
    program.seek(0)
    torch.testing.assert_close(torch.export.load(program).module()(x), model(x))
    done = subprocess.run(
        [sys.executable, "-c", NEW_PROCESS],
        input=pickle.dumps((model, program.getvalue(), x, model(x).detach())),
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()


def test_the_examples_in_the_docs_run():
    page = (Path(__file__).parents[2] / "docs/formulas.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    torch.testing.assert_close(names["y"], names["x"] * names["x"].exp().tanh())


@pytest.mark.parametrize("text", ["where(x > a, x, 0)", "x + a - a", "where(x > a, 1, 2) x; a = 3"])
def test_a_parameter_without_a_gradient_is_refused(text):
    defining = functools.partial(actfuse.define_activation, "stuck")
    for use in (get_activation, actfuse.ActivationLayer, defining):
        with pytest.raises(ValueError, match=r"^the parameter a of .* cannot be learned.*$"):
            use(text)


def test_a_stored_model_with_such_a_parameter_still_runs(device):
    stored = "where(x > a, x, 0); a = 0.5"
    with pytest.raises(ValueError, match="cannot be learned"):
        get_activation(stored)
    mlp = actfuse.FusedMlp(8, 16, stored, device=device)  # as `load_model` builds it
    assert not mlp.act.weight.requires_grad
    mlp.act.weight.requires_grad_()  # as version 0.1.0 pickled it
    mlp, x = pickle.loads(pickle.dumps(mlp)), torch.randn(5, 8, device=device)
    with record_launches() as launches:
        y = mlp(x)
    assert launches
    torch.testing.assert_close(y, mlp.fc2(nn.functional.threshold(mlp.fc1(x), 0.5, 0)))
