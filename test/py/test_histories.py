"""A gradient that depends on how a graph made its outputs is eager's, or is refused."""

import gc
import weakref

import pytest
import torch
from helpers import check_steps

import pipeline
from pipeline.errors import UnsupportedError

REFUSAL = {"expected_exception": UnsupportedError, "match": "graph_break"}


@pytest.fixture
def leaf(device):
    return lambda: torch.randn(4, 3, device=device, requires_grad=True)


def compiled(fn):
    return pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})


def chain(x):
    return (inner := x.sin()), inner.exp()


def retained(inner, loss, x):
    inner.retain_grad()
    loss.backward()
    return inner.grad, x.grad


def hooked(inner, loss, x):
    inner.register_hook(lambda gradient: gradient * 3)
    loss.backward()
    return x.grad


def collected(inner, loss, x):
    inner.register_hook((found := []).append)
    loss.backward()
    return found[0] + 0


def asked(inner, loss, x):
    return torch.autograd.grad(loss, (inner, x), allow_unused=True)


def accumulated(inner, loss, x):
    loss.backward(inputs=[inner])
    return inner.grad


looks = pytest.mark.parametrize("look", [retained, hooked, collected, asked, accumulated])
CHAINS = {
    "plain": chain,
    "a view of the input": lambda x: ((inner := x.t()), inner.exp()),
    "two views": lambda x: ((inner := x.sin().t()), inner[1:]),
    "a view further on": lambda x: ((inner := x.sin()), inner.exp()[1:], inner.exp()[:1]),
}


@looks
@pytest.mark.parametrize("name", CHAINS)
def test_a_gradient_that_lacks_a_term_is_refused(leaf, look, name):
    for _ in range(2):  # the second graph comes from the cache
        torch._dynamo.reset()
        inner, later, *_ = compiled(CHAINS[name])(x := leaf())
        with pytest.raises(**REFUSAL):
            look(inner, inner.sum() + later.sum(), x)


WHOLE = {
    "the later output is unused": (chain, lambda inner, later: inner.square().sum()),
    "siblings": (lambda x: (x.sin(), x.exp()), lambda a, b: (a * b).sum()),
    "a view of it": (lambda x: ((y := x.sin()), y[1:]), lambda a, b: (a[1:] * b).sum()),
    "detached": (lambda x: ((y := x.sin()), y.detach() * x), lambda a, b: (a * b).sum()),
    "changed since": (lambda x: ((y := x * 2), y + 1), lambda a, b: (a.mul_(2) * b).sum()),
}


@looks
@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_gradient_is_eagers(leaf, look, name):
    fn, loss_of = WHOLE[name]

    def steps(fn):
        outputs = fn(x := leaf())
        return look(outputs[0], loss_of(*outputs), x)

    check_steps(steps, fn)


@looks
def test_a_graph_break_gives_the_whole_gradient(leaf, look):
    def fn(x):
        inner = x.sin()
        torch._dynamo.graph_break()
        return inner, inner.exp()

    def steps(fn):
        inner, later = fn(x)
        x.grad = None
        return look(inner, inner.sum() + later.sum(), x)

    x = leaf()
    torch.testing.assert_close(steps(pipeline.compile(fn)), steps(fn))


def test_an_input_that_the_graph_writes_is_an_output_too(leaf):
    later = compiled(lambda x: x.mul_(2).sin())(inner := (x := leaf()) + 1)
    with pytest.raises(**REFUSAL):
        retained(inner, later.sum(), x)


def test_a_hook_counts_after_its_tensor_is_gone(leaf):
    inner, later = compiled(chain)(leaf())
    inner.register_hook(torch.zeros_like)
    del inner
    with pytest.raises(**REFUSAL):
        later.sum().backward()


def test_a_hook_that_reads_nothing_runs_and_is_kept(leaf):
    seen = []
    inner, later = compiled(chain)(x := leaf())
    inner.register_hook(lambda gradient: seen.append(gradient) or gradient)
    later.sum().backward(retain_graph=True)
    torch.testing.assert_close(x.grad, x.sin().exp() * x.cos())
    inner.sum().backward()
    assert len(seen) == 2 and seen[1].tolist() == torch.ones_like(x).tolist()


def test_a_refused_pass_has_changed_nothing(leaf):
    inner, later = compiled(chain)(x := leaf())
    with pytest.raises(**REFUSAL):
        asked(inner, later.sum(), x)
    later.sum().backward()
    torch.testing.assert_close(x.grad, x.sin().exp() * x.cos())


def test_other_backward_passes_run_as_ever(leaf):
    outputs, sparse = compiled(chain)(leaf()), leaf().detach().to_sparse().requires_grad_()
    outputs[0].retain_grad()
    (gradient,) = torch.autograd.grad(torch.sparse.sum(sparse * 2), sparse)
    assert gradient.to_dense().unique().tolist() == [2]


def test_outputs_are_freed_without_the_garbage_collector(leaf):
    fn = compiled(chain)
    fn(leaf())
    gc.disable()
    try:
        outputs = fn(leaf())
        references = [weakref.ref(x) for x in (*outputs, outputs[0].grad_fn)]
        del outputs
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


PIECES = {
    "of an output": lambda x: ((y := x * 3), y.unbind()[0]),
    "of an input": lambda x: x.chunk(2),
    "of a temporary": lambda x: (x * 3).split(1),
}


@pytest.mark.parametrize("name", PIECES)
def test_a_piece_has_no_gradient_after_a_write_to_its_memory(leaf, name):
    def steps(fn):
        first, piece, *_ = fn((x := leaf()) + 1)
        gradient = torch.autograd.grad(piece.square().sum(), x)
        with pytest.raises(RuntimeError, match="returns multiple views"):
            piece.mul_(2)
        first, piece, *_ = fn(leaf() + 1)
        first.detach().mul_(2)
        with pytest.raises(RuntimeError, match="returns multiple views"):
            piece.sum().backward()
        return gradient

    check_steps(steps, PIECES[name])
