"""Special functions that libdevice lacks: the derivatives of `lgamma`, and Bessel functions."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, partial, reduce
from typing import Any

import torch
from numpy.polynomial import Polynomial, chebyshev
from torch import special

from pipeline import torch_private
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import INF, fma, pointwise, widened
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.registry import aten, rule

Exact = Callable[[torch.Tensor], torch.Tensor]

_SHIFT = 10  # from here on, the asymptotic series of the polygamma functions converge in float64
_HIGHEST_ORDER = 12


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    *others, last = map(float, coefficients)
    return reduce(lambda total, c: fma(total, x, c), reversed(others), x.g.tensor(last, x.dtype))


@cache
def _bernoulli(n: int) -> Fraction:
    earlier = (math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -sum(earlier, Fraction()) / (n + 1) if n else Fraction(1)


def _asymptotic(order: int, inverse: Tensor, terms: int) -> Tensor:
    """The polygamma function at a large x, less its leading term and sign, over `x^-order`."""
    evens = range(2, 2 * terms + 1, 2)
    series = [_bernoulli(k) * math.factorial(k + order - 1) / math.factorial(k) for k in evens]
    rest = _polynomial(inverse * inverse, list(map(float, series)))
    return fma(rest, inverse, math.factorial(order) / 2) * inverse


def _cotangent(x: Tensor) -> Tensor:
    """Of `pi * x`."""
    return 1 / ((x - x.apply("rint")) * math.pi).apply("tan")


@pointwise(aten.digamma)
def digamma(x: Tensor) -> Tensor:
    steps, terms = (_SHIFT, 7) if x.dtype == torch.float64 else (6, 3)
    y = (x < 0).where(1 - x, x)
    passed = reduce(operator.add, (1 / (y + k) for k in reversed(range(steps))))
    result = (y + steps).apply("log") - _asymptotic(0, 1 / (y + steps), terms) - passed
    reflected = x.eq(x.apply("floor")).where(math.nan, result - math.pi * _cotangent(x))
    return x.eq(0).where(-1 / x, (x < 0).where(reflected, result))


def _trigamma(x: Tensor) -> Tensor:
    """Its sine has eager's rounded argument, so it too is large but finite at a pole below 0."""
    y, sine = (x < 0.5).where(1 - x, x), (x * math.pi).apply("sin")
    passed = reduce(operator.add, (1 / ((y + k) * (y + k)) for k in reversed(range(6))))
    inverse = 1 / (y + 6)
    result = passed + (1 + _asymptotic(1, inverse, 8 if x.dtype == torch.float64 else 3)) * inverse
    return (x < 0.5).where(math.pi**2 / (sine * sine) - result, result)


@rule(aten.polygamma.default)
def polygamma(g: Builder, order: int, x: Tensor) -> Tensor:
    if not 0 <= order <= _HIGHEST_ORDER:
        raise UnsupportedError(f"an order outside 0 to {_HIGHEST_ORDER}")
    x = widened(g, x)
    if order < 2:
        return _trigamma(x) if order else digamma(x)
    x, sign = x.to(torch.float64), (-1) ** (order + 1)  # a power multiplies its base's error
    y = (x < 0).where(1 - x, x)
    powers = (reduce(operator.mul, [1 / (y + k)] * (order + 1)) for k in range(_SHIFT))
    inverse = 1 / (y + _SHIFT)
    tail = _asymptotic(order, inverse, 10) + math.factorial(order - 1)
    tail *= reduce(operator.mul, [inverse] * order)
    size = fma(reduce(operator.add, powers), math.factorial(order), tail)
    derivative = Polynomial([0, math.pi])  # of pi * cot(pi * x), in terms of that cotangent
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    reflected = -size - _polynomial(_cotangent(x), list(derivative.coef))
    is_pole = (x <= 0) & x.eq(x.apply("floor"))
    result = is_pole.where(sign * INF, (x < 0).where(reflected, size * sign))
    return x.eq(INF).where(math.nan, result)


# Chebyshev series, which are fitted to PyTorch's float64 functions while compiling


def _fitted(function: Exact, x: Tensor, low: float, high: float) -> Tensor:
    """A smooth `function`, for an `x` from `low` to `high`."""
    if x.dtype == torch.float64:
        raise UnsupportedError("float64, in which a fit is less accurate than its source")
    middle, half = (high + low) / 2, (high - low) / 2

    def sample(t: Any) -> Any:
        with torch_private.untraced():
            return function(torch.from_numpy(t * half + middle)).numpy()

    series = chebyshev.chebinterpolate(sample, 31)
    negligible = torch.finfo(x.dtype).eps / 16 * abs(series).max()
    first, *others = map(float, chebyshev.chebtrim(series, negligible))
    twice = fma(x, 2 / half, -2 * middle / half)
    total = previous = x.g.tensor(0, x.dtype)
    for coefficient in reversed(others):  # Clenshaw's recurrence
        total, previous = fma(twice, total, coefficient - previous), total
    return fma(twice * 0.5, total, first - previous)


def _far(function: Exact, x: Tensor, start: float) -> Tensor:
    """A `function` that falls as `1 / sqrt(x)`, for an `x` from `start` on."""
    return _fitted(lambda t: function(1 / t) / t.sqrt(), 1 / x, 0, 1 / start) / x.apply("sqrt")


@pointwise(aten.special_i0e)
def i0e(x: Tensor) -> Tensor:
    x = abs(x)
    near = _fitted(lambda t: special.i0e(t) * (1 + t).sqrt(), x, 0, 8) / (1 + x).apply("sqrt")
    return x.eq(0).where(1, (x <= 8).where(near, _far(special.i0e, x, 8)))


@pointwise(aten.special_i1e)
def i1e(x: Tensor) -> Tensor:
    size = abs(x)
    near = _fitted(lambda t: special.i1e(t) * (1 + t) / t, size, 0, 8) * size / (1 + size)
    return (size <= 8).where(near, _far(special.i1e, size, 8)).apply("copysign", x)


def _bessel_k(order: int, is_scaled: bool, x: Tensor) -> Tensor:
    """Near 0, K is a smooth function of `x^2`, but for a pole and a multiple of `I * log(x)`."""
    i, k = (getattr(special, f"modified_bessel_{kind}{order}") for kind in "ik")

    def factor(square: torch.Tensor) -> torch.Tensor:
        return i(square.sqrt()) * (-1 if order == 0 else square.sqrt())

    def smooth(square: torch.Tensor) -> torch.Tensor:
        t = square.sqrt()
        return k(t) * t**order - (t / 2).log() * factor(square)

    square = x * x
    multiple = _fitted(lambda t: factor(t) / t**order, square, 0, 4) * (square if order else 1)
    near = fma((x * 0.5).apply("log"), multiple, _fitted(smooth, square, 0, 4)) / (
        x if order else 1
    )
    far = _far(getattr(special, f"scaled_modified_bessel_k{order}"), x, 2)
    near, far = (near * x.apply("exp"), far) if is_scaled else (near, far * (-x).apply("exp"))
    return x.eq(0).where(INF, (x <= 2).where(near, far))


for _order, _scaled in ((0, ""), (1, ""), (0, "scaled_"), (1, "scaled_")):
    _op = getattr(aten, f"special_{_scaled}modified_bessel_k{_order}")
    pointwise(_op)(partial(_bessel_k, _order, bool(_scaled)))
