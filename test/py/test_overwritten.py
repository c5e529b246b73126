"""Training steps in which a tensor is overwritten between its use and the backward pass."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check, check_steps
from torch.utils.checkpoint import checkpoint

import pipeline
from pipeline.runtime import tensors


@pytest.fixture
def randn(device):
    return lambda *shape, grad=False: torch.randn(shape, device=device, requires_grad=grad)


def used_then_updated(x, count):
    y = x * (count + 1)
    count.add_(1)
    return y


def updated_then_used(x, count):
    count.add_(1)
    return torch.sin(x * count.clone())


def updated_through_views(x, count):
    y = (x * (count[1].expand(4) + 1)).sin() * count[::2].exp().sum()
    count[1:].mul_(2)
    return y


def updated_unseen(x, count):
    y = x * count.cos()
    count.data.add_(1)
    return y


def updated_after_a_checkpoint(x, count):
    y = checkpoint(lambda x, scale: (x * scale).sin(), x, count * 2, use_reentrant=False)
    torch._foreach_add_([count], 1)
    return y


def replaced(x, count):
    y = x * (count + 1)
    count.data = count * 3
    return y


class CountsBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.count.add_(1)
        return grad * 2, None


def updated_in_both_passes(x, count):
    return CountsBothWays.apply(used_then_updated(x, count), count)


@pytest.mark.parametrize(
    ("fn", "dynamic", "calls"),
    [
        *(
            (fn, dynamic, 2)
            for fn in (used_then_updated, updated_through_views)
            for dynamic in (False, True)
        ),
        *((fn, False, 2) for fn in (updated_then_used, updated_unseen, updated_after_a_checkpoint)),
        (replaced, False, 2),
        (updated_in_both_passes, False, 1),
    ],
)
def test_gradients_use_a_buffer_as_it_was(randn, fn, dynamic, calls):
    def steps(fn):
        x, buffer = randn(3, 4, grad=True), randn(4)
        ys = [fn(x, buffer) for _ in range(calls)]
        sum(ys).sum().backward()
        return ys, buffer, x.grad

    check_steps(steps, fn, dynamic=dynamic, fallback="allow" if fn is replaced else "error")


def test_a_memory_budget_of_nothing_saves_the_old_value(randn):
    def steps(fn):
        x = randn(3, 4, grad=True)
        return torch.autograd.grad(fn(x, randn(4)).sum(), x)

    with torch._functorch.config.patch(activation_memory_budget=0.0):
        check_steps(steps, used_then_updated)


@pytest.mark.parametrize(
    "fn",
    [
        lambda hidden, weight: F.silu(hidden, inplace=True) * weight,
        lambda hidden, weight: hidden.mul_(weight).sum(),
        lambda hidden, weight: hidden.add_(weight).relu_(),
        lambda hidden, weight: hidden[1:].mul_(weight).t(),
        lambda hidden, weight: hidden.t().sin_().t() * weight,
    ],
)
@pytest.mark.parametrize("is_view", [False, True])
def test_an_update_of_an_input_that_needs_a_gradient(randn, fn, is_view):
    def steps(fn):
        x, weight = randn(3, 4, grad=True), randn(4, grad=True)
        whole = x * 2
        y = fn(whole[1:] if is_view else whole, weight)
        (y.sum() + whole.square().sum()).backward()
        return y, whole, x.grad, weight.grad

    check_steps(steps, fn)


def test_a_weight_that_is_clamped_in_the_forward_pass(randn):
    def fn(x, weight):
        with torch.no_grad():
            weight.mul_(0.5).clamp_(-0.4, 0.4)
        return (x * weight).sin()

    def steps(fn):
        x, weight = randn(3, 4, grad=True), torch.nn.Parameter(randn(4))
        return torch.autograd.grad(fn(x, weight).sum(), (x, weight)), weight

    check_steps(steps, fn)


def test_autograd_sees_a_write_to_a_weight_that_was_saved_as_a_view(randn):
    weight = randn(4, 4)
    y = pipeline.compile(F.linear, fullgraph=True)(randn(3, 4, grad=True), weight)
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_output_without_a_valid_gradient_fails_only_when_it_is_taken(randn):
    def fn(x):
        y = x.exp()
        return x * 3, y.add_(1)

    x = randn(4, grad=True)
    valid, invalid = pipeline.compile(fn, fullgraph=True)(x)
    valid.sum().backward()
    assert x.grad.tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        invalid.sum().backward()


def test_a_split_of_a_written_weight_shares_its_memory(randn):
    def fn(w):
        with torch.no_grad():
            w.add_(1)
        return w.chunk(2)[1]

    w = randn(4, grad=True)
    half = pipeline.compile(fn, fullgraph=True)(w)
    half.sum().backward()
    assert half.data_ptr() == w[2:].data_ptr() and w.grad.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_write_gives_a_detached_input_a_gradient(randn, needs_gradient, dynamic):
    x, w = randn(4, grad=needs_gradient), randn(4, grad=True)
    fn = pipeline.compile(lambda x, w: x.detach().sub_(w * 2)[1:], fullgraph=True, dynamic=dynamic)
    fn(x, w).sum().backward()
    assert w.grad.tolist() == [0, -2, -2, -2] and x.grad is None


def test_autograd_sees_a_write_to_a_view_of_a_saved_result(randn):
    y = pipeline.compile(lambda x: x.exp().t(), fullgraph=True)(randn(3, 4, grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()


def returned_as_integers(x):
    y = x.exp()
    return y.view(torch.int16), (y.t() @ x).sum()


def returned_as_complex(x):
    y = x.exp()
    return torch.view_as_complex(y.view(4, 2, 2)), (y.t() @ x).sum()


def saved_as_complex(x):
    y = x @ x
    z = torch.view_as_complex(y.view(4, 2, 2))
    return y, (z.mT @ z).abs().sum()


@pytest.mark.parametrize("fn", [returned_as_integers, returned_as_complex, saved_as_complex])
def test_autograd_sees_a_write_to_a_saved_result_in_another_dtype(randn, fn):
    y, loss = pipeline.compile(fn, fullgraph=True)(randn(4, 4, grad=True))
    y.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_views_that_only_the_backward_pass_gets_are_not_tracked(randn, monkeypatch):
    def fn(x):
        a, b = x.cumsum(0).chunk(2)
        return (a @ b).sum()

    monkeypatch.setattr(tensors, "tracked_view", lambda *_: pytest.fail("a view is tracked"))
    check(fn, randn(8, 4, grad=True), backward=True)


def test_a_foreach_update_of_a_view_has_a_gradient(randn):
    def fn(x):
        square = (x * 1).view(2, 2)
        torch._foreach_neg_([square])
        return square * 2

    check(fn, randn(4, grad=True), backward=True)


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))


def test_grouped_attention_trains_when_the_cache_is_written_after_it(randn):
    def fn(q, keys, values, new):
        y = attend(q, keys, values)
        keys.copy_(new)
        return y

    def steps(fn):
        q, keys, values, new = randn(1, 4, 4, 8, grad=True), *(randn(1, 2, 4, 8) for _ in range(3))
        y = fn(q, keys, values, new)
        y.square().sum().backward()
        return y, keys, q.grad

    check_steps(steps, fn)


def test_grouped_attention_trains_when_the_keys_are_scaled_after_it(randn):
    def fn(q, k, v):
        k = k.tanh() + 1
        return attend(q, k, v).square().sum() + k.mul_(3).sum()

    def steps(fn):
        inputs = [randn(1, heads, 4, 8, grad=True) for heads in (4, 2, 2)]
        return torch.autograd.grad(fn(*inputs), inputs)

    check_steps(steps, fn)
