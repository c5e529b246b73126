"""How long a launch or an op takes: measured on a GPU, or estimated from its bytes and FLOP."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from pipeline import cost
from pipeline.dialects.host import Buffer
from pipeline.frontend.rules.products import takes_tf32
from pipeline.runtime import autotune
from pipeline.runtime.graph import CompiledGraph, Subgraph
from pipeline.runtime.plan import Step
from pipeline.runtime.tensors import DTYPES
from pipeline.targets.target import Target
from pipeline.torch_private import explaining, pytree

# The products, each with the place of its left matrix among the arguments.
_LEFT = {
    **dict.fromkeys(("mm", "bmm", "mv", "_int_mm", "_scaled_mm", "_weight_int4pack_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), 1),
    **dict.fromkeys(("wide_mm", "linear", "matmul"), 0),
}
_REPEATABLE = ("aten", "pipeline")  # a collective, or a user's op, may do more than it declares


class Time(NamedTuple):
    microseconds: float = 0.0
    is_measured: bool = False


class Use(NamedTuple):
    """One use of an op. Its tensors need hold no data."""

    target: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return dense_tensors([self.args, self.kwargs, self.results])

    @property
    def key(self) -> Any:
        """Results after the first are left out: attention's may not have their traced shapes."""
        tensors = dense_tensors([self.args, self.kwargs, self.results[:1]])
        return self.target, *((x.shape, x.dtype) for x in tensors)


def dense_tensors(values: Any) -> list[torch.Tensor]:
    tensors = (x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor))
    return [x for x in tensors if x.layout == torch.strided and not x.is_nested]


def bytes_of(x: torch.Tensor) -> int:
    """A dimension that is broadcast takes none."""
    return x.itemsize * prod(size for size, step in zip(x.shape, x.stride()) if step or not size)


def estimate(moved: int, flops: int, target: Target, tensor_core_bytes: int | None = None) -> Time:
    """A launch, and the longer of moving and computing, at the GPU's nominal speeds."""
    speed = cost.flops_per_us(target, tensor_core_bytes or 4, tensor_core_bytes is not None)
    return Time(target.launch_us + max(moved / target.bytes_per_us, flops / speed))


class Stopwatch:
    """Times PyTorch's ops as kernels are timed, once for each set of shapes."""

    def __init__(self) -> None:
        self._microseconds: dict[Any, float] = {}

    def measure(self, op: Any, use: Use) -> None:
        """Runs `op` again on the real arguments of `use`, if that changes none of them."""
        gpu = _gpu_of(use)
        if gpu is None or op.namespace not in _REPEATABLE or not explaining.only_computes(op):
            return
        if use.key not in self._microseconds:
            with explaining.outside_dispatch_modes(), suppress(torch.OutOfMemoryError):
                (ms,) = autotune.cold_times(gpu, [partial(op, *use.args, **use.kwargs)])
                self._microseconds[use.key] = ms * 1000

    def time_of(self, use: Use, target: Target, device: torch.device | None) -> Time:
        if use.key in self._microseconds:
            return Time(self._microseconds[use.key], True)
        tensors, (flops, operand) = use.tensors, _multiplications(use)
        width = operand.itemsize if operand is not None else 8
        has_cores = width < 4 or (width == 4 and takes_tf32(device, "convolution" in use.target))
        return estimate(sum(map(bytes_of, tensors)), flops, target, width if has_cores else None)

    def time_of_call(self, step: Step, graph: CompiledGraph, target: Target) -> Time:
        """With dynamic sizes, it is for those of the first call."""
        plan = graph.plan
        sizes = {name: known["hint"] for name, known in plan.symbols.items() if "hint" in known}

        def example(value: int) -> torch.Tensor | None:
            if not isinstance(x := plan.values[value], Buffer) or not x.symbols <= sizes.keys():
                return None
            shape, strides = (
                [max(0, e.evaluate(sizes)) for e in at] for at in (x.shape, x.strides)
            )
            return torch.empty_strided(shape, strides, dtype=DTYPES[x.dtype], device="meta")

        def decode(item: Any) -> Any:
            match item:
                case list():
                    return list(map(decode, item))
                case {"operand": number}:
                    return example(step.operands[number])
                case {"constant": key}:
                    return graph.constants[key]
            return item

        args, kwargs = json.loads(step.attributes["arguments"])
        args, kwargs = decode(args), {name: decode(item) for name, item in kwargs.items()}
        has_subgraphs = any(isinstance(x, Subgraph) for x in pytree.tree_leaves(args))
        if has_subgraphs or step.attributes["kind"] == "host":
            return Time()
        use = Use(step.attributes["target"], args, kwargs, list(map(example, step.results)))
        return self.time_of(use, target, graph.device)


def _gpu_of(use: Use) -> int | None:
    return next((x.device.index for x in use.tensors if x.is_cuda), None)


def _multiplications(use: Use) -> tuple[int, torch.Tensor | None]:
    """The FLOP of a product, a convolution or attention, and one of its operands."""
    namespace, name, *_ = *use.target.split("."), ""
    args, results, is_backward = (
        dense_tensors(use.args),
        dense_tensors(use.results),
        "backward" in name,
    )
    if namespace not in _REPEATABLE or len(args) < 2 or not results:
        return 0, None
    if name in _LEFT:
        left = args[_LEFT[name]]
        return 2 * results[0].numel() * left.shape[-1], left
    if name in ("convolution", "_convolution", "convolution_backward"):
        (x, weight), is_transposed = args[is_backward:][:2], use.args[6 + is_backward]
        image = x if is_transposed else args[0] if is_backward else results[0]
        count = sum(result.ndim > 1 for result in results)  # the bias's gradient is a plain sum
        return 2 * count * image.numel() * prod(weight.shape[1:]), weight
    if "scaled_dot_product" in name:
        queries, keys = args[is_backward:][:2]
        return 2 * (5 if is_backward else 2) * queries.numel() * keys.shape[-2], queries
    return 0, None
