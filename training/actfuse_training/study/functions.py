"""An activation's properties, computed from its values from -20 to 20."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from actfuse.activations import get_activation
from actfuse.activations.formula.definitions import DEFINITIONS
from actfuse.saturation import FLAT_BELOW, value_and_slope

REACH = 20
_POINTS = 40_001  # a step of 0.001
_ROUNDING = 1e-12
_FORMULAS = {name: spellings[0] for name, spellings in DEFINITIONS.items()}
_FORMULAS["tanh"] = "(e^x - e^-x) / (e^x + e^-x)"  # its definition is spelled for precision


@dataclass(frozen=True)
class Properties:
    """For a learnable activation, they hold at its parameter's initial value."""

    name: str
    formula: str
    learnable: bool
    defined: bool  # finite everywhere
    monotonic: bool
    smooth: bool  # the derivative has no jump
    minimum: tuple[float, float] | None  # x and value, if the minimum is not at either end
    flat_tails: tuple[bool, bool]  # on the left, on the right


def sample(act: str, reach: float, points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, the value and the derivative, in float64."""
    half = points // 2  # linspace would step just past a pole at 0 or 1
    x = torch.arange(-half, half + 1, dtype=torch.float64) * reach / half
    value, slope = value_and_slope(act, x)
    return x.numpy(), value.numpy(), slope.numpy()


def _is_smooth(slope: np.ndarray) -> bool:
    """A jump is one change far larger than those a few points to either side."""
    change = np.abs(np.diff(slope))
    around = np.maximum(change[:-6], change[6:])
    return not (change[3:-3] > 10 * around + 1e-6).any()


@functools.cache
def _properties(name: str) -> Properties:
    x, value, slope = sample(name, REACH, _POINTS)
    finite = np.isfinite(value) & np.isfinite(slope)
    defined = bool(np.isfinite(value).all())
    tails = bool(abs(slope[0]) < FLAT_BELOW), bool(abs(slope[-1]) < FLAT_BELOW)
    x, value, slope = x[finite], value[finite], slope[finite]
    steps, noise = np.diff(value), _ROUNDING * (1 + np.abs(value[1:]))
    minimum = None
    if len(value) and value.min() < min(value[0], value[-1]) - _ROUNDING:
        # Adding zero turns -0.0 into 0.0.
        minimum = round(float(x[value.argmin()]), 6) + 0.0, float(value.min())
    return Properties(
        name=name,
        formula=_FORMULAS.get(name, name),
        learnable=get_activation(name).param_init is not None,
        defined=defined,
        monotonic=bool((steps >= -noise).all() or (steps <= noise).all()),
        smooth=bool(finite.all()) and _is_smooth(slope),
        minimum=minimum,
        flat_tails=tails,
    )


def properties(act: str) -> Properties:
    return _properties(get_activation(act).name)
