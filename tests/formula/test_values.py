import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import actfuse
from actfuse.accuracy import activation_errors, probe_inputs
from actfuse.activations import get_activation
from actfuse.activations.formula.definitions import DEFINITIONS, DERIVED, PRIMITIVES
from actfuse.activations.formula.kernel_code import KernelCode
from actfuse.activations.formula.precise import evaluate, mp
from actfuse.activations.formula.precision import cheap_functions
from actfuse.activations.formula.reference_code import reference_function
from actfuse.activations.formula.rewrite import stable_form
from actfuse.activations.formula.simulation import simulate
from actfuse.activations.formula.symbols import PARAMS, name_of, rebuild, with_derivatives
from actfuse.activations.formula.syntax import parse
from actfuse.kernels.launch import record_launches


def run(op, act, z, a=None):
    """The value and the slopes by z and by a, with one `a` for each element."""
    z = z.detach().requires_grad_()
    init = get_activation(act).param_init
    a = None if init is None else torch.full_like(z, init if a is None else a).requires_grad_()
    y = op(z, None, act, param=a)
    leaves = [z] if a is None else [z, a]
    return y.detach(), *torch.autograd.grad(y.sum(), leaves, materialize_grads=True)


def truth(text, points, a):
    """The same by central differences in 512 bits, and whether every point is free of kinks."""
    tree, h, a = parse(text).tree, mp.ldexp(1, -100), mp.mpf(a)

    def f(x, a):
        return evaluate(tree, x, {"a": a})

    rows = []
    for x in map(mp.mpf, points.tolist()):
        value = f(x, a)
        slopes = [(f(x + h, a) - value) / h, (f(x, a + h) - value) / h]
        lefts = [(value - f(x - h, a)) / h, (value - f(x, a - h)) / h]
        smooth = all(abs(left - right) < 1e-9 for left, right in zip(lefts, slopes, strict=True))
        rows.append([float(v) if smooth else math.nan for v in (value, *slopes)])
    return torch.tensor(rows, dtype=torch.float64).T


def evaluated(derivative, z, a):
    """A symbolic derivative in float64. The slopes of built-ins, which it names, by autograd."""

    def slope(name, u):
        u = u.detach().requires_grad_()
        return torch.autograd.grad(get_activation(name).reference(u, None).sum(), u)[0]

    slopes = {}

    def as_param(part):
        if name_of(part) == "slope":
            inner = part.args[0]
            values = slope(name_of(inner), run_reference(inner.args[0]))
            slopes[PARAMS[1 + len(slopes)]] = values
            return list(slopes)[-1]
        return part.args[0] if name_of(part) == "group" else part

    def run_reference(expr):
        params = [a, *slopes.values(), a]
        return reference_function(expr, len(params))(z, params) + z * 0

    return run_reference(rebuild(derivative, as_param))


POINTS = torch.tensor([-2.31, -0.77, -0.013, 0.21, 0.93, 1.87])


@settings(max_examples=120)
@given(st.data())
def test_rewriting_and_both_derivatives_agree_with_high_precision(defined_formula, data):
    text = data.draw(defined_formula)
    expected = truth(text, POINTS, 0.75)
    assume(expected.abs().max() < 1e6)
    value = stable_form(parse(text))
    z = POINTS.double().requires_grad_()
    a = torch.full_like(z, 0.75).requires_grad_()
    y = reference_function(value, 1)(z, a) + z * 0
    eager = torch.stack([y, *torch.autograd.grad(y.sum(), [z, a], materialize_grads=True)])
    torch.testing.assert_close(eager, expected, rtol=1e-8, atol=1e-8)
    _, *derivatives = with_derivatives(value, 1)
    for derivative, true in zip(derivatives, expected[1:], strict=True):
        torch.testing.assert_close(evaluated(derivative, z, a), true, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@settings(max_examples=30)
@given(st.data())
def test_generated_kernels_agree_with_high_precision(on, defined_formula, data):
    if actfuse.backend(on) == "eager":
        pytest.skip("needs Triton's interpreter: run with TRITON_INTERPRET=1")
    text = data.draw(defined_formula)
    expected = truth(text, POINTS, 0.75)
    assume(expected.abs().max() < 100)
    with warnings.catch_warnings(action="ignore"), record_launches() as launches:
        found = torch.stack(run(actfuse.bias_act, text, POINTS.to(on), 0.75)).double().cpu()
    assert len(launches) >= 2
    torch.testing.assert_close(found, expected[: len(found)], rtol=1e-4, atol=2e-5)


def test_every_built_in_has_a_definition_with_its_values():
    assert set(DEFINITIONS) == set(actfuse.list_activations())
    for name, spellings in DEFINITIONS.items():
        found = torch.stack(run(actfuse.reference.bias_act, name, POINTS.double(), 0.75))
        for text in spellings:
            torch.testing.assert_close(found, truth(text, POINTS, 0.75)[: len(found)], msg=text)
            assert get_activation(text).kernel is get_activation(name).kernel


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("x^2/(1+e^-x)", "x2_sigmoid"),
        ("x*x*exp(x)/(exp(x)+1)", "x2_sigmoid"),
        ("(e^x-1)/(1+x^2)", "expm1_rational"),
        ("e^x/(x^2+1) - 1/(x^2+1)", "expm1_rational"),
        ("x tanh(ln(1+e^x))", "mish"),
        ("0.5x + 0.5x erf(x * 0.70710678)", "gelu"),
        ("0.5x(1+tanh(0.7978845608x(1+0.044715x^2)))", "gelu_tanh"),
        ("0.5x(1+tanh(x/2))", "silu"),
        ("(e^x-e^-x)/(e^x+e^-x)", "tanh"),
        ("(1-e^(-2x))/(1+e^(-2x))", "tanh"),
        ("2/(1+e^(-2x))-1", "tanh"),
        ("x/(1+e^(-ax)); a = 2", "swish_beta"),
        ("max(0,x)+min(0,e^x-1)", "elu"),
        ("where(x <= 0, 0, x)", "relu"),
    ],
)
def test_a_rearranged_built_in_takes_the_built_in_kernel(text, name):
    assert get_activation(text).kernel is get_activation(name).kernel


@pytest.mark.parametrize(
    "text",
    [
        "x + 1",
        "x sigmoid(x + 1)",
        "x sigmoid(1.70201x)",
        "min(gelu(x), 1e6)",
        "where(x >= 0, x, 0)",
    ],
)
def test_a_near_miss_does_not(text):
    kernels = [get_activation(name).kernel for name in actfuse.list_activations()]
    assert get_activation(text).kernel not in kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "text",
    [
        "x * erf(softplus(x))",
        "x * tanh(e^x)",
        "x * log(1 + sigmoid(x))",
        "x / sqrt(1 + x^2)",
        "x^3 / (1 + e^-x)",
        "e^x / (1 + e^x + e^(2x))",
        "atan(x) + x / (1 + |x|)",
        "x * cos(x)",
        "max(0, x) + min(0, a(e^x - 1)); a = 0.5",
        "where(x > 0, log(1 + x), -log(1 - x))",
        "sqrt(relu(x))",
        "x + sin(ax)^2 / a",
        "log(1 + relu(x)) + relu(x)^1.5",
        "asinh(x)",
        "sinh(x)",
        "log(cosh(x))",
    ],
)
def test_generated_kernels_meet_the_bounds_of_the_built_ins(text, dtype, device):
    with record_launches() as launches:
        errors = activation_errors(text, dtype, device)
    assert launches and errors.in_bounds, errors


@pytest.mark.parametrize(
    ("text", "points"),
    [
        ("log(1 + erf(x / sqrt(2)))", [-12.0, -9.0, -5.0]),
        ("x sqrt(1 + erf(x))", [-9.5, -9.0, -6.0]),
        ("tanh(a e^x / (|x| + e^x))", [41.0, 43.0]),
    ],
)
def test_a_tail_is_right_where_the_rest_of_the_formula_magnifies_it(text, points, device):
    z = torch.tensor(points)
    for op in (actfuse.bias_act, actfuse.reference.bias_act):
        with warnings.catch_warnings(action="ignore"):
            found = torch.stack(run(op, text, z.to(device), 0.75)).double().cpu()
        torch.testing.assert_close(found, truth(text, z, 0.75)[: len(found)], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("text", ["(e^x - 1) / (2 + x^2)", "e^(2x) - e^x", "x e^(-e^-x)"])
def test_no_finite_input_gives_nan_and_overflow_is_not_hidden(text, device):
    z = probe_inputs(torch.bfloat16).float().flatten().to(device)
    for op in (actfuse.bias_act, actfuse.reference.bias_act):
        y, slope = run(op, text, z)
        assert not y.isnan().any() and slope[z < 40].isfinite().all()
        assert (y[z > 128] == (z[z > 128] if text.startswith("x") else math.inf)).all()


@pytest.mark.parametrize("text", ["where(x > 1, 1, 0)", "min(6, max(x, -1))", "x - x + 2"])
def test_nan_in_gives_nan_out(text, device):
    z = torch.tensor([math.nan, 2.0], device=device)
    for op in (actfuse.bias_act, actfuse.reference.bias_act):
        assert op(z, None, text).isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("text", "slopes"),
    [
        ("min(max(x, 0), 6)", [0, 0]),
        ("max(x, 0.25x)", [0.25, 1]),
        ("|x|^1.5 + |x - 6|", [-1, 3.67]),
    ],
)
def test_slopes_at_kinks(text, slopes, device):
    for op in (actfuse.bias_act, actfuse.reference.bias_act):
        found = run(op, text, torch.tensor([0.0, 6.0], device=device))[1]
        assert found.tolist() == pytest.approx(slopes, abs=0.005)


def test_second_derivatives_pass_through_an_undefined_branch():
    z = torch.tensor([-2.0, 0.5, 3.0], dtype=torch.float64, requires_grad=True)
    a = torch.tensor([0.7], dtype=torch.float64, requires_grad=True)

    def function(z, a):
        return actfuse.bias_act(z, None, "where(x > 0, a sqrt(1 + x), x^2)", param=a)

    assert torch.autograd.gradgradcheck(function, (z, a))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log(3x)", "undefined for x <= 0$"),
        ("sqrt(x - 2.5)", "undefined for x < 2.5$"),
        ("sqrt(1 - x^2)", "x < -1 and x > 1; it has no finite derivative at x = -1 and x = 1"),
        ("log(x^2 - 4)", "undefined for -2 <= x <= 2$"),
        ("1 / (x - 0.3)^2", "undefined for x = 0.3$"),
        ("x / (1 - e^-x)", "undefined for x = 0"),
        ("x^a", "undefined for x < 0"),
        ("1000 (sqrt(1 + x^2 / 1e4) - 1)", "loses accuracy in float32"),
    ],
)
def test_definition_says_where_a_formula_fails(text, message):
    with pytest.warns(actfuse.FormulaWarning, match=message):
        actfuse.define_activation("holed", text)


def test_a_formula_that_is_defined_nowhere_is_refused():
    with pytest.raises(ValueError, match="undefined for every x"):
        actfuse.define_activation("nowhere", "log(-1 - x^2)")


def test_the_slope_of_a_quotient_with_a_huge_divisor(device):
    x = torch.tensor([10.0, 50, 70, 80], device=device, requires_grad=True)
    with warnings.catch_warnings(action="ignore", category=actfuse.FormulaWarning):  # e^x past 88
        y = actfuse.bias_act(x, None, "x e^x / (1 + e^x + e^(a x))", param=x.new_ones(1))
    (slope,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(slope, torch.full_like(x, 0.5), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("text", "eager"),
    [
        ("where(x > 0, x^3, 0)", lambda x, a: torch.where(x > 0, x, 0) ** 3),
        ("min(max(x, -1), 1)", lambda x, a: x.clamp(-1, 1)),
        ("sqrt(relu(x))", lambda x, a: x.relu().sqrt()),
        ("a relu2(x)", lambda x, a: a.detach() * x.relu().square()),
        ("max(x, a)", lambda x, a: torch.where(x > a, x, a)),
    ],
)
def test_an_infinite_gradient_stops_at_a_flat_piece(text, eager, device):
    x = torch.tensor([-2.0, 0.5, 3.0], device=device, requires_grad=True)
    a, dy = torch.ones_like(x, requires_grad=True), torch.full_like(x, math.inf)
    expected = torch.autograd.grad(eager(x, a), x, dy)[0]
    assert expected[0] == 0
    param = None if get_activation(text).param_init is None else a
    for op in (actfuse.bias_act, actfuse.reference.bias_act):
        assert torch.equal(torch.autograd.grad(op(x, None, text, param=param), x, dy)[0], expected)


def test_a_formula_without_a_flat_piece_pays_for_no_select():
    for text in ("x tanh(e^x)", "where(x > 0, x, 0.2x)", "x / sqrt(1 + x^2)"):
        assert not get_activation(text).piecewise


@pytest.mark.parametrize("precise", [True, False])
def test_the_simulation_computes_what_the_kernels_do(precise, device):
    """Any function of `tl` in a built-in or a primitive must be known to the simulation."""
    texts = [*actfuse.list_activations(), *(f"{name}(1.5 + sin(x))" for name in PRIMITIVES)]
    z = torch.tensor(
        [-5e3, -2.5, -0.125, 0.375, 3.0], dtype=torch.float32 if precise else torch.half
    )
    for text in texts:
        act = get_activation(text)
        a = None if act.param_init is None else torch.tensor(act.param_init)
        found = [result.to(z.dtype) for result in simulate(act.kernel, z.float(), a, precise)]
        expected = [result.cpu() for result in run(actfuse.bias_act, text, z.to(device))]
        torch.testing.assert_close(found, expected, msg=text)


def test_a_cheaper_form_is_used_only_where_its_error_stays_small():
    def cheap(text):
        return cheap_functions(KernelCode(with_derivatives(stable_form(parse(text)), 0)))

    assert cheap("x atan(x)") == ["atan"]
    assert cheap("10 atan(x) - 10") == []  # the error of atan is all that is left at x = tan(1)
    assert cheap("tanh(x) (10 atan(x) - 10)") == ["tanh"]


X = torch.tensor([-4.0, -3, -2, -1, -0.5, -0.3, 0, 0.2, 0.5, 1, 3, 6, 7], dtype=torch.float64)
IN_TORCH = {
    **{
        f"{name}(x)": getattr(F, name, None) or getattr(torch, name)
        for name in DERIVED.keys() - {"coth", "sech", "csch", "hardmish", "prelu", "swish_beta"}
    },
    **{f"{name}(x)": getattr(torch, name) for name in ("sinh", "cosh", "asinh")},
    "normal_cdf(x)": torch.special.ndtr,
    "coth(x)": lambda x: 1 / x.tanh(),
    "sech(x)": lambda x: 1 / x.cosh(),
    "csch(x)": lambda x: 1 / x.sinh(),
    "hardmish(x)": lambda x: torch.where(x < -2, 0, torch.where(x < 0, x * (x + 2) / 2, x)),
    "prelu(x, 0.1)": lambda x: F.leaky_relu(x, 0.1),
    "swish_beta(x, 2)": lambda x: x * torch.sigmoid(2 * x),
    "leaky_relu(x, 0.2)": lambda x: F.leaky_relu(x, 0.2),
    "elu(x, alpha=0.5)": lambda x: F.elu(x, 0.5),
    "celu(x, 2)": lambda x: F.celu(x, 2),
    "softplus(x, beta=2)": lambda x: F.softplus(x, 2),
    "hardtanh(x, max_val=3)": lambda x: F.hardtanh(x, max_val=3),
    "softshrink(x, 1)": lambda x: F.softshrink(x, 1),
    "clamp(x, -1.1, 2.2)": lambda x: x.clamp(-1.1, 2.2),
    "clamp(x, max=2.2)": lambda x: x.clamp(max=2.2),
    "where(-1 < x <= 1 or x > 3 and x != 7, x, 0)": lambda x: (
        x * ((x > -1) & (x <= 1) | (x > 3) & (x != 7))
    ),
}


@pytest.mark.parametrize("text", sorted(IN_TORCH))
def test_functions_have_pytorchs_values_and_kinks(text, device):
    x = X.clone().requires_grad_()
    y = IN_TORCH[text](x)
    expected = torch.stack([y.detach(), torch.autograd.grad(y.sum(), x)[0]])
    defined = expected.isfinite().all(0)
    with warnings.catch_warnings(action="ignore"), record_launches() as launches:
        for op, z in ((actfuse.reference.bias_act, X), (actfuse.bias_act, X.float().to(device))):
            found = torch.stack(run(op, text, z)).double().cpu()
            torch.testing.assert_close(
                found[:, defined], expected[:, defined], rtol=1e-5, atol=1e-6
            )
    assert launches and defined.sum() > 2
