"""Tensors that are computed from positions alone: indices, counts and users' masks."""

import random
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import check
from torch.export import Dim

import pipeline


def ttir(record):
    return "\n".join(variant.ttir for variant in record.variants)


def grid(x):
    rows, columns = (torch.arange(n, device=x.device) for n in x.shape)
    return rows[:, None], columns


@pytest.mark.parametrize("dynamic", [False, True])
def test_known_indices_need_no_assertion(device, dynamic):
    def fn(x):
        i, j = grid(x)
        counted = torch.ones_like(j).cumsum(0) - 1
        return x[i, x.size(1) - 1 - j], x[:, j // 2], x.index_select(1, counted) + 1

    record = check(fn, torch.randn(5, 37, device=device), dynamic=dynamic, exact=True)
    assert record.kernels and "tt.assert" not in ttir(record)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_mask_of_int32_positions_is_proved_causal(device, dtype):
    def attend(q):
        at = torch.arange(q.shape[2], dtype=torch.int32, device=q.device).to(dtype)
        return F.scaled_dot_product_attention(q, q, q, at[:, None] >= at)

    example, q = (torch.randn(1, 2, length, 16, device=device) for length in (40, 43))
    options = {"fallback": "error"}
    program = pipeline.export(attend, (example,), None, [{2: Dim("length")}], options=options)
    torch.testing.assert_close(program(q), attend(q), rtol=1e-4, atol=1e-4)
    assert program.kernels == [], "the mask is still computed"
    assert not check(attend, q, dynamic=True).kernels


def test_a_long_count_needs_no_scan(device):
    def fn(x):
        steps = torch.arange(len(x), device=x.device).diff(prepend=x.new_full([1], -1))
        return x + (steps != 1).cumsum(0) + steps.cumsum(0)

    record = check(fn, torch.randint(9, [40000], device=device), exact=True)
    assert record.launches == 1 and "tt.scan" not in ttir(record)


def test_known_indices_of_the_tensor_that_is_written(device):
    def fn(x):
        i, j = grid(x)
        return x.copy_(x[4 - i, (j + 3) % 37])

    check(fn, torch.randn(5, 37, device=device), exact=True)


def banded(x):
    i, j = grid(x)
    return x.masked_fill((j > i * 90) | (j <= i * 90 - 12000), -1).amax(1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_is_cut_at_the_edges_of_a_mask(device, dynamic):
    record = check(banded, torch.randn(600, 9001, device=device), dynamic=dynamic, exact=True)
    assert ttir(record).count("scf.for") > 2


@pytest.mark.parametrize("limit", [sys.maxsize, -sys.maxsize, 20000])
def test_a_comparison_with_any_number(device, limit):
    def fn(x, limit):
        _, j = grid(x)
        return torch.where(j <= limit, x, 0).sum(1), (j + limit > 0).sum()

    check(fn, torch.randint(9, [3, 40001], device=device), limit, dynamic=True, exact=True)


STEPS = [
    *(f"a {op} b" for op in ("+", "-", "*")),
    *(f"a {op} n" for op in ("+", "-", "*", "//", "%")),
    *(f"(a {op} b).long()" for op in ("<", "<=", ">", ">=", "==", "!=")),
    *(f"a.to(torch.{dtype}).long()" for dtype in ("int8", "uint8", "int32", "bool")),
    *("-a", "a * 2**61", "a.minimum(b)", "a.clamp(min=n)", "a.fmod(n)", "a.flip(1)", "a.tril(n)"),
    *("a.div(n, rounding_mode='trunc')", "(a.to(torch.int8) * 50).long()", "a.cumsum(1)"),
    *("torch.where(a > n, a, b)", "a.roll(n, 0)", "a.gather(1, b % a.size(1))", "a * 0 + n"),
    *("F.pad(a, (1, -1), value=n)", "torch.cat([a[:, :2] + n, a[:, 2:]], 1)"),
    *("((a >= n).half() * 70000 > 65504).long()", "(~(a < b) | (b > n)).long()"),
    *("(a > n).float().view(torch.int32).long()", "((a > b) * -2.5).long()", "a & 3", "a << 1"),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic_on_positions(device, seed):
    rng = random.Random(seed)
    lines = ["v0, v1 = (at.expand(x.shape) for at in grid(x))"]
    for new in range(2, 32):
        a, b = (rng.randrange(rng.choice([2, new])) for _ in "ab")
        operands = f"a, b, n = v{a}, v{b}, {rng.choice([-3, -1, 1, 2, 3, 5, 9])}"
        lines += [operands, f"v{new} = {rng.choice(STEPS)}"]
    lines.append(f"return {', '.join(f'v{at} + x' for at in range(32))}")
    scope = {"torch": torch, "F": F, "grid": grid}
    exec("\n    ".join(["def fn(x):", *lines]), scope)
    x = torch.zeros(5, 7, dtype=torch.int64, device=device)
    check(scope["fn"], x, dynamic=bool(seed % 2), exact=True)


@pytest.mark.parametrize("transposes", [False, True])
def test_a_mask_whose_positions_fall_along_one_axis(device, transposes):
    """Triton 3.6 takes `-row` for a multiple of the tile, and would decide lanes in runs."""

    def fn(x):
        at = torch.arange(64, device=device)
        distance = at - at[:, None] if transposes else at[:, None] - at
        return x.masked_fill(distance < 0, 0).sum(0), x.T.masked_fill(distance < 0, 0).contiguous()

    check(fn, torch.randint(9, (64, 64), device=device, dtype=torch.int32), exact=True)
