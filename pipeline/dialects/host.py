"""The `host` dialect: buffers, and what the CPU does with them, in a `func.func`.

Sizes are expressions over named symbols. A symbol gets its value from the first argument or result
whose type shows it. The function's `symbols` attribute gives each integer symbol's `min` and `max`,
where known, and a typical value, its `hint`.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pipeline import ir, symbolic
from pipeline.dialects.base import CheckedDialect, Pure, require
from pipeline.dialects.fields import Array, Operand, Operands, Result, Results, String
from pipeline.symbolic import Bounds, Expr


class Dialect(CheckedDialect, name="host"):
    pass


class BufferType(Dialect.Type, name="buffer"):
    """A strided PyTorch tensor: `!host.buffer<"4, s0", "s0, 1", f32, "cuda:0">`."""

    sizes: String
    strides: String
    dtype: Any
    device: String


class ScalarType(Dialect.Type, name="scalar"):
    """A Python number, equal to a symbol or an expression: `!host.scalar<"s0">`."""

    expression: String


class ObjectType(Dialect.Type, name="object"):
    """Any other Python object, which only calls can use."""


OBJECT = "!host.object"
# These ops do nothing that another could see, so they may stand anywhere before their users.
MOVABLE = ("host.alloc", "host.view", "host.constant")


@dataclass(frozen=True)
class Buffer:
    """The contents of a `!host.buffer` type."""

    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    dtype: str
    device: str

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(e.symbols for e in self.shape + self.strides))

    def __str__(self) -> str:
        sizes, strides = symbolic.join(self.shape), symbolic.join(self.strides)
        return f'!host.buffer<"{sizes}", "{strides}", {self.dtype}, "{self.device}">'


@lru_cache(maxsize=16384)
def _contents(type: ir.Type) -> Buffer | Expr | None:
    if isinstance(type, ScalarType):
        return symbolic.parse(String(type.expression).value)
    if not isinstance(type, BufferType):
        return None
    shape, strides = (symbolic.parse_list(String(p).value) for p in (type.sizes, type.strides))
    require(len(shape) == len(strides), "expects as many strides as sizes")
    return Buffer(shape, strides, str(type.dtype), String(type.device).value)


def contents(value: ir.Value) -> Buffer | Expr | None:
    """What a value's type says: a buffer's layout, a scalar's expression, or nothing."""
    return _contents(value.type)


def buffer_of(value: ir.Value) -> Buffer:
    found = _contents(value.type)
    if not isinstance(found, Buffer):
        raise ValueError(f"expects a buffer, found {value.type}")
    return found


def symbols_of(value: ir.Value) -> frozenset[str]:
    found = contents(value)
    return frozenset() if found is None else found.symbols


def scalar_type(value: Expr) -> str:
    return f'!host.scalar<"{value}">'


def bounds_of(function: ir.Op) -> Bounds:
    """What a function's `symbols` attribute says."""
    return declared_bounds(ir.get(function, "symbols", {}))


def declared_bounds(symbols: dict[str, dict[str, int]]) -> Bounds:
    bounds = Bounds()
    for name, known in symbols.items():
        bounds.declare(name, known.get("min"), known.get("max"), hint=known.get("hint"))
    return bounds


class AllocOp(Dialect.Operation, name="alloc"):
    """New, uninitialised memory, aligned to at least 16 bytes."""

    buffer: Result

    def check(self) -> None:
        buffer_of(self.result)


class ViewOp(Dialect.Operation, name="view", traits=[Pure]):
    """The memory of `source` in another layout or type, from `offset` elements after its start.

    The offset counts elements of the result's type. `source` is never itself a `host.view`.
    """

    source: Operand
    offset: String
    view: Result

    def check(self) -> None:
        symbolic.parse(ir.get(self, "offset"))
        source, view = buffer_of(self.operands[0]), buffer_of(self.result)
        require(source.device == view.device, "cannot change the device")
        require(not ir.made_by(self.operands[0], self.name), "expects a source that is no view")


class CallOp(Dialect.Operation, name="call"):
    """Has PyTorch run `target`: an overload such as "aten.mm.default", or a constant's name.

    `kind` is "library", "fallback" (an op for which no kernel was generated) or "host" (work on
    the CPU's scalars). `arguments` is JSON, `[args, kwargs]`, in which an object with one key
    stands for what JSON lacks: `{"operand": 0}`, `{"expr": "2*s0"}`, `{"float": "inf"}`,
    `{"device": "cpu"}`, `{"torch": "float32"}` or `{"constant": "name"}`. There is a result for
    each leaf of the nested tuples and lists returned, and a buffer is brought to its type's
    strides. `writes` lists the operands that the call changes. `aliases` gives, for each result,
    the operand whose memory it may share, or -1. Calls run in program order.
    """

    inputs: Operands
    target: String
    kind: String
    arguments: String
    writes: Array
    aliases: Array
    outputs: Results

    def check(self) -> None:
        kind = ir.get(self, "kind")
        require(kind in ("library", "fallback", "host"), f"has the unknown kind '{kind}'")
        try:
            args, kwargs = json.loads(ir.get(self, "arguments"))
            require(isinstance(args, list) and isinstance(kwargs, dict), "")
        except (ValueError, TypeError):
            raise ValueError("expects its arguments as JSON: [args, kwargs]") from None
        count, aliases = len(self.operands), ir.get(self, "aliases")
        require(all(0 <= i < count for i in ir.get(self, "writes")), "writes an unknown operand")
        require(len(aliases) == len(self.results), "expects one entry of 'aliases' for each result")
        require(all(-1 <= i < count for i in aliases), "aliases an unknown operand")
        for value in self.results:
            contents(value)


class EvalOp(Dialect.Operation, name="eval"):
    """Computes a number from symbols, by a Python expression that may use `math` and `torch`."""

    code: String
    number: Result

    def check(self) -> None:
        require(isinstance(contents(self.result), Expr), "expects a scalar result")


class ConstantOp(Dialect.Operation, name="constant", traits=[Pure]):
    """An object from the table of constants that accompanies the module; None for the key ""."""

    key: String
    constant: Result

    def check(self) -> None:
        require(not isinstance(contents(self.result), Expr), "expects a buffer or an object")


class LaunchOp(Dialect.Operation, name="launch"):
    """Runs the `kern.func` named `kernel` on the buffers' addresses, then the `scalars`."""

    buffers: Operands
    kernel: String
    scalars: String

    def check(self) -> None:
        symbolic.parse_list(ir.get(self, "scalars"))
        devices = {buffer_of(value).device for value in self.operands}
        require(len(devices) == 1, "expects buffers on exactly one device")


class FreeOp(Dialect.Operation, name="free"):
    """Drops the program's references to values that no later op uses."""

    dead: Operands

    def check(self) -> None:
        require(len(self.operands), "expects at least one value")
