"""The ops that touch memory or know their program: loads, stores, atomics, asserts, barriers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from pipeline import ir
from pipeline.dialects.tt import ATOMIC_KINDS, element_of, shape_of
from pipeline.runtime.interpreter import numbers
from pipeline.runtime.interpreter.elementwise import with_rank
from pipeline.runtime.interpreter.errors import DeviceAssertionError, Fault
from pipeline.runtime.interpreter.frames import Action, Frame
from pipeline.runtime.interpreter.memory import Access
from pipeline.runtime.interpreter.numbers import FLOATS, STORED, Array, bits, from_stored, to_stored


class _Lanes:
    """The live lanes of an access over `shape`, whose first dimension is over programs."""

    def __init__(self, frame: Frame, shape: tuple[int, ...], mask: Array | None) -> None:
        self.frame, self.shape = frame, shape
        if mask is not None and mask.all():
            mask = None
        self.mask = mask if mask is None or mask.shape == shape else np.full(shape, mask)

    def flat(self, x: Array) -> Array:
        if x.shape != self.shape:
            x = np.full(self.shape, x)
        return x.ravel() if self.mask is None else x[self.mask]

    def shaped(self, live: Array, other: Array) -> Array:
        if self.mask is None:
            return live.reshape(self.shape)
        result = np.full(self.shape, other)
        result[self.mask] = live
        return result

    def accesses(self, pointers: Array, type: str, kind: str) -> Iterator[Access]:
        """The accesses of these lanes, with every check made."""
        memory, programs, live = self.frame.memory, None, self.flat(pointers)
        if not live.size:
            return
        for access in memory.accesses(live, type):
            if access.buffer.writable and self.shape[0] < len(self.frame.programs):
                # Every program loads the same places; two of them show any race.
                for program in self.frame.programs[:2]:
                    memory.order(access, kind, np.full(access.indices().size, program))
            elif access.buffer.writable:
                if programs is None:
                    programs = self.flat(with_rank(self.frame.programs, len(self.shape) - 1))
                memory.order(access, kind, programs[access.lanes])
            if not kind.endswith("store"):
                access.check_written()
            yield access


def _gathered(parts: list[tuple[Access, Array]], type: str) -> Array:
    """The values that the accesses gave, in the order of the live lanes."""
    if len(parts) == 1:
        return from_stored(parts[0][1], type)
    live = np.empty(sum(values.size for _, values in parts), STORED[type])
    for access, values in parts:
        live[access.lanes] = values
    return from_stored(live, type)


def _load(op: ir.Op) -> Action:
    type = element_of(op.result)
    garbage = with_rank(numbers.garbage(type), len(shape_of(op.result)))

    def run(
        frame: Frame, pointers: Array, mask: Array | None = None, other: Array = garbage
    ) -> Sequence[Array]:
        if mask is None or mask.all():
            lanes = _Lanes(frame, pointers.shape, None)
        else:
            lanes = _Lanes(frame, np.broadcast(pointers, mask, other).shape, mask)
        parts = [(access, access.read()) for access in lanes.accesses(pointers, type, "load")]
        return [lanes.shaped(_gathered(parts, type), other)]

    return run


def _store(op: ir.Op) -> Action:
    type, shape = element_of(op.operands[1]), shape_of(op.operands[1])
    kind = "unordered store" if "kern.unordered" in op.attributes else "store"

    def run(frame: Frame, pointers: Array, values: Array, mask: Array | None = None) -> list[Array]:
        lanes = _Lanes(frame, (len(frame.programs), *shape), mask)
        live = to_stored(lanes.flat(values), type)
        for access in lanes.accesses(pointers, type, kind):
            access.write(live[access.lanes])
        return []

    return run


def _rounds(indices: Array) -> list[Array]:
    """Splits lanes into rounds, in each of which no two have the same index."""
    order = np.argsort(indices, kind="stable")
    ranked = indices[order]
    turns = np.arange(indices.size) - np.searchsorted(ranked, ranked)
    return np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1])


def _atomic_rmw(op: ir.Op) -> Action:
    type, shape = element_of(op.result), shape_of(op.result)
    kind = next(name for name, code in ATOMIC_KINDS.items() if code == ir.get(op, "atomic_rmw_op"))
    if (kind == "fadd") != (type in FLOATS):
        raise Fault(f"has no atomic {kind} on {type}")
    ufuncs: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum}
    ufunc = ufuncs.get(kind, np.add)
    in_rounds = type == "bf16" or ir.is_used(op.result)

    def update(access: Access, values: Array) -> Array:
        data, indices = access.data, access.indices()
        old = np.empty(values.size, data.dtype)
        if not in_rounds:
            ufunc.at(data, indices, values)
            return old
        for lanes in _rounds(indices):
            old[lanes] = data[indices[lanes]]
            new = ufunc(from_stored(old[lanes], type), values[lanes])
            data[indices[lanes]] = to_stored(numbers.rounded(new, type), type)
        return old

    def run(frame: Frame, pointers: Array, values: Array, mask: Array | None = None) -> list[Array]:
        lanes = _Lanes(frame, (len(frame.programs), *shape), mask)
        live = lanes.flat(values)
        parts = [(a, update(a, live[a.lanes])) for a in lanes.accesses(pointers, type, "atomic")]
        return [lanes.shaped(_gathered(parts, type), numbers.garbage(type))]

    return run


def _swapped(access: Access, expected: Array, values: Array) -> Array:
    """Lanes that change nothing take effect first, then the first that remains at each place."""
    data, indices = bits(access.data), access.indices()
    old, pending = np.empty_like(values), np.arange(values.size)
    while pending.size:
        old[pending] = found = data[indices[pending]]
        pending = pending[(found == expected[pending]) & (found != values[pending])]
        places, first = np.unique(indices[pending], return_index=True)
        data[places] = values[pending[first]]
        pending = np.delete(pending, first)
    return old.view(access.data.dtype)


def _atomic_cas(op: ir.Op) -> Action:
    type, shape = element_of(op.result), shape_of(op.result)

    def run(frame: Frame, pointers: Array, *operands: Array) -> Sequence[Array]:
        lanes = _Lanes(frame, (len(frame.programs), *shape), None)
        expected, values = (bits(to_stored(lanes.flat(x), type)) for x in operands)
        parts = [
            (access, _swapped(access, expected[access.lanes], values[access.lanes]))
            for access in lanes.accesses(pointers, type, "compare-and-swap")
        ]
        return [_gathered(parts, type).reshape(lanes.shape)]

    return run


def _assert(message: str, frame: Frame, condition: Array) -> Sequence[Array]:
    if not condition.all():
        raise Fault(message, DeviceAssertionError)
    return ()


def _barrier(frame: Frame) -> Sequence[Array]:
    frame.memory.phases[frame.programs] += 1
    return ()


def _program_count(axis: int, frame: Frame) -> Sequence[Array]:
    return [np.array([frame.memory.grid[axis]], np.int32)]


def _program_id(axis: int, frame: Frame) -> Sequence[Array]:
    grid = frame.memory.grid
    if grid[axis] == 1:
        return [np.zeros(1, np.int32)]
    return [(frame.programs - 1) // math.prod(grid[:axis]) % grid[axis]]


RULES: dict[str, Callable[[ir.Op], Action]] = {
    "tt.load": _load,
    "tt.store": _store,
    "tt.atomic_rmw": _atomic_rmw,
    "tt.atomic_cas": _atomic_cas,
    "tt.assert": lambda op: partial(_assert, ir.get(op, "message")),
    "tt.get_num_programs": lambda op: partial(_program_count, ir.get(op, "axis")),
    "tt.get_program_id": lambda op: partial(_program_id, ir.get(op, "axis")),
    "gpu.barrier": lambda op: _barrier,
}
