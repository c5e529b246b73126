"""Windows whose places are computed in floats: antialiasing, 3-d grids and fractional pooling."""

import itertools
import math
import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import fma, known
from pipeline.frontend.building.positions import (
    FIRST_INDEX,
    Selection,
    by_flat_index,
    coordinate,
    replaced,
    with_trailing,
)
from pipeline.frontend.building.tensor import Shape, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.scatters import accumulated
from pipeline.symbolic import Expr

_BILINEAR, _NEAREST = range(2)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _float_type(x: Tensor, *others: Tensor) -> torch.dtype:
    if not x.dtype.is_floating_point or x.numel == 0 or any(y.dtype != x.dtype for y in others):
        raise UnsupportedError("operands that are empty, no floats, or of two types")
    return dtypes.compute_type(x.dtype)


def _at(x: Tensor, shape: Shape, places: list[Tensor]) -> Tensor:
    """`x` at `places` along its last dimensions. The others are the first ones of `shape`."""
    planes = x.ndim - len(places)
    index = [*position(planes), *(symbolic.symbol(f"i{n}") for n in range(len(places)))]
    return x.gather(shape, index, list(zip(places, x.shape[planes:])), "clamp")


# Antialiased resizing, one dimension after the other


@dataclass(frozen=True)
class Filter:
    """For each result along one dimension, and each tap: a source element and its weight."""

    places: Tensor
    weights: Tensor

    @staticmethod
    def of(
        x: Tensor, reach: int, size: Expr, count: Expr, align_corners: bool, scale: float | None
    ) -> "Filter":
        g, dtype = x.g, _float_type(x)
        span, gaps = (size - 1, symbolic.maximum(count - 1, 1)) if align_corners else (size, count)
        if align_corners:
            span *= symbolic.minimum(count - 1, 1)
        step, widest = g.tensor(span, dtype) / gaps, symbolic.ceildiv(span * reach, gaps)
        if scale and known(scale) > 0 and not align_corners:
            step, widest = g.tensor(1 / scale, dtype), symbolic.expr(math.ceil(reach / scale))
        taps = g.bounds.simplify(2 * symbolic.maximum(widest, reach) + 1)
        width, (result, tap) = step.maximum(1), position(2)
        centre = step * (g.iota([count, 1], result).to(dtype) + 0.5)
        first = (centre - width * reach + 0.5).to(torch.int64).maximum(0)
        places = first + g.iota([1, taps], tap)
        distance = abs((places.to(dtype) - centre + 0.5) * (1 / width))
        weights = ((distance < reach) & (places < size)).where(_shape_of(reach, distance), 0)
        total = weights.sum(1)
        return Filter(places, weights / total.eq(0).where(1, total))

    def along(self, dim: int, source: Shape) -> tuple[Selection, Tensor]:
        """The elements of a `source` with a dimension of taps after `dim`, and their weights."""
        at, trailing = position(len(source) + 1), len(source) - 1 - dim
        index = [*at[:dim], FIRST_INDEX, *at[dim + 2 :]]
        indices = [(with_trailing(self.places, trailing), source[dim])]
        picked = Selection(replaced(source, dim, *self.places.shape), index, indices, "clamp")
        return picked, with_trailing(self.weights, trailing)


def _shape_of(reach: int, x: Tensor) -> Tensor:
    """A triangle, or Keys' cubic with a = -1/2."""
    if reach == 1:
        return 1 - x
    return (x < 1).where((1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


def antialiased(
    reach: int, g: Builder, x: Tensor, size: Shape, align_corners: bool, *scales: Any
) -> Tensor:
    result = x.widen()
    for dim, scale in reversed(list(zip((2, 3), (*scales, None, None)))):
        taps = Filter.of(x, reach, x.shape[dim], g.out.shape[dim], align_corners, scale)
        picked, weights = taps.along(dim, result.shape)
        result = weights.eq(0).where(0, picked.of(result) * weights).sum(dim + 1).squeeze(dim + 1)
    return result


def antialiased_backward(
    reach: int, g: Builder, grad: Tensor, size: Any, shape: Any, align_corners: bool, *scales: Any
) -> Tensor:
    result = grad.widen()
    for dim, scale in zip((2, 3), (*scales, None, None)):
        taps = Filter.of(grad, reach, g.out.shape[dim], grad.shape[dim], align_corners, scale)
        zeros = g.full(replaced(result.shape, dim, g.out.shape[dim]), 0, result.dtype)
        picked, weights = taps.along(dim, zeros.shape)
        terms = result.unsqueeze(dim + 1) * weights
        result = accumulated(zeros, picked, terms, "sum", weights.ne(0))
    return result


for _name, _reach in (("_upsample_bilinear2d_aa", 1), ("_upsample_bicubic2d_aa", 2)):
    rule(getattr(aten, _name).default)(partial(antialiased, _reach))
    rule(getattr(aten, f"{_name}_backward").default)(partial(antialiased_backward, _reach))

# Sampling a volume


def _source_place(x: Tensor, size: Expr, padding: int, align_corners: bool) -> Tensor:
    """From [-1, 1] to elements. What lies far outside, or is NaN, comes to lie just outside."""
    length = x.g.tensor(size, x.dtype)
    x = (x + 1) * 0.5 * (length - 1) if align_corners else fma(x + 1, length, -1) * 0.5
    if padding == _REFLECTION:
        low, span = (0, length - 1) if align_corners else (-0.5, length)
        rest, flips = abs(x - low).apply("rem", span), (abs(x - low) / span).apply("floor")
        x = flips.apply("rem", 2).eq(0).where(rest, span - rest) + low
    if padding == _ZEROS:
        return ((x > -2) & (x < length + 1)).where(x, -2)
    return (x > 0).where(x, 0).minimum(length - 1)


@rule(aten.grid_sampler_3d.default)
def grid_sample(
    g: Builder, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    dtype, sizes = _float_type(x, grid), x.shape[2:]
    if mode not in (_BILINEAR, _NEAREST) or padding not in (_ZEROS, _BORDER, _REFLECTION):
        raise UnsupportedError("a mode that eager refuses")
    choices = []  # for each dimension: the elements that take part, and their weights
    for number, size in enumerate(sizes):
        given = grid.select(-1, 2 - number).unsqueeze(1).to(dtype)
        place = _source_place(given, size, padding, align_corners)
        below = place.apply("rint" if mode == _NEAREST else "floor")
        index = below.to(torch.int64)
        both = [(index, below + 1 - place), (index + 1, place - below)]
        choices.append([(index, g.tensor(1, dtype))] if mode == _NEAREST else both)
    total = g.tensor(0, dtype)
    for corner in itertools.product(*choices):
        places, weights = map(list, zip(*corner))
        is_inside = reduce(operator.and_, ((i >= 0) & (i < n) for i, n in zip(places, sizes)))
        value = is_inside.where(_at(x, g.out.shape, places).to(dtype), 0)
        total = fma(value, reduce(operator.mul, reversed(weights)), total)
    return total


# Fractional pooling


@rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(g: Builder, x: Tensor, kernel: Any, _: Any, samples: Tensor) -> Any:
    """As in eager, the index is that of the last NaN, or else of the first maximum."""
    dtype, rank, pooled = _float_type(x, samples), samples.shape[-1].constant, g.out[0].shape
    if rank != len(kernel) or x.ndim - len(kernel) not in (1, 2):
        raise UnsupportedError("one size for all of a window's dimensions")
    planes, shape = x.ndim - len(kernel), [*pooled, *kernel]
    at, places = position(len(shape)), []
    for number, (size, count, taps) in enumerate(zip(x.shape[planes:], pooled[planes:], kernel)):
        which = 1 - number if rank == 2 else number
        index = [at[0] if planes == 2 else 0, at[planes - 1], which]
        sample = samples.view([*shape[:planes], *[1] * 2 * len(kernel)], index).to(dtype)
        step = g.tensor(size - taps, dtype) / symbolic.maximum(count - 1, 1)
        result = coordinate(g, shape, at[planes + number])
        start = ((result.to(dtype) + sample) * step).to(torch.int64) - (sample * step).to(
            torch.int64
        )
        tap = coordinate(g, shape, at[x.ndim + number])
        places.append(result.eq(count - 1).where(size - taps, start) + tap)
    values, window = _at(x, shape, places), range(x.ndim, len(shape))
    steps = symbolic.dense_strides(x.shape[planes:])
    flat = reduce(operator.add, map(operator.mul, places, steps))
    best, last_nan = (
        values.reduce("max", window),
        values.ne(values).where(flat, -1).reduce("max", window),
    )
    first = values.eq(best).where(flat, x.numel).reduce("min", window)
    return [best.squeeze(window), (last_nan >= 0).where(last_nan, first).squeeze(window)]


@rule(aten.fractional_max_pool2d_backward.default, aten.fractional_max_pool3d_backward.default)
def fractional_max_pool_backward(
    g: Builder, grad: Tensor, x: Tensor, kernel: Any, _: Any, indices: Tensor
) -> Tensor:
    planes = x.ndim - len(kernel)
    place = by_flat_index(x.shape[planes:], indices)
    picked = Selection(place.shape, [*position(planes), *place.index], place.indices, "check")
    return accumulated(g.full(x.shape, 0, x.dtype), picked, grad)
