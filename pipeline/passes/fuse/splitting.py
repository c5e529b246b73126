"""When a reduction with too few rows to fill the GPU is split over programs, and into how many."""

from dataclasses import replace

from pipeline import cost
from pipeline.passes.fuse.estimates import is_adjacent, largest_read, spread
from pipeline.passes.fuse.nest import Nest
from pipeline.passes.fuse.steps import (
    Define,
    Reduce,
)
from pipeline.symbolic import INF
from pipeline.targets.target import Target

_PROGRAMS = 8  # for each multiprocessor, once split
_LEAST_BYTES = 16384  # that a part is worth


def note_inner_dimensions(nest: Nest) -> None:
    """An anchor has no strides yet. It will be laid out, or read through, as its sources are."""
    read = largest_read(nest)
    for define in nest.ops(Define):
        if read and len(define.index) > 1:
            for dim, at in enumerate(define.index):
                if any(at.stride(axis) == 1 and is_adjacent(read, axis) for axis in at.symbols):
                    define.anchor.inner = dim


def wants_split(nest: Nest, target: Target) -> bool:
    if (reduction := next(nest.ops(Reduce), None)) is None:
        return False
    programs, narrow = spread(nest, reduction.axes, target.line_bytes)
    whole = cost.Work(nest.traffic(), programs=programs, narrow=narrow)
    # The kernel that finishes has few programs, and waits for memory about as long as it launches.
    split_us = cost.kernel_us(replace(whole, programs=INF), target) + 2 * target.launch_us
    return split_us < cost.kernel_us(whole, target)


def count_parts(nest: Nest, target: Target) -> int:
    reduced = nest.split
    whole_rows = any(reduction.axes != reduced for reduction in nest.ops(Reduce))
    if whole_rows:  # each program holds a row and the columns' sums, so few fit at once
        width = nest.points([axis for axis in nest.axes if axis not in reduced])
        wanted, programs = target.multiprocessors * cost.whole_row_programs(width), 1
    else:
        wanted = target.multiprocessors * _PROGRAMS
        programs = spread(nest, reduced, target.line_bytes)[0]
    most = min(nest.traffic() // _LEAST_BYTES // programs, nest.points(reduced) // 4)
    return max(2, min(wanted // programs, most))
