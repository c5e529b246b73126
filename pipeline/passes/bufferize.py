"""Allocates each buffer just before its first use, and frees it after its last.

Requires a fused function. A view keeps its source's memory alive by itself.

    %t = host.alloc                     host.launch "a"(%x, %y)
    host.launch "a"(%x, %y)       ->    host.free %x
    host.launch "b"(%y, %t)             %t = host.alloc
                                        host.launch "b"(%y, %t)
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.dialects import host
from pipeline.passes.base import Pass
from pipeline.symbolic import Expr

_MOVABLE = ("host.alloc", "host.view", "host.constant")


@dataclass(frozen=True)
class Bufferize(Pass):
    """Allocates each buffer as late, and frees it as early, as possible."""

    name = "bufferize"

    def run(self, module: ir.Module) -> None:
        for function in ir.top_level(module, "func.func"):
            block = ir.body(function)
            _sink(block)
            _free(block)


def _sink(block: ir.Block) -> None:
    first_user: dict[ir.Value, ir.Op] = {}
    position: dict[ir.Op, int] = {}
    for at, op in reversed(list(enumerate(ir.ops(block)))):
        name = op.name
        if name.startswith("graph."):
            raise ir.error(op, "must be fused before buffers get their lifetimes")
        if name == "host.free" or (name in _MOVABLE and op.result not in first_user):
            ir.erase(op)
            continue
        if name in _MOVABLE:
            op.move_before(first_user[op.result])
            at = position[first_user[op.result]]
        position[op] = at
        for operand in op.operands:
            if operand not in first_user or position[first_user[operand]] >= at:
                first_user[operand] = op


def _free(block: ir.Block) -> None:
    *body, end = ir.ops(block)
    needed, following = set(end.operands), end
    for op in reversed(body):
        values = dict.fromkeys((*op.operands, *op.results))
        dead = [v for v in values if v not in needed and not isinstance(host.contents(v), Expr)]
        if dead:
            ir.Builder(following, op.location).op("host.free", dead)
        needed.update(values)
        following = op
