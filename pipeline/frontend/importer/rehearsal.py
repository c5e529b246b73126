"""Finds the calls that eager refuses and tracing lets through, by running eager's own kernel.

Many kernels check their settings, their operands' dtypes and shapes, and that a scalar fits a
dtype. So the op is tried on small tensors. A call that fails is left to PyTorch, which then raises
its own error.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch.fx import Node, map_arg

from pipeline import symbolic, torch_private
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.symbols import is_symbolic
from pipeline.frontend.fx.nodes import fake_of, is_aten, is_random, leaves, map_leaves
from pipeline.frontend.fx.registry import aten

# Like the pointwise ops, these only compare sizes, so smaller ones in the same order serve.
_ANY_SIZES = {
    *("full", "full_like", "new_full", "fill", "scalar_tensor", "linspace", "logspace"),
    *("masked_fill", "constant_pad_nd", "floor_divide", "rsub", "addr", "_foreach_pow"),
    *("celu", "elu", "leaky_relu", "softplus", "threshold", "hardtanh", "hardswish"),
    *("softshrink", "hardshrink", "_prelu_kernel", "log_sigmoid_forward"),
    *("embedding", "gather", "index_select", "searchsorted", "bucketize"),
    *("scatter", "scatter_add", "scatter_reduce"),
    *("index_fill", "index_add", "index_copy", "index_reduce"),
    *("_softmax", "_log_softmax", "_safe_softmax", "argmax", "argmin"),
    *("cummax", "cummin", "logcumsumexp", "native_layer_norm"),
    *("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
    *("smooth_l1_loss", "huber_loss", "mse_loss", "soft_margin_loss", "multi_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("nll_loss_forward", "nll_loss2d_forward"),
}
# These compute with sizes. They are tried at their own, if those are small.
_OWN_SIZES = {
    *("put", "index_put", "select_scatter", "glu", "native_group_norm", "pixel_unshuffle"),
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    *("im2col", "col2im", "grid_sampler_2d"),
}
_MOST_ELEMENTS = 1 << 15
_RESULT_SIZES = ("size", "pad", "steps")
_INDICES = ("index", "indices", "sorter", "target")  # which are filled with 0, and all else with 1
# Eager has few kernels for the other dtypes, and not the same ones on each device.
_COMMON = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float32, torch.float64),
}
_MASKS = (torch.bool, torch.uint8)
_LONGEST = 2**31 - 1  # no size is checked against a limit above this
_CPU = torch.device("cpu")


def rehearse(g: Builder, node: Node) -> None:
    """Raises `UnsupportedError` if eager refuses the call, and bounds its symbolic scalars."""
    op: Any = node.target
    if not _is_tried(op):
        return
    args, kwargs = map_arg((node.args, node.kwargs), fake_of)
    if message := refusal(op, args, kwargs):
        raise UnsupportedError(f"eager refuses it: {message}")
    types = torch_private.argument_types(op)
    named: dict[str, Any] = dict(zip(types, args)) | dict(kwargs)
    for name, number in named.items():
        if isinstance(number, torch.SymInt) and types[name] in ("number", "Optional[number]"):
            _bound(g, op, named, name)
    if op is aten.constant_pad_nd.default:
        _bound_crops(g, named["self"].shape, named["pad"])


def _bound_crops(g: Builder, shape: Sequence[Any], padding: Sequence[Any]) -> None:
    """Eager crops before it pads. No rule runs for an empty result, so this stands here."""
    for dim, *ends in zip(reversed(range(len(shape))), padding[::2], padding[1::2]):
        crops = (symbolic.minimum(g.symbols.expr(end), 0) for end in ends)
        left = sum(crops, g.symbols.expr(shape[dim]))
        g.require_on_host(left, f"a negative padding crops more than dimension {dim} holds")


def refusal(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Eager's message for a traced call, if any. The CPU is quick, and a GPU has the last word."""
    if not _is_tried(op):
        return ""
    named = dict(zip(torch_private.argument_types(op), args)) | kwargs
    failure = _run(op, named, on_cpu=True)
    if failure is None or "Expected a value of type" in str(failure):
        return ""  # tracing may have a number where eager has a tensor that wraps it
    masks = [x for x in leaves(named.get("indices")) if getattr(x, "dtype", None) in _MASKS]
    if masks and "shape mismatch" in str(failure):
        return ""  # how many elements a mask selects is data
    dtypes = {d for x in leaves(named) if isinstance(d := getattr(x, "dtype", x), torch.dtype)}
    if isinstance(failure, NotImplementedError) and not dtypes <= _COMMON:
        return ""
    if torch.cuda.is_available():
        failure = _run(op, named, on_cpu=False)
    return str(failure).partition("\n")[0] if failure else ""


def _is_tried(op: Any) -> bool:
    if not is_aten(op) or is_random(op):
        return False
    name = op.overloadpacket.__name__
    return name in _ANY_SIZES or name in _OWN_SIZES or torch.Tag.pointwise in op.tags


def _bound(g: Builder, op: Any, named: dict[str, Any], name: str) -> None:
    """Has the host check that a symbolic integer is among the values that eager takes."""

    def takes(number: int) -> bool:
        return not refusal(op, (), named | {name: number})

    value, example = g.symbols.expr(named[name]), _example(named[name])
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


def _example(number: Any) -> Any:
    """The value in the call that was traced, or 1 if it depends on data."""
    if not is_symbolic(number):
        return number
    return number.node.pytype(1) if number.node.hint is None else number.node.hint


def _small_sizes(op: Any, named: dict[str, Any]) -> Callable[[Any], int] | None:
    """What becomes of each size. None if the op cannot be tried."""
    shapes = [x.shape for x in leaves(named) if isinstance(x, torch.Tensor)]
    sizes: list[Any] = [size for shape in shapes for size in shape]
    are_known = not any(is_symbolic(size) and size.node.hint is None for size in sizes)
    if op.overloadpacket.__name__ in _OWN_SIZES:
        counts = (prod(map(_example, shape)) for shape in shapes)
        return _example if are_known and max(counts) <= _MOST_ELEMENTS else None
    order = sorted({0, 1, *map(_example, sizes), *map(_example, named.get("normalized_shape", ()))})
    return lambda size: order.index(_example(size)) if are_known else 1


def _run(op: Any, named: dict[str, Any], on_cpu: bool) -> Exception | None:
    if (shrink := _small_sizes(op, named)) is None:
        return None

    def small(name: str, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            shape, place = list(map(shrink, x.shape)), _CPU if on_cpu else x.device
            return torch.full(shape, int(name not in _INDICES), dtype=x.dtype, device=place)
        if isinstance(x, torch.device):
            return _CPU if on_cpu else x
        if name == "normalized_shape":
            return shrink(x)
        return 1 if name in _RESULT_SIZES else _example(x)

    with torch_private.untraced():
        try:
            op(**{name: map_leaves(x, partial(small, name)) for name, x in named.items()})
        except Exception as failure:
            return failure
    return None
