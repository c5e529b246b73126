"""What is known, at any size, of the tensors that a graph computes from positions alone.

`arange(n) * 2 + 1` is the expression `d0*2 + 1`. `arange(n)[:, None] >= arange(n)` is 1 where
`d0 - d1` is not negative, and 0 elsewhere. Nothing is known of arithmetic that may wrap.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from pipeline import ir, symbolic
from pipeline.dialects import graph, host
from pipeline.dialects.base import ELEMENT_BYTES, is_float
from pipeline.symbolic import Bounds, Expr

Number: TypeAlias = Expr | float  # a boolean is the expression 0 or 1
Symbols: TypeAlias = dict[str, dict[str, int]]
_ZERO, _ONE = symbolic.expr(0), symbolic.expr(1)
_LARGEST_SIZE = 1 << 40  # more than any memory holds
_LARGEST_SIDE = 1 << 30  # of a square that is computed, so its positions fit 32 bits
_LONGEST = 200  # characters of an expression
_FLOATS = ("f16", "bf16", "f32", "f64")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")
}
_INTEGER: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "div": operator.floordiv,
    "rem": operator.mod,
    "min": symbolic.minimum,
    "max": symbolic.maximum,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
}


class Fact(NamedTuple):
    """An element is `yes` where no margin is negative, and `no` elsewhere."""

    yes: Number
    no: Number
    margins: tuple[Expr, ...] = ()

    @property
    def expr(self) -> Expr | None:
        """The one expression that gives every element, if there is one."""
        return self.yes if isinstance(self.yes, Expr) and not self.margins else None

    def changed(self, change: Callable[[Expr], Expr]) -> "Fact":
        yes, no = (change(x) if isinstance(x, Expr) else x for x in self[:2])
        return Fact(yes, no, tuple(map(change, self.margins)))


class Positions:
    """The facts about the `graph` values of a function, over `graph.position`.

    `symbols` is the function's attribute of that name, which it lacks while it is being built.
    """

    def __init__(self, function: ir.Op, symbols: Symbols | None = None) -> None:
        symbols = ir.get(function, "symbols", {}) if symbols is None else symbols
        self.facts: dict[ir.Value, Fact] = {}
        self._bounds = host.declared_bounds(symbols)
        self._capped = _with_capped_sizes(function, symbols)  # to rule out wrapping
        self._axes: dict[tuple[int, Expr], Expr] = {}
        for op in ir.ops(ir.body(function)):
            dialect, _, kind = op.name.partition(".")
            derive = getattr(self, f"_of_{kind}", None) if dialect == "graph" else None
            if derive and (fact := derive(op)):
                self._settle(op.results[0], fact)

    def expr(self, value: ir.Value) -> Expr | None:
        return self.facts[value].expr if value in self.facts else None

    def direct_map(self, gather: ir.Op) -> list[Expr] | None:
        """A gather's map with its indices written out, if they are known and in range."""
        _, *indices = gather.operands
        if any(self.expr(index) is None for index in indices):
            return None
        shape, limits = _shape(gather.result), symbolic.parse_list(ir.get(gather, "limits"))
        known = [cast(Expr, self._broadcast(index, len(shape)).yes) for index in indices]
        if not all(self._holds(margin, shape) for margin in graph.margins(known, limits)):
            return None
        values = {f"i{number}": at for number, at in enumerate(known)}
        return [entry.substitute(values) for entry in _map(gather)]

    # Proofs

    def _symbols(self, shape: Sequence[Expr]) -> dict[str, Expr]:
        """For each of `d0, d1, ...`, a symbol that is limited by its size."""
        for dim, size in enumerate(shape):
            if (dim, size) not in self._axes:
                name = f"x_{len(self._axes)}"
                self._bounds.declare(name, 0, size - 1)
                self._capped.declare(name, 0, symbolic.minimum(size - 1, _LARGEST_SIZE))
                self._axes[dim, size] = _ZERO if size == 1 else symbolic.symbol(name)
        return {f"d{dim}": self._axes[dim, size] for dim, size in enumerate(shape)}

    def _holds(self, margin: Expr, shape: Sequence[Expr]) -> bool:
        return self._bounds.nonnegative(margin.substitute(self._symbols(shape)))

    def _simplified(self, value: Expr, shape: Sequence[Expr]) -> Expr:
        there = self._symbols(shape)
        back = {str(x): symbolic.symbol(name) for name, x in there.items()}
        return self._bounds.simplify(value.substitute(there)).substitute(back)

    def _fitting(self, value: Expr, result: graph.Tensor) -> Expr | None:
        low, high = self._capped.interval(value.substitute(self._symbols(result.shape)))
        bits = 1 if result.dtype == "i1" else 8 * ELEMENT_BYTES[result.dtype]
        least = -(1 << bits - 1) if bits > 1 and result.dtype[0] == "i" else 0
        return value if least <= low and high < min(least + (1 << bits), 1 << 63) else None

    def _settle(self, value: ir.Value, fact: Fact) -> None:
        """Records `fact` without the margins that are decided."""
        shape = _shape(value)
        yes, no, margins = fact.changed(lambda x: self._simplified(x, shape))
        if any(self._holds(-margin - 1, shape) for margin in margins):
            yes = no
        margins = tuple(m for m in margins if repr(yes) != repr(no) and not self._holds(m, shape))
        if all(len(repr(x)) <= _LONGEST for x in (yes, no, *margins)):
            self.facts[value] = Fact(yes, no if margins else yes, margins)

    # One method for each kind of op, named after it

    def _of_constant(self, op: ir.Op) -> Fact | None:
        value = ir.get(op, "value")
        number = self._cast(value if isinstance(value, float) else symbolic.expr(value), op)
        return _everywhere(number)

    def _of_iota(self, op: ir.Op) -> Fact | None:
        return _everywhere(_map(op)[0])

    def _at(self, value: ir.Value, index: Sequence[Expr]) -> Fact:
        return self.facts[value].changed(lambda x: x.substitute(_named(index)))

    def _broadcast(self, value: ir.Value, rank: int) -> Fact:
        return self._at(value, graph.position(rank)[rank - len(_shape(value)) :])

    def _of_view(self, op: ir.Op) -> Fact | None:
        return self._at(op.operands[0], _map(op)) if op.operands[0] in self.facts else None

    def _of_gather(self, op: ir.Op) -> Fact | None:
        index = self.direct_map(op) if op.operands[0] in self.facts else None
        return None if index is None else self._at(op.operands[0], index)

    def _of_pad(self, op: ir.Op) -> Fact | None:
        """It is a choice between its source and its fill."""
        source, fill = op.operands
        if not all(x in self.facts and not self.facts[x].margins for x in (source, fill)):
            return None
        index, outside = _map(op), self._broadcast(fill, len(_shape(op.result)))
        margins = graph.margins(index, _shape(source))
        return Fact(self._at(source, index).yes, outside.yes, tuple(margins))

    def _of_cat(self, op: ir.Op) -> Fact | None:
        """The expression of the last piece, if it gives the other pieces too."""
        dim, shape, pieces = ir.get(op, "dim"), _shape(op.result), list(op.operands)
        if (last := self.expr(pieces[-1])) is None:
            return None
        name, at, start = f"d{dim}", graph.position(len(shape))[dim], _ZERO
        whole = last.substitute({name: at - shape[dim] + _shape(pieces[-1])[dim]})
        for piece in pieces:
            expected = self._simplified(whole.substitute({name: at + start}), _shape(piece))
            if expected != self.expr(piece):
                return None
            start += _shape(piece)[dim]
        return _everywhere(whole)

    def _of_scan(self, op: ir.Op) -> Fact | None:
        term, result = self.expr(op.operands[0]), graph.tensor_of(op.results[0])
        if ir.get(op, "kind") != "sum" or term is None or _varies(term, result):
            return None
        at = graph.position(len(result.shape))[ir.get(op, "dim")]
        return _everywhere(self._fitting(term * (at + 1), result))

    def _of_pointwise(self, op: ir.Op) -> Fact | None:
        """Applies the function to both outcomes, if the operands that have two agree on where."""
        if not all(operand in self.facts for operand in op.operands):
            return None
        fn, rank = ir.get(op, "fn"), len(_shape(op.result))
        facts = [self._broadcast(operand, rank) for operand in op.operands]
        if fn in graph.COMPARISONS and None not in (sides := [fact.expr for fact in facts]):
            return _compared(fn, *sides)  # type: ignore[arg-type]
        if fn == "and" and all(fact[:2] == (_ONE, _ZERO) for fact in facts):
            return Fact(_ONE, _ZERO, tuple(dict.fromkeys(facts[0].margins + facts[1].margins)))
        choices = {fact.margins for fact in facts if fact.margins}
        yes, no = (self._applied(fn, [fact[side] for fact in facts], op) for side in (0, 1))
        if len(choices) > 1 or yes is None or no is None:
            return None
        return Fact(yes, no, *choices)

    # Functions of numbers

    def _applied(self, fn: str, args: list[Any], op: ir.Op) -> Number | None:
        result = graph.tensor_of(op.result)
        plain = [x.constant if isinstance(x, Expr) else x for x in args]
        if fn == "cast":
            return self._cast(args[0], op)
        if fn == "select":
            return None if plain[0] is None else args[1 if plain[0] else 2]
        if fn in graph.COMPARISONS or (fn in _LOGIC and result.dtype == "i1"):
            function = _LOGIC.get(fn) or getattr(operator, fn)
            return None if None in plain else symbolic.expr(int(function(*plain)))
        if is_float(result.dtype):
            return self._cast(_ARITHMETIC[fn](*args), op) if fn in _ARITHMETIC else None
        if fn not in _INTEGER or (fn == "mul" and all(_varies(x, result) for x in args)):
            return None
        if fn in ("div", "rem"):  # these truncate, and an expression floors
            margins = args[0], args[1] - 1
            if _varies(args[1], result) or not all(
                self._holds(margin, result.shape) for margin in margins
            ):
                return None
        return self._fitting(_INTEGER[fn](*args), result)

    def _cast(self, number: Any, op: ir.Op) -> Number | None:
        result = graph.tensor_of(op.result)
        plain = number.constant if isinstance(number, Expr) else number
        if result.dtype == "i1":
            return None if plain is None else symbolic.expr(int(plain != 0))
        if not is_float(result.dtype):
            return self._fitting(number, result) if isinstance(number, Expr) else None
        if plain is None or result.dtype not in _FLOATS or float(plain) != plain:
            return None
        narrow = float(plain) if result.dtype == "f64" else ir.rounded(plain, "f32")
        return ir.rounded(narrow, result.dtype)


def _with_capped_sizes(function: ir.Op, symbols: Symbols) -> Bounds:
    buffers = (x for x in ir.body(function).arguments if isinstance(x.type, host.BufferType))
    sizes = {str(size) for buffer in buffers for size in host.buffer_of(buffer).shape}
    caps = dict.fromkeys(sizes, _LARGEST_SIZE)
    for op in ir.ops(ir.body(function)) if symbols else ():
        if op.name == "graph.pointwise" and len(shape := _shape(op.result)) > 1:
            caps |= {str(size): _LARGEST_SIDE for size in shape if shape.count(size) > 1}
    return host.declared_bounds(
        {n: {"max": caps[n]} | x if n in caps else x for n, x in symbols.items()}
    )


def _compared(fn: str, a: Expr, b: Expr) -> Fact:
    if fn in ("eq", "ne"):
        outcomes = (_ONE, _ZERO) if fn == "eq" else (_ZERO, _ONE)
        return Fact(*outcomes, (a - b, b - a))
    return Fact(_ONE, _ZERO, ((a - b if fn[0] == "g" else b - a) - int(fn[1] == "t"),))


def _everywhere(number: Number | None) -> Fact | None:
    return None if number is None else Fact(number, number)


def _shape(value: ir.Value) -> tuple[Expr, ...]:
    return graph.tensor_of(value).shape


def _map(op: ir.Op) -> tuple[Expr, ...]:
    return symbolic.parse_list(ir.get(op, "map"))


def _named(index: Sequence[Expr]) -> dict[str, Expr]:
    return {f"d{dim}": at for dim, at in enumerate(index)}


def _varies(value: Expr, tensor: graph.Tensor) -> bool:
    return not value.symbols.isdisjoint(_named(tensor.shape))
