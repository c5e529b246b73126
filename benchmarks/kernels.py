"""Times eager, Inductor, this compiler and the bandwidth floor on fixed or drawn programs."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks import harness
from benchmarks.contenders import TITLES
from benchmarks.drawn import COUNT, draw
from benchmarks.harness import Report, cell, geometric_mean
from benchmarks.products import PRODUCTS
from benchmarks.workloads import WORKLOADS


def _time_cell(report: Report, workload: str, contender: str) -> str:
    result = report.results.get(workload, {}).get(contender, {})
    if "error" in result and "us" not in result:
        return "failed"
    return cell(result.get("us"), 1) + " (wrong)" * ("mismatch" in result)


def _mean_cell(ratios: Sequence[float | None]) -> str:
    """The geometric mean, with the number of workloads in it if any is missing."""
    known = len(ratios) - ratios.count(None)
    return cell(geometric_mean(ratios)) + f" ({known} of {len(ratios)})" * (known < len(ratios))


def markdown(report: Report, workloads: Sequence[str], contenders: Sequence[str]) -> str:
    others = (p for p in TITLES if p in contenders and not p.startswith(("eager", "pipeline")))
    peers = list(others) if "pipeline" in contenders else []
    header = [
        "Workload",
        "Floor, µs",
        *(f"{TITLES.get(name, name)}, µs" for name in contenders),
        *(f"Speed-up over {TITLES[peer]}" for peer in peers),
    ]
    rows = [
        [
            workload,
            cell(report.us(workload, "floor"), 1),
            *(_time_cell(report, workload, name) for name in contenders),
            *(cell(report.ratio(workload, peer, "pipeline")) for peer in peers),
        ]
        for workload in workloads
    ]
    pairs = [(name, "floor") for name in ("floor", *contenders)] + [(p, "pipeline") for p in peers]
    means = [_mean_cell([report.ratio(w, *pair) for w in workloads]) for pair in pairs]
    return harness.table(header, [*rows, ["**Geometric mean** (times over the floor)", *means]])


def main(argv: Sequence[str] | None = None) -> int:
    known = {workload.name: workload for workload in WORKLOADS}
    parser = harness.parser(__doc__, peers="eager,inductor,pipeline")
    parser.add_argument("--only", nargs="+", metavar="NAMES", help="with commas between")
    parser.add_argument("--drawn", type=int, metavar="SEED", help="time drawn programs instead")
    parser.add_argument("--count", type=harness.positive, default=COUNT, help="of drawn programs")
    parser.add_argument("--products", action="store_true", help="time those of products.py instead")
    options = parser.parse_args(argv)
    if options.products:
        known = {workload.name: workload for workload in PRODUCTS}
    if options.drawn is not None:
        known = {workload.name: workload for workload in draw(options.drawn, options.count)}
    try:
        wanted = harness.names_among(known)(",".join(options.only or known))
    except argparse.ArgumentTypeError as unknown:
        parser.error(f"argument --only: {unknown}")
    names = [name for name in known if name in wanted]
    # The last workloads take longest to compile, so they start first.
    report = harness.run([known[name] for name in reversed(names)], options)
    return harness.conclude(report, markdown(report, names, harness.contenders_of(options)))


if __name__ == "__main__":
    sys.exit(main())
