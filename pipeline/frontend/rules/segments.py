"""Reductions of runs of rows whose ends are data: `embedding_bag` and `segment_reduce`.

Runs of one known length are a plain reduction. Any others are combined by atomics.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.analysis.positions import Positions
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.positions import (
    FIRST_INDEX,
    Selection,
    by_element,
    by_slice,
    replaced,
    with_trailing,
)
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.gathers import bisect
from pipeline.frontend.rules.scans import running
from pipeline.frontend.rules.scatters import accumulated
from pipeline.symbolic import Expr, ExprLike

_SUM, _MEAN, _MAX = range(3)  # the modes of `embedding_bag`


@dataclass(frozen=True)
class Bags:
    """`count` runs that cover the rows of a matrix. The last one reaches the end, as on CUDA."""

    count: Expr
    of_row: Tensor  # the run of each row
    length: Expr | None  # of every run, if that is known

    @staticmethod
    def of(offsets: Tensor, count: Expr, rows: Expr) -> "Bags":
        g, (at,) = offsets.g, position(1)
        start = Positions(offsets.value.owner.parent, g.symbols.known).expr(offsets.value)
        length = rows.exact_quotient(count)
        if length is not None and (count == 1 or start == at * length):
            return Bags(count, g.iota([rows], at // length), length)
        starts = offsets.to(torch.int64).narrow(0, 0, count)
        ends = starts.pad([count], [at + 1], rows)
        g.require((starts >= 0) & (starts <= ends), "offsets that fall or pass the last index")
        return Bags(count, bisect(ends, g.iota([rows], at), right=True), None)

    def reduce(self, kind: str, x: Tensor, counted: Tensor) -> Tensor:
        """For each run, the combination of its rows that are `counted`."""
        neutral, shape = dtypes.identity(x.dtype, kind), [self.count, x.shape[1]]
        if self.length is None:
            picked = by_slice(shape, 0, self.of_row, "clamp")
            return accumulated(x.g.full(shape, neutral, x.dtype), picked, x, kind, counted)
        terms = counted.where(x, neutral).reshape([self.count, self.length, x.shape[1]])
        return terms.reduce(kind, 1).squeeze(1)


def _of_bag(x: Tensor, bags: Tensor) -> Tensor:
    """The row of `x` for each of `bags`."""
    return by_slice(x.shape, 0, bags, "clamp").of(x)


def _counted(indices: Tensor, padding: int) -> Tensor:
    column = with_trailing(indices, 1)
    return column.ne(padding) if padding >= 0 else column.g.full(column.shape, True, torch.bool)


def _require_elements(g: Builder, *sizes: Expr) -> None:
    if any(g.bounds.hint(size) == 0 for size in sizes):
        raise UnsupportedError("no indices, bags or features")


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    g: Builder,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> list[Tensor]:
    """The bags, and for the backward pass: each index's bag, their sizes, and the maxima's rows."""
    is_usual = (table.ndim, indices.ndim, offsets.ndim) == (2, 1, 1)
    if not is_usual or (weights is not None and weights.dtype != table.dtype):
        raise UnsupportedError("operands that eager refuses")
    _require_elements(g, indices.numel, *g.out[0].shape)
    bags, counted = Bags.of(offsets, g.out[0].shape[0], indices.numel), _counted(indices, padding)
    rows = by_slice(table.shape, 0, indices).of(table).widen()
    if weights is not None:
        rows *= with_trailing(weights, 1).widen()
    if bags.length is None or padding >= 0:
        sizes = bags.reduce("sum", counted.to(torch.int64), counted)
    else:
        sizes = g.tensor(bags.length, torch.int64).expand([bags.count, 1])
    result = bags.reduce("max" if mode == _MAX else "sum", rows, counted)
    winners = g.tensor(0, torch.int64)
    if mode == _MEAN:
        result /= sizes.maximum(1).to(result.dtype)
    elif mode == _MAX:
        if any(pick.args[1] == 3 and pick.users for pick in g.node.users):
            wins = counted & (rows.eq(_of_bag(result, bags.of_row)) | rows.ne(rows))
            first = bags.reduce("min", g.iota(rows.shape, position(2)[0]), wins)
            winner = indices.gather(first.shape, [FIRST_INDEX], [(first, indices.numel)], "clamp")
            winners = (sizes > 0).where(winner.to(torch.int64), -1)
        result = (sizes > 0).where(result, 0)
    return [result, bags.of_row, sizes.pad(g.out[2].shape, [position(1)[0], 0], 0), winners]


def _gradient_of_each(grad: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor) -> Tensor:
    """For each index, the gradient of its bag. On the CPU, the forward op may not give `bags`."""
    _require_elements(grad.g, indices.numel, *grad.shape)
    if bags.numel == 0:
        bags = Bags.of(offsets, grad.shape[0], indices.numel).of_row
    return _of_bag(grad, bags).widen()


@rule(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    g: Builder,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: ExprLike,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    zeros = g.full(g.out.shape, 0, dtypes.compute_type(grad.dtype))
    sizes = with_trailing(sizes.narrow(0, 0, grad.shape[0]), 1)
    if mode == _MAX:
        picked = by_element(zeros.shape, 0, winners.maximum(0))
        return accumulated(zeros, picked, grad, "sum", (sizes > 0).expand(grad.shape))
    shares = grad.widen() / sizes.maximum(1).to(zeros.dtype) if mode == _MEAN else grad
    terms = _gradient_of_each(shares, indices, offsets, bags)
    if weights is not None:
        terms *= with_trailing(weights, 1).widen()
    picked = by_slice(zeros.shape, 0, indices)
    total = accumulated(zeros, picked, terms, "sum", _counted(indices, padding))
    if not by_frequency:
        return total
    none = g.full([rows, 1], 0, torch.int64)
    uses = accumulated(none, by_slice(none.shape, 0, indices), g.tensor(1, torch.int64))
    return total / uses.maximum(1).to(total.dtype)


@rule(aten._embedding_bag_per_sample_weights_backward.default)
def weights_backward(
    g: Builder,
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    mode: int,
    padding: int = -1,
) -> Tensor:
    rows = by_slice(table.shape, 0, indices).of(table).widen()
    products = (_gradient_of_each(grad, indices, offsets, bags) * rows).sum(1)
    return _counted(indices, padding).where(products, 0).squeeze(1)


@rule(aten.segment_reduce.default)
def segment_reduce(
    g: Builder,
    x: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    indices: Any = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Operand | None = None,
) -> Tensor:
    kind, given = "sum" if reduce == "mean" else reduce, lengths if offsets is None else offsets
    axis, shape = x.dim(axis), g.out.shape
    is_usual = (
        given is not None and given.shape[:-1] == x.shape[:axis] and x.dtype.is_floating_point
    )
    if not is_usual or kind not in ("sum", "prod", "max", "min") or x.numel == 0:
        raise UnsupportedError("operands that are empty, or that eager refuses")
    assert given is not None
    count, size, given = shape[axis], x.shape[axis], given.to(torch.int64)
    if offsets is None:
        lengths, ends = given, running("sum", given, -1)
        if not unsafe:
            is_valid = (lengths >= 0) & ends.narrow(-1, count - 1, 1).eq(size)
            g.require(is_valid, "lengths that are negative or do not add up to the size")
    else:
        ends = given.narrow(-1, 1, count)
        lengths = ends - given.narrow(-1, 0, count)
    at, trailing = g.iota(x.shape[: axis + 1], position(axis + 1)[-1]), x.ndim - 1 - axis
    run = bisect(ends, at, right=True)
    is_inside = with_trailing((run < count) & (at >= (ends - lengths).narrow(-1, 0, 1)), trailing)
    index = replaced(position(x.ndim), axis, FIRST_INDEX)
    picked = Selection(x.shape, index, [(with_trailing(run, trailing), count)], "clamp")
    start = g.tensor(dtypes.identity(x.dtype, kind) if initial is None else initial, x.dtype)
    result: Tensor = accumulated(start.expand(shape), picked, x, kind, is_inside)
    if reduce != "mean":
        return result
    lengths = with_trailing(lengths, trailing)
    empty = math.nan if initial is None else result
    return (lengths > 0).where(result / lengths.to(result.dtype), empty)
