"""Turns library calls into kernels, for a program that runs where there is only cuBLAS.

A call that no kernel can stand in for stays as it is, and the C host refuses it by its line.
"""

from math import inf
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import emit, insert, replace
from pipeline.frontend.fx.nodes import calls_of, fake_of, fakes_in, hint_of, is_plain, packet_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import are_equal
from pipeline.frontend.rewrites import products
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.calls import arguments, has_few_queries, scale_of
from pipeline.frontend.rewrites.attention.searching import skipping
from pipeline.frontend.rewrites.attention.steps import (
    Emit,
    Heads,
    Policy,
    cast_as,
    emitter,
    positions,
)
from pipeline.frontend.rules import convolutions, decoding, sorting
from pipeline.frontend.rules.products import GENERATED

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_RESHAPES = (aten.view, aten._unsafe_view)
_QUANTIZED = (aten._int_mm.default, aten._scaled_mm.default, aten._weight_int4pack_mm.default)


def open_calls(graph: Graph, policy: Policy) -> None:
    """Before products are chosen, since their cost depends on what reads them."""
    for call in calls_of(graph, aten.scaled_dot_product_attention.default):
        given = arguments(call)
        floats = [given[name] for name in ("query", "key", "value")]
        if _is_on(call, policy.device) and _are_floats(floats) and _is_static(given):
            operands = call.all_input_nodes
            replace(call, cast_as(call, _attention(call, given, policy)))
            _erase_unused(operands)
    for call in calls_of(graph, aten.sort.default, aten.sort.stable, aten.topk.default):
        if _is_on(call, policy.device) and not fake_of(call.args[0]).is_complex():
            given, is_top = arguments(call), call.target is aten.topk.default
            descending = given.get("largest", True) if is_top else given.get("descending", False)
            call.target, call.kwargs = sorting.ordered, {}
            call.args = given["self"], given.get("k"), given.get("dim", -1), descending
    for call in calls_of(graph, aten.mv.default, aten.dot.default):
        a, b = call.args
        a = a if fake_of(a).ndim == 2 else emit(call, aten.unsqueeze.default, a, 0)
        column = emit(call, aten.mm.default, a, emit(call, aten.unsqueeze.default, b, 1))
        dims = [1] if call.target is aten.mv.default else [0, 1]
        replace(call, cast_as(call, emit(call, aten.squeeze.dims, column, dims)))


def generate_products(graph: Graph, device: torch.device) -> None:
    """Once the layouts are final. cuBLAS adds a bias only to a matrix of several columns."""
    plain, twin = aten.convolution.default, GENERATED[aten.convolution.default]
    for call in calls_of(graph, plain, twin):
        call.target = plain
        # A twin's kernel chooses its own layout, which would break a chain of channels-last ones.
        is_in_chain = call.args[-1] == 1 and proved(fake_of(call.args[0]).stride(1) == 1)
        if not is_in_chain and not products.obstacle(call, device):
            call.target = twin
        elif _is_fixed_convolution(call, device):
            call.target = convolutions.convolution
    for call in calls_of(graph, aten.addmm.default, *_QUANTIZED):
        lacks_library = call.target in _QUANTIZED or 1 in map(hint_of, fake_of(call.args[2]).shape)
        if lacks_library and not products.obstacle(call, device):
            call.target = GENERATED[call.target]


def _is_on(call: Node, device: torch.device) -> bool:
    tensors = (x for x in fakes_in([call, *call.all_input_nodes]) if isinstance(x, torch.Tensor))
    return all(is_plain(x) and x.device == device for x in tensors)


def _are_floats(nodes: list[Node]) -> bool:
    dtypes = {fake_of(node).dtype for node in nodes}
    return len(dtypes) == 1 and dtypes.issubset(_FLOATS)


def _is_fixed_convolution(call: Any, device: torch.device) -> bool:
    _, weight, _, stride, padding, dilation, _, _, groups = call.args
    numbers = *fake_of(weight).shape, *stride, *padding, *dilation, groups
    is_fixed = all(type(n) is int for n in numbers) and fake_of(weight).numel() > 0
    return is_fixed and _is_on(call, device) and _are_floats([x for x in call.args[:3] if x])


# Attention


def _is_static(given: dict[str, Any]) -> bool:
    """With no dropout, and with settings that are known now."""
    scale, is_causal = given.get("scale"), given.get("is_causal", False)
    width = fake_of(given["query"]).size(-1)
    has_scale = type(width) is int and width > 0 if scale is None else not isinstance(scale, Node)
    is_masked_once = is_causal is False or (is_causal is True and not given["bias"])
    return has_scale and is_masked_once and given.get("dropout_p", 0) == 0


def _attention(call: Node, given: dict[str, Any], policy: Policy) -> Node:
    at, mask, is_causal = emitter(call), given["bias"], given.get("is_causal", False)
    q, k, v = given["query"], given["key"], given["value"]
    if proved(fake_of(call).numel() == 0) or proved(fake_of(k).size(-2) == 0):
        return at(aten.new_zeros.default, q, [])
    sizes = _batch_sizes(at, [q, k, v], fake_of(call))
    q = _as_heads(at, at(aten.expand.default, q, [*sizes, -1, -1]), sizes)
    k, v = (_before_repeating(_as_heads(at, x, sizes)) for x in (k, v))
    mask = mask and _as_heads(at, mask, sizes)
    heads = Heads(q, k, v, scale_of(given | {"query": q}))
    if not is_causal and has_few_queries(*map(fake_of, (q, k, v))):
        if mask and fake_of(mask).dtype == torch.bool:
            zero = at(aten.new_zeros.default, q, [])
            mask = at(aten.masked_fill.Scalar, zero, at(aten.logical_not.default, mask), -inf)
        with (like := fake_of(q)).fake_mode:
            fake = like.new_empty([*like.shape[:3], fake_of(v).size(3)])
        out = insert(call, decoding.attention, (q, k, v, mask, heads.scale), fake)
    else:
        out, _ = heads.forward(at, _masked(call, heads.scores(at), mask, is_causal, policy))
    if len(sizes) > 2:
        return at(aten.unflatten.int, out, 0, sizes[:-1])
    return at(aten.squeeze.dims, out, list(range(2 - len(sizes)))) if len(sizes) < 2 else out


def _masked(call: Node, scores: Node, mask: Node | None, is_causal: bool, policy: Policy) -> Node:
    at = emitter(call)
    if is_causal:
        mask = at(aten.ge.Tensor, positions(at, scores, 2), positions(at, scores, 3))
    if mask is None:
        return scores
    if fake_of(mask).dtype != torch.bool:
        return at(aten.add.Tensor, scores, masks.with_infinities(mask, call))
    scores = at(aten.masked_fill.Scalar, scores, at(aten.logical_not.default, mask), -inf)
    is_searched = not is_causal and policy.searches(mask, scores)
    return skipping(at, scores, mask, [-1]) if is_searched else scores


def _batch_sizes(at: Emit, operands: list[Node], out: Any) -> list[Any]:
    """Those before the result's last two, as numbers or as nodes."""

    def size(dim: int) -> Any:
        if isinstance(out.size(dim), int):
            return out.size(dim)
        having = [x for x in operands if fake_of(x).ndim >= -dim]
        source = next(x for x in having if not proved(fake_of(x).size(dim) == 1))
        return at(aten.sym_size.int, source, fake_of(source).ndim + dim)

    return [size(dim) for dim in range(-out.ndim, -2)]


def _as_heads(at: Emit, x: Node, sizes: list[Any]) -> Node:
    """With four dimensions. All but the last of the batch's `sizes` become one."""
    for _ in range(fake_of(x).ndim, max(4, len(sizes) + 2)):
        x = at(aten.unsqueeze.default, x, 0)
    if len(sizes) <= 2:
        return x
    x = at(aten.expand.default, x, [*sizes[:-1], -1, -1, -1])
    x = at(aten.clone.default, x, memory_format=torch.contiguous_format)
    return at(aten.flatten.using_ints, x, 0, len(sizes) - 2)


def _before_repeating(x: Any) -> Node:
    """The keys or values of which `x` holds each head several times in a row, or else `x`."""
    source, steps = x, []
    for wanted in (_RESHAPES, [aten.clone], [aten.expand], [aten.unsqueeze]):
        while _is_whole_slice(source):
            source = source.args[0]
        if packet_of(source) not in wanted:
            return x
        steps.append(source)
        source = source.args[0]
    repeated, wide, heads = fake_of(x), fake_of(steps[2]), fake_of(source)
    if heads.ndim != 4 or wide.ndim != 5 or steps[3].args[1] not in (2, -3):
        return x
    is_repeat = are_equal(wide.shape[:2] + wide.shape[3:], heads.shape)
    ends = ([y.size(0), *y.shape[2:]] for y in (repeated, heads))
    return source if is_repeat and are_equal(*ends) else x


def _is_whole_slice(node: Any) -> bool:
    is_slice = node.target in (aten.slice.Tensor, aten.alias.default)
    return is_slice and are_equal(fake_of(node).shape, fake_of(node.args[0]).shape)


def _erase_unused(nodes: list[Node]) -> None:
    """The steps that repeated the heads, which would count as readers of a cache."""
    pending = set(nodes)
    while pending:
        pending.remove(node := max(pending))
        is_pure = packet_of(node) in (*_RESHAPES, aten.clone, aten.expand, aten.unsqueeze)
        if not node.users and (is_pure or _is_whole_slice(node)):
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
