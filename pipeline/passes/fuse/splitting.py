"""When a reduction with too few rows to fill the GPU is split over programs, and into how many."""

from dataclasses import replace
from itertools import product
from math import ceil

from pipeline import cost, symbolic
from pipeline.passes.fuse.estimates import is_adjacent, largest_read, spread
from pipeline.passes.fuse.evaluator import Symbols
from pipeline.passes.fuse.nest import Nest
from pipeline.passes.fuse.program import Def
from pipeline.passes.fuse.steps import (
    Axes,
    Contract,
    Define,
    Fetch,
    Reduce,
)
from pipeline.symbolic import INF, Bounds
from pipeline.targets.target import Target

_PROGRAMS = 8  # for each multiprocessor, once split
_SIDE = 64  # of a small tile of a product
_LEAST_DEPTH = 256  # of a part of one
FEW_PARTS = 8  # that are added like any tensors, so that a norm can share their kernel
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
    if any(_joins_product(fetch, reduction.axes, nest.symbols) for fetch in nest.ops(Fetch)):
        programs = ceil(nest.points([a for a in nest.axes if a not in reduction.axes]) / _SIDE)
    whole = cost.Work(nest.traffic(), programs=programs, narrow=narrow)
    # The kernel that finishes has few programs, and waits for memory about as long as it launches.
    split_us = cost.kernel_us(replace(whole, programs=INF), target) + 2 * target.launch_us
    return split_us < cost.kernel_us(whole, target)


def _joins_product(fetch: Fetch, reduced: Axes, symbols: Symbols) -> bool:
    """Whether the reduction can share its kernel, in which a program takes a tile of rows."""
    dims = [dim for dim, at in enumerate(fetch.index) if symbols.axes_in([at]) & reduced]
    for op in (op for op in fetch.anchor.operands if op.kind == "contract"):
        depth = symbolic.product(op.shape[dim] for dim in op.attributes["dims"])
        is_over_batch = any(all(x.shape[dim] != 1 for x in op.operands) for dim in dims)
        return not is_over_batch and symbols.bounds.less(depth, cost.LONGEST_HELD_AXIS + 1)
    return False


def parts_of_product(op: Def, bounds: Bounds, target: Target) -> int:
    """A product with too few tiles for the GPU is split along its depth. Anything else has 0.

    Siblings get as many parts, so that they can share a kernel.
    """
    if op.kind != "contract" or not _wanted_parts(op, bounds, target):
        return 0
    siblings = (user for x in op.operands for user in x.users if user.kind == "contract")
    return max(_wanted_parts(sibling, bounds, target) for sibling in siblings)


def _wanted_parts(op: Def, bounds: Bounds, target: Target) -> int:
    sizes = dict.fromkeys(product((False, True), repeat=2), 1)  # by the operands that lack them
    for dim, (size, *own) in enumerate(zip(op.shape, *(x.shape for x in op.operands))):
        role = (True, True) if dim in op.attributes["dims"] else (own[0] == 1, own[1] == 1)
        sizes[role] *= bounds.hint(size)
    batch, rows, columns, depth = sizes.values()
    side = _SIDE if min(rows, columns) >= _SIDE else _SIDE // 2
    programs = max(1, batch * ceil(rows / side) * ceil(columns / side))
    is_idle = 2 * programs <= target.multiprocessors
    parts = min(2 * target.multiprocessors // programs, depth // _LEAST_DEPTH)
    if min(rows, columns) <= cost.FEW_ROWS and max(rows, columns) >= 4 * _SIDE:
        parts = min(parts, FEW_PARTS)
    return parts if is_idle and parts > 2 else 0


def count_parts(nest: Nest, target: Target) -> int:
    reduced = nest.split
    if nest.parts:
        return nest.parts
    if any(nest.ops(Contract)):  # what is split reduces a product's result
        summed = frozenset().union(reduced, *(op.axes for op in nest.ops(Contract)))
        programs = ceil(nest.points([axis for axis in nest.axes if axis not in summed]) / _SIDE)
        return max(
            2, min(2 * target.multiprocessors // max(1, programs), nest.points(reduced) // _SIDE)
        )
    whole_rows = any(reduction.axes != reduced for reduction in nest.ops(Reduce))
    if whole_rows:  # each program holds a row and the columns' sums, so few fit at once
        width = nest.points([axis for axis in nest.axes if axis not in reduced])
        wanted, programs = target.multiprocessors * cost.whole_row_programs(width), 1
    else:
        wanted = target.multiprocessors * _PROGRAMS
        programs = spread(nest, reduced, target.line_bytes)[0]
    most = min(nest.traffic() // _LEAST_BYTES // programs, nest.points(reduced) // 4)
    return max(2, min(wanted // programs, most))
