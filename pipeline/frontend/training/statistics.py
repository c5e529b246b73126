"""Splits the softmaxes and norms of a joint graph into row statistics and a pointwise op.

The partitioner can then save the input and the statistics, and recompute the result from them. The
new ops are plain functions, each followed by its rule.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.editing import emit, insert, replace
from pipeline.frontend.fx.nodes import results
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rewrites.training import batch_normalized
from pipeline.frontend.rules import losses, norms, reductions

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def softmax_terms(x: torch.Tensor, dim: int, fast: bool) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.to(dtypes.compute_type(x.dtype))
    shift = x.amax(dim, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
    return shift, (x - shift).exp().sum(dim, keepdim=True)


@rule(softmax_terms)
def _softmax_terms(g: Builder, x: Tensor, dim: int, fast: bool) -> tuple[Tensor, Tensor]:
    return x.softmax_terms(dim, fast)


def softmax_from(x: Any, shift: Any, total: Any, log: bool, dtype: torch.dtype) -> torch.Tensor:
    return (x - shift - total.log() if log else (x - shift).exp() / total).to(dtype)


@rule(softmax_from)
def _softmax_from(g: Builder, x: Tensor, shift: Tensor, total: Tensor, log: bool, _: Any) -> Tensor:
    return x.widen() - shift - total.apply("log") if log else reductions.share(x, shift, total)


def cross_entropy_backward(dtype: torch.dtype, grad: Any, y: Any, *loss: Any) -> torch.Tensor:
    """The gradient of `nll_loss(y)`, where `y` is a `log_softmax` over the classes."""
    slopes = aten.nll_loss_backward(grad, y, *loss)
    return aten._log_softmax_backward_data(slopes, y, -1, dtype)


@rule(cross_entropy_backward)
def _cross_entropy_backward(g: Builder, _: Any, grad: Tensor, y: Tensor, *loss: Any) -> Tensor:
    """A row of the loss's gradient holds one number, so that is its sum."""
    is_target, slope = losses.nll_slopes(g, grad, y, *loss)
    chance = y.widen().apply("exp")
    return (is_target.to(chance.dtype) - chance) * slope.widen()


def normalized(x: Any, mean: Any, rstd: Any, weight: Any, bias: Any, groups: int) -> torch.Tensor:
    """The result of a layer norm or, with `groups`, of a group norm."""
    if groups:
        y = ((x.reshape(len(x), groups, -1) - mean[..., None]) * rstd[..., None]).view(x.shape)
        channels = (-1, *[1] * (x.ndim - 2))
        weight, bias = (t if t is None else t.view(channels) for t in (weight, bias))
    else:
        y = (x - mean) * rstd
    return (y * (1 if weight is None else weight) + (0 if bias is None else bias)).to(x.dtype)


@rule(normalized)
def _normalized(
    g: Builder, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, bias: Any, groups: int
) -> Tensor:
    x = x.widen()
    if groups:
        return norms.normalize_groups(x, mean, rstd, weight, bias, groups)
    return norms.affine((x - mean) * rstd, weight, bias)


def unrounded_group_norm(x: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, ...]:
    wide = (value.float() if isinstance(value, torch.Tensor) else value for value in settings)
    result, mean, rstd = aten.native_group_norm(x.float(), *wide)
    return result.to(x.dtype), mean, rstd


rule(unrounded_group_norm)(norms.group_norm)


def split_statistics(graph: Graph, device: torch.device) -> None:
    for node in list(graph.nodes):
        if node.target in _SPLITS:
            x = node.args[0].meta["val"]
            if x.device == device and x.ndim and x.dtype in _FLOATS:
                _SPLITS[node.target](node)


def _split_softmax(node: Any) -> None:
    (x, dim, _), fake = node.args, node.meta["val"]
    shape = list(fake.shape)
    shape[dim] = 1
    fakes = tuple(fake.new_empty(shape, dtype=dtypes.compute_type(fake.dtype)) for _ in range(2))
    log = node.target is aten._log_softmax.default
    both = insert(node, softmax_terms, (x, dim, log or fake.itemsize == 2), fakes)
    terms = [insert(node, operator.getitem, (both, at), fakes[at]) for at in range(2)]
    replace(node, insert(node, softmax_from, (x, *terms, log, fake.dtype), fake))


def _join_cross_entropy(node: Any) -> None:
    slopes, y, dim, dtype = node.args
    if slopes.target is aten.nll_loss_backward.default and dim in (-1, y.meta["val"].ndim - 1):
        args = (dtype, slopes.args[0], y, *slopes.args[2:])
        replace(node, insert(node, cross_entropy_backward, args, node.meta["val"]))


def _split_norm(node: Any) -> None:
    x, *settings = node.args
    if node.target is aten.native_layer_norm.default:
        _split(node, normalized, x, *settings[1:3], 0)
    elif node.target is aten.native_group_norm.default:
        _unround(node)
        _split(node, normalized, x, *settings[:2], settings[-2])
    elif settings[-3]:  # a batch norm that takes its statistics from `x`
        _split(node, batch_normalized, x, *settings[:2])


def _split(node: Any, apply: Any, x: Node, *settings: Any) -> None:
    """Replaces a norm's result with `apply(x, mean, rstd, *settings)`."""
    result, *fakes = node.meta["val"][:3]
    picks = [(number, pick) for number, pick in results(node) if number < 3]
    if not picks or any(fake.dtype != dtypes.compute_type(result.dtype) for fake in fakes):
        return  # rounded statistics would give another result
    place = min(pick for _, pick in picks)
    terms = [insert(place, operator.getitem, (node, at + 1), fakes[at]) for at in range(2)]
    new = [insert(place, apply, (x, *terms, *settings), result), *terms]
    for number, pick in picks:
        replace(pick, new[number])


def _unround(node: Any) -> None:
    """Has a group norm give its statistics in full. Their readers still get them rounded."""
    result, *rounded = node.meta["val"]
    if (dtype := dtypes.compute_type(result.dtype)) == rounded[0].dtype:
        return
    with result.fake_mode:
        fakes = (result, *(torch.empty_like(fake, dtype=dtype) for fake in rounded))
    node.target, node.meta["val"] = unrounded_group_norm, fakes
    for number, pick in results(node):
        if number:
            exact = insert(pick, operator.getitem, (node, number), fakes[number])
            replace(pick, emit(pick, aten._to_copy.default, exact, dtype=rounded[0].dtype))


_SPLITS: dict[Any, Any] = {
    aten._softmax.default: _split_softmax,
    aten._log_softmax.default: _split_softmax,
    aten._log_softmax_backward_data.default: _join_cross_entropy,
    aten.native_layer_norm.default: _split_norm,
    aten.native_group_norm.default: _split_norm,
    aten._native_batch_norm_legit_functional.default: _split_norm,
    aten._native_batch_norm_legit.no_stats: _split_norm,
}
