"""Decides for each product and convolution whether a library runs it, or a kernel of ours.

The library's own kernel is usually the faster. Ours wins by what it never stores: an operand that
it computes in registers, and a result that it passes straight to an activation or a reduction.
Each node keeps the reason in `meta["why"]`, for `explain`.
"""

from math import prod
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.nodes import (
    HALVES,
    calls_of,
    fake_of,
    fakes_in,
    hint_of,
    is_plain,
)
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.product_costs import CONVOLUTIONS, bytes_of, predicted_us
from pipeline.frontend.rules import convolutions
from pipeline.frontend.rules.pooling import MOST_UNROLLED_TAPS
from pipeline.frontend.rules.products import GENERATED
from pipeline.targets.target import Target

_MARGIN = 1.05  # by which ours must be predicted to win
_LEAST_BYTES = 2 << 20
_COLOURS = 3
_GENERAL = "it is neither pointwise nor depthwise"


def choose_products(graph: Graph, device: torch.device, target: Target, wish: str) -> None:
    """`wish` is the option "products"."""
    for node in calls_of(graph, *GENERATED):
        if wish != "library" and (kind := _slow_in_cudnn(node, device)):
            node.target = convolutions.convolution
            node.meta["why"] = f"cuDNN has no fast kernel for {kind}"
            continue
        if reason := obstacle(node, device):
            generates, why = False, reason
        elif wish != "auto":
            generates, why = wish == "generate", f'the option "products" is "{wish}"'
        elif node.target is aten._weight_int4pack_mm.default:
            generates, why = False, "the library's kernel converts its weights in registers too"
        elif node.target in CONVOLUTIONS and _is_strided_product(node):
            generates, why = False, "the library gathers its pixels faster"
        elif sum(map(bytes_of, [node, *node.all_input_nodes])) < _LEAST_BYTES:
            generates, why = False, "it is too small for the cost model to judge"
        else:
            ours, theirs = predicted_us(node, device, target)
            generates = _MARGIN * ours < theirs
            why = f"with its neighbours it should take {ours:.0f} µs, or {theirs:.0f} in a library"
        unfused = node.meta.get("unfused")
        node.meta["why"] = f"{why}; its attention is not fused, since {unfused}" if unfused else why
        node.target = GENERATED[node.target] if generates else node.target


def _slow_in_cudnn(node: Any, device: torch.device) -> str | None:
    """The kind of a convolution that is faster as one product over its windows."""
    if node.target is not aten.convolution.default or obstacle(node, device) != _GENERAL:
        return None
    weight, (transposed, _, groups) = fake_of(node.args[1]), node.args[6:]
    width, outputs = weight.size(1), weight.size(0) // groups
    if weight.dtype not in HALVES or transposed or outputs % 8:
        return None
    if groups > 1:
        return "groups of this width" if width % 8 == 0 and width.bit_count() > 1 else None
    is_stem = weight.ndim == 4 and width == _COLOURS
    return "an image of three channels" if is_stem and bytes_of(node) >= _LEAST_BYTES else None


def _is_strided_product(node: Any) -> bool:
    *_, stride, _, _, _, _, groups = node.args[: 9 + (node.target is CONVOLUTIONS[1])]
    return groups == 1 and max(stride) > 1


def obstacle(node: Any, device: torch.device) -> str | None:
    """Why no kernel can stand in. Where eager refuses a call, it must be eager that runs it."""
    fakes = [x for x in fakes_in([node, *node.all_input_nodes]) if isinstance(x, torch.Tensor)]
    if not all(is_plain(x) and x.device == device for x in fakes):
        return "it has a tensor that kernels cannot reach"
    if not all(hint_of(size) for x in fakes for size in x.shape):
        return "one of its sizes is 0, or depends on data"
    dtypes = {x.dtype for x in fakes}
    if node.target is aten._int_mm.default:
        a, b = map(fake_of, node.args)
        is_taken = proved(a.size(0) > 16) and all(proved(n % 8 == 0) for n in b.shape)
        is_int8 = a.dtype == b.dtype == torch.int8
        return None if is_int8 and (is_taken or a.is_cpu) else "eager may refuse its operands"
    if node.target is aten._scaled_mm.default:
        return _scaling_obstacle(node)
    if node.target is aten._weight_int4pack_mm.default:
        return _packing_obstacle(node)
    if len(dtypes) > 1 or not dtypes <= {*HALVES, torch.float32}:
        return "only float16, bfloat16 and float32 are generated"
    if type(alpha := node.kwargs.get("alpha", 1)) not in (int, float) or not alpha:
        return "its alpha is 0 or symbolic"
    if type(node.kwargs.get("beta", 1)) not in (int, float):
        return "its beta is symbolic"
    return _convolution_obstacle(node) if node.target in CONVOLUTIONS else None


def _scaling_obstacle(node: Any) -> str | None:
    a, b, scale_a, scale_b = map(fake_of, node.args[:4])
    shapes = (scale_a, (a.size(0), 1)), (scale_b, (1, b.size(1)))
    by_rows = all(
        proved(x.numel() == 1) or str(x.size()[:]) == str(torch.Size(s)) for x, s in shapes
    )
    is_float8 = {a.dtype, b.dtype} <= {torch.float8_e4m3fn, torch.float8_e5m2}
    is_wide = fake_of(node).itemsize > 1 and scale_a.dtype == scale_b.dtype == torch.float32
    is_taken = is_float8 and torch.float8_e4m3fn in (a.dtype, b.dtype)
    return (
        None if by_rows and is_taken and is_wide else "its scales or its dtypes are not generated"
    )


def _packing_obstacle(node: Any) -> str | None:
    (x, packed, scales), group = map(fake_of, node.all_input_nodes[:3]), node.args[2]
    sizes = x.size(1), group, *packed.shape, *scales.shape
    is_taken = all(type(size) is int for size in sizes) and group in (32, 64, 128, 256)
    is_taken = is_taken and x.dtype == scales.dtype == torch.bfloat16 and packed.size(2) == 32
    is_taken = is_taken and packed.size(1) * packed.size(3) * 32 == x.size(1)
    is_taken = is_taken and scales.shape == (x.size(1) / group, packed.size(0) * 8, 2)
    return None if is_taken else "eager may refuse its operands"


def _convolution_obstacle(node: Any) -> str | None:
    is_backward = node.target is aten.convolution_backward.default
    x, weight, _, stride, padding, dilation, transposed, _, groups = node.args[is_backward:][:9]
    x, weight = fake_of(x), fake_of(weight)
    if not all(type(n) is int for n in (*weight.shape, *stride, *padding, *dilation, groups)):
        return "its weight or its settings are symbolic"
    taps = prod(weight.shape[2:])
    is_pointwise = groups == taps == 1 and not any(padding)
    is_depthwise = 1 < groups == weight.size(0) and weight.size(1) == 1
    if transposed or x.ndim != weight.ndim or not (is_pointwise or is_depthwise):
        return _GENERAL
    is_large = taps > MOST_UNROLLED_TAPS
    return f"its window has over {MOST_UNROLLED_TAPS} elements" if is_large else None
