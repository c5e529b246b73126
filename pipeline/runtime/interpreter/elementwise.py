"""The ops that need nothing but their operands, each as a function of arrays.

An array has a leading dimension over programs, then one for each of its tensor's. Any of these has
size 1 where the value does not vary along it, so that broadcasts cost nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pipeline import ir
from pipeline.dialects.tt import ASSEMBLY, PRECISIONS, element_of, shape_of
from pipeline.errors import UnsupportedError
from pipeline.runtime.interpreter import libdevice, memory, numbers
from pipeline.runtime.interpreter.errors import Fault
from pipeline.runtime.interpreter.libdevice import Function
from pipeline.runtime.interpreter.numbers import DTYPES, Array, bits, pointee, rounded


def with_rank(x: Array, rank: int) -> Array:
    """A scalar's array as that of a tensor of `rank` dimensions."""
    return x.reshape((-1,) + (1,) * rank)


def _signed(x: Array) -> Array:
    return -x.view(np.int8) if x.dtype == np.bool_ else x


def _on_unsigned(function: Function) -> Function:
    return lambda a, b: function(bits(a), bits(b)).view(a.dtype)


def _unless(undefined: Array, result: Array) -> Array:
    if not undefined.any():
        return result
    return np.where(undefined, numbers.garbage(f"i{8 * result.itemsize}"), result)


def _division(function: Function) -> Function:
    return lambda a, b: _unless(b == 0, function(a, b))


def _shift(function: Function) -> Function:
    return lambda a, b: _unless(bits(b) >= 8 * b.itemsize, function(a, b))


def _truncated_quotient(a: Array, b: Array) -> Array:
    if a.min() >= 0 and b.min() >= 0:
        return a // b
    return (a - np.fmod(a, b)) // b


def _remainder(a: Array, b: Array) -> Array:
    # NumPy divides by a uniform value many times faster than it takes a remainder.
    return a - _truncated_quotient(a, b) * b


def _ceiling_quotient(a: Array, b: Array) -> Array:
    return a // b + (a % b != 0)


def _extremum(choose: Function, sign: Function) -> Function:
    """Orders -0 below +0, which NumPy leaves open."""

    def run(a: Array, b: Array) -> Array:
        result, tie = choose(a, b), a == b
        return np.where(tie, sign(bits(a), bits(b)).view(a.dtype), result) if tie.any() else result

    return run


BITWISE: dict[str, Any] = {
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}
_INTEGER: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _division(_truncated_quotient),
    "arith.divui": _division(_on_unsigned(np.floor_divide)),
    "arith.remsi": _division(_remainder),
    "arith.remui": _division(_on_unsigned(_remainder)),
    "arith.floordivsi": _division(np.floor_divide),
    "arith.ceildivsi": _division(_ceiling_quotient),
    "arith.ceildivui": _division(_on_unsigned(_ceiling_quotient)),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.shli": _shift(np.left_shift),
    "arith.shrsi": _shift(np.right_shift),
    "arith.shrui": _shift(_on_unsigned(np.right_shift)),
    "math.absi": np.abs,
    "tt.mulhiui": numbers.high_product,
}
_ROUNDING: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "tt.precise_divf": np.divide,
}
_EXACT: dict[str, Function] = {
    "arith.maximumf": _extremum(np.maximum, np.bitwise_and),
    "arith.minimumf": _extremum(np.minimum, np.bitwise_or),
    "arith.maxnumf": _extremum(np.fmax, np.bitwise_and),
    "arith.minnumf": _extremum(np.fmin, np.bitwise_or),
    "arith.negf": np.negative,
    "math.absf": np.abs,
    "tt.broadcast": lambda x: x,
}
_NATIVE_MATH = "exp exp2 log log2 sin cos sqrt rsqrt erf floor ceil"
_MATH = {f"math.{name}": libdevice.function(name) for name in _NATIVE_MATH.split()}

# The ops that Triton lowers for some types only.
_ONLY_FOR = {
    "tt.precise_divf": ("f32",),
    "tt.mulhiui": ("i32", "i64"),
    **dict.fromkeys(_MATH, ("f32", "f64")),
}

# In the order of `arith`'s predicates.
_ORDERS: list[Function] = [np.less, np.less_equal, np.greater, np.greater_equal]
_INTEGER_PREDICATES: list[Function] = [
    np.equal,
    np.not_equal,
    *(partial(lambda f, a, b: f(_signed(a), _signed(b)), order) for order in _ORDERS),
    *(partial(lambda f, a, b: f(bits(a), bits(b)), order) for order in _ORDERS),
]
_FLOAT_PREDICATES: list[Function] = [
    lambda a, b: np.zeros_like(a == b),
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: (a == a) & (b == b),
    lambda a, b: ~((a < b) | (a > b)),
    lambda a, b: ~(a <= b),
    lambda a, b: ~(a < b),
    lambda a, b: ~(a >= b),
    lambda a, b: ~(a > b),
    np.not_equal,
    lambda a, b: (a != a) | (b != b),
    lambda a, b: np.ones_like(a == b),
]

# Each takes the operand and the result's type.
_CASTS: dict[str, Callable[[Array, str], Array]] = {
    "arith.extsi": lambda x, type: _signed(x).astype(DTYPES[type]),
    "arith.extui": lambda x, type: bits(x).astype(DTYPES[type]),
    "arith.trunci": lambda x, type: (x & 1 if type == "i1" else x).astype(DTYPES[type]),
    "arith.extf": rounded,
    "arith.truncf": rounded,
    "arith.sitofp": lambda x, type: rounded(_signed(x), type),
    "arith.uitofp": lambda x, type: rounded(bits(x), type),
    "arith.fptosi": partial(numbers.saturated, signed=True),
    "arith.fptoui": partial(numbers.saturated, signed=False),
}


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


# An approximate instruction gives the nearest f32 here.
_INSTRUCTIONS: dict[str, Function] = {
    ASSEMBLY["exp2"]: lambda x: _flushed(libdevice.function("exp2")(x)),
    ASSEMBLY["reciprocal"]: lambda x: _flushed(1 / _flushed(x)),
    ASSEMBLY["tanh"]: libdevice.function("tanh"),
    ASSEMBLY["round_to_bf16"]: partial(rounded, type="bf16"),
}


def _select(condition: Array, a: Array, b: Array) -> Array:
    if condition.all():
        return a
    if condition.ndim < a.ndim:
        condition = with_rank(condition, a.ndim - 1)
    return np.where(condition, a, b)


def _bitcast(source: str, result: str) -> Function:
    old, new = pointee(source), pointee(result)
    if old and new:
        return partial(memory.retyped, old=old, new=new)
    if old or new or source.lstrip("bfi") != result.lstrip("bfi"):
        raise Fault(f"cannot take the bits of {source} as {result}")
    stored = numbers.STORED[result]
    return lambda x: numbers.from_stored(numbers.to_stored(x, source).view(stored), result)


def _dot(op: ir.Op, type: str) -> Function:
    """Sums exactly, and rounds once. Tensor cores cut an f32 to TF32 without rounding."""
    shapes, precision = list(map(shape_of, op.operands)), ir.get(op, "inputPrecision")
    is_cut = element_of(op.operands[0]) == "f32" and precision == PRECISIONS["tf32"]

    def dot(left: Array, right: Array, start: Array) -> Array:
        factors = []
        for x, shape in zip((left, right), shapes):
            x = (bits(np.ascontiguousarray(x)) >> 13 << 13).view(x.dtype) if is_cut else x
            factors.append(np.broadcast_to(x, (len(x), *shape)).astype(np.float64))
        total = factors[0] @ factors[1] + start
        return total.astype(np.int64).astype(np.int32) if type == "i32" else rounded(total, type)

    return dot


def constant(op: ir.Op) -> Array:
    """The value of an `arith.constant` or a `tt.make_range`."""
    if op.name == "tt.make_range":
        return np.arange(ir.get(op, "start"), ir.get(op, "end"), dtype=np.int32)[None]
    attr: Any = op.attributes["value"]
    rank = len(shape_of(op.result))
    if rank:
        if not attr.is_splat:
            raise Fault("Triton takes only tensor constants that are splats")
        attr = attr.get_splat_value()
    with np.errstate(all="ignore"):
        return with_rank(np.array(attr.value).astype(DTYPES[element_of(op.result)]), rank)


def function(op: ir.Op) -> Function:
    """What `op` computes. Raises for an op that Triton cannot lower."""
    name = op.name
    for flag in ("isExact", "nonNeg"):
        if flag in op.attributes:
            raise Fault(f"Triton rejects the flag {flag}")
    type = element_of(op.result) if len(op.results) == 1 else ""
    if type not in _ONLY_FOR.get(name, (type,)):
        raise Fault(f"Triton cannot lower this op on {type}")
    if name in _INTEGER and type == "i1":
        return lambda *xs: (_INTEGER[name](*map(_signed, xs)) & 1).astype(np.bool_)
    if name in _ROUNDING and type == "bf16":
        return lambda a, b: rounded(_ROUNDING[name](a, b), type)
    if name in _CASTS:
        return lambda x: _CASTS[name](x, type)
    for table in (_INTEGER, BITWISE, _ROUNDING, _EXACT, _MATH):
        if name in table:
            return table[name]
    match name:
        case "arith.cmpi":
            return _INTEGER_PREDICATES[ir.get(op, "predicate")]
        case "arith.cmpf":
            return _FLOAT_PREDICATES[ir.get(op, "predicate")]
        case "arith.select":
            return _select
        case "math.fma":
            return partial(numbers.fma, type=type)
        case "tt.addptr":
            return np.add
        case "tt.splat":
            return partial(with_rank, rank=len(shape_of(op.result)))
        case "tt.expand_dims":
            index = (slice(None),) * (ir.get(op, "axis") + 1) + (None,)
            return lambda x: x[index]
        case "tt.reshape":
            old, new = shape_of(op.operands[0]), shape_of(op.result)
            return lambda x: np.broadcast_to(x, (len(x), *old)).reshape(len(x), *new)
        case "tt.trans":
            order = [0, *(dim + 1 for dim in op.attributes["order"])]
            return lambda x: x.transpose(order)
        case "tt.dot":
            return _dot(op, type)
        case "tt.bitcast":
            return _bitcast(element_of(op.operands[0]), type)
        case "tt.extern_elementwise":
            return libdevice.resolve(ir.get(op, "symbol"), [*map(element_of, op.operands)], type)
        case "tt.elementwise_inline_asm":
            if (text := ir.get(op, "asm_string")) not in _INSTRUCTIONS:
                raise UnsupportedError(f"the interpreter lacks {text!r}: run this kernel on a GPU")
            return _INSTRUCTIONS[text]
    raise Fault("is not among the ops that Triton lowers")
