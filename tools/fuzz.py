"""Compares random programs with eager, bit for bit. The exit status is 1 if any fails.

Each failure is printed, and saved as a script that repeats it. A program that also fails with
`backend="aot_eager"`, which compiles nothing, is listed apart and counts for nothing.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

TESTS = Path(__file__).resolve().parents[1] / "test" / "py"
SECONDS_PER_PROGRAM = 300
SECONDS_PER_REPORT = 15


class Outcome(NamedTuple):
    program: str
    status: str  # "running", "passed", "failed", "untraceable", or "fatal" if the process is lost
    detail: str = ""


class Checker:
    """Compiles and runs programs in this process, on one thread."""

    def __init__(self, device: str, shrink: bool) -> None:
        sys.path.insert(0, str(TESTS))
        import random_programs
        import torch

        from pipeline.targets import cubin

        torch.set_num_threads(1)
        torch.compiler.config.force_disable_caches = True
        warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
        cubin.pool.start = lambda count: None  # the cores belong to the other jobs
        self.torch, self.search = torch, random_programs.search
        self.device, self.shrink, self.count = device, shrink, 0

    def __call__(self, seed: str, announce: Callable[[Outcome], None]) -> Outcome:
        outcomes = {}

        def fails(program: Any) -> bool:
            if any(outcome.status == "fatal" for outcome in outcomes.values()):
                return False
            announce(Outcome(repr(program), "running"))
            outcomes[program] = self.judge(program)
            return outcomes[program].status in ("failed", "fatal")

        try:
            smallest = self.search(seed, fails, self.shrink)
        except Exception:  # the generator's fault, which need not end the run
            return Outcome(f"# No program for the seed {seed}", "failed", traceback.format_exc())
        if not outcomes:  # Hypothesis drew its simplest program twice
            return self(f"{seed}+", announce)
        first, *_, last = 2 * list(outcomes.values())
        self.count += 1
        if self.count == 1:
            gc.collect()
            gc.freeze()  # or every full collection would walk all of PyTorch's modules
        return last if last.status == "fatal" else outcomes.get(smallest, first)

    def judge(self, program: Any) -> Outcome:
        if not (error := self.error_of(program)):
            return Outcome(repr(program), "passed")
        try:
            self.torch.ones(1, device=self.device).item()
        except RuntimeError:  # a fault on the GPU spoils every later call
            return Outcome(repr(program), "fatal", error)
        reference = partial(self.torch.compile, backend="aot_eager", fullgraph=True)
        with mock.patch("pipeline.compile", lambda function, **_: reference(function)):
            theirs = self.error_of(program)
        # A program that eager refuses is the generator's fault, and must not go unseen.
        is_theirs = theirs and "expected = _run(" not in theirs
        return Outcome(repr(program), "untraceable" if is_theirs else "failed", error)

    def error_of(self, program: Any) -> str:
        try:
            program.check(self.device)
        except Exception:
            return traceback.format_exc()
        return ""


def serve(pipe: Connection, device: str, shrink: bool) -> None:
    checker = Checker(device, shrink)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(checker(pipe.recv(), pipe.send))


class Worker:
    """A process with a `Checker`, and the last that was heard of it."""

    def __init__(self, device: str, shrink: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, device, shrink), daemon=True)
        self.process.start()
        theirs.close()
        self.program, self.heard, self.is_busy = "", time.monotonic(), False

    def begin(self, seed: str) -> None:
        self.program, self.heard, self.is_busy = "", time.monotonic(), True
        self.pipe.send(seed)

    def poll(self) -> Outcome | None:
        try:
            while self.pipe.poll():
                outcome = self.pipe.recv()
                self.program, self.heard = outcome.program, time.monotonic()
                if outcome.status != "running":
                    self.is_busy = False
                    return outcome
        except (EOFError, ConnectionError):
            self.process.join()
            if not self.program:
                sys.exit("a worker died before it had drawn a program")
            return Outcome(self.program, "fatal", f"exit status {self.process.exitcode}")
        if time.monotonic() - self.heard > SECONDS_PER_PROGRAM:
            return Outcome(self.program, "fatal", f"no result in {SECONDS_PER_PROGRAM} s")
        return None


class Run:
    """Hands out seeds until enough distinct programs are checked, and keeps the score."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags, self.start, self.reported = flags, time.monotonic(), 0.0
        self.seeds: Iterator[str] = (f"{flags.seed}:{n}" for n in itertools.count())
        self.checked: set[str] = set()
        self.failures: dict[str, Path] = {}
        self.untraceable: dict[str, Path] = {}

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    @property
    def remaining(self) -> int:
        is_over = self.seconds > self.flags.time_limit or self.is_broken
        return 0 if is_over else self.flags.count - len(self.checked)

    @property
    def is_broken(self) -> bool:
        """Whether too many programs fail without the compiler for PyTorch's bugs to explain."""
        return len(self.untraceable) > 10 + len(self.checked) // 10

    def note(self, outcome: Outcome) -> None:
        if outcome.status != "untraceable":
            self.checked.add(outcome.program)
        if outcome.status != "passed":
            kept = self.untraceable if outcome.status == "untraceable" else self.failures
            if outcome.program not in kept:
                kept[outcome.program] = self.save(outcome)
                print(f"{outcome.status}: {kept[outcome.program]}", flush=True)
        if self.seconds - self.reported > SECONDS_PER_REPORT:
            self.reported = self.seconds
            print(self.score(), flush=True)

    def save(self, outcome: Outcome) -> Path:
        self.flags.out = self.flags.out or Path(tempfile.mkdtemp(prefix="fuzz"))
        self.flags.out.mkdir(parents=True, exist_ok=True)
        number = len(self.failures) + len(self.untraceable)
        path = self.flags.out / f"{outcome.status}_{self.flags.seed}_{number}.py"
        remarks = "".join(f"# {line}\n" for line in outcome.detail.strip().splitlines()[-16:])
        path.write_text(f"{outcome.program}\n{remarks}")
        return path

    def score(self) -> str:
        return (
            f"{len(self.checked)} distinct programs checked in {self.seconds:.0f} s: "
            f"{len(self.failures)} failed; {len(self.untraceable)} more fail without the compiler"
        )

    def in_this_process(self) -> None:
        checker = Checker(self.flags.device, self.flags.shrink)
        while self.remaining > 0:
            self.note(outcome := checker(next(self.seeds), lambda _: None))
            if outcome.status == "fatal":
                print("stopping, as the GPU is of no more use to this process")
                return

    def in_workers(self) -> None:
        start = partial(Worker, self.flags.device, self.flags.shrink)
        workers = [start() for _ in range(self.flags.jobs)]
        while self.remaining > 0:
            for number, worker in enumerate(workers):
                if worker.is_busy and (outcome := worker.poll()):
                    self.note(outcome)
                    if outcome.status == "fatal":
                        worker.process.kill()
                        worker = workers[number] = start()
                if not worker.is_busy and sum(w.is_busy for w in workers) < self.remaining:
                    worker.begin(next(self.seeds))
            wait([worker.pipe for worker in workers if worker.is_busy], timeout=1)
        for worker in workers:
            worker.pipe.close()
        deadline = time.monotonic() + 5
        for worker in workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="of distinct programs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes; 1 means this one")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--time-limit", type=float, default=float("inf"), help="in seconds")
    parser.add_argument("--shrink", action="store_true", help="minutes for each failure")
    parser.add_argument("--out", type=Path, help="the folder for failures; else a temporary one")
    flags = parser.parse_args()
    if flags.count < 1 or flags.jobs < 1:
        parser.error("--count and --jobs must be at least 1")
    os.environ.setdefault("PIPELINE_VERIFY", "0")
    os.environ["OMP_NUM_THREADS"] = "1"
    if flags.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # beside a GPU, CPU tensors are not interpreted
    run = Run(flags)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PIPELINE_CACHE_DIR=cache, PIPELINE_CACHE_MB="0")
        run.in_this_process() if flags.jobs == 1 else run.in_workers()
    for path in run.failures.values():
        print(f"\n{path.read_text()}# To replay: PYTHONPATH={TESTS}:$PYTHONPATH python {path}")
    print(run.score())
    return int(bool(run.failures) or run.is_broken or not run.checked)


if __name__ == "__main__":
    sys.exit(main())
