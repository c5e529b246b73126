"""Gives each fake result the strides that eager would, where PyTorch's tracing gives others.

Tracing widens 16-bit operands first, which fills in their strides of 0. It takes no account of an
index's strides, and runs some ops as decompositions that allocate in another way. Above all it is
careless of dimensions of size 1. Those address nothing, but `pad`, `cat`, pooling and their kin
guess a memory format from them, and lay out their own results by the guess.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline import torch_private
from pipeline.frontend.fx import strides
from pipeline.frontend.fx.nodes import example_of, is_aten, is_plain
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rules.upsampling import MODES
from pipeline.torch_private import tracing


def with_eagers_strides() -> AbstractContextManager[None]:
    return tracing.amending_fakes(partial(_amended, set()))


def decomposed(op: Any, decomposition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `decomposition` gives, but laid out as the result of `op` itself."""
    result = decomposition(*args, **kwargs)
    if not _case(op, args, kwargs, result) or not (wanted := _other_strides(op, args, result)):
        return result
    return aten.copy(result.new_empty_strided(result.shape, wanted), result)


def _amended(right: set[Hashable], run: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    """`right` has the cases that needed no change, since symbolic strides are slow to work out."""
    results = run(op, *args, **kwargs)
    result = results[0] if isinstance(results, tuple) and results else results
    if not (case := _case(op, args, kwargs, result)) or case in right:
        return results
    if not (wanted := _other_strides(op, args, result)):
        right.add(case)
        return results
    if strides.agree(strides.layout(result), wanted):
        result = run(aten.as_strided.default, result, result.shape, wanted, result.storage_offset())
    else:
        result = run(aten.new_empty_strided.default, result, result.shape, wanted)
    return (result, *results[1:]) if isinstance(results, tuple) else result


def _case(op: Any, args: Any, kwargs: Any, result: Any) -> Hashable:
    """All that decides eager's strides for the example's sizes. None if they are not known."""
    # Nothing sees the strides of a gradient on its way.
    if not is_plain(result) or result.ndim < 2 or torch_private.backward_pass_number() != -1:
        return None
    if not _way_of(op) or kwargs.get("memory_format") not in (None, torch.preserve_format):
        return None
    operands = [args[0], *args[1]] if op is aten.index.Tensor else args
    tensors = {at: x for at, x in enumerate(operands) if isinstance(x, torch.Tensor)}
    if any(x is result or not is_plain(x) for x in tensors.values()):
        return None
    case = [op, str(args[1:2]) if _way_of(op) in (_stacked, _as_fft) else None]  # their dimensions
    for at, x in [*tensors.items(), (None, result)]:
        numbers = tuple(map(example_of, (*x.shape, *x.stride())))
        if None in numbers or 0 in numbers[: x.ndim]:
            return None
        case.append((at, numbers, x.dtype, x.device))
    return tuple(case)


def _other_strides(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any] | None:
    """Eager's strides for `result`, unless it has them. Only a new order is worth guards."""
    in_eager: Any = _way_of(op)
    with tracing.without_guards(result):
        wanted = in_eager(op, args, result)
    steps = result.stride()
    differing = [d for d, step in enumerate(steps) if example_of(step) != example_of(wanted[d])]
    if any(example_of(result.shape[dim]) != 1 for dim in differing):
        return in_eager(op, args, result)
    units = [dim for dim in differing if statically_known_true(result.shape[dim] == 1)]
    return [wanted[d] if d in units else step for d, step in enumerate(steps)] if units else None


def _way_of(op: Any) -> Callable[..., Sequence[Any]] | None:
    if not is_aten(op) or torch_private.is_mutating(op):
        return None
    is_elementwise = torch.Tag.pointwise in op.tags and not op.is_view
    return _WAYS.get(op) or _WAYS.get(op.overloadpacket, _elementwise if is_elementwise else None)


# The ways in which eager lays out an op's first result


def _elementwise(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    return strides.of_elementwise(op.overloadpacket, args, result)


def _indexed(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    return strides.of_index(args[0], args[1], result)


def _reshaped(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    return strides.of_reshape(strides.layout(args[0]), strides.layout(result))


def _like_operand(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    return strides.packed(strides.layout(args[0]))


def _contiguous(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    return strides.contiguous(result.shape)


def _in_format(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    if tracing.suggest_memory_format(args[0]) == torch.contiguous_format:
        return strides.contiguous(result.shape)
    return strides.channels_last(result.shape)


def _in_format_on_cpu(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    return (_contiguous if result.is_cuda else _in_format)(op, args, result)


def _stacked(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    """A view of a `cat`, unless the new dimension is the last."""
    made, dim = strides.layout(result), args[1] if len(args) > 1 else 0
    return made.strides if dim in (-1, result.ndim - 1) else strides.of_reshape(made, made)


def _as_ldexp(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    x, exponent = args
    if x.is_floating_point() and not exponent.is_floating_point():
        if strides.same_sizes(x.shape, result.shape):
            return _like_operand(op, args, result)
        return strides.iterated(result.shape, [strides.layout(x), strides.layout(exponent)])
    power = strides.Operand(exponent.shape, strides.contiguous(exponent.shape))
    return strides.iterated(result.shape, [strides.layout(x), power])


def _as_fft(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    """Tracing knows cuFFT's layouts but for the order of a complex transform, and not MKL's."""
    x, (*others, last) = strides.layout(args[0]), args[1]
    dims = strides.outermost_first(x, args[1])
    if result.is_cuda:
        passes = [dims[max(0, end - 3) : end] for end in range(len(dims), 0, -3)]
        is_complex = op is aten._fft_c2c.default
        return strides.of_transforms(x, passes, result.shape) if is_complex else result.stride()
    if not torch.backends.mkl.is_available():
        return strides.contiguous(result.shape)
    others = strides.outermost_first(x, others)
    ways = {aten._fft_r2c.default: [[*others, last]], aten._fft_c2r.default: [others, [last]]}
    return strides.of_transforms(x, ways.get(op, [dims]), result.shape)


def _like_operand_on_cuda(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    return (_like_operand if result.is_cuda else _contiguous)(op, args, result)


def _as_batch_norm(op: Any, args: Any, result: torch.Tensor) -> Sequence[Any]:
    if result.is_cuda:
        return _like_operand(op, args, result)
    x = strides.layout(args[0])
    usual = [strides.contiguous, *([strides.channels_last] if result.ndim in (4, 5) else [])]
    matching = (way(x.shape) for way in usual if strides.agree(x, way(x.shape)))
    return next(matching, None) or _in_format_on_cpu(op, args, result)


_OPS = {
    _elementwise: (
        *(aten.floor_divide, aten.hardswish, aten.leaky_relu, aten._prelu_kernel),
        *(aten.mse_loss, aten.smooth_l1_loss),
    ),
    _indexed: (aten.index.Tensor,),
    _reshaped: (aten.view.default, aten._unsafe_view.default),
    _like_operand: (
        *(aten.clone, aten._to_copy, aten.flip, aten.hardtanh, aten.nan_to_num, aten.sort),
        *(aten.index_fill, aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
        *(aten.rand_like, aten.randn_like, aten.native_dropout, aten.binary_cross_entropy),
    ),
    _contiguous: (
        *(aten.masked_fill, aten.tril, aten.triu, aten.pow.Scalar, aten.normal, aten.mvlgamma),
        *(
            aten.index_add,
            aten.index_copy,
            aten.linalg_vector_norm,
            aten.rrelu_with_noise_functional,
        ),
        *(aten._log_softmax, aten.native_layer_norm, aten.grid_sampler_2d),
    ),
    _stacked: (aten.stack.default,),
    _as_ldexp: (aten.ldexp.Tensor,),
    _as_fft: (aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default),
    _in_format: tuple(getattr(aten, name).default for name in MODES),
    _in_format_on_cpu: (
        *(aten.native_group_norm, aten.max_unpool2d),
        *(aten.channel_shuffle, aten.pixel_unshuffle),
    ),
    _like_operand_on_cuda: (aten.log_sigmoid_forward,),
    _as_batch_norm: (
        *(aten.native_batch_norm, aten._native_batch_norm_legit),
        *(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training),
        *(aten._batch_norm_with_update_functional, aten._batch_norm_no_update),
    ),
}
# By overload or packet. Any other op with the tag "pointwise" is elementwise too.
_WAYS = {op: way for way, ops in _OPS.items() for op in ops}
