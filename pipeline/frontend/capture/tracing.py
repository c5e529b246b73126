"""Amendments to how PyTorch traces, where it hides an op or an alias, or skips a check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from pipeline import torch_private
from pipeline.frontend.building.in_place import VIEW_SCATTERS
from pipeline.frontend.capture import masked_writes
from pipeline.frontend.capture.fake_strides import with_eagers_strides
from pipeline.frontend.capture.functionalization import as_in_eager
from pipeline.frontend.fx import strides
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rules.upsampling import MODES
from pipeline.torch_private import tracing


@contextmanager
def amended_tracing() -> Iterator[None]:
    """The context in which AOTAutograd and export trace."""
    with tracing.python_kernels(_python_kernels()), as_in_eager(), with_eagers_strides():
        yield


@cache
def _python_kernels() -> dict[Any, dict[str, Callable[..., Any] | None]]:
    above_autograd = ("Autograd", "CompositeImplicitAutograd")
    kernels: dict[Any, dict[str, Callable[..., Any] | None]] = {
        aten.dropout.default: dict.fromkeys(above_autograd, _dropout),
        aten.one_hot.default: dict.fromkeys(above_autograd, _one_hot),
    }
    for op in (aten.index_put.default, aten.index_put_.default):
        kernels[op] = {"Autograd": partial(masked_writes.index_put, op)}
    # Upsampling stays one op. PyTorch would trace it as gathers, and its gradient as atomics.
    for name in MODES:
        packet = getattr(aten, name)
        kernels[packet.vec] = dict.fromkeys(above_autograd, partial(_upsample, packet.default))
        kernels[packet.default] = {**dict.fromkeys(above_autograd), "Meta": _upsampled}
        kernels[getattr(aten, f"{name}_backward").default] = {"Meta": _upsampling_gradient}
    return kernels


def _dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Where nothing is dropped, eager gives `x` itself. Tracing's copy would miss later writes."""
    torch_private.check(0 <= p <= 1, lambda: f"dropout's probability must be from 0 to 1, not {p}")
    return aten.native_dropout(x, p, train)[0] if train and p != 0 else x


def _cast_number(x: Any, dtype: Any = None, **_: Any) -> Any:
    """`vmap` casts a number, where that meets a tensor whose only dimension is the batch."""
    return NotImplemented if isinstance(x, torch.Tensor) else aten.scalar_tensor(x, dtype=dtype)


def _one_hot(labels: torch.Tensor, classes: int = -1) -> torch.Tensor:
    """As eager does it. Tracing's comparison with `arange` would take any label."""
    if guard_or_false(classes == -1):
        classes = labels.max().item() + 1  # type: ignore[assignment]
    torch_private.check(labels.dtype == torch.int64, lambda: "one_hot takes labels of type int64")
    torch_private.check(classes > 0, lambda: "one_hot needs at least one class")
    return labels.new_zeros([*labels.shape, classes]).scatter(-1, labels.unsqueeze(-1), 1)


def _upsample(op: Any, x: torch.Tensor, size: Any, *settings: Any) -> torch.Tensor:
    *align_corners, factors = settings
    size = tracing.upsample_compute_output_size(x.shape, size, factors)
    result = op(x, size, *align_corners, *(factors or ()))
    return result.contiguous(memory_format=tracing.suggest_memory_format(x))


def _upsampled(x: torch.Tensor, size: Sequence[int], *_: Any) -> torch.Tensor:
    return _shaped_like(x, [*x.shape[:2], *size])


def _upsampling_gradient(grad: torch.Tensor, size: Any, shape: Any, *_: Any) -> torch.Tensor:
    return _shaped_like(grad, shape)


def _shaped_like(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    order = tracing.suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)


def _view_scatter(op: Any, base: torch.Tensor, source: torch.Tensor, *view: Any) -> Any:
    _require_equal(source.shape, VIEW_SCATTERS[op](base, *view).shape)
    if any(statically_known_true(n == 0) for n in base.shape):
        return NotImplemented  # its clone would keep a stride of 0
    # Eager gives each element of the result its own address; tracing would keep a stride of 0.
    spread = [n for n, step in zip(base.shape, base.stride()) if statically_known_true(step == 0)]
    if not all(statically_known_true(n <= 1) for n in spread):
        return op(base.clone(), source, *view)
    return NotImplemented


def _pad_image(op: Any, x: torch.Tensor, amounts: Any) -> Any:
    return _in_cpu_format(tracing.suggest_memory_format(x), op, x, amounts)


def _roll(x: torch.Tensor, shifts: Any, dims: Sequence[int] = ()) -> Any:
    """The CPU's kernel is a `cat` for each dimension, which has the format of its two pieces."""
    if x.device.type != "cpu" or x.ndim < 4 or not dims or _is_plainly_contiguous(x):
        return NotImplemented
    joined = x
    with disable_proxy_modes_tracing(), tracing.without_guards(x):
        for shift, dim in zip(shifts, dims):
            size = x.shape[dim]
            start = -shift % size if guard_or_false(size > 0) else 0
            joined = torch.cat(joined.split([start, size - start], dim)[::-1], dim)
        order = tracing.suggest_memory_format(joined)
    return _in_cpu_format(order, aten.roll, x, shifts, dims)


def _in_cpu_format(order: torch.memory_format, op: Any, x: torch.Tensor, *args: Any) -> Any:
    """Unlike the CUDA kernels, and unlike tracing, the CPU's keep an image channels-last."""
    if x.device.type != "cpu" or order == torch.contiguous_format or _is_plainly_contiguous(x):
        return NotImplemented
    return op(x.clone(memory_format=torch.contiguous_format), *args).clone(memory_format=order)


def _is_plainly_contiguous(x: torch.Tensor) -> bool:
    return strides.are_equal(x.stride(), strides.contiguous(x.shape))


def _guard_index_put(base: torch.Tensor, indices: Any, values: torch.Tensor, *_: Any) -> Any:
    """Eager checks these sizes and tracing does not. Checking also gives equal sizes one symbol."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    masks = [(dim, index) for dim, index in given if index.dtype in (torch.bool, torch.uint8)]
    if not masks:
        _require_broadcast(values.shape, aten.index(base, indices).shape)
    elif len(given) == 1:
        ((dim, mask),) = masks
        _require_equal(mask.shape, base.shape[dim : dim + mask.ndim])
        _require_broadcast(values.shape, base.shape[dim + mask.ndim :])
        leading = values.shape[: max(values.ndim - 1 - (base.ndim - dim - mask.ndim), 0)]
        _require_broadcast(leading, [*[1] * len(leading), *base.shape[:dim]])
    return NotImplemented


def _guard_slices(base: torch.Tensor, dim: int, index: Any, source: Any, *_: Any, **__: Any) -> Any:
    wanted = list(base.shape or [1])
    wanted[dim] = index.numel()
    _require_equal(source.shape or [1], wanted)
    return NotImplemented


def _guard_select(x: torch.Tensor, dim: int, index: int) -> Any:
    """Eager checks the index, and so does tracing for `x[index]`, but not for this op."""
    size = x.shape[dim]
    if guard_or_false(index >= size) or guard_or_false(index < -size):
        raise IndexError(f"index {index} is out of range for a dimension of size {size}")
    return NotImplemented


def _guard_extreme(x: torch.Tensor, dim: int | None = None, *_: Any, **__: Any) -> Any:
    """Tracing checks this for `amax`, but not for `max` or `min`."""
    if guard_or_false((x.numel() if dim is None or not x.ndim else x.shape[dim]) == 0):
        error = RuntimeError if dim is None else IndexError
        raise error("max and min need an element, but the reduced dimensions have none")
    return NotImplemented


def _guard_put(base: Any, index: torch.Tensor, source: torch.Tensor, *_: Any) -> Any:
    _require_equal([source.numel()], [index.numel()])
    return NotImplemented


def _guard_nll_loss2d(x: torch.Tensor, target: torch.Tensor, *_: Any) -> Any:
    _require_equal(target.shape, [x.shape[0], *x.shape[2:]])
    return NotImplemented


def _require_broadcast(found: Sequence[int], wanted: Sequence[int]) -> None:
    pairs = [pair for pair in zip(found[::-1], wanted[::-1]) if not guard_or_false(pair[0] == 1)]
    _require_equal([size for size, _ in pairs[::-1]], [size for _, size in pairs[::-1]])


def _require_equal(found: Sequence[int], wanted: Sequence[int]) -> None:
    for a, b in [(len(found), len(wanted)), *zip(found, wanted)]:
        torch_private.check(a == b, lambda: f"an operand needs sizes {[*wanted]}, not {[*found]}")


_INDEX_PUTS = (aten.index_put, aten._unsafe_index_put, aten._index_put_impl)
_SLICE_WRITES = (aten.index_add, aten.index_copy, aten.index_reduce)
_REFLECTIONS = (aten.reflection_pad2d, aten.reflection_pad3d)
_IMAGE_PADS = (*_REFLECTIONS, aten.replication_pad2d, aten.replication_pad3d)
_EXTREMES = (aten.max.default, aten.max.dim, aten.min.default, aten.min.dim)
# Decompositions that step aside, for the op's rule, unless they have something to amend.
AMENDED: dict[Any, Callable[..., Any]] = {
    aten.put.default: _guard_put,
    aten.select.int: _guard_select,
    aten.roll.default: _roll,
    aten.dropout.default: _dropout,
    aten.one_hot.default: _one_hot,
    aten._to_copy.default: _cast_number,
    aten.nll_loss2d_forward.default: _guard_nll_loss2d,
    **dict.fromkeys(_EXTREMES, _guard_extreme),
    **{op.default: _guard_index_put for op in _INDEX_PUTS},
    **{op.default: _guard_slices for op in _SLICE_WRITES},
    **{getattr(aten, n).vec: partial(_upsample, getattr(aten, n).default) for n in MODES},
    **{op: partial(_view_scatter, op) for op in VIEW_SCATTERS},
    **{op.default: partial(_pad_image, op) for op in _IMAGE_PADS},
}
