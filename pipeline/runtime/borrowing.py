"""Keeps the values of the inputs and outputs that a backward graph reads and eager's does not.

The caller may overwrite such a *borrowed* tensor, but seldom does, so it is not copied beforehand.
Autograd refuses the backward pass after a write that it sees. Before one that it would miss, the
borrowed tensors on that memory are copied.
"""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from pipeline.runtime import recording, tensors
from pipeline.runtime.graph import Entry
from pipeline.targets import triton_private
from pipeline.torch_private import hidden_writes

# Attributes of a storage. The second has the borrowed tensors on it, and their graphs' streams.
_IS_EXPOSED, _LOANS = "_pipeline_is_exposed", "_pipeline_loans"
_live: set[weakref.ref[Tensor]] = set()  # the borrowed tensors on all storages


def around(entry: Entry, borrowed: Sequence[int]) -> Entry:
    """For a forward graph, whose results at these positions are saved."""

    def run(arguments: list[Any]) -> list[Any]:
        results = list(entry(arguments))
        for at in borrowed:
            results[at] = _borrow(results[at])
        return results

    return run


def _borrow(x: Tensor) -> Tensor:
    notes = vars(storage := x.untyped_storage())
    is_exposed = _IS_EXPOSED in notes or recording.is_foreign(storage)
    if is_exposed or hidden_writes.hooks_keep_saved_tensors():
        return _copy(x)
    own = x.detach()  # which can move, and still shares the version of `x`
    _live.add(reference := weakref.ref(own, _live.discard))
    others = (loan for loan in notes.get(_LOANS, ()) if loan[0]() is not None)
    notes[_LOANS] = [*others, (reference, hidden_writes.stream_now(x))]
    return own


def _expose(storage: torch.UntypedStorage) -> None:
    vars(storage)[_IS_EXPOSED] = True
    _recall(storage)


def _recall(storage: torch.UntypedStorage) -> None:
    for reference, stream in vars(storage).pop(_LOANS, ()):
        _live.discard(reference)
        if (own := reference()) is not None and storage.nbytes():
            _move_to_copy(own, stream)


@torch.compiler.disable
def _move_to_copy(own: Tensor, stream_ids: tuple[int, int, int] | None) -> None:
    """On the stream of its backward pass, for which the coming write then waits."""
    stream = torch.Stream(*stream_ids) if stream_ids else None
    with stream or nullcontext():
        hidden_writes.move(own, _copy)
    if stream:
        torch.accelerator.current_stream(own.device).wait_stream(stream)


def _copy(x: Tensor) -> Tensor:
    """In the same strides, even if elements share memory in those."""
    span = x.as_strided([len(tensors.byte_range(x)) // x.itemsize], [1])
    return span.clone().as_strided(x.shape, x.stride())


hidden_writes.watch(_expose, _recall, _live, triton_private.KERNEL_CLASSES)
