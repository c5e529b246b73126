"""Refuses a write that overlaps itself or its source, where eager does. Tracing checks neither.

It judges the call that is being traced, and adds no guard.
"""

from math import prod
from typing import Any, NamedTuple

import torch

from pipeline.frontend.fx.nodes import example_of
from pipeline.frontend.fx.registry import aten

# These also refuse a source that is the very target. Pointwise ops allow that.
_SCATTERS = {
    *(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_),
    *(aten.index_add_, aten.index_copy_, aten.index_reduce_),
}


class _Layout(NamedTuple):
    shape: list[Any]
    strides: list[Any]
    dense_bytes: range  # empty if it has gaps, since eager then does not look for an overlap


def refuse_overlaps(op: Any, target: torch.Tensor, operands: list[Any]) -> None:
    packet = op.overloadpacket
    is_pointwise = torch.Tag.pointwise in op.tags and packet is not aten.masked_fill_
    if not (is_pointwise or packet is aten.copy_ or packet in _SCATTERS):
        return
    if not (written := _example(target)) or (packet is aten.copy_ and operands[1] is target):
        return
    if any(size > 1 and not step for size, step in zip(written.shape, written.strides)):
        raise RuntimeError(
            f"{packet} cannot write to a tensor whose elements share memory: clone it first"
        )
    for x in (x for x in operands[1:] if isinstance(x, torch.Tensor)):
        is_alias = x.layout == torch.strided and x.untyped_storage() is target.untyped_storage()
        if not is_alias or not (read := _example(x)):
            continue
        ours, theirs = written.dense_bytes, read.dense_bytes
        is_same = (ours, written.strides) == (theirs, read.strides) and packet not in _SCATTERS
        if not is_same and max(ours.start, theirs.start) < min(ours.stop, theirs.stop):
            raise RuntimeError(
                f"{packet} would write to memory that it also reads as an operand: clone that first"
            )


def _example(x: torch.Tensor) -> _Layout | None:
    """None if it is empty, or depends on data."""
    if x.layout != torch.strided:
        return None
    numbers: list[Any] = list(map(example_of, (x.storage_offset(), *x.shape, *x.stride())))
    offset, shape, strides = numbers[0], numbers[1 : x.ndim + 1], numbers[x.ndim + 1 :]
    if None in numbers or 0 in shape:
        return None
    steps = sorted((step, size) for step, size in zip(strides, shape) if size > 1)
    is_dense = all(step == prod(n for _, n in steps[:at]) for at, (step, _) in enumerate(steps))
    end = offset + prod(shape) * is_dense
    return _Layout(shape, strides, range(offset * x.itemsize, end * x.itemsize))
