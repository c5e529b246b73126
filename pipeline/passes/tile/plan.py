"""The plan of a tiled kernel: a tree of tiles and loops, whose leaves build the untiled ops.

`sweeps` makes it, `emit` builds it, and `witness` reads it for the proofs. An op has a leaf for
each copy of it. `tile{print=plan}` shows the tree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from pipeline import ir
from pipeline.analysis.bands import Band
from pipeline.analysis.uniformity import UNIFORM, Axes
from pipeline.dialects.symbols import in_words
from pipeline.passes.tile.layout import Binding, Layout
from pipeline.symbolic import Expr


@dataclass(eq=False)
class Scope:
    """The tiles around a node, outer first, and the position of a lane along each of their axes."""

    bindings: list[Binding]
    positions: dict[str, Expr]

    def inside(self, binding: Binding) -> Scope:
        return Scope([*self.bindings, binding], self.positions | binding.positions)

    def along(self, axes: Iterable[int]) -> list[Binding]:
        wanted = set(axes)
        return [binding for binding in self.bindings if wanted & set(binding.piece.dim.axes)]

    def lanes(self, axes: Iterable[int]) -> list[int]:
        return sorted(lane for binding in self.along(axes) for lane, _ in binding.piece.lanes)


@dataclass(frozen=True, eq=False)
class Copy:
    """Builds an op for the lanes here. An access is masked in the dead lanes of `masked`.

    A division there divides 1 instead, since exact division takes a slow path on a zero.
    """

    op: ir.Op
    masked: Axes = UNIFORM
    last_use: bool = False  # of what a load reads


@dataclass(frozen=True, eq=False)
class Collect:
    """Takes the operands of a reduction, in the live lanes here, as a part of its input."""

    op: ir.Op


@dataclass(frozen=True, eq=False)
class Carry:
    """Combines the part that was just collected with the state that the loops carry.

    The state has one value for each lane, unless it is combined `across` them at once.
    """

    op: ir.Op
    across: bool = False


@dataclass(frozen=True, eq=False)
class Rescale:
    """Carries a maximum, and gives it its value so far. The `sums` are brought to that value."""

    op: ir.Op
    floor: float
    sums: tuple[ir.Op, ...]


@dataclass(frozen=True, eq=False)
class Finish:
    """Combines all the parts of a reduction, across lanes too."""

    op: ir.Op


@dataclass(frozen=True, eq=False)
class Limit:
    """Names the "min" or "max" of an integer in the live lanes of `axes`, cut to `[0, size]`."""

    name: str
    value: ir.Value
    kind: str
    axes: Axes
    size: Expr


@dataclass(frozen=True, eq=False)
class Guard:
    """Gives an "implied" comparison one value in all lanes: whether `margin` is not negative."""

    op: ir.Op
    margin: Expr


class Barrier:
    """Waits for all threads, so that none stores over what another has yet to load."""


@dataclass(eq=False)
class Tile:
    """Runs `body` on one tile. A later `Tile` of the same scope still has its values."""

    scope: Scope
    body: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Loop:
    """Runs `body` on tile after tile, and carries the states of reductions and scans along."""

    scope: Scope
    limits: tuple[Expr, Expr, Expr]  # the counter's start, end and step
    carried: list[ir.Op]
    band: Band | None = None  # it skips the tiles that lie outside
    body: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Sweep:
    """One pass over the axes that a single tile does not cover."""

    body: list[Node] = field(default_factory=list)


Leaf: TypeAlias = Copy | Collect | Carry | Rescale | Finish | Guard  # of an op
Node: TypeAlias = Leaf | Limit | Barrier | Tile | Loop | Sweep


@dataclass(eq=False)
class Plan:
    layout: Layout
    root: Tile  # of the dimensions that one tile covers

    def lines(self, name: Callable[[ir.Value], str]) -> Iterator[str]:
        """The tree, without constants and axes. A store is named by its pointer."""
        yield f"schedule: {self.layout.schedule}"
        yield from _lines(self.root, name, self.root.scope.bindings)


def _lines(node: Node, name: Callable[[ir.Value], str], new: list[Binding]) -> Iterator[str]:
    if isinstance(node, Copy) and node.op.name in ("arith.constant", "kern.axis"):
        return
    words = [type(node).__name__.lower()]
    if isinstance(node, Leaf):
        named = node.op.results or list(node.op.operands)[:1]
        words += [", ".join(map(name, named)), f"({node.op.name})"]
    if isinstance(node, Copy) and node.masked:
        words.append(f"masked along {sorted(node.masked)}")
    if isinstance(node, Guard):
        words.append(f"{node.margin} >= 0")
    if isinstance(node, Limit):
        words.append(f"{node.name} = {node.kind} of {name(node.value)}")
    if isinstance(node, Loop):
        words.append("{} from {} to {} by {},".format(new[0].counter, *node.limits))
    if isinstance(node, Tile | Loop) and new:
        at = (f"{axis} = {value}" for binding in new for axis, value in binding.positions.items())
        words.append(f"at {', '.join(at)}")
    yield in_words(" ".join(words))
    for inner in node.body if isinstance(node, Tile | Loop | Sweep) else ():
        own = inner.scope.bindings[-1:] if isinstance(inner, Tile | Loop) else []
        yield from (f"  {line}" for line in _lines(inner, name, own))
