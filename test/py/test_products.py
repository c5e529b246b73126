"""Generated products: eager's results, from kernels that take in what is before and after them."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import check, needs_gpu, recording
from product_reports import CASES

import pipeline
from benchmarks import decoding
from pipeline.runtime.kernel import assemble
from pipeline.targets.target import TARGETS, describe

GENERATE = {"products": "generate"}
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def generated(fn, *args, options=(), **settings):
    """Checks `fn`, which must leave nothing to a library."""
    record = check(fn, *args, options=GENERATE | dict(options), **settings)
    assert not record.calls
    return record


def dots(record):
    """For each kernel, whether it uses the tensor cores."""
    return ['"tt.dot"' in kernel.ttir for kernel in record.kernels]


def whole(device, *shapes, dtype=torch.bfloat16):
    """Small whole numbers, whose sums are exact in any order."""
    return [torch.randint(-3, 4, shape, device=device).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_linear_layer_and_its_gradients(device, dtype, dynamic):
    args = [x.requires_grad_() for x in whole(device, (70, 300), (40, 300), (40,), dtype=dtype)]
    record = generated(lambda *xs: F.linear(*xs).relu(), *args, dynamic=dynamic, backward=True)
    assert len(record.graphs[0].kernels) == 1
    assert dots(record)[0]
    assert any(dots(record)[1:])


@pytest.mark.parametrize("schedule", [0, 3, 9, 27, 81])
@pytest.mark.parametrize("sizes", [(2, 3, 2), (17, 130, 65), (130, 33, 200), (5, 520, 300)])
def test_any_schedule_of_a_batch(device, sizes, schedule):
    m, k, n = sizes
    a, b = whole(device, (3, k, m), (3, k, n))
    record = generated(lambda a, b: a.mT @ b, a, b, exact=True, options={"schedule": schedule})
    assert dots(record) == [True]


EPILOGUES = {
    "residual": lambda x, w, v: x + F.gelu(x @ w),
    "siblings": lambda x, w, v: F.silu(x @ w) * (x @ v),
    "heads": lambda x, w, v: (x @ w).unflatten(1, (3, 16)).transpose(0, 1).contiguous() * 2,
    "maximum": lambda x, w, v: (x @ w).max(1),
    "column sums": lambda x, w, v: (x @ w).relu().float().sum(0),
    "sum of all": lambda x, w, v: (x @ w).float().square().sum(),
    "norm": lambda x, w, v: F.layer_norm(x @ w, (48,)),
    "chain": lambda x, w, v: (x @ w.repeat(1, 7)).relu() @ v.repeat(7, 1) + x,
    "chain to twice the width": lambda x, w, v: (x @ w).relu() @ v.repeat(1, 2),
    "norms of heads": lambda x, w, v: F.normalize((x @ w).float().unflatten(1, (2, 24)), dim=2),
    "chain of other widths": lambda x, w, v: (x @ w).relu() @ v[:, :20],
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_what_follows_a_product_shares_its_kernel(device, name):
    record = generated(EPILOGUES[name], *whole(device, (100, 48), (48, 48), (48, 48)))
    assert dots(record) == [True]


def test_a_chain_is_cut_where_its_middle_is_stored(device):
    def fn(x, w, v):
        return (hidden := (x @ w).relu()) @ v, hidden

    assert dots(generated(fn, *whole(device, (100, 48), (48, 64), (64, 48)))) == [True, True]


def test_a_product_that_is_only_reduced_is_never_stored(device):
    queries, keys = whole(device, (40, 32), (9000, 32))
    record = generated(lambda q, k: (q @ k.T).amax(1), queries, keys, exact=True)
    assert dots(record) == [True, False]
    assert sum(kernel.bytes_moved for kernel in record.kernels) < 1.2 * keys.nbytes


def test_a_norm_of_long_rows_follows_in_its_own_kernel(device):
    x, w = whole(device, (20, 300), (300, 400))
    assert dots(generated(lambda x, w: F.rms_norm(x @ w, (400,)), x, w)) == [True, False]


def test_a_long_depth_is_split_and_summed_in_a_fixed_order(device):
    record = generated(
        lambda a, b: (a @ b).relu(), *whole(device, (9, 5003), (5003, 40)), exact=True
    )
    assert dots(record) == [True, False]
    assert not any("atomic" in kernel.ttir for kernel in record.kernels)


def test_one_row_takes_no_tensor_cores(device):
    x, gate, up = whole(device, (1, 256), (300, 256), (300, 256))
    record = generated(lambda x, g, u: F.silu(x @ g.T) * (x @ u.T), x, gate, up)
    assert dots(record) == [False]


def rotated(y):
    first, second = y.unflatten(1, (-1, 32)).chunk(2, -1)
    return y.unflatten(1, (-1, 32)) * 2 + torch.cat((-second, first), -1) * 3


def interleaved(y):
    even, odd = y[:, ::2], y[:, 1::2]
    return torch.stack((even * 2 - odd, odd * 2 + even), -1)


def gated_by_half(y):
    gate, value = y.chunk(2, -1)
    return gate.relu() * value


@pytest.mark.parametrize("rows", [1, 5, 100])
@pytest.mark.parametrize("epilogue", [rotated, interleaved, gated_by_half])
def test_an_epilogue_may_read_two_columns(device, epilogue, rows):
    args = whole(device, (rows, 80), (96, 80))
    assert dots(generated(lambda x, w: epilogue(x @ w.T), *args, exact=True)) == [rows > 1]


@pytest.mark.parametrize(("rows", "depth"), [(1, 80), (5, 80), (5, 1024)])
def test_siblings_of_different_widths_run_together(device, rows, depth):
    def fn(x, q, k, v):
        return rotated(x @ q.T), rotated(x @ k.T), x @ v.T

    args = whole(device, (rows, depth), (768, depth), (256, depth), (256, depth))
    first, *finishing = dots(generated(fn, *args, exact=True))
    assert first == (rows > 1)
    assert not any(finishing)
    assert bool(finishing) == (depth > 80)


@pytest.mark.parametrize("is_returned", [False, True])
def test_the_norm_of_one_row_joins_its_product_unless_it_is_stored(device, is_returned):
    def fn(x, scale, w):
        normal = F.rms_norm(x, (256,), scale)
        return normal @ w.T, normal * is_returned if is_returned else scale

    record = generated(fn, *whole(device, (1, 256), (256,), (300, 256)))
    assert len(record.kernels) == 1 + is_returned


@pytest.mark.parametrize(("rows", "is_early"), [(1, True), (8, True), (2048, False)])
def test_few_rows_ask_for_their_weights_before_they_wait(rows, is_early):
    args = tuple(whole("cpu", (rows, 2048), (512, 2048)))
    kernel = pipeline.export(F.linear, args, target="sm_90", options=GENERATE).kernels[0]
    before, after = kernel.ptx.split("griddepcontrol.wait")
    assert ("prefetch.L2" in before) == is_early
    assert ".global" in after
    assert not re.search(r"\b(ld|st|cp.async.c.).(shared.)?global", before)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("keys", "queries"), [(100, 1), (300, 3), (1280, 1)])
def test_attention_of_few_queries_is_split_over_the_keys(device, keys, queries, dynamic):
    shapes = (2, 6, queries, 40), (2, 2, keys, 40), (2, 2, keys, 40)
    q, k, v = (torch.randn(shape, device=device, dtype=torch.float16) for shape in shapes)
    kept = torch.rand(2, 1, 1, keys, device=device) < 0.5
    kept[0, ..., 90:] = False
    for x in (k, v, kept) if dynamic else ():
        torch._dynamo.mark_dynamic(x, 3 if x is kept else 2)

    def fn(q, k, v, kept):
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        return F.scaled_dot_product_attention(q, k, v, kept)

    assert any(dots(generated(fn, q, k, v, kept)))


def test_attention_gives_zero_where_nothing_is_kept(device):
    q, k = whole(device, (1, 2, 3, 16), (1, 2, 200, 16))
    bias = torch.full((3, 200), -torch.inf, device=device, dtype=q.dtype)
    options = {"fallback": "error", **GENERATE}
    with recording() as record:
        result = pipeline.compile(F.scaled_dot_product_attention, options=options)(q, k, k, bias)
    assert any(dots(record))
    assert not result.any()


def int8_linear(x, w, scale):
    return F.linear(x, w.to(x.dtype)) * scale


def int4_linear(x, packed, scale):
    w = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), -1, 32)
    return F.linear(x, ((w.to(x.dtype) - 8) * scale).flatten(1))


@pytest.mark.parametrize("rows", [1, 4, 70])
def test_quantised_weights_are_converted_in_registers(device, rows):
    x, by_channel, by_group = whole(device, (rows, 384), (90,), (90, 12, 1))
    w = torch.randint(-127, 128, (90, 384), device=device, dtype=torch.int8)
    packed = torch.randint(256, (90, 192), device=device, dtype=torch.uint8)
    assert dots(generated(int8_linear, x, w, by_channel, exact=True)) == [rows > 1]
    assert dots(generated(int4_linear, x, packed, by_group, exact=True)) == [rows > 1]


@needs_gpu
@pytest.mark.parametrize(("rows", "tiles"), [(1, 8), (5, 8), (40, 2)])
def test_int4_weights_as_torchao_packs_them(rows, tiles):
    x, scales = whole("cuda", (rows, 1024), (16, 72, 2))
    nibbles = torch.randint(256, (72, 512), device="cuda", dtype=torch.uint8)
    packed = torch._convert_weight_to_int4pack(nibbles, tiles)
    generated(lambda x, w, s: torch._weight_int4pack_mm(x, w, 64, s), x, packed, scales)


def test_int8_sums_in_int32(device):
    a, b = (torch.randint(-128, 128, (40, 72), device=device, dtype=torch.int8) for _ in range(2))
    assert dots(generated(lambda a, b: torch._int_mm(a, b.T) * 3, a, b)) == [True]


def test_float8_with_scales(device):
    a, b = whole(device, (32, 64), (48, 64), dtype=torch.float8_e4m3fn)
    scale = torch.tensor(0.5, device=device)

    def fn(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale * 3, out_dtype=torch.bfloat16).relu()

    assert dots(generated(fn, a, b, scale, exact=True)) == [True]


def test_a_constant_operand_is_summed_without_tensor_cores(device):
    (b,) = whole(device, (40, 30))
    assert dots(generated(lambda b: b.new_full((20, 40), 2) @ b, b, exact=True)) == [False]


@needs_gpu
@pytest.mark.parametrize(("precision", "number"), [("tf32", 0), ("ieee", 2)])
def test_tf32_follows_pytorchs_setting(precision, number, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    record = generated(torch.mm, *whole("cuda", (40, 50), (50, 60), dtype=torch.float32))
    assert f"inputPrecision = {number}" in record.kernels[0].ttir


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("weight", "settings"),
    [
        ((24, 16, 1, 1), {}),
        ((16, 1, 3, 3), {"groups": 16, "padding": 1}),
        ((16, 1, 2, 3), {"groups": 16, "padding": (0, 3), "dilation": 2}),
    ],
)
def test_pointwise_and_depthwise_convolutions(device, weight, settings, layout):
    x, w, bias = whole(device, (3, 16, 9, 7), weight, weight[:1])
    args = [t.requires_grad_() for t in (x.contiguous(memory_format=layout), w, bias)]
    generated(lambda *xs: F.conv2d(*xs, **settings).relu(), *args, backward=True)
    generated(lambda *xs: F.conv2d(*xs, stride=(2, 3), **settings).relu(), *args, backward=True)


def test_products_compile_for_every_target():
    def fn(x, w, v, q):
        return (x @ w).relu() @ v, x @ x.T, torch._int_mm(q, q.T), x.float().T @ x.float()

    args = (
        *whole("cpu", (600, 64), (64, 640), (640, 64)),
        *whole("cpu", (64, 640), dtype=torch.int8),
    )
    for target in TARGETS:
        with recording() as record:
            pipeline.export(fn, args, target=target, options=GENERATE)
        assert not record.calls
        assemble(record.variants, target)


def test_by_default_a_quantised_weight_is_generated_and_a_large_product_is_not():
    def fn(x, w, scale, a):
        return int8_linear(x, w, scale), (a @ a).relu()

    x, scale, a = whole("cpu", (8, 4096), (4096,), (2048, 2048))
    with recording() as record:
        pipeline.export(fn, (x, torch.zeros(4096, 4096, dtype=torch.int8), scale, a))
    assert record.calls == ["aten.mm.default"]
    assert sorted(dots(record)) == [False, True]


def test_an_exported_product_serves_its_whole_range(device, tmp_path):
    def fn(x, w):
        return (x @ w.T).relu()

    sizes = [
        {0: torch.export.Dim("rows", max=300), 1: (k := torch.export.Dim("k", max=200))},
        {1: k},
    ]
    example = tuple(whole(device, (20, 48), (40, 48)))
    pipeline.export(fn, example, dynamic_shapes=sizes, options=GENERATE).save(tmp_path / "file")
    program = pipeline.load(tmp_path / "file")
    for rows, depth in [(1, 48), (300, 1), (7, 0), (129, 200), (2, 3)]:
        args = whole(device, (rows, depth), (40, depth))
        assert torch.equal(program(*args), fn(*args))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", decoding.CONFIGS)
def test_a_step_of_a_decoder(device, name, batch, monkeypatch):
    monkeypatch.setattr(decoding, "PROMPT", 8)
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 50}

    def two_steps(wrap):
        torch.manual_seed(0)
        step, tokens, _ = decoding.build(name, batch, device, **sizes)
        step = wrap(step)
        with torch.no_grad():
            first = step(tokens)
            return first, step(first)

    options = {"fallback": "error", **GENERATE}
    with recording() as record:
        actual = two_steps(partial(pipeline.compile, fullgraph=True, options=options))
    assert not record.calls
    torch.testing.assert_close(actual, two_steps(lambda step: step))


def test_explain_says_why(device):
    def fn(x, w):
        y = (x @ w).relu()
        return y.double() @ y.double().T

    compiled = pipeline.compile(fn, options=GENERATE)
    text = str(pipeline.explain(compiled, *whole(device, (20, 30), (30, 40))))
    assert 'generated, because the option "products" is "generate"' in " ".join(text.split())
    assert "because only float16, bfloat16 and float32 are generated" in " ".join(text.split())


@pytest.mark.parametrize("products", ["auto", "generate"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_report(case, products, device):
    kinds = case.kind.split()
    if "cuda" in kinds and device != "cuda":
        pytest.skip("eager runs it only on a GPU")
    options = {"fallback": "error", "products": products}

    def two_calls(wrap):
        torch.manual_seed(0)
        fn, args = case.make(device)
        fn = wrap(fn)
        return [fn(*args) for _ in range(2)]

    if "frozen" in kinds:  # it may update a weight of its own, which `check` would share with eager
        actual = two_calls(partial(pipeline.compile, fullgraph=True, options=options))
        torch.testing.assert_close(actual, two_calls(lambda fn: fn), rtol=1e-3, atol=1e-4)
    else:
        fn, args = case.make(device)
        check(fn, *args, backward="backward" in kinds, options=options)


@pytest.mark.parametrize(("rank", "width", "calls"), [(2, 24, 0), (1, 48, 0), (2, 8, 1)])
def test_groups_that_cudnn_is_slow_on_are_a_product(device, rank, width, calls):
    x, weight = whole(device, (2, 3 * width, *[9] * rank), (3 * width, width, *[3] * rank))
    convolve = getattr(F, f"conv{rank}d")
    record = check(partial(convolve, stride=2, padding=1, groups=3), x, weight, options=GENERATE)
    assert len(record.calls) == calls


@pytest.mark.parametrize(("channels", "taps", "calls"), [(3, 7, 0), (3, 3, 0), (8, 3, 1)])
def test_a_window_over_a_colour_image_is_a_product(device, channels, taps, calls):
    x, weight = whole(device, (2, channels, 132, 126), (128, channels, taps, taps))
    record = check(partial(F.conv2d, stride=2, padding=3), x, weight, options=GENERATE)
    assert len(record.calls) == calls


def test_a_schedule_that_needs_too_much_shared_memory_gives_way_to_the_next(monkeypatch):
    args = torch.ones(512, 512).half(), torch.ones(512, 512).half()
    (kernel,) = pipeline.export(torch.mm, args, options=GENERATE).kernels
    variant = kernel.lower(kernel.example_facts)
    first, needed = variant.ttir, kernel.variant(kernel.example_facts).binary("sm_90").shared_bytes
    smaller = replace(describe("sm_90"), shared_bytes=needed - 1)
    monkeypatch.setattr("pipeline.runtime.kernel.describe", lambda _: smaller)
    assert variant.binary("sm_90").shared_bytes < needed
    assert variant.ttir != first
