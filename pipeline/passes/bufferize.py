"""Allocates each buffer just before its first use, and frees it after its last.

The function must be fused already. A view keeps its source's memory alive by itself. If one op is
the last to use a temporary, and the next op needs a new buffer of the same type, it gets that
temporary. Nothing else can run in between, so the peak of memory stays as it is.

    %t = host.alloc                     host.launch "a"(%x, %y)
    host.launch "a"(%x, %y)       ->    host.free %x
    host.launch "b"(%y, %t)             %t = host.alloc
                                        host.launch "b"(%y, %t)
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.dialects import host
from pipeline.pass_manager.base import Pass
from pipeline.symbolic import INF, Expr


@dataclass(frozen=True)
class Bufferize(Pass):
    """Allocates each buffer as late, and frees it as early, as possible."""

    name = "bufferize"

    def run(self, module: ir.Module) -> None:
        for function in ir.top_level(module, "func.func"):
            block = ir.body(function)
            _sink(block)
            _reuse(block)
            _free(block)


def _sink(block: ir.Block) -> None:
    first_user: dict[ir.Value, ir.Op] = {}
    # An op that moves comes before its user, and after the others that have moved there.
    position: dict[ir.Op, tuple[float, ...]] = {}
    for at, op in reversed(list(enumerate(ir.ops(block)))):
        name = op.name
        if name.startswith("graph."):
            raise ir.error(op, "must be fused before buffers get their lifetimes")
        if name == "host.free" or (name in host.MOVABLE and op.result not in first_user):
            ir.erase(op)
            continue
        position[op] = (at, INF)
        if name in host.MOVABLE:
            op.move_before(first_user[op.result])
            position[op] = (*position[first_user[op.result]][:-1], -at, INF)
        for operand in op.operands:
            if operand not in first_user or position[op] < position[first_user[operand]]:
                first_user[operand] = op


def _reuse(block: ir.Block) -> None:
    ops = ir.ops(block)
    lent, dying = _lifetimes(ops)
    spare: dict[ir.Type, list[ir.Value]] = {}
    replaced: dict[ir.Value, ir.Value] = {}
    for op in ops:
        if op.name == "host.alloc" and spare.get(op.result.type):
            replaced[op.result] = spare[op.result.type].pop()
        elif op.name not in host.MOVABLE:
            spare = {}
            for value in dying.get(op, ()):
                if value not in lent:
                    spare.setdefault(value.type, []).append(replaced.get(value, value))
    for new, old in list(replaced.items()):
        ir.replace(new.owner.operation, [old])


def _lifetimes(ops: list[ir.Op]) -> tuple[set[ir.Value], dict[ir.Op, list[ir.Value]]]:
    """The allocations that something may go on referring to, and those that each op uses last."""
    owners: dict[ir.Value, ir.Value] = {}
    last_user: dict[ir.Value, ir.Op] = {}
    lent: set[ir.Value] = set()
    for op in ops:
        used = {at: owners[value] for at, value in enumerate(op.operands) if value in owners}
        if op.name == "host.alloc":
            owners[op.result] = op.result
        elif op.name == "host.view" and used:
            owners[op.result] = used[0]
        last_user.update(dict.fromkeys(used.values(), op))
        if op.name == "host.call" and keeps_nothing(op):
            lent.update(used[at] for at in ir.get(op, "aliases") if at in used)
        elif op.name not in ("host.launch", "host.view"):
            lent.update(used.values())
    dying: dict[ir.Op, list[ir.Value]] = {}
    for value, op in last_user.items():
        dying.setdefault(op, []).append(value)
    return lent, dying


def keeps_nothing(call: ir.Op) -> bool:
    """A user's op may keep an operand, and a collective goes on reading it."""
    is_builtin = ir.get(call, "kind") == "library" and ir.get(call, "target").startswith("aten.")
    return is_builtin and not ir.get(call, "writes")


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
