"""Aligns the rows of matrix products to 16 bytes, without which cuBLAS takes a far slower kernel.

Operands are padded with zeros, and the result is cut back. Where that result would then have to be
copied to memory, `runtime.products` computes it in place instead.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import emit, insert, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, hint_of, is_fused, is_plain
from pipeline.frontend.fx.registry import aten
from pipeline.runtime.products import ALIGNMENT, wide_mm

# The model, in units of the time that memory takes to move a byte.
_FLOPS_PER_BYTE = 240  # of an aligned product in a 16-bit type
_SLOWDOWN = 2.5  # of a misaligned one
_LAUNCH_BYTES = 20_000_000
_WIDE_LAUNCHES = 5  # what `wide_mm` is charged for its edges and its Python
_LEAST_WIDE = 4096  # columns, below which the edges of `wide_mm` cost more than a copy


def align_products(graph: Graph) -> None:
    padded: dict[tuple[Node, tuple[int, ...]], Node] = {}
    for node in calls_of(graph, aten.mm.default, aten.addmm.default):
        if not _uses_tensor_cores(node):
            continue
        rows, depth, columns = _paddings(node)
        if columns and not rows and not depth and _is_wide(node):
            if _pays(node, copied=0, launches=_WIDE_LAUNCHES):
                replace(node, insert(node, wide_mm, node.args, fake_of(node)))
        elif (rows or depth or columns) and _padding_pays(node, rows, depth, columns):
            _pad(node, rows, depth, columns, padded)


def _uses_tensor_cores(node: Node) -> bool:
    fake = fake_of(node)
    if not is_plain(fake) or node.kwargs or not all(hint_of(x) for x in _sizes(node)):
        return False
    if node.target is aten.addmm.default and fake_of(node.args[0]).ndim != 1:
        return False
    in_tf32 = fake.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return fake.dtype in HALVES or in_tf32


def _sizes(node: Node) -> tuple[Any, Any, Any]:
    a, b = map(fake_of, node.args[-2:])
    return a.size(0), a.size(1), b.size(1)


def _by_rows(fake: torch.Tensor) -> bool:
    return not proved(fake.stride(0) == 1)


def _paddings(node: Node) -> tuple[int, ...]:
    """Only a size matters along which an operand's or the result's elements are adjacent."""
    a, b = map(fake_of, node.args[-2:])
    matters = not _by_rows(a), _by_rows(a) or not _by_rows(b), True
    if node.target is aten.addmm.default and not proved(fake_of(node.args[0]).size(0) == b.size(1)):
        return 0, 0, 0
    return tuple(
        -size % (ALIGNMENT // a.itemsize) if counts and isinstance(size, int) else 0
        for size, counts in zip(_sizes(node), matters)
    )


def _is_wide(node: Node) -> bool:
    a, b = map(fake_of, node.args[-2:])
    is_linear = node.target is aten.mm.default and _by_rows(a) and not _by_rows(b)
    return is_linear and b.size(1) >= _LEAST_WIDE and not is_fused(node)


def _padding_pays(node: Node, rows: int, depth: int, columns: int) -> bool:
    m, k, n = map(hint_of, _sizes(node))
    copies = [m * k * bool(rows or depth), k * n * bool(depth or columns)]
    copies.append(m * n * (bool(rows or columns) and not is_fused(node)))
    return _pays(node, sum(copies), sum(map(bool, copies)))


def _pays(node: Node, copied: int, launches: int) -> bool:
    m, k, n = map(hint_of, _sizes(node))
    itemsize = fake_of(node).itemsize
    aligned = 2 * m * k * n * (itemsize / 2) / _FLOPS_PER_BYTE
    return (_SLOWDOWN - 1) * aligned > 2 * copied * itemsize + launches * _LAUNCH_BYTES


def _pad(node: Any, rows: int, depth: int, columns: int, padded: dict[Any, Node]) -> None:
    def extended(x: Any, *ends: int) -> Node:
        """A transpose stays one, so a gradient that two products read is padded once."""
        if not any(ends):
            return x
        if x.target is aten.t.default and len(ends) == 2:
            return emit(node, aten.t.default, extended(x.args[0], *ends[::-1]))
        if len(ends) == 2 and not _by_rows(fake_of(x)) and _by_rows(fake_of(x).t()):
            flipped = padding(emit(node, aten.t.default, x), ends[::-1])
            return emit(node, aten.t.default, flipped)
        return padding(x, ends)

    def padding(x: Node, ends: tuple[int, ...]) -> Node:
        if (x, ends) not in padded:
            amounts = [amount for end in ends[::-1] for amount in (0, end)]
            padded[x, ends] = emit(node, aten.constant_pad_nd.default, x, amounts)
        return padded[x, ends]

    *bias, a, b = node.args
    operands = [extended(x, columns) for x in bias]
    operands += [extended(a, rows, depth), extended(b, depth, columns)]
    if not rows and not columns:
        node.args = tuple(operands)
        return
    result = emit(node, node.target, *operands)
    for dim, extra in enumerate((rows, columns)):
        result = emit(node, aten.slice.Tensor, result, dim, 0, -extra) if extra else result
    replace(node, insert(node, aten.clone.default, (result,), fake_of(node)))
