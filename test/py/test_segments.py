"""Reductions of runs of rows: `embedding_bag` and `segment_reduce`."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check

import pipeline
from pipeline.runtime.interpreter import DeviceAssertionError


def bags(device, dtype=torch.int64):
    """The second is empty, and the third holds only the row 5."""
    indices, offsets = [1, 2, 5, 5, 4, 9, 5, 1], [0, 2, 2, 4]
    return [torch.tensor(x, device=device, dtype=dtype) for x in (indices, offsets)]


@pytest.mark.parametrize(
    ("mode", "dynamic"),
    [
        ("sum", False),
        ("mean", False),
        pytest.param("mean", True, marks=pytest.mark.slow),
        ("max", False),
    ],
)
def test_ragged_bags_and_their_gradients(device, mode, dynamic):
    def fn(table, indices, offsets, weights):
        weights = weights if mode == "sum" else None
        return F.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=5
        )

    table, weights = (torch.randn(s, device=device, requires_grad=True) for s in [(10, 3), (8,)])
    check(fn, table, *bags(device), weights, backward=True, dynamic=dynamic)


def test_a_last_offset_int32_indices_and_a_largest_norm(device):
    def fn(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, max_norm=1.5, include_last_offset=True)

    indices, offsets = bags(device, torch.int32)
    check(fn, torch.randn(10, 3, device=device), indices, F.pad(offsets, (0, 1), value=8))


def test_bags_of_one_length_are_one_kernel_without_atomics(device):
    table, indices = torch.randn(10, 4, device=device), torch.randint(10, (3, 12), device=device)
    torch._dynamo.maybe_mark_dynamic(indices, 0)
    torch.use_deterministic_algorithms(True)  # which would refuse atomics
    try:
        record = check(lambda table, x: F.embedding_bag(x, table).relu(), table, indices)
    finally:
        torch.use_deterministic_algorithms(False)
    assert record.launches == 1


def test_bad_indices_and_offsets_fail_an_assertion():
    fast = pipeline.compile(
        lambda *args: F.embedding_bag(*args), fullgraph=True, options={"interpret": True}
    )
    indices, offsets = bags("cpu")
    for bad in [(indices + 1, offsets), (indices, offsets * 3), (indices, offsets[[0, 3, 1, 2]])]:
        with pytest.raises(DeviceAssertionError):
            fast(bad[0], torch.ones(10, 3), bad[1])


@pytest.mark.slow
def test_segment_reduce(device):
    def fn(x, lengths, offsets):
        return (
            torch.segment_reduce(x, "mean", lengths=lengths),
            torch.segment_reduce(x.T, "max", offsets=offsets, axis=1, initial=-0.5),
        )

    lengths = torch.tensor([2, 0, 4], device=device)
    offsets = torch.tensor([[0, 2, 6], [1, 1, 4]], device=device)
    check(fn, torch.randn(6, 2, device=device), lengths, offsets)
