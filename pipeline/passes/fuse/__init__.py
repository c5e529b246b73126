"""Groups the `graph` ops of each function into kernels, and leaves `host.launch` in their place.

    %a = graph.read %x                          kern.func @exp_sum(%x, %out) {
    %b = graph.pointwise "exp" %a                 %row, %column = kern.axis ...
    %c = graph.reduce "sum" %b          ->        %b = kern.math "exp" (kern.load %x ...)
    graph.write %out, %c                          kern.store %out, (kern.reduce "sum" %b) }

1. `program` reads the function. 2. `anchors` picks the values that are computed in one place; all
others are recomputed wherever they are used. 3. `steps` and `nodes` turn each anchor and each write
into scalar steps over axes of its own. 4. `groups` merges those, the largest saving first.
5. `kernels` settles each group's axes and arguments, and `emit` builds each distinct kernel once.
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.passes.base import Pass
from pipeline.passes.fuse.anchors import choose_anchors
from pipeline.passes.fuse.emit import KernelTable
from pipeline.passes.fuse.groups import merge_groups
from pipeline.passes.fuse.launches import rewrite_function
from pipeline.passes.fuse.nodes import build_nodes
from pipeline.passes.fuse.program import Program
from pipeline.targets.gpu import describe


@dataclass(frozen=True)
class Fuse(Pass):
    """Groups graph ops into untiled kernels."""

    name = "fuse"
    target: str = "sm_90"

    def run(self, module: ir.Module) -> None:
        gpu, table = describe(self.target), KernelTable(module)
        for function in ir.top_level(module, "func.func"):
            program = Program(function)
            if program.graph_ops:
                choose_anchors(program, gpu)
                dag = build_nodes(program, gpu)
                merge_groups(dag, gpu)
                rewrite_function(program, dag.schedule(), table, gpu)
