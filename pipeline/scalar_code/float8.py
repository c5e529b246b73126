"""Conversions between f32 and float8, on the bits, so that every GPU gives eager's results.

The hardware's own conversions saturate, where eager overflows to NaN or infinity.
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.scalar_code.indexing import compare

_NAN = 0x7F
_F32_INFINITY = 0x7F800000


@dataclass(frozen=True)
class Format:
    mantissa: int
    bias: int
    overflow: int  # the first code past the finite values


FORMATS = {"f8E4M3FN": Format(3, 7, _NAN), "f8E5M2": Format(2, 15, 0x7C)}


def _below(build: ir.Builder, bits: ir.Value, limit: int) -> ir.Value:
    return compare(build, "slt", bits, build.constant(limit, "i32"))


def _as_float(build: ir.Builder, op: str, bits: ir.Value, number: float) -> ir.Value:
    """The bits of what `op` makes of the f32 with these bits and `number`."""
    result = build.arith(op, build.value("arith.bitcast", [bits], "f32"), number)
    return build.value("arith.bitcast", [result], "i32")


def encode(build: ir.Builder, value: ir.Value, dtype: str) -> ir.Value:
    form, op = FORMATS[dtype], build.arith
    dropped = 23 - form.mantissa
    bits = build.value("arith.bitcast", [value], "i32")
    size = op("andi", bits, 0x7FFFFFFF)
    # Normal numbers: move the exponent's bias, and round the dropped bits to nearest even.
    odd = op("andi", op("shrui", size, dropped), 1)
    nudge = ((form.bias - 127) << 23) + (1 << dropped - 1) - 1
    rounded = op("shrui", op("addi", op("addi", size, nudge), odd), dropped)
    normal = op("minui", rounded, form.overflow)
    # Denormals: adding a number whose last place is worth one code makes the adder round.
    exponent = 24 - form.bias - form.mantissa
    denormal = op("subi", _as_float(build, "addf", size, 2.0**exponent), exponent + 127 << 23)
    code = op("select", _below(build, size, 128 - form.bias << 23), denormal, normal)
    code = op("select", _below(build, size, _F32_INFINITY + 1), code, _NAN)
    sign = op("andi", op("shrui", bits, 24), 0x80)
    return build.value("arith.trunci", [op("ori", code, sign)], "i8")


def decode(build: ir.Builder, value: ir.Value, dtype: str) -> ir.Value:
    form, op = FORMATS[dtype], build.arith
    bits = build.value("arith.extui", [value], "i32")
    shifted = op("shli", op("andi", bits, 0x7F), 23 - form.mantissa)
    finite = _as_float(build, "mulf", shifted, 2.0 ** (127 - form.bias))
    is_finite = _below(build, shifted, form.overflow << 23 - form.mantissa)
    size = op("select", is_finite, finite, op("ori", shifted, _F32_INFINITY))
    sign = op("shli", op("andi", bits, 0x80), 24)
    return build.value("arith.bitcast", [op("ori", size, sign)], "f32")
