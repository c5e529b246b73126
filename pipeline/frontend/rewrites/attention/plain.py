"""Finds attention among ordinary ops, by its structure.

That is a product, any pointwise code, softmaxes and sums along its rows, and a second product. Each
softmax or sum costs a pass over the keys, except a softmax whose weights reach the second product
through linear steps, as dropout is. Then only that product is divided, and one pass does it all.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import insert, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_backward, packet_of, results
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.backward import Divided, fuse_backward
from pipeline.frontend.rewrites.attention.chains import (
    CASTS,
    MOST_STEPS,
    PRODUCTS,
    RESHAPES,
    SOFTMAXES,
    TRANSPOSES,
    as_scores,
    forward_readers,
    hidden_by,
    is_last,
    keeps_rows,
    kept_by,
    leading_to,
    passes,
    rows_after,
    with_aliases,
)
from pipeline.frontend.rewrites.attention.library import give_to_library
from pipeline.frontend.rewrites.attention.narrowing import narrow_dtype, narrowed
from pipeline.frontend.rewrites.attention.searching import skipping
from pipeline.frontend.rewrites.attention.softmaxes import open_sinks, open_softmax
from pipeline.frontend.rewrites.attention.steps import Policy, cast_as, copied, emitter
from pipeline.frontend.rules import attention as rules

_SUMS = (aten.sum.dim_IntList, aten.mean.dim, aten.logsumexp.default)
_MAXIMA = (aten.amax.default, aten.max.dim)
_NORMS = (*SOFTMAXES, rules.inverse_total, *_SUMS)
_MOST_PRODUCTS = 2  # that the weights are made of


def fuse_plain(graph: Graph, policy: Policy) -> None:
    for call in calls_of(graph, *SOFTMAXES):
        open_sinks(call)
    # A product of two matrices is nearly always a layer's, and not worth the search.
    ends = (end for x in calls_of(graph, *SOFTMAXES, rules.scale_rows) for end in _linear_steps(x))
    matrices = (end for end in ends if end.target is aten.mm.default)
    for second in sorted({*calls_of(graph, aten.bmm.default), *matrices}):
        if is_backward(second) or not second.users:
            continue
        weights = second.args[0]
        if not (nodes := _with_side_steps(leading_to(weights, bool, fake_of(weights).shape))):
            continue
        is_normalised = any(
            user.target in _NORMS for node in nodes for user in forward_readers(node)
        )
        if not is_normalised and not policy.takes_any_weights(*map(fake_of, second.args)):
            continue
        products = [node for node in nodes if node.target in PRODUCTS]
        # In 16 bits, the gradients' products would be less exact than they were written.
        trains = any(is_backward(user) for node in with_aliases(nodes) for user in node.users)
        dtype = None if trains else narrow_dtype(products, second)
        if obstacle := _obstacle(nodes, second, policy, dtype):
            for product in products:
                product.meta["unfused"] = obstacle
        elif (
            policy.wish != "auto"
            or policy.is_exported
            or not give_to_library(nodes, second, trains)
        ):
            _fuse(_narrowed(nodes, second) if dtype else nodes, second, policy)


# Finding it


def _with_side_steps(nodes: list[Node]) -> list[Node]:
    """With those that do not lead to the second product, but perhaps to a sum."""
    for node in nodes:
        if len(nodes) <= MOST_STEPS:
            nodes += [u for u in forward_readers(node) if u not in nodes and passes(u, node)]
    return sorted(nodes)


def _reduces_rows(node: Any, keys: Any) -> bool:
    if node.target in _MAXIMA:
        # Its gradient would look for the maximum among scores that are computed anew.
        picks = dict(results(node))
        readers = [user for y in with_aliases([node, *picks.values()]) for user in y.users]
        if any(map(is_backward, readers)) or (1 in picks and picks[1].users):
            return False
    if node.target in (*_MAXIMA, *_SUMS):
        is_along = len(node.args) > 1 and is_last(node.args[1], node.args[0])
    else:
        is_along = node.target in (rules.shift, rules.inverse_total)
    return is_along and proved(fake_of(node.args[0]).size(-1) == keys)


def _obstacle(nodes: list[Any], second: Any, policy: Policy, dtype: Any) -> str | None:
    weights, values = map(fake_of, second.args)
    products, keys = [node for node in nodes if node.target in PRODUCTS], weights.size(-1)
    others = {u for node in nodes for u in forward_readers(node)}.difference(nodes, [second])
    if second.args[1] in nodes or not all(_reduces_rows(other, keys) for other in others):
        return "something else reads its scores or its weights"
    if len(products) > _MOST_PRODUCTS:
        return "it has other products than attention has"
    if not all(proved(fake_of(x).size(-1) == keys) for x in nodes if x.target in SOFTMAXES):
        return "its softmax is not along the keys"
    for product in products:
        if not all(type(x) in (int, float) for x in product.kwargs.values()):
            return "its alpha or its beta is symbolic"
        if obstacle := policy.obstacle(fake_of(product.args[-2]), values, dtype):
            return obstacle
    return None if keeps_rows(nodes, second.args[0]) else "its products order the rows differently"


def _linear_steps(node: Node) -> list[Node]:
    """The chain of steps that are proportional to `node`, and the op that ends it."""
    chain: list[Node] = []
    while len(readers := forward_readers(node)) == 1:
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


# Rewriting it


def _narrowed(nodes: list[Any], second: Any) -> list[Any]:
    """Gives each product its operands in 16 bits. What replaces it will have the traced dtype."""
    for product in (node for node in nodes if node.target in PRODUCTS):
        (q, for_q), (k, for_k) = (narrowed(x, product) for x in product.args[-2:])
        product.args = *product.args[:-2], q, k
        product.update_kwarg("alpha", product.kwargs.get("alpha", 1) * for_q * for_k)
    second.update_arg(1, narrowed(second.args[1], second)[0])
    return nodes


def _fuse(traced: list[Any], second: Any, policy: Policy) -> None:
    is_fast, nodes, masked = fake_of(second.args[1]).dtype in HALVES, list[Any](), list[Node]()
    for node in traced:
        nodes += open_softmax(node, is_fast) if node.target in SOFTMAXES else as_scores(node)
    for below in [node for node in nodes if node.target is rules.exponentials]:
        if _has_one_use(last := _last_steps(below.args[0], nodes)):
            _let_masks_drop(last, nodes)
            masked += [step for step in last if _hides_by_data(step, policy)]
    nodes += [_skipping(step, -1) for step in masked]
    divided = _divided_last(nodes, second)
    if not divided:
        replace(second, cast_as(second, emitter(second)(rules.weighted, *second.args)))
    aliases = [node for node in with_aliases(nodes) if not is_backward(node)]
    if readers := sorted({u for node in aliases for u in node.users if is_backward(u)}):
        copies = fuse_backward(aliases, readers, divided)
        for step in masked:
            _skipping(copies[step], -2)
    for node in reversed(aliases):
        if not node.users:
            node.graph.erase_node(node)


def _divided_last(nodes: list[Any], second: Any) -> Divided | None:
    """Moves the division of the only softmax behind the second product, if it can."""
    divisions = [node for node in nodes if node.target is rules.scale_rows]
    if len(divisions) != 1 or (chain := _linear_steps(weights := divisions[0]))[-1:] != [second]:
        return None
    below, inverse, _ = weights.args
    at, fake, copies = emitter(second), fake_of(second), {weights: cast_as(weights, below)}
    for node in chain[:-1]:
        copies[node] = copied(node, node, copies)
    sums = at(rules.weighted, copies[second.args[0]], second.args[1])
    inverse = rows_after(at, inverse, map(copies.get, chain[:-1]))
    replace(second, out := insert(second, rules.scale_rows, (sums, inverse, fake.dtype), fake))
    return Divided(weights, chain[:-1], out)


# Its masks


def _last_steps(scores: Node, nodes: list[Node]) -> list[Any]:
    """From `scores` back, those after which -inf stays so: only views, casts and masks follow."""
    steps = [scores]
    while packet_of(step := steps[-1]) in (*RESHAPES, *TRANSPOSES, *CASTS) or hidden_by(step):
        steps.append(next(x for x in step.all_input_nodes if x in nodes))
    return steps


def _has_one_use(last: list[Node]) -> bool:
    """Whether only the softmax sees what they give. It reads that twice."""
    return [len(forward_readers(step)) for step in last] == [2, *[1] * (len(last) - 1)]


def _let_masks_drop(last: list[Any], nodes: list[Node]) -> None:
    """If one added mask is all that changes the scores, its lowest numbers may be infinite."""
    before = [last[0]]
    for node in before:
        before += [x for x in node.all_input_nodes if x in nodes and x not in before]
    steps = (node for node in before if node.target is not rules.scores)
    others = [(node, x) for node in steps for x in node.all_input_nodes if x not in before]
    tensors = [(node, x) for node, x in others if getattr(fake_of(x), "ndim", 0)]
    for node, mask in tensors if len(tensors) == 1 else ():
        if node.target is aten.add.Tensor and not node.kwargs and node in last:
            node.replace_input_with(mask, masks.with_infinities(mask, node))


def _hides_by_data(step: Node, policy: Policy) -> bool:
    return bool(mask := hidden_by(step)) and policy.searches(mask, step)


def _skipping(step: Any, dim: int) -> Node:
    users, at = list(step.users), emitter(step.next)
    new = skipping(at, step, kept_by(at, step), [dim])
    for user in users:
        user.replace_input_with(step, new)
    return new
