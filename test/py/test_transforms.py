"""The transforms of `torch.func`, within a compiled function."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check_steps
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vjp, vmap

import pipeline


@pytest.fixture
def steps(device):
    def run(fn):
        leaves = [torch.randn(4, device=device, requires_grad=True) for _ in range(2)]
        y = fn(*leaves)
        return y, torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)

    return run


@pytest.mark.parametrize("number", [2, 0.5])
def test_a_number_meets_a_batch_of_scalars(steps, number):
    check_steps(steps, vmap(lambda x, y: x * number + y))


@pytest.mark.parametrize("transform", [vmap, grad])
def test_attention_may_share_a_graph_with_a_transform(steps, transform):
    def fn(x, y):
        rows = (transform(lambda z: z.sin().sum())(x) * y).view(1, 1, 2, 2)
        return F.scaled_dot_product_attention(rows, rows, rows)

    check_steps(steps, fn)


class MadeUp(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a, b):
        return a * b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1] * 5, gradient * 3

    @staticmethod
    def jvp(ctx, first, second):
        return first * 7 + second


def made_up(a, b):
    return MadeUp.apply(a, b).sin()


def in_a_dual_level(x, y):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), y.detach())
        return forward_ad.unpack_dual(made_up(dual, y.detach())).tangent * y


DERIVATIVES = {
    "grad": grad(lambda x, y: made_up(x, y).sum()),
    "vmap": vmap(made_up),
    "for each sample": vmap(grad(made_up)),
    "jacrev": jacrev(made_up),
    "vjp": lambda x, y: vjp(made_up, x, y)[1](y)[0],
    "jvp": lambda x, y: jvp(made_up, (x, y), (y, x))[1],
    "a dual level": in_a_dual_level,
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_function_keeps_its_own_derivatives_in_a_full_graph(steps, name):
    check_steps(steps, DERIVATIVES[name])


def with_a_break(x, y):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos() * y


@pytest.mark.parametrize("fn", [*DERIVATIVES.values(), jacrev(with_a_break)])
def test_the_graph_may_break_under_a_transform(steps, fn):
    torch.manual_seed(0)
    expected = steps(fn)
    torch.manual_seed(0)
    torch.testing.assert_close(steps(pipeline.compile(fn)), expected, rtol=1e-4, atol=1e-4)
