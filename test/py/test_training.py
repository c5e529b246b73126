"""Forward and backward graphs: what is saved between them, checkpointing, and optimizer steps."""

import gc
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, check, recording
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import pipeline

STRICT = {"fullgraph": True, "options": {"fallback": "error"}}
ROWS, WIDTH = 24, 96


def leaf(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def check_saved(fn, *args):
    """Checks the gradients. Also returns the sizes of what is saved, the arguments aside."""
    record = check(fn, *args, backward=True)
    forward = record.graphs[0].plan
    saved = [value for value in forward.outputs[1:] if value >= forward.argument_count]
    views = {step.results[0] for step in forward.named("host.view")}
    shapes = [forward.buffer(value).shape for value in saved if value not in views]
    return record, sorted(torch.Size(map(int, shape)).numel() for shape in shapes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cross_entropy_saves_row_statistics_and_has_a_pointwise_backward(device, dtype):
    target = torch.randint(WIDTH, (ROWS,), device=device)
    target[3] = -100
    logits = leaf(device, ROWS, WIDTH, dtype=dtype)
    record, saved = check_saved(lambda x, t: F.cross_entropy(x.float(), t), logits, target)
    assert saved == [1, ROWS, ROWS]
    (kernel,) = record.graphs[1].kernels.values()
    assert "tt.reduce" not in kernel.ttir


def test_cross_entropy_with_every_setting(device):
    def fn(x, target, weight):
        return (
            F.cross_entropy(x, target, weight, reduction="none", ignore_index=2),
            F.cross_entropy(x * 2, target, label_smoothing=0.1, reduction="sum"),
            F.cross_entropy(x[0], target[0], weight),
        )

    target, weight = torch.arange(ROWS, device=device) % 5, torch.rand(WIDTH, device=device)
    check(fn, leaf(device, ROWS, WIDTH, dtype=torch.float32), target, weight, backward=True)


def test_rms_norm_in_plain_ops_saves_one_number_a_row(device):
    def fn(x, weight):
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    assert check_saved(fn, leaf(device, ROWS, WIDTH), leaf(device, WIDTH))[1] == [ROWS]


def test_bias_and_gelu_save_only_their_inputs(device):
    args = leaf(device, ROWS, WIDTH), leaf(device, WIDTH)
    assert check_saved(lambda x, b: F.gelu(x + b), *args)[1] == []


@pytest.mark.parametrize(
    "fn, statistics",
    [
        (lambda x, w: F.silu(F.group_norm(x, 2, w[0, :4], w[1, :4])), [6, 6]),
        (lambda x, w: F.gelu(F.layer_norm(x, [WIDTH], w[0], w[1])), [12, 12]),
        (lambda x, w: x.softmax(-1) * w[0], [12, 12]),
    ],
)
def test_a_normalized_tensor_is_recomputed(device, fn, statistics):
    x, w = (leaf(device, *shape, dtype=torch.float32) for shape in ((3, 4, WIDTH), (2, WIDTH)))
    assert check_saved(fn, x, w)[1] == statistics


@pytest.mark.parametrize(
    "norm, dtype",
    [
        (lambda x, w, b: F.group_norm(x, 2, w, b), torch.bfloat16),
        (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), torch.float32),
    ],
)
def test_a_norm_of_images_saves_only_its_statistics(device, norm, dtype):
    args = (leaf(device, *shape, dtype=dtype) for shape in ((3, 4, 9, 9), (4,), (4,)))
    assert max(check_saved(lambda *xs: F.silu(norm(*xs)), *args)[1]) <= 6


def test_a_repeated_value_is_saved_once(device):
    def fn(x, a, b):
        return (x.cumsum(0).bfloat16() @ a).float() + (x.cumsum(0).bfloat16()[:, :8] @ b).float()

    x = leaf(device, ROWS, WIDTH, dtype=torch.float32)
    record = check(fn, x.detach(), leaf(device, WIDTH, 8), leaf(device, 8, 8), backward=True)
    allocated = [step.results[0] for step in record.graphs[0].plan.named("host.alloc")]
    sizes = sorted(tuple(map(int, record.graphs[0].plan.buffer(v).shape)) for v in allocated)
    assert sizes == [(ROWS, 8), (ROWS, WIDTH)]


class Block(nn.Module):
    def __init__(self, checkpointed=False, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.checkpointed, self.dropout = checkpointed, dropout

    def attend(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout)
        return F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))

    def forward(self, x):
        if self.checkpointed:
            return x + checkpoint(self.attend, x, use_reentrant=False)
        return x + self.attend(x)


def test_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        block = Block().to(device)
        eager, fast = deepcopy(block), pipeline.compile(block, **STRICT)
        x = torch.randn(2, 8, 32, device=device)
        outputs = eager(x), fast(x)
    precise = deepcopy(block).double()
    outputs += (precise(x.double()),)
    assert outputs[1].dtype == outputs[0].dtype
    results = []
    for model, output in zip((eager, block, precise), outputs):
        grads = torch.autograd.grad(output.square().sum(), list(model.parameters()))
        results.append(torch.cat([t.flatten() for t in (output, *grads)]))
    want, got, exact = results
    assert (got - exact).abs().max() <= 2 * (want - exact).abs().max()


def test_checkpointed_attention_stays_a_library_call(device):
    x = leaf(device, 2, 8, 32, dtype=torch.float32)
    record = check(Block(checkpointed=True).to(device), x, backward=True)
    forward = record.graphs[0].plan
    assert sum("attention" in target for target in record.calls) == 3
    made = [forward.values[v] for v in forward.outputs[1:] if v >= forward.argument_count]
    assert all(getattr(value, "dtype", "ui8") == "ui8" for value in made)  # a generator's state


LINKS = {
    "directly": (lambda y: y, lambda y: y),
    "ending in a view": (lambda y: y.flatten().view(ROWS, WIDTH), lambda y: y),
    "ending in a part": (lambda y: y.chunk(1)[0], lambda y: y),
    "ending in one of an op's results": (lambda y: y.sort().values, lambda y: y),
    "with a view between": (lambda y: y, lambda y: y.flatten().view(ROWS, WIDTH)),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_each_checkpoint_in_a_row_starts_from_a_saved_tensor(device, link, is_reentrant):
    ending, between = LINKS[link]

    def fn(x, w):
        def block(x):
            return ending((x @ w).sin()), x.mean()

        for _ in range(4):
            x = between(checkpoint(block, x, use_reentrant=is_reentrant)[0])
        return x.sum()

    x, w = (leaf(device, rows, WIDTH, dtype=torch.float32) for rows in (ROWS, WIDTH))
    y = pipeline.compile(fn, **STRICT)(x, w)
    floats = [saved for saved in y.grad_fn.saved_tensors if saved.is_floating_point()]
    assert [saved.numel() for saved in floats].count(x.numel()) == 4


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_result_of_a_checkpoint_may_be_overwritten(device, is_reentrant):
    def fn(x):
        return checkpoint(torch.sigmoid, x, use_reentrant=is_reentrant).mul_(2)

    x = leaf(device, 8, dtype=torch.float32)
    pipeline.compile(fn)(x).sum().backward()
    assert_equal(x.grad, 2 * x.sigmoid() * (1 - x.sigmoid()))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_selective_checkpoint_that_pytorch_runs_keeps_its_mask(device, fullgraph):
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def fn(x, other):
        other.data = other + 1  # which tracing refuses
        return checkpoint(F.dropout, x, use_reentrant=False, context_fn=policy)

    x = leaf(device, 64, dtype=torch.float32)
    y = pipeline.compile(fn, fullgraph=fullgraph)(x, torch.ones(2, device=device))
    assert_equal(torch.autograd.grad(y.sum(), x)[0] * x, y)


def test_checkpointed_fallback_draws_the_same_numbers_again(device):
    def block(x):
        return x * torch.poisson(torch.full_like(x, 5))

    x = leaf(device, 64, dtype=torch.float32)
    y = pipeline.compile(lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True)(x)
    assert_equal(torch.autograd.grad(y.sum(), x)[0] * x, y)


@pytest.mark.parametrize(
    "kind, foreach, settings",
    [
        (torch.optim.AdamW, True, {}),
        (torch.optim.Adam, False, {"amsgrad": True}),
        (torch.optim.SGD, True, {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_optimizer_step_with_a_schedule(device, kind, foreach, settings):
    def train(wrap, foreach):
        torch.manual_seed(0)
        parameters = [leaf(device, *shape, dtype=torch.float32) for shape in ((5, 7), (7,), ())]
        optimizer = kind(parameters, torch.tensor(0.1, device=device), **settings)
        # Adam's foreach form takes a tensor for its rate only if it is capturable.
        optimizer.param_groups[0].update(foreach=foreach, capturable=foreach)
        step, counts = wrap(optimizer.step), []
        with recording() as record:
            for _ in range(4):
                for parameter in parameters:
                    parameter.grad = torch.randn_like(parameter)
                step()
                optimizer.param_groups[0]["lr"].mul_(0.5)
                counts.append(len(record.graphs))
        return parameters, counts

    expected, _ = train(lambda step: step, False)
    # Dynamo breaks the graph around an optimizer's step.
    actual, counts = train(partial(pipeline.compile, options={"fallback": "error"}), foreach)
    assert counts[1] == counts[3] > 0
    for got, want in zip(actual, expected):
        assert_equal(got, want)


def test_a_changing_number_is_a_kernel_argument(device):
    def fn(x, grad, rate, temperature):
        return x - rate * grad, (x / temperature).softmax(-1)

    fast, args = pipeline.compile(fn, **STRICT), torch.randn(2, 8, 40, device=device).unbind()
    with recording() as record:
        for numbers in [(0.1, 0.7), (0.2, 0.8), (0.3, 0.9), (0.05, 1.3), (0.01, 2.5)]:
            for got, want in zip(fast(*args, *numbers), fn(*args, *numbers)):
                assert_equal(got, want)
    assert len(record.graphs) == 2  # Dynamo first takes the numbers for constants
    assert len(record.variants) == len(record.kernels)


def test_a_weight_that_is_unfrozen_later_gets_its_gradient(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2, device=device))
    fast, x, weight = (
        pipeline.compile(model, **STRICT),
        torch.randn(4, device=device),
        model[0].weight,
    )
    for is_learning in (False, True):
        weight.requires_grad_(is_learning)
        fast(x).sum().backward()
        with torch.no_grad():
            fast(x)
    assert_equal(weight.grad, x.expand(2, 4))


def test_a_buffer_carries_gradients_from_one_call_to_the_next(device):
    class Recurrent(torch.nn.Module):
        def forward(self, x):
            y = x * (self.state + 1)
            self.state.copy_(y)
            return y.square()

    def gradient(wrap):
        model, x = Recurrent(), torch.ones(4, device=device, requires_grad=True)
        model.state = torch.nn.Buffer(torch.ones(4, device=device))
        step = wrap(model)
        (step(x) + step(x)).sum().backward()
        return x.grad

    assert_equal(gradient(partial(pipeline.compile, **STRICT)), gradient(lambda model: model))


@torch.no_grad()
def test_a_view_of_a_weight_is_returned_after_a_foreach_write(device):
    def fn(weight):
        view = weight.view(2, 2)
        torch._foreach_add_([view[0]], 1)
        return view

    weight = torch.nn.Parameter(torch.zeros(4, device=device))
    assert pipeline.compile(fn, **STRICT)(weight).tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("changed", ["data", "grad"])
def test_an_optimizer_follows_a_tensor_that_gets_other_strides(device, changed):
    def train(wrap):
        torch.manual_seed(0)
        weight = leaf(device, 4, 4, dtype=torch.float32)
        step = wrap(torch.optim.SGD([weight], 0.1, momentum=0.9).step)
        for number in range(4):
            weight.grad = torch.randn(4, 4, device=device)
            if number == 3:
                setattr(weight, changed, getattr(weight, changed).t().contiguous().t())
            step()
        return weight

    with recording() as record:
        trained = train(partial(pipeline.compile, options={"fallback": "error"}))
    torch.testing.assert_close(trained, train(lambda step: step))
    assert record.launches


def test_a_graph_keeps_neither_the_inputs_nor_the_weights_of_its_first_call(
    device, monkeypatch, tmp_path
):
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))  # so that the graph is traced
    fast = pipeline.compile(lambda model, x: model(x).sin(), fullgraph=True)
    model, x = torch.nn.Linear(4, 4, device=device), torch.ones(2, 4, device=device)
    fast(model, x).sum().backward()
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in (model.weight, x)]
    del model, x
    gc.collect()
    assert [storage() for storage in memory] == [None, None]
