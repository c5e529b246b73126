"""Fusion's own code: scalar steps, each of which does one `Op` at every point of some axes.

Unlike MLIR, steps are cheap to rewrite while nests are being matched. `fuse{print=nests}` shows
them. Ops are values: two are equal if they do the same to their buffers, whichever those are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from pipeline import ir
from pipeline.passes.fuse.program import Def, Place
from pipeline.symbolic import Expr

Index: TypeAlias = tuple[Expr, ...]
Axes: TypeAlias = frozenset[str]


@dataclass(frozen=True)
class Op:
    @property
    def exprs(self) -> list[Expr]:
        """Every expression among the fields."""
        found: list[Expr] = []
        for value in vars(self).values():
            found += value if type(value) is tuple else [value] if type(value) is Expr else ()
        return found

    def rewritten(self, expr: Callable[[Expr], Expr], axes: Callable[[Axes], Axes]) -> Self:
        """The same op, with these functions applied to its expressions and to its set of axes."""

        def new(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(expr, value))
            if type(value) is frozenset:
                return axes(value)
            return expr(value) if type(value) is Expr else value

        return type(self)(*map(new, vars(self).values()))


@dataclass(frozen=True)
class Constant(Op):
    text: str  # unlike the number, this tells -0.0 from 0.0, and equals itself for NaN


@dataclass(frozen=True)
class Scalar(Op):
    """A number that the host passes in."""

    name: str = field(compare=False)


@dataclass(frozen=True)
class Position(Op):
    """An index as a number."""

    value: Expr


@dataclass(frozen=True)
class Pointwise(Op):
    fn: str


@dataclass(frozen=True)
class Guard(Op):
    """True where the step's mask is, and no margin is negative."""

    margins: Index


@dataclass(frozen=True)
class Load(Op):
    place: Place = field(compare=False)
    address: Expr


@dataclass(frozen=True)
class Store(Op):
    """Combines its argument into memory by `kind`, once for each point of `axes`."""

    place: Place = field(compare=False)
    address: Expr
    axes: Axes
    kind: str = "unique"


@dataclass(frozen=True)
class Fetch(Op):
    """An anchor's element. It becomes a `Load` unless the same kernel defines the anchor."""

    anchor: Def
    index: Index
    copy: int = 0  # that of the `Define` in the same nest


@dataclass(frozen=True)
class Define(Op):
    """Makes its argument an anchor's element. It becomes a `Store` if another kernel needs that."""

    anchor: Def
    index: Index
    copy: int = 0  # an unrolled nest has several, each for its own part of the anchor


@dataclass(frozen=True)
class Indirect(Op):
    """Brings its argument into `[0, limit)` by a gather's `policy`, and gives that a name."""

    name: str
    limit: Expr
    policy: str
    message: str


@dataclass(frozen=True)
class Assert(Op):
    message: str


@dataclass(frozen=True)
class Combine(Op):
    """Combines its arguments along `axes`. A `Result` takes each of the values that it gives."""

    kind: str
    axes: Axes


class Reduce(Combine):
    pass


class Contract(Reduce):
    """Sums the product of its two arguments. Its `kind` is the precision."""


class Scores(Contract):
    """A product that its node computes on the way to something else."""


class Scan(Combine):
    pass


@dataclass(frozen=True)
class Result(Op):
    number: int


@dataclass(eq=False, slots=True)
class Step:
    """Where `mask` is false, the step touches no memory and its value is garbage."""

    op: Op
    dtype: str
    location: ir.Location
    args: tuple[Step, ...] = ()
    mask: Step | None = None

    def rewrite(self, expr: Callable[[Expr], Expr], axes: Callable[[Axes], Axes]) -> None:
        if not isinstance(self.op, Pointwise | Constant):  # most steps, with nothing to rewrite
            self.op = self.op.rewritten(expr, axes)


def needed(steps: list[Step]) -> list[Step]:
    """The steps that some store, definition or check depends on."""
    live: set[Step | None] = set()
    names: set[str] = set()
    for step in reversed(steps):
        op = step.op
        # An index is checked even if it moves no address.
        is_index = isinstance(op, Indirect) and (op.policy != "clamp" or op.name in names)
        if step in live or is_index or isinstance(op, Store | Define | Assert):
            live.update((step, step.mask, *step.args))
            names.update(*(e.symbols for e in op.exprs))
    return [step for step in steps if step in live]
