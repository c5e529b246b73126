"""What a kernel means: each value as a term, for any one lane of any program and iteration.

The variables are the symbols of `dialects/symbols.py`, and `@0, ...` for where pointers point.
Indices and masks are exact. Data is opaque, a function of what it is computed from, except that +0
is the number 0.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pipeline import ir
from pipeline.dialects import kern
from pipeline.dialects.lanes import CROSS_LANE, LANE_WISE
from pipeline.dialects.symbols import ARGUMENT, AXIS, COUNTER, LANE, PART, PROGRAM
from pipeline.proofs import terms
from pipeline.proofs.ledger import Obligation, UnmodelledError
from pipeline.proofs.terms import TRUE, ZERO, Term, choose, equal, every, within

ORIGIN = "proof.origin"  # numbers the ops, so that they can be found again after a pass
_MARKS = (ORIGIN, "varies", "range")
_MOST_PROGRAMS = 2**31 - 1  # CUDA refuses a longer grid

EFFECTS = ("kern.load", "kern.store", "kern.assert", "kern.barrier")
RING: dict[str, Callable[..., Term]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
}
EXTREMES: dict[str, Callable[..., Term]] = {
    "arith.minsi": terms.minimum,
    "arith.maxsi": terms.maximum,
}
_LOGIC: dict[str, Callable[..., Term]] = {
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": lambda a, b: ~equal(a, b),
}
_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
# By IEEE 754 and two's complement, these give +0 if all their operands are +0.
_ZERO_AT_ZERO = {
    *RING,
    *("arith.addf", "arith.subf", "arith.mulf", "math.absf", "arith.maximumf", "arith.minimumf"),
    *("arith.extf", "arith.truncf", "arith.extsi", "arith.extui", "arith.trunci", "arith.sitofp"),
}


def mark(kernel: ir.Op) -> None:
    for number, op in enumerate(ir.walk(kernel)):
        ir.put(op, **{ORIGIN: number})


def unmark(kernel: ir.Op) -> None:
    for op in ir.walk(kernel):
        ir.take(op, ORIGIN)


def signature(op: ir.Op) -> str:
    """What an op does to its operands."""
    attributes = (f"{k}={v}" for k, v in op.attributes.items() if k not in _MARKS)
    return " ".join([op.name, *attributes])


def bits(value: ir.Value) -> int | None:
    """The width of an integer that is neither an index nor a truth value."""
    name = ir.type_of(value)
    return int(name[1:]) if name[0] == "i" and name[1:].isdecimal() and name != "i1" else None


def fits(value: Term, width: int) -> Term:
    return within(value, -(2 ** (width - 1)), 2 ** (width - 1))


def permitted(value: Term, facts: kern.Facts) -> Term:
    """A premise about a variable. It names the variable's cofactor, so it cannot be a goal."""
    cofactor = terms.variable(f"{value.label}/{facts.multiple}")
    above = TRUE if facts.min is None else value >= facts.min
    below = TRUE if facts.max is None else value <= facts.max
    divisible = TRUE if facts.multiple == 1 else equal(value, cofactor * facts.multiple)
    return above & below & divisible


def opaque(name: str, args: Iterable[Term], like: ir.Value) -> Term:
    number = terms.function(name, args)
    return ~equal(number, 0) if ir.type_of(like) == "i1" else number


def _compare(predicate: int, a: Term, b: Term) -> Term:
    if predicate < 2:
        return ~equal(a, b) if predicate else equal(a, b)
    holds = _ORDERS[(predicate - 2) % 4](a, b)
    # Without a sign, the negative numbers come after the rest.
    return holds if predicate < 6 else equal(holds, equal(a < 0, b < 0))


class Reading:
    """`premise` is what holds where the op being read runs; `premises` keeps that of each op."""

    def __init__(self, kernel: ir.Op) -> None:
        self.kernel = kernel
        self.tile = kern.launch_of(kernel).tile
        self.values: dict[ir.Value, Term] = {}
        self.premises: dict[ir.Op, Term] = {}
        self.obligations: list[Obligation] = []
        self.sizes: dict[str, Term] = {}  # of each variable that counts from 0
        self.numbers = {op: ir.get(op, ORIGIN, at) for at, op in enumerate(ir.walk(kernel))}
        self.counters = {op: COUNTER(n) for op, n in self.numbers.items() if op.name == "scf.for"}
        self.facts = self._arguments()
        self.premise = self.facts
        self._declare_positions()
        self.launch = self.premise

    def _arguments(self) -> Term:
        known = []
        pairs = zip(ir.body(self.kernel).arguments, kern.facts_of(self.kernel))
        for number, (argument, facts) in enumerate(pairs):
            value = terms.variable(ARGUMENT(number))
            if ir.type_of(argument) == "index" or bits(argument):
                known += [permitted(value, facts), fits(value, bits(argument) or 64)]
            elif kern.pointee(argument):
                value = terms.variable(f"@{number}")
            else:
                value = opaque(ARGUMENT(number), (), argument)
            self.values[argument] = value
        return every(known)

    def _declare_positions(self) -> None:
        divisors: list[Term] = []
        grid = terms.parse(ir.get(self.kernel, "grid", ""), divisors=divisors)
        self._require_positive(self.kernel, divisors)
        for dim, size in enumerate(grid):
            self._declare(PROGRAM(dim), size)
            self.premise &= size <= _MOST_PROGRAMS
        for axis, width in enumerate(self.tile):
            self._declare(LANE(axis), terms.term(width))

    def _declare(self, name: str, size: Term) -> Term:
        self.sizes[name] = size
        self.premise &= within(terms.variable(name), 0, size)
        return terms.variable(name)

    def run(self) -> None:
        self.block(ir.body(self.kernel))

    def require(self, kind: str, op: ir.Op, claim: str, goal: Term) -> None:
        if goal is not TRUE:
            self.obligations.append(Obligation(kind, op, claim, self.premise, goal))

    def _require_positive(self, op: ir.Op, divisors: Iterable[Term]) -> None:
        self.require("index", op, "its divisors are positive", every(d > 0 for d in divisors))

    def lanes_of(self, values: Iterable[Term]) -> list[str]:
        """The lanes or axes that `values` may vary along."""
        names = frozenset().union(*(value.variables for value in values))
        return sorted(name for name in names if name in LANE or name in AXIS)

    def named_lanes(self, op: ir.Op) -> list[str]:
        return list(map(LANE if kern.is_tiled(self.kernel) else AXIS, ir.get(op, "axes")))

    def result_lanes(self, op: ir.Op, *forms: Sequence[Term]) -> list[list[Term]]:
        """The lanes of each result of a cross-lane op, whose operands may have several `forms`."""
        operands = [frozenset(self.lanes_of(operand)) for operand in zip(*forms)]
        results = CROSS_LANE[op.name].result_axes(frozenset(self.named_lanes(op)), operands)
        return [[terms.variable(lane) for lane in sorted(lanes)] for lanes in results]

    def block(self, block: ir.Block, condition: Term = TRUE) -> list[Term]:
        """Reads a block that runs where `condition` holds. Returns what it yields."""
        outer, yielded = self.premise, []
        self.premise &= condition
        for op in ir.ops(block):
            self.premises[op] = self.premise
            if op.name == "scf.yield":
                yielded = self.operands(op)
            else:
                self.values.update(zip(op.results, self.visit(op)))
        self.premise = outer
        return yielded

    def operands(self, op: ir.Op) -> list[Term]:
        return [self.values[operand] for operand in op.operands]

    def visit(self, op: ir.Op) -> Sequence[Term]:
        operands = self.operands(op)
        if op.name == "scf.for":
            return self._loop(op, operands)
        if op.name == "scf.if":
            return self.branch(op, operands[0])
        return self.meaning(op, operands)

    def branch(self, op: ir.Op, condition: Term) -> list[Term]:
        sides = map(self.block, ir.blocks(op), (condition, ~condition))
        return [choose(condition, *pair) for pair in zip(*sides)]

    def iterations(self, loop: ir.Op, operands: Sequence[Term]) -> Term:
        """Names a loop's counter, and returns the condition that its values meet."""
        counter, (low, high, step) = terms.variable(self.counters[loop]), operands[:3]
        if "unsignedCmp" in loop.attributes:
            raise UnmodelledError(loop, "an unsigned loop")
        self.values[ir.body(loop).arguments[0]] = counter
        self.require("index", loop, "its step is positive", step > 0)
        return within(counter, low, high) & equal((counter - low) % step, 0)

    def _loop(self, op: ir.Op, operands: list[Term]) -> list[Term]:
        inside, name = self.iterations(op, operands), self.counters[op]
        lanes = [self.lanes_of([first]) for first in operands[3:]]

        def unknowns(label: str) -> list[Term]:
            return [
                opaque(f"{name} {label} {at}", map(terms.variable, names), result)
                for at, (names, result) in enumerate(zip(lanes, op.results))
            ]

        start = len(self.obligations)
        while True:
            del self.obligations[start:]
            carried = unknowns("carried")
            self.values.update(zip(list(ir.body(op).arguments)[1:], carried))
            wider = [self.lanes_of(pair) for pair in zip(carried, self.block(ir.body(op), inside))]
            if wider == lanes:
                return unknowns("result")
            lanes = wider

    def meaning(self, op: ir.Op, operands: Sequence[Term]) -> Sequence[Term]:
        """The results of an op without regions, were it given `operands`."""
        name = op.name
        if name in CROSS_LANE:
            label, lanes = f"{name} {self.numbers[op]}", self.result_lanes(op, operands)
            return [opaque(f"{label} {at}", lanes[at], v) for at, v in enumerate(op.results)]
        if name not in LANE_WISE and not name.startswith(("arith.", "math.")):
            raise UnmodelledError(op, "this op")
        if len(op.results) == 1 and (exact := self._exact(op, operands)) is not None:
            return [exact]
        label = " ".join([signature(op), *map(ir.type_of, (*op.operands, *op.results))])
        results = [opaque(f"{label} {at}", operands, v) for at, v in enumerate(op.results)]
        if name in _ZERO_AT_ZERO:
            zero = every(equal(v, _zero_like(v)) for v in operands)
            return [choose(zero, _zero_like(results[0]), results[0])]
        return results

    def _exact(self, op: ir.Op, operands: Sequence[Term]) -> Term | None:
        name, type = op.name, ir.type_of(op.result)
        match name:
            case "arith.constant":
                return _constant(ir.get(op, "value"), type)
            case "kern.program_id":
                return terms.variable(PROGRAM(ir.get(op, "dim")))
            case "kern.lane":
                axis = ir.get(op, "axis")
                return terms.variable(LANE(axis)) if self.tile[axis] > 1 else ZERO
            case "kern.axis":
                return self._declare(AXIS(ir.get(op, "number")), operands[0])
            case "kern.part":
                return self._declare(PART, terms.term(ir.get(op, "count")))
            case "kern.index":
                divisors: list[Term] = []
                (index,) = terms.parse(ir.get(op, "expr"), lambda v: operands[int(v[1:])], divisors)
                self._require_positive(op, divisors)
                return index
            case "kern.clamp":
                return terms.maximum(terms.minimum(operands[0], operands[1] - 1), ZERO)
            case "kern.advance":
                return operands[0] + operands[1]
            case "kern.pick":
                chosen = operands[1]
                for number, option in enumerate(operands[2:], 1):
                    chosen = choose(equal(operands[0], number), option, chosen)
                return chosen
            case "kern.load":
                label = f"load {self.numbers[op]}"
                data = opaque(label, [operands[0] + operands[1]], op.result)
                return choose(operands[2], data, _zero_like(data))
            case "arith.select":
                return choose(*operands)
            case "arith.cmpi" if not operands[0].is_boolean:
                return _compare(ir.get(op, "predicate"), *operands)
            case "arith.index_cast" if type != "i1" and not operands[0].is_boolean:
                if (width := bits(op.result) or 64) < 64:
                    claim = f"its operand fits in {width} bits"
                    self.require("narrowing", op, claim, fits(operands[0], width))
                return operands[0]
        rules = _LOGIC if type == "i1" else RING | EXTREMES if type == "index" else {}
        return rules[name](*operands) if name in rules else None


def _zero_like(value: Term) -> Term:
    return terms.term(False if value.is_boolean else 0)


def _constant(value: Any, type: str) -> Term | None:
    if type == "i1":
        return terms.term(bool(value))
    if isinstance(value, int):
        return terms.term(value)
    return ZERO if repr(value) == "0.0" else None
