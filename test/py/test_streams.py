"""Launches among other streams, other threads and kernels that are not ours, on a GPU."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from helpers import needs_gpu
from torch.testing import assert_close
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import pipeline
from pipeline.runtime import cuda

in_both_modes = pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
CYCLES = 20_000_000  # about 10 ms, in which the host gets far ahead


def compiled(function, mode):
    # Threads would restore the settings of `fullgraph` out of order.
    return pipeline.compile(function, options={"mode": mode, "fallback": "error"})


@needs_gpu
@in_both_modes
def test_the_backward_runs_on_the_stream_of_its_forward(mode):
    """A launch on any other stream would read a gradient that is not yet written."""

    def delayed(gradient):
        late = torch.zeros_like(gradient)
        torch.cuda._sleep(CYCLES)
        return late.add_(gradient)

    fast, side = compiled(lambda x: x.sin() * 2, mode), torch.cuda.Stream()
    for step in range(1, 6):
        with torch.cuda.stream(side):
            x = torch.randn(1 << 19, device="cuda", requires_grad=True)
            y = fast(x)
            y.register_hook(delayed)
            loss = (y * step).sum()
        torch.cuda.current_stream().wait_stream(side)
        loss.backward()
        assert_close(x.grad, x.detach().cos() * 2 * step, atol=1e-4, rtol=1e-4)
        torch.cuda.synchronize()


@needs_gpu
@in_both_modes
def test_a_write_through_data_on_another_stream_waits_for_the_copy(mode):
    fast, side = compiled(lambda x: (x + 1).sin(), mode), torch.cuda.Stream()
    for _ in range(5):
        x = torch.randn(1 << 19, device="cuda", requires_grad=True)
        slope, y = (x.detach() + 1).cos(), fast(x)
        torch.cuda.synchronize()
        torch.cuda._sleep(CYCLES)
        with torch.cuda.stream(side):
            x.data.zero_()
        y.sum().backward()
        torch.cuda.synchronize()
        assert_close(x.grad, slope, atol=1e-4, rtol=1e-4)


@needs_gpu
@in_both_modes
def test_a_thread_with_no_current_context(mode):
    x = torch.randn(1000, device="cuda")
    program = pipeline.export(lambda x: x * 2 + 1, (x,), options={"mode": mode})
    program(x)  # loads the kernel, and leaves a block for the thread to allocate

    def work():
        outputs = [program(x)]
        if mode == "default":  # whose launches are ours; a replay is PyTorch's
            assert cuda.driver().cuCtxSetCurrent(ctypes.c_void_p()) == 0
        return outputs + [program(x) for _ in range(2)]

    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(work).result()
    torch.cuda.synchronize()
    assert_close(outputs, [x * 2 + 1] * 3)


def test_a_kernel_waits_for_the_one_before_it_ahead_of_any_access():
    """The assembler may move a load that is marked `.nc` above the wait, so none is."""
    x = torch.randn(64, 100)
    for kernel in pipeline.export(lambda x: (x.softmax(0), x.sum(1)), (x,), target="sm_90").kernels:
        before, after = kernel.ptx.split("griddepcontrol.wait;")
        assert not re.search(r"\b(ld|st|atom|red)\.|launch_dependents", before)
        assert "ld.global" in after and "ld.global.nc" not in after


@triton.jit
def trigger_then_store(x, value, N: tl.constexpr):
    gdc_launch_dependents()
    spent = value
    for _ in range(200_000):
        spent = tl.sin(spent)
    tl.store(x + tl.arange(0, N), tl.where(spent < 2, value, 0))


@triton.jit
def wait_then_copy(x, out, N: tl.constexpr):
    gdc_wait()
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)))


@needs_gpu
def test_an_early_launch_between_kernels_that_are_not_ours():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    x, out = torch.zeros(1024, device="cuda"), torch.zeros(20, 1024, device="cuda")
    program = pipeline.export(lambda x: x * 2, (x,))
    for step, row in enumerate(out, 1):
        trigger_then_store[(1,)](x, float(step), 1024)
        wait_then_copy[(1,)](program(x), row, 1024, launch_pdl=True)
    assert [row.unique().tolist() for row in out] == [[2 * step] for step in range(1, 21)]
