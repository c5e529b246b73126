"""One process of `steps.py`: a case and a contender, with a cold cache or a warm one.

It sends its results as they come, and asks its parent for turns: to compile, to check, and to time.
"""

import gc
import os
import platform
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import pipeline
from benchmarks.step_cases import CASES, Compiler, Setting, TinyCall

COMPILE_WORKERS = 3
_ROUNDS, _ROUND_SECONDS = 5, 0.05
_WARM_UP_STEPS = 4  # CUDA graphs are recorded in these


@dataclass(frozen=True)
class Job:
    case: str
    contender: str
    is_warm: bool
    with_eager: bool
    setting: Setting
    folder: Path  # of the caches, which the cold job and the warm one share
    freezing: bool = False


def _compiler(job: Job, mode: str) -> Compiler:
    device = job.setting.device
    if job.contender == "pipeline":
        options = {"fallback": "error", "mode": mode, "interpret": device == "cpu"}
        options["freezing"] = job.freezing
        return partial(pipeline.compile, fullgraph=True, options=options)
    if device == "cpu":
        return partial(torch.compile, fullgraph=True, backend="aot_eager")
    return partial(torch.compile, fullgraph=True, mode=mode)


def _uncompiled(fn: Any, fullgraph: bool = True) -> Any:
    return fn


class _Worker:
    def __init__(self, pipe: Connection, job: Job) -> None:
        self.pipe, self.job, self.case = pipe, job, CASES[job.case]
        self.on_gpu = job.setting.device == "cuda"

    def send(self, contender: str | None = None, **fields: Any) -> None:
        self.pipe.send(("result", (contender or self.job.contender, fields)))

    @contextmanager
    def turn(self, kind: str) -> Iterator[None]:
        self.pipe.send(("begin", kind))
        self.pipe.recv()
        try:
            yield
        finally:
            self.pipe.send(("end", kind))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """A failure costs only the results of its own stage."""
        try:
            yield
        except Exception as failure:
            summary = f"{type(failure).__name__}: {str(failure).strip()}"[:600]
            self.send(**{f"{name}_error": summary, f"{name}_traceback": traceback.format_exc()})

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def free(self) -> None:
        gc.collect()
        if self.on_gpu:
            torch.cuda.empty_cache()

    def run(self) -> None:
        job, mode = self.job, self.case.mode
        self.trial = self.case.trial(job.setting)
        self.wait()
        if job.is_warm:
            with self.stage("warm"):
                self.first_call("warm", mode)
            torch.compiler.reset()
            self.free()
            with self.stage("replay"):
                self.measure("replay", self.stepper("reduce-overhead"))
            return
        with self.stage("step"):
            with self.turn("compile"):
                run = self.first_call("cold", mode)
            self.measure("step", run)
        if job.contender == "pipeline" and isinstance(self.trial, TinyCall):
            with self.stage("exported"):
                self.measure("exported", self.trial.stepper(self.exported))
        if job.with_eager:
            with self.stage("eager"):
                self.measure("step", self.trial.stepper(_uncompiled), "eager")

    def stepper(self, mode: str) -> Callable[[], object]:
        return self.trial.stepper(_compiler(self.job, mode))

    def exported(self, fn: Callable) -> Any:
        options = {"fallback": "error", "interpret": not self.on_gpu}
        return pipeline.export(fn, self.trial.arguments, options=options)

    def binaries(self) -> int:
        """How many kernels Triton has compiled for this contender's cache."""
        pattern = "pipeline/kernels/**/*" if self.job.contender == "pipeline" else "**/*.cubin"
        return sum(path.is_file() for path in self.job.folder.glob(pattern))

    def first_call(self, name: str, mode: str) -> Callable[[], object]:
        before, start = self.binaries(), time.monotonic()
        run = self.stepper(mode)
        run()
        self.wait()
        self.pipe.send(("span", (f"{name}_seconds", start, time.monotonic())))
        self.send(**{f"{name}_compiles": self.binaries() - before})
        return run

    def measure(self, name: str, run: Callable[[], object], contender: str | None = None) -> None:
        for _ in range(_WARM_UP_STEPS if self.on_gpu else 1):
            run()
        self.wait()
        gc.collect()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        with self.turn("time"):
            seconds = self.seconds(run)
        peak = torch.cuda.max_memory_allocated() if self.on_gpu else None
        self.send(contender, **{f"{name}_ms": 1e3 * seconds, f"{name}_peak_bytes": peak})
        self.free()
        if contender is None:
            with self.turn("check"):
                try:
                    self.send(**{f"{name}_mismatch": self.trial.mismatch()})
                finally:
                    self.free()

    def seconds(self, run: Callable[[], object]) -> float:
        """The median over rounds of a step's wall time. The first round warms the GPU up."""

        def per_step(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                run()
            self.wait()
            return (time.perf_counter() - start) / count

        rough = per_step(1)
        if not self.on_gpu:
            return rough
        if rough > 4 * _ROUND_SECONDS:
            return min(rough, per_step(1))
        rough = per_step(round(_ROUND_SECONDS / rough) + 1)
        return statistics.median(
            per_step(round(_ROUND_SECONDS / rough) + 1) for _ in range(_ROUNDS)
        )


def _environment(device: str) -> dict[str, str]:
    from importlib.metadata import version

    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "torch": str(torch.__version__),
        "triton": version("triton"),
        "transformers": version("transformers"),
        "python": platform.python_version(),
    }


def serve(pipe: Connection, job: Job) -> None:
    os.setpgid(0, 0)  # so that the parent can pause it together with its compile workers
    pipe.send(("started", None))
    for variable, name in [("TORCHINDUCTOR", "inductor"), ("TRITON", "triton")]:
        os.environ[f"{variable}_CACHE_DIR"] = str(job.folder / name)
    os.environ["PIPELINE_CACHE_DIR"] = str(job.folder / "pipeline")
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    if job.contender == "pipeline":
        from pipeline.targets import workers

        workers._MOST_WORKERS = COMPILE_WORKERS
    elif job.freezing:  # Dynamo must know it too, and sees no option of `torch.compile`
        from torch._inductor import config

        config.freezing = True
    worker = _Worker(pipe, job)
    with worker.stage("warm" if job.is_warm else "step"):
        worker.run()
    with worker.stage("environment"):
        pipe.send(("environment", _environment(job.setting.device)))
    pipe.send(("done", None))
