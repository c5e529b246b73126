"""Which bytes of our own allocations have been written. Any other storage counts as written."""

import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from pipeline.runtime.interpreter.numbers import Array

# Filling a larger allocation would commit memory that a kernel may barely touch.
_MOST_POISONED_BYTES = 1 << 26


@dataclass
class Written:
    """A flag for each byte of a storage: 0xFF once written."""

    flags: Array
    stored_bytes: int = 0  # since the flags were last scanned


_tracked: weakref.WeakKeyDictionary[torch.UntypedStorage, Written] = weakref.WeakKeyDictionary()


def bytes_of(storage: torch.UntypedStorage) -> Array:
    """A storage's memory. `Tensor.numpy` would forbid resizing the storage for good."""
    size = storage.nbytes()
    if size == 0:
        return np.empty(0, np.uint8)
    layout = {"data": (storage.data_ptr(), False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def lookup(storage: torch.UntypedStorage) -> Written | None:
    """The record of a storage that may still hold unwritten bytes."""
    record = _tracked.get(storage)
    if record is None:
        return None
    complete = False
    if record.stored_bytes >= record.flags.size:
        complete, record.stored_bytes = bool(record.flags.all()), 0
    if complete or record.flags.size != storage.nbytes():
        del _tracked[storage]
        return None
    return record


def mark_unwritten(tensor: torch.Tensor) -> None:
    """Declares the tensor's storage a fresh allocation: a kernel may read only what is written.

    Its bytes become 0xFF (NaN, or -1), so that stale results cannot stand in for missing stores.
    """
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    if size:
        _tracked[storage] = Written(np.zeros(size, np.uint8))
    if size <= _MOST_POISONED_BYTES:
        bytes_of(storage).fill(0xFF)


def mark_written(tensor: torch.Tensor) -> None:
    """Declares that something other than a kernel wrote the tensor's elements."""
    storage = tensor.untyped_storage()
    record = lookup(storage)
    if record is None or tensor.numel() == 0:
        return
    size = tensor.element_size()
    if tensor.is_contiguous() and tensor.numel() * size == storage.nbytes():
        del _tracked[storage]
        return
    start = record.flags[int(tensor.storage_offset()) * size :]
    strides = (*(stride * size for stride in tensor.stride()), 1)
    np.lib.stride_tricks.as_strided(start, (*tensor.shape, size), strides)[...] = 0xFF
    record.stored_bytes += tensor.numel() * size
