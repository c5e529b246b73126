"""Marks each `index` result with what the range analysis knows of it, for tests and for reading.

For example:

    %i = kern.index(%program, %lane) {expr = "v0*8 + v1", range = "[0, 63] multiple of 1"}
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.analysis.ranges import Ranges
from pipeline.pass_manager.base import KernelPass


@dataclass(frozen=True)
class PrintRanges(KernelPass):
    """Marks each index with its range and divisibility."""

    name = "print-ranges"

    def run_on_kernel(self, kernel: ir.Op) -> None:
        ranges = Ranges(kernel)
        for op in ir.walk(kernel):
            gives_index = [ir.type_of(result) for result in op.results] == ["index"]
            if gives_index and op.name != "arith.constant":
                value = ranges[op.result]
                low, high = ranges.bounds.interval(value)
                ir.put(op, range=f"[{low}, {high}] multiple of {ranges.bounds.multiple(value)}")
