"""What only the compiled kernels show: a GPU's instructions flush subnormals and approximate."""

import warnings

import pytest
import torch

import actfuse
from actfuse import offline
from actfuse.accuracy import activation_errors, error_share
from actfuse.activations import get_activation
from actfuse.kernels.launch import record_launches
from ptx_emulator.numbers import ApproximationError, approximation_error

pytestmark = pytest.mark.emulator


@pytest.fixture(autouse=True)
def undefined_at_zero_is_fine(no_unexpected_warning):
    warnings.simplefilter("ignore", actfuse.FormulaWarning)


def value_and_slope(op, text, z):
    z, init = z.clone().requires_grad_(), get_activation(text).param_init
    y = op(z, None, text, param=None if init is None else z.new_full((1,), init))
    return y.detach(), torch.autograd.grad(y.sum(), z)[0]


@pytest.mark.parametrize(
    "text",
    [
        "sqrt(relu(x))",
        "1 / sqrt(|x|)",
        "1 / |x|",
        "log(|x|)",
        "x log(|x|)",
        "|x|^a; a = 0.3",
        "sqrt(|sin(x)|)",
    ],
)
def test_subnormal_inputs_are_within_the_bounds(text):
    sizes = torch.tensor([1e-45, 1e-42, 1e-40, 4e-39, 1e-38, 2e-38, 1e-30, 1.0])
    z = torch.cat([sizes, -sizes])
    with record_launches() as launches:
        y, slope = value_and_slope(actfuse.bias_act, text, z)
    true_y, true_slope = value_and_slope(actfuse.reference.bias_act, text, z.double())
    assert launches
    assert error_share(y, true_y, z) <= 1 and error_share(slope, true_slope) <= 1


def test_a_quotient_of_subnormals():
    z = torch.tensor([1e-44, -1e-40, 1e-38])
    for op in (actfuse.bias_act, actfuse.reference.bias_act):
        torch.testing.assert_close(op(z, None, "tanh(x) / x"), torch.ones(3))


# Instructions an element of `bias_act` in bf16 on sm_90, forward and backward, with some room.
BUDGETS = {
    "x erf(softplus(x))": (30, 55),
    "x + sin(ax)^2/a": (40, 66),
    "x log(1 + sigmoid(x))": (19, 39),
    "x atan(x)": (22, 38),
    "log(1 + relu(x))": (15, 29),
}


@pytest.mark.parametrize("text", BUDGETS)
def test_instruction_counts(text):
    launches = offline.bias_act_launches(text)[:2]
    for launch, budget in zip(launches, BUDGETS[text], strict=True):
        assert offline.resources(launch).instructions_per_element <= budget


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "text", [*BUDGETS, "x cos(x)", "x tanh(e^x)", "relu(x)^1.3", "asinh(x)", "sinh(x)"]
)
def test_the_bounds_hold_with_the_hardwares_largest_errors(text, dtype):
    for error in (ApproximationError.HIGH, ApproximationError.LOW):
        with approximation_error(error), record_launches() as launches:
            errors = activation_errors(text, dtype, "cpu")
        assert launches and errors.in_bounds, (error, errors)
