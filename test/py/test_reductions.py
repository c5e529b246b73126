"""Reductions and softmax."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import check

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("dim", "keepdim", "dtype"),
    [(-1, False, torch.float32), (0, True, torch.bfloat16), ((0, 2), False, torch.float64)],
)
def test_over_dimensions(device, dim, keepdim, dtype):
    functions = torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp, torch.nansum
    functions += torch.var, torch.std, torch.var_mean, torch.std_mean

    def fn(x):
        norms = [torch.linalg.vector_norm(x, p, dim, keepdim) for p in (0, 1, 2, 3, INF, -INF)]
        return [f(x, dim, keepdim=keepdim) for f in functions], norms

    check(fn, torch.randn(11, 3, 37, device=device).to(dtype))


@pytest.mark.parametrize("shape", [(), (1,), (3, 2), (9, 13)])
def test_over_everything(device, shape):
    def fn(x):
        extremes = x.max(), x.min(), x.argmax(), x.argmin(), x.aminmax(), x.max(0), x.min(-1, True)
        return extremes, x.sum(), x.mean(), x.prod(), x.var(), x.softmax(0), x.log_softmax(-1)

    check(fn, torch.randn(shape, device=device))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64])
def test_integers_and_booleans(device, dtype):
    def fn(x):
        truths = x.any(1), x.all(0), x.any(), x.all(()), x.count_nonzero(1)
        return truths, x.sum(1), x.sum(0, dtype=x.dtype), x.prod(1), x.amax(1), x.min(1), x.max(0)

    check(fn, torch.randint(-3, 4, (10, 21), device=device).to(dtype), exact=True)


def test_nan_and_infinities(device):
    def fn(x):
        softmaxes = x.softmax(1), x.log_softmax(1), torch.ops.aten._safe_softmax(x, 1)
        return softmaxes, x.logsumexp(1), x.amax(1), x.max(1), x.argmin(1), x.nansum(1), x.var(1)

    x = torch.randn(6, 20, device=device)
    x[0], x[1, 3:], x[2, 4], x[3, 7], x[4, 2], x[4, 9] = -INF, -INF, INF, NAN, INF, NAN
    check(fn, x)


def test_nothing_to_reduce(device):
    def fn(x):
        return (
            x.sum(1),
            x.prod(1),
            x.mean(1),
            x.var(1),
            x.any(1),
            x.all(1),
            x.logsumexp(1),
            x.norm(),
        )

    check(fn, torch.randn(3, 0, device=device))


def test_symbolic_sizes(device):
    def fn(x):
        return x.mean(1), x.var(0), x.argmax(), (x > 0).sum(1), x.softmax(1)

    check(fn, torch.randn(12, 45, device=device), dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients(device, dtype):
    def fn(a, b, c, d, e):
        return a.softmax(-1), b.log_softmax(0), c.logsumexp(1), d.std(1), e.amax(0)

    xs = [torch.randn(10, 33, device=device).to(dtype).requires_grad_() for _ in range(5)]
    check(fn, *xs, backward=True)


@pytest.mark.parametrize("length", [1, 4, 64])
def test_a_sum_of_negative_zeros_is_positive_zero(device, length):
    def fn(x):
        pooled = F.avg_pool1d(x, min(length, 2))
        return x.sum(1), x.mean(1), x.sum(), x.nansum(1), x.cumsum(1), pooled

    check(fn, -torch.zeros(2, length, device=device), exact=True)


def test_an_extreme_whose_position_is_unused_is_a_plain_reduction(device):
    x = torch.randn(3, 70, 5, device=device)
    x[1, 7, 2] = torch.nan

    def fn(x):
        return x.max(1).values, (x > 1).min(1, keepdim=True)[0], x[0, 0, 0].max(0)[0]

    record = check(fn, x, exact=True)
    assert record.kernels and not any("argm" in k.lower.untiled for k in record.kernels)


def test_dead_lanes_divide_no_zero(device):
    x = torch.randn(9, 37, device=device)
    x[2, 5] = -0.0
    record = check(lambda x: x / x.abs().amax(1, keepdim=True), x, exact=True)
    (variant,) = record.variants
    selected = set(re.findall(r"(%\w+) = arith.select", variant.ttir))
    assert selected & set(re.findall(r"precise_divf\"\((%\w+)", variant.ttir))
