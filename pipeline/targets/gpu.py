"""Descriptions of GPUs: all that the passes know of the machine."""

import re
from dataclasses import dataclass, replace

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
        Gpu("sm_80", 108, 40 << 20, 1_700_000),
        Gpu("sm_86", 82, 6 << 20, 800_000),
        Gpu("sm_89", 128, 72 << 20, 900_000),
        Gpu("sm_90", 132, 50 << 20, 3_000_000),
        Gpu("sm_100", 148, 126 << 20, 7_000_000),
        Gpu("sm_120", 170, 96 << 20, 1_500_000),
    )
}


def describe(target: str) -> Gpu:
    """The GPU for a name such as "sm_90". A minor revision borrows its family's description."""
    if target in GPUS:
        return GPUS[target]
    if re.fullmatch(r"sm_(87|101|103|110|121)", target):
        family = [gpu for gpu in GPUS.values() if gpu.capability < int(target[3:])][-1]
        return replace(family, name=target)
    raise ValueError(f"unknown target {target!r}; the targets are {', '.join(GPUS)}")
