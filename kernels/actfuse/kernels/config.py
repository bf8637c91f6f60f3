"""Tile sizes, grid sizes, and the compile-time arguments that the kernels share."""

import functools
import inspect
from typing import Any, NamedTuple

import torch

from actfuse.kernels.launch import INTERPRETED
from actfuse.spec import Spec


class TileConfig(NamedTuple):
    """How a kernel divides its work among programs."""

    block_m: int  # rows of a tile
    block_n: int  # columns of a tile; in the matmul kernels, hidden units
    block_k: int = 0  # epilogue kernels: the depth of one step of a matmul
    num_warps: int = 4
    num_stages: int = 3
    max_registers: int | None = None  # for each thread. Fewer let more programs share an SM

    @property
    def options(self) -> dict[str, int]:
        """The launch options, under Triton's names."""
        limit = {} if self.max_registers is None else {"maxnreg": self.max_registers}
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, **limit}


def constants(kernel: Any, spec: Spec, config: TileConfig) -> dict[str, Any]:
    """The compile-time arguments in `kernel`'s signature, and its launch options."""
    return _constants(kernel.fn, spec, config)  # the plain function is quicker to hash


@functools.cache
def _constants(function: Any, spec: Spec, config: TileConfig) -> dict[str, Any]:
    cheaper = spec.act.bf16_kernel if spec.dtype == torch.bfloat16 else None
    known = {
        "WIDTH": spec.width,
        "HIDDEN": spec.hidden,
        "OUT_WIDTH": spec.out_width,
        "TILE": row_tile(spec.width),
        "OUT_TILE": row_tile(spec.out_width),
        "ACT": cheaper or spec.act.kernel,
        "PRECISE": spec.dtype == torch.float32,  # the activation must keep fp32's digits
        "PIECEWISE": spec.act.piecewise,
        "PARAMS": len(spec.act.params),
        "PER_UNIT": spec.per_unit,
        "GATED": spec.gated,
        "NORM": spec.norm,
        "EPS": spec.eps,
        "RESIDUAL": spec.residual,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
    }
    names = inspect.signature(function).parameters
    return {name: value for name, value in known.items() if name in names} | config.options


def cdiv(count: int, size: int) -> int:
    """As `triton.cdiv`, without the microsecond that its wrapper adds to every call."""
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def row_tile(width: int) -> int:
    """The width of the equal tiles that hold whole rows: the least padding with at most five."""
    whole = max(16, next_power_of_two(width))
    sizes = [size for size in (whole, whole // 2, whole // 4, whole // 8) if size >= min(32, whole)]
    return min((s for s in sizes if cdiv(width, s) <= 5), key=lambda size: cdiv(width, size) * size)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """The GPU's number of SMs. Without a GPU, a few: enough to exercise the partial sums."""
    if INTERPRETED or device.type != "cuda":
        return 4
    return torch.cuda.get_device_properties(device).multi_processor_count


def interpreter_block_m(rows: int, cols: int) -> int:
    """The cheapest tile height for the interpreter, where a program costs about 2^18 elements."""
    heights = [1 << n for n in range(14) if cols << n <= 2**20 or n == 0]
    return min(heights, key=lambda height: cdiv(rows, height) * (2**18 + height * cols))


def elementwise_config(rows: int, width: int, area: int = 4096) -> TileConfig:
    """Tiles for a memory-bound kernel. By default each of 128 threads gets 32 elements."""
    if INTERPRETED:
        block_n = min(next_power_of_two(width), 2**12)
        return TileConfig(block_m=interpreter_block_m(rows, block_n), block_n=block_n)
    return _elementwise_config(width, area)


@functools.cache
def _elementwise_config(width: int, area: int) -> TileConfig:
    """The tile width that pads least. At a tie, the widest."""
    block_n = min((128, 64, 32), key=lambda cols: cdiv(width, cols) * (cols + 1))
    return TileConfig(block_m=area // block_n, block_n=block_n)


def elementwise_splits(rows: int, width: int, config: TileConfig, device: torch.device) -> int:
    """Among how many programs a memory-bound kernel with column sums divides the rows.

    Twelve programs for each SM make whole waves whether 2, 3, 4 or 6 of them fit on one.
    """
    wanted = 12 * multiprocessors(device) // cdiv(width, config.block_n)
    return max(1, min(cdiv(rows, config.block_m), wanted))
