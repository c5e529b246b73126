"""Times whole models, eager against Inductor and this compiler: steps, compiles and memory.

A step's time is wall time, the host's work included. Every compiled result is checked against
eager's, and one of ours that is wrong does not count.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import cell, geometric_mean, names_among, positive, quotient, table
from benchmarks.step_cases import CASES, OTHERS, FineTuning, Generation, Setting
from benchmarks.step_runner import Runner
from benchmarks.step_worker import COMPILE_WORKERS, Job

_CONTENDERS = ("inductor", "pipeline")


@dataclass
class Report:
    """`results[case][contender]` has fields such as `step_ms`, `replay_ms` and `cold_seconds`."""

    freezing: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    results: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    def get(self, case: str, contender: str, name: str, scale: float = 1) -> float | None:
        fields = self.results.get(case, {}).get(contender, {})
        stage, _, unit = name.partition("_")
        is_right = fields.get(f"{stage}_mismatch", "unchecked") is None
        if contender == "pipeline" and unit == "ms" and not is_right:
            return None
        return None if fields.get(name) is None else scale * fields[name]

    def problems(self) -> Iterator[tuple[str, str, str]]:
        for case, contenders in self.results.items():
            for contender, fields in contenders.items():
                for name, text in fields.items():
                    if text and name.endswith(("_error", "_mismatch")):
                        yield case, contender, f"{name}: {' '.join(text.split())[:300]}"

    def markdown(self) -> str:
        about = ", ".join(f"{name} {version}" for name, version in self.environment.items())
        if self.freezing:
            about += ". Both compilers have the option freezing"
        if self.environment.get("device") == "CPU":
            about += ". A check of the harness: aot_eager stands in for Inductor"
        problems = "\n".join(f"- {case}, {who}: {text}" for case, who, text in self.problems())
        parts = [
            about,
            self._comparison("Step, ms", "step_ms", eager=True),
            self._comparison("Step with reduce-overhead, ms", "replay_ms"),
            self._comparison("Peak memory, MB", "step_peak_bytes", 1e-6, 0, eager=True),
            self._comparison("Cold first call, s", "cold_seconds", digits=1),
            self._comparison("Warm first call, s", "warm_seconds", digits=1),
            self._comparison("Triton compiles in the warm call", "warm_compiles", digits=0),
            self._others(),
            problems,
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _comparison(
        self, title: str, name: str, scale: float = 1, digits: int = 2, eager: bool = False
    ) -> str:
        """Steps compare as speeds, where more is better, and all else as costs."""
        who, rows, ratios = ["eager"] * eager + list(_CONTENDERS), [], []
        is_speed = name.endswith("_ms")
        for case in sorted(case for case in self.results if CASES[case].is_model):
            *_, theirs, ours = values = [self.get(case, each, name, scale) for each in who]
            ratios.append(quotient(theirs, ours) if is_speed else quotient(ours, theirs))
            rows.append([case, *(cell(value, digits) for value in values), cell(ratios[-1])])
        if known := sum(ratio is not None for ratio in ratios):
            mean = cell(geometric_mean(ratios))
            rows.append([f"**geometric mean of {known}**", *[""] * len(who), f"**{mean}**"])
        header = [title, *["Eager"] * eager, "Inductor", "pipeline"]
        return table([*header, "Speed-up" if is_speed else "Share"], rows) if rows else ""

    def _others(self) -> str:
        def microseconds(ms: float) -> float:
            return 1e3 * ms

        lines: list[tuple[str, str, str, Callable[[float], float]]] = [
            ("x + y * z through torch.compile, µs", "tiny_call", "step", microseconds),
            ("x + y * z exported, µs", "tiny_call", "exported", microseconds),
            (
                "generate(), tokens a second",
                "generate",
                "step",
                lambda ms: 1e3 * Generation.TOKENS / ms,
            ),
            ("Fine-tuning step, ms", "fine_tuning", "step", lambda ms: ms / FineTuning.BATCHES),
        ]
        rows = []
        for title, case, stage, shown in lines:
            if case in self.results:
                eager, theirs = (self.get(case, who, "step_ms") for who in ("eager", "inductor"))
                ours = self.get(case, "pipeline", f"{stage}_ms")
                cells = [cell(ms and shown(ms), 1) for ms in (eager, theirs, ours)]
                rows.append([title, *cells, cell(quotient(theirs, ours))])
        return table(["", "Eager", "Inductor", "pipeline", "Speed-up"], rows) if rows else ""


def _write(path: Path | None, text: str) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.tmp")
        draft.write_text(text)
        draft.replace(path)


def _options() -> argparse.Namespace:
    jobs = max(1, len(os.sched_getaffinity(0)) // COMPILE_WORKERS)
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    usual = [case for case in CASES if case not in OTHERS]
    add("--only", type=names_among(CASES), default=usual, help="cases, with commas between")
    add("--others", dest="only", action="store_const", const=list(OTHERS), help="other_models.py's")
    add("--contenders", type=names_among(_CONTENDERS), default=list(_CONTENDERS))
    add("--freezing", action="store_true", help="give both compilers that option")
    add("--json", type=Path, metavar="FILE", help="write the results here as they come")
    add("--markdown", type=Path, metavar="FILE", help="write the tables here as they come")
    add("--jobs", type=positive, default=jobs, help=f"cold compiles at a time (default: {jobs})")
    add("--timeout", type=positive, default=180, metavar="SECONDS", help="for one compile")
    add("--time-limit", type=positive, metavar="SECONDS", help="then stop, and report what is done")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only checks the harness")
    return parser.parse_args()


def main() -> int:
    options = _options()
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no GPU. --device cpu checks the harness without one.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no process is left stopped
    setting = Setting(options.device, is_shrunken=options.device == "cpu")
    report, start, first = Report(options.freezing), time.monotonic(), options.contenders[0]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        jobs = [
            Job(case, who, False, who == first, setting, Path(folder, case, who), options.freezing)
            for case in options.only
            for who in options.contenders
        ]
        runner = Runner(jobs, options.jobs, options.timeout)
        for case, contender, fields in runner.results(options.time_limit):
            report.environment = runner.environment
            report.results.setdefault(case, {}).setdefault(contender, {}).update(fields)
            shown = [
                f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"[:300]
                for name, value in fields.items()
                if value is not None and not name.endswith("_traceback")
            ]
            if shown:
                elapsed = time.monotonic() - start
                print(f"[{elapsed:.0f} s] {case} {contender}: {', '.join(shown)}", flush=True)
            _write(options.json, json.dumps(vars(report), indent=1))
            _write(options.markdown, report.markdown())
    report.environment = runner.environment
    _write(options.json, json.dumps(vars(report), indent=1))
    _write(options.markdown, report.markdown())
    print(f"\n{report.markdown()}")
    if runner.unfinished:
        print(f"The time limit left {runner.unfinished} processes unfinished.")
    return int(any(who == "pipeline" for _, who, _ in report.problems()))


if __name__ == "__main__":
    sys.exit(main())
