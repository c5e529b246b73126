"""Removes the masks of a tiled kernel that a proof shows to be needless, and keeps the others.

It relies on what `tile` guarantees: a value loaded in a dead lane reaches a store or a reduction
only through a mask or a `select`. `verify-masks` checks that of other IR. There are three steps:

1. A comparison of indices that the ranges decide becomes a constant.
2. A load drops a condition on lanes that its address does not vary along, if the first of those
   lanes meets it: the same address is then read anyway. Stores never do.
3. `select(mask, x, 0)` becomes `x` where `x` is zero without the mask, as a masked load is. This
   must follow 2, after which dead lanes may hold data: `x.expand(n).sum()` would count them.

    %m = cmpi slt, p*1024 + lane, 4096
    %x = kern.load %p, %i, %m              ->    %x = kern.load %p, %i, %true
"""

from dataclasses import dataclass

from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges, conjuncts
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects.symbols import LANE
from pipeline.pass_manager.base import KernelPass
from pipeline.pass_manager.remarks import MaskLog
from pipeline.passes.scalar_analysis import remove_marks
from pipeline.scalar_code.indexing import conjunction

# Ops whose result is +0 when all their operands are.
_KEEP_ZERO = {
    *(f"arith.{name}" for name in ("extf", "truncf", "extsi", "extui", "trunci", "sitofp")),
    *(f"arith.{name}{kind}" for name in ("add", "sub", "mul") for kind in "fi"),
    *("math.absf", "arith.maximumf", "arith.minimumf"),
}
_ZERO_DEPTH = 8


@dataclass(frozen=True)
class EliminateMasks(KernelPass):
    """Removes the masks that are proved needless."""

    name = "eliminate-masks"
    remarks: bool = False

    def run_on_kernel(self, kernel: ir.Op) -> None:
        remove_marks(kernel)
        ranges, ops = Ranges(kernel), [(op.name, op) for op in ir.walk(kernel)]
        log = MaskLog(kernel, ranges) if self.remarks else None
        truths = {op.result: _decide(op, ranges) for name, op in ops if name == "arith.cmpi"}
        loads = [op for name, op in ops if name == "kern.load"]
        indirect = any(name == "kern.clamp" for name, _ in ops)
        # A load that became uniform may make the address of another uniform.
        while _unmask_loads(loads, ranges, Uniformity(kernel)) and indirect:
            pass
        selects = []
        for name, op in ops:
            if name == "arith.select" and _selects_nothing(op):
                op.result.replace_all_uses_with(op.operands[1])
                selects.append(op)
        if log:
            log.write({c: truth for c, truth in truths.items() if truth is not None}, selects)
        _tidy(kernel)


def _decide(op: ir.Op, ranges: Ranges) -> bool | None:
    if (margin := ranges.margin(op.result)) is None:
        return None
    for truth, goal in ((True, margin), (False, -margin - 1)):
        if ranges.proves(goal, op):
            op.result.replace_all_uses_with(ir.Builder(op, op.location).constant(truth, "i1"))
            return truth
    return None


def _unmask_loads(loads: list[ir.Op], ranges: Ranges, varies: Uniformity) -> bool:
    changed = False
    for load in loads:
        conditions = conjuncts(load.operands[2])
        kept = _needed_conditions(load, conditions, ranges, varies)
        if len(kept) < len(conditions):
            load.operands[2], changed = conjunction(ir.Builder(load, load.location), kept), True
    return changed


def _needed_conditions(
    load: ir.Op, conditions: list[ir.Value], ranges: Ranges, varies: Uniformity
) -> list[ir.Value]:
    address = varies.joined(list(load.operands)[:2])

    def met_by_first_lane(condition: ir.Value) -> bool:
        first = {LANE(axis): symbolic.expr(0) for axis in varies[condition] - address}
        margin = ranges.margin(condition) if first else None
        return margin is not None and ranges.proves(margin.substitute(first), load)

    kept = [condition for condition in conditions if not met_by_first_lane(condition)]
    # A condition that stays may hold only in lanes that a dropped one would have excluded.
    while tied := [
        c for c in conditions if c not in kept and (varies[c] - address) & varies.joined(kept)
    ]:
        kept += tied
    return kept


def _selects_nothing(select: ir.Op) -> bool:
    mask, chosen, otherwise = select.operands
    conditions = set(conjuncts(mask))
    return not conditions or (_is_zero(otherwise) and _zero_without(chosen, conditions))


def _is_zero(value: ir.Value) -> bool:
    return repr(ir.constant_of(value)) in ("0", "0.0")


def _zero_without(value: ir.Value, conditions: set[ir.Value], depth: int = _ZERO_DEPTH) -> bool:
    """Whether `value` is +0 in each lane where one of `conditions` fails."""
    op = ir.definition(value)
    if op is None or depth == 0:
        return False
    if op.name == "kern.load":
        return conditions <= set(conjuncts(op.operands[2]))
    operands_are_zero = (
        _is_zero(v) or _zero_without(v, conditions, depth - 1) for v in op.operands
    )
    return op.name in _KEEP_ZERO and all(operands_are_zero)


def _tidy(kernel: ir.Op) -> None:
    """Folds what became true out of the masks, and erases the conditions that nothing uses."""
    for op in ir.walk(kernel):
        if op.name == "arith.andi" and ir.type_of(op.result) == "i1":
            for side, other in (list(op.operands), list(op.operands)[::-1]):
                if ir.constant_of(side):
                    op.result.replace_all_uses_with(other)
                    break
    for op in reversed(list(ir.walk(kernel))):
        if op.name in ("arith.andi", "arith.cmpi", "arith.select") and not ir.is_used(op.result):
            ir.erase(op)
