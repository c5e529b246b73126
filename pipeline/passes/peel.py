"""Splits the domain of a tiled kernel, so that `eliminate-masks` can prove masks true in its interior.

A loop whose last tile may be partial becomes a loop over the whole tiles and one over the rest. A
pointwise kernel whose last program may be partial is copied into both branches of a test:

    store ... mask(p*1024 + lane < n)    ->    if p*1024 + 1023 < n { store ... } else { store ... }

No mask changes here. Nothing is split where the mask is already proved, or no tile can be whole.
"""

from dataclasses import dataclass

from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges, conjuncts
from pipeline.passes.base import KernelPass
from pipeline.passes.indexing import build_guard, build_index, conjunction
from pipeline.symbolic import Expr

_MAX_OPS = 600  # past this, the copy costs more compile time than masks cost a kernel so long
_SOURCES = ("arith.constant", "kern.program_id", "kern.lane")
_NOT_POINTWISE = ("scf.for", "scf.if", "kern.reduce", "kern.scan")


@dataclass(frozen=True)
class Peel(KernelPass):
    """Separates whole tiles from the partial last one."""

    name = "peel"

    def run_on_kernel(self, kernel: ir.Op) -> None:
        ops = list(ir.walk(kernel))
        if len(ops) > _MAX_OPS:
            return
        if not any(op.name in _NOT_POINTWISE for op in ops):
            _peel_programs(kernel, ops)
        for loop in ops:
            if loop.name == "scf.for" and not any(op.name == "scf.for" for op in ir.walk(loop)):
                _peel_loop(kernel, loop)


def _in_last_lane(kernel: ir.Op, ranges: Ranges, condition: ir.Value) -> Expr | None:
    """For an unproved limit on lanes that some tile meets whole, its margin in the worst lane."""
    margin, op = ranges.margin(condition), ir.definition(condition)
    if margin is None or op is None or ranges.proves(margin, op):
        return None
    last = {
        f"l{axis}": symbolic.expr(width - 1) for axis, width in enumerate(ir.get(kernel, "tile"))
    }
    lanes = margin.symbols & last.keys()
    if not lanes or any(margin.stride(lane) != -1 for lane in lanes):
        return None
    worst = margin.substitute(last)
    return None if ranges.bounds.less(worst, 0) else worst


def _peel_programs(kernel: ir.Op, ops: list[ir.Op]) -> None:
    ranges = Ranges(kernel)
    masks = [part for op in ops if op.name == "kern.store" for part in conjuncts(op.operands[2])]
    found = dict.fromkeys(_in_last_lane(kernel, ranges, mask) for mask in masks)
    margins = [m for m in found if m is not None and all(name[0] in "ap" for name in m.symbols)]
    if not margins:
        return
    build = ir.Builder(ir.body(kernel), kernel.location)
    whole = conjunction(build, [build_guard(build, margin, ranges.values) for margin in margins])
    branch = build.op("scf.if", [whole], regions=2)
    ends = [ir.Builder(build.block(branch, region=region)).op("scf.yield") for region in (0, 1)]
    for op in ops:
        if op.name not in _SOURCES:
            op.move_before(ends[0])
    copy = build.clone(branch)
    for op in ir.ops(ir.body(copy))[:-1]:
        op.move_before(ends[1])
    ir.erase(copy)


def _peel_loop(kernel: ir.Op, loop: ir.Op) -> None:
    ranges = Ranges(kernel)
    low, high, step = (ranges[operand] for operand in list(loop.operands)[:3])
    counter = ranges[ir.body(loop).arguments[0]]
    margins = (
        _in_last_lane(kernel, ranges, op.result) for op in ir.walk(loop) if op.name == "arith.cmpi"
    )
    # The limit must be the loop's own, less a constant: the margin is `high - counter - width`.
    widths = ((high - counter - margin).constant for margin in margins if margin is not None)
    width = next((width for width in widths if width and width > 1), None)
    if width is None or not step.constant:
        return
    build, end = ir.Builder(loop, loop.location), high - width + 1
    rest = low + step * symbolic.ceildiv(symbolic.maximum(end - low, 0), step)
    bounds = [build_index(build, ranges.bounds.simplify(e), ranges.values) for e in (end, rest)]
    interior = build.clone(loop)
    interior.operands[1], loop.operands[0] = bounds
    for at, result in enumerate(interior.results, 3):
        loop.operands[at] = result
