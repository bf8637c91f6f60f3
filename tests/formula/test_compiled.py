"""What only the compiled kernels show: a GPU's instructions flush subnormals and approximate."""

import warnings

import pytest
import torch

import actfuse
from actfuse.accuracy import error_share
from actfuse.activations import get_activation
from actfuse.kernels.launch import record_launches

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
