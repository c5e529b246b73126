"""Random ops: their distributions, their seeds, and their replay in backward graphs."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, needs_gpu, recording
from torch.utils.checkpoint import checkpoint

import pipeline

N = 1 << 14


def compiled(fn, **settings):
    return pipeline.compile(fn, fullgraph=True, options={"fallback": "error"}, **settings)


def assert_follows(samples, cdf):
    """The Kolmogorov-Smirnov test, which a right generator fails once in a million runs."""
    found = cdf(samples.double().flatten().sort().values.cpu())
    count = len(found)
    assert (found - (torch.arange(count) + 0.5) / count).abs().max() < 2.7 / math.sqrt(count)


def assert_mean(samples, mean, deviation):
    assert abs(samples.double().mean() - mean) < 5 * deviation / math.sqrt(samples.numel())


def philox(key, counter):
    keys, (a, b, c, d) = [key % 2**32, key >> 32 & 0xFFFFFFFF], counter
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = (
            divmod(a * 0xD2511F53, 2**32),
            divmod(c * 0xCD9E8D57, 2**32),
        )
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return [a, b, c, d]


def test_the_bits_are_philox_of_a_seed_from_pytorch(device):
    assert philox(0, (0, 0, 0, 0)) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # published
    fn = compiled(lambda: torch.rand(12, device=device))
    for seed in (1, 2):
        torch.manual_seed(seed)
        key = torch.randint(-(2**63), 2**63 - 1, (), device=device).item()
        words = [word for counter in range(3) for word in philox(key, (counter, 0, 2, 0))]
        torch.manual_seed(seed)
        first = fn()
        assert first.tolist() == [(word >> 8) / 2**24 for word in words]
        assert (fn() != first).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_continuous_distributions(device, dtype):
    def fn(x):
        return (
            torch.rand_like(x),
            torch.empty_like(x).uniform_(-2, 6),
            torch.randn(N, device=device, dtype=dtype),
            torch.normal(x + 3, 2.0),
            torch.empty_like(x).exponential_(4),
            torch.empty_like(x).log_normal_(0, 1),
            torch.empty_like(x).cauchy_(),
        )

    with recording() as record:
        results = compiled(fn)(torch.zeros(N, device=device, dtype=dtype))
    assert record.calls == ["aten.randint.low"]
    normal = torch.special.ndtr
    cdfs = [
        *(lambda v: v, lambda v: (v + 2) / 8, normal, lambda v: normal((v - 3) / 2)),
        *(
            lambda v: 1 - (-4 * v).exp(),
            lambda v: normal(v.log()),
            lambda v: v.atan() / math.pi + 0.5,
        ),
    ]
    for samples, cdf in zip(results, cdfs, strict=True):
        assert samples.dtype == dtype
        assert_follows(samples, cdf)
    # Neither neighbours nor two ops are correlated.
    a, b = results[0] - 0.5, (results[1] - 2) / 8
    for other in (b, *(a.roll(shift) for shift in (1, 2, 3, 4))):
        assert_mean(a * other, 0, 1 / 12)


def test_discrete_distributions_and_narrow_types(device):
    def fn(p):
        return (
            torch.randint(-3, 7, (N,), device=device),
            torch.randint(2**40, (N,), device=device),
            torch.randint_like(p, 5, dtype=torch.uint8),
            torch.bernoulli(p),
            torch.empty_like(p, dtype=torch.bool).bernoulli_(0.2),
            torch.empty_like(p).geometric_(0.25),
            torch.rand_like(p, dtype=torch.bfloat16),
        )

    p = torch.tensor([0, 0.7, 1, 0.7], device=device).repeat(N // 4)
    small, large, byte, coins, flags, tries, narrow = compiled(fn)(p)
    assert small.unique().tolist() == list(range(-3, 7))
    assert byte.dtype == torch.uint8 and byte.unique().tolist() == list(range(5))
    for value in range(-3, 7):
        assert_mean(small == value, 0.1, 0.3)
    assert_follows(large, lambda v: v / 2**40)
    assert_mean(large % 2, 0.5, 0.5)
    assert not coins[0::4].any() and coins[2::4].all()
    assert_mean(coins[1::2], 0.7, math.sqrt(0.21))
    assert_mean(flags, 0.2, 0.4)
    assert_mean(tries, 4, math.sqrt(12))
    assert narrow.min() >= 0 and narrow.max() < 1
    assert_mean(narrow, 0.5, math.sqrt(1 / 12))


def test_layers_share_a_kernel_but_not_a_mask(device):
    def layers(x, w):
        first = F.dropout(x @ w, 0.25)
        return first, F.dropout(first @ w, 0.25)

    x, w = torch.ones(256, 64, device=device), torch.full((64, 64), 1 / 64, device=device)
    with recording() as record:
        first, second = compiled(layers)(x, w)
    assert (record.launches, len(record.kernels)) == (2, 1)
    assert first.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert_mean(first == 0, 0.25, math.sqrt(3 / 16))
    assert_mean((first == 0) & (second == 0), 1 / 16, math.sqrt(15) / 16)


@pytest.mark.parametrize("width, dynamic", [(64, False), (63, False), (64, True)])
def test_dropout_gradient_uses_the_same_mask(device, width, dynamic):
    x = (torch.rand(48, width, device=device) + 1).t().requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled(lambda x: F.dropout(x.t(), 0.5), dynamic=dynamic)(x)
    (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert_equal(grad * x, y.t(), exact=True)
    assert_mean(y == 0, 0.5, 0.5)
    redrawn = width % 4 == 0 and not dynamic
    assert [t.dtype for t in saved] == [torch.int64 if redrawn else torch.bool]


def test_checkpointing_draws_the_same_numbers_again(device):
    def block(x):
        return F.dropout(x, 0.3) * torch.rand_like(x) * torch.randn(x.shape[1], device=device)

    x = (torch.rand(17, 33, device=device) + 1).requires_grad_()
    with recording() as record:
        y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
        (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert_equal(grad * x, y)
    assert record.calls == ["aten.randint.low"]


def test_a_memory_budget_of_nothing_still_saves_the_seed(device):
    x = (torch.rand(8, 64, device=device) + 1).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        y = compiled(lambda x: F.dropout(x, 0.5))(x)
    assert_equal(torch.autograd.grad(y.sum(), x)[0] * x, y)


def test_dropout_of_nothing_and_of_everything(device):
    def fn(x):
        return F.dropout(x, 0.0), F.dropout(x, 1.0), F.dropout(x, 0.5, False), F.dropout2d(x)

    x = torch.rand(8, 16, 2, 3, device=device) + 1
    nothing, everything, evaluated, channels = compiled(fn)(x)
    assert torch.equal(nothing, x) and torch.equal(evaluated, x) and not everything.any()
    kept = channels[:, :, :1, :1] != 0
    assert torch.equal(channels, x * 2 * kept) and kept.any() and not kept.all()


def test_an_explicit_generator_is_left_to_pytorch(device):
    generator = torch.Generator(device)
    fn = pipeline.compile(lambda x: x + torch.rand(8, device=device, generator=generator))
    x = torch.ones(8, device=device)
    generator.manual_seed(3)
    expected = x + torch.rand(8, device=device, generator=generator)
    generator.manual_seed(3)
    assert_equal(fn(x), expected, exact=True)


@needs_gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    fn, x = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(N, device="cuda")
    fn(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fn(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert_mean(first == y, 0.5, 0.5)


def noisy(x):
    """Some of these take two streams, none, or numbers that only the backward pass reads."""
    torch.rand_like(x)
    wide = torch.rand(x.shape, dtype=torch.float64, device=x.device).float()
    certain = torch.bernoulli(x.detach(), 1.0)
    order = torch.randperm(x.size(-1), device=x.device)
    return F.dropout(x, 0.5) * wide * certain * F.dropout1d(x, 0.25).detach() * (order + 1)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.rand_like(x))
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "fn",
    [
        noisy,
        NoisyGradient.apply,
        lambda x: (F.dropout(x, 0.5), x * 2)[1],
        lambda x: checkpoint(F.dropout, F.dropout(x), use_reentrant=False),
        lambda x: torch.compiler.nested_compile_region(lambda x: F.dropout(x) * 2)(x),
    ],
)
def test_one_seed_gives_the_same_numbers_with_and_without_gradients(device, fn):
    fn = pipeline.compile(fn)
    x, results = torch.ones(8, 12, device=device, requires_grad=True), []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        torch.manual_seed(1)
        with mode():
            results.append(torch.stack([fn(x).detach(), torch.rand_like(x)]))
    assert_equal(results[1], results[0], exact=True)
    assert_equal(results[2], results[0], exact=True)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_a_compiled_block_of_several_sizes(device, use_reentrant):
    block = compiled(lambda x: F.dropout(x, 0.5))  # on ones, its result is also its gradient
    shapes = (3, 4), (5, 8), (3, 4), (1, 7)
    xs = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
    ys = [checkpoint(block, x, use_reentrant=use_reentrant) for x in xs]
    sum(y.sum() for y in ys).backward()
    for x, y in zip(xs, ys):
        assert_equal(x.grad, y, exact=True)
