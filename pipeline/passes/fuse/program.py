"""A function of `graph` and `host` ops, read once into objects that are quick to walk."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from pipeline import ir, symbolic
from pipeline.dialects import graph, host
from pipeline.symbolic import Expr

EFFECTS = ("write", "scatter", "assert")
PRODUCTS = ("contract", "scores")


@dataclass(eq=False)
class Memory:
    """Memory that several buffers may share, with the positions of the ops that change it."""

    fresh: bool = False  # allocated by this function
    writes: list[int] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Place:
    """A tensor's elements in memory, relative to the address of the buffer `root`."""

    memory: Memory
    root: ir.Value
    buffer: host.Buffer
    offset: Expr

    def address(self, index: tuple[Expr, ...], bounds: symbolic.Bounds) -> Expr:
        return bounds.simplify(symbolic.dot(index, self.buffer.strides) + self.offset)


class Anchored(Enum):
    """Why a value is an anchor, which is computed in one place and not by each of its users."""

    COMBINED = "a reduction, a scan or a product gives it"
    OVERWRITTEN = "what it reads is overwritten before its last use"
    DEEP = "the chain of ops behind it is too long"
    WIDE = "it reads more tensors than registers hold"
    BROADCAST = "its users would compute each element many times"
    OPERAND = "the tensor cores would wait for it"
    SHARED = "several users would each spend more on computing it than on loading it"
    REPEATED = "its copies in one nest would multiply"
    LONG_INDEX = "a chain of views has made its index too long"


@dataclass(eq=False)
class Def:
    """A `graph` op. One that combines elements has a `Def` of the kind "result" for each result."""

    kind: str
    order: int
    location: ir.Location
    shape: tuple[Expr, ...] = ()
    dtype: str = ""
    operands: list[Def] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    place: Place | None = None  # what it reads or writes
    results: list[Def] = field(default_factory=list)
    users: list[Def] = field(default_factory=list)  # the last one first
    anchor: Anchored | None = None
    home: Def | None = None  # the write that gives this value memory of its own
    inner: int = -1  # of an anchor, the dimension along which what it is made of is adjacent

    @property
    def is_product(self) -> bool:
        """One with a vector is the sum of a matrix times that vector."""
        if self.kind != "reduce" or self.attributes["kind"] != "sum":
            return self.kind in PRODUCTS
        term, dims = self.operands[0], self.attributes["dims"]
        vector = tuple(size if dim in dims else 1 for dim, size in enumerate(term.shape))
        has_vector = vector != term.shape and any(x.shape == vector for x in term.operands)
        return term.attributes.get("fn") == "mul" and has_vector


@dataclass(eq=False)
class HostOp:
    """An op that keeps its order among the others of its kind."""

    op: ir.Op
    order: int
    reads: list[Memory]
    writes: list[Memory]
    symbols: frozenset[str]  # those that it defines


class Program:
    """`items` holds, in order, the host ops and the `graph` ops that have or feed an effect."""

    def __init__(self, function: ir.Op) -> None:
        self.function, self.bounds = function, host.bounds_of(function)
        self.defs: dict[ir.Value, Def] = {}
        self._places: dict[ir.Value, Place] = {}
        self._memories: dict[ir.Value, Memory] = {}
        self._symbols = frozenset().union(*map(host.symbols_of, ir.body(function).arguments))
        items: list[Def | HostOp] = []
        for order, op in enumerate(ir.ops(ir.body(function))[:-1]):
            name = op.name
            if name.startswith("graph."):
                items.append(self._read_graph_op(op, name.removeprefix("graph."), order))
            elif name in ("host.call", "host.eval"):
                items.append(self._read_host_op(op, order))
            elif name not in host.MOVABLE:
                raise ir.error(op, "cannot be beside graph ops in a function that is fused")
        self.items = _live(items)

    def memory(self, value: ir.Value) -> Memory:
        if value not in self._memories:
            if view := ir.made_by(value, "host.view"):
                return self.memory(view.operands[0])
            self._memories[value] = Memory(fresh=bool(ir.made_by(value, "host.alloc")))
        return self._memories[value]

    def place(self, value: ir.Value) -> Place:
        if value not in self._places:
            view = ir.made_by(value, "host.view")
            root, offset = (view.operands[0], ir.get(view, "offset")) if view else (value, "0")
            buffer = host.buffer_of(value)
            self._places[value] = Place(self.memory(root), root, buffer, symbolic.parse(offset))
        return self._places[value]

    def _read_graph_op(self, op: ir.Op, kind: str, order: int) -> Def:
        operands, results = list(op.operands), list(op.results)
        new = Def(kind, order, op.location)
        new.attributes = {name: ir.python(attr) for name, attr in op.attributes.items()}
        if kind in ("read", "write", "scatter"):
            new.place = self.place(operands.pop(0))
        for operand in operands:
            if operand not in self.defs:
                raise ir.error(op, "expects tensors that graph ops define; read a buffer instead")
        new.operands = [self.defs[operand] for operand in operands]
        if kind in ("reduce", "scan", "contract"):
            new.shape = new.operands[0].shape
            if kind == "contract":
                new.shape = graph.joint_shape(new.shape, new.operands[1].shape)
            for value in results:
                tensor = graph.tensor_of(value)
                result = Def("result", order, new.location, tensor.shape, tensor.dtype, [new])
                result.anchor, self.defs[value] = Anchored.COMBINED, result
                new.results.append(result)
        elif results:
            tensor = graph.tensor_of(results[0])
            new.shape, new.dtype, self.defs[results[0]] = tensor.shape, tensor.dtype, new
        elif new.place:
            new.shape = new.place.buffer.shape if kind == "write" else new.operands[0].shape
            new.place.memory.writes.append(order)
        else:
            new.shape = new.operands[0].shape
        return new

    def _read_host_op(self, op: ir.Op, order: int) -> HostOp:
        reads = [self.memory(operand) for operand in op.operands]
        writes = [reads[at] for at in ir.get(op, "writes", ())]
        for memory in writes:
            memory.writes.append(order)
        for result, source in zip(op.results, ir.get(op, "aliases", ())):
            if source >= 0:
                self._memories[result] = reads[source]
        writes += [memory for result in op.results if (memory := self.memory(result)) not in reads]
        defined = frozenset().union(*map(host.symbols_of, op.results)) - self._symbols
        self._symbols |= defined
        return HostOp(op, order, reads, writes, defined)


def _live(items: list[Def | HostOp]) -> list[Def | HostOp]:
    """Drops what no effect needs, and fills in `users`."""
    kept = []
    for item in reversed(items):
        if isinstance(item, Def):
            has_effect = item.kind in EFFECTS and 0 not in item.shape
            if not (has_effect or item.users or any(result.users for result in item.results)):
                continue
            for operand in dict.fromkeys(item.operands):
                operand.users.append(item)
        kept.append(item)
    return kept[::-1]
