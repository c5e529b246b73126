"""How the threads of a tile meet memory: what Triton makes of each access, in plain numbers.

Triton lays each access out by itself. The dimension with the longest run of adjacent elements comes
first, each thread takes up to 16 bytes of it, and the threads then fill dimension after dimension.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd, inf, prod
from statistics import fmean
from typing import NamedTuple

from pipeline import ir, symbolic
from pipeline.analysis.footprint import Access, Footprint
from pipeline.dialects.kern import ALIGNMENT
from pipeline.dialects.symbols import AXIS
from pipeline.passes.tile.layout import Dim, joined_axes
from pipeline.symbolic import Expr

Walk = tuple[float, float]  # so many elements, so many bytes apart
SECTOR = 32  # bytes that L2 moves at least
BURST = 64  # and that memory does
_ANY = 1 << 30  # a power of two that limits nothing


class View(NamedTuple):
    """An access along one dimension of a tile."""

    runs: list[Walk]  # inner first. Between two of them, the address takes a division.
    adjacent: int  # the elements that Triton knows to be adjacent
    vector: int  # those of them that one instruction may take
    guarded: int  # the lanes that the access's own mask treats alike
    masked: int  # the lanes that the dimension's mask treats alike
    alignment: int  # in bytes, of a tile's first element
    reach: float  # the bytes within which indices from data stay

    def walks(self, count: float, every: float = 1) -> Iterator[Walk]:
        """The addresses of `count` lanes that lie `every` lanes apart."""
        for size, step in self.runs:
            if every < size:
                own = min(count, size / every)
                yield own, min(step * every, self.reach / own)
                count, every = count / own, 1
            else:
                every /= size


@dataclass
class Stream:
    """Accesses through one pointer that have the same steps and widths, as many of a window do."""

    kernel: Footprint
    access: Access
    steps: dict[int, float]  # in bytes, along each axis that it varies along
    count: int = 0
    bytes: float = 0  # that memory moves for them
    distinct: float = 1  # how many of them touch data that no other access does
    addresses: set[Expr] = field(default_factory=set)  # of all loads, or stores, of its pointer
    _unshared: dict[tuple[int, int], float] = field(default_factory=dict)
    _views: dict[tuple[int, ...], View] = field(default_factory=dict)

    def view(self, axes: tuple[int, ...]) -> View:
        if axes not in self._views:
            self._views[axes] = self._view(axes)
        return self._views[axes]

    def unshared(self, axis: int, count: int) -> float:
        """The share of its pointer's loads, at `count` neighbours along `axis`, that differ."""
        stride, addresses = self.access.stride(axis), self.addresses
        if self.access.stores or stride is None or stride == 0 or len(addresses) == 1:
            return 1
        if (axis, count) not in self._unshared:
            moved = {address + stride * at for address in addresses for at in range(count)}
            self._unshared[axis, count] = len(moved) / (count * len(addresses))
        return self._unshared[axis, count]

    @cached_property
    def own_guards(self) -> dict[int, float]:
        """If its guards name only one short axis: that axis, and the share of it that they keep."""
        guards = self.access.guards
        names = frozenset().union(*(margin.symbols for margin in guards))
        for axis, size in self.kernel.sizes.items():
            if names == {AXIS(axis)} and size.constant and size.constant <= ALIGNMENT:
                places = ({AXIS(axis): at} for at in range(size.constant))
                return {axis: fmean(all(m.evaluate(at) >= 0 for m in guards) for at in places)}
        return {}

    def _guarded(self, axes: tuple[int, ...]) -> int:
        kernel, inner, alike = self.kernel, AXIS(axes[-1]), _ANY
        for margin in self.access.guards:
            if inner in margin.symbols:  # it changes its sign after so many lanes
                rest = margin.substitute({inner: symbolic.expr(0)})
                alike = gcd(alike, kernel.bounds.multiple(rest + (margin.stride(inner) == -1)))
            if len(axes) > 1 and not margin.symbols.isdisjoint(map(AXIS, axes)):
                alike = gcd(alike, kernel.bounds.multiple(kernel.sizes[axes[-1]]))
        return alike

    def _view(self, axes: tuple[int, ...]) -> View:
        kernel, access = self.kernel, self.access
        groups = joined_axes(access.address, {axis: kernel.sizes[axis] for axis in axes})[::-1]
        runs = [(float(kernel.points(g)), self.steps.get(g[-1], 0)) for g in groups]
        start = access.address.substitute({AXIS(axis): symbolic.expr(0) for axis in groups[0]})
        aligned = gcd(kernel.bounds.multiple(start), _ANY) if access.aligned else 1
        size = symbolic.product(kernel.sizes[axis] for axis in groups[0])
        length = gcd(kernel.bounds.multiple(size), _ANY)
        adjacent = 1 if access.stride(axes[-1]) != 1 else length if groups[1:] else _ANY
        vector = min(aligned, adjacent, ALIGNMENT // access.element)
        reach = kernel.reach(access, axes[-1]) * access.element
        return View(
            runs, adjacent, vector, self._guarded(axes), length, aligned * access.element, reach
        )


def unshared(streams: Sequence[Stream], dims: Iterable[Dim]) -> float:
    """The share of the accesses that is left once the tiles of a strip merge their equal loads.

    A last strip that is partial merges none, since their masks differ.
    """
    for dim in dims:
        if dim.tiles > 1 and dim.width == 1:
            distinct = sum(s.count * s.unshared(dim.axes[-1], dim.tiles) for s in streams)
            left = distinct / sum(stream.count for stream in streams)
            return left + (1 - left) / dim.parts * (dim.size != dim.tiles * dim.parts)
    return 1


class Traffic:
    """All that the model needs of a kernel and that no schedule changes."""

    def __init__(self, kernel: Footprint) -> None:
        self.kernel, self.streams = kernel, _streams(kernel)
        self._indices: set[Expr] = set()
        self._cuts: dict[tuple[int, ...], int] = {}
        for op in kernel.ops:
            indices = [value for value in op.operands if ir.type_of(value) == "index"]
            if op.name != "kern.index":
                self._indices.update(kernel.ranges[index] for index in indices)

    def cuts(self, axes: tuple[int, ...]) -> int:
        """The divisions that it takes to find every index from a position along flattened axes."""
        if axes not in self._cuts:
            sizes = {axis: self.kernel.sizes[axis] for axis in axes}
            groups = (group for index in self._indices for group in joined_axes(index, sizes))
            self._cuts[axes] = len({group[-1] for group in groups} - {axes[-1]})
        return self._cuts[axes]


def _streams(kernel: Footprint) -> list[Stream]:
    """The largest first. Together, those of one pointer move no more than all that it spans."""
    found: dict[object, Stream] = {}
    wanted: dict[object, float] = defaultdict(float)
    addresses: dict[object, set[Expr]] = defaultdict(set)
    for access in sorted(kernel.accesses, key=lambda a: (-kernel.bytes(a), a.stores)):
        steps = {axis: kernel.step(access, axis) * access.element for axis in sorted(access.shape)}
        stream = Stream(kernel, access, steps)
        widths = (min(view.vector, view.guarded) for view in map(stream.view, zip(steps)))
        key = (
            access.pointer,
            access.stores,
            *zip(steps, map(round, steps.values()), widths),
            bool(access.guards),
            stream.view(tuple(steps)).vector if steps else 1,
        )
        stream = found.setdefault(key, stream)
        walks = [walk for axis in steps for walk in stream.view((axis,)).walks(inf)]
        size = touched(access.element, walks, BURST, BURST)[0] * BURST
        stream.count, stream.bytes = stream.count + 1, stream.bytes + size
        stream.addresses = addresses[key[:2]]
        stream.addresses.add(access.address)
        wanted[key[:2]] += size
    for stream in found.values():
        access = stream.access
        part = min(1, kernel.span(access) / wanted[access.pointer, access.stores])
        stream.bytes, stream.distinct = stream.bytes * part, stream.count * part
    return sorted(
        found.values(), key=lambda s: (-kernel.bytes(s.access), s.access.stores, -s.count)
    )


def touched(first: float, walks: Iterable[Walk], unit: int, alignment: int) -> tuple[float, float]:
    """How many blocks of `unit` bytes all `walks` from an access of `first` bytes touch together,
    and the length of a stretch in which they skip no block.
    """
    stretch, stretches = first, 1.0
    for count, step in sorted(walks, key=lambda walk: walk[1]):
        if step <= stretch or (stretches == 1 and step < stretch + unit):
            stretch += (count - 1) * step
        else:
            stretches *= count
    alignment = min(alignment, unit, 1 << int(stretch - 1).bit_length())
    return stretches * ((stretch - 1) // alignment * alignment + unit) / unit, stretch


class Threads(NamedTuple):
    """A layout: how the threads of a program share some dimensions of its tile."""

    order: tuple[int, ...]  # the fastest first
    each: int  # the neighbours along the fastest that one thread takes
    in_warp: dict[int, int]  # the threads of one warp along each dimension
    warps: dict[int, int]
    held: dict[int, int]  # the lanes of one thread


def share(order: Sequence[int], each: int, widths: Sequence[int], warps: int, warp: int) -> Threads:
    each = max(1, min(each, prod(widths[dim] for dim in order) // (warps * warp)))
    layout = Threads(tuple(order), each, {}, {}, {})
    for dim in order:
        room = widths[dim] // (each if dim == order[0] else 1)
        layout.in_warp[dim] = threads = min(warp, room)
        layout.warps[dim] = groups = min(warps, room // threads)
        layout.held[dim] = widths[dim] // (threads * groups)
        warp, warps = warp // threads, warps // groups
    return layout
