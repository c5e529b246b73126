"""Writes through index tensors. An index out of range is an error, as in eager."""

from dataclasses import replace
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building import positions
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import INF, known, require_fit
from pipeline.frontend.building.memory import Layout, Placed
from pipeline.frontend.building.positions import Indices, Selection, by_indices, by_slice, replaced
from pipeline.frontend.building.tensor import COMBINES, Operand, Shape, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.gathers import wrapped
from pipeline.frontend.rules.reductions import norm
from pipeline.frontend.rules.scans import running
from pipeline.frontend.rules.view_scatters import overwrites
from pipeline.symbolic import ExprLike

_KINDS = {None: "set", "add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def _refuse_if_unordered(picked: Selection, values: Tensor, kind: str) -> None:
    """Under deterministic algorithms, leaves to PyTorch what depends on the order of threads."""
    if not torch.are_deterministic_algorithms_enabled():
        return
    if all(index.numel == 1 for index, _ in picked.indices):
        return
    rounds = values.dtype.is_floating_point and kind in ("sum", "prod")
    if rounds or (kind == "set" and values.numel != 1):
        raise UnsupportedError("a scatter whose result depends on order, in deterministic mode")


def _scatter(target: Placed, picked: Selection, values: Tensor, kind: str, mask: Operand) -> Placed:
    values = values.expand(picked.shape)
    target.g.scatter(target, values, picked.index, picked.indices, kind, picked.policy, mask)
    return target


def accumulated(
    start: Tensor, picked: Selection, values: Tensor, kind: str = "sum", mask: Operand = True
) -> Placed:
    """`start` combined with `values` by atomics, in new memory of a type that they take."""
    g, start = start.g, start.accumulator()
    _refuse_if_unordered(picked, values, kind)
    out = g.first_out
    strides = out.strides if start.shape == out.shape else symbolic.dense_strides(start.shape)
    target = g.allocate(Layout(start.shape, strides, start.dtype, out.device))
    g.write(target, start)
    return _scatter(target, picked, values, kind, mask)


def _combine(
    base: Tensor, picked: Selection, values: Operand, kind: str, mask: Operand = True
) -> Tensor:
    g, values = base.g, base.g.tensor(values, base.dtype)
    if 0 in picked.shape:
        return base
    if kind != "set" and base.dtype not in (torch.float32, torch.float64, torch.int32, torch.int64):
        return accumulated(base, picked, values, kind, mask)
    _refuse_if_unordered(picked, values, kind)
    g.indexing(picked.index, picked.indices, picked.policy)  # may refuse, before memory changes
    return _scatter(g.writable(base), picked, values, kind, mask)


def _reduce(
    base: Tensor, picked: Selection, values: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    g, mean = base.g, reduce == "mean"
    kind = "sum" if mean else _KINDS.get(reduce, reduce)
    if 0 in picked.shape or (include_self and not mean):
        return _combine(base, picked, values, kind)
    neutral = dtypes.identity(base.dtype, kind)
    start = base if include_self else g.full(base.shape, neutral, base.dtype)
    result: Tensor = accumulated(start, picked, values, kind)
    one = g.tensor(1, torch.int64)
    count = accumulated(g.full(base.shape, include_self, torch.int64), picked, one)
    if mean and base.dtype.is_floating_point:
        result /= count.to(result.dtype)
    elif mean:
        total = result.to(base.dtype).to(torch.int64)
        result = total / count - (total.apply("rem", count) < 0).to(torch.int64)
    return (count > 0).where(result.to(base.dtype), base)


def _corner(source: Operand, shape: Shape) -> Operand:
    """The part of `source` that an index of `shape` covers."""
    if not isinstance(source, Tensor) or source.ndim == 0:
        return source
    return source.view(shape, position(source.ndim) if shape else [0])


def _pointwise(base: Tensor, values: Operand, kind: str) -> Tensor:
    values = base.g.tensor(values, base.dtype)
    if kind == "set":
        return values
    return base.accumulator().apply(COMBINES[kind], values.accumulator()).to(base.dtype)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    g: Builder, base: Placed, dim: int, index: Tensor, source: Operand, reduce: str | None = None
) -> Tensor:
    if index.numel == 0:
        return base
    picked, kind = positions.by_element(base.shape, dim, index), _KINDS[reduce]
    values = _corner(source, picked.shape)
    one_a_row = base.ndim and list(index.shape) == base.reduced_shape(base.dims(dim))
    if one_a_row and not overwrites(g, base):
        along = positions.coordinate(g, base.shape, position(base.ndim)[dim])
        is_hit = along.eq(positions.checked(index, base.shape[dim]))
        return is_hit.where(_pointwise(base, values, kind), base)
    return _combine(base, picked, values, kind)


@rule(aten.scatter_add.default)
def scatter_add(g: Builder, base: Placed, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(g, base, dim, index, source, "add")


@rule(aten.scatter_reduce)
def scatter_reduce(
    g: Builder, base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool
) -> Tensor:
    if index.numel == 0:
        return base
    picked = positions.by_element(base.shape, dim, index)
    values = g.tensor(_corner(source, picked.shape), base.dtype)
    return _reduce(base, picked, values, reduce, **options)


def _put_where(base: Tensor, dim: int, mask: Tensor, values: Tensor, kind: str) -> Tensor:
    """`base[:, mask] = values`, where `mask` starts at `dim`."""
    g, mask, trailing = base.g, mask.to(torch.bool), base.ndim - dim - mask.ndim
    rank = dim + 1 + trailing  # of `base[:, mask]`
    values = values.reshape([*[1] * (rank - values.ndim), *values.shape[-rank:]])
    if values.dtype != base.dtype and values.numel != 1:
        raise UnsupportedError("values of another dtype, which eager refuses")
    rows, spread = values.shape[dim], replaced(values.shape, dim, *mask.shape)
    if rows == 1:
        values = values.reshape(replaced(values.shape, dim, *[1] * mask.ndim))
    else:
        hits = running("sum", mask.reshape([mask.numel]).to(torch.int64), 0)
        count = g.tensor(rows, torch.int64)
        is_last = g.iota(hits.shape, position(1)[0]).eq(mask.numel - 1)
        g.require(
            ~is_last | hits.eq(count) | count.eq(1), "values that do not match a mask's count"
        )
        if not g.bounds.less(0, rows):  # a gather needs something to load
            rows = symbolic.maximum(rows, 1)
            values = values.pad(replaced(values.shape, dim, rows), position(rank), 0)
        at = position(base.ndim)
        row = positions.with_trailing((hits - 1).reshape(mask.shape), trailing)
        index = [*at[:dim], positions.FIRST_INDEX, *at[dim + mask.ndim :]]
        values = values.gather(spread, index, [(row, rows)], "clamp")
    return positions.with_trailing(mask, trailing).where(_pointwise(base, values, kind), base)


@rule(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    g: Builder, base: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    kind = "sum" if accumulate else "set"
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and positions.is_mask(given[0][1]):
        return _put_where(base, *given[0], values, kind)
    picked = by_indices(base.shape, indices)
    if values.ndim > len(picked.shape):
        values = values.squeeze(range(values.ndim - len(picked.shape)))
    return _combine(base, picked, values, kind)


@rule(aten._unsafe_masked_index_put_accumulate)
def masked_index_put(
    g: Builder, base: Tensor, mask: Tensor, indices: Indices, values: Tensor
) -> Tensor:
    picked = by_indices(base.shape, wrapped(base, indices), "clamp")
    return _combine(base, picked, values, "sum", mask)


@rule(aten.put)
def put(
    g: Builder, base: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> Tensor:
    picked = positions.by_flat_index(base.shape, index)
    return _combine(base, picked, source.reshape(index.shape), "sum" if accumulate else "set")


@rule(aten.index_add.default)
def index_add(
    g: Builder, base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Operand = 1
) -> Tensor:
    picked = by_slice(base.shape, dim, index)
    if alpha != 1:
        source = source.accumulator() * g.tensor(alpha, base.dtype).accumulator()
    return _combine(base, picked, source, "sum")


@rule(aten.index_copy.default)
def index_copy(g: Builder, base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _combine(base, by_slice(base.shape, dim, index), source, "set")


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(g: Builder, base: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    require_fit(g, value)
    return _combine(base, by_slice(base.shape, dim, index, "wrap"), value, "set")


@rule(aten.index_reduce)
def index_reduce(
    g: Builder, base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool
) -> Tensor:
    return _reduce(base, by_slice(base.shape, dim, index), source, reduce, **options)


@rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(g: Builder, x: Tensor, indices: Tensor, size: Shape, *window: Any) -> Tensor:
    shape, planes = g.out.shape, x.ndim - len(size)
    place = positions.by_flat_index(shape[planes:], indices)
    picked = replace(place, index=[*position(planes), *place.index], policy="check")
    return _combine(g.full(shape, 0, x.dtype), picked, x, "set")


@rule(aten.embedding_renorm.default)
def embedding_renorm(g: Builder, table: Tensor, index: Tensor, most: float, order: float) -> Tensor:
    if table.ndim != 2 or not table.dtype.is_floating_point or not 0 < known(order) < INF:
        raise UnsupportedError("a table or a norm of an unusual kind")
    if index.numel == 0:
        return table
    picked = by_slice(table.shape, 0, index, "wrap")
    rows = picked.of(table).widen()
    length, limit = norm(rows, order, [1]), g.tensor(most, rows.dtype)
    factor = (length > limit).where(limit / (length + 1e-7), 1).to(table.dtype)
    return _combine(table, picked, rows * factor.widen(), "set")


@rule(aten.embedding_dense_backward)
def embedding_backward(
    g: Builder, grad: Tensor, index: Tensor, rows: ExprLike, padding: ExprLike, by_frequency: bool
) -> Tensor:
    zeros = g.full(g.out.shape, 0, dtypes.compute_type(grad.dtype))
    if index.numel == 0:
        return zeros
    counted = True if padding == -1 else positions.with_trailing(index, 1).ne(padding)
    total = accumulated(zeros, by_indices(zeros.shape, [index], "check"), grad, "sum", counted)
    if not by_frequency:
        return total
    none = g.full([rows, 1], 0, torch.int64)
    uses = accumulated(none, by_indices(none.shape, [index], "check"), g.tensor(1, torch.int64))
    return total / uses.maximum(1).to(total.dtype)


def _hits(mask: Tensor, shape: Shape, source_shape: Shape) -> Selection:
    """For each element where `mask` holds, the next element of a source, in row-major order."""
    flat = mask.expand(shape).reshape([symbolic.product(shape)]).to(torch.int64)
    rank = mask.where((running("sum", flat, 0) - 1).reshape(shape), 0)
    picked = positions.by_flat_index(list(map(symbolic.expr, source_shape)), rank)
    return replace(picked, policy="check")


@rule(aten.masked_scatter)
def masked_scatter(g: Builder, base: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if not g.bounds.less(0, source.numel):
        raise UnsupportedError("a source that may be empty")
    return mask.where(_hits(mask, g.out.shape, source.shape).of(source), base)


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(g: Builder, grad: Tensor, mask: Tensor, shape: Shape) -> Tensor:
    picked = _hits(mask, grad.shape, shape)
    return _scatter(g.writable(g.full(shape, 0, grad.dtype)), picked, grad, "set", mask)
