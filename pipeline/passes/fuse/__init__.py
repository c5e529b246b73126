"""Groups the `graph` ops of each function into kernels, and leaves `host.launch` in their place.

    %a = graph.read %x                          kern.func @exp_sum(%x, %out) {
    %b = graph.pointwise "exp" %a                 %row, %column = kern.axis ...
    %c = graph.reduce "sum" %b          ->        %b = kern.math "exp" (kern.load %x ...)
    graph.write %out, %c                          kern.store %out, (kern.reduce "sum" %b) }

1. `program` reads the function.
2. `anchors` picks the values that are computed in one place; each user recomputes the others.
3. `evaluator` and `nodes` turn each anchor and each write into a nest: scalar `steps` over axes of
   its own. `splitting` shares out the reductions that have too few rows.
4. `groups` merges those nests, the largest saving of time first. `matching` says whether two can
   share a kernel, and `estimates` describes them to the cost model. `products` and `attention` have
   the limits of such kernels, and `unrolling` lines a product up with its neighbours.
5. `kernels` settles each group's axes and arguments, `emit` builds each distinct kernel once, and
   `launches` rewrites the function.

The option `print` writes the `anchors`, the `nests` or the merged `groups` to standard error.
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.dialects import kern
from pipeline.pass_manager import remarks
from pipeline.pass_manager.base import Pass, one_of, show
from pipeline.passes.fuse.anchors import choose_anchors
from pipeline.passes.fuse.emit import KernelTable
from pipeline.passes.fuse.groups import Pair, merge_groups
from pipeline.passes.fuse.launches import rewrite_function
from pipeline.passes.fuse.nest import Nest
from pipeline.passes.fuse.nodes import build_nodes
from pipeline.passes.fuse.printing import Printer
from pipeline.passes.fuse.program import Program
from pipeline.targets.target import DEFAULT, Target


@dataclass(frozen=True)
class Fuse(Pass):
    """Groups graph ops into untiled kernels."""

    name = "fuse"
    target: Target = DEFAULT
    remarks: bool = False
    print: str = one_of("anchors", "nests", "groups")

    def run(self, module: ir.Module) -> None:
        table = KernelTable(module)
        for function in ir.top_level(module, "func.func"):
            program = Program(function)
            if not program.defs:
                continue
            choose_anchors(program, self.target)
            dag = build_nodes(program, self.target)
            if self.print == "anchors":
                show(function, Printer(program).anchors())
            if self.print == "nests":
                show(function, Printer(program).nests(dag, {}))
            apart = merge_groups(dag, self.target)
            if self.print == "groups":
                show(function, Printer(program).nests(dag, apart))
            names = rewrite_function(program, dag.schedule(), table, self.target)
            if self.remarks:
                _remark(module, apart, names)


def _remark(module: ir.Module, apart: dict[Pair, str], names: dict[Nest, str]) -> None:
    kernels = kern.by_name(module)
    for pair, reason in apart.items():
        a, b = (vertex.current().item for vertex in pair)
        if a is not b and a in names and b in names:
            remarks.add(kernels[names[a]], "apart", kernel=names[b], reason=reason)
            remarks.add(kernels[names[b]], "apart", kernel=names[a], reason=reason)
