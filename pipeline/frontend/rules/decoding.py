"""Attention of a few queries, as in decoding, split over the keys so that it fills the GPU.

One kernel gives each part of the keys its own maximum, sum and result. Another joins the parts.
"""

from math import inf
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Shape, Tensor
from pipeline.frontend.fx.registry import rule
from pipeline.frontend.rules.products import contract

KEYS_IN_PART = 128


def attention(q: Any, k: Any, v: Any, bias: Any, scale: float, unread: Any = None) -> torch.Tensor:
    """`unread` marks keys that the bias hides from every query, as [batch, 1, 1, keys]."""
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, bias, scale=scale, enable_gqa=True)


@rule(attention)
def _attention(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float,
    unread: Tensor | None = None,
) -> Tensor:
    """The queries of all the heads of a group are the rows of one product."""
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    rows, parts = heads // groups * queries, symbolic.ceildiv(keys, KEYS_IN_PART)
    item, group, part, row, lane, column = position(6)
    key, head = part * KEYS_IN_PART + lane, group * (heads // groups) + row // queries

    def in_parts(x: Tensor) -> Tensor:
        shape: Shape = [batch, groups, parts, 1, KEYS_IN_PART, x.shape[3]]
        parted = x.pad(shape, [item, group, key, column], 0)
        if unread is None:
            return parted
        # An unread key takes the padding beside it, and so its load is masked.
        marks = unread.expand([batch, 1, 1, keys])
        marks = marks.pad([batch, 1, parts, 1, KEYS_IN_PART, 1], [item, 0, 0, key], True)
        both = parted.unsqueeze(6).pad([*shape, 2], position(7), 0)
        index = [*position(6), symbolic.symbol("i0")]
        return both.gather(shape, index, [(marks.to(torch.int32), 2)], "clamp")

    scores = contract(q.reshape([batch, groups, 1, rows, 1, width]), in_parts(k), [5]) * scale
    bias = (g.tensor(0, q.dtype) if bias is None else bias).expand([batch, heads, queries, keys])
    scores += bias.pad(scores.shape, [item, head, row % queries, key], -inf).widen()
    top = scores.reduce("max", [4])
    weights = _below(scores, top)
    results = contract(weights.to(v.dtype), in_parts(v), [4])

    top = top.expand(results.shape)
    share = _below(top, g.reduce("max", [top], [2])[0])
    total, joined = (g.reduce("sum", [share * x], [2])[0] for x in (weights.sum([4]), results))
    joined = total.eq(0).where(0, joined / total)
    return joined.reshape([batch, heads, queries, v.shape[3]])


def _below(x: Tensor, top: Tensor) -> Tensor:
    """`exp(x - top)`, or 0 in a row that keeps nothing."""
    return (x - top.eq(-inf).where(0, top)).apply("exp")
