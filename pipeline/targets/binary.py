"""What goes into Triton's compile step, and what comes out."""

from typing import NamedTuple

# Starting early halves the rate at which programs start, so only grids up to this size do.
MAX_EARLY_PROGRAMS = 16384


class Request(NamedTuple):
    ttir: str
    warps: int
    target: str
    options: tuple[tuple[str, int | None], ...] = ()  # Triton's, for a user's kernel


class Binary(NamedTuple):
    name: str
    ptx: str
    cubin: bytes
    threads: int  # in each program
    shared_bytes: int
    waits: bool = False  # for the kernel before it, so that it may be started early
