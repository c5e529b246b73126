"""Splits the domain of a tiled kernel, so that `eliminate-masks` can decide masks in each part.

A loop is cut wherever a comparison of indices changes its value: before a partial last tile, and at
the edges of a user's mask or of a `cat`. Under a mask from data, it is cut around the steps that
need no mask. A pointwise kernel gets a copy for its interior, where no program is partial and none
meets a pad's border, or one for each segment of a `cat`:

    store ... mask(p*1024 + lane < n)    ->    if p*1024 + 1023 < n { store ... } else { store ... }

A reduction over short, ragged rows gets a copy for the programs that have all their rows.
No mask changes here. Nothing is split where the mask is already proved, or no tile can be whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, combinations, combinations_with_replacement
from math import prod

from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges, conjuncts
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects import kern
from pipeline.dialects.lanes import CROSS_LANE
from pipeline.dialects.symbols import ARGUMENT, LANE, PROGRAM, only
from pipeline.pass_manager.base import KernelPass
from pipeline.scalar_code.indexing import build_guard, build_index, conjunction
from pipeline.symbolic import Expr
from pipeline.targets.target import DEFAULT, Target

MOST_PEELED_OPS = 600  # past this, the copy costs more compile time than masks cost the kernel
_MAX_SEGMENTS = 4
_MAX_LIMITS = 16
_MAX_CUTS = 4  # of a loop, beside the one before its partial tile: both edges of a band
_LEAST_STEPS = 3  # of a loop that repays them
_MANY_LANES = 8  # for each thread, which has seven registers for masks
_SOURCES = ("arith.constant", "kern.program_id", "kern.lane")
_NOT_POINTWISE = ("scf.for", "scf.if", *CROSS_LANE)


@dataclass(frozen=True)
class Peel(KernelPass):
    """Separates the tiles in which a mask is decided from the others."""

    name = "peel"
    target: Target = DEFAULT

    def run_on_kernel(self, kernel: ir.Op) -> None:
        ops = list(ir.walk(kernel))
        if len(ops) > MOST_PEELED_OPS:
            return
        if not any(op.name in _NOT_POINTWISE for op in ops):
            ranges = Ranges(kernel)
            _peel_programs(kernel, ops, ranges, _regions(kernel, ops, ranges))
        elif not any(op.name.startswith(("scf.", "kern.contract")) for op in ops):
            ranges = Ranges(kernel)
            _peel_programs(kernel, ops, ranges, _whole_rows(kernel, ops, ranges, self.target))
        for loop in (op for op in ops if op.name == "scf.for"):
            inside = {op.name for op in ir.walk(loop)}
            # Triton would stage a product's operands once for each piece of an inner loop.
            is_staged = "kern.contract" in inside and loop.parent.name == "scf.for"
            if "scf.for" not in inside and not is_staged:
                _peel_loop(kernel, loop)


def _in_worst_lane(
    kernel: ir.Op, ranges: Ranges, condition: ir.Value, truth: bool = True
) -> Expr | None:
    """For an unproved comparison, the margin under which it has that `truth` in every lane."""
    margin, op = ranges.margin(condition), ir.definition(condition)
    if margin is None or op is None or ranges.proves(margin, op):
        return None
    margin = margin if truth else -margin - 1
    widths = {LANE(axis): width for axis, width in enumerate(kern.launch_of(kernel).tile)}
    worst = {}
    for lane in margin.symbols & widths.keys():
        if (step := margin.stride(lane)) is None or step.constant is None:
            return None
        worst[lane] = symbolic.expr(widths[lane] - 1 if step.constant < 0 else 0)
    return margin.substitute(worst)


def _can_hold(margins: Sequence[Expr], ranges: Ranges) -> bool:
    """False only if one margin, or two together, are negative in every program."""
    pairs = combinations_with_replacement(margins, 2)
    return not any(ranges.bounds.less(a + b, 0) for a, b in pairs)


def _limits(kernel: ir.Op, ranges: Ranges, access: ir.Op) -> tuple[Expr, ...]:
    """The margins under which a program needs the mask of an access in no lane."""
    found = (_in_worst_lane(kernel, ranges, part) for part in conjuncts(access.operands[2]))
    return tuple(m for m in found if m is not None and only(m.symbols, ARGUMENT, PROGRAM))


def _whole_rows(
    kernel: ir.Op, ops: list[ir.Op], ranges: Ranges, target: Target
) -> list[tuple[Expr, ...]]:
    """The programs whose rows are all live, if rows are ragged and each thread has many masks."""
    launch = kern.launch_of(kernel)
    if prod(launch.tile) < _MANY_LANES * target.warp * launch.warps:
        return []
    for limits in (_limits(kernel, ranges, op) for op in ops if op.name == "kern.load"):
        rows = tuple(m for m in limits if PROGRAM.numbers(m.symbols))
        ragged = any(ranges.bounds.multiple(m) % 2 for m in limits if m not in rows)
        if rows and ragged and _can_hold(rows, ranges):
            return [rows]
    return []


def _regions(kernel: ir.Op, ops: list[ir.Op], ranges: Ranges) -> list[tuple[Expr, ...]]:
    """The parts of the grid that get a copy, each as margins that hold in its programs."""
    limits = partial(_limits, kernel, ranges)
    stores = (margin for op in ops if op.name == "kern.store" for margin in limits(op))
    whole = tuple(margin for margin in dict.fromkeys(stores) if _can_hold([margin], ranges))
    loads = dict.fromkeys(limits(op) for op in ops if op.name == "kern.load")
    segments = [tuple(dict.fromkeys(whole + own)) for own in loads if not set(own) <= set(whole)]
    interior = tuple(dict.fromkeys(sum(segments, whole)))
    if len(interior) <= _MAX_LIMITS and _can_hold(interior, ranges):
        return [interior] if interior else []
    segments = segments if len(segments) <= _MAX_SEGMENTS else []
    # Of two segments that a tile can be in at once, neither would decide the other's masks.
    apart = not any(_can_hold(a + b, ranges) for a, b in combinations(segments, 2))
    segments = [segment for segment in segments if apart and _can_hold(segment, ranges)]
    return segments or ([whole] if whole else [])


def _peel_programs(
    kernel: ir.Op, ops: list[ir.Op], ranges: Ranges, regions: list[tuple[Expr, ...]]
) -> None:
    build = ir.Builder(ir.body(kernel), kernel.location)
    body = [op for op in ops if op.name not in _SOURCES]
    for margins in regions:
        inside = conjunction(build, [build_guard(build, m, ranges.values) for m in margins])
        branch = build.op("scf.if", [inside], regions=2)
        ends = [ir.Builder(build.block(branch, region=at)).op("scf.yield") for at in (0, 1)]
        for op in body:
            op.move_before(ends[0])
        copy = build.clone(branch)
        body = ir.ops(ir.body(copy))[:-1]
        for op in body:
            op.move_before(ends[1])
        ir.erase(copy)
        build = ir.Builder(ends[1], kernel.location)


def _peel_loop(kernel: ir.Op, loop: ir.Op) -> None:
    """First cuts off the partial tile, so that no piece before it needs that mask."""
    ranges, ops = Ranges(kernel), list(ir.walk(loop))
    low, high, step = (ranges[operand] for operand in list(loop.operands)[:3])
    if not step.constant:
        return
    counter, bounds = str(ranges[ir.body(loop).arguments[0]]), ranges.bounds
    conditions = [op.result for op in ops if op.name == "arith.cmpi"]
    edges = [cuts for each in conditions if (cuts := _cuts(kernel, ranges, each, counter))]

    def cut_at(loop: ir.Op, end: Expr, past: Expr) -> ir.Op:
        """Returns a new loop up to `end`, and starts the old one at the first step from `past`."""
        build = ir.Builder(loop, loop.location)
        rest = low + step * symbolic.ceildiv(symbolic.maximum(past - low, 0), step)
        limits = [build_index(build, bounds.simplify(e), ranges.values) for e in (end, rest)]
        first = build.clone(loop)
        first.operands[1], loop.operands[0] = limits
        for at, result in enumerate(first.results, 3):
            loop.operands[at] = result
        return first

    def is_inside(cut: Expr) -> bool:
        return not bounds.less(cut, low + 1) and not bounds.less(high - 1, cut)

    cuts = list(dict.fromkeys(chain(*edges)))
    ends = (cut for cut in cuts if 0 < ((high - cut).constant or 0) < step.constant)
    if interior := _interior(kernel, ranges, conditions, edges, counter, low, high):
        cuts = interior
    else:
        if (end := next(filter(is_inside, ends), None)) is not None:
            loop, high = cut_at(loop, end, end), end
        cuts = [cut for cut in cuts if is_inside(cut) and _is_moderate(cut, ranges)]
        cuts.sort(key=bounds.interval)  # any order is right
    is_short = bounds.less(high - low, _LEAST_STEPS * step)
    if is_short or len(cuts) > min(_MAX_CUTS, MOST_PEELED_OPS // len(ops) - 2):
        return
    past = low
    for cut in cuts:
        past = symbolic.maximum(past, cut)
        cut_at(loop, symbolic.minimum(cut, high), past)


def _interior(
    kernel: ir.Op,
    ranges: Ranges,
    conditions: list[ir.Value],
    edges: list[list[Expr]],
    counter: str,
    low: Expr,
    high: Expr,
) -> list[Expr]:
    """Where `tile` has guarded a mask from data, the ends of the steps that need no mask at all.

    A guard compares the counter with a limit, and is false there. The `edges` are of other masks.
    """
    firsts, ends, bounds = list[Expr](), list[Expr](), ranges.bounds
    for condition in conditions:
        margin = ranges.margin(condition)
        if margin is None or (slope := margin.stride(counter)) not in (1, -1):
            continue
        rest = margin.substitute({counter: symbolic.expr(0)})
        limits = [ir.made_by(ranges.values[name], "kern.clamp") for name in rest.symbols]
        are_known = limits and all(limit and limit.parent == kernel for limit in limits)
        if are_known and not Uniformity(kernel)[condition]:
            (ends if slope == 1 else firsts).append(-rest if slope == 1 else rest + 1)
    if not firsts or not ends:
        return []
    for cuts in (cuts for cuts in edges if all(_is_moderate(cut, ranges) for cut in cuts)):
        first, last = (bounds.simplify(f(*cuts)) for f in (symbolic.minimum, symbolic.maximum))
        if bounds.less(high - 1, last):
            ends.append(first)
        elif bounds.less(first, low + 1):
            firsts.append(last)
    return [reduce(symbolic.maximum, firsts), reduce(symbolic.minimum, ends)]


def _cuts(kernel: ir.Op, ranges: Ranges, condition: ir.Value, counter: str) -> list[Expr]:
    """The counters from which a comparison has changed in its first lane, and in its last."""
    cuts = []
    for truth in (True, False):
        margin = _in_worst_lane(kernel, ranges, condition, truth)
        slope = None if margin is None else margin.stride(counter)
        if margin is None or slope is None or not slope.constant:
            return []
        rest = margin.substitute({counter: symbolic.expr(0)})
        given = {name for name in rest.symbols if ir.definition(ranges.values[name]) is None}
        if not only(rest.symbols - given, PROGRAM):
            return []
        cuts.append(rest // -slope + 1 if slope.constant < 0 else symbolic.ceildiv(-rest, slope))
    return cuts


def _is_moderate(cut: Expr, ranges: Ranges) -> bool:
    """Whether arithmetic on it is far from overflow. A user may compare with any number."""
    return all(abs(end) < 1 << 62 for end in ranges.bounds.interval(cut))
