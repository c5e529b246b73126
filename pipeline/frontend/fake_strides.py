"""Gives each fake result the strides that eager would, where PyTorch's tracing gives others.

It widens 16-bit operands first, which fills in their strides of 0. It takes no account of an
index's strides, and runs some ops as decompositions that allocate in another way. Above all it is
careless of dimensions of size 1. Those address nothing, but `pad`, `cat`, pooling and their kin
guess a memory format from them, and lay out their own results by the guess.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from pipeline import torch_private
from pipeline.frontend import strides
from pipeline.frontend.registry import aten

_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_UNTAGGED_POINTWISE = {aten.floor_divide, aten.hardswish, aten.leaky_relu, aten._prelu_kernel}
# Ops whose first result eager allocates with `empty_like`, and ops that make it contiguous.
_LIKE_OPERAND = {
    *(aten.clone, aten._to_copy, aten.flip, aten.hardtanh, aten.native_dropout, aten.nan_to_num),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.binary_cross_entropy),
}
_CONTIGUOUS = {
    *(aten.masked_fill, aten.tril, aten.triu, aten.pow.Scalar, aten.normal, aten.mvlgamma),
    *(aten._log_softmax, aten.native_layer_norm, aten.grid_sampler_2d),
}
_BATCH_NORMS = {
    *(aten.native_batch_norm, aten._native_batch_norm_legit),
    *(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training),
    *(aten._batch_norm_with_update_functional, aten._batch_norm_no_update),
}
# Ops that keep a memory format on the CPU, and are contiguous on CUDA.
_IN_FORMAT_ON_CPU = {
    *(aten.native_group_norm, aten.max_unpool2d),
    *(aten.channel_shuffle, aten.pixel_unshuffle),
}


def with_eagers_strides() -> AbstractContextManager[None]:
    return torch_private.amending_fakes(_amended)


def decomposed(op: Any, decomposition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `decomposition` gives, but laid out as the result of `op` itself."""
    result = decomposition(*args, **kwargs)
    wanted = _other_strides(op, args, kwargs, result)
    if wanted is None:
        return result
    return aten.copy(result.new_empty_strided(result.shape, wanted), result)


def _amended(run: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    results = run(op, *args, **kwargs)
    result = results[0] if isinstance(results, tuple) and results else results
    wanted = _other_strides(op, args, kwargs, result)
    if wanted is None:
        return results
    if strides.agree(strides.layout(result), wanted):
        result = run(aten.as_strided.default, result, result.shape, wanted, result.storage_offset())
    else:
        result = run(aten.new_empty_strided.default, result, result.shape, wanted)
    return (result, *results[1:]) if isinstance(results, tuple) else result


def _other_strides(op: Any, args: Any, kwargs: Any, result: Any) -> Sequence[Any] | None:
    """Eager's strides for `result`, unless it has them or they are not known."""
    # Nothing sees the strides of a gradient on its way.
    if not _is_strided(result) or result.ndim < 2 or torch_private.is_in_backward():
        return None
    if getattr(op, "namespace", None) != "aten" or torch_private.is_mutating(op):
        return None
    operands = [*args[:1], *args[1]] if op is aten.index.Tensor else args
    tensors = [x for x in (result, *operands) if isinstance(x, torch.Tensor)]
    if not all(map(_is_strided, tensors)) or has_free_unbacked_symbols(tensors):
        return None
    if any(statically_known_true(size == 0) for size in result.shape):
        return None
    is_settled = op in _RESHAPES or all(map(strides.is_contiguous, tensors))
    if is_settled and not any(statically_known_true(size == 1) for size in result.shape):
        return None
    # Strides that address nothing are not worth a guard.
    with torch_private.without_guards(result) if is_settled else nullcontext():
        wanted = _in_eager(op, args, kwargs, result)
    if wanted is None or strides.are_equal(result.stride(), wanted):
        return None
    return None if is_settled and not strides.agree(strides.layout(result), wanted) else wanted


def _is_strided(x: Any) -> bool:
    return torch_private.is_plain_fake(x) and x.layout == torch.strided


def _in_eager(op: Any, args: Any, kwargs: Any, result: torch.Tensor) -> Sequence[Any] | None:
    packet = op.overloadpacket
    if op in _RESHAPES:
        return strides.of_reshape(strides.layout(args[0]), strides.layout(result))
    if packet in _CONTIGUOUS or op in _CONTIGUOUS:
        return strides.contiguous(result.shape)
    if packet in _LIKE_OPERAND:
        is_chosen = kwargs.get("memory_format") not in (None, torch.preserve_format)
        return None if is_chosen else strides.packed(strides.layout(args[0]))
    if op is aten.index.Tensor:
        return strides.of_index(args[0], args[1], result)
    if packet in _UNTAGGED_POINTWISE or torch.Tag.pointwise in op.tags:
        return strides.of_elementwise(packet, args, result)
    if packet in _BATCH_NORMS or packet in _IN_FORMAT_ON_CPU or packet is aten.log_sigmoid_forward:
        return _by_device(packet, args[0], result.shape)
    return None


def _by_device(packet: Any, x: torch.Tensor, shape: Sequence[Any]) -> Sequence[Any]:
    """For the ops whose kernels on CUDA and on the CPU allocate in different ways."""
    plain = strides.contiguous(shape)
    if packet in _IN_FORMAT_ON_CPU:
        return plain if x.is_cuda else _in_format_of(x, shape)
    if packet is aten.log_sigmoid_forward:
        return strides.packed(strides.layout(x)) if x.is_cuda else plain
    if x.is_cuda:
        return strides.packed(strides.layout(x))
    usual = [plain, strides.channels_last(shape)] if x.ndim in (4, 5) else [plain]
    matching = (steps for steps in usual if strides.agree(strides.layout(x), steps))
    return next(matching, None) or _in_format_of(x, shape)


def _in_format_of(x: torch.Tensor, shape: Sequence[Any]) -> Sequence[Any]:
    is_plain = torch_private.suggest_memory_format(x) == torch.contiguous_format
    return strides.contiguous(shape) if is_plain else strides.channels_last(shape)
