"""Schedules of kernels with reductions or scans."""

from dataclasses import replace
from math import ceil, prod

from pipeline import cost
from pipeline.passes.tile.draft import (
    IDLE,
    ROOMY,
    Draft,
    apart,
    ceil2,
    clamp2,
    floor2,
    in_order,
    lanes_of,
)
from pipeline.passes.tile.layout import Dim, Schedule
from pipeline.passes.tile.weights import starts_at_once, weights_of

_MOST_TILES = 8  # of one row; each is a copy of the body
_LEAST_BYTES = 2048  # that a program should move
_HELD_WORK = 32  # elements of each thread, where a row is held in registers


def rows(draft: Draft) -> Schedule:
    """Reductions along the innermost axes."""
    kernel = draft.kernel
    nested = len(kernel.combined) > 1

    def poor(axes: list[int]) -> bool:
        return (
            not nested
            and draft.most(axes) < 256
            and draft.idle(axes, ceil2(draft.most(axes))) > IDLE
        )

    groups = draft.group_inner(draft.reduced, poor)
    dims = [draft.dim(axes, "held", ceil2(draft.most(axes))) for axes in groups]
    lanes = lanes_of(dims)
    capacity = cost.longest_held_row(draft.target, len(draft.loads), kernel.widest)
    capacity = capacity if kernel.passes > 1 else 8192 if kernel.scans else 4096
    holds = lanes <= capacity
    if len(dims) > 1:  # an access may transpose the row, through shared memory
        holds = holds and lanes * kernel.widest_access <= draft.target.shared_bytes
    if not nested and (kernel.split or not holds):
        return _sharing_a_vector(draft, _long_rows(draft, groups))
    if len(dims) == 1 and not kernel.scans:
        dims = [_in_tiles(draft, _with_ends(draft, dims[0]))]
    return _sharing_a_vector(draft, _held_rows(draft, dims))


def _sharing_a_vector(draft: Draft, schedule: Schedule) -> Schedule:
    """A product with one row takes two rows of weights at once, where that saves waiting."""
    kernel, (*outer, row) = draft.kernel, schedule.dims
    if [dim.width for dim in outer] != [1] or kernel.split or row.start is not None:
        return schedule
    if row.width * row.tiles < _LEAST_BYTES or not (matrices := weights_of(kernel)):
        return schedule
    loads = [access for access in kernel.accesses if not access.stores]
    vectors = sum(access.element for access in loads if access.axes in kernel.combined)
    own = sum(access.element for access in loads if access.pointer in matrices)
    programs = kernel.points(draft.parallel)
    starts = (starts_at_once(matrices, n, draft.target) for n in (programs, programs // 2))
    repeats_much = kernel.passes > 1 and vectors > own and row.kind == "held"
    if not repeats_much and list(starts) != [False, True]:
        return schedule
    row = replace(row, width=row.width // 2) if row.kind == "loop" else row
    return replace(schedule, dims=(replace(outer[0], width=2), row), warps=4)


def _with_ends(draft: Draft, dim: Dim) -> Dim:
    """Aligning a row misaligns its weights, and more than one of those costs more than it gains."""
    return draft.aligned(dim) if len(draft.per_column(dim.axes[-1])) <= 1 else dim


def _in_tiles(draft: Draft, dim: Dim) -> Dim:
    """A row as the fewest equal tiles that leave few lanes dead."""
    length = draft.most(list(dim.axes)) // dim.vector * dim.vector
    if length <= _MOST_TILES and draft.is_narrow(dim) and draft.kernel.passes == 1:
        return replace(dim, width=1, tiles=length)  # a thread takes a whole row, with no shuffle
    least = 16 if draft.is_narrow(dim) else draft.line
    # Exact division is too costly to spend on dead lanes.
    tolerance = 0.02 if draft.kernel.divides else IDLE
    if draft.kernel.points(draft.parallel) < 4 * draft.target.multiprocessors:
        tolerance = 1  # few rows are done soonest by many warps, which take a wide tile
    widths = [ceil2(length) >> halvings for halvings in range(4)]

    def dead(width: int) -> float:
        return max(tolerance, 1 - length / (ceil(length / width) * width))

    allowed = (w for w in widths if w >= min(least, ceil2(length)) and length <= w * _MOST_TILES)
    width = min(allowed, key=dead)
    return replace(dim, width=width, tiles=ceil(length / width))


def _held_rows(draft: Draft, dims: list[Dim]) -> Schedule:
    kernel, vector, lanes = draft.kernel, draft.vector, lanes_of(dims)
    tile = prod(dim.width for dim in dims)
    narrow = draft.is_narrow(dims[-1])
    # Each pass over narrow rows adds shuffles and stores, which few rows a thread hide best.
    is_busy = narrow and kernel.passes > 1
    work: float = min(_HELD_WORK, max(4, lanes // 6)) if is_busy else _HELD_WORK
    enough_threads = (
        lanes * kernel.points(draft.parallel) / (draft.warp * 32 * draft.target.multiprocessors)
    )
    work = max(min(work, vector), min(work, enough_threads))
    # Triton lays warps along a row while it can, and each further one adds to a reduction's cost.
    along_row = tile // (draft.warp * (1 if narrow else vector))
    warps = clamp2(
        ceil2(lanes / (draft.warp * work * 1.25)), 1, min(along_row, draft.target.max_warps)
    )
    warps = warps if along_row >= (2 if narrow else 1) else 4
    count = floor2(draft.warp * warps * work * 1.25 / lanes)
    if enough_threads > work:  # tiny programs would start more slowly than they run
        row_bytes = lanes * sum(access.element for access in draft.major)
        count = max(count, ceil2(_LEAST_BYTES / max(row_bytes, 1)))
        if warps * count == 1 and lanes < 1024:
            warps, count = 2, 2
    if draft.parallel and draft.contiguous(draft.parallel[-1]) and 64 <= lanes <= 1024:
        count = max(count, 16)  # some access runs across the rows
        warps = clamp2(count * lanes / (draft.warp * _HELD_WORK), warps, draft.target.max_warps)
    others = draft.spread(apart(draft.parallel), count)
    # Two programs on a multiprocessor let one load while the other computes.
    fitting = 2 if warps == draft.target.max_warps // 2 else 1
    if (
        warps == draft.target.max_warps // 4
        and dims[-1].start is not None
        and draft.per_column(draft.axes[-1])
    ):
        fitting = 3  # misaligned weights would take a register for each element
    registers = _registers(draft, fitting, warps) if len(draft.loads) == 1 else None
    return Schedule((*others, *dims), warps, prefetch=lanes <= 8192, registers=registers)


def _long_rows(draft: Draft, groups: list[list[int]]) -> Schedule:
    kernel, vector = draft.kernel, draft.vector
    length = kernel.points(draft.reduced) // kernel.parts
    each = kernel.points(draft.parallel) * kernel.parts / draft.target.multiprocessors
    once = 16 if each < 2 else 8 if each < 16 and not kernel.split else 4  # fills the GPU
    # A row is found in L2 again only if few others were read meanwhile.
    rereads = 32 if length * len(draft.loads) > 1 << 15 else 16
    warps = rereads if kernel.passes > 1 else once
    lanes = clamp2(draft.warp * warps * 2 * vector, draft.warp, ceil2(length))
    inner = draft.dim(groups[-1], "loop", draft.width(groups[-1], lanes, min(lanes, 256)))
    outer = draft.spread(groups[:-1], lanes // inner.width, "loop")
    if outer or draft.parallel:
        inner = _with_ends(draft, inner)
    inner = draft.folded(inner)
    others, loops = draft.spread(apart(draft.parallel), 1), draft.shared_out([*outer, inner])
    return Schedule((*others, *loops), draft.filled(warps, loops), registers=draft.roomy())


def columns(draft: Draft) -> Schedule:
    """Reductions along outer axes, with lanes across the contiguous one."""
    kernel, inner = draft.kernel, draft.parallel[-1]
    held = [draft.dim([axis], "held", ceil2(draft.most([axis]))) for axis in draft.reduced]
    height = lanes_of(held)
    warps = 4 if kernel.split or height < 256 else 8
    narrow = draft.ragged([inner]) is not None
    light = len(draft.loads) < 2 and not narrow and not kernel.stateful
    work = (4 if light else 2) * draft.vector
    lanes = draft.warp * warps * work
    wanted = max(draft.line, lanes // height)
    programs = kernel.points(draft.parallel) * kernel.parts
    while wanted > 8 and programs < wanted * draft.target.multiprocessors:
        wanted //= 2
    across = draft.dim([inner], "grid", draft.width([inner], wanted, min(wanted, draft.line)))
    depth = max(1, lanes // across.width)
    if not kernel.split and height <= depth * (4 if kernel.passes > 1 else 1):
        local, depth = held, depth // height
    else:
        depth = min(depth, ceil2(kernel.points(draft.reduced) / kernel.parts))
        local, depth = draft.shared_out(draft.spread(apart(draft.reduced), depth, "loop")), 1
    dims = [*draft.spread(apart(draft.parallel[:-1]), depth), *local, across]
    return Schedule(in_order(dims), draft.filled(warps, dims), registers=draft.roomy())


def rows_and_columns(draft: Draft) -> Schedule:
    """Each program holds whole rows, reduces each, and sums its share of them by column."""
    split = draft.kernel.split
    held = [draft.dim([a], "held", ceil2(draft.most([a]))) for a in draft.reduced if a not in split]
    lanes, narrow = lanes_of(held), draft.is_narrow(held[-1])
    work = (4 if narrow and lanes > 512 else 2) * draft.vector
    warps, registers = clamp2(lanes / (draft.warp * work), 2, 16), None
    if narrow:
        _, at_once, warps = cost.ragged_row_programs(prod(draft.most([*d.axes]) for d in held))
        registers = _registers(draft, at_once, warps)
    count = floor2(draft.warp * warps * work / lanes)
    loops = draft.shared_out(draft.spread(apart(sorted(split)), count, "loop"))
    stages = 1 if warps == 1 else 3  # later stages need barriers too
    return Schedule(in_order(loops + held), warps, stages=stages, registers=registers)


def _registers(draft: Draft, programs: int, warps: int) -> int | None:
    """The limit for each thread under which that many programs share a multiprocessor."""
    limit = max(draft.target.registers // (programs * warps * draft.warp) // 8 * 8, ROOMY)
    return limit if limit < draft.target.thread_registers and programs > 1 else None
