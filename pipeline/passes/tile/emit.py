"""Rebuilds an untiled body over a schedule's tiles.

Dimensions that one tile covers are bound once, in the root scope. The others are swept: the body
is repeated for each of their pieces, perhaps in loops. A sweep computes the reductions whose inputs
are known by then, and later sweeps recompute what they need, unless the program still holds it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pipeline import ir, symbolic
from pipeline.analysis.ranges import Ranges
from pipeline.analysis.uniformity import Axes, Uniformity
from pipeline.dialects.base import is_float
from pipeline.passes.combiners import Arithmetic, State, combine, identity
from pipeline.passes.indexing import build_guard, build_index, compare, conjunction
from pipeline.passes.tile.layout import Binding, Layout, Piece, Schedule
from pipeline.passes.tile.reductions import Partial, accumulate, across_lanes, finish
from pipeline.symbolic import Expr

_EFFECTS = ("kern.store", "kern.assert")


@dataclass
class _Scope:
    """A place to build in, with the new value of each old one that has been built there."""

    build: ir.Builder
    bindings: list[Binding]
    positions: dict[str, Expr]
    values: dict[ir.Value, ir.Value] = field(default_factory=dict)
    carried: dict[ir.Op, State] = field(default_factory=dict)

    def inside(self, build: ir.Builder, binding: Binding) -> _Scope:
        positions = self.positions | binding.positions
        return _Scope(
            build, [*self.bindings, binding], positions, dict(self.values), dict(self.carried)
        )

    def along(self, axes: Iterable[int]) -> list[Binding]:
        wanted = set(axes)
        return [binding for binding in self.bindings if wanted & set(binding.piece.dim.axes)]

    def lanes(self, axes: Iterable[int]) -> list[int]:
        return sorted(lane for binding in self.along(axes) for lane, _ in binding.piece.lanes)


class Emitter:
    """Every index, access and reduction is built by a public method, for `Witness` to see."""

    def __init__(
        self, kernel: ir.Op, ranges: Ranges, varies: Uniformity, schedule: Schedule
    ) -> None:
        self.kernel, self.ranges, self.varies, self.schedule = kernel, ranges, varies, schedule
        self.layout = Layout(schedule, ranges.bounds, ir.get(kernel, "backwards", False))
        self.swept = self.layout.swept_axes
        self.grid_axes = {axis for dim in schedule.dims if dim.kind == "grid" for axis in dim.axes}
        spread = (dim for dim, program in self.layout.program.items() if program != 0)
        self._spread_axes = {axis for dim in spread if dim.kind == "grid" for axis in dim.axes}
        self.ops = ir.ops(ir.body(kernel))
        self.symbols: dict[str, ir.Value] = {}
        self.final = True  # no later sweep loads again
        self.held: dict[Piece, _Scope] = {}
        self.loaded = {op.operands[0] for op in self.ops if op.name == "kern.load"}

    def run(self) -> None:
        root = self._begin()
        sweeps, last = self._plan()
        for ops in sweeps:
            self.final = ops is sweeps[-1]
            self.sweep(root, ops)
        self._effects(root, last)

    def _begin(self) -> _Scope:
        kernel, layout = self.kernel, self.layout
        top = ir.Builder(kernel, kernel.location)
        attributes = dict(kernel.attributes.items())
        attributes |= {
            "tile": layout.tile,
            "grid": symbolic.join(layout.grid),
            "warps": self.schedule.warps,
        }
        attributes |= {"stages": self.schedule.stages} if self.schedule.stages > 1 else {}
        attributes |= {"registers": self.schedule.registers} if self.schedule.registers else {}
        old = ir.body(kernel).arguments
        block = top.block(top.op("kern.func", attributes=attributes, regions=1), old.types)
        build = ir.Builder(block, kernel.location)
        self.symbols = {f"a{at}": argument for at, argument in enumerate(block.arguments)}
        for at in range(len(layout.grid)):
            self.symbols[f"p{at}"] = build.value("kern.program_id", [], "index", dim=at)
        for axis in range(len(layout.tile)):
            self.symbols[f"l{axis}"] = build.value("kern.lane", [], "index", axis=axis)
        part = next(
            (layout.program[dim] for dim in layout.pieces if dim.parts > 1), symbolic.expr(0)
        )
        root = _Scope(build, [], {"part": part}, dict(zip(old, block.arguments)))
        for dim, (piece, *_) in layout.pieces.items():
            if dim not in layout.swept:
                root = root.inside(build, layout.bind(piece, root.positions))
        return root

    def _axes(self, op: ir.Op) -> Axes:
        return self.varies.joined([*op.operands, *op.results]).union(ir.get(op, "axes", ()))

    def _plan(self) -> tuple[list[list[ir.Op]], list[ir.Op]]:
        """The reductions and effects of each sweep, and the effects outside any."""
        self.stage: dict[ir.Value, int] = {}
        tasks: list[tuple[int, ir.Op]] = []
        last = []
        for op in self.ops:
            stage = max((self.stage.get(operand, 0) for operand in op.operands), default=0)
            sweeps = op.name == "kern.reduce" and bool(self.swept & set(ir.get(op, "axes")))
            if sweeps or (op.name in _EFFECTS and self.swept & self._axes(op)):
                tasks.append((stage, op))
            elif op.name in _EFFECTS:
                last.append(op)
            self.stage.update(dict.fromkeys(op.results, stage + sweeps))
        plan: list[list[ir.Op]] = [[] for _ in range(max((s + 1 for s, _ in tasks), default=0))]
        for stage, op in tasks:
            # A later sweep may load again what a store in place has overwritten.
            plan[-1 if self._in_place(op) else stage].append(op)
        return plan, last

    def _in_place(self, op: ir.Op) -> bool:
        return op.name == "kern.store" and op.operands[0] in self.loaded

    def _needs(self, scope: _Scope, values: Iterable[ir.Value]) -> list[ir.Op]:
        """The ops behind `values` that `scope` has not built, in program order."""
        found: set[ir.Op] = set()
        stack = list(values)
        while stack:
            value = stack.pop()
            if (
                value not in scope.values
                and (op := ir.definition(value)) is not None
                and op not in found
            ):
                found.add(op)
                stack += op.operands
        return [op for op in self.ops if op in found]

    # Sweeps

    def sweep(self, root: _Scope, tasks: list[ir.Op]) -> None:
        needed = self._needs(root, (operand for op in tasks for operand in op.operands))
        self._build(root, [op for op in needed if not self.swept & self._axes(op)])
        reductions = [op for op in tasks if op.name == "kern.reduce"]
        scans = [op for op in needed if op.name == "kern.scan" and self.swept & self._axes(op)]
        *outer, inner = [self.layout.pieces[dim] for dim in self.layout.swept]
        nests = [[*(pieces[0] for pieces in outer), piece] for piece in inner]
        for nest in nests:  # all loads first, so that they are in flight together
            if not any(piece.loops for piece in nest):
                self._load_early(self._hold(root, nest), needed)
        partials: dict[ir.Op, list[Partial]] = {op: [] for op in reductions}
        for nest in nests:
            if any(piece.loops for piece in nest):
                found = self._run_loops(root, nest, tasks, reductions, scans)
            else:
                found = self._visit(self._hold(root, nest), tasks, reductions)
            for op, partial in zip(reductions, found):
                partials[op].append(partial)
        for op in reductions:
            self._finish(root, op, partials[op])

    def _hold(self, root: _Scope, nest: list[Piece]) -> _Scope:
        """The scope of a piece outside any loop, which lasts from sweep to sweep."""
        (piece,) = nest
        if piece not in self.held:
            self.held[piece] = root.inside(root.build, self.layout.bind(piece, root.positions))
        self.held[piece].values |= root.values
        return self.held[piece]

    def _load_early(self, scope: _Scope, needed: list[ir.Op]) -> None:
        ops = self.ops if self.schedule.prefetch else needed
        loads = [op.result for op in ops if op.name == "kern.load" and not self.stage[op.result]]
        self._build(scope, self._needs(scope, loads))

    def _visit(self, scope: _Scope, tasks: list[ir.Op], reductions: list[ir.Op]) -> list[Partial]:
        self._build(
            scope, self._needs(scope, (operand for op in reductions for operand in op.operands))
        )
        self._effects(scope, [op for op in tasks if op.name in _EFFECTS])
        return [self.partial(scope, op) for op in reductions]

    def _run_loops(
        self,
        root: _Scope,
        nest: list[Piece],
        tasks: list[ir.Op],
        reductions: list[ir.Op],
        scans: list[ir.Op],
    ) -> list[Partial]:
        lanes: list[list[int]] = []

        def body(scope: _Scope) -> None:
            for op, new in zip(reductions, self._visit(scope, tasks, reductions)):
                scope.build.location, kind = op.location, ir.get(op, "kind")
                new = self._fold(scope, op, new)
                scope.carried[op] = accumulate(scope.build, kind, scope.carried[op], new)
                lanes.append(list(new.axes))

        root.carried = {
            op: identity(root.build, ir.get(op, "kind"), [ir.type_of(v) for v in op.results])
            for op in reductions + scans
        }
        self._nest(root, nest, body)
        return [Partial(root.carried[op], axes) for op, axes in zip(reductions, lanes)]

    def _nest(self, scope: _Scope, pieces: list[Piece], body: Callable[[_Scope], None]) -> None:
        """Runs `body` inside the pieces' loops, and brings what it carries back to `scope`."""
        if not pieces:
            return body(scope)
        piece, build, layout = pieces[0], scope.build, self.layout
        if not piece.loops:
            inner = scope.inside(build, layout.bind(piece, scope.positions))
            self._nest(inner, pieces[1:], body)
            scope.carried = inner.carried
            return None
        dim, length = piece.dim, layout.head(piece.dim, scope.positions)[1]
        uniform = not any(name.startswith("l") for name in length.symbols)
        limits = (
            layout.program[dim] * piece.width,
            length if uniform else dim.size,
            dim.parts * piece.width,
        )
        first = [value for state in scope.carried.values() for value in state]
        types = [value.type for value in first]
        loop = build.op(
            "scf.for", [*(self._index(build, e) for e in limits), *first], types, regions=1
        )
        block = build.block(loop, ["index", *types])
        counter = self._name(block.arguments[0], dim.size)
        inner = scope.inside(
            ir.Builder(block, build.location), layout.bind(piece, scope.positions, counter)
        )
        inner.carried = _regroup(scope.carried, list(block.arguments)[1:])
        self._nest(inner, pieces[1:], body)
        inner.build.op("scf.yield", [value for state in inner.carried.values() for value in state])
        scope.carried = _regroup(scope.carried, list(loop.results))
        return None

    # Ops

    def _name(self, value: ir.Value, limit: Expr) -> Expr:
        name = f"k{len(self.symbols)}"
        self.symbols[name] = value
        self.ranges.bounds.declare(name, 0, limit - 1)
        return symbolic.symbol(name)

    def _index(self, build: ir.Builder, index: Expr | int) -> ir.Value:
        return build_index(build, self.ranges.bounds.simplify(symbolic.expr(index)), self.symbols)

    def _live(
        self, scope: _Scope, axes: Iterable[int], at: dict[str, Expr] | None = None
    ) -> list[ir.Value]:
        margins = [m.substitute(at or {}) for b in scope.along(axes) for m in b.margins if m != 0]
        return [
            build_guard(scope.build, self.ranges.bounds.simplify(m), self.symbols) for m in margins
        ]

    def copy(self, scope: _Scope, op: ir.Op, masked_along: Iterable[int] = ()) -> ir.Op:
        operands = [scope.values[operand] for operand in op.operands]
        if live := self._live(scope, masked_along):
            at = 1 if op.name == "kern.assert" else 2
            operands[at] = conjunction(scope.build, [operands[at], *live])
        return scope.build.op(op.name, operands, op.results.types, dict(op.attributes.items()))

    def _build(self, scope: _Scope, ops: list[ir.Op]) -> None:
        for op in ops:
            name, scope.build.location = op.name, op.location
            if name == "kern.reduce":
                self._finish(scope, op, [self.partial(scope, op)])
            elif name == "kern.scan":
                scope.values.update(zip(op.results, self._scan(scope, op)))
            elif name in ("kern.axis", "kern.part", "kern.index"):
                scope.values[op.result] = self.position(scope, op.result)
            elif name == "kern.load":
                scope.values[op.result] = self._load(scope, op)
            else:
                scope.values.update(zip(op.results, self.copy(scope, op).results))

    def _load(self, scope: _Scope, op: ir.Op) -> ir.Value:
        load = self.copy(scope, op, self.grid_axes | self._axes(op))
        address = self.ranges[op.operands[1]].symbols
        whole = all(f"x{axis}" in address for dim in self.schedule.dims for axis in dim.axes)
        if self.schedule.streams and self.final and whole:
            ir.put(load, last_use=True)
        return load.result

    def position(self, scope: _Scope, index: ir.Value) -> ir.Value:
        old = self.ranges[index]
        opaque = {
            name: scope.values[self.ranges.values[name]] for name in old.symbols if name[0] == "u"
        }
        new = self.ranges.bounds.simplify(old.substitute(scope.positions))
        return build_index(scope.build, new, self.symbols | opaque)

    def _effects(self, scope: _Scope, ops: list[ir.Op]) -> None:
        """Loads come first, and so do not wait on assertions, unless no index could be valid."""
        asserts, stores = ([op for op in ops if op.name == name] for name in reversed(_EFFECTS))
        limits = (self.ranges[op.operands[1]] for op in self.ops if op.name == "kern.clamp")
        if all(self.ranges.bounds.less(0, limit) for limit in limits):
            self._build(scope, self._needs(scope, (v for op in ops for v in op.operands)))
        for op in asserts:
            self._build(scope, self._needs(scope, op.operands))
            self.copy(scope, op, self.grid_axes | self._axes(op))
        self._build(scope, self._needs(scope, (v for op in stores for v in op.operands)))
        if any(map(self._in_place, stores)):  # another thread may still have to load the old value
            scope.build.op("kern.barrier")
        for op in stores:
            scope.build.location, axes = op.location, ir.get(op, "axes")
            is_update = self._in_place(op) or ir.get(op, "kind") not in ("unique", "set")
            if is_update and (repeated := self._spread_axes - set(axes)):
                raise ir.error(op, f"would update memory again along the axes {sorted(repeated)}")
            ir.put(self.copy(scope, op, axes), axes=scope.lanes(axes))

    def partial(self, scope: _Scope, op: ir.Op) -> Partial:
        axes = ir.get(op, "axes")
        live = conjunction(scope.build, self._live(scope, axes))
        return Partial([scope.values[operand] for operand in op.operands], scope.lanes(axes), live)

    def _fold(self, scope: _Scope, op: ir.Op, new: Partial) -> Partial:
        """Combines the lanes that lie in one thread, so that it carries fewer states."""
        binding, build, kind = scope.bindings[-1], scope.build, ir.get(op, "kind")
        lane, count = binding.piece.folded, None
        if lane is None or (kind == "moments" and ir.constant_of(op.operands[2]) != 1):
            return new
        if kind == "moments":
            first = {f"l{lane}": symbolic.expr(0)}
            left = binding.margins[0].substitute(first) + 1
            count = self._number(
                build, symbolic.minimum(left, self.layout.tile[lane]), op.results[2]
            )
            live = conjunction(build, self._live(scope, ir.get(op, "axes"), first))
            count = Arithmetic(build)("select", live, count, 0)
        state = finish(build, kind, [Partial(new.state, [lane], new.live)], count, exact=False)
        return Partial(state, [axis for axis in new.axes if axis != lane])

    def _number(self, build: ir.Builder, count: Expr, like: ir.Value) -> ir.Value:
        small = self.ranges.bounds.less(count, 2**31)
        integer = build.value(
            "arith.index_cast", [self._index(build, count)], "i32" if small else "i64"
        )
        return build.value("arith.sitofp", [integer], like.type)

    def _finish(self, scope: _Scope, op: ir.Op, partials: list[Partial]) -> None:
        build, kind, count = scope.build, ir.get(op, "kind"), None
        build.location = op.location
        dims = [dim for dim in self.schedule.dims if set(dim.axes) & set(ir.get(op, "axes"))]
        if (
            kind == "moments"
            and ir.constant_of(op.operands[2]) == 1
            and all(d.parts == 1 for d in dims)
        ):
            count = self._number(build, symbolic.product(dim.size for dim in dims), op.results[2])
        state = finish(build, kind, partials, count)
        if kind == "sum" and is_float(ir.type_of(state[0])):  # it begins with 0, so is never -0.0
            state = [Arithmetic(build)("add", state[0], 0)]
        scope.values.update(zip(op.results, state))

    def _scan(self, scope: _Scope, op: ir.Op) -> State:
        """Dead lanes come after the live ones, so a scan needs no mask."""
        build, kind, lanes = scope.build, ir.get(op, "kind"), scope.lanes(ir.get(op, "axes"))
        state = across_lanes(build, kind, [scope.values[v] for v in op.operands], lanes, "scan")
        if op not in scope.carried:
            return state
        scope.carried[op] = state = combine(build, kind, scope.carried[op], state, scan=True)
        for lane in lanes:
            end = build.constant(self.layout.tile[lane] - 1, "index")
            is_last = compare(build, "sge", self.symbols[f"l{lane}"], end)
            picked = (Arithmetic(build)("select", is_last, value, 0) for value in state)
            scope.carried[op] = [across_lanes(build, "sum", [value], lanes)[0] for value in picked]
        return state


def _regroup(like: dict[ir.Op, State], values: list[ir.Value]) -> dict[ir.Op, State]:
    remaining = iter(values)
    return {op: [next(remaining) for _ in state] for op, state in like.items()}
