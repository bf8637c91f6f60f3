"""What a trace would freeze or lose is watched, or the module is left."""

import copy
import functools
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import actfuse


class Base(nn.Module):
    factor = 1.0

    def __init__(self, **attributes):
        super().__init__()
        self.up, self.down, self.after = nn.Linear(8, 12), nn.Linear(12, 8), nn.Tanh()
        self.gain, self.after.gain = nn.Parameter(torch.ones(8)), 2
        self.register_buffer("mask", None)
        vars(self).update(attributes)

    def forward(self, x):
        return self.down(F.gelu(self.up(x))) * self.factor

    @property
    def twice(self):
        return 2 * self.once


def scaled(by, **attributes):
    """An MLP whose output is multiplied by `by(module, x)`."""

    class Scaled(Base):
        def forward(self, x):
            return super().forward(x) * by(self, x)

    return Scaled(**attributes)


def put(name, value):
    return lambda module: setattr(module, name, value)


def masked(m, x):
    return 1 if m.mask is None else m.mask


CHANGES = {
    "class attribute": (Base, put("factor", 0.5)),
    "number to tensor": (lambda: Base(factor=1.0), put("factor", torch.arange(8.0))),
    "under super": (lambda: scaled(lambda m, x: 2, factor=1.0), put("factor", 0.5)),
    "property": (lambda: scaled(lambda m, x: m.twice, once=1.0), put("once", 3.0)),
    "absent": (lambda: scaled(lambda m, x: getattr(m, "extra", 1)), put("extra", 3)),
    "buffer set": (lambda: scaled(masked), put("mask", torch.arange(8.0))),
    "tensor unset": (
        lambda: scaled(lambda m, x: 2 if m.gain is None else m.gain),
        put("gain", None),
    ),
    "child unset": (lambda: scaled(lambda m, x: m.after(x) if m.after else 1), put("after", None)),
    "of a child": (lambda: scaled(lambda m, x: m.after.gain), lambda m: put("gain", 3)(m.after)),
    "list": (lambda: scaled(lambda m, x: sum(m.all), all=[1]), lambda m: m.all.append(2)),
    "config": (
        lambda: scaled(lambda m, x: m.config.gain, config=SimpleNamespace(gain=1)),
        lambda m: put("gain", 3)(m.config),
    ),
    "partial": (
        lambda: scaled(lambda m, x: m.gate(x), gate=functools.partial(F.elu, alpha=1.0)),
        put("gate", functools.partial(F.elu, alpha=3.0)),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_any_attribute_that_the_code_read_is_watched(name):
    make, change = CHANGES[name]
    plain, x = make(), torch.randn(3, 8)
    model = copy.deepcopy(plain)
    assert actfuse.fuse(model).fused
    change(model), change(plain)
    with pytest.warns(UserWarning, match="runs unfused.* changed"):
        assert torch.equal(model(x), plain(x))


def test_a_tensor_that_is_no_buffer_is_read_on_each_call(agree, device):
    def model():
        torch.manual_seed(0)
        module = scaled(lambda m, x: m.steps.add_(1).sqrt(), steps=torch.zeros(()))
        return module.to(device)

    fused, plain = model(), model()
    assert actfuse.fuse(fused).fused and fused.steps == 0
    fused.steps, plain.steps = torch.tensor(5.0), torch.tensor(5.0)
    assert agree(fused, plain, torch.randn(3, 8, device=device)) == ["mlp"]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g


def prunes(m, x):
    m.up.weight.data *= m.up.weight > 0
    return 1


def configures(m, x):
    m.after.gain = 5
    return 1


def with_closure():
    model = scaled(lambda m, x: m.noise(x))
    model.noise = lambda x: F.dropout(x, 0.5, model.training)
    return model.eval()


class ChecksType(Base):
    def forward(self, x):
        return super().forward(x) * (2 if torch.is_tensor(x) else 1)


class Doubles(nn.Tanh):
    def __call__(self, x):
        return super().__call__(x) * 2


LEFT = {
    "writes a weight": (lambda: scaled(prunes), ".data"),
    "writes to a child": (lambda: scaled(configures), "stores values"),
    "accumulates": (lambda: scaled(lambda m, x: torch.zeros(8).add_(x.mean())), "tensor"),
    "own generator": (
        lambda: scaled(lambda m, x: m.r.random() < 2, r=random.Random(0)),
        "r.random",
    ),
    "closure": (with_closure, "noise"),
    "reversed weight": (lambda: scaled(lambda m, x: Reverse.apply(m.gain)), "autograd function"),
    "meta, reversed": (
        lambda: scaled(lambda m, x: Reverse.apply(x)).to("meta"),
        "autograd function",
    ),
    "meta, type check": (lambda: ChecksType().to("meta"), "checks types"),
    "own __call__": (lambda: nn.Sequential(nn.Linear(8, 8), Doubles(), nn.Linear(8, 8)), "Doubles"),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_cannot_be_watched_is_left(name):
    make, reason = LEFT[name]
    report = actfuse.fuse(make())
    assert not report.fused and reason in report.left[0].reason


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_scripted_children_keep_their_parameters():
    model = scaled(lambda m, x: m.after(x))
    model.after = torch.jit.trace(nn.PReLU(), torch.ones(1))
    both = nn.Sequential(model, nn.Linear(8, 8), model.after, nn.Linear(8, 8))
    parameters = [id(p) for p in both.parameters()]
    report = actfuse.fuse(both)
    assert [entry.name for entry in report.fused] == ["0"]
    assert [id(p) for p in both.parameters()] == parameters


@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_fusing_again_respects_what_has_wrapped_the_module_since():
    x, wrapped, derived = torch.randn(3, 8), Base(), scaled(lambda m, x: m.gain)
    actfuse.fuse(nn.ModuleList([wrapped, derived]))
    wrapped.forward = functools.partial(wrapped.forward)  # as accelerate's hooks do
    parametrize.register_parametrization(derived, "gain", nn.Tanh())  # swaps the class, like FSDP
    expected = wrapped(x), derived(x)
    actfuse.fuse(nn.ModuleList([wrapped, derived]))
    torch.testing.assert_close((wrapped(x), derived(x)), expected)


def test_the_probe_leaves_pythons_generator_alone():
    class Jitter(nn.Module):
        def forward(self, x):
            return x * random.random()

    model = scaled(lambda m, x: m.after(x))
    model.after, state = Jitter(), random.getstate()
    assert actfuse.fuse(model).fused and random.getstate() == state


class Configured(Base):
    def forward(self, x):
        y = self.down(self.act(self.up(x))) * self.config.gain * self.sizes[0] * self.gain
        return y if self.mask is None else y * self.mask


def test_watched_attributes_pickle_and_compile(device):
    act = functools.partial(F.gelu, approximate="tanh")
    plain = Configured(act=act, config=SimpleNamespace(gain=2.0), sizes=[3]).to(device)
    model, x = copy.deepcopy(plain), torch.randn(3, 8, device=device)
    actfuse.fuse(model)
    model = pickle.loads(pickle.dumps(model))
    exported = torch.export.export(model, (x,), strict=True)
    assert "actfuse.forward" in str(exported.graph)
    torch.testing.assert_close(exported.module()(x), plain(x), rtol=1e-4, atol=1e-5)
