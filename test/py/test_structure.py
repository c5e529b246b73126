"""Joins, padding, flips, triangles, and the ops that replace a view."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check

aten = torch.ops.aten
static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True])


@static_and_dynamic
def test_joins(device, dynamic):
    def fn(a, b, counts):
        return torch.cat((a, b * 2, counts), -1), torch.stack((a, -a), 1), torch.cat((a, a[:0], a))

    a, b = torch.randn(5, 7, device=device), torch.randn(5, 3, device=device)
    check(fn, a, b, torch.randint(9, (5, 2), device=device), dynamic=dynamic, exact=True)


def test_join_of_many_pieces(device):
    x = torch.randn(3, 20, device=device)
    check(lambda x: torch.cat([x[:, k:] + k for k in range(18)], 1), x, exact=True)


@static_and_dynamic
def test_rearrangements(device, dynamic):
    def fn(x):
        rolled = x.roll((2, -9), (1, 2)), x.roll(5)
        return x.flip(0, -1), *rolled, x.repeat(2, 1, 3, 1), x.tril(1), x.triu(-2)

    check(fn, torch.randn(3, 5, 7, device=device), dynamic=dynamic, exact=True)


def test_shuffles_and_copying_views(device):
    def fn(x):
        shuffles = F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)
        copies = torch.narrow_copy(x, 1, -3, 2), torch.diagonal_copy(x, 1, 2, 3)
        return *shuffles, *copies, torch.permute_copy(x, (3, 1, 0, 2)), torch.diag_embed(x[0, 0], 1)

    check(fn, torch.randn(2, 8, 4, 6, device=device), exact=True)


@pytest.mark.parametrize(
    ("mode", "dynamic"),
    [
        ("constant", True),
        ("reflect", False),
        ("reflect", True),
        ("replicate", False),
        ("circular", False),
    ],
)
def test_padding(device, mode, dynamic):
    def fn(x):
        return F.pad(x, (2, 3, 1, 0), mode), F.pad(x[0], (-1, 2), mode)

    x = torch.randn(2, 3, 5, 7, device=device, requires_grad=True)
    check(fn, x, backward=True, dynamic=dynamic)


def test_padding_of_channels_last_images(device):
    def fn(x, volume):
        modes = "constant", "reflect", "replicate", "circular"
        return x.roll(1, 2), [
            (F.pad(x, (1, 2, 2, 0), m), F.pad(volume, (1,) * 6, m)) for m in modes
        ]

    x, volume = torch.randn(2, 4, 5, 3, device=device), torch.randn(2, 3, 4, 3, 2, device=device)
    check(fn, x.movedim(-1, 1), volume.movedim(-1, 1), exact=True)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_of_one_volume_in_the_strides_of_channels_last_images(device, mode):
    volume = torch.randn(2, 4, 5, 3, device=device).movedim(-1, 1)
    check(lambda x: F.pad(x, (1, 2, 2, 0, 1, 1), mode), volume, exact=True)


@static_and_dynamic
def test_replaced_views(device, dynamic):
    def fn(x, y):
        return (
            x.slice_scatter(y[:, 1::3], 1, 1, None, 3),
            x.slice_scatter(y[-2:], 0, -2),
            x.select_scatter(y[:, 0], 1, -2),
            x.diagonal_scatter(y.diagonal(-1), -1),
            y.t().contiguous().t().slice_scatter(x[:0], 0, 2, 2),
        )

    x, y = torch.randn(2, 5, 9, device=device)
    check(fn, x, y, dynamic=dynamic, exact=True)


def test_replaced_view_of_an_expanded_tensor(device):
    def fn(row, y):
        x = row.expand(5, 9)
        return x.slice_scatter(y[:2], 0, 1, 3), x.select_scatter(y[0], 0, 2).t() + 1

    check(fn, torch.randn(9, device=device), torch.randn(5, 9, device=device), exact=True)


def test_replaced_view_of_an_overlapping_tensor_is_left_to_pytorch(device):
    x = torch.randn(9, device=device).unfold(0, 4, 1)
    record = check(
        lambda x: x.slice_scatter(x[:1] * 2, 0, 1, 2) + 1, x, fallback="allow", exact=True
    )
    assert len(record.fallbacks) == 1


def test_replaced_strided_view(device):
    x, patch = torch.randn(5, 9, device=device), torch.randn(3, 2, device=device)
    check(lambda x, y: x.as_strided_scatter(y, (3, 2), (7, 2), 4), x, patch, exact=True)


@static_and_dynamic
def test_gradients_of_views(device, dynamic):
    def fn(x):
        views = x[:, 1:8:2], x[-2], x.diagonal(2), x.unfold(1, 4, 2), x.unfold(0, 1, 3)
        return [view * 2 for view in views]

    check(fn, torch.randn(5, 9, device=device, requires_grad=True), backward=True, dynamic=dynamic)


def test_an_index_has_a_say_in_the_strides(device):
    x, at = torch.randn(3, 2, 8, device=device), torch.tensor([0, 5, -1], device=device)
    check(lambda x, at: x.unfold(1, 2, 1)[:, :, at], x, at, exact=True)
