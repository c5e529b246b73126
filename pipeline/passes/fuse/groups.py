"""Merges nests that share data, the largest saving first, wherever one kernel can do both."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pipeline import symbolic
from pipeline.passes.fuse.dag import Dag, Vertex
from pipeline.passes.fuse.nest import Access, Nest, split_axis
from pipeline.passes.fuse.program import Def
from pipeline.symbolic import Expr

MAX_NESTED_ROW = 16384  # elements that a program can hold beside a second reduction's state
_MAX_NODES = 64
_MAX_TOUCHED = 96  # buffers and anchors
_NEIGHBOURS = 6  # readers of one value that each is paired with, which keeps the work linear
_SMALL_BYTES = 1 << 20  # below this, a launch costs as much as the traffic
_ROUNDS = 3


def merge_groups(dag: Dag) -> None:
    _merge_pairs(dag, _candidates(dag))
    _merge_pairs(dag, _finishers(dag))


def _merge_pairs(dag: Dag, pairs: list[tuple[Vertex, Vertex]]) -> None:
    refused: set[tuple[Any, ...]] = set()
    for _ in range(_ROUNDS):
        for first, second in pairs:
            a, b = sorted((first.current(), second.current()), key=lambda v: -len(v.item.nodes))
            state = (a, b, len(a.item.nodes), len(b.item.nodes))
            if a is b or state in refused:
                continue
            match = _match(a.item, b.item)
            if match is None:
                refused.add(state)
            elif dag.can_merge(a, b):
                match.commit()
                dag.merge(a, b)


def _candidates(dag: Dag) -> list[tuple[Vertex, Vertex]]:
    """Pairs that touch the same data, best first."""
    touching: dict[Any, list[tuple[Vertex, Access]]] = defaultdict(list)
    for vertex in dag.vertices:
        if isinstance(vertex.item, Nest):
            for key, accesses in vertex.item.accesses.items():
                touching[key].append((vertex, accesses[0]))
    saved: dict[tuple[Vertex, Vertex], int] = defaultdict(int)
    for key, users in touching.items():
        for at, (vertex, access) in enumerate(users):
            size = vertex.item.bytes(access)
            for earlier, _ in users[max(0, at - _NEIGHBOURS) : at]:
                saved[earlier, vertex] += size
            if at and isinstance(key, Def):  # the anchor may need no memory at all
                stores_it = key.home and vertex.item.nodes[0].order == key.home.order
                saved[users[0][0], vertex] += size * (4 if stores_it else 1)
    return sorted(saved, key=lambda pair: (-saved[pair], abs(pair[0].rank - pair[1].rank)))


def _finishers(dag: Dag) -> list[tuple[Vertex, Vertex]]:
    """Pairs that finish the split reductions of one kernel, and so have as many parts."""
    pairs: list[tuple[Vertex, Vertex]] = []
    for vertex in dag.vertices:
        nest = vertex.item
        if vertex.merged_into is None and isinstance(nest, Nest) and len(nest.counts) > 1:
            sizes, counts = nest.symbols.sizes, list(map(symbolic.symbol, nest.counts))
            later = [v for v in vertex.after if isinstance(v.item, Nest)]
            axes = {axis: v for v in later for axis in v.item.axes if sizes[axis] in counts}
            sizes.update(dict.fromkeys(axes, counts[0]))
            pairs += pairwise(axes.values())
    return pairs


def _match(a: Nest, b: Nest) -> "_Match | None":
    """How to run `b` over the axes of `a`, if that is legal and saves something."""
    if len(a.nodes) + len(b.nodes) > _MAX_NODES or len(a.accesses) + len(b.accesses) > _MAX_TOUCHED:
        return None
    shared = [(x, y) for key, ys in b.accesses.items() for x in a.accesses.get(key, ()) for y in ys]
    shared.sort(key=lambda pair: (not _conflict(*pair), -a.bytes(pair[0])))
    match = _Match(a, b)
    for x, y in shared:
        match.align(x.address, y.address)
    match.pair_leftovers()
    same = [match.equal(x.address, y.address) for x, y in shared]
    for (x, y), equal in zip(shared, same):
        if _conflict(x, y) and not (equal and _can_forward(x, y)):
            return None
    if not match.fits_one_kernel():
        return None
    saved = max((a.bytes(x) for (x, _), equal in zip(shared, same) if equal), default=0)
    smaller = min(a.traffic(), b.traffic())
    # Nests that share nothing are paired only where they are small enough to save a launch.
    needed = not shared or any(_conflict(*pair) for pair in shared)
    return match if needed or saved * 8 >= smaller or smaller < _SMALL_BYTES else None


def _conflict(x: Access, y: Access) -> bool:
    return x.writes or y.writes


def _can_forward(x: Access, y: Access) -> bool:
    """Whether two accesses to one address, one of them a write, can be in one kernel."""
    first, second = sorted((x, y), key=lambda access: access.node.order)
    if first.step.op == "define":
        return True
    if first.step.op != "load":
        return False
    source, (target, kind) = first.step.data, second.step.data
    return kind == "unique" and source.root == target.root and x.step.dtype == y.step.dtype


class _Match:
    """Identifies the axes of two nests, splitting them where one is finer than the other."""

    def __init__(self, a: Nest, b: Nest) -> None:
        self.a, self.b, self.symbols = a, b, a.symbols
        self.axes = (list(a.axes), list(b.axes))
        self.free = (list(a.axes), list(b.axes))
        self.values: dict[str, Expr] = {}
        self._unsplittable = a.scanned() | b.scanned()

    def align(self, x: Expr, y: Expr) -> None:
        """Pairs the axes that move two addresses by the same step."""
        while any(self._pair(*axes) for axes in self._same_strides(x, y)):
            pass

    def _same_strides(self, x: Expr, y: Expr) -> Iterator[tuple[str, str]]:
        if not all(self.free):
            return
        x, y = x.substitute(self.values), y.substitute(self.values)
        strides = {x.stride(axis): axis for axis in self.free[0] if axis in x.symbols}
        for axis in self.free[1]:
            if axis in y.symbols and (stride := y.stride(axis)) is not None and stride in strides:
                yield strides[stride], axis

    def pair_leftovers(self) -> None:
        while all(self.free) and self._pair(self.free[0][-1], self.free[1][-1]):
            pass

    def _pair(self, left: str, right: str) -> bool:
        pair, sizes = [left, right], [self.symbols.sizes[left], self.symbols.sizes[right]]
        if sizes[0] != sizes[1]:
            side = 0 if sizes[0].exact_quotient(sizes[1]) is not None else 1
            if (
                sizes[side].exact_quotient(sizes[1 - side]) is None
                or pair[side] in self._unsplittable
            ):
                return False
            outer, inner, whole = split_axis(self.symbols, pair[side], sizes[1 - side])
            for names in (self.axes[side], self.free[side]):
                at = names.index(pair[side])
                names[at : at + 1] = [outer, inner]
            self._bind(pair[side], whole)
            pair[side] = inner
        self.free[0].remove(pair[0])
        self.free[1].remove(pair[1])
        self._bind(pair[1], symbolic.symbol(pair[0]))
        return True

    def _bind(self, axis: str, value: Expr) -> None:
        self.values = {name: e.substitute({axis: value}) for name, e in self.values.items()}
        self.values[axis] = value

    def equal(self, x: Expr, y: Expr) -> bool:
        simplify = self.symbols.bounds.simplify
        return simplify(x.substitute(self.values)) == simplify(y.substitute(self.values))

    def _names(self, axes: Expr) -> frozenset[str]:
        return self.symbols.axes_in(axes.substitute(self.values)).symbols

    def fits_one_kernel(self) -> bool:
        """Whether `tile` has a schedule for the two nests together, whatever the sizes are."""
        if all(self.free):
            return False
        every = frozenset(self.axes[0] + self.free[1])
        reduced: list[set[frozenset[str]]] = [set(), set()]  # by whole reductions, partial ones
        lacking = set()
        for nest in (self.a, self.b):
            for node in nest.nodes:
                lacking.add(every - self._names(node.domain))
                for step in node.steps:
                    if step.op in ("reduce", "scan"):
                        reduced[node.partial].add(self._names(step.exprs[0]))
        whole, split = reduced
        row = frozenset().union(*whole)
        if not lacking - {frozenset()} <= whole or len(split) > 1:
            return False
        if not whole or (len(whole) == 1 and not split):
            return True
        # Several kinds of reduction: the program must hold a whole row, beside any split axes.
        size = symbolic.product(self.symbols.sizes[axis] for axis in row)
        if self._unsplittable or not self.symbols.bounds.less(size, MAX_NESTED_ROW + 1):
            return False
        return row in whole and (not split or split == {every - row})

    def commit(self) -> None:
        a, b = self.a, self.b
        for nest in (a, b):
            if any(axis in self.values for axis in nest.axes):
                nest.substitute(self.values)
        a.axes = self.axes[0] + self.free[1]
        a.absorb(b)
