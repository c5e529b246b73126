"""The size of what is compiled: it grows with the program, and fits the GPU."""

import json
import zipfile
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import pipeline
from pipeline.runtime import kernel
from pipeline.targets.target import describe

STRICT = {"fallback": "error"}
# Of IR. One step of each program below takes about a thousand characters.
MOST_CHARACTERS = 250_000
# The shared memory that one program may ask for.
SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227}


# Repeated steps


def assert_stays_small(device, step, example_for, deepest):
    """Tries a few steps first, so that exponential growth fails before it takes minutes."""
    for depth in (8, deepest):

        def function(x, depth=depth):
            for level in range(depth):
                x = step(x, level)
            return x

        x = example_for(depth).to(device)
        program = pipeline.export(function, (x,), options=STRICT)
        size = len(program.ir(after="fuse"))
        assert size <= MOST_CHARACTERS, f"{depth} steps make {size} characters of IR"
    torch.testing.assert_close(program(x), function(x))


def whole_numbers(count):
    return torch.randint(-4, 5, (count,)).float()


def test_an_iterated_stencil_stays_small(device):
    """A kernel would compute each step again at each shifted index."""

    def smooth(x, level):
        return (x.roll(1) + x + x.roll(-1)) * 0.25

    assert_stays_small(device, smooth, lambda depth: torch.randn(64), 16)


def test_a_walsh_hadamard_transform_stays_small(device):
    """Each butterfly needs the stage before it four times: two halves, under two masks."""

    def butterfly(x, level):
        a, b = x.view(-1, 2, 1 << level).unbind(1)
        return torch.stack((a + b, a - b), 1).view(-1)

    assert_stays_small(device, butterfly, lambda depth: whole_numbers(1 << depth), 12)


def test_pointer_jumping_stays_small(device):
    """`p[p]` needs `p` for the index and again for the value."""
    assert_stays_small(device, lambda p, level: p[p], lambda depth: torch.randperm(64), 16)


def test_repeated_shuffles_stay_small(device):
    """Views are composed into one index, which names the one before it twice."""

    def shuffle(x, level):
        return x.view(6, 10).t().reshape(-1)

    assert_stays_small(device, shuffle, lambda depth: torch.randn(60), 16)


def test_a_scan_by_doubling_stays_small(device):
    """Each step needs the one before it in place, and again under the padding's mask."""

    def add_shifted(x, level):
        return x + F.pad(x[: -(1 << level)], (1 << level, 0))

    assert_stays_small(device, add_shifted, lambda depth: whole_numbers(1 << depth), 14)


def test_a_stencil_whose_shifts_lie_in_different_ops_stays_small(device):
    """No value is itself read at two indices: its two users are."""

    def step(x, level):
        return (x * 0.5).roll(1) + (x * 0.25).flip(0)

    assert_stays_small(device, step, lambda depth: torch.randn(64), 16)


# Many operands


def test_joining_many_tensors_takes_few_kernels(device):
    """The pieces differ, so that no kernel serves twice."""
    pieces = tuple(torch.randn(1 + n % 7, 8, device=device) for n in range(49))
    program = pipeline.export(lambda *pieces: torch.cat(pieces), pieces, options=STRICT)
    assert len(program.kernels) == 4
    torch.testing.assert_close(program(*pieces), torch.cat(pieces))


# Shared memory


def shared_kb(function, examples, target, folder):
    """The most that any saved variant of any kernel asks for."""
    pipeline.export(function, examples, target=target, options=STRICT).save(folder / "program")
    with zipfile.ZipFile(folder / "program") as archive:
        kernels = json.loads(archive.read("manifest.json"))["graph"]["kernels"]
    return max(variant["shared_bytes"] for k in kernels for variant in k["variants"]) / 1024


@pytest.mark.parametrize("target", ["sm_86", "sm_89"])
def test_a_transposed_softmax_in_float64_fits_shared_memory(target, tmp_path):
    """The whole tile passes through shared memory."""

    def function(x):
        return x.softmax(1).t().contiguous()

    x = torch.empty(8192, 1024, dtype=torch.float64)
    assert shared_kb(function, (x,), target, tmp_path) <= SHARED_KB[target]


@pytest.mark.parametrize(
    ("target", "count", "shape"),
    [("sm_80", 22, (65536, 1024)), ("sm_90", 8, (16384, 3072))],
    ids=["sm_80", "sm_90"],
)
def test_row_and_column_sums_of_many_operands_fit_shared_memory(target, count, shape, tmp_path):
    """Each further stage of the loop keeps a row of every operand in shared memory."""

    def function(product, *factors):
        for factor in factors:
            product = product * factor
        return product - product.mean(1, keepdim=True), product.sum(0)

    examples = (torch.empty(shape),) * count
    assert shared_kb(function, examples, target, tmp_path) <= SHARED_KB[target]


def test_a_kernel_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(kernel, "describe", lambda name: replace(describe(name), shared_bytes=0))
    program = pipeline.export(lambda x: x.softmax(1), (torch.empty(8, 4096),), target="sm_90")
    with pytest.raises(pipeline.UnsupportedError, match="bytes of shared memory, and sm_90 has 0"):
        _ = program.kernels[0].binary
