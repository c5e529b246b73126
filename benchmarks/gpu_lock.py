"""A readers-writer lock on the GPU, among worker processes."""

import faulthandler
import fcntl
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

# A worker that hangs while it holds the GPU stalls all the others.
_MOST_SECONDS_HELD = 60


class GpuLock:
    """Timing takes the GPU `exclusive`, other work on it `shared`, and compiling has it `released`.

    The three nest in any order. It is a file lock, so a worker that dies lets go of it. One that
    stays too long in a state, waiting aside, prints its stack and exits.
    """

    def __init__(self, path: Path, device: str, timeout: float) -> None:
        self._file = path.open("a")
        self._device = device
        self._timeout = timeout
        self._mode = fcntl.LOCK_UN

    def _change(self, mode: int) -> None:
        if self._mode != fcntl.LOCK_UN and self._device == "cuda":
            torch.cuda.synchronize()
        faulthandler.cancel_dump_traceback_later()
        fcntl.flock(self._file, mode)
        self._mode = mode
        holds_gpu = mode != fcntl.LOCK_UN and self._device == "cuda"
        limit = min(self._timeout, _MOST_SECONDS_HELD) if holds_gpu else self._timeout
        faulthandler.dump_traceback_later(limit, exit=True)

    @contextmanager
    def _held(self, mode: int) -> Iterator[None]:
        before = self._mode
        self._change(mode)
        try:
            yield
        finally:
            self._change(before)

    def exclusive(self) -> AbstractContextManager[None]:
        return self._held(fcntl.LOCK_EX)

    def shared(self) -> AbstractContextManager[None]:
        return self._held(fcntl.LOCK_SH)

    def released(self) -> AbstractContextManager[None]:
        return self._held(fcntl.LOCK_UN)

    def suspend(self) -> Callable[[], None]:
        """`released` for a pair of callbacks: gives the function that takes the lock back."""
        before = self._mode
        self._change(fcntl.LOCK_UN)
        return lambda: self._change(before)

    def idle(self) -> None:
        """Stops the clock while the worker waits for a task."""
        faulthandler.cancel_dump_traceback_later()
