"""Builds the tiled kernel that a plan describes. It decides nothing."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges
from pipeline.dialects.base import is_float
from pipeline.dialects.lanes import CROSS_LANE
from pipeline.dialects.symbols import ARGUMENT, LANE, OPAQUE, PROGRAM
from pipeline.passes.tile.plan import (
    Barrier,
    Carry,
    Collect,
    Copy,
    Finish,
    Guard,
    Leaf,
    Limit,
    Loop,
    Node,
    Plan,
    Rescale,
    Scope,
    Sweep,
    Tile,
)
from pipeline.passes.tile.reductions import Partial, accumulate, contract, finish
from pipeline.scalar_code.combiners import Arithmetic, State, across_lanes, combine, identity
from pipeline.scalar_code.indexing import build_guard, build_index, compare, conjunction
from pipeline.symbolic import Expr

INDICES = ("kern.axis", "kern.part", "kern.index")


class Built(NamedTuple):
    """What a leaf of the plan became."""

    block: ir.Block
    operands: list[ir.Value | None]  # the copies of its op's operands
    value: ir.Value | None  # an index, or where the lanes that were collected are live
    copy: ir.Op | None = None


@dataclass
class _Frame:
    """A place to build in, with the new value of each old one that has been built there."""

    scope: Scope
    build: ir.Builder
    values: dict[ir.Value, ir.Value]
    carried: dict[ir.Op, State] = field(default_factory=dict)


class Emitter:
    """Builds just before `kernel`. If it is given `built`, it notes there what each leaf became."""

    def __init__(
        self, kernel: ir.Op, ranges: Ranges, plan: Plan, built: dict[Node, Built] | None = None
    ) -> None:
        self._kernel, self._ranges, self._plan, self._built = kernel, ranges, plan, built
        self._launch = plan.layout.launch
        self.symbols: dict[str, ir.Value] = {}
        self._held: dict[Scope, dict[ir.Value, ir.Value]] = defaultdict(dict)
        self._partials: dict[ir.Op, list[Partial]] = defaultdict(list)
        self._carried_lanes: dict[ir.Op, list[int]] = {}

    def run(self) -> ir.Op:
        kernel, launch, old = self._kernel, self._launch, ir.body(self._kernel).arguments
        top = ir.Builder(kernel, kernel.location)
        attributes = dict(kernel.attributes.items()) | launch.attributes()
        tiled = top.op("kern.func", attributes=attributes, regions=1)
        block = top.block(tiled, old.types)
        build = ir.Builder(block, kernel.location)
        self.symbols = {ARGUMENT(at): argument for at, argument in enumerate(block.arguments)}
        for dim in range(len(launch.grid)):
            self.symbols[PROGRAM(dim)] = build.value("kern.program_id", [], "index", dim=dim)
        for axis in range(len(launch.tile)):
            self.symbols[LANE(axis)] = build.value("kern.lane", [], "index", axis=axis)
        root = self._plan.root
        self._body(_Frame(root.scope, build, dict(zip(old, block.arguments))), root.body)
        return tiled

    def _body(self, frame: _Frame, body: list[Node]) -> None:
        for node in body:
            if isinstance(node, Leaf):
                frame.build.location = node.op.location
            match node:
                case Copy():
                    self._copy(frame, node)
                case Collect(op):
                    axes = ir.get(op, "axes")
                    live = conjunction(frame.build, self._live(frame, axes))
                    state = [frame.values[operand] for operand in op.operands]
                    new = Partial(state, frame.scope.lanes(axes), live)
                    if op.name == "kern.contract":
                        earlier = (partial.state for partial in self._partials.pop(op, ()))
                        start = frame.carried.get(op) or next(earlier, ())
                        new = contract(frame.build, op, new, start)
                    self._partials[op].append(new)
                    self._note(frame, node, live)
                case Carry(op) if op.name == "kern.contract":
                    frame.carried[op], self._carried_lanes[op] = self._partials[op].pop().state, []
                case Carry(op, across):
                    self._carry(frame, op, across)
                case Rescale():
                    self._rescale(frame, node)
                case Finish(op):
                    frame.values.update(zip(op.results, self._finish(frame, op)))
                case Limit():
                    self._limit(frame, node)
                case Guard(op, margin):
                    frame.values[op.result] = build_guard(frame.build, margin, self.symbols)
                case Barrier():
                    frame.build.op("kern.barrier")
                case Tile(scope, inner):
                    self._held[scope] |= frame.values
                    self._body(_Frame(scope, frame.build, self._held[scope], frame.carried), inner)
                case Loop():
                    self._loop(frame, node)
                case Sweep(inner):
                    self._body(frame, inner)

    def _carry(self, frame: _Frame, op: ir.Op, across: bool) -> None:
        new, kind = self._fold(frame, op, self._partials[op].pop()), ir.get(op, "kind")
        new = Partial(finish(frame.build, kind, [new], None), ()) if across else new
        frame.carried[op] = accumulate(frame.build, kind, frame.carried[op], new)
        self._carried_lanes[op] = list(new.axes)

    def _rescale(self, frame: _Frame, leaf: Rescale) -> None:
        (old,), op = frame.carried[leaf.op], Arithmetic(frame.build)
        self._carry(frame, leaf.op, across=True)
        frame.values[leaf.op.result] = new = frame.carried[leaf.op][0]
        fade = op("fast_exp", op("sub", op("max", old, leaf.floor), op("max", new, leaf.floor)))
        for total in leaf.sums:
            frame.carried[total] = [op("mul", frame.carried[total][0], fade)]

    def _limit(self, frame: _Frame, leaf: Limit) -> None:
        build, live = frame.build, conjunction(frame.build, self._live(frame, leaf.axes))
        lanes = Partial([frame.values[leaf.value]], frame.scope.lanes(leaf.axes), live)
        operands = *finish(build, leaf.kind, [lanes], None), self._index(build, leaf.size + 1)
        self.symbols[leaf.name] = build.value("kern.clamp", operands, "index")

    def _note(
        self, frame: _Frame, leaf: Copy | Collect, value: ir.Value | None, copy: ir.Op | None = None
    ) -> None:
        if self._built is not None:
            operands = [frame.values.get(operand) for operand in leaf.op.operands]
            self._built[leaf] = Built(frame.build.point.block, operands, value, copy)

    def _loop(self, frame: _Frame, loop: Loop) -> None:
        """The outermost loop starts each state, and ends with a part of the reduction."""
        build, counter = frame.build, loop.scope.bindings[-1].counter
        start = frame.carried or {
            op: identity(build, ir.get(op, "kind", "sum"), [ir.type_of(v) for v in op.results])
            for op in loop.carried
        }
        first = [value for state in start.values() for value in state]
        limits, types = [self._index(build, e) for e in loop.limits], [v.type for v in first]
        built = build.op("scf.for", [*limits, *first], types, regions=1)
        block = build.block(built, ["index", *types])
        self.symbols[str(counter)], *states = block.arguments
        inside = ir.Builder(block, build.location)
        inner = _Frame(loop.scope, inside, dict(frame.values), _regroup(start, states))
        self._body(inner, loop.body)
        inside.op("scf.yield", [value for state in inner.carried.values() for value in state])
        results = _regroup(start, built.results)
        if frame.carried:
            frame.carried.update(results)
        else:
            for op in [op for op in results if op in self._carried_lanes]:
                self._partials[op].append(Partial(results[op], self._carried_lanes.pop(op)))

    def _index(self, build: ir.Builder, index: Expr) -> ir.Value:
        return build_index(build, self._ranges.bounds.simplify(index), self.symbols)

    def _live(
        self, frame: _Frame, axes: Iterable[int], at: dict[str, Expr] | None = None
    ) -> list[ir.Value]:
        margins = (m for binding in frame.scope.along(axes) for m in binding.margins if m != 0)
        simple = (self._ranges.bounds.simplify(m.substitute(at or {})) for m in margins)
        return [build_guard(frame.build, margin, self.symbols) for margin in simple]

    def _copy(self, frame: _Frame, leaf: Copy) -> None:
        op, name = leaf.op, leaf.op.name
        if name in INDICES:
            frame.values[op.result] = self._position(frame, op.result)
            return self._note(frame, leaf, frame.values[op.result])
        if name == "kern.scan":
            return frame.values.update(zip(op.results, self._scan(frame, op)))
        if name == "kern.math" and ir.get(op, "fn") == "implied":
            return frame.values.update({op.result: conjunction(frame.build, ())})
        if name in CROSS_LANE:
            raise ir.error(op, "has no rule for tiling")
        operands = [frame.values[operand] for operand in op.operands]
        if (live := self._live(frame, leaf.masked)) and name == "arith.divf":
            operands[0] = frame.build.arith(
                "select", conjunction(frame.build, live), operands[0], 1
            )
        elif live:
            at = 1 if name == "kern.assert" else 2
            operands[at] = conjunction(frame.build, [operands[at], *live])
        attributes = dict(op.attributes.items()) | ({"last_use": True} if leaf.last_use else {})
        attributes |= {"axes": frame.scope.lanes(leaf.masked)} if name == "kern.store" else {}
        copy = frame.build.op(name, operands, op.results.types, attributes)
        frame.values.update(zip(op.results, copy.results))
        return self._note(frame, leaf, None, copy)

    def _position(self, frame: _Frame, index: ir.Value) -> ir.Value:
        old, ranges = self._ranges[index], self._ranges
        opaque = {name: frame.values[ranges.values[name]] for name in old.symbols if name in OPAQUE}
        positions = dict(frame.scope.positions)
        for binding in frame.scope.bindings:
            positions |= binding.positions_in(old) if len(binding.positions) > 1 else {}
        new = ranges.bounds.simplify(old.substitute(positions))
        return build_index(frame.build, new, self.symbols | opaque)

    def _fold(self, frame: _Frame, op: ir.Op, new: Partial) -> Partial:
        """Combines the lanes that lie in one thread, so that it carries fewer states."""
        binding, build, kind = frame.scope.bindings[-1], frame.build, ir.get(op, "kind")
        lane, count = binding.piece.folded, None
        if lane is None or (kind == "moments" and not _counts_lanes(op)):
            return new
        if kind == "moments":
            first = {LANE(lane): symbolic.expr(0)}
            left = symbolic.minimum(
                binding.margins[0].substitute(first) + 1, self._launch.tile[lane]
            )
            count = self._number(build, left, op.results[2])
            live = conjunction(build, self._live(frame, ir.get(op, "axes"), first))
            count = Arithmetic(build)("select", live, count, 0)
        state = finish(build, kind, [Partial(new.state, [lane], new.live)], count, exact=False)
        return Partial(state, [axis for axis in new.axes if axis != lane])

    def _number(self, build: ir.Builder, count: Expr, like: ir.Value) -> ir.Value:
        type = "i32" if self._ranges.bounds.less(count, 2**31) else "i64"
        integer = build.value("arith.index_cast", [self._index(build, count)], type)
        return build.value("arith.sitofp", [integer], like.type)

    def _finish(self, frame: _Frame, op: ir.Op) -> State:
        if op.name == "kern.contract":
            return self._partials.pop(op)[-1].state
        axes, count = set(ir.get(op, "axes")), None
        dims = [dim for dim in self._plan.layout.schedule.dims if axes.intersection(dim.axes)]
        if _counts_lanes(op) and all(dim.parts == 1 for dim in dims):
            count = self._number(frame.build, symbolic.product(d.size for d in dims), op.results[2])
        state = finish(frame.build, ir.get(op, "kind"), self._partials.pop(op), count)
        if ir.get(op, "kind") == "sum" and is_float(ir.type_of(state[0])):
            return [Arithmetic(frame.build)("add", state[0], 0)]  # eager's sum is never -0.0
        return state

    def _scan(self, frame: _Frame, op: ir.Op) -> State:
        build, kind, lanes = frame.build, ir.get(op, "kind"), frame.scope.lanes(ir.get(op, "axes"))
        state = across_lanes(build, kind, [frame.values[v] for v in op.operands], lanes, "scan")
        if op not in frame.carried:
            return state
        has_flag = len(frame.carried[op]) > len(state)  # as `identity` gives a formula
        frame.carried[op] = state = combine(build, kind, frame.carried[op], state, scan=True)
        for lane in lanes:
            end = build.constant(self._launch.tile[lane] - 1, "index")
            is_last = compare(build, "sge", self.symbols[LANE(lane)], end)
            picked = (Arithmetic(build)("select", is_last, value, 0) for value in state)
            frame.carried[op] = [across_lanes(build, "sum", [value], lanes)[0] for value in picked]
        if has_flag:
            frame.carried[op] = [*frame.carried[op], build.constant(1, "i1")]
        return state


def _counts_lanes(op: ir.Op) -> bool:
    """Whether `op` takes the moments of single values, so that their count is that of its lanes."""
    return ir.get(op, "kind") == "moments" and ir.constant_of(op.operands[2]) == 1


def _regroup(like: dict[ir.Op, State], values: Iterable[ir.Value]) -> dict[ir.Op, State]:
    remaining = iter(values)
    return {op: [next(remaining) for _ in state] for op, state in like.items()}
