"""Writes quotients by unknowns as products, in a form in which z3 can relate them.

Each gets a new unknown, and the inequalities that define it. The rest only helps: any term may be
split off an unknown, and the laws that are added hold of all integers.
"""

from collections import defaultdict
from collections.abc import Sequence
from zlib import crc32

from pipeline.proofs import terms
from pipeline.proofs.terms import ONE, ZERO, Term, equal, implies, within

_PRIME = 2**61 - 1
_MOST_PAIRS = 8


class _Prints(dict[Term, int]):
    """A number for each term, which two spellings of one polynomial share."""

    def __missing__(self, term: Term) -> int:
        args = [self[arg] for arg in term.args]
        if term.op in ("+", "-", "*"):
            number = terms.FOLD[term.op](*args)
        elif term.constant is not None:
            number = term.constant
        else:
            number = crc32(f"{term.op} {term.label} {args}".encode())
        self[term] = number % _PRIME
        return self[term]

    def multiple(self, value: Term, divisor: Term) -> Term:
        """How many times `value` visibly holds `divisor`."""
        if self[value] == self[divisor]:
            return ONE
        if value.op not in ("+", "-", "*"):
            return ZERO
        (a, b), (in_a, in_b) = value.args, (self.multiple(arg, divisor) for arg in value.args)
        if value.op == "*":
            return in_b * a if in_a is ZERO else in_a * b
        return in_a + in_b if value.op == "+" else in_a - in_b


def _as_quotient(value: Term) -> tuple[Term, int]:
    """A dividend and a divisor whose floored quotient is `value`, with nested quotients as one."""
    if value.op == "div" and (outer := value.args[1].constant or 0) > 0:
        dividend, inner = _as_quotient(value.args[0])
        return dividend, inner * outer
    if value.op == "+":
        for part, rest in (value.args, value.args[::-1]):
            dividend, divisor = _as_quotient(part)
            if divisor > 1:
                return dividend + rest * divisor, divisor
    return value, 1


def defined(formulas: Sequence[Term]) -> list[Term]:
    """Formulas that can hold just when these can, and that divide by positive numbers alone."""
    new: dict[Term, Term] = {}
    unknowns: dict[int, list[Term]] = defaultdict(list)
    spellings: dict[tuple[int, int], tuple[Term, Term]] = {}
    prints, laws = _Prints(), []
    for old in terms.walk(formulas):
        new[old] = terms.rebuilt(old, [new[arg] for arg in old.args])
        prints[new[old]]  # now, so that it never recurses far
        if old.op != "div":
            continue
        if (old.args[1].constant or 0) > 0:
            a, divisor = _as_quotient(new[old])
            first, quotient = spellings.setdefault((prints[a], divisor), (a, new[old]))
            if quotient is not new[old]:
                laws.append(implies(equal(first, a), equal(quotient, new[old])))
            continue
        (a, b), unknown = new[old].args, terms.variable(f"@quotient{len(new)}")
        new[old] = unknown + prints.multiple(a, b)
        rest = a - new[old] * b
        laws += [implies(b > 0, within(rest, 0, b)), implies(b < 0, within(rest, b + 1, 1))]
        for other in unknowns[prints[b]][-_MOST_PAIRS:]:
            for low, high in ((other, unknown), (unknown, other)):
                laws.append(implies((b > 0) & (low < high), low * b + b <= high * b))
                laws.append(implies((b > 0) & (low <= high), low * b <= high * b))
        unknowns[prints[b]].append(unknown)
    return [*(new[formula] for formula in formulas), *laws]
