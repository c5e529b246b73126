"""Tells whether anything may have written to a storage, by PyTorch's flag for copy-on-write.

A lazy clone sets the flag. Once the clone is dropped there is nothing to copy, so the next request
for a writable address only clears it, and the memory stays where it is. Version counters would miss
writes through `.data`, by fused optimizers, by batch norm, and to inference tensors.
"""

from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from pipeline.torch_private import pytree, written_arguments

_LIST_OPS = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")
is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark(tensor: torch.Tensor) -> None:
    """Leaves alone what others can write to unseen: the memory of NumPy, a file or a process."""
    if tensor.is_cuda:
        watch_list_ops()
    if tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # which says that the allocator does not own it
            torch._lazy_clone(tensor)


@cache
def watch_list_ops() -> Any:
    """CUDA's kernels for lists of tensors write through addresses that they took for reading."""
    key, library = torch._C.DispatchKey.BackendSelect, torch.library.Library("aten", "IMPL")

    def kernel(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        for tensor in pytree.tree_leaves(written_arguments(op, args, kwargs)):
            if torch._C._has_storage(tensor) and is_marked(tensor):
                tensor.data_ptr()
        return op.redispatch(keys.remove(key), *args, **kwargs)

    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith(_LIST_OPS) and packet.endswith("_"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(op, partial(kernel, op), key.name, with_keyset=True)
    return library


def unwatched(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that leaves the mark alone. It does not keep the memory allocated."""
    bindings, size = torch._C, tensor.untyped_storage().nbytes()
    address = bindings._data_address(tensor)  # type: ignore[attr-defined]
    storage = bindings._construct_storage_from_data_pointer(address, tensor.device, size)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(storage, *place)
