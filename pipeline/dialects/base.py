"""What the dialects share: element types, memory effects and the verifier's plumbing."""

from typing import Any

from pipeline import ir
from pipeline.dialects.fields import Operands, Results
from pipeline.ir import ext, mlir

# Element types that kernels can hold, with their sizes in bytes.
ELEMENT_BYTES = {
    "i1": 1,
    **{f"{sign}{bits}": bits // 8 for sign in ("i", "ui") for bits in (8, 16, 32, 64)},
    "f8E4M3FN": 1,
    "f8E5M2": 1,
    "f16": 2,
    "bf16": 2,
    "f32": 4,
    "f64": 8,
}


def is_float(dtype: str) -> bool:
    return dtype[0] in "fb"


Pure = ext.Pure


class Reads(mlir.MemoryEffectsOpInterface):
    """`cse` merges reads up to the next write. An op that declares no effect may do anything."""

    @staticmethod
    def get_effects(op: ir.Op, effects: Any) -> None:
        effects.append(mlir.MemoryEffect.Read)


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


class CheckedDialect(ext.Dialect, name=""):
    """A base for dialects. An op's method `check`, which raises ValueError, joins its verifier."""

    @classmethod
    def load(cls) -> None:
        for op_class in cls.operations:
            if hasattr(op_class, "check"):
                _add_verifier(op_class)
        super().load()


def _add_verifier(cls: Any) -> None:
    # IRDL wants all values of a variadic field to have the type of the first, and cannot be told
    # otherwise. It runs between these two hooks, so the types are hidden from it meanwhile.
    is_variadic = any(field in (Operands, Results) for field in cls.__annotations__.values())
    hidden: list[list[tuple[ir.Value, ir.Type]]] = []  # a stack, as ops may nest

    def verify_invariants(view: Any) -> bool:
        hidden.append([(value, value.type) for value in (*view.operands, *view.results)])
        for value, _ in hidden[-1]:
            value.set_type(ir.type_("none"))
        return True

    # This hook runs after operands are counted and attributes found.
    def verify_region_invariants(view: Any) -> bool:
        for value, type in hidden.pop() if is_variadic else ():
            value.set_type(type)
        try:
            cls.check(view)
        except ValueError as failure:
            view.location.emit_error(f"'{cls.OPERATION_NAME}' op {failure}")
            return False
        except (TypeError, KeyError, IndexError, AttributeError, RuntimeError):
            view.location.emit_error(f"'{cls.OPERATION_NAME}' op has malformed attributes")
            return False
        return True

    if is_variadic:
        cls.verify_invariants = verify_invariants
    cls.verify_region_invariants = verify_region_invariants
