"""What is known of symbols, and what follows for expressions. What is not proved is unknown."""

from __future__ import annotations

from math import gcd, inf, isinf
from typing import Any, TypeAlias

from pipeline.symbolic.expr import APPLY, Atom, Expr, ExprLike, expr

INF = inf
Interval: TypeAlias = tuple[Any, Any]  # inclusive; an int, or a float infinity
_PROOF_DEPTH = 8


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floordiv(a: Any, b: Any) -> Any:
    return a if isinf(a) else (-1 if a < 0 else 0) if isinf(b) else a // b


class Bounds:
    """Limits and divisors of symbols. A symbol's limits may name symbols declared before it."""

    def __init__(self) -> None:
        self._intervals: dict[str, Interval] = {}
        self._limits: dict[str, tuple[int, Expr | None, Expr | None]] = {}
        self._multiples: dict[str, int] = {}
        self._hints: dict[str, int] = {}
        self._simplified: dict[Expr, Expr] = {}

    def declare(
        self,
        name: str,
        low: ExprLike | None,
        high: ExprLike | None,
        multiple: int = 1,
        hint: int | None = None,
    ) -> None:
        """States `low <= name <= high`, once for each name. `hint` is a typical value."""
        low, high = (None if limit is None else expr(limit) for limit in (low, high))
        self._limits[name] = (len(self._limits), low, high)
        least = -INF if low is None else self.interval(low)[0]
        most = INF if high is None else self.interval(high)[1]
        # Limits cross only in code that never runs, such as the body of an empty loop.
        self._intervals[name] = (least, max(least, most))
        self._multiples[name] = multiple
        if hint is not None:
            self._hints[name] = hint

    def hint(self, value: ExprLike) -> int:
        """A typical value: good for choosing between correct options, and for nothing else."""
        value = expr(value)
        try:
            return value.evaluate(self._hints) if value.constant is None else value.constant
        except ZeroDivisionError:
            return 0

    def interval(self, value: Expr) -> Interval:
        low = high = 0
        for monomial, coefficient in value.terms.items():
            term = (coefficient, coefficient)
            for atom in monomial:
                term = _times(term, self._atom_interval(atom))
            low, high = low + term[0], high + term[1]
        return low, high

    def _atom_interval(self, atom: Atom) -> Interval:
        if not atom.args:
            return self._intervals.get(atom, (-INF, INF))
        (a_low, a_high), (b_low, b_high) = map(self.interval, atom.args)
        if atom.kind in ("min", "max"):
            pick = min if atom.kind == "min" else max
            return pick(a_low, b_low), pick(a_high, b_high)
        if b_low < 0:
            return -INF, INF
        # A divisor is zero only in an empty tensor, of which no element is computed.
        b_low, b_high = max(b_low, 1), max(b_high, 1)
        if atom.kind == "%":
            return 0, min(b_high - 1, a_high if a_low >= 0 else INF)
        corners = [_floordiv(a, b) for a in (a_low, a_high) for b in (b_low, b_high)]
        return min(corners), max(corners)

    def multiple(self, value: Expr) -> int:
        """A number that always divides `value`; 0 if `value` is zero."""
        common = 0
        for monomial, term in value.terms.items():
            for atom in monomial:
                term *= self._atom_multiple(atom)
            common = gcd(common, term)
        return common

    def _atom_multiple(self, atom: Atom) -> int:
        if not atom.args:
            return self._multiples.get(atom, 1)
        a, b = atom.args
        if atom.kind != "//":  # a remainder or a choice: an integer combination of the two
            return gcd(self.multiple(a), self.multiple(b))
        whole = self.multiple(a)
        return whole // abs(b.constant) if b.constant and whole % b.constant == 0 else 1

    def less(self, a: ExprLike, b: ExprLike) -> bool:
        return self.nonnegative(expr(b) - a - 1)

    def nonnegative(self, value: Expr, depth: int = _PROOF_DEPTH) -> bool:
        """Proves `value >= 0` by moving one atom at a time to its least favourable limit."""
        low, high = self.interval(value)
        if low >= 0 or high < 0 or depth == 0:
            return low >= 0
        for atom in sorted({a for m in value.terms for a in m}, key=self._elimination_order):
            slope, rest = value.linear(atom)
            least, most = self.interval(slope)
            if least < 0 < most or any(atom == other for other in slope.atoms()):
                continue
            if options := self._worst_cases(atom, slope, rest, rising=least >= 0):
                return any(all(self.nonnegative(g, depth - 1) for g in goals) for goals in options)
        return False

    def _elimination_order(self, atom: Atom) -> tuple[int, int, str]:
        """Later symbols go first, since their limits name earlier ones; outer atoms likewise."""
        latest = max((self._limits[s][0] for s in atom.symbols if s in self._limits), default=-1)
        return -latest, -len(atom), atom

    def _worst_cases(self, atom: Atom, slope: Expr, rest: Expr, rising: bool) -> list[list[Expr]]:
        """Lists of goals, any one list of which implies `slope * atom + rest >= 0`."""
        if not atom.args:
            _, low, high = self._limits.get(atom, (0, None, None))
            limit = low if rising else high
            return [] if limit is None else [[slope * limit + rest]]
        a, b = atom.args
        if atom.kind in ("min", "max"):
            goals = [slope * a + rest, slope * b + rest]
            return [goals] if rising == (atom.kind == "min") else [[goal] for goal in goals]
        if self.interval(b)[0] < 0:
            return []
        if atom.kind == "%":
            return [[rest if rising else slope * (b - 1) + rest]]
        # b * (a // b) lies in [a - slack, a], and an integer above -1 is not negative.
        slack = b - gcd(self.multiple(a), self.multiple(b))
        scaled = slope * (a - slack if rising else a) + rest * b + b - 1
        return [[rest], [scaled]] if rising and self.interval(a)[0] >= 0 else [[scaled]]

    def simplify(self, value: Expr) -> Expr:
        """An equal expression with fewer divisions, remainders, minima and maxima."""
        if not any(atom.args for monomial in value.terms for atom in monomial):
            return value
        if value not in self._simplified:
            simpler = _recombine(value).map_atoms(self._simplify_atom)
            self._simplified[value] = _recombine(simpler)
        return self._simplified[value]

    def _simplify_atom(self, atom: Atom) -> Expr | None:
        if not atom.args:
            return None
        a, b = map(self.simplify, atom.args)
        if atom.kind in ("min", "max"):
            for small, large in ((a, b), (b, a)):
                if self.nonnegative(large - small):
                    return small if atom.kind == "min" else large
            return APPLY[atom.kind](a, b)
        if self.interval(b)[0] < 0:
            return APPLY[atom.kind](a, b)
        quotient, rest = a.divide(b)
        if b.constant:
            low, high = (_floordiv(end, b.constant) for end in self.interval(rest))
            if low == high:
                return quotient + low if atom.kind == "//" else rest - b * low
            if atom.kind == "%" and self.multiple(rest) % b.constant == 0:
                return expr(0)
        # With a == coarse * unit + fine and 0 <= fine < unit, `fine` never carries past a unit.
        for unit in self._units(rest, b):
            coarse, fine = rest.divide(unit)
            if self.nonnegative(fine) and self.less(fine, unit):
                steps = b // unit
                if atom.kind == "//":
                    return quotient + self.simplify(coarse // steps)
                return self.simplify(coarse % steps) * unit + fine
        if (inner := rest.atom) and inner.kind == atom.kind == "//":
            return quotient + self.simplify(inner.args[0] // (inner.args[1] * b))
        return APPLY[atom.kind](a, b)

    def _units(self, dividend: Expr, divisor: Expr) -> list[Expr]:
        """Divisors of `divisor` above 1 that are worth trying, largest first."""
        units = {divisor}
        if len(divisor.terms) == 1:
            ((factors, scale),) = divisor.terms.items()
            for monomial, coefficient in dividend.terms.items():
                shared = tuple(dict.fromkeys(atom for atom in monomial if atom in factors))
                if all(self._atom_interval(atom)[0] >= 0 for atom in shared):
                    units.add(Expr({shared: gcd(scale, coefficient)}))
        units.discard(expr(1))
        return sorted(units, key=lambda unit: (unit != divisor, -self.interval(unit)[0], str(unit)))


def _recombine(value: Expr) -> Expr:
    """Undoes flattening, as in `(x // n) * n + x % n == x`, by writing a remainder out."""
    for monomial in value.terms:
        for atom in monomial:
            if atom.kind == "%":
                a, b = atom.args
                slope, rest = value.linear(atom)
                candidate = rest + slope * (a - a // b * b)
                if _divisions(candidate) < _divisions(value):
                    return _recombine(candidate)
    return value


def _divisions(value: Expr) -> int:
    return len({atom for monomial in value.terms for atom in monomial if atom.args})
