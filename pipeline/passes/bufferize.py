"""Allocates each buffer just before its first use, and frees it after its last.

The function must be fused already. A view keeps its source's memory alive by itself. An op that
needs a new buffer gets a dead temporary of the same type, which saves the host an allocation. It
does so only if keeping the temporary until then raises the peak of memory by at most 1 MiB.

    %t = host.alloc                     host.launch "a"(%x, %y)
    host.launch "a"(%x, %y)       ->    host.free %x
    host.launch "b"(%y, %t)             %t = host.alloc
                                        host.launch "b"(%y, %t)
"""

from contextlib import suppress
from dataclasses import dataclass

from pipeline import ir, symbolic
from pipeline.dialects import host
from pipeline.dialects.base import ELEMENT_BYTES
from pipeline.pass_manager.base import Pass
from pipeline.symbolic import INF, Bounds, Expr

_MOST_EXTRA_BYTES = 1 << 20
_LONGEST_WAIT = 128  # launches and calls, which keeps the pass linear


@dataclass(frozen=True)
class Bufferize(Pass):
    """Allocates each buffer as late, and frees it as early, as possible."""

    name = "bufferize"

    def run(self, module: ir.Module) -> None:
        for function in ir.top_level(module, "func.func"):
            block = ir.body(function)
            _sink(block)
            _reuse(block, host.bounds_of(function))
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


def _reuse(block: ir.Block, bounds: Bounds) -> None:
    ops = ir.ops(block)
    lent, dying = _lifetimes(ops)
    spare: dict[ir.Type, list[tuple[ir.Value, int]]] = {}  # each with the step after its last use
    replaced: dict[ir.Value, ir.Value] = {}
    room: list[int] = []  # for each step, the bytes by which it stays under the peak so far
    live = peak = 0
    for op in ops:
        live += sum(_bytes(value, bounds) for value in _made_by(op))
        if op.name == "host.alloc" and spare.get(op.result.type):
            old, since = spare[op.result.type].pop()
            size, allowed = _bytes(old, bounds), 0 if host.symbols_of(old) else _MOST_EXTRA_BYTES
            is_near = len(room) - since <= _LONGEST_WAIT
            if is_near and all(size <= left + allowed for left in room[since:]):
                replaced[op.result] = old
                room[since:] = [left - size for left in room[since:]]
        elif op.name not in host.MOVABLE:
            peak = max(peak, live)
            room.append(peak - live)
            if op.name == "host.call" and not keeps_nothing(op):  # it may also change the stream
                spare = {}
            for value in (value for value in dying.get(op, ()) if value not in lent):
                live -= _bytes(value, bounds)
                if ir.made_by(value, "host.alloc"):
                    kept = replaced.get(value, value), len(room)
                    spare.setdefault(value.type, []).append(kept)
    for new, old in list(replaced.items()):
        ir.replace(new.owner.operation, [old])


def _made_by(op: ir.Op) -> list[ir.Value]:
    """The results that have memory of their own."""
    if op.name == "host.call":
        return [value for value, at in zip(op.results, ir.get(op, "aliases")) if at < 0]
    return [op.result] if op.name == "host.alloc" else []


def _bytes(value: ir.Value, bounds: Bounds) -> int:
    buffer = host.contents(value)
    if isinstance(buffer, host.Buffer):
        with suppress(KeyError):  # a symbol of hand-written IR may have no hint
            return bounds.hint(symbolic.product(buffer.shape)) * ELEMENT_BYTES.get(buffer.dtype, 8)
    return 0


def _lifetimes(ops: list[ir.Op]) -> tuple[set[ir.Value], dict[ir.Op, list[ir.Value]]]:
    """The new buffers that something may go on referring to, and those that each op uses last."""
    owners: dict[ir.Value, ir.Value] = {}
    last_user: dict[ir.Value, ir.Op] = {}
    lent: set[ir.Value] = set()
    for op in ops:
        used = {at: owners[value] for at, value in enumerate(op.operands) if value in owners}
        owners.update((value, value) for value in _made_by(op))
        if op.name == "host.view" and used:
            owners[op.result] = used[0]
        last_user.update(dict.fromkeys([*used.values(), *_made_by(op)], op))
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
