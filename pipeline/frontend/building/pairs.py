"""Complex tensors as pairs of real ones, since kernels have no complex types.

A complex `Placed` only names memory. Its storage is real if a kernel computes it, and has the two
parts along a last dimension of size 2.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from pipeline import symbolic
from pipeline.dialects.graph import position
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.elementwise import fma
from pipeline.frontend.building.memory import Layout, Placed, Storage
from pipeline.frontend.building.tensor import Operand, Tensor


@dataclass(frozen=True)
class Pair:
    real: Tensor
    imag: Tensor

    @staticmethod
    def of(g: Builder, z: Any, dtype: torch.dtype) -> Pair:
        """Any tensor or number, real or complex, with parts of `dtype`."""
        parts: tuple[Operand, Operand] = z, 0
        if isinstance(z, complex):
            parts = z.real, z.imag
        elif is_complex(z):
            parts = part(z, 0), part(z, 1)
        return Pair(g.tensor(parts[0], dtype), g.tensor(parts[1], dtype))

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Pair) -> Pair:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Pair(fma(a, c, -(b * d)), fma(a, d, b * c))

    def __truediv__(self, other: Pair) -> Pair:
        """By Smith's method, as in eager, which squares nothing that could overflow."""
        is_flat, by_zero = abs(other.real) >= abs(other.imag), other.real.eq(0) & other.imag.eq(0)
        top, bottom = (z.where(is_flat, Pair(z.imag, z.real)) for z in (self, other))
        ratio = bottom.imag / bottom.real
        scale = 1 / fma(bottom.imag, ratio, bottom.real)
        cross = fma(-top.real, ratio, top.imag)
        result = Pair(fma(top.imag, ratio, top.real) * scale, is_flat.where(cross, -cross) * scale)
        infinite = scale.g.tensor(torch.inf, scale.dtype)
        return Pair(self.real * infinite, self.imag * infinite).where(by_zero, result)

    def __abs__(self) -> Tensor:
        return self.real.apply("hypot", self.imag)

    def where(self, condition: Tensor, otherwise: Pair) -> Pair:
        real = condition.where(self.real, otherwise.real)
        return Pair(real, condition.where(self.imag, otherwise.imag))

    def joined(self, out: Layout) -> Tensor:
        """With the shape of `out`, and a last dimension for the two parts."""
        parts = (x.to(out.dtype.to_real()).expand(out.shape) for x in (self.real, self.imag))
        return self.real.g.cat([x.unsqueeze(-1) for x in parts], -1)

    def placed(self, out: Layout) -> Placed:
        return Placed(self.real.g, Storage(_as_real(out), computed=self.joined(out).value), out)


def is_complex(x: Any) -> bool:
    return isinstance(x, Placed | Layout | torch.Tensor) and x.dtype.is_complex


def part(z: Placed, number: int) -> Placed:
    """The real part, for 0, or the imaginary one."""
    both = _as_real(z.layout)
    return _view(z, replace(both, shape=z.shape, strides=both.strides[:-1]), number)


def interleaved(z: Placed) -> Placed:
    return _view(z, _as_real(z.layout), 0)


def _as_real(layout: Layout) -> Layout:
    strides = (*(2 * step for step in layout.strides), symbolic.expr(1))
    return Layout((*layout.shape, symbolic.expr(2)), strides, layout.dtype.to_real(), layout.device)


def _view(z: Placed, layout: Layout, offset: int) -> Placed:
    """Real elements of the memory of `z`. If that is dense and computed, they need no load."""
    g, view, whole = z.g, z.strided(layout, offset), z.storage.layout
    dims = [dim for dim, size in enumerate(whole.shape) if size != 1]
    dims.sort(key=lambda dim: -g.bounds.hint(whole.strides[dim]))
    sizes = [whole.shape[dim] for dim in dims]
    is_dense = [whole.strides[dim] for dim in dims] == list(symbolic.dense_strides(sizes))
    if z.storage.computed is None or whole.dtype != layout.dtype or not is_dense or z.numel == 0:
        return view
    address = symbolic.dot(position(view.ndim), layout.strides) + view.offset
    found = dict(zip(dims, symbolic.unflatten(address, sizes)))
    index = [found.get(dim, 0) for dim in range(len(whole.shape))]
    value = Tensor(g, z.storage.computed, whole.shape, whole.dtype).view(view.shape, index).value
    return Placed(g, view.storage, layout, view.offset, value)
