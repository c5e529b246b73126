"""Tiny programs written from public reports about generated products, convolutions and attention.

The format and the runner's rules are those of `reports.py`, with these additions:

* Products run at PyTorch's default precision, which is not tf32.
* A kind may be several words. With "cuda" among them, eager runs the case only on a GPU.
* Kind "frozen": the function closes over modules whose weights need no gradient. It is called
  twice, since it may update a weight.
"""

from functools import partial

import reports
import torch
import torch.nn.functional as F
from reports import INF, NAN, Case, _dynamic
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

CASES: list[Case] = []
case = partial(reports.case, cases=CASES)


def _normal(device, *shapes, grad=False):
    return tuple(torch.randn(shape, device=device, requires_grad=grad) for shape in shapes)


def _whole(device, *shapes, bound=4):
    """Small whole numbers, whose products and sums are exact in any order, and in tf32."""
    return tuple(torch.randint(-bound, bound + 1, s, device=device).float() for s in shapes)


def _frozen(module, device):
    return module.to(device).eval().requires_grad_(False)


def _uneven(out):
    """Weighs each element differently, so that back-propagating ones hides no mistake."""
    return out * torch.arange(out.numel(), device=out.device).view(out.shape).cos()


# Products


@case("intel/intel-xpu-backend-for-triton#4187", "product")
def prologue_fills_the_padding(device):
    """Lanes past a ragged K must be zero after the prologues, which turn a 0 into 1, inf or NaN."""

    def fn(a, b, shift, positive):
        return (a + shift).cos() @ b.sigmoid(), (a / positive) @ b, positive.log() @ b

    a, b, shift = _normal(device, (70, 37), (37, 50), ())
    return fn, (a, b, shift, torch.rand(70, 37, device=device) + 0.5)


@case("pytorch/pytorch#196596", "product")
def zero_beta_ignores_nan_bias(device):
    """With beta=0 the bias is not read, for one row or many, while alpha still scales."""

    def fn(bias, a, b):
        many = torch.addmm(bias, a, b, beta=0, alpha=-0.5)
        return many.relu(), torch.addmm(bias, a[:1], b, beta=0) + 1

    bias = torch.tensor([NAN, INF, -INF, 1.0, 2.0], device=device).repeat(10)
    return fn, (bias, *_normal(device, (70, 37), (37, 50)))


@case("pytorch/pytorch#197107", "product")
def bias_of_every_broadcast_shape(device):
    """A bias may be 0-d, a column, a strided row or transposed. The result is square on purpose."""

    def fn(a, b, scalar, table):
        biases = scalar, table[:, 3:4], table[:, 5], table.t()
        return tuple(torch.addmm(bias, a, b, beta=2, alpha=0.5).relu() for bias in biases)

    return fn, _normal(device, (35, 21), (21, 35), (), (35, 35))


@case("pytorch/pytorch#175549", "backward")
def products_with_a_size_of_one(device):
    """K, M or N of 1 keeps a product's contiguous strides, though its operands are transposed."""

    def fn(row, column, matrix):
        return _uneven(column.t() @ matrix), row.t() @ column.t(), _uneven(matrix @ row.t())

    return fn, _normal(device, (1, 50), (37, 1), (37, 50), grad=True)


@case("pytorch/pytorch#191502", "attention")
def scores_and_weights_have_other_users(device):
    """The raw product and the softmax are outputs too, so neither may vanish into a fusion."""

    def fn(q, k, v):
        scores = q @ k.mT
        weights = (scores * 0.2).softmax(-1)
        return weights @ v, scores, weights.mean(1)

    return fn, _normal(device, (1, 2, 35, 24), (1, 2, 67, 24), (1, 2, 67, 24))


@case("pytorch/pytorch#135661", "product")
def epilogue_reads_other_positions(device):
    """What follows the product reads it permuted or mirrored, not at the position it writes."""

    def fn(a, b, skip):
        windows = (a @ b).view(2, 3, 5, 2, 20).permute(0, 2, 1, 3, 4).reshape(60, 20)
        square = a @ skip.t().repeat(2, 1)[:37]
        return windows + skip, square - square.t()

    return fn, _normal(device, (60, 37), (37, 20), (60, 20))


@case("triton-lang/triton#10427", "product")
def products_with_a_size_of_zero(device):
    """An empty K gives zeros, which the bias and the epilogue still see. Empty M, N and batch."""

    def fn(a, b, bias):
        no_k = torch.addmm(bias, a[:, :0], b[:0]).exp()
        no_batch = torch.bmm(a[None][:0], b[None][:0])
        return no_k, (a[:, :0] @ b[:0]).cos(), a[:0] @ b + bias, (a @ b[:, :0]).sum(1), no_batch

    return fn, _normal(device, (19, 37), (37, 50), (50,))


@case("triton-lang/triton#1800", "product")
def float32_is_not_tf32(device):
    """The rows differ only in bits that tf32 drops, and the weights cancel what they share."""

    def fn(a, b):
        return (a @ b) * 64

    (steps,) = _whole(device, (70, 38), bound=7)
    (half,) = _whole(device, (19, 50))
    return fn, (1 + steps / 2**14, torch.cat((half, -half)))


@case("pytorch/pytorch#181568", "product")
def epilogue_rounds_through_bfloat16(device):
    """A cast after the product rounds, though the accumulator and the next op are both float32."""

    def fn(a, b, bias):
        exact = a @ b
        return exact.bfloat16() + bias, exact - exact.bfloat16()

    return fn, _whole(device, (70, 37), (37, 50), (50,), bound=20)


@case("pytorch/pytorch#125437", "product")
def operands_off_alignment(device):
    """Operands start at odd addresses, or have ragged rows in aligned ones, with NaN around."""

    def fn(a, b, c):
        return (a.t() @ b).relu(), b[1:, 1:] @ c[2:]

    def inside(rows, columns, pitch, offset):
        storage = torch.full((offset + rows * pitch,), NAN, device=device)
        return storage.as_strided((rows, columns), (pitch, 1), offset).normal_()

    return fn, (inside(48, 45, 48, 0), inside(48, 32, 32, 1), inside(33, 16, 19, 3))


@case("triton-lang/triton#8252", "product")
def split_k_has_one_epilogue(device):
    """K is long and prime. Bias and activation apply once, to the whole sum of each batch."""

    def fn(bias, a, b):
        return torch.baddbmm(bias, a, b).relu(), F.silu(torch.addmm(bias, a[1], b[0]))

    bias, a, b = _normal(device, (5,), (2, 3, 4099), (2, 4099, 5))
    return fn, (bias, a / 64, b)


@case("pytorch/pytorch#85852", "alias")
def product_written_over_its_operand(device):
    """Every tile reads whole rows and columns of the matrix that the result then replaces."""

    def fn(state, x, w):
        state.copy_((state @ state).tanh())
        x += x @ w
        return x.sum(0)

    state, x, w = _normal(device, (150, 150), (20, 270), (270, 270))
    return fn, (state / 12, x, w / 16)


# Quantized products


@case("triton-lang/triton#2296", "quantized")
def int8_product_sums_in_int32(device):
    """The sums pass 2**24, so their low bits are wrong from a narrow or a float32 accumulator."""

    def fn(a, b):
        total = torch._int_mm(a, b.t())
        return total, total & 255

    a = torch.randint(-128, -119, (19, 1208), device=device, dtype=torch.int8)
    b = torch.randint(120, 128, (24, 1208), device=device, dtype=torch.int8)
    return fn, (a, b)


@case("ROCm/hip-ep#588", "quantized")
def int4_weights_with_a_partial_group(device):
    """K ends inside the last group, so packed rows are longer than K / 2. Nibbles are signed."""

    def fn(x, packed, scales):
        nibbles = torch.stack(((packed << 4) >> 4, packed >> 4), -1).view(50, 3, 32)
        return F.linear(x, (nibbles * scales[..., None]).flatten(1)[:, :77])

    packed = torch.randint(-128, 128, (50, 48), device=device, dtype=torch.int8)
    return fn, (torch.randn(3, 77, device=device), packed, torch.rand(50, 3, device=device) / 8)


# Convolutions and frozen weights


@case("pytorch/pytorch#60460", "backward")
def depthwise_with_channel_multiplier(device):
    """Each input channel feeds three outputs. The stride leaves the last column with no reader."""

    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=2, padding=(1, 0), groups=5).square()

    shapes = (2, 5, 9, 12), (15, 1, 3, 3), (15,)
    return fn, tuple(t.requires_grad_() for t in _whole(device, *shapes, bound=2))


@case("pytorch/ao#4116", "frozen")
def batch_norm_across_another_axis(device):
    """The norm's channels are not the linear layer's features, though there are as many."""
    model = _frozen(nn.Sequential(nn.Linear(37, 18), nn.BatchNorm1d(18)), device)
    for statistic in (model[1].weight, model[1].running_mean, model[1].running_var):
        statistic.uniform_(0.5, 2)

    def fn(sequences, rows):
        return model(sequences), model(rows)

    return fn, _normal(device, (2, 18, 37), (5, 37))


@case("pytorch/pytorch#104984", "frozen")
def weight_changes_between_uses(device):
    """A weight of a model in eval mode is updated: later uses, and later calls, see the change."""
    layer = _frozen(nn.Linear(37, 50), device)

    def fn(x, update):
        before = layer(x) * 2
        layer.weight.add_(update)
        return before, layer(x) * 2

    return fn, _normal(device, (3, 37), (50, 37))


# Attention written out


@case("pytorch/pytorch#196468", "attention")
def softmax_over_another_axis(device):
    """It looks like attention, but the softmax runs over the queries or over the heads."""

    def fn(q, k, v):
        return tuple((q @ k.mT / 5).softmax(axis) @ v for axis in (-2, 1))

    return fn, _normal(device, *[(1, 3, 35, 24)] * 3)


@case("pytorch/pytorch#191496", "backward")
def scale_is_a_learned_tensor(device):
    """The scale is a tensor with a gradient. One head's is negative and one's zero."""

    def fn(q, k, v, scale):
        future = torch.ones(35, 35, dtype=torch.bool, device=q.device).triu(1)
        return _uneven((q @ k.mT * scale).masked_fill(future, -INF).softmax(-1) @ v)

    scale = torch.tensor([0.3, -0.2, 0.0], device=device).view(3, 1, 1).requires_grad_()
    return fn, (*_normal(device, *[(1, 3, 35, 24)] * 3, grad=True), scale)


@case("pytorch/pytorch#110213", "attention")
def rows_masked_by_the_lowest_float(device):
    """A row of finfo.min is finite and averages all values, later ones too. Times log2(e) it
    overflows, and skipping the blocks above the diagonal loses part of it."""

    def fn(q, k, v, padding):
        at = torch.arange(150, device=q.device)
        hidden = (at > at[:, None]) | (at < padding[:, None, None, None])
        return (q @ k.mT / 5 + hidden * torch.finfo(q.dtype).min).softmax(-1) @ v

    return fn, (*_normal(device, *[(2, 1, 150, 24)] * 3), torch.tensor([0, 9], device=device))


@case("vllm-project/vllm#4405", "attention")
def window_misses_the_first_blocks(device):
    """Late rows meet only -inf in their first blocks. The running maximum must not give NaN."""

    def fn(q, k, v):
        back = torch.arange(200, 267, device=q.device)[:, None] - torch.arange(267, device=q.device)
        seen = (back >= 0) & (back < 5)
        plain = torch.where(seen, q @ k.mT * 24**-0.5, -INF).softmax(-1) @ v
        return plain, F.scaled_dot_product_attention(q, k, v, seen)

    return fn, _normal(device, (1, 1, 67, 24), (1, 1, 267, 24), (1, 1, 267, 24))


@case("pytorch/pytorch#188302", "backward")
def only_the_bias_needs_a_gradient(device):
    """No gradient goes to q, k or v. Those of the biases sum over the axes they are spread on."""

    def fn(q, k, v, per_head, per_key):
        return _uneven((q @ k.mT / 5 + per_head + per_key).softmax(-1) @ v)

    qkv = _normal(device, (2, 2, 19, 24), (2, 2, 67, 24), (2, 2, 67, 24))
    return fn, (*qkv, *_normal(device, (2, 19, 67), (2, 1, 1, 67), grad=True))


# scaled_dot_product_attention


@case("pytorch/pytorch#103963", "backward")
def sdpa_rows_with_no_key(device):
    """A query that may see nothing gives zeros here, not NaN, and adds nothing to any gradient."""

    def fn(q, k, v, seen):
        return _uneven(F.scaled_dot_product_attention(q, k, v, seen))

    seen = torch.rand(2, 1, 67, 67, device=device) < 0.5
    seen[0, :, ::11] = False
    seen[1] = False
    return fn, (*_normal(device, *[(2, 1, 67, 24)] * 3, grad=True), seen)


@case("pytorch/executorch#22426", "backward")
def causal_with_unequal_lengths(device):
    """The diagonal starts at the top left: a lone query sees one key, and unseen keys get zeros."""

    def fn(short, long, one):
        pairs = (short, long), (long, short), (one, long)
        outs = [F.scaled_dot_product_attention(q, k, k.cos(), is_causal=True) for q, k in pairs]
        return tuple(map(_uneven, outs))

    return fn, _normal(device, (1, 2, 19, 40), (1, 2, 67, 40), (1, 2, 1, 40), grad=True)


@case("Dao-AILab/flash-attention#334", "backward")
def all_scores_far_below_zero(device):
    """Scores lie near -100. A padded key's score of 0 overflows when the backward pass subtracts
    the row's logsumexp, and inf times that key's zeros is NaN."""

    def fn(q, k, v):
        return _uneven(F.scaled_dot_product_attention(q, k, v, scale=1.0))

    q, k, v = _normal(device, (1, 1, 19, 24), (1, 1, 37, 24), (1, 1, 37, 24))
    q, k = q / 2, k / 2
    q[..., 0], k[..., 0] = 25, -4
    return fn, tuple(t.requires_grad_() for t in (q, k, v / 8))


@case("pytorch/pytorch#144021", "dynamic")
def default_scale_from_a_dynamic_head(device):
    """The default scale comes from the true head size, which is symbolic and no power of two."""

    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v) + 1

    return fn, tuple(map(_dynamic, _normal(device, (2, 3, 19, 40), *[(2, 3, 67, 40)] * 2)))


# flex_attention


@case("pytorch/pytorch#151359", "flex")
def decoding_with_six_heads_a_group(device):
    """One query a head, six heads a key head. The score sees the query's head, not the key's."""

    def fn(q, k, v, slopes):
        def tilt(score, batch, head, row, column):
            return score + slopes[head] * (column - 266)

        return flex_attention(q, k, v, tilt, enable_gqa=True)

    qkv = _normal(device, (1, 12, 1, 24), (1, 2, 267, 24), (1, 2, 267, 24))
    return fn, (*qkv, torch.linspace(0, 0.1, 12, device=device))


@case("meta-pytorch/gpt-fast#233", "flex")
def cache_is_written_then_attended(device):
    """The new key is seen and the stale ones after it are not. The position moves on last."""

    def fn(q, k, v, keys, values, position):
        def written(score, batch, head, row, column):
            return torch.where(column <= position[batch], score, -INF)

        batches = torch.arange(2, device=q.device)
        keys[batches, :, position] = k
        values[batches, :, position] = v
        out = flex_attention(q, keys, values, written)
        position += 1
        return out

    tensors = _normal(device, (2, 2, 1, 24), *[(2, 2, 24)] * 2, *[(2, 2, 267, 24)] * 2)
    return fn, (*tensors, torch.tensor([0, 127], device=device))


@case("pytorch/pytorch#159247", "flex")
def block_mask_with_ragged_last_block(device):
    """The mask is true past the last key, and its tables end where the sequences end."""
    starts = torch.randint(0, 140, (67,), device=device)
    live = torch.rand(150, device=device) < 0.9

    def visible(batch, head, row, column):
        return (column >= starts[row]) & ((column >= 128) | live[column])

    mask = create_block_mask(visible, None, None, 67, 150, device)

    def fn(q, k, v):
        return flex_attention(q, k, v, block_mask=mask)

    return fn, _normal(device, (2, 1, 67, 24), (2, 1, 150, 24), (2, 1, 150, 40))


@case("pytorch/pytorch#145208", "backward cuda")
def gradients_of_captured_tensors(device):
    """A 0-d gain and a table of distances get gradients from all real scores, and no padded one."""

    def fn(q, k, v, gain, table):
        gains = gain.repeat(2)  # Eager has no gradient for a captured tensor that is not indexed.

        def adjust(score, batch, head, row, column):
            return score * gains[head] + table[row - column + 66]

        return _uneven(flex_attention(q, k, v, adjust))

    return fn, _normal(device, *[(2, 2, 67, 32)] * 3, (), (133,), grad=True)
