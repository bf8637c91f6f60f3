import warnings

import pytest
from hypothesis import strategies as st

import actfuse


def _formulas(unary, binary, leaves, size):
    def grow(inner):
        calls = st.builds(str.format, st.sampled_from(unary), inner)
        return calls | st.builds(str.format, st.sampled_from(binary), inner, inner)

    return st.recursive(st.sampled_from(leaves), grow, max_leaves=size).filter(_has_x)


def _has_x(text):
    return "x" in text.replace("exp", "").replace("max", "").replace("x2_", "")


@pytest.fixture(scope="session")
def any_formula():
    """Everything that the grammar allows, defined or not."""
    unary = ["-{}", "+{}", "({})", "|({})|", "({})^2", "({})^-x", "2({})", "log({})", "prelu({})"]
    binary = ["{} + {}", "{}-{}", "{}*{}", "{} / ({})", "({})**({})", "min({}, {})"]
    binary += ["where({} <= 1, {}, x)", "pow({}, {})", "({} if 0 < x < {} or x == 1 else 2)"]
    binary += ["hardtanh({}, max_val={})", "clamp({}, 0, {})", "prelu({}, {})", "({} > {})"]
    return _formulas(unary, binary, ["x", "a", "e", "pi", "3", ".5", "1e-3", "12.25"], 12)


@pytest.fixture(scope="session")
def defined_formula():
    """Formulas that are defined for every x and a, made of every function and unstable idiom."""
    names = ["sin", "cos", "atan", "erf", "abs", "exp", "expm1", *actfuse.list_activations()]
    names += ["sinh", "cosh", "asinh", "normal_cdf", "erfc", "sech", "softsign", "logsigmoid"]
    unary = [name + "({})" for name in names]
    unary += ["-({})", "({})^2", "({})^3", "sqrt(1 + ({})^2)", "log(2 + ({})^2)", "log1p(|({})|)"]
    unary += ["(1 + |({})|)^1.5", "(1 + ({})^2)^a", "2^({})", "1/(1 + e^({}))", "log(3 + e^({}))"]
    unary += ["(e^({}) - 1)", "(1 + tanh({}))", "(1 - sigmoid({}))", "(1 - erf({}))"]
    unary += ["(1 - cos({}))", "log(sigmoid({}))", "e^({0})/(2 + e^({0}))^2", "({} + 1)"]
    unary += ["log(cosh({}))", "(cosh({}) - 1)", "celu({}, a)", "(x + 2x^2 + a x^5) ({})"]
    binary = ["({} + {})", "({} - {})", "({}) * ({})", "({}) / (1 + ({})^2)", "min({}, {})"]
    binary += ["max({}, {})", "where(x > 0.1, {}, {})", "(e^({0}) - e^({1}))/(e^({0}) + e^({1}))"]
    return _formulas(unary, binary, ["x", "x", "(-x)", "(0.5x)", "(a x)", "a", "1", "0.3"], 5)


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", actfuse.FormulaWarning)
        yield
