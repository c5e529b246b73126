"""Decides for each product and convolution whether a library runs it, or a kernel of ours.

The library's own kernel is usually the faster. Ours wins by what it never stores: an operand that
it computes in registers, and a result that it passes straight to an activation or a reduction.
Each node keeps the reason in `meta["why"]`, for `explain`.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline import cost
from pipeline.frontend.fx.nodes import (
    HALVES,
    calls_of,
    fake_of,
    fakes_in,
    hint_of,
    is_fused,
    is_plain,
    is_view,
    packet_of,
    readers,
)
from pipeline.frontend.fx.registry import aten, rule_for
from pipeline.frontend.rules.pooling import MOST_UNROLLED_TAPS
from pipeline.frontend.rules.products import GENERATED, takes_tf32
from pipeline.targets.target import Target

_MARGIN = 3  # by which ours must be predicted to win. It is wide, as the model is not fitted.
_LEAST_BYTES = 2 << 20
_LONGEST_CHAIN = 24  # of ops before or after a product
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_MOVES = (aten._to_copy, aten.cat, aten.stack, aten.bitwise_right_shift, aten.__rshift__)
_AFTER = (aten._to_copy, aten._native_batch_norm_legit_no_training, aten.hardswish, aten.hardtanh)
_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin, aten.argmax, aten.argmin, aten.max)


class _Spared(NamedTuple):
    """What a kernel of ours would not do."""

    bytes: int = 0  # that another kernel would write and ours read, or the reverse
    instead: int = 0  # the bytes that ours moves in their place


def choose_products(graph: Graph, device: torch.device, target: Target, wish: str) -> None:
    """`wish` is the option "products"."""
    for node in calls_of(graph, *GENERATED):
        if obstacle := _obstacle(node, device):
            generates, why = False, obstacle
        elif wish != "auto":
            generates, why = wish == "generate", f'the option "products" is "{wish}"'
        elif sum(map(_bytes, [node, *node.all_input_nodes])) < _LEAST_BYTES:
            generates, why = False, "it is too small for the cost model to judge"
        else:
            ours, theirs = _predicted_us(node, device, target)
            generates = _MARGIN * ours < theirs
            why = f"with its neighbours it should take {ours:.0f} µs, or {theirs:.0f} in a library"
        node.meta["why"] = why
        node.target = GENERATED[node.target] if generates else node.target


def _operands(node: Node) -> list[Any]:
    has_bias_first = packet_of(node) in (aten.addmm, aten.baddbmm)
    return list(node.args[has_bias_first:][: 3 if node.target is _CONVOLUTIONS[1] else 2])


def _obstacle(node: Any, device: torch.device) -> str | None:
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
    return _convolution_obstacle(node) if node.target in _CONVOLUTIONS else None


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
        return "it is neither pointwise nor depthwise"
    is_large = taps > MOST_UNROLLED_TAPS
    return f"its window has over {MOST_UNROLLED_TAPS} elements" if is_large else None


def _bytes(node: Node) -> int:
    """A dimension that is broadcast takes none."""
    fakes = filter(is_plain, fakes_in(node))
    return sum(
        x.itemsize * prod(hint_of(n) for n, step in zip(x.shape, x.stride()) if hint_of(step))
        for x in fakes
    )


def _is_among(node: Node, others: tuple[Any, ...]) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_pointwise or packet_of(node) in others) and rule_for(node.target) is not None


def _before(operand: Node, product: Node) -> _Spared:
    """For an operand that pointwise ops compute, and that nothing else reads."""
    inside, sources, pending = {product}, set[Node](), {operand}
    while pending and len(inside) < _LONGEST_CHAIN:
        pending.remove(node := max(pending))
        if (is_view(node) or _is_among(node, _MOVES)) and inside.issuperset(node.users):
            inside.add(node)
            pending.update(node.all_input_nodes)
        else:
            sources.add(node)
    if pending or all(map(is_view, inside - {product})):
        return _Spared()
    return _Spared(_bytes(operand), sum(map(_bytes, sources)))


def _after(product: Node, depth: int) -> _Spared:
    """For a result that pointwise ops turn into one that must be in memory, or a reduction."""
    inside, pending, size = {product}, set(readers(product)), _bytes(product)
    while pending and len(inside) < _LONGEST_CHAIN:
        pending.remove(node := min(pending))
        inside.add(node)
        if packet_of(node) in _REDUCTIONS and not pending and depth <= cost.LONGEST_HELD_AXIS:
            return _Spared(size, _bytes(node))
        if not _is_among(node, _AFTER):
            break
        if not pending and not is_fused(node):
            return _Spared(size, _bytes(node))
        pending.update(readers(node))
    return _Spared()


def _predicted_us(node: Node, device: torch.device, target: Target) -> tuple[float, float]:
    """Ours and the library's, each with the kernels before and after that ours would take in."""
    operands = _operands(node)
    a, b = map(fake_of, operands[-2:])
    sizes, moved = [list(map(hint_of, x.shape)) for x in (a, b)], _bytes(node)
    sizes[1][-1] = sizes[1][-1] if node.target in _CONVOLUTIONS else hint_of(fake_of(node).size(-1))
    if is_convolution := node.target in _CONVOLUTIONS:
        image = fake_of(operands[0] if len(operands) > 2 else node)
        columns, depth = sizes[1][0], prod(sizes[1][1:])
        rows, batch = hint_of(image.numel()) // columns, len(operands) - 1
    else:
        (rows, depth), columns, batch = sizes[0][-2:], sizes[1][-1], prod(sizes[0][:-2])
    is_exact = a.dtype == torch.float32 and not takes_tf32(device, is_convolution)
    is_aligned = all(size * a.itemsize % 16 == 0 for size in (depth, columns))
    is_window = is_convolution and sizes[1][1] == 1 and depth > 1
    product = cost.Product(batch, rows, depth, columns, a.itemsize, is_aligned)
    product = product._replace(on_tensor_cores=not is_exact and not is_window)
    # A program computes its tile of an operand anew, which is cheap only for a narrow product.
    narrow = [other <= cost.LONGEST_HELD_AXIS // 2 for other in (columns, rows)]
    spared = [_before(x, node) for x, once in zip(operands, narrow) if once and len(operands) == 2]
    spared += [_after(node, depth)] if len(operands) == 2 else []
    moved += sum(map(_bytes, operands))
    apart = sum(cost.kernel_us(cost.Work(s.bytes + s.instead), target) for s in spared if s.bytes)
    ours = cost.product_us(product, moved + sum(s.instead - s.bytes for s in spared), target)
    return ours, cost.library_us(product, moved, target) + apart
