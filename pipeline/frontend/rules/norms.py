"""Layer, RMS, group and batch normalisation, and their backward forms.

Whatever is the same along a row or a channel is computed on a small tensor, before it is broadcast.
"""

from typing import Any

import torch

from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import fma, quotient, weighted
from pipeline.frontend.building.tensor import Operand, Shape, Tensor
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.reductions import average, shaped


def _mean_and_variance(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    if x.count(dims) == 0:
        nothing = x.widen().sum(dims)
        return nothing, nothing
    mean, squares = x.moments(dims)
    return mean, squares / x.count(dims)


def _inverse_root(variance: Tensor, eps: Operand) -> Tensor:
    return (variance + variance.g.tensor(eps, variance.dtype)).apply("rsqrt")


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if bias is None:
        return weighted(x, weight)
    return x + bias.to(x.dtype) if weight is None else fma(x, weight.to(x.dtype), bias.to(x.dtype))


# Over the last dimensions


def _outer_and_inner(x: Tensor, normalized: Shape) -> tuple[list[int], list[int]]:
    split = x.ndim - len(normalized)
    return list(range(split)), list(range(split, x.ndim))


@rule(aten.native_layer_norm)
def layer_norm(
    g: Builder, x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: Operand
) -> Any:
    mean, variance = _mean_and_variance(x, _outer_and_inner(x, shape)[1])
    rstd = _inverse_root(variance, eps)
    return shaped(g, affine((x.widen() - mean) * rstd, weight, bias), mean, rstd)


@rule(aten.native_layer_norm_backward)
def layer_norm_backward(
    g: Builder,
    grad: Tensor,
    x: Tensor,
    shape: Shape,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *bias_and_mask: Any,
) -> Any:
    (outer, inner), grad, x = _outer_and_inner(x, shape), grad.widen(), x.widen()
    mean, rstd = (t.to(x.dtype).reshape(x.reduced_shape(inner)) for t in (mean, rstd))
    normal, scaled = (x - mean) * rstd, weighted(grad, weight)
    grad_x = fma(normal, -average(scaled * normal, inner), scaled - average(scaled, inner)) * rstd
    return shaped(g, grad_x, (grad * normal).sum(outer), grad.sum(outer))


@rule(aten._fused_rms_norm)
def rms_norm(
    g: Builder, x: Tensor, shape: Shape, weight: Tensor | None, eps: Operand | None
) -> Any:
    x = x.widen()
    square = average(x * x, _outer_and_inner(x, shape)[1])
    rstd = _inverse_root(square, torch.finfo(x.dtype).eps if eps is None else eps)
    return shaped(g, weighted(x * rstd, weight), rstd)


@rule(aten._fused_rms_norm_backward)
def rms_norm_backward(
    g: Builder, grad: Tensor, x: Tensor, shape: Shape, rstd: Tensor, weight: Tensor | None, _: Any
) -> Any:
    (outer, inner), grad, x = _outer_and_inner(x, shape), grad.widen(), x.widen()
    rstd = rstd.to(x.dtype).reshape(x.reduced_shape(inner))
    normal, scaled = x * rstd, weighted(grad, weight)
    grad_x = fma(normal, -average(scaled * normal, inner), scaled) * rstd
    return shaped(g, grad_x, (grad * normal).sum(outer))


# By channel, which is dimension 1


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector over the channels, ready to meet `x`."""
    return values.to(x.dtype).reshape([1, x.shape[1], *[1] * (x.ndim - 2)])


def _optional_per_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    return None if values is None else _per_channel(values, x)


def _normalize_channels(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    scale = weighted(rstd, _optional_per_channel(weight, x))
    return affine(x - mean, scale, _optional_per_channel(bias, x))


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.reshape([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])


def _per_group(values: Tensor, x: Tensor, groups: int) -> Tensor:
    """Repeats a value for each sample and group over the group's channels, ready to meet `x`."""
    samples, channels = x.shape[:2]
    spread = values.reshape([samples, groups, 1]).expand([samples, groups, channels // groups])
    return spread.to(x.dtype).reshape([samples, channels, *[1] * (x.ndim - 2)])


@rule(aten.native_group_norm)
def group_norm(
    g: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any
) -> Any:
    (*_, groups, eps), x = sizes_and_eps, x.widen()
    mean, variance = _mean_and_variance(_grouped(x, groups), list(range(2, x.ndim + 1)))
    rstd = _inverse_root(variance, eps)
    return shaped(g, normalize_groups(x, mean, rstd, weight, bias, groups), mean, rstd)


def normalize_groups(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int
) -> Tensor:
    center, scale = _per_group(mean, x, groups), _per_group(rstd, x, groups)
    return _normalize_channels(x, center, scale, weight, bias)


@rule(aten.native_group_norm_backward)
def group_norm_backward(
    g: Builder,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *sizes_and_mask: Any,
) -> Any:
    groups, grad, x, space = sizes_and_mask[3], grad.widen(), x.widen(), range(2, x.ndim)
    centered, rstd = x - _per_group(mean, x, groups), _per_group(rstd, x, groups)
    scale = weighted(rstd, _optional_per_channel(weight, x))
    total, along = grad.sum(space), (grad * centered).sum(space) * rstd

    def group_mean(sums: Tensor) -> Tensor:
        total = _per_group(average(_grouped(sums * scale, groups), 2), x, groups)
        return quotient(total, g.tensor(x.count(space), x.dtype))

    grad_x = fma(centered, -group_mean(along) * rstd, fma(grad, scale, -group_mean(total)))
    return shaped(g, grad_x, along.sum(0), total.sum(0))


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: Operand,
    eps: Operand,
) -> list[Tensor | None]:
    """The result, the mean and inverse deviation that it used, and the new running statistics."""
    x, dims = x.widen(), [0, *range(2, x.ndim)]
    running = [_optional_per_channel(t, x) for t in (running_mean, running_var)]
    if training:
        mean, variance = _mean_and_variance(x, dims)
        rate, count = x.g.tensor(momentum, x.dtype), x.g.tensor(x.count(dims), x.dtype)
        running = [
            None if old is None else fma(new, rate, (1 - rate) * old)
            for old, new in zip(running, (mean, variance * (count / (count - 1))))
        ]
    else:
        mean, variance = _given_statistics(x, running_mean, running_var)
    rstd = _inverse_root(variance, eps)
    return [_normalize_channels(x, mean, rstd, weight, bias), mean, rstd, *running]


def normalize_batch(x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, bias: Any) -> Tensor:
    """The very result of a batch norm, from the statistics that it saved."""
    x = x.widen()
    return _normalize_channels(x, _per_channel(mean, x), _per_channel(rstd, x), weight, bias)


def _given_statistics(x: Tensor, mean: Tensor | None, variance: Tensor | None) -> list[Tensor]:
    if mean is None or variance is None:
        raise UnsupportedError("batch norm with no statistics")
    return [_per_channel(mean, x), _per_channel(variance, x)]


@rule(aten._native_batch_norm_legit_functional)
def batch_norm_functional(g: Builder, *args: Any) -> Any:
    return shaped(g, *_batch_norm(*args))


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_no_stats(g: Builder, x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    return shaped(g, *_batch_norm(x, weight, bias, None, None, *settings))


# Some forms have a fourth result, cuDNN's work space, which the backward rules do not read.


def _with_work_space(g: Builder, results: list[Tensor | None]) -> Any:
    if len(g.out) > 3:
        results.insert(3, g.full(g.out[3].shape, 0, g.out[3].dtype))
    return shaped(g, *results)


@rule(aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update)
def batch_norm_inference(g: Builder, *args: Any) -> Any:
    settings: Any = (*args[:5], False, *args[5:])
    return _with_work_space(g, _batch_norm(*settings))


@rule(aten._batch_norm_with_update_functional)
def batch_norm_training(g: Builder, *args: Any) -> Any:
    settings: Any = (*args[:5], True, *args[5:])
    return _with_work_space(g, _batch_norm(*settings))


@rule(aten.native_batch_norm, aten.cudnn_batch_norm)
def batch_norm(g: Builder, *args: Any) -> Any:
    running_mean, running_var, training = args[3:6]
    if training and (running_mean is not None or running_var is not None):
        raise UnsupportedError("an update of running statistics that the op does not declare")
    return _with_work_space(g, _batch_norm(*args))


@rule(aten.native_batch_norm_backward, aten.batch_norm_backward)
def batch_norm_backward(
    g: Builder,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    saved_mean: Tensor | None,
    saved_rstd: Tensor | None,
    training: bool,
    eps: Operand,
    *mask_and_work_space: Any,
) -> Any:
    grad, x, dims = grad.widen(), x.widen(), [0, *range(2, x.ndim)]
    if training and saved_mean is not None and saved_mean.dtype == x.dtype:
        mean, rstd = _given_statistics(x, saved_mean, saved_rstd)
    elif training:  # traced on a CPU, the saved ones are rounded to 16 bits, unlike eager's
        mean, variance = _mean_and_variance(x, dims)
        rstd = _inverse_root(variance, eps)
    else:
        mean, variance = _given_statistics(x, running_mean, running_var)
        rstd = _inverse_root(variance, eps)
    centered, scale = x - mean, weighted(rstd, _optional_per_channel(weight, x))
    total, along = grad.sum(dims), (grad * centered).sum(dims) * rstd
    if training:
        count = x.g.tensor(x.count(dims), total.dtype)
        grad = fma(centered, quotient(-along * rstd, count), grad - quotient(total, count))
    return shaped(g, grad * scale, along, total)


@rule(aten.cudnn_batch_norm_backward)
def cudnn_batch_norm_backward(g: Builder, x: Tensor, grad: Tensor, *args: Any) -> Any:
    settings: Any = (*args[:5], True, args[5])
    return batch_norm_backward(g, grad, x, *settings)
