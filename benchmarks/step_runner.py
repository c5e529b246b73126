"""Runs the processes of `steps.py` side by side, and keeps them from disturbing each other.

While one times its steps, all the others are stopped, with their compile workers. It then has the
GPU and the cores to itself. Those pauses are taken out of the others' compile times.
"""

import multiprocessing
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any

from benchmarks.step_cases import CASES
from benchmarks.step_worker import COMPILE_WORKERS, Job, serve

_CHECKS_AT_ONCE = 3  # each holds a float32 run of a model
_LONGEST_TIMING = 20.0  # seconds
_SETTLING = 0.02  # seconds, for the work that stopped processes left on the GPU

Result = tuple[str, str, dict[str, Any]]  # the case, the contender and some fields


@dataclass(eq=False)
class _Child:
    job: Job
    process: Any
    pipe: Any
    since: float  # when it began, or last had to wait
    has_group: bool = False
    wants: str | None = None
    holds: str | None = None
    has_compiled: bool = False

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            (os.killpg if self.has_group else os.kill)(self.process.pid, number)


class Runner:
    """At most `compilers` cold compiles run at once, and about as many warm processes."""

    def __init__(self, jobs: Sequence[Job], compilers: int, timeout: float) -> None:
        self.environment: dict[str, str] = {}
        self._pending = {False: deque(jobs), True: deque[Job]()}  # by whether they are warm
        self._turns = {"compile": compilers, "check": _CHECKS_AT_ONCE, "time": 1}
        self._timeout = timeout
        self._children: list[_Child] = []
        self._pauses: list[tuple[float, float]] = []
        self._timing: tuple[_Child, float] | None = None

    def results(self, time_limit: float | None) -> Iterator[Result]:
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS=str(COMPILE_WORKERS), OMP_NUM_THREADS="1")
        deadline = time.monotonic() + (time_limit or float("inf"))
        try:
            while self.unfinished and time.monotonic() < deadline:
                self._start_some()
                self._grant_turns()
                ready = wait([child.pipe for child in self._children], 0.5)
                for child in list(self._children):
                    if child.pipe in ready:
                        yield from self._receive(child)
                    elif self._is_overdue(child):
                        yield from self._end(child, "it timed out")
        finally:
            for child in self._children:
                child.signal(signal.SIGKILL)

    @property
    def unfinished(self) -> int:
        return len(self._children) + sum(map(len, self._pending.values()))

    def _start_some(self) -> None:
        """Cold jobs start early, so that one has its model built when a turn to compile is free."""
        compilers = self._turns["compile"]
        while not self._timing:
            cold = sum(not c.job.is_warm and not c.has_compiled for c in self._children)
            warm = sum(child.job.is_warm for child in self._children)
            if self._pending[False] and cold < compilers + (compilers + 1) // 2:
                self._start(self._pending[False].popleft())
            elif self._pending[True] and warm < compilers + max(compilers - cold, 0):
                self._start(self._pending[True].popleft())
            else:
                return

    def _start(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, job))
        process.start()
        theirs.close()
        self._children.append(_Child(job, process, pipe, time.monotonic()))

    def _grant_turns(self) -> None:
        held = Counter(child.holds for child in self._children)
        for child in self._children:
            if child.wants and not self._timing and held[child.wants] < self._turns[child.wants]:
                held[child.wants] += 1
                child.holds, child.wants, child.since = child.wants, None, time.monotonic()
                if child.holds == "time":
                    self._timing = child, time.monotonic()
                    self._signal_others(child, signal.SIGSTOP)
                    time.sleep(_SETTLING)
                with suppress(OSError):
                    child.pipe.send(None)

    def _signal_others(self, child: _Child, number: int) -> None:
        for other in self._children:
            if other is not child:
                other.signal(number)

    def _release(self, child: _Child) -> None:
        child.has_compiled |= child.holds == "compile"
        child.holds = None
        if self._timing and self._timing[0] is child:
            self._signal_others(child, signal.SIGCONT)
            self._pauses.append((self._timing[1], time.monotonic()))
            self._timing = None

    def _running_seconds(self, start: float, end: float) -> float:
        paused = sum(max(min(end, b) - max(start, a), 0) for a, b in self._pauses)
        return end - start - paused

    def _is_overdue(self, child: _Child) -> bool:
        now = time.monotonic()
        if self._timing:
            limit = _LONGEST_TIMING if child.job.setting.device == "cuda" else self._timeout
            return self._timing[0] is child and now - self._timing[1] > limit
        return not child.wants and self._running_seconds(child.since, now) > self._timeout

    def _receive(self, child: _Child) -> Iterator[Result]:
        job = child.job
        try:
            kind, content = child.pipe.recv()
        except (EOFError, OSError):
            yield from self._end(child, "its process crashed")
            return
        if kind == "started":
            child.has_group = True
        elif kind == "begin":
            child.wants = content
        elif kind == "end":
            self._release(child)
        elif kind == "environment":
            self.environment = content
        elif kind == "result":
            yield job.case, *content
        elif kind == "span":
            name, start, end = content
            if not job.is_warm and CASES[job.case].is_model:
                self._pending[True].append(replace(job, is_warm=True))
            yield job.case, job.contender, {name: self._running_seconds(start, end)}
        else:
            yield from self._end(child, None)

    def _end(self, child: _Child, error: str | None) -> Iterator[Result]:
        child.signal(signal.SIGKILL)  # a tidy exit takes seconds, and has nothing to save
        child.process.join(5)
        self._children.remove(child)
        self._release(child)
        if error:
            stage = "replay" if child.job.is_warm else "step"
            yield child.job.case, child.job.contender, {f"{stage}_error": error}
