"""Tensors that are made from their shape and a few numbers."""

from dataclasses import replace
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import fma
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten, prims, rule
from pipeline.frontend.fx.strides import has_distinct_elements


@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@rule(aten.empty, aten.empty_like, aten.new_empty, aten.empty_permuted, prims.empty_permuted)
def zeros(g: Builder, *_: Any, **settings: Any) -> Tensor:
    return g.tensor(0, g.out.dtype)


def _extent(g: Builder) -> symbolic.Expr:
    return symbolic.dot([size - 1 for size in g.out.shape], g.out.strides) + 1


def is_packed(g: Builder) -> bool:
    """Whether the result has no gaps, and no elements that may overlap."""
    is_full = _extent(g) == symbolic.product(g.out.shape)
    return is_full and has_distinct_elements(g.out.shape, g.out.strides, g.bounds.nonnegative)


@rule(aten.empty_strided, aten.new_empty_strided, prims.empty_strided)
def empty_strided(g: Builder, *_: Any, **settings: Any) -> Tensor:
    if is_packed(g):
        return zeros(g)
    extent = symbolic.maximum(_extent(g), 0)  # of the storage, which is filled instead
    storage = g.allocate(replace(g.out, shape=(extent,), strides=(symbolic.expr(1),)))
    g.write(storage, 0)
    g.destinations.append(storage.strided(g.out))
    return g.destinations[-1]


@rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(g: Builder, *_: Any, **settings: Any) -> Tensor:
    return g.tensor(1, g.out.dtype)


@rule(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(g: Builder, *shape_and_value: Any, **settings: Any) -> Tensor:
    return g.tensor(shape_and_value[-1], g.out.dtype)


@rule(aten.eye)
def eye(g: Builder, *_: Any, **settings: Any) -> Tensor:
    row, column = position(2)
    return g.iota(g.out.shape, row - column).eq(0)


def _steps(g: Builder) -> Tensor:
    return g.iota(g.out.shape, position(1)[0])


@rule(aten.arange.default)
def arange_from_zero(g: Builder, end: Operand, **settings: Any) -> Tensor:
    return _steps(g)


@rule(aten.arange.start, aten.arange.start_step)
def arange(g: Builder, start: Operand, end: Operand, step: Operand = 1, **settings: Any) -> Tensor:
    dtype = dtypes.compute_type(g.out.dtype) if g.out.dtype.is_floating_point else torch.int64
    if dtype.is_floating_point or isinstance(start, Tensor) or isinstance(step, Tensor):
        return fma(_steps(g).to(dtype), g.tensor(step, dtype), g.tensor(start, dtype))
    first, stride = (int(n) if isinstance(n, float) else n for n in (start, step))
    return g.iota(g.out.shape, position(1)[0] * stride + first)


@rule(prims.iota)
def iota(g: Builder, length: Operand, start: Operand, step: Operand, **settings: Any) -> Tensor:
    return arange(g, start, length, step)


@rule(aten.linspace)
def linspace(g: Builder, start: Operand, end: Operand, *_: Any, **settings: Any) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    (count,), at = g.out.shape, _steps(g)
    dtype = dtypes.compute_type(g.out.dtype)
    if not dtype.is_floating_point:  # truncation shows the type of eager's step
        dtype = torch.float32 if g.out.device.type == "cuda" else torch.float64
    first, last = (g.tensor(n, g.out.dtype).to(dtype) for n in (start, end))
    step = (last - first) / g.tensor(count - 1, dtype).maximum(1)
    rising, falling = fma(step, at.to(dtype), first), fma(step, (at - (count - 1)).to(dtype), last)
    return (at.eq(0) | (at < count // 2)).where(rising, falling)


@rule(aten.logspace)
def logspace(
    g: Builder, start: Operand, end: Operand, count: int, base: Operand = 10.0, **settings: Any
) -> Tensor:
    if not g.out.dtype.is_floating_point:
        raise UnsupportedError("integer results, which hang on the last bit of a power")
    exponent = linspace(g, start, end)
    return g.tensor(base, exponent.dtype).apply("pow", exponent)
