"""Trims what a training step of a convolutional network saves."""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx.editing import emit, insert
from pipeline.frontend.fx.nodes import calls_of, fake_of, is_plain, results
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules import norms

_POOL_RANKS: dict[Any, int] = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}


def batch_normalized(x: Any, mean: Any, rstd: Any, weight: Any, bias: Any) -> torch.Tensor:
    channels = (-1, *[1] * (x.ndim - 2))
    y = (x - mean.view(channels)) * rstd.view(channels)
    y = y if weight is None else y * weight.view(channels)
    return (y if bias is None else y + bias.view(channels)).to(x.dtype)


@rule(batch_normalized)
def _batch_normalized(g: Builder, x: Tensor, *terms: Any) -> Tensor:
    return norms.normalize_batch(x, *terms)


def recompute_relu_masks(graph: Graph) -> None:
    """A batch norm's gradient reads its input, which also tells where a ReLU after it cut."""
    for node in calls_of(graph, aten.threshold_backward.default):
        relu: Any = node.args[1]
        while relu.target in (aten.detach.default, aten.alias.default):
            relu = relu.args[0]
        if relu.target is not aten.relu.default or node.args[2] != 0:
            continue
        pick = relu.args[0]
        norm = pick.args[0] if pick.target is operator.getitem and pick.args[1] == 0 else None
        if norm is None or norm.target is not aten._native_batch_norm_legit_functional.default:
            continue
        x, weight, bias, _, _, is_training, *_ = norm.args
        terms = [dict(results(norm)).get(number) for number in (1, 2)]
        # Statistics that were rounded would give other signs.
        if is_training and all(term and fake_of(term).dtype == torch.float32 for term in terms):
            with fake_of(pick).fake_mode:
                fake = torch.empty_like(fake_of(pick))
            node.update_arg(1, insert(node, batch_normalized, (x, *terms, weight, bias), fake))


def slim_max_pools(graph: Graph) -> None:
    """The gradient needs only the shape of the pool's input, and few bits of its indices."""
    for node in calls_of(graph, *_POOL_RANKS):
        grad, x, *_, indices = node.args
        shape = fake_of(x).shape
        if not is_plain(fake_of(x)) or not all(isinstance(size, int) for size in shape):
            continue
        node.update_arg(1, emit(node, aten.new_empty.default, grad, list(shape)))
        places = math.prod(shape[-_POOL_RANKS[node.target] :])
        if places < 2**31:
            narrow = _cast_at_once(indices, torch.int16 if places < 2**15 else torch.int32)
            wide = emit(node, aten._to_copy.default, narrow, dtype=torch.int64)
            node.replace_input_with(indices, wide)  # type: ignore[arg-type]


def _cast_at_once(x: Any, dtype: torch.dtype) -> Node:
    cast = emit(x, aten._to_copy.default, x, dtype=dtype)
    x.append(cast)
    return cast
