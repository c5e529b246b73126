"""Proves with z3 that what the compiler would do to the masks and indices of this IR is right.

The passes that the IR still needs run on a copy, and `pipeline.proofs` compares each kernel before
and after each of them. The IR itself does not change. Whatever is refuted, reaches z3's `limit` or
has no meaning to the checker is an error at its op. docs/proofs.md lists the obligations.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pipeline import ir
from pipeline.analysis.footprint import Footprint
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects import kern
from pipeline.passes.base import KernelPass, Pass
from pipeline.passes.tile import Tile
from pipeline.passes.tile.emit import Emitter
from pipeline.passes.tile.layout import Binding, Dim, _programs
from pipeline.passes.tile.reductions import Partial
from pipeline.passes.tile.schedules import choose_schedule
from pipeline.proofs import claims, machine, reading, rewrites, terms, tiling
from pipeline.proofs.ledger import Ledger, UnmodelledError
from pipeline.proofs.solver import DEFAULT_LIMIT, import_z3
from pipeline.proofs.terms import ZERO, Term
from pipeline.proofs.tiling import Place, Site
from pipeline.symbolic import Expr
from pipeline.targets.gpu import describe

_COMPARED = ("peel", "eliminate-masks", "lower-indices")


@dataclass(frozen=True)
class VerifyMasks(Pass):
    """Proves the removal of masks, and the rewriting and narrowing of indices, with z3."""

    name = "verify-masks"
    target: str = "sm_90"
    choice: int = 0  # as for `tile`
    limit: int = DEFAULT_LIMIT  # z3's steps for each obligation

    def run(self, module: ir.Module) -> None:
        from pipeline.passes.registry import graph_passes  # which lists this pass

        import_z3()
        copy = _copy(module.operation)
        if any(op.name.startswith("graph.") for op in ir.walk(copy.operation)):
            for step in graph_passes(self.target):
                step.run(copy)
        errors = []
        for kernel in ir.top_level(copy, "kern.func"):
            findings = self.prove(kernel).findings
            for finding in findings:
                finding.location.emit_error(finding.message)
            count = f"{len(findings)} obligation" + "s" * (len(findings) > 1)
            errors += [(kernel, f"has {count} that could not be proved")] if findings else []
        for kernel, message in errors[:-1]:
            kernel.location.emit_error(f"'{kernel.name}' op {message}")
        if errors:
            raise ir.error(*errors[-1])

    def prove(self, kernel: ir.Op) -> Ledger:
        """What was proved of one kernel, and what was not."""
        from pipeline.passes.registry import kernel_passes

        ledger, module = Ledger(self.limit), _copy(kernel)
        steps = kernel_passes(self.target, self.choice)
        if kern.is_tiled(kernel):
            values = [v for op in ir.walk(kernel) for v in op.results]
            values += ir.body(kernel).arguments
            done = "tile" if any(ir.type_of(v) == "index" for v in values) else "lower-indices"
            steps = steps[[step.name for step in steps].index(done) + 1 :]
        try:
            ledger.settle(machine.of_input(kernel))
            for step in steps:
                if ledger.findings:  # each pass relies on what came before
                    break
                ledger.stage = step.name
                _run_checked(step, module, ledger)
        except UnmodelledError as error:
            ledger.findings.append(error.finding(ledger.stage))
        return ledger


def _copy(op: ir.Op) -> ir.Module:
    module = ir.new_module()
    for inner in ir.ops(ir.body(op)) if op.name == "builtin.module" else [op]:
        ir.Builder(module.body).clone(inner)
    return module


def _function(module: ir.Module) -> ir.Op:
    (function,) = ir.ops(module.body)
    return function


def _run_checked(step: Pass, module: ir.Module, ledger: Ledger) -> None:
    """Runs a pass on a module of one kernel. MLIR's own passes are trusted."""
    if not isinstance(step, KernelPass) or step.name == "scalar-analysis":
        step.run(module)
        return
    if step.name in _COMPARED:
        reading.mark(_function(module))
    before = _copy(module.operation)
    step.run(module)
    old, new = _function(before), _function(module)
    if isinstance(step, Tile):
        _check_tiling(step, before, new, ledger)
    elif step.name == "lower-to-ttir":
        claims.check(old, new, ledger)
    elif step.name in _COMPARED:
        rewrites.check(old, new, ledger)
        reading.unmark(new)
    else:
        raise UnmodelledError(old, "this pass")


def _check_tiling(step: Tile, module: ir.Module, tiled: ir.Op, ledger: Ledger) -> None:
    """Tiles the kernel once more, this time with a witness."""
    kernel = _function(module)
    ranges, varies = Ranges(kernel), Uniformity(kernel)
    footprint = Footprint(kernel, ranges, varies)
    schedule = choose_schedule(footprint, describe(step.target), step.choice)
    witness = _Witness(kernel, ranges, varies, schedule)
    witness.run()
    again = ir.ops(module.body)[0]
    if ir.text(_copy(again)) != ir.text(_copy(tiled)):
        raise UnmodelledError(kernel, "a tiling that has no witness")
    tiling.check(kernel, again, witness.sites, ledger)


def _term(value: Expr) -> Term:
    return terms.parse(str(value))[0]


class _Witness(Emitter):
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

    def _sweep(self, root: Any, tasks: list[ir.Op]) -> None:
        self._sweeps += 1
        super()._sweep(root, tasks)

    def _position(self, scope: Any, index: ir.Value) -> ir.Value:
        result = super()._position(scope, index)
        self._note(scope, ir.definition(index), result=result)
        return result

    def _copy(self, scope: Any, op: ir.Op, masked_along: Iterable[int] = ()) -> ir.Op:
        copy = super()._copy(scope, op, masked_along)
        if op.name in reading.EFFECTS:
            self._note(scope, op, copy=copy)
        return copy

    def _partial(self, scope: Any, op: ir.Op) -> Partial:
        partial = super()._partial(scope, op)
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
                ids[name] = ids.get(name, ZERO) * _term(_programs(dim)) + programs.get(dim, ZERO)
        if ir.get(self.kernel, "backwards"):
            return {name: _term(self.layout.grid[int(name[1:])]) - 1 - ids[name] for name in ids}
        return ids
