"""Finds attention among ordinary ops, by its structure.

That is a product, any pointwise code, a softmax, code that is linear in the weights, as dropout is,
and a second product. Views between them may regroup the elements, but not reorder them. The
backward pass gets copies of these steps, so that it saves no scores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import insert, new_fake, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_backward, is_plain, packet_of
from pipeline.frontend.fx.registry import aten, prims, rule_for
from pipeline.frontend.fx.strides import are_equal
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.steps import (
    FUSED,
    Policy,
    Rows,
    again,
    copied,
    emitter,
    pinned,
    skipping,
    softmax,
    summed,
)
from pipeline.frontend.rules import attention as rules
from pipeline.frontend.rules.products import GENERATED

_PRODUCTS = (aten.bmm.default, aten.baddbmm.default, aten.mm.default)
_RESHAPES = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.expand, aten.squeeze, aten.unsqueeze),
    *(aten.alias, aten.detach, aten.clone),
}
_TRANSPOSES = (aten.permute, aten.transpose, aten.t)
_CASTS = (aten._to_copy, prims.convert_element_type)
_LANE_WISE = (*_CASTS, aten.masked_fill, aten.tril, aten.triu)
_MOST_STEPS = 64
_MOST_PRODUCTS = 2  # that are added to give the scores


@dataclass
class _Attention:
    before: list[Any]  # in order, from the first products on
    softmax: Any
    after: list[Any]
    second: Any


def fuse_plain(graph: Graph, policy: Policy) -> None:
    for node in calls_of(graph, aten._softmax.default, aten._safe_softmax.default):
        before = [] if is_backward(node) else _leading_to(node.args[0], lambda _: True)
        if not before or node.args[1] not in (-1, fake_of(node).ndim - 1):
            continue
        *after, second = _linear_steps(node) or [node]
        if second.target not in _PRODUCTS or second.args[0] is not [node, *after][-1]:
            obstacle: str | None = "its weights do not go straight to one product"
        elif not (obstacle := _obstacle(found := _Attention(before, node, after, second), policy)):
            _fuse(found, policy)
        for product in (x for x in before if obstacle and x.target in _PRODUCTS):
            product.meta["unfused"] = obstacle


# Finding it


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


def _passes(node: Node, operand: Node) -> bool:
    """Whether each element of `node` comes from the one of `operand` with the same number."""
    fake, source, op = fake_of(node), fake_of(operand), packet_of(node)
    if not is_plain(fake) or not is_plain(source) or not proved(fake.numel() == source.numel()):
        return False
    if op in _TRANSPOSES:
        return not _reorders(node)
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or op in _LANE_WISE
    is_narrow = fake.itemsize <= 4 and fake.device == source.device
    return op in _RESHAPES or (is_pointwise and is_narrow and bool(rule_for(node.target)))


def _leading_to(last: Any, is_allowed: Callable[[Node], bool]) -> list[Node]:
    """The products that `last` is made of, element by element, and the steps from them to it."""
    seen, pending = {last}, [last]
    while pending and len(seen) < 4 * _MOST_STEPS:
        node = pending.pop()
        operands = (x for x in node.all_input_nodes if x not in seen and is_allowed(x))
        pending += (x for x in operands if _passes(node, x))
        seen.update(pending)
    found: list[Node] = []
    for node in sorted(seen):
        is_step = any(x in found and _passes(node, x) for x in node.all_input_nodes)
        found += [node] * (is_step or node.target in _PRODUCTS)
    return found if last in found and len(found) <= _MOST_STEPS else []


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
    while len(readers := _forward_readers(node)) == 1 and len(chain) < _MOST_STEPS:
        chain.append(step := readers[0])
        op, is_first = packet_of(step), step.args[0] is node
        is_linear = (
            op in (*_RESHAPES, *_TRANSPOSES, *_CASTS, aten.mul)
            or (is_first and op in (aten.native_dropout_backward, aten.tril, aten.triu))
            or (is_first and op is aten.div and not step.kwargs)
            or (is_first and op is aten.masked_fill and step.args[2] == 0)
        )
        if not (is_linear and step.args.count(node) == 1 and _passes(step, node)):
            break
        if fake_of(node := step).dtype not in (*HALVES, torch.float32):
            break
    return chain


def _obstacle(found: _Attention, policy: Policy) -> str | None:
    weights, values = map(fake_of, found.second.args[:2])
    products = [node for node in found.before if node.target in _PRODUCTS]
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


def _fuse(found: _Attention, policy: Policy) -> None:
    old, second, values = found.softmax, found.second, found.second.args[1]
    before = [new for node in found.before for new in _as_scores(node)]
    _let_masks_drop(before)
    masked = [step for step in _last_steps(before) if _hides_by_data(step, policy)]
    before += [new for step in masked for new in _skipping(step, -1)]
    at, is_safe = emitter(old), old.target is aten._safe_softmax.default
    below, rows = softmax(at, old.args[0], fake_of(values).dtype in HALVES, is_safe)
    fake = fake_of(old)
    copies = {old: insert(old, aten._to_copy.default, (below,), fake, dtype=fake.dtype)}
    for node in found.after:
        copies[node] = copied(node, node, copies)
    sums = emitter(second)(rules.weighted, copies[second.args[0]], values)
    fake = fake_of(second)
    replace(second, out := insert(second, rules.scale_rows, (sums, rows.inverse, fake.dtype), fake))
    aliases = _with_aliases([*before, old, *found.after])
    if readers := sorted({u for node in aliases for u in node.users if is_backward(u)}):
        copies = _fuse_backward(aliases, old, readers, rows, out)
        for step in masked:
            _skipping(copies[step], -2)
    for node in reversed(aliases):
        if not node.users:
            node.graph.erase_node(node)


def _as_scores(node: Any) -> list[Node]:
    """The nodes that stand for `node`, in which a product is `scores`."""
    if node.target not in _PRODUCTS:
        return [node]
    at, fake = emitter(node), fake_of(node)
    steps = [at(rules.scores, *node.args[-2:])]
    steps[0].meta["why"] = FUSED
    if (alpha := node.kwargs.get("alpha", 1)) != 1:
        steps.append(at(aten.mul.Tensor, steps[-1], alpha))
    if len(node.args) > 2 and (beta := node.kwargs.get("beta", 1)):
        steps.append(at(aten.add.Tensor, steps[-1], node.args[0], alpha=beta))
    steps.append(insert(node, aten._to_copy.default, (steps[-1],), fake, dtype=fake.dtype))
    replace(node, steps[-1])
    return steps


def _let_masks_drop(before: list[Node]) -> None:
    """If one added mask is all that changes the scores, its lowest numbers may be infinite."""
    others = [(node, x) for node in before[1:] for x in node.all_input_nodes if x not in before]
    tensors = [(node, x) for node, x in others if getattr(fake_of(x), "ndim", 0)]
    for node, mask in tensors if len(tensors) == 1 else ():
        if node.target is aten.add.Tensor and not node.kwargs and node in _last_steps(before):
            node.replace_input_with(mask, masks.with_infinities(mask))


def _last_steps(before: list[Node]) -> list[Node]:
    """Those after which a score of -inf stays so, since only views, casts and masks follow."""
    steps = [before[-1]]
    while packet_of(step := steps[-1]) in (*_RESHAPES, *_CASTS) or _hidden_by(step):
        steps.append(next(x for x in step.all_input_nodes if x in before))
    return steps


def _hidden_by(step: Any) -> Node | None:
    """The condition by which a step makes scores -inf."""
    if packet_of(step) is aten.masked_fill:
        return step.args[1] if _is_lowest(step.args[2]) else None
    is_mask = step.target is aten.where.self and any(map(_is_lowest, step.args[1:]))
    return step.args[0] if is_mask else None


def _is_lowest(x: Any) -> bool:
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


def _with_aliases(nodes: list[Node]) -> list[Node]:
    found = list(nodes)
    for node in found:
        aliases = (u for u in node.users if u.target is aten.detach.default and not is_backward(u))
        found += [alias for alias in aliases if alias not in found]
    return sorted(found)


def _fuse_backward(
    forward: list[Node], old: Any, readers: list[Any], rows: Rows, out: Node
) -> dict[Node, Node]:
    first, copies = readers[0], dict[Node, Node]()
    for node in forward:
        if node is old:
            copies[node] = rows.weights(emitter(first), copies[old.args[0]], fake_of(old).dtype)
        else:
            copies[node] = pinned(copied(node, first, copies))
    for reader in readers:
        for operand in filter(copies.__contains__, reader.all_input_nodes):
            reader.replace_input_with(operand, copies[operand])
    scored = set(copies.values())
    weights = _with_views(copies[old])
    for node in [
        u for x in weights for u in x.users if packet_of(u) is aten._softmax_backward_data
    ]:
        scored.update(_use_result(node, out))
    _generate_readers(scored)
    for node in sorted(scored):
        for operand in (x for x in node.all_input_nodes if x not in scored and not is_backward(x)):
            copies[operand] = copies.get(operand) or again(operand, node)
            node.replace_input_with(operand, copies[operand])
    return copies


def _with_views(node: Node) -> list[Node]:
    views = (user for user in node.users if user.target is aten.detach.default)
    return [node, *(each for view in views for each in _with_views(view))]


def _use_result(node: Any, out: Node) -> list[Node]:
    """The gradient of the weights is recomputed as scores are, and needs no sum over the keys."""
    grad, weights = node.args[:2]
    products = [x for x in _leading_to(grad, is_backward) if x.target in _PRODUCTS]
    if len(products) != 1 or not are_equal(fake_of(products[0].args[0]).shape, fake_of(out).shape):
        return []
    args = (grad, weights, products[0].args[0], out)
    replace(node, insert(node, rules.softmax_slopes, args, fake_of(node)))
    return _as_scores(products[0])[:1]


def _generate_readers(scored: set[Node]) -> None:
    """Follows the scores through the backward pass, to the products and sums that end them."""
    pending = sorted(scored)
    while pending:
        node = pending.pop()
        for user in [u for u in node.users if u not in scored and is_plain(fake_of(u))]:
            is_step = user.target in (rules.softmax_slopes, rules.scale_rows, rules.exponentials)
            if user.target in _PRODUCTS and node in user.args[-2:]:
                user.target, user.meta["why"] = GENERATED[user.target], FUSED
            elif is_step or packet_of(user) in _TRANSPOSES or _passes(user, node):
                scored.add(user)
                pending.append(user)
            elif user.target in (aten.sum.dim_IntList, aten.sum.default):
                _sum_in_steps(user)
            elif user.target not in GENERATED.values():
                fake = new_fake(fake_of(node), fake_of(node).stride())
                scored.add(memory := insert(user, rules.stored, (node,), fake))
                user.replace_input_with(node, memory)


def _sum_in_steps(node: Any) -> None:
    (x, dims, keeps), at, fake = (*node.args, None, False)[:3], emitter(node), fake_of(node)
    total = summed(at, x, dims := dims or range(fake_of(x).ndim))
    total = total if keeps else at(aten.squeeze.dims, total, list(dims))
    replace(node, insert(node, aten._to_copy.default, (total,), fake, dtype=fake.dtype))
