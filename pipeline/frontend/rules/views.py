"""Views of computed tensors. A view with no rule here, or of memory, is made from its strides.

The importer gives each result memory of its own, so a view's rule also serves its copying form.
"""

from typing import Any

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import aten, prims, rule
from pipeline.symbolic import Expr, ExprLike


def from_front(g: Builder, at: ExprLike, size: Expr) -> Expr:
    """A position that counts from the end if it is negative."""
    at = symbolic.expr(at)
    if g.bounds.nonnegative(at):
        return at
    if g.bounds.less(at, 0):
        return at + size
    return at + size * symbolic.minimum(symbolic.maximum(-at, 0), 1)


def slice_start(g: Builder, start: ExprLike | None, size: Expr) -> Expr:
    """Where a slice that is not empty begins."""
    return g.bounds.simplify(symbolic.maximum(from_front(g, start or 0, size), 0))


@rule(aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.unsqueeze)
@rule(aten.squeeze, aten.alias, aten.detach, aten.lift_fresh, prims.view_of, aten.detach_copy)
@rule(prims.squeeze, prims.collapse_view, prims.split_dim, aten._reshape_alias_copy)
@rule(aten.view_copy.default, aten.squeeze_copy, aten.unsqueeze_copy, aten.alias_copy)
def reshape(g: Builder, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(g.out.shape)


@rule(aten.view.dtype, aten.view_copy.dtype)
def view_dtype(g: Builder, x: Tensor, dtype: Any) -> Tensor:
    if dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError("a view that changes the width of elements")
    return x.bitcast(dtype)


@rule(aten.expand, aten.expand_copy)
def expand(g: Builder, x: Tensor, *_: Any, implicit: bool = False) -> Tensor:
    return x.expand(g.out.shape)


@rule(prims.broadcast_in_dim)
def broadcast_in_dim(g: Builder, x: Tensor, shape: Any, dims: list[int]) -> Tensor:
    at = position(len(shape))
    return x.view(g.out.shape, [0 if size == 1 else at[dim] for dim, size in zip(dims, x.shape)])


@rule(aten.permute, prims.transpose, aten.permute_copy)
def permute(g: Builder, x: Tensor, order: list[int]) -> Tensor:
    return x.permute(order)


@rule(aten.transpose.int, aten.t, aten.transpose_copy, aten.t_copy)
def transpose(g: Builder, x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    swapped = {x.dim(a): x.dim(b), x.dim(b): x.dim(a)}
    return x.permute([swapped.get(dim, dim) for dim in range(x.ndim)])


@rule(aten.slice.Tensor, aten.slice_copy)
def slice_(
    g: Builder, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    return x.narrow(dim, slice_start(g, start, x.shape[dim]), g.out.shape[dim], step)


@rule(aten.select.int, aten.select_copy)
def select(g: Builder, x: Tensor, dim: int, index: ExprLike) -> Tensor:
    return x.select(dim, from_front(g, index, x.shape[dim]))


@rule(aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
@rule(aten.split_copy, aten.split_with_sizes_copy)
def split(g: Builder, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    pieces, start = [], symbolic.expr(0)
    for piece in g.out:
        pieces.append(x.narrow(dim, start, piece.shape[dim]))
        start += piece.shape[dim]
    return pieces


@rule(aten.unbind.int, aten.unbind_copy)
def unbind(g: Builder, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, at) for at in range(len(g.out))]


@rule(aten.diagonal.default, aten.diagonal_copy)
def diagonal(g: Builder, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    *others, along = position(x.ndim - 1)
    moved = {x.dim(dim1): along + max(-offset, 0), x.dim(dim2): along + max(offset, 0)}
    index = [moved[dim] if dim in moved else others.pop(0) for dim in range(x.ndim)]
    return x.view(g.out.shape, index)


@rule(aten.unfold, aten.unfold_copy)
def unfold(g: Builder, x: Tensor, dim: int, size: ExprLike, step: ExprLike) -> Tensor:
    if x.ndim == 0:
        return x.expand(g.out.shape)
    *index, within = position(x.ndim + 1)
    index[dim] = index[dim] * step + within
    return x.view(g.out.shape, index)
