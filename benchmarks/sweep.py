"""Looks for cliffs: times row-wise programs over many widths, with static and dynamic sizes."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness
from benchmarks.contenders import TITLES
from benchmarks.harness import Report, cell, geometric_mean, quotient
from benchmarks.workloads import Workload, layer_norm, rms_norm, softmax

WIDTHS = (
    *(7, 16, 33, 64, 127, 200, 384, 768, 1000, 1025),
    *(2048, 3001, 4096, 5120, 8191, 16384, 32768, 50257, 131072, 200000),
)
SIZES = ("static", "dynamic")


def row_sum(x: Tensor) -> Tensor:
    return x.sum(1)


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


# Each takes a bfloat16 matrix, and this many vectors of its width.
PROGRAMS: dict[str, tuple[Callable, int]] = {
    "softmax": (softmax, 0),
    "rms_norm": (rms_norm, 1),
    "layer_norm": (layer_norm, 2),
    "softmax_training": (softmax, 0),
    "rms_norm_training": (rms_norm, 1),
    "layer_norm_training": (layer_norm, 2),
    "row_sum": (row_sum, 0),
    "column_sum": (column_sum, 0),
    "bias_gelu": (bias_gelu, 1),
}


def _name(program: str, width: int, sizes: str) -> str:
    return f"{program}/{width}/{sizes}"


def _build(program: str, rows: int, width: int, t: Callable) -> tuple[Callable, list[Tensor]]:
    fn, vectors = PROGRAMS[program]
    return fn, [t(rows, width), *(t(width) for _ in range(vectors))]


def workload(program: str, width: int, sizes: str, megabytes: int) -> Workload:
    """One whose forward pass moves about `megabytes`."""
    matrices = 1 if program.endswith("_sum") else 2
    rows = max(2, megabytes * 2**20 // (2 * matrices * width))
    return Workload(
        _name(program, width, sizes),
        partial(_build, program, rows, width),
        backward=program.endswith("_training"),
        dynamic=sizes == "dynamic",
    )


def _points(report: Report) -> tuple[list[str], list[int]]:
    """The programs and the widths that have results."""
    names = [name.split("/") for name in report.results if "/" in name]
    programs = [program for program in PROGRAMS if any(name[0] == program for name in names)]
    return programs, sorted({int(name[1]) for name in names})


def _summary(title: str, ratios: dict[str, float | None], worst: Callable) -> str:
    known = {name: ratio for name, ratio in ratios.items() if ratio}
    if not known:
        return f"{title}: not measured."
    name, mean = worst(known, key=known.get), geometric_mean(known.values())
    return (
        f"{title}, at {len(known)} of {len(ratios)} points: "
        f"geometric mean {cell(mean)}, worst {cell(known[name])} ({name})."
    )


def markdown(report: Report) -> str:
    programs, widths = _points(report)
    with_peer = any("inductor" in results for results in report.results.values())
    peer, title = ("inductor", "Inductor") if with_peer else ("floor", "the floor")
    names = [_name(*point) for point in product(programs, widths, SIZES)]
    speeds = {name: report.ratio(name, peer, "pipeline") for name in names}
    rows = [
        [
            str(width),
            *(" / ".join(cell(speeds[_name(p, width, s)]) for s in SIZES) for p in programs),
        ]
        for width in widths
    ]
    costs = {
        f"{program}/{width}": quotient(
            *(report.us(_name(program, width, sizes), "pipeline") for sizes in reversed(SIZES))
        )
        for program, width in product(programs, widths)
    }
    paragraphs = [
        f"Speed relative to {title}, static / dynamic:",
        harness.table(["Width", *programs], rows),
        _summary(f"Speed relative to {title}", speeds, min),
        _summary("Dynamic time over static time", costs, max),
    ]
    return "\n\n".join(paragraphs)


def plot(report: Report, path: Path) -> None:
    """A panel for each program: every contender's time over the floor, by width."""
    from matplotlib.figure import Figure

    programs, widths = _points(report)
    columns = min(3, len(programs))
    rows = -(-len(programs) // columns)
    figure = Figure(figsize=(max(8, 4.2 * columns), 3 * rows + 0.8), layout="constrained")
    figure.suptitle(report.heading(), fontsize=9, wrap=True)
    colours = {"eager": "0.6", "inductor": "tab:orange", "tuned": "tab:red", "pipeline": "tab:blue"}
    legend = {}
    for position, program in enumerate(programs, 1):
        axes = figure.add_subplot(rows, columns, position)
        for contender, sizes in product(TITLES, SIZES):
            ratios = {w: report.ratio(_name(program, w, sizes), contender, "floor") for w in widths}
            if points := [(width, ratio) for width, ratio in ratios.items() if ratio]:
                style = ".-" if sizes == "static" else ".--"
                (line,) = axes.plot(*zip(*points), style, color=colours[contender])
                legend[f"{TITLES[contender]}, {sizes}"] = line
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set(title=program, xlabel="width", ylabel="time / floor", xscale="log")
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> int:
    parser = harness.parser(__doc__, peers="inductor,pipeline")
    add = parser.add_argument
    add("--only", type=harness.names_among(PROGRAMS), default=list(PROGRAMS), metavar="NAMES")
    add("--widths", type=lambda text: [*map(harness.positive, text.split(","))], default=WIDTHS)
    add("--sizes", type=harness.names_among(SIZES), default=SIZES, help="static, dynamic or both")
    add("--megabytes", type=harness.positive, help="moved forward (default: 256, or 1 on the CPU)")
    add("--plot", type=Path, metavar="IMAGE", help="measure nothing; draw the results in --json")
    options = parser.parse_args(argv)
    if options.plot:
        if not options.json or not options.json.is_file():
            parser.error("--plot needs --json to name the results of an earlier run")
        report = Report(**json.loads(options.json.read_text()))
        if not _points(report)[0]:
            parser.error(f"{options.json} holds no results of a sweep")
        plot(report, options.plot)
    else:
        megabytes = options.megabytes or (256 if options.device == "cuda" else 1)
        # Every third width first, so that a run that is cut short still spans the range.
        widths = [width for start in range(3) for width in options.widths[start::3]]
        points = product(widths, options.only, options.sizes)
        report = harness.run([workload(p, w, s, megabytes) for w, p, s in points], options)
    return harness.conclude(report, markdown(report))


if __name__ == "__main__":
    sys.exit(main())
