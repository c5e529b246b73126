"""Launches through the CUDA driver, at the least cost in host time.

Each thread has one scratch buffer: a `CUlaunchConfig`, then a slot of 8 bytes for each argument.
The array of pointers to the slots never changes, so a launch is one `pack_into` and one C call.
"""

import ctypes
import math
import operator
import re
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch

from pipeline import torch_private
from pipeline.dialects.kern import ALIGNMENT
from pipeline.dialects.symbols import ARGUMENT
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.runtime.kernel import Kernel, Variant
from pipeline.targets.binary import MAX_EARLY_PROGRAMS, Binary

# CUlaunchConfig: the geometry (grid, block, shared bytes, padding), the stream, and the attributes.
_GEOMETRY = struct.Struct("@7I4x")
_CONFIG = f"@{_GEOMETRY.size}sP16s"
_ATTRIBUTES = struct.Struct("@PI4x")
# A CUlaunchAttribute: the kernel may start before the one ahead has ended, and waits by itself.
_EARLY_START = (c_int * 18)(6, 0, 1)
# Slots are little-endian, so a narrow integer is the start of a wide one.
_SCALAR_SLOTS = {**dict.fromkeys(("i1", "i8", "i16", "i32", "i64"), "q"), "f32": "f4x", "f64": "d"}
_TRITON_SCRATCH = "16x"  # two null pointers end every kernel's arguments
_SLOTS = 4096  # more than CUDA lets a kernel take
_MOST_REMEMBERED = 1024  # sets of sizes, for each kernel

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # in CUfunction_attribute
_CAPTURE_MODE_RELAXED = 2
_WRONG_CONTEXT_ERRORS = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_INVALID_HANDLE

OLDEST_CUDA = 12  # which has `cuLaunchKernelEx`
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


@cache
def driver() -> Any:
    """libcuda. No argument types are declared, as converting by them takes time."""
    return ctypes.CDLL("libcuda.so.1")


def least_cuda(binary: Binary) -> int:
    """The major version of CUDA that assembled it. Any driver for that version loads it."""
    ptx = re.search(r"^\.version (\d+)", binary.ptx, re.MULTILINE)
    return max(OLDEST_CUDA, int(ptx[1]) + 4 if ptx else 0)  # PTX 8 came with CUDA 12


def driver_for(major: int) -> str:
    first = _FIRST_DRIVERS.get(major)
    return f"driver {first} or newer" if first else f"a driver for CUDA {major}"


def _require_driver(binary: Binary) -> None:
    found, least = c_int(), least_cuda(binary)
    _check(driver().cuDriverGetVersion(byref(found)), "asking for the driver's version")
    major, rest = divmod(found.value, 1000)
    if major < least:
        raise PipelineError(
            f"the NVIDIA driver supports CUDA {major}.{rest // 10}, but this program needs "
            f"{least}.0: install {driver_for(least)}"
        )


def target_of(device: int) -> str:
    if torch.version.hip:
        raise UnsupportedError("only NVIDIA GPUs are supported")
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def name_of(device: int) -> str:
    return torch.cuda.get_device_name(device)


def _room(device: int) -> tuple[int, int]:
    """The multiprocessors, and the shared memory of each."""
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_multiprocessor


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def _check(status: int, action: str) -> None:
    if status:
        text = c_char_p()
        driver().cuGetErrorString(status, byref(text))
        reason = (text.value or b"unknown error").decode()
        raise PipelineError(f"CUDA error {status} while {action}: {reason}")


@cache
def _primary_context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    _check(driver().cuDeviceGet(byref(handle), device), "finding the device")
    _check(driver().cuDevicePrimaryCtxRetain(byref(context), handle), "opening its context")
    return context


def _enter_context(device: int) -> None:
    """PyTorch makes its current device's context current only at its own first call to CUDA."""
    _check(driver().cuCtxSetCurrent(_primary_context(device)), "entering the device's context")


@cache
def _load(binary: Binary, device: int) -> c_void_p:
    """Loads a kernel for good, since a captured CUDA graph may launch it at any time."""
    module, function, mode = c_void_p(), c_void_p(), c_int(_CAPTURE_MODE_RELAXED)
    cuda, action = driver(), f"loading {binary.name}"
    _require_driver(binary)
    _enter_context(device)
    _check(cuda.cuThreadExchangeStreamCaptureMode(byref(mode)), action)
    try:
        _check(cuda.cuModuleLoadData(byref(module), binary.cubin), action)
        _check(cuda.cuModuleGetFunction(byref(function), module, binary.name.encode()), action)
        most = binary.spreading_bytes(2, *_room(device))
        _check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, most), action)
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(byref(mode))
    return function


class _PerThread(threading.local):
    """`state` is the scratch buffer, its address as a config, and the pointers to its slots."""

    def __init__(self) -> None:
        first = struct.calcsize(_CONFIG)
        scratch = (ctypes.c_uint64 * (first // 8 + _SLOTS))()
        start = ctypes.addressof(scratch)
        slots = (c_void_p * _SLOTS)(*range(start + first, start + first + 8 * _SLOTS, 8))
        self.state = memoryview(scratch).cast("B"), byref(scratch), byref(slots)
        self.devices: set[int] = set()


per_thread = _PerThread()


def enter(device: int, main: Callable[[list[Any]], Any], arguments: list[Any]) -> Any:
    """Runs `main` where another device is current, or on a thread that is new to this one."""
    with torch.cuda.device(device):
        _enter_context(device)
        per_thread.devices.add(device)
        return main(arguments)


class Launch(NamedTuple):
    pack: Callable[..., None]  # takes the scratch, 0, geometry, stream, attributes and arguments
    geometry: bytes
    attributes: bytes
    function: c_void_p | None
    start: Callable[..., int]  # cuLaunchKernelEx


def misalignments(*addresses: int) -> tuple[bool, ...]:
    return tuple(address % ALIGNMENT != 0 for address in addresses)


class Launches(dict[Any, tuple[Any, ...]]):
    """How to launch a kernel on one device, as the fields of a `Launch`, filled in on demand.

    A key is 0 if all pointers are aligned, and else their `misalignments`. For a kernel with
    arguments of type `index`, it is a tuple of that and their values.
    """

    def __init__(self, kernel: Kernel, device: int) -> None:
        self.kernel, self.device = kernel, device

    def __missing__(self, key: Any) -> tuple[Any, ...]:
        types = self.kernel.types
        misaligned, *sizes = key if "index" in types else (key,)
        arguments = list(misaligned or ())  # as addresses, 0 and 1 have the same facts
        arguments += (sizes.pop(0) if type == "index" else 0 for type in types[len(arguments) :])
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        variant = self.kernel.variant_for(arguments)
        launch = self[key] = tuple(self.launch_of(variant, arguments))  # a tuple unpacks fastest
        return launch

    def launch_of(self, variant: Variant, arguments: Sequence[Any]) -> Launch:
        grid = (*variant.grid_for(arguments), 1, 1)[:3]
        if min(grid) <= 0:
            return Launch(_nothing, b"", b"", None, _nothing)
        binary = variant.binary(target_of(self.device))
        early = binary.waits and math.prod(grid) <= MAX_EARLY_PROGRAMS
        shared_bytes = binary.spreading_bytes(math.prod(grid), *_room(self.device))
        slots = ["P" if type[0] == "!" else _SCALAR_SLOTS[type] for type in variant.signature]
        pack = struct.Struct(_CONFIG + "".join(slots) + _TRITON_SCRATCH).pack_into
        in_order = variant.sources == tuple(map(ARGUMENT, range(len(self.kernel.types))))
        return Launch(
            pack if in_order else _rearranged(pack, variant, len(self.kernel.types)),
            _GEOMETRY.pack(*grid, binary.threads, 1, 1, shared_bytes),
            _ATTRIBUTES.pack(ctypes.addressof(_EARLY_START), early),
            _load(binary, self.device),
            driver().cuLaunchKernelEx,
        )

    def start(self, launch: Launch, arguments: Sequence[Any]) -> None:
        """What host code does in line."""
        scratch, config, slots = per_thread.state
        stream = torch_private.current_raw_stream(self.device)
        launch.pack(scratch, 0, launch.geometry, stream, launch.attributes, *arguments)
        if status := launch.start(config, launch.function, slots, None):
            self.failed(status, launch.function)

    def failed(self, status: int, function: c_void_p | None) -> None:
        """Raises for the launch that is still in the scratch buffer, unless a retry succeeds."""
        if status in _WRONG_CONTEXT_ERRORS:
            _enter_context(self.device)
            _, config, slots = per_thread.state
            status = driver().cuLaunchKernelEx(config, function, slots, None)
        _check(status, f"launching {self.kernel.name}")


def _rearranged(pack: Callable[..., None], variant: Variant, count: int) -> Callable[..., None]:
    """`pack` for a user's kernel, whose parameters are not just the launch's `count` arguments."""
    ahead = 5  # the scratch, 0, geometry, stream and attributes
    literals = variant.sources  # the others are never picked
    positions = [
        ahead + (int(source[1:]) if isinstance(source, str) else count + at)
        for at, source in enumerate(variant.sources)
    ]
    pick = operator.itemgetter(*range(ahead), *positions)
    return lambda *given: pack(*pick(given + literals))


def _nothing(*_: Any) -> Any:
    return 0
