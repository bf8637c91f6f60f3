"""Splits a formula into tokens, and gives typeset, LaTeX and Python notation their plain forms."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from actfuse.activations.formula.tree import FLOAT32_MAX, Node, refuse

NUMBER = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
NAME = re.compile(r"[A-Za-z_][A-Za-z_0-9]*")
BRACKETS = {"(": ")", "[": "]", "{": "}"}

_GREEK = {
    chr(code): unicodedata.name(chr(code)).split()[-1].lower().replace("lamda", "lambda")
    for code in range(ord("\N{GREEK SMALL LETTER ALPHA}"), ord("\N{GREEK SMALL LETTER OMEGA}") + 1)
} | {"\N{GREEK CAPITAL LETTER PHI}": "Phi", "\N{MICRO SIGN}": "mu"}
_HALF = "\N{VULGAR FRACTION ONE HALF}"

# For each plain form, as tokens with spaces between them: its other spellings.
_SPELLINGS = {
    "": r"$ \, \; \: \! \quad \qquad \displaystyle \left \right \big \Big \bigg \Bigg "
    r"\bigl \bigr \Bigl \Bigr \biggl \biggr",
    "-": "\N{MINUS SIGN} \N{EN DASH}",
    "*": "\N{MIDDLE DOT} \N{DOT OPERATOR} \N{MULTIPLICATION SIGN} \N{ASTERISK OPERATOR} "
    r"\cdot \times \ast",
    "^": "**",
    "<=": "\N{LESS-THAN OR EQUAL TO} \\le \\leq \\leqslant",
    ">=": "\N{GREATER-THAN OR EQUAL TO} \\ge \\geq \\geqslant",
    "!=": "\N{NOT EQUAL TO} \\ne \\neq",
    "<": r"\lt",
    ">": r"\gt",
    "|": r"\lvert \rvert \vert",
    "{": r"\{",
    "}": r"\}",
    r"\frac": r"\frac \dfrac \tfrac",
    "( 1 / 2 )": _HALF,
}
_PLAIN = {other: plain.split() for plain, others in _SPELLINGS.items() for other in others.split()}

_MODULES = "torch|nn|functional|special|F|np|numpy|math|jnp|jax"
_TOKEN = re.compile(
    rf"""
    (?P<cases> \\(?:begin|end) ) \s*\{{\s*cases\s*\}}
    | \\(?:operatorname|mathrm|textrm|text) \s*\{{\s* (?P<upright> {NAME.pattern} ) \s*\}}
    | (?P<letter> [{"".join(_GREEK)}] | \\[A-Za-z]+ ) (?P<suffix> _[A-Za-z0-9]* )?
    | (?:(?:{_MODULES})\.)* (?P<name> {NAME.pattern} )
    | {NUMBER.pattern} {_HALF}? | \*\* | [<>=!]= | \\. | \S
    """,
    re.VERBOSE,
)
_BRACED_SUBSCRIPT = re.compile(r"\{([A-Za-z0-9]+)\}")


class Token(NamedTuple):
    text: str
    at: int  # its position in the typed text


def tokenize(text: str) -> list[Token]:
    """Ends with an empty token."""
    plain = "".join(_normal(c) if _style(c) == "<font>" else c for c in text)  # italic letters
    return [*_tokens(plain), Token("", len(text))]


def _style(character: str) -> str:
    """Unicode's tag for a variant of a plain character, such as "<super>"."""
    return unicodedata.decomposition(character).partition(" ")[0]


def _normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _run_end(text: str, start: int, style: str) -> int:
    """Where the characters of this style end."""
    return next((i for i in range(start, len(text)) if _style(text[i]) != style), len(text))


def _tokens(text: str) -> Iterator[Token]:
    end = 0
    while found := _TOKEN.search(text, end):
        at, end = found.span()
        if _style(text[at]) == "<super>":
            end = _run_end(text, at, "<super>")
            words = ["^", "(", *(token.text for token in _tokens(_normal(text[at:end]))), ")"]
        elif found[0] in _PLAIN or found[0] == "\\ ":
            words = _PLAIN.get(found[0], [])
        elif name := found["name"] or found["upright"] or _letter_name(found):
            name, end = _with_subscript(name, text, end)
            words = [name]
        else:
            words = [found["cases"] or found[0]]
        yield from (Token(word, at) for word in words)


def _letter_name(found: re.Match[str]) -> str:
    """The name for a Greek letter or a LaTeX command, if that is what was found."""
    letter = found["letter"] or ""
    return _GREEK.get(letter, letter.lstrip("\\")) + (found["suffix"] or "")


def _with_subscript(name: str, text: str, end: int) -> tuple[str, int]:
    """a_{1}, and a with a typeset subscript 1, are both a_1. Returns the name and its end."""
    if name.endswith("_") and (braced := _BRACED_SUBSCRIPT.match(text, end)):
        return name + braced[1], braced.end()
    after = _run_end(text, end, "<sub>")
    return (f"{name}_{_normal(text[end:after])}", after) if after > end else (name, end)


class Reader:
    """A position in a formula's tokens."""

    def __init__(self, text: str) -> None:
        self.text, self.tokens, self.index = text, tokenize(text), 0

    @property
    def token(self) -> str:
        return self.peek(0)

    @property
    def at(self) -> int:
        return self.tokens[self.index].at

    def peek(self, offset: int) -> str:
        return self.tokens[min(self.index + offset, len(self.tokens) - 1)].text

    def take(self, *tokens: str) -> str:
        found = self.token if self.token in tokens else ""
        self.index += bool(found)
        return found

    def need(self, *tokens: str) -> str:
        return self.take(*tokens) or self.expected(" or ".join(map(repr, tokens)))

    def expected(self, what: str) -> NoReturn:
        self.refuse(f"expected {what}, found {repr(self.token[:40]) if self.token else 'the end'}")

    def refuse(self, problem: str, at: int | None = None) -> NoReturn:
        refuse(self.text, self.at if at is None else at, problem)

    def number(self) -> Node:
        if not NUMBER.fullmatch(self.token):
            self.expected("a number")
        node = Node("number", value=float(self.token), at=self.at)
        if node.value > FLOAT32_MAX:
            self.refuse("this number is too large for float32")
        self.index += 1
        return node
