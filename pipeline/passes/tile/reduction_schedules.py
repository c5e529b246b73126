"""Schedules of kernels with reductions or scans."""

from dataclasses import replace
from math import ceil, prod

from pipeline.passes import cost
from pipeline.passes.tile.layout import Dim, Schedule
from pipeline.passes.tile.planner import (
    IDLE,
    Planner,
    apart,
    ceil2,
    clamp2,
    floor2,
    in_order,
    lanes_of,
)
from pipeline.targets.gpu import MAX_WARPS, WARP

_MOST_TILES = 8  # of one row; each is a copy of the body
_LEAST_BYTES = 2048  # that a program should move
_ROOMY = 64  # registers. Told of no limit, ptxas saves some by waiting for each load in turn.
_MOST_REGISTERS = 255
_HELD_WORK = 32  # elements of each thread, where a row is held in registers


def rows(plan: Planner) -> Schedule:
    """Reductions along the innermost axes."""
    kernel = plan.kernel
    nested = len(kernel.combined) > 1

    def poor(axes: list[int]) -> bool:
        return (
            not nested and plan.most(axes) < 256 and plan.idle(axes, ceil2(plan.most(axes))) > IDLE
        )

    groups = plan.group_inner(plan.reduced, poor)
    dims = [plan.dim(axes, "held", ceil2(plan.most(axes))) for axes in groups]
    lanes = lanes_of(dims)
    capacity = cost.longest_held_row(plan.gpu, len(plan.loads), kernel.widest)
    capacity = capacity if kernel.passes > 1 else 8192 if kernel.scans else 4096
    holds = (lanes <= capacity) != (plan.knobs.other_shape and 4096 <= lanes <= 32768)
    if len(dims) > 1:  # an access may transpose the row, through shared memory
        holds = holds and lanes * kernel.widest_access <= plan.gpu.shared_bytes
    if not nested and (kernel.split or not holds):
        return _long_rows(plan, groups)
    if len(dims) == 1 and not kernel.scans:
        dims = [_in_tiles(plan, _with_ends(plan, dims[0]))]
    return _held_rows(plan, dims)


def _with_ends(plan: Planner, dim: Dim) -> Dim:
    """Aligning a row misaligns its weights, and more than one of those costs more than it gains."""
    pays = len(plan.per_column(dim.axes[-1])) <= 1
    return plan.aligned(dim) if pays != plan.knobs.other_ends else dim


def _is_narrow(plan: Planner, dim: Dim) -> bool:
    """Whether the row is accessed one element at a time."""
    return dim.start is None and plan.ragged(list(dim.axes)) is not None


def _in_tiles(plan: Planner, dim: Dim) -> Dim:
    """A row as the fewest equal tiles that leave few lanes dead."""
    length = plan.most(list(dim.axes)) // dim.vector * dim.vector
    if (
        length <= _MOST_TILES
        and _is_narrow(plan, dim)
        and (plan.kernel.passes == 1) != plan.knobs.other_shape
    ):
        return replace(dim, width=1, tiles=length)  # a thread takes a whole row, with no shuffle
    least = 16 if _is_narrow(plan, dim) else plan.line
    # Exact division takes a slow path on the zeros of dead lanes.
    tolerance = 0.02 if plan.kernel.divides else IDLE
    if plan.kernel.points(plan.parallel) < 4 * plan.gpu.multiprocessors:
        tolerance = 1  # few rows are done soonest by many warps, which take a wide tile
    widths = [ceil2(length) >> halvings for halvings in range(4)]
    if plan.knobs.other_shape and length < 4096:
        widths.reverse()

    def dead(width: int) -> float:
        return max(tolerance, 1 - length / (ceil(length / width) * width))

    allowed = (w for w in widths if w >= min(least, ceil2(length)) and length <= w * _MOST_TILES)
    width = min(allowed, key=dead)
    return replace(dim, width=width, tiles=ceil(length / width))


def _held_rows(plan: Planner, dims: list[Dim]) -> Schedule:
    kernel, vector, lanes = plan.kernel, plan.vector, lanes_of(dims)
    tile = prod(dim.width for dim in dims)
    narrow = _is_narrow(plan, dims[-1])
    # Each pass over narrow rows adds shuffles and stores, which few rows a thread hide best.
    is_busy = narrow and kernel.passes > 1
    work = (min(_HELD_WORK, max(4, lanes // 6)) if is_busy else _HELD_WORK) * plan.knobs.work
    enough_threads = lanes * kernel.points(plan.parallel) / (WARP * 32 * plan.gpu.multiprocessors)
    work = max(min(work, vector), min(work, enough_threads))
    # Triton lays warps along a row while it can, and each further one adds to a reduction's cost.
    along_row = tile // (WARP * (1 if narrow else vector))
    warps = clamp2(ceil2(lanes / (WARP * work * 1.25)), 1, min(along_row, MAX_WARPS))
    warps = plan.warps(warps if along_row >= (2 if narrow else 1) else 4)
    count = floor2(WARP * warps * work * 1.25 / lanes)
    if enough_threads > work:  # tiny programs would start more slowly than they run
        row_bytes = lanes * sum(access.element for access in plan.major)
        count = max(count, ceil2(_LEAST_BYTES / max(row_bytes, 1) * plan.knobs.work))
        if warps * count == 1 and lanes < 1024:
            warps, count = 2, 2
    if plan.parallel and plan.contiguous(plan.parallel[-1]) and 64 <= lanes <= 1024:
        count = max(count, 16)  # some access runs across the rows
        warps = clamp2(count * lanes / (WARP * _HELD_WORK), warps, MAX_WARPS)
    others = plan.spread(apart(plan.parallel), count)
    # Two programs on a multiprocessor let one load while the other computes.
    fitting = 2 if warps == MAX_WARPS // 2 else 1
    if warps == MAX_WARPS // 4 and dims[-1].start is not None and plan.per_column(plan.axes[-1]):
        fitting = 3  # misaligned weights would take a register for each element
    registers = _registers(plan, fitting, warps) if len(plan.loads) == 1 else None
    return Schedule((*others, *dims), warps, prefetch=lanes <= 8192, registers=registers)


def _long_rows(plan: Planner, groups: list[list[int]]) -> Schedule:
    kernel, vector = plan.kernel, plan.vector
    length = kernel.points(plan.reduced) // kernel.parts
    each = kernel.points(plan.parallel) * kernel.parts / plan.gpu.multiprocessors
    once = 16 if each < 2 else 8 if each < 16 and not kernel.split else 4  # fills the GPU
    # A row is found in L2 again only if few others were read meanwhile.
    rereads = 32 if length * len(plan.loads) > 1 << 15 else 16
    warps = plan.warps(rereads if kernel.passes > 1 else once)
    lanes = clamp2(WARP * warps * 2 * vector * plan.knobs.work, WARP, ceil2(length))
    inner = plan.dim(groups[-1], "loop", plan.width(groups[-1], lanes, min(lanes, 256)))
    outer = plan.spread(groups[:-1], lanes // inner.width, "loop")
    if outer or plan.parallel:
        inner = _with_ends(plan, inner)
    wide = plan.contiguous(inner.axes[-1]) and not _is_narrow(plan, inner)
    if kernel.stateful and wide and inner.width > vector and not kernel.scans:
        inner = replace(inner, fold=vector)
    others, loops = plan.spread(apart(plan.parallel), 1), _share(plan, [*outer, inner])
    return Schedule((*others, *loops), plan.filled(warps, loops), registers=_roomy(plan))


def _share(plan: Planner, loops: list[Dim]) -> list[Dim]:
    """Gives the parts of a split reduction to the loop with the most iterations."""
    longest = max(loops, key=lambda dim: plan.kernel.typical(dim.size) / dim.width)
    return [replace(dim, parts=plan.kernel.parts) if dim is longest else dim for dim in loops]


def columns(plan: Planner) -> Schedule:
    """Reductions along outer axes, with lanes across the contiguous one."""
    kernel, inner = plan.kernel, plan.parallel[-1]
    held = [plan.dim([axis], "held", ceil2(plan.most([axis]))) for axis in plan.reduced]
    height = lanes_of(held)
    warps = plan.warps(4 if kernel.split or height < 256 else 8)
    narrow = plan.ragged([inner]) is not None
    light = len(plan.loads) < 2 and not narrow and not kernel.stateful
    work = int((4 if light else 2) * plan.vector * plan.knobs.work)
    lanes = WARP * warps * work
    wanted = max(plan.line * (2 if plan.knobs.other_shape else 1), lanes // height)
    programs = kernel.points(plan.parallel) * kernel.parts
    while wanted > 8 and programs < wanted * plan.gpu.multiprocessors:
        wanted //= 2
    across = plan.dim([inner], "grid", plan.width([inner], wanted, min(wanted, plan.line)))
    depth = max(1, lanes // across.width)
    if not kernel.split and height <= depth * (4 if kernel.passes > 1 else 1):
        local, depth = held, depth // height
    else:
        depth = min(depth, ceil2(kernel.points(plan.reduced) / kernel.parts))
        local, depth = _share(plan, plan.spread(apart(plan.reduced), depth, "loop")), 1
    dims = [*plan.spread(apart(plan.parallel[:-1]), depth), *local, across]
    return Schedule(in_order(dims), plan.filled(warps, dims), registers=_roomy(plan))


def _roomy(plan: Planner) -> int | None:
    """The registers of a kernel that only sums one tensor, and so needs many loads in flight."""
    kernel = plan.kernel
    is_light = len(kernel.accesses) == 2 and not kernel.stateful and not kernel.scans
    return _ROOMY if is_light else None


def rows_and_columns(plan: Planner) -> Schedule:
    """Each program holds whole rows, reduces each, and sums its share of them by column."""
    split = plan.kernel.split
    held = [plan.dim([a], "held", ceil2(plan.most([a]))) for a in plan.reduced if a not in split]
    lanes, narrow = lanes_of(held), _is_narrow(plan, held[-1])
    work = (4 if narrow and lanes > 512 else 2) * plan.vector
    warps, registers = plan.warps(clamp2(lanes / (WARP * work), 2, 16)), None
    if narrow:
        _, at_once, warps = cost.ragged_row_programs(prod(plan.most([*d.axes]) for d in held))
        warps = plan.warps(warps)
        registers = _registers(plan, at_once, warps)
    count = floor2(WARP * warps * work * plan.knobs.work / lanes)
    loops = _share(plan, plan.spread(apart(sorted(split)), count, "loop"))
    stages = 1 if (warps == 1) != plan.knobs.other_shape else 3  # later stages need barriers too
    return Schedule(in_order(loops + held), warps, stages=stages, registers=registers)


def _registers(plan: Planner, programs: int, warps: int) -> int | None:
    """The limit for each thread under which that many programs share a multiprocessor."""
    limit = max(plan.gpu.registers // (programs * warps * WARP) // 8 * 8, _ROOMY)
    return limit if limit < _MOST_REGISTERS and programs > 1 else None
