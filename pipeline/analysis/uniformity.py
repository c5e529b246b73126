"""Scalar analysis: the axes along which each value of a kernel varies.

A value with no axes is the same in every lane of a program. Before tiling the axes are the
kernel's own, and after it the dimensions of its tile.
"""

from typing import TypeAlias

from pipeline import ir
from pipeline.dialects import kern
from pipeline.dialects.lanes import cross_lane

Axes: TypeAlias = frozenset[int]
UNIFORM: Axes = frozenset()


class Uniformity:
    def __init__(self, kernel: ir.Op) -> None:
        self._axes: dict[ir.Value, Axes] = {}
        self._tile = kern.launch_of(kernel).tile
        self._visit(ir.body(kernel))

    def __getitem__(self, value: ir.Value) -> Axes:
        return self._axes.get(value, UNIFORM)

    def joined(self, values: "list[ir.Value]") -> Axes:
        return UNIFORM.union(*[self._axes.get(value, UNIFORM) for value in values])

    def reduces(self, op: ir.Op) -> bool:
        """Whether the results of a cross-lane op have lost the axes that it names."""
        return self.joined(list(op.results)).isdisjoint(ir.get(op, "axes"))

    def _visit(self, block: ir.Block) -> list[Axes]:
        """Returns the axes of what the block yields."""
        for op in ir.ops(block):
            name, operands = op.name, list(op.operands)
            if name == "scf.yield":
                return [self[value] for value in operands]
            if name == "scf.for":
                found = self._loop(op, operands)
            elif name == "scf.if":
                self._require_uniform(op, operands)
                branches = [self._visit(b) for region in op.regions for b in region.blocks]
                found = [UNIFORM.union(*options) for options in zip(*branches)]
            elif len(op.regions):
                raise ir.error(op, "is not supported in a kernel")
            elif entry := cross_lane(op):
                found = entry.result_axes(
                    frozenset(ir.get(op, "axes")), [self[v] for v in operands]
                )
            else:
                found = [self._lane_wise(op, name, operands)] * len(op.results)
            for result, axes in zip(op.results, found):
                self._axes[result] = axes
        return []

    def _lane_wise(self, op: ir.Op, name: str, operands: list[ir.Value]) -> Axes:
        if name == "kern.lane":
            axis = ir.get(op, "axis")
            return frozenset((axis,)) if self._tile[axis] > 1 else UNIFORM
        if name == "kern.axis":
            return frozenset((ir.get(op, "number"),))
        return self.joined(operands)

    def _loop(self, op: ir.Op, operands: list[ir.Value]) -> list[Axes]:
        """A carried value varies as its first value and all later ones do; sets only grow."""
        self._require_uniform(op, operands[:3])
        carried = [self[value] for value in operands[3:]]
        while True:
            self._axes.update(zip(list(ir.body(op).arguments)[1:], carried))
            widened = [old | new for old, new in zip(carried, self._visit(ir.body(op)))]
            if widened == carried:
                return carried
            carried = widened

    def _require_uniform(self, op: ir.Op, values: list[ir.Value]) -> None:
        if axes := self.joined(values):
            raise ir.error(op, f"must be the same in every lane, but varies along {sorted(axes)}")
