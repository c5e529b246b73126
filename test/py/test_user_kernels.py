"""Users' `@triton.jit` kernels, as launches of compiled, exported and saved programs."""

import struct

import pytest
import torch
import triton
import triton.language as tl
from helpers import needs_gpu, recording
from torch.export import Dim

import pipeline
from pipeline.runtime import cuda

STRICT = {"fallback": "error"}


@pytest.fixture(autouse=True)
def _dynamo_knows_triton(monkeypatch):
    """Dynamo recognises a kernel only where it finds a GPU."""
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda **_: True)


@triton.jit
def affine(
    x, n, bias, scale, out, step, ACT: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at * step, at < n).to(DTYPE) * scale
    if bias is not None:
        value += tl.load(bias + at, at < n)
    if ACT == "relu":
        value = tl.maximum(value, 0)
    tl.store(out + at, value, at < n)


@triton.autotune(
    [triton.Config({"BLOCK": 1}, num_warps=1), triton.Config({"BLOCK": 1024}, num_stages=2)],
    key=["n"],
    reset_to_zero=["total"],
    restore_value=["x"],
)
@triton.heuristics({"SMALL": lambda args: args["n"] < 2**30})
@triton.jit
def double_and_sum(x, total, n, BLOCK: tl.constexpr, SMALL: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n, other=0)
    tl.store(x + at, value * 2, at < n)
    if SMALL:
        tl.atomic_add(total, tl.sum(value))


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["columns"])})
@triton.jit
def add_rows(x, y, out, columns, negate, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    live = tl.arange(0, BLOCK) < columns
    value = tl.load(x + at, live) + tl.load(y + at, live)
    tl.store(out + at, tl.where(negate, -value, value), live)


def two_layers(x, bias):
    n, x = x.numel(), x.sin() + 1
    first, second = torch.empty_like(x), torch.empty_like(x)

    def grid(meta):
        return (triton.cdiv(n, meta["BLOCK"]),)

    affine[grid](x, n, None, -0.3, first, 1, "none", tl.float32, BLOCK=64)
    affine[grid](first, n, bias, 2.5, second, 1, "relu", tl.float32, BLOCK=32, num_warps=2)
    return second.cos() * 2


def two_layers_reference(x, bias):
    return ((x.sin() + 1) * -0.3 * 2.5 + bias).relu().cos() * 2


def doubled_and_summed(x):
    total = torch.zeros(1, dtype=x.dtype, device=x.device)
    double_and_sum[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, total, x.numel())
    return total


@torch.library.triton_op("pipeline_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(x), x.numel()
    kernel = torch.library.wrap_triton(affine)
    kernel[(triton.cdiv(n, 16),)](x, n, None, 0.5, out, 1, "none", tl.float32, 16)
    return out


halve.register_autograd(lambda ctx, grad: halve(grad.contiguous()))


def launched(record):
    steps = [step for graph in record.graphs for step in graph.plan.named("host.launch")]
    return [step.attributes["kernel"].startswith("user_") for step in steps]


@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_run_between_fused_ops(device, dynamic):
    compiled = pipeline.compile(two_layers, fullgraph=True, dynamic=dynamic, options=STRICT)
    with recording() as record:
        for n in (100, 256) if dynamic else (100,):
            x, bias = torch.randn(2, n, device=device).unbind()
            x, bias = x.clone(), bias.clone()
            torch.testing.assert_close(compiled(x, bias), two_layers_reference(x, bias))
    assert launched(record) == [False, True, True, False]
    assert record.calls == []


def test_an_input_is_changed_in_place_after_its_readers(device):
    def function(x, y):
        before = x * 3
        add_rows[(x.shape[0],)](x, y, x, x.shape[1], True)
        return before, x + 1

    x, y = torch.randn(5, 12, device=device), torch.randn(5, 12, device=device)
    old = x.clone()
    with recording() as record:
        before, after = pipeline.compile(function, fullgraph=True, options=STRICT)(x, y)
    torch.testing.assert_close((before, x, after), (old * 3, -(old + y), 1 - (old + y)))
    assert launched(record) == [False, True, False]


def test_a_kernel_writes_through_a_view(device):
    def function(x):
        out = x + 1
        add_rows[(2,)](x, x, out[1:3], 12, False)
        return out

    x = torch.randn(5, 12, device=device)
    expected = torch.cat([x[:1] + 1, x[:2] * 2, x[3:] + 1])
    torch.testing.assert_close(pipeline.export(function, (x,), options=STRICT)(x), expected)


def test_triton_op_trains_and_exports(device):
    def function(x):
        return halve(halve(x.exp())).sum()

    x = torch.randn(40, device=device, requires_grad=True)
    with recording() as record:
        pipeline.compile(function, fullgraph=True, options=STRICT)(x).backward()
    torch.testing.assert_close(x.grad, x.exp() / 4)
    assert sum(launched(record)) == 4 and record.calls == []
    program = pipeline.export(function, (x.detach(),), options=STRICT)
    torch.testing.assert_close(program(x.detach()), x.exp().sum() / 4)
    assert [k.name for k in program.kernels if "user" in k.name] == ["user_affine"]


def test_export_saves_kernels_for_every_size(device, tmp_path):
    size, example = Dim("n", max=5000), torch.randn(2, 96, device=device)
    program = pipeline.export(two_layers, tuple(example), None, [{0: size}] * 2, options=STRICT)
    program.save(tmp_path / "program")
    loaded = pipeline.load(tmp_path / "program")
    for n in (1, 96, 777):
        x, bias = torch.randn(2, n, device=device)
        torch.testing.assert_close(loaded(x, bias), two_layers_reference(x, bias))
    first = next(kernel for kernel in loaded.kernels if kernel.name == "user_affine")
    variant = first.variant(first.example_facts)
    # No parameter is left for None, for the step of 1 or for a constexpr.
    assert variant.signature == ("!tt.ptr<f32>", "i32", "f32", "!tt.ptr<f32>")
    assert first.ptx.count(".param .") == len(variant.signature) + 2
    pack = cuda._rearranged(struct.Struct("5q PqfP").pack, variant, len(first.types))
    assert pack(1, 2, 3, 4, 5, 64, 128, 96) == struct.pack(
        "5q PqfP", *range(1, 6), 64, 96, -0.3, 128
    )


def test_autotuning_leaves_one_run_in_the_results(device, tmp_path):
    example = torch.arange(300, dtype=torch.int32, device=device)
    program = pipeline.export(doubled_and_summed, (example,), None, [{0: Dim("n", max=9999)}])
    program.save(tmp_path / "program")
    compiled = pipeline.compile(doubled_and_summed, fullgraph=True, options=STRICT)
    for run in (program, program, pipeline.load(tmp_path / "program"), compiled):
        x = example.clone()
        assert run(x).item() == example.sum().item()
        assert torch.equal(x, example * 2)


@needs_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_autotuning_finds_and_saves_the_fast_config(tmp_path, mode):
    x = torch.ones(1 << 20, dtype=torch.int32, device="cuda")
    program = pipeline.export(doubled_and_summed, (x,), options={"mode": mode})
    for step in range(4):
        assert program(x).item() == x.numel() << step
    program.save(tmp_path / "program")
    loaded = pipeline.load(tmp_path / "program")
    (kernel,) = (kernel for kernel in loaded.kernels if "user" in kernel.name)
    assert all("tensor<1024x" in variant.ttir for variant in kernel.variants.values())
    assert loaded(x).item() == x.numel() << 4


@triton.jit
def product(a, b, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.trans(tl.load(b + at))))


def test_a_kernel_with_a_matrix_product_compiles(device):
    def function(a, b):
        out = torch.empty(64, 64, device=a.device)
        product[(1,)](a, b, out, 64)
        return out

    a, b = torch.randn(2, 64, 64, device=device, dtype=torch.float16)
    program = pipeline.export(function, (a, b), options=STRICT)
    (kernel,) = program.kernels
    assert "mma" in kernel.ptx
    if device == "cuda":
        torch.testing.assert_close(program(a, b), a.float() @ b.float().T, atol=1e-3, rtol=1e-3)
    else:
        with pytest.raises(pipeline.UnsupportedError, match=r"the interpreter lacks 'tt\."):
            program(a, b)


def test_a_heuristic_on_a_dynamic_size_becomes_a_condition(device):
    @triton.autotune([triton.Config({"BLOCK": 8})], key=[])
    @triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    @triton.jit
    def count(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, at + tl.num_programs(0), None if EVEN else at < n)

    def function(x):
        count[(triton.cdiv(x.shape[0], 8),)](x, x.shape[0])
        return x

    x = torch.zeros(16, dtype=torch.int32, device=device)
    program = pipeline.export(function, (x,), None, [{0: Dim.DYNAMIC}], options=STRICT)
    assert program(x.new_zeros(24)).tolist() == list(range(3, 27))
    with pytest.raises(ValueError, match=r"the program requires .* % 8"):
        program(x.new_zeros(20))
