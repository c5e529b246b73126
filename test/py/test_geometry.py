"""Distances, resampling at computed places, and other ops of vision and metric learning."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import check

import pipeline


@pytest.mark.parametrize("order", [pytest.param(1.5, marks=pytest.mark.slow), math.inf])
def test_distances(device, order):
    a, b = (torch.randn(s, device=device, requires_grad=True) for s in [(2, 4, 3), (5, 3)])
    check(lambda a, b: (torch.cdist(a, b, order), F.pdist(b, order)), a, b, backward=True)


@pytest.mark.parametrize(
    ("mode", "dynamic"),
    [("bilinear", True), pytest.param("bicubic", False, marks=pytest.mark.slow)],
)
def test_antialiased_resizing(device, mode, dynamic):
    x = torch.randn(1, 2, 11, 4, device=device, requires_grad=not dynamic)
    fn = lambda x: F.interpolate(x, (3, 7), mode=mode, antialias=True)  # noqa: E731
    check(fn, x, backward=not dynamic, dynamic=dynamic)


@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "zeros"), ("nearest", "reflection")])
def test_sampling_a_volume(device, mode, padding):
    x, grid = torch.randn(2, 2, 3, 4, 5, device=device), torch.randn(2, 2, 3, 2, 3, device=device)
    check(lambda x, grid: F.grid_sample(x, grid, mode, padding, mode == "nearest"), x, grid)


@pytest.mark.slow
def test_fractional_pooling(device):
    def fn(x, samples):
        return F.fractional_max_pool2d(x, (2, 3), (4, 3), None, True, samples)

    x = torch.randn(2, 2, 7, 9, device=device, requires_grad=True)
    check(fn, x, torch.rand(2, 2, 2, device=device), backward=True)


@pytest.mark.slow
def test_bilinear(device):
    a, b = (torch.randn(5, n, device=device, requires_grad=True) for n in (3, 4))
    check(torch.nn.Bilinear(3, 4, 2).to(device), a, b, backward=True)


@pytest.mark.slow
def test_lu_unpack(device):
    factors, pivots = torch.linalg.lu_factor(torch.randn(2, 5, 3, device=device))
    check(lambda *args: torch.lu_unpack(*args), factors, pivots, exact=True)


def test_rrelu_keeps_its_slopes_for_the_gradient(device):
    x = torch.randn(40, 30, device=device).T.requires_grad_()
    options = {"fallback": "error"}
    y = pipeline.compile(lambda x: F.rrelu(x, 0.1, 0.3, True), fullgraph=True, options=options)(x)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(y, x * slopes)
    drawn = slopes[x < 0]
    assert y.is_contiguous() and (slopes[x > 0] == 1).all()
    assert 0.1 <= drawn.min() < 0.11 and 0.29 < drawn.max() <= 0.3
