"""Looks in a kernel's SASS for two faults of ptxas on Hopper, which the emulator cannot see.

The emulator runs the PTX that goes into ptxas. These checks read what comes out.
"""

import re
from collections.abc import Sequence

from actfuse.offline import Instruction

# These have no register as their result.
_NO_RESULT = ("ST", "LDGSTS", "BRA", "BAR", "RET", "R2P", "WARPSYNC")


def lint(code: Sequence[Instruction]) -> list[str]:
    successors = _successors(code)
    return [*_unwritten_uniform_reads(code, successors), *_clobbered_operands(code, successors)]


def _describe(instruction: Instruction) -> str:
    return f"{instruction.address:#x} {instruction.opcode} {', '.join(instruction.operands)}"


def _successors(code: Sequence[Instruction]) -> list[list[int]]:
    """For each instruction, the positions of those that can run next."""

    def position(address: str) -> int:  # the next one at or after it, since NOPs are left out
        return next(i for i, target in enumerate(code) if target.address >= int(address, 16))

    found = []
    for index, (_, guard, opcode, operands) in enumerate(code):
        following = [index + 1] if index + 1 < len(code) else []
        if opcode.startswith(("BRA", "CALL")):
            always_leaves = opcode.startswith("BRA") and not guard and len(operands) == 1
            found.append([position(operands[-1]), *([] if always_leaves else following)])
        else:
            ends = opcode.startswith("RET") or (opcode == "EXIT" and not guard)
            found.append([] if ends else following)
    return found


def _result_position(instruction: Instruction) -> int:
    """A predicate comes before the register that these write."""
    opcode, first = instruction.opcode, instruction.operands[0]
    return int(opcode.startswith("SHFL") or (opcode.startswith(("LOP3", "ULOP3")) and "P" in first))


def _written(instruction: Instruction, kind: str) -> set[int]:
    """The numbers of the registers that it writes. `kind` is R, or UR for uniform registers."""
    opcode = instruction.opcode
    result = re.fullmatch(kind + r"(\d+)", instruction.operands[_result_position(instruction)])
    if result is None or opcode.startswith(_NO_RESULT):
        return set()
    if opcode.startswith("HGMMA"):
        count = int(opcode.split("x")[1]) // 2
    elif opcode.startswith("LDSM") and opcode.endswith((".2", ".4")):
        count = int(opcode[-1])
    elif ".128" in opcode:
        count = 4
    else:
        count = 2 if ".64" in opcode or "WIDE" in opcode or opcode == "CS2R" else 1
    return set(range(int(result[1]), int(result[1]) + count))


def _uniform_reads(instruction: Instruction) -> set[int]:
    operands, read = instruction.operands, set()
    first_source = _result_position(instruction) + 1 if _written(instruction, "UR") else 0
    for operand in operands[first_source:]:
        for number in map(int, re.findall(r"UR(\d+)", operand)):
            if "gdesc" in operand:  # A's descriptor, unless A is in registers, and then B's
                read |= set(range(number + (2 if operands[1][0] == "R" else 0), number + 4))
            else:
                read |= {number, number + 1} if instruction.opcode == "UIADD3.64" else {number}
    return read


def _unwritten_uniform_reads(code: Sequence[Instruction], successors: list[list[int]]) -> list[str]:
    """A uniform register that some path reads before it writes, such as a wgmma descriptor's."""
    written_before: dict[int, frozenset[int]] = {0: frozenset()}  # on every path
    todo = [0]
    while todo:
        index = todo.pop()
        written = written_before[index] | _written(code[index], "UR")
        for following in successors[index]:
            common = written_before.get(following, written) & written
            if common != written_before.get(following):
                written_before[following] = common
                todo.append(following)
    return [
        f"{_describe(code[index])} reads UR{min(missing)}, which may be unwritten"
        for index, written in sorted(written_before.items())
        if (missing := _uniform_reads(code[index]) - written)
    ]


def _clobbered_operands(code: Sequence[Instruction], successors: list[list[int]]) -> list[str]:
    """A write to a register that an unfinished HGMMA still reads as its A operand."""

    def ends_group(instruction: Instruction) -> bool:
        return instruction.opcode.startswith("HGMMA") and "gsb0" in instruction.operands

    problems = []
    for start, matmul in enumerate(code):
        if not (matmul.opcode.startswith("HGMMA") and matmul.operands[1].startswith("R")):
            continue
        first = int(matmul.operands[1][1:])
        in_use = set(range(first, first + 4))
        # Each state is a position, and how many groups have been committed since the HGMMA.
        todo, seen = [(start + 1, int(ends_group(matmul)))], set()
        while todo:
            index, groups = state = todo.pop()
            instruction = code[index]
            is_wait = instruction.opcode.startswith("WARPGROUP.DEPBAR")
            if state in seen or (is_wait and groups > int(instruction.operands[1], 16)):
                continue
            seen.add(state)
            if _written(instruction, "R") & in_use:
                problems.append(f"{_describe(instruction)} overwrites A of {_describe(matmul)}")
                break
            groups = min(groups + ends_group(instruction), 8)
            todo += [(following, groups) for following in successors[index]]
    return problems
