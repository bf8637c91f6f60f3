"""Each activation's value and derivative: kernels against float64, and float64 against mpmath."""

import mpmath as mp
import pytest
import torch

import actfuse
from actfuse import reference
from actfuse.accuracy import activation_errors, error_share, probe_inputs
from actfuse.activations import get_activation
from actfuse.kernels.launch import record_launches
from cases import DTYPES


def logistic(x):
    return 1 / (1 + mp.exp(-x))


EXACT = {
    "identity": lambda x: x,
    "relu": lambda x: max(x, 0),
    "relu2": lambda x: max(x, 0) ** 2,
    "prelu": lambda x: x if x > 0 else x / 4,
    "leaky_relu": lambda x: x if x > 0 else x / 100,
    "elu": lambda x: x if x > 0 else mp.expm1(x),
    "selu": lambda x: 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * mp.expm1(x)),
    "sigmoid": logistic,
    "tanh": mp.tanh,
    "softplus": lambda x: mp.log1p(mp.exp(x)),
    "gelu": lambda x: x * mp.ncdf(x),
    "gelu_tanh": lambda x: x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + 0.044715 * x**3))),
    "swish_beta": lambda x: x * logistic(x),
    "silu": lambda x: x * logistic(x),
    "quick_gelu": lambda x: x * logistic(1.702 * x),
    "mish": lambda x: x * mp.tanh(mp.log1p(mp.exp(x))),
    "x2_sigmoid": lambda x: x**2 * logistic(x),
    "expm1_rational": lambda x: mp.expm1(x) / (1 + x**2),
}


def value_and_slope(op, x, act, bias=None):
    init = get_activation(act).param_init
    param = None if init is None else x.new_full((1,), init)
    x = x.detach().requires_grad_()
    y = op(x, bias, act, param=param)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


def test_names():
    assert sorted(actfuse.list_activations()) == sorted(EXACT)
    assert get_activation("swish") is get_activation("silu")


@pytest.mark.parametrize("act", EXACT)
def test_reference_agrees_with_mpmath(act):
    sizes = [1e-20, 1e-6, 0.01, 0.3, 0.72, 1, 2.5, 6, 10, 19, 20, 21, 39.9, 40, 41, 90, 720]
    x = torch.tensor(sizes + [-size for size in sizes], dtype=torch.float64)
    found = value_and_slope(reference.bias_act, x, act)
    with mp.workdps(60):
        for point, value, slope in zip(x.tolist(), *(t.tolist() for t in found), strict=True):
            exact = EXACT[act](mp.mpf(point))
            assert abs(value - exact) <= 1e-9 * abs(exact) + 1e-14 * min(1, abs(point)), point
            exact = mp.diff(EXACT[act], mp.mpf(point), h=mp.mpf(10) ** -30)
            assert abs(slope - exact) <= 1e-9 * abs(exact) + 1e-13, point


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("act", EXACT)
def test_kernels_are_in_bounds_on_every_input(device, act, dtype):
    with record_launches() as launches:
        errors = activation_errors(act, dtype, device)
    assert [launch.name for launch in launches] == [
        "bias_act_forward_kernel",
        "bias_act_backward_kernel",
    ]
    assert errors.in_bounds, errors


@pytest.mark.parametrize("act", EXACT)
def test_the_sum_with_the_bias_is_not_rounded_to_16_bits(device, act):
    for dtype in DTYPES:
        x = (torch.randn(64, 128) * torch.logspace(-2, 1.6, 64)[:, None]).to(device, dtype)
        bias = torch.randn(128).to(device, dtype)
        value, slope = value_and_slope(actfuse.bias_act, x, act, bias)
        truth = value_and_slope(reference.bias_act, x.double(), act, bias.double())
        assert error_share(value, truth[0], x.double() + bias.double()) <= 1
        assert error_share(slope, truth[1]) <= 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("act", EXACT)
def test_reference_is_finite_wherever_the_truth_is(act, dtype):
    x = probe_inputs(dtype)
    truths = value_and_slope(reference.bias_act, x.double(), act)
    for found, truth in zip(value_and_slope(reference.bias_act, x, act), truths, strict=True):
        assert not found.isnan().any() and not truth.isnan().any()
        assert found[truth.abs() < 0.9 * torch.finfo(dtype).max].isfinite().all()
        assert found[truth.abs() > 1.1 * torch.finfo(dtype).max].isinf().all()


def test_gelu_reference_survives_the_overflow_of_onednn_with_avx512(monkeypatch):
    real = torch.nn.functional.gelu

    def overflowing(z):
        y = real(z)
        y.detach()[z > torch.finfo(z.dtype).max / 2] = torch.inf
        return y

    monkeypatch.setattr(torch.nn.functional, "gelu", overflowing)
    x = torch.tensor([2e38, -2e38, torch.inf])
    value, slope = value_and_slope(reference.bias_act, x, "gelu")
    assert value.tolist() == [x[0], 0, torch.inf] and slope[:2].tolist() == [1, 0]


@pytest.mark.parametrize("act", EXACT)
def test_nan_passes_and_kinks_have_pytorchs_slope(device, act):
    x = torch.tensor([torch.nan, 0.0, -0.0], device=device)
    value, slope = value_and_slope(actfuse.bias_act, x, act)
    assert value[0].isnan()
    torch.testing.assert_close(slope[1:], value_and_slope(reference.bias_act, x, act)[1][1:])


def test_expm1_rational_has_its_minimum_and_overflows_with_the_truth(device):
    x = torch.tensor([-0.72, 97.8, 98, 1e30], device=device)
    value, slope = value_and_slope(actfuse.bias_act, x, "expm1_rational")
    assert value[0].item() == pytest.approx(-0.33802, abs=1e-5) and slope[0].abs() < 1e-5
    assert value[1].isfinite() and (value[2:] == torch.inf).all()
    half = actfuse.bias_act(x.new_tensor([12, 16.7, 16.8]).half(), None, "expm1_rational")
    assert half.isinf().tolist() == [False, False, True]


@pytest.mark.parametrize("found", [1.0001, torch.nan, torch.inf, -1.0])
def test_the_measure_of_error_rejects(found):
    assert error_share(torch.tensor([found]), torch.ones(1, dtype=torch.float64)) > 1


def test_the_measure_of_error_rejects_a_clamped_overflow_and_lost_digits():
    top, huge = torch.tensor([65504.0]).half(), torch.tensor([1e6], dtype=torch.float64)
    assert error_share(top, huge) > 1
    tiny = torch.tensor([1e-8], dtype=torch.float64)
    assert error_share(torch.zeros(1), tiny, z=tiny) > 1
