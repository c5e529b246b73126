"""Tiny programs written from public reports of wrong results, bad accesses and compile crashes.

Each case takes a device string and returns (fn, args). Eager PyTorch on the same device is the
reference. For the runner:

* Seed and call the case once for eager and once for the compiler. Do not clone the args: a clone
  loses storage offsets, gaps between rows and dynamic-size marks.
* Compare the outputs (NaN equals NaN), their dtypes and strides, the args after the call, and
  which outputs share storage with an arg.
* Kind "dynamic": the args carry dynamic-size marks; dynamic=True works too.
* Kind "backward": some args require grad; back-propagate from the outputs and compare gradients.
* A few "alias" cases hold about a million elements, as a GPU race needs many blocks to show.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

INF = float("inf")
NAN = float("nan")


class Case(NamedTuple):
    name: str
    source: str
    kind: str
    make: Callable


CASES: list[Case] = []


def case(source, kind, cases=CASES):
    def register(make):
        cases.append(Case(make.__name__, source, kind, make))
        return make

    return register


def _dynamic(tensor):
    for dim in range(tensor.dim()):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


# Indirect indexing


@case("pytorch/torchdynamo#1515", "indirect")
def tree_walk_from_constant_root(device):
    """The first lookup uses one constant index for all lanes, later ones vary; all must load."""

    def fn(samples, thresholds):
        node = torch.full_like(samples, 1, dtype=torch.int64)
        for _ in range(3):
            node = 2 * node + (samples > thresholds[node])
        return node

    thresholds = torch.tensor([9.0, 0.0, -0.7, 0.7, -1.2, -0.3, 0.3, 1.2], device=device)
    return fn, (torch.randn(45, device=device), thresholds)


@case("pytorch/pytorch#88347", "indirect")
def load_through_scalar_index(device):
    """A load through a 0-d index, given or computed from constants, is one value for all lanes."""

    def fn(x, table, slot):
        fixed = torch.full((), 9, dtype=torch.int64, device=x.device) // 2
        return x * table.gather(0, slot) + table.gather(0, fixed)

    slot = torch.tensor(2, device=device)
    return fn, (torch.randn(37, device=device), torch.randn(6, device=device), slot)


@case("pytorch/torchdynamo#1654", "indirect")
def reduction_result_as_index(device):
    """A one-element index made by a reduction picks a value that is then spread over the row."""

    def fn(scores, weights):
        live = scores > 0
        chosen = scores.take_along_dim(live.sum(-1, keepdim=True) // 2, dim=-1)
        return weights - chosen, live

    return fn, (torch.randn(1, 90, device=device), torch.randn(1, 90, device=device))


@case("pytorch/pytorch#97365", "indirect")
def negative_index_at_run_time(device):
    """Indices that turn negative inside the graph count from the end, down to -size."""

    def fn(ring, head, age):
        return ring[head - age]

    head = torch.tensor([0, 1, 4, 10, 0], device=device)
    age = torch.tensor([1, 3, 4, 2, 11], device=device)
    return fn, (torch.randn(11, 3, device=device), head, age)


@case("pytorch/pytorch#102602", "indirect")
def negative_index_known_at_compile_time(device):
    """A constant negative index list wraps even when it is folded into the address."""

    def fn(x):
        return x[[-2]] + 1, x[..., [-1]] * 2

    return fn, (torch.randn(6, 5, 20, device=device),)


@case("pytorch/pytorch#100816", "indirect")
def computed_indices_need_their_axis_mask(device):
    """Indices computed from positions are out of range in tail lanes, which must not be read."""

    def fn(image):
        rows = (torch.arange(21, device=image.device) * 0.5).long()
        cols = (torch.arange(27, device=image.device) * 0.25).long()
        return image[:, rows[:, None], cols]

    return fn, (torch.randn(3, 11, 7, device=device),)


# Masks and padding


@case("pytorch/pytorch#189895", "mask")
def pad_after_long_reduction(device):
    """Padding the single result of a long, split reduction leaves the fill value beside it."""

    def fn(x):
        return F.pad((x > 0).sum(1), (2, 1), value=-1)

    return fn, (torch.randn(1, 40000, device=device),)


@case("pytorch/pytorch#195465", "mask")
def negative_pad_feeding_matmul(device):
    """Negative padding crops, also when a matrix product consumes the result."""

    def fn(x, w):
        return F.pad(x + 1, (0, -3, 0, 0)) @ w

    x = torch.randint(-3, 4, (10, 19), device=device).float()
    return fn, (x, torch.randint(-3, 4, (16, 6), device=device).float())


@case("tinygrad/tinygrad#5002", "mask")
def pad_of_quotient_then_flatten(device):
    """Padding applies to the quotient: the border is 0, not the NaN of a masked 0 / 0."""

    def fn(top, bottom):
        return F.pad(top / bottom, (2, 1)).flatten() + 0.5

    return fn, (torch.randn(4, 5, device=device), torch.rand(4, 1, device=device) + 1)


@case("tinygrad/tinygrad#2194", "mask")
def slice_lying_wholly_in_padding(device):
    """A slice that touches only padding gives the non-zero fill value."""

    def fn(x):
        framed = F.pad(x, (1, 1), value=9.0)
        return framed[-1] + 1, framed[:1] * 2

    return fn, (torch.randn(4, device=device),)


@case("pytorch/pytorch#178871", "mask")
def atomic_add_to_one_cell_keeps_mask(device):
    """Exactly 23 terms reach the single cell; tail lanes must not add the broadcast offset."""

    def fn(votes, offset, bucket):
        return votes.new_zeros(1).scatter_add(0, bucket, votes + offset)

    votes = torch.arange(23.0, device=device)
    bucket = torch.zeros(23, dtype=torch.int64, device=device)
    return fn, (votes, torch.tensor([100.0], device=device), bucket)


@case("NVIDIA/Fuser#1221", "mask")
def reduce_axis_cropped_to_one(device):
    """An axis that negative padding shrank to size 1 can still be reduced."""

    def fn(x):
        return F.pad(x.unflatten(1, (5, 3)), (-2, 0)).sum(-1)

    return fn, (torch.randn(4, 15, device=device),)


# NaN, infinities and ties


@case("pytorch/pytorch#118358", "nan")
def arg_reductions_pick_first_nan(device):
    """argmax and argmin both give the position of the first NaN."""

    def fn(x):
        return x.argmax(1), x.argmin(1)

    x = torch.randn(4, 70, device=device)
    x[0, 0] = x[1, 69] = x[2, 33] = x[2, 50] = NAN
    x[2, 5] = INF
    return fn, (x,)


@case("pytorch/pytorch#100573", "nan")
def arg_reductions_pick_first_tie(device):
    """Among equal extremes the lowest position wins, also in a row that is all -inf."""

    def fn(x):
        return x.argmin(1), x.argmax(1)

    x = torch.randint(0, 3, (5, 301), device=device).float()
    x[:, :7] = 1.0
    x[4] = -INF
    return fn, (x,)


@case("pytorch/pytorch#100775", "nan")
def softmax_after_huge_scale(device):
    """The result is one-hot: the row maximum must cancel exactly, with no fused multiply-add."""

    def fn(logits, gain):
        return torch.softmax(logits * gain, 1)

    return fn, (torch.randn(6, 21, device=device), torch.tensor([3.3e13], device=device))


@case("pytorch/pytorch#187580", "nan")
def float_times_zero_is_not_zero(device):
    """Multiplying by a literal 0 keeps NaN and turns the infinities into NaN."""

    def fn(x, y):
        return y + x * 0

    return fn, (torch.tensor([INF, 5.0, NAN, -INF], device=device), torch.randn(4, device=device))


# Integers and booleans


@case("triton-lang/triton#619", "integer")
def floor_division_with_mixed_signs(device):
    """// and % round toward -inf; trunc division and fmod round toward zero."""

    def fn(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)

    a = torch.arange(-9, 10, device=device)[:, None]
    return fn, (a, torch.tensor([-4, -3, -1, 3, 4], device=device))


@case("triton-lang/triton#7749", "integer")
def division_of_negative_ramp(device):
    """Quotients and remainders of a ramp that starts below zero are right in every lane."""

    def fn(x):
        ramp = torch.arange(x.shape[0], dtype=torch.int32, device=x.device) - 1024
        return x + ramp.div(16, rounding_mode="trunc"), x + ramp // 16, x + ramp % 16

    return fn, (torch.randint(0, 5, (2048,), dtype=torch.int32, device=device),)


@case("pytorch/pytorch#175966", "integer")
def int64_positions_are_not_narrowed(device):
    """An int64 arange times a large constant needs 64 bits, though the positions fit in 32."""

    def fn(start):
        return start + torch.arange(start.shape[0], device=start.device) * 700_000_000

    return fn, (torch.randint(0, 100, (14,), device=device),)


@case("pytorch/pytorch#143566", "integer")
def shift_by_full_width_or_more(device):
    """Shifting by the bit width or more gives 0, or -1 for a negative value shifted right."""

    def fn(value, count):
        return value << count, value >> count

    value = torch.tensor([[77], [-77]], device=device)
    return fn, (value, torch.tensor([0, 5, 63, 64, 65, 130], device=device))


@case("triton-lang/triton#10919", "integer")
def bool_addition_saturates(device):
    """True + True is True, not the 0 of a one-bit wrap nor the 2 of a widened add."""

    def fn(x):
        return ((x > 1) + (x > 3)).long()

    return fn, (torch.arange(6, device=device),)


@case("pytorch/pytorch#174069", "integer")
def position_of_first_true(device):
    """max and min over booleans order False below True and give the first such position."""

    def fn(flags):
        return flags.max(0).indices, (~flags).min(0).indices

    onset = torch.arange(40, device=device) % 11 + 1
    return fn, (torch.arange(12, device=device)[:, None] >= onset,)


# Type promotion and 0-d tensors


@case("pytorch/pytorch#101684", "promotion")
def float64_literals_keep_their_range(device):
    """Python floats beyond float32's range stay exact when they meet a float64 tensor."""

    def fn(x):
        return x * 3e120, (x * 1e-90).log()

    return fn, (torch.rand(9, dtype=torch.float64, device=device) + 1,)


@case("pytorch/torchdynamo#594", "promotion")
def clamp_promotes_integers(device):
    """Clamping integers by a fractional bound gives floats that keep the fraction."""

    def fn(counts):
        return counts.clamp(min=1.5), counts.clamp(max=2.25)

    return fn, (torch.arange(-1, 6, device=device),)


# Rounding


@case("pytorch/pytorch#176565", "rounding")
def narrowing_round_trip_rounds(device):
    """A cast down and back up really rounds, so the leftover is not zero."""

    def fn(x):
        return x - x.bfloat16().float(), x - x.half().float()

    return fn, (torch.randn(50, device=device) * 300,)


@case("pytorch/pytorch#182131", "rounding")
def operands_round_at_explicit_casts(device):
    """Each operand is rounded to float16 before the add, so close values cancel to exactly 0."""

    def fn(a, b):
        return a.half() + b.half()

    base = torch.arange(1100.0, 1120.0, device=device)
    return fn, (base + 0.375, 0.25 - base)


@case("pytorch/pytorch#197895", "rounding")
def float_floor_division_just_below_integer(device):
    """Float // floors the exact quotient, even where the rounded quotient reaches an integer."""

    def fn(length, step):
        return length // step

    return fn, (
        torch.arange(1.0, 25.0, device=device)[:, None],
        torch.tensor([0.05, 0.4, 0.8], device=device),
    )


@case("pytorch/pytorch#51102", "rounding")
def variance_under_large_mean(device):
    """Rows far from zero still normalise to unit variance; E[x^2] - E[x]^2 would cancel."""

    def fn(x):
        spread = F.layer_norm(x, x.shape[1:]).square().mean(1)
        return (spread * 20).round()  # Coarse, so that every stable algorithm agrees.

    return fn, (torch.randn(6, 50, device=device) + 9000,)


# Empty and 0-d shapes


@case("pytorch/pytorch#130615", "empty")
def cat_with_empty_view(device):
    """An empty piece contributes nothing and its null pointer is never read."""

    def fn(history, fresh):
        return torch.cat((history[1], fresh)).relu()

    return fn, (torch.randn(2, 0, 24, device=device), torch.randn(9, 24, device=device))


@case("pytorch/pytorch#185535", "empty")
def cat_skips_one_dim_empty(device):
    """A 1-d empty tensor is skipped by cat whatever the rank and axis of the other pieces."""

    def fn(placeholder, block, no_rows):
        return torch.cat((placeholder, block), -2) * 2, torch.cat((placeholder, no_rows), -2)

    block = torch.randn(2, 3, 5, device=device)
    return fn, (torch.empty(0, device=device), block, torch.empty(2, 0, 5, device=device))


# Views, aliasing and mutation


@case("pytorch/pytorch#197829", "alias")
def shift_in_place_through_clone(device):
    """The clone keeps the old values, so the overlapping copy does not read its own writes."""

    def fn(line):
        kept = line[:-700].clone()
        line[700:].copy_(kept)
        return line[:5] + 1

    return fn, (torch.randn(1_500_000, device=device),)


@case("pytorch/pytorch#198280", "alias")
def transpose_written_over_its_source(device):
    """Every element is read before the transposed result overwrites the input."""

    def fn(tiles):
        flipped = tiles.permute(0, 2, 1).neg()
        tiles.copy_(flipped)
        return tiles

    return fn, (torch.randn(30000, 7, 7, device=device),)


@case("pytorch/pytorch#198270", "alias")
def scatter_then_mirror_in_place(device):
    """After an indexed write, an in-place update reads only old values at mirrored positions."""

    def fn(grid, rows, patch):
        grid[rows] = patch
        grid -= torch.flip(grid, (0,))
        return grid

    rows = torch.tensor([1, 400, 998], device=device)
    return fn, (torch.randn(1000, 1100, device=device), rows, torch.randn(3, 1100, device=device))


@case("pytorch/pytorch#93562", "alias")
def view_of_input_with_storage_offset(device):
    """A view taken in the graph adds its offset to the one the input already has."""

    def fn(window):
        column = window[:, 3]
        return column, column.cos()

    return fn, (torch.randn(12, 6, device=device)[5:9],)


@case("pytorch/pytorch#127474", "alias")
def as_strided_over_repeated_value(device):
    """as_strided addresses the full layout of a repeat, which may not stay a broadcast."""

    def fn(seed):
        sheet = seed.repeat(4, 5)
        return sheet.as_strided((3, 3), (5, 2), 1) - 1

    return fn, (torch.randn(1, 1, device=device),)


@case("pytorch/pytorch#141891", "alias")
def inputs_not_aligned_to_16_bytes(device):
    """Contiguous inputs that start at odd element offsets load and store without a fault."""

    def fn(source, target):
        target.add_(source)
        return source * 3

    source = torch.randn(8195, device=device)[3:]
    return fn, (source, torch.randn(8193, device=device)[1:])


# Output strides


@case("pytorch/pytorch#183770", "strides")
def reflect_pad_keeps_eager_layout(device):
    """Reflection padding of a channels-last image has the strides eager gives on this device."""

    def fn(image):
        return F.pad(image, (1, 1, 3, 0), mode="reflect")

    return fn, (torch.randn(3, 6, 7, 4, device=device).permute(0, 3, 1, 2),)


# Dynamic shapes


@case("pytorch/pytorch#172693", "dynamic")
def reshape_of_gapped_input(device):
    """Reshaping an input with gaps between batches uses its real symbolic strides."""

    def fn(x):
        return x.reshape(x.shape[0], 3, -1) * 2

    return fn, (_dynamic(torch.randn(4, 20, 7, device=device)[:, :12]),)


@case("pytorch/pytorch#190966", "dynamic")
def flip_of_repeated_flat_transpose(device):
    """Simplifying a reversed div/mod index over symbolic sizes must not make it negative."""

    def fn(x):
        flat = (x.t() + 1).flatten()
        return flat.repeat_interleave(2).flip(0)

    return fn, (_dynamic(torch.randn(5, 5, device=device)),)


# Scans


@case("pytorch/pytorch#180221", "scan")
def long_cumsum_with_broadcast_producer(device):
    """A long scan compiles when its fused producer reads an operand constant along the scan."""

    def fn(steps, rate):
        return (steps - rate).cumsum(0)

    steps = torch.randint(0, 9, (9001, 48), device=device).float()
    return fn, (steps, torch.randint(0, 9, (48,), device=device).float())


@case("pytorch/pytorch#132107", "scan")
def cumsum_of_infinities(device):
    """A running sum of +inf stays +inf; no step may subtract a prefix or multiply by 0."""

    def fn(short, long):
        return short.cumsum(0), long.cumsum(0)

    return fn, tuple(
        torch.full((n,), INF, dtype=torch.float64, device=device) for n in (100, 20000)
    )


@case("pytorch/pytorch#189518", "scan")
def cumsum_of_constant_keeps_dtype(device):
    """Folding a scan of a constant keeps the dtype that the call asked for."""

    def fn(x):
        present = torch.full(x.shape, True, device=x.device)
        return torch.cumsum(present, 0, dtype=torch.float16)

    return fn, (torch.randn(9, 3, device=device),)


# Scatters


@case("pytorch/pytorch#183986", "scatter")
def accumulate_into_expanded_base(device):
    """An out-of-place accumulate on an expanded base gives independent rows and sums repeats."""

    def fn(prior, rows, extra):
        return (prior + 1).expand(5, 6).index_put((rows,), extra, accumulate=True)

    rows = torch.tensor([4, 2, 4, 4], device=device)
    return fn, (torch.randn(1, 6, device=device), rows, torch.randn(4, 6, device=device))


# Backward passes


@case("pytorch/pytorch#180164", "backward")
def gradient_of_partly_replaced_rows(device):
    """The base's gradient is zero only in the replaced rows, though a broadcast comes in."""

    def fn(base, insert):
        return base.slice_scatter(insert, 0, 2, 5).sum(0)

    base = torch.randn(9, 7, device=device, requires_grad=True)
    return fn, (base, torch.randn(3, 7, device=device, requires_grad=True))


@case("pytorch/pytorch#182765", "backward")
def gradient_of_replaced_diagonal(device):
    """The matrix's gradient is zero only on the replaced diagonal."""

    def fn(matrix, band):
        return matrix.diagonal_scatter(band, 1).sum()

    matrix = torch.randn(5, 7, device=device, requires_grad=True)
    return fn, (matrix, torch.randn(5, device=device, requires_grad=True))
