"""Histograms, the places of elements, medians, and writes through a mask."""

import math

import pytest
import torch
from helpers import check

import pipeline
from pipeline.runtime.interpreter import DeviceAssertionError


@pytest.mark.parametrize("dynamic", [False, True])
def test_histc(device, dynamic):
    def fn(x):
        own_range = x.nan_to_num()
        return x.histc(4, -2, 2), x.histc(512, -2, 2), own_range.histc(5), (own_range * 0).histc(3)

    x = torch.tensor([-3, -2, -1.5, -0.25, 0, 0.5, 0.75, 2, 2.5, math.nan], device=device)
    check(fn, x, dynamic=dynamic, exact=True)


@pytest.mark.slow
def test_the_places_of_elements(device):
    def fn(x):
        return (
            torch.nonzero_static(x, size=2),
            torch.nonzero_static(x, size=9, fill_value=-7),
            torch.tril_indices(4, 3, -1, device=device),
            torch.triu_indices(3, 5, 1, dtype=torch.int32, device=device),
        )

    x = torch.tensor([[0, 1.5, 0], [math.nan, 0, -2]], device=device)
    fast = pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})
    torch.testing.assert_close(fast(x), fn(x))


def test_medians_of_short_rows(device):
    def fn(x, gaps):
        of_gaps = gaps.median(1)[0], gaps.nanmedian(1)[0], gaps.nanmedian(), gaps.kthvalue(3)[0]
        return x.median(0), x.kthvalue(2, 1, True), of_gaps

    x = torch.randn(6, 9, device=device, requires_grad=True)
    gaps = torch.tensor([[2, 1, 2, 0], [3, math.nan, -1, 5], [math.nan] * 4], device=device)
    check(fn, x, gaps, backward=True, exact=True)


def test_the_median_of_a_long_row_is_left_to_pytorch(device):
    record = check(lambda x: x.median(0)[0], torch.randn(65, device=device), fallback="allow")
    assert record.fallbacks == ["aten.median.dim"]


def assign(x, mask, rows):
    x = x.clone()
    x[mask] = rows
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_row_for_each_true_of_a_mask(device, dynamic):
    def fn(x, mask, rows, columns):
        y = x.permute(2, 0, 1).clone()
        y[:, mask] = columns
        return assign(x, mask, rows), x.index_put((mask,), rows[:, :1], accumulate=True), y

    mask = torch.tensor([[True, False, True], [False, True, True]], device=device)
    x, rows, columns = (torch.randn(shape, device=device) for shape in [(2, 3, 5), (4, 5), (5, 4)])
    check(fn, x, mask, rows, columns, dynamic=dynamic)


@pytest.mark.parametrize(
    "shape",
    [(2, 3), pytest.param((3,), marks=pytest.mark.slow), pytest.param((), marks=pytest.mark.slow)],
)
def test_the_gradient_of_a_write_through_a_mask(device, shape):
    def fn(x, mask, rows):
        added = x.transpose(0, 1).index_put((mask.T,), rows, accumulate=True)
        return assign(x.sin(), mask, rows), added, assign(x, mask[0].long(), rows)

    x, rows = (torch.randn(s, device=device, requires_grad=True) for s in [(2, 2, 3), shape])
    check(fn, x, torch.tensor([[False, True], [True, False]], device=device), rows, backward=True)


def test_rows_that_do_not_match_the_mask_fail_an_assertion():
    fast = pipeline.compile(assign, fullgraph=True, options={"interpret": True})
    for mask in ([True, False, False, False], [True, True, True, False]):
        with pytest.raises(DeviceAssertionError, match="do not match a mask's count"):
            fast(torch.ones(4, 3), torch.tensor(mask), torch.ones(2, 3))
