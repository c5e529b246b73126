"""Turns a batch norm with fixed statistics into a scale and a shift, computed in float64.

A convolution before it takes the shift as its bias, and the scale into its weight. In a 16-bit type
that would round the weight a second time, and a tiny variance could make it overflow. There the
kernel that would add the bias applies the scale too, in float32, which takes no more time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from pipeline.frontend.fx.editing import emit, insert, new_fake, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_plain, results
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import agree, layout, packed
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites.freezing.constants import constants

_NEVER_TRAINING = (
    aten._native_batch_norm_legit_no_training.default,
    aten._batch_norm_no_update.default,
)
_MAYBE_TRAINING = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)


def fold_batch_norms(graph: Graph, weights: Sequence[Node]) -> None:
    writes = Writes(graph)
    known = {None, *constants(graph, weights, writes)}
    for norm in calls_of(graph, *_NEVER_TRAINING, *_MAYBE_TRAINING):
        x, *parameters = norm.args[:5]
        used = [(number, pick) for number, pick in results(norm) if pick.users]
        if [number for number, _ in used] != [0] or not known.issuperset(parameters):
            continue
        if not _has_fixed_statistics(norm) or not is_plain(fake_of(x)):
            continue
        is_taken = x.target is aten.convolution.default and len(x.users) == 1
        is_taken = is_taken and known.issuperset(x.args[1:3])
        is_taken = is_taken and not writes.may_change(x.all_input_nodes, x, before=norm)
        result = used[0][1]
        replace(result, _folded(norm, fake_of(result), x if is_taken else None))
        for dead in (*norm.users, norm, *[x] * is_taken):
            graph.erase_node(dead)


def _has_fixed_statistics(norm: Any) -> bool:
    is_training = norm.target in _MAYBE_TRAINING and norm.args[5]
    channels = fake_of(norm.args[0]).shape[1:2]
    is_valid = all(x is None or fake_of(x).shape == channels for x in norm.args[1:5])
    is_given = None not in norm.args[3:5] and isinstance(norm.args[-1], int | float)
    return not is_training and is_given and is_valid


def _folded(norm: Any, fake: torch.Tensor, convolution: Any) -> Node:
    op, x = partial(emit, norm), norm.args[0]
    scale, shift = _scale_and_shift(norm, convolution and convolution.args[2])

    def along(dim: int, values: Node) -> Node:
        return op(aten.view.default, values, [-1, *[1] * (fake.ndim - 1 - dim)])

    def cast(values: Node, dtype: torch.dtype, like: Any = None) -> Node:
        if like is None:
            return op(aten._to_copy.default, values, dtype=dtype)
        return insert(norm, aten._to_copy.default, (values,), like, dtype=dtype)

    def convolved(weight: Node, bias: Node | None, like: torch.Tensor) -> Node:
        arguments = convolution.args[0], weight, bias, *convolution.args[3:]
        node = insert(norm, convolution.target, arguments, like)
        node.meta = {**convolution.meta, "val": like}
        return node

    if convolution:
        weight, is_transposed = convolution.args[1], convolution.args[6]
        if (
            fake.dtype not in HALVES
            and not is_transposed
            and agree(layout(fake_of(x)), fake.stride())
        ):
            like = new_fake(fake_of(weight), packed(layout(fake_of(weight))))
            weight = cast(op(aten.mul.Tensor, weight, along(0, scale)), fake.dtype, like)
            return convolved(weight, cast(shift, fake.dtype), fake)
        x = convolved(weight, None, fake_of(x))
    wide = torch.promote_types(fake.dtype, torch.float32)
    scale, shift = (along(1, cast(values, wide)) for values in (scale, shift))
    if wide == fake.dtype:
        return insert(norm, aten.addcmul.default, (shift, x, scale), fake)
    return cast(op(aten.addcmul.default, shift, x, scale), fake.dtype, fake)


def _scale_and_shift(norm: Any, earlier_bias: Node | None) -> tuple[Node, Node]:
    op = partial(emit, norm)
    weight, bias, mean, variance, earlier = (
        x and op(aten._to_copy.default, x, dtype=torch.float64)
        for x in (*norm.args[1:5], earlier_bias)
    )
    scale = op(aten.rsqrt.default, op(aten.add.Tensor, variance, norm.args[-1]))
    scale = op(aten.mul.Tensor, scale, weight) if weight else scale
    offset = op(aten.sub.Tensor, earlier, mean) if earlier else op(aten.neg.default, mean)
    shift = op(aten.mul.Tensor, offset, scale)
    return scale, op(aten.add.Tensor, shift, bias) if bias else shift
