"""Pooling. A gradient sums the few windows that cover an element, so it needs no atomics."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import quotient
from pipeline.frontend.building.positions import coordinate, with_trailing
from pipeline.frontend.building.tensor import COMBINES, Operand, Shape, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten, rule
from pipeline.symbolic import Expr, ExprLike

MOST_UNROLLED_TAPS = 27  # a larger window is a reduction


@dataclass(frozen=True)
class Axis:
    """Where a window lies along one dimension, in terms of the result's position.

    It has `taps` elements, `step` apart, from `start`. With a `length`, only so many count.
    """

    start: Expr
    taps: ExprLike
    step: int = 1
    length: Expr | None = None


class Windows:
    """For each element of a result of `shape`, a window over the last dimensions of a source."""

    def __init__(self, g: Builder, shape: Shape, axes: Sequence[Axis]) -> None:
        self.g, self.shape, self.axes = g, shape, axes
        self.sizes = [symbolic.expr(axis.taps) for axis in axes]
        count = symbolic.product(self.sizes).constant
        self.unrolled = count is not None and count <= MOST_UNROLLED_TAPS

    def taps(self) -> list[Sequence[ExprLike]]:
        """Each place in the window, or else one that stands for all along new, last dimensions."""
        if self.unrolled:
            return list(itertools.product(*(range(int(size)) for size in self.sizes)))
        return [position(len(self.shape) + len(self.axes))[len(self.shape) :]]

    def read(self, x: Tensor, tap: Sequence[ExprLike], fill: Operand) -> Tensor:
        shape = self.shape if self.unrolled else [*self.shape, *self.sizes]
        inner = [axis.start + k * axis.step for axis, k in zip(self.axes, tap)]
        value = x.pad(shape, [*position(x.ndim - len(inner)), *inner], fill)
        for axis, k in zip(self.axes, tap):
            if axis.length is not None and k != 0:
                value = (coordinate(self.g, shape, axis.length - k) > 0).where(value, fill)
        return value

    def spread(self, x: Tensor) -> Tensor:
        """`x`, of the result's shape, fit to be combined with what `read` gives."""
        return x if self.unrolled else with_trailing(x, len(self.axes))

    def combine(self, kind: str, term: Callable[[Sequence[ExprLike]], Tensor]) -> Tensor:
        """The "sum", "max" or "min" of `term(tap)` over each window."""
        terms = [term(tap) for tap in self.taps()]
        if not self.unrolled:
            dims = range(-len(self.axes), 0)
            return terms[0].reduce(kind, dims).squeeze(dims)
        # Each row first, so that windows in neighbouring rows have those results in common.
        for size in map(int, reversed(self.sizes)):
            rows = (terms[at : at + size] for at in range(0, len(terms), size))
            terms = [reduce(partial(self.g.apply, COMBINES[kind]), row) for row in rows]
        return terms[0]

    def sum(self, x: Tensor) -> Tensor:
        return self.combine("sum", lambda tap: self.read(x, tap, 0)).from_zero()


@dataclass(frozen=True)
class Sliding:
    """Windows of one size at regular steps, along one dimension."""

    kernel: int
    stride: int
    padding: int
    dilation: int = 1

    def window(self, at: Expr, size: Expr, count: Expr) -> Axis:
        """The window at `at`, one of `count` over a dimension of `size`."""
        return Axis(at * self.stride - self.padding, self.kernel, self.dilation)

    def covering(self, at: Expr, size: Expr, count: Expr) -> Axis:
        """The windows that span the element at `at`."""
        extent, at = (self.kernel - 1) * self.dilation + 1, at + self.padding
        first = (at - extent + self.stride) // self.stride
        if extent < self.stride:  # there may be none, and then the start lies outside
            return Axis(first - (count + 1) * (first - at // self.stride), 1)
        length = at // self.stride + 1 - first if extent % self.stride else None
        return Axis(first, symbolic.ceildiv(extent, self.stride), length=length)


class Adaptive:
    """Windows that divide a dimension as evenly as they can."""

    def window(self, at: Expr, size: Expr, count: Expr) -> Axis:
        if (taps := size.exact_quotient(count)) is not None:
            return Axis(at * taps, taps)
        start = at * size // count
        length = symbolic.ceildiv((at + 1) * size, count) - start
        if size.constant is None or count.constant is None:
            return Axis(start, size // count + 2, length=length)
        widest = max(length.evaluate({str(at): k}) for k in range(count.constant))
        return Axis(start, widest, length=length)

    def covering(self, at: Expr, size: Expr, count: Expr) -> Axis:
        if (taps := size.exact_quotient(count)) is not None:
            return Axis(at // taps, 1)
        return self.window(at, count, size)


Pools = Sequence[Sliding | Adaptive]


def _sliding(
    rank: int, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *ceil_mode: bool
) -> list[Sliding]:
    def each(values: Any) -> list[int]:
        values = [values] if isinstance(values, int) else list(values)
        return values * rank if len(values) == 1 else values

    return list(map(Sliding, *map(each, (kernel, stride or kernel, padding, dilation))))


def _dimensions(pools: Pools, x: Tensor, pooled: Shape) -> list[tuple[Any, ...]]:
    """For each pooled dimension: its pool, the position along it, and its old and new size."""
    return list(zip(pools, *(s[-len(pools) :] for s in (position(x.ndim), x.shape, pooled))))


def _windows(pools: Pools, x: Tensor, pooled: Shape) -> Windows:
    axes = [pool.window(*sizes) for pool, *sizes in _dimensions(pools, x, pooled)]
    return Windows(x.g, pooled, axes)


def _covering(pools: Pools, x: Tensor, pooled: Shape) -> Windows:
    axes = [pool.covering(*sizes) for pool, *sizes in _dimensions(pools, x, pooled)]
    return Windows(x.g, x.shape, axes)


# Maxima


def _places(x: Tensor, rank: int) -> Tensor:
    """The row-major position of each element of `x` among its last `rank` dimensions."""
    flat = symbolic.dot(position(x.ndim)[-rank:], symbolic.dense_strides(x.shape[-rank:]))
    return x.g.iota(x.shape, flat).to(_place_type(x, rank))


def _place_type(x: Tensor, rank: int) -> torch.dtype:
    return torch.int32 if x.g.bounds.less(symbolic.product(x.shape[-rank:]), 2**30) else torch.int64


def _max_pool(pools: Pools, x: Tensor) -> list[Tensor]:
    """As in eager, the index is that of the last NaN, or else of the first maximum.

    No value depends on an index, so indices that nothing uses cost nothing.
    """
    g, rank, lowest = x.g, len(pools), dtypes.extreme(x.dtype, highest=False)
    windows = _windows(pools, x, g.out[0].shape)
    if not windows.unrolled:
        (tap,) = windows.taps()
        value, place = windows.read(x, tap, lowest), windows.read(_places(x, rank), tap, -1)
        best = windows.combine("max", lambda _: value)
        hit = value.eq(windows.spread(best)) & (place >= 0)
        first = windows.combine("min", lambda _: hit.where(place, torch.iinfo(place.dtype).max))
        last_nan = windows.combine("max", lambda _: value.ne(value).where(place, -1))
        return [best, (last_nan >= 0).where(last_nan, first)]
    strides, dtype = symbolic.dense_strides(x.shape[-rank:]), _place_type(x, rank)
    corner = symbolic.dot([axis.start for axis in windows.axes], strides)
    inside = [symbolic.maximum(axis.start, axis.start % axis.step) for axis in windows.axes]
    offset = coordinate(g, windows.shape, symbolic.dot(inside, strides) - corner).to(dtype)
    first_tap, *taps = windows.taps()
    best = windows.read(x, first_tap, lowest)
    for tap in taps:
        value = windows.read(x, tap, lowest)
        here = symbolic.dot([k * axis.step for axis, k in zip(windows.axes, tap)], strides)
        offset = ((value > best) | value.ne(value)).where(here, offset)
        best = best.maximum(value)
    best = windows.combine("max", lambda tap: windows.read(x, tap, lowest))
    return [best, offset + coordinate(g, windows.shape, corner).to(dtype)]


def _max_pool_backward(pools: Pools, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    covering = _covering(pools, x, grad.shape)
    # The indices tell which windows count.
    windows = Windows(x.g, x.shape, [Axis(axis.start, axis.taps) for axis in covering.axes])
    place = windows.spread(_places(x, len(pools)))
    indices = indices.to(place.dtype)

    def term(tap: Sequence[ExprLike]) -> Tensor:
        return windows.read(indices, tap, -1).eq(place).where(windows.read(grad, tap, 0).widen(), 0)

    return windows.combine("sum", term)


def max_pool(rank: int, g: Builder, x: Tensor, *settings: Any) -> list[Tensor]:
    return _max_pool(_sliding(rank, *settings), x)


def max_pool_backward(rank: int, g: Builder, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    *window, indices = settings
    return _max_pool_backward(_sliding(rank, *window), grad, x, indices)


def adaptive_max_pool(rank: int, g: Builder, x: Tensor, size: Shape) -> list[Tensor]:
    return _max_pool([Adaptive()] * rank, x)


def adaptive_max_pool_backward(
    rank: int, g: Builder, grad: Tensor, x: Tensor, indices: Tensor
) -> Tensor:
    return _max_pool_backward([Adaptive()] * rank, grad, x, indices)


# Averages


def _counts(pools: Pools, x: Tensor, pooled: Shape, count_padding: bool = True) -> Operand:
    """How many elements each window averages."""
    counts = []
    for pool, at, size, count in _dimensions(pools, x, pooled):
        axis = pool.window(at, size, count)
        length = axis.length or axis.taps
        if isinstance(pool, Sliding):
            margin = pool.padding if count_padding else 0
            last_end = (count - 1) * pool.stride - pool.padding + pool.kernel
            if not x.g.bounds.nonnegative(size + margin - last_end):
                length = symbolic.minimum(length, size + margin - axis.start)
            if margin < pool.padding:
                length += symbolic.minimum(axis.start, 0)
        counts.append(x.g.bounds.simplify(symbolic.expr(length)))
    if (fixed := symbolic.product(counts).constant) is not None:
        return max(fixed, 1)
    return reduce(operator.mul, (coordinate(x.g, pooled, count) for count in counts)).maximum(1)


def _divided(total: Tensor, divisor: Operand) -> Tensor:
    return quotient(total, total.g.tensor(divisor, total.dtype))


def avg_pool(
    rank: int,
    g: Builder,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    if divisor == 0:
        raise UnsupportedError("a divisor of 0")
    pools, pooled = _sliding(rank, kernel, stride, padding), g.out.shape
    total = _windows(pools, x, pooled).sum(x.widen())
    return _divided(total, divisor or _counts(pools, x, pooled, count_padding))


def avg_pool_backward(rank: int, g: Builder, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    *window, _, count_padding, divisor = settings
    pools = _sliding(rank, *window)
    shares = _divided(grad.widen(), divisor or _counts(pools, x, grad.shape, count_padding))
    return _covering(pools, x, grad.shape).sum(shares)


def adaptive_avg_pool(rank: int, g: Builder, x: Tensor, size: Shape) -> Tensor:
    pools, pooled = [Adaptive()] * rank, g.out.shape
    return _divided(_windows(pools, x, pooled).sum(x.widen()), _counts(pools, x, pooled))


def adaptive_avg_pool_backward(rank: int, g: Builder, grad: Tensor, x: Tensor) -> Tensor:
    pools = [Adaptive()] * rank
    shares = _divided(grad.widen(), _counts(pools, x, grad.shape))
    return _covering(pools, x, grad.shape).sum(shares)


# PyTorch turns pooling over one dimension into pooling over two.
for _rank in (2, 3):
    for _name, _forward, _backward in (
        (f"max_pool{_rank}d_with_indices", max_pool, max_pool_backward),
        (f"avg_pool{_rank}d", avg_pool, avg_pool_backward),
        (f"adaptive_max_pool{_rank}d", adaptive_max_pool, adaptive_max_pool_backward),
        (f"_adaptive_avg_pool{_rank}d", adaptive_avg_pool, adaptive_avg_pool_backward),
    ):
        rule(getattr(aten, _name))(partial(_forward, _rank))
        rule(getattr(aten, f"{_name}_backward"))(partial(_backward, _rank))
