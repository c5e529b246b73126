"""Positions as tensors, and the index maps that several families of rules share."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Limited, Shape, Tensor
from pipeline.symbolic import Expr, ExprLike

Indices = Sequence[Tensor | None]  # as in `x[i, :, j]`, with None for a colon
FIRST_INDEX = symbolic.symbol("i0")


def replaced(items: Sequence[ExprLike], dim: int, *new: ExprLike) -> list[Expr]:
    """A shape or an index with `new` in the place of entry `dim`, which counts from the front."""
    return [symbolic.expr(item) for item in (*items[:dim], *new, *items[dim + 1 :])]


def coordinate(g: Builder, shape: Shape, index: ExprLike) -> Tensor:
    """`g.iota(shape, index)`, with size 1 along the dimensions that `index` does not name."""
    index = g.bounds.simplify(symbolic.expr(index))
    if index.constant is not None:
        return g.tensor(index, torch.int64)
    named = [str(at) in index.symbols for at in position(len(shape))]
    return g.iota([size if varies else 1 for size, varies in zip(shape, named)], index)


def with_trailing(x: Tensor, count: int) -> Tensor:
    """`x` with `count` more dimensions of size 1 at the end."""
    return x.view([*x.shape, *[1] * count], position(x.ndim))


def checked(index: Tensor, limit: Expr) -> Tensor:
    """`index`, asserted to lie in `[0, limit)`, for a rule that compares and does not load."""
    numbers = index.g.iota([limit], position(1)[0])
    return numbers.gather(index.shape, [FIRST_INDEX], [(index, limit)])


@dataclass(frozen=True)
class Selection:
    """Elements of a tensor, picked by index tensors: what gathers read and scatters write."""

    shape: Sequence[Expr]
    index: Sequence[ExprLike]
    indices: Limited
    policy: str

    def of(self, x: Tensor) -> Tensor:
        return x.gather(self.shape, self.index, self.indices, self.policy)


def by_element(shape: Sequence[Expr], dim: int, index: Tensor) -> Selection:
    """As `gather` and `scatter` pick. A 0-d tensor counts as a vector of one element."""
    if not shape:
        return Selection(index.shape, [], [(index, 1)], "check")
    dim, picked = dim % len(shape), index.shape or (symbolic.expr(1),)
    at = replaced(position(len(shape)), dim, FIRST_INDEX)
    return Selection(picked, at, [(index, shape[dim])], "check")


def by_slice(shape: Sequence[Expr], dim: int, index: Tensor, policy: str = "check") -> Selection:
    """As `index_select` and `index_add` pick."""
    index = index.reshape([index.numel])
    if not shape:
        return Selection(index.shape, [], [(index, 1)], policy)
    return by_indices(shape, [*[None] * (dim % len(shape)), index], policy)


def by_flat_index(shape: Sequence[Expr], index: Tensor) -> Selection:
    """As `take` and `put` pick."""
    at = symbolic.unflatten(FIRST_INDEX, shape)
    return Selection(index.shape, at, [(index, symbolic.product(shape))], "wrap")


def by_indices(shape: Sequence[Expr], indices: Indices, policy: str = "wrap") -> Selection:
    """As advanced indexing picks.

    The indices broadcast to one block of dimensions. It stands in their place if they are
    adjacent, and otherwise comes first.
    """
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(map(is_mask, given.values())):
        raise UnsupportedError("an index that is a mask")
    # The sum is never computed: it has the shape that the indices broadcast to.
    block = reduce(operator.add, (index.to(torch.int64) for index in given.values())).shape
    if len(given) > 1:
        given = {dim: _fitted(index, block) for dim, index in given.items()}
    kept = [size for dim, size in enumerate(shape) if dim not in given]
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    at = position(len(kept) + len(block))
    free = iter(at[:start] + at[start + len(block) :])
    names = {dim: symbolic.symbol(f"i{number}") for number, dim in enumerate(given)}
    return Selection(
        [*kept[:start], *block, *kept[start:]],
        [names[dim] if dim in given else next(free) for dim in range(len(shape))],
        [(with_trailing(index, len(kept) - start), shape[dim]) for dim, index in given.items()],
        policy,
    )


def _fitted(index: Tensor, block: Sequence[Expr]) -> Tensor:
    sizes = zip(index.shape, block[len(block) - index.ndim :])
    return index.expand([size if size == 1 else full for size, full in sizes])


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)
