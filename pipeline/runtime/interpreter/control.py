"""The `scf` and `cf` ops. Where the programs of a batch disagree, each subset goes its own way."""

from collections.abc import Sequence

import numpy as np

from pipeline.runtime.interpreter.errors import Fault
from pipeline.runtime.interpreter.frames import Action, Block, Frame, merged, rows
from pipeline.runtime.interpreter.numbers import Array


def run_if(blocks: Sequence[Block], frame: Frame, condition: Array) -> Sequence[Array]:
    if condition.all():
        return blocks[0](frame)
    if not condition.any():
        return blocks[1](frame) if len(blocks) > 1 else ()
    parts = [
        (chosen, block(frame.subset(chosen, block.captured)))
        for block, chosen in zip(blocks, (np.flatnonzero(condition), np.flatnonzero(~condition)))
    ]
    return merged(len(condition), parts)


def run_branch(blocks: Sequence[Block], frame: Frame, *operands: Array) -> Sequence[Array]:
    """Only an early `return` in a user's kernel makes one, so none leads back."""
    if len(blocks) == 1:
        return blocks[0](frame, *operands)
    condition = np.broadcast_to(operands[0], frame.programs.shape)
    split = 1 + len(blocks[0].arguments)
    ways = (condition, operands[1:split]), (~condition, operands[split:])
    for block, (taken, passed) in zip(blocks, ways):
        if len(chosen := np.flatnonzero(taken)):
            block(frame.subset(chosen, block.captured), *(rows(x, chosen) for x in passed))
    return ()


class _Loop:
    """The programs that are still in a loop, and the results of those that have left."""

    def __init__(self, frame: Frame, blocks: Sequence[Block]) -> None:
        self.frame = frame
        self.captured = list({slot for block in blocks for slot in block.captured})
        self.count = len(frame.programs)
        self.positions = np.arange(self.count)
        self.left: list[tuple[Array, Sequence[Array]]] = []

    def keep(self, staying: Array, results: Sequence[Array]) -> Array:
        """Lets the other programs leave with `results`, and gives the positions of the rest."""
        kept, leaving = np.flatnonzero(staying), np.flatnonzero(~staying)
        self.left.append((self.positions[leaving], [rows(x, leaving) for x in results]))
        self.positions = self.positions[kept]
        self.frame = self.frame.subset(kept, self.captured)
        return kept

    def finish(self, results: Sequence[Array]) -> Sequence[Array]:
        return merged(self.count, [*self.left, (self.positions, results)])


def run_for(
    blocks: Sequence[Block], frame: Frame, index: Array, end: Array, step: Array, *initial: Array
) -> Sequence[Array]:
    loop, carried = _Loop(frame, blocks), list(initial)
    while (running := index < end).any():
        if not running.all():
            kept = loop.keep(running, carried)
            index, end, step, *carried = (rows(x, kept) for x in (index, end, step, *carried))
        following = index + step
        if (following <= index).any():
            raise Fault("has a step that is not positive, or an index that overflows")
        carried = blocks[0](loop.frame, index, *carried)
        index = following
    return loop.finish(carried)


def run_while(blocks: Sequence[Block], frame: Frame, *initial: Array) -> Sequence[Array]:
    before, after = blocks
    loop, carried = _Loop(frame, blocks), list(initial)
    while True:
        running, *passed = before(loop.frame, *carried)
        if not running.any():
            return loop.finish(passed)
        if not running.all():
            kept = loop.keep(running, passed)
            passed = [rows(x, kept) for x in passed]
        carried = after(loop.frame, *passed)


RULES: dict[str, Action] = {
    "scf.if": run_if,
    "scf.for": run_for,
    "scf.while": run_while,
    "cf.br": run_branch,
    "cf.cond_br": run_branch,
}
