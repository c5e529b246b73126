"""Takes `scaled_dot_product_attention` from the library, where its mask is made from positions.

The library would read that mask from memory, and visit every block of it.
"""

from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline import cost
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, results
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.searching import note_comparisons, skipping
from pipeline.frontend.rewrites.attention.steps import (
    Emit,
    Heads,
    Policy,
    again,
    backward_of,
    emitter,
    replace_results,
)
from pipeline.frontend.rules import attention as rules

CALLS = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_WIDEST_HEAD = 128  # of few queries, whose keys and values fit in any GPU's shared memory


def arguments(call: Any) -> dict[str, Any]:
    """By name. Each kernel has its own word for the mask."""
    names = (argument.name for argument in call.target._schema.arguments)
    given = {**dict(zip(names, call.args)), **call.kwargs}
    return given | {"bias": given.get("attn_bias", given.get("attn_mask"))}


def scale_of(given: dict[str, Any]) -> float:
    scale = given.get("scale")
    return int(fake_of(given["query"]).size(3)) ** -0.5 if scale is None else scale


def has_only_bias(given: dict[str, Any]) -> bool:
    return given.get("dropout_p", 0) == 0 and given.get("is_causal", False) is False


def has_few_queries(q: Any, k: Any, v: Any) -> bool:
    fixed = q.size(1), k.size(1), q.size(2), q.size(3), v.size(3)
    if q.dtype not in HALVES or not all(type(size) is int and size > 0 for size in fixed):
        return False
    heads, groups, queries, *widths = fixed
    are_alike = proved(q.size(0) == k.size(0)) and k.shape[:2] == v.shape[:2]
    if not are_alike or heads % groups or not proved(k.size(2) > 0):
        return False
    return 1 < heads // groups * queries <= cost.FEW_ROWS and max(widths) <= _WIDEST_HEAD


def fuse_masked_calls(graph: Graph, policy: Policy) -> None:
    for call in calls_of(graph, *CALLS):
        given, backwards = arguments(call), backward_of(call)
        q, k, v, bias = (given[name] for name in ("query", "key", "value", "bias"))
        if not has_only_bias(given) or not bias or not masks.from_positions(bias):
            continue
        if not backwards and has_few_queries(*map(fake_of, (q, k, v))):
            continue
        wants_bias = any(number > 2 for each in backwards for number, _ in results(each))
        is_read = any(n and pick.users and not backwards for n, pick in results(call))
        if wants_bias or is_read or policy.obstacle(fake_of(q), fake_of(v)):
            continue
        heads = Heads(q, k, v, scale_of(given))
        _fuse(call, backwards, heads, masks.with_infinities(bias, call), policy)


def _fuse(call: Node, backwards: list[Any], heads: Heads, bias: Node, policy: Policy) -> None:
    def masked(at: Emit, bias: Node, dims: list[int]) -> Node:
        scores = at(aten.add.Tensor, heads.scores(at), bias)
        if not policy.searches(source := masks.unexpanded(bias), scores):
            return scores
        for dim in dims if source.target is aten.where.self else ():  # a boolean mask, converted
            note_comparisons(source.all_input_nodes[0], dim)
        return skipping(at, scores, at(aten.logical_not.default, masks.outweighed(at, bias)), dims)

    out, rows = heads.forward(at := emitter(call), masked(at, bias, [-1]))
    for backward in backwards:
        at, grad, saved = emitter(backward), backward.args[0], arguments(backward)["out"]
        weights = rows.weights(at, masked(at, again(bias, backward), [-1, -2]))
        mean = at(rules.row_sums, grad, saved)
        slopes = at(rules.softmax_slopes, heads.weight_slopes(at, grad), weights, mean)
        replace_results(backward, heads.gradients(at, grad, weights, slopes))
    replace_results(call, [out])
