"""When a reduction with too few rows to fill the GPU is split over programs, and into how many."""

from pipeline.passes.fuse.nest import Access, Nest
from pipeline.targets.gpu import Gpu

_PROGRAM_BYTES_PER_US = 40_000  # what a lone program streams
_COLUMN_BYTES = 128  # the width of a program that reduces down columns
_PROGRAMS = 8  # for each multiprocessor, once split
_LEAST_BYTES = 16384  # that a part is worth


def _largest_read(nest: Nest) -> Access | None:
    reads = [a for group in nest.accesses.values() for a in group if not a.writes]
    return max(reads, key=nest.bytes, default=None)


def _is_adjacent(read: Access, axis: str) -> bool:
    step = read.step
    follows_sources = step.op == "fetch" and step.data.inner >= 0
    return (step.exprs[step.data.inner] if follows_sources else read.address).stride(axis) == 1


def note_inner_dimensions(nest: Nest) -> None:
    """An anchor has no strides yet. It will be laid out, or read through, as its sources are."""
    read = _largest_read(nest)
    for step in nest.steps():
        if read and step.op == "define" and len(step.exprs) > 1:
            for dim, at in enumerate(step.exprs):
                if any(at.stride(axis) == 1 and _is_adjacent(read, axis) for axis in at.symbols):
                    step.data.inner = dim


def _programs(nest: Nest, reduced: frozenset[str]) -> int:
    """How many programs the axes that are kept can occupy."""
    kept = [axis for axis in nest.axes if axis not in reduced]
    largest = _largest_read(nest)
    if largest is None or not any(_is_adjacent(largest, axis) for axis in kept):
        return nest.points(kept)
    element = nest.bytes(largest) / max(nest.points(largest.address.symbols & {*nest.axes}), 1)
    return max(1, int(nest.points(kept) * element / _COLUMN_BYTES))


def wants_split(nest: Nest, gpu: Gpu) -> bool:
    reduced = next((step.exprs[0].symbols for step in nest.steps() if step.op == "reduce"), None)
    traffic = nest.traffic()
    if reduced is None or not (programs := _programs(nest, reduced)):
        return False
    unsplit_us = traffic / programs / _PROGRAM_BYTES_PER_US
    split_us = traffic / gpu.bytes_per_us + 2 * gpu.launch_us
    # Programs that nearly fill the GPU still leave it waiting on the last of them.
    return programs < 2 * gpu.multiprocessors and 1.5 * unsplit_us > split_us


def count_parts(nest: Nest, gpu: Gpu) -> int:
    reduced = nest.split.symbols
    whole_rows = any(s.op == "reduce" and s.exprs[0].symbols != reduced for s in nest.steps())
    if whole_rows:  # each program holds a row and the columns' sums, so few fit at once
        width = nest.points([axis for axis in nest.axes if axis not in reduced])
        wanted, programs = (
            gpu.multiprocessors * max(1, min(32 if width <= 256 else 8, 8192 // width)),
            1,
        )
    else:
        wanted, programs = gpu.multiprocessors * _PROGRAMS, _programs(nest, reduced)
    most = min(nest.traffic() // _LEAST_BYTES // programs, nest.points(reduced) // 4)
    return max(2, min(wanted // programs, most))
