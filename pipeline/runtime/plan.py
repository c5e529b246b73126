"""A host function as plain data, which outlives the IR and needs no lock."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline import ir, symbolic
from pipeline.dialects import host
from pipeline.runtime.tensors import DTYPES
from pipeline.symbolic import Expr

Contents = host.Buffer | Expr | None


class Step(NamedTuple):
    """One op of the `host` dialect. Values are numbered as in `Plan.values`."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    attributes: dict[str, Any]
    place: str  # the user's source line, as "file:line", if known


@dataclass(frozen=True)
class Plan:
    values: tuple[Contents, ...]  # the arguments come first
    argument_count: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    symbols: dict[str, dict[str, int]]

    def buffer(self, value: int) -> host.Buffer:
        found = self.values[value]
        assert isinstance(found, host.Buffer)
        return found

    def named(self, name: str) -> list[Step]:
        return [step for step in self.steps if step.name == name]

    def owners(self) -> list[int]:
        """For each value, the first one that may hold its memory."""
        owners = list(range(len(self.values)))
        for step in self.steps:
            aliases = (0,) if step.name == "host.view" else step.attributes.get("aliases", ())
            for result, at in zip(step.results, aliases):
                if at >= 0:
                    owners[result] = owners[step.operands[at]]
        return owners

    def byte_offset(self, view: Step) -> Expr:
        """How far a `host.view` begins after its source."""
        itemsize = DTYPES[self.buffer(view.results[0]).dtype].itemsize
        return symbolic.parse(view.attributes["offset"]) * itemsize

    def range_conditions(self) -> list[tuple[set[str], str]]:
        """The declared limits of the symbols, in the form of `Contract.conditions`."""
        return [
            ({name}, f"{name} {op} {known[end]}")
            for name, known in self.symbols.items()
            for end, op in (("min", ">="), ("max", "<="))
            if end in known
        ]

    @property
    def fallbacks(self) -> list[Step]:
        return [step for step in self.named("host.call") if step.attributes["kind"] == "fallback"]


def read_plan(function: ir.Op) -> Plan:
    numbers: dict[ir.Value, int] = {}
    values: list[Contents] = []

    def define(value: ir.Value) -> int:
        numbers[value] = len(values)
        values.append(host.contents(value))
        return numbers[value]

    block = ir.body(function)
    arguments = [define(argument) for argument in block.arguments]
    *body, last = ir.ops(block)
    steps = []
    for op in body:
        if not op.name.startswith("host."):
            raise ir.error(op, "cannot run: the runtime takes the host dialect alone")
        operands = tuple(numbers[operand] for operand in op.operands)
        declared = type(op.opview).__annotations__  # a user's pass may have added other attributes
        attributes = {name: ir.get(op, name) for name in declared if name in op.attributes}
        _, file, line = ir.source_of(op.location)
        place = f"{file}:{line}" if file else ""
        steps.append(Step(op.name, operands, tuple(map(define, op.results)), attributes, place))
    outputs = tuple(numbers[operand] for operand in last.operands)
    symbols = ir.get(function, "symbols", {})
    return Plan(tuple(values), len(arguments), tuple(steps), outputs, symbols)
