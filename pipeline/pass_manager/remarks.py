"""What the passes tell of their decisions, when their option `remarks` is set.

Each is an attribute of a `kern.func`, and changes no code.

| Attribute | Left by | Holds |
|---|---|---|
| `apart` | `fuse` | For each kernel that shares data with this one: its name, `kernel`, and the `reason` that they are two |
| `schedule` | `tile` | The schedule, in words |
| `masks` | `eliminate-masks` | For each `condition` of each `access`: whether it was `removed`, the `reason`, and the `file` and `line` |
"""  # noqa: E501

from typing import Any

from pipeline import ir, readable
from pipeline.analysis.ranges import Ranges, conjuncts
from pipeline.dialects.symbols import ARGUMENT, LANE, OPAQUE, in_words, only


def add(kernel: ir.Op, name: str, /, **remark: Any) -> None:
    if remark not in (known := ir.get(kernel, name, ())):
        ir.put(kernel, **{name: [*known, remark]})


class MaskLog:
    """Reads a kernel's masks before `eliminate-masks` changes them, and later says what went."""

    def __init__(self, kernel: ir.Op, ranges: Ranges) -> None:
        self._kernel, self._ranges = kernel, ranges
        accesses = [op for op in ir.walk(kernel) if op.name in ("kern.load", "kern.store")]
        self._before = {op: conjuncts(op.operands[2]) for op in accesses}

    def write(self, decided: dict[ir.Value, bool], selects: list[ir.Op]) -> None:
        """`decided` has the conditions that became constants, and `selects` those that will go."""
        ir.put(self._kernel, masks=[])
        for access, conditions in self._before.items():
            kept = conjuncts(access.operands[2])
            for condition in conditions:
                if condition in decided:
                    reason = self._proof(condition, decided[condition])
                elif condition in kept:
                    reason = self._doubt(condition)
                else:
                    reason = "the address is the same in those lanes, and the first one is live"
                self._add(access, self._text(condition), condition not in kept, reason)
        for select in selects:
            for condition in conjuncts(select.operands[0]):
                reason = "a masked load already gives zero in the other lanes"
                self._add(select, self._text(condition), True, reason)

    def _add(self, op: ir.Op, condition: str, removed: bool, reason: str) -> None:
        _, file, line = ir.source_of(op.location)
        arguments, access = list(ir.body(self._kernel).arguments), op.name.partition(".")[2]
        if op.operands[0] in arguments:
            access += f" through arg{arguments.index(op.operands[0])}"
        remark = {"access": access, "condition": condition, "removed": removed, "reason": reason}
        add(self._kernel, "masks", **remark, file=file or "", line=line)

    def _text(self, condition: ir.Value) -> str:
        op = ir.definition(condition)
        if op is None or self._ranges.margin(condition) is None:
            return "a computed condition"
        left, right = (self._ranges[operand] for operand in op.operands)
        return in_words(f"{left} {readable.RELATIONS[ir.predicate(op)]} {right}")

    def _proof(self, condition: ir.Value, truth: bool) -> str:
        margin = self._ranges.margin(condition)
        if not truth:
            return "it holds in no lane of this part, so the access touches nothing"
        if margin is not None and not self._ranges.bounds.nonnegative(margin):
            return "it holds throughout the interior, which `peel` split off"
        if margin is not None and OPAQUE.numbers(margin.symbols):
            return "ranges and divisors prove it in every lane and iteration of this part"
        return "ranges and divisors prove it in every lane of every program"

    def _doubt(self, condition: ir.Value) -> str:
        margin = self._ranges.margin(condition)
        if margin is None:
            return "it depends on data"
        if ARGUMENT.numbers(margin.symbols):
            return "it may fail at some of the sizes that this variant serves"
        if only(margin.symbols, LANE):
            return "some lanes of each tile lie outside"
        return "it may fail in a tile at the edge"
