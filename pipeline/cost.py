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
from pipeline.targets.target import Target

# For one element. Any other function takes one.
INSTRUCTIONS = {
    **dict.fromkeys(graph.MATH, 20),
    **dict.fromkeys(("sin", "cos", "tan", "pow", "lgamma", "philox"), 45),
    **dict.fromkeys(("exp", "exp2", "div", "rem", "sqrt"), 8),
    **dict.fromkeys(graph.FAST, 3),
    **dict.fromkeys(("rsqrt", "floor", "ceil", "trunc", "rint"), 2),
}
INDEXED_INSTRUCTIONS = 6  # for an element of a pad, a `cat` or a gather: its address and its mask
MOST_STREAMS = 24  # tensors of which a thread's registers hold 8 elements each

_NARROW_SHARE = 0.6  # of what a program streams, where it loads one element at a time
_REDUCING_SHARE = 0.95  # of the memory's speed, for programs that stop to combine their lanes
_L2_PRICE = 1 / 3  # of a byte from L2, against one from memory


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


def kernel_us(work: Work, target: Target) -> float:
    return target.launch_us + waiting_us(work.instructions, target) + running_us(work, target)


def waiting_us(instructions: float, target: Target) -> float:
    """The time of one point alone, which is all that a tiny kernel takes."""
    return instructions * target.instruction_us


def running_us(work: Work, target: Target) -> float:
    alone = target.program_bytes_per_us * (_NARROW_SHARE if work.narrow else 1)
    together = target.bytes_per_us * (_REDUCING_SHARE if work.reduces else 1)
    memory = (work.bytes + _moved_again(work, target)) / min(together, alone * work.programs)
    arithmetic = work.points * work.instructions / target.instructions_per_us
    return max(memory, arithmetic)


def _moved_again(work: Work, target: Target) -> float:
    """What registers cannot hold: spilled values, and rows that a second pass reads again."""
    spilled = 2 * work.bytes * max(0, 1 - MOST_STREAMS / max(work.streams, 1))
    if work.row <= longest_held_row(target, work.row_loads):
        return spilled
    in_flight = work.row_bytes * min(1, target.multiprocessors * work.row / max(work.points, 1))
    return spilled + work.row_bytes * (_L2_PRICE if in_flight <= target.l2_bytes else 1)


def longest_held_row(target: Target, loads: int, value_bytes: int = 4) -> int:
    """Half of a multiprocessor's registers can hold values from one pass to the next."""
    return target.registers // 2 * 4 // value_bytes // (1, 1, 2, 2, 4)[min(loads, 4)]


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


def longest_nested_row(target: Target) -> int:
    """A row that is reduced in two ways is held beside the state of the second reduction."""
    return longest_held_row(target, 2)
