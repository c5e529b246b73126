"""The rules of calls with a complex operand or result. A complex result is a `Pair`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.pairs import Pair, interleaved, is_complex, part
from pipeline.frontend.building.symbols import is_symbolic
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.nodes import fake_of, leaves, map_leaves
from pipeline.frontend.fx.registry import COMPLEX_RULES, Rule, aten, prims, rule, rule_for
from pipeline.frontend.rules.factories import is_packed

complex_rule = partial(rule, table=COMPLEX_RULES)


def _pair(g: Builder, z: Any) -> Pair:
    """An operand in the type that the result's parts are computed in."""
    return Pair.of(g, z, dtypes.compute_type(g.out.dtype.to_real()))


def _pointwise(*ops: Any) -> Callable[[Rule], Rule]:
    """Registers a formula, which gets each operand as a `Pair`."""

    def register(formula: Rule) -> Rule:
        def apply(g: Builder, *args: Any, **kwargs: Any) -> Any:
            named = {name: _pair(g, z) for name, z in kwargs.items()}
            return formula(*(_pair(g, z) for z in args), **named)

        complex_rule(*ops)(apply)
        return formula

    return register


# Between real and complex


@complex_rule(aten.view_as_real.default, aten.view_as_real_copy.default)
def view_as_real(g: Builder, z: Placed) -> Tensor:
    return interleaved(z)


@complex_rule(aten.complex.default)
def complex_(g: Builder, real: Tensor, imag: Tensor) -> Pair:
    return Pair(real, imag)


@complex_rule(aten.polar.default)
def polar(g: Builder, length: Tensor, turn: Tensor) -> Pair:
    if length.dtype.itemsize < 4:
        raise UnsupportedError("16-bit operands, which eager refuses")
    return Pair(length * turn.apply("cos"), length * turn.apply("sin"))


def _cast(g: Builder, z: Any) -> Any:
    dtype = g.out.dtype
    if dtype.is_complex:
        return Pair.of(g, z, dtype.to_real())
    if not is_complex(z):
        return g.tensor(z, dtype)
    return part(z, 0).ne(0) | part(z, 1).ne(0) if dtype == torch.bool else part(z, 0)


@complex_rule(aten.clone, aten._to_copy, aten.lift_fresh_copy, prims.convert_element_type)
def clone(g: Builder, z: Placed, *_: Any, **layout_and_dtype: Any) -> Any:
    return _cast(g, z)


@complex_rule(aten.copy.default, aten.fill, aten.full, aten.full_like, aten.new_full)
def copy(g: Builder, like: Any, *args: Any, **settings: Any) -> Any:
    return _cast(g, args[0] if g.node.target is aten.copy.default else args[-1])


@complex_rule(aten.copy_.default)
def copy_(g: Builder, target: Placed, source: Any, non_blocking: bool = False) -> Tensor:
    value = _cast(g, source)
    if is_complex(target):
        g.write(interleaved(target), value.joined(target.layout))
    else:
        g.write(target, value)
    g.destinations.append(target)
    return target


@complex_rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@complex_rule(aten.empty, aten.empty_like, aten.new_empty)
def zeros(g: Builder, *_: Any, **settings: Any) -> Tensor:
    return g.tensor(0, g.out.dtype.to_real())


@complex_rule(aten.empty_strided, aten.new_empty_strided)
def empty_strided(g: Builder, *_: Any, **settings: Any) -> Tensor:
    if not is_packed(g):
        raise UnsupportedError("complex elements with gaps between them, or that overlap")
    return zeros(g)


@complex_rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(g: Builder, *_: Any, **settings: Any) -> Tensor:
    return g.tensor(1, g.out.dtype.to_real())


@complex_rule(aten.scalar_tensor.default)
def scalar_tensor(g: Builder, number: Any, **settings: Any) -> Pair:
    return _pair(g, number)


# Arithmetic


@_pointwise(aten.add.Tensor, aten.add.Scalar)
def add(a: Pair, b: Pair, alpha: Pair | None = None) -> Pair:
    return a + (alpha * b if alpha else b)


@_pointwise(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Pair, b: Pair, alpha: Pair | None = None) -> Pair:
    return a - (alpha * b if alpha else b)


@_pointwise(aten.rsub)
def rsub(a: Pair, b: Pair, alpha: Pair | None = None) -> Pair:
    return sub(b, a, alpha)


_pointwise(aten.mul.Tensor, aten.mul.Scalar)(Pair.__mul__)
_pointwise(aten.div.Tensor, aten.div.Scalar)(Pair.__truediv__)
_pointwise(aten.abs.default)(Pair.__abs__)


@complex_rule(aten.reciprocal.default)
def reciprocal(g: Builder, z: Placed) -> Pair:
    return _pair(g, 1) / _pair(g, z)


@_pointwise(aten._conj_physical.default)
def conjugate(z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


@_pointwise(aten.angle.default)
def angle(z: Pair) -> Tensor:
    return z.imag.apply("atan2", z.real)


@_pointwise(aten.sgn.default)
def sgn(z: Pair) -> Pair:
    length = abs(z)
    return z.where(length.eq(0), Pair(z.real / length, z.imag / length))


@_pointwise(aten.exp.default)
def exp(z: Pair) -> Pair:
    """A length that overflows comes in two factors, since a part may still be finite."""
    is_large = z.real > math.log(torch.finfo(z.real.dtype).max) - 1
    length = is_large.where(z.real * 0.5, z.real).apply("exp")
    turn, rest = z.real.eq(-math.inf).where(0, z.imag), is_large.where(length, 1)
    real, imag = (turn.apply(fn) * length * rest for fn in ("cos", "sin"))
    return Pair(real, z.imag.eq(0).where(z.imag, imag))


@complex_rule(aten.where.self)
def where(g: Builder, condition: Tensor, a: Any, b: Any) -> Pair:
    return _pair(g, a).where(condition.to(torch.bool), _pair(g, b))


@complex_rule(aten.masked_fill.Scalar)
def masked_fill(g: Builder, z: Placed, mask: Tensor, value: Any) -> Pair:
    return where(g, mask, value, z)


@complex_rule(aten.eq.Tensor, aten.eq.Scalar, aten.ne.Tensor, aten.ne.Scalar)
def compare(g: Builder, a: Any, b: Any) -> Tensor:
    fakes = map(fake_of, g.node.args)
    dtype = torch.result_type(*(1.0 if is_symbolic(x) else x for x in fakes)).to_real()
    x, y = Pair.of(g, a, dtype), Pair.of(g, b, dtype)
    same = x.real.eq(y.real) & x.imag.eq(y.imag)
    return same if g.node.target.overloadpacket is aten.eq else ~same


# Ops that do the same to each part


def _by_parts(takes_indices: bool, g: Builder, *args: Any, **kwargs: Any) -> Pair:
    """Applies the op's real rule twice."""
    out, function = g.out, rule_for(g.node.target)
    data = [x for x in leaves(args[:1] if takes_indices else args) if isinstance(x, Tensor)]
    if function is None or not is_complex(out) or not all(map(is_complex, data)):
        raise UnsupportedError("both real and complex operands")
    g.out, g.in_place = replace(out, dtype=out.dtype.to_real()), False
    try:
        parts = (map_leaves(args, partial(_part_of, number)) for number in (0, 1))
        return Pair(*(function(g, *operands, **kwargs) for operands in parts))
    finally:
        g.out = out


def _part_of(number: int, x: Any) -> Any:
    return part(x, number) if is_complex(x) else x


@complex_rule(aten.constant_pad_nd.default)
def constant_pad(g: Builder, z: Placed, padding: Any, value: Any = 0) -> Pair:
    if value != 0:
        raise UnsupportedError("a complex tensor that is padded with other than 0")
    return _by_parts(False, g, z, padding)


complex_rule(aten.index.Tensor, aten.index_select, aten.gather, aten.embedding)(
    partial(_by_parts, True)
)
complex_rule(
    *(aten.neg, aten.sum, aten.mean, aten.cat, aten.stack, aten.flip, aten.roll, aten.repeat),
    *(aten.slice_scatter, aten.select_scatter, aten.slice_backward, aten.select_backward),
)(partial(_by_parts, False))
