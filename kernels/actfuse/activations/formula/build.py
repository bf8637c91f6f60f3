"""From a parsed formula to an `Activation`. It imports sympy, so it is imported on first use."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import sympy

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.guards import keeping_nan, with_tails
from actfuse.activations.formula.kernel_code import KernelCode
from actfuse.activations.formula.precision import cheap_functions
from actfuse.activations.formula.problems import problems
from actfuse.activations.formula.reference_code import reference_function
from actfuse.activations.formula.rewrite import same_built_in, stable_form
from actfuse.activations.formula.samples import Sample, kernel_samples, reference_samples, truths
from actfuse.activations.formula.symbols import ZERO, Expr, name_of, with_derivatives
from actfuse.activations.formula.tree import Formula, FormulaError
from actfuse.spec import Activation


class Built(NamedTuple):
    activation: Activation
    warnings: list[str]  # phrases that follow the formula in a sentence
    without_gradient: tuple[str, ...] = ()  # the parameters whose gradient is zero everywhere


def build(formula: Formula) -> Built:
    # A formula may first be met under torch.export, autocast or inference mode, or inside an op,
    # where autograd is off. All of those are per thread, and the check needs plain eager PyTorch.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_build, formula).result()


def _build(formula: Formula) -> Built:
    value, count = stable_form(formula), len(formula.params)
    known = truths(formula)
    if all(sample.truth is None for sample in known):
        raise FormulaError(f"the formula {formula.text} is undefined for every x")
    if same := same_built_in(value, count):
        found = problems(formula, kernel_samples(value, formula, known))
        return Built(replace(BUILT_IN[same], name=formula.text, params=formula.params), found)

    _, by_x, *by_params = with_derivatives(value, count)
    piecewise = any(map(_has_flat_piece, (by_x, *by_params)))
    stuck = [name for name, slope in zip(formula.params, by_params, strict=True) if slope == 0]
    value = keeping_nan(value, formula)

    def guarded_form(
        measure: Callable[..., list[Sample]],
    ) -> tuple[Expr, list[Sample], list[Sample]]:
        before = measure(value, formula, known)
        guarded = value if count else with_tails(value, before)
        return guarded, before, before if guarded == value else measure(guarded, formula, known)

    # Guarded separately: autograd multiplies in another order, and may need a guard that the
    # kernel does not.
    eager, _, eager_samples = guarded_form(reference_samples)
    fused, unguarded, samples = guarded_form(kernel_samples)
    outputs = with_derivatives(fused, count)
    if not any(sample.is_inexact(0) or sample.hides_overflow() for sample in unguarded):
        outputs[0] = value  # only the derivative needs the guard, so forward skips it
    worst = [e if e.is_broken() else k for e, k in zip(eager_samples, samples, strict=True)]
    code = KernelCode(outputs)
    kernel = code.function(() if count else cheap_functions(code))
    reference = reference_function(eager, count)
    activation = Activation(formula.text, reference, kernel, formula.params, piecewise)
    return Built(activation, problems(formula, worst), tuple(stuck))


def _has_flat_piece(derivative: Expr) -> bool:
    """Whether some branch of `derivative`, or of a built-in that it calls, is exactly zero."""
    for part in sympy.preorder_traversal(derivative):
        if name_of(part) == "where" and ZERO in part.args[1:]:
            return True
        if name_of(part) == "slope" and BUILT_IN[name_of(part.args[0])].piecewise:
            return True
    return False
