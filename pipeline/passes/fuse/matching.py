"""Whether one kernel can run two nests, and how their axes then correspond."""

from collections.abc import Iterator

from pipeline import cost, symbolic
from pipeline.passes.fuse import products
from pipeline.passes.fuse.nest import Access, Nest, Touched, split_axis
from pipeline.passes.fuse.steps import Axes, Combine, Contract, Define, Load, Store
from pipeline.symbolic import Expr
from pipeline.targets.target import Target

# These bound the time that a kernel takes to compile.
_MAX_NODES = 64
_MAX_TOUCHED = 96  # buffers and anchors


def match_nests(a: Nest, b: Nest, target: Target) -> "Match | str":
    """How to run `b` over the axes of `a`, or why that cannot be done."""
    if len(a.nodes) + len(b.nodes) > _MAX_NODES or len(a.accesses) + len(b.accesses) > _MAX_TOUCHED:
        return "the kernel would be too long"
    pairs = [
        (x, y, key) for key, ys in b.accesses.items() for x in a.accesses.get(key, ()) for y in ys
    ]
    pairs.sort(key=lambda pair: (not _conflict(*pair[:2]), -a.bytes(pair[0])))
    match = Match(a, b)
    for x, y, _ in pairs:
        match.align(x.address, y.address)
    match.pair_leftovers()
    for x, y, key in pairs:
        equal = match.equal(x.address, y.address)
        if _conflict(x, y) and not (equal and _can_forward(x, y)):
            return "one touches elements that other programs of the other write"
        if equal or match.equal_but_for_indices(x.address, y.address):
            match.shared.setdefault(key, x)
    return match.obstacle(target) or match


def _conflict(x: Access, y: Access) -> bool:
    return x.writes or y.writes


def _can_forward(x: Access, y: Access) -> bool:
    """Whether two accesses to one address, one of them a write, can be in one kernel."""
    first, second = (access.step.op for access in sorted((x, y), key=lambda a: a.node.order))
    if isinstance(first, Load) and isinstance(second, Store):
        is_same = first.place.root == second.place.root and x.step.dtype == y.step.dtype
        return is_same and second.kind == "unique"
    return isinstance(first, Define)


class Match:
    """Identifies the axes of two nests, splitting them where one is finer than the other."""

    def __init__(self, a: Nest, b: Nest) -> None:
        self.a, self.b, self.symbols = a, b, a.symbols
        self.axes = (list(a.axes), list(b.axes))
        self.free = (list(a.axes), list(b.axes))
        self.values: dict[str, Expr] = {}
        self.shared: dict[Touched, Access] = {}  # what both touch at one address, with `a`'s access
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
        if any(self.a.ops(Contract)) or any(self.b.ops(Contract)):
            return products.obstacle(self.a.nodes + self.b.nodes, every, self._names, self.symbols)
        if all(self.free):
            return "their shapes do not line up"
        reduced: list[set[Axes]] = [set(), set()]  # by whole reductions, partial ones
        lacking = set()
        for nest in (self.a, self.b):
            for node in nest.nodes:
                lacking.add(every - self._names(node.domain))
                for step in node.steps:
                    if isinstance(step.op, Combine):
                        reduced[node.partial].add(self._names(step.op.axes))
        whole, split = reduced
        row = frozenset().union(*whole)
        if not lacking - {frozenset()} <= whole:
            return "one would be repeated along an axis of the other"
        if len(split) <= 1 and (not whole or (len(whole) == 1 and not split)):
            return None
        # Several kinds of reduction: the program must hold a whole row, beside any split axes.
        size = symbolic.product(self.symbols.sizes[axis] for axis in row)
        if self._unsplittable or row not in whole or (split and split != {every - row}):
            return "they combine along different axes"
        if not self.symbols.bounds.less(size, cost.longest_nested_row(target) + 1):
            return "registers may not hold a row beside the second reduction"
        return None

    def commit(self) -> None:
        a, b = self.a, self.b
        for nest in (a, b):
            if any(axis in self.values for axis in nest.axes):
                nest.substitute(self.values)
        a.axes = self.axes[0] + self.free[1]
        a.absorb(b)
