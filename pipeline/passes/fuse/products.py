"""Whether `tile` has a schedule for nodes that share a kernel with a product.

Such a kernel has one or two groups of combined axes. A loop runs over one, and a tile holds all of
the other. Each value in it is a matrix: an operand of a product, or something like its result.
"""

from collections.abc import Callable, Iterator, Sequence
from math import ceil, log2, prod
from typing import NamedTuple

from pipeline import cost
from pipeline.passes.fuse.evaluator import Symbols
from pipeline.passes.fuse.nest import Nest, Node
from pipeline.passes.fuse.program import Def
from pipeline.passes.fuse.steps import Axes, Combine, Contract, Define, Fetch, Indirect, Scan, Step

# Whose results registers hold: of any size, and with few rows.
_MOST_PRODUCTS, _MOST_THIN_PRODUCTS = 4, 12

Rename = Callable[[Axes], Axes]  # to the axes of the kernel


class _Product(NamedTuple):
    own: Axes
    domain: Axes
    batch: Axes  # the kept axes that both operands vary along
    rows: int  # of the operand that has fewer


def obstacle(nodes: Sequence[Node], every: Axes, rename: Rename, symbols: Symbols) -> str | None:
    combines = [(n, s.op) for n in nodes for s in n.steps if isinstance(s.op, Combine)]
    products = {n: _product(n, rename, symbols) for n, op in combines if isinstance(op, Contract)}
    groups = {(rename(op.axes), node.partial) for node, op in combines}
    whole = [axes for axes, is_split in groups if not is_split]
    combined = [axis for axes, _ in groups for axis in axes]

    depths = {product.own for product in products.values()}

    def fits(axes: Axes) -> bool:
        results = sum(axes <= p.domain - p.own for p in products.values())  # that a tile holds
        longest = cost.LONGEST_HELD_ROW if results or len(depths) > 1 else cost.LONGEST_HELD_AXIS
        return lanes(symbols, axes) * max(1, results) <= longest

    is_thin = all(product.rows <= cost.FEW_ROWS for product in products.values())
    if len(products) > (_MOST_THIN_PRODUCTS if is_thin else _MOST_PRODUCTS):
        return "registers would not hold the results of so many products"
    has_scan = any(isinstance(op, Scan) for _, op in combines)
    if has_scan or len(groups) > 2 or len(combined) > len(set(combined)):
        return "they combine along different axes"
    batch = frozenset().union(*(product.batch for product in products.values()))
    if not batch.isdisjoint(combined):
        return "one combines the products of a batch, which have a program each"
    if len(groups) == 2 and not any(map(fits, whole)):
        return "a tile holds neither of the axes that they combine along"
    for reducing, op in (pair for pair in combines if pair[0] not in products):
        later = (node for node in nodes if node.order > reducing.order and node not in products)
        rows = (node for node in later if rename(op.axes) <= rename(node.domain))
        if not fits(rename(op.axes)) and any(_fetches(node, reducing) for node in rows):
            return "registers would not hold the rows of the result for a second pass"
    repeated = set()
    for node in nodes:
        domain = rename(node.domain)
        if node not in products and not any(domain <= p.domain - p.own for p in products.values()):
            return "one has an axis that the product's result lacks"
        repeated.add((every - domain).difference(*(a for a in whole if a.isdisjoint(domain))))
    # In a chain, the first product lacks the columns of the second. One tile must have them all.
    are_chained = len(depths) == 2 and len(repeated) == 2
    columns = frozenset().union(*repeated)
    if columns and not (
        are_chained and frozenset() in repeated and fits(columns) and not columns & batch
    ):
        return "one would be repeated along an axis of the other"
    return None if columns.isdisjoint(combined) else "they combine along different axes"


def _fetches(node: Node, source: Node) -> bool:
    anchors = {step.op.anchor for step in source.steps if isinstance(step.op, Define)}
    return any(isinstance(step.op, Fetch) and step.op.anchor in anchors for step in node.steps)


def lanes(symbols: Symbols, axes: Axes) -> int:
    """Of a tile that has all of these axes, at any size."""
    most = (min(max(symbols.bounds.interval(symbols.sizes[a])[1], 1), 2**62) for a in axes)
    return prod(2 ** ceil(log2(size)) for size in most)


def is_chain(*nests: Nest) -> bool:
    """Whether one of their products takes another's result, or what is made of it."""
    made: set[Step | Def] = set()
    for node in sorted((node for nest in nests for node in nest.nodes), key=lambda n: n.order):
        for step in node.steps:
            op, is_made = step.op, not made.isdisjoint(step.args)
            if isinstance(op, Contract) and is_made:
                return True
            if is_made or isinstance(op, Contract) or (isinstance(op, Fetch) and op.anchor in made):
                made.update([step, op.anchor] if isinstance(op, Define) else [step])
    return False


def operand_axes(node: Node, symbols: Symbols) -> Iterator[tuple[Contract, Axes, Axes]]:
    """Each product of a node, with the axes that its two operands vary along."""
    varies: dict[Step | None, Axes] = {None: frozenset()}
    indices: dict[str, Axes] = {}
    for step in node.steps:
        named = (indices.get(name, {name}) for name in symbols.axes_in(step.op.exprs))
        varies[step] = varies[step.mask].union(*map(varies.__getitem__, step.args), *named)
        if isinstance(step.op, Contract):
            yield step.op, varies[step.args[0]], varies[step.args[1]]
            varies[step] -= step.op.axes
        elif isinstance(step.op, Indirect):
            indices[step.op.name] = varies[step]


def _product(node: Node, rename: Rename, symbols: Symbols) -> _Product:
    op, left, right = next(operand_axes(node, symbols))
    own, batch = op.axes, left & right - op.axes
    sizes = ([symbols.sizes[axis] for axis in side - own - batch] for side in (left, right))
    rows = min(prod(map(symbols.bounds.hint, each)) for each in sizes)
    return _Product(rename(own), rename(node.domain), rename(batch), rows)
