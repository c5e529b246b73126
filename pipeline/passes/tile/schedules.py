"""Chooses the schedule of a kernel. Nothing is timed.

Rules give a first schedule, with wide accesses, a few of them in flight in each thread, and
programs for every multiprocessor. For a large kernel, a search then walks the `space` of schedules
from there and from other starting points, and the `model` ranks all that it meets.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial

from pipeline.analysis.footprint import Footprint
from pipeline.passes.tile import pointwise_schedules, reduction_schedules
from pipeline.passes.tile.draft import Draft, Knobs
from pipeline.passes.tile.layout import Schedule
from pipeline.passes.tile.model import least_us, predicted_us
from pipeline.passes.tile.space import Space
from pipeline.passes.tile.streams import Traffic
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
LEAST_BYTES = 8 << 20  # below this, a kernel takes little more than its launch
_MARGIN = 1.08  # the model's usual error, by which it must beat the rules
_DESCENTS = 2
_LEAST_GAIN = 0.995  # of a step


def choose_schedule(kernel: Footprint, target: Target, choice: int) -> Schedule:
    """The `choice` counts down the model's ranking. For a small kernel, it varies one rule."""
    if sum(map(kernel.bytes, kernel.accesses)) < LEAST_BYTES:
        return by_rule(Draft(kernel, target, _VARIATIONS[min(choice, len(_VARIATIONS) - 1)]))
    draft, traffic = Draft(kernel, target, Knobs()), Traffic(kernel)
    ruled, us = by_rule(draft), cache(partial(predicted_us, traffic, target))
    if not choice and us(ruled) < _MARGIN * least_us(traffic, target):
        return ruled
    best, *others = search(Space(draft, traffic.streams), ruled, us)
    first = [best, ruled] if _MARGIN * us(best) < us(ruled) else [ruled, best]
    ranking = list(dict.fromkeys([*first, *others]))
    return ranking[min(choice, len(ranking) - 1)]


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
