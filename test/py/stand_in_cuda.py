"""Runs a program's C library with no GPU: each cubin's TTIR goes to the interpreter."""

import ctypes
import subprocess
import traceback
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import triton

from pipeline.c_host.binaries import LIBRARY, Binaries

STREAM = 0x5EED
DTYPES = [None, torch.bool, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
DTYPES += [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
_BLAS_TYPES = {0: torch.float32, 1: torch.float64, 2: torch.float16, 14: torch.bfloat16}
_ACTIVATIONS = (torch.clone, torch.relu, partial(torch.nn.functional.gelu, approximate="tanh"))
_SCALARS = {"f32": c_float, "f64": c_double, "i64": c_int64, "i32": c_int, "i1": ctypes.c_bool}


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int), ("rank", c_int), ("sizes", c_int64 * 8))


class Refusal(Exception):
    pass


def shell(*command, **settings):
    command = list(map(str, command))
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **settings
    )
    assert done.returncode == 0, f"{' '.join(command)} gave {done.returncode}:\n{done.stdout}"
    return done.stdout


def pip_cuda(pattern):
    """The folder of a file in the NVIDIA packages that PyTorch depends on."""
    return next((Path(torch.__file__).parents[1] / "nvidia").glob(pattern)).parent


def describe(tensors):
    fields = [(x.data_ptr(), DTYPES.index(x.dtype), x.ndim, tuple(x.shape)) for x in tensors]
    return (Tensor * len(fields))(*fields)


class Driver:
    def __init__(self, folder):
        self.path = folder / "libstand_in.so"
        triton_headers = Path(triton.__file__).parent / "backends/nvidia/include"
        headers = [LIBRARY, pip_cuda("*/include/cublas_v2.h"), triton_headers]
        source = Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", *(f"-I{path}" for path in headers)]
        shell("cc", *flags, source, "-o", self.path)
        self.library = ctypes.CDLL(str(self.path))
        kind = ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_int64), POINTER(c_int64))
        self._callback = kind(self._on_event)
        c_void_p.in_dll(self.library, "on_event").value = ctypes.cast(
            self._callback, c_void_p
        ).value
        self.memory, self.variants, self.launched = [], [], []
        self.captures, self.graphs, self.replayed, self.streams = {}, [], [], [STREAM]

    def variable(self, name):
        return c_int.in_dll(self.library, name)

    @contextmanager
    def setting(self, name, value):
        variable = self.variable(name)
        usual, variable.value = variable.value, value
        try:
            yield
        finally:
            variable.value = usual

    def allocate(self, size):
        """Bytes that read as NaN, at a multiple of 256."""
        whole = torch.full((-(-size // 256) * 256 + 256,), 255, dtype=torch.uint8)
        start = -whole.data_ptr() % 256
        self.memory.append(whole[start : start + size])
        return self.memory[-1]

    def _at(self, address):
        block = next(x for x in self.memory if 0 <= address - x.data_ptr() < len(x))
        return block[address - block.data_ptr() :]

    def _on_event(self, name, values, result):
        try:
            if (answer := getattr(self, "_" + name.decode())(values)) is not None:
                result[0] = answer
        except Exception:
            traceback.print_exc()
            return 999
        return 0

    def _allocate(self, values):
        return self.allocate(values[0]).data_ptr()

    def _queue(self, stream, work):
        if stream in self.captures:
            self.captures[stream].append(work)
        else:
            assert stream in self.streams
            work()

    def _stream(self, values):
        self.streams.append(self.streams[-1] + 1)
        return self.streams[-1]

    def _is_capturing(self, values):
        return int(values[0] in self.captures)

    def _begin_capture(self, values):
        assert values[0] not in self.captures
        self.captures[values[0]] = []

    def _end_capture(self, values):
        self.graphs.append(self.captures.pop(values[0]))
        return len(self.graphs)

    def _replay(self, values):
        self.replayed.append(values[0])
        for work in self.graphs[values[0] - 1]:
            self._queue(values[1], work)

    def _function(self, values):
        """Where variants share a cubin, the last one assumes the least."""
        for number, variant in reversed(list(enumerate(self.variants, 1))):
            binary = variant.binary("sm_90")
            is_named = binary.name.encode() == ctypes.string_at(values[1])
            starts = is_named and ctypes.string_at(values[0], 64) == binary.cubin[:64]
            if starts and ctypes.string_at(values[0], len(binary.cubin)) == binary.cubin:
                return number
        raise LookupError("an unknown cubin")

    def _launch(self, values):
        number, pointers, stream, early, threads, shared_bytes, *grid = values[:9]
        variant = self.variants[number - 1]
        binary, count = variant.binary("sm_90"), len(variant.signature)
        assert threads == binary.threads
        assert shared_bytes == binary.spreading_bytes(grid[0] * grid[1] * grid[2], 3, 65536)
        assert bool(early) == binary.waits
        slots = (c_void_p * (count + 2)).from_address(pointers)
        assert [c_int64.from_address(slot).value for slot in slots[count:]] == [0, 0]
        arguments = []
        for type, slot in zip(variant.signature, slots):
            value = _SCALARS.get(type, c_int64).from_address(slot).value
            arguments.append(self._at(value) if type[0] == "!" else value)
        self._queue(stream, partial(variant.interpreter.launch, tuple(grid), arguments))
        self.launched.append(variant)

    def _product(self, values):
        stream, type, batch, m, n, k, *factors = values[:8]
        dtype = _BLAS_TYPES[type]
        scalar = c_double if dtype == torch.float64 else c_float
        alpha, beta = (scalar.from_address(at).value for at in factors)

        def matrix(rows, columns, address, transposed, leading, step):
            assert leading >= max(1, columns if transposed else rows)
            strides = (step, leading, 1) if transposed else (step, 1, leading)
            memory = self._at(address)
            memory = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)
            return memory.as_strided((batch, rows, columns), strides)

        a, b = matrix(m, k, *values[8:12]), matrix(k, n, *values[12:16])
        c = matrix(m, n, *values[16:20])
        bias = matrix(m, 1, values[20], 0, m, 0) if values[20] else torch.zeros(())
        activate = _ACTIVATIONS[values[21]]

        def multiply():
            total = torch.baddbmm(c.double(), a.double(), b.double(), alpha=alpha, beta=beta)
            c.copy_(activate(total + bias))

        self._queue(stream, multiply)


class Library:
    """A program's C, built with every warning as an error, and called as a C user would."""

    def __init__(self, program, folder, driver, name="model"):
        with patch.object(Binaries, "number", autospec=True, side_effect=Binaries.number) as number:
            program.save_c(folder, name)
        self.variants = [call.args[1] for call in number.call_args_list]
        driver.variants += self.variants
        self.folder, self.driver, self.name = folder, driver, name
        flags = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden"]
        flags += ["-shared", "-fPIC", "-Ddlopen=open_stand_in", "-o", folder / "lib.so"]
        shell("cc", *flags, *folder.glob("*.c"), driver.path, "-lm")
        self.c = ctypes.CDLL(str(folder / "lib.so"))
        self.function("error").restype = c_char_p

    def function(self, name):
        return getattr(self.c, f"{self.name}_{name}")

    def call(self, name, *arguments):
        status = self.function(name)(*arguments)
        assert self.driver.variable("entered").value == 0
        if status:
            raise Refusal(self.function("error")().decode())

    def load(self, weights=None, device=0):
        program = c_void_p()
        self.call("load", weights and bytes(weights), device, byref(program))
        return program

    def empty(self, shape, dtype):
        size = torch.Size(shape).numel() * dtype.itemsize
        return self.driver.allocate(size).view(dtype).view(shape)

    def prepare(self, *given):
        """The inputs, outputs and workspace of a run."""
        inputs = [self.empty(x.shape, x.dtype).copy_(x) for x in given]
        sized, needed = (Tensor * self.function("output_count")())(), c_size_t()
        self.call("output_sizes", describe(inputs), sized)
        self.call("workspace_size", describe(inputs), byref(needed))
        outputs = [self.empty(x.sizes[: x.rank], DTYPES[x.dtype]) for x in sized]
        return inputs, outputs, self.driver.allocate(needed.value)

    def run(self, program, inputs, outputs, workspace):
        memory = c_void_p(workspace.data_ptr()), c_size_t(len(workspace))
        self.call("run", program, describe(inputs), describe(outputs), *memory, c_void_p(STREAM))
        return outputs

    def run_main(self, source, arguments):
        """Runs a C program that uses this library, in this process, where the driver is."""
        flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-Ddlopen=open_stand_in"]
        linked = self.folder / "lib.so", self.driver.path, f"-I{self.folder / 'include'}"
        shell("cc", *flags, source, *linked, "-o", self.folder / "main.so")
        words = [b"main", *map(str.encode, arguments)]
        main = ctypes.CDLL(str(self.folder / "main.so")).main
        assert main(len(words), (c_char_p * len(words))(*words)) == 0
