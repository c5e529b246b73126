"""Makes a large reduction combine each row first, if its input needs a statistic of that row.

    %m = graph.reduce "max" %x {dims = [1]}          %m = graph.reduce "max" %x {dims = [1]}
    %y = graph.pointwise "sub" %x, %m          ->    %y = graph.pointwise "sub" %x, %m
    %s = graph.reduce "sum" %y {dims = [0, 1]}       %r = graph.reduce "sum" %y {dims = [1]}
                                                     %s = graph.reduce "sum" %r {dims = [0]}

All reductions of the row are then along the same axes, so `fuse` puts them in one kernel, and the
row comes from memory once. A loss over a softmax is the usual case.
"""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline import cost, ir, symbolic
from pipeline.dialects import graph, host
from pipeline.pass_manager.base import Pass
from pipeline.symbolic import Expr
from pipeline.targets.target import DEFAULT, Target


class _Rows(NamedTuple):
    """The input of a reduction."""

    shape: tuple[Expr, ...]
    dims: tuple[int, ...]


@dataclass(frozen=True)
class ReduceByRows(Pass):
    """Splits a reduction at the rows of an earlier one."""

    name = "reduce-by-rows"
    target: Target = DEFAULT

    def run(self, module: ir.Module) -> None:
        for function in ir.top_level(module, "func.func"):
            bounds, needs = host.bounds_of(function), dict[ir.Value, _Rows]()
            for op in ir.ops(ir.body(function)):
                if op.name not in ("graph.pointwise", "graph.reduce"):
                    continue
                rows = next((needs[x] for x in op.operands if x in needs), None)
                if op.name == "graph.reduce":
                    own = _Rows(graph.tensor_of(op.operands[0]).shape, ir.get(op, "dims"))
                    size = bounds.hint(symbolic.product(own.shape[dim] for dim in own.dims))
                    # One program takes a smaller one whole, with the reductions of its rows.
                    if (
                        rows
                        and _contains(own, rows)
                        and size > cost.longest_nested_row(self.target)
                    ):
                        _split(op, rows)
                    rows = own
                needs.update((result, rows) for result in op.results if rows)


def _contains(whole: _Rows, rows: _Rows) -> bool:
    others = set(whole.dims) - set(rows.dims)
    is_within = whole.shape == rows.shape and set(rows.dims) < set(whole.dims)
    return is_within and any(whole.shape[dim] != 1 for dim in others)


def _split(op: ir.Op, rows: _Rows) -> None:
    one = symbolic.expr(1)
    shape = tuple(one if dim in rows.dims else size for dim, size in enumerate(rows.shape))
    types = [str(graph.Tensor(shape, graph.tensor_of(result).dtype)) for result in op.results]
    attributes = {"kind": ir.get(op, "kind"), "dims": rows.dims}
    first = ir.Builder(op, op.location).op("graph.reduce", list(op.operands), types, attributes)
    for at, result in enumerate(first.results):
        op.operands[at] = result
    ir.put(op, dims=[dim for dim in ir.get(op, "dims") if dim not in rows.dims])
