"""Builds the untiled `kern.func` of each distinct kernel."""

import re
from typing import Any

from pipeline import ir, symbolic
from pipeline.dialects import graph, kern
from pipeline.dialects.base import is_float
from pipeline.dialects.symbols import AXIS, PART
from pipeline.passes.fuse import steps
from pipeline.passes.fuse.kernels import SIZE, Call, Instruction, Kernel
from pipeline.scalar_code import scalars
from pipeline.scalar_code.combiners import across_lanes
from pipeline.scalar_code.indexing import build_guard, build_index, compare, conjunction
from pipeline.symbolic import Bounds, Expr

_NAME_PARTS = 4


class KernelTable:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._names: dict[Kernel, str] = {}
        self._first = len(ir.top_level(module, "kern.func"))

    def name(self, call: Call, bounds: Bounds, flops: int, traffic: int) -> str:
        """Adds the call's kernel to the module unless it is there, and returns its name."""
        kernel = call.kernel
        if kernel not in self._names:
            self._names[kernel] = f"{_label(kernel)}_{self._first + len(self._names)}"
            attributes = {"sym_name": self._names[kernel], "flops": flops, "bytes_moved": traffic}
            attributes |= {"backwards": True} if kernel.backwards else {}
            op = _Emitter(kernel).run(self._module, attributes)
            facts = [kern.Facts(kern.ALIGNMENT)] * len(kernel.pointers)
            lengths = _row_lengths(kernel)
            for at, (type, value) in enumerate(zip(kernel.scalars, call.scalars)):
                if type == "index":
                    facts.append(kern.Facts.of_size(bounds.hint(value), at in lengths))
                else:
                    facts.append(kern.Facts())
            kern.set_facts(op, facts)
            if lengths:
                ir.put(op, fine=[len(kernel.pointers) + at for at in lengths])
        return self._names[kernel]


def _row_lengths(kernel: Kernel) -> list[int]:
    """The size arguments of the innermost axis, if it is reduced whole: they decide its tiles."""
    inner = len(kernel.sizes) - 1
    reduced = (op.axes for op, *_ in kernel.body if type(op) is steps.Reduce)
    whole = any(AXIS(inner) in axes - kernel.split for axes in reduced)
    return SIZE.numbers(kernel.sizes[inner].symbols) if whole else []


def _label(kernel: Kernel) -> str:
    """The PyTorch ops behind the kernel's work, products and reductions first."""
    ranks: dict[type, int] = {steps.Scores: -2, steps.Contract: -1, steps.Reduce: 0, steps.Scan: 0}
    ranks |= {steps.Indirect: 1, steps.Guard: 1, steps.Pointwise: 2}
    ranked = [(op, at) for (op, *_), at in zip(kernel.body, kernel.locations) if type(op) in ranks]
    ranked.sort(key=lambda step: ranks[type(step[0])] + (step[0] == steps.Pointwise("cast")))
    sources = (ir.source_of(location)[0] for _, location in ranked)
    labels = (re.sub(r"[^A-Za-z0-9]+", "_", source).strip("_") for source in sources)
    names = list(dict.fromkeys(label for label in labels if label[:1].isalpha()))
    return "_".join(names[:_NAME_PARTS]) or ("kernel" if ranked else "copy")


class _Emitter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.symbols: dict[str, ir.Value] = {}
        self.values: list[Any] = []

    def run(self, module: ir.Module, attributes: dict[str, Any]) -> ir.Op:
        kernel = self.kernel
        located = [place for place in kernel.locations if ir.source_of(place)[1]]
        top = ir.Builder(module.body, (located or kernel.locations)[-1])
        op = top.op("kern.func", attributes=attributes, regions=1)
        pointers = [kern.pointer_type(scalars.memory_type(dtype)) for dtype in kernel.pointers]
        block = top.block(op, [*pointers, *kernel.scalars])
        self.build = ir.Builder(block, top.location)
        arguments, sizes = list(block.arguments), kernel.scalars.count("index")
        self.pointers, self.numbers = arguments, arguments[len(pointers) + sizes :]
        self.symbols = {SIZE(at): arguments[len(pointers) + at] for at in range(sizes)}
        for at, size in enumerate(kernel.sizes):
            axis = self.build.value("kern.axis", [self.index(size)], "index", number=at)
            self.symbols[AXIS(at)] = axis
        if kernel.parts:
            split = {"axes": AXIS.numbers(kernel.split), "count": kernel.parts}
            self.symbols[PART] = self.build.value("kern.part", [], "index", **split)
        for step, location in zip(kernel.body, kernel.locations):
            self.build.location = location
            self.values.append(self._value(step))
        for cast in ir.ops(block):  # of positions that were only compared
            if cast.name == "arith.index_cast" and not ir.is_used(cast.result):
                ir.erase(cast)
        return op

    def index(self, value: Expr) -> ir.Value:
        return build_index(self.build, value, self.symbols)

    def _value(self, step: Instruction) -> Any:
        build, dtype, args = self.build, step.dtype, [self.values[at] for at in step.args]
        mask = [] if step.mask is None else [self.values[step.mask]]
        match op := step.op:
            case steps.Constant(text):
                return scalars.constant(build, (float if is_float(dtype) else int)(text), dtype)
            case steps.Scalar():
                return self.numbers[step.argument]
            case steps.Position(value):
                return build.value("arith.index_cast", [self.index(value)], "i64")
            case steps.Pointwise("lt" | "le" | "gt" | "ge" as fn) if sides := self._positions(step):
                return compare(build, f"s{fn}", *map(self.index, sides))
            case steps.Pointwise("eq" | "ne" as fn) if sides := self._positions(step):
                a, b = map(self.index, sides)
                both, *orders = ("andi", "sle", "sge") if fn == "eq" else ("ori", "slt", "sgt")
                return build.arith(both, *(compare(build, order, a, b) for order in orders))
            case steps.Pointwise(fn):
                source = self.kernel.body[step.args[-1]].dtype
                return scalars.pointwise(build, fn, args, source, dtype)
            case steps.Guard(margins):
                own = [build_guard(build, margin, self.symbols) for margin in margins]
                return conjunction(build, [*mask, *own])
            case steps.Load(_, address):
                access = self.pointers[step.argument], self.index(address), conjunction(build, mask)
                loaded = build.value("kern.load", access, scalars.memory_type(dtype))
                return scalars.from_memory(build, loaded, dtype)
            case steps.Store(_, address, axes, kind):
                offset, stored = self.index(address), scalars.to_memory(build, args[0], dtype)
                operands = [self.pointers[step.argument], offset, conjunction(build, mask), stored]
                build.op("kern.store", operands, [], {"kind": kind, "axes": AXIS.numbers(axes)})
            case steps.Indirect():
                self.symbols[op.name] = self._checked(op, args[0], mask)
            case steps.Assert(text):
                build.op("kern.assert", [*args, conjunction(build, mask)], [], {"message": text})
            case steps.Contract(precision, axes):
                type, own = graph.CONTRACTED[ir.type_of(args[0])], AXIS.numbers(axes)
                flags = {"scores": True} if isinstance(op, steps.Scores) else {}
                attributes = {"axes": own, "precision": precision, **flags}
                return build.op("kern.contract", args, [type], attributes).results
            case steps.Combine(kind, axes):
                name = "reduce" if isinstance(op, steps.Reduce) else "scan"
                return across_lanes(build, kind, args, AXIS.numbers(axes), name)
            case steps.Result(number):
                return args[0][number]
            case _:
                raise AssertionError(f"{op} has no place in a kernel")

    def _positions(self, step: Instruction) -> list[Expr]:
        """The operands of a step as indices, if all are positions or constants."""
        sides = []
        for operand in (self.kernel.body[at] for at in step.args):
            match operand.op:
                case steps.Position(value):
                    sides.append(value)
                case steps.Constant(text) if operand.dtype == "i64":
                    sides.append(symbolic.expr(int(text)))
        return sides if len(sides) == len(step.args) else []

    def _checked(self, op: steps.Indirect, value: ir.Value, mask: list[ir.Value]) -> ir.Value:
        build, limit = self.build, self.index(op.limit)
        end = build.value("arith.index_cast", [limit], "i64")
        if op.policy == "wrap":
            negative = compare(build, "slt", value, build.constant(0, "i64"))
            value = build.arith("select", negative, build.arith("addi", value, end), value)
        if op.policy != "clamp":
            operands = [compare(build, "ult", value, end), conjunction(build, mask)]
            build.op("kern.assert", operands, [], {"message": op.message})
            if op.limit.constant and op.limit.constant < 2**31:  # any valid index fits in 32 bits
                value = build.value("arith.trunci", [value], "i32")
        return build.value("kern.clamp", [value, limit], "index")
