"""The `kern` dialect: a kernel as the scalar code of one lane, with `arith`, `math` and `scf`.

Untiled, the body runs once for each point of its `kern.axis` values. Tiled, it runs in a grid of
programs, each a tile of lanes. Ops that act across lanes name their `axes`: numbers of `kern.axis`
ops before tiling, and dimensions of the tile after. Control flow is the same in all lanes of a
program. Values of type `index` never overflow. Booleans and float8 are stored as i8.
"""

from dataclasses import asdict, dataclass
from typing import Any

from pipeline import ir, symbolic
from pipeline.dialects import graph
from pipeline.dialects.base import CheckedDialect, Pure, Reads, require
from pipeline.dialects.fields import Array, Integer, Operand, Operands, Result, Results, String
from pipeline.dialects.symbols import ARGUMENT
from pipeline.ir import ext, mlir
from pipeline.symbolic import Expr

ALIGNMENT = 16  # bytes in the widest access
SIZE_MULTIPLE = 8  # elements in the widest access to a 16-bit type
_LONGEST_HELD_ROW = 32768


@dataclass(frozen=True)
class Facts:
    """What a variant of a kernel may assume of one argument. A pointer's multiple is in bytes."""

    multiple: int = 1
    min: int | None = None
    max: int | None = None

    @staticmethod
    def of_address(address: int) -> "Facts":
        return Facts(1 if address % ALIGNMENT else ALIGNMENT)

    @staticmethod
    def of_size(size: int, fine: bool = False) -> "Facts":
        """The class of a size: there are two for each power of two, or eight if `fine`."""
        if size < 0:
            return Facts(1, -(1 << (-size - 1).bit_length()), -1)
        if size <= 1:
            return Facts(1, size, size)
        high = 1 << (size - 1).bit_length()
        multiple = 1 if size % SIZE_MULTIPLE else SIZE_MULTIPLE
        step = high // 8 if fine and 32 < high <= _LONGEST_HELD_ROW else high // 2
        high = -(-size // step) * step
        return Facts(multiple, high - step + 1, min(high, 2**63 - 1))


def facts_of(kernel: ir.Op) -> tuple[Facts, ...]:
    return tuple(Facts(**known) for known in ir.get(kernel, "facts"))


def set_facts(kernel: ir.Op, facts: "list[Facts] | tuple[Facts, ...]") -> None:
    ir.put(kernel, facts=[{k: v for k, v in asdict(f).items() if v is not None} for f in facts])


@dataclass(frozen=True)
class Launch:
    """How a tiled kernel runs. Each field is an attribute of its `kern.func`."""

    tile: tuple[int, ...]  # the lanes in each dimension
    grid: tuple[Expr, ...]  # the programs in up to three dimensions, over the kernel's arguments
    warps: int  # of each program
    stages: int = 1  # the iterations of a loop whose loads are in flight at once
    registers: int | None = None  # a limit for each thread

    def attributes(self) -> dict[str, Any]:
        always = {"tile": self.tile, "grid": symbolic.join(self.grid), "warps": self.warps}
        stages = {"stages": self.stages} if self.stages > 1 else {}
        return always | stages | ({"registers": self.registers} if self.registers else {})


def launch_of(kernel: ir.Op) -> Launch:
    """An untiled kernel has an empty tile and an empty grid."""
    tile, grid = ir.get(kernel, "tile", ()), symbolic.parse_list(ir.get(kernel, "grid", ""))
    warps, stages = ir.get(kernel, "warps", 1), ir.get(kernel, "stages", 1)
    return Launch(tile, grid, warps, stages, ir.get(kernel, "registers"))


def by_name(module: ir.Module) -> dict[str, ir.Op]:
    return {ir.get(op, "sym_name"): op for op in ir.top_level(module, "kern.func")}


def erase_unlaunched(module: ir.Module, names: set[str]) -> None:
    """Erases those of the named kernels that no function launches any more."""
    if names:
        kernels, functions = by_name(module), ir.top_level(module, "func.func")
        for name in names - {ir.get(op, "kernel") for f in functions for op in ir.walk(f)}:
            ir.erase(kernels[name])


def is_tiled(kernel: ir.Op) -> bool:
    return "tile" in kernel.attributes


def pointer_type(element: str) -> str:
    return f"!kern.ptr<{element}>"


def pointee(value: ir.Value) -> str | None:
    """The type that a pointer points to; None for any other value."""
    name = ir.type_of(value)
    return name[len("!kern.ptr<") : -1] if name.startswith("!kern.ptr<") else None


def written_arguments(kernel: ir.Op) -> tuple[int, ...]:
    """The numbers of the pointers that a kernel may store through."""
    arguments, targets = list(ir.body(kernel).arguments), set()
    for store in (op for op in ir.walk(kernel) if op.name == "kern.store"):
        pick = ir.made_by(store.operands[0], "kern.pick")
        targets.update(list(pick.operands)[1:] if pick else [store.operands[0]])
    if not targets.issubset(arguments):  # a computed pointer may be any of them
        targets = set(filter(pointee, arguments))
    return tuple(number for number, value in enumerate(arguments) if value in targets)


def _is_integer(value: ir.Value) -> bool:
    return ir.type_of(value) in ("index", "i32", "i64")


def _kernel_around(op: ir.Op) -> ir.Op:
    parent = op.parent
    while parent is not None and parent.name != "kern.func":
        parent = parent.parent
    require(parent is not None, "expects to be inside a 'kern.func'")
    return parent


def _check_axes(op: ir.Op) -> None:
    kernel, axes = _kernel_around(op), ir.get(op, "axes")
    require(list(axes) == sorted(set(axes)), "expects distinct axes in rising order")
    if is_tiled(kernel):
        known = list(range(len(launch_of(kernel).tile)))
    else:
        known = [ir.get(a, "number") for a in ir.body(kernel) if a.name == "kern.axis"]
    require(set(axes) <= set(known), f"names axes {list(axes)}, but the kernel has {known}")


def _check_access(op: ir.Op, element: ir.Value) -> None:
    pointer, offset, mask = list(op.operands)[:3]
    require(pointee(pointer), f"expects a pointer, found {pointer.type}")
    require(_is_integer(offset), f"expects an integer offset, found {offset.type}")
    require(ir.type_of(mask) == "i1", f"expects a mask of type i1, found {mask.type}")
    require(pointee(pointer) == ir.type_of(element), f"expects a value of type {pointee(pointer)}")


def _check_states(op: ir.Op, kinds: dict[str, int]) -> None:
    kind = ir.get(op, "kind")
    require(kind in kinds, f"has the unknown kind '{kind}'")
    require(len(op.operands) == kinds[kind], f"expects {kinds[kind]} operands for '{kind}'")
    same = [v.type for v in op.operands] == [v.type for v in op.results]
    require(same, "expects results of its operands' types")
    require(ir.get(op, "axes"), "expects at least one axis")
    _check_axes(op)


class Dialect(CheckedDialect, name="kern"):
    pass


class PointerType(Dialect.Type, name="ptr"):
    """An address in global memory: `!kern.ptr<f32>`."""

    element: Any


class FuncOp(
    Dialect.Operation, name="func", traits=[mlir.IsIsolatedFromAboveTrait, mlir.NoTerminatorTrait]
):
    """A kernel. It takes pointers, then scalars, and has `facts` for each (see `Facts`).

    `fine` lists the arguments that are lengths of rows, whose facts are narrower.
    `backwards = true` is a hint to run the programs in falling order. A tiled one also has
    `tile`, the lanes in each dimension; `warps`; and `grid`, the programs in up to three
    dimensions, as expressions over the arguments `a0, a1, ...`. It may have `stages`, the
    iterations of a loop whose loads are in flight at once, and `registers`, a thread's limit.
    `weights` is a hint of what to ask L2 for before the kernel in front has ended.
    """

    sym_name: String
    facts: Array
    body: ext.Region

    def check(self) -> None:
        name = ir.get(self, "sym_name")
        require(name.isascii() and name.isidentifier(), "expects an ASCII identifier as its name")
        require(len(self.regions[0].blocks) == 1, "expects one block")
        facts, count = facts_of(self), len(ir.body(self).arguments)
        require(len(facts) == count, "expects facts for each argument")
        require(all(f.multiple > 0 for f in facts), "expects positive multiples")
        if not is_tiled(self):
            return
        has_launch = "grid" in self.attributes and "warps" in self.attributes
        require(has_launch, "expects a grid and warps")
        launch = launch_of(self)
        for width in (*launch.tile, launch.warps):
            require(width > 0 and width.bit_count() == 1, f"expects a power of two, found {width}")
        for name, number in (("stages", launch.stages), ("registers", launch.registers)):
            is_count = number is None or (type(number) is int and number > 0)
            require(is_count, f"expects a positive integer as its {name}")
        require(1 <= len(launch.grid) <= 3, "expects a grid of one to three dimensions")
        known = set(map(ARGUMENT, range(count)))
        require(all(n.symbols <= known for n in launch.grid), "expects a grid over its arguments")


class AxisOp(Dialect.Operation, name="axis"):
    """A position in `[0, size)` along an axis of an untiled kernel. Higher numbers are inner."""

    size: ext.Operand[mlir.IndexType]
    number: Integer
    position: ext.Result[mlir.IndexType]

    def check(self) -> None:
        require(not is_tiled(_kernel_around(self)), "expects an untiled kernel")


class PartOp(Dialect.Operation, name="part"):
    """Splits the `axes` of an untiled kernel into `count` parts, and tells which one this is.

    A reduction over those axes then covers this part alone. Each point is in exactly one part.
    """

    axes: Array
    count: Integer
    part: ext.Result[mlir.IndexType]

    def check(self) -> None:
        require(not is_tiled(_kernel_around(self)), "expects an untiled kernel")
        require(ir.get(self, "count") > 0, "expects a positive count")
        _check_axes(self)


class ProgramIdOp(Dialect.Operation, name="program_id", traits=[Pure]):
    """This program's position along dimension `dim` of the grid."""

    dim: Integer
    position: Result

    def check(self) -> None:
        grid = launch_of(_kernel_around(self)).grid
        require(0 <= ir.get(self, "dim") < len(grid), "names a dimension that the grid lacks")
        require(_is_integer(self.result), "expects an integer result")


class LaneOp(Dialect.Operation, name="lane", traits=[Pure]):
    """This lane's position along dimension `axis` of the tile."""

    axis: Integer
    position: Result

    def check(self) -> None:
        tile = launch_of(_kernel_around(self)).tile
        require(0 <= ir.get(self, "axis") < len(tile), "names a dimension that the tile lacks")
        require(_is_integer(self.result), "expects an integer result")


class IndexOp(Dialect.Operation, name="index", traits=[Pure]):
    """An integer expression over its operands, `v0, v1, ...`. Divisors are positive."""

    inputs: Operands
    expr: String
    index: Result

    def check(self) -> None:
        require(all(ir.type_of(v) == "index" for v in self.operands), "expects index operands")
        require(ir.type_of(self.result) == "index", "expects an index result")
        known = {f"v{number}" for number in range(len(self.operands))}
        unknown = sorted(symbolic.parse(ir.get(self, "expr")).symbols - known)
        require(not unknown, f"has no operand for {unknown}")


class ClampOp(Dialect.Operation, name="clamp", traits=[Pure]):
    """Makes an index of an i32 or i64: the nearest in `[0, limit)`, for a positive limit."""

    value: ext.Operand[mlir.IntegerType[32] | mlir.IntegerType[64]]
    limit: ext.Operand[mlir.IndexType]
    index: ext.Result[mlir.IndexType]

    def check(self) -> None:
        limit = ir.constant_of(self.operands[1])
        require(limit is None or limit > 0, "expects a positive limit")


class PickOp(Dialect.Operation, name="pick", traits=[Pure]):
    """Takes an index, then pointers of one type, and gives the pointer at that index."""

    inputs: Operands
    pointer: Result

    def check(self) -> None:
        require(len(self.operands) > 1 and _is_integer(self.operands[0]), "expects an index first")
        same = all(option.type == self.result.type for option in list(self.operands)[1:])
        require(same and pointee(self.result), "expects pointers of its result's type")


class AdvanceOp(Dialect.Operation, name="advance", traits=[Pure]):
    """The pointer `offset` elements further on. It may lie outside its buffer."""

    pointer: Operand
    offset: Operand
    advanced: Result

    def check(self) -> None:
        pointer, offset = self.operands
        require(is_tiled(_kernel_around(self)), "expects a tiled kernel")
        same = pointer.type == self.result.type
        require(same and pointee(pointer), "expects pointers of one type")
        require(_is_integer(offset), f"expects an integer offset, found {offset.type}")


class MathOp(Dialect.Operation, name="math", traits=[Pure]):
    """A scalar function that `arith` and `math` lack, or that they would fold inexactly.

    `fn` is one of `graph.MATH` or `graph.FAST`, "mulhi", "implied", or "int_to_float" or
    "uint_to_float", which round once to f32. `tile` makes "implied" true.
    """

    inputs: Operands
    fn: String
    output: Result

    def check(self) -> None:
        fn = ir.get(self, "fn")
        known = {**graph.MATH, **graph.FAST, "mulhi": 2}
        known |= dict.fromkeys(("implied", "int_to_float", "uint_to_float"), 1)
        require(fn in known, f"has the unknown function '{fn}'")
        require(len(self.operands) == known[fn], f"expects {known[fn]} operands for '{fn}'")


class LoadOp(Dialect.Operation, name="load", traits=[Reads]):
    """`pointer[offset]` where `mask` holds. Elsewhere it touches no memory, and gives zero.

    `last_use = true` is a hint that the cache may drop this data first.
    """

    pointer: Operand
    offset: Operand
    mask: Operand
    value: Result

    def check(self) -> None:
        _check_access(self, self.result)


class StoreOp(Dialect.Operation, name="store"):
    """Combines `value` into `pointer[offset]`, once for each point of `axes` where `mask` holds.

    With the `kind` "unique" no two points share an offset; with "set" they may, and either value
    stays. The other `graph.SCATTERS` are atomic.
    """

    pointer: Operand
    offset: Operand
    mask: Operand
    value: Operand
    kind: String
    axes: Array

    def check(self) -> None:
        kind = ir.get(self, "kind")
        require(kind in ("unique", *graph.SCATTERS), f"has the unknown kind '{kind}'")
        _check_access(self, self.operands[3])
        _check_axes(self)


class AssertOp(Dialect.Operation, name="assert"):
    """Stops the kernel with `message` if `mask` holds and `condition` does not."""

    condition: ext.Operand[mlir.IntegerType[1]]
    mask: ext.Operand[mlir.IntegerType[1]]
    message: String

    def check(self) -> None:
        _kernel_around(self)


class BarrierOp(Dialect.Operation, name="barrier"):
    """Completes this program's earlier accesses, in all its threads, before any later one."""

    def check(self) -> None:
        require(is_tiled(_kernel_around(self)), "expects a tiled kernel")


class ReduceOp(Dialect.Operation, name="reduce", traits=[Pure]):
    """Combines all points of `axes`, live or not, by `kind`, one of `graph.REDUCTIONS`.

    Integers count as signed. `tile` rewrites "moments" and the softmaxes in terms of the others.
    """

    states: Operands
    kind: String
    axes: Array
    reduced: Results

    def check(self) -> None:
        _check_states(self, graph.REDUCTIONS)


class ContractOp(Dialect.Operation, name="contract", traits=[Pure]):
    """The sum of its first two operands' product over all points of `axes`, live or not.

    A third operand is added to that. Types and `precision` are those of `graph.contract`.
    `scores = true` allows what `graph.scores` does.
    """

    inputs: Operands
    axes: Array
    precision: String
    product: Result

    def check(self) -> None:
        require(len(self.operands) in (2, 3), "expects two or three operands")
        left, right, *start = map(ir.type_of, self.operands)
        result = ir.type_of(self.result)
        require(left == right, "expects factors of one type")
        graph.check_contraction(left, result, ir.get(self, "precision"))
        require(start in ([], [result]), "expects a third operand of its result's type")
        require(not start or is_tiled(_kernel_around(self)), "expects two operands until tiled")
        require(ir.get(self, "axes"), "expects at least one axis")
        _check_axes(self)


class ScanOp(Dialect.Operation, name="scan", traits=[Pure]):
    """The inclusive running combination along its one axis by `kind`, as in `graph.scan`."""

    states: Operands
    kind: String
    axes: Array
    scanned: Results

    def check(self) -> None:
        _check_states(self, graph.scan_kinds(ir.get(self, "kind")))
        require(len(ir.get(self, "axes")) == 1, "expects one axis")
