"""Graph breaks, and what each costs: the graphs that it ends and the ops that it leaves out."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch

from pipeline.report.places import Place
from pipeline.report.times import Time

_TORCH = torch.__path__[0] + "/"
_OURS = f"{Path(__file__).parents[1]}/"


class Uncompiled(NamedTuple):
    """An op that ran outside all graphs."""

    name: str
    place: Place | None
    time: Time


@dataclass
class Break:
    place: Place | None
    reason: str
    ended_runs: int = 0
    stored_bytes: int = 0  # the results of those runs
    storing_microseconds: float = 0.0  # to write them, and for another launch to read them
    uncompiled: list[Uncompiled] = field(default_factory=list)

    @property
    def microseconds(self) -> float:
        return self.storing_microseconds + sum(op.time.microseconds for op in self.uncompiled)


class Breaks:
    def __init__(self) -> None:
        self.uncompiled: list[Uncompiled] = []  # whether or not a break is to blame
        self._known: dict[tuple[Place | None, str], Break] = {}
        self._through: dict[Place, Break] = {}  # the last that was met in a call from each line

    def by_cost(self) -> list[Break]:
        return sorted(self._known.values(), key=lambda each: -each.microseconds)

    def note(self, reason: str, stack: list[Any]) -> None:
        places = _own_places(stack)
        summary = reason.strip().partition("\n")[0].rstrip(".")
        if detail := re.search(r"Explanation: (.*?)((?<!e\.g)\. |\.?$)", reason, re.MULTILINE):
            summary += f". {detail[1]}"
        key = places[-1] if places else None, summary
        found = self._known.setdefault(key, Break(*key))
        for place in places:
            self._through.pop(place, None)
            self._through[place] = found

    def ending(self, stack: list[Any]) -> Break | None:
        """The break that has just ended a graph with this stack."""
        places = _own_places(stack)
        return self._through.get(places[-1]) if places else None

    def note_op(self, name: str, time: Time) -> None:
        """For an op that is running now. The break to blame is on a line of the nearest caller."""
        callers = list(_callers())
        own = (place for place, _ in callers if not place.file.startswith((_TORCH, _OURS)))
        self.uncompiled.append(op := Uncompiled(name, next(own, None), time))
        for place, code in callers:
            lines = _lines(place.file, code)
            within = (found for at, found in reversed(self._through.items()) if at in lines)
            if culprit := self._through.get(place) or next(within, None):
                culprit.uncompiled.append(op)
                return


def _own_places(stack: list[Any]) -> list[Place]:
    own = [at for at in stack if not at.filename.startswith(_TORCH)] or stack
    return [Place(at.filename, at.lineno or 0) for at in own]


def _callers() -> Iterator[tuple[Place, CodeType]]:
    frame = inspect.currentframe()
    while frame:
        yield Place(frame.f_code.co_filename, frame.f_lineno or 0), frame.f_code
        frame = frame.f_back


@lru_cache(maxsize=256)
def _lines(file: str, code: CodeType) -> frozenset[Place]:
    return frozenset(Place(file, line) for *_, line in code.co_lines() if line)
