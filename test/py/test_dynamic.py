"""Sizes that change between calls, and sizes that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, check, recording

import pipeline

STRICT = {"fullgraph": True, "options": {"fallback": "error"}}


def test_a_sweep_of_lengths_needs_one_graph_and_few_variants(device):
    def fn(x):
        return (x * 2).softmax(-1), x.sum(0), x[:, 1:] - x[:, :-1]

    fast = pipeline.compile(fn, dynamic=True, **STRICT)
    lengths = sorted({*range(4, 40), *range(40, 4096, 97), *(2**n for n in range(6, 13))})
    with recording() as record:
        for length in [*lengths, 3]:
            x = torch.randn(2, length, device=device)
            for got, want in zip(fast(x), fn(x)):
                assert_equal(got, want)
    assert len(record.graphs) == 1
    # Each power of two has two classes, for the length and for the length less one.
    assert max(len(kernel.variants) for kernel in record.kernels) <= 4 * 12
    x = torch.randn(2, 2, device=device)  # Dynamo specializes on the slices' length of 1
    assert_equal(fast(x)[0], fn(x)[0])


@pytest.mark.parametrize("how", ["automatic", "marked", "all"])
def test_training_with_changing_sizes(device, how):
    def fn(x, w, target):
        hidden = F.gelu(F.layer_norm(x, x.shape[-1:]) @ w).flatten(0, 1)
        return F.cross_entropy(hidden, target.flatten()) / x.shape[1] ** 0.5

    fast = pipeline.compile(fn, dynamic=True if how == "all" else None, **STRICT)
    w = torch.randn(16, 12, device=device, requires_grad=True)
    with recording() as record:
        for length in (5, 7, 32):
            x = torch.randn(3, length, 16, device=device, requires_grad=True)
            target = torch.randint(12, (3, length), device=device)
            if how == "marked":
                torch._dynamo.mark_dynamic(x, 1)
                torch._dynamo.mark_dynamic(target, 1)
            losses = fast(x, w, target), fn(x, w, target)
            assert_equal(*losses)
            for got, want in zip(*(torch.autograd.grad(loss, (x, w)) for loss in losses)):
                assert_equal(got, want)
    assert len(record.graphs) == (4 if how == "automatic" else 2)


def test_arithmetic_on_sizes(device):
    def fn(x, n):
        rows, half = x.shape[0], x.shape[1] // 2
        y = torch.cat([x[:, half:], x[:, :half]], 1) * (rows / n) + max(rows, n) % 3
        return y.reshape(-1)[::2], torch.arange(n, device=device) + rows**2, rows * n, rows > n

    for shape, n in (((5, 9), 4), ((6, 14), 11)):
        check(fn, torch.randn(shape, device=device), n, dynamic=True)


@pytest.mark.parametrize("share", [0.0, 0.05, 0.6])
def test_data_dependent_sizes_reach_later_kernels(device, share):
    def fn(x, mask):
        places, picked = mask.nonzero(), x.masked_select(mask)
        values, counts = (x * 3).long().unique(return_counts=True)
        return places * 2 + 1, picked.exp().cumsum(0), picked.sum(), values * counts, x[mask] + 1

    mask = (torch.arange(20, device=device) < 20 * share).view(4, 5)
    record = check(fn, torch.rand(4, 5, device=device), mask, fallback="allow")
    assert not {name.split(".")[1] for name in record.fallbacks} & {"mul", "exp", "cumsum", "sum"}


@pytest.mark.parametrize("count", [0, 1, 5])
def test_data_dependent_sizes_in_the_backward_graph(device, count):
    def fn(x, w, mask):
        (rows,) = mask.nonzero(as_tuple=True)
        return F.layer_norm((x[rows] * w).sin(), [12]).square().sum(0)

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((8, 12), (12,)))
    mask = torch.arange(8, device=device).flip(0) < count
    record = check(fn, x, w, mask, fallback="allow", backward=True)
    assert set(record.fallbacks) == {"aten.nonzero.default"}


def test_items_as_sizes_positions_and_numbers(device):
    def fn(x, count, factor):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n < x.shape[0])
        ones = torch.ones(n, 2, device=device)
        return x[:n] * factor.item(), x[n] + n, x[n:].sum(0), (ones * 3).sum(), n + 1

    x, factor = torch.randn(9, 4, device=device), torch.tensor([0.5], device=device)
    for count in (0, 3, 8):
        check(fn, x, torch.tensor([count], device=device), factor)


def test_positions_whose_sign_is_unknown(device):
    def fn(x, at):
        n = at.item()
        return x[n:] * 2, x[n].cos(), x[:, :n].sum(1)

    for at in (2, -3):
        check(fn, torch.randn(6, 5, device=device), torch.tensor([at], device=device))


@pytest.mark.parametrize("holds", [lambda n: n <= 4, lambda n: n == 3, lambda n: n % 3 == 0])
def test_a_failed_check_raises(device, holds):
    def fn(x, count):
        n = count.item()
        torch._check(holds(n))
        return x + n

    fast, x = pipeline.compile(fn, **STRICT), torch.randn(4, device=device)
    assert_equal(fast(x, torch.tensor([3], device=device)), x + 3)
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        fast(x, torch.tensor([7], device=device))


def test_sizes_that_are_assumed_equal_are_checked(device):
    def fn(x, a, b):
        return x.masked_select(a) + x.masked_select(b)

    fast, x = pipeline.compile(fn, fullgraph=True), torch.arange(6.0, device=device)
    assert_equal(fast(x, x < 2, x > 3), fn(x, x < 2, x > 3))
    with pytest.raises((RuntimeError, pipeline.errors.PipelineError)):
        fast(x, x < 4, x > 3)
