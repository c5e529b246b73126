"""Running sums, products and extremes."""

from functools import partial
from typing import Any

import torch

from pipeline import symbolic
from pipeline.analysis.positions import Positions
from pipeline.dialects.graph import position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Layout
from pipeline.frontend.building.positions import coordinate, replaced
from pipeline.frontend.building.tensor import COMBINES, Tensor
from pipeline.frontend.fx.registry import aten, rule

ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
CHUNK = 4096  # elements for each program of a split scan
FEWEST_CHUNKS = 8  # below this, two more launches cost more than they save
MOST_UNROLLED = 4  # elements of a scan that pointwise ops combine
COLUMNS = 16  # neighbouring rows that one program scans at once, along an outer dimension


def running(kind: str, x: Tensor, dim: int, out: Layout | None = None) -> Tensor:
    """The running "sum" or "prod" of `x`, which has an accumulator type. It may come as `out`."""
    g = x.g
    if x.ndim:
        dim = x.dim(dim)
        if x.dtype.is_floating_point and 1 < (x.shape[dim].constant or 0) <= MOST_UNROLLED:
            return _unrolled(kind, x, dim)
        length = max(g.bounds.hint(x.shape[dim]), 1)
        together = min(max(g.bounds.hint(symbolic.product(x.shape[dim + 1 :])), 1), COLUMNS)
        programs = g.bounds.hint(x.numel) // (length * together)
        chunk = CHUNK >> (together - 1).bit_length()
        is_long = programs < ENOUGH_PROGRAMS and length >= FEWEST_CHUNKS * chunk
        if is_long and not (kind == "sum" and _is_count(x)):
            return _in_chunks(kind, x, dim, chunk, out)
    return g.scan(kind, [x], dim)[0]


def _unrolled(kind: str, x: Tensor, dim: int) -> Tensor:
    """Each element combines those up to it by itself, so that threads may lie along any axis."""
    at = coordinate(x.g, x.shape, position(x.ndim)[dim])
    result = total = x.narrow(dim, 0, 1)
    for number in range(1, int(x.shape[dim])):
        total = total.apply(COMBINES[kind], x.narrow(dim, number, 1))
        result = (at < number).where(result, total)
    return result


def _is_count(x: Tensor) -> bool:
    """Whether `x` is one integer everywhere, so that `fold-positions` replaces its running sum."""
    if x.dtype.is_floating_point:
        return False
    term = Positions(x.value.owner.parent, x.g.symbols.known).expr(x.value)
    return term is not None and term.constant is not None


def _in_chunks(kind: str, x: Tensor, dim: int, chunk: int, out: Layout | None) -> Tensor:
    """Scans each chunk of a row by itself, starting from what the chunks before it come to."""
    g, at, neutral = x.g, position(x.ndim + 1), -0.0 if kind == "sum" else 1
    count = symbolic.ceildiv(x.shape[dim], chunk)
    index = [*at[:dim], at[dim] * chunk + at[dim + 1], *at[dim + 2 :]]
    chunks = x.pad(replaced(x.shape, dim, count, chunk), index, neutral)
    totals = chunks.reduce(kind, dim + 1)
    previous = totals.pad(totals.shape, replaced(at, dim, at[dim] - 1), neutral)
    start = g.apply(COMBINES[kind], running(kind, previous, dim), chunks)
    is_first = coordinate(g, chunks.shape, at[dim + 1]) < 1
    (result,) = g.scan(kind, [is_first.where(start, chunks)], dim + 1)
    if out is None or count * chunk == x.shape[dim]:
        return result.view(x.shape, replaced(at[:-1], dim, at[dim] // chunk, at[dim] % chunk))
    # A view that ends inside a chunk could not share the kernel of the scan.
    placed, is_inside = g.allocate(out), coordinate(g, chunks.shape, index[dim]) < x.shape[dim]
    g.scatter(placed, result, index, mask=is_inside)
    return placed


@rule(aten.cumsum.default)
def cumsum(g: Builder, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = x.to(g.out.dtype).accumulator()
    # Eager begins with the first element, and not with 0, where it has one element or CUDA one row.
    is_bare = x.ndim == 0 or (g.out.device.type == "cuda" and x.numel == x.shape[dim])
    return running("sum", x if is_bare else x.from_zero(), dim, g.out)


@rule(aten.cumprod.default)
def cumprod(g: Builder, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return running("prod", x.to(g.out.dtype).accumulator(), dim, g.out)


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(g: Builder, x: Tensor, dim: int) -> Tensor:
    return g.scan("logaddexp", [x.widen()], dim)[0]


def _running_extreme(kind: str, g: Builder, x: Tensor, dim: int) -> list[Tensor]:
    if x.ndim == 0:
        return [x, g.tensor(0, torch.int64)]
    where = g.iota(x.shape, position(x.ndim)[dim])
    if g.bounds.less(x.shape[dim], 2**31):
        where = where.to(torch.int32)
    return g.scan(kind, [x.accumulator(), where], dim)


rule(aten.cummax.default)(partial(_running_extreme, "argmax"))
rule(aten.cummin.default)(partial(_running_extreme, "argmin"))
