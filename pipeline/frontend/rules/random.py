"""Dropout and the random factories, as pure functions of a seed and each element's address."""

import math
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import fma, is_probability, known
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.fx.strides import has_distinct_elements
from pipeline.symbolic import ExprLike

_NARROW_RANGE = 2**20  # up to here, 32 bits make integers that are uniform to one part in 4096


def _require(condition: Any, settings: dict[str, Any]) -> None:
    if settings.get("generator") is not None:
        raise UnsupportedError("an explicit generator")
    if not condition:
        raise UnsupportedError("arguments that PyTorch checks")


def _bits(g: Builder, part: int = 0) -> Tensor:
    """32 random bits for each element of the result. An op that needs more asks for a part 1."""
    out = g.first_out
    distinct = has_distinct_elements(out.shape, out.strides, g.bounds.nonnegative)
    strides = out.strides if distinct else symbolic.dense_strides(out.shape)
    address = symbolic.dot(position(len(out.shape)), strides)
    seed, number = g.stream()
    # As an argument, the stream's number lets all the layers of a model share one kernel.
    stream = g.op("scalar", [], (), torch.int64, symbol=g.symbols.on_host(str(2 * number + part)))
    counter, which = (g.iota(out.shape, index) for index in (address // 4, address % 4))
    return seed.apply("philox", counter, stream, which).to(torch.uint32)


def _wide_bits(g: Builder) -> Tensor:
    return _bits(g).to(torch.uint64) << 32 | _bits(g, 1).to(torch.uint64)


def _bits_for(g: Builder, dtype: torch.dtype) -> tuple[Tensor, int]:
    return (_wide_bits(g), 64) if dtype == torch.float64 else (_bits(g), 32)


def _float_type(g: Builder) -> torch.dtype:
    return torch.float64 if g.out.dtype == torch.float64 else torch.float32


def _unit(g: Builder, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1)."""
    (bits, width), digits = _bits_for(g, dtype), 53 if dtype == torch.float64 else 24
    return (bits >> (width - digits)).to(dtype) * 2.0**-digits


def _open_unit(g: Builder) -> Tensor:
    """Uniform in (0, 1), with finer steps near 0, where a logarithm magnifies them."""
    dtype = _float_type(g)
    bits, width = _bits_for(g, dtype)
    below_one = 1 - torch.finfo(dtype).eps / 2
    return fma(bits.to(dtype), 2.0**-width, 2.0 ** -(width + 1)).minimum(below_one)


def _gaussian(g: Builder, mean: Operand, deviation: Operand) -> Tensor:
    """By the inverse distribution function: the lowest bit is the sign, the others the tail."""
    dtype = _float_type(g)
    bits, width = _bits_for(g, dtype)
    tail = fma((bits >> 1).to(dtype), 2.0**-width, 2.0 ** -(width + 1)).apply("normcdfinv")
    standard = (bits & 1).eq(0).where(tail, -tail)
    return fma(standard, g.tensor(deviation, dtype), g.tensor(mean, dtype))


def _happens(g: Builder, chance: float) -> Tensor:
    limit = round(chance * 2**32)
    return g.tensor(limit > 0, torch.bool) if limit in (0, 2**32) else _bits(g) < limit


@rule(aten.uniform.default)
def uniform(g: Builder, like: Any, low: float = 0.0, high: float = 1.0, **settings: Any) -> Tensor:
    dtype = g.out.dtype
    _require(dtype.is_floating_point and known(low) <= known(high), settings)
    _require(max(-low, high, high - low) <= torch.finfo(dtype).max, settings)
    first, end = g.tensor(low, dtype), g.tensor(high, dtype)
    result = fma(_unit(g, _float_type(g)), end.widen() - first.widen(), first.widen()).to(dtype)
    return result.eq(end).where(first, result)  # rounding may reach the open end


@rule(aten.rand, aten.rand_like)
def rand(g: Builder, like: Any, **settings: Any) -> Tensor:
    _require(g.out.dtype.is_floating_point, settings)
    return _unit(g, g.out.dtype) if g.out.dtype.itemsize >= 4 else uniform(g, like)


@rule(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
@rule(aten.normal.float_float)
def normal(g: Builder, mean: Operand, std: Any = 1.0, *_: Any, **settings: Any) -> Tensor:
    _require(g.out.dtype.is_floating_point and (isinstance(std, Tensor) or std >= 0), settings)
    if isinstance(std, Tensor):
        g.require((std.widen() >= 0).expand(g.out.shape), "a standard deviation below 0")
    return _gaussian(g, mean, std)


@rule(aten.randn, aten.randn_like, aten.normal_functional.default)
def randn(
    g: Builder, like: Any, mean: Operand = 0.0, std: Operand = 1.0, **settings: Any
) -> Tensor:
    return normal(g, mean, std, **settings)


@rule(aten.log_normal.default)
def log_normal(
    g: Builder, like: Any, mean: float = 1.0, std: float = 2.0, **settings: Any
) -> Tensor:
    _require(known(std) > 0, settings)
    return normal(g, mean, std, **settings).apply("exp")


@rule(aten.exponential.default)
def exponential(g: Builder, like: Any, rate: float = 1.0, **settings: Any) -> Tensor:
    _require(g.out.dtype.is_floating_point and known(rate) > 0, settings)
    return _open_unit(g).apply("log") * (-1 / rate)


@rule(aten.geometric.default)
def geometric(g: Builder, like: Any, chance: float, **settings: Any) -> Tensor:
    _require(0 < known(chance) < 1, settings)
    return (_open_unit(g).apply("log") / math.log1p(-chance)).apply("ceil")


@rule(aten.cauchy.default)
def cauchy(
    g: Builder, like: Any, median: float = 0.0, sigma: float = 1.0, **settings: Any
) -> Tensor:
    _require(g.out.dtype.is_floating_point and known(sigma) > 0, settings)
    return fma(((_open_unit(g) - 0.5) * math.pi).apply("tan"), sigma, known(median))


@rule(aten.randint.low, aten.randint.low_generator)
def randint(g: Builder, low: ExprLike, high: ExprLike, *_: Any, **settings: Any) -> Tensor:
    dtype = g.out.dtype
    if dtype.is_floating_point:
        least, end = (sign * round(2 / torch.finfo(dtype).eps) for sign in (-1, 1))
    else:
        least, end = int(dtypes.extreme(dtype, False)), int(dtypes.extreme(dtype, True)) + 1
    fits = dtype == torch.int64 or (g.bounds.less(least - 1, low) and g.bounds.less(high, end + 1))
    _require(fits and g.bounds.less(low, high), settings)
    bits = _bits(g) if g.bounds.less(high - low, _NARROW_RANGE + 1) else _wide_bits(g)
    return bits.apply("mulhi", high - low).to(torch.int64) + low


@rule(aten.randint.default, aten.randint.generator)
def randint_from_zero(g: Builder, high: ExprLike, *_: Any, **settings: Any) -> Tensor:
    return randint(g, 0, high, **settings)


@rule(aten.randint_like, aten.random.to, getattr(aten.random, "from"))
def randint_like(g: Builder, like: Any, *limits: Any, **settings: Any) -> Tensor:
    _require(not any(limit is None or isinstance(limit, Tensor) for limit in limits), settings)
    return randint(g, *(0, *limits)[-2:], **settings)


@rule(aten.bernoulli)
def bernoulli(g: Builder, x: Tensor, chance: Any = None, **settings: Any) -> Tensor:
    chance = x if chance is None else chance
    if not isinstance(chance, Tensor):
        _require(0 <= known(chance) <= 1, settings)
        return _happens(g, chance)
    _require(chance.dtype.is_floating_point, settings)
    chance = chance.widen()
    g.require(is_probability(chance).expand(g.out.shape), "a probability outside [0, 1]")
    return _unit(g, chance.dtype) < chance


@rule(aten.native_dropout_backward)
def masked_scale(g: Builder, x: Tensor, mask: Tensor, scale: Operand) -> Tensor:
    x = x.widen()
    return x * mask.to(x.dtype) * g.tensor(scale, x.dtype)


@rule(aten.native_dropout)
def dropout(g: Builder, x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    if train is False:
        return [x, g.tensor(True, torch.bool)]
    _require(x.dtype.is_floating_point and 0 <= known(p) <= 1, {})
    if p == 1:
        return [g.tensor(0, x.dtype), g.tensor(False, torch.bool)]
    mask = _happens(g, 1 - p)
    return [masked_scale(g, x, mask, 1 / (1 - p)), mask]
