"""What every kind of schedule is built from: a kernel's main accesses, and the widths of tiles."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import ceil, prod

from pipeline import symbolic
from pipeline.analysis.footprint import Access, Footprint
from pipeline.dialects.kern import ALIGNMENT, SIZE_MULTIPLE
from pipeline.dialects.symbols import (
    ARGUMENT,
    AXIS,
    only,
)
from pipeline.passes.tile.layout import Cover, Dim, Schedule
from pipeline.targets.target import Target

IDLE = 0.13  # the share of lanes that may be dead before a narrower tile is better
ROOMY = 64  # registers. Told of no limit, ptxas saves some by waiting for each load in turn.
_SHORTEST_ALIGNED = 512  # elements in a row that repay a separate tile for its ragged ends


def ceil2(number: float) -> int:
    return 1 << (max(1, ceil(number)) - 1).bit_length()


def floor2(number: float) -> int:
    return 1 << max(1, int(number)).bit_length() - 1


def clamp2(number: float, low: int, high: int) -> int:
    return max(low, min(high, floor2(number)))


def lanes_of(dims: list[Dim]) -> int:
    return prod(dim.width * dim.tiles for dim in dims)


class Draft:
    """`major` holds the accesses that move the most, and `vector` their elements in 16 bytes."""

    def __init__(self, kernel: Footprint, target: Target) -> None:
        self.kernel, self.target, self.warp = kernel, target, target.warp
        local = frozenset().union(*kernel.combined, kernel.split)
        self.axes = sorted(kernel.sizes.keys() - kernel.picked)
        self.reduced = [axis for axis in self.axes if axis in local]
        self.parallel = [axis for axis in self.axes if axis not in local]
        largest = max(map(kernel.bytes, kernel.accesses), default=0)
        ranked = sorted(kernel.accesses, key=lambda a: (-kernel.bytes(a), not a.stores))
        self.major = [access for access in ranked if kernel.bytes(access) * 8 >= largest]
        self.loads = [access for access in self.major if not access.stores]
        narrowest = min((access.element for access in self.major), default=4)
        self.vector = min(SIZE_MULTIPLE, ALIGNMENT // narrowest)
        self.line = target.line_bytes // narrowest

    def dim(self, axes: list[int], kind: Cover, width: int) -> Dim:
        return Dim(tuple(axes), tuple(self.kernel.sizes[axis] for axis in axes), kind, width)

    def size(self, axes: list[int]) -> symbolic.Expr:
        return symbolic.product(self.kernel.sizes[axis] for axis in axes)

    def most(self, axes: list[int]) -> int:
        return self.kernel.most(self.size(axes))

    def idle(self, axes: list[int], width: int) -> float:
        """The share of dead lanes, over all the tiles of that width."""
        most, typical = self.most(axes), self.kernel.typical(self.size(axes))
        if most == typical or most <= width:
            return 1 - typical / (ceil(most / width) * width)
        return width / 2 / (typical + width / 2)

    def width(self, axes: list[int], most: int, least: int = 1) -> int:
        """The widest tile, down to `least`, that leaves few lanes dead."""
        width = min(most, ceil2(self.most(axes)))
        while width > least and self.idle(axes, width) > IDLE:
            width //= 2
        return width

    def spread(self, groups: list[list[int]], lanes: int, kind: Cover = "grid") -> list[Dim]:
        """Shares out `lanes`, the innermost group first."""
        dims: list[Dim] = []
        for axes in reversed(groups):
            dims.insert(0, self.dim(axes, kind, self.width(axes, max(1, lanes))))
            lanes //= dims[0].width
        return dims

    def contiguous(self, axis: int) -> list[Access]:
        return [access for access in self.major if access.stride(axis) == 1]

    def per_column(self, axis: int) -> list[Access]:
        """The loads along `axis` that some other axis repeats, as a bias is."""
        loads = (access for access in self.kernel.accesses if not access.stores)
        return [a for a in loads if axis in a.axes and not a.axes >= set(self.axes)]

    def ragged(self, axes: list[int]) -> Access | None:
        """The main access along `axes`, if its rows do not begin and end on 16 bytes."""
        for access in self.contiguous(axes[-1])[:1]:
            wide = min(self.vector, ALIGNMENT // access.element)
            ends = (_start(access, axes), self.size(axes))
            if any(self.kernel.bounds.multiple(end) % wide for end in ends):
                return access
        return None

    def aligned(self, dim: Dim) -> Dim:
        """`dim` with a tile of its own for the ragged ends, if it has some and is long enough."""
        access = self.ragged(list(dim.axes))
        if access is None or not access.aligned or len(dim.axes) > 1 or self.kernel.scans:
            return dim
        start = _start(access, list(dim.axes))
        known = only(start.symbols, ARGUMENT, AXIS)
        if not known or not self.kernel.bounds.less(_SHORTEST_ALIGNED - 1, dim.size):
            return dim
        return replace(dim, start=start, vector=self.vector)

    def is_narrow(self, dim: Dim) -> bool:
        """Whether the row is accessed one element at a time."""
        return dim.start is None and self.ragged(list(dim.axes)) is not None

    def folded(self, loop: Dim) -> Dim:
        """`loop`, combining each thread's wide load at once if its reductions have large states."""
        kernel, axis = self.kernel, loop.axes[-1]
        strides = {load.stride(axis) for load in self.loads if axis in load.axes}
        is_wide = strides == {1} and not self.is_narrow(loop)
        folds = kernel.stateful and is_wide and loop.width > self.vector and not kernel.scans
        return replace(loop, fold=self.vector) if folds else loop

    def shared_out(self, loops: list[Dim]) -> list[Dim]:
        """Gives the parts of a split reduction to the loop with the most iterations."""
        longest = max(loops, key=lambda dim: self.kernel.typical(dim.size) / dim.width)
        return [replace(dim, parts=self.kernel.parts) if dim is longest else dim for dim in loops]

    def roomy(self) -> int | None:
        """The registers of a kernel that only sums one tensor, and needs many loads in flight."""
        return ROOMY if self.kernel.is_light else None

    def completed(self, schedule: Schedule) -> Schedule:
        """Within shared memory, with the axes that pick pointers, and with hints for the cache."""
        kernel = self.kernel
        schedule = _within_shared_memory(schedule, kernel, self.target)
        instances = [self.dim([axis], "grid", 1) for axis in sorted(kernel.picked)]
        # Data that is read once gives way in L2 to the target of atomics, or to a reread row.
        rereads = kernel.passes > 1 and any(dim.kind == "loop" for dim in schedule.dims)
        return replace(
            schedule, dims=(*instances, *schedule.dims), streams=kernel.atomic or rereads
        )

    def group_inner(self, axes: list[int], poor: Callable[[list[int]], bool]) -> list[list[int]]:
        """Flattens the inner axes for as long as they would make a poor dimension."""
        groups = apart(axes)
        while len(groups) > 1 and poor(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
        return groups

    def filled(self, warps: int, dims: list[Dim]) -> int:
        """No more warps than the tile has lanes for."""
        return min(warps, ceil2(prod(dim.width for dim in dims) / self.warp))


def apart(axes: list[int]) -> list[list[int]]:
    return [[axis] for axis in axes]


def in_order(dims: list[Dim]) -> tuple[Dim, ...]:
    return tuple(sorted(dims, key=lambda dim: dim.axes[-1]))


def _start(access: Access, axes: list[int]) -> symbolic.Expr:
    return access.address.substitute({AXIS(axis): symbolic.expr(0) for axis in axes})


def _within_shared_memory(schedule: Schedule, kernel: Footprint, target: Target) -> Schedule:
    """Gives up stages, and then lanes, until the most that Triton may ask for fits."""
    while shared_bytes(schedule, kernel) > target.shared_bytes:
        free = [dim for dim in schedule.dims if dim.kind != "held" and dim.width > dim.fold]
        if schedule.stages > 1:
            schedule = replace(schedule, stages=schedule.stages - 1)
        elif widest := max(free, key=lambda dim: dim.width, default=None):
            dims = (replace(d, width=d.width // 2) if d is widest else d for d in schedule.dims)
            schedule = replace(schedule, dims=tuple(dims))
        else:
            break
    return schedule


def shared_bytes(schedule: Schedule, kernel: Footprint) -> int:
    """A value may change its layout through shared memory, where later stages' loads wait too."""

    def lanes(axes: Iterable[int]) -> int:
        return prod(dim.width for dim in schedule.dims if set(dim.axes).intersection(axes))

    looped = {axis for dim in schedule.dims if dim.kind == "loop" for axis in dim.axes}
    loads = (access for access in kernel.accesses if not access.stores and access.axes & looped)
    stage = sum(lanes(load.axes) * load.element for load in loads)
    return lanes(kernel.sizes) * kernel.widest_access + (schedule.stages - 1) * stage
