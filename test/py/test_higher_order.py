"""Control flow, mutating and effectful ops, and the higher-order ops that PyTorch runs."""

import warnings

import pytest
import torch
import triton
import triton.language as tl
from helpers import assert_equal, check, needs_gpu
from torch._higher_order_ops.out_dtype import out_dtype
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import pipeline
from pipeline.errors import UnsupportedError

STRICT = {"fullgraph": True, "options": {"fallback": "error"}}
addresses, events = [], []


@torch.library.custom_op("higher_order_test::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    addresses.append(total.data_ptr())
    total.add_(x.flip(0))
    return total * 2


@accumulate.register_fake
def _(total, x):
    return total * 2


@torch.library.custom_op("higher_order_test::scale_all", mutates_args=["xs", "extra"])
def scale_all(xs: list[torch.Tensor], extra: torch.Tensor | None, factor: float) -> None:
    for x in xs:
        x.mul_(factor)


@torch.library.custom_op("higher_order_test::note", mutates_args=[])
def note(label: str, x: torch.Tensor) -> None:
    events.append((label, x.sum().item()))


note.register_fake(lambda label, x: None)
note.register_effect(torch.library.EffectType.ORDERED)


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(device, dynamic):
    def fn(x, w):
        y = torch.cond(x.sum() > 0, lambda x: (x * w).sin(), lambda x: x.exp() + w, (x * 2,))
        return y + 1

    x, w = torch.rand(5, 12, device=device), torch.randn(12, device=device, requires_grad=True)
    record = check(fn, x.requires_grad_(), w, dynamic=dynamic, backward=True)
    assert len(record.graphs) == 6  # forward and backward, each with two branches
    check(fn, (-x).detach().requires_grad_(), w, dynamic=dynamic, backward=True)


def test_cond_with_branches_of_different_sizes(device):
    def fn(x):
        return torch.cond(x[0, 0] > 0, lambda: x[:2] + 1, lambda: x * 2).cos()

    for sign in (1, -1):
        check(fn, sign * (torch.rand(5, 3, device=device) + 1))


def test_while_loop(device):
    def fn(count, x):
        def body(at, done, x):
            return at + 1, done + 1, x.tanh() * 1.5 + at

        start = (torch.zeros_like(count), 0, x)
        _, done, y = torch.while_loop(lambda at, *_: at < count, body, start)
        return y + done

    x = torch.randn(4, 6, device=device)
    assert len(check(fn, torch.tensor(5, device=device), x).graphs) >= 3
    check(fn, torch.tensor(0, device=device), x)


def test_gradient_of_while_loop(device):
    def fn(x, w):
        start = (torch.zeros((), dtype=torch.int64, device=device), x)
        return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, (x * w).sin()), start)[1]

    x, w = (torch.randn(6, device=device, requires_grad=True) for _ in range(2))
    y = pipeline.compile(fn, fullgraph=True)(x, w)
    expected = (((x * w).sin() * w).sin() * w).sin()
    for got, want in zip(*(torch.autograd.grad(t.sum(), (x, w)) for t in (y, expected))):
        assert_equal(got, want)


@pytest.mark.parametrize("backward", [False, True])
def test_a_repeated_region_is_compiled_once(device, backward):
    @torch.compiler.nested_compile_region
    def layer(x, w):
        return (x * w).sin() + x

    def fn(x, w):
        for _ in range(3):
            x = layer(x, w)
        return x

    x, w = (torch.randn(4, 8, device=device, requires_grad=backward) for _ in range(2))
    assert len(check(fn, x, w, backward=backward).graphs) == (4 if backward else 2)


def test_a_repeated_region_may_change_its_operand(device):
    @torch.compiler.nested_compile_region
    def layer(total, x):
        return total.add_(1) * x

    with torch.no_grad():
        args = (torch.randn(4, device=device) for _ in range(2))
        assert len(check(lambda total, x: layer(total, layer(total, x)), *args).graphs) >= 2


def test_fallbacks_of_subgraphs_are_listed_and_refused(device):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda: torch.linalg.matrix_exp(x), lambda: x + 1)

    x = torch.rand(3, 3, device=device)
    program = pipeline.export(fn, (x,))
    assert program.fallbacks == ["aten.linalg_matrix_exp.default"]
    assert_equal(program(x), torch.linalg.matrix_exp(x))
    assert_equal(program(-x), 1 - x)
    with pytest.raises(UnsupportedError, match="linalg_matrix_exp"):
        pipeline.export(fn, (x,), options={"fallback": "error"})


def test_a_mutating_op_runs_in_place(device):
    def fn(total, x):
        return accumulate(total, x), accumulate(total[2:5], x[:3]), accumulate(total[:, 1], x[:, 0])

    total, x = torch.randn(2, 8, 4, device=device)
    total, x = total.clone(), x.clone()
    assert check(fn, total, x).launches == 0
    addresses.clear()
    pipeline.compile(fn, **STRICT)(total, x)
    assert addresses == [total.data_ptr(), total[2].data_ptr(), total[:, 1].data_ptr()]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mutating_op_spares_what_is_still_needed(device, dynamic):
    def fn(x):
        y = x + 1
        before = y.clone()
        doubled = accumulate(y[1:], x[1:])
        z = x.clone()
        scale_all([z[0], y], None, 3.0)
        return before, y * doubled.sum(0), z, accumulate(x, x.sin())

    check(fn, torch.randn(6, 4, device=device), dynamic=dynamic)


def test_effects_keep_their_order(device):
    def fn(x):
        note("first", x.sin() * 0 + 1)
        y = x * 0 + 2
        note("second", y)
        note("third", x * 0)
        return y + 1

    events.clear()
    check(fn, torch.randn(4, device=device))
    assert events == [("first", 4), ("second", 8), ("third", 0)] * 2


def test_flex_attention_in_float64_runs_unfused_with_one_warning(device):
    def plain(q, k, v):
        at = torch.arange(16, device=device)
        scores = q @ k.mT / 4 + (at[:, None] - at) * slopes[:, None, None]
        return scores.masked_fill(at[:, None] < at, -torch.inf).softmax(-1) @ v + 1

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (i - j) * slopes[h], mask) + 1

    slopes = torch.tensor([0.1, -0.2], device=device)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device)
    # PyTorch has its backward op only on GPUs.
    args = [
        torch.randn(1, 2, 16, 16, device=device).double().requires_grad_(device == "cuda")
        for _ in "qkv"
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got, want = pipeline.compile(fn, fullgraph=True)(*args), plain(*args)
        assert_equal(got, want)
        if got.requires_grad:
            for ours, theirs in zip(*(torch.autograd.grad(y.sum(), args) for y in (got, want))):
                assert_equal(ours, theirs)
    assert sum("flex_attention is not fused" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("ignore:.*flex_attention")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "unfused"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_what_flex_attention_captures(device, dynamic, dtype, monkeypatch):
    def plain(q, k, v, w):
        scores = q @ k.mT / 4 * w.exp()[:, None, None] + q.sum((0, 1, 3))[:, None]
        return (scores + w.detach().sin()[:, None, None]).softmax(-1) @ v

    def fn(q, k, v, w):
        gain, bias, fixed = w.exp(), q.sum((0, 1, 3)), w.detach().sin()
        return flex_attention(q, k, v, lambda s, b, h, i, j: s * gain[h] + bias[i] + fixed[h])

    # PyTorch refuses gradients on the CPU, though its unfused op works there.
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)
    shapes = [(1, 2, 24, 16)] * 3 + [(2,)]
    args = [(torch.randn(shape, device=device) / 2).to(dtype).requires_grad_() for shape in shapes]
    compiled = pipeline.compile(fn, dynamic=dynamic, fullgraph=True)
    got, want = (torch.autograd.grad(f(*args).sin().sum(), args) for f in (compiled, plain))
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)


def test_other_higher_order_ops_are_fallbacks(device):
    def fn(n):
        return out_dtype(torch.ops.aten.mul.Tensor, torch.int32, n, n) + 1

    record = check(fn, torch.full((3,), 100, dtype=torch.int8, device=device), fallback="allow")
    assert record.fallbacks == ["higher_order.out_dtype"]


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) * 2, at < count)


@needs_gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_users_triton_kernel(dynamic):
    def fn(x):
        y = torch.empty_like(x)
        double[(triton.cdiv(x.numel(), 64),)](x + 1, y, x.numel(), BLOCK=64)
        return y - x

    check(fn, torch.randn(100, device="cuda"), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_written_first", [False, True])
@pytest.mark.parametrize(
    "part", [slice(2, None), (slice(None), slice(1, 3)), 1, slice(1, None, 2)], ids=str
)
def test_a_custom_op_writes_to_a_view_of_an_input_that_has_an_offset(
    device, part, is_written_first, dynamic
):
    def fn(x):
        if is_written_first:
            x += 1
        scale_all([x[part]], None, 3.0)
        return x * 2

    compiled = pipeline.compile(fn, dynamic=dynamic)
    for start in (4, 8):
        ours, theirs = (torch.arange(40.0, device=device) for _ in range(2))
        got, want = (
            f(x[start : start + 20].view(5, 4).detach())
            for f, x in ((compiled, ours), (fn, theirs))
        )
        torch.testing.assert_close((got, ours), (want, theirs))
