"""A graph of dependences whose vertices can merge, unless that would close a cycle."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

Edges = dict["Vertex", None]  # a dictionary, for an order that is the same in every run
_rank, _before, _after = attrgetter("rank"), attrgetter("before"), attrgetter("after")


class Vertex:
    def __init__(self, item: Any, priority: float) -> None:
        self.item, self.priority = item, priority
        self.before: Edges = {}
        self.after: Edges = {}
        self.rank = 0  # a position in some topological order
        self.merged_into: Vertex | None = None

    def current(self) -> Vertex:
        return self if self.merged_into is None else self.merged_into.current()


class Dag:
    """Keeps a topological order through merges, so that a search spans only the ranks between."""

    def __init__(self) -> None:
        self.vertices: list[Vertex] = []

    def add(self, item: Any, priority: float, needs: Iterable[Vertex]) -> Vertex:
        vertex = Vertex(item, priority)
        for earlier in needs:
            vertex.before[earlier] = earlier.after[vertex] = None
        self.vertices.append(vertex)
        return vertex

    def schedule(self) -> list[Vertex]:
        """Ranks the vertices topologically, the lowest priority first, and returns them so."""
        live = [vertex for vertex in self.vertices if vertex.merged_into is None]
        waiting = {vertex: len(vertex.before) for vertex in live}
        entry = {vertex: (vertex.priority, at) for at, vertex in enumerate(live)}
        ready = sorted(entry[vertex] for vertex in live if not vertex.before)
        order: list[Vertex] = []
        while ready:
            vertex = live[heapq.heappop(ready)[1]]
            vertex.rank = len(order)
            order.append(vertex)
            for later in vertex.after:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, entry[later])
        assert len(order) == len(live), "the dependences have a cycle"
        return order

    def can_merge(self, a: Vertex, b: Vertex) -> bool:
        first, last = sorted((a, b), key=_rank)
        return not any(last in vertex.after for vertex in _between(first, last, _after))

    def merge(self, kept: Vertex, gone: Vertex) -> None:
        first, last = sorted((kept, gone), key=_rank)
        early = sorted(_between(last, first, _before), key=_rank)
        late = sorted(_between(first, last, _after), key=_rank)
        moved = [*early, kept, gone, *late]
        for vertex, rank in zip(moved, sorted(map(_rank, moved))):
            vertex.rank = rank
        for forward, backward in ((_after, _before), (_before, _after)):
            for neighbour in forward(gone):
                del backward(neighbour)[gone]
                if neighbour is not kept:
                    forward(kept)[neighbour] = backward(neighbour)[kept] = None
        gone.merged_into = kept
        kept.priority = min(kept.priority, gone.priority)


def _between(start: Vertex, end: Vertex, edges: Callable[[Vertex], Edges]) -> set[Vertex]:
    """What `edges` reach from `start`, ranked strictly between it and `end`."""
    low, high = sorted((start.rank, end.rank))
    found, stack = set(), [start]
    while stack:
        for vertex in edges(stack.pop()):
            if low < vertex.rank < high and vertex not in found:
                found.add(vertex)
                stack.append(vertex)
    return found
