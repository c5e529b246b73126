"""Finds the calls that eager refuses and tracing lets through, by running eager's own kernel.

Many kernels check their settings, their dtypes, and that a scalar fits the tensor's dtype. None of
that depends on sizes, so the op is tried on tensors of one element. A call that fails is left to
PyTorch, which then raises its own error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from pipeline import symbolic, torch_private
from pipeline.errors import UnsupportedError
from pipeline.frontend.builder import Builder
from pipeline.frontend.editing import is_random
from pipeline.frontend.registry import aten
from pipeline.frontend.symbols import is_symbolic
from pipeline.frontend.values import leaves, map_leaves

# With the pointwise ops, those that take tensors of any size.
_OPS = {
    *(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, aten.linspace),
    *(aten.masked_fill, aten.index_fill, aten.index_add, aten.scatter, aten.constant_pad_nd),
    *(aten.smooth_l1_loss, aten.huber_loss, aten.mse_loss, aten.searchsorted, aten.bucketize),
    *(aten.celu, aten.elu, aten.leaky_relu, aten.softplus, aten.threshold, aten.hardtanh),
    *(aten.softshrink, aten.hardshrink, aten.floor_divide, aten._foreach_pow),
}
_SIZES = ("size", "pad", "steps")  # the arguments that say how large a result is
# Eager has few kernels for the other dtypes, and not the same ones on each device.
_COMMON = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float32, torch.float64),
}
_LONGEST = 2**31 - 1  # no size is checked against a limit above this


def rehearse(g: Builder, node: Node) -> None:
    """Raises `UnsupportedError` if eager refuses the call, and bounds its symbolic integers."""
    op: Any = node.target
    if getattr(op, "namespace", "") != "aten" or is_random(op):
        return
    if torch.Tag.pointwise not in op.tags and op.overloadpacket not in _OPS:
        return
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    named = dict(zip(torch_private.argument_names(op), args)) | dict(kwargs)
    named |= {name: map_leaves(named[name], lambda _: 1) for name in _SIZES if name in named}
    if failure := _failure(op, named, g.first_out.device):
        raise UnsupportedError(f"eager refuses it: {failure}")
    for name, number in named.items():
        if isinstance(number, torch.SymInt):
            _bound(g, op, named, name)


def _bound(g: Builder, op: Any, named: dict[str, Any], name: str) -> None:
    """Has the host check that a symbolic integer is among the values that eager takes."""

    def takes(number: int) -> bool:
        return not _failure(op, named | {name: number}, g.first_out.device)

    value, example = g.symbols.expr(named[name]), _stand_in(named[name])
    low, high = g.bounds.interval(value)
    ends = int(max(low, -(2**63))), int(min(high, _LONGEST if low >= 0 else 2**63 - 1))
    least, most = (_last_taken(takes, example, end) for end in ends)
    if (least, most) != ends:
        margins = [value - least] * (least != ends[0]) + [most - value] * (most != ends[1])
        margin = symbolic.minimum(margins[0], margins[-1])
        message = f"'{name}' of {op.overloadpacket.__name__} must be from {least} to {most}"
        g.require_on_host(margin, message)


def _last_taken(takes: Callable[[int], bool], good: int, end: int) -> int:
    """By bisection, from a value that is taken towards `end`."""
    if takes(end):
        return end
    while abs(end - good) > 1:
        middle = (good + end) // 2
        good, end = (middle, end) if takes(middle) else (good, middle)
    return good


def _stand_in(number: Any) -> Any:
    """The value in the call that was traced, or 1 if it depends on data."""
    return number.node.pytype(1) if number.node.hint is None else number.node.hint


def _failure(op: Any, named: dict[str, Any], device: torch.device) -> str:
    """Eager's message, if any. The CPU is quick to ask, and a GPU has the last word."""
    failure = _run(op, named, torch.device("cpu"))
    if "Expected a value of type" in str(failure):
        return ""  # tracing has a number where eager has a tensor that wraps it
    if isinstance(failure, NotImplementedError):
        given = (getattr(x, "dtype", x) for x in leaves(named))
        if not {dtype for dtype in given if isinstance(dtype, torch.dtype)} <= _COMMON:
            return ""
    if failure and device.type == "cuda" and torch.cuda.is_available():
        failure = _run(op, named, device)
    return str(failure).partition("\n")[0] if failure else ""


def _run(op: Any, named: dict[str, Any], device: torch.device) -> Exception | None:
    def small(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            is_index = x is named.get("index", named.get("sorter"))
            place = x.device if x.is_cpu else device
            return torch.full([1] * x.ndim, int(not is_index), dtype=x.dtype, device=place)
        if is_symbolic(x):
            return _stand_in(x)
        return device if isinstance(x, torch.device) else x

    with torch_private.untraced():
        try:
            op(**{name: map_leaves(value, small) for name, value in named.items()})
        except Exception as failure:
            return failure
    return None
