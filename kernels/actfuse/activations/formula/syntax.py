"""The grammar of formulas: from tokens to a tree.

formula     := [name ["(" variable ")"] "="] expression [(";" | ",") declaration ("," ...)*]
declaration := name "=" ["-"] number
expression  := sum ["if" condition "else" expression]
condition   := conjunction ("or" conjunction)*
conjunction := comparison (("and" | "&") comparison)*
comparison  := sum (("<" | "<=" | ">" | ">=" | "==" | "!=") sum)+ | "(" condition ")"
sum         := product (("+" | "-") product)*
product     := signed (("*" | "/") signed | power)*
signed      := ("+" | "-") signed | power
power       := atom ["^" signed]
atom        := number | name | group | "|" sum "|" | root sign atom | fraction | cases
             | name ["^" number] "(" argument ("," argument)* ")"
group       := "(" (expression | condition) ")", or the same in [] or {}
"""

import functools
from collections.abc import Callable

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula import declarations, names
from actfuse.activations.formula.definitions import DEFINITIONS, DERIVED
from actfuse.activations.formula.tokens import BRACKETS, NAME, NUMBER, Reader
from actfuse.activations.formula.tree import (
    COMPARISONS,
    CONSTANTS,
    MAX_LENGTH,
    MAX_LEVELS,
    MAX_PARTS,
    Formula,
    FormulaError,
    Node,
    has_param,
)

_ROOT = "\N{SQUARE ROOT}"
_ONE, _ZERO = Node("number", value=1.0), Node("number")


def parse(text: str) -> Formula:
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"a formula may have {MAX_LENGTH:,} characters, found {len(text):,}")
    return _Parser(text).formula()


@functools.cache
def definition(function: str, arguments: int) -> Formula:
    """What a call of a built-in or a derived function means, given its number of arguments."""
    plain = function in BUILT_IN and arguments == 1
    return parse(DEFINITIONS[function][0] if plain else DERIVED[function])


class _Parser(Reader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.open: list[str] = []  # the brackets, signs and exponents being read
        declarations.skip_head(self)
        self.declared = declarations.take_declarations(self)

    def formula(self) -> Formula:
        tree = self.expression()
        if self.token:
            self.expected("an operator or the end")
        params = declarations.initial_values(self, tree, self.declared)
        if all(node.op != "x" for node in tree.walk()):
            self.refuse("an activation must depend on x", 0)
        return Formula(tree, params, self.text)

    # ---- Limits

    def node(self, op: str, *args: Node, at: int) -> Node:
        node = Node(op, args, at=at)
        self.limit_levels(node.levels, at)
        if node.parts > MAX_PARTS:  # a < u < b repeats u
            self.refuse(f"this has over {MAX_PARTS:,} parts", at)
        return node

    def limit_levels(self, levels: int, at: int) -> None:
        if levels > MAX_LEVELS:
            self.refuse(f"more than {MAX_LEVELS} levels of nesting", at)

    def inside(self, opener: str, rule: Callable[[], Node]) -> Node:
        self.open.append(opener)
        self.limit_levels(len(self.open), self.at)
        node = rule()
        self.open.pop()
        return node

    def joined(self, op: str, operands: list[Node]) -> Node:
        return self.node(op, *operands, at=operands[0].at) if operands[1:] else operands[0]

    # ---- Choices and conditions

    def expression(self, first: Node | None = None) -> Node:
        then = first or self.sum()
        if not self.take("if"):
            return then
        condition = self.condition()
        self.need("else")
        return self.node("where", condition, then, self.inside("else", self.expression), at=then.at)

    def condition(self, first: Node | None = None) -> Node:
        """`first` is its first operand, if that has been read."""
        alternatives: list[Node] = []
        tests = self.comparisons(first or self.sum())
        while word := self.take("and", "&", "or"):
            if word == "or":
                alternatives, tests = [*alternatives, self.joined("and", tests)], []
            tests += self.comparisons(self.sum())
        return self.joined("or", [*alternatives, self.joined("and", tests)])

    def comparisons(self, left: Node) -> list[Node]:
        """-1 < x < 1 is two."""
        signs = (*COMPARISONS, "=") if "cases" in self.open else COMPARISONS
        if self.token not in signs and left.op == "where" and left.args[1:] == (_ONE, _ZERO):
            return [left.args[0]]  # a condition in brackets
        tests: list[Node] = []
        while not tests or self.token in signs:
            sign, right = self.need(*signs), self.sum()
            tests.append(self.node("==" if sign == "=" else sign, left, right, at=left.at))
            left = right
        return tests

    def cases(self) -> Node:
        """LaTeX's rows of "value & condition". The last applies wherever no other does."""
        value = self.sum()
        self.take(",")
        self.need("&")
        self.take("if", "for")
        condition = None if self.take("otherwise", "else") else self.condition()
        self.take(",", ".")
        has_more = self.take("\\\\") and self.token != "\\end"
        if condition is None or not has_more:
            return value
        return self.node("where", condition, value, self.inside("cases", self.cases), at=value.at)

    # ---- Arithmetic

    def sum(self) -> Node:
        terms = [self.product()]
        while sign := self.take("+", "-"):
            term = self.product()
            terms.append(term if sign == "+" else self.node("neg", term, at=term.at))
        return self.joined("+", terms)

    def product(self) -> Node:
        factors = [self.signed()]
        while True:
            if sign := self.take("*", "/"):
                factor = self.signed()
                factors.append(factor if sign == "*" else self.node("inv", factor, at=factor.at))
            elif self.starts_factor():
                if factors[-1].op == "inv":
                    self.refuse("ambiguous: for 1/2x write 1/(2x) or 1/2 * x")
                if self.token == "[" and NUMBER.fullmatch(self.peek(1)) and self.peek(2) == "]":
                    self.refuse("ambiguous: for a[1] write a parameter a1, or a * 1")
                factors.append(self.power())
            else:
                return self.joined("*", factors)

    def starts_factor(self) -> bool:
        """Whether a factor follows with no "*" before it, as in 0.5x."""
        if self.token == "|":
            return [opener for opener in self.open if opener in ("(", "|")][-1:] != ["|"]
        is_name = NAME.fullmatch(self.token) and self.token not in names.KEYWORDS
        return bool(is_name) or self.token in (*BRACKETS, _ROOT, "\\frac", "\\begin")

    def signed(self) -> Node:
        at = self.at
        if sign := self.take("+", "-"):
            operand = self.inside(sign, self.signed)
            return operand if sign == "+" else self.node("neg", operand, at=at)
        return self.power()

    def power(self) -> Node:
        base = self.atom()
        if not self.take("^"):
            return base
        exponent = self.inside("^", self.signed)
        if base.is_constant and self.peek(-1) not in BRACKETS.values() and self.starts_factor():
            self.refuse("ambiguous: for e^2x write e^(2x) or e^2 * x")
        return self.node("^", base, exponent, at=base.at)

    def atom(self) -> Node:
        at = self.at
        if NUMBER.fullmatch(self.token):
            return self.number()
        if leaf := self.take("x", *CONSTANTS):
            return Node(leaf, at=at)
        if name := self.take(*self.declared, *names.CUSTOMARY_PARAMS):
            if name in names.LETTER_FUNCTIONS and self.token == "(":
                self.refuse(f"ambiguous: write {name} * (...) or {names.LETTER_FUNCTIONS[name]}")
            return Node("param", name=name, at=at)
        if self.token in BRACKETS:
            return self.group()
        if self.take("|"):
            inner = self.inside("|", self.sum)
            self.need("|")
            return self.node("abs", inner, at=at)
        if self.take(_ROOT):
            return self.node("sqrt", self.radicand(), at=at)
        if self.take("\\frac"):
            above, below = self.group(), self.group()
            return self.node("*", above, self.node("inv", below, at=below.at), at=at)
        if self.take("\\begin"):
            inner = self.inside("cases", self.cases)
            self.need("\\end")
            return inner
        if not NAME.fullmatch(self.token) or self.token in names.KEYWORDS:
            self.expected("a number, a name or '('")
        return self.call()

    def group(self) -> Node:
        closer = BRACKETS[self.need(*BRACKETS)]
        inner = self.inside("(", self.expression_or_indicator)
        self.need(closer)
        return inner

    def expression_or_indicator(self) -> Node:
        """In brackets, a condition is 1 where it holds and 0 elsewhere."""
        first = self.sum()
        if self.token not in (*COMPARISONS, "and", "&", "or"):
            return self.expression(first)
        return self.node("where", self.condition(first), _ONE, _ZERO, at=first.at)

    def radicand(self) -> Node:
        """Copied text loses the root's bar, and with it where the root ends."""
        if self.token in BRACKETS:
            return self.group()
        inner = self.inside(_ROOT, self.atom)
        if self.starts_factor() or self.token in ("/", "^"):
            self.refuse("ambiguous: put what is under the root in brackets")
        return inner

    # ---- Calls

    def call(self) -> Node:
        function, at = names.function_named(self.token), self.at
        if function is None:
            hint = names.hint_for(self.token, self.declared, self.peek(1) in BRACKETS)
            self.refuse(f"unknown name {self.token[:40]!r} ({hint})")
        self.index += 1
        exponent = self.function_exponent() if self.take("^") else None
        if self.text[at] == "\\" and self.token not in ("(", "{"):
            node = self.latex_call(function, at)
        else:
            closer = BRACKETS[self.need(*BRACKETS)]
            node = self.inside("(", functools.partial(self.arguments, function, at))
            self.need(closer)
        return node if exponent is None else self.node("^", node, exponent, at=at)

    def function_exponent(self) -> Node:
        """The 2 of sin^2(x)."""
        at = self.at
        exponent = self.number() if NUMBER.fullmatch(self.token) else None
        exponent = self.group() if exponent is None and self.token in BRACKETS else exponent
        if exponent is None or exponent.op != "number":
            self.refuse("ambiguous: for tan^-1(x) write atan(x) or 1 / tan(x)", at)
        return exponent

    def latex_call(self, function: str, at: int) -> Node:
        r"""\sin x, or \tanh[...]."""
        if self.token == "[" and function != "sqrt":  # \sqrt[3]{x} is a cube root
            self.index += 1
            node = self.inside("(", functools.partial(self.arguments, function, at))
            self.need("]")
            return node
        if function not in ("min", "max", "clamp", "pow", "where") and self.take("x"):
            if self.starts_factor() or self.token in ("/", "^"):
                self.refuse("ambiguous: put the function's argument in brackets")
            return self.applied(function, Node("x", at=at), {}, at)
        self.expected("'('")

    def arguments(self, function: str, at: int) -> Node:
        args = [self.condition() if function == "where" else self.expression()]
        for _ in range({"where": 2, "min": 1, "max": 1, "pow": 1}.get(function, 0)):
            self.need(",")
            args.append(self.expression())
        if args[1:]:
            node = self.node("^" if function == "pow" else function, *args, at=at)
            while function in ("min", "max") and self.take(","):
                node = self.node(function, node, self.expression(), at=at)
            return node
        if function != "clamp":
            return self.applied(function, args[0], self.options(function), at)
        node, bounds = args[0], self.options(function) or self.expected("','")
        for bound, op in (("min", "max"), ("max", "min")):
            node = self.node(op, node, bounds[bound], at=at) if bound in bounds else node
        return node

    def options(self, function: str) -> dict[str, Node]:
        """The arguments after the first, given by position or by name."""
        given: dict[str, Node] = {}
        if self.token != "," or function not in (*DERIVED, "clamp"):
            return given
        left = ["min", "max"] if function == "clamp" else list(definition(function, 2).params)
        while left and self.take(","):
            name = left[0]
            if self.peek(1) == "=":
                name = self.need(*left)
                self.index += 1
            left.remove(name)
            given[name] = self.expression()
        return given

    def applied(self, function: str, u: Node, options: dict[str, Node], at: int) -> Node:
        if not options:
            implied = [Node("param", name="a", at=at)] if has_param(function) else []
            return self.node(function, u, *implied, at=at)
        defaults = definition(function, 2).params
        args = [options.get(name) or _number_node(value) for name, value in defaults.items()]
        return self.node(function, u, *args, at=at)


def _number_node(value: float) -> Node:
    """The node that the text of `value` parses to."""
    size = Node("number", value=abs(value))
    return Node("neg", (size,)) if value < 0 else size
