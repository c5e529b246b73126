"""Nearest, linear and cubic resampling, with the index arithmetic of eager's CUDA kernels."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.positions import FIRST_INDEX, Selection, coordinate, replaced
from pipeline.frontend.building.tensor import Shape, Tensor
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten, rule
from pipeline.frontend.rules.scatters import accumulated
from pipeline.symbolic import Expr

# For these factors, eager's float arithmetic picks the elements that integer arithmetic does.
_EXACT_FACTORS = {"nearest": range(2, 9), "nearest_exact": range(2, 9)}
_POWERS_OF_TWO = (2, 4, 8)
_REACH = {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}


@dataclass(frozen=True)
class Tap:
    """One source element of each result: where it is, and its weight unless that is 1."""

    index: Expr | Tensor  # a tensor is yet to be clamped
    weight: Tensor | None = None


@dataclass(frozen=True)
class Resampling:
    """Of one dimension, from `size` elements to `count`."""

    g: Builder
    mode: str
    size: Expr
    count: Expr
    align_corners: bool
    scale: float | None
    dtype: torch.dtype

    @property
    def factor(self) -> int | None:
        """How many results each element becomes, if indices can be integer expressions."""
        if self.size == self.count:
            return 1
        ratio = self.count.exact_quotient(self.size)
        factor = None if ratio is None else ratio.constant
        if self.align_corners or (self.scale or factor) != factor:
            return None
        return factor if factor in _EXACT_FACTORS.get(self.mode, _POWERS_OF_TWO) else None

    def _step(self, dtype: torch.dtype) -> Tensor:
        """The distance in the source between neighbouring results."""
        g = self.g
        if self.align_corners:
            gaps = g.tensor(symbolic.maximum(self.count - 1, 1), dtype)
            return g.tensor(self.size - 1, dtype) / gaps
        if self.scale and self.scale > 0:
            return g.tensor(1 / self.scale, dtype)
        return g.tensor(self.size, dtype) / self.count

    def taps(self, shape: Shape, at: Expr) -> list[Tap]:
        """What makes the result at `at`, an expression over the positions in `shape`."""
        g, factor = self.g, self.factor
        if factor == 1 or (factor and self.mode not in _REACH):
            return [Tap(at // factor)]
        dtype = self.dtype if self.mode in _REACH else torch.float32
        place, step = coordinate(g, shape, at).to(dtype), self._step(dtype)
        if self.mode not in _REACH:
            place = place + 0.5 if self.mode == "nearest_exact" else place
            return [Tap((place * step).to(torch.int64))]
        source = place * step if self.align_corners else step.apply("fma", place + 0.5, -0.5)
        if self.mode == "linear":
            source = source.maximum(0)
        whole = source.apply("floor")
        weights = _weights(self.mode, source - whole)
        if factor is None:
            indices: list[Any] = [whole.to(torch.int64) + k for k in _REACH[self.mode]]
            return list(map(Tap, indices, weights))
        below = (at - factor // 2) // factor
        if self.mode == "linear":
            below = symbolic.maximum(below, 0)
        return [Tap(self._clamped(below + k), w) for k, w in zip(_REACH[self.mode], weights)]

    def blend(self, shape: Shape, at: Expr, read: Callable[[Expr | Tensor], Tensor]) -> Tensor:
        """The result at `at`, given a way to `read` the source at an index."""
        taps, factor = self.taps(shape, at), self.factor
        across_rows = self.g.out.strides[-1] == 1 and at != position(len(shape))[-1]
        if factor is None or len(taps) == 1 or not across_rows:
            values = [read(tap.index) for tap in taps]
        else:
            # One thread makes the rows that share `at // factor`, so it reads for all and chooses.
            own, reach = at // factor, _REACH[self.mode]
            near = [read(self._clamped(own + k)) for k in (reach[0] - 1, *reach)]
            early = coordinate(self.g, shape, at % factor) < factor // 2
            if self.mode == "linear":
                early &= coordinate(self.g, shape, own) > 0
            values = [early.where(before, after) for before, after in pairwise(near)]
        return reduce(operator.add, map(_weighted, values, taps))

    def _clamped(self, index: Expr) -> Expr:
        return symbolic.minimum(symbolic.maximum(index, 0), self.size - 1)


def _weights(mode: str, t: Tensor) -> list[Tensor]:
    """Of the elements in `_REACH`, for a point that lies `t` past the one at 0."""
    if mode == "linear":
        return [1 - t, t]
    a = -0.75

    def near(x: Tensor) -> Tensor:
        return ((a + 2) * x - (a + 3)) * x * x + 1

    def far(x: Tensor) -> Tensor:
        return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a

    return [far(t + 1), near(t), near(1 - t), far(1 - t + 1)]


def _resamplings(
    g: Builder, mode: str, source: Shape, result: Shape, settings: Sequence[Any]
) -> list[Resampling]:
    align_corners, *scales = settings if mode in _REACH else (False, *settings)
    if mode in _REACH and not g.out.dtype.is_floating_point:
        raise UnsupportedError("interpolation between integers")
    dtype, scales = dtypes.compute_type(g.out.dtype), [*scales, None, None, None]
    return [
        Resampling(g, mode, symbolic.expr(size), symbolic.expr(count), align_corners, scale, dtype)
        for size, count, scale in zip(source[2:], result[2:], scales)
    ]


def _weighted(x: Tensor, tap: Tap) -> Tensor:
    return x if tap.weight is None else x.widen() * tap.weight


def upsample(mode: str, g: Builder, x: Tensor, size: Shape, *settings: Any) -> Tensor:
    shape, at = g.out.shape, position(x.ndim)
    resamplings = _resamplings(g, mode, x.shape, shape, settings)

    def blend(chosen: list[Expr | Tensor]) -> Tensor:
        if (dim := len(chosen)) < x.ndim:
            return resamplings[dim - 2].blend(shape, at[dim], lambda i: blend([*chosen, i]))
        index: list[Expr] = []
        indices: list[tuple[Tensor, Expr]] = []
        for entry, limit in zip(chosen, x.shape):
            index.append(entry if isinstance(entry, Expr) else symbolic.symbol(f"i{len(indices)}"))
            if isinstance(entry, Tensor):
                indices.append((entry, limit))
        return x.gather(shape, index, indices, "clamp") if indices else x.view(shape, index)

    return blend([*at[:2]])


def _gathered_gradient(resampling: Resampling, factor: int, grad: Tensor, dim: int) -> Tensor:
    """Sums, for each source element, the results that it is near enough to take part in."""
    g, at = grad.g, position(grad.ndim)
    shape, reach = replaced(grad.shape, dim, resampling.size), _REACH.get(resampling.mode)
    first = at[dim] * factor if reach is None else (at[dim] - reach[-1]) * factor + factor // 2
    terms = []
    for k in range(factor * len(reach or [0])):
        term = grad.pad(shape, replaced(at, dim, first + k), 0)
        if reach is not None:
            shares = []
            for tap in resampling.taps(shape, first + k):
                assert isinstance(tap.index, Expr) and tap.weight is not None
                shares.append(coordinate(g, shape, tap.index - at[dim]).eq(0).where(tap.weight, 0))
            term *= reduce(operator.add, shares)
        terms.append(term)
    return reduce(operator.add, terms)


def _scattered_gradient(resampling: Resampling, grad: Tensor, dim: int) -> Tensor:
    g, at = grad.g, position(grad.ndim)
    index, total = replaced(at, dim, FIRST_INDEX), None
    for tap in resampling.taps(grad.shape, at[dim]):
        assert isinstance(tap.index, Tensor)
        indices, values = [(tap.index, resampling.size)], _weighted(grad, tap)
        if total is None:
            zeros = g.full(replaced(grad.shape, dim, resampling.size), 0, grad.dtype)
            total = accumulated(zeros, Selection(grad.shape, index, indices, "clamp"), values)
        else:
            g.scatter(total, values, index, indices, "sum", "clamp")
    assert total is not None
    return total


def upsample_backward(
    mode: str, g: Builder, grad: Tensor, size: Shape, source: Shape, *settings: Any
) -> Tensor:
    grad = grad.widen()
    for dim, resampling in enumerate(_resamplings(g, mode, source, grad.shape, settings), 2):
        if (factor := resampling.factor) is None:
            grad = _scattered_gradient(resampling, grad, dim)
        elif factor > 1:
            grad = _gathered_gradient(resampling, factor, grad, dim)
    return grad


MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest_exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
}
for _name, _mode in MODES.items():
    rule(getattr(aten, _name).default)(partial(upsample, _mode))
    rule(getattr(aten, f"{_name}_backward").default)(partial(upsample_backward, _mode))
