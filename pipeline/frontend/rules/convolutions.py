"""Any convolution as one product, where there is no cuDNN to call, or no fast kernel in it.

The product's rows are the result's pixels, and its depth is a window's taps and channels. The
windows are never stored: the kernel reads them from an image whose channels are adjacent.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.dialects.kern import ALIGNMENT
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.tensor import Shape, Tensor
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.products import contract
from pipeline.symbolic import Expr


def convolution(*args: Any) -> torch.Tensor:
    return aten.convolution.default(*args)


@rule(convolution)
def _convolution(g: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    *steps, transposed, _, groups = settings
    stride, padding, dilation = (list(s) * (x.ndim - 2) if len(s) == 1 else s for s in steps)
    batch, outputs, *pixels = g.out.shape
    channels, taps, rank = int(x.shape[1]) // groups, weight.shape[2:], x.ndim - 2
    # The product's dimensions: the group, the batch, the pixels, the outputs, the taps, the depth.
    group, item, *at = position(2 * rank + 4)
    pixel, output, tap, channel = at[:rank], at[rank], at[rank + 1 : -1], at[-1]
    width = _width(channels, x.dtype) if groups == 1 and not transposed else channels
    shape: Shape = [groups, batch, *pixels, 1, *taps, width]
    reach = zip(pixel, tap, stride, padding, dilation)
    if transposed:
        # A tap meets a pixel only where the stride divides their distance.
        apart = [(p + before - t * d, s) for p, t, s, before, d in reach]
        index = [item, *(n // s for n, s in apart), group * channels + channel]
        between = sum(n % s for n, s in apart)
        windows = _channels_last(x).unsqueeze(-1).pad(shape, _within(shape, *index, between), 0)
        weight = weight.reshape([groups, channels, outputs // groups, *taps])
        weight = weight.permute([0, 2, *range(3, rank + 3), 1])
        weight = g.stored(weight.reshape([outputs, *taps, channels]))
    elif width == channels:
        index = [item, *(p * s + t * d - before for p, t, s, before, d in reach)]
        index = _within(shape, *index, group * channels + channel)
        image, weight = _channels_last(x), _channels_last(weight)
        windows = image.pad(shape, index, 0) if any(padding) else image.view(shape, index)
    else:
        # The channels must be copied to be aligned, and that copy takes the padding as well.
        index = [item, *(p * s + t * d for p, t, s, _, d in reach), channel]
        windows = _framed(x, padding, width).view(shape, _within(shape, *index))
        weight = _framed(weight, [0] * rank, width)
    shape = [groups, *[1] * (rank + 1), outputs // groups, *taps, width]
    index = _within(shape, group * (outputs // groups) + output, *tap, channel)
    y = contract(windows, weight.view(shape, index), range(rank + 3, len(shape)), True)
    y = y.reshape([groups, batch, *pixels, outputs // groups])
    y = y.permute([1, 0, rank + 2, *range(2, rank + 2)]).reshape(g.out.shape)
    if bias is None:
        return y
    return y.to(x.dtype).widen() + bias.reshape([outputs, *[1] * rank]).widen()


def _width(channels: int, dtype: torch.dtype) -> int:
    """With the zeros that let a pixel be loaded in wide words."""
    lanes = ALIGNMENT // dtype.itemsize
    lanes = gcd(lanes, 1 << (channels - 1).bit_length())
    return channels + -channels % lanes


def _within(shape: Shape, *index: Any) -> list[Expr]:
    """An index that names no dimension of size 1."""
    zeros = {str(at): symbolic.expr(0) for at, n in zip(position(len(shape)), shape) if n == 1}
    return [symbolic.expr(entry).substitute(zeros) for entry in index]


def _channels_last(x: Tensor) -> Tensor:
    """Read from memory, so that no tap computes it again, and with its channels adjacent there."""
    order = [0, *range(2, x.ndim), 1]
    if isinstance(x, Placed) and (x.layout.strides[1] == 1 or x.shape[1] == 1):
        return x.strided(x.layout).permute(order)
    return x.g.stored(x.permute(order))


def _framed(x: Tensor, padding: Sequence[int], width: int) -> Tensor:
    """A copy with its channels last, and with zeros around its pixels and after its channels."""
    item, *pixel, channel = position(x.ndim)
    sizes = (size + 2 * each for size, each in zip(x.shape[2:], padding))
    index = [item, channel, *(at - each for at, each in zip(pixel, padding))]
    return x.g.stored(x.pad([x.shape[0], *sizes, width], index, 0))
