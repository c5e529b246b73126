"""Turns a tensor's element into scalar steps, down to buffers and anchors.

| op | data | exprs | args |
|---|---|---|---|
| constant, scalar | the number, the symbol | | |
| index | | its value | |
| pointwise | the function | | operands |
| guard | | each must not be negative | the guard around it, if any |
| load | a `Place` | the address | a mask, if any |
| fetch | an anchor | its index | a mask, if any |
| indirect | the symbol it defines, a policy | the limit | the value; a mask, if any |
| reduce, scan | the kind | the axes | the states |
| result | its number | | the reduction or scan |
| define | an anchor | its index | the value |
| store | a `Place`, the kind | the address, then the axes | the value; a mask, if any |
| assert | the message | | the condition |
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import Any

from pipeline import ir, symbolic
from pipeline.passes.fuse.program import Def
from pipeline.symbolic import Bounds, Expr

Index = tuple[Expr, ...]
PART = "part"  # the symbol for `kern.part`
# In characters. A view names its index's entries several times, so a chain of views multiplies it.
_LONGEST_INDEX = 2000


@dataclass(eq=False, slots=True)
class Step:
    op: str
    dtype: str
    data: Any
    exprs: Index
    args: tuple[Step, ...]
    location: ir.Location


def needed(steps: list[Step]) -> list[Step]:
    """The steps that some store, definition or assertion depends on."""
    live: set[Step] = set()
    names: set[str] = set()
    for step in reversed(steps):
        checks = step.op == "indirect" and step.data[1] != "clamp"  # even if it moves no address
        is_root = checks or step.op in ("store", "define", "assert")
        if is_root or step in live or (step.op == "indirect" and step.data[0] in names):
            live.update((step, *step.args))
            names.update(*(e.symbols for e in step.exprs))
    return [step for step in steps if step in live]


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

    def axes_in(self, total: Expr) -> Expr:
        """A sum of axes, without the symbolic sizes that splitting one multiplies into it."""
        if total.symbols <= self.sizes.keys():
            return total
        return sum(map(symbolic.symbol, total.symbols & self.sizes.keys()), symbolic.expr(0))


def broadcast(index: Index, shape: Index) -> Index:
    """The index in an operand of `shape` for `index` in the result."""
    inner = index[len(index) - len(shape) :]
    return tuple(symbolic.expr(0) if size == 1 else at for at, size in zip(inner, shape))


def _length(index: Index) -> int:
    return sum(len(atom) for entry in index for monomial in entry.terms for atom in monomial)


class Evaluator:
    """Collects the steps of one node in `steps`, each after those that it needs.

    It makes an anchor of a value that it reaches by a very long index.
    """

    def __init__(self, symbols: Symbols) -> None:
        self.steps: list[Step] = []
        self._symbols, self._bounds = symbols, symbols.bounds
        self._known: dict[tuple[Any, ...], Step] = {}

    def add(
        self, op: str, at: Def, dtype: str, data: Any, exprs: Index = (), *args: Step | None
    ) -> Step:
        operands = tuple(arg for arg in args if arg is not None)
        self.steps.append(Step(op, dtype, data, exprs, operands, at.location))
        return self.steps[-1]

    def operand(self, value: Def, index: Index, mask: Step | None = None) -> Step:
        """The element of `value` that is broadcast to `index`; garbage where `mask` fails."""
        index = broadcast(index, value.shape)
        key = (value, index, mask)
        if key not in self._known:
            if value.operands and _length(index) > _LONGEST_INDEX:
                value.anchor = True
            if value.anchor:
                self._known[key] = self.add("fetch", value, value.dtype, value, index, mask)
            else:
                self._known[key] = self.compute(value, index, mask)
        return self._known[key]

    def compute(self, value: Def, index: Index, mask: Step | None = None) -> Step:
        kind, dtype, attributes = value.kind, value.dtype, value.attributes
        if kind == "pointwise":
            args = [self.operand(operand, index, mask) for operand in value.operands]
            return self.add(kind, value, dtype, attributes["fn"], (), *args)
        if kind in ("constant", "scalar"):
            return self.add(kind, value, dtype, attributes.get("value", attributes.get("symbol")))
        if kind == "read" and value.place:
            address = self._bounds.simplify(value.place.address(index))
            return self.add("load", value, dtype, value.place, (address,), mask)
        if kind == "cat":
            return self._cat(value, index, mask)
        moved = self.mapped(value, value.operands[1:] if kind == "gather" else [], index, mask)
        if kind == "iota":
            return self.add("index", value, dtype, None, moved)
        if kind == "pad":
            source, fill = value.operands
            margins = [m for at, size in zip(moved, source.shape) for m in (at, size - 1 - at)]
            return self._choose(
                value, margins, source, moved, mask, self.operand(fill, index, mask)
            )
        return self.operand(value.operands[0], moved, mask)

    def mapped(self, op: Def, indices: list[Def], index: Index, mask: Step | None) -> Index:
        """The op's `map` at `index`."""
        values = {f"d{dim}": at for dim, at in enumerate(index)}
        limits = symbolic.parse_list(op.attributes.get("limits", ""))
        for number, (tensor, limit) in enumerate(zip(indices, limits)):
            element, policy = self.operand(tensor, index, mask), op.attributes["policy"]
            key = (element, limit, policy, mask)
            if key not in self._known:
                data = (self._symbols.new(limit), policy)
                self._known[key] = self.add("indirect", op, "index", data, (limit,), element, mask)
            values[f"i{number}"] = symbolic.symbol(self._known[key].data[0])
        entries = symbolic.parse_list(op.attributes["map"])
        return tuple(self._bounds.simplify(entry.substitute(values)) for entry in entries)

    def _cat(self, value: Def, index: Index, mask: Step | None) -> Step:
        dim, start = value.attributes["dim"], symbolic.expr(0)
        result = None
        for piece in value.operands:
            at, size = index[dim] - start, piece.shape[dim]
            moved = (*index[:dim], at, *index[dim + 1 :])
            result = self._choose(value, [at, size - 1 - at], piece, moved, mask, result)
            start += size
        return result or self.add("constant", value, value.dtype, 0)

    def _choose(
        self,
        op: Def,
        margins: list[Expr],
        source: Def,
        index: Index,
        mask: Step | None,
        otherwise: Any,
    ) -> Any:
        """`source[index]` where no margin is negative, and else `otherwise`, which may be None."""
        if any(self._bounds.less(margin, 0) for margin in margins):
            return otherwise
        open_ = tuple(margin for margin in margins if not self._bounds.nonnegative(margin))
        if not open_:
            return self.operand(source, index, mask)
        if (open_, mask) not in self._known:
            self._known[open_, mask] = self.add("guard", op, "i1", None, open_, mask)
        inside = self._known[open_, mask]
        chosen = self.operand(source, index, inside)
        if otherwise is None:
            return chosen
        return self.add("pointwise", op, op.dtype, "select", (), inside, chosen, otherwise)
