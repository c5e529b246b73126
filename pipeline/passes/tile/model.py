"""Predicts the time of a kernel under a schedule.

A schedule makes `demands` on each resource of the GPU, and `targets/prices.py` has the price of
each in microseconds. The resources work at once, so the busiest one all but decides the time.
"""

from pipeline.passes.tile.demands import Demands, Tally
from pipeline.passes.tile.layout import Schedule
from pipeline.passes.tile.streams import Traffic
from pipeline.targets.prices import KERNEL_US, OVERLAP, PRICES
from pipeline.targets.target import Target


def busy_us(demands: Demands, prices: Demands = PRICES) -> dict[str, float]:
    """The time of each resource, were it the only one."""
    return {
        resource: sum(price * demands[resource].get(name, 0) for name, price in own.items())
        for resource, own in prices.items()
    }


def total_us(demands: Demands, prices: Demands = PRICES) -> float:
    """The time that is `exposed` overlaps with nothing."""
    times = busy_us(demands, prices)
    exposed = KERNEL_US + times.pop("exposed")
    return exposed + sum(time**OVERLAP for time in times.values()) ** (1 / OVERLAP)


def predicted_us(traffic: Traffic, target: Target, schedule: Schedule) -> float:
    return total_us(Tally(traffic, target, schedule).demands())


def least_us(traffic: Traffic, target: Target) -> float:
    """What no schedule can beat."""
    prices = PRICES["memory"]
    moved = (s.bytes * prices["stores" if s.access.stores else "loads"] for s in traffic.streams)
    return KERNEL_US + sum(moved) / target.bytes_per_us
