"""Descriptions of GPUs. A `Target` is all that a pass knows of the machine."""

import re
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import NamedTuple

# By function and operand type. Any other function has its C name behind the library's prefix.
_LIBDEVICE = {
    ("sqrt", "f32"): "__nv_fsqrt_rn",
    ("sqrt", "f64"): "__nv_dsqrt_rn",
    ("int_to_float", "i32"): "__nv_int2float_rn",
    ("int_to_float", "i64"): "__nv_ll2float_rn",
    ("uint_to_float", "i32"): "__nv_uint2float_rn",
    ("uint_to_float", "i64"): "__nv_ull2float_rn",
}


@cache
def _triton_version() -> str:
    """Read without the import, which is slow. Empty for a build under another name."""
    return next((found.version for found in metadata.distributions(name="triton")), "")


class TensorCores(NamedTuple):
    """Their nominal speed, and the least tile of a product that reaches it."""

    teraflops: int  # on dense 16-bit floats, with sums in float32
    rows: int = 16
    warps: int = 1
    columns: int = 8
    depth_bytes: int = 32  # along the contracted axis


@dataclass(frozen=True)
class Target:
    name: str
    multiprocessors: int
    l2_bytes: int
    bytes_per_us: int  # of memory, in practice
    shared_bytes: int  # that one program may ask for
    tensor_cores: TensorCores
    warp: int = 32  # threads
    max_warps: int = 32  # in a program
    max_programs: int = 32  # on a multiprocessor at once
    max_grid_yz: int = 65535
    registers: int = 65536  # on each multiprocessor
    thread_registers: int = 255
    line_bytes: int = 128  # that memory serves best in one piece
    launch_us: float = 2.0  # the least time that one more kernel takes

    def __str__(self) -> str:
        return self.name

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_"))

    @property
    def starts_early(self) -> bool:
        """Whether a kernel can be launched while the one before it is still running."""
        return self.capability >= 90

    @property
    def has_bfloat16(self) -> bool:
        """Whether one instruction rounds to it."""
        return self.capability >= 80

    @property
    def threads_fill_first_dimension(self) -> bool:
        """Of a tile's dimensions without adjacent elements. From Triton 3.7 on it is the last."""
        return _triton_version().startswith("3.6.")

    def math_symbol(self, fn: str, type: str) -> str | None:
        """The name of a function on operands of `type` in the GPU's math library, if it has it."""
        regular = {"f32": f"__nv_{fn}f", "f64": f"__nv_{fn}"}
        return _LIBDEVICE.get((fn, type), regular.get(type))


TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", 40, 4 << 20, 270_000, 64 << 10, TensorCores(65)),
        Target("sm_80", 108, 40 << 20, 1_700_000, 163 << 10, TensorCores(312)),
        Target("sm_86", 82, 6 << 20, 800_000, 99 << 10, TensorCores(71)),
        Target("sm_89", 128, 72 << 20, 900_000, 99 << 10, TensorCores(165)),
        Target("sm_90", 132, 50 << 20, 3_000_000, 227 << 10, TensorCores(989, 64, 4)),
        Target("sm_100", 148, 126 << 20, 7_000_000, 227 << 10, TensorCores(2250, 128, 4)),
        Target("sm_120", 170, 96 << 20, 1_500_000, 99 << 10, TensorCores(209)),
    )
}
DEFAULT = TARGETS["sm_90"]


@cache
def describe(name: str) -> Target:
    """The GPU of a name such as "sm_90". One that is not listed is like the one before it."""
    capability = int(name[3:]) if re.fullmatch(r"sm_[1-9][0-9]{1,2}", name) else 0
    if not (older := [known for known in TARGETS.values() if known.capability <= capability]):
        listed = ", ".join(TARGETS)
        raise ValueError(f"unknown target {name!r}; the targets are {listed} and later ones")
    return replace(older[-1], name=name)
