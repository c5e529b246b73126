"""Rewrites the function: gives anchors their memory, and launches each nest in its turn."""

from collections.abc import Iterator

from pipeline import ir, symbolic
from pipeline.dialects import host
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.dialects.symbols import PART
from pipeline.passes.fuse import steps
from pipeline.passes.fuse.dag import Vertex
from pipeline.passes.fuse.emit import KernelTable
from pipeline.passes.fuse.kernels import count_flops, describe_call, flatten_axes, order_axes
from pipeline.passes.fuse.nest import Nest
from pipeline.passes.fuse.program import Def, Memory, Place, Program
from pipeline.passes.fuse.splitting import count_parts
from pipeline.passes.fuse.steps import Index, Step
from pipeline.symbolic import Expr
from pipeline.targets.target import Target


def rewrite_function(
    program: Program, order: list[Vertex], table: KernelTable, target: Target
) -> dict[Nest, str]:
    """Returns the name of each nest's kernel."""
    nests = [vertex.item for vertex in order if isinstance(vertex.item, Nest)]
    rewriter = _Rewriter(program, nests, table, target)
    for vertex in order:
        if isinstance(vertex.item, Nest):
            rewriter.launch(vertex.item)
        else:
            rewriter.move(vertex.item.op)
            rewriter.cached = dict.fromkeys(vertex.item.op.results, False)
    rewriter.finish()
    return rewriter.names


class _Rewriter:
    """Builds the new order just before the terminator, moving over the host ops that it needs."""

    def __init__(
        self, program: Program, nests: list[Nest], table: KernelTable, target: Target
    ) -> None:
        self.program, self.table, self.target = program, table, target
        self.end = ir.ops(ir.body(program.function))[-1]
        self.build = ir.Builder(self.end)
        self.moved: set[ir.Op] = set()
        self.places: dict[Def, Place] = {}
        self.names: dict[Nest, str] = {}
        self.counts: dict[str, Expr] = {}
        self.cached: dict[ir.Value, bool] = {}  # the buffers last touched, and if backwards
        devices = (store.place.buffer.device for nest in nests for store in nest.ops(steps.Store))
        self.device = next(devices, ir.get(program.function, "device", ""))
        self.shared = {
            key
            for nest in nests
            for key, group in nest.accesses.items()
            if isinstance(key, Def) and not any(access.writes for access in group)
        }

    def move(self, op: ir.Op) -> None:
        if op not in self.moved:
            self.need(list(op.operands))
            op.move_before(self.end)
            self.moved.add(op)

    def need(self, values: list[ir.Value]) -> None:
        for value in values:
            if (op := ir.definition(value)) is not None:
                self.move(op)

    def finish(self) -> None:
        self.need(list(self.end.operands))
        for op in reversed(ir.ops(ir.body(self.program.function))[:-1]):
            if op not in self.moved:
                ir.erase(op)

    def launch(self, nest: Nest) -> None:
        parts = count_parts(nest, self.target) if nest.counts else 0
        self.counts |= {name: symbolic.expr(parts) for name in nest.counts}
        sizes = nest.symbols.sizes
        sizes |= {axis: sizes[axis].substitute(self.counts) for axis in nest.axes}
        self._fetch_from_memory(nest)
        nest.refine()
        in_memory = [group for key, group in nest.accesses.items() if isinstance(key, Memory)]
        accesses = (access for group in in_memory for access in group)
        # A tie goes to the stores, since a partial write costs more than a partial read.
        order_axes(nest, [(a.address, nest.bytes(a) * (1.01 if a.writes else 1)) for a in accesses])
        body = _stores_last(steps.needed(self._resolve_anchors(nest)))
        if not body:
            return
        if not any(isinstance(step.op, steps.Load | steps.Store) for step in body):
            body.append(self._any_load(nest, body[-1].location))
        traffic = self._traffic(nest, body)
        backwards = self._runs_backwards(nest, body)
        flatten_axes(nest, body)
        call = describe_call(nest, body, parts, backwards)
        flops = count_flops(call.kernel, [nest.points([axis]) for axis in nest.axes])
        name = self.table.name(call, nest.symbols.bounds, flops, traffic)
        self.names[nest] = name
        self.need(call.buffers)
        # A store has the line of the op that wants the result, so the last computation's is used.
        work = [step for step in body if isinstance(step.op, steps.Pointwise | steps.Combine)]
        self.build.location = (work or body)[-1].location
        attributes = {"kernel": name, "scalars": symbolic.join(call.scalars)}
        self.moved.add(self.build.op("host.launch", call.buffers, [], attributes))

    def _any_load(self, nest: Nest, location: ir.Location) -> Step:
        """A launch takes its device from a buffer, so one that only asserts loads an unused one."""
        place = self._allocate(Def("result", 0, location, (), "i32"), (), nest)
        return Step(steps.Load(place, symbolic.expr(0)), "i32", location)

    def _runs_backwards(self, nest: Nest, body: list[Step]) -> bool:
        """Data too large for L2 is best read from the end that was touched last."""
        limit = self.target.l2_bytes // 4
        large = [op.place.root for op, size in _sized(nest, body) if size > limit]
        backwards = any(self.cached.get(root) is False for root in large)
        self.cached = dict.fromkeys(large, backwards) or self.cached
        return backwards

    def _fetch_from_memory(self, nest: Nest) -> None:
        """Turns each fetch of another kernel's anchor into a load."""
        for step in nest.steps():
            if isinstance(step.op, steps.Fetch) and (place := self.places.get(step.op.anchor)):
                step.op = steps.Load(place, place.address(step.op.index, nest.symbols.bounds))
        del nest.accesses

    def _resolve_anchors(self, nest: Nest) -> list[Step]:
        """The steps, with anchors passed in registers, and stored if another kernel needs them."""
        values: dict[tuple[Def, int], Step] = {}
        alias: dict[Step, Step] = {}
        body, orders = [], {node.order for node in nest.nodes}
        for step in nest.steps():
            step.args = tuple(alias.get(arg, arg) for arg in step.args)
            step.mask = step.mask and alias.get(step.mask, step.mask)
            if isinstance(step.op, steps.Fetch):
                alias[step] = values[step.op.anchor, step.op.copy]
            elif not isinstance(step.op, steps.Define):
                body.append(step)
            else:
                anchor, index = step.op.anchor, step.op.index
                values[anchor, step.op.copy] = step.args[0]
                if anchor.home and anchor.home.place and anchor.home.order in orders:
                    self.places[anchor] = anchor.home.place
                elif anchor in self.shared:
                    place = self.places.get(anchor) or self._allocate(anchor, index, nest)
                    self.places[anchor] = place
                    address = place.address(index, nest.symbols.bounds)
                    store = steps.Store(place, address, nest.symbols.axes_in(index))
                    body.append(Step(store, step.dtype, step.location, step.args))
        return body

    def _allocate(self, anchor: Def, index: Index, nest: Nest) -> Place:
        """A temporary whose dimensions lie in the order of the kernel's axes."""
        depth = {PART: -1} | {axis: at for at, axis in enumerate(nest.axes)}
        innermost = [max((depth.get(s, -1) for s in at.symbols), default=-1) for at in index]
        dims = sorted(range(len(index)), key=lambda dim: innermost[dim])
        shape = tuple(size.substitute(self.counts) for size in anchor.shape)
        dense = dict(zip(dims, symbolic.dense_strides([shape[dim] for dim in dims])))
        strides = tuple(dense[dim] for dim in range(len(shape)))
        buffer = host.Buffer(shape, strides, anchor.dtype, self.device)
        self.build.location = anchor.location
        op = self.build.op("host.alloc", [], [str(buffer)])
        self.moved.add(op)
        return Place(Memory(fresh=True), op.result, buffer, symbolic.expr(0))

    def _traffic(self, nest: Nest, body: list[Step]) -> int:
        """The bytes moved, counting no buffer more than once in each direction."""
        moved: dict[tuple[type, ir.Value], dict[Expr, int]] = {}
        for op, size in _sized(nest, body):
            moved.setdefault((type(op), op.place.root), {})[op.address] = size
        total = 0
        for (_, root), sizes in moved.items():
            buffer = host.buffer_of(root)
            whole = nest.symbols.bounds.hint(symbolic.product(buffer.shape))
            total += min(sum(sizes.values()), whole * ELEMENT_BYTES.get(buffer.dtype, 16))
        return total


def _sized(nest: Nest, body: list[Step]) -> Iterator[tuple[steps.Load | steps.Store, int]]:
    """Each access to memory, with its bytes."""
    for step in body:
        if isinstance(step.op, steps.Load | steps.Store):
            yield step.op, nest.elements(step.op.address) * ELEMENT_BYTES[step.dtype]


def _stores_last(body: list[Step]) -> list[Step]:
    position = {step: at for at, step in enumerate(body)}
    return sorted(body, key=lambda s: position[s.args[0]] if isinstance(s.op, steps.Store) else -1)
