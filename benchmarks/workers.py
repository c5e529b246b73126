"""Long-lived processes that compile at once and take turns on the GPU, replaced if they die."""

import gc
import multiprocessing
import os
import platform
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks import contenders
from benchmarks.gpu_lock import GpuLock
from benchmarks.measure import free_memory, measure
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Task:
    workload: Workload
    contender: str
    kernel_times: bool = False


def _environment(device: str) -> dict[str, str]:
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": str(torch.version.cuda),
        "python": platform.python_version(),
    }


def _serve(pipe: Connection, lock_path: Path, device: str, timeout: float) -> None:
    """For each task, sends the result's fields and then None."""
    lock = GpuLock(lock_path, device, timeout)
    contenders.install_hooks(lock)
    with lock.shared():
        if device == "cuda":
            # The default stream cannot be captured, and autograd remembers the streams it has seen.
            torch.cuda.set_stream(torch.cuda.Stream())
        environment = _environment(device)
    gc.freeze()
    while True:
        lock.idle()
        if (task := pipe.recv()) is None:
            return
        pipe.send({"environment": environment})
        try:
            for fields in measure(task.workload, task.contender, device, lock, task.kernel_times):
                pipe.send(fields)
        except Exception as failure:
            summary = f"{type(failure).__name__}: {str(failure).strip()}"
            pipe.send({"error": summary[:600], "traceback": traceback.format_exc()[-8000:]})
            # CUDA's errors are sticky, and a failed capture leaves the allocator astray.
            if any(word in summary.lower() for word in ("cuda error", "cuda_error", "captur")):
                os._exit(1)
        gc.collect()
        with lock.shared():
            free_memory(device)
        pipe.send(None)


@dataclass
class _Worker:
    process: Any
    task: Task
    result: dict[str, Any] = field(default_factory=dict)


def _end(process: Any, patience: float) -> int:
    process.join(patience)
    process.kill()
    process.join()
    return process.exitcode


def run(
    tasks: Sequence[Task], jobs: int, device: str, timeout: float, time_limit: float | None
) -> Iterator[tuple[Task, dict[str, Any]]]:
    """Starts the tasks in order and yields each result as it comes, until `time_limit` seconds."""
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    context = multiprocessing.get_context("spawn")
    deadline = None if time_limit is None else time.monotonic() + time_limit
    pending, workers = deque(tasks), dict[Any, _Worker]()
    # Those with nothing left to do stay, since ending a CUDA context may disturb a timing.
    idle: dict[Any, _Worker] = {}

    with tempfile.NamedTemporaryFile(suffix=".lock") as lock_file:
        try:
            while pending or workers:
                while pending and len(workers) < jobs:
                    pipe, theirs = context.Pipe()
                    arguments = (theirs, Path(lock_file.name), device, timeout)
                    workers[pipe] = _Worker(
                        context.Process(target=_serve, args=arguments), pending.popleft()
                    )
                    pipe.send(workers[pipe].task)
                    workers[pipe].process.start()
                    theirs.close()
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    return
                ready: list[Any] = wait(list(workers), left)
                for pipe in ready:
                    worker = workers[pipe]
                    try:
                        fields = pipe.recv()
                    except (EOFError, OSError):
                        status = _end(workers.pop(pipe).process, patience=1)
                        death = f"the worker crashed or timed out (exit status {status})"
                        yield worker.task, {"error": death, **worker.result}
                        continue
                    if fields is not None:
                        worker.result.update(fields)
                        continue
                    yield worker.task, worker.result
                    if pending:
                        workers[pipe] = _Worker(worker.process, pending.popleft())
                        pipe.send(workers[pipe].task)
                    else:
                        idle[pipe] = workers.pop(pipe)
        finally:
            for worker in workers.values():
                worker.process.kill()
            for pipe in idle:
                with suppress(OSError):
                    pipe.send(None)
            for worker in idle.values():
                _end(worker.process, patience=1)
