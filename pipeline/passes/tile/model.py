"""Predicts the time of a kernel under a schedule, by pricing its `demands` in the cost model."""

from pipeline.cost import total_us
from pipeline.passes.tile.demands import Tally
from pipeline.passes.tile.layout import Schedule
from pipeline.passes.tile.streams import Traffic
from pipeline.targets.prices import KERNEL_US
from pipeline.targets.target import Target


def predicted_us(traffic: Traffic, target: Target, schedule: Schedule) -> float:
    return KERNEL_US + total_us(Tally(traffic, target, schedule).demands())


def least_us(traffic: Traffic, target: Target) -> float:
    """What no schedule can beat."""
    memory = {"loads": 0.0, "stores": 0.0}
    for stream in traffic.streams:
        memory["stores" if stream.access.stores else "loads"] += stream.bytes / target.bytes_per_us
    return KERNEL_US + total_us({"memory": memory})
