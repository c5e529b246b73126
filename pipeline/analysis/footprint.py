"""What an untiled kernel does to memory and across its axes: all that a schedule depends on."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import ceil, inf
from typing import NamedTuple

from pipeline import ir, symbolic
from pipeline.analysis.bands import Band, band_of
from pipeline.analysis.ranges import Ranges, conjuncts
from pipeline.analysis.uniformity import Axes, Uniformity
from pipeline.dialects import graph, kern, tt
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.dialects.lanes import CROSS_LANE
from pipeline.dialects.symbols import (
    AXIS,
    OPAQUE,
)
from pipeline.symbolic import Expr

_DIVISIONS = {"arith.divf": "div", "arith.divsi": "div", "arith.remf": "rem", "arith.remsi": "rem"}
_UNKNOWN_SIZE = 1 << 30
_SAMPLED = 8  # neighbours, over which a step is averaged
_DOCUMENT = 1024
_SCATTERED = 32  # so many indices from memory, those of one warp, spread over their whole range


@dataclass(frozen=True)
class Access:
    address: Expr
    axes: Axes  # those that it varies along
    element: int  # bytes
    aligned: bool  # the pointer is
    stores: bool
    pointer: ir.Value
    shape: Axes  # those that it or its mask varies along
    guards: tuple[Expr, ...]  # the margins of the comparisons of indices in its mask
    indirect: bool  # its address depends on a load

    @property
    def irregular(self) -> int:
        """The divisions, limits and indices from data in its address."""
        return sum(bool(atom.args) or atom in OPAQUE for atom in self.address.atoms())

    def stride(self, axis: int) -> Expr | None:
        return self.address.stride(AXIS(axis))


class Crossing(NamedTuple):
    """A reduction or a scan."""

    own: Axes  # those that it combines
    axes: Axes  # of its operands
    states: int
    is_scan: bool


class Product(NamedTuple):
    own: Axes  # those that it sums over
    left: Axes  # those of each operand
    right: Axes
    element: int  # bytes
    least_depth: int
    on_tensor_cores: bool
    computed: list[Axes]  # those of each operand that is not just loaded
    is_scores: bool


class Footprint:
    def __init__(self, kernel: ir.Op, ranges: Ranges, varies: Uniformity) -> None:
        self.bounds, self.ranges, self.varies = ranges.bounds, ranges, varies
        self.sizes: dict[int, Expr] = {}
        self.accesses: list[Access] = []
        self.combined: set[Axes] = set()  # the axes of each reduction and scan
        self.split: Axes = frozenset()
        self.parts = 1
        self.scans = False
        self.passes = 1  # over the combined axes: each but the first needs an earlier reduction
        self.widest = 4  # bytes in a value
        self.picked: Axes = frozenset()  # the axes that choose pointers
        self.atomic = False
        self.stateful = False  # a reduction carries more than one value
        self.divides = False  # exactly, for each point
        self.crossings: list[Crossing] = []
        self.products: list[Product] = []
        self._loaded: set[ir.Value] = set()  # the values that depend on a load
        facts = dict(zip(ir.body(kernel).arguments, kern.facts_of(kernel)))
        depth: dict[ir.Value, int] = {}
        self.ops = ir.ops(ir.body(kernel))
        self.length = sum(len(op.operands) > 0 for op in self.ops)  # of each copy of the body
        for op in self.ops:
            name, operands = op.name, list(op.operands)
            level = max((depth.get(operand, 0) for operand in operands), default=0)
            if name == "kern.axis":
                self.sizes[ir.get(op, "number")] = ranges[operands[0]]
            elif name == "kern.part":
                self.split, self.parts = frozenset(ir.get(op, "axes")), ir.get(op, "count")
            elif name == "kern.pick":
                self.picked |= varies[operands[0]]
                facts[op.result] = min((facts[p] for p in operands[1:]), key=lambda f: f.multiple)
            elif name in ("kern.load", "kern.store"):
                element = ELEMENT_BYTES[kern.pointee(operands[0]) or ""]
                aligned = facts.get(operands[0], kern.Facts()).multiple % kern.ALIGNMENT == 0
                stores = name == "kern.store"
                self.atomic |= stores and ir.get(op, "kind") not in ("unique", "set")
                (pointer, address), margins = (
                    operands[:2],
                    map(ranges.margin, conjuncts(operands[2])),
                )
                guards = tuple(margin for margin in margins if margin is not None)
                shape = varies.joined(operands).union(ir.get(op, "axes", ()))
                where = ranges[address], varies[address], element, aligned, stores, pointer
                self.accesses.append(Access(*where, shape, guards, address in self._loaded))
            elif name in CROSS_LANE:
                self.combined.add(frozenset(ir.get(op, "axes")))
                self.stateful |= len(operands) > 1
                self.scans |= not varies.reduces(op)
                own, axes = frozenset(ir.get(op, "axes")), varies.joined(operands)
                self.crossings.append(Crossing(own, axes, len(operands), not varies.reduces(op)))
            if name == "kern.contract":
                self.products.append(_product(op, varies))
            if name == "kern.load" or not self._loaded.isdisjoint(operands):
                self._loaded.update(op.results)
            if level and any(axes <= varies.joined(operands) for axes in self.combined):
                self.passes = max(self.passes, level + 1)
            for result in op.results:
                depth[result] = level + (name in CROSS_LANE and varies.reduces(op))
                self.widest = 8 if ir.type_of(result) == "f64" else self.widest
            self.divides |= name == "arith.divf" and len(varies[op.result]) == len(self.sizes)

    @property
    def widest_access(self) -> int:
        """The bytes of the widest value that is computed, loaded or stored."""
        return max([self.widest, *(access.element for access in self.accesses)])

    @cached_property
    def instructions(self) -> Counter[tuple[Axes, str]]:
        """Those of its arithmetic for one point, by their axes and their kind."""
        found: Counter[tuple[Axes, str]] = Counter()
        for op in self.ops:
            if op.name.startswith(("arith.", "math.", "kern.math")) and len(op.operands):
                count = graph.INSTRUCTIONS.get(ir.get(op, "fn") or _DIVISIONS.get(op.name, ""), 1)
                on_indices = any(ir.type_of(value) == "index" for value in op.operands)
                kind = "comparisons" if on_indices else "functions" if count > 1 else "arithmetic"
                found[self.varies[op.results[0]], kind] += count
        return found

    @cached_property
    def band(self) -> Band | None:
        """Of attention: what its masks keep of the axis that it loops over."""
        depths = {product.own for product in self.products if product.is_scores}
        loops = [axes for axes in self.combined - depths if len(axes) == 1]
        if not depths or len(loops) != 1:
            return None
        tasks = [
            op for op in self.ops if op.name in CROSS_LANE and ir.get(op, "axes") == (*loops[0],)
        ]
        return band_of(tasks, min(loops[0]), self.ops, self.ranges, self.varies)

    @cached_property
    def band_length(self) -> float:
        """Its mean over the rows. A limit from data is taken to leave a usual document."""
        assert self.band
        size, lengths = self.points([self.band.axis]), []
        for sample in range(_SAMPLED):
            ends = [0, size]
            for tail in self.band.tails:
                at = {
                    name: self.typical(symbolic.symbol(name))
                    for name in tail.start.symbols - tail.limits.keys()
                }
                at |= {
                    AXIS(a): self.points([a]) * (2 * sample + 1) // (2 * _SAMPLED)
                    for a in self.sizes
                }
                start = tail.start.evaluate(at | dict.fromkeys(tail.limits, size * (tail.sign > 0)))
                ends[tail.sign > 0] = min(start, size) if tail.sign > 0 else max(1 - start, 0)
            lengths.append(max(0, ends[1] - ends[0]))
        is_limited = any(tail.limits for tail in self.band.tails)
        return sum(lengths) / _SAMPLED * (min(1, _DOCUMENT / size) if is_limited else 1)

    @property
    def is_light(self) -> bool:
        """Whether it does little but reduce or copy one tensor. LLVM unrolls such a loop."""
        return len(self.accesses) == 2 and not self.stateful and not self.scans

    def most(self, size: Expr) -> int:
        """The largest value of a size, or a large one where there is no limit."""
        high = self.bounds.interval(size)[1]
        return max(1, high) if isinstance(high, int) else _UNKNOWN_SIZE

    def typical(self, size: Expr) -> int:
        return max(1, (max(0, self.bounds.interval(size)[0]) + self.most(size)) // 2)

    def points(self, axes: "Axes | list[int]") -> int:
        total = 1
        for axis in axes:
            total *= self.typical(self.sizes[axis])
        return total

    def bytes(self, access: Access) -> int:
        return self.points(access.axes) * access.element

    def span(self, access: Access) -> float:
        """The bytes from the least address to the greatest, of all accesses through its pointer."""
        alike = (a for a in self.accesses if a.pointer == access.pointer)
        lows, highs = zip(*(self.bounds.interval(other.address) for other in alike))
        return (max(highs) - max(0, min(lows)) + 1) * access.element * self.points(self.picked)

    def aligns(self, access: Access, axis: int, start: Expr) -> bool:
        """Whether an access's rows along `axis` are aligned wherever those from `start` are."""
        own = access.address.substitute({AXIS(axis): symbolic.expr(0)})
        return self.bounds.multiple(own - start) * access.element % kern.ALIGNMENT == 0

    def reach(self, access: Access, axis: int) -> float:
        """The elements that an access stays within, if only loaded indices move it along `axis`."""
        if AXIS(axis) in access.address.symbols or not (names := self._indices(access, axis)):
            return inf
        return sum(
            self.most(symbolic.symbol(name) * (access.address.stride(name) or 1)) + 1
            for name in names
        )

    def _indices(self, access: Access, axis: int) -> list[str]:
        opaque = (name for name in access.address.symbols if name in OPAQUE)
        return [name for name in opaque if axis in self.varies[self.ranges.values[name]]]

    def step(self, access: Access, axis: int) -> float:
        """The typical distance in elements between the addresses of neighbours along `axis`."""
        address, size = access.address, self.points([axis])
        if axis in self.picked:
            return self.span(access) / access.element / size
        first = {name: self.typical(symbolic.symbol(name)) for name in address.symbols}
        first[AXIS(axis)] = start = (size - 1) // 3
        count = max(1, min(size - 1 - start, _SAMPLED))
        last = first | {AXIS(axis): start + count}
        for name in self._indices(access, axis):
            # An index from memory may land anywhere, and a computed one rises evenly.
            is_loaded, limit = (
                self.ranges.values[name] in self._loaded,
                self.most(symbolic.symbol(name)),
            )
            last[name] += ceil(count * limit / (min(size, _SCATTERED) if is_loaded else size))
        return abs(address.evaluate(last) - address.evaluate(first)) / count


def _product(op: ir.Op, varies: Uniformity) -> Product:
    own, type = frozenset(ir.get(op, "axes")), ir.type_of(op.operands[0])
    left, right = (varies[operand] | own for operand in op.operands)
    computed = [varies[x] for x in op.operands if not ir.made_by(x, "kern.load")]
    on_cores = type != "f32" or ir.get(op, "precision") == "tf32"
    form = ELEMENT_BYTES[type], tt.least_depth(type), on_cores
    return Product(own, left, right, *form, computed, ir.get(op, "scores", False))
