"""What goes into Triton's compile step, and what comes out."""

from typing import NamedTuple

# Starting early halves the rate at which programs start, so only grids up to this size do.
MAX_EARLY_PROGRAMS = 16384
# Early programs go wherever there is room first, so a small grid would crowd into a few
# multiprocessors. With up to so many programs for each, it asks for shared memory to prevent that.
MOST_SPREAD_PROGRAMS = 4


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

    def spreading_bytes(self, programs: int, multiprocessors: int, room: int) -> int:
        """The shared memory to launch with, if each multiprocessor has so much `room`."""
        each = -(-programs // multiprocessors)
        spreads = self.waits and programs > 1 and each <= MOST_SPREAD_PROGRAMS
        return max(self.shared_bytes, room // (each + 1) if spreads else 0)
