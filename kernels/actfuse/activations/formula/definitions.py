"""The functions that a formula may call, and the built-in activations as formulas.

A built-in's first spelling defines it for the high-precision check. A part of a formula that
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

# Each function that the kernels and the reference compute directly, besides the built-ins.
PRIMITIVES = (
    *("exp", "expm1", "log", "log1p", "sqrt", "abs", "sin", "cos", "atan"),
    *("sinh", "cosh", "asinh", "erf", "normal_cdf"),
)

# The other functions, as formulas whose parameters are the optional arguments. Names, defaults and
# derivatives at kinks are PyTorch's. A built-in uses its entry only if it is given an argument.
DERIVED = {
    "sign": "where(x > 0, 1, where(x < 0, -1, 0))",
    "square": "x^2",
    "rsqrt": "1 / sqrt(x)",
    "exp2": "2^x",
    "log2": "log(x) / log(2)",
    "log10": "log(x) / log(10)",
    "tan": "sin(x) / cos(x)",
    "coth": "1 / tanh(x)",
    "sech": "2 e^(-|x|) sigmoid(2|x|)",
    "csch": "1 / sinh(x)",
    "acosh": "log(x + sqrt(x - 1) sqrt(x + 1))",
    "atanh": "(log1p(x) - log1p(-x)) / 2",
    "erfc": "2 normal_cdf(-sqrt(2) x)",
    "relu6": "min(relu(x), 6)",
    "hardtanh": "min(max(x, min_val), max_val); min_val = -1, max_val = 1",
    "hardsigmoid": "min(relu(x + 3), 6) / 6",
    "hardswish": "where(x <= -3, 0, x * min(x / 6 + 0.5, 1))",
    "hardmish": "where(x < -2, 0, x * min(x / 2 + 1, 1))",
    "hardshrink": "where(|x| <= lambd, 0, x); lambd = 0.5",
    "softshrink": "where(|x| <= lambd, 0, x - where(x > 0, lambd, -lambd)); lambd = 0.5",
    "softsign": "x / (1 + |x|)",
    "tanhshrink": "x - tanh(x)",
    "logsigmoid": "-softplus(-x)",
    "celu": "where(x > 0, x, alpha * expm1(x / alpha)); alpha = 1",
    "elu": "where(x > 0, x, alpha * expm1(x)); alpha = 1",
    "leaky_relu": "where(x > 0, x, negative_slope * x); negative_slope = 0.01",
    "softplus": "softplus(beta * x) / beta; beta = 1",
    "prelu": "where(x > 0, x, weight * x); weight = 0.25",
    "swish_beta": "x * sigmoid(beta * x); beta = 1",
}
