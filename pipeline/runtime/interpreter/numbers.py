"""How NumPy holds each element type, and the roundings that NumPy lacks.

A bf16 is held as the f32 of the same value, an i1 as a bool, and other integers as signed.
"""

from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

INTEGERS = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
FLOATS = {"f16": np.float16, "bf16": np.float32, "f32": np.float32, "f64": np.float64}
DTYPES: dict[str, np.dtype[Any]] = {k: np.dtype(v) for k, v in {**INTEGERS, **FLOATS}.items()}
STORED = {**DTYPES, "bf16": np.dtype(np.uint16)}
UNSIGNED: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def pointee(type: str) -> str | None:
    """The element type of a pointer type; None for any other type."""
    return type[len("!tt.ptr<") : -1] if type.startswith("!tt.ptr<") else None


def bits(x: Array) -> Array:
    return x.view(UNSIGNED[x.itemsize])


def garbage(type: str) -> Array:
    """What stands for an undefined value: it spoils a result, and is far out of bounds."""
    if type in FLOATS:
        return np.array(np.nan, DTYPES[type])
    return np.array(0x5A5A5A5A5A5A5A5A).astype(DTYPES[type])


def from_stored(x: Array, type: str) -> Array:
    return np.left_shift(x, 16, dtype=np.uint32).view(np.float32) if type == "bf16" else x


def to_stored(x: Array, type: str) -> Array:
    return (bits(x) >> 16).astype(np.uint16) if type == "bf16" else x


def _to_odd(nearest: Array, error: Array) -> Array:
    """Rounds `nearest + error` to odd, which a later rounding to fewer bits cannot tell from it."""
    inexact = (error != 0) & np.isfinite(error)
    overshot = inexact & (np.signbit(error) != np.signbit(nearest))
    return ((bits(nearest) - overshot) | inexact).view(nearest.dtype)


def rounded(x: Array, type: str) -> Array:
    """Rounds numbers of any dtype to a float type: once, to nearest even."""
    if type != "bf16":
        return x.astype(DTYPES[type], copy=False)
    single = x.astype(np.float32, copy=False)
    if x.dtype != np.float32 and x.itemsize >= 4:
        exact = x if x.dtype == np.float64 else x.astype(np.longdouble)
        single = _to_odd(single, exact - single)
    result = bits(single) >> 16
    result &= 1
    result += 0x7FFF
    result += bits(single)
    result &= 0xFFFF0000
    nan = np.isnan(single)
    if nan.any():
        result[nan] = 0x7FFF0000
    return result.view(np.float32)


def saturated(x: Array, type: str, signed: bool) -> Array:
    """Float to integer as PTX's `cvt.rzi`, whose narrowest result has 16 bits."""
    size = max(DTYPES[type].itemsize, 2)
    target = np.dtype(f"{'i' if signed else 'u'}{size}")
    limits = np.iinfo(target)
    wide = x.astype(np.float64)
    result = wide.astype(target)
    result[wide <= limits.min] = limits.min
    result[wide >= limits.max] = limits.max
    bits(result)[np.isnan(wide)] = 1 << (8 * size - 1) if 8 in (size, x.itemsize) else 0
    return result.astype(DTYPES[type])


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _rational_fma(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return np.inf if exact > 0 else -np.inf


def _double_fma(a: Array, b: Array, c: Array) -> Array:
    """The exact product as two doubles, whose small parts are summed with rounding to odd."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a1, a0), (b1, b0) = _halves(a), _halves(b)
    lost = ((a1 * b1 - product) + a1 * b0 + a0 * b1) + a0 * b0
    high, low = _two_sum(c, product)
    result = high + _to_odd(*_two_sum(low, lost))
    ordinary = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(ordinary, np.where(np.isfinite(c), result, c), product + c)
    # The error terms themselves overflow or underflow at the ends of the range.
    extreme = ordinary & np.isfinite(c) & (~np.isfinite(result) | (np.abs(product) < 2.0**-900))
    result[extreme] = [_rational_fma(*abc) for abc in zip(a[extreme], b[extreme], c[extreme])]
    return result


def fma(a: Array, b: Array, c: Array, type: str) -> Array:
    """`a * b + c`, rounded once."""
    if type == "f64":
        return _double_fma(a, b, c)
    product = np.multiply(a, b, dtype=np.float64)  # exact
    return rounded(_to_odd(*_two_sum(product, c.astype(np.float64))), type)


def high_product(a: Array, b: Array) -> Array:
    """The upper half of the unsigned product."""
    x, y = bits(a).astype(np.uint64), bits(b).astype(np.uint64)
    if a.itemsize < 8:
        return (x * y >> 8 * a.itemsize).astype(a.dtype)
    x1, x0, y1, y0 = x >> 32, x & 0xFFFFFFFF, y >> 32, y & 0xFFFFFFFF
    middle = x1 * y0 + (x0 * y0 >> 32)
    carry = x0 * y1 + (middle & 0xFFFFFFFF)
    return (x1 * y1 + (middle >> 32) + (carry >> 32)).astype(a.dtype)
