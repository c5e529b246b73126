"""The one module that imports the MLIR bindings, and the remedies for their traps.

All work on IR happens inside `with session():`. Handles to ops and values dangle after an erase or
a native pass, so maps keyed on them never outlive either.
"""

import importlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, TypeAlias

from torch_mlir import ir as mlir
from torch_mlir.dialects import arith, ext
from torch_mlir.dialects._ods_common import _cext
from torch_mlir.passmanager import PassManager

from pipeline import forks
from pipeline.errors import InvalidIRError

__all__ = ["PassManager", "ext", "mlir"]

Module: TypeAlias = mlir.Module
Op: TypeAlias = mlir.Operation
Block: TypeAlias = mlir.Block
Value: TypeAlias = mlir.Value
Type: TypeAlias = mlir.Type
Location: TypeAlias = mlir.Location

DIALECTS = ("graph", "kern", "host", "tt")
UPSTREAM_DIALECTS = ("arith", "math", "scf", "func", "gpu", "irdl")

# PyTorch compiles backward graphs on another thread, and the bindings are not thread-safe.
_lock = forks.waited_for(threading.RLock())


def _unverified_pass_manager() -> PassManager:
    manager = PassManager()
    manager.enable_verifier(False)
    return manager


@cache
def _context() -> Any:
    context = mlir.Context(load_on_create_dialects=UPSTREAM_DIALECTS)
    context.enable_multithreading(False)  # it deadlocks with Python verifiers
    # Without the prefix, each touch of one of our ops searches the import path again.
    _cext.globals.append_dialect_search_prefix("pipeline.dialects")
    # IRDL's verifier refuses the dot in "reduce.return", a name that Triton fixes.
    ext.PassManager = _unverified_pass_manager
    try:
        with context, mlir.Location.unknown():
            for name in DIALECTS:
                importlib.import_module(f"pipeline.dialects.{name}").Dialect.load()
    finally:
        ext.PassManager = PassManager
    return context


@contextmanager
def session() -> Iterator[Any]:
    """Holds the process-wide lock and enters the process-wide context, which it yields."""
    with _lock, _context() as context, mlir.Location.unknown():
        yield context


# Types and attributes. Types are named by their text, such as "f32" or "index".


@lru_cache(maxsize=16384)
def type_(text: str) -> Type:
    return mlir.Type.parse(text)


@lru_cache(maxsize=16384)
def type_name(of: Type) -> str:
    return str(of)


def type_of(value: Value) -> str:
    return type_name(value.type)


def attribute(value: Any) -> Any:
    """The attribute for a Python value. Integers become i64 and floats f64."""
    match value:
        case str():
            return mlir.StringAttr.get(value)
        case bool():
            return mlir.BoolAttr.get(value)
        case int():
            return mlir.IntegerAttr.get(type_("i64"), value)
        case float():
            return mlir.FloatAttr.get(type_("f64"), value)
        case list() | tuple():
            return mlir.ArrayAttr.get([attribute(item) for item in value])
        case dict():
            return mlir.DictAttr.get({key: attribute(item) for key, item in value.items()})
    return value


def rounded(number: float, type: str) -> float:
    """The nearest value of a float type."""
    return mlir.FloatAttr.get(type_(type), float(number)).value


def python(attr: Any) -> Any:
    """The inverse of `attribute`, with tuples for arrays."""
    if isinstance(attr, mlir.ArrayAttr):
        return tuple(map(python, attr))
    if isinstance(attr, mlir.DictAttr):
        return {attr[i].name: python(attr[i].attr) for i in range(len(attr))}
    return getattr(attr, "value", attr)


def get(op: Op, name: str, default: Any = None) -> Any:
    """An op's attribute as a Python value."""
    attr = op.attributes.get(name)
    return default if attr is None else python(attr)


def put(op: Op, **attributes: Any) -> None:
    for name, value in attributes.items():
        op.attributes[name] = attribute(value)


def take(op: Op, name: str) -> Any:
    """Removes an attribute and returns its value; None if the op lacks it."""
    if (value := get(op, name)) is not None:
        del op.attributes[name]
    return value


# Reading IR


def body(op: Op, region: int = 0) -> Block:
    return op.regions[region].blocks[0]


def blocks(op: Op) -> list[Block]:
    """The blocks of all the op's regions."""
    return [block for region in op.regions for block in region.blocks]


def ops(block: Block) -> list[Op]:
    """A snapshot of a block's ops, so that the caller may move and erase them."""
    return [op.operation for op in block.operations]


def walk(op: Op) -> Iterator[Op]:
    """The ops nested in `op`, each before its own contents.

    The caller may erase the op in hand if it has no regions, but no op that is still to come.
    """
    for block in blocks(op):
        for inner in ops(block):
            has_regions = len(inner.regions)  # an erased op cannot be asked
            yield inner
            if has_regions:
                yield from walk(inner)


def top_level(module: Module, name: str) -> list[Op]:
    return [op for op in ops(module.body) if op.name == name]


def definition(value: Value) -> Op | None:
    """The op that defines `value`; None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, mlir.Block) else owner.operation


def made_by(value: Value, name: str) -> Op | None:
    """The op that defines `value`, if it has this name."""
    op = definition(value)
    return op if op is not None and op.name == name else None


def constant_of(value: Value) -> Any:
    """The number that an `arith.constant` defines; None for any other value."""
    op = made_by(value, "arith.constant")
    return get(op, "value") if op else None


def names(op: Op) -> Callable[[Value], str]:
    """Gives each value in `op` the name that it has when `op` is printed."""
    state = mlir.AsmState(op, use_local_scope=True)
    return lambda value: value.get_name(state)


def predicate(op: Op) -> str:
    """The relation that an `arith.cmpi` or `arith.cmpf` tests, such as "slt"."""
    kind = arith.CmpIPredicate if op.name == "arith.cmpi" else arith.CmpFPredicate
    return str(kind(get(op, "predicate")))


def is_used(value: Value) -> bool:
    return next(iter(value.uses), None) is not None


def source_location(label: str, file: str | None = None, line: int = 0) -> Location:
    """Where an op came from: the PyTorch op's name, and the user's source line if known."""
    place = mlir.Location.file(file, line, 0) if file else mlir.Location.unknown()
    return mlir.Location.name(label, place)


def source_of(location: Location) -> tuple[str, str | None, int]:
    """The inverse of `source_location`."""
    label = ""
    if isinstance(location, mlir.NameLoc):
        label, location = location.name_str, location.child_loc
    if isinstance(location, mlir.FileLineColLoc):
        return label, location.filename, location.start_line
    return label, None, 0


# Building IR


class Builder:
    """Creates ops at the end of a block, or before an op, at the location `self.location`."""

    def __init__(self, where: Block | Op, location: Location | None = None) -> None:
        self.point = mlir.InsertionPoint(where)
        self.location = location or mlir.Location.unknown()

    def op(
        self,
        name: str,
        operands: Sequence[Value] = (),
        results: Iterable[str | Type] = (),
        attributes: Mapping[str, Any] | None = None,
        regions: int = 0,
    ) -> Op:
        return mlir.Operation.create(
            name,
            [type_(t) if isinstance(t, str) else t for t in results],
            operands,
            {key: attribute(value) for key, value in attributes.items()} if attributes else None,
            None,
            regions,
            self.location,
            self.point,
        ).operation

    def value(
        self, name: str, operands: Sequence[Value], result: str | Type, /, **attrs: Any
    ) -> Value:
        return self.op(name, operands, [result], attrs).result

    def constant(self, number: float, type: str) -> Value:
        if type[0] in "fb":
            attr = mlir.FloatAttr.get(type_(type), float(number))
        else:
            half = 1 << (63 if type == "index" else int(type[1:]) - 1)
            attr = mlir.IntegerAttr.get(type_(type), (int(number) + half) % (2 * half) - half)
        return self.value("arith.constant", (), type, value=attr)

    def arith(self, name: str, *operands: Value | float) -> Value:
        """`arith("addi", x, 1)`. The result, and any number, has the type of the last value."""
        type = type_of([x for x in operands if not isinstance(x, int | float)][-1])
        values = [self.constant(x, type) if isinstance(x, int | float) else x for x in operands]
        return self.value(f"arith.{name}", values, type)

    def clone(self, op: Op) -> Op:
        """A deep copy, with the original's operands."""
        return op.clone(ip=self.point).operation

    def block(self, op: Op, arguments: Iterable[str | Type] = (), region: int = 0) -> Block:
        """Gives one of the op's empty regions its block."""
        types = [type_(t) if isinstance(t, str) else t for t in arguments]
        return mlir.Block.create_at_start(op.regions[region], types, [self.location] * len(types))


def new_module(*contents: Op) -> Module:
    """A module that holds a copy of each of `contents`."""
    module = mlir.Module.create()
    for op in contents:
        Builder(module.body).clone(op)
    return module


def function_type(inputs: Iterable[Type], results: Iterable[Type] = ()) -> Any:
    return mlir.TypeAttr.get(mlir.FunctionType.get(list(inputs), list(results)))


def erase(op: Op) -> None:
    """Erases an unused op. The bindings would also erase a used one, and crash later."""
    assert not any(is_used(result) for result in op.results), f"{op.name} is still used"
    op.erase()


def replace(op: Op, values: Sequence[Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


# Text, verification and upstream passes


def text(ir: Module | Op, locations: bool = False, **flags: bool) -> str:
    """`flags` are those of the bindings' `get_asm`."""
    return ir.operation.get_asm(enable_debug_info=locations, assume_verified=True, **flags)


def unescaped(string: str) -> str:
    """The contents of a printed string, in which an unusual byte is two hexadecimal digits."""

    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if escape[1] else escape[2]

    return re.sub(rb"\\(?:([0-9A-F]{2})|(.))", byte, string.encode()).decode(errors="replace")


def error(op: Op, message: str) -> InvalidIRError:
    """The exception for IR that a pass cannot take, located at `op`."""
    _, file, line = source_of(op.location)
    column = op.location.start_col if isinstance(op.location, mlir.FileLineColLoc) else 0
    place = f"{file}:{line}:{column}: " if file else ""
    return InvalidIRError(f"{place}error: '{op.name}' op {message}")


@contextmanager
def _diagnosed() -> Iterator[None]:
    try:
        yield
    except mlir.MLIRError as failure:
        raise InvalidIRError(str(failure)) from failure


def parse(source: str) -> Module:
    with _diagnosed():
        return mlir.Module.parse(source)


def verify(module: Module) -> None:
    with _diagnosed():
        module.operation.verify()


def run_upstream(module: Module, passes: str) -> None:
    """Runs upstream passes, such as "canonicalize,cse". Every handle into `module` dangles."""
    manager = PassManager.parse(f"builtin.module({passes})")
    manager.enable_verifier(False)
    with _diagnosed():
        manager.run(module.operation)
