"""Attention in plain ops, in PyTorch's own call and in `flex_attention`, as kernels of ours."""

from functools import partial
from math import prod

import pytest
import torch
import torch.nn.functional as F
from helpers import check, recording
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import pipeline
from pipeline import ir
from pipeline.analysis.bands import Band
from pipeline.frontend import rewrites
from pipeline.frontend.rewrites.attention import library
from pipeline.passes.verify_masks import VerifyMasks

GENERATE = {"products": "generate"}


def heads(device, queries=70, keys=150, width=24, value_width=None, groups=3, dtype=torch.bfloat16):
    shapes = (
        (2, 3, queries, width),
        (2, groups, keys, width),
        (2, groups, keys, value_width or width),
    )
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def with_gradients(tensors):
    return [x.requires_grad_() for x in tensors]


def products(record):
    """How many the tensor cores run in each kernel that has any, before its loops are cut."""
    return [n for k in record.kernels if (n := k.lower.untiled.count('"kern.contract"'))]


def largest_allocation(record):
    plans = [graph.plan for graph in record.graphs]
    buffers = [plan.buffer(step.results[0]) for plan in plans for step in plan.named("host.alloc")]
    return max(prod(map(int, buffer.shape)) for buffer in buffers)


def fused(fn, *args, options=(), **settings):
    """Checks `fn`. Each of its products must be in a kernel that computes the scores."""
    record = check(fn, *args, options=GENERATE | dict(options), **settings)
    assert not record.calls
    assert all("scores = true" in k.lower.untiled for k in record.kernels if "tt.dot" in k.ttir)
    return record


def fused_in_float32(fn, *args):
    """With a tolerance, since a sum over many scores may differ from eager's in its last places."""
    compiled = pipeline.compile(fn, fullgraph=True, options=GENERATE)
    with recording() as record:
        got, want = (
            (y := f(*args), *torch.autograd.grad(y.sin().sum(), args)) for f in (compiled, fn)
        )
    assert not record.calls
    assert len(products(record)) >= 3
    torch.testing.assert_close(got, want, atol=2e-4, rtol=2e-4)


def distance(q, k):
    rows, columns = (torch.arange(x.size(-2), device=x.device) for x in (q, k))
    return rows[:, None] - columns


def attend(change):
    def fn(q, k, v, *others):
        scores = change(q @ k.mT * 0.2, distance(q, k), *others)
        return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v

    return fn


CHANGES = {
    "none": lambda s, d: s,
    "causal": lambda s, d: s.masked_fill(d < 0, -torch.inf),
    "capped": lambda s, d: (s / 3).tanh().mul(3).masked_fill(d < 0, -torch.inf),
    "window": lambda s, d: torch.where((d >= 0) & (d < 20), s, -torch.inf),
    "slopes": lambda s, d: s - d.abs().to(s.dtype) / 16,
    "lowest": lambda s, d: s + torch.where(d >= 0, 0, torch.finfo(torch.bfloat16).min).to(s.dtype),
}


@pytest.mark.parametrize("name", CHANGES)
def test_plain_attention_is_one_kernel_and_its_gradient_two(device, name):
    args = with_gradients(heads(device))
    record = fused(attend(CHANGES[name]), *args, backward=True)
    assert sorted(products(record)) == [2, 3, 4]


@pytest.mark.parametrize("sizes", [(90, 3, 2, 5), (33, 300, 40, 16), (300, 17, 80, 130)], ids=str)
def test_odd_lengths_and_widths(device, sizes):
    fn, args = attend(CHANGES["causal"]), heads(device, *sizes, dtype=torch.float16)
    assert len(products(fused(fn, *with_gradients(args), backward=True))) == 3
    fused_in_float32(fn, *with_gradients(heads(device, *sizes, dtype=torch.float32)))


@pytest.mark.parametrize("schedule", [0, 2, 11, 40, 150])
def test_any_schedule_with_dynamic_sizes(device, schedule):
    args = with_gradients(heads(device, 140, 140))
    fn, options = attend(CHANGES["window"]), {"schedule": schedule}
    assert len(products(fused(fn, *args, backward=True, dynamic=True, options=options))) == 3


MASKS = {
    "causal": (lambda i, j: i >= j, 0.6),
    "window": (lambda i, j: (i >= j) & (i - j < 40), 0.3),
    "prefix": (lambda i, j: (i >= j) | (j < 200), 0.7),
    "chunks": (lambda i, j: i // 128 == j // 128, 0.2),
    "stripes": (lambda i, j: (i + j) % 2 == 0, 1),
}


def masked(keeps, hidden=-torch.inf):
    def fn(q, k, v):
        i, j = (torch.arange(x.size(-2), device=x.device) for x in (q, k))
        zero = torch.tensor(0.0, device=q.device, dtype=q.dtype)
        return (q @ k.mT + torch.where(keeps(i[:, None], j), zero, hidden)).softmax(-1) @ v

    return fn


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("name", MASKS)
def test_blocks_that_a_mask_hides_are_never_read(device, name, hidden):
    """A NaN among the values reaches only the rows whose blocks include it."""
    keeps, share = MASKS[name]
    q, k, v = (torch.randn(1, 1024, 16, device=device, dtype=torch.bfloat16) for _ in range(3))
    v[:, 700] = torch.nan
    compiled = pipeline.compile(masked(keeps, hidden), fullgraph=True, options=GENERATE)
    spoilt, rows = compiled(q, k, v)[0, :, 0].isnan(), torch.arange(1024, device=device)
    assert spoilt[keeps(rows, 700)].all()
    assert spoilt.float().mean() <= max(share, 0.5)
    assert spoilt.all() == (share == 1)


@pytest.mark.parametrize("hidden", [-65504.0, -1e9])
@pytest.mark.parametrize("form", ["plain", "call", "call with data"])
def test_a_score_that_outweighs_its_mask_counts(device, form, hidden):
    def fn(q, k, v, length):
        kept = distance(q, k) >= (length if form == "call with data" else 0)
        bias = torch.where(kept, 0, hidden).to(q.dtype)
        if form == "plain":
            return (q @ k.mT + bias).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v, bias, scale=1.0)

    q, k, v = heads(device, 300, 300, 16)
    q.fill_(1)
    k[:, :, -1] = -hidden
    record = fused(fn, q, k, v, torch.zeros((), dtype=torch.int64, device=device))
    torch.testing.assert_close(record.output, v[:, :, -1:].expand_as(q))


def in_documents(q, k, v, document):
    hidden = (document[:, None] != document) | (distance(q, k) < 0)
    return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def in_documents_by_call(q, k, v, document):
    kept = (document[:, None] == document) & (distance(q, k) >= 0)
    return F.scaled_dot_product_attention(q, k, v, kept, scale=1.0)


@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [
        (in_documents, False),
        (in_documents, True),
        (in_documents_by_call, False),
        pytest.param(in_documents_by_call, True, marks=pytest.mark.slow),
    ],
)
def test_blocks_that_data_hides_are_skipped_in_both_passes(device, fn, dynamic):
    args, document = (
        with_gradients(heads(device, 800, 800, 16)),
        torch.arange(800, device=device) // 90,
    )
    record = fused(fn, *args, document, backward=True, dynamic=dynamic)
    for kernel in (kernel for kernel in record.kernels if "tt.dot" in kernel.ttir):
        _, before, interior, after = kernel.ttir.split("scf.for")
        loops = (loop.partition("scf.yield")[0] for loop in (before, interior, after))
        assert ["xi64>" in loop for loop in loops] == [True, False, True]  # the documents
    with torch.no_grad():
        for x in args:
            x[:, :, 400] = torch.nan
    out = pipeline.compile(fn, fullgraph=True, dynamic=dynamic, options=GENERATE)(*args, document)
    for x in (out, *torch.autograd.grad(out.sum(), args)):
        assert x[:, :, 400].isnan().all()
        assert not x[:, :, :128].isnan().any() and not x[:, :, 768:].isnan().any()
    assert not unproved(record)


CONDITIONS = [
    lambda a, b: a == b,
    lambda a, b: ~((a < b) | (a > b + 1)),
    lambda a, b: (b <= a) & (a != b + 2) & (a < b + 4),
    lambda a, b: (a == b) | (a == b + 3),
    lambda a, b: (a.float() == b) & (b < 9),
]


@pytest.mark.parametrize("keeps", CONDITIONS)
def test_a_search_finds_all_that_a_mask_from_data_keeps(device, keeps):
    def fn(q, k, v, number):
        kept = keeps(number[:, :, None], number[:, None]).unsqueeze(1)
        return (q @ k.mT / 5).where(kept, -torch.inf).softmax(-1) @ v

    number = (torch.rand(2, 300, device=device) < 0.02).cumsum(1).clamp(max=8)
    number[0] = torch.arange(300) >= 20  # so that whole blocks are kept, on both sides of one
    number[:, 170] = torch.tensor([5, 0])
    fused(fn, *with_gradients(heads(device, 300, 300, 16)), number, backward=True)


def unproved(record):
    pytest.importorskip("z3")
    with ir.session():
        modules = [ir.parse(k.lower.untiled) for k in record.kernels if "tt.dot" in k.ttir]
        ledgers = [VerifyMasks().prove(ir.ops(module.body)[0]) for module in modules]
        return [finding.message for ledger in ledgers for finding in ledger.findings]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", list(MASKS)[:4])
def test_the_skipping_is_proved(name, dynamic):
    args = with_gradients(torch.randn(1, 600, 16, dtype=torch.bfloat16) for _ in range(3))
    options = {"interpret": True}
    record = fused(masked(MASKS[name][0]), *args, backward=True, dynamic=dynamic, options=options)
    assert not unproved(record)


def test_a_loop_that_ends_too_soon_is_refuted(monkeypatch):
    of_tile = Band.of_tile
    monkeypatch.setattr(Band, "of_tile", lambda *args: (None, of_tile(*args)[1] - 16))
    args = tuple(torch.randn(1, 600, 16, dtype=torch.bfloat16) for _ in range(3))
    with recording() as record:
        pipeline.export(masked(MASKS["causal"][0]), args, options=GENERATE)
    assert "each point lies in exactly one tile" in unproved(record)[0]


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_rows_that_keep_nothing(device, hidden):
    """Infinity gives NaN, and the lowest number the mean of all the values."""
    record = fused(masked(lambda i, j: i - 9 > j, hidden), *heads(device))
    assert record.output[..., :10, :].isnan().all() == (hidden == -torch.inf)


def grouped(q, k, v):
    k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
    return ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)


def by_einsum(q, k, v):
    scores = torch.einsum("bgrqd,bgkd->bgrqk", q.unflatten(1, (1, 3)), k)
    return torch.einsum("bgrqk,bgkd->bgrqd", (scores / 5).softmax(-1), v)


def in_two_parts(q, k, v):
    scores = q[..., :16] @ k[..., :16].mT - q[..., 16:] @ k[..., 16:].mT
    return scores.softmax(-1) @ v


def with_baddbmm(q, k, v):
    q, k, v = q[:, 0], k[:, 0], v[:, 0]
    return torch.baddbmm(q[..., :1], q, k.mT, beta=2, alpha=0.1).softmax(-1).bmm(v)


FORMS = [
    *(grouped, by_einsum, in_two_parts, with_baddbmm),
    lambda q, k, v: (q[0, 0] @ k[0, 0].T).softmax(1) @ v[0, 0],
    lambda q, k, v: (q @ q.mT / 9).softmax(-1) @ q + k.sum() + v.sum(),
    lambda q, k, v: ((q @ k.mT).softmax(-1) * q[..., :1].detach()).tril() @ v,
]


@pytest.mark.parametrize("fn", FORMS)
def test_it_is_found_however_it_is_written(device, fn):
    args = with_gradients(heads(device, groups=1))
    forward, _ = fused(fn, *args, backward=True).graphs
    assert sum("scores = true" in k.lower.untiled for k in forward.kernels.values()) == 1


def with_sinks(q, k, v, sinks):
    scores = (q @ k.mT / 5).masked_fill(distance(q, k) < 3, -torch.inf)
    logits = torch.cat([scores, sinks.view(3, 1, 1).expand(2, -1, q.size(2), -1)], -1)
    logits = logits - logits.max(dim=-1, keepdim=True).values
    return F.softmax(logits, dim=-1, dtype=logits.dtype)[..., :-1] @ v


def with_sinks_first(q, k, v, sinks):
    logits = torch.cat([sinks.expand(*q.shape[:3], -1), q @ k.mT / 5], 3)
    return logits.float().softmax(3).to(q.dtype)[..., 3:] @ v


def by_hand(q, k, v, gain):
    scores = q @ k.mT * gain.view(3, 1, 1) / 5
    below = torch.exp(scores - scores.amax(-1, keepdim=True))
    return below / below.sum(dim=-1, keepdim=True) @ v


def with_rows_by_token(q, k, v, gain):
    scores = torch.einsum("bhqd,bhkd->bqhk", q, k) * gain.view(3, 1) / 5
    return torch.einsum("bqhk,bhkd->bqhd", scores.softmax(-1), v)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [with_sinks, with_sinks_first, by_hand, with_rows_by_token])
def test_other_ways_to_a_softmax_take_one_pass(device, fn, dynamic):
    args = with_gradients([*heads(device), torch.randn(3).to(device, torch.bfloat16)])
    record = fused(fn, *args, backward=True, dynamic=dynamic)
    assert sorted(products(record)) == [2, 3, 4]


@pytest.mark.parametrize("shape", [(), (3, 1, 1)])
def test_a_bias_that_all_keys_share_has_no_gradient(device, shape):
    def fn(q, k, v, bias):
        kept = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).tril()
        return ((q @ k.mT + bias) / 5).masked_fill(~kept, -torch.inf).softmax(-1) @ v

    args = with_gradients([*heads(device), torch.randn(shape).to(device, torch.bfloat16)])
    options = {"fallback": "error", "products": "generate"}
    with recording() as record:
        y = pipeline.compile(fn, fullgraph=True, options=options)(*args)
        (gradient,) = torch.autograd.grad(y, args[3], torch.randn_like(y))
    assert any("scores = true" in kernel.lower.untiled for kernel in record.kernels)
    assert gradient.abs().max() < 1e-3


def test_a_sink_that_outweighs_every_score(device):
    args = [*heads(device, dtype=torch.float32), torch.tensor([200.0, -200, 0], device=device)]
    fused_in_float32(with_sinks, *with_gradients(args))


def test_a_sum_of_few_scores_may_be_read_in_one_column(device):
    def fn(q, k, v):
        return torch.cat([q @ k.mT, q[..., :1]], -1).softmax(-1)[..., :-1] @ v

    fused_in_float32(fn, *with_gradients(heads(device, 5, 3, dtype=torch.float32)))


def test_a_sum_of_few_scores_may_be_read_at_another_row_in_each_column(device):
    def fn(q, k, v, rows):
        scores = q @ k.mT / 5
        weights = (scores - scores.amax(-1, True)).exp()
        totals = weights.sum(-1)
        return weights @ v / totals[..., None], q + totals[:, :, rows]

    rows = torch.randint(5, (5, 24), device=device)
    fused(fn, *heads(device, 5, 3, dtype=torch.float32), rows)


def test_a_sum_of_few_scores_may_be_summed_again(device):
    def fn(q, k, v):
        weights = (q @ k.mT).tanh().square()
        totals = weights.sum(-1, True) + 1
        return (out := weights @ v / totals), out.sum() + totals.sum()

    fused(fn, *heads(device, 16, 3, dtype=torch.float32))


def test_a_softmax_by_hand_is_exported(device):
    args = (*heads(device, dtype=torch.float32), torch.randn(3, device=device))
    for fn in (by_hand, with_sinks):
        program = pipeline.export(fn, args, options=GENERATE)
        assert ["scores = true" in kernel.lower.untiled for kernel in program.kernels] == [True]
        torch.testing.assert_close(program(*args), fn(*args), atol=1e-4, rtol=1e-4)


def test_a_shifted_tensor_that_is_written_keeps_its_shift(device):
    def fn(x):
        shifted = x - x.amax(-1, keepdim=True)
        x.mul_(2)
        return shifted.softmax(-1)

    check(fn, torch.randn(4, 9, device=device))


def test_a_sum_that_has_no_gradient_makes_no_softmax(device):
    def fn(x):
        below = (x - x.amax(-1, keepdim=True)).exp()
        with torch.no_grad():
            total = below.sum(-1, keepdim=True)
        return below / total

    check(fn, torch.randn(4, 9, device=device, requires_grad=True), backward=True)


def one_more_in_the_sum(s, d):
    top = s.amax(-1, keepdim=True).detach().clamp(min=0)
    return (s - top).exp() / ((-top).exp() + (s - top).exp().sum(-1, keepdim=True))


WEIGHTS = {
    "sigmoid": lambda s, d: (s - 4).sigmoid().masked_fill(d < 0, 0),
    "decaying": lambda s, d: (
        (w := s * torch.where(d >= 0, 0.9**d, 0)) / (1 + w.abs().sum(-1, True))
    ),
    "one more": one_more_in_the_sum,
    "gated by a sum": lambda s, d: s.softmax(-1) * s.abs().sum(-1, True) / 99,
    "by its logarithm": lambda s, d: (s - torch.logsumexp(s, -1, True)).exp(),
    "differential": lambda s, d: s.softmax(-1) - 0.5 * (s / 2).softmax(-1),
    "clipped": lambda s, d: (1.1 * s.softmax(-1) - 0.001).square(),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_that_are_no_plain_softmax_are_never_stored(device, name):
    def fn(q, k, v):
        return WEIGHTS[name](q @ k.mT / 5, distance(q, k)).to(v.dtype) @ v

    record = fused(fn, *with_gradients(heads(device)), backward=True)
    assert largest_allocation(record) < 2 * 3 * 70 * 150


@pytest.mark.parametrize(
    "shape", [(3, 70, 150), (2, 3, 70, 150), (2, 1, 1, 150), (3, 1, 1), ()], ids=str
)
def test_gradients_of_a_learned_bias_and_gain(device, shape):
    learned = (torch.randn(shape).to(device) for _ in range(2))
    args = with_gradients([*heads(device, dtype=torch.float32), *learned])
    fused_in_float32(attend(lambda s, _, gain, bias: s * gain + bias), *args)


def upcast(q, k, v):
    scores = (q.float() * 0.3) @ k.float().mT / 2
    return scores.masked_fill(distance(q, k) < 0, -torch.inf).softmax(-1).to(v.dtype) @ v


def written_out(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, distance(q, k).to(q.dtype) / 64)


def all_in_float32(q, k, v):
    return (q.float() @ k.float().mT / 5).softmax(-1) @ v.float()


@pytest.mark.parametrize("fn", [upcast, written_out, all_in_float32])
def test_operands_that_were_widened_go_to_the_tensor_cores_as_they_were(device, fn):
    (kernel,) = (kernel for kernel in fused(fn, *heads(device)).kernels if "tt.dot" in kernel.ttir)
    dots = [line for line in kernel.ttir.splitlines() if "tt.dot" in line]
    assert {"bf16" in line for line in dots} == {fn is not all_in_float32}


@pytest.fixture
def cudnn(device, monkeypatch):
    """Without a GPU, the CPU's flash attention stands in for it."""
    if device == "cuda":
        if torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("only sm_90 takes cuDNN's")
        yield
        return
    aten = torch.ops.aten

    def forward(q, k, v, bias, with_logs, dropout=0.0, is_causal=False, debug=False, scale=None):
        out, logs = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0, is_causal, scale=scale
        )
        seed, offset = torch.zeros(2, dtype=torch.int64)
        out = torch.empty_like(q).copy_(out)
        return (
            out,
            logs.unsqueeze(3).contiguous(),
            None,
            None,
            q.size(2),
            k.size(2),
            seed,
            offset,
            None,
        )

    def backward(grad, q, k, v, out, logs, *others, scale=None):
        args = grad, q, k, v, out, logs[..., 0], 0, others[-1]
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(*args, scale=scale)
        return tuple(torch.empty_like(x).copy_(grad) for x, grad in zip((q, k, v), grads))

    monkeypatch.setattr(rewrites, "_suits_gpu_libraries", lambda gm: True)
    monkeypatch.setattr(library, "has_kernel", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as ops:
        ops.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
        ops.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CPU")
        yield


@pytest.mark.parametrize(
    ("name", "backward", "dynamic", "calls"),
    [
        ("none", False, False, 1),
        ("none", False, True, 0),
        ("causal", True, False, 2),
        ("lowest", True, False, 2),
        ("window", False, False, 0),
    ],
)
def test_cudnn_gets_the_attention_that_it_runs_faster(
    device, cudnn, name, backward, dynamic, calls
):
    def fn(qkv):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return attend(CHANGES[name])(q, k, v).transpose(1, 2).flatten(2).cumsum(0)

    qkv = torch.randn(2, 512, 3, 2, 64).to(device, torch.bfloat16).requires_grad_(backward)
    record = check(fn, qkv, backward=backward, dynamic=dynamic)
    assert len(record.calls) == sum("cudnn_attention" in call for call in record.calls) == calls
    assert bool(products(record)) == (not calls)


def test_cudnn_does_not_get_a_gradient_that_is_changed_on_its_way(device, cudnn):
    def fn(q, k, v):
        return Reversed.apply(q @ k.mT / 8).softmax(-1) @ v

    args = with_gradients(torch.randn(1, 16, 256, 64).to(device, torch.bfloat16) for _ in range(3))
    assert not check(fn, *args, backward=True).calls


def test_a_bias_from_a_table(device):
    def change(scores, distance, table, by_row):
        shifted = by_row[..., 1:].gather(3, distance.abs().expand_as(scores))
        return scores + table[distance.clamp(-4, 4)].permute(2, 0, 1) + shifted

    tables = (torch.randn(shape).to(device) for shape in [(9, 3), (2, 3, 70, 151)])
    args = with_gradients([*heads(device, dtype=torch.float32), *tables])
    fused_in_float32(attend(change), *args)


def test_the_backward_pass_drops_the_weights_that_the_forward_one_did(device):
    def fn(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.3) @ v

    def run(options):
        torch.manual_seed(1)
        out = pipeline.compile(fn, fullgraph=True, options=options)(*args)
        return out, *torch.autograd.grad(out.sin().sum(), args)

    args = with_gradients(heads(device, dtype=torch.float32))
    with recording() as record:
        actual = run(GENERATE)
    assert sorted(products(record)) == [2, 3, 4]
    torch.testing.assert_close(actual, run({"products": "library"}), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_training_saves_nothing_as_large_as_the_scores(device, checkpoints):
    fn, sizes = attend(CHANGES["capped"]), []
    model = partial(checkpoint, fn, use_reentrant=False) if checkpoints else fn
    args = with_gradients(heads(device, 200, 200))
    fused(lambda *xs: model(*xs), *args, backward=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
        pipeline.compile(lambda *xs: model(*xs), fullgraph=True, options=GENERATE)(*args)
    assert max(sizes) == args[0].numel()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def test_a_gradient_that_is_changed_on_its_way_to_the_softmax(device):
    def fn(q, k, v):
        return Reversed.apply((q @ k.mT / 5).softmax(-1)) @ v

    fused_in_float32(fn, *with_gradients(heads(device, dtype=torch.float32)))


@pytest.mark.parametrize(
    "change",
    [lambda p: p / 2, lambda p: p.tril(9), lambda p: 3 * p.masked_fill(distance(p, p.mT) == 1, 0)],
)
def test_steps_that_are_linear_in_the_weights(device, change):
    args = with_gradients(heads(device))
    record = fused(lambda q, k, v: change((q @ k.mT).softmax(-1)) @ v, *args, backward=True)
    assert sorted(products(record)) == [2, 3, 4]


def test_weights_that_are_returned_are_stored_and_explain_says_so(device):
    def fn(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    args = heads(device)
    check(fn, *args, options=GENERATE)
    check(fn, *with_gradients(heads(device)), backward=True, options=GENERATE)
    text = str(pipeline.explain(pipeline.compile(fn, options=GENERATE), *args))
    assert "not fused, since something else reads its scores or its weights" in " ".join(
        text.split()
    )


def test_multihead_attention_whose_weights_nothing_reads(device):
    layer = torch.nn.MultiheadAttention(48, 2, device=device).requires_grad_(False)
    x = torch.randn(70, 2, 48, device=device)
    record = check(lambda x: layer(x, x, x)[0], x, options=GENERATE)
    assert sum("scores = true" in kernel.lower.untiled for kernel in record.kernels) == 1


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("dynamic", [False, True])
def test_pytorchs_call_with_a_mask_from_positions(device, groups, dynamic):
    def fn(q, k, v, lengths):
        kept = (distance(q, k) >= 0) & (torch.arange(k.size(2), device=device) < lengths)
        k, v = (x.repeat_interleave(3 // groups, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, kept, scale=0.2)

    lengths = torch.tensor([9, 100], device=device).view(2, 1, 1, 1)
    args = with_gradients(heads(device, groups=groups))
    record = fused(fn, *args, lengths, backward=True, dynamic=dynamic)
    assert sorted(products(record)) == [2, 3, 4]


def test_pytorchs_call_gives_zero_where_nothing_is_kept(device):
    def fn(q, k, v):
        bias = torch.where(distance(q, k) > 2, 0, -torch.inf).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, bias)

    with recording() as record:
        result = pipeline.compile(fn, options=GENERATE)(*heads(device))
    assert products(record) == [2]
    assert not result[..., :3, :].any()
    assert result[..., 3:, :].isfinite().all()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_reads_only_the_filled_part_of_a_cache(device, queries, dynamic):
    def fn(q, k, v, filled):
        kept = distance(q, k) + filled.view(2, 1, 1, 1) >= 0
        return F.scaled_dot_product_attention(q, k, v, kept, enable_gqa=True)

    q, k, v = heads(device, queries, 300, 32, groups=1)
    filled = torch.tensor([5, 190], device=device)
    for x in (k, v) if dynamic else ():
        torch._dynamo.mark_dynamic(x, 2)
    expected = check(fn, q, k, v, filled, options=GENERATE).output
    for x in (k, v):
        x[0, :, 5 + queries :] = x[1, :, 190 + queries :] = torch.nan
    compiled = pipeline.compile(fn, fullgraph=True, options=GENERATE)
    assert torch.equal(compiled(q, k, v, filled), expected)


def test_an_exported_program_serves_every_length(device):
    fn, (queries, keys) = attend(CHANGES["causal"]), torch.export.dims("m", "n", max=400)
    sizes, args = [{2: queries}, {2: keys}, {2: keys}], tuple(heads(device, dtype=torch.float32))
    program = pipeline.export(
        lambda q, k, v: fn(q, k, v), args, dynamic_shapes=sizes, options=GENERATE
    )
    assert len(program.kernels) == 1
    for lengths in [(1, 1), (300, 2), (5, 400), (4, 0)]:
        args = heads(device, *lengths, dtype=torch.float32)
        torch.testing.assert_close(program(*args), fn(*args), atol=1e-4, rtol=1e-4)


@pytest.fixture
def flex_anywhere(monkeypatch):
    """PyTorch refuses gradients on the CPU."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("queries", "groups"), [(150, 3), (150, 1), (1, 3)])
def test_flex_attention_with_captured_tensors(device, queries, groups, dynamic, flex_anywhere):
    document, fixed = torch.arange(150, device=device) // 40, torch.randn(3, 150, device=device)

    def keeps(b, h, i, j):
        return (i >= j) & (document[i] == document[j])

    def modified(gain, table, s, b, h, i, j):
        return (s * gain[h]).tanh() + table[(i - j).abs() % 7] + fixed[h][j]

    def fn(q, k, v, gain, table):
        change = partial(modified, gain.exp(), table)
        out, logs = flex.flex_attention(
            q, k, v, lambda *at: change(*at), mask, enable_gqa=True, return_lse=True
        )
        return out + logs[..., None]

    def plain(q, k, v, gain, table):
        h, i, j = torch.meshgrid(
            [torch.arange(n, device=device) for n in (3, queries, 150)], indexing="ij"
        )
        scores = (q @ k.mT / 4 * gain.exp()[h]).tanh() + table[(i - j).abs() % 7] + fixed[h, j]
        scores = scores.masked_fill(~keeps(0, h, i, j), -torch.inf)
        return scores.softmax(-1) @ v + scores.logsumexp(-1, True)

    mask = flex.create_block_mask(keeps, None, None, queries, 150, device)
    learned = torch.randn(3, device=device), torch.randn(7, device=device)
    args = with_gradients(
        [*heads(device, queries, 150, 16, groups=groups, dtype=torch.float32), *learned]
    )
    compiled = pipeline.compile(fn, fullgraph=True, dynamic=dynamic, options={"fallback": "error"})
    with recording() as record:
        got, want = (
            (y := f(*args), *torch.autograd.grad(y.sin().sum(), args)) for f in (compiled, plain)
        )
    assert not record.calls
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)


def test_flex_attention_that_cannot_be_fused_is_a_fallback(device):
    args = heads(device, 16, 16, 16, dtype=torch.float64)
    with pytest.raises(Exception, match="flex_attention"), pytest.warns(match="is not fused"):
        pipeline.compile(flex.flex_attention, fullgraph=True, options={"fallback": "error"})(*args)
