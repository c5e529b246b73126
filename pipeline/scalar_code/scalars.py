"""The scalar code of each of `graph.POINTWISE`, in `arith`, `math` and `kern.math`.

Dtypes are the graph's. In a kernel, integers carry no sign and float8 is a byte.
"""

from collections.abc import Sequence

from pipeline import ir
from pipeline.dialects import graph
from pipeline.dialects.base import ELEMENT_BYTES, is_float
from pipeline.scalar_code import float8, philox
from pipeline.scalar_code.indexing import compare

_FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}  # of `arith.cmpf`
_FLOAT_OPS = {
    **{fn: f"arith.{fn}f" for fn in ("add", "sub", "mul", "div", "rem", "neg")},
    "min": "arith.minimumf",
    "max": "arith.maximumf",
    "abs": "math.absf",
    "fma": "math.fma",
}
_INTEGER_OPS = {fn: f"arith.{fn}i" for fn in ("add", "sub", "mul", "and", "or", "xor", "shl")}
_BOOLEAN_OPS = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}
# Triton has these on 16-bit floats. A sum or a product rounds the same with or without f32 between,
# and the others do not round.
_NATIVE_NARROW = ("add", "sub", "mul", "neg", "abs", "min", "max", *graph.COMPARISONS)


def register_type(dtype: str) -> str:
    return "i8" if dtype in float8.FORMATS else dtype.removeprefix("u")


def memory_type(dtype: str) -> str:
    return "i8" if dtype == "i1" else register_type(dtype)


def _is_unsigned(dtype: str) -> bool:
    return dtype.startswith("u") or dtype == "i1"


def _bits(dtype: str) -> int:
    return 1 if dtype == "i1" else 8 * ELEMENT_BYTES[dtype]


def constant(build: ir.Builder, number: float, dtype: str) -> ir.Value:
    if dtype in float8.FORMATS:
        return cast(build, build.constant(number, "f32"), "f32", dtype)
    if dtype in ("f16", "bf16"):  # eager rounds a Python float to f32 first
        number = ir.rounded(number, "f32")
    return build.constant(number, register_type(dtype))


def pointwise(
    build: ir.Builder, fn: str, args: Sequence[ir.Value], source: str, result: str
) -> ir.Value:
    """`source` is the dtype of the last operand."""
    type = register_type(result)
    if fn == "cast":
        return cast(build, args[0], source, result)
    if fn == "bitcast":
        bits = _bitcast(build, to_memory(build, args[0], source), memory_type(result))
        return from_memory(build, bits, result)
    if fn == "select":
        return build.value("arith.select", args, type)
    if not is_float(source):
        return _integer(build, fn, args, source)
    if source in float8.FORMATS or (_bits(source) == 16 and fn not in _NATIVE_NARROW):
        wide = [cast(build, arg, source, "f32") for arg in args]
        if fn in graph.COMPARISONS:
            return pointwise(build, fn, wide, "f32", result)
        return cast(build, pointwise(build, fn, wide, "f32", "f32"), "f32", result)
    if fn in graph.COMPARISONS:
        return build.value("arith.cmpf", args, "i1", predicate=_FLOAT_PREDICATES[fn])
    if fn in _FLOAT_OPS:
        return build.value(_FLOAT_OPS[fn], args, type)
    return build.value("kern.math", args, type, fn=fn)


def _integer(build: ir.Builder, fn: str, args: Sequence[ir.Value], dtype: str) -> ir.Value:
    type, sign = register_type(dtype), "u" if _is_unsigned(dtype) else "s"
    if dtype == "i1":
        fn = _BOOLEAN_OPS.get(fn, fn)
    if fn in graph.COMPARISONS:
        return compare(build, fn if fn in ("eq", "ne") else sign + fn, *args)
    match fn:
        case "neg":
            return build.arith("subi", 0, *args)
        case "not":
            return build.arith("xori", *args, -1)
        case "abs":
            return args[0] if sign == "u" else build.value("math.absi", args, type)
        case "min" | "max" | "shr":
            return build.arith(f"{fn}{sign}i", *args)
        case "div" | "rem":
            return _divide(build, f"{fn}{sign}i", *args)
        case "fma":
            return _integer(build, "add", [_integer(build, "mul", args[:2], dtype), args[2]], dtype)
        case "philox":
            return philox.word(build, *args)
        case "mulhi" | "implied":
            return build.value("kern.math", args, type, fn=fn)
    return build.value(_INTEGER_OPS[fn], args, type)


def _divide(build: ir.Builder, op: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """Dead lanes hold zeros, and LLVM may assume that no division by zero happens."""
    zero = build.constant(0, ir.type_of(b))
    by_zero = compare(build, "eq", b, zero)
    divisor = build.arith("select", by_zero, 1, b)
    return build.arith("select", by_zero, zero, build.arith(op, a, divisor))


def _bitcast(build: ir.Builder, value: ir.Value, type: str) -> ir.Value:
    return value if ir.type_of(value) == type else build.value("arith.bitcast", [value], type)


def to_memory(build: ir.Builder, value: ir.Value, dtype: str) -> ir.Value:
    return cast(build, value, "i1", "i8") if dtype == "i1" else value


def from_memory(build: ir.Builder, value: ir.Value, dtype: str) -> ir.Value:
    return cast(build, value, "i8", "i1") if dtype == "i1" else value


def cast(build: ir.Builder, value: ir.Value, source: str, result: str) -> ir.Value:
    """Converts as eager does: every float narrower than f32 is reached, and left, through f32."""
    type = register_type(result)
    if source == result:
        return value
    narrow = [dtype for dtype in (source, result) if is_float(dtype) and _bits(dtype) < 32]
    if narrow and "f32" not in (source, result):
        return cast(build, cast(build, value, source, "f32"), "f32", result)
    if source in float8.FORMATS:
        return float8.decode(build, value, source)
    if result in float8.FORMATS:
        return float8.encode(build, value, result)
    if result == "i1":
        return pointwise(build, "ne", [value, constant(build, 0, source)], source, "i1")
    growth = _bits(result) - _bits(source)
    if is_float(source) and is_float(result):
        return build.value("arith.extf" if growth > 0 else "arith.truncf", [value], type)
    if is_float(result):
        return _integer_to_float(build, value, source, result)
    if is_float(source):
        wide = "i32" if _bits(result) <= 32 and not _is_unsigned(result) else "i64"
        op = "arith.fptoui" if result == "ui64" else "arith.fptosi"
        return cast(build, build.value(op, [value], wide), wide, result)
    if growth == 0:
        return value
    extend = "arith.extui" if _is_unsigned(source) else "arith.extsi"
    return build.value(extend if growth > 0 else "arith.trunci", [value], type)


def _integer_to_float(build: ir.Builder, value: ir.Value, source: str, result: str) -> ir.Value:
    if source == "i1":
        return build.arith("select", value, build.constant(1, result), 0)
    unsigned = _is_unsigned(source)
    if result == "f32" and _bits(source) >= 32:
        # `arith.sitofp` would be folded with a later narrowing, into one rounding instead of two.
        fn = "uint_to_float" if unsigned else "int_to_float"
        return build.value("kern.math", [value], result, fn=fn)
    return build.value("arith.uitofp" if unsigned else "arith.sitofp", [value], result)
