"""Rounding, the classes of floats, and elementary and special functions."""

import math
from functools import partial

import torch

from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import (
    INF,
    LOG2_E,
    exponential,
    known,
    pointwise,
    rounded,
    widened,
)
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx.registry import aten, rule

# The ops that are one function of `graph.MATH`.
_SAME_NAME = (
    *("exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "hypot"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "copysign"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc", "erfinv", "lgamma"),
)
_FUNCTIONS = {
    **{getattr(aten, name): name for name in _SAME_NAME},
    aten.i0: "cyl_bessel_i0",
    aten.special_modified_bessel_i0: "cyl_bessel_i0",
    aten.special_i1: "cyl_bessel_i1",
    aten.special_modified_bessel_i1: "cyl_bessel_i1",
    aten.special_bessel_j0: "j0",
    aten.special_bessel_j1: "j1",
    aten.special_bessel_y0: "y0",
    aten.special_bessel_y1: "y1",
    aten.special_erfcx: "erfcx",
    aten.special_ndtri: "normcdfinv",
}


def _function(fn: str, x: Tensor, *others: Tensor) -> Tensor:
    return x.apply(fn, *others)


for _op, _fn in _FUNCTIONS.items():
    pointwise(_op)(partial(_function, _fn))

pointwise(aten.exp)(exponential)

# Rounding


def _to_integer(fn: str, x: Tensor) -> Tensor:
    return x.apply(fn) if x.dtype.is_floating_point else x


for _fn in ("floor", "ceil", "trunc"):
    pointwise(getattr(aten, _fn))(partial(_to_integer, _fn))


@rule(aten.round.default, aten.round.decimals)
def round_(g: Builder, x: Tensor, decimals: int = 0) -> Tensor:
    x, scale = x.widen(), 10.0 ** abs(decimals)
    if decimals == 0 or not x.dtype.is_floating_point:
        return _to_integer("rint", x)
    return (x * scale).apply("rint") / scale if decimals > 0 else (x / scale).apply("rint") * scale


@pointwise(aten.frac)
def frac(x: Tensor) -> Tensor:
    return x - x.apply("trunc")


@pointwise(aten.nextafter, cast=rounded)
def nextafter(x: Tensor, toward: Tensor) -> Tensor:
    if x.dtype.itemsize >= 4:
        return x.apply("nextafter", toward)
    bits, one = x.bitcast(torch.int16), x.g.tensor(1, torch.int16)
    stepped = ((x < toward) ^ (x > 0)).where(bits - 1, bits + 1)
    smallest = (toward < 0).where(one + -(2**15), one)
    result = x.eq(toward).where(toward, x.eq(0).where(smallest, stepped).bitcast(x.dtype))
    return (x.ne(x) | toward.ne(toward)).where(math.nan, result)


@pointwise(aten.frexp)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mantissa is `x` with the exponent's bits of 0.5. A subnormal is first scaled up."""
    limits = torch.finfo(x.dtype)
    digits, of_half = round(-math.log2(limits.eps)), round(-math.log2(limits.tiny))
    is_subnormal, integer = abs(x) < limits.tiny, getattr(torch, f"int{limits.bits}")
    normal = is_subnormal.where(x * 2.0**digits, x)
    exponent = (abs(normal).bitcast(integer) >> digits) - of_half
    mantissa = (normal.bitcast(integer) - (exponent << digits)).bitcast(x.dtype)
    exponent = is_subnormal.where(exponent - digits, exponent)
    is_ordinary = x.ne(0) & (abs(x) < INF)
    return is_ordinary.where(mantissa, x), is_ordinary.where(exponent, 0)


# Classes of floats


@rule(aten.isnan)
def isnan(g: Builder, x: Tensor) -> Tensor:
    x = rounded(g, x, x.dtype)
    return x.ne(x)


def _equals_infinity(x: Tensor, sign: int) -> Tensor:
    return x.eq(sign * INF) if x.dtype.is_floating_point else x.g.tensor(False, torch.bool)


@rule(aten.isinf)
def isinf(g: Builder, x: Tensor) -> Tensor:
    return _equals_infinity(abs(x.widen()) if x.dtype.is_floating_point else x, 1)


@rule(aten.isposinf)
def isposinf(g: Builder, x: Tensor) -> Tensor:
    return _equals_infinity(x.widen(), 1)


@rule(aten.isneginf)
def isneginf(g: Builder, x: Tensor) -> Tensor:
    return _equals_infinity(x.widen(), -1)


@rule(aten.signbit)
def signbit(g: Builder, x: Tensor) -> Tensor:
    if x.dtype.is_floating_point:
        x = x.bitcast(getattr(torch, f"int{8 * x.dtype.itemsize}"))
    return x < 0 if x.dtype.is_signed else g.tensor(False, torch.bool)


@pointwise(aten.nan_to_num, cast=rounded)
def nan_to_num(
    x: Tensor, nan: Tensor | None = None, posinf: Tensor | None = None, neginf: Tensor | None = None
) -> Tensor:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.g.out.dtype)
    result = x.ne(x).where(0 if nan is None else nan, x)
    result = x.eq(INF).where(limits.max if posinf is None else posinf, result)
    return x.eq(-INF).where(limits.min if neginf is None else neginf, result)


# Formulas


@pointwise(aten.deg2rad)
def deg2rad(x: Tensor) -> Tensor:
    return x * (math.pi / 180)


@pointwise(aten.rad2deg)
def rad2deg(x: Tensor) -> Tensor:
    return x * (180 / math.pi)


@pointwise(aten.angle)
def angle(x: Tensor) -> Tensor:
    return x.ne(x).where(x, (x < 0).to(x.dtype) * math.pi)


@pointwise(aten.sinc)
def sinc(x: Tensor) -> Tensor:
    return x.eq(0).where(1, (x * math.pi).apply("sin") / (x * math.pi))


@pointwise(aten.special_spherical_bessel_j0)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return x.eq(0).where(1, abs(x).eq(INF).where(0, x.apply("sin") / x))


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """`|a - b|`, which is 0 for equal infinities too."""
    return a.eq(b).where(0, abs(a - b))


@pointwise(aten.logaddexp)
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return a.maximum(b) + (-_distance(a, b)).apply("exp").apply("log1p")


@pointwise(aten.logaddexp2)
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return a.maximum(b) + (-_distance(a, b)).apply("exp2").apply("log1p") * LOG2_E


@pointwise(aten.xlogy)
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return (x.eq(0) & y.eq(y)).where(0, x * y.apply("log"))


@pointwise(aten.special_xlog1py)
def xlog1py(x: Tensor, y: Tensor) -> Tensor:
    return (x.eq(0) & y.eq(y)).where(0, x * y.apply("log1p"))


@pointwise(aten.special_entr)
def entr(x: Tensor) -> Tensor:
    return (x < 0).where(-INF, -xlogy(x, x))


@pointwise(aten.special_log_ndtr)
def log_ndtr(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    tail = ((-t).apply("erfcx") * 0.5).apply("log") - t * t
    return (x < -1).where(tail, (t.apply("erfc") * -0.5).apply("log1p"))


@rule(aten.logit)
def logit(g: Builder, x: Tensor, eps: Operand | None = None) -> Tensor:
    x = widened(g, x)
    if eps is not None and known(eps) >= 0:
        low = widened(g, eps)
        x = (x < low).where(low, x.minimum(1 - low))
    return (x / (1 - x)).apply("log")


@rule(aten.logit_backward)
def logit_backward(g: Builder, grad: Tensor, x: Tensor, eps: Operand | None = None) -> Tensor:
    grad, x = widened(g, grad), widened(g, x)
    clamped = eps is not None and known(eps) >= 0
    low = widened(g, known(eps) if clamped else 0)
    return ((x < low) | (x > 1 - low)).where(0 if clamped else math.nan, grad / (x * (1 - x)))
