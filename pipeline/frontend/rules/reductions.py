"""Reductions and softmax. The shape in `g.out` already says whether dimensions are kept."""

import math
from functools import partial
from typing import Any

import torch

from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import INF, fma, is_half, known, reciprocal_of
from pipeline.frontend.building.tensor import Dims, Operand, Tensor
from pipeline.frontend.fx.nodes import results
from pipeline.frontend.fx.registry import aten, prims, rule
from pipeline.frontend.rules.arithmetic import power


def _dims(x: Tensor, dim: Dims) -> list[int]:
    """To most ops an empty list means every dimension."""
    return x.dims(dim if isinstance(dim, int) else dim or None)


def shaped(g: Builder, *tensors: Tensor | None) -> list[Tensor | None]:
    """Reshapes each of several results to its place in `g.out`, unless that is absent or empty."""
    return [
        result if result is None or out is None or 0 in out.shape else result.reshape(out.shape)
        for result, out in zip(tensors, g.out)
    ]


def average(x: Tensor, dims: Dims) -> Tensor:
    """The mean, in the compute type."""
    x, count = x.widen(), x.count(dims)
    if count.constant is None:
        return x.sum(dims) * (1 / x.g.tensor(count, x.dtype))
    return x.sum(dims) * reciprocal_of(x.g, count.constant, x.dtype)


def _reduce(kind: str, g: Builder, x: Tensor, dim: Dims = None, *_: Any, **dtype: Any) -> Tensor:
    final = len(g.out.shape) < x.ndim
    return x.to(g.out.dtype).reduce(kind, _dims(x, dim), final).reshape(g.out.shape)


rule(aten.prod)(partial(_reduce, "prod"))
rule(aten.amax, aten.max.default)(partial(_reduce, "max"))
rule(aten.amin, aten.min.default)(partial(_reduce, "min"))


@rule(aten.sum.default, aten.sum.dim_IntList)
def sum_(g: Builder, x: Tensor, dim: Dims = None, *_: Any, dtype: Any = None) -> Tensor:
    if x.dtype == torch.bool and g.out.dtype == torch.int64:
        return count_nonzero(g, x, dim)
    return _reduce("sum", g, x, dim)


@rule(prims.sum)
def prims_sum(g: Builder, x: Tensor, dims: Dims, output_dtype: Any = None) -> Tensor:
    return x.to(g.out.dtype).sum(dims).reshape(g.out.shape)


@rule(aten.count_nonzero)
def count_nonzero(g: Builder, x: Tensor, dim: Dims = None) -> Tensor:
    dims = _dims(x, dim)
    counter = torch.int32 if g.bounds.less(x.count(dims), 2**31) else torch.int64
    return x.to(torch.bool).to(counter).sum(dims).reshape(g.out.shape)


@rule(aten.nansum)
def nansum(g: Builder, x: Tensor, dim: Dims = None, *_: Any, dtype: Any = None) -> Tensor:
    return _reduce("sum", g, x.ne(x).where(0, x), dim)


@rule(aten.mean.default, aten.mean.dim)
def mean(g: Builder, x: Tensor, dim: Dims = None, *_: Any, dtype: Any = None) -> Tensor:
    return average(x.to(g.out.dtype), _dims(x, dim)).reshape(g.out.shape)


@rule(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true)
def any_(g: Builder, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x.to(torch.bool).reduce("max", dim).reshape(g.out.shape)


@rule(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true)
def all_(g: Builder, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x.to(torch.bool).reduce("min", dim).reshape(g.out.shape)


@rule(aten.aminmax, aten._aminmax)
def aminmax(g: Builder, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Any:
    return shaped(g, x.reduce("min", dim), x.reduce("max", dim))


def _position(kind: str, g: Builder, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x.arg_reduce(kind, dim)[1].reshape(g.out.shape)


def _extreme_and_position(kind: str, g: Builder, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    without_position = {pick for number, pick in results(g.node) if number == 0 or not pick.users}
    if without_position.issuperset(g.node.users):
        return shaped(g, x.reduce(kind.removeprefix("arg"), dim, final=not keepdim), None)
    return shaped(g, *x.arg_reduce(kind, dim))


rule(aten.argmax)(partial(_position, "argmax"))
rule(aten.argmin)(partial(_position, "argmin"))
rule(aten.max.dim)(partial(_extreme_and_position, "argmax"))
rule(aten.min.dim)(partial(_extreme_and_position, "argmin"))

# Spread and length


def _variance_and_mean(x: Tensor, dim: Dims, correction: Operand | None) -> tuple[Tensor, Tensor]:
    g, dims = x.g, _dims(x, dim)
    if not x.dtype.is_floating_point:
        raise UnsupportedError("the variance of integers, which eager refuses")
    if x.count(dims) == 0:
        undefined = g.full(x.reduced_shape(dims), math.nan, x.dtype).widen()
        return undefined, undefined
    center, squares = x.moments(dims)
    lost = g.tensor(1 if correction is None else correction, squares.dtype)
    return squares / (g.tensor(x.count(dims), squares.dtype) - lost).maximum(0), center.from_zero()


@rule(aten.var.correction)
def var(g: Builder, x: Tensor, dim: Dims = None, correction: Any = None, **keepdim: Any) -> Tensor:
    return _variance_and_mean(x, dim, correction)[0].reshape(g.out.shape)


@rule(aten.std.correction)
def std(g: Builder, x: Tensor, dim: Dims = None, correction: Any = None, **keepdim: Any) -> Tensor:
    return var(g, x, dim, correction).apply("sqrt")


@rule(aten.var_mean.correction)
def var_mean(g: Builder, x: Tensor, dim: Dims = None, correction: Any = None, **keep: Any) -> Any:
    return shaped(g, *_variance_and_mean(x, dim, correction))


@rule(aten.std_mean.correction)
def std_mean(g: Builder, x: Tensor, dim: Dims = None, correction: Any = None, **keep: Any) -> Any:
    variance, center = _variance_and_mean(x, dim, correction)
    return shaped(g, variance.apply("sqrt"), center)


@rule(aten.linalg_vector_norm)
def vector_norm(
    g: Builder, x: Tensor, order: Any = 2, dim: Dims = None, *_: Any, dtype: Any = None
) -> Tensor:
    return norm(x.to(g.out.dtype).widen(), known(order), _dims(x, dim)).reshape(g.out.shape)


def norm(x: Tensor, order: float, dims: Dims) -> Tensor:
    if order == 0:
        return x.ne(0).to(x.dtype).sum(dims)
    if abs(order) == INF or x.count(dims) == 1:
        return abs(x).reduce("max" if order > 0 else "min", dims)
    return power(power(x if order == 2 else abs(x), order).sum(dims), 1 / order)


# Softmax


@rule(aten.logsumexp.default)
def logsumexp(g: Builder, x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    if x.numel == 0:
        return g.tensor(-INF, g.out.dtype)
    shift, total = x.to(g.out.dtype).softmax_terms(_dims(x, dim))
    # Beside +inf the total is NaN, whether or not the row holds one.
    holds_nan = x.ne(x).reduce("max", _dims(x, dim))
    result = (shift.eq(INF) & ~holds_nan).where(INF, total.apply("log") + shift)
    return result.reshape(g.out.shape)


def share(x: Tensor, shift: Tensor, total: Tensor) -> Tensor:
    """The softmax of `x`, from its `softmax_terms`."""
    weight = (x.widen() - shift).apply("fast_exp" if is_half(x.g) else "exp")
    inverse = 1 / total
    rough = weight * inverse
    # One step of Newton's method stands for a division of each element.
    return rough if is_half(x.g) else fma(fma(-rough, total, weight), inverse, rough)


@rule(aten._softmax)
def softmax(g: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return share(x, *x.softmax_terms(dim, is_half(g)))


@rule(aten._safe_softmax)
def safe_softmax(g: Builder, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row of nothing but -inf gives zeros."""
    x = x.to(g.out.dtype)
    shift, total = x.softmax_terms(dim, is_half(g))
    return share(x, shift, total.eq(0).where(1, total))


@rule(aten._log_softmax)
def log_softmax(g: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shift, total = x.softmax_terms(dim, fast=True)  # the logarithm hides the sum's last places
    return x.widen() - shift - total.apply("log")


@rule(aten._softmax_backward_data)
def softmax_backward(g: Builder, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    grad, y = grad.widen(), y.widen()
    return y * (grad - (grad * y).sum(dim))


@rule(aten._log_softmax_backward_data)
def log_softmax_backward(g: Builder, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    grad = grad.widen()
    return fma(y.widen().apply("exp"), -grad.sum(dim), grad)
