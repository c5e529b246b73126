"""Finds attention among ordinary ops, by its structure.

That is a product, any pointwise code, a softmax, code that is linear in the weights, as dropout is,
and a second product. Views between them may regroup the elements, but not reorder them.
"""

from math import inf
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import insert, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_backward, packet_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import are_equal
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.backward import fuse_backward
from pipeline.frontend.rewrites.attention.chains import (
    CASTS,
    MOST_STEPS,
    PRODUCTS,
    RESHAPES,
    TRANSPOSES,
    Attention,
    as_scores,
    leading_to,
    passes,
)
from pipeline.frontend.rewrites.attention.steps import (
    Policy,
    cast_as,
    copied,
    emitter,
    skipping,
    softmax,
)
from pipeline.frontend.rules import attention as rules

_MOST_PRODUCTS = 2  # that are added to give the scores


def fuse_plain(graph: Graph, policy: Policy) -> None:
    for node in calls_of(graph, aten._softmax.default, aten._safe_softmax.default):
        before = [] if is_backward(node) else leading_to(node.args[0], lambda _: True)
        if not before or node.args[1] not in (-1, fake_of(node).ndim - 1):
            continue
        *after, second = _linear_steps(node) or [node]
        if second.target not in PRODUCTS or second.args[0] is not [node, *after][-1]:
            obstacle: str | None = "its weights do not go straight to one product"
        elif not (obstacle := _obstacle(found := Attention(before, node, after, second), policy)):
            _fuse(found, policy)
        for product in (x for x in before if obstacle and x.target in PRODUCTS):
            product.meta["unfused"] = obstacle


# Finding it


def _forward_readers(node: Node) -> list[Node]:
    """Without queries of sizes, and without the aliases that the backward pass alone reads."""
    users = (
        u
        for u in node.users
        if not is_backward(u) and not isinstance(fake_of(u), torch.SymInt | int)
    )
    return [u for u in users if u.target is not aten.detach.default or _forward_readers(u)]


def _linear_steps(node: Node) -> list[Node]:
    """The chain of steps that are proportional to `node`, and the op that ends it."""
    chain: list[Node] = []
    while len(readers := _forward_readers(node)) == 1 and len(chain) < MOST_STEPS:
        chain.append(step := readers[0])
        op, is_first = packet_of(step), step.args[0] is node
        is_linear = (
            op in (*RESHAPES, *TRANSPOSES, *CASTS, aten.mul)
            or (is_first and op in (aten.native_dropout_backward, aten.tril, aten.triu))
            or (is_first and op is aten.div and not step.kwargs)
            or (is_first and op is aten.masked_fill and step.args[2] == 0)
        )
        if not (is_linear and step.args.count(node) == 1 and passes(step, node)):
            break
        if fake_of(node := step).dtype not in (*HALVES, torch.float32):
            break
    return chain


def _obstacle(found: Attention, policy: Policy) -> str | None:
    weights, values = map(fake_of, found.second.args[:2])
    products = [node for node in found.before if node.target in PRODUCTS]
    inside = {*found.before, found.softmax}
    if any(not inside.issuperset(_forward_readers(node)) for node in found.before):
        return "something else reads its scores"
    if found.second.target is aten.baddbmm.default or len(products) > _MOST_PRODUCTS:
        return "it has other products than attention has"
    if not proved(fake_of(found.softmax).size(-1) == weights.size(-1)):
        return "its softmax is not along the keys"
    for product in products:
        if not are_equal(fake_of(product).shape, weights.shape):
            return "its two products group the heads differently"
        if not all(type(x) in (int, float) for x in product.kwargs.values()):
            return "its alpha or its beta is symbolic"
        if obstacle := policy.obstacle(fake_of(product.args[-2]), values):
            return obstacle
    return None if fake_of(found.softmax).itemsize <= 4 else "its softmax is in float64"


# Rewriting it


def _fuse(found: Attention, policy: Policy) -> None:
    old, second, values = found.softmax, found.second, found.second.args[1]
    before = [new for node in found.before for new in as_scores(node)]
    _let_masks_drop(before)
    masked = [step for step in _last_steps(before) if _hides_by_data(step, policy)]
    before += [new for step in masked for new in _skipping(step, -1)]
    at, is_safe = emitter(old), old.target is aten._safe_softmax.default
    below, rows = softmax(at, old.args[0], fake_of(values).dtype in HALVES, is_safe)
    copies = {old: cast_as(old, below)}
    for node in found.after:
        copies[node] = copied(node, node, copies)
    sums = emitter(second)(rules.weighted, copies[second.args[0]], values)
    fake = fake_of(second)
    replace(second, out := insert(second, rules.scale_rows, (sums, rows.inverse, fake.dtype), fake))
    aliases = _with_aliases([*before, old, *found.after])
    if readers := sorted({u for node in aliases for u in node.users if is_backward(u)}):
        copies = fuse_backward(found, aliases, readers, rows, out)
        for step in masked:
            _skipping(copies[step], -2)
    for node in reversed(aliases):
        if not node.users:
            node.graph.erase_node(node)


def _with_aliases(nodes: list[Node]) -> list[Node]:
    found = list(nodes)
    for node in found:
        aliases = (u for u in node.users if u.target is aten.detach.default and not is_backward(u))
        found += [alias for alias in aliases if alias not in found]
    return sorted(found)


# Its masks


def _let_masks_drop(before: list[Node]) -> None:
    """If one added mask is all that changes the scores, its lowest numbers may be infinite."""
    others = [(node, x) for node in before[1:] for x in node.all_input_nodes if x not in before]
    tensors = [(node, x) for node, x in others if getattr(fake_of(x), "ndim", 0)]
    for node, mask in tensors if len(tensors) == 1 else ():
        if node.target is aten.add.Tensor and not node.kwargs and node in _last_steps(before):
            node.replace_input_with(mask, masks.with_infinities(mask, node))


def _last_steps(before: list[Node]) -> list[Node]:
    """Those after which a score of -inf stays so, since only views, casts and masks follow."""
    steps = [before[-1]]
    while packet_of(step := steps[-1]) in (*RESHAPES, *CASTS) or _hidden_by(step):
        steps.append(next(x for x in step.all_input_nodes if x in before))
    return steps


def _hidden_by(step: Any) -> Any:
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


def _hides_by_data(step: Node, policy: Policy) -> bool:
    return bool(mask := _hidden_by(step)) and policy.searches(mask, step)


def _skipping(step: Any, dim: int) -> list[Node]:
    users, at, kept = list(step.users), emitter(step.next), _hidden_by(step)
    if packet_of(step) is aten.masked_fill or _is_lowest(step.args[1]):
        kept = at(aten.logical_not.default, kept)
    new = skipping(at, step, kept, [dim])
    for user in users:
        user.replace_input_with(step, new)
    return [new]
