"""Ops that rearrange elements by position alone: joins, flips, repeats and triangles."""

from collections.abc import Sequence
from typing import Any

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.positions import coordinate, replaced
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import aten, prims, rule
from pipeline.frontend.rules.view_scatters import sliced
from pipeline.frontend.rules.views import from_front
from pipeline.symbolic import ExprLike

MOST_FUSED_PIECES = 16  # a kernel that reads a `graph.cat` holds the code of every piece
MOST_SWAPS = 64  # of `lu_unpack`, which holds the code of each


@rule(aten.narrow_copy)
def narrow_copy(g: Builder, x: Tensor, dim: int, start: ExprLike, length: ExprLike) -> Tensor:
    return x.narrow(dim, from_front(g, start, x.shape[dim]), length)


@rule(aten.cat.default, prims.cat)
def cat(g: Builder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape = g.out.shape
    dim %= len(shape)
    # Sizes that depend on data may be equal under different names, so all take the result's.
    pieces = [
        x.to(g.out.dtype).view(replaced(shape, dim, x.shape[dim]), position(x.ndim))
        for x in tensors
        if x.numel != 0
    ]
    # No kernel could both scan and join, so the result of a scan is written into its place.
    is_apart = len(pieces) <= MOST_FUSED_PIECES and any(x.follows_scan() for x in tensors)
    count = 1 if is_apart else MOST_FUSED_PIECES
    if len(pieces) <= count:
        return g.cat(pieces, dim)
    result, start = g.allocate(g.out), symbolic.expr(0)
    for first in range(0, len(pieces), count):
        group = g.cat(pieces[first : first + count], dim)
        g.write(sliced(result, dim, start, group.shape[dim]), group)
        start += group.shape[dim]
    return result


@rule(aten.stack.default)
def stack(g: Builder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat(g, [x.unsqueeze(dim) for x in tensors], dim)


@rule(aten.flip, prims.rev)
def flip(g: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    at = position(x.ndim)
    for dim in x.dims(dims):
        at[dim] = x.shape[dim] - 1 - at[dim]
    return x.view(x.shape, at)


@rule(aten.roll)
def roll(g: Builder, x: Tensor, shifts: Sequence[ExprLike], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(g, x.reshape([x.numel]), shifts, [0]).reshape(x.shape)
    at = position(x.ndim)
    for shift, dim in zip(shifts, dims):
        size = x.shape[dim]
        at[dim] = (at[dim] + symbolic.expr(-shift) % size) % size
    return x.view(x.shape, at)


@rule(aten.repeat)
def repeat(g: Builder, x: Tensor, repeats: Any) -> Tensor:
    shape = g.out.shape
    kept = list(zip(position(len(shape)), shape))[len(shape) - x.ndim :]
    index = [at if size == full else at % size for (at, full), size in zip(kept, x.shape)]
    return x.view(shape, index)


def _diagonal_number(x: Tensor) -> Tensor:
    row, column = position(2)
    return coordinate(x.g, x.shape[-2:], column - row)


@rule(aten.tril)
def tril(g: Builder, x: Tensor, diagonal: ExprLike = 0) -> Tensor:
    return (_diagonal_number(x) <= diagonal).where(x, 0)


@rule(aten.triu)
def triu(g: Builder, x: Tensor, diagonal: ExprLike = 0) -> Tensor:
    return (_diagonal_number(x) >= diagonal).where(x, 0)


@rule(aten.lu_unpack.default)
def lu_unpack(g: Builder, factors: Tensor, pivots: Tensor, *wanted: bool) -> list[Tensor]:
    """Each column of the permutation follows its row back through the swaps."""
    (*batch, rows, _), swaps = factors.shape, pivots.shape[-1].constant
    if swaps is None or swaps > MOST_SWAPS or not factors.dtype.is_floating_point:
        raise UnsupportedError(f"integers, or what may be more than {MOST_SWAPS} pivots")
    if list(pivots.shape) != [*batch, g.bounds.simplify(symbolic.minimum(*factors.shape[-2:]))]:
        raise UnsupportedError("pivots that do not match the factors")
    if 0 not in g.out[0].shape:  # the permutation is wanted
        g.require((pivots >= 1) & (pivots <= rows), "a pivot out of range")
    down, across = position(2)
    row = g.iota([1, rows], across)
    for step in reversed(range(swaps)):
        other = pivots.narrow(-1, step, 1).unsqueeze(-1).to(row.dtype) - 1
        row = row.eq(step).where(other, row.eq(other).where(step, row))
    lower, upper = factors.narrow(-1, 0, swaps), factors.narrow(-2, 0, swaps)
    lower = _diagonal_number(lower).eq(0).where(1, tril(g, lower))
    return [row.eq(g.iota([rows, 1], down)), lower, triu(g, upper)]


@rule(aten.pixel_shuffle)
def pixel_shuffle(g: Builder, x: Tensor, factor: int) -> Tensor:
    *batch, channel, row, column = position(x.ndim)
    channel = (channel * factor + row % factor) * factor + column % factor
    return x.view(g.out.shape, [*batch, channel, row // factor, column // factor])


@rule(aten.pixel_unshuffle)
def pixel_unshuffle(g: Builder, x: Tensor, factor: int) -> Tensor:
    *batch, channel, row, column = position(x.ndim)
    row, column = row * factor + channel // factor % factor, column * factor + channel % factor
    return x.view(g.out.shape, [*batch, channel // factor**2, row, column])
