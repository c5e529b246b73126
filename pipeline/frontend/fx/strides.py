"""How eager works out the strides of a result, for sizes that may be symbolic."""

from collections.abc import Callable, Iterable, Sequence
from functools import cmp_to_key, reduce
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from pipeline.frontend.fx.registry import aten

# The ops that make a number an operand with no dimensions.
_WRAPPING = {
    *(aten.add, aten.sub, aten.mul, aten.div, aten.floor_divide, aten.remainder, aten.fmod),
    *(aten.maximum, aten.minimum, aten.fmax, aten.fmin, aten.rsub, aten.atan2, aten.hypot),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.copysign),
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor),
}


class Operand(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]


def layout(x: torch.Tensor) -> Operand:
    return Operand(x.shape, x.stride())


def agree(x: Operand, strides: Sequence[Any]) -> bool:
    """Whether `strides` are sure to put each element where `x` has it."""
    return all(
        statically_known_true(ours == theirs) or statically_known_true(size <= 1)
        for size, ours, theirs in zip(x.shape, x.strides, strides)
    )


def has_distinct_elements(
    shape: Sequence[Any], strides: Sequence[Any], nonnegative: Callable[[Any], bool]
) -> bool:
    """Proves that no two elements share an address: each dimension steps over all finer ones."""
    left = [(size, stride) for size, stride in zip(shape, strides) if not nonnegative(1 - size)]
    for at, (_, stride) in enumerate(left):
        finer = left[:at] + left[at + 1 :]
        if nonnegative(stride - 1 - sum((n - 1) * step for n, step in finer)):
            return has_distinct_elements([n for n, _ in finer], [s for _, s in finer], nonnegative)
    return not left


def is_distinct(x: torch.Tensor) -> bool:
    """`has_distinct_elements`, for a fake tensor."""
    return has_distinct_elements(x.shape, x.stride(), lambda n: statically_known_true(n >= 0))


def are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(statically_known_true(m == n) for m, n in zip(a, b))


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(guard_or_false(m == n) for m, n in zip(a, b))


def contiguous(shape: Sequence[Any]) -> Sequence[Any]:
    return _dense(shape, range(len(shape))[::-1])


def channels_last(shape: Sequence[Any]) -> Sequence[Any]:
    return _dense(shape, [1, *range(2, len(shape))[::-1], 0])


def packed(x: Operand) -> Sequence[Any]:
    """The strides of `empty_like(x)`."""
    strides = _sorted(x.shape, [x])
    return x.strides if agree(x, strides) else strides


def of_elementwise(op: Any, args: Sequence[Any], result: torch.Tensor) -> Sequence[Any]:
    """For an op that hands TensorIterator its tensors in the order of its arguments."""
    tensors = [x for x in args if isinstance(x, torch.Tensor) and x.ndim]
    operands = list(map(layout, tensors))
    # CUDA's kernels convert as they load. The CPU's get converted copies, as `where` always does.
    is_where = op is aten.where
    if is_where or result.device.type == "cpu":
        compares = result.dtype == torch.bool and not is_where
        common = (
            reduce(torch.promote_types, (x.dtype for x in tensors)) if compares else result.dtype
        )
        for number in range(1 if is_where else 0, len(tensors)):  # a condition stays as it is
            if tensors[number].dtype != common:
                operands[number] = Operand(tensors[number].shape, packed(operands[number]))
    # An operand with no dimensions has no say in the order, but rules out the usual layouts.
    takes_numbers = op in _WRAPPING and not all(isinstance(x, torch.Tensor) for x in args[:2])
    if takes_numbers or any(isinstance(x, torch.Tensor) and not x.ndim for x in args):
        operands.append(Operand((), ()))
    return iterated(result.shape, operands)


def of_index(x: torch.Tensor, indices: Sequence[Any], result: torch.Tensor) -> Sequence[Any]:
    """For `x[indices]`. Where an index is a mask, `result` keeps its own."""
    given = [dim for dim, index in enumerate(indices) if index is not None]
    if any(indices[dim].dtype not in (torch.int64, torch.int32) for dim in given):
        return result.stride()
    kept = [stride for dim, stride in enumerate(x.stride()) if dim not in given]
    start = given[0] if given[-1] - given[0] + 1 == len(given) else 0
    rank, after = result.ndim - len(kept), len(kept) - start
    block = result.shape[start : start + rank]
    if not rank:
        return result.stride()
    steps = [_broadcast(layout(indices[dim]), block) for dim in given]
    if x.is_cuda and not all(agree(Operand(block, steps[0]), other) for other in steps):
        steps = [contiguous(block)]
    operands = [Operand(result.shape, [*kept[:start], *[0] * rank, *kept[start:]])]
    operands += [_between_ones(Operand(block, step), start, after) for step in steps]
    return iterated(result.shape, operands)


def of_reshape(x: Operand, view: Operand) -> Sequence[Any]:
    """`view`'s strides, in which each dimension of size 1 steps over all that lies inside it."""
    strides: list[Any] = []
    extent = x.strides[-1] if x.strides else 1
    for size, stride in zip(view.shape[::-1], view.strides[::-1]):
        strides.insert(0, extent if guard_or_false(size == 1) else stride)
        extent = strides[0] * size
    return strides


def of_transforms(
    x: Operand, passes: Sequence[Sequence[int]], shape: Sequence[Any]
) -> Sequence[Any]:
    """For an FFT. Each pass puts its dimensions innermost, and keeps the others' order."""
    order = outermost_first(x, range(len(shape)))
    for dims in passes:
        order = [*(dim for dim in order if dim not in dims), *dims]
    return _dense(shape, order[::-1])


def outermost_first(x: Operand, dims: Iterable[int]) -> list[int]:
    def compare(a: int, b: int) -> int:
        return -guard_or_false(x.strides[a] > x.strides[b])

    return sorted(dims, key=cmp_to_key(compare))


def _between_ones(x: Operand, before: int, after: int) -> Operand:
    shape, strides = ([*[1] * before, *values, *[1] * after] for values in x)
    return Operand(shape, of_reshape(x, Operand(shape, strides)))


def _dense(shape: Sequence[Any], innermost_first: Sequence[int]) -> list[Any]:
    strides, extent = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim], extent = extent, extent * shape[dim]
    return strides


def _broadcast(x: Operand, shape: Sequence[Any]) -> Sequence[Any]:
    missing = len(shape) - len(x.shape)
    return [0] * missing + [
        0 if guard_or_false(size == 1) and not guard_or_false(full == 1) else stride
        for size, stride, full in zip(x.shape, x.strides, shape[missing:])
    ]


def iterated(shape: Sequence[Any], operands: Sequence[Operand]) -> Sequence[Any]:
    """Dense strides, with the dimensions in the order that the operands have them in memory."""
    if all(len(x.shape) == len(shape) and agree(Operand(shape, x.shape), shape) for x in operands):
        for usual in (contiguous(shape), *([channels_last(shape)] if len(shape) == 4 else [])):
            if all(agree(x, usual) for x in operands):
                return usual
        if all(are_equal(x.strides, operands[0].strides) for x in operands):
            return packed(operands[0])
    return _sorted(shape, operands)


def _sorted(shape: Sequence[Any], operands: Sequence[Operand]) -> Sequence[Any]:
    order = list(range(len(shape)))[::-1]
    votes = [_broadcast(x, shape) for x in operands]

    def belongs_outside(a: int, b: int) -> bool | None:
        """The first operand that can tell decides."""
        for strides in votes:
            if guard_or_false(strides[a] == 0) or guard_or_false(strides[b] == 0):
                continue
            if not guard_or_false(strides[a] == strides[b]):
                return guard_or_false(strides[a] >= strides[b])
            if guard_or_false(shape[a] > shape[b]):
                return True
        return None

    # An insertion sort that steps over the pairs of which no operand can tell.
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = belongs_outside(order[other], order[moving])
            if verdict:
                order[other], order[moving], moving = order[moving], order[other], other
            elif verdict is not None:
                break
    return _dense(shape, order)
