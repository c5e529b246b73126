"""What an untiled kernel does to memory and across its axes: all that a schedule depends on."""

from dataclasses import dataclass

from pipeline import ir
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Axes, Uniformity
from pipeline.dialects import kern
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.dialects.lanes import CROSS_LANE
from pipeline.dialects.symbols import (
    AXIS,
)
from pipeline.symbolic import Expr

_UNKNOWN_SIZE = 1 << 30


@dataclass(frozen=True)
class Access:
    address: Expr
    axes: Axes  # those that it varies along
    element: int  # bytes
    aligned: bool  # the pointer is
    stores: bool

    def stride(self, axis: int) -> Expr | None:
        return self.address.stride(AXIS(axis))


class Footprint:
    def __init__(self, kernel: ir.Op, ranges: Ranges, varies: Uniformity) -> None:
        self.bounds = ranges.bounds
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
        facts = dict(zip(ir.body(kernel).arguments, kern.facts_of(kernel)))
        depth: dict[ir.Value, int] = {}
        for op in ir.ops(ir.body(kernel)):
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
                self.accesses.append(
                    Access(ranges[operands[1]], varies[operands[1]], element, aligned, stores)
                )
            elif name in CROSS_LANE:
                self.combined.add(frozenset(ir.get(op, "axes")))
                self.stateful |= len(operands) > 1
                self.scans |= not varies.reduces(op)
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
