"""The compilers that are compared, and the hooks that let several of them share a GPU.

A first call compiles, tunes and runs. The hooks release the GPU while it compiles, and take it
exclusively for each configuration that Inductor times, in its default mode as in its tuned one.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

import pipeline
from benchmarks.gpu_lock import GpuLock
from benchmarks.workloads import Workload

TITLES = {
    "eager": "Eager",
    "inductor": "Inductor",
    "tuned": "Tuned",
    "max-autotune": "max-autotune",
    "pipeline": "pipeline",
    "pipeline-generate": "All products generated",
}
_TUNING = {"coordinate_descent_tuning": True, "max_autotune_pointwise": True}


def with_schedule(rank: int) -> str:
    """The contender that gives each kernel the schedule that the cost model ranks here."""
    return f"pipeline:{rank}" if rank else "pipeline"


def _run_inside(owner: Any, name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def install_hooks(lock: GpuLock) -> None:
    """Covers the compiling and tuning that happen at a kernel's first launch."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    from pipeline.targets import triton_private

    _run_inside(CachingAutotuner, "bench", lock.exclusive)
    _run_inside(AlgorithmSelectorCache, "benchmark", lock.exclusive)
    _run_inside(CachingAutotuner, "_precompile_config", lock.released)
    _run_inside(triton_private, "compile_ttir", lock.released)


def reset(workload: Workload, lock: GpuLock) -> None:
    """Forgets earlier compiles, and has the next ones, backward too, release the GPU."""
    from torch._dynamo.callback import on_compile_end, on_compile_start

    torch.compiler.reset()
    # Else a dynamic graph may come from the cache, with kernels chosen for other sizes.
    torch.compiler.config.cache_key_tag = workload.name
    resumes: list[Callable[[], None]] = []
    on_compile_start(lambda _: resumes.append(lock.suspend()))
    on_compile_end(lambda _: resumes.pop()())


def compiled(contender: str, fn: Callable, dynamic: bool, device: str) -> Callable:
    name, _, rank = contender.partition(":")
    if name == "eager":
        return fn
    if name.startswith("pipeline"):
        options: dict[str, Any] = {"fallback": "error"}
        if name == "pipeline-generate":
            options["products"] = "generate"
        if rank:
            options["schedule"] = int(rank)
        if device == "cpu":
            options["interpret"] = True
        return pipeline.compile(fn, fullgraph=True, dynamic=dynamic, options=options)
    if device == "cpu":
        return torch.compile(fn, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    if name == "max-autotune":
        return torch.compile(fn, fullgraph=True, dynamic=dynamic, mode=f"{name}-no-cudagraphs")
    tuning: Any = dict(_TUNING) if name == "tuned" else None
    return torch.compile(fn, fullgraph=True, dynamic=dynamic, options=tuning)
