"""Distances between the rows of matrices. The differences of all pairs are never stored."""

from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import INF, known
from pipeline.frontend.building.positions import by_slice
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.arithmetic import power, sign
from pipeline.frontend.rules.counting import triangle
from pipeline.frontend.rules.reductions import norm


def _differences(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float64):
        raise UnsupportedError("operands that eager refuses")
    return a - b


def _distances(a: Tensor, b: Tensor, order: float) -> Tensor:
    gaps = _differences(a, b)
    if known(order) == 0 or gaps.shape[-1] == 0:  # unlike a norm, this count keeps a NaN
        return abs(gaps).apply("ceil").minimum(1).sum(-1).squeeze(-1)
    return norm(gaps, order, -1).squeeze(-1)


def _gradient(grad: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor) -> Tensor:
    """That of `a`, given the `distances` from each of its rows to each of `b`'s."""
    gaps = _differences(a.unsqueeze(-2), b.unsqueeze(-3))
    grad, distances = grad.unsqueeze(-1), distances.unsqueeze(-1)
    if order == 0:
        return a.g.tensor(0, a.dtype)
    if order == 1:
        terms = grad * sign(gaps)
    elif order == INF:
        terms = grad * abs(gaps).eq(distances).where(sign(gaps), 0)
    else:
        slopes = (
            gaps if order == 2 else gaps.eq(0).where(0, sign(gaps) * power(abs(gaps), order - 1))
        )
        terms = distances.eq(0).where(0, grad / power(distances, order - 1)) * slopes
    return terms.sum(-2).squeeze(-2)


@rule(aten._cdist_forward.default)
def cdist(g: Builder, a: Tensor, b: Tensor, order: float, mode: Any) -> Tensor:
    return _distances(a.unsqueeze(-2), b.unsqueeze(-3), order)


@rule(aten._cdist_backward.default)
def cdist_backward(
    g: Builder, grad: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor
) -> Tensor:
    return _gradient(grad, a, b, known(order), distances).expand(g.out.shape)


@rule(aten._pdist_forward.default)
def pdist(g: Builder, x: Tensor, order: float = 2.0) -> Tensor:
    pairs = triangle(g, True, x.shape[0], x.shape[0], 1, g.out.shape[0])
    a, b = (by_slice(x.shape, 0, rows, "clamp").of(x) for rows in pairs)
    return _distances(a, b, order)


@rule(aten._pdist_backward.default)
def pdist_backward(g: Builder, grad: Tensor, x: Tensor, order: float, distances: Tensor) -> Tensor:
    size, at = x.shape[0], position(2)
    low, high = symbolic.minimum(*at), symbolic.maximum(*at)
    pair = [low * (2 * size - low - 3) // 2 + high - 1]  # the diagonal's differences are 0
    is_pair = g.iota([size, size], at[0] - at[1]).ne(0)
    grad, distances = (is_pair.where(t.pad([size, size], pair, 0), 0) for t in (grad, distances))
    return _gradient(grad, x, x, known(order), distances)
