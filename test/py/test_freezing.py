"""The option "freezing": what it takes out of a graph, and that it never uses a stale weight."""

import gc
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
from helpers import check, needs_gpu, recording
from torch import nn
from torch.nn import functional

import pipeline
from benchmarks import shrunken
from benchmarks.agreement import disagreement, observe, prepared
from pipeline.frontend import rewrites
from pipeline.runtime import folding
from pipeline.torch_private import caching, watching

FROZEN = {"freezing": True, "fallback": "error"}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def folds(monkeypatch):
    """The recipes that have been run."""
    runs, function = [], folding._function
    monkeypatch.setattr(folding, "_function", lambda *args: runs.append(args) or function(*args))
    return runs


def frozen(model, **options):
    return pipeline.compile(model, fullgraph=True, options=FROZEN | options)


def trained(model):
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.running_mean, *module.parameters()):
                tensor.normal_()
            module.running_var.uniform_(0.1, 2)
    return model.eval()


def block(device, dtype=torch.float32, bias=False):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, bias=bias), nn.BatchNorm2d(8), nn.ReLU())
    return trained(model).to(device, dtype), torch.randn(2, 8, 5, 5, device=device, dtype=dtype)


def recipe_ops(record):
    recipes = [recipe for graph in record.graphs for recipe, _ in graph.folding.recipes]
    return [call.target for recipe in recipes for call in recipe.calls]


def assert_current(fast, model, x):
    """Runs a copy of the model, since some of eager's ops ask to write to what they only read."""
    torch.testing.assert_close(fast(x), deepcopy(model)(x), rtol=1e-4, atol=1e-4)


# What is folded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_norm_goes_into_its_convolution(device, dtype):
    record = check(*block(device, dtype, bias=True), options=FROZEN)
    assert "aten.rsqrt.default" in recipe_ops(record)
    assert record.launches and not any("rsqrt" in kernel.ttir for kernel in record.kernels)
    assert record.graphs[0].plan.argument_count == (3 if dtype == torch.float32 else 4)


def test_batch_norms_that_no_convolution_can_take(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.up = nn.Conv1d(4, 4, 1), nn.ConvTranspose1d(4, 6, 2, groups=2)
            self.norms = nn.ModuleList([nn.BatchNorm1d(4, affine=False), nn.BatchNorm1d(6)])

        def forward(self, x):
            y = self.shared(x)
            return self.norms[1](self.up(self.norms[0](y) + y))

    x = torch.randn(2, 4, 3, device=device)
    record = check(trained(Model()).to(device), x, options=FROZEN)
    assert recipe_ops(record).count("aten.rsqrt.default") == 2


def test_tiny_variances_overflow_no_float16_weight(device):
    model, x = block(device, torch.float16)
    model[0].weight.mul_(1e4)
    model[1].running_var.fill_(0)
    model[1].running_mean.zero_()
    assert check(model, x * 1e-4, options=FROZEN).output.isfinite().all()


class Attention(nn.Module):
    def __init__(self, returns_values=False):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 32), nn.Linear(16, 16, False), nn.Linear(16, 16)
        self.returns_values = returns_values

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = functional.scaled_dot_product_attention(q[..., :8] + q[..., 8:], k, v)
        return (y, v) if self.returns_values else y


def products(record):
    return sum(name in ("aten.mm.default", "aten.addmm.default") for name in record.calls)


@pytest.mark.parametrize("dynamic", [False, True])
def test_siblings_are_one_product(device, dynamic):
    model, x = Attention().to(device), torch.randn(3, 5, 16, device=device)
    assert products(check(model, x, dynamic=dynamic, options=FROZEN)) == 1


def test_a_sibling_that_needs_its_own_memory_stays_apart(device):
    x = torch.randn(3, 5, 16, device=device)
    assert products(check(Attention(returns_values=True).to(device), x, options=FROZEN)) == 2
    a, b = nn.Linear(16, 8).to(device), nn.Linear(16, 8).to(device)
    assert products(check(lambda x: a(x).view(-1).sin() + b(x).view(-1), x, options=FROZEN)) == 2


@pytest.mark.parametrize("groups", [1, 8])
def test_weights_are_laid_out_once(device, monkeypatch, groups):
    monkeypatch.setattr(rewrites, "_suits_gpu_libraries", lambda gm: True)
    model = nn.Conv2d(8, 8, 3, groups=groups, bias=False).to(device, torch.bfloat16)
    x = torch.randn(2, 8, 6, 6).to(device, torch.bfloat16, memory_format=torch.channels_last)
    record = check(model, x, options=FROZEN | {"products": "generate"})
    assert recipe_ops(record) == ["aten.clone.default"] and record.launches == (groups > 1)


def test_autocast_converts_a_weight_once(device):
    model, x = nn.Linear(8, 8).to(device), torch.randn(2, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        record = check(model, x, options=FROZEN)
    assert recipe_ops(record) == ["aten._to_copy.default"] * 2


def test_what_depends_on_weights_alone_is_computed_once(device, folds):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
            self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(8, 2))
            self.positions = nn.Embedding(9, 8)

        def forward(self, x):
            weight = self.base.weight + self.up @ self.down
            return functional.linear(x, weight) + self.positions(torch.arange(4, device=x.device))

    model, x = Adapted().to(device), torch.randn(4, 8, device=device)
    fast = frozen(model)
    with recording() as record:
        for _ in range(3):
            assert_current(fast, model, x)
    assert products(record) == 1 and record.launches <= 1 and len(folds) == 2
    model.up.add_(1)
    assert_current(fast, model, x)
    assert len(folds) == 3


def test_quantised_weights_stay_quantised(device):
    model = nn.Module()
    model.register_buffer("packed", torch.randint(256, (512, 256), dtype=torch.uint8))
    model.forward = lambda x: torch.cat([model.packed & 15, model.packed >> 4], 1).float()[3] * x
    record = check(model.to(device), torch.randn(512, device=device), options=FROZEN)
    assert record.graphs[0].folding is None


def test_a_result_of_weights_alone_is_the_callers_own(device):
    weight = nn.Parameter(torch.randn(4, device=device))
    fast = frozen(lambda: ((weight * 2).exp()[1:], weight[1:], torch.rand_like(weight * 3)))
    first = fast()
    first[0].zero_()
    torch.testing.assert_close(fast()[0], (weight * 2).exp()[1:])
    assert first[1].untyped_storage() is weight.untyped_storage()
    assert not torch.equal(first[2], fast()[2])


def test_training_is_not_frozen(device):
    model, x = block(device)
    with torch.enable_grad():
        record = check(model, x, backward=True, options=FROZEN)
    assert not any(graph.folding for graph in record.graphs)


# Weights that change


def step(model, **settings):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), 0.1, **settings).step()


def swap_data(model):
    model[1].weight.data, model[1].bias.data = model[1].bias.data, model[1].weight.data


def new_state(model):
    return block(model[0].weight.device)[0].state_dict()


CHANGES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "a view": lambda m: m[0].weight.detach()[1].zero_(),
    "through data": lambda m: m[1].running_var.data.add_(1),
    "assigned data": lambda m: setattr(m[0].weight, "data", m[0].weight.data + 1),
    "swapped data": swap_data,
    "the storage": lambda m: m[1].running_mean.untyped_storage().fill_(0),
    "a new parameter": lambda m: setattr(m[1], "weight", nn.Parameter(m[1].weight + 1)),
    "a fused optimizer": lambda m: step(m, fused=True),
    "a foreach optimizer": lambda m: step(m, foreach=True),
    "a list of data": lambda m: torch._foreach_mul_([p.data for p in m.parameters()], 1.5),
    "running statistics": lambda m: m.train()(block(m[0].weight.device)[1]) is m.eval(),
    "loaded": lambda m: m.load_state_dict(new_state(m)),
    "assigned state": lambda m: m.load_state_dict(new_state(m), assign=True),
    "a round trip": lambda m: m.half().float(),
    "a compiled write": lambda m: pipeline.compile(lambda w: w.neg_())(m[0].weight.data),
    "strides": lambda m: setattr(m[0].weight, "data", m[0].weight.data.transpose(2, 3)),
}


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=needs_gpu)])
def test_a_weight_is_folded_again_however_it_changes(device, folds, mode):
    model, x = block(device)
    fast = frozen(model, mode=mode)
    for name, change in {"nothing": lambda _: None, **CHANGES}.items():
        before = len(folds)
        change(model)
        expected = deepcopy(model)(x)
        folds_by_call = []
        for _ in range(3):
            torch.testing.assert_close(fast(x), expected, rtol=1e-4, atol=1e-4, msg=name)
            folds_by_call.append(len(folds) - before)
        assert folds_by_call == [1, 1, 1], name
    assert_current(fast, model.double(), x.double())


def test_watching_the_ops_on_lists_changes_neither_their_results_nor_the_cache(device):
    def stepped():
        torch.manual_seed(0)
        model = block(device)[0]
        step(model, fused=True), step(model, foreach=True)
        torch._foreach_clamp_min_(
            [p.data for p in model.parameters()], [0.1, 0, -1, 1][: len([*model.parameters()])]
        )
        return model.state_dict(), caching.registered_kernels()

    expected, kernels = stepped()
    watching.watch_list_ops()
    actual, kernels_now = stepped()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert kernels_now == kernels


def test_inference_tensors_are_watched(device, folds):
    with torch.inference_mode():
        model, x = block(device)
        fast = frozen(model)
        fast(x), fast(x)
        model[1].bias.add_(1)
        assert_current(fast, model, x)
    assert len(folds) == 2


def test_memory_that_numpy_holds_is_folded_at_each_call():
    model, x = block("cpu")
    array, fast = model[1].bias.detach().numpy(), frozen(model, interpret=True)
    fast(x)
    array += 1
    assert_current(fast, model, x)


def test_a_buffer_that_the_graph_writes_is_not_folded(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4))
            self.register_buffer("count", torch.zeros(4))

        def forward(self, x):
            return x * self.weight.exp() + self.count.add_(1).sqrt(), self.count[1:]

    model, x = Counting().to(device), torch.randn(4, device=device)
    fast, eager = frozen(model), deepcopy(model)
    for _ in range(3):
        torch.testing.assert_close(fast(x), eager(x))


def test_graphs_share_what_is_folded_and_each_sees_a_write(device, folds):
    model, x = block(device)
    calls = [(frozen(model), x), (frozen(lambda x: model(x) + 0), x[:1])]
    for count in (1, 2):
        for fast, given in calls:
            assert_current(fast, model, given)
        assert len(folds) == count
        model[1].bias.data.add_(1)


def test_repeated_blocks_keep_a_folding_each(device, folds):
    (first, x), (second, _) = block(device), block(device)
    fast = frozen(lambda model, x: model(x))
    with recording() as record:
        for model in (first, second, first, second):
            assert_current(partial(fast, model), model, x)
    assert len(folds) == 2 and len(record.graphs) <= 1


def test_a_weight_that_the_graph_reads_too_is_folded_once(device, folds):
    weight, x = nn.Parameter(torch.randn(4, device=device)), torch.randn(4, device=device)

    def model(x):
        return x * weight + weight.softmax(0)

    fast = frozen(model)
    for count in (1, 2):
        expected = model(x)
        torch.testing.assert_close([fast(x), fast(x)], [expected] * 2)
        assert len(folds) == count
        weight.data[0] = 5


def test_replaced_weights_and_their_foldings_are_freed(device):
    model, x = block(device)
    fast, before = frozen(model), set(folding._folded.values())
    fast(x)
    old = [weakref.ref(made.values[0]) for made in set(folding._folded.values()) - before]
    model[0].weight.data = model[0].weight.data + 1
    old.append(weakref.ref(model[0].weight.untyped_storage()))
    fast(x)
    model[0].weight.data = model[0].weight.data + 1
    gc.collect()
    assert [reference() for reference in old] == [None, None]


def test_a_frozen_graph_comes_from_the_cache(device, caplog):
    for _ in range(2):
        torch.compiler.reset()
        model, x = block(device)
        caplog.clear()
        with caplog.at_level("INFO", "pipeline"), recording() as record:
            assert_current(frozen(model), model, x)
    assert record.graphs[0].folding and "launches" not in caplog.text


@needs_gpu
def test_a_first_call_under_a_users_capture_leaves_nothing_unfolded():
    model, x = block("cuda")
    fast, graph = frozen(model), torch.cuda.CUDAGraph()
    fast(x)
    model[1].bias.add_(1)
    with torch.cuda.graph(graph):
        captured = fast(x)
    assert_current(fast, model, x)
    graph.replay()
    torch.testing.assert_close(captured, model(x), rtol=1e-4, atol=1e-4)


# Whole models


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "convnext", "bert", "llama", "gpt2", "swin2sr"])
def test_models_are_as_accurate_as_in_eager(device, monkeypatch, name):
    monkeypatch.setattr(rewrites, "_suits_gpu_libraries", lambda gm: True)
    model, inputs = prepared(getattr(shrunken, name), False, device, torch.bfloat16)
    trained(model)
    with recording() as record:
        actual = observe(frozen(model), inputs, False)
    assert record.graphs[0].folding or name == "gpt2"
    eager, precise = (observe(each, inputs, False) for each in (model, deepcopy(model).float()))
    assert disagreement(actual, eager, precise) is None


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_published_resnet_with_tiny_variances(device, dtype, capsys):
    transformers, plots = map(pytest.importorskip, ("transformers", "matplotlib.pyplot"))
    from matplotlib.cbook import get_sample_data

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert min(x.min() for name, x in model.named_buffers() if name.endswith("_var")) < 1e-30
    photo = torch.tensor(plots.imread(get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1)
    x = (functional.interpolate(photo[None] / 255, (128, 128), mode="area") - 0.45) / 0.225
    model, x = model.to(device, dtype), torch.cat([x, x.flip(3)]).to(device, dtype).contiguous()
    precise = deepcopy(model).double()(x.double()).logits
    ours, eager = ((f(x).logits - precise).norm() / precise.norm() for f in (frozen(model), model))
    with capsys.disabled():
        print(f"\n{dtype}: the relative error is {ours:.2g} frozen, and {eager:.2g} in eager")
    assert ours <= 2 * eager
