"""Results have eager's strides, where PyTorch's tracing alone would give them others."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check
from random_programs import tensor

import pipeline

static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True])

# Each has a dimension of size 1 whose stride decides whether it passes for channels-last.
AMBIGUOUS = [
    ([1, 2, 6, 2], [2, 1, 4, 2]),
    ([3, 3, 1, 3], [9, 1, 3, 3]),
    ([3, 3, 3, 1], [9, 1, 3, 27]),
    ([3, 3, 1, 1], [3, 1, 3, 3]),
    ([1, 2, 3, 1], [0, 2, 4, 2]),
]


@static_and_dynamic
@pytest.mark.parametrize(("shape", "strides"), AMBIGUOUS)
def test_a_guessed_memory_format_is_eagers(device, dynamic, shape, strides):
    def fn(x):
        made = x.flip([0, 1]), x + 1, x.abs(), x.int(), x.view(x.shape), x.masked_fill(x > 0, 1)
        return [F.pad(y, [0, 1, 1, 0, 0, 1]) for y in (*made, torch.zeros_like(x), x.roll(1, 0))]

    check(fn, tensor(shape, strides, 0, torch.bfloat16, device=device), dynamic=dynamic, exact=True)


def test_dimensions_of_size_1_cost_no_recompilation(device):
    def fn(x):
        return (x.view(1, -1, 2, 4) + 1).transpose(1, 2).relu()

    compiled = pipeline.compile(fn, dynamic=True, fullgraph=True, options={"fallback": "error"})
    compiled(torch.randn(1, 5, 8, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 3, 4, 8, 40):
            x = torch.randn(1, length, 8, device=device)
            assert torch.equal(compiled(x), fn(x))


def test_ops_that_allocate_in_their_own_way(device):
    def fn(x):
        normed = F.batch_norm(x, None, None, training=True)
        return 2**x, F.logsigmoid(x), F.pixel_unshuffle(x, 2), normed

    check(fn, torch.randn(2, 6, 8, 4, device=device).movedim(-1, 1))
    check(fn, torch.randn(2, 4, 6, 8, device=device).mT)


def test_a_decomposed_op(device):
    def fn(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    grid = torch.rand(2, 6, 2, 5, device=device).permute(0, 3, 1, 2)
    check(fn, torch.randn(2, 3, 4, 4, device=device), grid)


@static_and_dynamic
def test_an_expanded_operand_has_no_say(device, dynamic):
    x = torch.randn(4, 3, 1, device=device).half().expand(4, 3, 5)
    y = torch.randn(4, 5, 3, device=device).half().transpose(1, 2)
    check(lambda x, y: (x - y, x < y, x * y.float()), x, y, dynamic=dynamic, exact=True)


@pytest.mark.parametrize(("shape", "strides"), [*AMBIGUOUS[:3], ([2, 1, 4, 5], [20, 1, 5, 1])])
def test_the_format_guessed_after_an_op_with_a_layout_of_its_own(device, shape, strides):
    def fn(x):
        at = torch.arange(x.shape[1], device=device)
        made = [F.interpolate(x, scale_factor=(1, 2), mode=m) for m in ("bilinear", "bicubic")]
        made += torch.stack([x, x], 2), x.index_add(1, at, x), x.index_fill(1, at[:1], 2)
        return [F.pad(y, [0, 1, 1, 0, 0, 1]) for y in (*made, torch.ldexp(x, x.sign()))]

    check(fn, tensor(shape, strides, 0, torch.float32, device=device))


@static_and_dynamic
def test_transforms_and_one_hot_of_a_permuted_input(device, dynamic):
    def fn(x):
        complex_ones = torch.fft.fftn(x), torch.fft.ifftn(x, dim=(1, 2)), torch.fft.ihfft2(x)
        return *complex_ones, F.one_hot((x > 0).long(), 2), torch.ldexp(x[:1, :1], x.sign())

    x = torch.randn(2, 3, 4, 5, device=device).permute(2, 0, 3, 1)
    check(fn, x, dynamic=dynamic, fallback="allow")
