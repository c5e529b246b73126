"""Where the time of one call goes, summed over its graphs and what runs between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.report.facts import Facts
from pipeline.report.places import Place
from pipeline.report.times import Time

KINDS = ("kernel", "library", "fallback", "uncompiled")


@dataclass
class Cost:
    """All launches of a kernel in one graph, or all calls of an op from one line there."""

    kind: str
    name: str
    graph: str | None
    place: Place | None
    reason: str
    count: int = 0
    microseconds: float = 0.0
    measured_microseconds: float = 0.0


class Costs:
    def __init__(self, facts: Facts) -> None:
        groups: dict[Any, Cost] = {}
        for blank, runs, time in _uses(facts):
            key = blank.kind, blank.name, blank.graph, blank.kind != "kernel" and blank.place
            cost = groups.setdefault(key, blank)
            cost.count += runs
            cost.microseconds += runs * time.microseconds
            cost.measured_microseconds += runs * time.microseconds * time.is_measured
        self.ranked = sorted(groups.values(), key=lambda cost: -cost.microseconds)
        self.microseconds = sum(cost.microseconds for cost in self.ranked)
        self.measured_microseconds = sum(cost.measured_microseconds for cost in self.ranked)
        self.by_kind = dict.fromkeys(KINDS, 0.0)
        for cost in self.ranked:
            self.by_kind[cost.kind] += cost.microseconds

    @property
    def fallbacks(self) -> list[Cost]:
        return [cost for cost in self.ranked if cost.kind == "fallback"]


def _uses(facts: Facts) -> Iterator[tuple[Cost, int, Time]]:
    for graph in facts.graphs:
        for node in graph.nodes:
            if graph.runs and node.time.microseconds:
                blank = Cost(node.kind, node.name, graph.title, node.place, node.reason)
                yield blank, graph.runs, node.time
    for name, place, time in facts.uncompiled:
        yield Cost("uncompiled", name, None, place, ""), 1, time
