"""Writes out a short axis of a nest, so that a product lines up with its neighbour.

A rotary embedding, or a gate in one half of a result, reads the product at two columns. With the
halves written out, one point computes both. A product four times as wide as its sibling becomes
four of the same width.
"""

from dataclasses import replace
from functools import partial
from math import gcd

from pipeline import symbolic
from pipeline.passes.fuse import steps
from pipeline.passes.fuse.evaluator import Symbols
from pipeline.passes.fuse.matching import Match, match_nests
from pipeline.passes.fuse.nest import Nest, Node, new_axes
from pipeline.passes.fuse.program import Def
from pipeline.passes.fuse.steps import Constant, Define, Fetch, Guard, Indirect, Pointwise, Step
from pipeline.symbolic import Expr
from pipeline.targets.target import Target

_MOST_COPIES = 8
_TRUTH: dict[steps.Op, bool] = {Constant("0"): False, Constant("1"): True}


def match_unrolled(a: Nest, b: Nest, target: Target) -> Match | None:
    """A match of nests that do what these do. Neither is changed."""
    if not (a.multiplies or b.multiplies) or a.attends or b.attends:
        return None
    nests = _halved(a, b)
    match = Match(*nests)
    match.align_all()
    match.pair_leftovers(but=nests[0].combined() | nests[1].combined())
    for side, nest in enumerate(nests):
        for free in (axis for axis in match.free[side] if axis not in nest.combined()):
            count = nest.symbols.sizes[free].constant or 0
            axis, inner = match.origin_of(free, nest)
            if 1 < count <= _MOST_COPIES and inner and axis not in nest.combined():
                nests[side] = _unrolled(nest, axis, inner, count)
    found = None if nests == [a, b] else match_nests(nests[0], nests[1], target)
    return found if isinstance(found, Match) else None


def unpack_depth(nest: Nest) -> None:
    """A `stack` along a product's depth, as of the halves of a byte, becomes a product for each."""
    (node,), symbols = nest.nodes, nest.symbols
    summed = frozenset().union(*(op.axes for op in nest.ops(steps.Contract)))
    guarded = symbols.axes_in(margin for op in nest.ops(Guard) for margin in op.margins)
    short = (axis for axis in sorted(guarded & summed) if symbols.sizes[axis] in (2, 4))
    if len(summed) < 2 or (axis := next(short, None)) is None:
        return
    values = map(symbolic.expr, range(int(symbols.sizes[axis])))
    copies = [_copy(node, {axis: value}, symbols) for value in values]
    *body, define = copies[0].steps
    for *own, last in (copy.steps for copy in copies[1:]):
        total = Step(Pointwise("add"), last.dtype, last.location, (*define.args, *last.args))
        body, define.args = [*body, *own, total], (total,)
    nest.nodes = [replace(copies[0], steps=[*body, define])]
    nest.axes.remove(axis)


def _halved(a: Nest, b: Nest) -> list[Nest]:
    """If an anchor that one passes to the other has two places, each gets a copy for both."""
    for key in (key for key in a.accesses if isinstance(key, Def) and key in b.accesses):
        ends = a.accesses[key], b.accesses[key]
        distances = (access.address - group[0].address for group in ends for access in group)
        distance = gcd(*(each.constant or 0 for each in distances))
        if distance and any(access.writes for group in ends for access in group):
            return [_cut(n, group[0].address, distance) for n, group in zip((a, b), ends)]
    return [a, b]


def _cut(nest: Nest, address: Expr, distance: int) -> Nest:
    """Writes out the two values of the digit that moves `address` so far, if an axis has it."""
    for axis in (axis for axis in nest.axes if axis not in nest.combined()):
        step = (address.stride(axis) or symbolic.expr(0)).constant or 0
        inner, size = step > 0 and distance // step, nest.symbols.sizes[axis]
        if inner * step == distance and size.exact_quotient(symbolic.expr(2 * inner)) is not None:
            return _unrolled(nest, axis, symbolic.expr(inner), 2)
    return nest


def _unrolled(nest: Nest, axis: str, inner: Expr, count: int) -> Nest:
    """Sees `axis` as three, of which the middle one has the size `count`, and writes that out."""
    symbols = nest.symbols
    names, (high, low) = new_axes((symbols.sizes[axis] // (inner * count), inner), symbols)
    along = [node for node in nest.nodes if axis in node.domain]
    own = {s.op.anchor for node in along for s in node.steps if isinstance(s.op, Define)}
    nodes = [node for node in nest.nodes if node not in along]
    for number in range(count):
        for node in along:
            nodes.append(_copy(node, {axis: (high * count + number) * inner + low}, symbols))
            for step in nodes[-1].steps:
                if isinstance(step.op, Define | Fetch) and step.op.anchor in own:
                    step.op = replace(step.op, copy=step.op.copy * count + number)
    axes = [name for old in nest.axes for name in (names if old == axis else [old])]
    nodes.sort(key=lambda node: node.order)
    return replace(nest, axes=axes, nodes=nodes, counts=list(nest.counts))


def _copy(node: Node, values: dict[str, Expr], symbols: Symbols) -> Node:
    """Without the guards that the `values` decide, and what those had kept out."""
    bounds, axes = symbols.bounds, partial(symbols.substituted, values=values)
    copies: dict[Step | None, Step] = {}
    truth: dict[Step | None, bool] = {None: True}
    for old in node.steps:
        mask, args = copies.get(old.mask), tuple(copies[arg] for arg in old.args)
        step = Step(old.op, old.dtype, old.location, args, None if truth.get(mask) else mask)
        step.rewrite(lambda e: bounds.simplify(e.substitute(values)), axes)
        if isinstance(op := step.op, Indirect):
            step.op = replace(op, name=symbols.new(op.limit))
            values[op.name] = symbolic.symbol(step.op.name)
        elif isinstance(op, Guard):
            if truth.get(mask) is False or any(bounds.less(m, 0) for m in op.margins):
                step = Step(Constant("0"), "i1", old.location)
            elif all(map(bounds.nonnegative, op.margins)):
                step = step.mask or Step(Constant("1"), "i1", old.location)
        elif op == Pointwise("select") and args[0] in truth:
            step = args[1 if truth[args[0]] else 2]
        if step.dtype == "i1" and step.op in _TRUTH:
            truth[step] = _TRUTH[step.op]
        copies[old] = step
    body = steps.needed(list(dict.fromkeys(copies.values())))
    return replace(node, steps=body, domain=axes(node.domain))
