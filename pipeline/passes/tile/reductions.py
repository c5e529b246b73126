"""Reductions over tiles: within each lane through a loop, then once across lanes and pieces."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from pipeline import ir
from pipeline.scalar_code.combiners import (
    EXPONENTIALS,
    Arithmetic,
    State,
    across_lanes,
    combine,
    identity,
)


@dataclass(frozen=True)
class Partial:
    """A state in each lane of the tile's `axes`. Where `live` fails, it is garbage."""

    state: State
    axes: Sequence[int]
    live: ir.Value | None = None


def _masked(build: ir.Builder, kind: str, state: State, live: ir.Value | None) -> State:
    if live is None:
        return state
    neutral = identity(build, kind, [ir.type_of(value) for value in state])
    return [build.value("arith.select", [live, v, n], v.type) for v, n in zip(state, neutral)]


def _total(
    build: ir.Builder, kind: str, partials: list[Partial], term: Callable[[State], State]
) -> State:
    by_shape: dict[tuple[int, ...], list[State]] = defaultdict(list)
    for partial in partials:
        by_shape[tuple(partial.axes)].append(
            _masked(build, kind, term(partial.state), partial.live)
        )

    def joined(states: Iterable[State]) -> State:
        return reduce(lambda a, b: combine(build, kind, a, b), states)

    return joined(
        [across_lanes(build, kind, joined(same), axes) for axes, same in by_shape.items()]
    )


def accumulate(build: ir.Builder, kind: str, carried: State, new: Partial) -> State:
    """One iteration of a loop."""
    return combine(build, kind, carried, _masked(build, kind, new.state, new.live))


def contract(build: ir.Builder, op: ir.Op, factors: Partial, start: State) -> Partial:
    """Adds one tile's product to `start`. Both are zeroed, since 0 times garbage may be NaN."""
    zeroed = [_masked(build, "sum", [value], factors.live)[0] for value in factors.state]
    attributes = {"axes": factors.axes, "precision": ir.get(op, "precision")}
    return Partial([build.value(op.name, [*zeroed, *start], op.result.type, **attributes)], ())


def finish(
    build: ir.Builder,
    kind: str,
    partials: list[Partial],
    count: ir.Value | None,
    exact: bool = True,
) -> State:
    """Combines everything. `count` is that of "moments", where it is known beforehand."""
    op = Arithmetic(build)

    def total(term: Callable[[State], ir.Value], kind: str = "sum") -> ir.Value:
        return _total(build, kind, partials, lambda state: [term(state)])[0]

    if kind in EXPONENTIALS:
        top = total(lambda state: state[0], "max")
        shift = op.shift(top)
        return [
            top,
            total(lambda s: op("mul", op(EXPONENTIALS[kind], op("sub", s[0], shift)), s[1])),
        ]
    if kind == "moments":
        count = total(lambda state: state[2]) if count is None else count
        mean = op(
            "div" if exact else "fast_div",
            total(lambda state: op("mul", state[0], state[2])),
            op("max", count, 1),
        )

        def squares(state: State) -> ir.Value:
            delta = op("sub", state[0], mean)
            return op("add", op("mul", op("mul", delta, state[2]), delta), state[1])

        return [mean, total(squares), count]
    return _total(build, kind, partials, lambda state: state)
