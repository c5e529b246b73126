"""Each `index` value of a kernel as an expression, over symbols with known limits and divisors.

`dialects/symbols.py` names the kinds of symbols. Limits hold in every lane, live or not.
"""

from math import gcd

from pipeline import ir, symbolic
from pipeline.dialects import kern
from pipeline.dialects.symbols import ARGUMENT, AXIS, LANE, OPAQUE, PART, PROGRAM
from pipeline.symbolic import Bounds, Expr

# For `arith.cmpi`'s signed predicates: a compares to b when `sign * (b - a) - gap >= 0`.
_ORDERINGS = {"slt": (1, 1), "sle": (1, 0), "sgt": (-1, 1), "sge": (-1, 0)}
_ARITHMETIC = {"arith.addi": Expr.__add__, "arith.subi": Expr.__sub__, "arith.muli": Expr.__mul__}


class Ranges:
    def __init__(self, kernel: ir.Op) -> None:
        self.bounds = Bounds()
        self.values: dict[str, ir.Value] = {}  # a value for each symbol
        self._kernel, self._launch = kernel, kern.launch_of(kernel)
        self._exprs: dict[ir.Value, Expr] = {}
        self._exact: dict[str, Expr] = {}
        arguments = zip(ir.body(kernel).arguments, kern.facts_of(kernel))
        for number, (value, facts) in enumerate(arguments):
            if ir.type_of(value) == "index":
                name, multiple = ARGUMENT(number), facts.multiple
                low = None if facts.min is None else -(-facts.min // multiple) * multiple
                self._exprs[value] = self._declare(name, value, low, facts.max, multiple)
                if low is not None and low == facts.max:
                    self._exprs[value] = self._exact[name] = symbolic.expr(low)

    def __getitem__(self, value: ir.Value) -> Expr:
        if value not in self._exprs:
            self._exprs[value] = self._derive(value)
        return self._exprs[value]

    def _declare(
        self,
        name: str | None,
        value: ir.Value,
        low: Expr | int | None = None,
        high: Expr | int | None = None,
        multiple: int = 1,
    ) -> Expr:
        name = name or OPAQUE(len(self.values))
        if name not in self.values:
            self.values[name] = value
            self.bounds.declare(name, low, high, multiple)
        return symbolic.symbol(name)

    def _derive(self, value: ir.Value) -> Expr:
        op = ir.definition(value)
        if op is None:
            return self._block_argument(value)
        match op.name:
            case "arith.constant":
                return symbolic.expr(ir.get(op, "value"))
            case "kern.index":
                operands = {f"v{at}": self[operand] for at, operand in enumerate(op.operands)}
                return symbolic.parse(ir.get(op, "expr")).substitute(operands)
            case "kern.axis":
                return self._declare(AXIS(ir.get(op, "number")), value, 0, self[op.operands[0]] - 1)
            case "kern.part":
                return self._declare(PART, value, 0, ir.get(op, "count") - 1)
            case "kern.lane":
                axis = ir.get(op, "axis")
                return self._declare(LANE(axis), value, 0, self._launch.tile[axis] - 1)
            case "kern.program_id":
                dim = ir.get(op, "dim")
                size = self._launch.grid[dim].substitute(self._exact)
                return self._declare(PROGRAM(dim), value, 0, size - 1)
            case "kern.clamp":
                return self._declare(None, value, 0, self[op.operands[1]] - 1)
            case name if name in _ARITHMETIC:
                return _ARITHMETIC[name](*map(self.__getitem__, op.operands))
        return self._declare(None, value)

    def _block_argument(self, value: ir.Value) -> Expr:
        loop = value.owner.owner.operation
        if loop.name != "scf.for" or value != ir.body(loop).arguments[0]:
            return self._declare(None, value)
        # The counter is `low` plus some steps. It stays below `high` by a divisor of both.
        low, high, step = (self[operand] for operand in list(loop.operands)[:3])
        multiple = gcd(self.bounds.multiple(low), self.bounds.multiple(step)) or 1
        last = high - gcd(multiple, self.bounds.multiple(high))
        return self._declare(None, value, low, last, multiple)

    def margin(self, condition: ir.Value) -> Expr | None:
        """An expression that is negative exactly where a comparison of indices is false."""
        op = ir.made_by(condition, "arith.cmpi")
        if not op or ir.type_of(op.operands[0]) != "index" or ir.predicate(op) not in _ORDERINGS:
            return None
        sign, gap = _ORDERINGS[ir.predicate(op)]
        return (self[op.operands[1]] - self[op.operands[0]]) * sign - gap

    def proves(self, margin: Expr, at: ir.Op) -> bool:
        """Whether `margin >= 0` wherever `at` runs."""
        goals = [margin, *(margin - known for known in self._assumptions(at))]
        return any(self.bounds.nonnegative(goal) for goal in goals)

    def _assumptions(self, op: ir.Op) -> list[Expr]:
        """The margins of the branches that lead to `op`."""
        known: list[Expr | None] = []
        while (parent := op.parent) != self._kernel:
            if parent.name == "scf.if":
                if op.block == ir.body(parent):
                    known += map(self.margin, conjuncts(parent.operands[0]))
                elif (margin := self.margin(parent.operands[0])) is not None:
                    known.append(-margin - 1)
            op = parent
        return [margin for margin in known if margin is not None]


def conjuncts(mask: ir.Value) -> list[ir.Value]:
    """The conditions that a mask joins by `and`, without those that are constantly true."""
    if op := ir.made_by(mask, "arith.andi"):
        return list(dict.fromkeys(part for side in op.operands for part in conjuncts(side)))
    return [] if ir.constant_of(mask) else [mask]
