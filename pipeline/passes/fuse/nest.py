"""A loop nest: steps over common axes. It starts as one anchor or write, and ends as a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import NamedTuple, TypeAlias, TypeVar

from pipeline import symbolic
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.passes.fuse.evaluator import Symbols
from pipeline.passes.fuse.program import Def, Memory
from pipeline.passes.fuse.steps import (
    Axes,
    Combine,
    Define,
    Fetch,
    Index,
    Load,
    Op,
    Position,
    Scan,
    Scores,
    Step,
    Store,
)
from pipeline.symbolic import Expr

Touched: TypeAlias = Memory | Def  # the `Def` is an anchor
_Op = TypeVar("_Op", bound=Op)


@dataclass(eq=False)
class Node:
    """An anchor or a write, computed once for each point of the axes in `domain`."""

    order: float
    steps: list[Step]
    domain: Axes
    partial: bool = False  # it reduces one part of the split axes
    repeats: bool = False  # every program computes it, along the axes that it lacks


class Access(NamedTuple):
    step: Step
    node: Node
    address: Expr  # for an anchor, the row-major position
    writes: bool


@dataclass(eq=False)
class Nest:
    """If `split` names axes, their reductions are partial, over each of `counts` parts."""

    symbols: Symbols
    axes: list[str]
    nodes: list[Node]
    split: Axes = frozenset()
    counts: list[str] = field(default_factory=list)  # symbols, which get one value in the end
    parts: int = 0  # that value, if a product has fixed it
    multiplies: bool = False  # it has a product, perhaps with a vector, or sums the parts of one

    def steps(self) -> Iterator[Step]:
        return (step for node in self.nodes for step in node.steps)

    def ops(self, kind: type[_Op]) -> Iterator[_Op]:
        return (step.op for step in self.steps() if isinstance(step.op, kind))

    @cached_property
    def accesses(self) -> dict[Touched, list[Access]]:
        found: dict[Touched, list[Access]] = {}
        key: Touched
        for node in self.nodes:
            for step in node.steps:
                if isinstance(op := step.op, Load | Store):
                    key, address = op.place.memory, op.address
                elif isinstance(op, Fetch | Define):
                    key, address = op.anchor, self._position(op.anchor, op.index)
                else:
                    continue
                writes = isinstance(op, Store | Define)
                found.setdefault(key, []).append(Access(step, node, address, writes))
        return found

    def _position(self, anchor: Def, index: Index) -> Expr:
        flat = symbolic.dot(index, symbolic.dense_strides(anchor.shape))
        return self.symbols.bounds.simplify(flat)

    def points(self, axes: Axes | list[str]) -> int:
        """The typical number of points in `axes`."""
        return prod(self.symbols.bounds.hint(self.symbols.sizes[axis]) for axis in axes)

    def elements(self, address: Expr) -> int:
        """The typical number of distinct values of an address."""
        return min(self.points(self.symbols.axes_in([address])), self.points(self.axes))

    def bytes(self, access: Access) -> int:
        return self.elements(access.address) * ELEMENT_BYTES[access.step.dtype]

    def traffic(self) -> int:
        """The bytes of every distinct access, were each anchor in memory."""
        distinct = {(key, a.address): a for key, group in self.accesses.items() for a in group}
        return sum(map(self.bytes, distinct.values()))

    def substitute(self, values: Mapping[str, Expr]) -> None:
        """Rewrites the steps, but not `axes`."""
        simplify = self.symbols.bounds.simplify
        axes = partial(self.symbols.substituted, values=values)
        for node in self.nodes:
            node.domain = axes(node.domain)
            for step in node.steps:
                step.rewrite(lambda e: simplify(e.substitute(values)), axes)
        self.split = axes(self.split)
        self.__dict__.pop("accesses", None)

    def absorb(self, other: Nest) -> None:
        """Takes the nodes of a nest over the same axes."""
        if "accesses" in self.__dict__:
            for key, accesses in other.accesses.items():
                self.accesses.setdefault(key, []).extend(accesses)
        self.attends |= other.attends
        self.nodes = sorted(self.nodes + other.nodes, key=lambda node: node.order)
        self.split |= other.split
        self.counts += other.counts
        self.parts = max(self.parts, other.parts)
        self.multiplies |= other.multiplies

    @cached_property
    def attends(self) -> bool:
        return any(self.ops(Scores))

    def combined(self) -> Axes:
        return frozenset().union(*(op.axes for op in self.ops(Combine)))

    def scanned(self) -> Axes:
        return frozenset().union(*(scan.axes for scan in self.ops(Scan)))

    def refine(self) -> None:
        """Splits axes until no division that a split could remove is left."""
        fixed = self.scanned()
        for _ in range(4 * len(self.axes)):
            cut = next((c for c in self._cuts() if c[0] not in fixed), None)
            if cut is None:
                return
            axis, inner_size = cut
            outer, inner, whole = split_axis(self.symbols, axis, inner_size)
            at = self.axes.index(axis)
            self.axes[at : at + 1] = [outer, inner]
            self.substitute({axis: whole})

    def _cuts(self) -> Iterator[tuple[str, Expr]]:
        # A loop skips the blocks of a mask only along one whole axis.
        kept = Position if self.attends else ()
        for step in (step for step in self.steps() if not isinstance(step.op, kept)):
            for atom in (atom for e in step.op.exprs for atom in e.atoms()):
                if atom.kind not in ("//", "%"):
                    continue
                dividend, divisor = atom.args
                for axis in self.axes:
                    stride = dividend.stride(axis)
                    inner = None if stride is None else divisor.exact_quotient(stride)
                    if inner is None or inner in (1, -1):
                        continue
                    inner = -inner if self.symbols.bounds.hint(inner) < 0 else inner
                    if self.symbols.sizes[axis].exact_quotient(inner) not in (None, 1):
                        yield axis, inner


def new_axes(shape: Index, symbols: Symbols) -> tuple[list[str], Index]:
    """An axis for each size but 1, and the index that they make."""
    names = [None if size == 1 else symbols.new(size) for size in shape]
    index = tuple(symbolic.symbol(name) if name else symbolic.expr(0) for name in names)
    return [name for name in names if name], index


def split_axis(symbols: Symbols, axis: str, inner_size: Expr) -> tuple[str, str, Expr]:
    """Two new axes, and the old one in their terms."""
    outer, inner = symbols.new(symbols.sizes[axis] // inner_size), symbols.new(inner_size)
    return outer, inner, symbolic.symbol(outer) * inner_size + symbolic.symbol(inner)
