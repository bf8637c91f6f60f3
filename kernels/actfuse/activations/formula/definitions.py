"""The built-in activations as formulas.

The first spelling of each defines it for the high-precision check. A part of a formula that
`rewrite` brings into any of these forms is computed by the built-in's own code.
"""

_SELU = "1.0507009873554805 * where({}, x, 1.6732632423543772 * expm1(x))"

DEFINITIONS = {
    "identity": ["x"],
    "relu": ["max(x, 0)", "where(x > 0, x, 0)"],
    "relu2": ["relu(x)^2", "x * relu(x)", "where(x > 0, x^2, 0)", "where(x >= 0, x^2, 0)"],
    "prelu": ["where(x > 0, x, a * x)", "relu(x) + a * min(x, 0)"],
    "leaky_relu": ["where(x > 0, x, 0.01x)", "max(x, 0.01x)", "relu(x) + 0.01 * min(x, 0)"],
    "elu": [
        "where(x > 0, x, expm1(x))",
        "where(x >= 0, x, expm1(x))",
        "relu(x) + min(expm1(x), 0)",
    ],
    "selu": [
        _SELU.format("x > 0"),
        "1.0507009873554805 * (relu(x) + min(1.6732632423543772 * expm1(x), 0))",
    ],
    "sigmoid": ["1 / (1 + e^-x)"],
    "tanh": ["expm1(2x) * sigmoid(-2x)"],
    "softplus": ["log1p(e^x)", "relu(x) + log1p(e^-|x|)"],
    "gelu": ["x / 2 * (1 + erf(x / sqrt(2)))"],
    "gelu_tanh": ["x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715x^3)))"],
    "swish_beta": ["x * sigmoid(a * x)"],
    "silu": ["x * sigmoid(x)"],
    "quick_gelu": ["x * sigmoid(1.702x)"],
    "mish": ["x * tanh(softplus(x))"],
    "x2_sigmoid": ["x^2 * sigmoid(x)", "x * silu(x)"],
    "expm1_rational": ["expm1(x) / (1 + x^2)"],
}
