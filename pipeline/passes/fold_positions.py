"""Writes what a graph computes from positions alone as index expressions, where it cannot wrap.

    %i = graph.iota "d0"
    %j = graph.pointwise "add" %i, 1      ->    %y = graph.view %x "d0 + 1"
    %y = graph.gather %x, %j

A gather whose indices are known and in range becomes a view, which loads wide and asserts nothing.
A mask that is the same everywhere becomes a constant. Any other comparison of positions gets two
`graph.iota` operands, which `fuse` compares as indices, so `peel` and `eliminate-masks` can decide
a user's mask tile by tile.
"""

from dataclasses import dataclass

from pipeline import ir, symbolic
from pipeline.analysis.positions import Positions
from pipeline.dialects import graph
from pipeline.pass_manager.base import Pass
from pipeline.symbolic import Expr

_SOURCES = ("graph.iota", "graph.constant")


@dataclass(frozen=True)
class FoldPositions(Pass):
    """Turns integer arithmetic on positions into index expressions."""

    name = "fold-positions"

    def run(self, module: ir.Module) -> None:
        for function in ir.top_level(module, "func.func"):
            ops = [op for op in ir.ops(ir.body(function)) if op.name.startswith("graph.")]
            if not any(op.name in ("graph.iota", "graph.scan") for op in ops):
                continue
            positions = Positions(function)
            # Users go first, so that each op still has the operands that its facts are about.
            for op in reversed(ops):
                if not _is_needed(op, positions):
                    ir.erase(op)
                elif op.name not in _SOURCES and len(op.results) == 1:
                    _fold(op, positions)


def _is_needed(op: ir.Op, positions: Positions) -> bool:
    if op.name == "graph.assert":
        return positions.expr(op.operands[0]) != 1
    return not len(op.results) or any(map(ir.is_used, op.results))


def _fold(op: ir.Op, positions: Positions) -> None:
    build, result = ir.Builder(op, op.location), graph.tensor_of(op.result)
    if result.dtype in ("i1", "i64") and (known := positions.expr(op.result)) is not None:
        ir.replace(op, [_source(build, known, result)])
    elif op.name == "graph.gather" and (index := positions.direct_map(op)) is not None:
        view = build.value("graph.view", [op.operands[0]], str(result), map=symbolic.join(index))
        ir.replace(op, [view])
    elif op.name == "graph.pointwise" and ir.get(op, "fn") in graph.COMPARISONS:
        sides = [(x, side) for x in op.operands if (side := positions.expr(x)) is not None]
        for at, (operand, side) in enumerate(sides if len(sides) == 2 else []):
            wide = graph.Tensor(graph.tensor_of(operand).shape, "i64")
            op.operands[at] = _source(build, side, wide)


def _source(build: ir.Builder, value: Expr, tensor: graph.Tensor) -> ir.Value:
    if value.constant is None:
        return build.value("graph.iota", [], str(tensor), map=str(value))
    return build.value("graph.constant", [], str(tensor), value=value.constant)
