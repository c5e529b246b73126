"""What is known of tensors that are computed from positions alone, at any size.

An integer tensor may be a `Line`: an affine function of its indices. Another may be a `Choice`
between two numbers, by whether some lines are all nonnegative. `arange(n)[:, None] >= arange(n)` is
`Choice([Line((1, -1), 0)], True, False)`. `None` is unknown, and so is any op without a rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.registry import aten
from pipeline.torch_private import unset_fake_temporarily

_LIMIT = 1 << 24  # of slopes and of constant starts, which keeps a line far from wrapping


@dataclass(frozen=True, eq=False)
class Line:
    slopes: tuple[int, ...]
    start: Any  # an integer, perhaps symbolic

    def __add__(self, other: "Line") -> "Line":
        slopes = tuple(a + b for a, b in zip(self.slopes, other.slopes, strict=True))
        return Line(slopes, self.start + other.start)

    def scaled(self, factor: int, plus: Any = 0) -> "Line":
        return Line(tuple(factor * slope for slope in self.slopes), factor * self.start + plus)

    def at(self, indices: Sequence["Line"], rank: int) -> "Line":
        terms = (index.scaled(slope) for index, slope in zip(indices, self.slopes, strict=True))
        return sum(terms, _flat(self.start, rank))

    def is_nonnegative(self, shape: Sequence[Any]) -> bool:
        drops = (slope * (size - 1) for slope, size in zip(self.slopes, shape) if slope < 0)
        return proved(sum(drops, self.start) >= 0)


@dataclass(frozen=True, eq=False)
class Choice:
    conditions: Sequence[Line]
    yes: Any
    no: Any


Fact = Line | Choice


@dataclass(frozen=True, eq=False)
class Known:
    """A fake tensor, and the fact about it."""

    fake: Tensor
    fact: Fact

    def at(self, indices: Sequence[Line], rank: int) -> Fact:
        if isinstance(self.fact, Line):
            return self.fact.at(indices, rank)
        conditions = [line.at(indices, rank) for line in self.fact.conditions]
        return Choice(conditions, self.fact.yes, self.fact.no)


def fact_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Tensor) -> Fact | None:
    """The fact about an op's result. Its arguments have a `Known` for each known tensor."""
    packet = op.overloadpacket
    if packet in _RULES:
        fact = _RULES[packet](out, *args, **kwargs)
    elif torch.Tag.pointwise in op.tags or packet is aten._to_copy:
        fact = _pointwise(op, args, kwargs, out)
    else:
        return None
    return fact and _simplified(fact, out)


def _flat(value: Any, rank: int) -> Line:
    return Line((0,) * rank, value)


def _axis(dim: int, rank: int) -> Line:
    return Line(tuple(int(each == dim % rank) for each in range(rank)), 0)


def _axes(rank: int) -> list[Line]:
    return [_axis(dim, rank) for dim in range(rank)]


def _simplified(fact: Fact, out: Tensor) -> Fact | None:
    """A line has no slope along an axis of one element, and a choice no decided condition."""
    if isinstance(fact, Line):
        numbers = [number for number in (*fact.slopes, fact.start) if isinstance(number, int)]
        fits = out.dtype == torch.int64 and all(abs(number) <= _LIMIT for number in numbers)
        return _within(fact, out.shape) if fits else None
    lines = [_within(line, out.shape) for line in fact.conditions]
    if any(line.scaled(-1, -1).is_nonnegative(out.shape) for line in lines):
        return Choice([], fact.no, fact.no)
    lines = [line for line in lines if not line.is_nonnegative(out.shape)]
    return Choice(lines, fact.yes, fact.no if lines else fact.yes)


def _within(line: Line, shape: Sequence[Any]) -> Line:
    slopes = (0 if proved(size == 1) else slope for slope, size in zip(line.slopes, shape))
    return Line(tuple(slopes), line.start)


def _broadcast(x: Known, rank: int) -> Fact:
    return x.at(_axes(rank)[rank - x.fake.ndim :], rank)


def _as_line(x: Any, rank: int) -> Line | None:
    if isinstance(x, int | torch.SymInt):
        return _flat(x + 0, rank)
    if not isinstance(x, Known) or x.fake.dtype not in (torch.int64, torch.bool):
        return None
    fact = _broadcast(x, rank)
    if isinstance(fact, Line):
        return fact
    return None if fact.conditions else _flat(int(fact.yes), rank)


# Pointwise ops

_COMPARISONS: dict[Any, Callable[[Line], Choice]] = {
    aten.ge: lambda gap: Choice([gap], True, False),
    aten.gt: lambda gap: Choice([gap.scaled(1, -1)], True, False),
    aten.le: lambda gap: Choice([gap.scaled(-1)], True, False),
    aten.lt: lambda gap: Choice([gap.scaled(-1, -1)], True, False),
    aten.eq: lambda gap: Choice([gap, gap.scaled(-1)], True, False),
    aten.ne: lambda gap: Choice([gap, gap.scaled(-1)], False, True),
}
# Of these, every device gives the same result on the numbers that masks are made of.
_EXACT = {
    *(aten._to_copy, aten.where, aten.masked_fill, aten.mul, aten.rsub, aten.eq, aten.ne),
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_not),
    *(aten.logical_and, aten.logical_or, aten.logical_not),
}


def _pointwise(op: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Tensor) -> Fact | None:
    packet, lines = op.overloadpacket, [_as_line(x, out.ndim) for x in args]
    if packet is aten._to_copy and out.dtype == torch.int64 and lines[0]:
        return lines[0]
    if len(lines) == 2 and lines[0] and lines[1] and not kwargs:
        a, b = lines[0], lines[1]
        if packet in _COMPARISONS:
            return _COMPARISONS[packet](a + b.scaled(-1))
        if packet in (aten.add, aten.sub):
            return a + b.scaled(1 if packet is aten.add else -1)
    return _on_choices(op, args, out) if packet in _EXACT else None


def _on_choices(op: Any, args: Sequence[Any], out: Tensor) -> Choice | None:
    """Applies `op` to both outcomes, where at most one operand has two."""
    facts: dict[int, Any] = {
        at: _broadcast(x, out.ndim) for at, x in enumerate(args) if isinstance(x, Known)
    }
    plain = all(at in facts or isinstance(x, int | float) for at, x in enumerate(args))
    if not plain or not all(isinstance(fact, Choice) for fact in facts.values()):
        return None
    varying = [fact.conditions for fact in facts.values() if fact.conditions]
    if len(varying) > 1:
        return None

    def outcome(side: str) -> Any:
        operands = list(args)
        for at, fact in facts.items():
            like = args[at].fake
            shape = [1] * like.ndim  # type promotion tells a scalar from a tensor
            operands[at] = torch.full(shape, getattr(fact, side), dtype=like.dtype, device="cpu")
        return op(*operands).to(out.dtype).item()

    with unset_fake_temporarily():
        return Choice(varying[0] if varying else [], outcome("yes"), outcome("no"))


# Factories


def _arange(out: Tensor, *ends: Any, **_: Any) -> Line | None:
    start, step = ends[0] if len(ends) > 1 else 0, ends[2] if len(ends) > 2 else 1
    is_integral = isinstance(start, int | torch.SymInt) and isinstance(step, int)
    return Line((step,), start) if is_integral else None


def _full(out: Tensor, value: Any) -> Choice | None:
    if not isinstance(value, int | float):
        return None
    with unset_fake_temporarily():
        value = torch.full((), value, dtype=out.dtype, device="cpu").item()
    return Choice([], value, value)


# Index maps


def _moved(indices_of: Callable[..., Sequence[Line] | None]) -> Callable[..., Fact | None]:
    """The rule for an op whose elements are its operand's, at the indices given."""

    def rule(out: Tensor, x: Any, *args: Any, **_: Any) -> Fact | None:
        indices = indices_of(out, x.fake, *args) if isinstance(x, Known) else None
        return None if indices is None else x.at(indices, out.ndim)

    return rule


def _view(out: Tensor, x: Tensor, *_: Any) -> list[Line] | None:
    """Only axes of one element may come and go."""
    if out.dtype != x.dtype:
        return None
    old, new = ([d for d, size in enumerate(t.shape) if not proved(size == 1)] for t in (x, out))
    if len(old) != len(new) or not all(proved(x.size(a) == out.size(b)) for a, b in zip(old, new)):
        return None
    kept = {a: _axis(b, out.ndim) for a, b in zip(old, new)}
    return [kept.get(dim, _flat(0, out.ndim)) for dim in range(x.ndim)]


def _expand(out: Tensor, x: Tensor, *_: Any) -> list[Line]:
    return _axes(out.ndim)[out.ndim - x.ndim :]


def _slice(out: Tensor, x: Tensor, dim: int = 0, start: Any = 0, _: Any = 0, step: Any = 1) -> Any:
    indices, start = _axes(out.ndim), start or 0
    indices[dim] = indices[dim].scaled(step, start)
    return indices if isinstance(step, int) and proved(start >= 0) else None


def _select(out: Tensor, x: Tensor, dim: int, position: Any) -> list[Line] | None:
    indices = _axes(out.ndim)
    indices.insert(dim % x.ndim, _flat(position, out.ndim))
    return indices if proved(position >= 0) else None


def _transpose(out: Tensor, x: Tensor, a: int = 0, b: int = -1) -> list[Line]:
    indices = _axes(out.ndim)
    if indices:
        indices[a], indices[b] = indices[b], indices[a]
    return indices


def _index(out: Tensor, x: Tensor, given: Sequence[Any]) -> list[Line] | None:
    """One index tensor for each axis, with every element in bounds."""
    lines = []
    for index, size in zip(given, x.shape):
        line = _as_line(index, out.ndim)
        if line is None or index.fake.dtype != torch.int64 or len(given) != x.ndim:
            return None
        if not all(gap.is_nonnegative(out.shape) for gap in (line, line.scaled(-1, size - 1))):
            return None
        lines.append(line)
    return lines


def _cat(out: Tensor, parts: Sequence[Any], dim: int = 0) -> Line | None:
    """The line of the last part, if it passes through the other parts too."""
    lines = [_as_line(part, out.ndim) for part in parts]
    last = lines[-1]
    if last is None or not all(lines) or any(part.fake.ndim != out.ndim for part in parts):
        return None
    slope, offset = last.slopes[dim], 0
    whole = last.scaled(1, slope * (parts[-1].fake.size(dim) - out.size(dim)))
    for part, line in zip(parts, lines):
        expected = _within(whole.scaled(1, slope * offset), part.fake.shape)
        if not line or expected.slopes != line.slopes or not proved(expected.start == line.start):
            return None
        offset += part.fake.size(dim)
    return whole


def _cumsum(out: Tensor, x: Any, dim: int, **_: Any) -> Line | None:
    line = _as_line(x, out.ndim)
    if line is None or any(line.slopes) or not isinstance(line.start, int) or not out.ndim:
        return None
    return _axis(dim, out.ndim).scaled(line.start, line.start)


def _triangle(sign: int) -> Callable[..., Choice | None]:
    def rule(out: Tensor, x: Any, diagonal: Any = 0) -> Choice | None:
        if not isinstance(x, Known) or isinstance(x.fact, Line) or x.fact.conditions:
            return None
        below = _axis(-2, out.ndim) + _axis(-1, out.ndim).scaled(-1, diagonal)
        return Choice([below.scaled(sign)], x.fact.yes, type(x.fact.yes)(0))

    return rule


_VIEWS = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
_RULES: dict[Any, Callable[..., Fact | None]] = {
    aten.arange: _arange,
    aten.scalar_tensor: lambda out, value, **_: _full(out, value),
    aten.full: lambda out, size, value, **_: _full(out, value),
    aten.full_like: lambda out, like, value, **_: _full(out, value),
    aten.new_full: lambda out, like, size, value, **_: _full(out, value),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda o, *_, **__: _full(o, 1)),
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), lambda o, *_, **__: _full(o, 0)),
    **dict.fromkeys(_VIEWS, _moved(_view)),
    **dict.fromkeys((aten.expand, aten.alias, aten.detach, aten.clone), _moved(_expand)),
    **dict.fromkeys((aten.transpose, aten.t), _moved(_transpose)),
    aten.slice: _moved(_slice),
    aten.select: _moved(_select),
    aten.index: _moved(_index),
    aten.cat: _cat,
    aten.cumsum: _cumsum,
    aten.tril: _triangle(1),
    aten.triu: _triangle(-1),
}
