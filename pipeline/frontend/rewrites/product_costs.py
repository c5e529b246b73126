"""Predicts a product's time in a library and in a kernel of ours, with the ops around it."""

from math import gcd, prod
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipeline import cost
from pipeline.dialects.kern import ALIGNMENT
from pipeline.frontend.fx.nodes import (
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
from pipeline.frontend.rewrites.epilogues import activation_of
from pipeline.frontend.rules.products import takes_tf32
from pipeline.targets.target import Target

CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_LONGEST_CHAIN = 24  # of ops before or after a product
_MOVES = (aten._to_copy, aten.cat, aten.stack, aten.bitwise_right_shift, aten.__rshift__)
_AFTER = (*_MOVES, aten._native_batch_norm_legit_no_training, aten.hardswish, aten.hardtanh)
_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin, aten.argmax, aten.argmin, aten.max)
_MATRICES = (aten.mm.default, aten.addmm.default)


class _Spared(NamedTuple):
    """What a kernel of ours would not do."""

    bytes: int = 0  # that another kernel would write and ours read, or the reverse
    instead: int = 0  # the bytes that ours moves in their place
    is_apart: bool = True  # the library would need a kernel for it
    beside: int = 0  # the bytes of other matrices that its ops read


def predicted_us(node: Node, device: torch.device, target: Target) -> tuple[float, float]:
    """Ours and the library's, each with the kernels before and after that ours would take in."""
    operands, product = _operands(node), _product(node, device)
    spared = []
    if len(operands) == 2:
        # A program computes its tile of an operand anew, which is cheap only for a narrow product.
        others = zip(operands, (product.columns, product.rows))
        spared += [_before(x, node) for x, n in others if n <= cost.LONGEST_HELD_AXIS // 2]
        spared += [_after(node, product), _Spared(node.meta.get("chained", 0), 0, False)]
    moved = sum(map(bytes_of, [node, *operands]))
    kernels = (cost.Work(s.bytes + s.instead + s.beside) for s in spared if s.bytes and s.is_apart)
    theirs = cost.library_us(product, moved, target) + sum(
        cost.kernel_us(k, target) for k in kernels
    )
    moved += sum(s.instead - s.bytes for s in spared)
    late = sum(s.beside for s in spared)
    return cost.product_us(product, max(moved, 0), target, late), theirs


def bytes_of(node: Node) -> int:
    """A dimension that is broadcast takes none."""
    fakes = filter(is_plain, fakes_in(node))
    return sum(
        x.itemsize * prod(hint_of(n) for n, step in zip(x.shape, x.stride()) if hint_of(step))
        for x in fakes
    )


def _operands(node: Node) -> list[Any]:
    has_bias_first = packet_of(node) in (aten.addmm, aten.baddbmm)
    return list(node.args[has_bias_first:][: 3 if node.target is CONVOLUTIONS[1] else 2])


def _product(node: Node, device: torch.device) -> cost.Product:
    operands = _operands(node)
    a, b = map(fake_of, operands[-2:])
    left, right = (list(map(hint_of, x.shape)) for x in (a, b))
    if is_convolution := node.target in CONVOLUTIONS:
        image = fake_of(operands[0] if len(operands) > 2 else node)
        columns, depth = right[0], prod(right[1:])
        rows, batch = hint_of(image.numel()) // columns, len(operands) - 1
    else:
        (rows, depth), columns, batch = left[-2:], right[-1], prod(left[:-2])
    is_exact = a.dtype == torch.float32 and not takes_tf32(device, is_convolution)
    tensors = [a] if is_convolution else [a, b, fake_of(node)]
    steps = (
        hint_of(step) for x in tensors for n, step in zip(x.shape, x.stride()) if hint_of(n) > 1
    )
    alignment = gcd(ALIGNMENT, *(step * a.itemsize for step in steps if step > 1))
    is_window = is_convolution and right[1] == 1 and depth > 1
    kind = "window" if is_window else "exact" if is_exact else "cores"
    return cost.Product(batch, rows, depth, columns, a.itemsize, alignment, kind)


def _is_among(node: Node, others: tuple[Any, ...]) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_pointwise or packet_of(node) in others) and rule_for(node.target) is not None


def _before(operand: Node, product: Node) -> _Spared:
    """For an operand that pointwise ops make from something smaller, and nothing else reads."""
    inside, sources, pending = {product}, set[Node](), {operand}
    while pending and len(inside) < _LONGEST_CHAIN:
        pending.remove(node := max(pending))
        if (is_view(node) or _is_among(node, _MOVES)) and inside.issuperset(node.users):
            inside.add(node)
            pending.update(node.all_input_nodes)
        else:
            sources.add(node)
    size, instead = bytes_of(operand), sum(map(bytes_of, sources))
    return _Spared(size, instead) if not pending and instead < size else _Spared()


def _base(node: Any) -> Node:
    return _base(node.args[0]) if is_view(node) or node.target is getitem else node


def _after(product: Node, sizes: cost.Product) -> _Spared:
    """For a result that pointwise ops turn into one that must be in memory, or a reduction.

    If only a narrow product reads that one, it is told that it can be `chained` to this.
    """
    inside, pending, size = {product}, set(readers(product)), bytes_of(product)
    is_shallow, is_apart = sizes.depth <= cost.LONGEST_HELD_AXIS, not activation_of(product)
    others: set[Node] = set()
    while pending and len(inside) < _LONGEST_CHAIN:
        pending.remove(node := min(pending))
        inside.add(node)
        others.update(x for x in node.all_input_nodes if _base(x) not in inside)
        beside = sum(n for n in map(bytes_of, others) if 2 * n >= size)
        if packet_of(node) in _REDUCTIONS and not pending:
            is_held = is_shallow or sizes.columns <= cost.LONGEST_HELD_ROW
            return _Spared(size, bytes_of(node), True, beside) if is_held else _Spared()
        if not _is_among(node, _AFTER):
            break
        if not pending and not is_fused(node):
            following, *more = readers(node) or [node]
            if any(packet_of(x) in _REDUCTIONS for x in (following, *more)):
                break  # a kernel reads all of it in any case, and could do these ops too
            if following.target in _MATRICES and not more:
                columns = hint_of(fake_of(following).size(1))
                if max(sizes.depth, columns) <= cost.LONGEST_HELD_ROW:
                    following.meta["chained"] = bytes_of(node)
                    return _Spared(size, 0, is_apart, beside)
            return _Spared(size, bytes_of(node), is_apart, beside)
        pending.update(readers(node))
    return _Spared()
