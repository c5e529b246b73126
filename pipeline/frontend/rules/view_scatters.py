"""Ops that replace a view of a tensor, and the gradients of views, which replace one of zeros.

The result is a `pad` of the new part filled with the old tensor, which fuses. Where the old tensor
is in memory and may be overwritten, only the new part is written.
"""

from dataclasses import replace
from typing import Any

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.positions import coordinate, replaced
from pipeline.frontend.building.tensor import Operand, Shape, Tensor
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.fx.strides import has_distinct_elements
from pipeline.frontend.rules.views import from_front, slice_start
from pipeline.symbolic import Expr, ExprLike

LONGEST_PAD_CHAIN = 4  # each element of a chain computes every link, so longer ones go to memory


def sliced(x: Placed, dim: int, start: Expr, length: Expr, step: ExprLike = 1) -> Placed:
    """A slice of the memory of `x`."""
    stride = x.layout.strides[dim]
    shape, strides = replaced(x.shape, dim, length), replaced(x.layout.strides, dim, stride * step)
    return x.strided(replace(x.layout, shape=tuple(shape), strides=tuple(strides)), start * stride)


def overwrites(g: Builder, base: Placed) -> bool:
    """Whether writing a part of `base` is allowed, and cheaper than computing all of the result."""
    if not g.in_place or not base.has_layout(g.out):
        return False
    if base.storage.buffer is not None:
        return True
    value: Any = base.storage.computed
    for _ in range(LONGEST_PAD_CHAIN):
        if value is None or value.owner.name != "graph.pad":
            return False
        value = value.owner.operands[1]
    return True


def _refuse_overlap(g: Builder) -> None:
    """The result keeps the old tensor's strides, so one write may change several elements."""
    if not has_distinct_elements(g.out.shape, g.out.strides, lambda n: g.bounds.hint(n) >= 0):
        raise UnsupportedError("a result that overlaps itself")


def _over_slice(source: Tensor, fill: Operand, dim: int, start: Expr, step: ExprLike = 1) -> Tensor:
    g, at = source.g, position(source.ndim)
    shape, along = g.out.shape, at[dim] - start
    _refuse_overlap(g)
    if source.shape == shape:
        return source
    padded = source.pad(shape, replaced(at, dim, along // step), fill)
    return padded if step == 1 else coordinate(g, shape, along % step).eq(0).where(padded, fill)


@rule(aten.slice_scatter)
def slice_scatter(
    g: Builder,
    base: Placed,
    source: Tensor,
    dim: int = 0,
    start: ExprLike | None = None,
    end: ExprLike | None = None,
    step: ExprLike = 1,
) -> Tensor:
    dim, source = base.dim(dim), source.to(base.dtype)
    first = slice_start(g, start, base.shape[dim])
    if not overwrites(g, base):
        return _over_slice(source, base, dim, first, step)
    result = g.writable(base)
    if source.numel != 0:
        g.write(sliced(result, dim, first, source.shape[dim], step), source)
    return result


@rule(aten.select_scatter)
def select_scatter(g: Builder, base: Placed, source: Placed, dim: int, index: ExprLike) -> Tensor:
    dim, start = base.dim(dim), from_front(g, index, base.shape[dim])
    if not overwrites(g, base):
        return _over_slice(source.to(base.dtype).unsqueeze(dim), base, dim, start)
    shape, strides = (tuple(replaced(sizes, dim)) for sizes in (base.shape, base.layout.strides))
    layout = replace(base.layout, shape=shape, strides=strides)
    g.write(base.strided(layout, start * base.layout.strides[dim]), source)
    return g.writable(base)


@rule(aten.slice_backward)
def slice_backward(
    g: Builder, grad: Tensor, shape: Shape, dim: int, start: ExprLike, end: ExprLike, step: ExprLike
) -> Tensor:
    return _over_slice(grad, 0, grad.dim(dim), slice_start(g, start, g.out.shape[dim]), step)


@rule(aten.select_backward)
def select_backward(g: Builder, grad: Tensor, shape: Shape, dim: int, index: ExprLike) -> Tensor:
    start = from_front(g, index, g.out.shape[dim])
    return _over_slice(grad.unsqueeze(dim), 0, dim % len(shape), start)


def _over_diagonal(source: Tensor, fill: Operand, offset: int, dim1: int, dim2: int) -> Tensor:
    g, at = source.g, position(source.ndim + 1)
    row, column = at[dim1], at[dim2]
    _refuse_overlap(g)
    index = [*(d for d in at if d not in (row, column)), row if offset >= 0 else column]
    on_diagonal = coordinate(g, g.out.shape, column - row).eq(offset)
    return on_diagonal.where(source.pad(g.out.shape, index, 0), fill)


@rule(aten.diagonal_scatter)
def diagonal_scatter(
    g: Builder, base: Placed, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    if source.numel == 0 or not overwrites(g, base):
        return _over_diagonal(source.to(base.dtype), base, offset, dim1, dim2)
    down, across = base.layout.strides[dim1], base.layout.strides[dim2]
    others = [s for dim, s in enumerate(base.layout.strides) if dim not in base.dims([dim1, dim2])]
    layout = replace(base.layout, shape=source.shape, strides=(*others, down + across))
    g.write(base.strided(layout, offset * across if offset >= 0 else -offset * down), source)
    return g.writable(base)


@rule(aten.diagonal_backward)
def diagonal_backward(
    g: Builder, grad: Tensor, shape: Shape, offset: int, dim1: int, dim2: int
) -> Tensor:
    return _over_diagonal(grad, 0, offset, dim1, dim2)


@rule(aten.diag_embed)
def diag_embed(g: Builder, x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return _over_diagonal(x, 0, offset, dim1, dim2)


@rule(aten.as_strided_scatter)
def as_strided_scatter(
    g: Builder,
    base: Placed,
    source: Tensor,
    shape: Shape,
    strides: Shape,
    storage_offset: ExprLike | None = None,
) -> Tensor:
    # The view addresses the whole storage, which is known only if `base` fills it.
    fake = g.node.args[0].meta["val"]
    if g.symbols.expr(fake.untyped_storage().nbytes()) != base.numel * base.dtype.itemsize:
        raise UnsupportedError("a strided view of a tensor that does not fill its storage")
    if not base.has_layout(g.out):
        raise UnsupportedError("a strided view of a tensor that overlaps itself")
    layout = replace(g.out, shape=source.shape, strides=tuple(map(symbolic.expr, strides)))
    if not has_distinct_elements(layout.shape, layout.strides, g.bounds.nonnegative):
        raise UnsupportedError("a write to a view that may overlap itself")
    result = g.writable(base)
    if source.numel != 0:
        g.write(result.strided(layout, storage_offset or 0), source)
    return result


@rule(aten.unfold_backward)
def unfold_backward(
    g: Builder, grad: Tensor, shape: Shape, dim: int, size: int, step: int
) -> Tensor:
    if not shape:
        return grad.sum(None).reshape([])
    *at, back = position(len(shape) + 1)  # `back` counts the windows that cover an element
    dim %= len(shape)
    index = [*replaced(at, dim, at[dim] // step - back), at[dim] % step + back * step]
    return grad.pad([*shape, symbolic.ceildiv(size, step)], index, 0).sum(-1).squeeze(-1)
