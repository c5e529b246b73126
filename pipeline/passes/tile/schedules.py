"""Chooses the schedule of a kernel, by rules on its footprint and the target.

A memory-bound kernel reaches the memory's speed when its accesses are 16 bytes wide, each thread
has a few of them in flight, and every multiprocessor has programs. The first schedule is built to
that end; the others vary one of its choices each, for `max-autotune` to time.
"""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from pipeline.analysis.footprint import Footprint
from pipeline.passes.tile import pointwise_schedules, reduction_schedules
from pipeline.passes.tile.draft import Draft, Knobs
from pipeline.passes.tile.layout import Schedule
from pipeline.targets.target import Target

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


def choose_schedule(kernel: Footprint, target: Target, choice: int) -> Schedule:
    draft = Draft(kernel, target, _VARIATIONS[min(choice, len(_VARIATIONS) - 1)])
    if not draft.reduced:
        schedule = pointwise_schedules.pointwise(draft)
    elif kernel.split and len(kernel.combined) > 1:
        schedule = reduction_schedules.rows_and_columns(draft)
    elif draft.axes[-1] in draft.parallel and len(kernel.combined) <= 1:
        schedule = reduction_schedules.columns(draft)
    else:
        schedule = reduction_schedules.rows(draft)
    schedule = _within_shared_memory(schedule, kernel, target)
    instances = [draft.dim([axis], "grid", 1) for axis in sorted(kernel.picked)]
    # Data that is read once gives way in L2 to the target of atomics, or to a row that is reread.
    rereads = kernel.passes > 1 and any(dim.kind == "loop" for dim in schedule.dims)
    return replace(schedule, dims=(*instances, *schedule.dims), streams=kernel.atomic or rereads)


def _within_shared_memory(schedule: Schedule, kernel: Footprint, target: Target) -> Schedule:
    """Gives up stages, and then lanes, until the most that Triton may ask for fits."""
    while _shared_bytes(schedule, kernel) > target.shared_bytes:
        free = [dim for dim in schedule.dims if dim.kind != "held" and dim.width > dim.fold]
        if schedule.stages > 1:
            schedule = replace(schedule, stages=schedule.stages - 1)
        elif widest := max(free, key=lambda dim: dim.width, default=None):
            dims = (replace(d, width=d.width // 2) if d is widest else d for d in schedule.dims)
            schedule = replace(schedule, dims=tuple(dims))
        else:
            break
    return schedule


def _shared_bytes(schedule: Schedule, kernel: Footprint) -> int:
    """A value may change its layout through shared memory, where later stages' loads wait too."""

    def lanes(axes: Iterable[int]) -> int:
        return prod(dim.width for dim in schedule.dims if set(dim.axes).intersection(axes))

    looped = {axis for dim in schedule.dims if dim.kind == "loop" for axis in dim.axes}
    loads = (access for access in kernel.accesses if not access.stores and access.axes & looped)
    stage = sum(lanes(load.axes) * load.element for load in loads)
    return lanes(kernel.sizes) * kernel.widest_access + (schedule.stages - 1) * stage
