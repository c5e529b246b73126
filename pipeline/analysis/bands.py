"""The band along an axis of an untiled kernel, outside which masks leave reductions nothing to add.

Far enough along the axis, a comparison of indices is constant. So is all that it decides: a
`select`, a sum with -inf, its exponential, and a product with zero. A NaN or an infinity in the
other operand of those is overlooked, which only `graph.scores` allows. A position may also be
compared with a limit from data.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf
from typing import Any, NamedTuple

from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects.symbols import ARGUMENT, AXIS, LANE, LIMIT, only
from pipeline.symbolic import Bounds, Expr

_FLOAT_COMPARISONS = dict(
    zip((1, 2, 3, 4, 5, 13), map(vars(operator).get, ("eq", "gt", "ge", "lt", "le", "ne")))
)
_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("extf", "truncf", "implied"), operator.pos),
    **{f"{name}f": getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "andi": min,
    "ori": max,
    "xori": operator.ne,
}
# By an op, the number of an operand and its value: the result, whatever the other operands are.
_DECIDING: dict[tuple[str, int, float], float] = {
    **{(name, at, x): x for name, x in (("andi", 0), ("ori", 1), ("mulf", 0)) for at in (0, 1)},
    **{(name, 0, -inf): -inf for name in ("addf", "subf")},
    **{(name, 0, -inf): 0 for name in ("exp", "fast_exp", "fast_exp2")},
    **{(name, 0, 0): 0 for name in ("divf", "fast_div")},
    ("addf", 1, -inf): -inf,
    ("subf", 1, inf): -inf,
}
_FARTHEST = 1 << 48  # of a limit. A user may compare with any number.


class _Constant(NamedTuple):
    """A value is `number` from `start` on, or everywhere."""

    number: float
    start: Expr | None = None


@dataclass(frozen=True)
class Tail:
    """One end of the axis: the points where `sign` times the position is at least `start`."""

    sign: int
    start: Expr
    margin: Expr  # not negative there
    masks: list[tuple[ir.Value, Expr, bool]]  # what it rests on: each with its margin and its value
    limits: dict[str, ir.Value]  # the data that `start` names. It rises with `sign` times each.


@dataclass(frozen=True)
class Band:
    axis: int
    tails: list[Tail]

    def of_tile(
        self, positions: Mapping[str, Expr], tile: Sequence[int], bounds: Bounds
    ) -> tuple[Expr | None, Expr | None]:
        """The first position that any lane needs and the end, as far as they are known.

        Each of the `limits` then stands for its extreme over the tile.
        """
        starts = {
            tail.sign: _extreme(bounds.simplify(tail.start.substitute(positions)), tile, 1)
            for tail in self.tails
        }
        return None if (low := starts.get(-1)) is None else 1 - low, starts.get(1)


def band_of(
    tasks: Iterable[ir.Op], axis: int, ops: list[ir.Op], ranges: Ranges, varies: Uniformity
) -> Band | None:
    """For the `tasks` together, among the `ops` of their kernel."""
    tails = []
    for sign in (-1, 1):
        known = _constants(ops, axis, sign, ranges, varies)
        ends = [_idle_from(task, known) for task in tasks]
        if None in ends or (start := _latest(*filter(None, ends))) is None:
            continue
        position = AXIS.symbol(axis) * sign
        conditions = (op.operands[0] for op in ops if op.name == "arith.select")
        compared = (ops[number].operands[1] for number in LIMIT.numbers(start.symbols))
        limits = dict(zip(map(LIMIT, LIMIT.numbers(start.symbols)), compared))
        masks = [
            (mask, position - own, bool(known[mask].number))
            for mask in dict.fromkeys(conditions)
            if mask in known
            and (own := known[mask].start) is not None
            and not LIMIT.numbers(own.symbols)
        ]
        tails.append(Tail(sign, start, position - start, masks, limits))
    return Band(axis, tails) if tails else None


def _idle_from(task: ir.Op, known: dict[ir.Value, _Constant]) -> _Constant | None:
    """Where it is given only its identity."""
    kind = ir.get(task, "kind", "sum") if task.name in ("kern.reduce", "kern.contract") else None
    identity = {"sum": 0, "max": -inf}.get(kind or "")
    return next((known[x] for x in task.operands if x in known and known[x][0] == identity), None)


def _latest(*constants: _Constant) -> Expr | None:
    starts = dict.fromkeys(c.start for c in constants if c.start is not None)
    return reduce(symbolic.maximum, starts) if starts else None


def _earliest(reasons: list[_Constant]) -> _Constant:
    """Of several reasons for one number."""
    starts = [c.start for c in reasons if c.start is not None]
    is_limited = len(starts) == len(reasons)
    return _Constant(reasons[0].number, reduce(symbolic.minimum, starts) if is_limited else None)


def _constants(
    ops: list[ir.Op], axis: int, sign: int, ranges: Ranges, varies: Uniformity
) -> dict[ir.Value, _Constant]:
    known: dict[ir.Value, _Constant] = {}
    for number, op in enumerate(ops):
        if op.name == "arith.constant":
            known[op.result] = _Constant(ir.get(op, "value"))
        elif op.name == "arith.cmpi" and (margin := ranges.margin(op.result)) is not None:
            if found := _comparison(ranges.bounds.simplify(margin), axis, sign, ranges.bounds):
                known[op.result] = found
        elif is_limited(op, axis, ranges, varies):
            edge, is_rising = LIMIT.symbol(number), ir.predicate(op) == "sge"
            if is_rising != (sign > 0):  # only where it turns false
                known[op.result] = _Constant(False, edge if sign > 0 else 1 - edge)
        elif len(op.results) == 1 and (found := _folded(op, list(map(known.get, op.operands)))):
            known[op.result] = found
    return known


def is_limited(op: ir.Op, axis: int, ranges: Ranges, varies: Uniformity) -> bool:
    """Whether it is `position < limit` or the opposite, for one limit along the whole axis."""
    if op.name != "arith.cmpi" or ir.predicate(op) not in ("slt", "sge"):
        return False
    position = ir.made_by(op.operands[0], "arith.index_cast")
    is_position = position is not None and ranges[position.operands[0]] == AXIS.symbol(axis)
    return is_position and axis not in varies[op.operands[1]]


def _comparison(margin: Expr, axis: int, sign: int, bounds: Bounds) -> _Constant | None:
    """For a margin that is linear in the position, or in the number of its block."""
    name = AXIS(axis)
    atoms = {atom for monomial in margin.terms for atom in monomial if name in atom.symbols}
    if len(atoms) != 1 or not only(margin.symbols, AXIS, ARGUMENT):
        return None
    (atom,) = atoms
    slope, rest = margin.linear(atom)
    inner, block = atom.args if atom.kind == "//" else (Expr({(atom,): 1}), symbolic.expr(1))
    if not slope.constant or not block.constant or inner.stride(name) != 1:
        return None
    # The comparison changes its value just before `edge`.
    is_rising = slope.constant > 0
    edge = symbolic.ceildiv(-rest, slope) if is_rising else rest // -slope + 1
    edge = edge * block - (inner - symbolic.symbol(name))
    if not all(abs(end) < _FARTHEST for end in bounds.interval(edge)):
        return None
    return _Constant(is_rising == (sign > 0), edge if sign > 0 else 1 - edge)


def _folded(op: ir.Op, operands: list[_Constant | None], name: str = "") -> _Constant | None:
    name = name or ir.get(op, "fn") or op.name.partition(".")[2]
    if name == "fma":
        return _folded(op, [_folded(op, operands[:2], "mulf"), operands[2]], "addf")
    is_boolean = ir.type_of(op.result) == "i1"
    if name == "select":
        condition, *options = operands
        reasons = []
        if condition and (chosen := options[not condition.number]):
            reasons.append(_Constant(chosen.number, _latest(condition, chosen)))
        if (yes := options[0]) and (no := options[1]) and yes.number == no.number:
            reasons.append(_Constant(yes.number, _latest(yes, no)))
        return _earliest(reasons) if reasons else None
    if name in ("andi", "ori", "xori") and not is_boolean:
        return None
    if is_boolean and name != "cmpf":
        operands = [c and _Constant(bool(c.number), c.start) for c in operands]
    keys = ((c, (name, at, c.number)) for at, c in enumerate(operands) if c)
    if deciding := [_Constant(_DECIDING[key], c.start) for c, key in keys if key in _DECIDING]:
        return _earliest(deciding)
    fold = _FLOAT_COMPARISONS.get(ir.get(op, "predicate")) if name == "cmpf" else _FOLDED.get(name)
    if fold is None or None in operands:
        return None
    present = list(filter(None, operands))
    number = fold(*(c.number for c in present))
    if name == "truncf":
        return _Constant(ir.rounded(number, ir.type_of(op.result)), present[0].start)
    is_exact = is_boolean or name == "extf" or number in (0, 1, inf, -inf)
    return _Constant(number, _latest(*present)) if is_exact else None


def _extreme(value: Expr, tile: Sequence[int], sign: int) -> Expr | None:
    """A bound on `value` over all lanes: from above, or from below if `sign` is -1."""
    total = symbolic.expr(0)
    for monomial, coefficient in value.terms.items():
        term, own = Expr({monomial: 1}), sign if coefficient > 0 else -sign
        if lanes := LANE.numbers(term.symbols):
            if (atom := term.atom) is None or atom.kind == "%":
                return None
            if not atom.args:
                term = symbolic.expr(tile[lanes[0]] - 1 if own > 0 else 0)
            else:
                a, b = (_extreme(arg, tile, own) for arg in atom.args)
                if a is None or b is None or (atom.kind == "//" and not atom.args[1].constant):
                    return None
                term = symbolic.APPLY[atom.kind](a, b)
        total += term * coefficient
    return total
