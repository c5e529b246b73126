"""Takes from convolutions the work that cuDNN does badly, or that eager does in a second kernel."""

from typing import Any

import torch
from torch.fx import Graph

from pipeline.frontend.fx.editing import emit, insert, new_fake, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_fused, is_plain
from pipeline.frontend.fx.registry import aten


def simplify_convolutions(graph: Graph) -> None:
    for node in calls_of(graph, aten.convolution.default):
        if not is_plain(fake_of(node)) or not fake_of(node).is_floating_point():
            continue
        if _embeds_patches(*node.args):
            _as_product(node)
        elif node.args[2] is not None and node.args[8] == 1 and is_fused(node):
            _split_bias(node)


def _split_bias(node: Any) -> None:
    """Eager adds the bias in a pass of its own. Ours is part of the kernel that reads the sum."""
    (x, weight, bias, *settings), fake = node.args, fake_of(node)
    result = insert(node, node.target, (x, weight, None, *settings), new_fake(fake, fake.stride()))
    bias = emit(node, aten.view.default, bias, [-1, *[1] * (fake.ndim - 2)])
    replace(node, insert(node, aten.add.Tensor, (result, bias), fake))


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
