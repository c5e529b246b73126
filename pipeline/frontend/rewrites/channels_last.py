"""Runs convolutions on channels-last tensors, which cuDNN would otherwise transpose on each call.

Only strides change. They spread from a convolution through the ops that our kernels compute in any
layout. Every other reader, and the graph's output, gets a copy with the strides that were traced.
Such a copy is part of the kernel that computes or reads the tensor, if there is one.

Convolutions that such ops connect form a region, which changes as a whole or not at all. It changes
unless the cost model finds our copies slower than what PyTorch does with the traced strides.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline import cost
from pipeline.frontend.fx import nodes
from pipeline.frontend.fx.editing import emit, insert, new_fake, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_plain, packet_of
from pipeline.frontend.fx.registry import aten, prims, rule_for
from pipeline.frontend.fx.strides import agree, channels_last, layout
from pipeline.frontend.rewrites.convolutions import is_depthwise
from pipeline.frontend.rewrites.training import batch_normalized
from pipeline.targets.target import Target

# The position of each op's image. The operands up to the next one, the weight, are laid out.
_IMAGE: dict[Any, int] = {aten.convolution.default: 0, aten.convolution_backward.default: 1}
_ANY_LAYOUT = {
    *(aten._to_copy, prims.convert_element_type, aten.cat, aten.constant_pad_nd),
    *(aten.sum, aten.mean, aten.amax, aten.var_mean, aten.gelu, aten.silu, aten.hardswish),
    *(aten.hardtanh, aten.hardsigmoid, aten.leaky_relu, aten.elu, aten.mish, aten.threshold),
    *(aten.hardtanh_backward, aten.hardswish_backward, aten.leaky_relu_backward),
}
_ANY_LAYOUT_FAMILIES = ("batch_norm", "pool2d", "upsample")
_TAP_INSTRUCTIONS = cost.INDEXED_INSTRUCTIONS + 3  # with its two loads and its multiply-add


def use_channels_last(graph: Graph, target: Target) -> None:
    candidates = [node for node in calls_of(graph, *_IMAGE) if _has_fast_kernel(node)]
    if candidates:
        _drop_aliases(graph)
    ops = {op for region in _regions(candidates) if _pays(region, target) for op in region}
    convolutions = [node for node in candidates if node in ops]
    chosen = set(convolutions)
    for node in sorted(image for op in ops for image in _images(op)):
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


def _has_fast_kernel(convolution: Node) -> bool:
    """Whether cuDNN has one for channels-last, which one channel or one pixel cannot ask for."""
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


def _regions(convolutions: list[Node]) -> Iterator[set[Node]]:
    """Groups the convolutions with the ops of any layout that images connect to them."""
    left = set(convolutions)
    for first in convolutions:
        if first not in left:
            continue
        region, pending = {first}, [first]
        while pending:
            for other in _neighbours(pending.pop()):
                if other not in region and (other in left or _takes_any_layout(other)):
                    region.add(other)
                    pending.append(other)
        left -= region
        yield region


def _neighbours(op: Node) -> list[Node]:
    """The ops that give `op` an image or read one of its own, and convolutions that share one."""
    operands = [x for x in op.all_input_nodes if is_plain(fake_of(x)) and fake_of(x).ndim == 4]
    users = [user for image in _images(op) for user in image.users]
    sharing = [user for x in operands for user in x.users if user.target in _IMAGE]
    return [*map(_producer, operands), *users, *(sharing if op.target in _IMAGE else ())]


def _pays(region: set[Node], target: Target) -> bool:
    convolutions = {op for op in region if op.target in _IMAGE}
    tensors = {x for op in convolutions for x in _misplaced(op)}
    ours = [_copy_us(x, target) for x in tensors if _is_copied_apart(x, convolutions)]
    theirs = [us for op in convolutions for us in _traced_us(op, target)]
    return math.fsum(ours) <= math.fsum(theirs)


def _misplaced(convolution: Node) -> list[Node]:
    tensors = *_operands(convolution), *_images(convolution)
    return [x for x in tensors if not _is_channels_last(fake_of(x))]


def _is_copied_apart(x: Node, convolutions: set[Node]) -> bool:
    """Whether `x` reaches memory in its traced strides, so that no kernel can take on its copy."""

    def is_ours(op: Node) -> bool:
        return op in convolutions or _is_indifferent(op) or bool(rule_for(op.target))

    source: Any = x
    while nodes.is_view(source) or source.target is operator.getitem:
        source = source.args[0]
    return not (is_ours(source) and all(map(is_ours, nodes.readers(x))))


def _traced_us(convolution: Node, target: Target) -> list[float]:
    """The times that a convolution loses with the traced strides."""
    image, weight = map(fake_of, _operands(convolution)[-2:])
    taps = _count(weight.size(2) * weight.size(3))
    if not _is_channels_last(image):
        if is_depthwise(convolution):
            return [_depthwise_us(convolution, taps, target) for _ in _images(convolution)]
        if taps == 1:
            return []  # a matrix product, whose operands cuDNN takes either way round
    return [_copy_us(x, target) for x in _misplaced(convolution)]


def _depthwise_us(convolution: Any, taps: int, target: Target) -> float:
    """What PyTorch's own kernel takes beyond its bytes, since it finds each tap's address anew."""
    is_forward = convolution.target is aten.convolution.default
    result = fake_of(convolution if is_forward else convolution.args[0])
    points, moved = _count(result.numel()), 2 * _count(result.numel()) * result.itemsize
    slow = cost.Work(moved, points, taps * _TAP_INSTRUCTIONS)
    return cost.kernel_us(slow, target) - cost.kernel_us(cost.Work(moved), target)


def _copy_us(x: Node, target: Target) -> float:
    return cost.kernel_us(cost.Work(2 * _count(fake_of(x).numel()) * fake_of(x).itemsize), target)


def _count(size: Any) -> int:
    return nodes.example_of(size) or 0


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
