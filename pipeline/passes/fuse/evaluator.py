"""Turns a tensor's element into scalar steps, down to buffers and anchors."""

from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import PurePath
from typing import Any

from pipeline import ir, symbolic
from pipeline.dialects import graph
from pipeline.passes.fuse import steps
from pipeline.passes.fuse.program import Anchored, Def
from pipeline.passes.fuse.steps import Axes, Index, Step
from pipeline.symbolic import Bounds, Expr

# In characters. A view names its index's entries several times, so a chain of views multiplies it.
_LONGEST_INDEX = 2000


class Symbols:
    """Makes the symbols of axes and of indices from memory, which are unique in a function."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.sizes: dict[str, Expr] = {}
        self._numbers = count()

    def new(self, size: Expr) -> str:
        name = f"x_{next(self._numbers):07}"
        self.bounds.declare(name, 0, size - 1, hint=0)
        self.sizes[name] = size
        return name

    def axes_in(self, index: Iterable[Expr]) -> Axes:
        return frozenset(name for entry in index for name in entry.symbols if name in self.sizes)

    def substituted(self, axes: Axes, values: Mapping[str, Expr]) -> Axes:
        """What a set of axes becomes when some of them are replaced, or split."""
        return axes.difference(values) | self.axes_in(values[a] for a in axes if a in values)


def broadcast(index: Index, shape: Index) -> Index:
    """The index in an operand of `shape` for `index` in the result."""
    inner = index[len(index) - len(shape) :]
    return tuple(symbolic.expr(0) if size == 1 else at for at, size in zip(inner, shape))


def message(failure: str, at: Def) -> str:
    """It names no folder, since it becomes part of a binary that may be given away."""
    label, file, line = ir.source_of(at.location)
    place = f" at {PurePath(file).name}:{line}" if file else ""
    return failure + (f" in {label}" if label else "") + place


def _length(index: Index) -> int:
    return sum(len(atom) for entry in index for monomial in entry.terms for atom in monomial)


class Evaluator:
    """Collects the steps of one node in `steps`, each after those that it needs.

    It makes an anchor of a value that it reaches by a very long index. It adds to the node's `axes`
    where scores need one for their depth.
    """

    def __init__(self, symbols: Symbols, axes: Iterable[str] = ()) -> None:
        self.steps: list[Step] = []
        self.axes = list(axes)
        self.symbols, self._bounds = symbols, symbols.bounds
        self._known: dict[tuple[Any, ...], Step] = {}
        self._indices: dict[tuple[Any, ...], str] = {}

    def add(self, op: steps.Op, at: Def, dtype: str, *args: Step, mask: Step | None = None) -> Step:
        self.steps.append(Step(op, dtype, at.location, args, mask))
        return self.steps[-1]

    def operand(self, value: Def, index: Index, mask: Step | None = None) -> Step:
        """The element of `value` that is broadcast to `index`; garbage where `mask` fails."""
        index = broadcast(index, value.shape)
        key = (value, index, mask)
        if key not in self._known:
            if value.operands and not value.anchor and _length(index) > _LONGEST_INDEX:
                value.anchor = Anchored.LONG_INDEX
            if value.anchor:
                step = self.add(steps.Fetch(value, index), value, value.dtype, mask=mask)
            else:
                step = self.compute(value, index, mask)
            self._known[key] = step
        return self._known[key]

    def compute(self, value: Def, index: Index, mask: Step | None = None) -> Step:
        kind, dtype, attributes = value.kind, value.dtype, value.attributes
        if kind == "pointwise":
            args = [self.operand(operand, index, mask) for operand in value.operands]
            return self.add(steps.Pointwise(attributes["fn"]), value, dtype, *args)
        if kind == "constant":
            return self.add(steps.Constant(repr(attributes["value"])), value, dtype)
        if kind == "scalar":
            return self.add(steps.Scalar(attributes["symbol"]), value, dtype)
        if kind == "read" and value.place:
            address = value.place.address(index, self._bounds)
            return self.add(steps.Load(value.place, address), value, dtype, mask=mask)
        if kind == "cat":
            return self._cat(value, index, mask)
        if kind == "scores":
            return self._scores(value, index, mask)
        moved = self.mapped(value, value.operands[1:] if kind == "gather" else [], index, mask)
        if kind == "iota":
            return self.add(steps.Position(moved[0]), value, dtype)
        if kind == "pad":
            source, fill = value.operands
            margins = graph.margins(moved, source.shape)
            outside = self.operand(fill, index, mask)
            return self._choose(value, margins, source, moved, mask, outside) or outside
        return self.operand(value.operands[0], moved, mask)

    def mapped(self, op: Def, indices: list[Def], index: Index, mask: Step | None) -> Index:
        """The op's `map` at `index`."""
        values = {f"d{dim}": at for dim, at in enumerate(index)}
        limits = symbolic.parse_list(op.attributes.get("limits", ""))
        for number, (tensor, limit) in enumerate(zip(indices, limits)):
            element, policy = self.operand(tensor, index, mask), op.attributes["policy"]
            key = (element, limit, policy, mask)
            if key not in self._indices:
                name = self._indices[key] = self.symbols.new(limit)
                check = steps.Indirect(name, limit, policy, message("index out of range", op))
                self.add(check, op, "index", element, mask=mask)
            values[f"i{number}"] = symbolic.symbol(self._indices[key])
        entries = symbolic.parse_list(op.attributes["map"])
        return tuple(self._bounds.simplify(entry.substitute(values)) for entry in entries)

    def _scores(self, value: Def, index: Index, mask: Step | None) -> Step:
        """The depth shares an axis that the scores lack, so that one tile of keys serves twice."""
        (dim,), taken = value.attributes["dims"], self._axes_of(index, mask)
        size = value.operands[0].shape[dim]
        spare = (a for a in self.axes if a not in taken and self.symbols.sizes[a] == size)
        if (axis := next(spare, None)) is None:
            self.axes.append(axis := self.symbols.new(size))
        at = (*index[:dim], symbolic.symbol(axis), *index[dim + 1 :])
        factors = (self.operand(operand, at, mask) for operand in value.operands)
        how = steps.Scores(value.attributes["precision"], frozenset([axis]))
        return self.add(steps.Result(0), value, value.dtype, self.add(how, value, "", *factors))

    def _axes_of(self, index: Index, mask: Step | None) -> Axes:
        """Those along which an element may vary. An index from memory may do so along all."""
        places = list(index)
        while mask:
            places, mask = [*places, *mask.op.exprs], mask.mask
        taken = self.symbols.axes_in(places)
        return taken if taken.isdisjoint(self._indices.values()) else frozenset(self.axes)

    def _cat(self, value: Def, index: Index, mask: Step | None) -> Step:
        dim, start = value.attributes["dim"], symbolic.expr(0)
        result = None
        for piece in value.operands:
            at, size = index[dim] - start, piece.shape[dim]
            moved = (*index[:dim], at, *index[dim + 1 :])
            result = self._choose(value, [at, size - 1 - at], piece, moved, mask, result)
            start += size
        return result or self.add(steps.Constant("0"), value, value.dtype)

    def _choose(
        self,
        op: Def,
        margins: list[Expr],
        source: Def,
        index: Index,
        mask: Step | None,
        otherwise: Step | None,
    ) -> Step | None:
        """`source[index]` where no margin is negative, and else `otherwise`."""
        if any(self._bounds.less(margin, 0) for margin in margins):
            return otherwise
        open_ = tuple(margin for margin in margins if not self._bounds.nonnegative(margin))
        if not open_:
            return self.operand(source, index, mask)
        if (open_, mask) not in self._known:
            self._known[open_, mask] = self.add(steps.Guard(open_), op, "i1", mask=mask)
        inside = self._known[open_, mask]
        chosen = self.operand(source, index, inside)
        if otherwise is None:
            return chosen
        return self.add(steps.Pointwise("select"), op, op.dtype, inside, chosen, otherwise)
