"""Compares an untiled kernel with its tiled form, given a witness of where each lane stands.

The witness is checked, not trusted. Each index must be the old one at the lane's point. A load or
an assertion must be masked outside the domain, and not in a live lane. The live lanes of each store
and each reduction must cover every point exactly once: the witness names the one lane of a point.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pipeline import ir
from pipeline.dialects.lanes import CROSS_LANE
from pipeline.dialects.symbols import ARGUMENT, LANE, PART
from pipeline.proofs import terms
from pipeline.proofs.ledger import Ledger, Obligation, UnmodelledError
from pipeline.proofs.reading import EFFECTS, Reading
from pipeline.proofs.terms import TRUE, ZERO, Term, equal, every, implies, substitute, within


@dataclass(frozen=True)
class Place:
    """A block of the tiled kernel, and the point that each of its lanes is said to compute."""

    block: ir.Block
    counters: Mapping[str, ir.Value]  # the loop counters that the terms here name
    positions: Mapping[str, Term]  # along each axis, and "part"
    live: Mapping[str, Term]  # for each axis, whether a lane counts
    spread: frozenset[str]  # the axes that are divided among programs
    lane_of: Mapping[str, Term]  # from a point to its program ids, lanes and counters
    takes: Mapping[str, Term]  # for each axis, whether a point is in this tile at all


@dataclass(frozen=True)
class Skip:
    """Points that a reduction may leave out, because the `masks` make their terms its identity."""

    where: Term
    masks: Sequence[tuple[ir.Value, Term, bool]]  # each, where it is constant, and its value there


@dataclass(frozen=True)
class Site:
    """One copy of an op of the untiled kernel. `operands` are the copies of its operands."""

    op: ir.Op
    place: Place
    operands: Sequence[ir.Value | None]
    result: ir.Value | None = None  # an index, or where a reduction's lanes are live
    copy: ir.Op | None = None  # of an op with an effect
    lanes: Sequence[int] = ()  # those that a reduction combines
    sweep: Hashable = None  # a reduction may be computed again in another
    skips: Sequence[Skip] = ()


@dataclass(frozen=True)
class _Part:
    """What one copy covers: a point for each value of `variables` at which it `runs`."""

    variables: list[str]
    runs: Term
    point: dict[str, Term]
    lane_of: dict[str, Term]
    takes: Term
    skipped: Term  # the points that it may leave out


def check(untiled: ir.Op, tiled: ir.Op, sites: Sequence[Site], ledger: Ledger) -> None:
    tiling, copies = _Tiling(untiled, tiled), {site.copy for site in sites}
    for op in ir.walk(tiled):
        if op.name in EFFECTS and op.name != "kern.barrier" and op not in copies:
            raise UnmodelledError(op, "a new op of this kind")
    for site in sites:
        tiling.visit(site)
    tiling.check_coverage()
    ledger.settle([*tiling.new.obligations, *tiling.obligations])


def _is_fixed(name: str) -> bool:
    """Whether a variable is an argument, or the cofactor that `permitted` names for one."""
    return name.partition("/")[0] in ARGUMENT


class _Tiling:
    def __init__(self, untiled: ir.Op, tiled: ir.Op) -> None:
        self.old, self.new = Reading(untiled), Reading(tiled)
        self.old.run()
        self.new.run()
        if self.old.facts is not self.new.facts:
            raise UnmodelledError(tiled, "a change to the kernel's facts")
        self.obligations: list[Obligation] = []
        self.parts: dict[tuple[ir.Op, Hashable], list[_Part]] = defaultdict(list)
        ops = ir.ops(ir.body(untiled))
        self.split = {x for op in ops if op.name == "kern.part" for x in self.old.named_lanes(op)}

    def _premise(self, place: Place) -> Term:
        return self.new.premises[place.block.operations[-1].operation]

    def _named(self, place: Place, witness: Mapping[str, Term]) -> dict[str, Term]:
        """With the loop counters under the names that the reading gives them."""
        counters = {name: self.new.values[value] for name, value in place.counters.items()}
        return {
            str(counters[name].label) if name in counters else name: substitute(value, counters)
            for name, value in witness.items()
        }

    def _inside(self, point: Mapping[str, Term]) -> Term:
        return every(within(at, 0, self.old.sizes[axis]) for axis, at in point.items())

    def _require(self, kind: str, site: Site, claim: str, goal: Term) -> None:
        self.obligations.append(Obligation(kind, site.op, claim, self._premise(site.place), goal))

    def visit(self, site: Site) -> None:
        op, new = site.op, self.new.values
        positions = self._named(site.place, site.place.positions)
        # Data is copied op by op. All else is computed afresh from the point.
        wanted = [
            new[copy] if old.is_opaque else substitute(old, positions)
            for old, copy in zip(self.old.operands(op), site.operands)
        ]
        if site.copy is not None:
            self._access(site, self.new.operands(site.copy), wanted, positions)
        elif op.name in CROSS_LANE:
            self._reduction(site, positions)
        else:
            index = self.old.values[op.result]
            if index.is_opaque:
                (index,) = self.old.meaning(op, wanted)
            same = equal(new[site.result], substitute(index, positions))
            self._require("index", site, "it has the same value once tiled", same)

    def _access(
        self, site: Site, got: list[Term], wanted: list[Term], positions: dict[str, Term]
    ) -> None:
        op, at = site.op, 1 if site.op.name == "kern.assert" else 2
        mask, live = got[at], self._named(site.place, site.place.live)
        if op.name != "kern.assert":
            same = equal(got[0] + got[1], wanted[0] + wanted[1])
            self._require("index", site, "it has the same address once tiled", same)
        if op.name == "kern.store":
            axes = self.old.named_lanes(op)
            runs = every(live[axis] for axis in axes)
            same = equal(mask, wanted[at] & runs)
            self._require("mask", site, "it stores in the live lanes", same)
            self._add_part(site, axes, self.new.named_lanes(site.copy), runs, positions)
            return
        axes = self.old.lanes_of(self.old.operands(op))
        allowed = wanted[at] & self._inside({axis: positions[axis] for axis in axes})
        self._require("mask", site, "it is masked outside the domain", implies(mask, allowed))
        needed = wanted[at] & every(live[axis] for axis in sorted({*axes, *site.place.spread}))
        self._require("mask", site, "it is not masked in a live lane", implies(needed, mask))
        self.parts.setdefault((op, None), [])

    def _reduction(self, site: Site, positions: dict[str, Term]) -> None:
        own, live = self.old.named_lanes(site.op), self._named(site.place, site.place.live)
        others, combined = [axis for axis in live if axis not in own], list(map(LANE, site.lanes))
        kept = self.new.lanes_of(positions[axis] for axis in others)
        if set(kept) & set(combined):
            raise UnmodelledError(site.op, "a reduction across the lanes of another axis")
        runs = self.new.values[site.result] & every(live[axis] for axis in others)
        self._add_part(site, [*others, *own], [*kept, *combined], runs, positions)
        for mask, where, truth in (claim for skip in site.skips for claim in skip.masks):
            premise, value = self.old.premises[site.op] & where, self.old.values[mask]
            claim = "its mask is decided in each tile that it skips"
            self.obligations.append(
                Obligation("mask", site.op, claim, premise, value if truth else ~value)
            )

    def _add_part(
        self, site: Site, axes: list[str], lanes: list[str], runs: Term, positions: dict[str, Term]
    ) -> None:
        if self.split and self.split.isdisjoint(axes):
            axes = [*axes, PART]
        premise = terms.conjuncts(self._premise(site.place))
        # The rest of the premise is about the arguments alone.
        exists = every(c for c in premise if not all(map(_is_fixed, c.variables)))
        names = sorted(name for name in exists.variables if not _is_fixed(name))
        lane_of = dict.fromkeys(names, ZERO) | self._named(site.place, site.place.lane_of)
        variables = [name for name in names if name not in LANE or name in lanes]
        lane_of = {name: lane_of[name] if name in variables else ZERO for name in names}
        point = {axis: positions[axis] for axis in axes}
        takes = every(site.place.takes.get(axis, TRUE) for axis in axes)
        skipped = ~every(~skip.where for skip in site.skips)
        part = _Part(variables, exists & runs, point, lane_of, takes, skipped)
        self.parts[site.op, site.sweep].append(part)

    def check_coverage(self) -> None:
        copied = {op for op, _ in self.parts}
        for op in ir.ops(ir.body(self.old.kernel)):
            if op.name in EFFECTS and op.name != "kern.load" and op not in copied:
                raise UnmodelledError(op, "the loss of this op")
        for (op, _), parts in self.parts.items():
            if parts:
                self._check_once(op, parts)

    def _check_once(self, op: ir.Op, parts: list[_Part]) -> None:
        def require(claim: str, premise: Term, goals: Iterable[Term]) -> None:
            premise = self.old.facts & premise
            self.obligations += [Obligation("coverage", op, claim, premise, g) for g in goals]

        point = {axis: terms.variable(axis) for axis in parts[0].point}
        reached = []
        for part in parts:
            if part.point.keys() != point.keys():
                raise UnmodelledError(op, "copies that cover different axes")
            inside = terms.conjuncts(self._inside(part.point))
            require("its live lanes lie in the domain", part.runs, inside)
            back = {name: substitute(part.lane_of[name], part.point) for name in part.variables}
            unique = (equal(lane, terms.variable(name)) for name, lane in back.items())
            taken = substitute(part.takes, part.point)
            require("no two live lanes share a point", part.runs, [*unique, taken])
            runs = substitute(part.runs, part.lane_of) & part.takes
            there = (equal(substitute(part.point[x], part.lane_of), point[x]) for x in point)
            require("each point has a live lane", self._inside(point) & runs, there)
            reached.append(runs)
        times = terms.count(reached)
        once = equal(times, 1) | (parts[0].skipped & equal(times, 0))
        require("each point lies in exactly one tile", self._inside(point), [once])
