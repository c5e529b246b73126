"""Marks each op of a tiled kernel with the tile axes that its results vary along.

    %row = kern.lane {axis = 0}            ... {varies = [0]}
    %bias = kern.load %p, %c0, %true  ->   ... {varies = []}

The marks are for reading, so a compile that shows no IR skips this pass. `canonicalize` may drop
them, and other passes ask the analysis itself.
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.analysis.uniformity import Uniformity
from pipeline.pass_manager.base import KernelPass


@dataclass(frozen=True)
class ScalarAnalysis(KernelPass):
    """Marks each value with the axes that it varies along."""

    name = "scalar-analysis"

    def run_on_kernel(self, kernel: ir.Op) -> None:
        varies = Uniformity(kernel)
        ir.put(kernel, varies=[])  # which tells that its ops have marks
        for op in ir.walk(kernel):
            if len(op.results) and op.name != "arith.constant":
                ir.put(op, varies=sorted(varies.joined(list(op.results))))


def remove_marks(kernel: ir.Op) -> None:
    """For a pass that outdates the marks. Stale ones would mislead, and keep `cse` from merging."""
    if "varies" in kernel.attributes:
        for op in (kernel, *ir.walk(kernel)):
            ir.take(op, "varies")
