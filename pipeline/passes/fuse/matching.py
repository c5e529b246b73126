"""Whether one kernel can run two nests, and how their axes then correspond."""

from collections.abc import Iterator
from dataclasses import replace

from pipeline import cost, symbolic
from pipeline.passes.fuse import attention, products
from pipeline.passes.fuse.nest import Access, Nest, Touched, split_axis
from pipeline.passes.fuse.steps import Axes, Combine, Contract, Define, Fetch, Load, Step, Store
from pipeline.symbolic import Expr
from pipeline.targets.target import Target

# These bound the time that a kernel takes to compile.
_MAX_NODES = 64
_MAX_TOUCHED = 96  # buffers and anchors


def match_nests(a: Nest, b: Nest, target: Target, repeated: Nest | None = None) -> "Match | str":
    """How to run `b` over the axes of `a`, or why that cannot be done.

    Every program may compute all of the one that is `repeated`.
    """
    if len(a.nodes) + len(b.nodes) > _MAX_NODES or len(a.accesses) + len(b.accesses) > _MAX_TOUCHED:
        return "the kernel would be too long"
    match = Match(a, b, repeated)
    pairs = match.align_all()
    match.pair_leftovers()
    unmet = set()
    for x, y, key in pairs:
        equal = match.equal(x.address, y.address)
        if _conflict(x, y):
            first, second = sorted((x, y), key=lambda access: access.node.order)
            if isinstance(first.step.op, Define) and equal:
                match.forwarded[second.step] = first.step
            elif not (equal and _is_update(first, second)):
                unmet.add(second.step)  # unless another copy of that definition is its own
        if equal or match.equal_but_for_indices(x.address, y.address):
            match.shared.setdefault(key, x)
    if not unmet <= match.forwarded.keys():
        return "one touches elements that other programs of the other write"
    return match.obstacle(target) or match


def _conflict(x: Access, y: Access) -> bool:
    return x.writes or y.writes


def _is_update(first: Access, second: Access) -> bool:
    """Whether two accesses to one address are a load and then the one store over it."""
    load, store = first.step.op, second.step.op
    if not isinstance(load, Load) or not isinstance(store, Store):
        return False
    is_same = load.place.root == store.place.root and first.step.dtype == second.step.dtype
    return is_same and store.kind == "unique"


class Match:
    """Identifies the axes of two nests, splitting them where one is finer than the other."""

    def __init__(self, a: Nest, b: Nest, repeated: Nest | None = None) -> None:
        self.a, self.b, self.repeated, self.symbols = a, b, repeated, a.symbols
        self.axes = (list(a.axes), list(b.axes))
        self.free = (list(a.axes), list(b.axes))
        self.values: dict[str, Expr] = {}
        self.shared: dict[Touched, Access] = {}  # what both touch at one address, with `a`'s access
        self.forwarded: dict[Step, Step] = {}  # the definition of each fetch from the other nest
        self._unsplittable = a.scanned() | b.scanned()

    def align_all(self) -> list[tuple[Access, Access, Touched]]:
        """Pairs the axes that move two addresses by the same step. Returns all such accesses."""
        a, theirs = self.a, self.b.accesses.items()
        pairs = [(x, y, key) for key, ys in theirs for x in a.accesses.get(key, ()) for y in ys]
        pairs.sort(key=lambda pair: (not _conflict(*pair[:2]), -a.bytes(pair[0])))
        for x, y, _ in pairs:
            while any(self._pair(*axes) for axes in self._same_strides(x.address, y.address)):
                pass
        return pairs

    def _same_strides(self, x: Expr, y: Expr) -> Iterator[tuple[str, str]]:
        if not all(self.free):
            return
        x, y = x.substitute(self.values), y.substitute(self.values)
        strides = {x.stride(axis): axis for axis in self.free[0] if axis in x.symbols}
        for axis in self.free[1]:
            if axis in y.symbols and (stride := y.stride(axis)) is not None and stride in strides:
                yield strides[stride], axis

    def pair_leftovers(self, but: Axes = frozenset()) -> None:
        depths = {
            axis for nest in (self.a, self.b) for op in nest.ops(Contract) for axis in op.axes
        }
        while all(free := [[axis for axis in own if axis not in but] for own in self.free]):
            left, right = free[0][-1], free[1][-1]
            # The columns of a product stay whole beside the depth of another.
            is_uneven = self.symbols.sizes[left] != self.symbols.sizes[right]
            if (is_uneven and not depths.isdisjoint((left, right))) or not self._pair(left, right):
                return

    def origin_of(self, free: str, nest: Nest) -> tuple[str, Expr | None]:
        """The axis of `nest` that an unpaired one is part of, and its step along that."""
        values = {axis: self.values.get(axis, symbolic.symbol(axis)) for axis in nest.axes}
        return next((axis, at.stride(free)) for axis, at in values.items() if free in at.symbols)

    def _pair(self, left: str, right: str) -> bool:
        pair, sizes = [left, right], [self.symbols.sizes[left], self.symbols.sizes[right]]
        if sizes[0] != sizes[1]:
            side = 0 if sizes[0].exact_quotient(sizes[1]) is not None else 1
            divides = sizes[side].exact_quotient(sizes[1 - side]) is not None
            if not divides or pair[side] in self._unsplittable:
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

    def equal_but_for_indices(self, x: Expr, y: Expr) -> bool:
        """Each nest has its own symbol for an index from memory, though it is likely the same."""
        indices = (x.symbols | y.symbols) & self.symbols.sizes.keys() - {*self.a.axes, *self.b.axes}
        zeros = dict.fromkeys(indices, symbolic.expr(0))
        return bool(zeros) and self.equal(x.substitute(zeros), y.substitute(zeros))

    def _names(self, axes: Axes) -> Axes:
        return self.symbols.substituted(axes, self.values)

    def obstacle(self, target: Target) -> str | None:
        """Why `tile` would have no schedule for the two nests together, at some size."""
        every = frozenset(self.axes[0] + self.free[1])
        if self.a.parts and self.b.parts and self.a.parts != self.b.parts:
            return "they are split into different parts"
        if self.a.attends or self.b.attends:
            return attention.obstacle(self.a.nodes + self.b.nodes, every, self._names, self.symbols)
        if any(self.a.ops(Contract)) or any(self.b.ops(Contract)):
            return products.obstacle(self.a.nodes + self.b.nodes, every, self._names, self.symbols)
        if all(self.free):
            return "their shapes do not line up"
        reduced: list[set[Axes]] = [set(), set()]  # by whole reductions, partial ones
        lacking = set()
        for nest in (self.a, self.b):
            for node in nest.nodes:
                domain = self._names(node.domain)
                if node.repeats or nest is self.repeated:
                    reduced[False].add(domain)  # all of it must lie along the row
                else:
                    lacking.add(every - domain)
                for step in node.steps:
                    if isinstance(step.op, Combine):
                        reduced[node.partial].add(self._names(step.op.axes))
        whole, split = (axes - {frozenset()} for axes in reduced)
        row = frozenset().union(*whole)
        if not lacking - {frozenset()} <= whole:
            return "one would be repeated along an axis of the other"
        if len(split) <= 1 and (not whole or (len(whole) == 1 and not split)):
            return None
        # Several kinds of reduction: the program must hold a whole row, beside any split axes.
        size = symbolic.product(self.symbols.sizes[axis] for axis in row)
        is_repeating = self.repeated or any(n.repeats for n in self.a.nodes + self.b.nodes)
        if (
            is_repeating
            or self._unsplittable
            or row not in whole
            or (split and split != {every - row})
        ):
            return "they combine along different axes"
        if not self.symbols.bounds.less(size, cost.longest_nested_row(target) + 1):
            return "registers may not hold a row beside the second reduction"
        return None

    def commit(self) -> None:
        a, b = self.a, self.b
        for fetch, define in self.forwarded.items():
            assert isinstance(fetch.op, Fetch) and isinstance(define.op, Define)
            fetch.op = replace(fetch.op, copy=define.op.copy)
        for node in self.repeated.nodes if self.repeated else ():
            node.repeats = True
        for nest in (a, b):
            if any(axis in self.values for axis in nest.axes):
                nest.substitute(self.values)
        a.axes = self.axes[0] + self.free[1]
        a.absorb(b)
