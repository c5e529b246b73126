"""Descriptions of GPUs: all that the passes know of the machine."""

import re
from dataclasses import dataclass, replace
from functools import cache

WARP = 32
MAX_WARPS = 32
MAX_GRID_YZ = 65535
# Starting early halves the rate at which programs start, so only grids up to this size do.
MAX_EARLY_PROGRAMS = 16384


@dataclass(frozen=True)
class Gpu:
    name: str
    multiprocessors: int
    l2_bytes: int
    bytes_per_us: int  # of memory, in practice
    shared_bytes: int  # that one program may ask for
    registers: int = 65536  # on each multiprocessor
    launch_us: float = 2.0  # the least time that one more kernel takes

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_"))

    @property
    def instructions_per_us(self) -> float:
        """Of single lanes, in practice: a multiprocessor issues 128 a cycle, at about 1.7 GHz."""
        return self.multiprocessors * 170_000

    @property
    def starts_early(self) -> bool:
        """Whether a kernel can be launched while the one before it is still running."""
        return self.capability >= 90


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("sm_75", 40, 4 << 20, 270_000, 64 << 10),
        Gpu("sm_80", 108, 40 << 20, 1_700_000, 163 << 10),
        Gpu("sm_86", 82, 6 << 20, 800_000, 99 << 10),
        Gpu("sm_89", 128, 72 << 20, 900_000, 99 << 10),
        Gpu("sm_90", 132, 50 << 20, 3_000_000, 227 << 10),
        Gpu("sm_100", 148, 126 << 20, 7_000_000, 227 << 10),
        Gpu("sm_120", 170, 96 << 20, 1_500_000, 99 << 10),
    )
}


@cache
def describe(target: str) -> Gpu:
    """The GPU for a name such as "sm_90". One that is not listed is like the one before it."""
    capability = int(target[3:]) if re.fullmatch(r"sm_[1-9][0-9]{1,2}", target) else 0
    if not (older := [gpu for gpu in GPUS.values() if gpu.capability <= capability]):
        known = ", ".join(GPUS)
        raise ValueError(f"unknown target {target!r}; the targets are {known} and later ones")
    return replace(older[-1], name=target)
