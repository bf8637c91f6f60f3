"""The grammar of formulas: text to tree, and tree to canonical text.

    formula := [("y" | "f(x)") "="] sum [(";" | ",") "a" "=" ["-"] number]
    sum     := product (("+" | "-") product)*
    product := signed (("*" | "/") signed | power)*
    signed  := ("+" | "-") signed | power
    power   := atom [("^" | "**") signed]
    atom    := number | name | "(" sum ")" | "|" sum "|" | name "(" sum ("," sum)* ")"
             | "where" "(" sum comparison sum "," sum "," sum ")"

A tree holds only floats and names from the tables below, so no typed text reaches generated code.
"""

import difflib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

from actfuse.activations.builtin import BUILT_IN

MAX_LENGTH = 1000
MAX_LEVELS = 50
FLOAT32_MAX = 3.4028234663852886e38

CONSTANTS = {"e": math.e, "pi": math.pi}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_ARITY = {"min": 2, "max": 2, "pow": 2, "where": 3}
_UNARY = ("exp", "expm1", "log", "log1p", "sqrt", "abs", "sin", "cos", "atan", "erf")
_SYNONYMS = {"ln": "log", "arctan": "atan", "minimum": "min", "maximum": "max", "swish": "silu"}
_TYPESET = {
    "**": ["^"],
    "ax": ["a", "x"],  # longer runs stay errors: atanh(x) is not a * tanh(x)
    "xe": ["x", "e"],
    "\N{MINUS SIGN}": ["-"],
    "\N{MIDDLE DOT}": ["*"],
    "\N{DOT OPERATOR}": ["*"],
    "\N{MULTIPLICATION SIGN}": ["*"],
    "\N{SUPERSCRIPT TWO}": ["^", "2"],
    "\N{SUPERSCRIPT THREE}": ["^", "3"],
    "\N{LESS-THAN OR EQUAL TO}": ["<="],
    "\N{GREATER-THAN OR EQUAL TO}": [">="],
    "\N{GREEK SMALL LETTER PI}": ["pi"],
    "\N{GREEK SMALL LETTER SIGMA}": ["sigmoid"],
}
_NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NAME = re.compile(r"[A-Za-z_][A-Za-z_0-9]*")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|{_NAME.pattern}|\*\*|[<>=!]=|\S")
_HEAD = re.compile(r"\s*(y|f\s*\(\s*x\s*\))\s*=(?!=)")


class FormulaError(ValueError):
    """A formula cannot be used. `problem` is the reason alone, without the place in the text."""

    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(problem + place)
        self.problem = problem


@dataclass(frozen=True)
class Node:
    """`op` is "number", a variable, a constant, a function, a comparison, or one of the following.

    "+" and "*" take any number of operands, among which "neg" subtracts and "inv" divides.
    """

    op: str
    args: tuple["Node", ...] = ()
    value: float = 0.0
    at: int = field(default=0, compare=False)

    @cached_property
    def levels(self) -> int:
        return max((arg.levels + (self.op != "inv") for arg in self.args), default=0)

    @cached_property
    def is_constant(self) -> bool:
        variable = self.op in ("x", "a") or _start_of_a(self.op) is not None
        return not variable and all(arg.is_constant for arg in self.args)

    def walk(self) -> Iterator["Node"]:
        """Every node, operands first."""
        for arg in self.args:
            yield from arg.walk()
        yield self


@dataclass(frozen=True)
class Formula:
    tree: Node
    a: float | None  # the initial value of the learnable parameter, if it is used
    typed: str = field(compare=False)

    @property
    def text(self) -> str:
        """The formula's identity: it parses back to an equal `Formula` and depends on nothing."""
        text = _show(self.tree) + ("" if self.a is None else f"; a = {_number(self.a)}")
        return text if len(text) <= MAX_LENGTH else self.typed


def functions() -> list[str]:
    return [*_UNARY, *_ARITY, *BUILT_IN]


def is_reserved(name: str) -> bool:
    return name in ("x", "a", *CONSTANTS, *_SYNONYMS, *_TYPESET, *functions())


def parse(text: str) -> Formula:
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"a formula may have {MAX_LENGTH:,} characters, found {len(text):,}")
    return _Parser(text).formula()


def refuse(text: str, at: int, problem: str) -> NoReturn:
    """Raises an error that shows the text around position `at`, with a caret under it."""
    start = max(0, at - 40)
    shown = "".join(c if c.isprintable() else " " for c in text[start : at + 30])
    caret = " " * (at - start) + "^"
    raise FormulaError(problem, f", at character {at + 1} of the formula:\n  {shown}\n  {caret}")


def _start_of_a(op: str) -> float | None:
    return BUILT_IN[op].param_init if op in BUILT_IN else None


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        head = _HEAD.match(text)
        self.tokens = [
            (token, found.start())
            for found in _TOKEN.finditer(text, head.end() if head else 0)
            for token in _TYPESET.get(found[0], [found[0]])
        ]
        self.tokens.append(("", len(text)))
        self.index = 0
        self.open: list[str] = []  # the brackets, signs and exponents being read

    @property
    def token(self) -> str:
        return self.tokens[self.index][0]

    @property
    def at(self) -> int:
        return self.tokens[self.index][1]

    def take(self, *tokens: str) -> str:
        found = self.token if self.token in tokens else ""
        self.index += bool(found)
        return found

    def expected(self, what: str) -> NoReturn:
        found = repr(self.token) if self.token else "the end"
        refuse(self.text, self.at, f"expected {what}, found {found}")

    def need(self, *tokens: str) -> str:
        return self.take(*tokens) or self.expected(" or ".join(map(repr, tokens)))

    def node(self, op: str, *args: Node, at: int) -> Node:
        node = Node(op, args, at=at)
        self.limit(node.levels, at)
        return node

    def limit(self, levels: int, at: int) -> None:
        if levels > MAX_LEVELS:
            refuse(self.text, at, f"more than {MAX_LEVELS} levels of nesting")

    def inside(self, opener: str) -> Node:
        self.open.append(opener)
        self.limit(len(self.open), self.at)
        node = self.sum() if opener in "(|" else self.signed()
        self.open.pop()
        return node

    def formula(self) -> Formula:
        tree = self.sum()
        ops = [node.op for node in tree.walk()]
        starts = [start for op in ops if (start := _start_of_a(op)) is not None]
        a = starts[0] if starts else 1.0 if "a" in ops else None
        at = self.at
        if self.take(";", ","):
            if not (self.take("a") and self.take("=")):
                self.expected("'a = ' and its initial value (decimals take a point)")
            if a is None:
                refuse(self.text, at, "a has an initial value but is not used")
            a = (-1.0 if self.take("-", "+") == "-" else 1.0) * self.number().value + 0.0
        if self.token:
            self.expected("an operator or the end")
        if "x" not in ops:
            refuse(self.text, 0, "an activation must depend on x")
        return Formula(tree, a, self.text)

    def sum(self) -> Node:
        terms = [self.product()]
        while sign := self.take("+", "-"):
            term = self.product()
            terms.append(term if sign == "+" else self.node("neg", term, at=term.at))
        return self.node("+", *terms, at=terms[0].at) if terms[1:] else terms[0]

    def product(self) -> Node:
        factors = [self.signed()]
        while True:
            if sign := self.take("*", "/"):
                factor = self.signed()
                factors.append(factor if sign == "*" else self.node("inv", factor, at=factor.at))
            elif self.starts_factor():
                if factors[-1].op == "inv":
                    refuse(self.text, self.at, "ambiguous: for 1/2x write 1/(2x) or 1/2 * x")
                factors.append(self.power())
            else:
                return self.node("*", *factors, at=factors[0].at) if factors[1:] else factors[0]

    def starts_factor(self) -> bool:
        """Whether a factor follows with no "*" before it, as in 0.5x."""
        if self.token == "|":
            return [opener for opener in self.open if opener in "(|"][-1:] != ["|"]
        return self.token == "(" or bool(_NAME.fullmatch(self.token))

    def signed(self) -> Node:
        at = self.at
        if sign := self.take("+", "-"):
            operand = self.inside(sign)
            return operand if sign == "+" else self.node("neg", operand, at=at)
        return self.power()

    def power(self) -> Node:
        base = self.atom()
        if not self.take("^"):
            return base
        exponent = self.inside("^")
        bracketed = self.tokens[self.index - 1][0] == ")"
        if base.is_constant and not bracketed and self.starts_factor():
            refuse(self.text, self.at, "ambiguous: for e^2x write e^(2x) or e^2 * x")
        return self.node("^", base, exponent, at=base.at)

    def number(self) -> Node:
        if not _NUMBER.fullmatch(self.token):
            self.expected("a number")
        node = Node("number", value=float(self.token), at=self.at)
        if node.value > FLOAT32_MAX:
            refuse(self.text, self.at, "this number is too large for float32")
        self.index += 1
        return node

    def atom(self) -> Node:
        at = self.at
        if _NUMBER.fullmatch(self.token):
            return self.number()
        if leaf := self.take("x", "a", *CONSTANTS):
            return Node(leaf, at=at)
        if opener := self.take("(", "|"):
            inner = self.inside(opener)
            self.need(")" if opener == "(" else "|")
            return inner if opener == "(" else self.node("abs", inner, at=at)
        if not _NAME.fullmatch(self.token):
            self.expected("a number, a name or '('")
        return self.call()

    def call(self) -> Node:
        name, at = _SYNONYMS.get(self.token, self.token), self.at
        if name not in functions():
            known = ["x", "a", *CONSTANTS, *functions()]
            close = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
            refuse(self.text, at, f"unknown name {name[:40]!r} ({hint})")
        self.index += 1
        self.need("(")
        args = [self.inside("(")]
        if name == "where":
            args = [self.node(self.need(*COMPARISONS), args[0], self.inside("("), at=args[0].at)]
        while len(args) < _ARITY.get(name, 1):
            self.need(",")
            args.append(self.inside("("))
        self.need(")")
        return self.node("^" if name == "pow" else name, *args, at=at)


_RANK = {"+": 0, "*": 1, "neg": 2, "^": 3}


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")


def _show(node: Node, rank: int = 0) -> str:
    """The text of `node`, in brackets if it binds less tightly than `rank`."""
    op, args = node.op, node.args
    if op in ("+", "*"):
        inverse, sign = ("neg", "-") if op == "+" else ("inv", "/")
        text = _show(args[0], _RANK[op] + 1)
        for arg in args[1:]:
            symbol, operand = (sign, arg.args[0]) if arg.op == inverse else (op, arg)
            text += f" {symbol} {_show(operand, _RANK[op] + 1)}"
    elif op == "neg":
        text = "-" + _show(args[0], 2)
    elif op == "^":
        text = f"{_show(args[0], 4)}^{_show(args[1], 2)}"
    elif op in COMPARISONS:
        text = f" {op} ".join(map(_show, args))
    elif args:
        text = f"{op}({', '.join(map(_show, args))})"
    else:
        text = _number(node.value) if op == "number" else op
    return f"({text})" if _RANK.get(op, 4) < rank else text
