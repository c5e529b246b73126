"""A batch of programs running in lockstep, and the blocks of steps that it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pipeline.runtime.interpreter.errors import Fault
from pipeline.runtime.interpreter.memory import Memory
from pipeline.runtime.interpreter.numbers import Array


def rows(x: Array, chosen: Array) -> Array:
    """The value in the chosen programs of its batch."""
    return x if len(x) == 1 else x[chosen]


@dataclass(slots=True)
class Frame:
    """The numbers of a batch's programs, and an array in the slot of each live SSA value."""

    memory: Memory
    programs: Array
    values: list[Any]

    def subset(self, chosen: Array, captured: Sequence[int]) -> "Frame":
        """The frame of the programs at positions `chosen`, which may read only `captured`."""
        values = self.values.copy()
        for slot in captured:
            values[slot] = rows(values[slot], chosen)
        return Frame(self.memory, self.programs[chosen], values)


# Takes the frame and an op's operands, and gives its results.
Action: TypeAlias = Callable[..., Sequence[Array]]


@dataclass(slots=True)
class Step:
    """An op. `run` is a function of the operands if `pure`, and otherwise an `Action`."""

    run: Callable[..., Any]
    pure: bool
    operands: list[int]
    results: list[int]
    place: str
    last_uses: list[int]  # freeing these keeps a batch's working set in the cache


@dataclass(slots=True)
class Block:
    arguments: list[int]
    steps: list[Step]
    results: list[int]  # the terminator's operands
    captured: list[int]  # the values from outside that it reads, constants aside

    def __call__(self, frame: Frame, *arguments: Array) -> list[Array]:
        values = frame.values
        for slot, value in zip(self.arguments, arguments):
            values[slot] = value
        for step in self.steps:
            operands = [values[slot] for slot in step.operands]
            if step.pure:
                values[step.results[0]] = step.run(*operands)
            else:
                try:
                    results = step.run(frame, *operands)
                except Fault as fault:
                    raise fault.at(step.place) from None
                for slot, value in zip(step.results, results):
                    values[slot] = value
            for slot in step.last_uses:
                values[slot] = None
        return [values[slot] for slot in self.results]


def merged(count: int, parts: Sequence[tuple[Array, Sequence[Array]]]) -> Sequence[Array]:
    """Joins the results of disjoint subsets of `count` programs, each given with its positions."""
    if len(parts) == 1:
        return parts[0][1]
    results = []
    for pieces in zip(*(values for _, values in parts)):
        shape = np.broadcast_shapes(*{piece.shape[1:] for piece in pieces})
        whole = np.empty((count, *shape), pieces[0].dtype)
        for (positions, _), piece in zip(parts, pieces):
            whole[positions] = piece
        results.append(whole)
    return results
