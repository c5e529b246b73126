"""Builds the untiled `kern.func` of each distinct kernel."""

import re
from typing import Any

from pipeline import ir
from pipeline.dialects import kern
from pipeline.dialects.base import is_float
from pipeline.passes import scalars
from pipeline.passes.fuse.kernels import Instruction, Kernel, Launch
from pipeline.passes.fuse.steps import PART
from pipeline.passes.indexing import build_guard, build_index, compare, conjunction
from pipeline.symbolic import Bounds, Expr

_NAME_PARTS = 4


class KernelTable:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._names: dict[Kernel, str] = {}
        self._first = len(ir.top_level(module, "kern.func"))

    def name(self, launch: Launch, bounds: Bounds, flops: int, traffic: int) -> str:
        """Adds the launch's kernel to the module unless it is there, and returns its name."""
        kernel = launch.kernel
        if kernel not in self._names:
            self._names[kernel] = f"{_label(kernel)}_{self._first + len(self._names)}"
            attributes = {"sym_name": self._names[kernel], "flops": flops, "bytes_moved": traffic}
            attributes |= {"backwards": True} if kernel.backwards else {}
            op = _Emitter(kernel).run(self._module, attributes)
            facts = [kern.Facts(kern.ALIGNMENT)] * len(kernel.pointers)
            lengths = _row_lengths(kernel)
            for at, (type, value) in enumerate(zip(kernel.scalars, launch.scalars)):
                is_size = type == "index"
                facts.append(
                    kern.Facts.of_size(bounds.hint(value), at in lengths)
                    if is_size
                    else kern.Facts()
                )
            kern.set_facts(op, facts)
            if lengths:
                ir.put(op, fine=[len(kernel.pointers) + at for at in lengths])
        return self._names[kernel]


def _row_lengths(kernel: Kernel) -> list[int]:
    """The size arguments of the innermost axis, if it is reduced whole: they decide its tiles."""
    inner = len(kernel.sizes) - 1
    reduced = any(step.op == "reduce" and inner in _axes(step.exprs[0]) for step in kernel.body)
    whole = reduced and not (kernel.split and inner in _axes(kernel.split[0]))
    return sorted(int(name[1:]) for name in kernel.sizes[inner].symbols) if whole else []


def _label(kernel: Kernel) -> str:
    """The PyTorch ops behind the kernel's work, reductions first."""
    ranks = {"reduce": 0, "scan": 0, "indirect": 1, "guard": 1, "pointwise": 2}
    steps = sorted(
        zip(kernel.body, kernel.locations),
        key=lambda s: ranks.get(s[0].op, 3) + (s[0].data == "cast") * 2,
    )
    work = [location for step, location in steps if step.op in ranks]
    labels = (
        re.sub(r"[^A-Za-z0-9]+", "_", ir.source_of(location)[0]).strip("_") for location in work
    )
    names = list(dict.fromkeys(label for label in labels if label[:1].isalpha()))
    return "_".join(names[:_NAME_PARTS]) or ("kernel" if work else "copy")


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
        self.symbols = {f"n{at}": arguments[len(pointers) + at] for at in range(sizes)}
        for at, size in enumerate(kernel.sizes):
            self.symbols[f"x{at}"] = self.build.value(
                "kern.axis", [self.index(size)], "index", number=at
            )
        if kernel.split:
            axes, count = kernel.split
            self.symbols[PART] = self.build.value(
                "kern.part", [], "index", axes=_axes(axes), count=count
            )
        for step, location in zip(kernel.body, kernel.locations):
            self.build.location = location
            self.values.append(
                getattr(self, f"_{step.op}")(step, *(self.values[at] for at in step.args))
            )
        return op

    def index(self, value: Expr) -> ir.Value:
        return build_index(self.build, value, self.symbols)

    def _constant(self, step: Instruction) -> ir.Value:
        number = float(step.data) if is_float(step.dtype) else int(step.data)
        return scalars.constant(self.build, number, step.dtype)

    def _scalar(self, step: Instruction) -> ir.Value:
        return self.numbers[step.data]

    def _index(self, step: Instruction) -> ir.Value:
        return self.build.value("arith.index_cast", [self.index(step.exprs[0])], "i64")

    def _pointwise(self, step: Instruction, *args: ir.Value) -> ir.Value:
        source = self.kernel.body[step.args[-1]].dtype
        return scalars.pointwise(self.build, step.data, args, source, step.dtype)

    def _guard(self, step: Instruction, *outer: ir.Value) -> ir.Value:
        own = [build_guard(self.build, margin, self.symbols) for margin in step.exprs]
        return conjunction(self.build, [*outer, *own])

    def _load(self, step: Instruction, *mask: ir.Value) -> ir.Value:
        operands = [
            self.pointers[step.data],
            self.index(step.exprs[0]),
            conjunction(self.build, mask),
        ]
        loaded = self.build.value("kern.load", operands, scalars.memory_type(step.dtype))
        return scalars.from_memory(self.build, loaded, step.dtype)

    def _store(self, step: Instruction, value: ir.Value, *mask: ir.Value) -> None:
        pointer, kind, _ = step.data
        address, stored = (
            self.index(step.exprs[0]),
            scalars.to_memory(self.build, value, step.dtype),
        )
        operands = [self.pointers[pointer], address, conjunction(self.build, mask), stored]
        self.build.op("kern.store", operands, [], {"kind": kind, "axes": _axes(step.exprs[1])})

    def _indirect(self, step: Instruction, value: ir.Value, *mask: ir.Value) -> None:
        (name, policy, message), build = step.data, self.build
        limit = self.index(step.exprs[0])
        end = build.value("arith.index_cast", [limit], "i64")
        if policy == "wrap":
            negative = compare(build, "slt", value, build.constant(0, "i64"))
            value = build.value(
                "arith.select",
                [negative, build.value("arith.addi", [value, end], "i64"), value],
                "i64",
            )
        if policy != "clamp":
            operands = [compare(build, "ult", value, end), conjunction(build, mask)]
            build.op("kern.assert", operands, [], {"message": message})
        self.symbols[name] = build.value("kern.clamp", [value, limit], "index")

    def _assert(self, step: Instruction, condition: ir.Value) -> None:
        operands = [condition, conjunction(self.build, [])]
        self.build.op("kern.assert", operands, [], {"message": step.data})

    def _reduce(self, step: Instruction, *states: ir.Value) -> list[ir.Value]:
        attributes = {"kind": step.data, "axes": _axes(step.exprs[0])}
        types = [state.type for state in states]
        return list(self.build.op(f"kern.{step.op}", states, types, attributes).results)

    _scan = _reduce

    def _result(self, step: Instruction, results: list[ir.Value]) -> ir.Value:
        return results[step.data]


def _axes(total: Expr) -> list[int]:
    return sorted(int(name[1:]) for name in total.symbols if name[0] == "x")
