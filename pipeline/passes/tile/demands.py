"""Counts what a schedule asks of the GPU. Each count has a physical meaning.

| Resource | Counts |
|---|---|
| `memory` | The microseconds that the bytes take at full speed, and how scattered they are |
| `l2` | The sectors and lines that one multiprocessor asks for |
| `l1` | Its loads, stores and shuffles, the lines that each touches, and its shared memory |
| `issue` | Its instructions |
| `latency` | What one program waits for, times the waves of programs |
| `dispatch` | The programs that it starts |
| `exposed` | The last wave, and whatever else nothing hides |
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import ceil, log2, prod
from statistics import fmean
from typing import NamedTuple

from pipeline import cost
from pipeline.analysis.footprint import Crossing
from pipeline.analysis.uniformity import Axes
from pipeline.dialects.kern import ALIGNMENT
from pipeline.passes.tile.layout import Schedule
from pipeline.passes.tile.streams import (
    BURST,
    SECTOR,
    Stream,
    Threads,
    Traffic,
    View,
    Walk,
    share,
    touched,
    unshared,
)
from pipeline.targets.prices import REGISTERS
from pipeline.targets.target import Target

_L1_BYTES = 128  # that it delivers in one cycle
_MOST_ADDRESSES = 48  # past so many, ptxas waits for some loads before it issues more
_GUESSES = (0.9, 1.15, 1.45)  # times the likely registers
_ENOUGH_BYTES = 16384  # in flight on a multiprocessor, to hide half of what memory makes it wait
_LEAST_STAGED = 4  # bytes that an asynchronous copy takes
_NEARBY_PROGRAMS = 4  # on each multiprocessor, that find each other's data in L2


class _Laid(NamedTuple):
    """A stream in a tile, whose dimensions are known by their numbers."""

    stream: Stream
    views: dict[int, View]  # along each dimension that it varies along
    order: tuple[int, ...]  # those with several lanes, as Triton gives them to threads
    vector: int


class Tally:
    """`thread` counts what each thread does, and `program` what all of a program's do together."""

    def __init__(self, traffic: Traffic, target: Target, schedule: Schedule) -> None:
        self.traffic, self.kernel, self.target = traffic, traffic.kernel, target
        self.schedule, self.dims = schedule, schedule.dims
        self.threads = schedule.warps * target.warp
        self.widths = [dim.width for dim in self.dims]
        self.sizes = [self.kernel.points(list(dim.axes)) for dim in self.dims]
        tiles = [ceil(size / width) for size, width in zip(self.sizes, self.widths)]
        # Along each dimension: the programs, and the tiles that each of them takes.
        self.programs = [n if dim.kind == "grid" else dim.parts for dim, n in zip(self.dims, tiles)]
        self.trips = [ceil(n / programs) for n, programs in zip(tiles, self.programs)]
        self.trips = [d.tiles if d.kind == "held" else n for d, n in zip(self.dims, self.trips)]
        self.looped = {at for at, dim in enumerate(self.dims) if dim.kind == "loop"}
        # The loop of a split reduction runs once, even if each of its rows is passed over again.
        self.sweeps = self.kernel.passes if self.looped and not self.kernel.split else 1
        self.iterations = self._trips(self.looped) * self.sweeps
        self.thread: dict[str, float] = defaultdict(float)
        self.program: dict[str, float] = defaultdict(float)
        self.memory: dict[str, float] = defaultdict(float)
        self.registers: dict[str, float] = defaultdict(float)
        self.shared = self.staged = 0.0  # bytes of shared memory

        self.laid = [self._lay(stream) for stream in traffic.streams]
        layouts = [self._layout(one) for one in self.laid]
        self.main = layouts[0]
        for one, layout in zip(self.laid, layouts):
            self._count_access(one, self.main if self._is_small(one) else layout)
            self._count_memory(one)
        self._count_conversions(layouts)
        self._count_arithmetic()
        for crossing in self.kernel.crossings:
            self._count_crossing(crossing)

    def _along(self, axes: Axes) -> list[int]:
        return [at for at, dim in enumerate(self.dims) if not axes.isdisjoint(dim.axes)]

    def _trips(self, dims: Iterable[int]) -> int:
        return prod(self.trips[at] for at in dims)

    def _lanes(self, dims: Iterable[int]) -> int:
        return prod(self.widths[at] for at in dims)

    def _held(self, dims: Iterable[int]) -> int:
        """The lanes of a thread, in one tile, of a value that varies along `dims`."""
        return prod(self.main.held.get(at, self.widths[at]) for at in dims)

    # Layouts

    def _lay(self, stream: Stream) -> _Laid:
        access, ranked = stream.access, self.schedule.thread_order(self.target)
        views = {at: stream.view(self.dims[at].axes) for at in self._along(access.shape)}
        adjacent = {at: min(views[at].adjacent, self.widths[at]) for at in views}
        wide = (at for at in views if self.widths[at] > 1)
        order = tuple(
            sorted(wide, key=lambda at: (-adjacent[at], ranked.index(self.dims[at].axes)))
        )
        if not order or adjacent[order[0]] == 1:
            return _Laid(stream, views, order, 1)
        dim, vector = self.dims[order[0]], views[order[0]].vector
        if dim.start is not None:
            is_aligned = self.kernel.aligns(access, dim.axes[-1], dim.start)
            vector = min(dim.vector, ALIGNMENT // access.element) if is_aligned else 1
        return _Laid(stream, views, order, min(vector, dim.width))

    def _layout(self, one: _Laid) -> Threads:
        """A load takes as many neighbours as any access of its shape and order could."""
        alike = (
            [one] if one.stream.access.stores else [o for o in self.laid if o.order == one.order]
        )
        each = max(other.vector for other in alike)
        return share(one.order, each, self.widths, self.schedule.warps, self.target.warp)

    def _is_small(self, one: _Laid) -> bool:
        """Such a load is repeated in the main layout, rather than converted to it."""
        is_few = self._lanes(one.order) < self.threads
        return is_few and not one.stream.access.stores and set(one.order) <= set(self.main.order)

    def _known_share(self, one: _Laid) -> float | None:
        """The share of a guarded access that is left, if its guards are known in each register.

        They are where they name one short axis, and each thread has all of that, as in a `stack`.
        """
        for at, dim in enumerate(self.dims):
            size, own = dim.sizes[-1].constant, one.stream.own_guards.get(dim.axes[-1])
            if own and size:
                in_vector = at in self.main.order[:1] and self._layout(one).each % size == 0
                return own if in_vector or dim.width == dim.parts == 1 < dim.tiles else None
        return None

    def _is_in_loop(self, one: _Laid) -> bool:
        return not one.stream.access.stores and not self.looped.isdisjoint(one.views)

    def _repeats(self, one: _Laid) -> int:
        return self._trips(one.views) * (self.sweeps if self._is_in_loop(one) else 1)

    def _tile(self, one: _Laid) -> list[Walk]:
        """All that a program touches in one iteration."""
        lanes = {at: self.widths[at] * self._trips({at} - self.looped) for at in one.views}
        return [walk for at, view in one.views.items() for walk in view.walks(lanes[at])]

    # Counts

    def _count_access(self, one: _Laid, layout: Threads) -> None:
        stream, views, access = one.stream, one.views, one.stream.access
        vector, alignment = 1, access.element
        for at in one.order[:1]:
            vector = min(one.vector, layout.each, views[at].guarded) if at == layout.order[0] else 1
            if self.kernel.crossings and at not in self.looped and self.dims[at].start is None:
                vector = min(vector, views[at].masked)  # `peel` leaves this mask in place
            alignment = max(views[at].alignment, vector * access.element)
        width = vector * access.element
        held = prod(layout.held[at] for at in one.order) / vector * stream.count
        left, known = unshared([stream], self.dims), self._known_share(one)
        held *= known or 1
        issued = held * self._repeats(one) * left
        warp: list[Walk] = []
        # The share of the requests, and of the tiles, that lie inside the tensor.
        requests, filled = issued * prod(layout.warps[at] for at in one.order), 1.0
        for at in views:
            lanes, size = self.widths[at] * self.trips[at] * self.programs[at], self.sizes[at]
            threads, every = layout.in_warp.get(at, 1), layout.each if at in layout.order[:1] else 1
            warp += views[at].walks(threads, every)
            requests *= min(1, max(size, threads * every) / lanes)
            filled *= min(1, max(size, self.widths[at]) / lanes)
        lines = touched(width, warp, self.target.line_bytes, alignment)[0]
        sectors = touched(width, warp, SECTOR, alignment)[0]
        if access.stores:
            useful = width * prod(count for count, _ in warp) / SECTOR
            self.program["store lines"] += requests * lines
            self.program["atomic sectors" if self.kernel.atomic else "store sectors"] += (
                requests * sectors
            )
            self.program["partial sectors"] += requests * max(0, sectors - useful)
        else:
            tile = self._tile(one)
            tiles = (
                self._repeats(one)
                / self._trips(views.keys() - self.looped)
                * filled
                * stream.distinct
            )
            self.program["load lines"] += requests * max(
                lines, width * self.target.warp / _L1_BYTES
            )
            self.program["load sectors"] += requests * sectors
            self.program["missed sectors"] += (
                tiles * touched(access.element, tile, SECTOR, alignment)[0]
            )
            self.program["missed lines"] += (
                tiles * touched(access.element, tile, self.target.line_bytes, alignment)[0]
            )
            self.registers["loaded"] += (held if self._is_in_loop(one) else issued) * max(
                1, width / 4
            )
            if self.schedule.stages > 1 and self._is_in_loop(one) and width >= _LEAST_STAGED:
                self.staged += (self.schedule.stages - 1) * held * width * self.threads
                self.thread["staged loads"] += issued
        is_guarded = bool(access.guards) and not known
        is_cut = any(len(views[at].runs) > 1 for at in one.order)
        self.thread["stores" if access.stores else "loads"] += issued
        self.thread["addresses"] += issued * (is_cut + access.irregular / stream.count)
        self.thread["guarded accesses"] += (held if left < 1 else issued) * is_guarded
        self.thread["masks"] += (
            issued / stream.count * sum(self.sizes[at] % self.widths[at] > 0 for at in one.order)
        )
        self.thread["setups"] += len(views) + stream.count
        self.registers["addresses"] += held * (is_cut or access.irregular > 0 or len(one.order) > 1)

    def _count_memory(self, one: _Laid) -> None:
        """Programs that run together are neighbours in the grid, the last dimension first."""
        stream, target, element = one.stream, self.target, one.stream.access.element
        kind, us = "stores" if stream.access.stores else "loads", stream.bytes / target.bytes_per_us
        nearby, together = float(_NEARBY_PROGRAMS * target.multiprocessors), list[Walk]()
        for at in reversed(range(len(self.dims))):
            programs = min(nearby, self.programs[at])
            nearby /= programs
            if at in one.views:
                together += one.views[at].walks(
                    self.widths[at] * self._trips({at} - self.looped) * programs
                )
        self.memory[kind] += us
        self.memory[f"scattered {kind}"] += (
            us * BURST / touched(element, together, BURST, element)[1]
        )
        self.memory[f"short {kind}"] += us * min(
            1, target.line_bytes / touched(element, self._tile(one), BURST, element)[1]
        )
        self.memory["reread"] += us * (self.sweeps - 1) * self._is_in_loop(one)

    def _count_conversions(self, layouts: list[Threads]) -> None:
        """A value that is accessed in another layout than the main one crosses shared memory."""
        crossing = {}
        for one, layout in zip(self.laid, layouts):
            is_whole = set(one.order) == set(self.main.order)
            is_main = is_whole and layout[:2] == self.main[:2]
            if one.order and not is_main and not self._is_small(one):
                crossing[layout[:2] if is_whole else id(one)] = one, layout
        for one, layout in crossing.values():
            lanes, repeats = self._lanes(one.order), self._repeats(one)
            held = max(lanes / self.threads, self._held(one.order))
            self.thread["regrouped" if one.order[0] in self.main.order[:1] else "transposed"] += (
                held * repeats
            )
            self.thread["barriers"] += 2 * repeats * (self.schedule.warps > 1)
            self.thread["shared accesses"] += (
                held * repeats * (1 / layout.each + 1 / self.main.each)
            )
            self.thread["conversions"] += repeats
            self.shared = max(self.shared, lanes * one.stream.access.element)

    def _count_arithmetic(self) -> None:
        left = unshared(self.traffic.streams, self.dims)  # of the loads, and of their arithmetic
        if loads := [one for one in self.laid if not one.stream.access.stores]:
            left *= fmean(self._known_share(one) or 1 for one in loads)
        for (axes, kind), count in self.kernel.instructions.items():
            along = self._along(axes)
            self.thread[kind] += count * self._held(along) * self._trips(along) * left
        for at, dim in enumerate(self.dims):
            cuts = self.traffic.cuts(dim.axes) if dim.width > 1 else 0
            lanes = self._held([at]) * self.trips[at]
            if cuts and at in self.main.order[:1]:  # one division serves a vector
                lanes //= min(self.main.each, self.traffic.streams[0].view(dim.axes[-1:]).masked)
            self.thread["divisions"] += cuts * lanes
        self.thread["ends"] += self.kernel.length * any(dim.start is not None for dim in self.dims)
        self.thread["iterations"] += self.iterations * bool(self.looped)
        every = range(len(self.dims))
        self.registers["lanes"] = self._held(every) * self._trips(set(every) - self.looped)
        if self.kernel.passes > self.sweeps:
            self.registers["kept"] += self.registers["lanes"] * self.kernel.widest / 4

    def _count_crossing(self, crossing: Crossing) -> None:
        """Lanes combine within each thread, then by shuffles, then through shared memory."""
        main, states = self.main, crossing.states
        across, along = self._along(crossing.own), self._along(crossing.own | crossing.axes)
        held, trips, fold = (
            self._held(along),
            self._trips(along),
            max(self.dims[at].fold for at in across),
        )
        steps = sum(log2(main.in_warp.get(at, 1)) for at in across)
        warps = [main.warps[at] for at in across if main.warps.get(at, 1) > 1]
        is_carried = not self.looped.isdisjoint(across)
        if crossing.is_scan:  # each run of neighbours is scanned by itself
            kept, times = held / (main.each if across[0] in main.order[:1] else 1), trips
            self.thread["scan shuffles"] += kept * times * states * (steps + bool(steps))
            self.thread["scan exchanges"] += kept * times * states * sum(warps)
        else:
            kept, times = held / self._held(across), trips // self._trips(across)
        if is_carried or not crossing.is_scan:
            self.thread["shuffles"] += held / self._held(across) * times * states * steps
            self.thread["exchanges"] += (
                held
                / self._held(across)
                * times
                * states
                * sum(1 + log2(n) / 2**steps for n in warps)
            )
        kind = (
            "combinations"
            if states == 1
            else "online updates"
            if is_carried and fold == 1
            else "updates"
        )
        self.thread[kind] += held * trips
        self.thread["barriers"] += 2 * len(warps) * times
        self.thread["shuffle steps"] += steps * times * states
        self.registers["carried" if is_carried else "kept"] += states * (
            held / fold if is_carried else kept
        )

    def register_demands(self) -> dict[str, float]:
        """ptxas gives less than its share to much of one kind, by taking turns."""
        counts, loaded = self.registers, self.registers["loaded"]
        each = defaultdict(float, {name: n / self.iterations for name, n in self.thread.items()})
        return {
            "least": 1,
            "queued": loaded**0.5,
            "staged": loaded * bool(self.staged),
            "kept": counts["kept"],
            "carried": counts["carried"] ** 0.5,
            "masks": each["masks"],
            "ends": each["ends"] > 0,
            "regrouped": each["regrouped"],
            "transposed": each["transposed"] ** 0.5,
            "scanned": each["scan shuffles"],
            "functions": each["functions"] * (not self.kernel.crossings),
            "addresses": min(counts["addresses"], _MOST_ADDRESSES),
            "temporaries": (counts["lanes"] * self.kernel.length) ** 0.5,
        }

    def demands(self) -> cost.Demands:
        """The mean over a few guesses at the registers, so a schedule near a cliff pays for it."""
        target, warps, thread = self.target, self.schedule.warps, dict(self.thread)
        limit = min(
            self.schedule.registers or target.thread_registers, target.registers // self.threads
        )
        likely = sum(REGISTERS[name] * count for name, count in self.register_demands().items())
        guesses = [likely * factor for factor in _GUESSES]
        each = ceil(prod(self.programs) / target.multiprocessors)  # programs, one after another
        residents = [self._resident(min(limit, ceil(wanted / 8) * 8)) for wanted in guesses]

        def mean(of: Callable[[float], float]) -> float:
            return sum(map(of, residents)) / len(residents)

        waves = mean(lambda resident: (ceil(each / resident) + max(1, each / resident)) / 2)
        thread["spills"] = fmean(max(0, wanted - limit) for wanted in guesses) * self.iterations
        thread["programs"] = 1
        thread[self._kind_of_trips()] = self.iterations
        thread["dependent trips"] = self.iterations * any(
            s.access.indirect for s in self.traffic.streams
        )
        # A row is read again from L2 only if the programs that run meanwhile leave it there.
        rows = self.memory["reread"] * target.bytes_per_us / max(1, self.sweeps - 1)
        evicted = mean(lambda resident: cost.evicted(rows * min(1, resident / each), target))
        memory = self.memory | {"reread": self.memory["reread"] * evicted}
        work = {name: each * warps * n for name, n in thread.items()} | {
            name: each * n for name, n in self.program.items()
        }
        thread["chain"] = self.kernel.instructions.total() * self.iterations / self.sweeps
        waiting = {name: waves * n for name, n in (thread | self.program).items()}
        floor = memory["loads"] + memory["stores"]
        loaded = memory["loads"] * target.bytes_per_us / prod(self.programs)
        in_flight = loaded / self._trips(self.looped) * self.schedule.stages / _ENOUGH_BYTES
        exposed = {
            "last wave": floor * mean(lambda resident: resident / each * (each > resident)),
            "thin wave": floor * mean(lambda resident: -each % resident / each * (each > resident)),
            "few bytes": floor * mean(lambda n: 1 / (1 + (min(each, n) * in_flight) ** 2)),
            "spills": floor * max(0, likely / limit - 1),
            "ragged rows": floor * bool(thread["ends"]) * sum(w > 1 for w in self.widths[:-1]),
            "barred warps": floor * warps / target.max_warps * bool(thread.get("barriers")),
            "idle": floor * (each * target.multiprocessors / prod(self.programs) - 1),
            "few warps": floor * mean(lambda resident: 1 / (min(each, resident) * warps)),
        }
        return {
            "memory": memory,
            **dict.fromkeys(("l2", "l1", "issue"), work),
            "latency": waiting,
            "dispatch": {"programs": each, "warps": each * warps},
            "exposed": waiting | exposed,
        }

    def _resident(self, registers: int) -> float:
        """The programs that share a multiprocessor."""
        target = self.target
        limits = (
            target.registers // (registers * self.threads),
            target.shared_bytes // (self.shared + self.staged + 1024),
            target.max_programs,
            2 * target.max_warps // self.schedule.warps,
        )
        return max(1, min(limits))

    def _kind_of_trips(self) -> str:
        if self.staged:
            return "staged trips"
        return "unrolled trips" if self.looped and self.kernel.is_light else "round trips"
