"""A line on the terminal that says what a long compile is doing. Anywhere else there is none."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_QUIET_SECONDS = 3.0
_REFRESH_SECONDS = 0.25
_ERASE_LINE = "\r\x1b[K"

_showing = threading.Lock()  # there is one line, however many threads compile
_activity = [""]


def note(activity: str) -> None:
    _activity[0] = activity


@contextmanager
def shown(activity: str) -> Iterator[None]:
    note(activity)
    stream = sys.stderr
    if not _is_terminal(stream) or not _showing.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_show, args=(stream, done), daemon=True)
    try:
        thread.start()
        yield
    finally:
        done.set()
        _showing.release()
        thread.join()


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # it is absent, or closed
        return False


def _show(stream: TextIO, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return
    with suppress(OSError, ValueError):
        while not done.is_set():
            line = f"pipeline: {_activity[0]} ({time.monotonic() - start:.0f} s)"
            print(_ERASE_LINE + line, end="", file=stream, flush=True)
            done.wait(_REFRESH_SECONDS)
        print(_ERASE_LINE, end="", file=stream, flush=True)
