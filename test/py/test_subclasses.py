"""Jagged tensors, and other subclasses of `Tensor`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import pipeline

with_and_without_gradients = pytest.mark.parametrize("grad", [False, True])


def plain(x):
    if isinstance(x, TwoTensor):
        return x.a, x.b
    return (x.values(), x.offsets()) if x.is_nested else (x.as_subclass(torch.Tensor),)


def check(fn, make, grad, fallback="error"):
    """`make(lengths)` gives the arguments. The second call makes their sizes dynamic."""

    def outcome(function, lengths):
        torch.manual_seed(0)
        args = [x.requires_grad_(grad and x.is_floating_point()) for x in make(lengths)]
        y = function(*args)
        if grad:
            (y.values() if y.is_nested else y).sin().sum().backward()
        return type(y), [plain(x) for x in (y, *args, *(x.grad for x in args if x.requires_grad))]

    compiled = pipeline.compile(fn, fullgraph=True, options={"fallback": fallback})
    for lengths in ((2, 3), (4, 1, 2)):
        (kind, got), (eager_kind, want) = outcome(compiled, lengths), outcome(fn, lengths)
        assert kind is eager_kind
        assert_close(got, want, atol=1e-4, rtol=1e-4)


def jagged(lengths, device):
    rows = [torch.randn(length, 4, device=device) for length in lengths]
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


@with_and_without_gradients
def test_a_jagged_input(device, grad):
    def fn(x, w):
        return F.linear(x.sin() * 2, w).relu().unflatten(-1, (2, 3))

    check(fn, lambda lengths: (jagged(lengths, device), torch.randn(6, 4, device=device)), grad)


def test_only_the_values_of_a_jagged_input_reach_the_output(device):
    check(lambda x: (x * 2).values().sum(0), lambda lengths: [jagged(lengths, device)], True)


def pairs(lengths, device):
    return TwoTensor(*(torch.randn(sum(lengths), 4, device=device) for _ in "ab"))


@pytest.mark.parametrize("make", [jagged, pairs])
@pytest.mark.parametrize("used", range(3))
def test_an_unused_output_may_be_a_subclass(device, make, used):
    def fn(x, w):
        shifted = x * w + 1
        return (shifted.values() if x.is_nested else shifted).sum(0), x.sin(), (x * 0).sqrt() * 0

    def outcome(function, lengths):
        torch.manual_seed(0)
        leaves = [
            x.requires_grad_() for x in (make(lengths, device), torch.randn(4, device=device))
        ]
        y = function(*leaves)[used]
        (y.values() if y.is_nested else y).sum().backward()
        return [x.grad if x.grad is None else plain(x.grad) for x in leaves]

    compiled = pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})
    for lengths in ((2, 3), (4, 1, 2)):
        assert_close(outcome(compiled, lengths), outcome(fn, lengths), equal_nan=True)


def test_a_jagged_input_is_changed_in_place(device):
    check(lambda x: x.mul_(2) + 1, lambda lengths: [jagged(lengths, device)], False)


def test_a_jagged_tensor_is_made_in_the_graph(device):
    def fn(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values * 2, offsets).cos()

    check(fn, lambda lengths: [x.clone() for x in plain(jagged(lengths, device))], True, "allow")


@with_and_without_gradients
def test_a_subclass_that_wraps_tensors(device, grad):
    check(lambda x: (x * 2).softmax(-1), lambda lengths: [pairs(lengths, device)], grad)


class DoublingProducts(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result * 2 if function is torch.mm else result


@with_and_without_gradients
def test_an_override_of_a_function_takes_effect_once(device, grad):
    def make(lengths):
        x = torch.randn(sum(lengths), 4, device=device).as_subclass(DoublingProducts)
        return x, torch.randn(4, 6, device=device)

    check(lambda x, w: torch.mm(x, w).cos(), make, grad)
