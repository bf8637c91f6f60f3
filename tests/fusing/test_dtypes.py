"""Where the hidden tensor leaves the fused op, it has the dtype that eager gives it."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import actfuse
from actfuse.dispatch import devices
from actfuse.kernels.launch import record_launches


class Written(nn.Module):
    def __init__(self, function, shape=(1,)):
        super().__init__()
        self.function, self.beta = function, nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return self.function(x, self.beta)


def exp(x, beta):
    return x.exp()


def swish(x, beta):
    return x * torch.sigmoid(beta * x)


# With whether the output is fp32 under autocast: on the CPU, and on CUDA.
ACTIVATIONS = {
    "softplus": (nn.Softplus, False, True),
    "exp": (lambda: Written(exp), False, True),
    "pow": (lambda: Written(lambda x, beta: x.relu() ** 2), False, True),
    "log": (lambda: Written(lambda x, beta: (1 + x.abs()).log()), False, True),
    "vector parameter": (lambda: Written(swish), True, True),
    "scalar parameter": (lambda: Written(swish, shape=()), False, False),
    "prelu": (nn.PReLU, False, False),
    "gelu": (nn.GELU, False, False),
}


def pair(act):
    plain = nn.Sequential(nn.Linear(8, 16), act)
    fused = copy.deepcopy(plain)
    assert actfuse.fuse(fused).fused
    return fused, plain


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_autocast_gives_eagers_dtype(kind, name, monkeypatch):
    """Fake tensors follow CUDA's autocast rules without a GPU."""
    make, *wide = ACTIVATIONS[name]
    monkeypatch.setattr(devices, "_backend", lambda device: "eager")
    dtypes = []
    for model in pair(make()):
        with FakeTensorMode(), torch.no_grad():
            weights = {k: torch.empty(p.shape, device=kind) for k, p in model.named_parameters()}
            torch.set_autocast_enabled(kind, True)
            try:
                y = torch.func.functional_call(model, weights, torch.empty(3, 8, device=kind))
            finally:
                torch.set_autocast_enabled(kind, False)
        dtypes.append(y.dtype)
    expected = torch.float32 if wide[kind == "cuda"] else torch.get_autocast_dtype(kind)
    assert dtypes == [expected, expected]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_wider_dtype_keeps_its_range(compiled, device):
    models = [model.to(device) for model in pair(Written(lambda x, beta: (beta * x).exp()))]
    x, found = torch.zeros(3, 8, device=device), []
    for model in models:
        nn.init.constant_(model[0].bias, 12.0)  # e^12 is beyond fp16
        call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        with torch.autocast(device.type, torch.float16), record_launches() as launches:
            y = call(x)
        found.append((y, torch.autograd.grad(y.log().sum(), model[1].beta), len(launches)))
    assert [count for *_, count in found] == [1, 0] and found[0][0].dtype == torch.float32
    torch.testing.assert_close(found[0][:2], found[1][:2])
