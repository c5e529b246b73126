"""The build for C: attention, convolutions, sort and top-k as kernels, with eager's results."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal
from torch.export import Dim

import pipeline
from pipeline.c_host.support import PRODUCTS, is_size_check
from pipeline.program import Program
from pipeline.runtime import cuda

slow = pytest.mark.slow
attend = F.scaled_dot_product_attention


def standalone(fn, *args, shapes=None):
    """What `save_c` writes, as a program that Python can call."""
    target = cuda.target_of(0) if torch.cuda.is_available() else "sm_90"
    first = pipeline.export(fn, args, None, shapes, target, {"fallback": "error"})
    exported = first._exported.standalone()
    calls = [step for step in exported.graph.plan.named("host.call") if not is_size_check(step)]
    assert {step.attributes["target"] for step in calls} <= PRODUCTS
    return Program(exported, first._weights)


def whole(*shape, device, dtype=torch.bfloat16):
    """Numbers so small that a sum of their products is exact."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def exactly(op, *args, **settings):
    wide = [x.cpu().double() if isinstance(x, torch.Tensor) else x for x in args]
    return op(*wide, **settings).to(args[0])


CONVOLUTIONS = {
    "padded": (F.conv2d, (2, 16, 6, 5), (16, 16, 3, 3), dict(padding=1)),
    "stem": (F.conv2d, (2, 3, 12, 10), (16, 3, 7, 7), dict(stride=2, padding=3)),
    "grouped": (F.conv1d, (2, 6, 11), (4, 3, 3), dict(groups=2, dilation=2, stride=2, padding=3)),
    "transposed": (
        *(F.conv_transpose2d, (1, 4, 4, 3), (4, 3, 3, 2)),
        dict(stride=(2, 3), padding=(1, 0), output_padding=1, groups=2),
    ),
}
MORE_CONVOLUTIONS = {
    "strided": (F.conv2d, (1, 32, 7, 7), (24, 32, 3, 3), dict(stride=2, padding=1)),
    "pointwise": (F.conv2d, (2, 16, 5, 5), (8, 16, 1, 1), dict(stride=2)),
    "padded pointwise": (F.conv2d, (2, 8, 3, 3), (8, 8, 1, 1), dict(padding=2)),
    "depthwise": (F.conv2d, (2, 8, 9, 9), (8, 1, 7, 7), dict(padding=3, groups=8)),
    "multiplier": (F.conv2d, (2, 3, 5, 5), (6, 1, 3, 3), dict(groups=3)),
    "one channel": (F.conv2d, (3, 1, 6, 6), (1, 1, 3, 2), dict(padding="same")),
    "one pixel": (F.conv2d, (1, 10, 3, 3), (5, 10, 3, 3), {}),
    "volume": (F.conv3d, (1, 5, 4, 4, 4), (6, 5, 2, 3, 1), dict(padding=(1, 0, 1))),
    "dilated transposed": (F.conv_transpose1d, (2, 8, 5), (8, 4, 3), dict(dilation=2, padding=1)),
}


@pytest.mark.parametrize(
    "name", [*CONVOLUTIONS, *(pytest.param(name, marks=slow) for name in MORE_CONVOLUTIONS)]
)
def test_convolution(device, name):
    op, image, kernel, settings = (CONVOLUTIONS | MORE_CONVOLUTIONS)[name]
    x, weight = whole(*image, device=device), whole(*kernel, device=device)
    bias = whole(exactly(op, x, weight, **settings).size(1), device=device)
    program = standalone(lambda x, w, b: op(x, w, b, **settings), x, weight, bias)
    torch.testing.assert_close(program(x, weight, bias), exactly(op, x, weight, bias, **settings))


def test_convolution_of_any_size_spreads_no_infinity(device):
    def fn(x, weight):
        return F.conv2d(x, weight, stride=2, padding=1)

    x, weight = whole(2, 3, 8, 8, device=device), torch.ones(4, 3, 3, 3).to(device, torch.bfloat16)
    program = standalone(fn, x, weight, shapes=({0: Dim.DYNAMIC, 3: Dim.DYNAMIC}, None))
    x = whole(3, 3, 8, 11, device=device)
    x[1, 2, 4, 4] = inf
    assert_equal(program(x, weight), exactly(fn, x, weight))


def _repeated(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, width).reshape(batch, -1, length, width)


def _with_groups(q, k, v, mask):
    return attend(q, _repeated(k), _repeated(v), mask)


def _causal(q, k, v, mask):
    return attend(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)


# The function, the shapes of the queries, the keys and the mask, and the mask's dtype.
ATTENTION = {
    "causal": (_causal, (1, 4, 20, 16), (1, 2, 24, 16), None, None),
    "decoding": (_with_groups, (2, 4, 1, 16), (2, 2, 150, 16), (2, 1, 1, 150), torch.bool),
    "boolean": (_with_groups, (2, 4, 19, 16), (2, 2, 21, 16), (2, 1, 19, 21), torch.bool),
    "added": (attend, (3, 40, 8), (1, 18, 8), (40, 18), torch.bfloat16),
}
MORE_ATTENTION = {
    "plain": (attend, (2, 2, 40, 16), (2, 2, 40, 16), None, None),
    "one query": (attend, (2, 3, 1, 16), (2, 3, 70, 16), (1, 70), torch.bool),
    "one key": (attend, (2, 3, 40, 16), (2, 3, 1, 16), None, None),
    "no key": (attend, (2, 3, 5, 16), (2, 3, 0, 16), None, None),
    "matrices": (attend, (5, 12), (7, 12), (5, 7), torch.bool),
    "five dimensions": (attend, (2, 1, 2, 35, 8), (1, 3, 2, 9, 8), (3, 1, 35, 9), torch.bool),
    "wide heads": (attend, (1, 1, 40, 272), (1, 1, 20, 272), None, None),
}


@pytest.mark.parametrize(
    "name", [*ATTENTION, *(pytest.param(name, marks=slow) for name in MORE_ATTENTION)]
)
def test_attention(device, name):
    fn, queries, keys, shape, kind = (ATTENTION | MORE_ATTENTION)[name]
    args = [torch.randn(n, device=device, dtype=torch.bfloat16) for n in (queries, keys, keys)]
    mask = shape and torch.randn(shape, device=device)
    if shape:
        mask.view(-1, shape[-1])[1:2] = -inf  # a row that keeps nothing gives zeros
        mask = mask > -0.5 if kind == torch.bool else mask.to(kind)
    wide = [x.cpu().double() for x in args]
    exact = fn(*wide, shape and (mask.cpu() if kind == torch.bool else mask.cpu().double()))
    program = standalone(fn, *args, mask)
    torch.testing.assert_close(program(*args, mask).cpu().double(), exact, rtol=2**-7, atol=2**-7)
    assert name not in ATTENTION or len(program.kernels) <= 2  # so no scores are stored


@slow
def test_attention_of_any_length(device):
    def inputs(batch, length):
        return [torch.randn(batch, 2, length, 16, device=device) for _ in range(3)]

    def fn(q, k, v):
        return attend(q, k, v, is_causal=True)

    sizes = {0: Dim("batch", min=1), 2: Dim("length", min=1, max=512)}
    program = standalone(fn, *inputs(2, 24), shapes=[sizes] * 3)
    for args in (inputs(3, 70), inputs(1, 5), inputs(2, 1)):
        torch.testing.assert_close(program(*args), fn(*args), rtol=1e-4, atol=1e-4)


def with_ties(*shape, dtype, device):
    if not dtype.is_floating_point:
        low, high = (
            (0, 2) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        pool = torch.cat([torch.randint(low, high, (40,)), torch.tensor([low, high])]).to(dtype)
    else:
        pool = torch.cat([torch.randn(40), torch.tensor([0.0, -0.0, inf, -inf, nan, -nan])])
    return pool[torch.randint(len(pool), shape)].to(device, dtype)


@pytest.mark.parametrize(
    ("dtype", "shape", "dim", "descending"),
    [
        (torch.float32, (2, 300), -1, True),
        (torch.int64, (9, 3), 0, False),
        pytest.param(torch.float64, (2, 5, 3), 1, False, marks=slow),
        pytest.param(torch.bfloat16, (8500,), 0, False, marks=slow),
        pytest.param(torch.uint8, (3, 256), 1, True, marks=slow),
        pytest.param(torch.bool, (2, 2), 1, True, marks=slow),
        pytest.param(torch.float16, (3, 1), 1, False, marks=slow),
        pytest.param(torch.float32, (), 0, False, marks=slow),
    ],
)
def test_sort_is_stable(device, dtype, shape, dim, descending):
    def fn(x):
        return tuple(x.sort(dim=dim, descending=descending, stable=True))

    x = with_ties(*shape, dtype=dtype, device=device)
    for got, want in zip(standalone(fn, x)(x), fn(x.cpu()), strict=True):
        assert_equal(got.cpu(), want, exact=True)


@pytest.mark.parametrize(
    ("count", "largest", "most", "lengths"),
    [
        (5, True, 600, (5, 258, 600)),
        pytest.param(300, False, None, (300, 1100), marks=slow),
        pytest.param(1, True, 9000, (2, 8300), marks=slow),
    ],
)
def test_top_k_of_any_length(device, count, largest, most, lengths):
    def fn(x):
        return tuple(x.topk(count, largest=largest))

    x = torch.randn(2, 400, device=device)
    program = standalone(fn, x, shapes=({1: Dim("n", min=max(count, 2), max=most)},))
    for length in lengths:
        x = with_ties(2, length, dtype=torch.float32, device=device)
        for got, want in zip(program(x), x.cpu().sort(descending=largest, stable=True)):
            assert_equal(got.cpu(), want[:, :count], exact=True)


def test_products_that_cublas_lacks(device):
    def fn(a, b, v):
        return a.float() @ v, v @ v, torch._int_mm(a, b)

    a, b = (whole(*n, device=device, dtype=torch.int8) for n in ((32, 16), (16, 32)))
    v = whole(16, device=device, dtype=torch.float32)
    got = [x.cpu() for x in standalone(fn, a, b, v)(a, b, v)]
    torch.testing.assert_close(got, list(fn(a.cpu(), b.cpu(), v.cpu())))
