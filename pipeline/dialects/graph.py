"""The `graph` dialect: tensors as values with symbolic sizes, and no place in memory.

`read`, `write` and `scatter` connect them to `host` buffers, in program order. An index map is a
list of expressions over `d0, d1, ...`, the position in the result, and `i0, i1, ...`, the elements
of the index operands there. Operands broadcast as in NumPy, where a size is the constant 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pipeline import ir, symbolic
from pipeline.dialects import formulas, host
from pipeline.dialects.base import ELEMENT_BYTES, CheckedDialect, Pure, Reads, is_float, require
from pipeline.dialects.fields import Array, Integer, Operand, Operands, Result, Results, String
from pipeline.symbolic import Expr

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY_MATH = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt cbrt sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc erfcx erfinv erfcinv lgamma normcdf normcdfinv cyl_bessel_i0 "
    "cyl_bessel_i1 j0 j1 y0 y1 floor ceil trunc rint"
)
# The pointwise functions that Triton takes from CUDA's libdevice.
MATH = {
    **dict.fromkeys(_UNARY_MATH.split(), 1),
    **dict.fromkeys(("pow", "atan2", "hypot", "copysign", "nextafter"), 2),
}
# The GPU's approximate instructions for f32. On f64, each is the function without the prefix.
# `fast_div` is within two units in the last place if the divisor and its reciprocal are normal,
# and takes either as 0 if it is subnormal. `fast_exp` of x is within 6 + 2|x| units, and
# `fast_exp2` within two, with 0 for a subnormal result. `fast_tanh` has a relative error of 2^-11.
FAST = {"fast_div": 2, "fast_exp": 1, "fast_exp2": 1, "fast_tanh": 1}

# Float operands are never float8, and those of `MATH` and `FAST` are f32 or f64.
# Integers wrap, and `div` and `rem` truncate and give 0 for a divisor of 0.
# `min` and `max` propagate NaN. Shifting by the width or more is undefined.
# `mulhi` is the upper half of an unsigned product.
# `implied` of a boolean may be that boolean or true: the program gives the same result either way.
# `philox(key, low, high, n)`, on i64, is word n of Philox4x32-10 for the counter (low, high).
POINTWISE = {
    **dict.fromkeys(("cast", "bitcast", "neg", "abs", "not", "implied"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "min", "max"), 2),
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", "mulhi", *COMPARISONS), 2),
    "fma": 3,
    "select": 3,
    "philox": 4,
    **FAST,
    **MATH,
}

# About how many of the GPU's instructions a function takes. Any other takes one.
INSTRUCTIONS = {
    **dict.fromkeys(MATH, 20),
    **dict.fromkeys(("sin", "cos", "tan", "pow", "lgamma", "philox"), 45),
    **dict.fromkeys(("exp", "exp2", "div", "rem", "sqrt"), 8),
    **dict.fromkeys(FAST, 3),
    **dict.fromkeys(("rsqrt", "floor", "ceil", "trunc", "rint"), 2),
}

# Each reduction combines tuples of some length into one, so it can also combine its own results.
# For `argmax` and `argmin` that is (value, position): the first NaN wins, then the lowest position.
# For `moments` it is (mean, sum of squared deviations, count). For `softmax` it is (m, s), standing
# for s * exp(m), where m is the largest; `fast_softmax` uses `fast_exp`.
REDUCTIONS = {
    **dict.fromkeys(("sum", "prod", "max", "min"), 1),
    **dict.fromkeys(("argmax", "argmin", "softmax", "fast_softmax"), 2),
    "moments": 3,
}
# `argmax` and `argmin` scans take the last of equal values, as `cummax` does.
SCANS = {kind: REDUCTIONS[kind] for kind in ("sum", "prod", "max", "min", "argmax", "argmin")}
SCANS["logaddexp"] = 1
# For the operands of a product, the type of its sums.
CONTRACTED = {"f16": "f32", "bf16": "f32", "f32": "f32", "i8": "i32"}
SCATTERS = ("set", "sum", "prod", "max", "min")
VOCABULARY = ("MATH", "FAST", "POINTWISE", "REDUCTIONS", "SCANS", "SCATTERS")  # for the manual


class Dialect(CheckedDialect, name="graph"):
    pass


class TensorType(Dialect.Type, name="tensor"):
    """`!graph.tensor<"4, s0", f32>`. Integers are signed unless spelt `ui8`; `i1` is a boolean."""

    sizes: String
    dtype: Any


@dataclass(frozen=True)
class Tensor:
    """The contents of a `!graph.tensor` type."""

    shape: tuple[Expr, ...]
    dtype: str

    def __str__(self) -> str:
        return f'!graph.tensor<"{symbolic.join(self.shape)}", {self.dtype}>'


@lru_cache(maxsize=16384)
def _contents(type: ir.Type) -> Tensor:
    if not isinstance(type, TensorType):
        raise ValueError(f"expects a tensor, found {type}")
    require(str(type.dtype) in ELEMENT_BYTES, f"cannot hold elements of type {type.dtype}")
    return Tensor(symbolic.parse_list(String(type.sizes).value), str(type.dtype))


def tensor_of(value: ir.Value) -> Tensor:
    return _contents(value.type)


def position(rank: int) -> list[Expr]:
    """`d0, d1, ...`: the identity map."""
    return [symbolic.symbol(f"d{dim}") for dim in range(rank)]


def margins(index: Sequence[Expr], shape: Sequence[Expr]) -> list[Expr]:
    """None of these is negative exactly where `index` lies inside `shape`."""
    return [margin for at, size in zip(index, shape) for margin in (at, size - 1 - at)]


def joint_shape(left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    """What two shapes of one rank broadcast to."""
    return tuple(other if size == 1 else size for size, other in zip(left, right))


def scan_kinds(kind: str) -> dict[str, int]:
    """`SCANS`, and `kind` too if it is a formula."""
    if formula := formulas.parse(kind):
        formula.check(POINTWISE)
    return {kind: len(formula.dtypes)} if formula else SCANS


def check_contraction(operand: str, result: str, precision: str) -> None:
    require(operand in CONTRACTED, f"cannot multiply elements of type {operand}")
    require(result == CONTRACTED[operand], f"expects a result of type {CONTRACTED[operand]}")
    require(precision in ("ieee", "tf32"), f"has the unknown precision '{precision}'")


def _check_broadcast(values: Sequence[ir.Value], shape: tuple[Expr, ...]) -> None:
    for value in values:
        sizes = tensor_of(value).shape
        fits = all(size in (1, full) for size, full in zip(reversed(sizes), reversed(shape)))
        if not fits or len(sizes) > len(shape):
            raise ValueError(f"cannot broadcast {list(sizes)} to {list(shape)}")


def _check_map(op: ir.Op, entries: int, rank: int, indices: int = 0) -> None:
    index = symbolic.parse_list(ir.get(op, "map"))
    require(len(index) == entries, f"expects a map with {entries} entries, found {len(index)}")
    limits = {"d": rank, "i": indices}
    for name in frozenset().union(*(entry.symbols for entry in index)):
        if name[0] in limits and name[1:].isdigit():
            require(int(name[1:]) < limits[name[0]], f"has a map that names '{name}'")


def _check_same_dtype(*values: ir.Value) -> None:
    dtypes = sorted({tensor_of(value).dtype for value in values})
    require(len(dtypes) == 1, f"expects one element type, found {dtypes}")


def _check_indices(op: ir.Op, indices: Sequence[ir.Value], shape: tuple[Expr, ...]) -> None:
    _check_broadcast(indices, shape)
    require(all(tensor_of(i).dtype == "i64" for i in indices), "expects indices of type i64")
    limits = symbolic.parse_list(ir.get(op, "limits"))
    require(len(limits) == len(indices), "expects a limit for each index")
    policy = ir.get(op, "policy")
    require(policy in ("wrap", "check", "clamp"), f"has the unknown policy '{policy}'")


def _check_states(op: ir.Op, kinds: dict[str, int]) -> tuple[Expr, ...]:
    kind = ir.get(op, "kind")
    require(kind in kinds, f"has the unknown kind '{kind}'")
    count = kinds[kind]
    require(len(op.operands) == len(op.results) == count, f"expects {count} operands and results")
    shape = tensor_of(op.operands[0]).shape
    _check_broadcast(list(op.operands), shape)
    for operand, result in zip(op.operands, op.results):
        _check_same_dtype(operand, result)
    return shape


class ConstantOp(Dialect.Operation, name="constant", traits=[Pure]):
    """A tensor filled with `value`, an i64 or f64 attribute rounded to the element type."""

    value: Any
    tensor: Result

    def check(self) -> None:
        value = ir.get(self, "value")
        wanted = float if is_float(tensor_of(self.result).dtype) else int
        require(isinstance(value, wanted), f"expects a value of kind {wanted.__name__}")


class IotaOp(Dialect.Operation, name="iota", traits=[Pure]):
    """A tensor of i64 whose elements are the one expression of `map`."""

    map: String
    tensor: Result

    def check(self) -> None:
        result = tensor_of(self.result)
        require(result.dtype == "i64", "expects a result of type i64")
        _check_map(self, 1, len(result.shape))


class ScalarOp(Dialect.Operation, name="scalar", traits=[Pure]):
    """The value of the host's `symbol` as a 0-d tensor, which becomes a kernel's argument."""

    symbol: String
    tensor: Result

    def check(self) -> None:
        result = tensor_of(self.result)
        require(ir.get(self, "symbol").isidentifier(), "expects the name of a symbol")
        require(not result.shape, "expects a 0-d result")
        require(result.dtype in ("i64", "f32", "f64"), "expects a result of type i64, f32 or f64")


class PointwiseOp(Dialect.Operation, name="pointwise", traits=[Pure]):
    """Applies `fn`, one of `POINTWISE`, to each element, and rounds to the result's type."""

    inputs: Operands
    fn: String
    tensor: Result

    def check(self) -> None:
        fn, inputs, result = ir.get(self, "fn"), list(self.operands), tensor_of(self.result)
        require(fn in POINTWISE, f"has the unknown function '{fn}'")
        require(len(inputs) == POINTWISE[fn], f"expects {POINTWISE[fn]} operands for '{fn}'")
        _check_broadcast(inputs, result.shape)
        first = tensor_of(inputs[0]).dtype
        if fn == "bitcast":
            require(ELEMENT_BYTES[first] == ELEMENT_BYTES[result.dtype], "cannot change the width")
        elif fn in COMPARISONS:
            _check_same_dtype(*inputs)
            require(result.dtype == "i1", "expects a result of type i1")
        elif fn == "select":
            require(first == "i1", "expects a condition of type i1")
            _check_same_dtype(*inputs[1:], self.result)
        elif fn != "cast":
            _check_same_dtype(*inputs, self.result)
            if fn in MATH or fn in FAST:
                require(first in ("f32", "f64"), f"expects f32 or f64 for '{fn}'")


class ViewOp(Dialect.Operation, name="view", traits=[Pure]):
    """`result[d] = source[map(d)]`, which must be in bounds."""

    source: Operand
    map: String
    tensor: Result

    def check(self) -> None:
        _check_same_dtype(self.operands[0], self.result)
        _check_map(self, len(tensor_of(self.operands[0]).shape), len(tensor_of(self.result).shape))


class PadOp(Dialect.Operation, name="pad", traits=[Pure]):
    """`result[d] = source[map(d)]` where that is in bounds, and `fill[d]` elsewhere."""

    source: Operand
    fill: Operand
    map: String
    tensor: Result

    def check(self) -> None:
        ViewOp.check(self)
        _check_same_dtype(self.operands[1], self.result)
        _check_broadcast([self.operands[1]], tensor_of(self.result).shape)


class CatOp(Dialect.Operation, name="cat", traits=[Pure]):
    """Joins the pieces along `dim`."""

    pieces: Operands
    dim: Integer
    tensor: Result

    def check(self) -> None:
        dim, shape = ir.get(self, "dim"), tensor_of(self.result).shape
        require(0 <= dim < len(shape), f"cannot join along dimension {dim}")
        require(len(self.operands), "expects at least one piece")
        _check_same_dtype(*self.operands, self.result)
        shapes = [tensor_of(piece).shape for piece in self.operands]
        others = {(len(s), s[:dim] + s[dim + 1 :]) for s in (*shapes, shape)}
        require(len(others) == 1, "expects pieces that agree in every other dimension")
        require(sum(s[dim] for s in shapes) == shape[dim], "expects pieces that fill the result")


class GatherOp(Dialect.Operation, name="gather", traits=[Pure]):
    """`result[d] = source[map(d, i)]`. The source comes first, then the indices.

    Each index is brought into `[0, limit)` by the `policy`: "check" asserts that it lies there,
    "wrap" first counts a negative one from the end, and "clamp" takes the nearest valid one.
    An index is only asserted for the elements of the result that something uses.
    """

    inputs: Operands
    map: String
    limits: String
    policy: String
    tensor: Result

    def check(self) -> None:
        require(len(self.operands) > 1, "expects a source and at least one index")
        source, *indices = self.operands
        shape = tensor_of(self.result).shape
        _check_same_dtype(source, self.result)
        _check_map(self, len(tensor_of(source).shape), len(shape), len(indices))
        _check_indices(self, indices, shape)


class ReduceOp(Dialect.Operation, name="reduce", traits=[Pure]):
    """Combines along `dims` by `kind`, one of `REDUCTIONS`. Those dimensions stay, with size 1."""

    states: Operands
    kind: String
    dims: Array
    reduced: Results

    def check(self) -> None:
        shape, dims = _check_states(self, REDUCTIONS), ir.get(self, "dims")
        valid = [dim for dim in range(len(shape)) if dim in dims]
        require(dims and list(dims) == valid, "expects distinct dimensions in rising order")
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
        fits = all(list(tensor_of(result).shape) == kept for result in self.results)
        require(fits, f"expects results of shape {kept}")


def _check_product(op: ir.Op) -> None:
    (left, right), dims = map(tensor_of, op.operands), ir.get(op, "dims")
    _check_same_dtype(*op.operands)
    check_contraction(left.dtype, tensor_of(op.result).dtype, ir.get(op, "precision"))
    require(len(left.shape) == len(right.shape), "expects operands of one rank")
    shape = joint_shape(left.shape, right.shape)
    _check_broadcast(list(op.operands), shape)
    valid = [d for d, size in enumerate(left.shape) if d in dims and size == right.shape[d] != 1]
    require(dims and list(dims) == valid, "expects rising dimensions that both operands have")
    kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
    require(list(tensor_of(op.result).shape) == kept, f"expects a result of shape {kept}")


class ContractOp(Dialect.Operation, name="contract", traits=[Pure]):
    """The sum of `left * right` over `dims`, in f32 or i32. Those dimensions stay, with size 1.

    The operands have one rank and one of the types of `CONTRACTED`, and broadcast in the other
    dimensions. With the `precision` "tf32", f32 operands may lose their last 13 bits.
    """

    left: Operand
    right: Operand
    dims: Array
    precision: String
    product: Result

    def check(self) -> None:
        _check_product(self)


class ScoresOp(Dialect.Operation, name="scores", traits=[Pure]):
    """A `contract` along one short dimension, which each kernel that needs it computes again.

    What pointwise ops make of it may stay in f32. A sum over its elements may skip those whose
    terms a mask makes zero, and so miss a NaN in the other factor.
    """

    left: Operand
    right: Operand
    dims: Array
    precision: String
    product: Result

    def check(self) -> None:
        _check_product(self)
        require(len(ir.get(self, "dims")) == 1, "expects one dimension")


class ScanOp(Dialect.Operation, name="scan", traits=[Pure]):
    """The inclusive running combination along `dim` by `kind`, one of `SCANS` or a formula.

    A formula gives the types of a state, the combined state, and the steps to that from the earlier
    state `a` and the later one `b`: `(f32) -> (t1): t0 f32 = max a0 b0; t1 f32 = abs t0`.
    """

    states: Operands
    kind: String
    dim: Integer
    scanned: Results

    def check(self) -> None:
        shape, dim = _check_states(self, scan_kinds(ir.get(self, "kind"))), ir.get(self, "dim")
        require(0 <= dim < len(shape), f"cannot scan along dimension {dim}")
        require(all(tensor_of(r).shape == shape for r in self.results), "cannot change the shape")


class ReadOp(Dialect.Operation, name="read", traits=[Reads]):
    """What a buffer holds at this point of the program."""

    buffer: Operand
    tensor: Result

    def check(self) -> None:
        buffer = host.buffer_of(self.operands[0])
        wanted = Tensor(buffer.shape, buffer.dtype)
        require(tensor_of(self.result) == wanted, f"expects a result of type {wanted}")


class WriteOp(Dialect.Operation, name="write"):
    """Overwrites a buffer with a tensor."""

    buffer: Operand
    tensor: Operand

    def check(self) -> None:
        buffer, values = host.buffer_of(self.operands[0]), self.operands[1]
        _check_broadcast([values], buffer.shape)
        require(tensor_of(values).dtype == buffer.dtype, f"expects {buffer.dtype} elements")


class ScatterOp(Dialect.Operation, name="scatter"):
    """Combines `values[d]` into `buffer[map(d, i)]` by `kind`, one of `SCATTERS`, where `mask[d]`.

    The operands are the buffer, the values, the mask and the indices, which are treated as in
    `graph.gather`. Where "set" meets an element twice, either value stays.
    """

    inputs: Operands
    kind: String
    map: String
    limits: String
    policy: String

    def check(self) -> None:
        require(len(self.operands) >= 3, "expects a buffer, values and a mask")
        target, values, mask, *indices = self.operands
        buffer, source, kind = host.buffer_of(target), tensor_of(values), ir.get(self, "kind")
        require(kind in SCATTERS, f"has the unknown kind '{kind}'")
        require(source.dtype == buffer.dtype, f"expects {buffer.dtype} elements")
        require(tensor_of(mask).dtype == "i1", "expects a mask of type i1")
        _check_broadcast([mask], source.shape)
        _check_map(self, len(buffer.shape), len(source.shape), len(indices))
        _check_indices(self, indices, source.shape)


class AssertOp(Dialect.Operation, name="assert"):
    """Stops the program with `message`, and this op's source line, if an element is false."""

    condition: Operand
    message: String

    def check(self) -> None:
        require(tensor_of(self.operands[0]).dtype == "i1", "expects a condition of type i1")
