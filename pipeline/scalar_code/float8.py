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


class _Bits:
    """Arithmetic on i32 values and Python integers."""

    def __init__(self, build: ir.Builder) -> None:
        self.build = build

    def value(self, operand: ir.Value | int) -> ir.Value:
        return self.build.constant(operand, "i32") if isinstance(operand, int) else operand

    def __call__(self, op: str, *operands: ir.Value | int) -> ir.Value:
        return self.build.value(f"arith.{op}", [self.value(v) for v in operands], "i32")

    def below(self, a: ir.Value, limit: int) -> ir.Value:
        return compare(self.build, "slt", a, self.value(limit))

    def as_float(self, op: str, bits: ir.Value, number: float) -> ir.Value:
        operands = [
            self.build.value("arith.bitcast", [bits], "f32"),
            self.build.constant(number, "f32"),
        ]
        return self("bitcast", self.build.value(f"arith.{op}", operands, "f32"))


def encode(build: ir.Builder, value: ir.Value, dtype: str) -> ir.Value:
    form, op = FORMATS[dtype], _Bits(build)
    dropped = 23 - form.mantissa
    bits = op("bitcast", value)
    size = op("andi", bits, 0x7FFFFFFF)
    # Normal numbers: move the exponent's bias, and round the dropped bits to nearest even.
    odd = op("andi", op("shrui", size, dropped), 1)
    nudge = ((form.bias - 127) << 23) + (1 << dropped - 1) - 1
    normal = op(
        "minui", op("shrui", op("addi", op("addi", size, nudge), odd), dropped), form.overflow
    )
    # Denormals: adding a number whose last place is worth one code makes the adder round.
    exponent = 24 - form.bias - form.mantissa
    denormal = op("subi", op.as_float("addf", size, 2.0**exponent), exponent + 127 << 23)
    code = op("select", op.below(size, 128 - form.bias << 23), denormal, normal)
    code = op("select", op.below(size, _F32_INFINITY + 1), code, _NAN)
    return build.value(
        "arith.trunci", [op("ori", code, op("andi", op("shrui", bits, 24), 0x80))], "i8"
    )


def decode(build: ir.Builder, value: ir.Value, dtype: str) -> ir.Value:
    form, op = FORMATS[dtype], _Bits(build)
    bits = op("extui", value)
    shifted = op("shli", op("andi", bits, 0x7F), 23 - form.mantissa)
    finite = op.as_float("mulf", shifted, 2.0 ** (127 - form.bias))
    size = op(
        "select",
        op.below(shifted, form.overflow << 23 - form.mantissa),
        finite,
        op("ori", shifted, _F32_INFINITY),
    )
    return build.value(
        "arith.bitcast", [op("ori", size, op("shli", op("andi", bits, 0x80), 24))], "f32"
    )
