"""The memory of one launch, and the checks on every access to it.

A pointer is an i64: its buffer's number in the high bits, plus an offset counted in elements of
the pointer's type. So pointers pass through `select`, `scf.if` and loops as any integer does.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from pipeline.runtime.interpreter import written
from pipeline.runtime.interpreter.errors import Fault
from pipeline.runtime.interpreter.numbers import STORED, UNSIGNED, Array

Index: TypeAlias = Array | slice

_OFFSET_BITS = 48
_MANY = -1  # in place of a program's number

# For each kind of access, the kinds that no other program may make to the same place. A loop
# around a compare-and-swap starts from a plain load, which may therefore be stale.
_CONFLICTS = {
    "load": ("store", "unordered store", "atomic"),
    "store": ("load", "store", "unordered store", "atomic", "compare-and-swap"),
    "unordered store": ("load", "store", "atomic", "compare-and-swap"),
    "atomic": ("load", "store", "unordered store"),
    "compare-and-swap": ("store", "unordered store"),
}


def pointer_to(buffer: int, offset: int) -> int:
    return ((buffer + 1) << _OFFSET_BITS) + offset


def buffer_of(pointers: Array) -> Array:
    return ((pointers + (1 << (_OFFSET_BITS - 1))) >> _OFFSET_BITS) - 1


def retyped(pointers: Array, old: str, new: str) -> Array:
    """The same addresses as pointers to another type. A misaligned one becomes null."""
    base = (buffer_of(pointers) + 1) << _OFFSET_BITS
    offset, excess = np.divmod((pointers - base) * STORED[old].itemsize, STORED[new].itemsize)
    return np.where(excess == 0, base + offset, 0)


class Buffer:
    """A storage during one launch.

    If the kernel may write it, the buffer records which program touched each cell, a cell being
    as wide as the narrowest access. The records are zeroed pages, which cost nothing untouched.
    """

    def __init__(self, storage: torch.UntypedStorage, argument: int) -> None:
        self.name = f"the storage of argument {argument}"
        self.bytes = written.bytes_of(storage)
        self.written = written.lookup(storage)
        self.writable = False
        self.cell_size = 8
        self.records: dict[str, Array] = {}

    def record(self, name: str) -> Array:
        if name not in self.records:
            self.records[name] = np.zeros(self.bytes.size // self.cell_size, np.int32)
        return self.records[name]


def _viewed(memory: Array, dtype: np.dtype) -> Array:
    excess = memory.size % dtype.itemsize
    return (memory[:-excess] if excess else memory).view(dtype)


@dataclass(slots=True)
class Access:
    """The live lanes of one op that fall in one buffer, in a flat list."""

    buffer: Buffer
    data: Array  # the buffer's elements
    index: Index  # of each lane's element
    lanes: Index  # their positions among all live lanes
    ascending: bool  # strictly, so that no two collide

    def indices(self) -> Array:
        index = self.index
        return np.arange(index.start, index.stop) if isinstance(index, slice) else index

    def describe(self, lane: int) -> str:
        return f"element {self.indices()[lane]} of {self.buffer.name}"

    def read(self) -> Array:
        index = self.index
        return self.data[index].copy() if isinstance(index, slice) else self.data.take(index)

    def check_written(self) -> None:
        if self.buffer.written is None:
            return
        flags = _viewed(self.buffer.written.flags, UNSIGNED[self.data.itemsize])[self.index]
        if flags.min() != (1 << 8 * flags.itemsize) - 1:
            raise Fault(f"reads {self.describe(int(flags.argmin()))}, where nothing wrote")

    def write(self, values: Array) -> None:
        self.data[self.index] = values
        if (record := self.buffer.written) is not None:
            size = self.data.itemsize
            _viewed(record.flags, UNSIGNED[size])[self.index] = (1 << 8 * size) - 1
            record.stored_bytes += values.nbytes


class Memory:
    """The buffers of a launch. Programs are numbered from 1, x fastest."""

    def __init__(self, buffers: list[Buffer], grid: tuple[int, int, int], barriers: bool) -> None:
        self.needs_barriers = barriers
        self.buffers = buffers
        self.grid = grid
        # How many barriers each program has passed.
        self.phases = np.zeros(grid[0] * grid[1] * grid[2] + 1, np.int32)

    def addresses(self, pointers: Array, type: str) -> Array:
        """The machine's addresses for `pointers`."""
        numbers = buffer_of(pointers)
        starts = np.array([buffer.bytes.ctypes.data for buffer in self.buffers])
        offsets = pointers - ((numbers + 1) << _OFFSET_BITS)
        return starts.take(numbers, mode="clip") + offsets * STORED[type].itemsize

    def accesses(self, pointers: Array, type: str) -> Iterator[Access]:
        """Splits a flat, non-empty list of pointers by buffer, and checks their bounds."""
        ascending = pointers.size == 1 or bool((pointers[1:] > pointers[:-1]).all())
        ends = (pointers[0], pointers[-1]) if ascending else (pointers.min(), pointers.max())
        low, high = int(ends[0]), int(ends[1])
        half = 1 << (_OFFSET_BITS - 1)
        number = ((low + half) >> _OFFSET_BITS) - 1
        if high >= pointer_to(number, half):
            numbers = buffer_of(pointers)
            for number in np.unique(numbers):
                lanes = np.flatnonzero(numbers == number)
                for access in self.accesses(pointers[lanes], type):
                    access.lanes = lanes
                    yield access
            return
        if not 0 <= number < len(self.buffers):
            raise Fault("accesses an address that is misaligned, or outside every storage")
        buffer, base = self.buffers[number], pointer_to(number, 0)
        data = _viewed(buffer.bytes, STORED[type])
        low, high = low - base, high - base
        if low < 0 or high >= data.size:
            place = f"element {low if low < 0 else high} outside {buffer.name}"
            raise Fault(f"accesses {place}, which holds {data.size} of type {type}")
        contiguous = ascending and high - low + 1 == pointers.size
        index = slice(low, high + 1) if contiguous else pointers - base
        yield Access(buffer, data, index, slice(None), ascending)

    def _name(self, program: int) -> str:
        if program == _MANY:
            return "several programs"
        z, y, x = np.unravel_index(program - 1, self.grid[::-1])
        return f"program ({x}, {y}, {z})"

    def order(self, access: Access, kind: str, programs: Array) -> None:
        """Records an access to a writable buffer by each lane's program, and raises on a race."""
        buffer, cells = access.buffer, access.index
        ratio = access.data.itemsize // buffer.cell_size
        if ratio > 1:
            cells = (access.indices()[:, None] * ratio + np.arange(ratio)).ravel()
            programs = programs.repeat(ratio)

        def race(cell: int, other: int, other_kind: str) -> Fault:
            return Fault(
                f"{self._name(programs[cell])} touches {access.describe(cell // ratio)}, "
                f"in a race with the {other_kind} of {self._name(other)}"
            )

        for other_kind in _CONFLICTS[kind]:
            if other_kind in buffer.records:
                others = buffer.records[other_kind][cells]
                if others.any() and (foreign := (others != 0) & (others != programs)).any():
                    cell = int(foreign.argmax())
                    raise race(cell, others[cell], other_kind)

        if kind.endswith("store") and "load phase" in buffer.records:
            early = buffer.records["load phase"][cells] > self.phases[programs]
            if early.any():
                place = access.describe(int(early.argmax()) // ratio)
                raise Fault(f"stores to {place} after loading it, with no barrier between")
        elif kind == "load" and self.needs_barriers:
            buffer.record("load phase")[cells] = self.phases[programs] + 1

        owners = buffer.record(kind)
        if kind != "store":
            before = owners[cells]
            shared = (before != 0) & (before != programs)
            owners[cells] = programs
            if not access.ascending:
                shared |= owners[cells] != programs
            if shared.any():
                flat = np.arange(cells.start, cells.stop) if isinstance(cells, slice) else cells
                owners[flat[shared]] = _MANY
            return
        if not access.ascending:
            # Each lane leaves a ticket; one that finds another's has collided with it.
            tickets = np.arange(programs.size, dtype=np.int32)
            owners[cells] = tickets
            found = owners[cells]
            if (lost := found != tickets).any():
                cell = int(lost.argmax())
                if programs[found[cell]] != programs[cell]:
                    raise race(cell, programs[found[cell]], kind)
                raise Fault(f"several lanes store to {access.describe(cell // ratio)}")
        owners[cells] = programs
