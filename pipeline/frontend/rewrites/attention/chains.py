"""Follows a product's result through the ops that keep each of its rows together."""

from collections.abc import Callable, Iterable
from math import inf, isfinite, prod
from typing import Any

import numpy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import replace
from pipeline.frontend.fx.nodes import fake_of, hint_of, is_backward, is_plain, packet_of
from pipeline.frontend.fx.registry import aten, prims, rule_for
from pipeline.frontend.fx.strides import are_equal
from pipeline.frontend.rewrites.attention.steps import FUSED, Emit, cast_as, emitter, size_of
from pipeline.frontend.rules import attention as rules

PRODUCTS = (aten.bmm.default, aten.baddbmm.default, aten.mm.default)
SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
RESHAPES = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.expand, aten.squeeze, aten.unsqueeze),
    *(aten.alias, aten.detach, aten.clone),
}
TRANSPOSES = (aten.permute, aten.transpose, aten.t)
CASTS = (aten._to_copy, prims.convert_element_type)
_LANE_WISE = {
    *(*CASTS, aten.masked_fill, aten.tril, aten.triu),
    *(rules.exponentials, rules.scale_rows, rules.softmax_slopes),
}
MOST_STEPS = 64


def forward_readers(node: Node) -> list[Node]:
    """Without queries of sizes, and without the aliases that the backward pass alone reads."""
    users = (u for u in node.users if not is_backward(u))
    tensors = (u for u in users if not isinstance(fake_of(u), torch.SymInt | int))
    return [u for u in tensors if u.target is not aten.detach.default or forward_readers(u)]


def with_aliases(nodes: Iterable[Node]) -> list[Node]:
    """In order, and with what autograd has made of them to save them."""
    found = list(nodes)
    for node in found:
        found += [u for u in node.users if u.target is aten.detach.default and u not in found]
    return sorted(found)


def is_last(dims: Any, x: Node) -> bool:
    """Whether an argument, a number or a list, names only the last dimension of `x`."""
    dims = list(dims) if isinstance(dims, list | tuple) else [dims]
    return dims in ([-1], [fake_of(x).ndim - 1])


def is_cast(node: Node) -> bool:
    """From one float to another."""
    if packet_of(node) not in CASTS:
        return False
    fake, source = fake_of(node), fake_of(node.args[0])
    return fake.is_floating_point() and source.is_floating_point() and fake.device == source.device


def uncast(node: Any) -> Any:
    return uncast(node.args[0]) if node and is_cast(node) else node


def is_idle(step: Node) -> bool:
    """Whether it leaves every element as it is and where it is, but for its rounding."""
    op = packet_of(step)
    return op in RESHAPES or is_cast(step) or (op in TRANSPOSES and not _reorders(step))


def factor_of(step: Any) -> float:
    """The number that a step multiplies by, or else 0."""
    op, number = packet_of(step), step.args[-1] if len(step.args) == 2 else None
    if op not in (aten.mul, aten.div) or step.kwargs or type(number) not in (int, float):
        return 0
    return 0 if not number or not isfinite(number) else number if op is aten.mul else 1 / number


def hidden_by(step: Any) -> Any:
    """The condition by which a step makes scores -inf."""
    if packet_of(step) is aten.masked_fill:
        return step.args[1] if _is_lowest(step.args[2]) else None
    is_mask = step.target is aten.where.self and any(map(_is_lowest, step.args[1:]))
    return step.args[0] if is_mask else None


def _is_lowest(x: Any) -> Any:
    return (
        x.target is aten.scalar_tensor.default and x.args[0] == -inf
        if isinstance(x, Node)
        else x == -inf
    )


def kept_by(at: Emit, step: Any) -> Node:
    """Where a step that is `hidden_by` a condition leaves its scores as they are."""
    hides = packet_of(step) is aten.masked_fill or _is_lowest(step.args[1])
    return at(aten.logical_not.default, hidden_by(step)) if hides else hidden_by(step)


def _long_dims(node: Any) -> list[int]:
    """The dimensions of a transpose's operand, in their new order and without those of size 1."""
    x = fake_of(node.args[0])
    if packet_of(node) is aten.permute:
        order = [dim % x.ndim for dim in node.args[1]]
    else:
        order, (a, b) = list(range(x.ndim)), node.args[1:] or (0, -1)
        order[a], order[b] = order[b], order[a]
    return [dim for dim in order if not proved(x.size(dim) == 1)]


def _reorders(node: Node) -> bool:
    return packet_of(node) in TRANSPOSES and _long_dims(node) != sorted(_long_dims(node))


def passes(node: Node, operand: Node) -> bool:
    """Whether each row of `node` comes from one of `operand`, with its elements in order."""
    fake, source, op = fake_of(node), fake_of(operand), packet_of(node)
    if not is_plain(fake) or not is_plain(source) or not proved(fake.numel() == source.numel()):
        return False
    if op in TRANSPOSES:
        return _long_dims(node)[-1:] == sorted(_long_dims(node))[-1:]
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or op in _LANE_WISE
    is_pointwise |= node.target in SOFTMAXES and is_last(node.args[1], node)
    is_narrow = fake.itemsize <= 4 and fake.device == source.device
    return op in RESHAPES or (is_pointwise and is_narrow and bool(rule_for(node.target)))


def leading_to(last: Any, is_allowed: Callable[[Node], bool], shape: Any = None) -> list[Node]:
    """The products that `last` is made of, row by row, and the steps from them to it.

    A product counts only if it has the `shape`. Any other is an operand, as a bias is.
    """
    seen, pending = {last}, [last]
    while pending and len(seen) < 4 * MOST_STEPS:
        node = pending.pop()
        operands = (x for x in node.all_input_nodes if x not in seen and is_allowed(x))
        pending += (x for x in operands if passes(node, x))
        seen.update(pending)
    found: list[Node] = []
    for node in sorted(seen):
        is_step = any(x in found and passes(node, x) for x in node.all_input_nodes)
        is_first = node.target in PRODUCTS and (not shape or are_equal(fake_of(node).shape, shape))
        found += [node] * (is_step or is_first)
    return found if last in found and len(found) <= MOST_STEPS else []


def keeps_rows(nodes: list[Any], last: Node) -> bool:
    """Whether the rows of the products meet in one order, and are in their own again in `last`."""
    if not any(map(_reorders, nodes)):
        return True
    *rows, keys = map(hint_of, fake_of(last).shape)
    own, orders = numpy.arange(prod(rows)), dict[Node, Any]()
    for node in nodes:
        order, *others = [orders[x] for x in node.all_input_nodes if x in orders] or [own]
        if not all(numpy.array_equal(order, other) for other in others):
            return False
        if _reorders(node):
            *outer, _ = long = _long_dims(node)
            sizes = [hint_of(fake_of(node.args[0]).size(dim)) for dim in sorted(long)]
            if sizes[-1] != keys:
                return False
            order = order.reshape(sizes[:-1]).transpose(list(map(sorted(outer).index, outer)))
        orders[node] = order.flatten()
    return numpy.array_equal(orders[last], own)


def rows_after(at: Emit, rows: Node, steps: Iterable[Any]) -> Node:
    """A value for each row, in the order that a chain of `steps` brings the rows into."""
    for step in filter(_reorders, steps):
        source, keys = step.args[0], _long_dims(step)[-1]
        dims = range(fake_of(source).ndim)
        shape = [1 if dim == keys else size_of(at, source, dim) for dim in dims]
        rows = at(step.target, at(aten.view.default, rows, shape), *step.args[1:])
        rows = at(aten.clone.default, rows, memory_format=torch.contiguous_format)
    return rows


def as_scores(node: Any) -> list[Node]:
    """The nodes that stand for `node`, in which a product is `scores`."""
    if node.target not in PRODUCTS:
        return [node]
    at = emitter(node)
    steps = [at(rules.scores, *node.args[-2:])]
    steps[0].meta["why"] = FUSED
    if (alpha := node.kwargs.get("alpha", 1)) != 1:
        steps.append(at(aten.mul.Tensor, steps[-1], alpha))
    if len(node.args) > 2 and (beta := node.kwargs.get("beta", 1)):
        steps.append(at(aten.add.Tensor, steps[-1], node.args[0], alpha=beta))
    steps.append(cast_as(node, steps[-1]))
    replace(node, steps[-1])
    return steps
