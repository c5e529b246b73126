"""`tt.reduce` and `tt.scan`: by a NumPy ufunc where the region is one op, else in log steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline import ir
from pipeline.dialects.tt import element_of, shape_of
from pipeline.runtime.interpreter.elementwise import BITWISE, with_rank
from pipeline.runtime.interpreter.errors import Fault
from pipeline.runtime.interpreter.frames import Action, Block, Frame
from pipeline.runtime.interpreter.numbers import Array

_UFUNCS: dict[str, np.ufunc] = {
    "arith.addi": np.add,
    "arith.muli": np.multiply,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    **BITWISE,
    "arith.addf": np.add,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
}


def _ufunc(op: ir.Op) -> np.ufunc | None:
    """The ufunc whose reduction is as good as a tree of the op's region."""
    region, type = ir.body(op), element_of(op.operands[0])
    inner = ir.ops(region)
    if len(op.operands) != 1 or len(inner) != 2 or inner[0].name not in _UFUNCS:
        return None
    if set(inner[0].operands) != set(region.arguments) or inner[1].operands[0] != inner[0].result:
        return None
    if type == "i1" and inner[0].name not in BITWISE:
        return None
    if inner[0].name == "arith.addf":
        # NumPy sums pairwise only in a reduction along the last axis. Its running sums would
        # have a larger error than the GPU's.
        last = ir.get(op, "axis") == len(shape_of(op.operands[0])) - 1
        if op.name == "tt.scan" or not last or type not in ("f32", "f64"):
            return None
    return _UFUNCS[inner[0].name]


@dataclass
class _Combiner:
    region: Block
    axis: int  # of the arrays, whose first is over programs
    length: int
    ufunc: Any

    def _part(self, xs: Sequence[Array], *bounds: int | None) -> list[Array]:
        index = (slice(None),) * self.axis + (slice(*bounds),)
        return [x[index] for x in xs]

    def _stretched(self, x: Array, length: int) -> Array:
        if x.shape[self.axis] == length:
            return x
        return np.broadcast_to(x, (*x.shape[: self.axis], length, *x.shape[self.axis + 1 :]))

    def _combined(self, frame: Frame, left: list[Array], right: list[Array]) -> list[Array]:
        """Runs the scalar region on whole arrays."""
        rank, length = left[0].ndim - 1, left[0].shape[self.axis]
        if self.region.captured:
            frame = Frame(frame.memory, frame.programs, frame.values.copy())
            for slot in self.region.captured:
                frame.values[slot] = with_rank(frame.values[slot], rank)
        results = self.region(frame, *left, *right)
        return [self._stretched(x if x.ndim > 1 else with_rank(x, rank), length) for x in results]

    def reduce(self, frame: Frame, *inputs: Array) -> Sequence[Array]:
        xs = [self._stretched(x, self.length) for x in inputs]
        is_float = xs[0].dtype.kind == "f"
        if self.ufunc is np.add and is_float:
            return [np.add.reduce(np.ascontiguousarray(xs[0]), self.axis, initial=-0.0)]
        if self.ufunc is not None:
            result = self.ufunc.reduce(xs[0], self.axis, xs[0].dtype)
            if not is_float or result.all():  # NumPy does not order zeros by sign
                return [result]
        while xs[0].shape[self.axis] > 1:
            xs = self._combined(frame, self._part(xs, 0, None, 2), self._part(xs, 1, None, 2))
        return [x.squeeze(self.axis) for x in xs]

    def scan(self, frame: Frame, *inputs: Array) -> Sequence[Array]:
        xs = [self._stretched(x, self.length) for x in inputs]
        if self.ufunc is not None and xs[0].dtype.kind != "f":
            return [self.ufunc.accumulate(xs[0], self.axis, xs[0].dtype)]
        distance = 1
        while distance < self.length:
            tails = self._combined(frame, self._part(xs, -distance), self._part(xs, distance, None))
            xs = [self._joined(*pair) for pair in zip(self._part(xs, distance), tails)]
            distance *= 2
        return xs

    def _joined(self, head: Array, tail: Array) -> Array:
        shape = [max(pair) for pair in zip(head.shape, tail.shape)]
        shape[self.axis] = self.length
        whole, split = np.empty(shape, head.dtype), head.shape[self.axis]
        self._part([whole], split)[0][...] = head
        self._part([whole], split, None)[0][...] = tail
        return whole


def action(op: ir.Op, region: Block) -> Action:
    if not all(step.pure for step in region.steps):
        raise Fault("expects only arithmetic in its region")
    if ir.get(op, "reverse", False):
        raise Fault("is reversed, which the interpreter does not support")
    axis = ir.get(op, "axis")
    combiner = _Combiner(region, axis + 1, shape_of(op.operands[0])[axis], _ufunc(op))
    return combiner.reduce if op.name == "tt.reduce" else combiner.scan
