"""The parts of a `host.call`, and which ops count as library calls or as collectives."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipeline import ir
from pipeline.frontend.building.memory import Placed
from pipeline.frontend.building.symbols import Symbols, is_symbolic

_LIBRARY = {
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_addmm_activation"),
    *("_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm"),
    *("_weight_int4pack_mm", "convolution", "_convolution", "convolution_backward", "sort", "topk"),
}
# Namespaces of PyTorch's own tensor ops. The others hold collectives and users' ops.
_BUILT_IN = ("aten", "prims", "quantized", "quantized_decomposed", "higher_order")


def is_built_in(target: Any) -> bool:
    return getattr(target, "namespace", "aten") in _BUILT_IN


def is_library(target: Any) -> bool:
    name = getattr(getattr(target, "overloadpacket", None), "__name__", "")
    return not is_built_in(target) or name in _LIBRARY or "attention" in name


def is_collective(target: Any) -> bool:
    """Whether an op starts a transfer, which goes on until `wait_tensor` is given its result."""
    return getattr(target, "namespace", "") == "_c10d_functional" and not _is_wait(target)


def _is_wait(target: Any) -> bool:
    return str(target) == "_c10d_functional.wait_tensor.default"


def awaited_inputs(node: Node) -> list[Node]:
    """The inputs of the collective that `node` waits for, if it does."""
    if not _is_wait(node.target):
        return []
    (source,) = node.all_input_nodes
    if source.target is operator.getitem:
        (source,) = source.all_input_nodes
    return source.all_input_nodes if is_collective(source.target) else []


def is_only_awaited(node: Node) -> bool:
    """Whether `node` is a collective whose results go straight to `wait_tensor`."""
    if not is_collective(node.target) or not node.users or node.meta.get("unbacked_bindings"):
        return False
    users = (user.users if user.target is operator.getitem else [user] for user in node.users)
    return all(_is_wait(user.target) for group in users for user in group)


class Call(NamedTuple):
    """What a `host.call` runs. By default its target and its tensors give it a name and a kind."""

    target: Any
    args: Any
    kwargs: Any
    name: str = ""
    kind: str = ""
    written: Sequence[Placed] = ()  # where the target has no schema to say so


class Constants:
    """The table of objects that accompanies a module."""

    def __init__(self) -> None:
        self.table: dict[str, Any] = {}

    def add(self, value: Any, name: str = "constant") -> str:
        for key, known in self.table.items():
            if known is value:
                return key
        key = f"{name}_{len(self.table)}" if name in self.table or name == "constant" else name
        self.table[key] = value
        return key


class Arguments:
    """A call's arguments, as the `arguments` attribute and the operands that it refers to."""

    def __init__(self, symbols: Symbols, constants: Constants, args: Any, kwargs: Any) -> None:
        self._symbols, self._constants = symbols, constants
        self.sources: list[Placed | ir.Value] = []
        named = {key: self._encode(value) for key, value in kwargs.items()}
        self.encoded = [self._encode(args), named]

    @property
    def operands(self) -> list[ir.Value]:
        return [source.buffer if isinstance(source, Placed) else source for source in self.sources]

    def position(self, source: Any) -> int:
        return next((at for at, known in enumerate(self.sources) if known is source), -1)

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Placed | ir.Value):
            if self.position(value) < 0:
                self.sources.append(value)
            return {"operand": self.position(value)}
        if isinstance(value, list | tuple):
            return [self._encode(item) for item in value]
        if is_symbolic(value):
            return {"expr": str(self._symbols.expr(value))}
        return literal(value) if is_literal(value) else {"constant": self._constants.add(value)}


def is_literal(value: Any) -> bool:
    kinds = torch.device | torch.dtype | torch.layout | torch.memory_format
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, kinds)


def literal(value: Any) -> Any:
    """As the `arguments` attribute holds it."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    return value
