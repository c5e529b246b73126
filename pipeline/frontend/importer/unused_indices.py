"""Asserts the indices of a gather's unused elements, which eager checks and no kernel would load.

In `x[index][0]` fusion computes one element, and so checks one index. Working back from the
effects, this finds the parts of each value that are surely used. Where those leave out some of a
gather's indices, the indices get an assertion of their own.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import TypeAlias

from pipeline import ir, symbolic
from pipeline.dialects.graph import position, tensor_of
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Tensor
from pipeline.symbolic import Bounds, Expr

# For each dimension a start and an end, or None for some position that is not known.
Span: TypeAlias = tuple[Expr, Expr] | None
Box: TypeAlias = tuple[Span, ...]
_MOST_BOXES = 32  # for one value; forgetting one can only add an assertion


def assert_unused_indices(block: ir.Block, g: Builder) -> None:
    if not g.checked_gathers:
        return
    used = _used_parts(block, g.bounds)
    for gather, indices, wraps in g.checked_gathers:
        boxes = used[gather.value]
        if all(_covers(boxes, index.shape, g.bounds) for index, _ in indices):
            continue
        op = gather.value.owner.operation
        here = Builder(ir.Builder(op, op.location), g.symbols, g.device)
        valid = []
        for index, limit in indices:
            index = Tensor(here, index.value, index.shape, index.dtype)
            valid.append((index >= (-limit if wraps else 0)) & (index < limit))
        here.require(reduce(and_, valid), "index out of range")


def _used_parts(block: ir.Block, bounds: Bounds) -> dict[ir.Value, list[Box]]:
    """Of the values that come from a gather."""
    used: dict[ir.Value, list[Box]] = {}
    users = []
    for op in ir.ops(block):
        if op.name == "graph.gather" or any(operand in used for operand in op.operands):
            used.update({result: [] for result in op.results})
            users.append(op)
    for op in reversed(users):
        for value, box in _operand_parts(op, used, bounds):
            if value in used and box is not None:
                used[value] = _joined(used[value], box, bounds)
    return used


def _whole(shape: Sequence[Expr]) -> Box:
    return tuple((symbolic.expr(0), size) for size in shape)


def _operand_parts(
    op: ir.Op, used: dict[ir.Value, list[Box]], bounds: Bounds
) -> Iterator[tuple[ir.Value, Box | None]]:
    if not len(op.results):
        yield from ((v, _whole(tensor_of(v).shape)) for v in op.operands if v in used)
    for box in (box for result in op.results for box in used[result]):
        start = symbolic.expr(0)
        for number, value in enumerate(op.operands):
            shape = tensor_of(value).shape
            if op.name == "graph.cat":
                index, dim = position(len(shape)), ir.get(op, "dim")
                index[dim] -= start
                start += shape[dim]
                yield value, _image(box, index, shape, bounds, may_miss=True)
            elif number == 0 and (text := ir.get(op, "map")) is not None:
                entries = symbolic.parse_list(text)
                yield value, _image(box, entries, shape, bounds, op.name == "graph.pad")
            else:
                combined = ir.get(op, "dims", ())
                spans = enumerate(zip(box[len(box) - len(shape) :], _whole(shape), shape))
                yield value, tuple(w if n == 1 or d in combined else s for d, (s, w, n) in spans)


def _image(
    box: Box, index: Sequence[Expr], shape: Sequence[Expr], bounds: Bounds, may_miss: bool
) -> Box | None:
    """What `index` reaches from `box`. None if it `may_miss` the source, and perhaps does."""
    spans = dict(zip(map(str, position(len(box))), box))
    groups: dict[frozenset[str] | int, list[int]] = defaultdict(list)
    for dim, entry in enumerate(index):  # entries that name the same dimensions belong together
        names = entry.symbols & spans.keys()
        linked = [key for key in groups if not isinstance(key, int) and key & names]
        dims = sorted([dim, *(other for key in linked for other in groups.pop(key))])
        groups[frozenset(names.union(*linked)) or dim] = dims
    image: list[Span] = [None] * len(shape)
    for key, dims in groups.items():
        sizes = [shape[dim] for dim in dims]
        flat = symbolic.dot([index[dim] for dim in dims], symbolic.dense_strides(sizes))
        own = {name: spans[name] for name in (() if isinstance(key, int) else key)}
        reached = _reached(bounds.simplify(flat), own, bounds)
        count = symbolic.product(sizes)
        if reached and bounds.less(reached[0], 1) and bounds.nonnegative(reached[1] - count):
            for dim in dims:
                image[dim] = symbolic.expr(0), shape[dim]
        elif reached and len(dims) == 1:
            start = bounds.simplify(symbolic.maximum(reached[0], 0))
            end = bounds.simplify(symbolic.minimum(reached[1], count))
            image[dims[0]] = (start, end) if bounds.less(start, end) else None
    return None if may_miss and None in image else tuple(image)


def _reached(flat: Expr, spans: dict[str, Span], bounds: Bounds) -> Span:
    """The values of `flat` over the `spans` of the names in it, if they have no gaps."""
    if any(name[0] == "i" for name in flat.symbols):
        return None
    if (atom := flat.atom) and atom.kind in ("//", "%"):
        inner, divisor = _reached(atom.args[0], spans, bounds), atom.args[1]
        if inner is None or divisor.symbols & spans.keys():
            return None
        if atom.kind == "//":
            return inner[0] // divisor, bounds.simplify(symbolic.ceildiv(inner[1], divisor))
        goes_round = bounds.nonnegative(inner[1] - inner[0] - divisor)
        return (symbolic.expr(0), divisor) if goes_round else None
    steps = []
    for name in sorted(flat.symbols & spans.keys()):
        span, stride = spans[name], flat.stride(name)
        if span is None or stride is None or stride.symbols & spans.keys():
            return None
        falls = bounds.less(stride, 0)
        flat = flat.substitute({name: span[1] - 1 if falls else span[0]})
        steps.append((-stride if falls else stride, span[1] - span[0]))
    length = symbolic.expr(1)
    steps = [step for step in steps if step[1] != 1]
    while steps:
        step = next((s for s in steps if bounds.less(0, s[0]) and bounds.less(s[0] - 1, length)), 0)
        if not isinstance(step, tuple):
            return None
        steps.remove(step)
        length += step[0] * (step[1] - 1)
    return flat, flat + length


def _joined(boxes: list[Box], new: Box, bounds: Bounds) -> list[Box]:
    """Adds a box, as one with any other that it touches and differs from in one dimension."""
    if new in boxes:
        return boxes
    for old in boxes:
        dim, *others = (dim for dim in range(len(new)) if old[dim] != new[dim])
        a, b = old[dim], new[dim]
        if not others and a and b and all(map(bounds.nonnegative, (a[1] - b[0], b[1] - a[0]))):
            ends = symbolic.minimum(a[0], b[0]), symbolic.maximum(a[1], b[1])
            span = bounds.simplify(ends[0]), bounds.simplify(ends[1])
            rest = [box for box in boxes if box is not old]
            return _joined(rest, (*new[:dim], span, *new[dim + 1 :]), bounds)
    return [*boxes[: _MOST_BOXES - 1], new]


def _covers(boxes: list[Box], shape: Sequence[Expr], bounds: Bounds) -> bool:
    """Whether `boxes` use every element of an operand that is broadcast from `shape`."""
    whole = _whole(shape)
    seen: list[Box] = []
    for box in boxes:
        spans = zip(box[len(box) - len(shape) :], whole, shape)
        seen = _joined(seen, tuple(all_ if n == 1 else span for span, all_, n in spans), bounds)
    return whole in seen
