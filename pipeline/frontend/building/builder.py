"""What an op rule is handed to build `graph` ops with: `g`."""

import json
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from pipeline import ir, symbolic
from pipeline.dialects import graph, host
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.memory import Layout, Placed, Storage
from pipeline.frontend.building.symbols import Symbols
from pipeline.frontend.building.tensor import Limited, Operand, Shape, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.symbolic import Expr, ExprLike

SEED_RANGE = (-(2**63), 2**63 - 1)


class Builder:
    """`out` is the `Layout` that eager gives the current op's result, or a list of them.

    `in_place` says that the op may overwrite its first operand. `bounds` proves facts about sizes.
    """

    def __init__(self, build: ir.Builder, symbols: Symbols, device: torch.device | None) -> None:
        self.ir, self.symbols, self.device = build, symbols, device
        self.bounds = symbols.bounds
        self.out: Any = None
        self.in_place = False
        self.node: Any = None  # the current op's FX node
        self.destinations: list[Placed] = []  # what `allocate` and `writable` gave this op
        self.given_stream: tuple[Tensor, int] | None = None  # overrides `stream`
        # Each with its indices and their limits, and whether negative ones count from the end.
        self.checked_gathers: list[tuple[Tensor, list[tuple[Tensor, Expr]], bool]] = []
        self.scored: set[ir.Value] = set()  # attention's scores, and what is computed from them
        self._seed: Tensor | None = None
        self._streams = 0
        self._constants: dict[tuple[Any, ...], Tensor] = {}

    @property
    def first_out(self) -> Layout:
        return self.out[0] if isinstance(self.out, list | tuple) else self.out

    def op(
        self, name: str, inputs: Sequence[Tensor], shape: Shape, dtype: torch.dtype, **attrs: Any
    ) -> Tensor:
        operands = [tensor.value for tensor in inputs]
        value = self.ir.value(f"graph.{name}", operands, _type(shape, dtype), **attrs)
        if name == "scores" or (name != "contract" and not self.scored.isdisjoint(operands)):
            self.scored.add(value)
        return Tensor(self, value, shape, dtype)

    # Sources

    def full(self, shape: Shape, number: float, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            number = float(number)
        else:
            number = int(bool(number)) if dtype == torch.bool else int(number)
            number = (number + 2**63) % 2**64 - 2**63
        key = (tuple(shape), repr(number), dtype)
        if key not in self._constants:
            self._constants[key] = self.op("constant", [], shape, dtype, value=number)
        return self._constants[key]

    def iota(self, shape: Shape, index: ExprLike) -> Tensor:
        """The int64 tensor whose elements are `index`, over `graph.position(len(shape))`."""
        return self.op("iota", [], shape, torch.int64, map=str(index))

    def tensor(self, operand: Operand, dtype: torch.dtype) -> Tensor:
        """A tensor, a size or a Python number as a tensor of `dtype`."""
        if isinstance(operand, Tensor):
            return operand.to(dtype)
        if isinstance(operand, complex):
            raise UnsupportedError("complex numbers")
        if not isinstance(operand, Expr):
            return self.full((), operand, dtype)
        if operand.constant is not None:
            return self.full((), operand.constant, dtype)
        return self.iota((), operand).to(dtype)

    def item(self, scalar: Placed) -> Tensor:
        """A 0-d CPU tensor as an argument of the kernels that use it."""
        dtype = torch.float64 if scalar.dtype.is_floating_point else torch.int64
        name = self.symbols.fresh()
        arguments, type = [[{"operand": 0}], {}], host.scalar_type(symbolic.symbol(name))
        self.call("aten._local_scalar_dense.default", "host", arguments, [scalar.buffer], [type])
        return self.op("scalar", [], (), dtype, symbol=name).to(scalar.dtype)

    def new_seed(self) -> Placed:
        """64 bits from PyTorch's generator, which follow `torch.manual_seed` and graph capture."""
        assert self.device is not None
        layout = Layout((), (), torch.int64, self.device)
        arguments = [[*SEED_RANGE, []], {"device": {"device": str(self.device)}}]
        buffer = self.call("aten.randint.low", "library", arguments, [], [layout.type]).result
        self.destinations.append(seed := Placed(self, Storage(layout, buffer)))
        return seed

    def call(
        self, target: str, kind: str, arguments: Any, operands: Any, types: list[str], **more: Any
    ) -> ir.Op:
        """A `host.call`. Unless `more` says so, it changes nothing and its results are new."""
        attributes = {"target": target, "kind": kind, "arguments": json.dumps(arguments)}
        effects = {"writes": [], "aliases": [-1] * len(types)} | more
        return self.ir.op("host.call", operands, types, attributes | effects)

    def stream(self) -> tuple[Tensor, int]:
        """The graph's seed, and a number that no other op uses with it."""
        if self.given_stream:
            return self.given_stream
        if self._seed is None:
            self._seed = self.new_seed()
        self._streams += 1
        return self._seed, self._streams

    # Computation

    def operands(self, *operands: Operand) -> list[Tensor]:
        """Gives numbers the dtype of the tensors beside them."""
        found = {operand.dtype for operand in operands if isinstance(operand, Tensor)}
        assert len(found) == 1, f"operands need exactly one dtype, found {found}"
        (dtype,) = found
        return [self.tensor(operand, dtype) for operand in operands]

    def apply(self, fn: str, *operands: Operand) -> Tensor:
        inputs = self.operands(*operands)
        dtype = torch.bool if fn in graph.COMPARISONS else inputs[0].dtype
        return self.pointwise(fn, inputs, dtype)

    def pointwise(self, fn: str, inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        # For each dimension, the inputs' sizes. PyTorch guards that they broadcast.
        columns = [*zip_longest(*(t.shape[::-1] for t in inputs), fillvalue=symbolic.expr(1))][::-1]
        if any(len({size for size in sizes if size != 1}) > 1 for sizes in columns):
            # Equal sizes are spelt differently, or one is 1 by a guard alone.
            shape = [max(c, key=lambda n: (self.bounds.hint(n) != 1, n != 1)) for c in columns]
            inputs = [t.expand(shape) for t in inputs]
        else:
            shape = [max(sizes, key=lambda n: n != 1) for sizes in columns]
        return self.op("pointwise", inputs, shape, dtype, fn=fn)

    def cat(self, pieces: Sequence[Tensor], dim: int) -> Tensor:
        dim, shape = pieces[0].dim(dim), list(pieces[0].shape)
        pieces = [piece for piece in pieces if piece.shape[dim] != 0] or pieces[:1]
        if len(pieces) == 1:
            return pieces[0]
        # Other sizes may be equal only by a guard.
        pieces = [p.expand([*shape[:dim], p.shape[dim], *shape[dim + 1 :]]) for p in pieces]
        shape[dim] = sum((piece.shape[dim] for piece in pieces), symbolic.expr(0))
        return self.op("cat", pieces, shape, pieces[0].dtype, dim=dim)

    def reduce(self, kind: str, states: Sequence[Tensor], dims: Sequence[int]) -> list[Tensor]:
        """A bare `graph.reduce`, on accumulator types. `Tensor` has the convenient forms."""
        dims = [dim for dim in dims if states[0].shape[dim] != 1]
        if not dims:
            return [state.expand(states[0].shape) for state in states]
        return self._combine("reduce", states, states[0].reduced_shape(dims), kind=kind, dims=dims)

    def scan(self, kind: str, states: Sequence[Tensor], dim: int) -> list[Tensor]:
        """A bare `graph.scan`, on accumulator types."""
        first = states[0]
        if first.ndim == 0 or first.shape[dim] == 1:
            return [state.expand(first.shape) for state in states]
        return self._combine("scan", states, first.shape, kind=kind, dim=first.dim(dim))

    def _combine(
        self, name: str, states: Sequence[Tensor], shape: Shape, **attrs: Any
    ) -> list[Tensor]:
        types = [_type(shape, state.dtype) for state in states]
        op = self.ir.op(f"graph.{name}", [state.value for state in states], types, attrs)
        return [Tensor(self, value, shape, state.dtype) for value, state in zip(op.results, states)]

    def indexing(
        self, index: Sequence[ExprLike], indices: Limited, policy: str
    ) -> tuple[list[Tensor], dict[str, str]]:
        """The operands and attributes that gathers and scatters share."""
        limits = [symbolic.expr(limit) for _, limit in indices]
        if 0 in limits:
            raise UnsupportedError("an index into an empty dimension")
        attributes = dict(map=symbolic.join(index), limits=symbolic.join(limits), policy=policy)
        return [tensor.to(torch.int64) for tensor, _ in indices], attributes

    def require(self, condition: Tensor, failure: str) -> None:
        """Asserts, on the device, that every element is true.

        The assertion can share the kernel of an op that has its shape and reads the same data.
        """
        self.ir.op("graph.assert", [condition.value], [], {"message": failure})

    def require_on_host(self, margin: Expr, failure: str) -> None:
        """Has each call check that `margin` is not negative, unless that is proved."""
        if not self.bounds.nonnegative(margin):
            arguments = [[{"expr": str(symbolic.maximum(margin + 1, 0))}, failure], {}]
            self.call("aten._assert_scalar.default", "host", arguments, [], [])

    # Memory. A rule raises UnsupportedError before it changes any, and may return a `Placed`.

    def allocate(self, layout: Layout) -> Placed:
        placed = Placed(self, Storage(layout, self.ir.value("host.alloc", [], layout.type)))
        self.destinations.append(placed)
        return placed

    def stored(self, x: Tensor) -> Placed:
        """A dense copy in memory, which no reader computes again."""
        layout = Layout(x.shape, symbolic.dense_strides(x.shape), x.dtype, self.first_out.device)
        self.write(memory := self.allocate(layout), x)
        return memory

    def writable(self, base: Tensor, layout: Layout | None = None) -> Placed:
        """Memory that holds `base` and that this op may change, by default laid out as `out`."""
        layout = layout or self.out
        if self.in_place and isinstance(base, Placed) and base.has_layout(layout):
            self.destinations.append(base)
            return base
        placed = self.allocate(layout)
        self.write(placed, base)
        return placed

    def write(self, target: Placed, source: Operand) -> None:
        if not (isinstance(source, Tensor) and target.same_memory(source)):
            value = self.tensor(source, target.dtype).expand(target.shape).value
            self.ir.op("graph.write", [target.buffer, value])
            target.storage.mutated()

    def scatter(
        self,
        target: Placed,
        values: Tensor,
        index: Sequence[ExprLike],
        indices: Limited = (),
        kind: str = "set",
        policy: str = "check",
        mask: Operand = True,
    ) -> None:
        """Combines each of `values` into `target` at `index`, which is as in `Tensor.gather`.

        The atomic kinds take 32 and 64-bit types, and "sum" also float16.
        """
        operands, attributes = self.indexing(index, indices, policy)
        tensors = [values.to(target.dtype), self.tensor(mask, torch.bool), *operands]
        inputs = [target.buffer, *(tensor.value for tensor in tensors)]
        self.ir.op("graph.scatter", inputs, [], {"kind": kind, **attributes})
        target.storage.mutated()


def _type(shape: Shape, dtype: torch.dtype) -> str:
    return str(graph.Tensor(tuple(map(symbolic.expr, shape)), dtypes.NAMES[dtype]))
