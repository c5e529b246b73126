"""Pooling and upsampling, with their gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import check

POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max_dilated": lambda x: F.max_pool2d(x, 2, (3, 1), 1, 2, ceil_mode=True, return_indices=True),
    "max_large": lambda x: F.max_pool2d(x, 6, 2, 2, return_indices=True),
    "max_3d": lambda x: F.max_pool3d(x, 2, return_indices=True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "average_with_gaps": lambda x: F.avg_pool2d(x, 2, (3, 4), 1, ceil_mode=True),
    "average_large": lambda x: F.avg_pool2d(x, (7, 5), 1, 2, divisor_override=3),
    "adaptive_average": lambda x: F.adaptive_avg_pool2d(x, (4, 5)),
    "adaptive_average_1d": lambda x: F.adaptive_avg_pool1d(x[0], 13),
    "adaptive_max": lambda x: F.adaptive_max_pool2d(x, (2, 3), return_indices=True),
}


def images(device, *shape):
    return torch.randn(shape or (2, 3, 9, 10), device=device, requires_grad=True)


@pytest.mark.parametrize("name", POOLS)
def test_pooling(device, name):
    check(POOLS[name], images(device), backward=True)


@pytest.mark.parametrize("name", ["max", "average", "adaptive_average"])
def test_pooling_of_dynamic_sizes(device, name):
    check(POOLS[name], images(device), backward=True, dynamic=True)


def test_small_indices_are_not_added_in_pairs(device):
    """LLVM narrows and pairs those of this gradient, and ptxas would then drop a constant."""
    pool = partial(F.adaptive_avg_pool3d, output_size=6)
    record = check(pool, images(device, 2, 3, 4, 4, 4), backward=True)
    assert "add.s16 " in record.kernels[-1].ptx and "16x2" not in record.kernels[-1].ptx


def test_max_pooling_with_ties_infinities_and_nan(device):
    x = torch.randint(2, (1, 3, 9, 10), device=device).float()
    x[0, 1] = float("-inf")
    x[0, 2, 3, 4] = x[0, 2, 4, 5] = float("nan")
    check(lambda x: (POOLS["max"](x), POOLS["max_large"](x)), x, exact=True)


def test_max_pooling_fuses_and_keeps_channels_last(device):
    x = torch.randn(2, 9, 10, 8, device=device, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    assert check(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), x, exact=True).launches == 1


RESAMPLINGS = {
    "nearest_by_3": partial(F.interpolate, scale_factor=3),
    "nearest": partial(F.interpolate, size=(7, 4)),
    "nearest_exact": partial(F.interpolate, scale_factor=1.6, mode="nearest-exact"),
    "bilinear_by_2": partial(F.interpolate, scale_factor=2, mode="bilinear"),
    "bilinear": partial(F.interpolate, size=(8, 4), mode="bilinear", align_corners=True),
    "bicubic": partial(F.interpolate, scale_factor=(2, 1.5), mode="bicubic"),
    "bicubic_by_4": partial(F.interpolate, scale_factor=(4, 1), mode="bicubic"),
    "linear": lambda x: F.interpolate(x[0], size=11, mode="linear"),
    "trilinear": lambda x: F.interpolate(x[None], scale_factor=(1, 4, 0.5), mode="trilinear"),
}


@pytest.mark.parametrize("name", RESAMPLINGS)
def test_upsampling(device, name):
    check(lambda x: RESAMPLINGS[name](x), images(device, 2, 3, 5, 6), backward=True)


@pytest.mark.parametrize("name", ["nearest_by_3", "bilinear_by_2", "bilinear"])
def test_upsampling_of_dynamic_channels_last_images(device, name):
    x = images(device, 2, 5, 6, 4).detach().permute(0, 3, 1, 2).requires_grad_()
    check(lambda x: RESAMPLINGS[name](x), x, backward=True, dynamic=True)
