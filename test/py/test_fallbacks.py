"""Ops that have no kernel run in PyTorch one by one, and what is around them stays fused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, check, recording
from torch import nn

import pipeline


def names(record):
    return {name.split(".")[1] for name in record.fallbacks}


@torch.library.custom_op("fallback_test::in_memory_order", mutates_args=[])
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.numel()], [1]).clone()


@torch.library.custom_op("fallback_test::transposed_result", mutates_args=[])
def transposed_result(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).t().contiguous().t()


@torch.library.custom_op("fallback_test::misdescribed", mutates_args=[])
def misdescribed(x: torch.Tensor) -> torch.Tensor:
    return x[:1].clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))
transposed_result.register_fake(lambda x: x.new_empty(x.shape))
misdescribed.register_fake(lambda x: x.new_empty(x.shape))


@pytest.mark.parametrize("dynamic", [False, True])
def test_fft_and_complex_numbers(device, dynamic):
    def fn(x, w):
        spectrum = torch.fft.rfft(x.sin() * 2) * torch.view_as_complex(w * 3).conj()
        return (
            torch.fft.irfft(spectrum, x.shape[-1]).tanh() + 1,
            spectrum.imag.cos(),
            spectrum.abs(),
        )

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 16), (9, 2)))
    record = check(fn, x, w, fallback="allow", backward=True, dynamic=dynamic)
    assert "_fft_r2c" in names(record) and not names(record) & {"sin", "tanh", "cos"}


def test_complex_arguments_and_results(device):
    def fn(z, x):
        z.mul_(2j)
        return z.real.exp() + x, torch.polar(x.abs(), x * 2), z.conj(), z.t()[1:] + 1.5j

    z, x = torch.randn(4, 3, dtype=torch.complex64, device=device), torch.randn(3, device=device)
    check(fn, z, x, fallback="allow")


def test_sparse_tensors(device):
    def fn(matrix, x):
        return torch.sparse.mm(matrix, x.sin()).relu() + 1, (
            x * 2
        ).relu().to_sparse().to_dense() + 1

    matrix, x = (
        torch.randn(5, 6, device=device).relu().to_sparse(),
        torch.randn(6, 4, device=device),
    )
    with recording() as record:
        results = pipeline.compile(fn)(matrix, x)  # Dynamo breaks the graph at sparse tensors
    for got, want in zip(results, fn(matrix, x)):
        assert_equal(got, want)
    assert not names(record) & {"sin", "relu", "add"}


def test_custom_ops_get_the_strides_of_eager(device):
    def fn(x):
        y = x.t().sin()
        return in_memory_order(y), in_memory_order(y.contiguous()), transposed_result(x).sum(1)

    check(fn, torch.randn(5, 12, device=device))


def test_a_wrong_fake_implementation_is_an_error(device):
    fast = pipeline.compile(lambda x: misdescribed(x) + 1, fullgraph=True)
    with pytest.raises(pipeline.errors.PipelineError, match="fake implementation"):
        fast(torch.randn(4, 3, device=device))


def test_tensors_on_the_cpu_beside_the_others(device):
    def fn(x, table, scale):
        moved = (table * 2).to(device)
        y = (x * scale + moved).relu() / (scale + 1)
        return y, y.cpu().sum(0) + table, x[(table > 0).long()]

    check(fn, torch.randn(3, 4, device=device), torch.randn(4), torch.tensor(1.5), fallback="allow")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 3)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        weights = weights / weights.sum(-1, keepdim=True)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == number)
            result.index_add_(0, token, F.silu(expert(x[token])) * weights[token, rank, None])
        return result


@pytest.mark.parametrize("tokens", [1, 10])
def test_mixture_of_experts(device, tokens):
    x = torch.randn(tokens, 16, device=device, requires_grad=True)
    assert names(check(Experts().to(device), x, fallback="allow", backward=True)) == {"nonzero"}


def test_numpy_functions():
    def fn(points, centres):
        distances = np.sqrt(((points[:, None] - centres) ** 2).sum(-1))
        return np.argmin(distances, 1), np.where(distances > 1, distances, 0).mean(0)

    generator = np.random.default_rng(0)
    args = generator.normal(size=(20, 3)), generator.normal(size=(4, 3))
    with recording() as record:
        options = {"fallback": "error", "interpret": True}  # the arrays are on the CPU
        results = pipeline.compile(fn, fullgraph=True, options=options)(*args)
    assert record.kernels
    for got, want in zip(results, fn(*args)):
        assert isinstance(got, np.ndarray)
        assert_equal(torch.from_numpy(got), torch.from_numpy(want))
