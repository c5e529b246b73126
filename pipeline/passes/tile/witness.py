"""Reads a plan for `pipeline.proofs`, and tells it which lane is meant to take each point."""

from collections.abc import Iterator

from pipeline import ir
from pipeline.analysis.bands import Band
from pipeline.analysis.ranges import Ranges
from pipeline.dialects.symbols import AXIS, COUNTER, LANE, PART, PROGRAM
from pipeline.passes.tile.emit import INDICES, Built, Emitter
from pipeline.passes.tile.layout import Binding, Dim, program_count
from pipeline.passes.tile.plan import Collect, Copy, Loop, Node, Plan, Scope, Sweep, Tile
from pipeline.proofs import reading, terms
from pipeline.proofs.terms import ZERO, Term
from pipeline.proofs.tiling import Place, Site, Skip
from pipeline.symbolic import Expr


def _term(value: Expr) -> Term:
    return terms.parse(str(value))[0]


def _skips(band: Band | None) -> list[Skip]:
    """A limit from data is beyond the proofs, so any point may be skipped for its sake."""
    return [
        Skip(
            terms.TRUE if tail.limits else _term(tail.margin) >= 0,
            [(v, _term(m) >= 0, truth) for v, m, truth in tail.masks],
        )
        for tail in (band.tails if band else ())
    ]


class Witness:
    """Builds a plan as `tiled`. `sites` says where each index, access and reduction went."""

    def __init__(self, kernel: ir.Op, ranges: Ranges, plan: Plan) -> None:
        self._layout = plan.layout
        self._built: dict[Node, Built] = {}
        self._places: dict[Scope, Place] = {}
        emitter = Emitter(kernel, ranges, plan, self._built)
        self.tiled = emitter.run()
        self._counters = {name: v for name, v in emitter.symbols.items() if name in COUNTER}
        self._bands: dict[Sweep | None, Band] = {}
        self.sites = list(self._sites(plan.root, plan.root.scope, None))

    def _sites(self, node: Node, scope: Scope, sweep: Sweep | None) -> Iterator[Site]:
        match node:
            case Tile() | Loop():
                if isinstance(node, Loop) and node.band:
                    self._bands[sweep] = node.band
                for inner in node.body:
                    yield from self._sites(inner, node.scope, sweep)
            case Sweep():
                for inner in node.body:
                    yield from self._sites(inner, scope, node)
            case Copy(op) if op.name in (*INDICES, *reading.EFFECTS):
                block, operands, index, copy = self._built[node]
                yield Site(op, self._place(scope, block), operands, index, copy)
            case Collect(op):
                (block, operands, live, _), lanes = (
                    self._built[node],
                    scope.lanes(ir.get(op, "axes")),
                )
                place, skips = self._place(scope, block), _skips(self._bands.get(sweep))
                yield Site(op, place, operands, live, None, lanes, sweep, skips)

    def _place(self, scope: Scope, block: ir.Block) -> Place:
        if scope in self._places:
            return self._places[scope]
        live, takes = {}, {}
        lane_of: dict[str, Term] = {}
        programs = {dim: terms.variable(PART) for dim in self._layout.pieces if dim.is_split}
        for binding in scope.bindings:
            dim = binding.piece.dim
            counts = terms.every(_term(margin) >= 0 for margin in binding.margins)
            programs[dim], lanes, inside = self._locate(binding)
            lane_of |= lanes
            for axis in map(AXIS, dim.axes):
                live[axis], takes[axis] = counts, inside
        positions = {name: _term(position) for name, position in scope.positions.items()}
        spread = frozenset(map(AXIS, self._layout.grid_axes)).intersection(live)
        lane_of |= self._program_ids(programs)
        self._places[scope] = Place(block, self._counters, positions, live, spread, lane_of, takes)
        return self._places[scope]

    def _locate(self, binding: Binding) -> tuple[Term, dict[str, Term], Term]:
        """For a point: its program along a dimension, its lanes and counter, and if it is here."""
        piece, dim, flat = binding.piece, binding.piece.dim, ZERO
        for axis, size in zip(dim.axes, dim.sizes):
            flat = flat * _term(size) + terms.variable(AXIS(axis))
        head, length = map(_term, self._layout.head(dim, {}))
        program, found, takes = ZERO, {}, terms.TRUE
        if piece.ragged:
            lane = terms.choose(flat < head, flat, flat - length)
            takes = ~terms.within(flat, head, head + length)
        elif dim.kind == "held":
            if dim.parts > 1:
                program, flat = flat // (dim.width * dim.tiles), flat % (dim.width * dim.tiles)
            lane = flat - head - piece.offset
            takes = terms.within(lane, 0, piece.width)
        else:
            tile, lane = (flat - head) // piece.width, (flat - head) % piece.width
            program = tile if dim.kind == "grid" else tile % dim.parts
            if binding.counter:
                found[binding.counter] = tile * piece.width
        for number, step in piece.lanes:
            found[LANE(number)], lane = lane // step, lane % step
        return program, found, takes

    def _program_ids(self, programs: dict[Dim, Term]) -> dict[str, Term]:
        ids: dict[int, Term] = {}
        for dim, program in self._layout.program.items():
            for at in PROGRAM.numbers(program.symbols):
                ids[at] = ids.get(at, ZERO) * _term(program_count(dim)) + programs.get(dim, ZERO)
        if self._layout.backwards:
            ids = {at: _term(self._layout.grid[at]) - 1 - ids[at] for at in ids}
        return {PROGRAM(at): ids[at] for at in ids}
