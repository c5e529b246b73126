"""Merges nests wherever the cost model says that it saves time, the largest saving first.

A pair waits in a heap under the most that it could save. Only at the top is it matched and priced;
if it then saves much less, it goes back under that figure. So most pairs are priced once.
"""

import heapq
from collections import defaultdict
from itertools import pairwise
from typing import Any

from pipeline import cost, symbolic
from pipeline.passes.fuse.dag import Dag, Vertex
from pipeline.passes.fuse.estimates import Estimates
from pipeline.passes.fuse.matching import Match, match_nests
from pipeline.passes.fuse.nest import Access, Nest, Touched
from pipeline.passes.fuse.products import is_chain
from pipeline.passes.fuse.program import Def
from pipeline.passes.fuse.unrolling import match_unrolled
from pipeline.targets.target import Target

_NEIGHBOURS = 6  # readers of one value that each is paired with, which keeps the work linear
_ROUNDS = 3  # a refused pair may be right once other merges have grown its nests
_TOLERANCE = 0.5  # the share of the next pair's hope that a priced pair must reach to go first

Pair = tuple[Vertex, Vertex]


def merge_groups(dag: Dag, target: Target) -> dict[Pair, str]:
    """Returns why each pair of nests that touch the same data stays apart."""
    merger = _Merger(dag, target)
    apart = merger.run(_hopes(dag, target))
    return apart | merger.run(dict.fromkeys(_finishers(dag), target.launch_us))


class _Merger:
    def __init__(self, dag: Dag, target: Target) -> None:
        self.dag, self.target = dag, target
        nests = (vertex.item for vertex in dag.vertices if isinstance(vertex.item, Nest))
        self.estimates = Estimates(nests, target)
        self.refused: dict[tuple[Any, ...], str] = {}

    def run(self, hopes: dict[Pair, float]) -> dict[Pair, str]:
        pairs = sorted(hopes, key=lambda pair: abs(pair[0].rank - pair[1].rank))
        apart: dict[Pair, str] = {}
        for _ in range(_ROUNDS):
            heap, apart = sorted((-hopes[pair], at) for at, pair in enumerate(pairs)), {}
            while heap:
                at = heapq.heappop(heap)[1]
                a, b = sorted(map(Vertex.current, pairs[at]), key=lambda v: -len(v.item.nodes))
                outcome = None if a is b else self._try(a, b, -heap[0][0] if heap else 0)
                if isinstance(outcome, str):
                    apart[a, b] = outcome
                elif outcome:
                    heapq.heappush(heap, (-outcome, at))
        return apart

    def _try(self, a: Vertex, b: Vertex, next_hope: float) -> str | float | None:
        """Merges, or returns why not, or returns a saving that must wait for better ones."""
        state = (a, b, len(a.item.nodes), len(b.item.nodes))
        match = self.refused.get(state) or self._match(a.item, b.item)
        if isinstance(match, str):
            return self.refused.setdefault(state, match)
        if not self.dag.can_merge(a, b):
            return "a kernel or a call must run between them"
        if self._stores_a_link(a.item, b.item, match):
            return "a chain of products would still store what is between them"
        shared = {key: a.item.accesses[key][0] for key in match.shared}  # before any unrolling
        work = self.estimates.together(
            a.item, b.item, match.shared if match.a is a.item else shared
        )
        if match.repeated:  # it takes no time beside the product's own
            work = self.estimates[b.item if match.repeated is a.item else a.item]
        saving = self.estimates.saving_us(a.item, b.item, work)
        if saving <= 0:
            return self.refused.setdefault(state, f"one kernel would take {-saving:.1f} µs longer")
        if saving < _TOLERANCE * next_hope:
            return saving
        self.estimates.replace([a.item, b.item], [match.a, match.b])
        match.commit()
        self.dag.merge(a, b)
        a.item, self.estimates[match.a] = match.a, work
        return None

    def _match(self, a: Nest, b: Nest) -> Match | str:
        norm = next((x for x, y in ((a, b), (b, a)) if self._is_norm_for(x, y)), None)
        match = match_nests(a, b, self.target, norm)
        return match_unrolled(a, b, self.target) or match if isinstance(match, str) else match

    def _stores_a_link(self, a: Nest, b: Nest, match: Match) -> bool:
        """It would then save little, and both products would have poor tiles."""
        if not (a.multiplies and b.multiplies) or a.attends or b.attends:
            return False
        if is_chain(a) or is_chain(b) or not is_chain(a, b):
            return False
        links = (key for key in match.shared if isinstance(key, Def))
        made = (k for k in links if any(x.writes for nest in (a, b) for x in nest.accesses[k]))
        return any(key.home or not self.estimates.is_private(key, a, b) for key in made)

    def _is_norm_for(self, nest: Nest, product: Nest) -> bool:
        """Whether it reduces one short row for `product` alone, whose programs can each do so."""
        is_short = nest.points(nest.axes) <= cost.longest_nested_row(self.target)
        if not (product.multiplies and is_short and nest.combined() == set(nest.axes) != set()):
            return False
        written = (key for key, group in nest.accesses.items() if any(a.writes for a in group))
        return not nest.counts and all(self.estimates.is_private(k, nest, product) for k in written)


def _hopes(dag: Dag, target: Target) -> dict[Pair, float]:
    """For pairs that touch the same data: the time of a launch, and of moving that data."""
    touching: dict[Touched, list[tuple[Vertex, Access]]] = defaultdict(list)
    for vertex in dag.vertices:
        if isinstance(vertex.item, Nest):
            for key, accesses in vertex.item.accesses.items():
                touching[key].append((vertex, accesses[0]))
    hopes: dict[Pair, float] = defaultdict(lambda: target.launch_us)
    for key, users in touching.items():
        for at, (vertex, access) in enumerate(users):
            moving = vertex.item.bytes(access) / target.bytes_per_us
            for earlier, _ in users[max(0, at - _NEIGHBOURS) : at]:
                hopes[earlier, vertex] += moving
            if at and isinstance(key, Def):  # the anchor may need no memory at all
                stores_it = key.home and vertex.item.nodes[0].order == key.home.order
                hopes[users[0][0], vertex] += moving * (4 if stores_it else 1)
    return hopes


def _finishers(dag: Dag) -> list[Pair]:
    """Pairs that finish the split reductions of one kernel, and so have as many parts."""
    pairs: list[Pair] = []
    for vertex in dag.vertices:
        nest = vertex.item
        if vertex.merged_into is None and isinstance(nest, Nest) and len(nest.counts) > 1:
            sizes, counts = nest.symbols.sizes, list(map(symbolic.symbol, nest.counts))
            later = [v for v in vertex.after if isinstance(v.item, Nest)]
            axes = {axis: v for v in later for axis in v.item.axes if sizes[axis] in counts}
            sizes.update(dict.fromkeys(axes, counts[0]))
            pairs += pairwise(axes.values() or later)
    return pairs
