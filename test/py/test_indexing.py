"""Reads and writes through index tensors."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import check, needs_gpu

import pipeline

static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True])


@static_and_dynamic
def test_gathers(device, dynamic):
    def fn(x, index):
        return (
            x.gather(1, index[..., None]),
            x.index_select(-1, index[0]),
            F.embedding(index, x[0]),
            x.take(index - 3),
        )

    x = torch.randn(4, 5, 7, device=device, requires_grad=True)
    check(fn, x, torch.randint(5, (3, 2), device=device), backward=True, dynamic=dynamic)


def test_advanced_indexing(device):
    def fn(x, i, j):
        return x[i], x[:, i, j], x[i, :, j], x[:, i, :, j], x[..., j.int()], x[1, i, None, 2:]

    i, j = torch.randint(-3, 3, (2, 1), device=device), torch.randint(-3, 3, (6,), device=device)
    check(fn, torch.randn(3, 4, 5, 6, device=device), i, j, exact=True)


def test_indexing_of_scalars_and_by_nothing(device):
    def fn(x, one, zero, none):
        scalars = one.gather(0, zero), one.index_select(0, zero), one.scatter_add(0, zero, one)
        return *scalars, x[none], x.index_add(0, none, x[:0]), x.index_put((none,), one)

    x, zero = torch.randn(4, 3, device=device), torch.tensor(0, device=device)
    check(fn, x, x[0, 0].clone(), zero, zero.new_empty(0), exact=True)


def test_padded_gather_checks_no_index_in_the_padding(device):
    x, index = torch.randn(6, device=device), torch.tensor([7, 12, 9], device=device)
    check(lambda x, i: F.pad(x.index_select(0, i - 7), (2, 3)), x, index, exact=True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_searches(device, dynamic):
    def fn(rows, values):
        ordered, order = rows.sort()
        return (
            torch.searchsorted(ordered, values),
            torch.searchsorted(rows, values, right=True, sorter=order),
            torch.bucketize(values + 0.5, ordered[0], out_int32=True),
        )

    rows, values = (
        torch.randint(9, (3, 8), device=device),
        torch.randint(-1, 10, (3, 5), device=device),
    )
    check(fn, rows, values, dynamic=dynamic)


def test_repeats_given_by_a_tensor(device):
    x, repeats = torch.randn(4, 3, device=device), torch.tensor([2, 0, 3, 1], device=device)
    check(lambda x, n: x.repeat_interleave(n, 0, output_size=6), x, repeats, exact=True)


@static_and_dynamic
def test_scatters(device, dynamic):
    def fn(x, source, order, index):
        return (
            x.scatter(1, order, source),
            x.scatter(1, order[:3, :2], 2.5),
            x.scatter_add(1, index, source),
            x.index_add(1, index[0], source, alpha=2),
            x.index_copy(1, order[0], source),
            x.index_fill(1, order[1] - 7, -1),
            x.index_put((index[:, 0] - 4,), x[:1], accumulate=True),
            x.put(index, source, accumulate=True),
        )

    x, source = torch.randn(4, 7, device=device), torch.randn(4, 5, device=device)
    order = torch.rand(4, 7, device=device).argsort()[:, :5]
    check(fn, x, source, order, torch.randint(4, (4, 5), device=device), dynamic=dynamic)


def test_sizes_that_only_guards_make_equal(device):
    def fn(x, index, few):
        halves = x[:, ::2] + x[:, 1::2]
        return x.index_put((index,), x[:3]), x.index_copy(0, index, x[1:4]), halves, few[2::2] * x

    x, index = torch.randn(7, 6, device=device), torch.tensor([5, 0, 2], device=device)
    check(fn, x, index, torch.randn(4, device=device), dynamic=True, exact=True)


@pytest.mark.parametrize("write", ["index_put((i,), v)", "put(i, v)", "slice_scatter(v, 0, 1, 4)"])
def test_values_of_the_wrong_size_are_an_error(device, write):
    compiled = pipeline.compile(eval(f"lambda x, i, v: x.{write}"), fullgraph=True, dynamic=True)
    x, index = torch.zeros(7, device=device), torch.tensor([5, 0, 2], device=device)
    assert compiled(x, index, torch.ones(3, device=device)).sum() == 3
    with pytest.raises(RuntimeError, match="needs sizes"):
        compiled(x, index, torch.ones(2, device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_reducing_scatters(device, dtype):
    def fn(x, index, source):
        kinds = [("sum", False), ("prod", True), ("mean", True), ("amax", False), ("amin", True)]
        results = [x.scatter_reduce(0, index, source, k, include_self=own) for k, own in kinds]
        return *results, x.index_reduce(0, index[:, 0], source, "mean", include_self=False)

    x, source = (torch.randint(-2, 3, (rows, 3), device=device).to(dtype) for rows in (6, 9))
    if dtype.is_floating_point:
        source[4, 1] = float("nan")
    check(fn, x, torch.randint(5, (9, 3), device=device), source)


def test_scatter_of_one_value_a_row_fuses(device):
    def fn(x, index):
        return x + torch.zeros_like(x).scatter(1, index, 1.0)

    x, index = torch.randn(5, 9, device=device), torch.randint(9, (5, 1), device=device)
    assert check(fn, x, index, exact=True).launches == 1


def test_writes_through_masks(device):
    def fn(x, source):
        y, z = x.clone(), x.clone()
        y[x > 0] = 3
        z[:, x[0] > 0] = x[0, 0]
        return y, z, x.masked_scatter(x < 0, source)

    x, source = torch.randn(4, 6, device=device), torch.randn(30, device=device, requires_grad=True)
    check(fn, x, source, backward=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embedding_gradient(device, dtype):
    def fn(index, a, b):
        return F.embedding(index, a, padding_idx=2), F.embedding(index, b, scale_grad_by_freq=True)

    a, b = (torch.randn(6, 8, device=device, dtype=dtype, requires_grad=True) for _ in range(2))
    check(fn, torch.randint(5, (3, 7), device=device), a, b, backward=True)


def test_deterministic_mode_leaves_float_sums_to_pytorch(device):
    x, index = torch.randn(6, device=device), torch.randint(6, (6,), device=device)
    torch.use_deterministic_algorithms(True)
    try:
        record = check(
            lambda x, i: (x.index_add(0, i, x), i.index_add(0, i, i)), x, index, fallback="allow"
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(record.fallbacks) == 1


OUT_OF_RANGE = [
    ("x[i]", 5),
    ("x[i]", -6),
    ("x.index_select(0, i)", -1),
    ("x.index_add(0, i, x[:1])", 5),
    ("x.scatter(0, i, 1.0)", 5),
    ("torch.nn.functional.nll_loss(x[None], i)", -1),
]


@pytest.mark.parametrize(("expression", "index"), OUT_OF_RANGE)
def test_index_out_of_range_is_an_error(expression, index):
    fn = eval(f"lambda x, i: {expression}")
    compiled = pipeline.compile(
        fn, fullgraph=True, options={"fallback": "error", "interpret": True}
    )
    with pytest.raises((IndexError, RuntimeError, AssertionError), match="out of"):
        compiled(torch.randn(5), torch.tensor([index]))


@needs_gpu
def test_index_out_of_range_asserts_on_the_gpu():
    # A failed assertion ends the CUDA context, so it gets a process of its own.
    script = (
        "import torch, pipeline\n"
        "fn = pipeline.compile(lambda x, i: x[i], options={'fallback': 'error'})\n"
        "print(fn(torch.ones(5, device='cuda'), torch.tensor([5], device='cuda')))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0
    assert "device-side assert" in run.stderr
