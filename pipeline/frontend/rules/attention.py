"""The steps of fused attention. Each is a plain function, followed by its rule.

`rewrites/attention` puts them into a graph. The ops that change the scores stay as they are. A
softmax is taken apart: its `exponentials` meet the values, and only that product is divided.
"""

from math import e, log2
from typing import Any

import torch

from pipeline import cost
from pipeline.dialects.graph import position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import rule
from pipeline.frontend.rules.products import contract, mm

_LOWEST = torch.finfo(torch.float32).min
_MOST_EXPONENT = 70


def scores(a: Any, b: Any) -> torch.Tensor:
    return a.float() @ b.float()


@rule(scores)
def _scores(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    op = "scores" if g.bounds.less(a.shape[-1], cost.LONGEST_HELD_AXIS + 1) else "contract"
    return contract(a.unsqueeze(-1), b.unsqueeze(-3), [a.ndim - 1], op=op).squeeze(-2)


def weighted(weights: Any, values: Any) -> torch.Tensor:
    return weights.to(values.dtype).float() @ values.float()


@rule(weighted)
def _weighted(g: Builder, weights: Tensor, values: Tensor) -> Tensor:
    return mm(g, weights.to(values.dtype), values)


def shift(x: Any) -> torch.Tensor:
    """The maximum of each row. It is finite where nothing is kept, so the weights there are 0."""
    return x.float().amax(-1, keepdim=True).clamp(min=_LOWEST)


@rule(shift)
def _shift(g: Builder, x: Tensor) -> Tensor:
    return g.reduce("max", [x.widen()], [x.ndim - 1])[0].maximum(_LOWEST)


def exponentials(x: Any, shift: Any, is_fast: bool) -> torch.Tensor:
    return (x.float() - shift).exp()


@rule(exponentials)
def _exponentials(g: Builder, x: Tensor, shift: Tensor, is_fast: bool) -> Tensor:
    below = x.widen() - shift
    return (below * log2(e)).apply("fast_exp2") if is_fast else below.apply("exp")


def sink_terms(logits: Any, shift: Any) -> torch.Tensor:
    """Their exponentials. One that outweighs all the scores of its row stays finite."""
    return (logits.float() - shift).clamp(max=_MOST_EXPONENT).exp()


@rule(sink_terms)
def _sink_terms(g: Builder, logits: Tensor, shift: Tensor) -> Tensor:
    return (logits.widen() - shift).minimum(_MOST_EXPONENT).apply("exp")


def inverse_total(weights: Any, is_safe: bool, others: Any) -> torch.Tensor:
    """If it `is_safe`, a row with nothing kept gets 0, and else infinity, which makes it NaN."""
    total = weights.sum(-1, keepdim=True) + (0 if others is None else others.sum(-1, keepdim=True))
    return torch.where((total == 0) & (is_safe or not weights.size(-1)), 0, 1 / total)


@rule(inverse_total)
def _inverse_total(g: Builder, weights: Tensor, is_safe: bool, others: Tensor | None) -> Tensor:
    total, keys = g.reduce("sum", [weights], [weights.ndim - 1])[0], weights.shape[-1]
    total = total if others is None else total + others.sum(-1)
    if not is_safe and g.bounds.less(0, keys):
        return 1 / total
    return (total if is_safe else g.tensor(keys, total.dtype)).eq(0).where(0, 1 / total)


def scale_rows(x: Any, factors: Any, dtype: torch.dtype) -> torch.Tensor:
    return (x * factors.reshape(*x.shape[:-1], 1)).to(dtype)


@rule(scale_rows)
def _scale_rows(g: Builder, x: Tensor, factors: Tensor, _: torch.dtype) -> Tensor:
    return x * factors.reshape([*x.shape[:-1], 1])


def row_sums(a: Any, b: Any) -> torch.Tensor:
    return (a.float() * b).sum(-1, keepdim=True)


@rule(row_sums)
def _row_sums(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return (a.widen() * b.widen()).sum(-1)


def softmax_slopes(grad: Any, weights: Any, mean: Any) -> torch.Tensor:
    """The gradient of a softmax. `mean` has the sum of `grad * weights` for each row."""
    return (weights * (grad - mean.reshape(*grad.shape[:-1], 1))).to(grad.dtype)


@rule(softmax_slopes)
def _softmax_slopes(g: Builder, grad: Tensor, weights: Tensor, mean: Tensor) -> Tensor:
    return weights.widen() * (grad.widen() - mean.reshape([*grad.shape[:-1], 1]))


def stored(x: Any) -> torch.Tensor:
    """For an op that would read scores in no order that a tile of a product has."""
    return x.clone()


@rule(stored)
def _stored(g: Builder, x: Tensor) -> Tensor:
    g.write(memory := g.allocate(g.out), x)
    return memory


def for_heads(x: Any, queries: Any) -> torch.Tensor:
    """Keys or values, with a head and a batch entry for each of the queries'."""
    heads = x.repeat_interleave(queries.size(1) // x.size(1), 1)
    return heads.expand(*queries.shape[:2], -1, -1)


@rule(for_heads)
def _for_heads(g: Builder, x: Tensor, queries: Tensor) -> Tensor:
    item, head, *rest = position(4)
    each = queries.shape[1] // x.shape[1]
    return x.view(g.out.shape, [0 if x.shape[0] == 1 else item, head // each, *rest])


def of_heads(grad: Any, x: Any) -> torch.Tensor:
    """The gradient of `for_heads`."""
    return grad.unflatten(1, (x.size(1), -1)).sum(2).sum_to_size(x.shape).to(x.dtype)


@rule(of_heads)
def _of_heads(g: Builder, grad: Tensor, x: Tensor) -> Tensor:
    each, (item, group, member, *rest) = grad.shape[1] // x.shape[1], position(5)
    shape = [grad.shape[0], x.shape[1], each, *grad.shape[2:]]
    members = grad.view(shape, [item, group * each + member, *rest])
    return members.sum([0, 2] if x.shape[0] == 1 else [2]).squeeze(2)
