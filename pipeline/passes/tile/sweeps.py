"""Plans where each op of an untiled kernel is built, given the layout of its tiles.

Dimensions that one tile covers are bound once, at the root. The others are swept: the body is
repeated for each of their pieces, perhaps in loops. A sweep computes the reductions whose inputs
are known by then, and later sweeps recompute what they need, unless the program still holds it.
Attention takes one sweep, since its softmax is `online`, and only over the `band` of its mask.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from pipeline import ir, symbolic
from pipeline.analysis.bands import Band, band_of, is_limited
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Axes, Uniformity
from pipeline.dialects.lanes import DeadLanes, cross_lane
from pipeline.dialects.symbols import AXIS, COUNTER, LANE, LIMIT, PART
from pipeline.passes.tile.layout import Layout, Piece
from pipeline.passes.tile.online import online_softmaxes
from pipeline.passes.tile.plan import (
    Barrier,
    Carry,
    Collect,
    Copy,
    Finish,
    Guard,
    Limit,
    Loop,
    Node,
    Plan,
    Scope,
    Sweep,
    Tile,
)
from pipeline.symbolic import Expr

_EFFECTS = ("kern.store", "kern.assert")


@dataclass
class _Cursor:
    """A place in the plan: the nodes so far, and the ops whose values are at hand there."""

    scope: Scope
    body: list[Node]
    built: set[ir.Op]


class Planner:
    def __init__(self, kernel: ir.Op, ranges: Ranges, varies: Uniformity, layout: Layout) -> None:
        self.ranges, self.varies, self.layout = ranges, varies, layout
        self.ops = ir.ops(ir.body(kernel))
        self.swept = frozenset(axis for dim in layout.swept for axis in dim.axes)
        self.loaded = {op.operands[0] for op in self.ops if op.name == "kern.load"}
        crossing = {op: entry for op in self.ops if (entry := cross_lane(op))}
        # The others, which are scans, need no mask and give a value in each lane.
        self.reductions = {op for op in crossing if crossing[op].dead_lanes is DeadLanes.IDENTITY}
        self.scans = crossing.keys() - self.reductions
        # An operand of a product must stay a matrix, so only its own axes may mask its loads.
        self.has_product = any(op.name == "kern.contract" for op in crossing)
        self.masked = frozenset() if self.has_product else layout.grid_axes
        self.attends = any(ir.get(op, "scores") for op in crossing)
        softmaxes = online_softmaxes(self.ops) if self.attends else []
        self.online = [s for s in softmaxes if self.swept.intersection(ir.get(s.op, "axes"))]
        self.stage: dict[ir.Value, int] = {}  # how many sweeps must end before a value is known
        self.final = True  # no later sweep loads again
        self.held: dict[Piece, _Cursor] = {}
        self._counters = count(len(ir.body(kernel).arguments) + len(layout.grid + layout.tile))

    def plan(self) -> Plan:
        layout = self.layout
        parts = (layout.program[dim] for dim in layout.pieces if dim.is_split)
        scope = Scope([], {PART: next(parts, symbolic.expr(0))})
        for dim in layout.schedule.dims:
            if dim not in layout.swept:
                scope = scope.inside(layout.bind(layout.pieces[dim][0], scope.positions))
        root, (sweeps, last) = _Cursor(scope, [], set()), self._tasks()
        if layout.schedule.prefetch and self.has_product:
            loads = (op for op in self.ops if op.name == "kern.load")
            for needs in (self._needs(root, op.results) for op in loads):
                if not any(op in self.reductions or self.swept & self._axes(op) for op in needs):
                    self._build(root, needs)
        for tasks in sweeps:
            self.final, sweep = tasks is sweeps[-1], Sweep()
            self._sweep(root, sweep, tasks)
            root.body.append(sweep)
        self._effects(root, last)
        return Plan(layout, Tile(scope, root.body))

    def _axes(self, op: ir.Op) -> Axes:
        return self.varies.joined([*op.operands, *op.results]).union(ir.get(op, "axes", ()))

    def _in_place(self, op: ir.Op) -> bool:
        return op.name == "kern.store" and op.operands[0] in self.loaded

    def _tasks(self) -> tuple[list[list[ir.Op]], list[ir.Op]]:
        """The reductions and effects of each sweep, and the effects outside any."""
        tasks: list[tuple[int, ir.Op]] = []
        last = []
        for op in self.ops:
            stage = max((self.stage.get(operand, 0) for operand in op.operands), default=0)
            for softmax in self.online:
                stage = self.stage[softmax.op.result] - 1 if op in softmax.sums else stage
            ends_sweep = op in self.reductions and bool(self.swept & set(ir.get(op, "axes")))
            if ends_sweep or (op.name in _EFFECTS and self.swept & self._axes(op)):
                tasks.append((stage, op))
            elif op.name in _EFFECTS:
                last.append(op)
            self.stage.update(dict.fromkeys(op.results, stage + ends_sweep))
        sweeps: list[list[ir.Op]] = [[] for _ in range(max((s + 1 for s, _ in tasks), default=0))]
        for stage, op in tasks:
            # A later sweep may load again what a store in place has overwritten.
            sweeps[-1 if self._in_place(op) else stage].append(op)
        return sweeps, last

    def _needs(self, at: _Cursor, values: Iterable[ir.Value]) -> list[ir.Op]:
        """The ops behind `values` that are not at hand, in program order."""
        found: set[ir.Op] = set()
        stack = list(values)
        while stack:
            op = ir.definition(stack.pop())
            if op is not None and op not in at.built and op not in found:
                found.add(op)
                stack += op.operands
        return [op for op in self.ops if op in found]

    def _inputs(self, at: _Cursor, users: Iterable[ir.Op]) -> list[ir.Op]:
        return self._needs(at, (operand for op in users for operand in op.operands))

    def _sweep(self, root: _Cursor, sweep: Sweep, tasks: list[ir.Op]) -> None:
        needed, online = self._inputs(root, tasks), [s for s in self.online if s.op in tasks]
        running = {softmax.op for softmax in online}
        for op in needed if online else ():
            running.update([op] * any(ir.definition(x) in running for x in op.operands))
        fixed = (op for op in needed if not self.swept & self._axes(op) and op not in running)
        self._build(root, list(fixed))
        reductions = [op for op in tasks if op in self.reductions]
        scans = [op for op in needed if op in self.scans and self.swept & self._axes(op)]
        *outer, inner = [self.layout.pieces[dim] for dim in self.layout.swept]
        nests = [[*(pieces[0] for pieces in outer), piece] for piece in inner]
        early = self.ops if self.layout.schedule.prefetch else needed
        loads = [op.result for op in early if op.name == "kern.load" and not self.stage[op.result]]
        for nest in nests:  # all loads first, so that they are in flight together
            if not nest[0].loops:
                at = self._hold(root, sweep, nest[0])
                self._build(at, self._needs(at, loads))
        for nest in nests:
            if nest[0].loops:
                at = _Cursor(root.scope, sweep.body, set(root.built))
                for piece in nest:
                    at = self._enter(at, piece, reductions + scans, self._band(piece, tasks))
            else:
                at = self._hold(root, sweep, nest[0])
            for softmax in online:
                self._build(at, self._inputs(at, [softmax.op]))
                at.body += [Collect(softmax.op), softmax]
                at.built.add(softmax.op)
            others = [op for op in reductions if op not in at.built]
            self._build(at, self._inputs(at, others))
            self._effects(at, [op for op in tasks if op.name in _EFFECTS])
            at.body += map(Collect, others)
            at.body += [Carry(op, bool(online)) for op in others if nest[0].loops]
        sweep.body = [node for node in sweep.body if not isinstance(node, Tile) or node.body]
        sweep.body += map(Finish, reductions)
        root.built.update(reductions)

    def _band(self, piece: Piece, tasks: list[ir.Op]) -> Band | None:
        is_plain = self.attends and len(piece.dim.axes) == 1 and len(self.layout.swept) == 1
        return (
            band_of(tasks, piece.dim.axes[0], self.ops, self.ranges, self.varies)
            if is_plain
            else None
        )

    def _hold(self, root: _Cursor, sweep: Sweep, piece: Piece) -> _Cursor:
        """Returns to a piece outside any loop, whose values last from sweep to sweep."""
        if piece not in self.held:
            scope = root.scope.inside(self.layout.bind(piece, root.scope.positions))
            self.held[piece] = _Cursor(scope, [], set())
        held, tile = self.held[piece], Tile(self.held[piece].scope)
        held.built |= root.built
        held.body = tile.body
        sweep.body.append(tile)
        return held

    def _enter(self, at: _Cursor, piece: Piece, carried: list[ir.Op], band: Band | None) -> _Cursor:
        dim, layout, positions = piece.dim, self.layout, at.scope.positions
        node: Tile | Loop
        if piece.loops:
            counter, length = COUNTER(next(self._counters)), layout.head(dim, positions)[1]
            self.ranges.bounds.declare(counter, 0, dim.size - 1)
            end = dim.size if LANE.numbers(length.symbols) else length  # the same in all lanes
            start, step = layout.program[dim] * piece.width, symbolic.expr(dim.parts * piece.width)
            for tail in band.tails if band else ():
                for name, value in tail.limits.items():
                    self._limit(at, name, value, "max" if tail.sign > 0 else "min", dim.size)
            guards = self._guards(at, piece, symbolic.symbol(counter)) if band else []
            if band:
                low, high = band.of_tile(positions, layout.tile, self.ranges.bounds)
                start = start if low is None else symbolic.maximum(low, 0) // step * step
                end = end if high is None else symbolic.minimum(high, end)
            scope = at.scope.inside(layout.bind(piece, positions, counter))
            node = Loop(scope, (start, end, step), carried, band, [*guards])
            at.built.update(guard.op for guard in guards)
        else:
            node = Tile(at.scope.inside(layout.bind(piece, positions)))
        at.body.append(node)
        return _Cursor(node.scope, node.body, at.built)

    def _limit(self, at: _Cursor, name: str, value: ir.Value, kind: str, size: Expr) -> Expr:
        self.ranges.bounds.declare(name, 0, size)
        at.body.append(Limit(name, value, kind, self.varies[value], size))
        return symbolic.symbol(name)

    def _guards(self, at: _Cursor, piece: Piece, counter: Expr) -> list[Guard]:
        """Makes an "implied" comparison with a limit false in the steps where no lane meets it."""
        guards, width = [], piece.width
        for op in (op for op in self.ops if ir.get(op, "fn") == "implied"):
            compared = ir.definition(op.operands[0])
            if not compared or not is_limited(
                compared, piece.dim.axes[0], self.ranges, self.varies
            ):
                continue
            name, value = LIMIT(self.ops.index(op)), compared.operands[1]
            if ir.definition(value) in at.built:
                is_below = ir.predicate(compared) == "slt"
                limit = self._limit(at, name, value, "max" if is_below else "min", piece.dim.size)
                edge = (symbolic.ceildiv(limit, width) if is_below else limit // width) * width
                guards.append(Guard(op, edge - counter - 1 if is_below else counter - edge))
        return guards

    def _build(self, at: _Cursor, ops: list[ir.Op]) -> None:
        ops = self._with_sums_adjacent(at, ops)
        at.built.update(ops)
        for op in ops:
            if op in self.reductions:
                at.body += [Collect(op), Finish(op)]
            elif op.name == "kern.load":
                masked = self.masked | self._axes(op)
                at.body.append(Copy(op, masked, self._is_last_use(op)))
            elif op.name == "arith.divf":
                at.body.append(Copy(op, self.varies[op.operands[0]] - self.layout.grid_axes))
            else:
                at.body.append(Copy(op))

    def _with_sums_adjacent(self, at: _Cursor, ops: list[ir.Op]) -> list[ir.Op]:
        """Sums that need no other reduction have all their terms first, and then run as one."""
        sums = [op for op in ops if op in self.reductions and ir.get(op, "kind") == "sum"]
        ordered: dict[ir.Op, None] = {}
        for op in ops:
            for other in sums[sums.index(op) + 1 :] if op in sums else ():
                needs = [need for need in self._inputs(at, [other]) if need not in ordered]
                ordered |= dict.fromkeys(needs if self.reductions.isdisjoint(needs) else ())
            ordered[op] = None
        return list(ordered)

    def _is_last_use(self, load: ir.Op) -> bool:
        schedule, address = self.layout.schedule, self.ranges[load.operands[1]].symbols
        whole = all(AXIS(axis) in address for dim in schedule.dims for axis in dim.axes)
        return schedule.streams and self.final and whole

    def _effects(self, at: _Cursor, ops: list[ir.Op]) -> None:
        """Loads come first, and so do not wait on assertions, unless no index could be valid."""
        asserts, stores = ([op for op in ops if op.name == name] for name in reversed(_EFFECTS))
        limits = (self.ranges[op.operands[1]] for op in self.ops if op.name == "kern.clamp")
        if all(self.ranges.bounds.less(0, limit) for limit in limits):
            self._build(at, self._inputs(at, ops))
        for op in asserts:
            self._build(at, self._inputs(at, [op]))
            at.body.append(Copy(op, self.masked | self._axes(op)))
        self._build(at, self._inputs(at, stores))
        if any(map(self._in_place, stores)):
            at.body.append(Barrier())
        for op in stores:
            axes = frozenset(ir.get(op, "axes"))
            is_update = self._in_place(op) or ir.get(op, "kind") not in ("unique", "set")
            if is_update and (repeated := self.layout.spread_axes - axes):
                raise ir.error(op, f"would update memory again along the axes {sorted(repeated)}")
            at.body.append(Copy(op, axes))
