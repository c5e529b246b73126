"""The space of a kernel's schedules: a few starting points, and the steps from one to the next.

A point says which axes are flattened into each dimension, how each is covered and how wide its tile
is, and how many warps a program has. `Space.settled` derives the rest, and refuses what is illegal.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product
from math import ceil, inf, prod

from pipeline.passes.peel import MOST_PEELED_OPS
from pipeline.passes.tile.draft import Draft, ceil2, clamp2, in_order, shared_bytes
from pipeline.passes.tile.layout import Cover, Dim, Schedule
from pipeline.passes.tile.streams import Stream, unshared

_MOST_HELD = 64  # lanes of one thread, in all the tiles that it holds
# These two bound the time to compile.
_MOST_OPS = 800  # in all the copies of the body
_MOST_INSTRUCTIONS = 2400  # the ops of the body, times the lanes of a thread
_LONGEST_STRIP = 19
_STAGES = 3  # of a loop that has several
_MOST_IN_STRIP = 96  # loads of one thread. ptxas issues them all at once, each into a register.
_MOST_CUTS = 4  # of the ways to flatten axes, only those among the innermost are starting points


class Space:
    def __init__(self, draft: Draft, streams: Sequence[Stream]) -> None:
        self.draft, self.kernel, self.streams = draft, draft.kernel, streams
        # The largest access, and the largest store. Threads lie along the short steps of one.
        self.leaders = [*streams[:1], *[s for s in streams[1:] if s.access.stores][:1]]
        self.orders = list(dict.fromkeys(map(self._fastest, self.leaders)))
        # With several kinds of reduction, the reduced axes keep their dimensions.
        self.is_nested = len(self.kernel.combined) > 1

    def _fastest(self, leader: Stream) -> tuple[int, ...]:
        axes = sorted(self.kernel.sizes, reverse=True)
        return tuple(sorted(axes, key=lambda axis: leader.steps.get(axis) or inf))

    def _has_ties(self, dims: list[Dim]) -> bool:
        """Whether the order of the tile decides the layout of some access."""
        wide = [dim.axes for dim in dims if dim.width > 1]
        return any(
            sum(s.view(axes).adjacent == 1 for axes in wide if not s.access.shape.isdisjoint(axes))
            > 1
            for s in self.streams
        )

    def settled(self, dims: Sequence[Dim], warps: int, like: Schedule) -> Schedule | None:
        """The schedule with these axes, covers and widths, and with ends where `start` is set."""
        draft, kernel, target = self.draft, self.kernel, self.draft.target
        plain = [
            self._plain(dim) for dim in in_order(list(dims)) if dim.axes[0] not in kernel.picked
        ]
        loops = [dim for dim in plain if dim.kind == "loop"]
        stepped = [dim for dim in plain if dim.in_steps]
        lanes, tiles = prod(dim.width for dim in plain), prod(dim.tiles for dim in plain)
        if lanes * tiles > _MOST_HELD * warps * target.warp or tiles > _MOST_HELD:
            return None
        left = unshared(self.streams, plain)
        ops, accesses = tiles * kernel.length * left, tiles * len(kernel.accesses) * left
        if (
            not 1 <= warps <= min(target.max_warps, ceil2(lanes / target.warp))
            or not all(1 <= dim.width <= ceil2(draft.most(list(dim.axes))) for dim in plain)
            or (tiles > 1 and ops > _MOST_OPS)
            or any(d.kind == "held" and d.parts > 1 and d.width > 1 for d in plain)
            or (left < 1 and lanes * accesses > _MOST_IN_STRIP * warps * target.warp)
            or lanes * ops > _MOST_INSTRUCTIONS * warps * target.warp
            or (loops and not kernel.split and all(d.width >= draft.most([*d.axes]) for d in loops))
            or len(stepped) > max(1, len(loops))
            or not all(self._may_step(dim, plain) for dim in stepped)
        ):
            return None
        settled = dict(zip(loops, draft.shared_out(loops))) if loops else {}
        plain = [settled.get(dim, dim) for dim in plain]
        if loops and plain[-1].kind == "loop" and not self.is_nested:
            plain[-1] = draft.folded(plain[-1])
        registers = like.registers if self.is_nested and warps == like.warps else None
        if loops and not self.is_nested and lanes <= _MOST_HELD // 2 * warps * target.warp:
            registers = draft.roomy()
        stages = like.stages if self.is_nested else 1
        fastest = (like.fastest or self.orders[0]) if self._has_ties(plain) else ()
        prefetch = not loops and lanes * tiles <= 8192
        schedule = draft.completed(
            Schedule(tuple(plain), warps, prefetch, stages, False, registers, fastest)
        )
        return schedule if shared_bytes(schedule, kernel) <= target.shared_bytes else None

    def _plain(self, dim: Dim) -> Dim:
        plain = self.draft.dim(list(dim.axes), dim.kind, dim.width)
        plain = plain if dim.start is None else self.draft.aligned(plain)
        length = self.draft.most(list(dim.axes)) // plain.vector * plain.vector
        tiles, is_reduced = ceil(length / max(1, dim.width)), dim.axes[0] in self.draft.reduced
        if tiles == 1 and not is_reduced:
            return replace(plain, kind="grid")
        if dim.kind == "held" and dim.parts > 1:
            return replace(plain, tiles=ceil(tiles / dim.parts), parts=dim.parts)
        return replace(plain, tiles=tiles) if dim.kind == "held" else plain

    def _may_step(self, dim: Dim, dims: list[Dim]) -> bool:
        reduced = [d for d in dims if d.axes[0] in self.draft.reduced]
        if dim.start is not None:
            is_row = dim.axes[-1] == self.draft.axes[-1] and dim.width >= dim.vector
            is_alone = not reduced or (dim in reduced and (dim.kind == "loop" or len(reduced) == 1))
            # A start that differs from row to row would scatter an access that runs across rows.
            across = (
                s.access.stride(d.axes[-1]) == 1
                for s in self.streams
                for d in dims
                if d is not dim and dim.axes[-1] in s.steps
            )
            # It would also give each row of a tile its own layout, and its own copy of the weights.
            has_rows = reduced and any(d.width > 1 for d in dims if d.kind == "grid")
            return is_row and not has_rows and is_alone and not self.is_nested and not any(across)
        return dim.kind == "loop" or not (self.is_nested or (dim in reduced and self.kernel.scans))

    def starts(self, like: Schedule) -> Iterator[Schedule | None]:
        """For each way to flatten the axes, tiles that follow the largest accesses."""
        draft = self.draft
        work = clamp2(_MOST_INSTRUCTIONS / self.kernel.length, 1, 16)
        covers: list[Cover] = ["loop"] if self.kernel.split else ["held", "loop"]
        kept = [dim for dim in like.dims if dim.axes[0] in draft.reduced]
        inner = (
            [kept]
            if self.is_nested or not kept
            else [
                [draft.dim(axes, cover, 1) for axes in groups]
                for groups in _groupings(draft.reduced)
                for cover in covers
            ]
        )
        for groups, reduced in product(_groupings(draft.parallel), inner):
            dims = [draft.dim(axes, "grid", 1) for axes in groups] + reduced
            for leaders in (self.leaders, *([one] for one in self.leaders if self.leaders[1:])):
                filled, led = (
                    self._filled(dims, leaders),
                    replace(like, fastest=self._fastest(leaders[0])),
                )
                lanes = prod(dim.width for dim in filled)
                yield self.settled(filled, clamp2(lanes / draft.warp / work, 1, 32), led)

        for dims in self._strips():
            for each in (1, draft.vector):
                filled = self._filled(dims, self.leaders, 4 * draft.warp * each)
                lanes = prod(dim.width for dim in filled)
                yield self.settled(filled, clamp2(lanes / draft.warp / each, 1, 4), like)

    def _strips(self) -> Iterator[list[Dim]]:
        """Each thread takes a few neighbours along an axis where their loads overlap."""
        draft, axes = self.draft, self.draft.parallel
        stores = [s.access for s in self.streams if s.access.stores]
        for at, axis in enumerate([] if draft.reduced else axes):
            size = self.kernel.sizes[axis].constant or 1
            overlaps = any(stream.unshared(axis, 2) < 1 for stream in self.streams)
            if not overlaps or not all(axis in store.shape for store in stores):
                continue
            others = [draft.dim(group, "grid", 1) for group in (axes[:at], axes[at + 1 :]) if group]
            for tiles in range(2, min(size, _LONGEST_STRIP) + 1):
                # Where the last strip is partial, `peel` must give the others a copy of their own.
                if size % tiles == 0 or tiles * self.kernel.length <= MOST_PEELED_OPS:
                    strip = draft.dim([axis], "held", 1)
                    yield [*others, replace(strip, tiles=tiles, parts=ceil(size / tiles))]

    def _filled(self, dims: list[Dim], leaders: Sequence[Stream], lanes: int = 2048) -> list[Dim]:
        """In turn for each leader, doubles the dimension that has its shortest step and room."""
        most = {dim: ceil2(self.draft.most(list(dim.axes))) for dim in dims}
        most |= {dim: 1 for dim in dims if dim.tiles > 1}
        widths = {dim: most[dim] if dim.kind == "held" else dim.width for dim in dims}
        turn = 0
        while prod(widths.values()) < lanes and (free := [d for d in dims if widths[d] < most[d]]):
            steps, turn = leaders[turn % len(leaders)].steps, turn + 1
            widths[min(free, key=lambda dim: steps.get(dim.axes[-1]) or inf)] *= 2
        return [replace(dim, width=width) for dim, width in widths.items()]

    def neighbours(self, schedule: Schedule) -> Iterator[Schedule | None]:
        dims = [dim for dim in schedule.dims if dim.axes[0] not in self.kernel.picked]
        warps = schedule.warps

        def changed(new: dict[Dim, Iterable[Dim]], warps: int = warps) -> Schedule | None:
            return self.settled([d for dim in dims for d in new.get(dim, [dim])], warps, schedule)

        def wider(dim: Dim, factor: float) -> list[Dim]:
            return [replace(dim, width=int(dim.width * factor))]

        for fastest in self.orders:
            yield self.settled(dims, warps, replace(schedule, fastest=fastest))
        if self.is_nested and self.kernel.split:
            yield self.settled(dims, warps, replace(schedule, stages=_STAGES + 1 - schedule.stages))
        for factor in (2, 0.5):
            yield changed({}, int(warps * factor))
            for dim in dims:
                yield changed({dim: wider(dim, factor)})
                yield changed({dim: wider(dim, factor)}, int(warps * factor))
        for a, b in permutations(dims, 2):
            if b.width > 1:
                yield changed({a: wider(a, 2), b: wider(b, 0.5)})
        for dim in dims:
            ends = replace(dim, start=None) if dim.start is not None else self.draft.aligned(dim)
            yield changed({dim: [ends]}) if ends != dim else None
            if dim.axes[0] in self.draft.parallel:  # a short axis may be written out instead
                yield changed({dim: [replace(dim, kind="held" if dim.kind == "grid" else "grid")]})
            if dim.kind != "loop" and dim.width > 1:  # each thread then takes all of it
                others = [d for d in dims if d.kind == "grid" and d is not dim][-1:]
                alone = {dim: [replace(dim, kind="held", width=1)]}
                yield changed(alone | {d: wider(d, max(1, dim.width // 2)) for d in others})


def _groupings(axes: list[int]) -> Iterator[list[list[int]]]:
    """The ways to flatten neighbouring axes."""
    inner = axes[1:][-_MOST_CUTS:]
    for cuts in product((False, True), repeat=len(inner)):
        groups = [axes[: len(axes) - len(inner)]] if axes else []
        for axis, is_cut in zip(inner, cuts):
            groups[-1:] = [groups[-1], [axis]] if is_cut else [[*groups[-1], axis]]
        yield groups
