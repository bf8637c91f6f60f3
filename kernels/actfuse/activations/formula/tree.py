"""A parsed formula, and its canonical text.

A tree holds floats, names of known functions and names of parameters. Generated code refers to a
parameter by its position, so no typed text reaches it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

from actfuse.activations.builtin import BUILT_IN

MAX_LENGTH = 1000
MAX_LEVELS = 50
MAX_PARTS = 2000
MAX_PARAMS = 16
FLOAT32_MAX = 3.4028234663852886e38

CONSTANTS = {"e": math.e, "pi": math.pi}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class FormulaError(ValueError):
    """A formula cannot be used. `problem` is the reason alone, without the place in the text."""

    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(problem + place)
        self.problem = problem


def refuse(text: str, at: int, problem: str) -> NoReturn:
    """Raises an error that shows the text around position `at`, with a caret under it."""
    start = max(0, at - 40)
    shown = "".join(c if c.isprintable() else " " for c in text[start : at + 30])
    caret = " " * (at - start) + "^"
    raise FormulaError(problem, f", at character {at + 1} of the formula:\n  {shown}\n  {caret}")


@dataclass(frozen=True)
class Node:
    """`op` is "number", "param", "x", a constant, a function, or an operator.

    "+" and "*" take any number of operands, among which "neg" subtracts and "inv" divides. The
    first operand of "where" is a comparison, or an "and" or "or" of comparisons.
    """

    op: str
    args: tuple["Node", ...] = ()
    value: float = 0.0  # of a number
    name: str = ""  # of a parameter
    at: int = field(default=0, compare=False)  # its position in the typed text

    @cached_property
    def levels(self) -> int:
        return max((arg.levels + (self.op != "inv") for arg in self.args), default=0)

    @cached_property
    def parts(self) -> int:
        return 1 + sum(arg.parts for arg in self.args)

    @cached_property
    def is_constant(self) -> bool:
        return self.op not in ("x", "param") and all(arg.is_constant for arg in self.args)

    def walk(self) -> Iterator["Node"]:
        """Every node, operands first."""
        for arg in self.args:
            yield from arg.walk()
        yield self


@dataclass(frozen=True)
class Formula:
    tree: Node
    params: dict[str, float]  # the initial value of each learnable parameter
    typed: str = field(compare=False)

    @property
    def text(self) -> str:
        """The formula's identity: it parses back to an equal `Formula` and depends on nothing."""
        text = with_initial_values(show(self.tree), self.params)
        return text if len(text) <= MAX_LENGTH else self.typed


def with_initial_values(expression: str, params: dict[str, float]) -> str:
    values = ", ".join(f"{name} = {_number(value)}" for name, value in params.items())
    return f"{expression}; {values}" if params else expression


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")


_RANK = {"or": -2, "and": -1, "+": 0, "*": 1, "neg": 2, "^": 3}


def show(node: Node, rank: int = -2) -> str:
    """The text of `node`, in brackets if it binds less tightly than `rank`."""
    op, args = node.op, node.args
    if op in ("+", "*", "and", "or"):
        inverse, sign = ("neg", "-") if op == "+" else ("inv", "/")
        text = show(args[0], _RANK[op] + 1)
        for arg in args[1:]:
            symbol, operand = (sign, arg.args[0]) if arg.op == inverse else (op, arg)
            text += f" {symbol} {show(operand, _RANK[op] + 1)}"
    elif op == "neg":
        text = "-" + show(args[0], 2)
    elif op == "^":
        text = f"{show(args[0], 4)}^{show(args[1], 2)}"
    elif op in COMPARISONS:
        text = f" {op} ".join(map(show, args))
    elif args:
        implied = has_param(op) and args[1] == Node("param", name="a")  # prelu(x) is prelu(x, a)
        text = f"{op}({', '.join(map(show, args[:1] if implied else args))})"
    else:
        text = _number(node.value) if op == "number" else node.name or op
    return f"({text})" if _RANK.get(op, 4) < rank else text


def has_param(function: str) -> bool:
    """True for a built-in with a learnable parameter."""
    return function in BUILT_IN and bool(BUILT_IN[function].params)
