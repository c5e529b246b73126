"""Chooses the schedule of a kernel. Nothing is timed.

Rules give a first schedule, with wide accesses, a few of them in flight in each thread, and
programs for every multiprocessor. For a large kernel, a search then walks the `space` of schedules
from there and from other starting points, and the `model` ranks all that it meets.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from math import prod

from pipeline.analysis.footprint import Footprint
from pipeline.passes.tile import pointwise_schedules, product_schedules, reduction_schedules
from pipeline.passes.tile.draft import Draft
from pipeline.passes.tile.layout import Schedule
from pipeline.passes.tile.model import least_us, predicted_us
from pipeline.passes.tile.space import Space
from pipeline.passes.tile.streams import Traffic
from pipeline.targets.target import Target

LEAST_BYTES = 8 << 20  # below this, a kernel takes little more than its launch
_MARGIN = 1.05  # the model's usual error, by which it must beat the first schedule
_DESCENTS = 2
_LEAST_GAIN = 0.995  # of a step


def choose_schedule(kernel: Footprint, target: Target, choice: int) -> Schedule:
    """The `choice` counts down the model's ranking, in which each outline has a turn first."""
    if kernel.products:
        return product_schedules.ranked(kernel, target)[: choice + 1][-1]
    draft = Draft(kernel, target)
    ruled = by_rule(draft)
    is_large = sum(map(kernel.bytes, kernel.accesses)) >= LEAST_BYTES
    if not choice and not is_large:
        return ruled
    traffic = Traffic(kernel)
    us = cache(partial(predicted_us, traffic, target))
    if not choice and us(ruled) < _MARGIN * least_us(traffic, target):
        return ruled
    met = search(Space(draft, traffic.streams), ruled, us)
    first = met[0] if is_large and _MARGIN * us(met[0]) < us(ruled) else ruled
    ranking = list(dict.fromkeys([first, ruled, *varied(met), *met]))
    return ranking[min(choice, len(ranking) - 1)]


def varied(ranked: Iterable[Schedule]) -> list[Schedule]:
    """The best schedule of each outline, which says how axes are covered, and a warp's lanes."""
    best: dict[object, Schedule] = {}
    for schedule in ranked:
        dims = ((d.axes, d.kind, d.width > 1, d.tiles > 1, d.start is None) for d in schedule.dims)
        each = prod(dim.width for dim in schedule.dims) // schedule.warps
        best.setdefault((*dims, each, schedule.stages, schedule.fastest), schedule)
    return list(best.values())


def by_rule(draft: Draft) -> Schedule:
    kernel = draft.kernel
    if not draft.reduced:
        schedule = pointwise_schedules.pointwise(draft)
    elif kernel.split and len(kernel.combined) > 1:
        schedule = reduction_schedules.rows_and_columns(draft)
    elif draft.axes[-1] in draft.parallel and len(kernel.combined) <= 1:
        schedule = reduction_schedules.columns(draft)
    else:
        schedule = reduction_schedules.rows(draft)
    return draft.completed(schedule)


def search(space: Space, ruled: Schedule, us: Callable[[Schedule], float]) -> list[Schedule]:
    """Descends from `ruled` and the best few starts. Returns all that it met, the best first."""
    met = {ruled: None}

    def ranked(schedules: Iterable[Schedule | None]) -> list[Schedule]:
        found = dict.fromkeys(filter(None, schedules))
        met.update(found)
        return sorted(found, key=us)

    visited = set()
    for here in [ruled, *ranked(space.starts(ruled))[:_DESCENTS]]:
        while here not in visited:
            visited.add(here)
            step = ranked([here, *space.neighbours(here)])[0]
            here = step if us(step) < _LEAST_GAIN * us(here) else here
    return sorted(met, key=us)
