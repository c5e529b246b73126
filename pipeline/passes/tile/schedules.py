"""The cost model: ranks the schedules of a kernel, from its footprint and the GPU's description.

A memory-bound kernel reaches the memory's speed when its accesses are 16 bytes wide, each thread
has a few of them in flight, and every multiprocessor has programs. The first schedule is built to
that end; the others vary one of its choices each, for `max-autotune` to time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

from pipeline import symbolic
from pipeline.analysis.footprint import Access, Footprint
from pipeline.dialects.kern import ALIGNMENT, SIZE_MULTIPLE
from pipeline.passes.tile.layout import Dim, Schedule
from pipeline.targets.gpu import MAX_WARPS, WARP, Gpu

_LINE = 128  # bytes that memory serves best in one piece
_SHORTEST_ALIGNED = 512  # elements in a row that repay a separate tile for its ragged ends
_IDLE = 0.13  # the share of lanes that may be dead before a narrower tile is better


@dataclass(frozen=True)
class _Knobs:
    work: float = 1  # scales the elements of each thread
    warps: float = 1  # scales the warps of each program
    other_shape: bool = False  # takes the other side of the schedule's main decision
    other_caching: bool = False


_VARIATIONS = (
    _Knobs(),
    _Knobs(work=2),
    _Knobs(work=0.5),
    _Knobs(warps=2),
    _Knobs(warps=0.5),
    _Knobs(other_shape=True),
    _Knobs(work=2, other_shape=True),
    _Knobs(work=0.25),
    _Knobs(other_caching=True),
)


def rank_schedules(kernel: Footprint, gpu: Gpu) -> list[Schedule]:
    return [_Planner(kernel, gpu, knobs).plan() for knobs in _VARIATIONS]


def _ceil2(number: float) -> int:
    return 1 << (max(1, int(number + 0.999)) - 1).bit_length()


def _floor2(number: float) -> int:
    return 1 << max(1, int(number)).bit_length() - 1


def _clamp(number: float, low: int, high: int) -> int:
    return max(low, min(high, _floor2(number)))


class _Planner:
    def __init__(self, kernel: Footprint, gpu: Gpu, knobs: _Knobs) -> None:
        self.k, self.gpu, self.knobs = kernel, gpu, knobs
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
        self.line = _LINE // narrowest

    def plan(self) -> Schedule:
        schedule = self._plan()
        instances = [self._dim([axis], "grid", 1) for axis in sorted(self.k.picked)]
        # Data that is read once gives way to a table, or to a row that is read again.
        rereads = self.k.passes > 1 and any(dim.kind == "loop" for dim in schedule.dims)
        streams = (self.k.indirect or rereads) != self.knobs.other_caching
        return replace(schedule, dims=(*instances, *schedule.dims), streams=streams)

    def _plan(self) -> Schedule:
        if not self.reduced:
            return self._pointwise()
        if self.k.split and len(self.k.combined) > 1:
            return self._rows_and_columns()
        if self.axes[-1] in self.parallel and len(self.k.combined) <= 1:
            return self._columns()
        return self._rows()

    # Pieces of schedules

    def _dim(self, axes: list[int], kind: str, width: int) -> Dim:
        return Dim(tuple(axes), tuple(self.k.sizes[axis] for axis in axes), kind, (width,))

    def _size(self, axes: list[int]) -> symbolic.Expr:
        return symbolic.product(self.k.sizes[axis] for axis in axes)

    def _idle(self, axes: list[int], width: int) -> float:
        size = self._size(axes)
        if size.constant is not None:
            return 1 - max(1, size.constant) / (-(-max(1, size.constant) // width) * width)
        if self.k.most(size) <= width:
            return 1 - self.k.typical(size) / width
        return width / 2 / (self.k.typical(size) + width / 2)

    def _width(self, axes: list[int], most: int, least: int = 1) -> int:
        """The widest tile, down to `least`, that leaves few lanes dead."""
        width = min(most, _ceil2(self.k.most(self._size(axes))))
        while width > least and self._idle(axes, width) > _IDLE:
            width //= 2
        return width

    def _spread(self, groups: list[list[int]], lanes: int, kind: str = "grid") -> list[Dim]:
        """Shares out `lanes`, the innermost group first."""
        dims: list[Dim] = []
        for axes in reversed(groups):
            width = self._width(axes, max(1, lanes))
            dims.insert(0, self._dim(axes, kind, width))
            lanes //= width
        return dims

    def _contiguous(self, axis: int) -> list[Access]:
        return [access for access in self.major if access.stride(axis) == 1]

    def _ragged(self, axes: list[int]) -> Access | None:
        """The main access along `axes`, if its rows do not begin and end on 16 bytes."""
        for access in self._contiguous(axes[-1])[:1]:
            start = access.address.substitute({f"x{axis}": symbolic.expr(0) for axis in axes})
            wide = min(self.vector, ALIGNMENT // access.element)
            if any(self.k.bounds.multiple(e) % wide for e in (start, self._size(axes))):
                return access
        return None

    def _aligned(self, dim: Dim) -> Dim:
        """`dim` with a tile of its own for the ragged ends, if it has some and is long enough."""
        access = self._ragged(list(dim.axes))
        if access is None or not access.aligned or len(dim.axes) > 1 or self.k.scans:
            return dim
        start = access.address.substitute({f"x{dim.axes[0]}": symbolic.expr(0)})
        known = all(name[0] in "ax" for name in start.symbols)
        if not known or not self.k.bounds.less(_SHORTEST_ALIGNED - 1, dim.size):
            return dim
        return replace(dim, start=start, vector=self.vector)

    def _group_inner(self, axes: list[int], poor: Callable[[list[int]], bool]) -> list[list[int]]:
        """Flattens the inner axes for as long as they would make a poor dimension."""
        groups = [[axis] for axis in axes]
        while len(groups) > 1 and poor(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
        return groups

    def _warps(self, warps: float, most: int = MAX_WARPS) -> int:
        return _clamp(warps * self.knobs.warps, 1, most)

    def _schedule(self, dims: list[Dim], warps: int, **options: int) -> Schedule:
        ordered = sorted(dims, key=lambda dim: dim.axes[-1])
        return Schedule(tuple(ordered), warps, **options)  # type: ignore[arg-type]

    # Schedules

    def _pointwise(self) -> Schedule:
        k, vector = self.k, self.vector
        if not self.axes:
            return Schedule((), 1)
        inner = self.axes[-1]
        across = [
            axis for axis in self.axes[:-1] if any(inner in a.axes for a in self._contiguous(axis))
        ]
        if across and not self.knobs.other_shape:
            return self._transpose(across[-1], inner)
        loaded = sum(access.element for access in self.loads) or 2
        work = _clamp(32 / loaded, vector, 2 * vector)
        work = _clamp(
            min(
                work * self.knobs.work, k.points(self.axes) / (WARP * 4 * self.gpu.multiprocessors)
            ),
            1,
            64,
        )
        least = min(self.line, 64)

        def poor(axes: list[int]) -> bool:
            if self._ragged(axes):
                long = k.bounds.less(2 * _SHORTEST_ALIGNED, self._size(axes))
                return len(axes) > 1 or long == self.knobs.other_shape
            return self._idle(axes, self._width(axes, least, least)) > 2 * _IDLE

        *outer, innermost = self._group_inner(self.axes, poor)
        warps = self._warps(4)
        width = self._width(innermost, WARP * warps * work, least)
        if outer and width >= WARP * vector:
            # With all threads along the row, what is loaded for a column serves several rows.
            narrower = min(warps, width // (WARP * vector))
            warps, work = narrower, work * (2 if narrower == 1 else 1)
        dim = self._dim(innermost, "grid", width)
        dim = self._aligned(dim) if outer else dim
        dims = [*self._spread(outer, WARP * warps * work // width), dim]
        return Schedule(tuple(dims), min(warps, _ceil2(prod(d.widths[0] for d in dims) / WARP)))

    def _transpose(self, across: int, inner: int) -> Schedule:
        lanes = int(self.line * 64 * self.knobs.work)
        while lanes > 256 and self.k.points(self.axes) < lanes * 2 * self.gpu.multiprocessors:
            lanes //= 2
        first = self._width([across], min(64, lanes // 16), 32)
        second = self._width([inner], lanes // first, 32)
        first = self._width([across], lanes // second, first)
        others = self._spread(
            [[a] for a in self.axes if a not in (across, inner)], lanes // (first * second)
        )
        dims = [self._dim([across], "grid", first), self._dim([inner], "grid", second)]
        return self._schedule(others + dims, self._warps(4))

    def _rows(self) -> Schedule:
        """Reductions along the innermost axes."""
        k, gpu, vector = self.k, self.gpu, self.vector
        nested = len(k.combined) > 1

        def poor(axes: list[int]) -> bool:
            return (
                not nested
                and k.most(self._size(axes)) < 256
                and self._idle(axes, _ceil2(k.most(self._size(axes)))) > _IDLE
            )

        groups = self._group_inner(self.reduced, poor)
        widths = [_ceil2(k.most(self._size(axes))) for axes in groups]
        # Half the registers can hold values from one pass to the next.
        capacity = gpu.registers // 2 * 4 // k.widest // _floor2(len(self.loads) * 2 / 3 + 0.7)
        capacity = capacity if k.passes > 1 else 8192 if k.scans else 4096
        holds = (prod(widths) <= capacity) != (
            self.knobs.other_shape and 1024 <= prod(widths) <= 65536
        )
        if not nested and (k.split or not holds):
            return self._long_rows(groups)
        dims = [self._dim(axes, "held", width) for axes, width in zip(groups, widths)]
        lanes = prod(widths)
        if len(dims) == 1 and not k.scans:
            dims = [self._aligned(self._in_two(dims[0]))]
            lanes = sum(dims[0].widths)
        rows = k.points(self.parallel)
        work = (32 if lanes > 4096 or lanes <= 1024 else 16) * self.knobs.work
        work = max(vector, min(work, lanes * rows / (WARP * 8 * gpu.multiprocessors)))
        warps = _clamp(_ceil2(lanes / (WARP * work)), 1, MAX_WARPS)
        warps = self._warps(4 if lanes < WARP * vector else warps)
        count = _floor2(WARP * warps * work / lanes)
        transposed = (
            self.parallel and self._contiguous(self.parallel[-1]) and k.points(self.reduced) > 8
        )
        if transposed and lanes <= 1024:
            count = max(count, 16)
            warps = _clamp(count * lanes / (WARP * 32), warps, MAX_WARPS)
        others = self._spread([[axis] for axis in self.parallel], count)
        return Schedule((*others, *dims), warps, prefetch=lanes <= 8192)

    def _in_two(self, dim: Dim) -> Dim:
        """A row as a tile and a smaller one, where one tile would leave a quarter dead."""
        half = dim.widths[0] // 2
        rest = _ceil2(max(self.k.most(dim.size) - half, half // 8))
        return replace(dim, widths=(half, rest)) if half >= 512 and rest < half else dim

    def _long_rows(self, groups: list[list[int]]) -> Schedule:
        k = self.k
        programs = k.points(self.parallel) * k.parts
        few = programs < 2 * self.gpu.multiprocessors
        warps = self._warps(16 if few or k.passes > 1 else 8)
        lanes = _clamp(
            WARP * warps * 2 * self.vector * self.knobs.work,
            WARP,
            _ceil2(k.points(self.reduced) / k.parts),
        )
        width = self._width(groups[-1], lanes, min(lanes, 256))
        dims = [
            *self._spread(groups[:-1], lanes // width, "loop"),
            self._dim(groups[-1], "loop", width),
        ]
        if len(dims) > 1 or self.parallel:
            dims[-1] = self._aligned(dims[-1])
        others = self._spread([[axis] for axis in self.parallel], 1)
        return Schedule((*others, *self._share(dims)), min(warps, _ceil2(lanes / WARP)))

    def _share(self, loops: list[Dim]) -> list[Dim]:
        """Gives the parts of a split reduction to the loop with the most iterations."""
        longest = max(loops, key=lambda dim: self.k.typical(dim.size) / dim.widths[0])
        return [replace(dim, parts=self.k.parts) if dim is longest else dim for dim in loops]

    def _columns(self) -> Schedule:
        """Reductions along outer axes, with lanes across the contiguous one."""
        k, inner = self.k, self.parallel[-1]
        rows = prod(_ceil2(k.most(k.sizes[axis])) for axis in self.reduced)
        warps = self._warps(4 if k.split or rows < 256 else 8)
        lanes = int(
            WARP * warps * (4 if len(self.loads) < 2 else 2) * self.vector * self.knobs.work
        )
        wanted = max(self.line * (4 if self.knobs.other_shape else 1), lanes // rows)
        while wanted > 8 and k.points(self.parallel) * k.parts < wanted * self.gpu.multiprocessors:
            wanted //= 2
        width = self._width([inner], wanted, min(wanted, self.line))
        depth = max(1, lanes // width)
        if not k.split and rows <= depth * (4 if k.passes > 1 else 1):
            local = [
                self._dim([axis], "held", _ceil2(k.most(k.sizes[axis]))) for axis in self.reduced
            ]
            depth //= rows
        else:
            depth = min(depth, _ceil2(k.points(self.reduced) / k.parts))
            local, depth = (
                self._share(self._spread([[axis] for axis in self.reduced], depth, "loop")),
                1,
            )
        others = self._spread([[axis] for axis in self.parallel[:-1]], depth)
        dims = [*others, *local, self._dim([inner], "grid", width)]
        return self._schedule(dims, min(warps, _ceil2(prod(d.widths[0] for d in dims) / WARP)))

    def _rows_and_columns(self) -> Schedule:
        """Each program holds whole rows, reduces each, and sums its share of them by column."""
        k = self.k
        held = [
            self._dim([a], "held", _ceil2(k.most(k.sizes[a])))
            for a in self.reduced
            if a not in k.split
        ]
        lanes = prod(dim.widths[0] for dim in held)
        warps = self._warps(_clamp(lanes / (WARP * 2 * self.vector), 2, 16))
        rows = _floor2(WARP * warps * 2 * self.vector * self.knobs.work / lanes)
        loops = self._share(self._spread([[axis] for axis in sorted(k.split)], rows, "loop"))
        return self._schedule(loops + held, warps, stages=1 if self.knobs.other_shape else 3)
