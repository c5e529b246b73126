"""Formulas over unbounded integers, with the operators of SMT-LIB. Equal ones are one object.

Nothing is rewritten here but constants, so that all reasoning is z3's. Unlike z3's own terms these
are cheap to build and to walk, and most of those that a kernel has never reach the solver.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from weakref import WeakValueDictionary


class Term:
    """`op` is an operator, or one of "number", "variable" and "function", which have a `label`."""

    __slots__ = ("__weakref__", "args", "is_opaque", "label", "op", "variables")

    def __init__(self, op: str, args: tuple[Term, ...], label: str | int) -> None:
        self.op, self.args, self.label = op, args, label
        self.is_opaque: bool = op == "function" or any(arg.is_opaque for arg in args)
        own = frozenset([str(label)] if op == "variable" else ())
        self.variables: frozenset[str] = own.union(*(arg.variables for arg in args))

    @property
    def constant(self) -> int | None:
        return int(self.label) if self.op == "number" else None

    @property
    def is_boolean(self) -> bool:
        return self.op in ("true", "false", "and", "not", "=", "<=", "if")

    def __add__(self, other: Term | int) -> Term:
        if ZERO in (self, other := term(other)):
            return other if self is ZERO else self
        return _arithmetic("+", self, other)

    def __sub__(self, other: Term | int) -> Term:
        return self if term(other) is ZERO else _arithmetic("-", self, term(other))

    def __mul__(self, other: Term | int) -> Term:
        return self if self is ZERO or term(other) is ONE else _arithmetic("*", self, term(other))

    def __floordiv__(self, other: Term | int) -> Term:
        """Floors, as Python does. Nothing is known of a quotient by zero."""
        return self if term(other) is ONE else _arithmetic("div", self, term(other))

    def __mod__(self, other: Term | int) -> Term:
        return self - self // other * other

    def __le__(self, other: Term | int) -> Term:
        return _arithmetic("<=", self, term(other))

    def __ge__(self, other: Term | int) -> Term:
        return term(other) <= self

    def __lt__(self, other: Term | int) -> Term:
        return ~(self >= other)

    def __gt__(self, other: Term | int) -> Term:
        return ~(self <= other)

    def __and__(self, other: Term) -> Term:
        return every([self, other])

    def __or__(self, other: Term) -> Term:
        return ~(~self & ~other)

    def __invert__(self) -> Term:
        if self in (TRUE, FALSE):
            return FALSE if self is TRUE else TRUE
        return self.args[0] if self.op == "not" else _make("not", self)


_made: WeakValueDictionary[tuple[object, ...], Term] = WeakValueDictionary()
FOLD: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "div": operator.floordiv,
    "<=": operator.le,
}


def _make(op: str, *args: Term, label: str | int = "") -> Term:
    key = op, label, args
    if (found := _made.get(key)) is None:
        found = _made[key] = Term(op, args, label)
    return found


def _arithmetic(op: str, a: Term, b: Term) -> Term:
    if a.constant is None or b.constant is None or (op == "div" and b is ZERO):
        return _make(op, a, b)
    return term(FOLD[op](a.constant, b.constant))


def term(value: Term | int) -> Term:
    if isinstance(value, bool):
        return _make("true" if value else "false")
    return value if isinstance(value, Term) else _make("number", label=value)


TRUE, FALSE, ZERO, ONE = map(term, (True, False, 0, 1))


def variable(name: str) -> Term:
    return _make("variable", label=name)


def function(name: str, args: Iterable[Term] = ()) -> Term:
    """An integer of which nothing is known, but that equal arguments give the same one."""
    return _make("function", *(count([a]) if a.is_boolean else a for a in args), label=name)


def conjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if condition.op == "and" else () if condition is TRUE else (condition,)


def every(conditions: Iterable[Term]) -> Term:
    parts = list(dict.fromkeys(part for one in conditions for part in conjuncts(one)))
    if FALSE in parts:
        return FALSE
    return _make("and", *parts) if len(parts) > 1 else parts[0] if parts else TRUE


def implies(premise: Term, conclusion: Term) -> Term:
    rest = every(part for part in conjuncts(conclusion) if part not in conjuncts(premise))
    return ~premise | rest


def equal(a: Term, b: Term | int) -> Term:
    b = term(b)
    if a is b or (a.constant is not None and b.constant is not None):
        return term(a is b)
    return _make("=", a, b)


def choose(condition: Term, a: Term, b: Term) -> Term:
    if a is b or condition in (TRUE, FALSE):
        return b if condition is FALSE else a
    return _make("if" if a.is_boolean else "ite", condition, a, b)


def count(conditions: Iterable[Term]) -> Term:
    """How many hold."""
    return reduce(operator.add, (choose(one, ONE, ZERO) for one in conditions), ZERO)


def minimum(a: Term, b: Term) -> Term:
    return choose(a <= b, a, b)


def maximum(a: Term, b: Term) -> Term:
    return choose(a <= b, b, a)


def within(value: Term, low: Term | int, end: Term | int) -> Term:
    return (value >= low) & (value < end)


def walk(roots: Iterable[Term], is_leaf: Callable[[Term], bool] | None = None) -> Iterator[Term]:
    """Each term once, after its arguments unless it `is_leaf`."""
    seen: set[Term] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        found, is_ready = stack.pop()
        if is_ready:
            yield found
        elif found not in seen:
            seen.add(found)
            args = () if is_leaf and is_leaf(found) else found.args
            stack += [(found, True), *((arg, False) for arg in reversed(args))]


def rebuilt(old: Term, args: Iterable[Term]) -> Term:
    return _make(old.op, *args, label=old.label)


def substitute(root: Term, values: Mapping[str, Term]) -> Term:
    """Replaces variables, all at once."""
    new: dict[Term, Term] = {}
    for old in walk([root]):
        if old.variables.isdisjoint(values):
            new[old] = old
        elif old.op == "variable":
            new[old] = values[str(old.label)]
        else:
            new[old] = rebuilt(old, (new[arg] for arg in old.args))
    return new[root]


_OPERATORS: dict[type, Callable[[Term, Term], Term]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def parse(
    text: str, meaning: Callable[[str], Term] = variable, divisors: list[Term] | None = None
) -> list[Term]:
    """Reads the IR's index expressions, between commas, as written. Adds to `divisors`."""

    def read(node: ast.expr) -> Term:
        match node:
            case ast.Constant(value=int() as value):
                return term(int(value))
            case ast.Name(id=name):
                return meaning(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return ZERO - read(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                a, b = read(left), read(right)
                if divisors is not None and isinstance(op, ast.FloorDiv | ast.Mod):
                    divisors.append(b)
                return _OPERATORS[type(op)](a, b)
            case ast.Call(func=ast.Name(id="min" | "max" as kind), args=[left, right]):
                return (minimum if kind == "min" else maximum)(read(left), read(right))
        raise ValueError(f"'{text}' is not an integer expression")

    items = ast.parse(f"[{text}]", mode="eval").body
    assert isinstance(items, ast.List)
    return [read(item) for item in items.elts]
