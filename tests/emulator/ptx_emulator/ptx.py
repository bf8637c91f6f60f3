"""Parses the PTX text of one kernel."""

import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple


class Address(NamedTuple):
    """[base + offset]"""

    base: "str | int"
    offset: int


# A register or a symbol, the bits of a constant, an address, or a {vector} of registers.
Operand = str | int | Address | list[str | int]

_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_PARAMETER = re.compile(r"\.param \.[a-z](\d+)[^,\n]*?(\w+),?\n")
_TABLE = re.compile(r"^\.global .*\.b8 (\S+)\[(\d+)\] = \{(.*)\};", re.MULTILINE)
_JUMP_TABLE = re.compile(r"(\S+):\s*\.branchtargets([^;]*);")
_LOCAL = re.compile(r"\.local .*\.b8\s+\w+\[(\d+)\]")


@dataclass(slots=True)
class Instruction:
    """`@!p add.rn.f32 a, b, c` has opcode `add`, modifiers (`rn`, `f32`) and a negated guard."""

    opcode: str
    modifiers: tuple[str, ...]
    operands: list[Operand]
    guard: str | None
    guard_negated: bool
    text: str  # for error messages, with the line of Python that it came from

    @property
    def type(self) -> str:
        return self.modifiers[-1]


@dataclass
class Kernel:
    name: str
    parameters: list[str]  # in the order of a launch's arguments
    local_bytes: int  # for each thread
    tables: dict[str, bytes]  # constants in global memory, which libdevice's sine has
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)  # lists of labels, for `brx`


def parse(text: str) -> Kernel:
    header, body = text[text.index(".entry") :].split("\n{", 1)
    local = _LOCAL.search(body)
    kernel = Kernel(
        name=re.findall(r"\.entry (\w+)", header)[0],
        parameters=[name for _, name in _PARAMETER.findall(header)],
        local_bytes=int(local[1]) if local else 0,
        tables={
            name: bytes(map(int, values.split(","))).ljust(int(size), b"\0")
            for name, size, values in _TABLE.findall(text)
        },
    )
    kernel.jump_tables = {
        name: labels.replace(",", " ").split() for name, labels in _JUMP_TABLE.findall(body)
    }
    body, source_line = _JUMP_TABLE.sub("", body), ""
    for line in re.split(r"\n\s*\.(?:file|section)", body)[0].splitlines():
        code, _, comment = line.partition("//")
        if code.lstrip().startswith(".loc\t"):
            source_line = comment.strip()
            continue
        for statement in code.split(";"):
            statement = statement.lstrip("{} \t").rstrip()  # inline assembly comes in braces
            if statement.endswith(":"):
                kernel.labels[statement[:-1]] = len(kernel.instructions)
            elif statement and not statement.startswith("."):
                kernel.instructions.append(_instruction(statement, source_line))
    return kernel


def _instruction(statement: str, source_line: str) -> Instruction:
    negation, guard, name, operands = _STATEMENT.findall(statement)[0]
    opcode, *modifiers = name.replace("::cta", "").split(".")
    return Instruction(
        opcode=opcode,
        modifiers=tuple(modifiers),
        operands=[_operand(text.strip()) for text in _OPERAND.findall(operands)],
        guard=guard or None,
        guard_negated=bool(negation),
        text=f"{' '.join(statement.split())[:100]} ({source_line})",
    )


def _operand(text: str) -> Operand:
    if text.startswith("{"):
        return [_scalar(item.strip()) for item in text[1:-1].split(",")]
    if text.startswith("["):
        base, _, offset = text[1:-1].partition("+")
        return Address(_scalar(base.strip()), int(offset.strip() or "0", 0))
    if "|" in text:  # two predicates
        return [item.strip() for item in text.split("|")]
    return _scalar(text)


def _scalar(text: str) -> str | int:
    if text.startswith(("global_smem", "__local_depot")):  # each is the start of its own space
        return int(text.partition("+")[2] or "0")
    if text.startswith(("0f", "0d")):
        return int(text[2:], 16)
    if re.fullmatch(r"\d+\.\d+", text):
        return struct.unpack("I", struct.pack("f", float(text)))[0]
    return int(text.rstrip("U"), 0) if text[0].isdigit() or text[0] == "-" else text
