"""Pauses Python's garbage collector.

Importing and compiling make many objects that live on. The collector would walk them again and
again, together with all that the program has loaded, for a tenth of a first call's time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
