"""The `tt` dialect: the part of Triton IR that kernels are lowered to.

Triton defines these ops, and parses their generic form. Operands that may be absent make a list.
"""

from typing import Any

from pipeline import ir
from pipeline.dialects.base import CheckedDialect, Pure, require
from pipeline.dialects.fields import Integer, Operand, Operands, Result, Results, String
from pipeline.ir import ext, mlir

# Values of Triton's `RMWOp` enumeration.
ATOMIC_KINDS = {"add": 4, "fadd": 5, "max": 6, "min": 7}
PRECISIONS = {"tf32": 0, "ieee": 2}  # and of `InputPrecision`
# The PTX instructions that kernels hold as assembly, each from an f32 to an f32. Triton's own ops
# put a test and two scalings around the first two, for subnormal numbers.
ASSEMBLY = {
    "exp2": "ex2.approx.ftz.f32 $0, $1;",
    "reciprocal": "rcp.approx.ftz.f32 $0, $1;",
    "tanh": "tanh.approx.f32 $0, $1;",
    "round_to_bf16": "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;",  # in the upper half, above zeros
}


def least_depth(element: str) -> int:
    """The fewest lanes that a `tt.dot` sums over."""
    return 32 if element == "i8" else 16


def shape_of(value: ir.Value) -> tuple[int, ...]:
    type = value.type
    return tuple(type.shape) if isinstance(type, mlir.RankedTensorType) else ()


def element_of(value: ir.Value) -> str:
    type = value.type
    return ir.type_name(type.element_type if isinstance(type, mlir.RankedTensorType) else type)


def _check_same_shape(op: ir.Op) -> None:
    shapes = {shape_of(value) for value in (*op.operands, *op.results)}
    require(len(shapes) == 1, f"expects one shape, found {sorted(shapes)}")


def _check_access(op: ir.Op, value: ir.Value, mask_at: int) -> None:
    _check_same_shape(op)
    wanted = f"!tt.ptr<{element_of(value)}>"
    require(element_of(op.operands[0]) == wanted, f"expects pointers of type {wanted}")
    if len(op.operands) > mask_at:
        require(element_of(op.operands[mask_at]) == "i1", "expects a mask of type i1")


def _check_returns_something(op: ir.Op) -> None:
    require(len(op.operands), "expects at least one operand")


def _check_combiner(op: ir.Op) -> None:
    require(len(op.operands) == len(op.results) > 0, "expects a result for each operand")
    require(0 <= ir.get(op, "axis") < len(shape_of(op.operands[0])), "has an axis out of range")
    count = len(ir.body(op).arguments)
    require(count == 2 * len(op.operands), "expects a region with two arguments for each operand")


class Dialect(CheckedDialect, name="tt"):
    pass


class PointerType(Dialect.Type, name="ptr"):
    """An address in global memory: `!tt.ptr<f32>`."""

    element: Any


class FuncOp(Dialect.Operation, name="func", traits=[mlir.IsIsolatedFromAboveTrait]):
    """A kernel. `arg_attrs` claims each argument's `tt.divisibility`, a pointer's in bytes.

    `kern.grid`, `kern.warps` and `kern.registers` carry the launch over from the `kern.func`.
    """

    sym_name: String
    function_type: Any
    body: ext.Region

    def check(self) -> None:
        name = ir.get(self, "sym_name")
        require(name.isascii() and name.isidentifier(), "expects an ASCII identifier as its name")
        same = list(ir.get(self, "function_type").inputs) == list(ir.body(self).arguments.types)
        require(same, "expects arguments of its function type")


class ReturnOp(Dialect.Operation, name="return", traits=[mlir.IsTerminatorTrait]):
    """Ends a kernel."""


class GetProgramIdOp(Dialect.Operation, name="get_program_id", traits=[Pure]):
    """This program's position along `axis` of the grid."""

    axis: Integer
    position: ext.Result[mlir.IntegerType[32]]

    def check(self) -> None:
        require(0 <= ir.get(self, "axis") < 3, "has an axis out of range")


class GetNumProgramsOp(Dialect.Operation, name="get_num_programs", traits=[Pure]):
    """The grid's size along `axis`. Only users' kernels have it."""

    axis: Integer
    count: ext.Result[mlir.IntegerType[32]]


class ReshapeOp(Dialect.Operation, name="reshape", traits=[Pure]):
    """The same elements in another shape."""

    source: Operand
    tensor: Result


class TransOp(Dialect.Operation, name="trans", traits=[Pure]):
    """The same tensor with its dimensions in the `order` of that attribute."""

    source: Operand
    tensor: Result

    def check(self) -> None:
        wanted = [shape_of(self.operands[0])[dim] for dim in self.attributes["order"]]
        require(list(shape_of(self.result)) == wanted, f"expects a result of shape {wanted}")


class DotOp(Dialect.Operation, name="dot", traits=[Pure]):
    """`left @ right + start`. `inputPrecision` is one of `PRECISIONS`.

    Triton compiles too short a product in silence, and it then gives garbage.
    """

    left: Operand
    right: Operand
    start: Operand
    product: Result

    def check(self) -> None:
        left, right, start = map(shape_of, self.operands)
        fits = len(left) == len(right) > 1 and left[-1] == right[-2]
        require(fits and start == (*left[:-1], right[-1]), "expects the shapes of a matrix product")
        require(self.operands[2].type == self.result.type, "expects a result like its start")
        least = least_depth(element_of(self.operands[0]))
        require(left[-1] >= least, f"expects at least {least} lanes to sum over")


class MakeRangeOp(Dialect.Operation, name="make_range", traits=[Pure]):
    """The integers in `[start, end)`, whose number is a power of two."""

    start: Integer
    end: Integer
    lanes: Result

    def check(self) -> None:
        count = ir.get(self, "end") - ir.get(self, "start")
        require(count > 0 and count & (count - 1) == 0, f"expects a power of two, found {count}")
        require(ir.type_of(self.result) == f"tensor<{count}xi32>", f"expects tensor<{count}xi32>")


class SplatOp(Dialect.Operation, name="splat", traits=[Pure]):
    """A tensor filled with a scalar."""

    scalar: Operand
    tensor: Result

    def check(self) -> None:
        fits = shape_of(self.result) and element_of(self.result) == ir.type_of(self.operands[0])
        require(fits, "expects a scalar of the result's element type")


class ExpandDimsOp(Dialect.Operation, name="expand_dims", traits=[Pure]):
    """Inserts a dimension of size 1 at `axis`."""

    source: Operand
    axis: Integer
    tensor: Result

    def check(self) -> None:
        wanted = list(shape_of(self.operands[0]))
        wanted.insert(ir.get(self, "axis"), 1)
        require(list(shape_of(self.result)) == wanted, f"expects a result of shape {wanted}")


class BroadcastOp(Dialect.Operation, name="broadcast", traits=[Pure]):
    """Repeats a tensor along its dimensions of size 1."""

    source: Operand
    tensor: Result

    def check(self) -> None:
        source, result = shape_of(self.operands[0]), shape_of(self.result)
        fits = len(source) == len(result) and all(a in (1, b) for a, b in zip(source, result))
        require(fits, f"cannot broadcast {list(source)} to {list(result)}")


class AddPtrOp(Dialect.Operation, name="addptr", traits=[Pure]):
    """Moves pointers by signed offsets, in elements."""

    pointer: Operand
    offset: Operand
    moved: Result

    check = _check_same_shape


class BitcastOp(Dialect.Operation, name="bitcast", traits=[Pure]):
    """The same bits as another type."""

    source: Operand
    output: Result

    check = _check_same_shape


class PreciseDivfOp(Dialect.Operation, name="precise_divf", traits=[Pure]):
    """Correctly rounded f32 division; `arith.divf` on f32 is approximate in Triton."""

    dividend: Operand
    divisor: Operand
    quotient: Result

    check = _check_same_shape


class MulhiuiOp(Dialect.Operation, name="mulhiui", traits=[Pure]):
    """The upper half of an unsigned product."""

    left: Operand
    right: Operand
    high: Result

    check = _check_same_shape


class ExternElementwiseOp(Dialect.Operation, name="extern_elementwise", traits=[Pure]):
    """Calls the libdevice function `symbol` on each element."""

    inputs: Operands
    symbol: String
    output: Result

    check = _check_same_shape


class InlineAsmOp(Dialect.Operation, name="elementwise_inline_asm", traits=[Pure]):
    """Runs the PTX of `asm_string` on each element."""

    inputs: Operands
    asm_string: String
    outputs: Results

    check = _check_same_shape


class LoadOp(Dialect.Operation, name="load"):
    """Takes pointers, then perhaps a mask, then perhaps the value of masked-off lanes."""

    inputs: Operands
    value: Result

    def check(self) -> None:
        require(1 <= len(self.operands) <= 3, "expects one to three operands")
        _check_access(self, self.result, 1)


class StoreOp(Dialect.Operation, name="store"):
    """Takes pointers, values and perhaps a mask. With `kern.unordered`, stores may collide."""

    inputs: Operands

    def check(self) -> None:
        require(2 <= len(self.operands) <= 3, "expects two or three operands")
        _check_access(self, self.operands[1], 2)


class AtomicRmwOp(Dialect.Operation, name="atomic_rmw"):
    """Takes pointers, values and perhaps a mask, and combines by one of `ATOMIC_KINDS`."""

    inputs: Operands
    atomic_rmw_op: Integer
    old: Result

    def check(self) -> None:
        require(2 <= len(self.operands) <= 3, "expects two or three operands")
        require(ir.get(self, "atomic_rmw_op") in ATOMIC_KINDS.values(), "has an unknown kind")
        _check_access(self, self.operands[1], 2)


class AtomicCasOp(Dialect.Operation, name="atomic_cas"):
    """Stores `value` where memory holds `expected`, and gives what memory held."""

    pointer: Operand
    expected: Operand
    value: Operand
    old: Result

    def check(self) -> None:
        _check_access(self, self.result, 3)


class AssertOp(Dialect.Operation, name="assert"):
    """Stops the kernel with `message` unless the condition holds in every lane."""

    condition: Operand
    message: String

    def check(self) -> None:
        require(element_of(self.operands[0]) == "i1", "expects a condition of type i1")


class ReduceOp(Dialect.Operation, name="reduce"):
    """Combines along `axis` by the region, which takes two tuples and returns one."""

    inputs: Operands
    axis: Integer
    outputs: Results
    combiner: ext.Region

    check = _check_combiner


class ReduceReturnOp(Dialect.Operation, name="reduce.return", traits=[mlir.IsTerminatorTrait]):
    """Ends the region of a `tt.reduce`."""

    values: Operands

    check = _check_returns_something


class ScanOp(Dialect.Operation, name="scan"):
    """The inclusive running combination along `axis`, with a region as in `tt.reduce`."""

    inputs: Operands
    axis: Integer
    outputs: Results
    combiner: ext.Region

    check = _check_combiner


class ScanReturnOp(Dialect.Operation, name="scan.return", traits=[mlir.IsTerminatorTrait]):
    """Ends the region of a `tt.scan`."""

    values: Operands

    check = _check_returns_something
