"""Checks and times one contender on one workload.

The time is the median of 15 replays of a CUDA graph, which calls the program on at least three
sets of inputs, together over 400 MB so that the L2 cache does not hold them.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks import check, contenders
from benchmarks.gpu_lock import GpuLock
from benchmarks.workloads import Workload
from pipeline import collector

_REPLAYS = 15
_LEAST_INPUT_BYTES = 400_000_000
_MOST_MOVED_BYTES = 1_200_000_000  # bounds the sets of a workload whose inputs are tiny


@dataclass
class Inputs:
    arguments: list[Tensor]
    output_gradients: list[Tensor]

    def copy(self, dtype: torch.dtype | None = None) -> "Inputs":
        def copied(x: Tensor) -> Tensor:
            wanted = dtype if dtype and x.is_floating_point() else x.dtype
            return x.detach().to(wanted, copy=True).requires_grad_(x.requires_grad)

        return Inputs([*map(copied, self.arguments)], [*map(copied, self.output_gradients)])


def _as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def build(workload: Workload, device: str) -> tuple[Callable, Inputs]:
    """The program, and the same random inputs for every contender."""

    def t(*shape: int, dtype: torch.dtype = torch.bfloat16, high: int | None = None) -> Tensor:
        if high is None:
            return torch.randn(shape, dtype=dtype, device=device)
        return torch.randint(high, shape, dtype=dtype, device=device)

    torch.manual_seed(0)
    fn, arguments = workload.build(t)
    if not workload.backward:
        return fn, Inputs(arguments, [])
    gradients = [torch.randn_like(output) for output in _as_list(fn(*arguments))]
    return fn, Inputs([x.requires_grad_(x.is_floating_point()) for x in arguments], gradients)


def call(fn: Callable, inputs: Inputs) -> list[Tensor]:
    """The outputs, and then the gradients if there is a backward pass."""
    outputs = _as_list(fn(*inputs.arguments))
    if not inputs.output_gradients:
        return outputs
    leaves = [x for x in inputs.arguments if x.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, inputs.output_gradients)
    return [*(output.detach() for output in outputs), *gradients]


def _observed(fn: Callable, inputs: Inputs, dtype: torch.dtype | None = None) -> list[Tensor]:
    """All that a call on a copy of the inputs leaves behind, mutated arguments included."""
    own = inputs.copy(dtype)
    return [*call(fn, own), *(x.detach() for x in own.arguments)]


def _least_bytes(workload: Workload, inputs: Inputs, results: Sequence[Tensor]) -> int:
    """Each input and output once. A backward pass reads the inputs and the outputs' gradients."""
    arguments = _bytes(inputs.arguments)
    again = arguments + _bytes(inputs.output_gradients) if workload.backward else 0
    return workload.least_bytes or arguments + _bytes(results) + again


def _input_sets(inputs: Inputs, moved: int) -> list[Inputs]:
    if inputs.arguments[0].is_cpu:
        return [inputs.copy()]
    count = 1 + min(_LEAST_INPUT_BYTES // _bytes(inputs.arguments), _MOST_MOVED_BYTES // moved)
    return [inputs.copy() for _ in range(max(3, count))]


def _replay_seconds(work: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = work()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    # These warm the GPU up, and leave it enough work that it never waits for a busy host.
    for _ in range(10):
        graph.replay()
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    del results
    graph.reset()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) / 1e3


def _wall_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _microseconds(fn: Callable, sets: Sequence[Inputs]) -> float:
    def work() -> list[list[Tensor]]:
        # The results stay alive, or each call would write to the same cached memory.
        return [call(fn, inputs) for inputs in sets]

    with torch.compiler.set_stance("fail_on_recompile"):
        work()
        with collector.paused():  # a finaliser that calls CUDA would spoil the capture
            seconds = _wall_seconds(work) if sets[0].arguments[0].is_cpu else _replay_seconds(work)
    return seconds * 1e6 / len(sets)


def _kernel_times(fn: Callable, sets: Sequence[Inputs]) -> list[dict[str, Any]]:
    """Each kernel's launches and time in one call, in the order of their first launches."""
    on_cpu = sets[0].arguments[0].is_cpu
    activity = ProfilerActivity.CPU if on_cpu else ProfilerActivity.CUDA
    with profile(activities=[activity], acc_events=True) as run:
        results = [call(fn, inputs) for inputs in sets]
        if not on_cpu:
            torch.cuda.synchronize()
    times = defaultdict(list)
    for event in sorted(run.events() or (), key=lambda event: event.time_range.start):
        if on_cpu or event.device_type == DeviceType.CUDA:
            times[event.name].append(event.time_range.elapsed_us())
    return [
        {"name": name[:120], "launches": len(each) / len(results), "us": sum(each) / len(results)}
        for name, each in times.items()
    ]


def free_memory(device: str) -> None:
    if device == "cuda":
        torch.cuda.empty_cache()


def measure(
    workload: Workload, contender: str, device: str, lock: GpuLock, kernel_times: bool
) -> Iterator[dict[str, Any]]:
    """Yields the result's fields as they become known, so that a later crash loses none of them."""
    contenders.reset(workload, lock)
    with lock.shared():
        eager, inputs = build(workload, device)
        free_memory(device)
    fn = contenders.compiled(contender, eager, workload.dynamic, device)
    with lock.shared():
        moved = _least_bytes(workload, inputs, call(fn, inputs.copy()))
        free_memory(device)
    # The check is exclusive too, since few float64 references fit in memory at once.
    with lock.exclusive():
        wrong = None
        if contender != "eager":
            wrong = check.mismatch(
                _observed(fn, inputs),
                _observed(eager, inputs),
                lambda: _observed(eager, inputs, torch.float64),
            )
        us = _microseconds(fn, _input_sets(inputs, moved))
        yield {"us": us, "bytes": moved, **({"mismatch": wrong} if wrong else {})}
        if kernel_times:
            yield {"kernels": _kernel_times(fn, _input_sets(inputs, moved))}
        free_memory(device)
