"""Rewrites of FX graphs: each beside a near miss that must stay as it is."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, check, needs_gpu
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import pipeline
from benchmarks import shrunken
from benchmarks.agreement import prepared
from pipeline.frontend import rewrites
from pipeline.frontend.rewrites import alignment, channels_last, epilogues
from pipeline.runtime.products import wide_mm
from pipeline.targets.target import DEFAULT

aten = torch.ops.aten
attend = F.scaled_dot_product_attention


def attention_calls(fn, *args, dynamic=False, **kwargs):
    """Runs the rewritten graph of Dynamo's against eager, and describes each attention in it."""
    found = []

    def backend(gm, inputs):
        rewrites.before_tracing(gm)
        for node in gm.graph.find_nodes(op="call_function", target=attend):
            has_mask = len(node.args) > 3 or node.kwargs.get("attn_mask") is not None
            kind = "mask" if has_mask else "causal" if node.kwargs.get("is_causal") else "full"
            found.append(kind + " grouped" * node.kwargs.get("enable_gqa", False))
        return gm

    actual = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)(*args, **kwargs)
    torch.testing.assert_close(actual, fn(*args, **kwargs), check_stride=True)
    return found


def positions(n):
    return torch.arange(n)[:, None], torch.arange(n)


def changed_in_place(n):
    mask = torch.ones(n, n, dtype=torch.bool)
    mask[1:].T[0] = False
    return mask


def by_positions(relation):
    return lambda n: relation(*positions(n))


# A mask, what it is found to be at a static size, and what at a dynamic one.
MASKS = [
    (lambda n: (positions(n)[0] >= 0).expand(n, n), "full", "full"),
    (lambda n: (positions(n)[1] >= 1).expand(n, n), "mask", "mask"),
    (lambda n: torch.zeros(n, n), "full", "full"),
    (lambda n: torch.ones(n, n).tril(), "mask", "mask"),  # added to the scores
    (lambda n: torch.ones(n, n, dtype=torch.bool).tril(), "causal", "causal"),
    (lambda n: torch.ones(n, n, dtype=torch.bool).tril(1), "mask", "mask"),
    (lambda n: torch.ones(n, n, dtype=torch.bool).tril().T, "mask", "mask"),
    (lambda n: ~torch.ones(n, n, dtype=torch.bool).triu(1), "causal", "causal"),
    (lambda n: torch.full((n, n), -math.inf).triu(1), "causal", "causal"),
    (by_positions(lambda i, j: (1.0 - (i >= j).float()) * -3e38), "causal", "causal"),
    (by_positions(lambda i, j: torch.where(i >= j, 0.0, -3.0)), "mask", "mask"),
    (by_positions(lambda i, j: (j <= i) & (i - j < 3)), "mask", "mask"),
    (by_positions(lambda i, j: (j <= i) & (i - j < 100)), "causal", "mask"),
    (by_positions(lambda i, j: j * j <= i * i), "causal", "mask"),
    (by_positions(lambda i, j: j // 2 <= i // 2), "mask", "mask"),
    (by_positions(lambda i, j: (j * 64).byte() <= (i * 64).byte()), "mask", "mask"),
    (lambda n: torch.zeros(n, n, dtype=torch.uint8).view(torch.bool), "mask", "mask"),
    (lambda n: torch.rand(n, n) < 2, "mask", "mask"),
    (changed_in_place, "mask", "mask"),
]


@pytest.mark.parametrize("dynamic", [False, True])
def test_masks(dynamic):
    def fn(q):
        return [attend(q, q, q, mask(q.size(2))) for mask, *_ in MASKS]

    found = attention_calls(fn, torch.randn(2, 3, 6, 8), dynamic=dynamic)
    assert found == [kinds[dynamic] for _, *kinds in MASKS]


def test_a_mask_that_is_an_input_stays():
    q, mask = torch.randn(2, 3, 6, 8), torch.ones(6, 6, dtype=torch.bool)
    assert attention_calls(lambda q, mask: attend(q, q, q, mask.tril()), q, mask) == ["mask"]


@pytest.mark.parametrize(
    ("name", "dynamic", "kind"),
    [("bert", True, "full"), ("gpt2", False, "causal"), ("llama", True, "causal grouped")],
)
def test_masks_of_transformers(name, dynamic, kind):
    model, inputs = prepared(getattr(shrunken, name), False, "cpu", torch.float32)
    with torch.inference_mode():
        found = attention_calls(lambda x: model(x)[0], inputs["input_ids"], dynamic=dynamic)
    assert found == [kind]


def test_attention_keeps_its_strides_and_gradients(device):
    def fn(x):
        q = x.transpose(1, 2)
        return attend(q, q, q, (torch.arange(6, device=device)[:, None] >= 0).expand(6, 6))

    record = check(fn, torch.randn(2, 6, 3, 8, device=device, requires_grad=True), backward=True)
    assert record.calls and all("attention" in call for call in record.calls)


def test_export_drops_a_causal_mask():
    def fn(q):
        return attend(q, q, q, torch.ones(6, 6, dtype=torch.bool).tril())

    q = torch.randn(2, 3, 6, 8)
    program = pipeline.export(fn, (q,), options={"interpret": True})
    assert_equal(program(q), fn(q))
    assert not program.kernels and "is_causal" in program.ir(after="import")


def repeated(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 3, length, width).reshape(batch, -1, length, width)


def test_grouped_heads():
    def fn(q, k, mask):
        tiled = k[:, None].expand(2, 3, 2, 5, 8).reshape(2, 6, 5, 8)  # heads in another order
        changing = k.clone()
        early = repeated(changing)
        changing += 1
        return (
            attend(q, repeated(k), repeated(-k)),
            attend(q, k.repeat_interleave(3, dim=1), k.repeat_interleave(3, 1), is_causal=True),
            attend(q, repeated(k), repeated(k), mask),
            attend(q, repeated(k), tiled),
            attend(q, early, early),
        )

    found = attention_calls(fn, torch.randn(2, 6, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(5, 5))
    assert found == ["full grouped", "causal grouped", "mask", "full", "full"]


@pytest.mark.parametrize(("mask_heads", "copies"), [(1, False), (6, True)])
def test_one_query_reads_a_masked_cache_in_place(mask_heads, copies, device):
    def fn(q, cache, mask):
        return attend(q, repeated(cache), repeated(cache), mask)

    shapes = (2, 6, 1, 8), (2, 2, 16, 8), (2, mask_heads, 1, 16)
    record = check(fn, *(torch.randn(shape, device=device) for shape in shapes))
    assert any(kernel.bytes_moved >= 4 * 2 * 6 * 16 * 8 for kernel in record.kernels) == copies


def test_a_constant_that_a_library_reads_is_folded(device):
    def table():
        return torch.arange(12.0, device=device).sin().view(4, 3)

    x = torch.randn(5, 4, device=device)
    assert check(lambda x: x @ table(), x).launches == 0
    assert check(lambda x: (x @ (t := table()), t), x).launches == 1


@needs_gpu
@pytest.mark.parametrize("backward", [False, True])
def test_a_constant_from_the_cpu_is_copied_once(backward):
    def fn(x):
        mask = (torch.arange(12.0) / 3).floor().view(4, 3).to(x.device)
        return (x + mask).relu() * mask, mask

    x = torch.randn(4, 3, device="cuda", requires_grad=backward)
    assert not check(fn, x, exact=True, backward=backward).calls
    compiled = pipeline.compile(fn, fullgraph=True)
    compiled(x)[1].zero_()
    assert_equal(compiled(x)[1], fn(x)[1], exact=True)


# What follows is for a GPU's libraries, and is just as right on the CPU.


@pytest.fixture
def as_on_gpu(monkeypatch):
    monkeypatch.setattr(rewrites, "_suits_gpu_libraries", lambda gm: True)
    with torch.compiler.config.patch(force_disable_caches=True):  # no key holds the patches
        yield


def half(*shape, device):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def operands(record, target):
    """The buffers that each call of `target` takes."""
    return [
        [graph.plan.buffer(value) for value in step.operands]
        for graph in record.graphs
        for step in graph.plan.named("host.call")
        if step.attributes["target"] == target
    ]


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_residual_joins_the_library_call_unless_a_kernel_follows(device, as_on_gpu, is_joined):
    def fn(x, w, skip):
        return skip + x @ w if is_joined else (skip + x @ w).relu()

    record = check(fn, *(half(32, 32, device=device) for _ in range(3)))
    assert record.calls == ["aten.addmm.default" if is_joined else "aten.mm.default"]
    assert record.launches == (not is_joined)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.norm = nn.BatchNorm2d(8)

    def forward(self, x):
        y = F.max_pool2d(self.first(x).relu(), 2)
        z = self.norm(self.second(y)) + y
        return z, z[:, 1], y.view(len(y), -1) * 2, z.as_strided((4,), (3,), 2) * 2


@pytest.mark.usefixtures("as_on_gpu")
@pytest.mark.parametrize("dynamic", [False, True])
def test_convolutions_run_channels_last(dynamic, device):
    block, x = Block().to(device, torch.bfloat16), half(2, 3, 6, 10, device=device)
    record = check(block, x.requires_grad_(), backward=True, dynamic=dynamic)
    calls = [operands(record, f"aten.convolution{end}.default") for end in ("", "_backward")]
    assert list(map(len, calls)) == [2, 2]
    assert all(buffer.strides[1] == 1 for each in calls for call in each for buffer in call)


def integers(*shape, device):
    """So small that the sums of a convolution are exact in any order."""
    return torch.randint(-2, 3, shape, device=device).to(torch.bfloat16)


@pytest.mark.usefixtures("as_on_gpu")
def test_lines_run_channels_last(device):
    def fn(x, first, second):
        return F.conv_transpose1d(F.conv1d(x * 2, first, None, 2, 1).relu(), second, None, 2).neg()

    args = (integers(*shape, device=device) for shape in [(2, 8, 19), (16, 8, 3), (16, 8, 2)])
    calls = operands(check(fn, *args), "aten.convolution.default")
    assert [len(call[0].shape) for call in calls] == [4, 4]
    assert all(buffer.strides[1] == 1 for call in calls for buffer in call)


def has_aten_bias(record):
    """Whether PyTorch adds a convolution's bias, or sums its gradient."""
    steps = [step for graph in record.graphs for step in graph.plan.named("host.call")]
    sums = any(step.attributes["arguments"].endswith("true]], {}]") for step in steps)
    return sums or any(len(call) == 3 for call in operands(record, "aten.convolution.default"))


@pytest.mark.usefixtures("as_on_gpu")
@pytest.mark.parametrize("dynamic", [False, True])
def test_biases_and_their_gradients_are_ours(dynamic, device):
    def fn(line, image, volume, w1, w2, w3, bias):
        return (
            F.conv1d(line, w1, bias, groups=2),
            F.conv_transpose2d(image, w2, bias, stride=2),
            F.conv3d(volume, w3.detach(), bias).relu(),
        )

    shapes = (2, 6, 5), (2, 3, 2, 3), (2, 3, 2, 3, 2), (4, 3, 2), (3, 4, 2, 2), (4, 3, 1, 2, 1), [4]
    args = [integers(*shape, device=device).requires_grad_(len(shape) < 5) for shape in shapes]
    assert not has_aten_bias(check(fn, *args, backward=True, dynamic=dynamic))


READERS = {
    "norm": lambda y, x: F.layer_norm(y.permute(0, 2, 3, 1), [8]),
    "tokens": lambda y, x: y.flatten(2).transpose(1, 2).contiguous(),
    "cat": lambda y, x: torch.cat([y, x], 1),
    "shuffle": lambda y, x: F.pixel_shuffle(y, 2),
    "pad": lambda y, x: F.pad(y, (1, 1)),
    "residual": lambda y, x: x + y,
}


@pytest.mark.usefixtures("as_on_gpu")
@pytest.mark.parametrize("reader", READERS)
def test_a_depthwise_bias_costs_no_kernel(reader, device):
    def fn(x, w, bias=None):
        return READERS[reader](F.conv2d(x, w, bias, padding=1, groups=8), x) * 2

    x, w, bias = (integers(*shape, device=device) for shape in ((2, 8, 4, 6), (8, 1, 3, 3), [8]))
    x = x.contiguous(memory_format=torch.channels_last)
    record = check(fn, x, w, bias)
    assert not has_aten_bias(record) and record.launches == check(fn, x, w).launches


@pytest.mark.usefixtures("as_on_gpu")
def test_pytorchs_depthwise_kernel_keeps_its_bias(device):
    args = (integers(*shape, device=device) for shape in ((2, 4, 9), (4, 1, 3), [4]))
    record = check(lambda *args: F.conv1d(*args, groups=4), *args)
    assert has_aten_bias(record) and not record.launches


def same(x):
    return x


@pytest.mark.parametrize(
    ("before", "after", "kernel", "changes"),
    [
        (same, same, (64, 64, 3, 3), True),  # cuDNN would make the same copies
        (same, same, (64, 64, 1, 1), False),
        (torch.relu, torch.relu, (64, 64, 1, 1), True),  # our kernels make the copies for nothing
        (same, same, (64, 1, 2, 2), False),
        (torch.relu, torch.relu, (64, 1, 2, 2), True),
        (same, same, (64, 1, 7, 7), True),  # PyTorch's depthwise kernel is slower than two copies
    ],
)
def test_the_model_of_layouts(before, after, kernel, changes):
    def fn(x, w):
        return after(F.conv2d(before(x), w, groups=64 // kernel[1]))

    graph = traced(fn, (32, 64, 56, 56), kernel)
    channels_last.use_channels_last(graph, DEFAULT)
    (node,) = graph.find_nodes(op="call_function", target=aten.convolution.default)
    assert (node.args[0].meta["val"].stride(1) == 1) == changes


def test_a_region_changes_its_layout_as_a_whole():
    def fn(x, y, wide, narrow, lone):
        return F.conv2d(F.conv2d(x, wide), narrow), F.conv2d(y, lone)

    graph = traced(fn, *[(32, 64, 56, 56)] * 2, (64, 64, 3, 3), *[(64, 64, 1, 1)] * 2)
    channels_last.use_channels_last(graph, DEFAULT)
    nodes = graph.find_nodes(op="call_function", target=aten.convolution.default)
    assert [node.meta["val"].stride(1) == 1 for node in nodes] == [True, True, False]


@pytest.mark.usefixtures("as_on_gpu")
def test_a_stem_saves_one_activation_and_short_indices(device):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    stem, x = nn.Sequential(*layers).to(device), torch.randn(2, 3, 8, 8, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(stem, x, backward=True)
        output = pipeline.compile(stem, fullgraph=True)(x)
    saved = output.grad_fn.saved_tensors
    images = [(tuple(x.shape), x.dtype) for x in saved if x.ndim == 4 and x.shape[:2] == (2, 8)]
    assert sorted(images) == [((2, 8, 4, 4), torch.int16), ((2, 8, 8, 8), torch.float32)]


@pytest.mark.parametrize("order", [torch.channels_last, torch.contiguous_format])
def test_sums_by_channel_are_split_where_channels_are_adjacent(order):
    def fn(x, y):
        product = x * y
        return product - product.sum((0, 2, 3), keepdim=True)

    x, y = (torch.empty(16, 256, 28, 28, memory_format=order) for _ in range(2))
    assert (len(pipeline.export(fn, (x, y)).kernels) > 1) == (order == torch.channels_last)


@pytest.mark.usefixtures("as_on_gpu")
def test_a_float64_convolution_keeps_its_layout(device):
    x, w = (torch.randn(2, 3, n, n, dtype=torch.float64, device=device) for n in (5, 3))
    assert check(F.conv2d, x, w).launches == 0


@pytest.mark.usefixtures("as_on_gpu")
@pytest.mark.parametrize(("stride", "call"), [(4, "addmm"), (2, "convolution")])
def test_patches_are_embedded_by_a_product(stride, call, device):
    layer = nn.Conv2d(3, 8, 4, stride).to(device, torch.bfloat16)
    record = check(layer, half(2, 3, 8, 12, device=device), backward=True)
    assert record.calls[0] == f"aten.{call}.default"


@pytest.mark.usefixtures("as_on_gpu")
def test_a_matrix_bias_joins_the_next_kernel(device):
    def fn(c, a):
        return torch.addmm(c, a, a).cos(), torch.addmm(c[0], a, a).cos(), torch.addmm(c, a, a.T)

    record = check(fn, *torch.randn(2, 8, 8, device=device))
    assert record.calls == ["aten.mm.default", "aten.addmm.default", "aten.addmm.default"]


@pytest.mark.usefixtures("as_on_gpu")
def test_products_are_padded_where_that_pays(monkeypatch, device):
    def fn(x, w, bias):
        return F.linear(x, w, bias)

    def misaligned(record):
        calls = operands(record, "aten.mm.default") + operands(record, "aten.addmm.default")
        return [buffer for call in calls for buffer in call if 13 in buffer.shape]

    args = [half(*shape, device=device).requires_grad_() for shape in ((16, 8), (13, 8), (13,))]
    assert misaligned(check(fn, *args, backward=True))
    torch.compiler.reset()
    monkeypatch.setattr(alignment, "_FLOPS_PER_BYTE", 1e-6)
    assert not misaligned(check(fn, *args, backward=True))


def traced(fn, *shapes):
    examples = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return make_fx(fn, tracing_mode="fake")(*examples).graph


def targets(graph):
    return [node.target for node in graph.nodes]


def test_the_model_of_alignment():
    def rewritten(fn, rows):
        graph = traced(fn, (rows, 768), (50257, 768))
        alignment.align_products(graph)
        return {wide_mm, aten.constant_pad_nd.default} & set(targets(graph))

    assert rewritten(F.linear, 4096) == {wide_mm}
    assert rewritten(lambda x, w: F.linear(x, w).amax(1), 4096) == {aten.constant_pad_nd.default}
    assert not rewritten(F.linear, 8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_wide_product(dtype, device):
    for rows, columns in [(16, 201), (19, 203), (8, 204), (9, 207), (3, 201), (16, 9), (16, 113)]:
        a, b = (torch.randint(-3, 4, (n + 1, 16), device=device)[1:] for n in (rows, columns))
        a, b = a.to(dtype), b.to(dtype).T
        assert_equal(wide_mm(a, b) + 0.0, a @ b + 0.0, exact=True)


def written_gelu(x, cube=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cube * x**3)))


def factored_gelu(x):
    return x * (0.5 + 0.5 * torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))


FUSED = [torch.relu, lambda x: F.gelu(x, approximate="tanh"), written_gelu, factored_gelu]
UNFUSED = [F.gelu, lambda x: written_gelu(x, 0.05), lambda x: x.relu() * x, lambda x: -x.relu()]


def test_activations_join_the_epilogue():
    for activation in FUSED + UNFUSED:
        graph = traced(lambda *args: activation(F.linear(*args)), (2, 4, 8), (16, 8), (16,))  # noqa: B023
        epilogues.fuse_activations(graph)
        assert (aten._addmm_activation.default in targets(graph)) == (activation in FUSED)


@pytest.mark.usefixtures("as_on_gpu")
@pytest.mark.parametrize("number", [0, *(pytest.param(n, marks=needs_gpu) for n in (1, 2))])
def test_epilogues_give_eagers_values(number, device):
    def fn(x, w, bias):
        return FUSED[number](F.linear(x, w, bias)).transpose(0, 1)

    x, w, bias = (half(*shape, device=device) for shape in ((2, 64, 32), (128, 32), (128,)))
    x[0, 0, 0] = math.nan
    with torch.no_grad():
        record = check(fn, x, w, bias)
    assert record.calls == ["aten._addmm_activation.default"] and not record.launches
