"""What the benchmarks share: their options, the run, and the report of its results."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, workers
from benchmarks.workloads import Workload

_MOST_JOBS = 14  # each holds a CUDA context and a workload's inputs


@dataclass
class Report:
    """`results[workload][contender]` has `us` and `bytes`, and perhaps `mismatch` or `error`."""

    environment: dict[str, str] = field(default_factory=dict)
    bytes_per_second: float | None = None
    results: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    products_us: dict[str, float] = field(default_factory=dict)  # the least, of those with `flops`

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.tmp")
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.replace(path)

    def us(self, workload: str, contender: str) -> float | None:
        """The time of a contender, or of "floor". Ours counts only if its results are right."""
        results = self.results.get(workload, {})
        if contender == "floor":
            moved = next((each["bytes"] for each in results.values() if "bytes" in each), None)
            moving = quotient(moved, self.bytes_per_second)
            return moving and max(1e6 * moving, self.products_us.get(workload, 0))
        result = results.get(contender, {})
        return None if "mismatch" in result and _is_ours(contender) else result.get("us")

    def ratio(self, workload: str, slow: str, fast: str) -> float | None:
        return quotient(self.us(workload, slow), self.us(workload, fast))

    def heading(self) -> str:
        about = dict(self.environment)
        device = about.pop("device", "no device")
        parts = [device, *(f"{name} {version}" for name, version in about.items())]
        if self.bytes_per_second:
            parts.append(f"{self.bytes_per_second / 1e12:.3g} TB/s")
        note = ". A check of the harness: aot_eager stands in for Inductor" * (device == "CPU")
        return f"{', '.join(parts)}{note}."

    def problems(self) -> list[tuple[str, str, str]]:
        return [
            (workload, contender, _problem(result))
            for workload, results in self.results.items()
            for contender, result in results.items()
            if _problem(result)
        ]


def _is_ours(contender: str) -> bool:
    return contender.startswith("pipeline")


def _problem(result: dict[str, Any]) -> str:
    if "mismatch" in result:
        return f"wrong: {result['mismatch']}"
    return f"failed: {' '.join(result['error'].split())[:200]}" if "error" in result else ""


def quotient(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def cell(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(header) - 1), *lines[1:]])


def names_among(known: Iterable[str]) -> Callable[[str], list[str]]:
    """The type of an option that takes names with commas between."""

    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parser(description: str | None, peers: str) -> argparse.ArgumentParser:
    jobs = max(1, min(len(os.sched_getaffinity(0)) - 2, _MOST_JOBS))
    result = argparse.ArgumentParser(description=description)
    add = result.add_argument
    add("--peers", type=names_among(contenders.TITLES), default=peers, help=f"default: {peers}")
    add("--tuned", action="store_true", help="add tuned Inductor to the peers")
    add("--choices", type=positive, default=1, metavar="N", help="time our N best schedules")
    add("--profile", action="store_true", help="record each kernel's time, as --choices does")
    add("--json", type=Path, metavar="FILE", help="write the results here as they come")
    add("--jobs", type=positive, default=jobs, help=f"worker processes (default: {jobs})")
    add("--timeout", type=positive, default=180, metavar="SECONDS", help="for one compile")
    add("--time-limit", type=positive, metavar="SECONDS", help="then stop, and report what is done")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only checks the harness")
    return result


def contenders_of(options: argparse.Namespace) -> list[str]:
    chosen = {*options.peers, *["tuned"] * options.tuned}
    others = [contenders.with_schedule(rank) for rank in range(1, options.choices)]
    return [name for name in contenders.TITLES if name in chosen] + others


def _large_sum(elements: int, t: Callable) -> tuple[Callable, list[torch.Tensor]]:
    return torch.add, [t(elements, dtype=torch.float32) for _ in range(2)]


def _large_product(side: int, t: Callable) -> tuple[Callable, list[torch.Tensor]]:
    return torch.nn.functional.linear, [t(side, side), t(side, side)]


def run(workloads: Sequence[Workload], options: argparse.Namespace) -> Report:
    """Measures the speeds of memory and the tensor cores, and every contender on every workload."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no GPU. --device cpu checks the harness without one.")
    bandwidth = Workload(
        "bandwidth", partial(_large_sum, 2 ** (27 if options.device == "cuda" else 20))
    )
    side, flops = 2 ** (13 if options.device == "cuda" else 7), {w.name: w.flops for w in workloads}
    cores = Workload("tensor cores", partial(_large_product, side), flops=2 * side**3)
    tasks = [workers.Task(w, "eager") for w in [bandwidth, cores][: 1 + any(flops.values())]] + [
        workers.Task(workload, name, options.profile or (options.choices > 1 and _is_ours(name)))
        for workload in workloads
        for name in contenders_of(options)
    ]
    report, start, done = Report(), time.monotonic(), 0
    results = workers.run(tasks, options.jobs, options.device, options.timeout, options.time_limit)
    for done, (task, result) in enumerate(results, 1):
        report.environment = result.pop("environment", report.environment)
        if task.workload is bandwidth and "us" in result:
            report.bytes_per_second = 1e6 * result["bytes"] / result["us"]
        elif task.workload is cores and "us" in result:
            report.products_us = {w: n * result["us"] / cores.flops for w, n in flops.items() if n}
        else:
            report.results.setdefault(task.workload.name, {})[task.contender] = result
        outcome = f"{cell(result.get('us'), 1)} us {_problem(result)}".rstrip()
        progress = f"[{done}/{len(tasks)}, {time.monotonic() - start:.0f} s]"
        print(f"{progress} {task.workload.name} {task.contender}: {outcome}", flush=True)
        if options.json:
            report.save(options.json)
    if done < len(tasks):
        print(f"The time limit left {len(tasks) - done} of {len(tasks)} measurements undone.")
    return report


def conclude(report: Report, tables: str) -> int:
    """Prints the report, and gives the exit status: 1 if anything failed, or ours was wrong."""
    print(f"\n{report.heading()}\n\n{tables}\n")
    problems = report.problems()
    for workload, contender, problem in problems[:20]:
        print(f"- {workload}, {contender}: {problem}")
    if len(problems) > 20:
        print(f"- and {len(problems) - 20} more")
    return int(any(_is_ours(name) or text.startswith("failed") for _, name, text in problems))
