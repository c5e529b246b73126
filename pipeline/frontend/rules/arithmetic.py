"""Arithmetic, comparisons and bit operations, computed as eager's CUDA kernels compute them."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pipeline import torch_private
from pipeline.dialects.graph import COMPARISONS
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import (
    common_dtype,
    fma,
    for_one_operation,
    is_number,
    pointwise,
    reciprocal_of,
    require_fit,
    rounded,
    widened,
)
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx.registry import aten, rule

# Sums and products


@rule(aten.add.Tensor, aten.add.Scalar)
def add(g: Builder, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    if alpha == 1:
        return g.apply("add", *for_one_operation(g, a, b))
    return fma(widened(g, alpha), widened(g, b), widened(g, a))


@rule(aten.sub.Tensor, aten.sub.Scalar)
def sub(g: Builder, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    if alpha == 1:
        return g.apply("sub", *for_one_operation(g, a, b))
    return add(g, a, b, -alpha)


@rule(aten.rsub)
def rsub(g: Builder, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return sub(g, b, a, alpha)


@rule(aten.mul.Tensor, aten.mul.Scalar)
def mul(g: Builder, a: Operand, b: Operand) -> Tensor:
    return g.apply("mul", *for_one_operation(g, a, b))


@rule(aten.addcmul)
def addcmul(g: Builder, x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Tensor:
    x, a, b = (widened(g, operand) for operand in (x, a, b))
    return fma(a, b, x) if value == 1 else fma(widened(g, value), a * b, x)


@pointwise(aten.addcdiv)
def addcdiv(x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Tensor:
    return fma(value, a / b, x)


pointwise(torch_private.fma)(fma)


@pointwise(aten.lerp)
def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    near = abs(weight) < 0.5
    return fma(near.where(weight, weight - 1), end - start, near.where(start, end))


@pointwise(aten.neg.default, cast=rounded)
def neg(x: Tensor) -> Tensor:
    return -x


@pointwise(aten.abs, cast=rounded)
def abs_(x: Tensor) -> Tensor:
    return abs(x) if x.dtype.is_signed else x


@pointwise(aten.sign, aten.sgn, cast=rounded)
def sign(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


# Division


@rule(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(g: Builder, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    x, y = widened(g, a), widened(g, b)
    if not x.dtype.is_floating_point:
        floors = rounding_mode == "floor" and x.dtype.is_signed
        return x / y - _opposes(x.apply("rem", y), y).to(x.dtype) if floors else x / y

    def over(top: Tensor) -> Tensor:
        return top * reciprocal_of(g, b, x.dtype) if is_number(b) else top / y

    if rounding_mode is None:
        return over(x)
    if rounding_mode == "trunc":
        return (over(x) if is_number(b) else over(x).to(g.out.dtype).widen()).apply("trunc")
    # As in Python: the rounded quotient may reach an integer that the exact one stays below.
    rest = x.apply("rem", y)
    whole = over(x - rest) - _opposes(rest, y).to(x.dtype)
    below = whole.apply("floor")
    nearest = (whole - below > 0.5).where(below + 1, below)
    return y.eq(0).where(over(x), whole.eq(0).where(g.apply("copysign", 0, over(x)), nearest))


def _opposes(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether a truncating division, which left `rest`, rounded up."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


@rule(aten.floor_divide)
def floor_divide(g: Builder, a: Operand, b: Operand) -> Tensor:
    return div(g, a, b, "floor")


@pointwise(aten.fmod.Tensor, aten.fmod.Scalar, cast=rounded)
def fmod(a: Tensor, b: Tensor) -> Tensor:
    return a.widen().apply("rem", b.widen())


@pointwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, cast=rounded)
def remainder(a: Tensor, b: Tensor) -> Tensor:
    rest, b = fmod(a, b), b.widen()
    return _opposes(rest, b).where(rest + b, rest) if b.dtype.is_signed else rest


@pointwise(aten.reciprocal)
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


# Powers

_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: lambda x: x.g.tensor(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.widen().apply("sqrt"),
    -0.5: lambda x: x.widen().apply("rsqrt"),
    -1: lambda x: 1 / x.widen(),
    -2: lambda x: 1 / (x * x).widen(),
}


@rule(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def pow_(g: Builder, base: Operand, exponent: Operand) -> Tensor:
    return power(rounded(g, base), exponent)


def power(x: Tensor, exponent: Operand) -> Tensor:
    if not x.dtype.is_floating_point:
        return _integer_power(x, exponent)
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return _POWERS[exponent](x)
    return x.widen().apply("pow", x.g.tensor(exponent, x.dtype).widen())


def _integer_power(x: Tensor, exponent: Operand) -> Tensor:
    """By repeated squaring."""
    result, square = x.g.tensor(1, x.dtype), x
    if isinstance(exponent, int) and exponent >= 0:
        for bit in range(exponent.bit_length()):
            result, square = result * square if exponent >> bit & 1 else result, square * square
        return result
    n = x.g.tensor(exponent, x.dtype)
    for bit in range(8 * x.dtype.itemsize - x.dtype.is_signed):
        result, square = (n & (1 << bit)).ne(0).where(result * square, result), square * square
    return ((n < 0) & abs(x).ne(1)).where(0, result) if x.dtype.is_signed else result


# Comparison and selection


def _compare(fn: str, g: Builder, a: Operand, b: Operand) -> Tensor:
    dtype = common_dtype(a, b)
    dtype = torch.uint8 if dtype == torch.bool else dtype
    return g.apply(fn, rounded(g, a, dtype), rounded(g, b, dtype))


for _fn in COMPARISONS:
    rule(getattr(aten, _fn).Tensor, getattr(aten, _fn).Scalar)(partial(_compare, _fn))


@rule(aten.where.self)
def where(g: Builder, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return condition.to(torch.bool).where(rounded(g, a), rounded(g, b))


@rule(aten.masked_fill)
def masked_fill(g: Builder, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require_fit(g, value, mask)
    return where(g, mask, value, x)


@pointwise(aten.maximum, aten.clamp_min, cast=rounded)
def maximum(a: Tensor, b: Tensor) -> Tensor:
    return a.maximum(b)


@pointwise(aten.minimum, aten.clamp_max, cast=rounded)
def minimum(a: Tensor, b: Tensor) -> Tensor:
    return a.minimum(b)


@pointwise(aten.clamp, cast=rounded)
def clamp(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@pointwise(aten.fmax, cast=rounded)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return a.ne(a).where(b, a).maximum(b.ne(b).where(a, b))


@pointwise(aten.fmin, cast=rounded)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return a.ne(a).where(b, a).minimum(b.ne(b).where(a, b))


@pointwise(aten.heaviside, cast=rounded)
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return x.eq(0).where(at_zero, (x > 0).to(x.dtype))


# Bits


def _truth(g: Builder, operand: Any) -> Tensor:
    return g.tensor(operand, torch.bool)


for _fn in ("and", "or", "xor", "not"):
    _operator = getattr(operator, "invert" if _fn == "not" else f"__{_fn}__")
    pointwise(getattr(aten, f"bitwise_{_fn}"), cast=rounded)(_operator)
    pointwise(getattr(aten, f"logical_{_fn}"), cast=_truth)(_operator)


def _shift_count(count: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a count is below the width and not negative, and a count that is."""
    valid = count & (8 * count.dtype.itemsize - 1)
    return valid.eq(count), valid


@pointwise(aten.bitwise_left_shift, aten.__lshift__, cast=rounded)
def left_shift(x: Tensor, count: Tensor) -> Tensor:
    within, count = _shift_count(count)
    return within.where(x << count, 0)


@pointwise(aten.bitwise_right_shift, aten.__rshift__, cast=rounded)
def right_shift(x: Tensor, count: Tensor) -> Tensor:
    within, count = _shift_count(count)
    if x.dtype.is_signed:
        return x >> within.where(count, 8 * x.dtype.itemsize - 1)
    return within.where(x >> count, 0)
