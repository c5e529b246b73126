"""Runs convolutions on channels-last tensors, which cuDNN would otherwise transpose on each call.

Only strides change. They spread from a convolution through the ops that our kernels compute in any
layout. Every other reader, and the graph's output, gets a copy with the strides that were traced.
Such a copy is part of the kernel that computes or reads the tensor.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx import nodes
from pipeline.frontend.fx.editing import emit, insert, new_fake, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_plain, packet_of
from pipeline.frontend.fx.registry import aten, prims, rule_for
from pipeline.frontend.fx.strides import agree, channels_last, layout
from pipeline.frontend.rewrites.training import batch_normalized

# The position of each op's image. The operands up to the next one, the weight, are laid out.
_IMAGE: dict[Any, int] = {aten.convolution.default: 0, aten.convolution_backward.default: 1}
_ANY_LAYOUT = {
    *(aten._to_copy, prims.convert_element_type, aten.cat, aten.constant_pad_nd),
    *(aten.sum, aten.mean, aten.amax, aten.var_mean, aten.gelu, aten.silu, aten.hardswish),
    *(aten.hardtanh, aten.hardsigmoid, aten.leaky_relu, aten.elu, aten.mish, aten.threshold),
    *(aten.hardtanh_backward, aten.hardswish_backward, aten.leaky_relu_backward),
}
_ANY_LAYOUT_FAMILIES = ("batch_norm", "pool2d", "upsample")


def use_channels_last(graph: Graph) -> None:
    convolutions = [node for node in calls_of(graph, *_IMAGE) if _gains(node)]
    if convolutions:
        _drop_aliases(graph)
    chosen = set(convolutions)
    for node in sorted(_spread(convolutions)):
        _lay_out(node, chosen)
    copies: dict[Node, Node] = {}
    for node in convolutions:
        for operand in _operands(node):
            if not _is_channels_last(fake_of(operand)):
                if operand not in copies:
                    order = torch.channels_last
                    copies[operand] = emit(node, aten.clone.default, operand, memory_format=order)
                node.replace_input_with(operand, copies[operand])


def _drop_aliases(graph: Graph) -> None:
    """Autograd saves a result through these, and as views they would pin its strides."""
    for node in calls_of(graph, aten.detach.default, aten.alias.default):
        if is_plain(fake_of(node)) and all(user.op != "output" for user in node.users):
            replace(node, node.all_input_nodes[0])


def _operands(convolution: Node) -> list[Any]:
    return list(convolution.args[: _IMAGE[convolution.target] + 2])


def _gains(convolution: Node) -> bool:
    """Tensor cores work on channels-last. With one channel or one pixel there is no difference."""
    image, weight = map(fake_of, _operands(convolution)[-2:])
    if not is_plain(image) or image.ndim != 4 or not torch.backends.cudnn.enabled:
        return False
    groups = convolution.args[8 if convolution.target is aten.convolution.default else 9]
    if groups != 1 and not proved(weight.size(1) == 1) and not proved(weight.size(1) % 8 == 0):
        return False
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    in_tf32 = image.dtype == torch.float32 and precision == "tf32"
    is_ambiguous = proved(image.size(1) == 1) or proved(image.size(2) * image.size(3) == 1)
    return (image.dtype in HALVES or in_tf32) and not is_ambiguous


def _is_channels_last(fake: torch.Tensor) -> bool:
    return agree(layout(fake), channels_last(fake.shape))


def _takes_any_layout(node: Node) -> bool:
    if node.target is batch_normalized:
        return True
    if node.op != "call_function" or not hasattr(node.target, "tags") or not rule_for(node.target):
        return False
    if nodes.is_random(node.target) or packet_of(node) is aten.copy_:
        return False
    is_listed = packet_of(node) in _ANY_LAYOUT or torch.Tag.pointwise in node.target.tags
    return is_listed or any(family in str(node.target) for family in _ANY_LAYOUT_FAMILIES)


def _images(node: Node) -> list[Node]:
    """The nodes that hold an op's four-dimensional results."""
    picks = [pick for _, pick in nodes.results(node)] or [node]
    return [pick for pick in picks if is_plain(fake_of(pick)) and fake_of(pick).ndim == 4]


def _producer(node: Any) -> Node:
    return node.args[0] if node.target is operator.getitem else node


def _spread(convolutions: list[Node]) -> set[Node]:
    """The results of the convolutions, and of the ops of any layout that images connect to them."""
    reached, pending = set(convolutions), list(convolutions)
    while pending:
        op = pending.pop()
        operands = [x for x in op.all_input_nodes if is_plain(fake_of(x)) and fake_of(x).ndim == 4]
        users = [user for image in _images(op) for user in image.users]
        for other in (*map(_producer, operands), *users):
            if other not in reached and _takes_any_layout(other):
                reached.add(other)
                pending.append(other)
    return {image for op in reached for image in _images(op)}


def _lay_out(node: Node, convolutions: set[Node]) -> None:
    traced = fake_of(node)
    if _is_channels_last(traced):
        return
    node.meta["val"] = fake = new_fake(traced, channels_last(traced.shape))
    if node.target is operator.getitem:
        together = list(fake_of(_producer(node)))
        together[node.args[1]] = fake  # type: ignore[index]
        _producer(node).meta["val"] = tuple(together)
    others = [user for user in node.users if user not in convolutions and not _is_indifferent(user)]
    if others:
        restored = insert(node, aten.clone.default, (node,), traced)
        node.append(restored)
        for user in others:
            user.replace_input_with(node, restored)


def _is_indifferent(user: Node) -> bool:
    return _takes_any_layout(user) or packet_of(user) is aten.sym_size
