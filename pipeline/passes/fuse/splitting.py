"""When a reduction with too few rows to fill the GPU is split over programs, and into how many."""

from dataclasses import replace

from pipeline.passes import cost
from pipeline.passes.fuse.estimates import is_adjacent, largest_read, spread
from pipeline.passes.fuse.nest import Nest
from pipeline.symbolic import INF
from pipeline.targets.gpu import Gpu

_PROGRAMS = 8  # for each multiprocessor, once split
_LEAST_BYTES = 16384  # that a part is worth


def note_inner_dimensions(nest: Nest) -> None:
    """An anchor has no strides yet. It will be laid out, or read through, as its sources are."""
    read = largest_read(nest)
    for step in nest.steps():
        if read and step.op == "define" and len(step.exprs) > 1:
            for dim, at in enumerate(step.exprs):
                if any(at.stride(axis) == 1 and is_adjacent(read, axis) for axis in at.symbols):
                    step.data.inner = dim


def wants_split(nest: Nest, gpu: Gpu) -> bool:
    reduced = next((step.exprs[0].symbols for step in nest.steps() if step.op == "reduce"), None)
    if reduced is None:
        return False
    programs, narrow = spread(nest, reduced)
    whole = cost.Work(nest.traffic(), programs=programs, narrow=narrow)
    # The kernel that finishes has few programs, and waits for memory about as long as it launches.
    split_us = cost.kernel_us(replace(whole, programs=INF), gpu) + 2 * gpu.launch_us
    return split_us < cost.kernel_us(whole, gpu)


def count_parts(nest: Nest, gpu: Gpu) -> int:
    reduced = nest.split.symbols
    whole_rows = any(s.op == "reduce" and s.exprs[0].symbols != reduced for s in nest.steps())
    if whole_rows:  # each program holds a row and the columns' sums, so few fit at once
        width = nest.points([axis for axis in nest.axes if axis not in reduced])
        wanted, programs = gpu.multiprocessors * cost.whole_row_programs(width), 1
    else:
        wanted, programs = gpu.multiprocessors * _PROGRAMS, spread(nest, reduced)[0]
    most = min(nest.traffic() // _LEAST_BYTES // programs, nest.points(reduced) // 4)
    return max(2, min(wanted // programs, most))
