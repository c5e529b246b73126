"""Times many schedules of each kernel of drawn programs on a GPU, for `fit_model.py`.

Each line of the output is a kernel: its untiled IR, and for each schedule its time from a cold L2,
its registers, and how far its results lie from those of the first, which is the rules' choice.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pipeline
from benchmarks import contenders, measure, sweep
from benchmarks.drawn import COUNT, Dice, any_sizes, draw
from benchmarks.drawn_products import any_product
from benchmarks.gpu_lock import GpuLock
from benchmarks.workloads import WORKLOADS, Workload
from pipeline import ir
from pipeline.analysis.footprint import Footprint
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Uniformity
from pipeline.cost import total_us
from pipeline.dialects import kern
from pipeline.passes.pack_loads import PackLoads
from pipeline.passes.tile import Tile, product_schedules
from pipeline.passes.tile.demands import Tally
from pipeline.passes.tile.draft import Draft
from pipeline.passes.tile.layout import Schedule
from pipeline.passes.tile.schedules import LEAST_BYTES, by_rule, search, varied
from pipeline.passes.tile.space import Space
from pipeline.passes.tile.streams import Traffic
from pipeline.runtime import autotune, cuda
from pipeline.runtime.graph import observers
from pipeline.runtime.kernel import Kernel
from pipeline.targets.prices import PRICES
from pipeline.targets.target import describe

ELEMENTS = (48e6, 48e6, 8e6)  # of the programs, round after round
ROUND = 16  # programs
_FUNCTIONS = [
    *(torch.sin, torch.erf, torch.tanh, torch.sigmoid, torch.nn.functional.gelu),
    *(lambda x: x.abs().log1p(), lambda x: x / (x * x + 1), lambda x: (x * 0.5 + 1) * x - 2),
]
_ENDINGS: list[list[Any]] = [[], [lambda x: x.sum(-1)], [lambda x: x.softmax(-1)]]
_REGISTERS, _SPILLED_BYTES = 4, 3  # in CUfunction_attribute


@dataclass(frozen=True)
class Given(Tile):
    given: Any = None

    def schedule(self, kernel: Footprint) -> Schedule:
        return self.given


def candidates(kernel: Footprint, target: str, count: int, rng: random.Random) -> list[Schedule]:
    """The rules' choice, the model's, its choices under other prices, and some of each outline."""
    gpu, traffic = describe(target), Traffic(kernel)
    if kernel.products:
        ranked = product_schedules.ranked(kernel, gpu)
        tiles = list({schedule.dims: schedule for schedule in reversed(ranked)}.values())
        first = dict.fromkeys([*ranked[:3], *sorted(tiles, key=ranked.index)[: count * 2 // 3]])
        return _filled(list(first), [s for s in ranked if s not in first], count, rng)
    draft = Draft(kernel, gpu)
    space, ruled = Space(draft, traffic.streams), by_rule(draft)
    demands = cache(lambda schedule: Tally(traffic, gpu, schedule).demands())
    chosen, met = {ruled: None}, list[Schedule]()
    for spread in [0.0, *[0.4, 0.8, 1.2] * (count // 6)]:
        prices = {
            resource: {name: price * rng.lognormvariate(0, spread) for name, price in own.items()}
            for resource, own in PRICES.items()
        }
        found = search(space, ruled, cache(lambda s, prices=prices: total_us(demands(s), prices)))
        chosen[found[0]] = None
        met += found
    ranked = sorted(
        (s for s in dict.fromkeys(met) if s not in chosen), key=lambda s: total_us(demands(s))
    )
    chosen |= dict.fromkeys(varied(ranked)[: max(0, count * 3 // 4 - len(chosen))])
    return _filled(list(chosen), [s for s in ranked if s not in chosen], count, rng)


def _filled(
    chosen: list[Schedule], ranked: list[Schedule], count: int, rng: random.Random
) -> list[Schedule]:
    """Adds others, mostly from the top of the ranking."""
    while ranked and len(chosen) < count:
        chosen.append(ranked.pop(int(len(ranked) * rng.random() ** 3)))
    return chosen


def described(schedule: Schedule) -> dict[str, Any]:
    dims = [
        {**vars(d), "sizes": list(map(str, d.sizes)), "start": d.start and str(d.start)}
        for d in schedule.dims
    ]
    return {**vars(schedule), "dims": dims}


def _attribute(launch: cuda.Launch, number: int) -> int:
    value = ctypes.c_int()
    cuda.driver().cuFuncGetAttribute(ctypes.byref(value), number, launch.function)
    return value.value


class Timer:
    """A probe that times each kernel's candidates when the kernel is first launched."""

    def __init__(self, lock: GpuLock, count: int, deadline: float, name: str) -> None:
        self.lock, self.count, self.deadline, self.name = lock, count, deadline, name
        self.rows: dict[Kernel, dict[str, Any]] = {}

    def __call__(self, kernel: Kernel, owners: Any, launches: Any, arguments: Any) -> None:
        if kernel in self.rows or kernel.bytes_moved < LEAST_BYTES:
            return
        facts, lowering, variants, rows = kernel.facts_for(arguments), kernel.lower, [], []
        with self.lock.released():
            with ir.session():
                module = ir.parse(lowering.untiled)
                (function,) = ir.ops(module.body)
                kern.set_facts(function, facts)
                PackLoads().run(module)
                footprint = Footprint(function, Ranges(function), Uniformity(function))
                schedules = candidates(
                    footprint, kernel.target, self.count, random.Random(self.name)
                )
                text = ir.text(module)
            for schedule in schedules:
                if time.time() > self.deadline:
                    break
                began, tile = time.process_time(), Given(describe(kernel.target), given=schedule)
                try:
                    passes = [tile if isinstance(p, Tile) else p for p in lowering.passes]
                    variant = replace(lowering, passes=passes)(facts)
                    shared = variant.binary(kernel.target).shared_bytes
                except pipeline.PipelineError as failure:
                    print(f"{self.name}: {schedule}: {str(failure)[:300]}", flush=True)
                    continue
                variants.append(variant)
                rows.append(
                    {
                        "schedule": described(schedule),
                        "shared": shared,
                        "seconds": time.process_time() - began,
                    }
                )
        if not rows:
            return
        with self.lock.exclusive():
            self._time(
                rows,
                [launches.launch_of(v, arguments) for v in variants],
                launches,
                owners,
                arguments,
            )
            self.rows[kernel] = {
                "program": self.name,
                "target": kernel.target,
                "bytes_per_us": _bandwidth(),
                "ir": text,
                "timed": rows,
            }

    def _time(
        self, rows: list[Any], every: list[cuda.Launch], launches: Any, owners: Any, arguments: Any
    ) -> None:
        trial = autotune.Trial(launches.kernel, owners, arguments)
        dtypes = {x.untyped_storage().data_ptr(): x.dtype for x in owners}
        first: list[torch.Tensor] = []
        for row, launch in zip(rows, every):
            trial.reset()
            launches.start(launch, trial.arguments)
            results = [
                c.view(dtypes[at]).float().nan_to_num(0, 0, 0)
                for at, (c, _) in trial.copies.items()
            ]
            first = first or results
            errors = (
                (a - b).abs().max() / b.abs().max().clamp(min=1e-30) for a, b in zip(results, first)
            )
            row["error"] = max(map(float, errors), default=0)
            row["registers"], row["spilled"] = (
                _attribute(launch, n) for n in (_REGISTERS, _SPILLED_BYTES)
            )
        for row, ms in zip(rows, autotune.times_of(launches, every, trial, rounds=5)):
            row["us"] = ms * 1e3


@cache
def _bandwidth() -> float:
    """Of a large sum of two tensors."""
    x, marks = torch.zeros(3, 1 << 27, device="cuda"), [torch.cuda.Event(True) for _ in range(6)]
    for mark in marks:
        torch.add(x[0], x[1], out=x[2])
        mark.record()
    torch.cuda.synchronize()
    return x.nbytes * 4 / marks[1].elapsed_time(marks[5]) / 1e3


@cache
def _lock(path: Path) -> GpuLock:
    """This process's. Its context is made first, since that is slow and needs no turn."""
    torch.zeros(1, device="cuda")
    contenders.install_hooks(lock := GpuLock(path, "cuda", 300))
    return lock


def time_program(lock_file: Path, count: int, deadline: float, workload: Workload) -> list[Any]:
    if time.time() > deadline:
        return []
    lock = _lock(lock_file)
    timer = Timer(lock, count, deadline, workload.name)
    observers[:] = [lambda graph: setattr(graph, "probe", timer)]
    try:
        contenders.reset(workload, lock)
        with lock.shared():
            fn, inputs = measure.build(workload, "cuda")
        fn = contenders.compiled("pipeline-generate", fn, workload.dynamic, "cuda")
        with lock.shared():
            measure.call(fn, inputs)
            del inputs
            torch.cuda.empty_cache()
    except Exception:
        print(workload.name, traceback.format_exc()[-1500:], flush=True)
    lock.idle()
    return list(timer.rows.values())


def _formula(rng: Dice) -> Callable[..., Any]:
    """A program that waits for arithmetic, as few drawn ones do."""
    chain = rng.choices(_FUNCTIONS, k=rng.randint(2, 9)) + rng.choice(_ENDINGS)
    shape = any_sizes(rng)

    def fn(x: torch.Tensor) -> torch.Tensor:
        for function in chain:
            x = function(x)
        return x

    return lambda t: (fn, [t(*shape)])


def programs(seed: int, fixed: Sequence[Workload]) -> list[Workload]:
    """Rounds of drawn programs, some of the `fixed` ones, and the sweep's at drawn widths."""
    found, rng = list[Workload](), random.Random(seed)
    for at, elements in enumerate(ELEMENTS * 8):
        found += [*draw(seed * 100 + at, ROUND, elements), *fixed[at::6] * (at < 6)]
        found += draw(seed * 100 + at, ROUND // 8, elements, [_formula])
        for name in rng.sample(list(sweep.PROGRAMS), ROUND // 2):
            width, sizes = round(2 ** rng.uniform(2, 17.5)), rng.choice(sweep.SIZES)
            width = -(-width // (multiple := rng.choice([1, 8, 128]))) * multiple
            found.append(sweep.workload(name, width, sizes, round(elements * 4e-6)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--drawn", action="store_true", help="only the benchmark's of that seed")
    parser.add_argument("--products", action="store_true", help="draw matrix products instead")
    parser.add_argument("--workloads", action="store_true", help="add the benchmark's fixed ones")
    parser.add_argument("--candidates", type=int, default=24, help="of each kernel")
    parser.add_argument("--seconds", type=int, default=200, help="then compile no more")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    fixed = WORKLOADS * options.workloads
    todo = draw(options.seed, COUNT) if options.drawn else programs(options.seed, fixed)
    todo = draw(options.seed, len(todo), families=[any_product]) if options.products else todo
    with (
        tempfile.NamedTemporaryFile() as lock_file,
        options.output.open("w", encoding="utf-8") as output,
        multiprocessing.get_context("spawn").Pool(options.jobs) as pool,
    ):
        deadline = time.time() + options.seconds
        work = partial(time_program, Path(lock_file.name), options.candidates, deadline)
        for rows in pool.imap_unordered(work, todo):
            output.writelines(json.dumps(row) + "\n" for row in rows)
            output.flush()


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    main()
