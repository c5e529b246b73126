"""Users' `@triton.jit` kernels, as launches of compiled, exported and saved programs."""

import struct

import pytest
import torch
import triton
import triton.language as tl
from helpers import needs_gpu, recording
from torch.export import Dim
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

import pipeline
from pipeline.runtime import cuda
from pipeline.runtime.user_kernels import Pointer, surveys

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


def test_an_exported_kernel_takes_other_strides_unless_it_writes_to_what_may_be_a_copy(device):
    def scale(x, out):
        x, out = x.contiguous(), out.contiguous()
        affine[(1,)](x, 16, None, 2.0, out, x.stride(1), "none", tl.float32, BLOCK=16)

    x, out = torch.randn(4, 4, device=device), torch.zeros(4, 4, device=device)
    program = pipeline.export(scale, (x, out), options=STRICT)
    program(x.t(), out)
    torch.testing.assert_close(out, x.t() * 2)
    with pytest.raises(ValueError, match="'out' must have the strides"):
        program(x, out.t())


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
    torch.testing.assert_close(program(a, b), a.float() @ b.float().T, atol=1e-3, rtol=1e-3)


def test_the_interpreter_names_an_op_that_it_lacks():
    @triton.jit
    def count(x, out):
        at = tl.arange(0, 32)
        tl.store(out + at, tl.histogram(tl.load(x + at), 32))

    def function(x):
        out = torch.empty_like(x)
        count[(1,)](x, out)
        return out

    x = torch.zeros(32, dtype=torch.int32)
    with pytest.raises(pipeline.UnsupportedError, match=r"the interpreter lacks 'tt\.histogram'"):
        pipeline.export(function, (x,), options=STRICT | {"interpret": True})(x)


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


# Autotuning


@triton.jit
def double_in_wide_blocks(x, out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 16)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * 2, at < n)


def doubling_with(*blocks):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    kernel = triton.autotune(configs, key=["n"])(double_in_wide_blocks)

    def function(x):
        out, n = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
        return out + 1

    return function


def test_invalid_configs_are_passed_over(device, tmp_path):
    function, x = doubling_with(8, 32, 4, 64), torch.randn(100, device=device)
    program = pipeline.export(function, (x,), None, [{0: Dim("n", max=999)}], options=STRICT)
    program.save(tmp_path / "program")
    compiled = pipeline.compile(function, fullgraph=True, options=STRICT)
    for run in (compiled, program, pipeline.load(tmp_path / "program")):
        torch.testing.assert_close(run(x), x * 2 + 1)
    with pytest.raises(pipeline.UnsupportedError, match=r"(?s)cannot compile.*BLOCK >= 16"):
        pipeline.export(doubling_with(8, 4), (x,))(x)


def test_a_config_that_needs_too_much_shared_memory_is_passed_over():
    @triton.autotune([triton.Config({"K": 1024}), triton.Config({"K": 32})], key=[])
    @triton.jit
    def wide_product(a, out, K: tl.constexpr):
        rows, inner = tl.arange(0, 32), tl.arange(0, K)
        left = tl.load(a + rows[:, None] * K + inner[None, :])
        right = tl.load(a + inner[:, None] * 32 + rows[None, :])
        tl.store(out + rows[:, None] * 32 + rows[None, :], tl.dot(left, right))

    def function(a):
        out = torch.empty(32, 32)
        wide_product[(1,)](a, out)
        return out

    (kernel,) = pipeline.export(function, (torch.ones(32, 1024).half(),), target="sm_86").kernels
    assert kernel.variant(kernel.example_facts).config == 1


@triton.autotune([triton.Config({"FAST_AT": 1}), triton.Config({"FAST_AT": 3})], key=["n"])
@triton.jit
def report_config(x, out, n, FAST_AT: tl.constexpr):
    value = tl.load(x)
    for _ in range(tl.where(n % 4 == FAST_AT, 1, 20000)):
        value = tl.sin(value)
    tl.store(out, value)
    tl.store(out + 1, FAST_AT)


def test_each_value_of_the_autotuning_key_gets_its_own_config(device):
    def chosen_config(x):
        out = x.new_empty(2)
        report_config[(1,)](x, out, x.numel())
        return out[1]

    compiled = pipeline.compile(chosen_config, fullgraph=True, dynamic=True, options=STRICT)
    with recording() as record:
        for n in (1001, 1003, 1001) if device == "cuda" else (1001,):  # only a GPU times them
            assert compiled(torch.ones(n, device=device)).item() == n % 4
    assert [kernel.keyed for kernel in record.kernels if kernel.configs] == [(2,)]


# What a kernel writes


def test_a_write_that_depends_on_a_dynamic_size_is_kept(device):
    @triton.jit
    def mark_if_long(out, n, value=7):
        if n > 4:
            tl.store(out, value)

    @triton.jit
    def mark_from_third(out, n):
        if n > 4:
            tl.store(out + 2, 5)

    def function(x, step):
        out = x + 1
        mark_from_third[(1,)](out, x.numel())
        mark_if_long[(1,)](out, x.numel())
        return out + step

    compiled = pipeline.compile(function, fullgraph=True, dynamic=True, options=STRICT)
    for n, want in ((6, [7, 1, 5, 1, 1, 1]), (3, [1, 1, 1])):
        assert compiled(torch.zeros(n, device=device), 0).tolist() == want


@triton.jit
def pointer_games(a, b, c, d, index, n, MODE: tl.constexpr):
    if MODE == "for":
        for _ in range(n):
            tl.store(b + tl.load(index), tl.load(a))
            a, b, c = a + 1, c, b
    elif MODE == "while":
        while tl.load(a) > 0:
            a, d = a + 1, d + 1
        tl.atomic_add(d, 1)
    elif MODE == "if":
        if n > 4:
            chosen = b
            tl.debug_barrier()
        else:
            chosen = d
        tl.store(chosen, tl.load(a))
    elif MODE == "block":
        tl.store(tl.make_block_ptr(c, [n], [1], [0], [4], [0]), tl.load(a + tl.arange(0, 4)))
    else:
        whole_matrix(b, 16).atomic_add([0, 0], whole_matrix(a, 16).load([0, 0]))


@pytest.mark.parametrize(
    ("mode", "written"),
    [("for", "bc"), ("while", "d"), ("if", "bd"), ("block", "c"), ("descriptor", "b")],
)
def test_writes_are_followed_through_control_flow(mode, written):
    values = dict.fromkeys("abcd", Pointer(torch.float32))
    values |= {"index": Pointer(torch.int32), "n": 3, "MODE": mode}
    (survey,) = surveys(pointer_games, [values], "sm_90")
    assert survey.written == set(written)


def test_every_config_has_a_say_in_what_is_written(device):
    @triton.autotune([triton.Config({"VIA": False}), triton.Config({"VIA": True})], key=[])
    @triton.jit
    def copy(x, spare, out, VIA: tl.constexpr):
        if VIA:
            tl.store(spare, tl.load(x))
        tl.store(out, tl.load(x))

    def function(x):
        out = torch.empty_like(x)
        copy[(1,)](x, torch.empty_like(x), out)
        return out

    x = torch.ones(1, device=device)
    program = pipeline.export(function, (x,), options=STRICT)
    assert program(x).item() == 1 and [kernel.written for kernel in program.kernels] == [(1, 2)]


@triton.jit
def shift_pairs(evens, odds, pairs):
    if tl.program_id(0) >= pairs:
        return
    at = 2 * tl.program_id(0)
    tl.store(evens + at, tl.load(odds + at) + 1)
    tl.store(odds + at, tl.load(evens + at) + 1)


@pytest.mark.parametrize("way", ["static", "dynamic", "export"])
def test_a_pointer_reaches_all_of_the_tensor_that_it_views(device, way):
    def function(x):
        y, out = x + 1, torch.empty_like(x)
        shift_pairs[(9,)](y[0, :1], y[0, 1:], y.numel() // 2)
        for row in range(2):
            add_rows[(1,)](y[row], x[row], out[row], 4, False)
        add_rows[(2,)](x, x, x[0], 4, True)
        return y, out

    x = torch.arange(8.0, device=device).view(2, 4).clone()
    old, y = x.clone(), x + 3
    if way == "export":
        run = pipeline.export(function, (x.clone(),), options=STRICT)
    else:
        run = pipeline.compile(function, fullgraph=True, dynamic=way == "dynamic", options=STRICT)
    torch.testing.assert_close((run(x), x), ((y, y + old), -2 * old))


def test_export_keeps_a_kernel_in_a_branch(device):
    def doubled(x):
        out = torch.empty_like(x)
        double_in_wide_blocks[(1,)](x, out, 16, 16)
        return out

    x = torch.ones(16, device=device)
    program = pipeline.export(lambda x: torch.cond(x.sum() > 0, doubled, torch.neg, (x,)), (x,))
    torch.testing.assert_close((program(x), program(-x)), (x * 2, x))


# Kernels that Triton itself launches


@triton.jit
def whole_matrix(pointer, N: tl.constexpr):
    return tl.make_tensor_descriptor(pointer, [N, N], [N, 1], [N, N])


@triton.jit
def double_through_descriptors(x, out, N: tl.constexpr):
    whole_matrix(out, N).store([0, 0], whole_matrix(x, N).load([0, 0]) * 2)


@gluon.jit
def double_in_gluon(x, out, N: gl.constexpr):
    at = gl.arange(0, N * N, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + at, gl.load(x + at) * 2)


@triton.jit
def scale_by_half_float(x, out, N: tl.constexpr, factor: tl.float16 = 2.0):
    at = tl.arange(0, N * N)
    tl.store(out + at, tl.load(x + at) * factor)


@triton.jit
def double_given_descriptors(x, out, N: tl.constexpr):
    out.store([0, 0], x.load([0, 0]) * 2)


@pytest.fixture
def triton_launches(device, monkeypatch):
    """Gives Triton its scratch memory. With no GPU, a doubling stands in for each launch."""

    def double(kernel, x, out, *_, **__):
        x, out = (v.base if isinstance(v, TensorDescriptor) else v for v in (x, out))
        torch.mul(x, 2, out=out)

    if device == "cpu":
        monkeypatch.setattr(triton.JITFunction, "run", double)
    elif torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))


@pytest.mark.parametrize("way", ["compile", "export"])
@pytest.mark.parametrize(
    "kernel", [double_through_descriptors, double_in_gluon, scale_by_half_float]
)
def test_what_only_triton_can_launch_works_in_place(device, triton_launches, kernel, way, tmp_path):
    def function(x):
        out, y = torch.empty_like(x), x + 1
        kernel[(1,)](x, out, 16)
        kernel[(1,)](y, y, 16)
        return out + y

    x = torch.randn(16, 16, device=device)
    with recording() as record:
        if way == "compile":
            run = pipeline.compile(function, fullgraph=True, options=STRICT)
        else:
            run = pipeline.export(function, (x,), options=STRICT)
            with pytest.raises(
                pipeline.UnsupportedError, match=r"cannot save the call of .*triton"
            ):
                run.save(tmp_path / "program")
        version = x._version
        torch.testing.assert_close(run(x), x * 4 + 2)
    assert record.calls == ["higher_order.triton_kernel_wrapper_mutation"] * 2
    assert x._version == version


def test_descriptors_made_on_the_host(device, triton_launches, monkeypatch):
    monkeypatch.setattr(torch.utils._triton, "has_triton_tensor_descriptor_host_tma", lambda: True)

    def function(x):
        out = torch.empty_like(x)
        source = TensorDescriptor.from_tensor(x + 1, [16, 16])
        double_given_descriptors[(1,)](source, TensorDescriptor.from_tensor(out, [16, 16]), 16)
        return out + 1

    x = torch.randn(16, 16, device=device)
    compiled = pipeline.compile(function, fullgraph=True, options=STRICT)
    torch.testing.assert_close(compiled(x), x * 2 + 3)
