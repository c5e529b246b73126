"""Turns a `tt.func` into blocks of Python steps, which run with no MLIR."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline import ir
from pipeline.dialects.tt import element_of, shape_of
from pipeline.runtime.interpreter import combine, control, effects, elementwise, numbers
from pipeline.runtime.interpreter.errors import Fault, InterpreterError
from pipeline.runtime.interpreter.frames import Block, Frame, Step
from pipeline.runtime.interpreter.numbers import STORED, Array, pointee

_WRITES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas")
_MOST_LANES = 1 << 20  # Triton's limit on the elements of a tensor
_AFTER_TRITON_3_6 = ("arith.negf",)  # a user's kernel has them only where its Triton lowers them


@dataclass
class Parameter:
    type: str
    divisibility: int
    writable: bool  # a pointer that the kernel may write through
    cell_size: int  # the bytes of its narrowest access


@dataclass
class Kernel:
    place: str
    parameters: list[Parameter]
    body: Block
    constants: list[Any]  # a frame's values before anything runs
    lanes: int  # of its largest tensor
    is_users: bool


def _divisibility(attr: Any) -> int:
    return int(attr.get_splat_value().value if hasattr(attr, "is_splat") else ir.python(attr))


def _check_divisible(divisor: int, element: str | None, frame: Frame, x: Array) -> Sequence[Array]:
    if element:
        x = frame.memory.addresses(x, element)
    if (x % divisor).any():
        raise Fault(f"claims that its result is a multiple of {divisor}, and it is not")
    return ()


class _Translator:
    def __init__(self, function: ir.Op) -> None:
        self.name = ir.get(function, "sym_name")
        self.is_users = "noinline" in function.attributes  # which Triton's front end always sets
        self.slots: dict[ir.Value, int] = {}
        self.constants: list[Any] = []
        self.lanes = 1
        self.checked_types: set[str] = set()
        # For each pointer, those that it may derive from; and those that are written through.
        self.pointers: set[int] = set()
        self.sources: dict[int, list[int]] = defaultdict(list)
        self.written: list[int] = []
        self.narrowest_cast = 8

    def place(self, op: ir.Op) -> str:
        label, file, line = ir.source_of(op.location)
        source = (f" from {label}" if label else "") + (f" at {file}:{line}" if file else "")
        return f"kernel {self.name}: '{op.name}' op{source}"

    def define(self, value: ir.Value) -> int:
        slot = self.slots[value] = len(self.constants)
        self.constants.append(None)
        if (type := ir.type_of(value)) not in self.checked_types:
            element = element_of(value)
            if (pointee(element) or element) not in numbers.DTYPES:
                raise Fault(f"Triton has no type {element}")
            lanes = math.prod(shape_of(value))
            if not 0 < lanes <= _MOST_LANES or lanes & (lanes - 1):
                raise Fault(f"Triton takes a power of two of elements, up to 2^20, not {type}")
            self.lanes = max(self.lanes, lanes)
            self.checked_types.add(type)
        if "!tt.ptr" in type:
            self.pointers.add(slot)
        return slot

    def block(self, block: ir.Block) -> Block:
        first = len(self.constants)
        arguments = [self.define(argument) for argument in block.arguments]
        *ops, terminator = ir.ops(block)
        ops += [terminator] if terminator.successors else []  # a branch runs the rest of a kernel
        steps: list[Step] = []
        last_user: dict[int, Step] = {}
        for op in ops:
            try:
                for step, captured in self.steps(op):
                    steps.append(step)
                    last_user.update(dict.fromkeys(step.operands + step.results + captured, step))
            except Fault as fault:
                raise fault.at(self.place(op)) from None
        results = [self.slots[value] for value in terminator.operands if not terminator.successors]
        used = [slot for slot in {*last_user, *results} if self.constants[slot] is None]
        for slot in used:
            if slot >= first and slot not in results:
                last_user[slot].last_uses.append(slot)
        return Block(arguments, steps, results, [slot for slot in used if slot < first])

    def steps(self, op: ir.Op) -> Iterable[tuple[Step, list[int]]]:
        """The op's steps, each with the values that its regions read."""
        name = op.name
        if name in _AFTER_TRITON_3_6 and not self.is_users:
            raise Fault("is not among the ops that Triton 3.6 lowers")
        operands = [self.slots[value] for value in op.operands]
        blocks = [self.block(block) for block in ir.blocks(op) or op.successors]
        results = [self.define(value) for value in op.results]
        if name in ("arith.constant", "tt.make_range"):
            self.constants[results[0]] = elementwise.constant(op)
            return
        self.trace_pointers(op, operands, results, blocks)
        run: Callable[..., Any]
        pure = False
        if name in control.RULES:
            run = partial(control.RULES[name], blocks)
        elif name in effects.RULES:
            run = effects.RULES[name](op)
        elif name in ("tt.reduce", "tt.scan"):
            run = combine.action(op, blocks[0])
        else:
            run, pure = elementwise.function(op), True
        place = "" if pure else self.place(op)
        yield Step(run, pure, operands, results, place, []), [s for b in blocks for s in b.captured]
        claim = op.attributes.get("tt.divisibility")
        if claim is not None and len(results) == 1 and not shape_of(op.result):
            check = partial(_check_divisible, _divisibility(claim), pointee(element_of(op.result)))
            yield Step(check, False, results, [], self.place(op), []), []

    def trace_pointers(
        self, op: ir.Op, operands: list[int], results: list[int], blocks: list[Block]
    ) -> None:
        if op.name in _WRITES:
            self.written.append(operands[0])
        elif op.name == "tt.bitcast" and (element := pointee(element_of(op.result))):
            self.narrowest_cast = min(self.narrowest_cast, STORED[element].itemsize)
        if op.name == "scf.if":
            for result, *yielded in zip(results, *(block.results for block in blocks)):
                self.sources[result] += yielded
            return
        inputs = operands + [slot for block in blocks for slot in block.results]
        for slot in results + [slot for block in blocks for slot in block.arguments]:
            if slot in self.pointers:
                self.sources[slot] += inputs

    def writable(self) -> set[int]:
        """The pointers from which a written one may derive."""
        found: set[int] = set()
        pending = list(self.written)
        while pending:
            if (slot := pending.pop()) in self.pointers and slot not in found:
                found.add(slot)
                pending += self.sources[slot]
        return found


def translate(ttir: str) -> Kernel:
    with ir.session():
        module = ir.parse(ttir)
        functions = ir.top_level(module, "tt.func")
        if len(functions) != 1:
            raise InterpreterError(f"expected one tt.func, found {len(functions)}")
        function = functions[0]
        translator = _Translator(function)
        place = translator.place(function)
        try:
            body = translator.block(ir.body(function))
        except Fault as fault:
            raise fault.at(place) from None
        writable = translator.writable()
        claims = ir.get(function, "arg_attrs") or [{}] * len(body.arguments)
        if len(claims) != len(body.arguments):
            raise InterpreterError(f"{place}: expects an entry of arg_attrs for each argument")
        parameters = []
        for argument, slot, claim in zip(ir.body(function).arguments, body.arguments, claims):
            type = ir.type_of(argument)
            size = min(STORED[pointee(type) or type].itemsize, translator.narrowest_cast)
            divisor = claim.get("tt.divisibility", 1)
            parameters.append(Parameter(type, divisor, slot in writable, size))
        translator.slots.clear()  # its handles are released under the lock
    constants, lanes = translator.constants, translator.lanes
    return Kernel(place, parameters, body, constants, lanes, translator.is_users)
