"""What generated host code does to tensors, off its fast path."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from pipeline.errors import PipelineError
from pipeline.torch_private import PLAIN_TYPES, layout_check, reinterpret_tensor, strided_as

Tensor = torch.Tensor
Sizes = tuple[int, ...]

DTYPES = {
    "i1": torch.bool,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "complex<f16>": torch.complex32,
    "complex<f32>": torch.complex64,
    "complex<f64>": torch.complex128,
}
_SEQUENCES = tuple, list


def is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and value.layout == torch.strided


def view_as_dtype(
    source: Tensor, shape: Sizes, strides: Sizes, offset: int, dtype: torch.dtype
) -> Tensor:
    """A `tracked_view` from `offset` elements of `dtype` after the start of `source`."""
    start, rest = divmod(int(source.storage_offset()) * source.element_size(), dtype.itemsize)
    if rest:
        raise PipelineError(f"cannot view a {source.dtype} tensor as {dtype}: it is misaligned")
    return storage_view(source, shape, strides, start + offset, dtype)


def storage_view(
    source: Tensor, shape: Sizes, strides: Sizes, offset: int, dtype: torch.dtype
) -> Tensor:
    """Like `view_as_dtype`, but `offset` counts from the start of the storage."""
    return strided_as(source, dtype, shape, strides, offset).detach()


def tracked_view(source: Tensor, shape: Sizes, strides: Sizes, offset: int) -> Tensor:
    """Like `reinterpret_tensor`, but autograd takes a write to either tensor for one to both."""
    return source.as_strided(shape, strides, source.storage_offset() + offset).detach()


def with_strides(tensor: Any, shape: Sizes, strides: Sizes, view: Any = reinterpret_tensor) -> Any:
    """The same values with the given strides; a copy, unless the same addresses hold them.

    Some ops return leftovers that are unlike what tracing said, for their backward op alone to
    read. Those are left as they are.
    """
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        return tensor
    if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, tensor.stride(), strides)):
        return view(tensor, shape, strides, 0)
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    copy_distinct(copy, tensor)
    return copy


def copy_distinct(target: Tensor, source: Tensor) -> None:
    """Like `copy_`, but `target` may be broadcast."""
    distinct = tuple(slice(None if stride else 1) for stride in target.stride())
    target[distinct].copy_(source.detach()[distinct])


def conform_result(
    result: Any, shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device, op: str
) -> Tensor:
    """Brings a call's result, whose memory a kernel will read, to the layout assumed of it."""
    if not _matches(result, shape, dtype, device):
        raise PipelineError(
            f"{op} returned {describe(result)}, but tracing expected {_text(shape, dtype, device)}:"
            " check the op's fake implementation"
        )
    return with_strides(result.resolve_conj().resolve_neg(), shape, strides)


def conform_input(
    value: Any,
    shape: Sizes,
    strides: Sizes,
    dtype: torch.dtype,
    device: torch.device,
    name: str,
    pinned: str | None = None,
) -> Tensor:
    """Brings an input that no guard has checked to the layout assumed of it.

    `pinned` is the reason, if there is one, why a copy cannot stand for it.
    """
    if not _matches(value, shape, dtype, device):
        raise ValueError(f"{name} must be {_text(shape, dtype, device)}, not {describe(value)}")
    laid_out = with_strides(value.resolve_conj().resolve_neg(), shape, strides, tracked_view)
    if pinned and value.numel() and laid_out.data_ptr() != value.data_ptr():
        raise ValueError(
            f"{name} must have the strides {strides}, not {value.stride()}, since {pinned}: "
            "pass a tensor in those strides, or export with an example like this one"
        )
    if _may_overlap(shape, strides) and not torch.allclose(laid_out, value, 0, 0, equal_nan=True):
        raise ValueError(
            f"{name} was traced with the strides {strides}, under which elements share memory, "
            f"but has the strides {value.stride()}: trace with a contiguous example"
        )
    return laid_out


class FirstSeen:
    """Spares later calls the checks that the first call's inputs passed, if theirs are alike."""

    def __init__(self) -> None:
        self.is_like: Callable[..., bool] = self._never

    def note(self, *tensors: Tensor) -> None:
        if self.is_like is self._never:
            self.is_like = layout_check(tensors)

    @staticmethod
    def _never(*_: Any) -> bool:
        return False


def require_tensor(value: Any, rank: int, name: str) -> None:
    if not is_plain(value):
        raise TypeError(f"{name} must be a plain, dense tensor, not {describe(value)}")
    if value.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, but is {describe(value)}")


def write_back(original: Tensor, laid_out: Tensor) -> None:
    """Gives a mutated input the updates that went to its copy."""
    if original.data_ptr() != laid_out.data_ptr():
        original.detach().copy_(laid_out)


def redirect_views(original: Tensor, laid_out: Tensor, outputs: list[Any]) -> None:
    """Replaces the outputs that view an input's copy with the same views of the input."""
    if original.data_ptr() == laid_out.data_ptr():
        return
    dims = zip(laid_out.shape, laid_out.stride(), original.stride())
    steps = sorted(((old, new) for size, old, new in dims if size > 1 and old), reverse=True)

    def moved(distance: int) -> int:
        total = 0
        for old, new in steps:
            count, distance = divmod(distance, old)
            total += count * new
        return total

    for at, view in enumerate(outputs):
        is_dense = isinstance(view, Tensor) and view.layout == torch.strided
        if view is laid_out:
            outputs[at] = original
        elif is_dense and view.numel() and view.untyped_storage() is laid_out.untyped_storage():
            offset = int(original.storage_offset()) + moved(view.storage_offset())
            found = original.detach().as_strided(view.shape, [*map(moved, view.stride())], offset)
            outputs[at] = found.conj() if view.is_conj() else found


def byte_range(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    length = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + length)


def picker(numbers: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return itemgetter(*numbers) if len(numbers) > 1 else lambda items: [items[n] for n in numbers]


def leaves(result: Any) -> list[Any]:
    if not isinstance(result, _SEQUENCES):
        return [result]
    found: list[Any] = []
    for item in result:
        found += leaves(item) if isinstance(item, _SEQUENCES) else (item,)
    return found


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a value of type {type(value).__name__}"
    if not is_plain(value):
        return f"a {type(value).__name__} of layout {value.layout}"
    return _text(tuple(value.shape), value.dtype, value.device)


def _text(shape: Sizes, dtype: torch.dtype, device: torch.device) -> str:
    return f"a {str(dtype).removeprefix('torch.')} tensor of shape {shape} on {device}"


def _matches(value: Any, shape: Sizes, dtype: torch.dtype, device: torch.device) -> bool:
    if not isinstance(value, Tensor):
        return False
    return (value.shape, value.dtype, value.device) == (shape, dtype, device)


def _may_overlap(shape: Sizes, strides: Sizes) -> bool:
    extent = 0
    for stride, size in sorted(zip(strides, shape)):
        if size > 1 and stride <= extent:
            return True
        extent += (size - 1) * stride
    return False


def bytes_of(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
