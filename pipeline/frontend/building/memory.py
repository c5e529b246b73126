"""Tensors with the layout that eager gives them. Memory is allocated only once it is needed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from pipeline import ir
from pipeline.dialects import graph, host
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx import dtypes
from pipeline.symbolic import Expr, ExprLike, dot, expr

if TYPE_CHECKING:
    from pipeline.frontend.building.builder import Builder


@dataclass(frozen=True)
class Layout:
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def type(self) -> str:
        name = dtypes.NAMES[self.dtype]
        return str(host.Buffer(self.shape, self.strides, name, str(self.device)))


@dataclass(eq=False)
class Storage:
    """The memory that a tensor and its views share."""

    layout: Layout
    buffer: ir.Value | None = None
    computed: ir.Value | None = None  # its contents as a `graph` value, until it is mutated
    version: int = 0  # counts mutations

    def mutated(self) -> None:
        self.computed = None
        self.version += 1


class Placed(Tensor):
    """A tensor at `offset` elements into a storage. Every tensor of the FX graph is one."""

    def __init__(
        self,
        g: Builder,
        storage: Storage,
        layout: Layout | None = None,
        offset: ExprLike = 0,
        value: ir.Value | None = None,
    ) -> None:
        self.layout = layout or storage.layout
        super().__init__(g, value, self.layout.shape, self.layout.dtype)
        self.storage, self.offset = storage, expr(offset)
        self._version = storage.version
        self._buffer: ir.Value | None = None

    @property
    def value(self) -> ir.Value:
        if self._value is None or self._version != self.storage.version:
            self._value, self._version = self._read(), self.storage.version
        return self._value

    def _read(self) -> ir.Value:
        if self.layout.device != self.g.device:
            return self.g.item(self).value
        type = graph.Tensor(self.shape, dtypes.NAMES[self.dtype])
        return self.g.ir.value("graph.read", [self.buffer], str(type))

    @property
    def buffer(self) -> ir.Value:
        """This tensor in memory."""
        storage, build = self.storage, self.g.ir
        if storage.buffer is None:
            storage.buffer = build.value("host.alloc", [], storage.layout.type)
            build.op("graph.write", [storage.buffer, storage.computed])
        if self.layout == storage.layout and self.offset == 0:
            return storage.buffer
        if self._buffer is None:
            self._buffer = self.new_view()
        return self._buffer

    def new_view(self, **attributes: int) -> ir.Value:
        """A new view, once the storage has its buffer."""
        source, offset = self.storage.buffer, str(self.offset)
        return self.g.ir.value("host.view", [source], self.layout.type, offset=offset, **attributes)

    def strided(self, layout: Layout, offset: ExprLike = 0) -> Placed:
        """A view of this memory, starting `offset` of its own elements after this tensor."""
        start = self.offset * self.dtype.itemsize // layout.dtype.itemsize
        return Placed(self.g, self.storage, layout, start + offset)

    def seems_to_leave_storage(self) -> bool:
        """Whether, at typical sizes, it ends past what this graph knows of its storage."""

        def end(layout: Layout, start: ExprLike) -> int:
            last = dot([size - 1 for size in layout.shape], layout.strides) + start
            return (self.g.bounds.hint(last) + 1) * layout.dtype.itemsize

        is_empty = self.g.bounds.hint(self.numel) == 0
        return not is_empty and end(self.layout, self.offset) > end(self.storage.layout, 0)

    def same_memory(self, other: Tensor) -> bool:
        """Whether each element of `other` is at the very address of this tensor's."""
        if not isinstance(other, Placed) or other.storage is not self.storage:
            return False
        return other.offset == self.offset and self.has_layout(other.layout)

    def has_layout(self, layout: Layout) -> bool:
        if (layout.shape, layout.dtype) != (self.shape, self.dtype):
            return False
        steps = zip(self.shape, self.layout.strides, layout.strides)
        return all(size == 1 or mine == theirs for size, mine, theirs in steps)
