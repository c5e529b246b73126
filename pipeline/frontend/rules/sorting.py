"""Sort and top-k, for programs that have no library to call: a stable merge sort.

A row begins as runs of one element, and each round merges several neighbouring runs. An element's
place in the merged run is the number of elements that precede it, which a binary search counts in
each of those runs. Top-k keeps only the first k of every run.
"""

from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Layout
from pipeline.frontend.building.positions import FIRST_INDEX, by_element, coordinate
from pipeline.frontend.building.tensor import Shape, Tensor
from pipeline.frontend.fx.registry import rule
from pipeline.symbolic import Expr, ExprLike

LONGEST_ROW = 2**30  # so that positions, and the probes past a row's end, fit 32 bits
_FIRST_RUNS = 256  # that the first round merges, which compares each element with all of them
_LATER_RUNS = 32


def ordered(x: Any, count: Any, dim: int, descending: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `count` elements of a stable sort, or all of them, and their indices."""
    values, indices = x.sort(dim=dim, descending=descending, stable=True)
    if count is None or not x.ndim:
        return values, indices
    return values.narrow(dim, 0, count).clone(), indices.narrow(dim, 0, count).clone()


@rule(ordered)
def _ordered(g: Builder, x: Tensor, count: Any, dim: int, descending: bool) -> list[Tensor]:
    if not x.ndim or x.shape[dim] == 1:
        return [x, g.tensor(0, torch.int64)]
    dim = x.dim(dim)
    length, order = x.shape[dim], [*range(dim), *range(dim + 1, x.ndim), dim]
    g.require_on_host(LONGEST_ROW - length, f"a sort takes rows of at most {LONGEST_ROW} elements")
    longest = int(min(g.bounds.interval(length)[1], LONGEST_ROW))
    count = symbolic.expr(length if count is None else count)
    g.require_on_host(length - count, "top-k selects more elements than its row has")
    keys = (~_keys(x) if descending else _keys(x)).permute(order)
    indices = coordinate(g, keys.shape, position(x.ndim)[-1]).to(torch.int32)
    wanted, span = int(min(g.bounds.interval(count)[1], longest)), 1
    while span < longest:
        runs = min(_LATER_RUNS if span > 1 else _FIRST_RUNS, -(-longest // span))
        run, span = min(span, wanted), span * runs
        kept = min(span, wanted)
        left = length // span * kept + symbolic.minimum(length % span, kept)
        left = length if kept >= min(span, longest) else g.bounds.simplify(left)
        places, is_kept = _places(keys, run, runs, kept)
        indices = _moved(indices, places, is_kept, left)
        keys = _moved(keys, places, is_kept, left) if span < longest else keys
    indices = indices.narrow(-1, 0, count).permute([order.index(d) for d in range(x.ndim)])
    picked = by_element(x.shape, dim, indices)
    return [x.gather(picked.shape, picked.index, picked.indices, "clamp"), indices]


def _keys(x: Tensor) -> Tensor:
    """Signed integers in the order of `x`. The zeros are equal, and so are all NaNs, at the top."""
    if x.dtype == torch.uint64:
        return x.bitcast(torch.int64) ^ -(2**63)
    x = x.accumulator()
    if not x.dtype.is_floating_point:
        return x
    integer = torch.int64 if x.dtype == torch.float64 else torch.int32
    size = abs(x).bitcast(integer)
    return x.ne(x).where(torch.iinfo(integer).max, (x.bitcast(integer) < 0).where(-size, size))


def _places(keys: Tensor, run: int, runs: int, kept: int) -> tuple[Tensor, Tensor]:
    """Where each key goes if so many `runs` merge, and whether it is among the first `kept`."""
    g, length, (*rows, own, other) = keys.g, keys.shape[-1], position(keys.ndim + 1)
    shape: Shape = [*keys.shape, runs]
    start = (own // (run * runs) * runs + other) * run

    def integers(index: ExprLike) -> Tensor:
        return coordinate(g, shape, index).to(torch.int32)

    def precedes(key: Tensor, at: Tensor) -> Tensor:
        mine = keys.unsqueeze(-1)
        return (at < length) & (at < integers(own)).where(key <= mine, key < mine)

    first = integers(start)
    if run == 1:
        before = precedes(keys.pad(shape, [*rows, start], 0), first).to(torch.int32)
    else:
        # Both outcomes of a probe leave as many candidates, so every search takes the same steps.
        before, candidates = g.tensor(0, torch.int32), run + 1
        while step := candidates // 2:
            at = first + before + (step - 1)
            key = keys.gather(shape, [*rows, FIRST_INDEX], [(at, length)], "clamp")
            before, candidates = precedes(key, at).where(before + step, before), candidates - step
    (rank,) = g.reduce("sum", [before.expand(shape)], [keys.ndim])
    return (rank + integers(own // (run * runs) * kept)).squeeze(-1), (rank < kept).squeeze(-1)


def _moved(x: Tensor, places: Tensor, is_kept: Tensor, length: Expr) -> Tensor:
    g, shape = x.g, (*places.shape[:-1], length)
    moved = g.allocate(Layout(shape, symbolic.dense_strides(shape), x.dtype, g.first_out.device))
    index = [*position(len(shape))[:-1], FIRST_INDEX]
    g.scatter(moved, x.expand(places.shape), index, [(places, length)], "set", "clamp", is_kept)
    return moved
