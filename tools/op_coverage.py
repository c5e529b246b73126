"""Runs PyTorch's operator suite, `op_db`, through the compiler, and writes docs/ops.md.

The exit status is 1 if any result is wrong or anything crashes.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CASES = ("float32", "bfloat16", "int64", "gradient", "strided")
WITH_GRADIENTS = CASES[-2:]
STATUSES = {
    "compiled": "Generated kernels, views and library calls only",
    "fallback": "Right, with some op left to PyTorch",
    "strides": "Right, in other strides than eager's",
    "break": "Right, with a graph break",
    "untraceable": 'Also fails with `backend="aot_eager"`, which compiles nothing',
    "wrong": "Wrong result",
    "crash": "Crash",
    "none": "Not supported by eager",
}
FAILURES = ("wrong", "crash")
TABLE = Path(__file__).parents[1] / "docs" / "ops.md"
SECONDS_PER_CASE = 120

Results = dict[str, dict[str, tuple[str, str]]]  # by entry and case: the status and a detail


class Worker:
    """A process that checks one case at a time, and is replaced if it dies or hangs."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._start()

    def _start(self) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by `stop`)
        command = [sys.executable, str(Path(__file__).with_name("op_check.py")), self.device]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        if not (reply := self._reply()):
            raise RuntimeError(f"cannot load op_db: {self.stop()}")
        self.names: list[str] = json.loads(reply)

    def _reply(self) -> str:
        assert self.process.stdout
        timer = threading.Timer(SECONDS_PER_CASE, self.process.kill)
        timer.start()
        try:
            return self.process.stdout.readline()
        finally:
            timer.cancel()

    def check(self, name: str, case: str) -> tuple[str, str]:
        print(name, case, file=self.process.stdin, flush=True)
        if reply := self._reply():
            status, detail = json.loads(reply)
            return status, detail
        last_words = self.stop()
        self._start()
        return "crash", last_words

    def stop(self) -> str:
        """Ends the process, and returns its exit status and the last that it printed."""
        self.process.kill()
        self.process.communicate()
        with self.log:
            self.log.seek(0)
            return f"exit status {self.process.returncode}: {self.log.read()[-600:]}"


def run(
    select: Callable[[list[str]], Iterable[tuple[str, str]]],
    device: str,
    jobs: int = 1,
    report: Callable[[str, str, str, str], None] = lambda *result: None,
) -> Results:
    """Checks the (entry, case) pairs that `select` picks, given the names of all entries."""
    results: Results = {}
    with ThreadPoolExecutor(jobs) as threads:
        workers = list(threads.map(Worker, [device] * jobs))
        pending: deque[tuple[str, str] | None] = deque([*select(workers[0].names), *[None] * jobs])

        def feed(worker: Worker) -> None:
            try:
                for name, case in iter(pending.popleft, None):
                    result = results.setdefault(name, {})[case] = worker.check(name, case)
                    report(name, case, *result)
            finally:
                worker.stop()

        list(threads.map(feed, workers))
    return results


def share(names: list[str], count: int, seed: int = 0) -> list[tuple[str, str]]:
    """`count` pairs of an entry and a case, the same on every run."""
    return random.Random(seed).sample([(name, case) for name in names for case in CASES], count)


def failures(results: Results) -> list[str]:
    return [
        f"{name} {case}: {status}: {detail}"
        for name, cases in sorted(results.items())
        for case, (status, detail) in cases.items()
        if status in FAILURES
    ]


def worst(cases: dict[str, tuple[str, str]]) -> str:
    """An entry's status. A fallback in its gradient alone does not count against it."""
    found = {
        status
        for case, (status, _) in cases.items()
        if case not in WITH_GRADIENTS or status in (*FAILURES, "strides")
    }
    return max(found - {"none"}, key=list(STATUSES).index, default="none")


def counts(results: Results) -> list[str]:
    columns = [Counter(map(worst, results.values()))]
    columns += [Counter(r[case][0] for r in results.values() if case in r) for case in CASES]
    rows = [["", "Entries", *CASES], ["---", *["--:"] * len(columns)]]
    rows += [[text, *(str(c[status]) for c in columns)] for status, text in STATUSES.items()]
    return [f"| {' | '.join(row)} |" for row in rows]


def document(results: Results, device: str) -> str:
    where = "on a GPU" if device == "cuda" else "in the interpreter"
    introduction = (
        f"The {len(results)} entries of PyTorch's operator suite, `op_db`, compared with eager "
        f"{where}. `python tools/op_coverage.py --device {device}` writes this page. Each entry "
        "runs up to three samples in each of float32, bfloat16 and int64, and three more with "
        "float32 gradients. A last three, the strided case, have permuted or gapped inputs, and "
        "the strides of their results are compared too. Their values may instead match eager's on "
        "the plain inputs, since eager is wrong in some strides. Results must alias arguments as "
        "eager's do. Random and uninitialised results are compared by shape and dtype only. "
        "An index from `median`, `nanmedian` or `kthvalue` may be that of any equal element. "
        "An entry counts under its worst dtype, and * marks one whose gradient leaves some op to "
        "PyTorch or cannot be traced whole."
    )
    lines = ["# Supported ops", "", _wrapped(introduction).replace(" * ", " \\* "), ""]
    lines += counts(results)
    for status, text in STATUSES.items():
        names = [
            f"`{name}`"
            + "\\*" * (status == "compiled" and cases["gradient"][0] not in (status, "none"))
            for name, cases in sorted(results.items())
            if worst(cases) == status
        ]
        if names:
            lines += ["", f"## {text}", "", _wrapped(", ".join(names))]
    return "\n".join(lines) + "\n"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: the GPU, if any")
    parser.add_argument("--jobs", type=int, default=min(16, len(os.sched_getaffinity(0))))
    parser.add_argument("--only", metavar="REGEX", help="matches all of `ENTRY` or `ENTRY:CASE`")
    parser.add_argument("--output", type=Path, default=TABLE, help="not written with --only")
    parser.add_argument("--verbose", action="store_true", help="print every result as it comes")
    settings = parser.parse_args()
    if settings.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        wanted = re.compile(settings.only or ".*").fullmatch
    except re.error as error:
        parser.error(f"--only: {error}")
    if not settings.only and not settings.output.parent.is_dir():
        parser.error(f"--output: there is no folder {settings.output.parent}")
    device = settings.device or default_device()

    def select(names: list[str]) -> list[tuple[str, str]]:
        return [(n, case) for n in names for case in CASES if wanted(n) or wanted(f"{n}:{case}")]

    def report(name: str, case: str, status: str, detail: str) -> None:
        if status in (*FAILURES, "strides") or (settings.verbose and status != "none"):
            print(f"{status} {name}:{case} {detail}\n", end="", flush=True)

    results = run(select, device, settings.jobs, report)
    if not results:
        parser.error(f"no entry matches {settings.only!r}")
    print("\n".join(counts(results)))
    if not settings.only:
        settings.output.write_text(document(results, device))
    return 1 if failures(results) else 0


if __name__ == "__main__":
    sys.exit(main())
