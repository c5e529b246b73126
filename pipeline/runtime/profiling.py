"""Puts the user's source lines into `torch.profiler`'s traces.

While a profiler runs, a host function hands over to a twin, in which each launch and each call has
a range of its own, named like "relu_add_0 (model.py:12)". At other times it only reads a flag.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePath
from typing import Any

from pipeline import torch_private
from pipeline.runtime.plan import Step
from pipeline.runtime.source import Source


class Profiled:
    """The twin of the function in `source`, which must still be empty."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._ranges: list[tuple[int, int, str]] = []
        flag = f"{source.refer(torch_private.profiler_state)}.{torch_private.PROFILER_IS_ON}"
        source.line(f"if {flag}: return {source.refer(self)}.main(_arguments)")

    @contextmanager
    def labelling(self, step: Step) -> Iterator[None]:
        """Around the writing of a step's lines."""
        start = len(self._source.lines)
        yield
        if name := step.attributes.get("kernel") or step.attributes.get("target"):
            label = f"{name} ({PurePath(step.place).name})" if step.place else name
            self._ranges.append((start, len(self._source.lines), label))

    @cached_property
    def main(self) -> Callable[[list[Any]], list[Any]]:
        twin, enter = Source(), self._source.refer(torch_private.profiled_range)
        lines, done = self._source.lines, 1
        for start, end, label in self._ranges:
            twin.lines += lines[done:start]
            with twin.block(f"with {enter}({label!r}):"):
                twin.lines += lines[start:end]
            done = end
        twin.lines += lines[done:]
        defined: dict[str, Any] = {}
        exec(compile(twin.text(), "<pipeline host code>", "exec"), self._source.globals, defined)
        return defined["main"]
