"""Gives each `index` value of a tiled kernel a width, and writes `kern.index` out in `arith`.

An operation is 32 bits wide where its range in every lane is proved to fit, and else 64. A sum
adds its uniform terms first, so that they cost one scalar operation each.

    kern.index(%p, %lane) {expr = "v0*1024 + v1"}    ->    addi(muli(%p, 1024), %lane) : i32

A row that does not begin on 16 bytes is accessed one element at a time. Its start is added to the
pointer apart from the lane, so that a thread's elements share one address register. So do accesses
whose addresses differ by a constant, as those of a window do: the constant is added last.
"""

from collections import defaultdict
from dataclasses import dataclass

from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects import kern
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.dialects.symbols import LANE
from pipeline.pass_manager.base import KernelPass
from pipeline.scalar_code.indexing import build_index
from pipeline.symbolic import Atom, Expr
from pipeline.targets.target import DEFAULT, Target

_REPLACED = ("arith.constant", "kern.index", "kern.clamp")


@dataclass(frozen=True)
class LowerIndices(KernelPass):
    """Expands index arithmetic, in 32 bits where that is proved safe."""

    name = "lower-indices"
    target: Target = DEFAULT

    def run_on_kernel(self, kernel: ir.Op) -> None:
        if not kern.is_tiled(kernel):
            raise ir.error(kernel, "must be tiled before its indices are lowered")
        ops = list(ir.walk(kernel))
        if not any(op.name == "scf.for" for op in ops):  # LLVM would hoist each lane's offset
            tile = kern.launch_of(kernel).tile
            long = {LANE(axis) for axis, width in enumerate(tile) if width > self.target.warp}
            plain = (op for op in ops if op.name == "kern.load" or ir.get(op, "kind") == "unique")
            _share_addresses(
                [op for op in plain if _is_index(op.operands[1])], Ranges(kernel), long
            )
        _Lowering(kernel).run()


def _share_addresses(accesses: list[ir.Op], ranges: Ranges, lanes: set[str]) -> None:
    """Adds the terms of each address to its pointer in turn, those that others share first."""
    alike: dict[tuple[ir.Value, Expr], list[tuple[ir.Op, Expr]]] = defaultdict(list)
    for op in accesses:
        address = ranges[op.operands[1]]
        alike[op.operands[0], address - address.terms.get((), 0)].append((op, address))
    for (pointer, varying), group in alike.items():
        is_shared = len({address for _, address in group}) > 1
        for op, address in group:
            shared = varying if is_shared else address
            terms = [*_start_and_lane(shared, pointer, ranges, lanes), address - shared]
            if len(terms := [term for term in terms if term != 0]) > 1:
                build = ir.Builder(op, op.location)
                *steps, op.operands[1] = (build_index(build, t, ranges.values) for t in terms)
                for step in steps:
                    op.operands[0] = build.value(
                        "kern.advance", [op.operands[0], step], pointer.type
                    )


def _start_and_lane(
    address: Expr, pointer: ir.Value, ranges: Ranges, lanes: set[str]
) -> list[Expr]:
    """An address in two terms if its row does not begin on 16 bytes, and else whole."""
    lane = max((name for name in lanes if address.stride(name) == 1), default=None)
    along = sum((term for term in address.summands() if term.symbols <= {lane}), symbolic.expr(0))
    start, element = address - along, ELEMENT_BYTES[kern.pointee(pointer) or ""]
    is_ragged = lane and ranges.bounds.multiple(start) * element % kern.ALIGNMENT
    return [start, along] if is_ragged else [address]


def _is_index(value: ir.Value) -> bool:
    return ir.type_of(value) == "index"


def _resize(build: ir.Builder, value: ir.Value, type: str) -> ir.Value:
    current = ir.type_of(value)
    if current == type:
        return value
    grows = int(current[1:]) < int(type[1:])
    return build.value("arith.extsi" if grows else "arith.trunci", [value], type)


class _Lowering:
    def __init__(self, kernel: ir.Op) -> None:
        self.kernel, self.ranges, self.varies = kernel, Ranges(kernel), Uniformity(kernel)
        self.ops = list(ir.walk(kernel))
        self.lowered: dict[ir.Value, ir.Value] = {}
        # The analysis reads types, so it has its say before any changes.
        for op in self.ops:
            for value in (*op.operands, *op.results):
                if _is_index(value):
                    self.ranges[value]

    def type_for(self, *exprs: Expr) -> str:
        ends = [end for e in exprs for end in self.ranges.bounds.interval(e)]
        return "i32" if min(ends) >= -(2**31) and max(ends) < 2**31 else "i64"

    def run(self) -> None:
        for argument in ir.body(self.kernel).arguments:
            if _is_index(argument):
                self.retype(argument, self.type_for(self.ranges[argument]))
        dead = [op for op in self.ops if self.lower(op)]
        for op in reversed(dead):
            ir.erase(op)

    def retype(self, value: ir.Value, type: str) -> None:
        value.set_type(ir.type_(type))
        self.lowered[value] = value

    def lower(self, op: ir.Op) -> bool:
        """Returns whether the op was replaced."""
        name, operands = op.name, list(op.operands)
        results = [result for result in op.results if _is_index(result)]
        if not results and not any(operand in self.lowered for operand in operands):
            return False
        build = ir.Builder(op, op.location)
        if name in _REPLACED:
            self.lowered[op.result] = self.expand(build, op, name, operands)
            return True
        if name == "arith.index_cast":
            if results:
                self.lowered[op.result] = _resize(build, operands[0], "i64")
            else:
                resized = _resize(build, self.lowered[operands[0]], ir.type_of(op.result))
                op.result.replace_all_uses_with(resized)
            return True
        types = ["i64"] * len(operands)
        if name == "arith.cmpi":
            types = [self.type_for(*(self.ranges[operand] for operand in operands))] * 2
        elif name in ("kern.load", "kern.store", "kern.advance"):
            types[1] = ir.type_of(self.lowered[operands[1]])
        elif name == "kern.pick":
            types[0] = "i32"
        elif name == "scf.for":
            counter, *carried = ir.body(op).arguments
            if _is_index(counter):
                low, high, step = (self.ranges[operand] for operand in operands[:3])
                types[:3] = [self.type_for(low, high, step, high + step)] * 3
                self.retype(counter, types[0])
            results += filter(_is_index, carried)
        for at, (operand, type) in enumerate(zip(operands, types)):
            if operand in self.lowered:
                op.operands[at] = _resize(build, self.lowered[operand], type)
        for result in results:
            self.retype(result, "i32" if name in ("kern.lane", "kern.program_id") else "i64")
        return False

    def expand(self, build: ir.Builder, op: ir.Op, name: str, operands: list[ir.Value]) -> ir.Value:
        type = self.type_for(self.ranges[op.result])
        if name == "arith.constant":
            return build.constant(ir.get(op, "value"), type)
        if name == "kern.index":
            return _Expansion(self, build, operands).sum(symbolic.parse(ir.get(op, "expr")))
        wide = max(ir.type_of(operands[0]), self.type_for(self.ranges[operands[1]]))
        value, limit = (_resize(build, x, wide) for x in (operands[0], self.lowered[operands[1]]))
        below = build.arith("minsi", value, build.arith("subi", limit, 1))
        return _resize(build, build.arith("maxsi", below, 0), type)


class _Expansion:
    """Writes out one `kern.index`."""

    def __init__(self, lowering: _Lowering, build: ir.Builder, operands: list[ir.Value]) -> None:
        self.lowering, self.build = lowering, build
        self.operands = {f"v{at}": operand for at, operand in enumerate(operands)}
        self.meaning = {name: lowering.ranges[value] for name, value in self.operands.items()}

    def type_for(self, *exprs: Expr) -> str:
        return self.lowering.type_for(*(e.substitute(self.meaning) for e in exprs))

    def spread(self, names: frozenset[str]) -> tuple[int, list[int]]:
        axes = self.lowering.varies.joined([self.operands[name] for name in names])
        return len(axes), sorted(axes)

    def binary(self, name: str, a: ir.Value, b: ir.Value, type: str) -> ir.Value:
        return self.build.arith(name, _resize(self.build, a, type), _resize(self.build, b, type))

    def sum(self, value: Expr) -> ir.Value:
        if value.constant is not None:
            return self.build.constant(value.constant, self.type_for(value))
        first, *rest = sorted(value.summands(), key=lambda term: self.spread(term.symbols))
        total, result = first, self.product(first)
        for term in rest:
            total += term
            # A sum that fits is right even if its terms were cut to 32 bits: they wrap alike.
            result = self.binary("addi", result, self.product(term), self.type_for(total))
        return result

    def product(self, term: Expr) -> ir.Value:
        ((monomial, coefficient),) = term.terms.items()
        total = symbolic.expr(coefficient)
        result = None if coefficient == 1 and monomial else self.sum(total)
        for atom in sorted(monomial, key=lambda atom: self.spread(atom.symbols)):
            total, factor = total * atom.expr, self.atom(atom)
            if result is None:
                result = factor
            else:
                result = self.binary("muli", result, factor, self.type_for(total))
        return result

    def by_reciprocal(self, atom: Atom) -> ir.Value | None:
        """Divides a program's lanes by a small run-time size with one multiplication each.

        `(x * ceil(2^32 / d)) >> 32` is `x // d` while `x * d < 2^32`, so the uniform part of the
        dividend is divided first. A size that allows wide accesses is left in Triton's sight.
        """
        (dividend, divisor), bounds = atom.args, self.lowering.ranges.bounds
        lanes = sum((t for t in dividend.summands() if self.spread(t.symbols)[0]), symbolic.expr(0))
        base, size = dividend - lanes, divisor.substitute(self.meaning)
        low, high = bounds.interval(lanes.substitute(self.meaning))
        least, most = bounds.interval(size)
        is_uniform = not self.spread(divisor.symbols)[0]
        narrow = size.constant is None and bounds.multiple(size) % 2 and is_uniform
        if not narrow or lanes == 0 or low < 0 or least < 2 or (high + most) * most >= 2**32:
            return None
        one, d = self.build.constant(1, "i32"), _resize(self.build, self.sum(divisor), "i32")
        floor = self.binary("divui", self.build.constant(-1, "i32"), d, "i32")
        factor = self.binary("addi", floor, one, "i32")
        x = self.binary("addi", self.sum(base % divisor), self.sum(lanes), "i32")
        quotient = self.build.value("kern.math", [x, factor], "i32", fn="mulhi")
        if atom.kind == "%":
            return self.binary("subi", x, self.binary("muli", quotient, d, "i32"), "i32")
        return self.binary("addi", self.sum(base // divisor), quotient, self.type_for(atom.expr))

    def atom(self, atom: Atom) -> ir.Value:
        if not atom.args:
            return self.lowering.lowered[self.operands[atom]]
        if atom.kind in ("//", "%") and (result := self.by_reciprocal(atom)) is not None:
            return result
        type = self.type_for(*atom.args)
        a, b = (_resize(self.build, self.sum(arg), type) for arg in atom.args)
        if atom.kind in ("min", "max"):
            return self.binary(f"{atom.kind}si", a, b, type)
        if self.lowering.ranges.bounds.nonnegative(atom.args[0].substitute(self.meaning)):
            return self.binary("divui" if atom.kind == "//" else "remui", a, b, type)
        # For a < 0, a // b is ~(~a // b). Triton's analysis of signed division is unsound.
        sign = self.binary("shrsi", a, self.build.constant(int(type[1:]) - 1, type), type)
        positive = self.binary("divui", self.binary("xori", a, sign, type), b, type)
        quotient = self.binary("xori", positive, sign, type)
        if atom.kind == "//":
            return quotient
        return self.binary("subi", a, self.binary("muli", quotient, b, type), type)
