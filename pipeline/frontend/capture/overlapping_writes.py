"""Refuses a write that overlaps itself or its source, where eager does. Tracing checks neither.

With dynamic sizes, the graph is guarded against those at which eager would refuse. With sizes that
depend on data, it gets an assertion.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import (
    guard_or_false,
    guard_or_true,
    statically_known_true,
    sym_and,
    sym_or,
)

from pipeline.frontend.fx.nodes import hint_of
from pipeline.frontend.fx.registry import aten

# These also refuse a source that is the very target. Pointwise ops allow that.
_SCATTERS = {
    *(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_),
    *(aten.index_add_, aten.index_copy_, aten.index_reduce_),
}


def refuse_overlaps(op: Any, target: torch.Tensor, operands: list[Any]) -> None:
    packet = op.overloadpacket
    is_pointwise = torch.Tag.pointwise in op.tags and packet is not aten.masked_fill_
    if not (is_pointwise or packet is aten.copy_ or packet in _SCATTERS):
        return
    if target.layout != torch.strided or (packet is aten.copy_ and operands[1] is target):
        return
    pairs = zip(target.shape, target.stride())
    spread = [size > 1 for size, step in pairs if statically_known_true(step == 0)]
    if spread:
        _refuse_if(
            sym_and(target.numel() > 0, sym_or(*spread)),
            f"{packet} cannot write to a tensor whose elements share memory: clone it first",
        )
    for x in (x for x in operands[1:] if isinstance(x, torch.Tensor)):
        if x.layout == torch.strided and x.untyped_storage() is target.untyped_storage():
            problem = "would write to memory that it also reads as an operand: clone that first"
            _refuse_if(_clash(target, x, packet not in _SCATTERS), f"{packet} {problem}")


def _refuse_if(condition: Any, message: str) -> None:
    if guard_or_false(condition):
        raise RuntimeError(message)
    if guard_or_true(condition):
        aten._assert_scalar.default(torch.sym_not(condition), message)


def _clash(target: torch.Tensor, source: torch.Tensor, may_be_same: bool) -> Any:
    """Eager looks for an overlap only between tensors without gaps."""
    (start, end), (first, last) = _bytes(target), _bytes(source)
    needs = [start < last, first < end, start < end, first < last]
    if may_be_same and target.ndim == source.ndim:
        pairs = zip((start, end, *target.stride()), (first, last, *source.stride()))
        needs.append(sym_or(*(ours != theirs for ours, theirs in pairs)))
    return sym_and(*needs, *_without_gaps(target), *_without_gaps(source))


def _bytes(x: torch.Tensor) -> tuple[Any, Any]:
    return x.storage_offset() * x.itemsize, (x.storage_offset() + x.numel()) * x.itemsize


def _without_gaps(x: torch.Tensor) -> Iterator[Any]:
    elements = 1
    for step, size in sorted(zip(x.stride(), x.shape), key=lambda pair: hint_of(pair[0])):
        yield sym_or(size == 1, step == elements)
        elements = elements * size
