"""What the C host can run, and the refusal of all else."""

import torch

from pipeline import symbolic
from pipeline.dialects.host import Buffer, declared_bounds
from pipeline.errors import UnsupportedError
from pipeline.runtime.graph import CompiledGraph
from pipeline.runtime.plan import Contents, Step
from pipeline.runtime.tensors import DTYPES
from pipeline.symbolic import Bounds, Expr

MAX_RANK = 8  # PIPELINE_MAX_RANK
ACTIVATED = "aten._addmm_activation.default"
PRODUCTS = {
    *(f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm")),
    ACTIVATED,
    "pipeline.wide_mm.default",
}
_BLAS_DTYPES = ("f16", "bf16", "f32", "f64")


def is_contiguous(buffer: Buffer, bounds: Bounds) -> bool:
    def empty_as_one(size: Expr) -> Expr:
        return bounds.simplify(symbolic.maximum(size, 1))

    dense = symbolic.dense_strides(buffer.shape)
    padded = symbolic.dense_strides([empty_as_one(size) for size in buffer.shape])
    return 0 in buffer.shape or all(
        size == 1 or any(bounds.simplify(stride - other) == 0 for other in others)
        for size, stride, *others in zip(buffer.shape, buffer.strides, dense, padded)
    )


def refuse_unsupported(graph: CompiledGraph, state_count: int) -> None:
    plan, bounds = graph.plan, declared_bounds(graph.plan.symbols)
    faults = [_call_fault(graph, step) for step in plan.named("host.call")]
    for value in range(state_count, plan.argument_count):
        name, contents = graph.contract.names[value], plan.values[value]
        faults.append(_port_fault(graph, name, contents))
        if isinstance(contents, Buffer) and not is_contiguous(contents, bounds):
            faults.append(f"{name} is not contiguous: export with a contiguous example")
    for number, value in enumerate(plan.outputs):
        faults.append(_port_fault(graph, f"output {number}", plan.values[value]))
    if listed := "".join(f"\n  {fault}" for fault in dict.fromkeys(faults) if fault):
        raise UnsupportedError(f"the program cannot run from C:{listed}")


def is_size_check(step: Step) -> bool:
    """Whether a call asserts an expression of symbols, as `Builder.require_on_host` makes it."""
    is_assertion = step.attributes["target"] == "aten._assert_scalar.default"
    return is_assertion and step.attributes["arguments"].startswith('[[{"expr"')


def is_seed(step: Step) -> bool:
    """Whether a call draws the seed of a run, as `Builder.new_seed` makes it."""
    return (step.attributes["target"], step.attributes["kind"]) == ("aten.randint.low", "library")


def _call_fault(graph: CompiledGraph, step: Step) -> str | None:
    target, place = step.attributes["target"], step.place or "an unknown line"
    if is_size_check(step) or is_seed(step):
        return None
    if target not in PRODUCTS:
        return f"{target} at {place} needs PyTorch"
    result = graph.plan.buffer(step.results[0])
    if result.dtype not in _BLAS_DTYPES or torch.device(result.device) != graph.device:
        return f"{target} at {place} needs PyTorch for {DTYPES[result.dtype]} on {result.device}"
    return None


def _port_fault(graph: CompiledGraph, name: str, contents: Contents) -> str | None:
    if not isinstance(contents, Buffer):
        return f"{name} is not a tensor"
    if DTYPES[contents.dtype].is_complex:
        return f"{name} is complex"
    if len(contents.shape) > MAX_RANK:
        return f"{name} has more than {MAX_RANK} dimensions"
    if torch.device(contents.device) != graph.device:
        return f"{name} is on {contents.device}, and the program on {graph.device}"
    return None
