"""Takes from convolutions the work that cuDNN does badly, or that eager does in a second kernel."""

from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import emit, insert, new_fake, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_plain, results
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import agree, contiguous, layout


def embed_patches(graph: Graph) -> None:
    for node in calls_of(graph, aten.convolution.default):
        if is_plain(fake_of(node)) and _embeds_patches(*node.args):
            _as_product(node)


def lines_as_images(graph: Graph) -> None:
    """Only an image can be channels-last, so a line becomes one of a single row."""
    if calls_of(graph, aten.convolution_backward.default):
        return  # what is saved would keep its traced strides, and be copied twice
    for node in calls_of(graph, aten.convolution.default):
        x, weight, bias, stride, padding, dilation, transposed, extra, groups = node.args
        kernel, fake = fake_of(weight), fake_of(node)
        is_line = _is_float(fake) and fake.ndim == 3 and fake.dtype in HALVES and groups == 1
        if is_line and proved(kernel.size(1) % 8 == 0) and proved(kernel.size(2) > 1):
            x, weight = (emit(node, aten.unsqueeze.default, each, 2) for each in (x, weight))
            steps = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra]
            image = emit(node, node.target, x, weight, bias, *steps, groups)
            line = emit(node, aten.squeeze.dim, image, 2)
            replace(node, insert(node, aten.clone.default, (line,), fake))


def split_biases(graph: Graph) -> None:
    """Eager adds a bias, and sums its gradient, in passes of their own.

    Ours join a kernel that touches the same tensor. Where there is none, they are one pass too.
    The layouts must be final, since they decide which kernel PyTorch runs.
    """
    for node in calls_of(graph, aten.convolution.default):
        if _is_float(fake_of(node)) and _adds_bias_apart(node):
            _split_bias(node)
    for node in calls_of(graph, aten.convolution_backward.default):
        if _is_float(fake_of(node.args[0])) and node.args[-1][2]:
            _split_bias_gradient(node)


def is_depthwise(convolution: Any) -> bool:
    """Whether each result of a convolution, or of the one behind a gradient, reads one channel."""
    is_forward = convolution.target is aten.convolution.default
    _, weight, _, _, _, _, transposed, _, groups = convolution.args[0 if is_forward else 1 :][:9]
    return not transposed and groups != 1 and proved(fake_of(weight).size(1) == 1)


def _is_float(fake: Any) -> bool:
    return is_plain(fake) and fake.is_floating_point() and not proved(fake.numel() == 0)


def _adds_bias_apart(node: Any) -> bool:
    """PyTorch's own depthwise kernel, which runs on contiguous tensors, adds it for nothing."""
    fake, bias = fake_of(node), fake_of(node.args[2])
    if not is_plain(bias) or bias.dtype != fake.dtype:
        return False
    return not (is_depthwise(node) and agree(layout(fake), contiguous(fake.shape)))


def _split_bias(node: Any) -> None:
    (x, weight, bias, *settings), fake = node.args, fake_of(node)
    result = insert(node, node.target, (x, weight, None, *settings), new_fake(fake, fake.stride()))
    bias = emit(node, aten.view.default, bias, [-1, *[1] * (fake.ndim - 2)])
    replace(node, insert(node, aten.add.Tensor, (result, bias), fake))


def _split_bias_gradient(node: Any) -> None:
    grad, *_, wanted = node.args
    dims = [0, *range(2, fake_of(grad).ndim)]
    for number, pick in results(node):
        if number == 2:
            replace(pick, insert(node, aten.sum.dim_IntList, (grad, dims), fake_of(pick)))
    node.update_arg(len(node.args) - 1, [*wanted[:2], False])
    node.meta["val"] = (*fake_of(node)[:2], None)


def _embeds_patches(x: Any, weight: Any, bias: Any, stride: Any, *settings: Any) -> bool:
    """Whether the windows tile an image, of so few channels that cuDNN would have to pad it."""
    padding, dilation, transposed, _, groups = settings
    image, kernel = fake_of(x), fake_of(weight)
    sizes = (*image.shape[1:], *kernel.shape)
    if image.ndim != 4 or image.dtype not in HALVES or not all(type(n) is int for n in sizes):
        return False
    if transposed or groups != 1 or set(padding) != {0} or set(dilation) != {1}:
        return False
    outputs, channels, height, width = kernel.shape
    tiles = list(stride) == [height, width] and image.size(2) % height == image.size(3) % width == 0
    is_aligned = outputs % 8 == 0 and channels * height * width % 8 == 0
    return tiles and is_aligned and channels % 8 != 0 and kernel.is_contiguous()


def _as_product(node: Any) -> None:
    (x, weight, bias, *_), fake = node.args, fake_of(node)
    outputs, channels, height, width = fake_of(weight).shape
    (rows, columns), depth = fake.shape[2:], channels * height * width
    x = emit(node, aten.view.default, x, [-1, channels, rows, height, columns, width])
    x = emit(node, aten.permute.default, x, [0, 2, 4, 1, 3, 5])
    x = emit(node, aten.clone.default, x, memory_format=torch.contiguous_format)
    x = emit(node, aten.view.default, x, [-1, depth])
    weight = emit(node, aten.t.default, emit(node, aten.view.default, weight, [outputs, depth]))
    if bias is None:
        y = emit(node, aten.mm.default, x, weight)
    else:
        y = emit(node, aten.addmm.default, bias, x, weight)
    y = emit(node, aten.view.default, y, [-1, rows, columns, outputs])
    y = emit(node, aten.permute.default, y, [0, 3, 1, 2])
    replace(node, insert(node, aten.clone.default, (y,), fake))
