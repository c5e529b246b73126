"""Follows a product's result through the ops that keep each of its elements in its place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import replace
from pipeline.frontend.fx.nodes import fake_of, is_plain, packet_of
from pipeline.frontend.fx.registry import aten, prims, rule_for
from pipeline.frontend.rewrites.attention.steps import FUSED, cast_as, emitter
from pipeline.frontend.rules import attention as rules

PRODUCTS = (aten.bmm.default, aten.baddbmm.default, aten.mm.default)
RESHAPES = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.expand, aten.squeeze, aten.unsqueeze),
    *(aten.alias, aten.detach, aten.clone),
}
TRANSPOSES = (aten.permute, aten.transpose, aten.t)
CASTS = (aten._to_copy, prims.convert_element_type)
_LANE_WISE = (*CASTS, aten.masked_fill, aten.tril, aten.triu)
MOST_STEPS = 64


@dataclass
class Attention:
    """Its nodes, as they were traced."""

    before: list[Any]  # in order, from the first products on
    softmax: Any
    after: list[Any]
    second: Any


def _reorders(node: Any) -> bool:
    """Whether a transpose moves more than dimensions of size 1."""
    x = fake_of(node.args[0])
    if packet_of(node) is aten.permute:
        order = [dim % x.ndim for dim in node.args[1]]
    else:
        order, (a, b) = list(range(x.ndim)), node.args[1:] or (0, -1)
        order[a], order[b] = order[b], order[a]
    long = [dim for dim in order if not proved(x.size(dim) == 1)]
    return long != sorted(long)


def passes(node: Node, operand: Node) -> bool:
    """Whether each element of `node` comes from the one of `operand` with the same number."""
    fake, source, op = fake_of(node), fake_of(operand), packet_of(node)
    if not is_plain(fake) or not is_plain(source) or not proved(fake.numel() == source.numel()):
        return False
    if op in TRANSPOSES:
        return not _reorders(node)
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or op in _LANE_WISE
    is_narrow = fake.itemsize <= 4 and fake.device == source.device
    return op in RESHAPES or (is_pointwise and is_narrow and bool(rule_for(node.target)))


def leading_to(last: Any, is_allowed: Callable[[Node], bool]) -> list[Node]:
    """The products that `last` is made of, element by element, and the steps from them to it."""
    seen, pending = {last}, [last]
    while pending and len(seen) < 4 * MOST_STEPS:
        node = pending.pop()
        operands = (x for x in node.all_input_nodes if x not in seen and is_allowed(x))
        pending += (x for x in operands if passes(node, x))
        seen.update(pending)
    found: list[Node] = []
    for node in sorted(seen):
        is_step = any(x in found and passes(node, x) for x in node.all_input_nodes)
        found += [node] * (is_step or node.target in PRODUCTS)
    return found if last in found and len(found) <= MOST_STEPS else []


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
