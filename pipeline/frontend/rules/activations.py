"""Activation functions and their backward forms."""

import math
from typing import Any

import torch

from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import (
    LOG2_E,
    exponential,
    fma,
    is_half,
    pointwise,
    quotient,
    rounded,
    widened,
)
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx.registry import aten, rule

# Piecewise linear


@pointwise(aten.relu, cast=rounded)
def relu(x: Tensor) -> Tensor:
    return x.maximum(0)


@pointwise(aten.threshold, cast=rounded)
def threshold(x: Tensor, limit: Tensor, value: Tensor) -> Tensor:
    return (x <= limit).where(value, x)


@pointwise(aten.threshold_backward, cast=rounded)
def threshold_backward(grad: Tensor, x: Tensor, limit: Tensor) -> Tensor:
    return (x <= limit).where(0, grad)


@pointwise(aten.leaky_relu, aten._prelu_kernel)
def leaky_relu(x: Tensor, slope: Operand = 0.01) -> Tensor:
    return (x > 0).where(x, x * slope)


@pointwise(aten.leaky_relu_backward)
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: Tensor, is_result: Tensor) -> Tensor:
    return (x > 0).where(grad, grad * slope)


@rule(aten._prelu_kernel_backward)
def prelu_backward(g: Builder, grad: Tensor, x: Tensor, slope: Tensor) -> list[Tensor]:
    return [(x > 0).where(grad, grad * slope), (x > 0).where(0, grad * x)]


@pointwise(aten.hardtanh, cast=rounded)
def hardtanh(x: Tensor, low: Operand = -1, high: Operand = 1) -> Tensor:
    return x.maximum(low).minimum(high)


@pointwise(aten.hardtanh_backward)
def hardtanh_backward(grad: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((x <= low) | (x >= high)).where(0, grad)


@pointwise(aten.hardsigmoid)
def hardsigmoid(x: Tensor) -> Tensor:
    return hardtanh(x + 3, 0, 6) * (1 / 6)


@pointwise(aten.hardsigmoid_backward)
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (abs(x) < 3).where(grad * (1 / 6), 0)


@pointwise(aten.hardswish)
def hardswish(x: Tensor) -> Tensor:
    return x * hardtanh(x + 3, 0, 6) * (1 / 6)


@pointwise(aten.hardswish_backward)
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (x <= -3).where(0, (x < 3).where(grad * fma(x, 1 / 3, 0.5), grad))


@pointwise(aten.hardshrink, cast=rounded)
def hardshrink(x: Tensor, limit: Operand = 0.5) -> Tensor:
    return (abs(x) <= limit).where(0, x)


@pointwise(aten.softshrink, cast=rounded)
def softshrink(x: Tensor, limit: Operand = 0.5) -> Tensor:
    return (abs(x) <= limit).where(0, (x > 0).where(x - limit, x + limit))


@pointwise(aten.hardshrink_backward, aten.softshrink_backward, cast=rounded)
def shrink_backward(grad: Tensor, x: Tensor, limit: Tensor) -> Tensor:
    return (abs(x) <= limit).where(0, grad)


# Built on the exponential

# The approximate instructions flush subnormal numbers, which a bfloat16 result can show. So a small
# value is computed 2 to this power too large, and a multiplication scales it back.
_HEADROOM = 16


def _logistic(x: Tensor, rate: Operand) -> Tensor:
    """`1 / (1 + 2 ** (x * rate))`, for a 16-bit result."""
    unit = 2.0**-_HEADROOM
    return quotient(unit, unit + fma(x, rate, -_HEADROOM).apply("fast_exp2"))


@pointwise(aten.sigmoid)
def sigmoid(x: Tensor) -> Tensor:
    return _logistic(x, -LOG2_E) if is_half(x.g) else 1 / (1 + (-x).apply("exp"))


@pointwise(aten.tanh)
def tanh(x: Tensor) -> Tensor:
    if x.g.out.dtype != torch.float16:
        return x.apply("fast_tanh" if is_half(x.g) else "tanh")
    # The error of `fast_tanh` is a whole unit of float16. Near 0, the difference below cancels.
    share = quotient(1, 1 + (x * (2 * LOG2_E)).apply("fast_exp2"))
    return (abs(x) < 2**-7).where(x, fma(share, -2, 1))


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


@pointwise(aten.tanh_backward)
def tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * fma(-y, y, 1)


@pointwise(aten.silu)
def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x) if is_half(x.g) else x / (1 + (-x).apply("exp"))


@pointwise(aten.silu_backward)
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    s = sigmoid(x)
    return grad * s * fma(x, 1 - s, 1)


def _halves(x: Tensor, dim: int) -> list[Tensor]:
    half = x.shape[dim] // 2
    return [x.narrow(dim, start, half).widen() for start in (0, half)]


@rule(aten.glu)
def glu(g: Builder, x: Tensor, dim: int = -1) -> Tensor:
    value, gate = _halves(x, dim)
    return value * sigmoid(gate)


@rule(aten.glu_backward)
def glu_backward(g: Builder, grad: Tensor, x: Tensor, dim: int) -> Tensor:
    (value, gate), grad = _halves(x, dim), grad.widen()
    s = sigmoid(gate)
    return g.cat([(s * grad).to(x.dtype), ((1 - s) * s * grad * value).to(x.dtype)], dim)


@pointwise(aten.elu)
def elu(x: Tensor, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Tensor:
    return (x > 0).where(x, (x * input_scale).apply("expm1") * alpha) * scale


@pointwise(aten.celu)
def celu(x: Tensor, alpha: Operand = 1) -> Tensor:
    return elu(x, alpha, 1, 1 / x.g.tensor(alpha, x.dtype))


@rule(aten.elu_backward)
def elu_backward(g: Builder, grad: Tensor, *settings: Any) -> Tensor:
    *factors, is_result, given = settings
    grad, alpha, scale, rate, x = (widened(g, v) for v in (grad, *factors, given))
    negative = x + alpha * scale if is_result else alpha * scale * (x * rate).apply("exp")
    return grad * (x <= 0).where(rate * negative, scale)


@pointwise(aten.softplus)
def softplus(x: Tensor, beta: Operand = 1, limit: Operand = 20) -> Tensor:
    smooth = (x * beta).apply("exp").apply("log1p")
    return (x * beta > limit).where(x, quotient(smooth, x.g.tensor(beta, x.dtype)))


@pointwise(aten.softplus_backward)
def softplus_backward(grad: Tensor, x: Tensor, beta: Tensor, limit: Tensor) -> Tensor:
    return (x * beta > limit).where(grad, grad * sigmoid(x * beta))


def _mish_gate(x: Tensor) -> Tensor:
    """`tanh(log1p(exp(x)))` with one exponential. From 20 on it is 1, which the slope needs."""
    e = exponential(x)
    n = e * (e + 2)
    return (x > 20).where(1, quotient(n, n + 2))


@pointwise(aten.mish)
def mish(x: Tensor) -> Tensor:
    return x * _mish_gate(x)


@pointwise(aten.mish_backward)
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = _mish_gate(x)
    return grad * fma(x * sigmoid(x), fma(-gate, gate, 1), gate)


@rule(aten.log_sigmoid_forward)
def log_sigmoid(g: Builder, x: Tensor) -> list[Tensor]:
    x = x.widen()
    e = exponential(-abs(x))
    return [x.minimum(0) - e.apply("log1p"), e]


@rule(aten.log_sigmoid_backward)
def log_sigmoid_backward(g: Builder, grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return grad.widen() * sigmoid(-x.widen())


# GELU

_BETA, _KAPPA = math.sqrt(2 / math.pi), 0.044715
# A minimax fit of `log2(cdf(-a))`, from the highest power of `a` down. Its error is largest where a
# result's last place is, and is 1% of that in float16. From 5.7 on, where eager's `erf` has reached
# -1 and its `cdf` is 0, the fit falls away below the exact value.
_TAIL_TERMS = (
    *(-1.5075624e-06, 5.5922762e-05, -0.00089257421, 0.0083848976),
    *(-0.053761649, -0.45861064, -1.1512105, -1.0),
)


def _normal_cdf(x: Tensor) -> Tensor:
    if not is_half(x.g):
        return fma((x * math.sqrt(0.5)).apply("erf"), 0.5, 0.5)
    size, (first, second, *others) = abs(x), _TAIL_TERMS
    exponent = fma(size, first, second)
    for term in others:
        exponent = fma(exponent, size, term)
    tail = exponent.apply("fast_exp2")
    return (x < 0).where(tail, 1 - tail)


def _tanh_gate(x: Tensor) -> Tensor:
    """`(1 + tanh(u)) / 2`, which is `sigmoid(2 * u)`, for GELU's cubic `u`."""
    if not is_half(x.g):
        return fma((fma(x * x * x, _KAPPA, x) * _BETA).apply("tanh"), 0.5, 0.5)
    rate = -2 * _BETA * LOG2_E
    return _logistic(x, fma(x * x, rate * _KAPPA, rate))


@pointwise(aten.gelu)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return x * (_tanh_gate(x) if approximate == "tanh" else _normal_cdf(x))


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate != "tanh":
        return grad * fma(x * (_BETA / 2), exponential(x * x * -0.5), _normal_cdf(x))
    gate, slope = _tanh_gate(x), fma(x * x, 6 * _BETA * _KAPPA, 2 * _BETA)
    return grad * fma(x * gate * (1 - gate), slope, gate)
