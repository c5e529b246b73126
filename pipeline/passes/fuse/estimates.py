"""Describes nests to the cost model: as they are, and as two would be in one kernel."""

from collections import Counter
from collections.abc import Iterable
from math import ceil

from pipeline import cost, symbolic
from pipeline.cost import Work
from pipeline.dialects import graph
from pipeline.dialects.kern import SIZE_MULTIPLE
from pipeline.passes.fuse.nest import Access, Nest, Touched
from pipeline.passes.fuse.program import Def
from pipeline.passes.fuse.steps import (
    Axes,
    Combine,
    Contract,
    Fetch,
    Guard,
    Indirect,
    Pointwise,
    Step,
)
from pipeline.symbolic import INF, ExprLike
from pipeline.targets.target import Target

_LEAST_COLUMN_BYTES = 32  # to which `tile` narrows a program that reduces down whole columns
_LARGE = 8  # a tensor counts as a stream if it has this share of the points


def largest_read(nest: Nest) -> Access | None:
    reads = [a for group in nest.accesses.values() for a in group if not a.writes]
    return max(reads, key=nest.bytes, default=None)


def is_adjacent(read: Access, axis: str, run: ExprLike = 1) -> bool:
    """Whether each `run` of elements along `axis` begins where the last one ends."""
    if isinstance(op := read.step.op, Fetch) and op.anchor.inner >= 0:
        return op.index[op.anchor.inner].stride(axis) == run
    return read.address.stride(axis) == run


def spread(nest: Nest, reduced: Axes, width: int) -> tuple[int, bool]:
    """How many programs of `width` bytes the kept axes occupy, and whether loads are narrow."""
    kept, read = [axis for axis in nest.axes if axis not in reduced], largest_read(nest)
    # The channels of a group norm's group are such a run, if channels are last.
    runs = [axis for axis in sorted(reduced) if read and is_adjacent(read, axis)][:1]
    run = symbolic.product(nest.symbols.sizes[axis] for axis in runs)
    across = next((axis for axis in kept if read and is_adjacent(read, axis, run)), None)
    if read is None or across is None:
        return max(1, nest.points(kept)), False
    element = nest.bytes(read) / max(nest.points(read.address.symbols & {*nest.axes}), 1)
    programs = ceil(nest.points(kept) * min(1, nest.points(runs) * element / width))
    return max(1, programs), not runs and nest.points([across]) % SIZE_MULTIPLE != 0


def _instructions(step: Step) -> int:
    if isinstance(step.op, Pointwise):
        return graph.INSTRUCTIONS.get(step.op.fn, 1)
    return cost.INDEXED_INSTRUCTIONS if isinstance(step.op, Guard | Indirect) else 0


class Estimates:
    """An anchor moves no bytes once all its accesses are in one nest."""

    def __init__(self, nests: Iterable[Nest], target: Target) -> None:
        self.target = target
        self._accesses: Counter[Touched] = Counter()
        self._work: dict[Nest, Work] = {}
        self.replace((), nests)

    def replace(self, old: Iterable[Nest], new: Iterable[Nest]) -> None:
        for nests, count in ((old, self._accesses.subtract), (new, self._accesses.update)):
            for nest in nests:
                count({key: len(group) for key, group in nest.accesses.items()})

    def __getitem__(self, nest: Nest) -> Work:
        if nest not in self._work:
            self._work[nest] = self._describe(nest)
        return self._work[nest]

    def __setitem__(self, nest: Nest, work: Work) -> None:
        self._work[nest] = work

    def is_private(self, key: Touched, *nests: Nest) -> bool:
        inside = sum(len(nest.accesses.get(key, ())) for nest in nests)
        return isinstance(key, Def) and inside == self._accesses[key]

    def _describe(self, nest: Nest) -> Work:
        """A nest of one node."""
        points, moved, streams = nest.points(nest.axes), 0, 0
        for key, group in nest.accesses.items():
            if not self.is_private(key, nest):
                moved += sum({(a.address, a.writes): nest.bytes(a) for a in group}.values())
                streams += nest.elements(group[0].address) * _LARGE > points
        combined = next(nest.ops(Combine), None)
        if isinstance(combined, Contract):  # its multiplications cost the same in any kernel
            return Work(moved, points // max(1, nest.points(combined.axes)))
        programs, narrow = INF, False
        if combined and not nest.counts:
            programs, narrow = spread(nest, combined.axes, _LEAST_COLUMN_BYTES)
        instructions = sum(map(_instructions, nest.steps()))
        return Work(moved, points, instructions, streams, bool(combined), programs, narrow)

    def together(self, a: Nest, b: Nest, shared: dict[Touched, Access]) -> Work:
        """`shared` has an access of `a` to each thing that `b` touches at the same address."""
        first, second = self[a], self[b]
        points = max(first.points, second.points, 1)
        saved, streams, row, row_loads, row_bytes = 0, 0, max(first.row, second.row), 0, 0
        for key, access in shared.items():
            size, elements = a.bytes(access), a.elements(access.address)
            gone = 2 if self.is_private(key, a, b) else 1  # the read, and perhaps the write too
            updated = not isinstance(key, Def) and any(
                x.writes for x in (*a.accesses[key], *b.accesses[key])
            )
            saved += 0 if updated else gone * size
            if isinstance(key, Def) and key.kind == "result":
                if min(first.points, second.points) > elements:
                    row = max(row, int(points) // max(elements, 1))
            elif elements * _LARGE > points:
                streams, row_loads, row_bytes = streams + gone, row_loads + 1, row_bytes + size
        limiting = min(first, second, key=lambda work: work.programs)
        return Work(
            max(0, first.bytes + second.bytes - saved),
            points,
            (first.points * first.instructions + second.points * second.instructions) / points,
            first.streams + second.streams - streams,
            first.reduces or second.reduces,
            limiting.programs,
            limiting.narrow,
            row,
            max(first.row_loads, second.row_loads, row_loads),
            first.row_bytes + second.row_bytes + row_bytes * bool(row),
        )

    def saving_us(self, a: Nest, b: Nest, merged: Work) -> float:
        apart = cost.kernel_us(self[a], self.target) + cost.kernel_us(self[b], self.target)
        return apart - cost.kernel_us(merged, self.target)
