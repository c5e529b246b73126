"""Polynomials over symbols, `//`, `%`, `min` and `max`, in one canonical form.

Integers are unbounded and division floors, as in Python; the text of an expression is Python too.
Only rewrites that hold for every value happen here. Those that need ranges are in `bounds`.
SymPy does the same job some hundred times slower, and indices are on every compile's hot path.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from math import gcd
from typing import Any, TypeAlias


class Atom(str):
    """A factor that is no polynomial. It is its own text, so it hashes and sorts as a string."""

    kind: str  # "symbol", "//", "%", "min" or "max"
    args: tuple[Expr, ...]
    symbols: frozenset[str]

    def __new__(cls, text: str, kind: str = "symbol", args: tuple[Expr, ...] = ()) -> Atom:
        self = super().__new__(cls, text)
        self.kind, self.args = kind, args
        self.symbols = args[0].symbols | args[1].symbols if args else frozenset((text,))
        return self

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """An immutable sum of monomials with integer coefficients. A constant equals its `int`."""

    __slots__ = ("_hash", "_symbols", "constant", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = {m: c for m, c in terms.items() if c} if 0 in terms.values() else terms
        terms = self.terms
        self.constant: int | None = terms.get(()) if len(terms) == 1 else None if terms else 0
        self._hash: int | None = None
        self._symbols: frozenset[str] | None = None

    @property
    def symbols(self) -> frozenset[str]:
        if self._symbols is None:
            self._symbols = frozenset().union(*(a.symbols for m in self.terms for a in m))
        return self._symbols

    @property
    def atom(self) -> Atom | None:
        """The single atom that this expression is, if it is one."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones included."""
        for monomial in self.terms:
            for atom in monomial:
                yield atom
                for arg in atom.args:
                    yield from arg.atoms()

    def summands(self) -> list[Expr]:
        return [Expr({m: c}) for m, c in sorted(self.terms.items())]

    def __hash__(self) -> int:
        if self._hash is None:
            constant = self.constant
            self._hash = hash(frozenset(self.terms.items()) if constant is None else constant)
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.terms == other.terms
        return isinstance(other, int) and self.constant == other

    def __int__(self) -> int:
        if self.constant is None:
            raise ValueError(f"{self} is not a constant")
        return self.constant

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (str(self),)

    def __add__(self, other: ExprLike) -> Expr:
        if not isinstance(other, (Expr, int)):
            return NotImplemented
        other = expr(other)
        if not (self.terms and other.terms):
            return self if self.terms else other
        terms = dict(self.terms)
        for monomial, coefficient in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return Expr(terms)

    def __mul__(self, other: ExprLike) -> Expr:
        if not isinstance(other, (Expr, int)):
            return NotImplemented
        other = expr(other)
        if (factor := other.constant) is not None:
            if self.constant is not None:
                return _constant(self.constant * factor)
            return self if factor == 1 else Expr({m: c * factor for m, c in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right)) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Expr(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return Expr({m: -c for m, c in self.terms.items()})

    def __sub__(self, other: ExprLike) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __floordiv__(self, other: ExprLike) -> Expr:
        divisor = expr(other)
        if self.constant is not None and divisor.constant:
            return expr(self.constant // divisor.constant)
        quotient, rest = self.divide(divisor)
        if rest == 0:
            return quotient
        rest, divisor, _ = _cancel(rest, divisor)
        if (divisor.constant or 0) > 0:
            if rest.constant is not None:
                return quotient + rest.constant // int(divisor)
            if (inner := rest.atom) and inner.kind == "//":
                return quotient + inner.args[0] // (inner.args[1] * divisor)
        return quotient + _binary("//", rest, divisor)

    def __mod__(self, other: ExprLike) -> Expr:
        divisor = expr(other)
        _, rest = self.divide(divisor)
        if rest.constant is not None and (divisor.constant or rest == 0):
            return expr(rest.constant % (divisor.constant or 1))
        inner = rest.atom
        if inner and inner.kind == "%" and inner.args[1].exact_quotient(divisor) is not None:
            return inner.args[0] % divisor
        rest, divisor, common = _cancel(rest, divisor)
        return _binary("%", rest, divisor) * common

    def divide(self, divisor: Expr) -> tuple[Expr, Expr]:
        """Splits off what `divisor` divides exactly: `self == quotient * divisor + rest`."""
        quotient, rest = expr(0), self
        if divisor == 0:
            return quotient, rest
        lead = max(divisor.terms, key=_degree)
        scale = divisor.terms[lead]
        for monomial in sorted(self.terms, key=_degree, reverse=True):
            coefficient = rest.terms.get(monomial, 0)
            factor = _without(monomial, lead)
            if factor is None or coefficient == 0 or coefficient % scale:
                continue
            term = Expr({factor: coefficient // scale})
            smaller = rest - term * divisor
            if len(smaller.terms) < len(rest.terms):
                quotient, rest = quotient + term, smaller
        return quotient, rest

    def exact_quotient(self, divisor: Expr) -> Expr | None:
        quotient, rest = self.divide(divisor)
        return quotient if rest == 0 and divisor != 0 else None

    def linear(self, name: str) -> tuple[Expr, Expr]:
        """Splits off the terms with the factor `name`: `self == slope * name + rest`."""
        slope, rest = {}, {}
        for monomial, coefficient in self.terms.items():
            if name in monomial:
                at = monomial.index(name)
                slope[monomial[:at] + monomial[at + 1 :]] = coefficient
            else:
                rest[monomial] = coefficient
        return Expr(slope), Expr(rest)

    def linear_in_unknown(self, known: Iterable[str]) -> tuple[str, Expr, Expr] | None:
        """The one symbol that is not `known`, with `linear` of it, if this can be solved for it."""
        name, *others = [*self.symbols.difference(known)] or [""]
        if not name or others or self.stride(name) is None:
            return None
        return name, *self.linear(name)

    def stride(self, name: str) -> Expr | None:
        """How far one step of the symbol `name` moves this; None if that depends on `name`."""
        slope, rest = self.linear(name)
        return None if name in slope.symbols or name in rest.symbols else slope

    def map_atoms(self, rewrite: Callable[[Atom], Expr | None]) -> Expr:
        """Replaces each outermost atom for which `rewrite` gives an expression."""
        terms: dict[Monomial, int] = {}
        for monomial, coefficient in self.terms.items():
            if len(monomial) == 1:  # as in most addresses
                new = rewrite(monomial[0])
                for m, c in ((monomial, 1),) if new is None else new.terms.items():
                    terms[m] = terms.get(m, 0) + c * coefficient
                continue
            changes = [(atom, rewrite(atom)) for atom in monomial]
            term = Expr({tuple(atom for atom, new in changes if new is None): coefficient})
            for _, new in changes:
                if new is not None:
                    term = term * new
            for m, c in term.terms.items():
                terms[m] = terms.get(m, 0) + c
        return Expr(terms)

    def substitute(self, values: Mapping[str, Expr]) -> Expr:
        """Replaces symbols, all at once."""
        if values.keys().isdisjoint(self.symbols):
            return self

        def rewrite(atom: Atom) -> Expr | None:
            if not atom.args:
                return values.get(atom)
            return APPLY[atom.kind](*(arg.substitute(values) for arg in atom.args))

        return self.map_atoms(rewrite)

    def evaluate(self, values: Mapping[str, int]) -> int:
        total = 0
        for monomial, term in self.terms.items():
            for atom in monomial:
                if atom.args:
                    term *= _EVALUATE[atom.kind](*(arg.evaluate(values) for arg in atom.args))
                else:
                    term *= values[atom]
            total += term
        return total

    def __repr__(self) -> str:
        text = ""
        for monomial in sorted(self.terms, key=lambda m: (not m, m)):
            coefficient = self.terms[monomial]
            factors: list[str] = list(monomial)
            if abs(coefficient) != 1 or not factors:
                factors.append(str(abs(coefficient)))
            sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
            text += sign + "*".join(factors)
        return text or "0"


ExprLike: TypeAlias = Expr | int


def _degree(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _cancel(a: Expr, b: Expr) -> tuple[Expr, Expr, int]:
    common = gcd(*a.terms.values(), *b.terms.values())
    if common <= 1:
        return a, b, 1
    a, b = (Expr({m: c // common for m, c in side.terms.items()}) for side in (a, b))
    return a, b, common


def _binary(kind: str, a: Expr, b: Expr) -> Expr:
    left, right = (str(e) if e.atom or (e.constant or -1) > 0 else f"({e})" for e in (a, b))
    return Atom(f"({left} {kind} {right})", kind, (a, b)).expr


def _extreme(kind: str, a: Expr, b: Expr) -> Expr:
    if (gap := (a - b).constant) is not None:
        return a if (gap < 0) == (kind == "min") else b
    a, b = sorted((a, b), key=str)
    return Atom(f"{kind}({a}, {b})", kind, (a, b)).expr


def expr(value: ExprLike) -> Expr:
    return value if isinstance(value, Expr) else _constant(int(value))


@lru_cache(maxsize=4096)
def _constant(value: int) -> Expr:
    return Expr({(): value})


@lru_cache(maxsize=4096)
def symbol(name: str) -> Expr:
    return Atom(name).expr


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    return _extreme("min", expr(a), expr(b))


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    return _extreme("max", expr(a), expr(b))


def ceildiv(a: ExprLike, b: ExprLike) -> Expr:
    """`a / b` rounded up, for a positive `b`."""
    return (expr(a) + b - 1) // b


def product(factors: Iterable[ExprLike]) -> Expr:
    return reduce(operator.mul, factors, expr(1))  # type: ignore[return-value]


def dot(index: Iterable[ExprLike], strides: Iterable[ExprLike]) -> Expr:
    return sum((expr(i) * stride for i, stride in zip(index, strides, strict=True)), expr(0))


def dense_strides(sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    """Row-major strides."""
    return tuple(product(sizes[dim + 1 :]) for dim in range(len(sizes)))


def unflatten(flat: Expr, sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    """The row-major index of position `flat`. The outermost entry does not wrap around."""
    index = [flat // stride for stride in dense_strides(sizes)]
    return tuple(i % size if dim else i for dim, (i, size) in enumerate(zip(index, sizes)))


_EVALUATE: dict[str, Callable[..., int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
APPLY: dict[str, Callable[..., Expr]] = {**_EVALUATE, "min": minimum, "max": maximum}  # type: ignore[dict-item]
_MAX_TERMS = 4096  # a product of sums is multiplied out, which short text can make endless
_OPERATORS: dict[type, Callable[..., Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def _from_syntax(node: ast.expr) -> Expr:
    match node:
        case ast.Constant(value=int() as value):
            return expr(value)
        case ast.Name(id=name):
            return symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_from_syntax(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            a, b = _from_syntax(left), _from_syntax(right)
            if isinstance(op, ast.Mult) and len(a.terms) * len(b.terms) > _MAX_TERMS:
                raise ValueError(f"has a product of more than {_MAX_TERMS} terms")
            return _OPERATORS[type(op)](a, b)
        case ast.Call(func=ast.Name(id="min" | "max" as kind), args=[left, right], keywords=[]):
            return _extreme(kind, _from_syntax(left), _from_syntax(right))
    raise SyntaxError


@lru_cache(maxsize=65536)
def parse_list(text: str) -> tuple[Expr, ...]:
    """Reads expressions separated by commas. Raises ValueError on anything else."""
    try:
        items = ast.parse(f"[{text}]", mode="eval").body
        if not isinstance(items, ast.List):
            raise SyntaxError
        return tuple(_from_syntax(item) for item in items.elts)
    except (SyntaxError, RecursionError, MemoryError):  # Python's parser gives the last
        raise ValueError(f"'{text}' is not an integer expression") from None


def parse(text: str) -> Expr:
    items = parse_list(text)
    if len(items) != 1:
        raise ValueError(f"'{text}' is not an integer expression")
    return items[0]


def join(items: Iterable[ExprLike]) -> str:
    """The inverse of `parse_list`."""
    return ", ".join(map(str, items))
