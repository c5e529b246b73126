"""Makes a nest of each anchor and write, and orders them and the host ops by what they touch."""

from collections import defaultdict
from functools import reduce
from typing import Any

from pipeline import symbolic
from pipeline.dialects import host
from pipeline.dialects.symbols import PART
from pipeline.passes.fuse import steps
from pipeline.passes.fuse.attention import without_rounding
from pipeline.passes.fuse.dag import Dag, Vertex
from pipeline.passes.fuse.evaluator import Evaluator, Symbols, broadcast, message
from pipeline.passes.fuse.nest import Nest, Node, new_axes
from pipeline.passes.fuse.program import EFFECTS, Anchored, Def, HostOp, Program
from pipeline.passes.fuse.splitting import (
    FEW_PARTS,
    note_inner_dimensions,
    parts_of_product,
    wants_split,
)
from pipeline.passes.fuse.steps import Index
from pipeline.passes.fuse.unrolling import unpack_depth
from pipeline.targets.target import Target


def build_nodes(program: Program, target: Target) -> Dag:
    symbols, order = Symbols(program.bounds), _Dependences()
    program.bounds.declare(PART, 0, None, hint=0)
    nests = _live_nests(program, symbols)
    for item in program.items:
        if isinstance(item, HostOp):
            order.add_host_op(item)
        elif nest := nests.get(item):
            # A value's own memory is best filled as soon as it is known, which frees its inputs.
            is_home = item.kind == "write" and item.operands[0].home is item
            priority = item.operands[0].order + 0.5 if is_home else item.order
            if not item.results:
                note_inner_dimensions(nest)
            split = False
            if not nest.attends:
                nest.parts = parts_of_product(item, program.bounds, target)
                split = nest.parts > 1 or (item.kind == "reduce" and wants_split(nest, target))
            for part in [nest, _split(nest, item, target)] if split else [nest]:
                order.add_nest(part, priority)
    order.dag.schedule()
    return order.dag


def _live_nests(program: Program, symbols: Symbols) -> dict[Def, Nest]:
    """An anchor may turn out unused, as an index into a constant does. It must not merge: were it
    a reduction, the kernel would be left with an axis along which its stores are repeated.
    """
    defs = [op for op in program.items if isinstance(op, Def)]
    nests: dict[Def, Nest] = {}
    # Building a nest may make more anchors.
    while starts := [op for op in defs if (op.anchor or not op.dtype) and op not in nests]:
        nests |= {op: _nest(op, symbols) for op in starts}
    fetched: set[Def] = set()
    for op, nest in sorted(nests.items(), key=lambda item: -item[0].order):
        if op.kind in EFFECTS or not fetched.isdisjoint(op.results or [op]):
            fetched.update(fetch.anchor for fetch in nest.ops(steps.Fetch))
        else:
            del nests[op]
    return nests


def _nest(op: Def, symbols: Symbols) -> Nest:
    axes, index = new_axes(op.shape, symbols)
    body = Evaluator(symbols, axes)
    if op.results:
        dims = [op.attributes["dim"]] if op.kind == "scan" else op.attributes["dims"]
        _combine(body, op, op.operands, index, dims)
    elif op.kind == "assert":
        condition = body.operand(op.operands[0], index)
        body.add(steps.Assert(message(op.attributes["message"], op)), op, "", condition)
    elif op.place and op.kind != "read":
        mask, kind, target = None, op.attributes.get("kind", "unique"), index
        if op.kind == "scatter":
            always = op.operands[1].kind == "constant" and op.operands[1].attributes["value"]
            mask = None if always else body.operand(op.operands[1], index)
            target = body.mapped(op, op.operands[2:], index, mask)
        value = body.operand(op.operands[0], index)
        address = op.place.address(target, symbols.bounds)
        store = steps.Store(op.place, address, frozenset(axes), kind)
        body.add(store, op, value.dtype, value, mask=mask)
    else:
        body.add(steps.Define(op, index), op, op.dtype, body.compute(op, index))
    node = Node(op.order, steps.needed(without_rounding(body.steps)), frozenset(axes))
    nest = Nest(symbols, body.axes, [node], multiplies=op.is_product)
    nest.refine()
    if op.kind == "contract" and not nest.attends:
        unpack_depth(nest)
    return nest


def _combine(body: Evaluator, op: Def, inputs: list[Def], index: Index, dims: list[int]) -> None:
    states = [body.operand(operand, index) for operand in inputs]
    if axes := body.symbols.axes_in(index[dim] for dim in dims):
        how: steps.Combine
        if op.kind == "contract" and len(inputs) == 2:
            how = steps.Contract(op.attributes["precision"], axes)
        else:  # the parts of a split product are summed
            kind = op.attributes.get("kind", "sum")
            how = (steps.Scan if op.kind == "scan" else steps.Reduce)(kind, axes)
        combined, results = body.add(how, op, "", *states), enumerate(op.results)
        states = [body.add(steps.Result(at), op, r.dtype, combined) for at, r in results]
    for result, state in zip(op.results, states):
        body.add(steps.Define(result, broadcast(index, result.shape)), op, result.dtype, state)


def _split(nest: Nest, op: Def, target: Target) -> Nest:
    """Makes `nest` reduce each of its parts, and returns the nest that combines those."""
    count = f"parts_{op.order}"
    nest.symbols.bounds.declare(count, 1, None, hint=target.multiprocessors)
    nest.counts, nest.split = [count], next(nest.ops(steps.Reduce)).axes
    nest.nodes[0].partial = True
    shape = (symbolic.symbol(count), *op.results[0].shape)
    partials = {
        result: Def("result", op.order, op.location, shape, result.dtype, anchor=Anchored.COMBINED)
        for result in op.results
    }
    for step in nest.steps():
        if isinstance(step.op, steps.Define):
            index = (symbolic.symbol(PART), *step.op.index)
            step.op = steps.Define(partials[step.op.anchor], index)
    vars(nest).pop("accesses", None)
    body = Evaluator(nest.symbols)
    if 0 < nest.parts <= FEW_PARTS:
        ((result, partial),), (axes, index) = partials.items(), new_axes(shape[1:], nest.symbols)
        terms = (body.operand(partial, (symbolic.expr(n), *index)) for n in range(nest.parts))
        total = reduce(lambda a, b: body.add(steps.Pointwise("add"), op, a.dtype, a, b), terms)
        body.add(steps.Define(result, index), op, result.dtype, total)
    else:
        axes, index = new_axes(shape, nest.symbols)
        _combine(body, op, list(partials.values()), index, [0])
    finishing = Node(op.order + 0.5, body.steps, frozenset(axes))
    return Nest(nest.symbols, axes, [finishing], multiplies=nest.multiplies)


class _Dependences:
    """Adds vertices in program order. An anchor is like memory that is written once."""

    def __init__(self) -> None:
        self.dag = Dag()
        self._writer: dict[Any, Vertex] = {}
        self._readers: dict[Any, list[Vertex]] = defaultdict(list)

    def add_host_op(self, op: HostOp) -> None:
        self._add(op, op.order, op.reads, [*op.writes, *op.symbols, HostOp])

    def add_nest(self, nest: Nest, priority: float) -> None:
        names = set().union(*(nest.symbols.sizes[axis].symbols for axis in nest.axes))
        for step in nest.steps():
            names.update(*(e.symbols for e in step.op.exprs))
            if isinstance(step.op, steps.Scalar):
                names.add(step.op.name)
            elif isinstance(step.op, steps.Store):  # its buffer may be allocated just before
                names |= host.symbols_of(step.op.place.root)
        written = [key for key, group in nest.accesses.items() if any(a.writes for a in group)]
        self._add(nest, priority, [*nest.accesses, *sorted(names & self._writer.keys())], written)

    def _add(self, item: Any, priority: float, reads: list[Any], writes: list[Any]) -> None:
        needs = [self._writer[key] for key in (*reads, *writes) if key in self._writer]
        needs += [reader for key in writes for reader in self._readers[key]]
        vertex = self.dag.add(item, priority, needs)
        for key in reads:
            self._readers[key].append(vertex)
        for key in writes:
            self._writer[key], self._readers[key] = vertex, []
