"""Loss functions and their gradients. PyTorch builds the L1 and KL losses from other ops."""

from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import is_probability, pointwise, weighted
from pipeline.frontend.building.positions import FIRST_INDEX, coordinate, replaced
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten, rule
from pipeline.symbolic import ExprLike

NONE, MEAN = 0, 1  # values of `reduction`; the third is the sum


def _computed(g: Builder, argument: Any) -> Any:
    """A loss's tensors are taken in the result's compute type. Its settings stay numbers."""
    is_tensor = isinstance(argument, Tensor)
    return argument.to(dtypes.compute_type(g.out.dtype)) if is_tensor else argument


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    total = losses.sum(None).reshape([])
    return total / losses.numel if reduction == MEAN else total


def _spread(grad: Tensor, reduction: int, factor: float = 1) -> Tensor:
    """The gradient of each element's loss, times `factor`."""
    g = grad.g
    count = symbolic.product(g.out.shape if reduction == MEAN else ())
    if count.constant is not None:
        return grad * (factor / max(count.constant, 1))
    return grad * (factor / g.tensor(count, grad.dtype))


@pointwise(aten.mse_loss, cast=_computed)
def mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    error = x - target
    return _reduced(error * error, reduction)


@pointwise(aten.mse_loss_backward, cast=_computed)
def mse_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * _spread(grad, reduction, 2)


@pointwise(aten.smooth_l1_loss, cast=_computed)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    gap = abs(x - target)
    return _reduced((gap < beta).where(0.5 * gap * gap / beta, gap - 0.5 * beta), reduction)


@pointwise(aten.smooth_l1_loss_backward, cast=_computed)
def smooth_l1_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    error = x - target
    slope = (error < -beta).where(-1, (error > beta).where(1, error / beta))
    return slope * _spread(grad, reduction)


@pointwise(aten.huber_loss, cast=_computed)
def huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    gap = abs(x - target)
    return _reduced((gap < delta).where(0.5 * gap * gap, delta * (gap - 0.5 * delta)), reduction)


@pointwise(aten.huber_loss_backward, cast=_computed)
def huber_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return (x - target).maximum(-delta).minimum(delta) * _spread(grad, reduction)


@pointwise(aten.binary_cross_entropy, cast=_computed)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    x.g.require(is_probability(x) & is_probability(target), "an input or a target outside [0, 1]")
    log_yes, log_no = x.apply("log").maximum(-100), (-x).apply("log1p").maximum(-100)
    return _reduced(weighted((target - 1) * log_no - target * log_yes, weight), reduction)


@pointwise(aten.binary_cross_entropy_backward, cast=_computed)
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    least = x.g.tensor(1e-12, torch.float32).to(x.dtype)  # a float32 constant in eager's kernel
    return weighted(_spread(grad, reduction) * (x - target) / ((1 - x) * x).maximum(least), weight)


@pointwise(aten.binary_cross_entropy_with_logits, cast=_computed)
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    log_yes = x.minimum(0) - (-abs(x)).apply("exp").apply("log1p")
    if pos_weight is not None:
        log_yes *= (pos_weight - 1) * target + 1
    return _reduced(weighted((1 - target) * x - log_yes, weight), reduction)


def _class_dim(x: Tensor) -> int:
    return min(x.ndim - 1, 1)


def _class_weights(x: Tensor, target: Tensor, counted: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return x.g.tensor(1, dtypes.compute_type(x.dtype))
    classes = [(counted.where(target, 0), weight.shape[0])]
    return weight.gather(target.shape, [FIRST_INDEX], classes).widen()


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    g: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: ExprLike
) -> list[Tensor]:
    dim = _class_dim(x)
    target = target.to(torch.int64).reshape(replaced(x.shape, dim))
    counted, at = target.ne(ignored), position(target.ndim)
    classes = [(counted.where(target, 0), x.shape[dim])]
    picked = x.gather(target.shape, [*at[:dim], FIRST_INDEX, *at[dim:]], classes).widen()
    weights = _class_weights(x, target, counted, weight)
    losses = counted.where(-picked * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return [losses, g.tensor(0, x.dtype)]
    loss, total_weight = (t.sum(None).reshape([]) for t in (losses, counted.where(weights, 0)))
    return [loss / total_weight if reduction == MEAN else loss, total_weight]


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(g: Builder, *args: Any) -> Tensor:
    """Compares each class with the target: unlike a scatter into zeros, that fuses."""
    is_target, slope = nll_slopes(g, *args)
    return is_target.where(slope, 0)


def nll_slopes(
    g: Builder,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: ExprLike,
    total_weight: Tensor,
) -> tuple[Tensor, Tensor]:
    """Which class is each sample's target, and the gradient there."""
    dim = _class_dim(x)
    target = target.to(torch.int64).reshape(x.reduced_shape([dim]))
    counted, grad = target.ne(ignored), grad.widen()
    grad = grad.reshape(target.shape if reduction == NONE else [])
    if reduction == MEAN:
        grad = (grad / total_weight.widen().reshape([])).to(x.dtype).widen()
    slope = counted.where(-grad * _class_weights(x, target, counted, weight), 0).to(x.dtype)
    classes = coordinate(g, x.shape, position(x.ndim)[dim])
    if g.bounds.less(x.shape[dim], 2**31):  # the forward op has checked the targets' range
        classes, target = classes.to(torch.int32), target.to(torch.int32)
    return classes.eq(target), slope
