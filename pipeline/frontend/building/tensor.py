"""The tensors that op rules compute with. Each method builds `graph` ops.

Operators never promote: tensor operands have one dtype, which Python numbers take on. Dimensions
may be negative. On integers `/` truncates. `==` compares objects, so use `eq` and `ne`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, TypeAlias

import torch

from pipeline import ir, symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.fx import dtypes
from pipeline.symbolic import Expr, ExprLike

if TYPE_CHECKING:
    from pipeline.frontend.building.builder import Builder

Shape: TypeAlias = Sequence[ExprLike]
Limited: TypeAlias = Sequence[tuple["Tensor", ExprLike]]  # index tensors, each with its limit
Dims: TypeAlias = int | Iterable[int] | None  # None stands for all
UNROLLED_REDUCTION = 8  # this many elements, or fewer, are combined by pointwise ops
COMBINES = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}  # a reduction's pointwise op


def _operator(fn: str, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return self.g.apply(fn, other, self) if reflected else self.g.apply(fn, self, other)

    return method


class Tensor:
    def __init__(self, g: Builder, value: ir.Value, shape: Shape, dtype: torch.dtype) -> None:
        self.g, self._value, self.dtype = g, value, dtype
        self.shape = tuple(map(symbolic.expr, shape))

    @property
    def value(self) -> ir.Value:
        return self._value

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Expr:
        return symbolic.product(self.shape)

    def dim(self, dim: int) -> int:
        """`dim`, counted from the front."""
        return dim % max(self.ndim, 1)

    def dims(self, dims: Dims) -> list[int]:
        """Sorted dimensions, counted from the front."""
        wanted = range(self.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
        return sorted({self.dim(dim) for dim in wanted}) if self.ndim else []

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while compiling")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    eq, ne, minimum, maximum = map(_operator, ("eq", "ne", "min", "max"))

    def __neg__(self) -> Tensor:
        return self.apply("neg")

    def __abs__(self) -> Tensor:
        return self.apply("abs")

    def __invert__(self) -> Tensor:
        return self.apply("not")

    def apply(self, fn: str, *others: Operand) -> Tensor:
        """One of `graph.POINTWISE`, such as `x.apply("exp")`."""
        return self.g.apply(fn, self, *others)

    def where(self, chosen: Operand, otherwise: Operand) -> Tensor:
        """Selects by this condition. At least one of the two is a tensor."""
        a, b = self.g.operands(chosen, otherwise)
        return self.g.pointwise("select", [self, a, b], a.dtype)

    def to(self, dtype: torch.dtype) -> Tensor:
        return self if dtype == self.dtype else self.g.pointwise("cast", [self], dtype)

    def bitcast(self, dtype: torch.dtype) -> Tensor:
        return self if dtype == self.dtype else self.g.pointwise("bitcast", [self], dtype)

    def widen(self) -> Tensor:
        """This tensor in its compute type."""
        return self.to(dtypes.compute_type(self.dtype))

    # Index maps. `index` gives a position in this tensor from `graph.position(len(shape))`.

    def view(self, shape: Shape, index: Sequence[ExprLike]) -> Tensor:
        if tuple(shape) == self.shape and list(index) == position(self.ndim):
            return self
        return self.g.op("view", [self], shape, self.dtype, map=symbolic.join(index))

    def pad(self, shape: Shape, index: Sequence[ExprLike], fill: Operand) -> Tensor:
        """A view whose `index` may be out of bounds, where it takes `fill`."""
        filler = self.g.tensor(fill, self.dtype)
        if self.numel == 0:
            return filler.expand(shape)
        return self.g.op("pad", [self, filler], shape, self.dtype, map=symbolic.join(index))

    def gather(
        self, shape: Shape, index: Sequence[ExprLike], indices: Limited, policy: str = "check"
    ) -> Tensor:
        """A view whose `index` also names `i0, i1, ...`: the values of `indices`."""
        operands, attributes = self.g.indexing(index, indices, policy)
        result = self.g.op("gather", [self, *operands], shape, self.dtype, **attributes)
        if policy != "clamp":
            limits = (symbolic.expr(limit) for _, limit in indices)
            held = (Tensor(self.g, x.value, x.shape, x.dtype) for x in operands)
            self.g.checked_gathers.append((result, list(zip(held, limits)), policy == "wrap"))
        return result

    def expand(self, shape: Shape) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        inner = list(zip(position(len(shape)), shape))[len(shape) - self.ndim :]
        index: list[ExprLike] = []
        for (at, full), size in zip(inner, self.shape):
            # A size such as `n // 2` may be 1 by a guard of PyTorch's alone.
            may_repeat = size != full and self.g.bounds.hint(size) == 1
            index.append(0 if size == 1 else symbolic.minimum(at, size - 1) if may_repeat else at)
        return self.view(shape, index)

    def permute(self, order: Sequence[int]) -> Tensor:
        order, at = [self.dim(dim) for dim in order], position(self.ndim)
        index = [at[order.index(dim)] for dim in range(self.ndim)]
        return self.view([self.shape[dim] for dim in order], index)

    def reshape(self, shape: Shape) -> Tensor:
        new = [symbolic.expr(size) for size in shape]
        if tuple(new) == self.shape:
            return self
        if self.numel == 0:
            return self.g.full(new, 0, self.dtype)
        at = position(len(new))
        index: list[Expr] = []
        for old_dims, new_dims in _matching_runs(self.shape, new):
            steps = [0 if new[dim] == 1 else at[dim] for dim in new_dims]
            flat = symbolic.dot(steps, symbolic.dense_strides([new[dim] for dim in new_dims]))
            index += symbolic.unflatten(flat, [self.shape[dim] for dim in old_dims])
        return self.view(new, [0 if size == 1 else i for i, size in zip(index, self.shape)])

    def unsqueeze(self, dim: int) -> Tensor:
        dim %= self.ndim + 1
        return self.reshape([*self.shape[:dim], 1, *self.shape[dim:]])

    def squeeze(self, dims: Dims) -> Tensor:
        """Drops `dims`, which have size 1."""
        dropped = self.dims(dims)
        return self.reshape([size for dim, size in enumerate(self.shape) if dim not in dropped])

    def narrow(self, dim: int, start: ExprLike, length: ExprLike, step: ExprLike = 1) -> Tensor:
        shape, index = list(self.shape), position(self.ndim)
        shape[dim], index[dim] = symbolic.expr(length), index[dim] * step + start
        return self.view(shape, index)

    def select(self, dim: int, at: ExprLike) -> Tensor:
        return self.narrow(dim, at, 1).squeeze(dim)

    # Reductions. They keep the reduced dimensions, with size 1.

    def count(self, dims: Dims) -> Expr:
        return symbolic.product(self.shape[dim] for dim in self.dims(dims))

    def reduce(self, kind: str, dims: Dims, final: bool = False) -> Tensor:
        """By "sum", "prod", "max" or "min": in 32 bits or more, rounded once to this dtype.

        `final` is a hint that the result will not be broadcast back over `dims`.
        """
        reduced = self.dims(dims)
        count = self.count(reduced).constant
        if count == 0:
            neutral = dtypes.identity(self.dtype, kind)
            return self.g.full(self.reduced_shape(reduced), neutral, self.dtype)
        if count == 1:
            return self.from_zero().to(self.dtype) if kind == "sum" else self
        wide = self.accumulator()
        # Broadcast along a row, an unrolled reduction is recomputed for each of its elements.
        most = UNROLLED_REDUCTION // (2 if self.ndim - 1 in reduced and not final else 1)
        # Scores are recomputed by each user, and only a kernel with their rows and keys can do so.
        ends_scores = self.value in self.g.scored and max(reduced) >= self.ndim - 2
        if count is None or count > most or ends_scores:
            return self.g.reduce(kind, [wide], reduced)[0].to(self.dtype)
        pieces = [wide]
        for dim in reduced:
            pieces = [p.narrow(dim, at, 1) for p in pieces for at in range(int(self.shape[dim]))]
        while len(pieces) > 1:
            pieces = [*pieces[2:], pieces[0].apply(COMBINES[kind], pieces[1])]
        return (pieces[0].from_zero() if kind == "sum" else pieces[0]).to(self.dtype)

    def follows_scan(self, depth: int = 4) -> bool:
        """Whether a few pointwise ops lead here from a scan, whose kernel could store this."""
        ops = {ir.definition(self.value)}
        for _ in range(depth):
            pointwise = [op for op in ops if op and op.name == "graph.pointwise"]
            ops |= {ir.definition(operand) for op in pointwise for operand in op.operands}
        return any(op and op.name == "graph.scan" for op in ops)

    def from_zero(self) -> Tensor:
        """This as a sum that began with 0, as eager's do, and so is never -0.0."""
        return self.widen() + 0 if self.dtype.is_floating_point else self

    def sum(self, dims: Dims) -> Tensor:
        return self.reduce("sum", dims)

    def arg_reduce(self, kind: str, dims: Dims) -> tuple[Tensor, Tensor]:
        """By "argmax" or "argmin": the extreme, and its row-major position among `dims`."""
        reduced, at = self.dims(dims), position(self.ndim)
        strides = symbolic.dense_strides([self.shape[dim] for dim in reduced])
        where = self.g.iota(self.shape, symbolic.dot([at[dim] for dim in reduced], strides))
        if self.g.bounds.less(self.count(reduced), 2**31):
            where = where.to(torch.int32)
        extreme, where = self.g.reduce(kind, [self.accumulator(), where], reduced)
        return extreme.to(self.dtype), where.to(torch.int64)

    def moments(self, dims: Dims) -> tuple[Tensor, Tensor]:
        """The mean and the sum of squared deviations from it, in the compute type."""
        x = self.widen()
        if self.count(dims) == 1:
            return x, (x - x) * (x - x)
        # -0.0 is the one addend that folds away.
        states = [x, self.g.tensor(-0.0, x.dtype), self.g.tensor(1, x.dtype)]
        mean, squares, _ = self.g.reduce("moments", states, self.dims(dims))
        return mean, squares

    def softmax_terms(self, dims: Dims, fast: bool = False) -> tuple[Tensor, Tensor]:
        """A `shift`, the maximum unless that is -inf, and `sum(exp(x - shift))`, in one pass.

        With `fast`, the sum may be off by a few units in the last place.
        """
        x, kind = self.widen(), "fast_softmax" if fast else "softmax"
        top, total = self.g.reduce(kind, [x, self.g.tensor(1, x.dtype)], self.dims(dims))
        shift = top.eq(float("-inf")).where(0, top)
        return shift, (x - shift).apply("exp") if self.count(dims) == 1 else total

    def reduced_shape(self, dims: Sequence[int]) -> list[ExprLike]:
        return [1 if dim in dims else size for dim, size in enumerate(self.shape)]

    def accumulator(self) -> Tensor:
        """This tensor in a type that reductions take: f32, f64, i32 or i64."""
        if self.dtype == torch.uint64:
            raise UnsupportedError("reductions over uint64")
        if self.dtype.is_floating_point:
            return self.widen()
        narrow = self.dtype.itemsize < 4 or self.dtype == torch.int32
        return self.to(torch.int32 if narrow else torch.int64)


Operand: TypeAlias = Tensor | Expr | float


def _matching_runs(old: Sequence[Expr], new: Sequence[Expr]) -> list[tuple[range, range]]:
    """Cuts two shapes of one size into the shortest runs of dimensions with equal products."""
    runs, i, j = [], 0, 0
    for end in range(1, len(old)):
        size = prod(old[i:end])
        stops = (stop for stop in range(j, len(new) + 1) if prod(new[j:stop]) == size)
        if (stop := next(stops, None)) is not None:
            runs.append((range(i, end), range(j, stop)))
            i, j = end, stop
    return [*runs, (range(i, len(old)), range(j, len(new)))]
