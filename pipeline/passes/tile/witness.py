"""Tiles a kernel, and tells `pipeline.proofs` which lane is meant to take each point."""

from collections.abc import Iterable
from typing import Any

from pipeline import ir
from pipeline.passes.tile.emit import Emitter
from pipeline.passes.tile.layout import Binding, Dim, program_count
from pipeline.passes.tile.reductions import Partial
from pipeline.proofs import reading, terms
from pipeline.proofs.terms import ZERO, Term
from pipeline.proofs.tiling import Place, Site
from pipeline.symbolic import Expr


def _term(value: Expr) -> Term:
    return terms.parse(str(value))[0]


class Witness(Emitter):
    """Notes where each index, access and reduction goes, and changes nothing."""

    def run(self) -> None:
        self.sites: list[Site] = []
        self._sweeps = 0
        self._places: dict[tuple[int, ...], tuple[list[Binding], Place]] = {}
        super().run()

    def _note(self, scope: Any, op: ir.Op, **more: Any) -> None:
        key = tuple(map(id, scope.bindings))
        if key not in self._places:  # the entry keeps the bindings, and so their ids, alive
            self._places[key] = scope.bindings, self._place(scope)
        operands = [scope.values.get(operand) for operand in op.operands]
        self.sites.append(Site(op, self._places[key][1], operands, **more))

    def sweep(self, root: Any, tasks: list[ir.Op]) -> None:
        self._sweeps += 1
        super().sweep(root, tasks)

    def position(self, scope: Any, index: ir.Value) -> ir.Value:
        result = super().position(scope, index)
        self._note(scope, ir.definition(index), result=result)
        return result

    def copy(self, scope: Any, op: ir.Op, masked_along: Iterable[int] = ()) -> ir.Op:
        copy = super().copy(scope, op, masked_along)
        if op.name in reading.EFFECTS:
            self._note(scope, op, copy=copy)
        return copy

    def partial(self, scope: Any, op: ir.Op) -> Partial:
        partial = super().partial(scope, op)
        self._note(scope, op, result=partial.live, lanes=partial.axes, sweep=self._sweeps)
        return partial

    def _place(self, scope: Any) -> Place:
        live, takes = {}, {}
        lane_of: dict[str, Term] = {}
        programs = {dim: terms.variable("part") for dim in self.schedule.dims if dim.parts > 1}
        for binding in scope.bindings:
            dim = binding.piece.dim
            counts = terms.every(_term(margin) >= 0 for margin in binding.margins)
            programs[dim], lanes, inside = self._locate(binding)
            lane_of |= lanes
            for axis in dim.axes:
                live[f"x{axis}"], takes[f"x{axis}"] = counts, inside
        return Place(
            scope.build.point.block,
            {name: value for name, value in self.symbols.items() if name[0] == "k"},
            {name: _term(position) for name, position in scope.positions.items()},
            live,
            frozenset(f"x{axis}" for axis in self.grid_axes).intersection(live),
            lane_of | self._program_ids(programs),
            takes,
        )

    def _locate(self, binding: Binding) -> tuple[Term, dict[str, Term], Term]:
        """For a point: its program along a dimension, its lanes and counter, and if it is here."""
        piece, dim, flat = binding.piece, binding.piece.dim, ZERO
        for axis, size in zip(dim.axes, dim.sizes):
            flat = flat * _term(size) + terms.variable(f"x{axis}")
        head, length = map(_term, self.layout.head(dim, {}))
        program, found, takes = ZERO, {}, terms.TRUE
        if piece.ragged:
            lane = terms.choose(flat < head, flat, flat - length)
            takes = ~terms.within(flat, head, head + length)
        elif dim.kind == "held":
            lane = flat - head - piece.offset
            takes = terms.within(lane, 0, piece.width)
        else:
            tile, lane = (flat - head) // piece.width, (flat - head) % piece.width
            program = tile if dim.kind == "grid" else tile % dim.parts
            counters = [name for name in binding.margins[0].symbols if name[0] == "k"]
            if dim.kind == "loop":  # the latest, since outer loops may move this one's head
                found[max(counters, key=lambda name: int(name[1:]))] = tile * piece.width
        for number, step in piece.lanes:
            found[f"l{number}"], lane = lane // step, lane % step
        return program, found, takes

    def _program_ids(self, programs: dict[Dim, Term]) -> dict[str, Term]:
        ids: dict[str, Term] = {}
        for dim, program in self.layout.program.items():
            for name in (name for name in program.symbols if name[0] == "p"):
                ids[name] = ids.get(name, ZERO) * _term(program_count(dim)) + programs.get(
                    dim, ZERO
                )
        if ir.get(self.kernel, "backwards"):
            return {name: _term(self.layout.grid[int(name[1:])]) - 1 - ids[name] for name in ids}
        return ids
