"""What each PTX instruction does, by NVIDIA's PTX manual. Each module registers its own."""

from ptx_emulator.instructions import arithmetic, conversion, movement, tensor_cores
from ptx_emulator.instructions.registry import HANDLERS, require_known

__all__ = ["HANDLERS", "arithmetic", "conversion", "movement", "require_known", "tensor_cores"]
