"""Padding. PyTorch spells the circular kind with slices and copies, which have their own rules."""

from collections.abc import Sequence
from functools import partial

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.positions import coordinate, replaced
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.view_scatters import sliced
from pipeline.symbolic import Expr, ExprLike


def _margins(x: Tensor, padding: Sequence[ExprLike]) -> list[tuple[int, Expr, Expr]]:
    """Each padded dimension, with the widths before and after it. A negative width crops."""
    widths = [symbolic.expr(width) for width in padding]
    margins = zip(reversed(range(x.ndim)), widths[::2], widths[1::2])
    return [(dim, before, after) for dim, before, after in margins if before != 0 or after != 0]


def _moved(x: Tensor, dim: int, size: Expr, index: Expr) -> Tensor:
    """`x` at `index` along `dim`, and 0 where that is outside it."""
    return x.pad(replaced(x.shape, dim, size), replaced(position(x.ndim), dim, index), 0)


@rule(aten.constant_pad_nd)
def constant_pad(g: Builder, x: Tensor, padding: Sequence[ExprLike], value: Operand = 0) -> Tensor:
    at = position(x.ndim)
    for dim, before, _ in _margins(x, padding):
        at[dim] -= before
    if all(g.bounds.less(width, 1) for width in padding):
        return x.view(g.out.shape, at)
    if not x.follows_scan() or not all(map(g.bounds.nonnegative, map(symbolic.expr, padding))):
        return x.pad(g.out.shape, at, value)
    inside = result = g.allocate(g.out)  # so that the scan's kernel writes into its place
    for dim, before, after in _margins(x, padding):
        for start, width in ((symbolic.expr(0), before), (before + x.shape[dim], after)):
            if width != 0:
                g.write(sliced(inside, dim, start, width), value)
        inside = sliced(inside, dim, before, x.shape[dim])
    g.write(inside, x)
    return result


@rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(g: Builder, x: Tensor, padding: Sequence[ExprLike]) -> Tensor:
    at = position(x.ndim)
    for dim, before, _ in _margins(x, padding):
        inner, last = at[dim] - before, x.shape[dim] - 1
        at[dim] = symbolic.minimum(symbolic.maximum(inner, -inner), 2 * last - inner)
    return x.view(g.out.shape, at)


@rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(g: Builder, x: Tensor, padding: Sequence[ExprLike]) -> Tensor:
    at = position(x.ndim)
    for dim, before, _ in _margins(x, padding):
        at[dim] = symbolic.minimum(symbolic.maximum(at[dim] - before, 0), x.shape[dim] - 1)
    return x.view(g.out.shape, at)


def _pad_backward(
    reflects: bool, g: Builder, grad: Tensor, x: Tensor, padding: Sequence[ExprLike]
) -> Tensor:
    """Each element gets its own gradient, and those of its copies in the margins."""
    grad = grad.widen()
    for dim, before, after in _margins(x, padding):
        at, size = position(x.ndim)[dim], x.shape[dim]
        total = _moved(grad, dim, size, at + before)
        for width, start, edge in ((before, 0, 0), (after, before + size, size - 1)):
            if g.bounds.less(width, 1):
                continue
            if reflects:
                mirrored = _moved(grad, dim, size, 2 * edge - at + before)
                total += coordinate(g, x.shape, at).eq(edge).where(0, mirrored)
            else:
                margin = _moved(grad, dim, symbolic.maximum(width, 0), at + start).sum(dim)
                total += coordinate(g, x.shape, at).eq(edge).where(margin, 0)
        grad = total
    return grad


for _rank in (1, 2, 3):
    rule(getattr(aten, f"reflection_pad{_rank}d_backward"))(partial(_pad_backward, True))
    rule(getattr(aten, f"replication_pad{_rank}d_backward"))(partial(_pad_backward, False))
