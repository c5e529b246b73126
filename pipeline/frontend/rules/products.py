"""Matrix products, and the convolutions that are products or windows.

These ops are library calls, so they have no rule. Each has a twin in `GENERATED` that does, and
`rewrites/products.py` puts the twin in its place where a kernel of ours would be faster.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import joint_shape, position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.positions import coordinate
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx.registry import Rule, aten, rule
from pipeline.frontend.rules.pooling import Axis, Windows

GENERATED: dict[Any, Callable[..., Any]] = {}


def _twin_of(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops:

            def twin(*args: Any, op: Any = op, **kwargs: Any) -> Any:
                return op(*args, **kwargs)

            twin.__name__ = op.overloadpacket.__name__
            twin.__qualname__ = f"generated_{twin.__name__}"  # a cached graph imports it so
            GENERATED[op] = globals()[twin.__qualname__] = twin
            rule(twin)(function)
        return function

    return register


def takes_tf32(device: torch.device | None, is_convolution: bool) -> bool:
    """Whether eager's own float32 kernel would."""
    settings: Any = torch.backends.cudnn if is_convolution else torch.backends.cuda
    precision = (settings.conv if is_convolution else settings.matmul).fp32_precision
    return device is not None and device.type == "cuda" and precision == "tf32"


def contract(
    a: Tensor, b: Tensor, dims: Sequence[int], is_convolution: bool = False, op: str = "contract"
) -> Tensor:
    """The sum of `a * b` over `dims`, which both have, in float32 or int32. They keep size 1."""
    g, dims = a.g, [dim for dim in dims if a.shape[dim] != 1]
    # Sizes that are equal by a guard may be spelt differently.
    b = b.expand([m if 1 not in (m, n) else n for m, n in zip(a.shape, b.shape)])
    shape = joint_shape(a.shape, b.shape)
    if not dims or 0 in shape or shape in (a.shape, b.shape):
        return (a.accumulator() * b.accumulator()).sum(dims)  # tensor cores need rows and columns
    in_tf32 = a.dtype == torch.float32 and takes_tf32(g.device, is_convolution)
    dtype = torch.float32 if a.dtype.is_floating_point else torch.int32
    kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
    return g.op(op, [a, b], kept, dtype, dims=dims, precision="tf32" if in_tf32 else "ieee")


@_twin_of(aten.mm.default, aten.bmm.default, aten._int_mm.default)
def mm(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return contract(a.unsqueeze(-1), b.unsqueeze(-3), [a.ndim - 1]).squeeze(-2)


@_twin_of(aten.addmm.default, aten.baddbmm.default)
def addmm(
    g: Builder, bias: Tensor, a: Tensor, b: Tensor, beta: Operand = 1, alpha: Operand = 1
) -> Tensor:
    """The sum is rounded once. A `beta` of 0 hides the bias, even where that is NaN."""
    product = mm(g, a, b) if alpha == 1 else mm(g, a, b) * alpha
    return product if beta == 0 else product + (bias.widen() if beta == 1 else bias.widen() * beta)


@_twin_of(aten._scaled_mm.default)
def scaled_mm(
    g: Builder,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *_: Any,
    **settings: Any,
) -> Tensor:
    """Every float8 is a float16, so the products are exact, on any GPU."""
    product = mm(g, a.to(torch.float16), b.to(torch.float16)) * scale_a * scale_b
    return product if bias is None else product + bias.widen()


@_twin_of(aten._weight_int4pack_mm.default)
def int4_mm(g: Builder, x: Tensor, packed: Tensor, group: int, scales: Tensor) -> Tensor:
    """As torchao packs weights: a word has two neighbours from each 8 of a run of 32."""
    shape, words = [x.shape[1], scales.shape[1]], packed.shape[3]
    k, n = position(2)
    word = packed.view(shape, [n // 8, k // (32 * words), n % 8 * 4 + k % 8 // 2, k // 32 % words])
    shift = coordinate(g, shape, k % 32 // 8 * 4 + k % 2 * 16).to(torch.int32)
    scale, zero = (scales.view(shape, [k // group, n, at]).widen() for at in (0, 1))
    return mm(g, x, ((((word >> shift) & 15) - 8).to(torch.float32) * scale + zero).to(x.dtype))


def _each(numbers: Sequence[int], rank: int) -> list[int]:
    return list(numbers) * rank if len(numbers) == 1 else list(numbers)


def _windows(g: Builder, shape: Any, weight: Tensor, *settings: Sequence[int]) -> Windows:
    """From the stride, the padding and the dilation of a convolution with a result of `shape`."""
    each = (_each(setting, weight.ndim - 2) for setting in settings)
    dims = zip(position(len(shape))[2:], weight.shape[2:], *each)
    return Windows(g, shape, [Axis(at * s - p, taps, d) for at, taps, s, p, d in dims])


def _pixels(windows: Windows, image: Tensor) -> Tensor:
    """What a pointwise convolution reads. It has no padding."""
    return image.view(windows.shape, [*position(2), *(axis.start for axis in windows.axes)])


def _weighted(windows: Windows, image: Tensor, weight: Tensor) -> Tensor:
    """The sum over each window. Where channels are adjacent, the weights are laid out so too."""
    g, (channels, _, *taps) = windows.g, weight.shape
    is_laid_out = isinstance(weight, Placed) and weight.layout.strides[0] == 1
    if g.first_out.strides[1] == 1 != image.shape[-1] and not is_laid_out:
        steps = symbolic.dense_strides([symbolic.expr(1), *taps, channels])
        weights = g.allocate(
            replace(g.first_out, shape=weight.shape, strides=(steps[-1], *steps[:-1]))
        )
        g.write(weights, weight)
        weight = weights
    total = g.tensor(-0.0, torch.float32)
    for tap in windows.taps():
        factor = weight.view([channels, *[1] * len(tap)], [position(1)[0], 0, *tap])
        total = g.apply("fma", windows.read(image, tap, 0).widen(), factor.widen(), total)
    return total


@_twin_of(aten.convolution.default)
def convolution(g: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A pointwise one, or a depthwise one that has a result for each channel."""
    windows = _windows(g, [*x.shape[:2], *g.out.shape[2:]], weight, *settings[:3])
    if settings[-1] == 1:
        y = contract(_pixels(windows, x).unsqueeze(1), weight.unsqueeze(0), [2], True).squeeze(2)
    else:
        y = _weighted(windows, x, weight)
    if bias is None:
        return y
    return y.to(x.dtype).widen() + bias.reshape([*bias.shape, *[1] * (x.ndim - 2)]).widen()


def _spaced(image: Tensor, stride: Sequence[int]) -> Tensor:
    """With its pixels a stride apart, and zeros between them."""
    steps, at = [1, 1, *_each(stride, image.ndim - 2)], position(image.ndim)
    shape = [size * step for size, step in zip(image.shape, steps)]
    between = sum(i % step for i, step in zip(at, steps))
    return image.unsqueeze(-1).pad(shape, [*(i // step for i, step in zip(at, steps)), between], 0)


@_twin_of(aten.convolution_backward.default)
def convolution_backward(
    g: Builder, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any
) -> list[Tensor | None]:
    (stride, padding, dilation, *_, groups, wanted), pixels = settings, [0, *range(2, x.ndim)]
    ahead = _windows(g, [*x.shape[:2], *grad.shape[2:]], weight, stride, padding, dilation)
    back = _windows(g, x.shape, weight, [1], *([-n for n in s] for s in (padding, dilation)))
    if groups == 1:
        for_x = contract(grad.unsqueeze(2), weight.unsqueeze(0), [1], True).squeeze(1)
        for_x = back.read(_spaced(for_x, stride), [0] * (x.ndim - 2), 0)
        read, summed = _pixels(ahead, x), [0, *range(3, x.ndim + 1)]
        for_weight = contract(grad.unsqueeze(2), read.unsqueeze(1), summed, True).squeeze(0)
    else:
        for_x = _weighted(back, _spaced(grad, stride), weight)
        sums = [(grad.widen() * ahead.read(x, tap, 0).widen()).sum(pixels) for tap in ahead.taps()]
        for_weight = g.cat([total.reshape([x.shape[1], 1]) for total in sums], 1)
    for_bias = grad.sum(pixels).reshape(grad.shape[1:2])
    gradients = for_x, for_weight.reshape(weight.shape), for_bias
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)]
