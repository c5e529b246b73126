"""Reads through index tensors. An index out of range is an error, as in eager."""

from typing import Any

import torch

from pipeline.dialects.graph import position
from pipeline.frontend.building import positions
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.positions import Indices, by_indices
from pipeline.frontend.building.tensor import Operand, Tensor
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.scans import running

LONGEST_SEQUENCE = 2**40  # beyond any device's memory; it bounds a search of unknown length


@rule(aten.gather.default)
def gather(g: Builder, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return positions.by_element(x.shape, dim, index).of(x).reshape(index.shape)


@rule(aten.embedding)
def embedding(g: Builder, weight: Tensor, index: Tensor, *for_backward: Any) -> Tensor:
    return by_indices(weight.shape, [index], "check").of(weight)


@rule(aten.index_select.default)
def index_select(g: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return positions.by_slice(x.shape, dim, index).of(x).reshape(g.out.shape)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(g: Builder, x: Tensor, indices: Indices) -> Tensor:
    return by_indices(x.shape, indices).of(x)


@rule(aten._unsafe_masked_index)
def masked_index(g: Builder, x: Tensor, mask: Tensor, indices: Indices, fill: Operand) -> Tensor:
    if x.numel == 0:
        return g.tensor(fill, x.dtype)
    return mask.to(torch.bool).where(by_indices(x.shape, wrapped(x, indices), "clamp").of(x), fill)


def wrapped(x: Tensor, indices: Indices) -> list[Tensor | None]:
    """`indices` into `x`, with the negative ones counted from the end."""
    return [i if i is None else (i < 0).where(i + size, i) for i, size in zip(indices, x.shape)]


@rule(aten.take)
def take(g: Builder, x: Tensor, index: Tensor) -> Tensor:
    return positions.by_flat_index(x.shape, index).of(x)


def _search_type(sequence: Tensor, values: Operand) -> torch.dtype:
    def example(x: Operand) -> Any:
        if isinstance(x, Tensor):
            return torch.empty([1] * x.ndim, dtype=x.dtype, device="meta")
        return x if isinstance(x, float) else 1

    return torch.result_type(example(sequence), example(values))


@rule(aten.searchsorted)
def searchsorted(
    g: Builder,
    sequence: Tensor,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if sorter is not None:
        g.require((sorter >= 0) & (sorter < sequence.shape[-1]), "a sorter's index out of range")
    wanted = g.tensor(values, _search_type(sequence, values)).expand(g.out.shape)
    return bisect(sequence, wanted, right or side == "right", sorter)


def bisect(sequence: Tensor, values: Tensor, right: bool, sorter: Tensor | None = None) -> Tensor:
    """It makes the probes that eager does, which matters where the sequence holds a NaN."""
    g, dtype, shape, length = values.g, values.dtype, values.shape, sequence.shape[-1]
    values = values.widen()
    index = [*position(sequence.ndim - 1), positions.FIRST_INDEX]
    low, high = g.tensor(0, torch.int64), g.tensor(length, torch.int64)
    for _ in range(int(min(g.bounds.interval(length)[1], LONGEST_SEQUENCE)).bit_length()):
        middle = (low + high) >> 1
        at = middle if sorter is None else sorter.gather(shape, index, [(middle, length)], "clamp")
        probe = sequence.gather(shape, index, [(at, length)], "clamp").to(dtype).widen()
        before = probe > values if right else probe >= values
        before |= low >= high
        low, high = before.where(low, middle + 1), before.where(middle, high)
    return low


@rule(aten.repeat_interleave.Tensor)
def repeat_interleave(g: Builder, repeats: Tensor, output_size: Any = None) -> Tensor:
    """The number of the run that each position falls in."""
    ends = running("sum", repeats.to(torch.int64), 0)
    is_last = g.iota(repeats.shape, position(1)[0]).eq(repeats.shape[0] - 1)
    valid = (repeats >= 0) & (~is_last | ends.eq(g.out.shape[0]))
    g.require(valid, "repeats that are negative or do not add up to output_size")
    run = bisect(ends, g.iota(g.out.shape, position(1)[0]), right=True)
    return run.minimum(repeats.shape[0] - 1)


@rule(aten.bucketize)
def bucketize(g: Builder, values: Operand, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(g, boundaries, values, **options)
