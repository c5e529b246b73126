"""Writes `flex_attention` and its gradient as ordinary ops on the scores.

Its `score_mod` and `mask_mod` are traced for one score. Given positions that broadcast against each
other, the same ops serve all the scores at once.
"""

from collections.abc import Sequence
from math import inf, log
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from pipeline.frontend.fx.nodes import calls_of, fake_of, is_view, leaves, name_of
from pipeline.frontend.fx.registry import aten, rule_for
from pipeline.frontend.rewrites.attention.chains import uncast
from pipeline.frontend.rewrites.attention.searching import skipping
from pipeline.frontend.rewrites.attention.steps import (
    Emit,
    Heads,
    Policy,
    backward_of,
    emitter,
    positions,
    replace_results,
    summed,
)
from pipeline.frontend.rules import attention as rules

_SCATTER = "zeros_and_scatter"  # the gradient of an element of a captured tensor


class _Picked(NamedTuple):
    """A captured tensor that has only its first indices so far, as in `table[head]`."""

    tensor: Node
    indices: list[Node]


def fuse_flex(gm: GraphModule, policy: Policy) -> None:
    for call in calls_of(gm.graph, torch.ops.higher_order.flex_attention):
        backwards: list[Any] = backward_of(call)
        mods = [(call.args[3], 5), (call.args[4][-1], 4), *((b.args[8], 6) for b in backwards)]
        is_pointwise = all(_is_pointwise(getattr(gm, mod.target), count) for mod, count in mods)
        if is_pointwise and policy.can_compute(map(fake_of, call.args[:3])):
            _fuse(gm, call, backwards, policy)


def _is_pointwise(mod: GraphModule, count: int) -> bool:
    """Whether all that depends on its first `count` arguments is a number, or picks one."""
    own = set(mod.graph.find_nodes(op="placeholder")[:count])
    for node in mod.graph.nodes:
        if node.op == "get_attr":
            return False
        if node.op == "output" or own.isdisjoint(node.all_input_nodes):
            continue
        own.add(node)
        operands = node.args[1:] if node.target is aten.index.Tensor else (node.args, node.kwargs)
        is_scalar = all(not getattr(fake_of(x), "ndim", 0) for x in leaves(operands))
        if node.target is aten.index.Tensor:
            is_scalar &= None not in node.args[1]
        elif name_of(node) == _SCATTER:
            is_scalar &= all(user.op == "output" or name_of(user) == "add" for user in node.users)
            own.remove(node)
        else:
            is_scalar &= bool(rule_for(node.target)) and not getattr(fake_of(node), "ndim", 1)
            is_scalar &= torch.Tag.reduction not in node.target.tags
        if not is_scalar:
            return False
    return True


def _applied(at: Emit, mod: GraphModule, arguments: Sequence[Any]) -> Any:
    values = dict(zip(mod.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in mod.graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return args[0]
        if node.op == "call_function":
            values[node] = _step(at, node, list(args), kwargs)
    raise AssertionError("a graph has an output")


def _step(at: Emit, node: Any, args: list[Any], kwargs: Any) -> Any:
    is_scalar = not getattr(fake_of(node), "ndim", 1)
    if name_of(node) == _SCATTER:
        return _scattered(at, *args)
    if node.target is aten.index.Tensor and not any(map(_rank, node.args[1])):
        tensor, earlier = args[0] if isinstance(args[0], _Picked) else (args[0], [])
        picked = _Picked(tensor, [*earlier, *args[1]])
        is_whole = is_scalar or not any(map(_rank, picked.indices))
        return at(node.target, *picked) if is_whole else picked
    if is_scalar and any(map(_rank, args)) and not any(map(_rank, node.args)):
        if is_view(node):
            return args[0]
        # A tensor with no dimensions would have less say in the result's dtype than it had.
        args = [at(aten.unsqueeze.default, x, 0) if _rank(x) == 0 else x for x in args]
    return at(node.target, *args, **kwargs)


def _rank(x: Any) -> int | None:
    return getattr(fake_of(x), "ndim", None)


def _scattered(at: Emit, shape: list[Any], indices: list[Node], grad: Node) -> Node:
    """Sums first along what moves no index, so that few terms meet in one element."""
    fakes = [fake_of(index) for index in indices]
    still = [dim for dim in range(4) if all(not x.ndim or str(x.size(dim)) == "1" for x in fakes)]
    grad = (
        summed(at, grad, still) if still else at(aten._to_copy.default, grad, dtype=torch.float32)
    )
    if not indices:
        return at(aten.view.default, grad, [])
    zeros = at(aten.new_zeros.default, grad, shape)
    if not any(x.ndim for x in fakes):
        grad = at(aten.view.default, grad, [])
    return at(aten.index_put.default, zeros, list(indices), grad, True)


def _fuse(gm: GraphModule, call: Any, backwards: list[Any], policy: Policy) -> None:
    q, k, v, score_mod, (*_, mask_mod), scale, _, for_scores, for_mask = call.args
    heads = Heads(q, k, v, scale)
    for operand in (q, v):
        policy.is_short(fake_of(operand).size(3))  # else the scores are stored

    def modified(at: Emit, dims: list[int]) -> tuple[list[Node], Node, Node]:
        scores = heads.scores(at)
        where = [positions(at, scores, dim) for dim in range(4)]
        (changed,) = leaves(
            _applied(at, getattr(gm, score_mod.target), [scores, *where, *for_scores])
        )
        (kept,) = leaves(_applied(at, getattr(gm, mask_mod.target), [*where, *for_mask]))
        lowest = at(aten.full_like.default, scores, -inf)
        changed = at(aten.where.self, kept, changed, lowest)
        is_searched = for_mask and policy.searches(kept, scores)
        return [scores, *where], kept, skipping(at, changed, kept, dims) if is_searched else changed

    at = emitter(call)
    out, rows = heads.forward(at, modified(at, [-1])[-1])
    total = at(aten.sub.Tensor, rows.shift, at(aten.log.default, rows.inverse))
    for backward in backwards:
        back, (saved, _, grad, for_log, _, joint) = emitter(backward), backward.args[3:9]
        grad = grad or back(aten.zeros_like.default, saved)
        inputs, kept, scores = modified(back, [-1, -2])
        # As in eager, the logarithm of the sum stands for both statistics of a row.
        weights = back(rules.exponentials, scores, total, rows.is_fast)
        slopes = heads.weight_slopes(back, grad)
        if for_log:
            slopes = back(
                aten.add.Tensor, slopes, back(aten.unsqueeze.default, for_log, 3), alpha=1 / log(2)
            )
        slopes = back(rules.softmax_slopes, slopes, weights, back(rules.row_sums, grad, saved))
        own, *others = _applied(back, getattr(gm, joint.target), [*inputs, slopes, *for_scores])
        if uncast(own) is not slopes:  # it may be NaN where the mask hides it
            zeros = back(aten.zeros_like.default, weights)
            slopes = back(aten.where.self, kept, own or zeros, zeros)
        captured = [_whole(back, x, like) for x, like in zip(others[4:], for_scores)]
        replace_results(backward, [*heads.gradients(back, grad, weights, slopes), captured])
    is_empty = at(aten.eq.Scalar, rows.inverse, 0)
    logs = (at(aten.masked_fill.Scalar, x, is_empty, -inf) for x in (total, rows.shift))
    in_base_2 = [at(aten.div.Tensor, at(aten.squeeze.dim, x, 3), log(2)) for x in logs]
    replace_results(call, [out, *in_base_2])


def _whole(at: Emit, grad: Node | None, captured: Any) -> Node | None:
    """A captured number gets a term from each score."""
    return _scattered(at, [], [], grad) if grad and _rank(captured) == 0 else grad
