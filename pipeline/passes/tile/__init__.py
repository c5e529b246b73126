"""Lays the axes of each untiled kernel over programs, lanes and loops, and masks every access.

    %i = kern.axis %n                     %i = kern.index(%program, %lane) "v0*1024 + v1"
    kern.store %p, %i, %true, %x    ->    kern.store %p, %i, (%i < %n), %x

1. `schedules` chooses how each axis is covered. It starts from rules, and for a large kernel it
   searches a `space` of schedules with a `model` of their time. The option `choice` takes another.
   A kernel with a product has `product_schedules`.
2. `layout` turns the schedule into a grid, a tile and the position of each lane.
3. `sweeps` makes the `plan`: a tree of tiles and loops that says where each op is built. The option
   `print=plan` writes it to standard error. For attention, `online` finds the sums that need not
   wait for their maximum, and a loop covers only the band that its mask keeps.
4. `emit` builds the plan, and `reductions` combines across lanes, pieces and iterations.

The result is correct as it stands; later passes only make it faster. `weights` adds a hint of what
a product with few rows should ask L2 for.
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.analysis.footprint import Footprint
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects import kern
from pipeline.dialects.symbols import AXIS
from pipeline.pass_manager.base import KernelPass, one_of, show
from pipeline.passes.tile.emit import Emitter
from pipeline.passes.tile.layout import Layout, Schedule
from pipeline.passes.tile.plan import Plan
from pipeline.passes.tile.schedules import choose_schedule
from pipeline.passes.tile.sweeps import Planner
from pipeline.passes.tile.weights import early_requests
from pipeline.targets.target import DEFAULT, Target


@dataclass(frozen=True)
class Tile(KernelPass):
    """Maps a kernel's axes to programs, lanes and loops."""

    name = "tile"
    target: Target = DEFAULT
    choice: int = 0  # the number of the schedule to take; past the last, the last
    remarks: bool = False
    print: str = one_of("plan")

    def run_on_kernel(self, kernel: ir.Op) -> None:
        if kern.is_tiled(kernel):
            return
        ranges = Ranges(kernel)
        plan = self.plan(kernel, ranges)
        if self.print:
            show(kernel, plan.lines(ir.names(kernel)))
        if self.remarks:
            ir.put(kernel, schedule=str(plan.layout.schedule))
        Emitter(kernel, ranges, plan).run()
        ir.erase(kernel)

    def schedule(self, kernel: Footprint) -> Schedule:
        return choose_schedule(kernel, self.target, self.choice)

    def plan(self, kernel: ir.Op, ranges: Ranges) -> Plan:
        if nested := next((op for op in ir.walk(kernel) if len(op.regions)), None):
            raise ir.error(nested, "is not supported in an untiled kernel")
        varies = Uniformity(kernel)
        schedule = self.schedule(footprint := Footprint(kernel, ranges, varies))
        layout = Layout(schedule, ranges.bounds, _runs_backwards(kernel, footprint), self.target)
        if requests := early_requests(footprint, layout, self.target):
            ir.put(kernel, weights=requests)
        return Planner(kernel, ranges, varies, layout).plan()


def _runs_backwards(kernel: ir.Op, footprint: Footprint) -> bool:
    """Under a causal mask, the longest loops start first, so that the GPU ends with short ones."""
    tails = footprint.band.tails if footprint.band else []
    signs = [tail.sign for tail in tails if AXIS.numbers(tail.start.symbols)]
    return signs[0] > 0 if len(signs) == 1 else ir.get(kernel, "backwards", False)
