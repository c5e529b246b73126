"""Running sums, products and extremes."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check


@pytest.mark.parametrize("dynamic", [False, True])
def test_scans(device, dynamic):
    def fn(x):
        return x.cumsum(1), x.cumprod(0), x.logcumsumexp(-1), (x > 0).cumsum(-1), x[0, 0].cumsum(0)

    check(fn, torch.randn(5, 37, device=device), dynamic=dynamic)


def test_running_extremes_take_the_last_tie_and_keep_nan(device):
    x = torch.randint(4, (3, 40), device=device).float()
    x[1, 7] = x[1, 20] = float("nan")
    check(lambda x: (*x.cummax(1), *x.cummin(0)), x, exact=True)


def test_gradient_of_a_scan(device):
    x = torch.randn(4, 19, device=device, requires_grad=True)
    check(lambda x: x.cumsum(1), x, backward=True)


@pytest.mark.parametrize(
    ("shape", "dim", "dynamic"),
    [((2, 40001), 1, False), ((2, 40001), 1, True), ((4096, 20), 0, False)],
)
def test_few_long_rows_are_split(device, shape, dim, dynamic):
    x = torch.randint(-9, 9, shape, device=device)
    assert check(lambda x: x.cumsum(dim), x, dynamic=dynamic).launches > 1


def test_a_split_scan_stores_only_its_result(device):
    x = torch.randint(-1, 2, (9, 33001), device=device).half()[::3]
    record = check(lambda x: x.cumsum(1), x)
    moved = sum(kernel.bytes_moved for kernel in record.kernels)
    assert record.launches > 1 and moved < 3.5 * x.numel() * x.itemsize


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.pad(x[:, :-1].cumsum(1), (1, 0)),
        lambda x: F.pad(x.cumsum(1) * 2, (2, 1, 0, 1), value=3),
        lambda x: torch.cat([torch.ones_like(x[:, :1]), x.cumprod(1)], 1),
    ],
)
def test_a_scan_is_stored_inside_its_padding(device, fn, dynamic):
    x = torch.randint(-1, 2, (5, 300), device=device).float()
    (graph,) = check(fn, x, dynamic=dynamic).graphs
    assert len(graph.plan.named("host.alloc")) == 1


@pytest.mark.parametrize("dim", [1, 2])
def test_a_scan_of_a_few_elements_is_pointwise(device, dim):
    def fn(x, y):
        return x.cumprod(dim), y.cumsum_(dim)

    record = check(fn, *torch.randn(2, 50, 3, 4, device=device))
    assert not any("tt.scan" in kernel.ttir for kernel in record.kernels)
