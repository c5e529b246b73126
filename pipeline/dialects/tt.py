"""The `tt` dialect: the part of Triton IR that kernels are lowered to.

Triton defines these ops, and parses their generic form. Operands that may be absent make a list.
"""

from typing import Any

from pipeline import ir
from pipeline.dialects.base import (
    Integer,
    Operand,
    Operands,
    Pure,
    Region,
    Result,
    Results,
    String,
    checked,
    require,
)
from pipeline.ir import ext, mlir

# Values of Triton's `RMWOp` enumeration.
ATOMIC_KINDS = {"add": 4, "fadd": 5, "max": 6, "min": 7}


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


class Dialect(ext.Dialect, name="tt"):
    pass


class PointerType(Dialect.Type, name="ptr"):
    """An address in global memory: `!tt.ptr<f32>`."""

    element: Any


@checked
class FuncOp(Dialect.Operation, name="func", traits=[mlir.IsIsolatedFromAboveTrait]):
    """A kernel. `arg_attrs` claims each argument's `tt.divisibility`, a pointer's in bytes.

    `kern.grid`, `kern.warps` and `kern.registers` carry the launch over from the `kern.func`.
    """

    sym_name: String
    function_type: Any
    body: Region

    @staticmethod
    def check(op: ir.Op) -> None:
        name = ir.get(op, "sym_name")
        require(name.isascii() and name.isidentifier(), "expects an ASCII identifier as its name")
        same = list(ir.get(op, "function_type").inputs) == list(ir.body(op).arguments.types)
        require(same, "expects arguments of its function type")


class ReturnOp(Dialect.Operation, name="return", traits=[mlir.IsTerminatorTrait]):
    """Ends a kernel."""


@checked
class GetProgramIdOp(Dialect.Operation, name="get_program_id", traits=[Pure]):
    """This program's position along `axis` of the grid."""

    axis: Integer
    position: ext.Result[mlir.IntegerType[32]]

    @staticmethod
    def check(op: ir.Op) -> None:
        require(0 <= ir.get(op, "axis") < 3, "has an axis out of range")


class GetNumProgramsOp(Dialect.Operation, name="get_num_programs", traits=[Pure]):
    """The grid's size along `axis`. Only users' kernels have it."""

    axis: Integer
    count: ext.Result[mlir.IntegerType[32]]


class ReshapeOp(Dialect.Operation, name="reshape", traits=[Pure]):
    """The same elements in another shape. Only users' kernels have it."""

    source: Operand
    tensor: Result


@checked
class MakeRangeOp(Dialect.Operation, name="make_range", traits=[Pure]):
    """The integers in `[start, end)`, whose number is a power of two."""

    start: Integer
    end: Integer
    lanes: Result

    @staticmethod
    def check(op: ir.Op) -> None:
        count = ir.get(op, "end") - ir.get(op, "start")
        require(count > 0 and count & (count - 1) == 0, f"expects a power of two, found {count}")
        require(ir.type_of(op.result) == f"tensor<{count}xi32>", f"expects tensor<{count}xi32>")


@checked
class SplatOp(Dialect.Operation, name="splat", traits=[Pure]):
    """A tensor filled with a scalar."""

    scalar: Operand
    tensor: Result

    @staticmethod
    def check(op: ir.Op) -> None:
        fits = shape_of(op.result) and element_of(op.result) == ir.type_of(op.operands[0])
        require(fits, "expects a scalar of the result's element type")


@checked
class ExpandDimsOp(Dialect.Operation, name="expand_dims", traits=[Pure]):
    """Inserts a dimension of size 1 at `axis`."""

    source: Operand
    axis: Integer
    tensor: Result

    @staticmethod
    def check(op: ir.Op) -> None:
        wanted = list(shape_of(op.operands[0]))
        wanted.insert(ir.get(op, "axis"), 1)
        require(list(shape_of(op.result)) == wanted, f"expects a result of shape {wanted}")


@checked
class BroadcastOp(Dialect.Operation, name="broadcast", traits=[Pure]):
    """Repeats a tensor along its dimensions of size 1."""

    source: Operand
    tensor: Result

    @staticmethod
    def check(op: ir.Op) -> None:
        source, result = shape_of(op.operands[0]), shape_of(op.result)
        fits = len(source) == len(result) and all(a in (1, b) for a, b in zip(source, result))
        require(fits, f"cannot broadcast {list(source)} to {list(result)}")


@checked
class AddPtrOp(Dialect.Operation, name="addptr", traits=[Pure]):
    """Moves pointers by signed offsets, in elements."""

    pointer: Operand
    offset: Operand
    moved: Result

    check = staticmethod(_check_same_shape)


@checked
class BitcastOp(Dialect.Operation, name="bitcast", traits=[Pure]):
    """The same bits as another type."""

    source: Operand
    output: Result

    check = staticmethod(_check_same_shape)


@checked
class PreciseDivfOp(Dialect.Operation, name="precise_divf", traits=[Pure]):
    """Correctly rounded f32 division; `arith.divf` on f32 is approximate in Triton."""

    dividend: Operand
    divisor: Operand
    quotient: Result

    check = staticmethod(_check_same_shape)


@checked
class MulhiuiOp(Dialect.Operation, name="mulhiui", traits=[Pure]):
    """The upper half of an unsigned product."""

    left: Operand
    right: Operand
    high: Result

    check = staticmethod(_check_same_shape)


@checked
class ExternElementwiseOp(Dialect.Operation, name="extern_elementwise", traits=[Pure]):
    """Calls the libdevice function `symbol` on each element."""

    inputs: Operands
    symbol: String
    output: Result

    check = staticmethod(_check_same_shape)


@checked
class LoadOp(Dialect.Operation, name="load"):
    """Takes pointers, then perhaps a mask, then perhaps the value of masked-off lanes."""

    inputs: Operands
    value: Result

    @staticmethod
    def check(op: ir.Op) -> None:
        require(1 <= len(op.operands) <= 3, "expects one to three operands")
        _check_access(op, op.result, 1)


@checked
class StoreOp(Dialect.Operation, name="store"):
    """Takes pointers, values and perhaps a mask. With `kern.unordered`, stores may collide."""

    inputs: Operands

    @staticmethod
    def check(op: ir.Op) -> None:
        require(2 <= len(op.operands) <= 3, "expects two or three operands")
        _check_access(op, op.operands[1], 2)


@checked
class AtomicRmwOp(Dialect.Operation, name="atomic_rmw"):
    """Takes pointers, values and perhaps a mask, and combines by one of `ATOMIC_KINDS`."""

    inputs: Operands
    atomic_rmw_op: Integer
    old: Result

    @staticmethod
    def check(op: ir.Op) -> None:
        require(2 <= len(op.operands) <= 3, "expects two or three operands")
        require(ir.get(op, "atomic_rmw_op") in ATOMIC_KINDS.values(), "has an unknown kind")
        _check_access(op, op.operands[1], 2)


@checked
class AtomicCasOp(Dialect.Operation, name="atomic_cas"):
    """Stores `value` where memory holds `expected`, and gives what memory held."""

    pointer: Operand
    expected: Operand
    value: Operand
    old: Result

    @staticmethod
    def check(op: ir.Op) -> None:
        _check_access(op, op.result, 3)


@checked
class AssertOp(Dialect.Operation, name="assert"):
    """Stops the kernel with `message` unless the condition holds in every lane."""

    condition: Operand
    message: String

    @staticmethod
    def check(op: ir.Op) -> None:
        require(element_of(op.operands[0]) == "i1", "expects a condition of type i1")


@checked
class ReduceOp(Dialect.Operation, name="reduce"):
    """Combines along `axis` by the region, which takes two tuples and returns one."""

    inputs: Operands
    axis: Integer
    outputs: Results
    combiner: Region

    check = staticmethod(_check_combiner)


@checked
class ReduceReturnOp(Dialect.Operation, name="reduce.return", traits=[mlir.IsTerminatorTrait]):
    """Ends the region of a `tt.reduce`."""

    values: Operands

    check = staticmethod(_check_returns_something)


@checked
class ScanOp(Dialect.Operation, name="scan"):
    """The inclusive running combination along `axis`, with a region as in `tt.reduce`."""

    inputs: Operands
    axis: Integer
    outputs: Results
    combiner: Region

    check = staticmethod(_check_combiner)


@checked
class ScanReturnOp(Dialect.Operation, name="scan.return", traits=[mlir.IsTerminatorTrait]):
    """Ends the region of a `tt.scan`."""

    values: Operands

    check = staticmethod(_check_returns_something)
