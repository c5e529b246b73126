"""The cost model: how long a kernel takes, from what it does and the GPU's description.

`fuse` asks it what to recompute, what to merge and what to split, and `tile` what fits in
registers. A kernel waits for memory or for arithmetic, whichever is slower. Memory is slower with
too few programs, and what overflows the registers is moved again.
"""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.dialects import graph
from pipeline.dialects.kern import SIZE_MULTIPLE
from pipeline.symbolic import INF
from pipeline.targets.gpu import Gpu

# For one element. Any other function takes one.
INSTRUCTIONS = {
    **dict.fromkeys(graph.MATH, 20),
    **dict.fromkeys(("sin", "cos", "tan", "pow", "lgamma", "philox"), 45),
    **dict.fromkeys(("exp", "fast_exp", "exp2", "div", "rem", "sqrt"), 8),
    **dict.fromkeys(("rsqrt", "floor", "ceil", "trunc", "rint"), 2),
}
INDEXED_INSTRUCTIONS = 6  # for an element of a pad, a `cat` or a gather: its address and its mask
MOST_STREAMS = 24  # tensors of which a thread's registers hold 8 elements each

_PROGRAM_BYTES_PER_US = 27_000  # what one program streams, allowing for the wait on the last one
_NARROW_SHARE = 0.6  # of that, where it loads one element at a time
_REDUCING_SHARE = 0.95  # of the memory's speed, for programs that stop to combine their lanes
_L2_PRICE = 1 / 3  # of a byte from L2, against one from memory
_INSTRUCTION_US = 0.003  # that an instruction waits for the one before it


@dataclass(frozen=True)
class Work:
    """What a kernel does."""

    bytes: float  # to and from memory
    points: float = 0
    instructions: float = 0  # at each point
    streams: int = 0  # the large tensors that it touches
    reduces: bool = False
    programs: float = INF  # that it has independent work for
    narrow: bool = False
    row: int = 0  # the points of a reduction whose result is used along the same row
    row_loads: int = 0  # the tensors that both passes over that row read
    row_bytes: float = 0  # of those, in all


def kernel_us(work: Work, gpu: Gpu) -> float:
    return gpu.launch_us + waiting_us(work.instructions) + running_us(work, gpu)


def waiting_us(instructions: float) -> float:
    """The time of one point alone, which is all that a tiny kernel takes."""
    return instructions * _INSTRUCTION_US


def running_us(work: Work, gpu: Gpu) -> float:
    alone = _PROGRAM_BYTES_PER_US * (_NARROW_SHARE if work.narrow else 1)
    together = gpu.bytes_per_us * (_REDUCING_SHARE if work.reduces else 1)
    memory = (work.bytes + _moved_again(work, gpu)) / min(together, alone * work.programs)
    arithmetic = work.points * work.instructions / gpu.instructions_per_us
    return max(memory, arithmetic)


def _moved_again(work: Work, gpu: Gpu) -> float:
    """What registers cannot hold: spilled values, and rows that a second pass reads again."""
    spilled = 2 * work.bytes * max(0, 1 - MOST_STREAMS / max(work.streams, 1))
    if work.row <= longest_held_row(gpu, work.row_loads):
        return spilled
    in_flight = work.row_bytes * min(1, gpu.multiprocessors * work.row / max(work.points, 1))
    return spilled + work.row_bytes * (_L2_PRICE if in_flight <= gpu.l2_bytes else 1)


def longest_held_row(gpu: Gpu, loads: int, value_bytes: int = 4) -> int:
    """Half of a multiprocessor's registers can hold values from one pass to the next."""
    return gpu.registers // 2 * 4 // value_bytes // (1, 1, 2, 2, 4)[min(loads, 4)]


def whole_row_programs(width: int) -> int:
    """Each multiprocessor's programs, for a kernel that reduces rows and sums columns too."""
    if width % SIZE_MULTIPLE:
        return ragged_row_programs(width).each
    return max(1, min(32 if width <= 256 else 8, 8192 // width))


class Waves(NamedTuple):
    each: int  # the programs that a multiprocessor runs
    at_once: int
    warps: int  # of each program


def ragged_row_programs(width: int) -> Waves:
    """For such a kernel with ragged rows. Registers allow few programs, so waves are whole."""
    if 16 < width <= 64:  # a row is about one warp wide, and a second warp would only add barriers
        return Waves(16, 16, 1)
    if width <= 512:
        return Waves(16 if width <= 256 else 8, 8, 2)
    if width <= 4096:
        return Waves(3, 3, 4) if width <= 3072 else Waves(2, 2, 4)
    return Waves(1, 1, 8 if width <= 8192 else 16)


def longest_nested_row(gpu: Gpu) -> int:
    """A row that is reduced in two ways is held beside the state of the second reduction."""
    return longest_held_row(gpu, 2)
