"""What pointwise rules share: eager's type promotion, and the `@pointwise` decorator."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import torch

from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import Rule, rule

INF = math.inf
LOG2_E = math.log2(math.e)


def is_number(operand: Operand) -> bool:
    """Whether eager's kernel takes this argument of a rule by value, not from device memory."""
    if isinstance(operand, Placed):
        return operand.layout.device != operand.g.device
    return not isinstance(operand, Tensor) or operand.ndim == 0


def known(number: Any) -> float:
    """An argument that selects the formula, and so may not be symbolic."""
    if not isinstance(number, int | float):
        raise UnsupportedError("an argument that must be a real constant")
    return number


def common_dtype(*operands: Operand) -> torch.dtype:
    """As `torch.result_type`: 0-d tensors, and then numbers, only count if of a higher kind."""
    tiers: tuple[list[torch.dtype], ...] = ([], [], [])
    for x in operands:
        if isinstance(x, Placed):
            tiers[x.ndim == 0].append(x.dtype)
        elif isinstance(x, float) or (isinstance(x, Tensor) and x.dtype.is_floating_point):
            tiers[2].append(torch.get_default_dtype())
        else:
            tiers[2].append(torch.bool if isinstance(x, bool) else torch.int64)
    found = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return max(found, key=lambda dtype: (dtype.is_floating_point, dtype != torch.bool))


def widened(g: Builder, operand: Operand) -> Tensor:
    """An operand in the result's compute type. Only tensors are rounded to the result's first."""
    dtype = g.first_out.dtype
    return g.tensor(operand, dtypes.compute_type(dtype) if is_number(operand) else dtype).widen()


def rounded(g: Builder, operand: Operand, dtype: torch.dtype | None = None) -> Tensor:
    """An operand in `dtype`, by default the result's. Nothing computes in float8, so it widens."""
    x = g.tensor(operand, dtype or g.first_out.dtype)
    return x.widen() if x.dtype.itemsize == 1 else x


def for_one_operation(g: Builder, *operands: Operand) -> list[Tensor]:
    """Operands of a lone `+`, `-` or `*`, which gives the same in 16 bits as by way of 32."""
    narrow = is_half(g) and all(_fits(x, g.out.dtype) for x in operands)
    return [rounded(g, x) if narrow else widened(g, x) for x in operands]


def _fits(operand: Operand, dtype: torch.dtype) -> bool:
    if not isinstance(operand, int | float):
        return not is_number(operand)
    if not abs(operand) <= 65504:
        return False
    if dtype == torch.float16:
        return struct.unpack("e", struct.pack("e", operand))[0] == operand
    return struct.unpack("<f", b"\0\0" + struct.pack("<f", operand)[2:])[0] == operand


def pointwise(*ops: Any, cast: Callable[..., Tensor] = widened) -> Callable[[Rule], Rule]:
    """Registers a formula. It gets no `g`, and each tensor or number as a tensor, by `cast`."""

    def register(formula: Rule) -> Rule:
        def apply(g: Builder, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
            def convert(x: Any) -> Any:
                return x if x is None or isinstance(x, str) else cast(g, x)

            return formula(*map(convert, args), **{k: convert(x) for k, x in kwargs.items()})

        rule(*ops)(apply)
        return formula

    return register


def fma(a: Operand, b: Operand, c: Operand) -> Tensor:
    """`a * b + c`, rounded once."""
    g = next(x.g for x in (a, b, c) if isinstance(x, Tensor))
    x, y, z = g.operands(a, b, c)
    return x.apply("fma", y, z) if x.dtype.is_floating_point else x * y + z


def weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight.to(x.dtype)


def is_probability(x: Tensor) -> Tensor:
    return (x >= 0) & (x <= 1)


def require_fit(g: Builder, value: Operand, mask: Tensor | None = None) -> None:
    """Asserts that the result's dtype holds a 0-d tensor which eager takes as a scalar.

    With the `mask` of the elements that get it, the assertion can share their kernel.
    """
    dtype = g.out.dtype
    if not isinstance(value, Placed) or torch.bool in (dtype, value.dtype):
        return
    own, limits = (
        torch.finfo(d) if d.is_floating_point else torch.iinfo(d) for d in (value.dtype, dtype)
    )
    if own.max <= limits.max:
        return
    x = value.to(torch.float64)
    fits = (x >= (limits.min or -limits.max)) & (x <= limits.max)  # a negative integer may wrap
    if dtype.is_floating_point:
        fits |= ~(abs(x) < INF)
    if mask is not None:
        fits |= ~mask.to(torch.bool).expand(g.out.shape)
    g.require(fits, f"a value that overflows {dtype}")


def reciprocal_of(g: Builder, number: Operand, dtype: torch.dtype) -> Tensor:
    """The factor that eager multiplies by in order to divide by `number`."""
    if isinstance(number, int | float):
        return g.tensor(1 / number if number else math.copysign(INF, number), dtype)
    return (1 / g.tensor(number, torch.float64)).to(dtype)


# A 16-bit result hides the last bits of float32, so these take cheaper instructions for it.


def is_half(g: Builder) -> bool:
    return g.first_out.dtype in (torch.float16, torch.bfloat16)


def quotient(a: Operand, b: Tensor) -> Tensor:
    """For a divisor that is 0, infinite, or between 2^-126 and 2^126 in size."""
    return b.g.apply("fast_div" if is_half(b.g) else "div", a, b)


def exponential(x: Tensor) -> Tensor:
    return x.apply("fast_exp" if is_half(x.g) else "exp")
