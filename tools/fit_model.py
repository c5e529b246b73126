"""Fits the prices of the schedule model to what `time_schedules.py` measured, and judges it.

The regret of a kernel is the time of the schedule that the model would pick among those that were
timed, over that of the fastest. It is reported for programs that the fit has not seen.
"""

import argparse
import json
import statistics
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pipeline import ir, symbolic
from pipeline.analysis.footprint import Footprint
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Uniformity
from pipeline.cost import Demands, total_us
from pipeline.passes.tile.demands import Tally
from pipeline.passes.tile.layout import Dim, Schedule
from pipeline.passes.tile.product_demands import ProductTally, ProductTile
from pipeline.passes.tile.streams import Traffic
from pipeline.targets import prices, product_prices
from pipeline.targets.target import Target, describe

FOLDS = 4
_STEPS = 200


@dataclass
class Timed:
    """A kernel's schedules, of which the first is the rules' choice, where there are rules."""

    program: str
    us: list[float]
    tallies: list[Tally | ProductTally]
    rows: list[dict[str, Any]]

    @property
    def constants(self) -> Any:
        """The module with the `REGISTERS` and the `PRICES` of its kind of kernel."""
        return prices if isinstance(self.tallies[0], Tally) else product_prices


def schedule_of(row: dict[str, Any]) -> Schedule:
    dims = []
    for dim in row["dims"]:
        sizes, start = tuple(map(symbolic.parse, dim["sizes"])), dim["start"]
        parsed = {
            "axes": tuple(dim["axes"]),
            "sizes": sizes,
            "start": start and symbolic.parse(start),
        }
        dims.append(Dim(**dim | parsed))
    return Schedule(**row | {"dims": tuple(dims), "fastest": tuple(row["fastest"])})


def _product_tally(traffic: Traffic, target: Target, schedule: Schedule) -> ProductTally:
    return ProductTally(ProductTile(traffic, target, schedule.dims), schedule)


def read(files: Sequence[Path], modules: list[ir.Module]) -> list[Timed]:
    """The footprints refer to the IR, which `modules` keeps alive."""
    kernels = []
    for line in (line for file in files for line in file.read_text("utf-8").splitlines()):
        found = json.loads(line)
        modules.append(ir.parse(found["ir"]))
        (function,), rows = ir.ops(modules[-1].body), found["timed"]
        target = replace(describe(found["target"]), bytes_per_us=found["bytes_per_us"])
        kernel = Footprint(function, Ranges(function), Uniformity(function))
        tally = partial(_product_tally if kernel.products else Tally, Traffic(kernel), target)
        tallies = [tally(schedule_of(row["schedule"])) for row in rows]
        kernels.append(Timed(found["program"], [row["us"] for row in rows], tallies, rows))
    return kernels


def fit_registers(kernels: Sequence[Timed]) -> dict[str, float]:
    """By least squares, over the kernels whose registers no limit has cut."""
    free = [
        (tally.register_demands(), row["registers"])
        for kernel in kernels
        for tally, row in zip(kernel.tallies, kernel.rows)
        if not row["spilled"] and not tally.schedule.registers and tally.schedule.warps < 16
    ]
    if not free:
        return kernels[0].constants.REGISTERS
    relative = torch.tensor([[n / used for n in demands.values()] for demands, used in free])
    weights = torch.ones(relative.shape[1])
    for _ in range(5000):  # these updates keep each weight positive
        weights *= relative.sum(0) / (relative.T @ (relative @ weights)).clamp(min=1e-9)
    return dict(zip(free[0][0], weights.tolist()))


def fit_prices(kernels: Sequence[Timed]) -> Demands:
    """Minimises the error of the logarithm of time, and the regret of a soft choice."""
    known = kernels[0].constants.PRICES
    names = [(resource, name) for resource, own in known.items() for name in own]
    demands = [tally.demands() for kernel in kernels for tally in kernel.tallies]
    counts = torch.tensor([[d.get(r, {}).get(name, 0) for r, name in names] for d in demands])
    belongs = torch.tensor([[r == own for own in known] for r, _ in names]).float()
    actual = torch.tensor([us for kernel in kernels for us in kernel.us]).log()
    owner = torch.tensor([at for at, kernel in enumerate(kernels) for _ in kernel.us])
    loss_of = actual - torch.tensor([min(kernel.us) for kernel in kernels]).log()[owner]
    weight = (-2 * loss_of).exp() + 0.1  # the order of the fast ones matters most
    start = torch.tensor([known[r][name] for r, name in names]).log()
    logs = start.clone().requires_grad_()

    def mean(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        sums = torch.zeros(len(kernels))
        return sums.index_add(0, owner, values * weights) / sums.index_add(0, owner, weights)

    optimizer = torch.optim.Adam([logs], 0.05)
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = 0.08 * (1.02 - step / _STEPS)
        busy = (counts * logs.exp()) @ belongs  # the last resource is what is exposed
        predicted = (
            busy[:, :-1].norm(prices.OVERLAP, dim=1) + busy[:, -1] + prices.KERNEL_US
        ).log()
        error = predicted - actual
        offset = mean(error, weight)
        spread = ((error - offset[owner]) ** 2 + 0.03**2).sqrt()
        least = torch.zeros(len(kernels)).scatter_reduce(
            0, owner, predicted.detach(), "amin", include_self=False
        )
        regret = mean(loss_of, ((least[owner] - predicted) / 0.05).exp())
        loss = mean(spread, weight).mean() + 0.5 * offset.abs().mean() + 2 * regret.mean()
        optimizer.zero_grad()
        (loss + 0.01 * (logs - start).square().mean()).backward()
        optimizer.step()
    fitted: Demands = {resource: {} for resource in known}
    for (resource, name), price in zip(names, logs.exp().tolist()):
        fitted[resource][name] = float(f"{price:.3g}")
    return fitted


def predictions(kernels: Sequence[Timed]) -> list[list[float]]:
    """Of each schedule's time, under prices that were fitted without its program."""
    folds = [zlib.crc32(kernel.program.encode()) % FOLDS for kernel in kernels]
    fits = [
        fit_prices([k for k, own in zip(kernels, folds) if own != fold]) for fold in range(FOLDS)
    ]
    return [[total_us(t.demands(), fits[own]) for t in k.tallies] for k, own in zip(kernels, folds)]


def report(kernels: Sequence[Timed], predicted: Sequence[Sequence[float]]) -> None:
    chosen = [own.index(min(own)) for own in predicted]
    for title, picks in (("first", [0] * len(kernels)), ("model", chosen)):
        regrets = sorted(k.us[pick] / min(k.us) for k, pick in zip(kernels, picks))
        mean, tenth = statistics.geometric_mean(regrets), regrets[len(regrets) * 9 // 10]
        print(f"{title}: regret {mean:.3f}, nine in ten under {tenth:.2f}, worst {regrets[-1]:.2f}")


def judge(kernels: Sequence[Timed]) -> None:
    known = kernels[0].constants.PRICES
    report(kernels, [[total_us(t.demands(), known) for t in k.tallies] for k in kernels])


def fit(kernels: Sequence[Timed]) -> None:
    registers = kernels[0].constants.REGISTERS
    registers.update({name: round(n, 2) for name, n in fit_registers(kernels).items()})
    report(kernels, predictions(kernels))
    print(f"REGISTERS = {json.dumps(registers)}")
    print(f"PRICES = {json.dumps(fit_prices(kernels), indent=4)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, nargs="+")
    parser.add_argument("--judge", action="store_true", help="judge today's prices, and fit none")
    options, modules = parser.parse_args(), []
    with ir.session():
        every = read(options.timings, modules)
        for constants in dict.fromkeys(kernel.constants for kernel in every):
            kernels = [kernel for kernel in every if kernel.constants is constants]
            count = sum(len(kernel.us) for kernel in kernels)
            print(f"{constants.__name__}: {len(kernels)} kernels, {count} schedules")
            (judge if options.judge else fit)(kernels)


if __name__ == "__main__":
    main()
