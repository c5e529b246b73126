"""How each op of a kernel treats lanes. Analyses, passes and proofs all ask this one table.

A *lane-wise* op computes each lane from that lane alone, as all of `arith` and `math` do. A
*cross-lane* op combines the lanes along the `axes` that it names. Any other op is an error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

from pipeline import ir

AxisSet: TypeAlias = frozenset[Any]  # the analyses number axes, and the proofs name them


class DeadLanes(Enum):
    """What an op's operands must hold in the lanes of its axes that lie outside the tensor."""

    IDENTITY = "the identity of its kind, since every lane counts towards every result"
    ANYTHING = "anything, since a result depends only on the lanes up to its own"


@dataclass(frozen=True)
class CrossLane:
    # From the axes that the op names and those of each operand, the axes of each result.
    result_axes: Callable[[AxisSet, Sequence[AxisSet]], list[AxisSet]]
    dead_lanes: DeadLanes


def _without_own(own: AxisSet, operands: Sequence[AxisSet]) -> list[AxisSet]:
    return [frozenset().union(*operands) - own] * len(operands)


def _with_own(own: AxisSet, operands: Sequence[AxisSet]) -> list[AxisSet]:
    return [own.union(*operands)] * len(operands)


def _of_product(own: AxisSet, operands: Sequence[AxisSet]) -> list[AxisSet]:
    return [((operands[0] | operands[1]) - own).union(*operands[2:])]


CROSS_LANE = {
    "kern.contract": CrossLane(_of_product, DeadLanes.IDENTITY),
    "kern.reduce": CrossLane(_without_own, DeadLanes.IDENTITY),
    "kern.scan": CrossLane(_with_own, DeadLanes.ANYTHING),
}
LANE_WISE = {
    *("kern.axis", "kern.part", "kern.program_id", "kern.lane", "kern.index", "kern.clamp"),
    *("kern.pick", "kern.advance", "kern.math"),
    *("kern.load", "kern.store", "kern.assert", "kern.barrier"),
}


def cross_lane(op: ir.Op) -> CrossLane | None:
    """The table's entry for an op without regions, or None if it is lane-wise."""
    name = op.name
    if name in LANE_WISE or name.startswith(("arith.", "math.")):
        return None
    if name not in CROSS_LANE:
        raise ir.error(op, "is not supported in a kernel: nothing says how it treats lanes")
    return CROSS_LANE[name]
