import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfuse.activations import get_activation
from actfuse.activations.formula.syntax import parse


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("x^2/(1+e^-x)", "x^2 / (1 + e^-x)"),
        ("0.5x", "0.5 * x"),
        ("f(x) = 2x(1+x)", "2 * x * (1 + x)"),
        ("y = x**2 sigmoid(x)\n", "x^2 * sigmoid(x)"),
        ("-x^2", "-x^2"),
        ("(-x)^2", "(-x)^2"),
        ("x^2^3", "x^2^3"),
        ("(x^2)^3", "(x^2)^3"),
        ("x - (1 - x) / (2 / x)", "x - (1 - x) / (2 / x)"),
        ("2e^x - 2e-3 + 2e-x", "2 * e^x - 0.002 + 2 * e - x"),
        ("x/(1+|x|) + 2|x-|x||", "x / (1 + abs(x)) + 2 * abs(x - abs(x))"),
        ("xe^-x^2", "x * e^-x^2"),
        ("x\N{SUPERSCRIPT TWO}\N{MIDDLE DOT}ln(\N{MINUS SIGN}x)", "x^2 * log(-x)"),
        ("x sigmoid(ax)", "x * sigmoid(a * x); a = 1"),
        ("prelu(x)", "prelu(x); a = 0.25"),
        ("where(x>=0,x,a x), a=-.5", "where(x >= 0, x, a * x); a = -0.5"),
    ],
)
def test_reads_formulas_as_people_type_them(typed, canonical):
    assert parse(typed).text == canonical


@pytest.mark.parametrize(
    ("text", "problem", "under_caret"),
    [
        ("x * tahn(x)", "unknown name 'tahn' .did you mean 'tanh'", "t"),
        ("asin(x)", "unknown name 'asin' .known functions", "a"),
        ("x sigmod(x)", "did you mean 'sigmoid'", "s"),
        ("b x", "unknown name 'b' .*declare it at the end: '; b = 1'", "b"),
        ("s relu(x) + c; s = 1, b = 0", "unknown name 'c'", "c"),
        ("a x + b; b = 0", "each needs its initial value", "a"),
        ("alpha x + beta", "each needs its initial value", "a"),
        ("e x; e = 2", "already taken", "e"),
        ("b x; b = 2, b = 3", "already taken", "b"),
        ("b x; b = 1/3", "a plain number", "/"),
        ("sigma(x - 1); sigma = 2", "ambiguous", "("),
        ("tanh^-1(x)", "ambiguous", "-"),
        ("tanh⁻¹(x)", "ambiguous", "⁻"),
        ("√2x", "ambiguous", "x"),
        ("x √2/π", "ambiguous", "/"),
        (r"\sqrt[3]{x}", r"expected '\('", "["),
        (r"\sin x^2", "ambiguous", "^"),
        (r"\frac12 x", "expected '.' or", "1"),
        ("a[0] + x", "ambiguous", "["),
        ("2½x", "expected a number", "2"),
        ("x * ~(x > 0)", "expected a number", "~"),
        ("f(z) = z + x", "the variable is 'z'", "x"),
        ("leaky_relu(x, slope=2)", "expected 'negative_slope'", "s"),
        ("relu(x, 2)", r"expected '\)'", ","),
        ("clamp(x)", "expected ','", ")"),
        ("x + celu(x, 0)", "divisor of zero", "c"),
        ("2 * X", "did you mean 'x'", "X"),
        ("x + * 2", "expected a number", "*"),
        ("tanh(x]", r"expected '\)'", "]"),
        ("tanh x", r"expected '\('", "x"),
        ("max(x)", "expected ','", ")"),
        ("where(x, 1, 2)", "expected '<'", ","),
        ("x > 0", "expected an operator", ">"),
        ("x 2", "expected an operator", "2"),
        ("0,5x", "decimals take a point", "5"),
        ("1/2x", "ambiguous", "x"),
        ("1/(1+e^-2x)", "ambiguous", "x"),
        ("x; a = 2", "not used", ";"),
        ("3 + pi", "must depend on x", "3"),
        ("x + 1e39", "too large", "1"),
        ("x + 9^9^9^9", "too large", "9"),
        ("x + exp(exp(exp(9)))", "too large", "e"),
        ("x * (x-x+9)^(x-x+9)^(x-x+9)", "too large", "x"),
        ("x * ((9x)^30)^30", "float32", "9"),
        ("x^1e30", "exponent", "1"),
        ("x / (1 - 1)", "divisor of zero", "1"),
        ("x + log(-1)", "undefined", "l"),
        ("(-2)^x", "must be positive", "-"),
        ("__import__('os').getcwd()", "unknown name '__import__'", "_"),
        ("x.real", "expected an operator", "."),
        ("x if x else 0", "expected '<'", "e"),
        ("x\x00", "expected an operator", " "),
    ],
)
def test_an_error_points_at_the_place(text, problem, under_caret):
    with pytest.raises(ValueError, match=problem) as caught:
        get_activation(text)
    _, shown, caret = str(caught.value).split("\n")
    assert shown[caret.index("^")] == under_caret


@pytest.mark.parametrize(
    "name", ["sinc", "cot", "erfi", "softmax", "hsigmoid", "gelu_new", "rrelu"]
)
def test_another_function_is_never_offered_as_a_spelling(name):
    with pytest.raises(ValueError, match="unknown name") as caught:
        parse(f"{name}(x)")
    assert "did you mean" not in str(caught.value)


def test_sixteen_parameters_and_no_more():
    def polynomial(n):
        terms, values = (f"c{i} x^{i}" for i in range(n)), (f"c{i} = {i}" for i in range(n))
        return f"{' + '.join(terms)}; {', '.join(values)}"

    assert list(parse(polynomial(16)).params.values()) == list(range(16))
    with pytest.raises(ValueError, match="at most 16 parameters"):
        parse(polynomial(17))


def test_a_bare_word_is_an_unknown_activation():
    with pytest.raises(ValueError, match=r"unknown activation 'gleu'.*formula.*gelu"):
        get_activation("gleu")


@pytest.mark.parametrize(
    "nest",
    [
        lambda n: "(" * n + "x" + ")" * n,
        lambda n: "tanh(" * n + "x" + ")" * n,
        lambda n: "-" * n + "x",
        lambda n: "x^" * n + "x",
        lambda n: "elu(x," * n + "x" + ")" * n,
    ],
)
def test_fifty_levels_and_no_more(nest):
    assert parse(parse(nest(50)).text) == parse(nest(50))
    for levels in (51, 140):
        with pytest.raises(ValueError, match="more than 50 levels"):
            parse(nest(levels))


def test_a_thousand_characters_and_no_more():
    longest = "x" + "+2x" * 333
    assert parse(parse(longest).text) == parse(longest)  # although its tidy form is longer
    with pytest.raises(ValueError, match="1,000 characters"):
        parse(longest + " ")


def test_a_rewrite_that_doubles_at_each_level_is_refused():
    with pytest.raises(ValueError, match="over 2,000 parts"):
        get_activation("log(e^x + e^" * 16 + "x" + ")" * 16)
    for opening, closing in (("hardswish(", ")"), ("(0 < ", " < 1)")):
        with pytest.raises(ValueError, match="over 2,000 parts"):
            get_activation(opening * 16 + "x" + closing * 16)


def test_the_deepest_formula_builds_under_the_default_recursion_limit():
    assert sys.getrecursionlimit() >= 1000
    assert get_activation("tanh(" * 50 + "x" + ")" * 50).kernel is not None


@settings(max_examples=100)
@given(st.data())
def test_canonical_text_parses_to_the_same_formula(any_formula, data):
    formula = parse(data.draw(any_formula))
    again = parse(formula.text)
    assert (again, again.text) == (formula, formula.text)


_PIECES = [
    *"xaeb1()[]{}|+-*/^,;=<&",
    *[".5", "1e9", "tanh", "where", "min", "elu", " if ", " else ", " or "],
    *["'", "\\", "#", "_", "é", "²", "₁", "√", "β", r"\frac", r"\sin", r"\begin{cases}", " ", "\n"],
]


@settings(max_examples=300)
@given(st.text(max_size=20) | st.lists(st.sampled_from(_PIECES), max_size=12).map("".join))
def test_any_text_parses_or_is_refused_with_a_place(text):
    try:
        formula = parse(text)
    except ValueError as error:
        assert "at character" in str(error) and str(error).endswith("^")
    else:
        assert parse(formula.text) == formula and formula.text.isascii()
