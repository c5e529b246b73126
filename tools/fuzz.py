"""Compares random programs with eager. The exit status is 1 if any fails.

Each failure is saved as a script that repeats it, and the shortest of each name is printed. A fault
that PyTorch's tracing has with no compiler behind it is set apart by name, and counts for nothing.
"""

import argparse
import faulthandler
import gc
import io
import itertools
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

TESTS = Path(__file__).resolve().parents[1] / "test" / "py"
KINDS = (
    *("inference", "gradients", "checkpoints", "buffers", "sizes"),
    *("overlaps", "aliases", "attention", "indices", "export", "softmax"),
)
SECONDS_PER_PROGRAM = 120  # after which a process prints its stack and ends
SECONDS_PER_REPORT = 15


class Outcome(NamedTuple):
    program: str
    status: str  # "running", or that of a `verdicts.Verdict`; "fatal" also if the process is lost
    name: str = ""
    detail: str = ""


class Job(NamedTuple):
    kind: str
    seed: str


class Checker:
    """Compiles and runs programs in this process, on one thread."""

    def __init__(self, device: str, shrink: bool) -> None:
        sys.path.insert(0, str(TESTS))
        import random_programs
        import torch
        import verdicts

        from pipeline.targets import cubin

        torch.set_num_threads(1)
        torch.compiler.config.force_disable_caches = True
        warnings.simplefilter("ignore")
        logging.disable()  # PyTorch logs each error that it also raises
        cubin.pool.start = lambda count: None  # the cores belong to the other jobs
        self.verdicts, self.search = verdicts, random_programs.search
        self.device, self.shrink, self.count = device, shrink, 0

    def __call__(self, job: Job, announce: Callable[[Outcome], None]) -> Outcome:
        outcomes: dict[Any, Outcome] = {}
        watch = partial(faulthandler.dump_traceback_later, SECONDS_PER_PROGRAM, exit=True)
        watch()

        def fails(program: Any) -> bool:
            if any(outcome.status == "fatal" for outcome in outcomes.values()):
                return False
            announce(Outcome(repr(program), "running"))
            watch()
            with redirect_stderr(io.StringIO()):  # where a failed export prints its graph
                outcome = Outcome(repr(program), *self.verdicts.judge(program, self.device))
            outcomes[program] = outcome
            is_alike = outcome.name == next(iter(outcomes.values())).name
            return is_alike and outcome.status in ("failed", "fatal")

        try:
            smallest = self.search(job.seed, fails, self.shrink, self.verdicts.STRATEGIES[job.kind])
        except Exception:  # the generator's fault, which need not end the run
            return Outcome(f"# {job}", "failed", "no program was drawn", traceback.format_exc())
        finally:
            faulthandler.cancel_dump_traceback_later()
        if not outcomes:  # Hypothesis drew its simplest program twice
            return self(Job(job.kind, f"{job.seed}+"), announce)
        first, *_, last = 2 * list(outcomes.values())
        self.count += 1
        if self.count in (1, 20):
            gc.collect()
            gc.freeze()  # or every full collection would walk all of PyTorch's modules
        return last if last.status == "fatal" else outcomes.get(smallest, first)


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
        self.has_spoken, self.is_busy = False, False

    def begin(self, job: Job) -> None:
        self.job, self.program, self.is_busy = job, f"# {job}", True
        self.pipe.send(job)

    def poll(self) -> Outcome | None:
        try:
            while self.pipe.poll():
                outcome = self.pipe.recv()
                self.program, self.has_spoken = outcome.program, True
                if outcome.status != "running":
                    self.is_busy = False
                    return outcome
        except (EOFError, ConnectionError):
            self.process.join()
            if not self.has_spoken:
                sys.exit("a worker died before it had drawn a program")
            ending = f"the process hung or died, with exit status {self.process.exitcode}"
            return Outcome(self.program, "fatal", ending)
        return None


class Run:
    """Hands out seeds until enough distinct programs are checked, and keeps the score."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags, self.start, self.reported = flags, time.monotonic(), 0.0
        kinds = enumerate(itertools.cycle(flags.kinds))
        self.jobs: Iterator[Job] = (Job(kind, f"{flags.seed}:{n}") for n, kind in kinds)
        self.seen: set[str] = set()
        self.counts: Counter[tuple[str, str]] = Counter()  # by kind and status
        self.saved: dict[tuple[str, str, str], list[Path]] = {}  # by status, kind and name

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def total(self, *statuses: str) -> int:
        return sum(count for (_, status), count in self.counts.items() if status in statuses)

    @property
    def remaining(self) -> int:
        is_over = self.seconds > self.flags.seconds or self.is_broken
        return 0 if is_over else self.flags.count - self.total("passed", "failed")

    @property
    def is_broken(self) -> bool:
        """Whether too many programs fail without the compiler for PyTorch's bugs to explain."""
        return self.total("apart") > 20 + self.total("passed", "failed")

    def note(self, job: Job, outcome: Outcome) -> None:
        if outcome.program not in self.seen:
            self.seen.add(outcome.program)
            status = outcome.status.replace("fatal", "failed")
            self.counts[job.kind, status] += 1
            if status != "passed":
                path = self.save(f"{status}_{job.kind}_{job.seed.replace(':', '_')}", outcome)
                self.saved.setdefault((status, job.kind, outcome.name), []).append(path)
        if self.seconds - self.reported > SECONDS_PER_REPORT:
            self.reported = self.seconds
            print(self.score(), flush=True)

    def save(self, name: str, outcome: Outcome) -> Path:
        self.flags.out = self.flags.out or Path(tempfile.mkdtemp(prefix="fuzz"))
        self.flags.out.mkdir(parents=True, exist_ok=True)
        path = self.flags.out / f"{name}.py"
        lines = (outcome.detail or outcome.name).strip().splitlines()[-16:]
        path.write_text(outcome.program + "\n" + "".join(f"# {line}\n" for line in lines))
        return path

    def score(self) -> str:
        return (
            f"{self.total('passed', 'failed')} distinct programs checked in {self.seconds:.0f} s: "
            f"{self.total('failed')} failed; {self.total('apart')} more are set apart"
        )

    def summary(self) -> Iterator[str]:
        groups = [
            (*key, len(paths), min(paths, key=lambda path: path.stat().st_size))
            for key, paths in sorted(self.saved.items())
        ]
        for status, kind, name, _, shortest in groups:
            if status == "failed":
                yield f"# Failed in {kind}: {name}\n{shortest.read_text()}"
        for status, kind, name, count, shortest in groups:
            yield f"{count:4} {status:6} {kind:11} {name} ({shortest.name})"
        if groups:
            yield f"To replay: PYTHONPATH={TESTS}:$PYTHONPATH python {self.flags.out}/NAME.py\n"
        statuses = "passed", "failed", "apart"
        yield " " * 12 + "".join(f"{status:>8}" for status in statuses)
        for kind in dict.fromkeys(self.flags.kinds):
            yield f"{kind:12}" + "".join(f"{self.counts[kind, status]:8}" for status in statuses)
        yield self.score()

    def in_this_process(self) -> None:
        checker = Checker(self.flags.device, self.flags.shrink)
        while self.remaining > 0:
            job = next(self.jobs)
            self.note(job, outcome := checker(job, lambda _: None))
            if outcome.status == "fatal":
                print("stopping, as the GPU is of no more use to this process")
                return

    def in_workers(self) -> None:
        start = partial(Worker, self.flags.device, self.flags.shrink)
        workers = [start() for _ in range(self.flags.jobs)]
        while self.remaining > 0:
            for number, worker in enumerate(workers):
                if worker.is_busy and (outcome := worker.poll()):
                    self.note(worker.job, outcome)
                    if outcome.status == "fatal":
                        worker.process.kill()
                        worker = workers[number] = start()
                if not worker.is_busy and sum(w.is_busy for w in workers) < self.remaining:
                    worker.begin(next(self.jobs))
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
    parser.add_argument("--seconds", type=float, default=float("inf"), help="a limit on the run")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="drawn in turn")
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
    print(*run.summary(), sep="\n")
    return int(bool(run.total("failed")) or run.is_broken or not run.total("passed"))


if __name__ == "__main__":
    sys.exit(main())
