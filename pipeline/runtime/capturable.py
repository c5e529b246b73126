"""Decides from its plan whether a graph does the same when a CUDA graph replays its GPU work."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from pipeline.dialects.host import Buffer
from pipeline.runtime import calls
from pipeline.runtime.codegen import Contract
from pipeline.runtime.kernel import Kernel
from pipeline.runtime.plan import Contents, Plan, Step

_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_MOVES_MEMORY = ("aten.set_.", "aten.resize_.", "aten.resize_as_.", "inductor.resize_storage")


def obstacle(plan: Plan, constants: dict[str, Any], device: torch.device) -> str | None:
    """Why the graph cannot be captured on `device`, if it cannot."""
    for contents in plan.values:
        if not isinstance(contents, Buffer) or contents.device == str(device):
            continue
        if contents.device != "cpu" or contents.shape:
            return f"it has a tensor on {contents.device}"
    known = {name for value in plan.values[: plan.argument_count] for name in _symbols(value)}
    has_work = False
    for step in plan.steps:
        values = [plan.values[value] for value in step.operands + step.results]
        on_gpu = [value.device == str(device) for value in values if isinstance(value, Buffer)]
        shown = {name for value in step.results for name in _symbols(plan.values[value])}
        if step.name == "host.call":
            function = calls.resolve(step.attributes["target"], constants)
            reason = (
                _on_gpu(step, function, all(on_gpu)) if any(on_gpu) else _on_cpu(step, function)
            )
            if not reason and any(on_gpu) and not shown <= known:
                reason = "gives a size that depends on data"
            if reason:
                place = f" at {step.place}" if step.place else ""
                return f"{step.attributes['target']}{place} {reason}"
        known |= shown
        has_work |= step.name in ("host.call", "host.launch") and any(on_gpu)
    return None if has_work else "it has no work for the GPU"


class Inputs(NamedTuple):
    """The numbers of a graph's arguments, by what a recording must know of them."""

    tensors: list[int]  # on the GPU
    scalars: list[int]  # all the others
    dynamic: list[int]
    written: set[int]
    contract: Contract


def inputs(
    plan: Plan, kernels: Mapping[str, Kernel], contract: Contract, device: torch.device
) -> Inputs:
    arguments = dict(enumerate(plan.values[: plan.argument_count]))
    tensors = [n for n, x in arguments.items() if isinstance(x, Buffer) and x.device == str(device)]
    dynamic = [n for n in tensors if _symbols(arguments[n])]
    scalars = sorted(arguments.keys() - tensors)
    return Inputs(tensors, scalars, dynamic, _written(plan, kernels), contract)


def _written(plan: Plan, kernels: Mapping[str, Kernel]) -> set[int]:
    """The values that own memory to which the graph writes."""
    owners = plan.owners()
    written: set[int] = set()
    for step in plan.steps:
        positions = step.attributes.get("writes", ())
        if step.name == "host.launch":
            positions = kernels[step.attributes["kernel"]].written
        written.update(owners[step.operands[at]] for at in positions)
    return written


def draws_random_numbers(plan: Plan, constants: dict[str, Any]) -> bool:
    """Whether it may. Nothing is known of a user's op."""
    targets = {step.attributes["target"] for step in plan.named("host.call")}
    return any(
        not target.startswith(("aten.", "pipeline."))
        or torch.Tag.nondeterministic_seeded in _tags(target)
        for target in targets - constants.keys()
    )


def _tags(target: str) -> set[Any]:
    return set(getattr(calls.resolve(target, {}), "tags", ()))


def _symbols(contents: Contents) -> frozenset[str]:
    return frozenset() if contents is None else contents.symbols


def _on_gpu(step: Step, function: Any, only_there: bool) -> str | None:
    target, tags = step.attributes["target"], set(getattr(function, "tags", ()))
    if target.startswith("higher_order.") and "triton_kernel_wrapper" not in target:
        return "is run by the host"
    if step.attributes["kind"] == "host" or tags & _READS_DATA or "linalg" in target:
        return "waits for the GPU"
    if torch.Tag.cudagraph_unsafe in tags or target.startswith(_MOVES_MEMORY):
        return "is not safe to capture"
    if "c10d" in target.partition(".")[0]:
        return "is a collective"
    if "efficient_attention" in target:
        # Its backward op must be captured if and only if its forward op was.
        args, _ = json.loads(step.attributes["arguments"])
        has_dropout = any(type(argument) is float and argument for argument in args)
        return "keeps its dropout's seed on the CPU" if has_dropout else None
    return None if only_there or "attention" in target else "uses both the CPU and the GPU"


def _on_cpu(step: Step, function: Any) -> str | None:
    """Pure arithmetic on scalars is no obstacle, since each recording is for one set of values."""
    target, tags = step.attributes["target"], getattr(function, "tags", ())
    is_pure = not step.attributes["writes"] and torch.Tag.nondeterministic_seeded not in tags
    has_effect = target.startswith("higher_order.") or "print" in target
    is_known = step.attributes["kind"] != "library" and not has_effect
    return None if is_pure and is_known else "has an effect on the CPU"
