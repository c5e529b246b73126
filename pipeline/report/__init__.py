"""`pipeline.explain`: what the compiler makes of a function, and why."""

import os
from pathlib import Path
from typing import Any

from pipeline import progress
from pipeline.report import page, text
from pipeline.report.capture import Capture
from pipeline.report.facts import Facts, read_facts
from pipeline.torch_private import explaining


class Report:
    """Print it, or `save` it as a page."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._text = text.render(facts)

    def __repr__(self) -> str:
        return self._text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file, with the fusion graph and the source, IR and PTX side by side."""
        Path(path).write_text(page.render(self._facts), "utf-8", "replace")


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn(*args, **kwargs)` and reports on each kernel, library call and fallback.

    `fn` is a function or a module. If it comes from `pipeline.compile`, its settings apply. It is
    called once, and what that does to tensors, modules and random generators is undone.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"explain() takes a function or a module, not {fn!r}")
    original, _ = explaining.compile_settings(fn)
    capture = Capture(fn, args, kwargs)
    with progress.shown("explaining"):
        return Report(read_facts(getattr(original, "__name__", type(original).__name__), capture))
