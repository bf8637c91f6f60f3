"""Published activations, typed as papers, code and LaTeX sources have them."""

# ruff: noqa: E501, RUF001 (formulas stay on one line, with their typeset letters)

import math

import pytest
import torch
import torch.nn.functional as F

from actfuse.activations import get_activation
from actfuse.activations.formula.syntax import parse
from actfuse.saturation import value_and_slope

sigmoid, tanh, where = torch.sigmoid, torch.tanh, torch.where


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


PUBLISHED = {
    # Typeset
    "{e^x-1}/{1+x^2}": lambda x: x.expm1() / (1 + x * x),
    "x² / (1 + e⁻ˣ)": lambda x: x * F.silu(x),
    "x sigmoid(βx)": F.silu,
    "f(x) = x · σ(βx); β = 1.702": lambda x: x * sigmoid(1.702 * x),
    "ReLU(x)^2": lambda x: x.relu() ** 2,
    "0.5x[1 + erf(x/√2)]": F.gelu,
    "GELU(x) = xΦ(x)": F.gelu,
    "0.5x(1 + tanh[√(2/π)(x + 0.044715x³)])": gelu_tanh,
    "½x(1 + erf(x/√2))": F.gelu,
    "x + sin²(ax)/a": lambda x: x + x.sin() ** 2,
    "𝑥 tanh(ln(1 + 𝑒^𝑥))": F.mish,
    "x ⋅ ReLU6(x + 3) / 6": F.hardswish,
    "(√(x² + 1) − 1)/2 + x": lambda x: ((x * x + 1).sqrt() - 1) / 2 + x,
    "x / √(1 + αx²); α = 3": lambda x: x / (1 + 3 * x * x).sqrt(),
    "C(z) = z cos(z)": lambda x: x * x.cos(),
    "max(0, x) + min(0, α(exp(x/α) − 1))": F.celu,
    "1.7159 tanh(2x/3)": lambda x: 1.7159 * tanh(2 * x / 3),
    "x ln[1 + Sigmoid(x)]": lambda x: x * sigmoid(x).log1p(),
    "sgn(x) ln(1 + |x|)": lambda x: x.sign() * x.abs().log1p(),
    "x if −1 ≤ x ≤ 1 else sign(x)": F.hardtanh,
    "a₁x + e⁻ˣ / (1 + e⁻ˣ); a₁ = 0.1": lambda x: 0.1 * x + sigmoid(-x),
    "x erfc(−x/√2) / 2": F.gelu,
    "arsinh(x) + sech(x)": lambda x: x.asinh() + 1 / x.cosh(),
    # Python
    "x if x > 0 else exp(x) - 1": F.elu,
    "x * torch.tanh(x)": lambda x: x * tanh(x),
    "x * torch.tanh(F.softplus(x))": F.mish,
    "x * torch.tanh(torch.nn.functional.gelu(x))": lambda x: x * tanh(F.gelu(x)),
    "0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * np.power(x, 3))))": gelu_tanh,
    "0.5 * x * (1.0 + torch.erf(x / math.sqrt(2.0)))": F.gelu,
    "0.5 * x * torch.clamp(x + 2, min=0, max=2)": lambda x: x * (x + 2).clamp(0, 2) / 2,
    "np.clip(0.2 * x + 0.5, 0, 1)": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "F.leaky_relu(x, negative_slope=0.2)": lambda x: F.leaky_relu(x, 0.2),
    "x * (x > 0)": F.relu,
    "torch.where((x > -1) & (x < 1), x**2, abs(x))": lambda x: where(x.abs() < 1, x * x, x.abs()),
    "0 if x < -1 else (x + 1)**2 / 4 if x < 1 else x": lambda x: where(
        x < 1, (x + 1).relu() ** 2 / 4, x
    ),
    "where(-1 < x < 1, 0, x)": lambda x: F.hardshrink(x, 1),
    # LaTeX
    r"\frac{x}{1 + e^{-\beta x}}": F.silu,
    r"$\mathrm{TeLU}(x) = x \cdot \tanh\left(e^{x}\right)$": lambda x: x * tanh(x.exp()),
    r"x \, \operatorname{erf}\bigl(\ln(1 + e^x)\bigr)": lambda x: x * F.softplus(x).erf(),
    r"\frac{1}{2}\left(x + \sqrt{x^2 + b}\right); b = 4": lambda x: (x + (x * x + 4).sqrt()) / 2,
    r"x + \frac{1}{\alpha}\sin^{2}(\alpha x)": lambda x: x + x.sin() ** 2,
    r"\max\{0, x\} + \alpha_{n} \min\{0, x\}; \alpha_n = 0.2": lambda x: F.leaky_relu(x, 0.2),
    r"\frac{x}{1 + \lvert x \rvert}": F.softsign,
    r"x \cos x - \tanh x": lambda x: x * x.cos() - tanh(x),
    r"x e^{-e^{-x}}": lambda x: x * (-(-x).exp()).exp(),
    r"\frac{x}{2}\left[1 + \tanh\left[\sqrt{\frac{2}{\pi}}(x + 0.044715x^3)\right]\right]": gelu_tanh,
    r"\begin{cases} x & \text{if } x > 0 \\ \alpha(e^x - 1) & \text{otherwise} \end{cases}": F.elu,
    r"\begin{cases} 0, & x \le -3 \\ x, & x \geq 3 \\ x(x+3)/6, & -3 < x < 3 \end{cases}": F.hardswish,
}


@pytest.mark.parametrize("typed", PUBLISHED)
def test_a_published_formula_is_read_rightly(typed):
    x = torch.linspace(-4, 4, 24, dtype=torch.float64) + math.e / 100
    torch.testing.assert_close(value_and_slope(typed, x)[0], PUBLISHED[typed](x))
    text = get_activation(typed).name
    assert text.isascii() and parse(text).text == text


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("{e^x-1}/{1+x^2}", "expm1_rational"),
        ("x² / (1 + e⁻ˣ)", "x2_sigmoid"),
        ("x sigmoid(βx)", "swish_beta"),
        ("ReLU(x)^2", "relu2"),
        ("xΦ(x)", "gelu"),
        ("x if x > 0 else exp(x) - 1", "elu"),
    ],
)
def test_any_notation_for_a_built_in_takes_its_kernel(typed, name):
    assert get_activation(typed).kernel is get_activation(name).kernel
