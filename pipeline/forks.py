"""Makes `fork` wait for the compiles of other threads.

A child has only the thread that forked. It would wait for ever for a lock that another one held,
and would inherit the half-done work that the lock guards.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_PATIENCE_SECONDS = 10.0  # the holder of a lock may itself be waiting for the thread that forks

_locks: list[Any] = []
_forking = threading.local()


def waited_for(lock: Any) -> Any:
    """Returns the reentrant `lock`, which from now on no child finds held by a lost thread."""
    _locks.append(lock)
    return lock


def cached_property(function: Callable[[Any], Any]) -> Any:
    """Before Python 3.12, `functools.cached_property` holds a lock while it computes."""
    made = functools.cached_property(function)
    if hasattr(made, "lock"):
        waited_for(made.lock)
    return made


def _take_all() -> None:
    """It never waits for one lock while it holds another, so their order does not matter."""
    deadline, busy = time.monotonic() + _PATIENCE_SECONDS, _locks[:1]
    _forking.held = ExitStack()
    while busy and (left := deadline - time.monotonic()) > 0 and busy[0].acquire(timeout=left):
        with ExitStack() as held:
            held.callback(busy[0].release)
            busy = _take_free(held)
            if not busy:
                _forking.held = held.pop_all()


def _take_free(held: ExitStack) -> list[Any]:
    """Returns the locks that other threads hold."""
    busy = []
    for lock in _locks:
        if lock.acquire(blocking=False):
            held.callback(lock.release)
        else:
            busy.append(lock)
    return busy


def _release() -> None:
    _forking.held.close()


def _release_in_child() -> None:
    for lock in _take_free(_forking.held):
        lock._at_fork_reinit()
    _release()


os.register_at_fork(before=_take_all, after_in_parent=_release, after_in_child=_release_in_child)
