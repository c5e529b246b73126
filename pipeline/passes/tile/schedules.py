"""Ranks the schedules of a kernel, from its footprint, the GPU's description and the cost model.

A memory-bound kernel reaches the memory's speed when its accesses are 16 bytes wide, each thread
has a few of them in flight, and every multiprocessor has programs. The first schedule is built to
that end; the others vary one of its choices each, for `max-autotune` to time.
"""

from dataclasses import replace

from pipeline.analysis.footprint import Footprint
from pipeline.passes.tile import pointwise_schedules, reduction_schedules
from pipeline.passes.tile.layout import Schedule
from pipeline.passes.tile.planner import Knobs, Planner
from pipeline.targets.gpu import Gpu

_VARIATIONS = (
    Knobs(),
    Knobs(work=2),
    Knobs(work=0.5),
    Knobs(warps=2),
    Knobs(warps=0.5),
    Knobs(other_shape=True),
    Knobs(other_ends=True),
    Knobs(work=0.25),
)


def choose_schedule(kernel: Footprint, gpu: Gpu, rank: int) -> Schedule:
    plan = Planner(kernel, gpu, _VARIATIONS[min(rank, len(_VARIATIONS) - 1)])
    if not plan.reduced:
        schedule = pointwise_schedules.pointwise(plan)
    elif kernel.split and len(kernel.combined) > 1:
        schedule = reduction_schedules.rows_and_columns(plan)
    elif plan.axes[-1] in plan.parallel and len(kernel.combined) <= 1:
        schedule = reduction_schedules.columns(plan)
    else:
        schedule = reduction_schedules.rows(plan)
    instances = [plan.dim([axis], "grid", 1) for axis in sorted(kernel.picked)]
    # Data that is read once gives way in L2 to the target of atomics, or to a row that is reread.
    rereads = kernel.passes > 1 and any(dim.kind == "loop" for dim in schedule.dims)
    return replace(schedule, dims=(*instances, *schedule.dims), streams=kernel.atomic or rereads)
