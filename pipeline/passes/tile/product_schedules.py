"""Schedules of kernels with products, ranked by the cost model.

Kept axes that the same operands have are flattened into one dimension. The tile is ordered as rows,
depth, columns, and its first dimension becomes the rows of the tensor cores. Those need many rows,
so a product of few has its weights first. Of two groups of combined axes, one is held in a tile.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise, product
from math import ceil, prod

from pipeline import cost
from pipeline.analysis.footprint import Access, Footprint
from pipeline.analysis.uniformity import Axes
from pipeline.dialects.symbols import AXIS
from pipeline.passes.tile.draft import Draft, ceil2
from pipeline.passes.tile.layout import Dim, Schedule, joined_axes
from pipeline.targets.target import Target

_LEAST = 16  # lanes in each dimension of a product
_WIDTHS = (16, 32, 64, 128, 256)
_STAGES = (2, 3, 4, 5)
_OWN_REGISTERS = 40  # of a thread, beside its part of the results
_MOST_REGISTERS = 215  # by this count, which leaves ptxas some room
_MOST_MULTIPLICATIONS = 1024  # of a thread without tensor cores, each of which is written out
_HALF_SPEED_LANES = 32  # so narrow a tile waits for its operands as long as it multiplies
_SMALL_INSTRUCTIONS = 0.6  # of the tensor cores' speed, where a tile is too small for their best


def ranked(kernel: Footprint, target: Target) -> list[Schedule]:
    """The fastest first. One that does not fit the GPU comes only if no other does."""
    tallies = [
        ProductTally(kernel, target, schedule) for schedule in _schedules(Draft(kernel, target))
    ]
    least = min(tally.excess for tally in tallies)
    fitting = (tally for tally in tallies if tally.excess == least)
    return [t.schedule for t in sorted(fitting, key=lambda t: cost.total_us(t.demands()))]


def _schedules(draft: Draft) -> Iterator[Schedule]:
    kernel = draft.kernel
    kept = [_kept(draft, axes) for axes in _by_role(kernel, draft.parallel)]
    groups = list(dict.fromkeys(crossing.own for crossing in kernel.crossings))

    def need_of_loop(own: Axes) -> tuple[bool, int]:
        return own == kernel.split, prod(ceil2(draft.most([axis])) for axis in own)

    looped = max(groups, key=need_of_loop)
    instances = [draft.dim([axis], "grid", 1) for axis in sorted(kernel.picked)]
    seen = set()
    for chosen, depth in product(product(*kept), _WIDTHS):
        combined = [d for own in groups for d in _combined(draft, own, depth * (own == looped))]
        dims = sorted(
            chosen, key=lambda dim: (dim.width > 1, dim.width < draft.target.tensor_cores.rows)
        )
        first = sum(dim.width == 1 for dim in dims) + 1
        ordered = (*instances, *dims[:first], *combined, *dims[first:])
        if ordered not in seen:
            seen.add(ordered)
            has_loop = any(dim.kind == "loop" for dim in combined)
            prefetches = (False, True) if _late_loads(kernel, ordered) else (False,)
            # Warps that share rows would each compute those rows' operand.
            is_tall = any(dim.width >= 2 * draft.target.tensor_cores.rows for dim in dims)
            for warps, stages in product((4, 8)[: 1 + is_tall], _STAGES if has_loop else (1,)):
                yield from (Schedule(ordered, warps, early, stages) for early in prefetches)


def _late_loads(kernel: Footprint, dims: Iterable[Dim]) -> list[Access]:
    """The matrices that are needed only after the first product, and may be loaded before it."""
    looped = {axis for dim in dims if dim.kind == "loop" for axis in dim.axes}
    wide = [dim.axes for dim in dims if dim.width > 1]
    loads = (a for a in kernel.accesses if not a.stores and not a.axes & looped)
    late = (load for load in loads if load.axes.isdisjoint(kernel.products[0].own))
    return [load for load in late if sum(not load.axes.isdisjoint(axes) for axes in wide) > 1]


def _by_role(kernel: Footprint, axes: Iterable[int]) -> list[list[int]]:
    """Groups the axes that the same operands have, and the same stores."""
    shapes = [side for p in kernel.products for side in (p.left, p.right)]
    shapes += [access.shape for access in kernel.accesses if access.stores]
    roles = defaultdict[object, list[int]](list)
    for axis in sorted(axes):
        roles[tuple(axis in shape for shape in shapes)].append(axis)
    return list(roles.values())


def _is_batch(kernel: Footprint, axis: int) -> bool:
    return any(axis in p.left & p.right - p.own for p in kernel.products)


def _kept(draft: Draft, axes: list[int]) -> list[Dim]:
    """The ways to cover them."""
    kernel, whole = draft.kernel, max(_LEAST, ceil2(draft.most(axes)))
    if any(axes[0] not in access.shape for access in kernel.accesses if access.stores):
        return [draft.dim(axes, "grid", whole)]  # a second program would repeat a store
    widths = [1] if _is_batch(kernel, axes[0]) else [w for w in _WIDTHS if w <= whole]
    return [draft.dim(axes, "grid", width) for width in widths]


def _combined(draft: Draft, axes: Axes, lanes: int) -> list[Dim]:
    """Loops with so many `lanes` for each role, or a single tile if that is 0 or enough."""
    kernel, dims = draft.kernel, list[Dim]()
    least = max([_LEAST, *(p.least_depth for p in kernel.products if p.own == axes)])
    for role in _by_role(kernel, axes):
        room = max(lanes, least) if lanes else 1 << 30
        groups, own = _flattened(kernel, role), list[Dim]()
        for group in reversed(groups):
            whole, is_last = ceil2(draft.most(group)), group is groups[0]
            whole = max(whole, is_last * least // prod(dim.width for dim in own))
            is_held = whole <= room and not (is_last and axes == kernel.split)
            own.insert(0, draft.dim(group, "held" if is_held else "loop", min(whole, room)))
            room //= own[0].width
        dims += own
    loops = [dim for dim in dims if dim.kind == "loop"]
    shared = dict(zip(loops, draft.shared_out(loops))) if axes == kernel.split else {}
    return [shared.get(dim, dim) for dim in dims]


def _flattened(kernel: Footprint, axes: list[int]) -> list[list[int]]:
    """As far as that hides from Triton neither which elements are adjacent, nor a guard's lanes."""
    sizes = {axis: kernel.sizes[axis] for axis in axes}
    loads = [access for access in kernel.accesses if not access.stores]
    ends = {group[-1] for load in loads for group in joined_axes(load.address, sizes)}
    guarded = {name for load in loads for margin in load.guards for name in margin.symbols}
    groups = [axes[:1]]
    for outer, inner in pairwise(axes):
        is_cut = outer in ends or not guarded.isdisjoint(map(AXIS, (outer, inner)))
        groups[-1:] = [groups[-1], [inner]] if is_cut else [[*groups[-1], inner]]
    return groups


class ProductTally:
    """What a schedule asks of the GPU. Past an `excess` of 1, it does not fit."""

    def __init__(self, kernel: Footprint, target: Target, schedule: Schedule) -> None:
        self.kernel, self.target, self.schedule = kernel, target, schedule
        dims, self.threads = schedule.dims, schedule.warps * target.warp
        tiles = {dim: ceil(kernel.points(list(dim.axes)) / dim.width) for dim in dims}
        self.programs = prod(tiles[dim] if dim.kind == "grid" else dim.parts for dim in dims)
        self.trips = {dim: ceil(tiles[dim] / dim.parts) for dim in dims if dim.kind == "loop"}
        self.looped = {axis for dim in self.trips for axis in dim.axes}
        self.loads = [access for access in kernel.accesses if not access.stores]
        self.registers, self.shared = self._registers(), self._shared_bytes()
        shares = self.registers / _MOST_REGISTERS, self.shared / target.shared_bytes
        plain = sum(self._lanes(p.left | p.right) for p in kernel.products if not p.on_tensor_cores)
        self.excess = max(1, *shares, plain / self.threads / _MOST_MULTIPLICATIONS)

    def _lanes(self, axes: Axes) -> int:
        return prod(dim.width for dim in self.schedule.dims if not axes.isdisjoint(dim.axes))

    def _repeats(self, axes: Axes) -> int:
        return prod(trips for dim, trips in self.trips.items() if not axes.isdisjoint(dim.axes))

    def _results(self) -> int:
        return sum(self._lanes((p.left | p.right) - p.own) for p in self.kernel.products)

    def _registers(self) -> float:
        """For the results, the operands that are computed, and each lane's state of a reduction."""
        kernel, summed = self.kernel, {p.own for p in self.kernel.products}
        computed = sum(self._lanes(axes) for p in kernel.products for axes in p.computed)
        others = (c for c in kernel.crossings if c.own not in summed and c.own & self.looped)
        carried = sum(self._lanes(crossing.axes) * crossing.states for crossing in others)
        late = _late_loads(kernel, self.schedule.dims) if self.schedule.prefetch else []
        waiting = sum(self._lanes(load.axes) * load.element / 4 for load in late)
        return _OWN_REGISTERS + (self._results() + computed + carried + waiting) / self.threads

    def _shared_bytes(self) -> int:
        """The operands and their stages, or else the results on their way to another layout."""
        products = self.kernel.products
        operands = sum((self._lanes(p.left) + self._lanes(p.right)) * p.element for p in products)
        staged = sum(self._lanes(a.axes) * a.element for a in self.loads if a.axes & self.looped)
        converted = self._results() * self.kernel.widest_access // 2
        return max(operands + staged * self.schedule.stages, converted)

    def demands(self) -> cost.Demands:
        kernel, target, schedule = self.kernel, self.target, self.schedule
        each = ceil(self.programs / target.multiprocessors)
        fitting = (
            target.registers / self.registers / self.threads,
            target.shared_bytes / self.shared,
        )
        resident = max(1, min(each, *map(int, fitting)))
        waves = ceil(each / resident)
        trips = prod(self.trips.values()) * kernel.passes
        loaded = sum(self._lanes(a.axes) * a.element * self._repeats(a.axes) for a in self.loads)
        floor = sum(map(kernel.bytes, kernel.accesses)) / target.bytes_per_us
        # Only other programs can hide what a program moves before its loop and after.
        outside = sum(kernel.bytes(a) for a in kernel.accesses if not a.axes & self.looped)
        return {
            "memory": {"loads": floor},
            "l2": {"operand lines": each * loaded / target.line_bytes},
            "tensor cores": {"products": each * self._multiplying_us()},
            "issue": {"functions": each * self._instructions() / target.warp},
            "latency": {
                "programs": waves,
                "operand trips": waves * (1 + trips / max(1, schedule.stages - 1)),
                "round trips": waves * trips,
                "late trips": waves * bool(_late_loads(kernel, schedule.dims)) * (1 - schedule.prefetch),
                "arithmetic": waves * self._instructions() / self.threads * 2,
            },
            "dispatch": {"programs": each},
            "exposed": {
                "idle": floor * (each * target.multiprocessors / self.programs - 1),
                "lone program": outside / target.bytes_per_us / resident,
                "last wave": floor / waves,
            },
        }

    def _multiplying_us(self) -> float:
        """Of one program, on a multiprocessor of its own."""
        target, cores, total = self.target, self.target.tensor_cores, 0.0
        first = next((dim for dim in self.schedule.dims if dim.width > 1), None)
        for p in self.kernel.products:
            rows, columns = self._lanes(p.left - p.right), self._lanes(p.right - p.left)
            if first and first.axes[0] in p.right - p.left:
                rows, columns = columns, rows
            speed = 1 / (1 + _HALF_SPEED_LANES / rows + _HALF_SPEED_LANES / columns)
            is_best = rows * cores.warps >= cores.rows * min(self.schedule.warps, cores.warps)
            rate = cost.flops_per_us(target, p.element, p.on_tensor_cores) / target.multiprocessors
            flops = 2 * self._lanes(p.left | p.right) * self._repeats(p.left | p.right)
            total += flops / (rate * speed * (1 if is_best else _SMALL_INSTRUCTIONS))
        return total

    def _instructions(self) -> float:
        """Of all the lanes of one program."""
        counts = self.kernel.instructions.items()
        return sum(count * self._lanes(axes) * self._repeats(axes) for (axes, _), count in counts)
