"""What goes into Triton's compile step, and what comes out."""

from typing import NamedTuple


class Request(NamedTuple):
    ttir: str
    warps: int
    target: str


class Binary(NamedTuple):
    name: str
    ptx: str
    cubin: bytes
    threads: int  # in each program
    shared_bytes: int
