"""The driver: runs the passes on an imported graph, and hands what they make to the runtime.

`PIPELINE_DUMP_DIR` receives every stage.
"""

import itertools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pipeline import ir, readable, symbolic
from pipeline.dialects import kern
from pipeline.errors import UnsupportedError
from pipeline.options import Options
from pipeline.pass_manager.base import Pass
from pipeline.pass_manager.manager import run_passes
from pipeline.passes.order import graph_passes, kernel_passes
from pipeline.passes.tile import Tile
from pipeline.runtime import user_kernels
from pipeline.runtime.codegen import Contract
from pipeline.runtime.graph import CompiledGraph, observers
from pipeline.runtime.kernel import Kernel, Variant
from pipeline.runtime.plan import Plan, read_plan

log = logging.getLogger(__name__)

_TUNED_SCHEDULES = 6

_dump_numbers = itertools.count()


def compile_module(
    module: ir.Module,
    constants: dict[str, Any],
    contract: Contract,
    device: torch.device | None,
    target: str,
    options: Options,
    text: str | None = None,
) -> CompiledGraph:
    """Consumes an imported module. Kernels are lowered later, when a variant is first needed."""
    root = os.environ.get("PIPELINE_DUMP_DIR")
    dump_folder = _new_folder(Path(root), f"graph_{os.getpid()}") if root else None
    with ir.session():
        plan = run_passes(module, "import", graph_passes(target), dump_folder, _plan_of, text)
        if options.fallback == "error":
            _refuse_fallbacks(plan)
        functions = ir.top_level(module, "kern.func")
        kernels = [_kernel(function, target, options, dump_folder) for function in functions]
    plan, constants, users = user_kernels.as_launches(plan, constants, target)
    by_name = {kernel.name: kernel for kernel in kernels + users}
    graph = CompiledGraph(plan, by_name, constants, contract, device, dump_folder)
    launches, calls = (len(plan.named(name)) for name in ("host.launch", "host.call"))
    log.info("a graph has %d launches of %d kernels, and %d calls", launches, len(by_name), calls)
    if dump_folder:
        graph.assemble(target)
    for observer in observers:
        observer(graph)
    return graph


def stages_of(imported: str, target: str, options: Options) -> Callable[[str, bool], str]:
    """Gives the IR after "import", or after the first pass of a name, as the passes now stand."""
    late = kernel_passes(target, options.schedule)
    return partial(_text_after, imported, graph_passes(target), late)


def _text_after(
    imported: str, early: list[Pass], late: list[Pass], stage: str, for_reading: bool
) -> str:
    stages = ["import", *(p.name for p in early + late)]
    if stage not in stages:
        known = ", ".join(dict.fromkeys(stages))
        raise ValueError(f"unknown stage {stage!r}; the stages are {known}")
    count = stages.index(stage)
    with ir.session():
        module = ir.parse(imported)
        run_passes(module, "import", early[:count], text=imported)
        if count > len(early):
            for function in ir.top_level(module, "kern.func"):
                alone = ir.new_module(function)
                run_passes(alone, "untiled", late[: count - len(early)])
                for op in ir.ops(alone.body):
                    ir.Builder(function).clone(op)
                ir.erase(function)
        return readable.view(module) if for_reading else readable.named(module)


def _plan_of(module: ir.Module) -> Plan:
    (main,) = ir.top_level(module, "func.func")
    return read_plan(main)


def _refuse_fallbacks(plan: Plan) -> None:
    places = (f"{s.attributes['target']} at {s.place or 'an unknown line'}" for s in plan.fallbacks)
    if listed := "".join(f"\n  {place}" for place in dict.fromkeys(places)):
        raise UnsupportedError(f'fallback="error", but PyTorch would have to run:{listed}')


def _kernel(function: ir.Op, target: str, options: Options, dump_folder: Path | None) -> Kernel:
    name = ir.get(function, "sym_name")
    alone = ir.new_module(function)
    text = ir.text(alone, locations=True)

    def lowering(choice: int) -> "Lowering":
        passes = kernel_passes(target, choice, shown=dump_folder is not None)
        return Lowering(name, text, dump_folder, passes)

    # A timed choice could change the order of a sum from one machine's run to the next.
    tunes = options.autotunes and not torch.are_deterministic_algorithms_enabled()
    choices = range(1, _TUNED_SCHEDULES if tunes else 1)
    return Kernel(
        name,
        ir.get(function, "flops"),
        ir.get(function, "bytes_moved"),
        target,
        tuple(ir.type_of(argument) for argument in ir.body(function).arguments),
        kern.facts_of(function),
        lowering(options.schedule),
        fine=ir.get(function, "fine", ()),
        written=kern.written_arguments(function),
        alternatives=tuple(map(lowering, choices)),
    )


@dataclass(frozen=True)
class Lowering:
    """Makes the variants of one kernel."""

    name: str
    untiled: str
    dump_folder: Path | None
    passes: list[Pass]

    def __call__(self, facts: tuple[kern.Facts, ...]) -> Variant:
        log.info("lowering %s for %s", self.name, facts)
        dump_folder = self.dump_folder and _new_folder(self.dump_folder, self.name)
        with ir.session():
            module = ir.parse(self.untiled)
            kern.set_facts(ir.top_level(module, "kern.func")[0], facts)
            run_passes(module, "untiled", self.passes, dump_folder)
            (function,) = ir.top_level(module, "tt.func")
            return Variant(
                ir.text(module, locations=True),
                tuple(ir.type_of(argument) for argument in ir.body(function).arguments),
                symbolic.parse_list(ir.get(function, "kern.grid")),
                ir.get(function, "kern.warps"),
                dump_folder,
                next=partial(self._with_next_schedule, facts),
            )

    def _with_next_schedule(self, facts: tuple[kern.Facts, ...]) -> Variant:
        passes = [
            replace(p, choice=p.choice + 1) if isinstance(p, Tile) else p for p in self.passes
        ]
        return replace(self, passes=passes)(facts)


def _new_folder(parent: Path, name: str) -> Path:
    folder = parent / f"{name}_{next(_dump_numbers)}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
