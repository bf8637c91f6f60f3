"""The table of known instructions."""

import re
from collections.abc import Callable

from ptx_emulator.errors import KernelFault
from ptx_emulator.ptx import Instruction
from ptx_emulator.threads import Threads

Handler = Callable[[Threads, Instruction], None]

HANDLERS: dict[str, Handler] = {}
_FORMS: dict[str, re.Pattern[str]] = {}

# For the patterns.
INTEGER = "[bsu](16|32|64)"
FLOAT = "(f32|f64|b?f16|b?f16x2|f32x2)"


def handles(**forms: str) -> Callable[[Handler], Handler]:
    """Registers a function for some opcodes, each with a pattern of the modifiers it implements.

    Any other modifier might change the result, so it makes the instruction unknown. An opcode that
    is a Python keyword takes a trailing underscore.
    """

    def register(handler: Handler) -> Handler:
        for name, pattern in forms.items():
            HANDLERS[name.rstrip("_")], _FORMS[name.rstrip("_")] = handler, re.compile(pattern)
        return handler

    return register


def require_known(instruction: Instruction) -> None:
    form = _FORMS.get(instruction.opcode)
    if form is None or not form.fullmatch(".".join(instruction.modifiers)):
        raise KernelFault(f"unknown instruction: {instruction.text}")
