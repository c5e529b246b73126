"""Writes by the caller, before the backward pass, to tensors that eager's does not read."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from helpers import check_steps, needs_gpu
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import pipeline

SMALL, LARGE = (3, 4), (130, 128)  # on each side of the size of what may be copied beforehand


@pytest.fixture
def randn(device):
    return lambda *shape, grad=True: torch.randn(shape, device=device, requires_grad=grad)


def shifted_sine(x, bias):
    return (x + bias).sin()


def assign(x):
    x.data = x.data + 1


def through_another_tensor(x):
    other = x.new_empty(0).detach()
    other.data = x
    other.add_(1)


def array_of(x):
    """What NumPy makes of a tensor, or CuPy on a GPU."""
    if x.is_cpu:
        return x.detach().numpy()
    return SimpleNamespace(__cuda_array_interface__=x.detach().__cuda_array_interface__)


def through_an_array(x):
    torch.as_tensor(array_of(x), device=x.device).add_(1)


HIDDEN_WRITES = {
    "data": lambda x: x.data.add_(1),
    "data of a view": lambda x: x[1:].data.neg_(),
    "data of a detached tensor": lambda x: x.detach().data.zero_(),
    "a list of data": lambda x: torch._foreach_add_([x.data], 1),
    "DLPack": lambda x: torch.from_dlpack(x.detach()).add_(1),
    "an array": through_an_array,
    "assigned": assign,
    "assigned to another": through_another_tensor,
}


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hidden_write_to_an_input_leaves_the_gradients(randn, shape, dynamic):
    def steps(fn):
        found = []
        for write in HIDDEN_WRITES.values():
            inputs = randn(*shape), randn(shape[1])
            y = fn(*inputs)
            for x in inputs:
                write(x)
            found += [*inputs, *torch.autograd.grad(y.sum(), inputs)]
            if write is assign:
                torch._dynamo.reset()  # so that the graphs come from the cache
        return found

    check_steps(steps, shifted_sine, dynamic)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_hidden_write_to_an_output_leaves_the_gradients(randn, shape):
    def fn(x, w):
        scores = x @ w
        return scores, (scores + 1).sin().sum()

    def steps(fn):
        inputs = randn(shape[0], 2), randn(2, shape[1])
        scores, loss = fn(*inputs)
        scores.data.sign_()
        return torch.autograd.grad(loss, inputs)

    check_steps(steps, fn)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("kind", [torch.nn.Parameter, lambda x: x], ids=["parameter", "leaf"])
def test_a_tensor_that_eager_saves_for_one_output_is_read_for_no_other(randn, shape, used, kind):
    def steps(fn):
        inputs = kind(randn(*shape)), randn(shape[1])
        y = fn(*inputs)[used]
        inputs[0].data.add_(1)
        return torch.autograd.grad(y.sum(), inputs)

    check_steps(steps, lambda x, bias: (x * bias, shifted_sine(x[1:], bias)))


def test_a_checkpoint_without_gradients_saves_nothing(randn):
    def steps(fn):
        x, bias = randn(*SMALL), randn(4, grad=False)
        y, _ = fn(x, bias)
        bias.data.add_(1)
        return torch.autograd.grad(y.sum(), x)

    check_steps(steps, lambda x, b: ((x + b).sin(), checkpoint(torch.exp, b, use_reentrant=False)))


def grouped_attention(q, k, v):
    k = k + 1
    return k, F.scaled_dot_product_attention(q, *(x.repeat_interleave(2, 1) for x in (k, v)))


def softmax_by_hand(q, k, v):
    scores = q[:, :2] @ k.mT
    powers = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (weights := powers / powers.sum(-1, keepdim=True)), weights.clone() @ v.clone()


@pytest.mark.parametrize("fn", [grouped_attention, softmax_by_hand])
@pytest.mark.parametrize("queries", [1, 4])
def test_a_rewrite_of_attention_saves_nothing_of_the_caller(randn, fn, queries):
    def steps(fn):
        inputs = randn(1, 4, queries, 8), randn(1, 2, 4, 8), randn(1, 2, 4, 8)
        returned, y = fn(*inputs)
        returned.data.square_()
        inputs[2].data.square_()
        return torch.autograd.grad(y.square().sum(), inputs)

    check_steps(steps, fn)


@pytest.mark.parametrize("is_weight", [False, True])
def test_a_weight_or_a_small_counter_may_be_written_in_any_way(randn, is_weight):
    def steps(fn):
        x, count = (
            randn(*SMALL),
            torch.nn.Parameter(randn(4)) if is_weight else randn(4, grad=False),
        )
        y = fn(x, count)
        count.detach().add_(1)
        return torch.autograd.grad(y.sum(), x)

    check_steps(steps, lambda x, count: x * (count + 1))


def test_the_cache_tells_a_buffer_from_another_tensor(randn):
    class Shifted(torch.nn.Module):
        def forward(self, x):
            return shifted_sine(x, self.bias)

    for kind in (torch.clone, torch.nn.Buffer):
        torch._dynamo.reset()
        model, x = Shifted(), randn(*LARGE)
        model.bias = kind(randn(*LARGE, grad=False))
        slope, y = (x + model.bias).cos(), pipeline.compile(model, fullgraph=True)(x)
    model.bias.add_(1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], slope)


def test_a_small_output_may_be_written_in_any_way(randn):
    def steps(fn):
        total, y = fn(x := randn(*SMALL))
        total /= 4
        return torch.autograd.grad(y.sum(), x)

    check_steps(steps, lambda x: (total := x.sum(), (x * (total + 1)).sum()))


@pytest.mark.parametrize("kind", [torch.nn.Parameter, lambda x: x], ids=["parameter", "leaf"])
def test_a_fused_optimizer_may_step_a_large_weight(randn, kind):
    def steps(fn):
        x, weight = randn(LARGE[1]), kind(randn(*LARGE))
        y = fn(x, weight)
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD([weight], lr=1, fused=True).step()
        return torch.autograd.grad(y.sum(), (x, weight))

    check_steps(steps, shifted_sine)


def test_a_fused_optimizer_may_step_the_base_of_an_input(randn):
    def steps(fn):
        x, weight = randn(4), torch.nn.Parameter(randn(4, 3))
        y = fn(x, weight.t())
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD([weight], lr=1, fused=True).step()
        return torch.autograd.grad(y.sum(), x)

    check_steps(steps, shifted_sine)


def test_a_large_weight_is_not_copied_to_compute_from_it_again(randn, device):
    table, index = torch.nn.Parameter(randn(*LARGE)), torch.tensor([3, 5], device=device)
    y = pipeline.compile(lambda index: table[index].sin(), fullgraph=True)(index)
    assert [x.shape for x in y.grad_fn.saved_tensors if x.ndim == 2] == [y.shape]


def test_data_may_have_been_taken_before_the_call(randn):
    def steps(fn):
        x, bias = randn(*LARGE), randn(LARGE[1])
        data = x.data
        y = fn(x, bias)
        data.add_(1)
        return torch.autograd.grad(y.sum(), (x, bias))

    check_steps(steps, shifted_sine)


def test_an_input_may_lie_in_another_librarys_memory(randn, device):
    def steps(fn):
        owner, bias = randn(*LARGE), randn(LARGE[1])
        y = fn(torch.as_tensor(array_of(owner), device=device), bias)
        owner.detach().add_(1)
        return torch.autograd.grad(y.sum(), bias)

    check_steps(steps, shifted_sine)


def fill(x):
    tl.store(x + tl.arange(0, 128), 1.0)


def fill_first(pair):
    tl.store(pair[0] + tl.arange(0, 128), 1.0)


def fill_block(descriptor):
    descriptor.store([0, 0], tl.full((8, 128), 1.0, tl.float32))


LAUNCHES = {
    "by position": lambda jit, x: jit(fill)[(1,)](x),
    "by name": lambda jit, x: jit(fill)[(1,)](x=x[2:]),
    "with heuristics": lambda jit, x: triton.heuristics({})(jit(fill))[(1,)](x),
    "in a tuple": lambda jit, x: jit(fill_first)[(1,)]((x, 3)),
    "in a descriptor": lambda jit, x: jit(fill_block)[(1,)](
        TensorDescriptor.from_tensor(x, [8, 128])
    ),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_triton_kernel_may_write_to_an_input(randn, launch):
    def steps(fn):
        x, bias = randn(*LARGE), randn(LARGE[1])
        y = fn(x, bias)
        LAUNCHES[launch](triton.jit if x.is_cuda else InterpretedFunction, x)
        assert (x == 1).sum() >= 128
        return torch.autograd.grad(y.sum(), (x, bias))

    check_steps(steps, shifted_sine)


@needs_gpu
def test_a_cuda_graph_may_write_to_an_input(randn):
    def steps(fn):
        source, bias = randn(*LARGE, grad=False), randn(LARGE[1])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x = source.mul_(2) + 1
        total = 0
        for _ in range(2):
            graph.replay()
            total = total + fn(x, bias).sum()
        return torch.autograd.grad(total, bias)

    check_steps(steps, shifted_sine)


@needs_gpu
def test_a_hidden_write_may_be_captured_between_the_passes(randn):
    def steps(fn):
        x, bias = randn(*LARGE), randn(LARGE[1])
        y = fn(x, bias)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x.data.add_(1)
        graph.replay()
        return x, *torch.autograd.grad(y.sum(), (x, bias))

    check_steps(steps, shifted_sine)


@needs_gpu
def test_an_output_may_be_written_between_two_captured_passes(randn):
    def fn(x, w):
        scores = x @ w
        return scores, (scores + 1).sin().sum()

    def steps(fn):
        graphed = torch.cuda.make_graphed_callables(
            lambda x, w: fn(x, w), (randn(LARGE[0], 2), randn(2, LARGE[1]))
        )
        found = []
        for _ in range(2):
            scores, loss = graphed(*(inputs := (randn(LARGE[0], 2), randn(2, LARGE[1]))))
            scores.detach().sign_()
            found += [grad.clone() for grad in torch.autograd.grad(loss, inputs)]
        return found

    check_steps(steps, fn)


@needs_gpu
def test_a_capture_of_both_passes_copies_nothing(randn, monkeypatch):
    x, bias = randn(*LARGE), randn(LARGE[1])
    fn = pipeline.compile(shifted_sine, fullgraph=True, options={"fallback": "error"})
    torch.autograd.grad(fn(x, bias).sum(), x)
    monkeypatch.setattr("pipeline.runtime.borrowing._copy", lambda _: pytest.fail("it is copied"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (gradient,) = torch.autograd.grad(fn(x, bias).sum(), x)
    x.detach().add_(1)
    graph.replay()
    torch.testing.assert_close(gradient, (x + bias).cos())


@needs_gpu
def test_a_failed_capture_still_ends(randn, monkeypatch):
    x, bias = randn(*LARGE), randn(LARGE[1])
    fn = pipeline.compile(shifted_sine, fullgraph=True, options={"fallback": "error"})
    fn(x, bias)
    monkeypatch.setattr("pipeline.runtime.borrowing._copy", lambda _: 1 / 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        y = fn(x, bias)
        with pytest.raises(ZeroDivisionError):
            graph.capture_end()
        assert y.requires_grad and not torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag])
def test_the_old_value_keeps_its_lazy_sign(randn, shape, view):
    def steps(fn):
        x, w = view(torch.view_as_complex(randn(*shape, 2, grad=False))), randn(*shape)
        y = fn(x, w)
        x.data.add_(1)
        return torch.autograd.grad(y.sum(), w)

    check_steps(steps, lambda x, w: (w * (x + 1) + 1).abs(), fallback="allow")


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, partial(FakeTensorMode, allow_non_fake_inputs=True)]
)
def test_data_may_be_taken_in_any_mode(randn, mode):
    def steps(fn):
        x, bias = randn(*LARGE), randn(LARGE[1])
        y = fn(x, bias)
        with mode():
            assert x.data.shape == LARGE
        x.data.add_(1)
        return torch.autograd.grad(y.sum(), (x, bias))

    check_steps(steps, shifted_sine)


def test_each_of_several_calls_keeps_its_own_value(randn):
    def steps(fn):
        x, bias, total = randn(*LARGE), randn(LARGE[1]), 0
        for _ in range(2):
            total = total + fn(x, bias).sum() + fn(x, bias * 2).sum()
            x.data.mul_(2)
        return torch.autograd.grad(total, (x, bias))

    check_steps(steps, shifted_sine)


LAYOUTS = {
    "transposed": lambda x: x.t(),
    "with gaps": lambda x: x[1:, 1::2],
    "expanded": lambda x: x[3].expand(200, -1),
    "windows": lambda x: x.flatten()[1:1000].unfold(0, 100, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_old_value_keeps_its_layout(randn, layout):
    def steps(fn):
        whole = randn(200, 200)
        x = LAYOUTS[layout](whole * 1)
        y = fn(x, bias := randn(x.shape[1]))
        x.data[0].add_(1)
        return torch.autograd.grad(y.sum(), (whole, bias))

    check_steps(steps, shifted_sine)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_a_strided_view_counts_from_the_old_storage(randn, shape):
    def fn(x, w):
        return w * (x.as_strided(shape, (shape[1], 1), 2) + 1)

    def steps(fn):
        x, w = randn(shape[0] + 2, shape[1], grad=False)[1:-1], randn(*shape)
        y = fn(x, w)
        x.data.add_(1)
        return torch.autograd.grad(y.sum(), w)

    check_steps(steps, fn)


def test_a_hidden_write_reaches_the_parts_of_a_subclass(randn):
    def steps(fn):
        x = TwoTensor(randn(*LARGE, grad=False), randn(*LARGE, grad=False)).requires_grad_()
        y = fn(x)
        x.data.add_(1)
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
        return gradient.a, gradient.b

    check_steps(steps, lambda x: (x + 1).sin())


def test_hooks_on_saved_tensors_hide_no_write(randn):
    def steps(fn):
        x, bias = randn(*LARGE), randn(LARGE[1])
        with saved_tensors_hooks(torch.detach, lambda saved: saved):
            y = fn(x, bias)
        x.detach().add_(1)
        return torch.autograd.grad(y.sum(), (x, bias))

    check_steps(steps, shifted_sine)


def test_a_tensor_that_eager_saves_is_read_as_it_is_then(randn):
    def steps(fn):
        x, w = randn(*SMALL), randn(4, 4)
        y = fn(x, w)
        w.data.sign_()
        return torch.autograd.grad(y.sum(), x)

    check_steps(steps, F.linear)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_seen_write_to_a_large_input_is_refused(randn, is_compiled):
    x = randn(*LARGE)
    y = pipeline.compile(shifted_sine, fullgraph=True)(x, randn(LARGE[1]))
    if is_compiled:
        pipeline.compile(HIDDEN_WRITES["data"], fullgraph=True)(x)
    else:
        x.detach().add_(1)
    x.data.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_large_input_is_not_copied_without_need(randn, monkeypatch, is_checkpointed):
    x, bias = randn(*LARGE), randn(LARGE[1])
    fn = pipeline.compile(shifted_sine, fullgraph=True, options={"fallback": "error"})
    monkeypatch.setattr("pipeline.runtime.borrowing._copy", lambda _: pytest.fail("it is copied"))
    y = checkpoint(fn, x, bias, use_reentrant=False) if is_checkpointed else fn(x, bias)
    large = [saved for saved in y.grad_fn.saved_tensors if saved.shape == LARGE]
    assert [saved.data_ptr() for saved in large] == [x.data_ptr()]


def test_dynamo_still_traces_the_data_of_a_subclass(device):
    class Plain(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})

    x = torch.ones(2, device=device).as_subclass(Plain)
    assert pipeline.compile(lambda x: x.data + 1, fullgraph=True)(x).tolist() == [2, 2]


def test_overrides_still_know_the_getter_of_data(device):
    seen = []

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    pipeline.compile(torch.neg)
    assert type(torch.ones(2, device=device).as_subclass(Noting).data) is Noting
    assert seen == [torch._C.TensorBase.data.__get__]
