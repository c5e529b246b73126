"""Counts what a schedule of a kernel with products asks of the GPU, as `demands` does for others.

The resources are the same, with the `tensor cores` added. A product is `wide` if its tile has the
rows for their best instructions, and else `narrow`. Within a program little overlaps, so `latency`
counts its own work too.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, cached_property
from math import ceil, prod, sqrt
from typing import NamedTuple

from pipeline import cost
from pipeline.analysis.footprint import Access, Footprint, Product
from pipeline.analysis.uniformity import Axes
from pipeline.passes.tile.layout import Dim, Schedule
from pipeline.passes.tile.streams import Stream, Traffic, touched
from pipeline.targets.product_prices import REGISTERS
from pipeline.targets.target import Target

_MOST_MULTIPLICATIONS = 1024  # of a thread without tensor cores, each of which is written out
_LEAST_STAGED = 4  # bytes that an asynchronous copy takes
_INSTRUCTION = 16 * 8  # the results of the tensor cores' smallest
_LONG_RUN = 256  # bytes that memory serves no worse than any more
_ENOUGH_BYTES = 32768  # in flight on a multiprocessor, to hide half of what memory makes it wait
_GUESSES = (0.88, 0.97, 1.08)  # times the likely registers


class _Moved(NamedTuple):
    """One tile of a stream."""

    bytes: int
    accesses: float  # of all threads
    lines: float
    run: float  # the bytes that are adjacent


def late_loads(kernel: Footprint, dims: Iterable[Dim]) -> list[Access]:
    """The matrices that are needed only after the first product, and may be loaded before it."""
    looped = {axis for dim in dims if dim.kind == "loop" for axis in dim.axes}
    wide = [dim.axes for dim in dims if dim.width > 1]
    loads = (a for a in kernel.accesses if not a.stores and not a.axes & looped)
    late = (load for load in loads if load.axes.isdisjoint(kernel.products[0].own))
    return [load for load in late if sum(not load.axes.isdisjoint(axes) for axes in wide) > 1]


class ProductTile:
    """What a program does with these dimensions, whatever its warps and stages."""

    def __init__(self, traffic: Traffic, target: Target, dims: tuple[Dim, ...]) -> None:
        self.kernel, self.target, self.dims = traffic.kernel, target, dims
        tiles = {dim: ceil(self.kernel.points(list(dim.axes)) / dim.width) for dim in dims}
        self.programs = prod(tiles[dim] if dim.kind == "grid" else dim.parts for dim in dims)
        self._trips = [
            (d, self._visited(d, ceil(tiles[d] / d.parts))) for d in dims if d.kind == "loop"
        ]
        self.looped = {axis for dim, _ in self._trips for axis in dim.axes}
        self.trips = prod(trips for _, trips in self._trips)
        self.lanes = cache(self._lanes)
        self.late = sum(self.lanes(a.axes) * a.element for a in late_loads(self.kernel, dims))
        self.work: dict[str, float] = defaultdict(float)
        self.memory: dict[str, float] = defaultdict(float)
        self.held: dict[str, float] = defaultdict(float)  # values, in the registers of all threads
        self.stage = self.operands = self.staying = self.biases = 0  # bytes of shared memory
        for stream in traffic.streams:
            self._count_stream(stream)
        for (axes, kind), count in self.kernel.instructions.items():
            place = "looped" if axes & self.looped else "last"
            self.work[f"{place} {kind}"] += count * self.lanes(axes) * self.repeats(axes)
        self.sides = [self._count_product(product) for product in self.kernel.products]
        summed = {product.own for product in self.kernel.products}
        reductions = (c for c in self.kernel.crossings if c.states != 2 or c.own not in summed)
        for crossing in reductions:
            self.work["reduced"] += self.lanes(crossing.axes) * self.repeats(crossing.axes)
            if crossing.own & self.looped:
                self.held["carried"] += self.lanes(crossing.axes) * crossing.states

    def _visited(self, loop: Dim, tiles: int) -> int:
        """A band is as much longer for a tile as that has rows."""
        if not (band := self.kernel.band) or loop.axes != (band.axis,):
            return tiles
        rows = next((dim.width for dim in self.dims if dim.width > 1), 1)
        return max(
            1,
            min(tiles, round((self.kernel.band_length + len(band.tails) * rows / 2) / loop.width)),
        )

    def _lanes(self, axes: Axes) -> int:
        return prod(dim.width for dim in self.dims if not axes.isdisjoint(dim.axes))

    def repeats(self, axes: Axes) -> int:
        return prod(trips for dim, trips in self._trips if not axes.isdisjoint(dim.axes))

    def _moved(self, stream: Stream) -> _Moved:
        access, lanes = stream.access, self.lanes(stream.access.shape)
        along = [(dim, stream.view(dim.axes)) for dim in self.dims if access.shape & {*dim.axes}]
        vectors = (min(d.width, view.vector, view.guarded, view.masked) for d, view in along)
        vector = max(vectors, default=1)
        alignment = max([access.element, *(v.alignment for _, v in along if v.adjacent > 1)])
        walks = [walk for dim, view in along for walk in view.walks(dim.width)]
        lines, run = touched(access.element, walks, self.target.line_bytes, alignment)
        return _Moved(lanes * access.element, lanes / vector, lines, run)

    def _count_stream(self, stream: Stream) -> None:
        access, moved, work = stream.access, self._moved(stream), self.work
        kind, us = "stores" if access.stores else "loads", stream.bytes / self.target.bytes_per_us
        is_looped, times = access.axes & self.looped, self.repeats(access.axes) * stream.count
        self.memory[kind] += us
        self.memory[f"short {kind}"] += us * max(0, self.target.line_bytes / moved.run - 1)
        self.memory[f"broken {kind}"] += us * min(1, _LONG_RUN / moved.run)
        self.memory["outside"] += us * (not is_looped)
        work[f"{kind} lines"] += moved.lines * times
        work[f"{kind} bytes"] += moved.bytes * times
        if access.stores or not is_looped:
            work[f"last {kind}"] += moved.accesses * times
            self.held[f"last {kind}"] += moved.accesses * stream.count
        elif moved.bytes >= _LEAST_STAGED * moved.accesses:
            work["staged loads"] += moved.accesses * times
            self.stage += moved.bytes * stream.count
            self.biases += (
                moved.bytes * stream.count * access.axes.isdisjoint(self.kernel.products[0].own)
            )
            self.held["addresses"] += moved.accesses * stream.count
        else:
            work["unstaged loads"] += moved.accesses * times
            self.held["unstaged loads"] += moved.accesses * stream.count

    def _count_product(self, product: Product) -> tuple[int, int]:
        """Returns the rows and the columns of its tile, as the tensor cores have them."""
        left, right = product.left, product.right
        first = next((dim for dim in self.dims if dim.width > 1), None)
        if first and first.axes[0] in right - left:
            left, right = right, left
        rows, columns = self.lanes(left - right), self.lanes(right - left)
        is_last = self.repeats(left ^ right) == 1
        self.held["results" if is_last else "passing results"] += rows * columns
        for axes in (left, right):
            self.operands += self.lanes(axes) * product.element
            self.staying += self.lanes(axes) * product.element * axes.isdisjoint(self.looped)
        for axes in product.computed:
            side = "left" if axes <= left else "right"
            self.work[f"computed {side}"] += self.lanes(axes) * self.repeats(axes)
            self.held[f"computed {side}"] += self.lanes(axes)
        return rows, columns


class ProductTally:
    """A tile with its warps and stages."""

    def __init__(self, tile: ProductTile, schedule: Schedule) -> None:
        self.tile, self.schedule, self.target = tile, schedule, tile.target
        self.threads = schedule.warps * tile.target.warp
        self.work, self.held = tile.work.copy(), tile.held.copy()
        self.held["waiting"] = tile.late * schedule.prefetch / 4
        for product, sides in zip(tile.kernel.products, tile.sides):
            self._count_multiplying(product, *sides)

    @cached_property
    def registers(self) -> float:
        return sum(REGISTERS[name] * count for name, count in self.register_demands().items())

    @cached_property
    def excess(self) -> float:
        """Past 1, it does not fit."""
        tile, schedule = self.tile, self.schedule
        # The results pass through shared memory on their way to another layout.
        converted = int(self.held["results"]) * tile.kernel.widest_access // 2
        most_shared = max(tile.operands + tile.stage * schedule.stages, converted)
        return max(
            1,
            self.registers / self.target.thread_registers,
            most_shared / self.target.shared_bytes,
            self.held["multiplications"] / self.threads / _MOST_MULTIPLICATIONS,
        )

    def _count_multiplying(self, product: Product, rows: int, columns: int) -> None:
        tile, target, warps, work = self.tile, self.target, self.schedule.warps, self.work
        depth, times = tile.lanes(product.own), tile.repeats(product.left | product.right)
        rate = cost.flops_per_us(target, product.element, product.on_tensor_cores)
        us = 2 * rows * columns * depth * times / rate * target.multiprocessors
        if not product.on_tensor_cores:
            work["plain products"] += us
            work["plain reads"] += 2 * sqrt(rows * columns * self.threads) * depth * times
            self.held["multiplications"] += rows * columns * depth
        elif rows >= target.tensor_cores.rows and target.tensor_cores.warps > 1:
            work["wide products"] += us
            groups = rows // target.tensor_cores.rows
            work["wide reads"] += (rows + groups * columns) * depth * times * product.element
            work["wide steps"] += groups * depth * times / warps
        else:
            busy = min(warps, rows * columns / _INSTRUCTION)
            work["narrow products"] += us * warps / busy
            reads = 2 * sqrt(rows * columns / busy) * depth * warps
            work["narrow reads"] += reads * times * product.element
            work["narrow steps"] += depth * times
            self.held["fragments"] += reads * product.element / 4
            computed = sum(tile.lanes(axes) * tile.repeats(axes) for axes in product.computed)
            work["narrow computed"] += computed * warps / busy

    def register_demands(self) -> dict[str, float]:
        return {name: self.held[name] / self.threads for name in REGISTERS} | {"least": 1}

    def _resident(self, registers: float) -> int:
        tile, stages = self.tile, self.schedule.stages
        is_direct = self.work["wide products"] and not self.work["computed left"]
        staged = tile.stage * (stages - (not is_direct))
        shared = max(staged, tile.operands) if is_direct else staged + tile.operands / 2
        if self.work["wide products"] and tile.kernel.products[0].is_scores:
            shared = tile.stage * stages - tile.biases + tile.staying
        limits = (
            self.target.registers / (ceil(registers / 8) * 8 * self.threads),
            (self.target.shared_bytes + 1024) / (shared + 1024),
        )
        return max(1, int(min(limits)))

    def demands(self) -> cost.Demands:
        tile, schedule, work = self.tile, self.schedule, self.work
        each, registers = ceil(tile.programs / self.target.multiprocessors), self.registers
        residents = [min(each, self._resident(registers * guess)) for guess in _GUESSES]
        waves = sum(ceil(each / n) + each / n for n in residents) / (2 * len(residents))
        alone = sum(1 / n for n in residents) / len(residents)
        trips = tile.trips * tile.kernel.passes * bool(tile.looped)
        own = {name: n / self.threads for name, n in work.items()} | {
            **{name: n for name, n in work.items() if name.endswith(("products", "steps"))},
            "programs": 1,
            "iterations": trips,
            "operand trips": trips / max(1, schedule.stages - 1),
            "single buffers": work["wide products"] * (schedule.stages == 2),
            "unstaged trips": trips * bool(work["unstaged loads"]),
            "computed trips": trips * bool(work["computed left"] or work["computed right"]),
            "late trips": bool(tile.late) * (not schedule.prefetch),
            "stages": schedule.stages,
            "first stage": tile.stage,
            "first stages": tile.stage * (schedule.stages - 1),
            "narrow reads": work["narrow reads"],
            "wide waits": trips * bool(work["wide products"] and work["computed left"]),
        }
        waiting = {name: waves * n for name, n in own.items()}
        busy = defaultdict(float, {name: each * n for name, n in work.items()})
        busy |= {"crowded products": busy["wide products"] * alone * (schedule.warps == 4)}
        busy |= {"iterations": each * trips * schedule.warps, "programs": each * schedule.warps}
        floor = tile.memory["loads"] + tile.memory["stores"]
        in_flight = tile.stage * (schedule.stages - 1) / alone / _ENOUGH_BYTES
        looped = work["looped arithmetic"] + work["looped functions"] + work["reduced"]
        exposed = {
            "idle": floor * (each * self.target.multiprocessors / tile.programs - 1),
            "lone program": tile.memory["outside"] * alone,
            "lone arithmetic": each * alone * (work["last arithmetic"] + work["last functions"]),
            "lone loops": each * alone * looped * bool(work["wide products"]),
            "few bytes": floor / (1 + in_flight**2) * bool(tile.stage),
            "last wave": floor / waves,
            "spills": floor * max(0, registers / self.target.thread_registers - 0.9),
        }
        return {
            "memory": tile.memory,
            **dict.fromkeys(("l2", "l1", "tensor cores", "issue"), busy),
            "latency": waiting,
            "exposed": waiting | exposed,
        }
