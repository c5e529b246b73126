"""Layer, RMS, group and batch normalisation."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, check

import pipeline

aten = torch.ops.aten
DTYPES = [torch.float32, torch.bfloat16]


def tensors(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_layer_and_rms_norm(device, dtype, dynamic):
    def fn(x, y, z, weight, bias, gain):
        plain = F.layer_norm(y, y.shape[1:])
        return F.layer_norm(x, (40,), weight, bias), plain, F.rms_norm(z, (40,), gain)

    args = tensors(device, dtype, (3, 5, 40), (3, 5, 7), (9, 40), 40, 40, 40)
    check(fn, *args, backward=True, dynamic=dynamic)


@pytest.mark.parametrize("dtype", DTYPES)
def test_group_norm(device, dtype):
    def fn(x, y, weight, bias):
        return F.group_norm(x, 3, weight, bias), F.group_norm(y, 2)

    check(fn, *tensors(device, dtype, (2, 12, 5, 3), (3, 20), 12, 12), backward=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_batch_norm(device, dtype, training):
    def fn(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, training, momentum=0.3)

    x = torch.randn(4, 5, 3, 6, device=device).to(dtype).permute(0, 3, 1, 2).requires_grad_()
    statistics = torch.randn(6, device=device), torch.rand(6, device=device) + 0.5
    check(fn, x, *tensors(device, torch.float32, 6, 6), *statistics, backward=True)


@pytest.mark.parametrize("strides", [(24, 1, 1, 6), (36, 1, 1, 6), (1, 1, 1, 6)])
def test_batch_norm_with_any_stride_where_the_size_is_1(device, strides):
    """On the CPU, eager's gradient is right only for a contiguous copy of these."""

    def fn(x):
        return F.batch_norm(x, None, None, training=True)

    x = torch.randn(36, device=device).as_strided((1, 6, 1, 6), strides).requires_grad_()
    tangent = torch.randn(x.shape, device=device)
    compiled = pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})
    got, want = (torch.autograd.grad(y, x, tangent)[0] for y in (compiled(x), fn(x.contiguous())))
    assert_equal(got, want)


def test_norms_without_running_statistics(device):
    def fn(x, y):
        return F.batch_norm(x, None, None, training=True), F.instance_norm(y)

    check(fn, *tensors(device, torch.float32, (20, 3), (2, 3, 17)), backward=True)


def test_batch_norm_that_declares_its_update(device):
    def fn(x, weight, bias, mean, variance):
        # Eager has the frozen form on the CPU alone.
        frozen = x.is_cpu and aten._batch_norm_no_update(x, weight, bias, mean, variance, 0.1, 1e-5)
        updated = aten._batch_norm_with_update(x, weight, bias, mean, variance, 0.1, 1e-5)
        return frozen and frozen[0], updated[0]

    check(
        fn, torch.randn(4, 3, 10, device=device), *(torch.rand(3, device=device) for _ in range(4))
    )


def test_backward_ops_that_only_cuda_traces(device):
    """Eager lacks them on a CPU, so they are compared with autograd."""

    def fn(grad, x, weight, row_rstd, mean, rstd):
        space = x.new_empty(0, dtype=torch.uint8)
        rms = aten._fused_rms_norm_backward(grad, x, [12], row_rstd, weight, [True, True])
        batch = aten.cudnn_batch_norm_backward(x, grad, weight, None, None, mean, rstd, 0.0, space)
        return *rms, *batch[:2]

    grad, x, weight = tensors(device, torch.float32, (10, 12), (10, 12), 12)
    results = F.rms_norm(x, (12,), weight, 0.0), (x - x.mean(0)) / x.std(0, correction=0) * weight
    expected = [each for y in results for each in torch.autograd.grad(y, (x, weight), grad)]
    with torch.no_grad():
        saved = x.square().mean(1, True).rsqrt(), x.mean(0), x.var(0, correction=0).rsqrt()
        compiled = pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})
        for got, want in zip(compiled(grad, x, weight, *saved), expected, strict=True):
            assert_equal(got, want)
