"""Complex numbers, which kernels compute as pairs of real ones."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, check

import pipeline


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turns = turns[1 : x.shape[1] + 1].view(1, x.shape[1], 1, -1)
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


def table(device):
    return torch.polar(torch.ones(9, 4, device=device), torch.randn(9, 4, device=device))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotary_embedding_is_one_kernel(device, dynamic):
    x = torch.randn(2, 5, 3, 8, device=device, dtype=torch.bfloat16)
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(x, [0, 1])
    record = check(rotate, x, table(device))
    assert (record.launches, record.calls) == (1, [])


def test_the_gradient_of_a_rotary_embedding(device):
    x = torch.randn(2, 5, 3, 8, device=device, requires_grad=True)
    assert not check(rotate, x, table(device), backward=True).calls


def test_empty_tensors_are_filled_by_a_kernel(device):
    def fn(z):
        return torch.empty_like(z).copy_(z * z), z.new_empty_strided((9, 4), (1, 9)).copy_(z)

    assert not check(fn, table(device)).calls


@pytest.mark.slow
def test_a_saved_program_holds_a_complex_table(device, tmp_path):
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.turns = torch.nn.Buffer(table(device))

        def forward(self, x):
            return rotate(x, self.turns)

    model, x = Rotary(), torch.randn(2, 5, 3, 8, device=device)
    pipeline.export(model, (x,), options={"fallback": "error"}).save(tmp_path / "rotary.pipeline")
    torch.testing.assert_close(pipeline.load(tmp_path / "rotary.pipeline")(x), model(x))


@pytest.mark.slow
def test_arithmetic_and_its_gradient(device):
    def fn(x, y, z):
        a, b = torch.complex(x, y), torch.polar(x.abs(), y)
        c = torch.add((a * 1j).exp(), b.conj(), alpha=2) / (z - 0.5j) - x
        return c.abs(), c.angle(), (1 - c).sum(0).imag

    x, y = (torch.randn(3, 4, device=device, dtype=torch.float64) for _ in range(2))
    z = torch.randn(4, device=device, dtype=torch.complex128)
    check(fn, *(t.requires_grad_() for t in (x, y, z)), backward=True)


def test_copies_keep_eagers_strides_and_aliases(device):
    def fn(z, at, x):
        z[1:].mul_(2j)
        filled = torch.full_like(z, 3, dtype=torch.int32)
        joined = torch.cat([z.t()[at], F.pad(z.t()[:, 1:], (1, 0)).flip(0)]) + x.cfloat()
        return (
            joined,
            -z.t(),
            z.cdouble().mean(),
            z.real,
            z == 2j,
            z[:0] * 2,
            torch.ones_like(z),
            filled,
        )

    z, at = (
        torch.randn(3, 4, device=device, dtype=torch.complex64),
        torch.tensor([2, 0], device=device),
    )
    z[1, 1] = 1
    check(fn, z, at, torch.randn(3, device=device))


def test_large_small_and_zero_parts(device):
    parts = [0.0, 1.0, -3e30, 2e-30]
    z = torch.tensor([complex(*pair) for pair in itertools.product(parts, parts)], device=device)
    powers = torch.tensor([89 + 0.8j, math.inf, complex(-math.inf, 1), 200], device=device)
    check(lambda z: (z[:, None] / z[1:], z[5:6] / z[0], z.abs()), z)
    exp = pipeline.compile(torch.exp, fullgraph=True, options={"fallback": "error"})
    assert_equal(exp(powers).cpu(), powers.cpu().exp())  # on CUDA, eager's first one overflows
