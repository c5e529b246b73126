"""Ops that count: histograms, the places of elements, and the k-th smallest of a short row."""

from functools import partial
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import INF, known
from pipeline.frontend.building.positions import by_element, by_slice
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.gathers import bisect
from pipeline.frontend.rules.reductions import shaped
from pipeline.frontend.rules.scans import running
from pipeline.frontend.rules.scatters import accumulated
from pipeline.symbolic import ExprLike

MOST_COMPARED_BINS = 256  # atomics on so few counters would wait for each other
LONGEST_RANKED_ROW = 64  # each element is compared with all others


@rule(aten.histc.default)
def histc(g: Builder, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if x.dtype in (torch.bool, torch.float16, torch.bfloat16):
        raise UnsupportedError(f"{x.dtype}, for which eager has no kernel on a GPU")
    if not abs(known(low)) + abs(known(high)) < INF:
        raise UnsupportedError("a range that is not finite")
    if x.numel == 0:
        return g.tensor(0, x.dtype)
    x = x.reshape([x.numel]).to(x.dtype if x.dtype.is_floating_point else torch.int64)
    least, most = g.tensor(low, x.dtype), g.tensor(high, x.dtype)
    if low == high or (not x.dtype.is_floating_point and int(low) == int(high)):
        least, most = x.reduce("min", 0), x.reduce("max", 0)
        if x.dtype.is_floating_point:
            g.require((least > -INF) & (most < INF), "a histogram whose range is not finite")
        margin = least.eq(most).to(x.dtype)
        least, most = least - margin, most + margin
    is_inside, counter = (x >= least) & (x <= most), _counter(x)
    found = is_inside.where((x - least) * bins / (most - least), -1).to(counter).minimum(bins - 1)
    if bins <= MOST_COMPARED_BINS:
        each = g.iota([bins, 1], position(2)[0]).to(counter)
        return found.eq(each).to(counter).sum(1).squeeze(1)
    none = g.full([bins], 0, counter)
    picked = by_slice(none.shape, 0, found, "clamp")
    return accumulated(none, picked, g.tensor(1, counter), "sum", is_inside)


def _counter(x: Tensor) -> torch.dtype:
    return torch.int32 if x.g.bounds.less(x.numel, 2**31) else torch.int64


@rule(aten.nonzero_static.default)
def nonzero_static(g: Builder, x: Tensor, size: ExprLike, fill_value: int = -1) -> Tensor:
    if x.numel == 0:
        return g.tensor(fill_value, torch.int64)
    counts = running("sum", x.to(torch.bool).reshape([x.numel]).to(_counter(x)), 0)
    flat = bisect(counts, g.iota([size, 1], position(2)[0]), right=True)
    steps = zip(symbolic.dense_strides(x.shape), x.shape)
    places = g.cat([(flat / step).apply("rem", length) for step, length in steps], 1)
    return (flat < x.numel).where(places, fill_value)


def triangle(
    g: Builder, is_upper: bool, rows: ExprLike, columns: ExprLike, offset: int, count: ExprLike
) -> tuple[Tensor, Tensor]:
    """The rows and the columns of the `count` elements that `triu` or `tril` keeps."""
    (at,) = position(1)
    edge = g.iota([rows], at + offset + (not is_upper)).maximum(0).minimum(columns)
    ends, number = running("sum", columns - edge if is_upper else edge, 0), g.iota([count], at)
    row = bisect(ends, number, right=True)
    last = g.tensor(symbolic.expr(columns), torch.int64) if is_upper else edge
    return row, number + by_slice([symbolic.expr(rows)], 0, row, "clamp").of(last - ends)


def _triangle_indices(
    is_upper: bool, g: Builder, rows: int, columns: int, offset: int = 0, **settings: Any
) -> Tensor:
    both = triangle(g, is_upper, rows, columns, offset, g.out.shape[1])
    return g.cat([x.unsqueeze(0) for x in both], 0)


rule(aten.tril_indices.default)(partial(_triangle_indices, False))
rule(aten.triu_indices.default)(partial(_triangle_indices, True))


def _of_rank(x: Tensor, rank: Operand, dim: int) -> list[Tensor]:
    """The element at `rank` in sorted order, with NaN last, and where it first occurs."""
    if x.dtype == torch.bool or not x.g.bounds.less(0, x.shape[dim]):
        raise UnsupportedError("booleans or an empty row")
    if not x.g.bounds.less(x.shape[dim], LONGEST_RANKED_ROW + 1):
        raise UnsupportedError(f"a row that may have more than {LONGEST_RANKED_ROW} elements")
    own, other = x.unsqueeze(dim + 1), x.unsqueeze(dim)
    is_below = (other < own) | (own.ne(own) & other.eq(other))
    below = is_below.to(torch.int32).sum(dim + 1).squeeze(dim + 1)
    _, where = (below <= rank).where(below, -1).arg_reduce("argmax", dim)
    picked = by_element(x.shape, dim, where)
    return [x.gather(picked.shape, picked.index, picked.indices, "clamp"), where]


@rule(aten.kthvalue.default)
def kthvalue(g: Builder, x: Tensor, k: ExprLike, dim: int = -1, keepdim: bool = False) -> Any:
    x = x.reshape(x.shape or [1])
    if not (g.bounds.less(0, k) and g.bounds.less(k, x.shape[dim] + 1)):
        raise UnsupportedError("a k that may lie outside the row")
    return shaped(g, *_of_rank(x, k - 1, x.dim(dim)))


def _median(skips_nan: bool, g: Builder, x: Tensor, dim: int | None = None, *_: Any) -> Any:
    """The lower of two middle elements."""
    x = x.reshape([x.numel] if dim is None else x.shape or [1])
    along = x.dim(dim or 0)
    last, nans = x.shape[along] - 1, x.ne(x).to(torch.int32).sum(along)
    rank = (last - nans).maximum(0) >> 1 if skips_nan else (nans > 0).where(last, nans + last // 2)
    value, where = _of_rank(x, rank, along)
    return value.reshape([]) if dim is None else shaped(g, value, where)


rule(aten.median.default, aten.median.dim)(partial(_median, False))
rule(aten.nanmedian.default, aten.nanmedian.dim)(partial(_median, True))
