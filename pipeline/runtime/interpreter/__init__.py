"""Runs the TTIR that goes to Triton on CPU tensors, and raises on what a GPU would get wrong.

Many programs run at once, in lockstep, as NumPy arrays with a leading dimension over programs.
A launch raises on:

- an access outside a tensor's storage, or a read of our own buffers where nothing wrote;
- a program that touches what another one writes, unless both use atomics or unordered stores;
- a store whose lanes collide, or that follows a load of its location with no barrier between;
- an argument that does not fit its type or its `tt.divisibility`, and a grid that CUDA refuses.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np
import torch

from pipeline.runtime.interpreter import numbers
from pipeline.runtime.interpreter.errors import DeviceAssertionError, Fault, InterpreterError
from pipeline.runtime.interpreter.frames import Frame
from pipeline.runtime.interpreter.memory import Buffer, Memory, pointer_to
from pipeline.runtime.interpreter.numbers import Array
from pipeline.runtime.interpreter.translate import Parameter, translate
from pipeline.runtime.interpreter.written import mark_unwritten, mark_written

__all__ = [
    "DeviceAssertionError",
    "Interpreter",
    "InterpreterError",
    "mark_unwritten",
    "mark_written",
]

Argument = torch.Tensor | int | float

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
# Enough to hide Python's cost for each op, and few enough to stay in the cache.
_BATCH_LANES = 1 << 16


class Interpreter:
    """A kernel, parsed once. Launches need neither MLIR nor its lock."""

    def __init__(self, ttir: str) -> None:
        self._kernel = translate(ttir)

    def launch(self, grid: tuple[int, ...], arguments: Sequence[Argument]) -> None:
        """Runs every program. A tensor stands for its address, and may reach its whole storage."""
        kernel = self._kernel
        with np.errstate(all="ignore"):
            try:
                extents = _extents(grid)
                values, buffers = _bound(kernel.parameters, arguments)
            except Fault as fault:
                raise fault.at(kernel.place) from None
            # Users update memory in place with no barrier, trusting each thread to keep its lanes.
            memory = Memory(buffers, extents, barriers=not kernel.is_users)
            end, batch = math.prod(extents) + 1, max(1, _BATCH_LANES // kernel.lanes)
            for first in range(1, end, batch):
                programs = np.arange(first, min(first + batch, end), dtype=np.int32)
                kernel.body(Frame(memory, programs, kernel.constants.copy()), *values)


def _extents(grid: tuple[int, ...]) -> tuple[int, int, int]:
    if len(grid) > 3 or not all(0 <= n <= limit for n, limit in zip(grid, _GRID_LIMITS)):
        raise Fault(f"the grid {tuple(grid)} is outside CUDA's limits, {_GRID_LIMITS}")
    x, y, z = (*grid, 1, 1, 1)[:3]
    if x * y * z >= _GRID_LIMITS[0]:
        raise Fault(f"the grid {tuple(grid)} has too many programs to interpret")
    return x, y, z


def _bound(
    parameters: Sequence[Parameter], arguments: Sequence[Argument]
) -> tuple[list[Array], list[Buffer]]:
    """The arguments as values, and a buffer for each storage among them."""
    if len(arguments) != len(parameters):
        raise Fault(f"takes {len(parameters)} arguments, but was given {len(arguments)}")
    values: list[Array] = []
    buffers: list[Buffer] = []
    numbered: dict[tuple[int, int], int] = {}
    for position, (parameter, argument) in enumerate(zip(parameters, arguments)):
        element = numbers.pointee(parameter.type)
        if element is None:
            values.append(_scalar(parameter, argument, position))
            continue
        if not isinstance(argument, torch.Tensor) or not argument.is_cpu:
            raise Fault(f"argument {position} is a pointer, and expects a CPU tensor")
        size = numbers.STORED[element].itemsize
        offset = int(argument.storage_offset()) * argument.element_size()
        alignment = parameter.divisibility  # weights mapped from a file may start at any byte
        if argument.data_ptr() % alignment:
            raise Fault(f"the address of argument {position} is not a multiple of {alignment}")
        storage = argument.untyped_storage()
        if excess := offset % size:  # a word of several elements, in a storage that starts in one
            storage = storage[excess:]
        number = numbered.setdefault((storage.data_ptr(), storage.nbytes()), len(buffers))
        if number == len(buffers):
            buffers.append(Buffer(storage, position))
        buffer = buffers[number]
        buffer.writable |= parameter.writable
        buffer.cell_size = min(buffer.cell_size, parameter.cell_size)
        values.append(np.array([pointer_to(number, offset // size)]))
    return values, buffers


def _scalar(parameter: Parameter, argument: Argument, position: int) -> Array:
    type = parameter.type
    if isinstance(argument, torch.Tensor):
        raise Fault(f"argument {position} has type {type}, but was given a tensor")
    if type in numbers.FLOATS:
        return numbers.rounded(np.array([float(argument)]), type)
    given, half = f"argument {position}, {argument},", 1 << (int(type[1:]) - 1)
    low, end = (0, 2) if type == "i1" else (-half, half)
    if isinstance(argument, float) or not low <= operator.index(argument) < end:
        raise Fault(f"{given} does not fit {type}")
    if argument % parameter.divisibility:
        raise Fault(f"{given} is not a multiple of {parameter.divisibility}")
    return np.array([argument], numbers.DTYPES[type])
