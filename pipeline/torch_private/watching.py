"""Tells whether anything may have written to a storage, by PyTorch's flag for copy-on-write.

A lazy clone sets the flag. Once the clone is dropped there is nothing to copy, so the next request
for a writable address only clears it, and the memory stays where it is. Version counters would miss
writes through `.data`, by fused optimizers, by batch norm, and to inference tensors.
"""

from contextlib import suppress

import torch

is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark(tensor: torch.Tensor) -> None:
    """Leaves alone what others can write to unseen: the memory of NumPy, a file or a process."""
    if tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # which says that the allocator does not own it
            torch._lazy_clone(tensor)


def unwatched(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that leaves the mark alone. It does not keep the memory allocated."""
    bindings, size = torch._C, tensor.untyped_storage().nbytes()
    address = bindings._data_address(tensor)  # type: ignore[attr-defined]
    storage = bindings._construct_storage_from_data_pointer(address, tensor.device, size)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(storage, *place)
