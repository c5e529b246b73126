"""`pipeline.explain`: what the compiler makes of a function, and why."""

import os
from pathlib import Path
from typing import Any

from pipeline import progress
from pipeline.report import data, page, text
from pipeline.report.capture import Capture
from pipeline.report.facts import Facts, read_facts
from pipeline.torch_private import explaining


class Report:
    """Print it, `save` it as a page, or read its data with `to_dict`."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._text = text.render(facts)

    def __repr__(self) -> str:
        return self._text

    def to_dict(self) -> dict[str, Any]:
        """What the report says, as data that `json.dumps` takes."""
        return data.render(self._facts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file, with the fusion graph and the source, IR and PTX side by side."""
        Path(path).write_text(page.render(self._facts), "utf-8", "replace")


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Compiles `fn(*args, **kwargs)` and reports where its time goes, and on each of its steps.

    `fn` is a function or a module. If it comes from `pipeline.compile`, its settings apply. It is
    called once, and what that does to tensors, modules and random generators is undone.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"explain() takes a function or a module, not {fn!r}")
    original, _ = explaining.compile_settings(fn)
    capture = Capture(fn, args, kwargs)
    with progress.shown("explaining"):
        return Report(read_facts(getattr(original, "__name__", type(original).__name__), capture))
