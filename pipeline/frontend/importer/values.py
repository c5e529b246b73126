"""What the importer holds for each FX node, and the IR types that fake values stand for."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipeline import ir
from pipeline.dialects import host
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.memory import Layout, Placed, Storage
from pipeline.frontend.building.symbols import is_symbolic
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.nodes import storage_of


def is_strided(value: Any) -> bool:
    """Whether `value` is a tensor that a `Layout` describes in full."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return value.dtype in dtypes.NAMES and not value.is_conj() and not value.is_neg()


def shares_memory(a: Any, b: Any) -> bool:
    return (storage := storage_of(a)) is not None and storage is storage_of(b)


class Values(dict[Node, Any]):
    """For each node imported so far: a `Placed`, a number, an opaque `ir.Value`, or a list."""

    def __init__(self, g: Builder) -> None:
        self.g, self.symbols = g, g.symbols

    def lookup(self, arguments: Any) -> Any:
        """`arguments`, with each node's value in its place."""
        return map_arg(arguments, self.__getitem__)

    def layout(self, fake: torch.Tensor) -> Layout:
        shape, strides = (tuple(map(self.symbols.expr, n)) for n in (fake.shape, fake.stride()))
        return Layout(shape, strides, fake.dtype, fake.device)

    def type_of(self, fake: Any) -> str:
        if is_strided(fake):
            return self.layout(fake).type
        return host.scalar_type(self.symbols.expr(fake)) if is_symbolic(fake) else host.OBJECT

    def wrap(self, value: ir.Value, fake: Any) -> Any:
        """What to hold for an argument or a result of type `type_of(fake)`."""
        if is_strided(fake):
            return Placed(self.g, Storage(self.layout(fake), value))
        return fake if is_symbolic(fake) or isinstance(fake, int | float) else value
