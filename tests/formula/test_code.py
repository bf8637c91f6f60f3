"""A Python function or module is read as a formula, wherever a name is accepted."""

import functools
import math
import pickle
import sys
import warnings
from types import SimpleNamespace

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from torch import nn

import actfuse
from actfuse.activations import get_activation, parse_act_option
from actfuse.activations.tracing import code as tracing
from actfuse.activations.tracing.operations import TEXTS
from actfuse.kernels.launch import record_launches


def telu(x):
    return x * torch.tanh(torch.exp(x))


class Swish(nn.Module):
    def __init__(self, beta=1.5, learnable=True, size=()):
        super().__init__()
        self.beta = nn.Parameter(torch.full(size, beta), learnable)
        self.register_buffer("shift", torch.tensor(0.1))

    def forward(self, x, gain=2):
        return gain * x * torch.sigmoid(self.beta * x) - self.shift


def as_researchers_write(x):
    root = torch.sqrt(torch.tensor(2.0))
    inside = (x > -1) & (x < 1)
    return torch.where(inside, torch.erf(x.float() / root).to(x.dtype), torch.zeros_like(x))


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (telu, "x * tanh(exp(x))"),
        (torch.tanh, "tanh"),
        (F.gelu, "gelu"),
        (functools.partial(F.leaky_relu, negative_slope=0.2), "leaky_relu(x, 0.2)"),
        (lambda x: x / (1 + torch.exp(-x)), "silu"),
        (lambda x: 2 * x, "2 * x"),
        (nn.Identity, "identity"),
        (nn.Mish, "mish"),
        (nn.PReLU(), "prelu"),
        (nn.PReLU(init=0.1), "prelu(x); a = 0.1"),
        (functools.partial(nn.GELU, "tanh"), "gelu_tanh"),
        (lambda: nn.ELU(0.5, inplace=True), "elu(x, 0.5)"),
        (timm.layers.activations_me.MishMe, "mish"),
        (nn.Sequential(nn.ReLU(), nn.Tanh()), "tanh(relu(x))"),
        (actfuse.ActivationLayer("x tanh(a x); a = 0.3"), "x * tanh(a * x); a = 0.3"),
        (Swish, "(2 * x) * sigmoid(beta * x) - 0.1; beta = 1.5"),
        (Swish(0.7, learnable=False), "(2 * x) * sigmoid(0.7 * x) - 0.1"),
        (as_researchers_write, "where(x > -1 and x < 1, erf(x / 1.4142135381698608), 0)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_code_becomes_a_formula(code, text):
    assert get_activation(code).name == text


def test_every_function_of_one_tensor_in_the_table_passes_the_check():
    homes = (F, torch, torch.special)
    skipped = 0
    for name in TEXTS:
        function = next((getattr(home, name) for home in homes if hasattr(home, name)), None)
        try:
            function(torch.ones(1)).sum()
        except (TypeError, RuntimeError, AttributeError):  # it needs more arguments
            skipped += 1
            continue
        if name not in ("min", "max", "zeros_like", "ones_like"):
            with warnings.catch_warnings(action="ignore"):
                assert get_activation(function).kernel is not None
    assert len(TEXTS) - skipped > 45


def test_code_runs_in_the_kernels_and_only_its_formula_is_stored(device):
    source = Swish().to(device)
    mlp = actfuse.FusedMlp(8, 16, source, device=device)
    assert list(mlp.act.state_dict()) == ["beta"] and mlp.act.beta is not source.beta
    stored = pickle.dumps(mlp)
    assert b"Swish" not in stored and b"test_code" not in stored
    x = torch.randn(5, 8, device=device)
    with record_launches() as launches:
        y = pickle.loads(stored)(x)
        torch.testing.assert_close(actfuse.bias_act(x, None, telu), telu(x))
    assert len(launches) >= 2
    torch.testing.assert_close(y, mlp.fc2(source(mlp.fc1(x))))


def test_code_can_be_named_and_given_other_initial_values():
    assert actfuse.define_activation("my_telu", telu) == get_activation("my_telu").name
    assert actfuse.define_activation("my_swish", Swish, beta=3).endswith("; beta = 3")
    assert actfuse.define_activation("my_gelu", nn.GELU) == get_activation("my_gelu").name == "gelu"
    assert actfuse.define_activation("hardswish", nn.Hardswish) == "hardswish(x)"
    for code in (Swish, nn.GELU):
        with pytest.raises(ValueError, match="it has no parameter gamma"):
            actfuse.define_activation("typo", code, gamma=3)


def with_backward(backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, dy):
            return backward(dy, 1 - ctx.saved_tensors[0].tanh() ** 2)

    return lambda x: Function.apply(x)


def hooked(module):
    module.register_forward_hook(lambda module, inputs, output: output + 1)
    return module


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda x: x.softmax(-1), "uses softmax, which is not an elementwise"),
        (lambda x: x - x.mean(), "uses mean"),
        (lambda x: x / x.shape[-1], "uses shape"),
        (lambda x: x.max(0)[0], "gives max an argument"),
        (lambda x: x * torch.rand_like(x), "uses rand_like"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be traced"),
        (lambda x: math.tanh(x), "cannot be traced"),
        (lambda x: x * x.detach().sigmoid(), "uses detach"),
        (lambda x: x > 0, "not one float tensor"),
        (lambda x: (x, x), "not one float tensor"),
        (lambda x, y: x * y, "cannot be traced"),
        (nn.Sequential(nn.Dropout(), nn.ReLU()), "dropout"),
        (nn.RReLU, "training mode"),
        (nn.Linear(4, 4), "neither a scalar nor a vector"),
        (nn.LayerNorm, "calling it without arguments failed"),
        (Swish(size=(4,)), "beta has 4 elements"),
        (Swish().to("meta"), "meta device"),
        (hooked(nn.ReLU()), "hooks"),
        (with_backward(lambda dy, slope: dy), "gradients are not those"),
        (with_backward(lambda dy, slope: dy.clamp(-100, 100) * slope), "gradients are not those"),
        (lambda x: x.tanh() * (2 if torch.is_tensor(x) else 1), "values are not those"),
    ],
)
def test_other_code_is_refused_with_the_reason(code, reason):
    with pytest.raises(ValueError, match=f"^[^\n]* cannot be an activation: [^\n]*{reason}[^\n]*$"):
        get_activation(code)


def test_an_autograd_function_with_the_true_gradient_is_accepted():
    assert get_activation(with_backward(lambda dy, slope: dy * slope)).name == "tanh"


MINE = """
import torch
from neighbour_of_mine import GAIN
open(__file__ + ".ran", "w").close()

class Bent(torch.nn.Module):
    def forward(self, x):
        return GAIN * torch.atan(x)

def gelu(x):
    return x * x
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "neighbour_of_mine.py").write_text("GAIN = 3")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "mine.py"


@pytest.mark.parametrize(
    ("option", "name", "act"),
    [
        ("swish", "silu", "silu"),
        ("x tanh(e^x)", None, "x * tanh(e^x)"),
        ("f(x) = x tanh(e^x)", None, "x * tanh(e^x)"),
        ("x tanh(ax); a = 2", None, "x * tanh(a * x); a = 2"),
        ("telu = x tanh(e^x)", "telu", "x * tanh(e^x)"),
        ("TeLU(x) = x tanh(e^x)", "TeLU", "x * tanh(e^x)"),
        ("defined_before", "defined_before", "2 * x"),
        ("baseline = gelu", "baseline", "gelu"),
        ("mine.py:Bent", "Bent", "3 * atan(x)"),
        ("square = mine.py:gelu", "square", "x * x"),
    ],
)
def test_a_command_lines_option(option, name, act, mine):
    actfuse.define_activation("defined_before", "2x")
    path = list(sys.path)
    assert parse_act_option(option) == (name, act) and sys.path == path


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("other.py:Bent", "there is no file other.py"),
        ("mine.py:Bnet", "no function or module named 'Bnet'; it defines Bent, gelu"),
        ("mine.py:gelu", "must not be that of a built-in"),
        ("relu = x tanh(x)", "must not be that of a built-in"),
        ("broken.py:f", "importing broken.py failed: ZeroDivisionError"),
    ],
)
def test_a_bad_option_gets_one_line(option, message, mine):
    mine.with_name("broken.py").write_text("1 / 0")
    with pytest.raises(ValueError, match=f"^.*{message}.*$"):
        parse_act_option(option)


def test_no_other_text_imports_a_file(mine):
    layer = actfuse.ActivationLayer("relu")
    layer.name = "mine.py:Bent"  # as a file could have it
    for use in (get_activation, actfuse.ActivationLayer, lambda _: layer(torch.ones(1))):
        with pytest.raises(ValueError, match="only the command line"):
            use("mine.py:Bent")
    assert not mine.with_name("mine.py.ran").exists()


def test_code_first_met_under_compile(device):
    def function(x):
        return actfuse.bias_act(x, None, telu)

    x = torch.randn(4, 16, device=device)
    with record_launches() as launches:
        y = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    assert launches
    torch.testing.assert_close(y, telu(x))


def test_a_function_is_traced_again_only_if_what_it_reads_has_changed(monkeypatch):
    traced, trace = [], tracing._formula_of
    monkeypatch.setattr(tracing, "_formula_of", lambda *args: traced.append(1) or trace(*args))
    gain, config = 2, SimpleNamespace(gain=2)
    functions = (lambda x: gain * torch.atan(x)), (lambda x: config.gain * torch.atan(x))
    assert {get_activation(functions[0]).name for _ in range(3)} == {"2 * atan(x)"}
    assert len(traced) == 1 and get_activation(functions[1]).name == "2 * atan(x)"
    gain = config.gain = 3
    assert {get_activation(function).name for function in functions} == {"3 * atan(x)"}
