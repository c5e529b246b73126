"""What the passes make of whole programs: how many kernels, which masks, how wide the accesses."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import check, needs_gpu

import pipeline
from benchmarks.workloads import cross_entropy, layer_norm, rms_norm, softmax


def half(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def only_kernel(fn, *args, **settings):
    (kernel,) = pipeline.export(fn, args, options={"fallback": "error"}, **settings).kernels
    return kernel


def loads(ttir):
    """For each load: whether it has a mask, and the type of its result."""
    found = re.findall(r'"tt.load"\(([^)]*)\).*-> (\S+)', ttir)
    return [("," in operands, result) for operands, result in found]


def test_multiply_add_is_exact(device):
    x, y, z = (torch.randn(1024, device=device) for _ in range(3))
    assert check(lambda x, y, z: x + y * z, x, y, z, exact=True).launches == 1


def test_norms_and_softmax_are_one_kernel_each(device):
    x, weight = half(device, 4, 200 if device == "cuda" else 3, 7168), half(device, 7168)
    for fn, args in ((rms_norm, [weight]), (layer_norm, [weight, weight]), (softmax, [])):
        assert check(fn, x, *args).launches == 1


def test_siblings_prologue_and_epilogue_share_a_kernel(device):
    def fn(x, residual):
        total = x + residual
        return total, total.relu(), total.sum(-1).sqrt(), total.amax(-1)

    assert check(fn, *(torch.rand(9, 70, device=device) for _ in range(2))).launches == 1


def test_a_block_quantisation_nests_in_the_norm(device):
    def fn(x, weight):
        blocks = rms_norm(x, weight).unflatten(-1, (-1, 32))
        scale = blocks.abs().amax(-1, keepdim=True)
        return (blocks / scale).flatten(-2), scale

    assert (
        check(fn, torch.randn(5, 384, device=device), torch.randn(384, device=device)).launches == 1
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norm_s_backward_reduces_rows_and_columns_in_one_pass(device, dynamic):
    x, weight = (torch.randn(s, device=device, requires_grad=True) for s in ((4000, 72), 72))
    record = check(rms_norm, x, weight, backward=True, dynamic=dynamic)
    assert record.launches == 3  # forward, backward, and the sum of the weight's parts


def test_split_reductions_of_one_kernel_are_finished_by_one(device):
    x = torch.randn(9000, 72, device=device)
    assert check(lambda x: (x.amax(0), (x * x).mean(0).sqrt()), x).launches == 2


@pytest.mark.parametrize("schedule", range(8))
def test_every_schedule_gives_the_same_results(device, schedule):
    def fn(long, odd, bias, tall):
        return long.softmax(-1), long.argmax(-1), (odd + bias).relu(), odd.var(-1), tall.var(0)

    shapes = ((2, 150_001), (5, 2051), (2051,), (3000, 33))
    check(fn, *(torch.randn(s, device=device) for s in shapes), options={"schedule": schedule})


def test_rows_that_are_too_long_to_hold(device):
    x = half(device, 300 if device == "cuda" else 3, 40_003)
    x[0], x[1, :39_000] = float("-inf"), float("-inf")
    check(lambda x: (x.softmax(-1), x[2:].float().var(-1), x.argmax(-1)), x)


def test_no_mask_where_the_sizes_divide():
    kernel = only_kernel(torch.add, torch.ones(1 << 16), torch.ones(1 << 16))
    assert [masked for masked, _ in loads(kernel.ttir)] == [False, False]


def test_an_unmasked_interior_where_they_do_not():
    kernel = only_kernel(torch.neg, torch.ones((1 << 20) + 1))
    assert [masked for masked, _ in loads(kernel.ttir)] == [False, True]
    assert "ld.global.v4" in kernel.ptx


def test_each_segment_of_a_cat_computes_its_own_piece_alone(device):
    def fn(a, b):
        return torch.cat((a.exp(), b.sin()))

    (variant,) = check(fn, *(torch.randn(n, device=device) for n in (5000, 3001))).variants
    first, second, mixed = re.split(r"\} else \{", variant.ttir)
    assert "__nv_expf" in first and "__nv_sinf" not in first and loads(first)[0][0] is False
    assert "__nv_sinf" in second and "__nv_expf" not in second
    assert [masked for masked, _ in loads(mixed)] == [True, True]


@pytest.mark.parametrize("width", [3, 33, 1025, 2047])
def test_lanes_are_not_divided_by_a_run_time_size(device, width):
    x, bias = torch.randn(301, width, device=device), torch.randn(width, device=device)
    (variant,) = check(lambda x, b: x + b, x, bias, dynamic=True, exact=True).variants
    assert "tt.mulhiui" in variant.ttir
    assert not re.search(r"arith\.(div|rem)[su]i .*tensor", variant.ttir)


def test_a_load_through_one_index_is_one_scalar_load():
    def fn(x, table, slot):
        return x * table.gather(0, slot)

    kernel = only_kernel(fn, torch.ones(37), torch.ones(6), torch.tensor(2))
    assert {(False, "i64"), (False, "f32")} < set(loads(kernel.ttir))


def test_a_row_s_value_is_computed_once():
    kernel = only_kernel(rms_norm, half("cpu", 8, 4096), half("cpu", 4096))
    assert re.findall(r'__nv_rsqrtf".*-> (\S+)', kernel.ttir) == ["f32"]


def test_dead_lanes_are_not_counted(device):
    check(lambda x: (x.expand(37).sum(), x.expand(70_001).sum()), torch.ones(1, device=device))


def test_odd_rows_are_read_in_wide_accesses():
    logits, target = half("cpu", 300, 50257), torch.zeros(300, dtype=torch.int64)
    assert "ld.global.v4" in pipeline.export(cross_entropy, (logits, target)).kernels[0].ptx


def test_a_masked_kernel_that_runs_backwards_keeps_its_wide_accesses():
    program = pipeline.export(lambda x: (x.amax(1), x.sum(0)), (half("cpu", 300, 40008),))
    assert "backwards = true" in program.ir(after="fuse")
    assert not any("ld.global.b16" in kernel.ptx for kernel in program.kernels)


@pytest.mark.parametrize("rows, width", [(1 << 14, "i32"), (1 << 15 | 1, "i64")])
def test_offsets_are_32_bits_wide_only_where_they_fit(rows, width):
    kernel = only_kernel(torch.add, torch.ones(rows, 1), torch.ones(1 << 16))
    stored = re.findall(r'"tt.addptr".*x(i\d+)>\) ->', kernel.ttir)[-1]
    assert stored == width


def test_grids_stay_within_cuda_s_limits():
    args = torch.ones(70_000, 1, 1), torch.ones(70_000, 1), torch.ones(4096)
    kernel = only_kernel(lambda a, b, c: a[:3] + b + c, *args)
    grid = re.search(r'kern.grid = "([^"]*)"', kernel.ttir)[1]
    assert all(int(size) <= 65535 for size in grid.split(",")[1:])


def test_many_tensors_take_few_launches(device):
    def fn(*tensors):
        torch._foreach_add_(tensors[::2], tensors[1::2])

    tensors = [torch.randn(size, device=device) for size in (300, 7) for _ in range(24)]
    assert check(fn, *tensors, exact=True).launches == 2


def test_repeated_layers_share_a_kernel(device):
    def fn(x, weight):
        for _ in range(4):
            x = F.silu(x @ weight)
        return x

    record = check(fn, torch.randn(8, 16, device=device), torch.randn(16, 16, device=device) / 4)
    assert (record.launches, len(record.kernels)) == (4, 1)


def test_a_large_result_takes_the_memory_of_a_dead_product(device):
    a, b = (torch.randint(3, s, device=device).float() for s in ((4096, 2), (2, 2048)))
    for fn, allocations in (
        (lambda a, b: (a @ b).relu() + 1, 0),
        (lambda a, b: (a @ b).flip(0), 1),
    ):
        (graph,) = check(fn, a, b, exact=True, options={"products": "library"}).graphs
        assert len(graph.plan.named("host.alloc")) == allocations


def test_a_long_chain_compiles(device):
    def fn(x):
        for step in range(400):
            x = x * 3 + step
        return x

    assert check(fn, torch.arange(9, device=device), exact=True).launches == 1


@needs_gpu
def test_more_elements_than_32_bits_can_count():
    x = torch.randint(-3, 4, (2**31 + 1001,), dtype=torch.int8, device="cuda")
    compile = pipeline.compile(fullgraph=True, options={"fallback": "error"})
    assert torch.equal(compile(lambda x: x * 2 + 1)(x), x * 2 + 1)
    assert compile(lambda x: x.sum())(x) == sum(piece.sum() for piece in x.split(1 << 27))


def test_flops_count_shared_work_and_a_row_s_work_once():
    def fn(x):
        return x.exp() * x.exp().sum(1, keepdim=True).sin()

    assert only_kernel(fn, torch.ones(64, 100)).flops == 3 * 6400 + 64
