"""Lays the axes of each untiled kernel over programs, lanes and loops, and masks every access.

    %i = kern.axis %n                     %i = kern.index(%program, %lane) "v0*1024 + v1"
    kern.store %p, %i, %true, %x    ->    kern.store %p, %i, (%i < %n), %x

`schedules` ranks ways to do so from the kernel's accesses, the facts of its arguments and the
GPU. `layout` turns a schedule into a grid and positions, `emit` rebuilds the
body over them, and `reductions` combines across lanes, pieces and iterations. The result is correct
as it stands; later passes only make it faster.
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.analysis.footprint import Footprint
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects import kern
from pipeline.passes.base import KernelPass
from pipeline.passes.tile.emit import Emitter
from pipeline.passes.tile.schedules import choose_schedule
from pipeline.targets.gpu import describe


@dataclass(frozen=True)
class Tile(KernelPass):
    """Maps a kernel's axes to programs, lanes and loops."""

    name = "tile"
    target: str = "sm_90"
    choice: int = 0  # the rank of the schedule to take; past the last, the last
    remarks: bool = False

    def run_on_kernel(self, kernel: ir.Op) -> None:
        if kern.is_tiled(kernel):
            return
        if nested := next((op for op in ir.walk(kernel) if len(op.regions)), None):
            raise ir.error(nested, "is not supported in an untiled kernel")
        ranges, varies = Ranges(kernel), Uniformity(kernel)
        footprint = Footprint(kernel, ranges, varies)
        schedule = choose_schedule(footprint, describe(self.target), self.choice)
        if self.remarks:
            ir.put(kernel, schedule=str(schedule))
        Emitter(kernel, ranges, varies, schedule).run()
        ir.erase(kernel)
