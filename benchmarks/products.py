"""Programs around matrix products, attention and convolutions. The format is `workloads.py`'s.

`flops` counts the multiplications and additions that the tensor cores cannot avoid, a backward pass
included. Scores that a mask hides are not counted.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workloads import Workload, f32, i64, rms_norm, workload

PRODUCTS: list[Workload] = []
product = partial(workload, PRODUCTS)


def weight(t, rows, *columns):
    w = t(rows, *columns)
    return w * w[0].numel() ** -0.5


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-b, a), -1) * sin


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def mlp(x, w1, b1, w2, b2):
    return x + F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)


# Many rows: the epilogue is what can be won


@product(flops=2 * 12288 * 768 * 3072)
def linear_gelu(t):
    return (lambda x, w, b: F.gelu(F.linear(x, w, b))), [
        t(12288, 768),
        weight(t, 3072, 768),
        t(3072),
    ]


@product(flops=4 * 4096 * 1024 * 2816)
def linear_swiglu(t):
    return gated, [t(4096, 1024), weight(t, 2816, 1024), weight(t, 2816, 1024)]


@product(flops=4 * 4000 * 2048 * 8192, dynamic=True)
def linear_swiglu_dynamic(t):
    return gated, [t(4000, 2048), weight(t, 8192, 2048), weight(t, 8192, 2048)]


@product(flops=4 * 200704 * 96 * 384)
def narrow_mlp(t):
    return mlp, [t(200704, 96), weight(t, 384, 96), t(384), weight(t, 96, 384), t(96)]


@product(flops=12 * 12288 * 768 * 3072, backward=True)
def mlp_training(t):
    return mlp, [t(12288, 768), weight(t, 3072, 768), t(3072), weight(t, 768, 3072), t(768)]


@product(flops=2 * 8192 * 1024 * 1536)
def projections_rotary(t):
    def fn(x, wq, wk, wv, cos, sin):
        q, k, v = (F.linear(x, w).unflatten(-1, (-1, 64)).transpose(1, 2) for w in (wq, wk, wv))
        return rotate(q, cos, sin), rotate(k, cos, sin), v

    weights = [weight(t, rows, 1024) for rows in (1024, 256, 256)]
    return fn, [t(8, 1024, 1024), *weights, t(1024, 64), t(1024, 64)]


@product(flops=2 * 32768 * 180 * 540)
def linear_odd_widths(t):
    return (lambda x, w, b: F.silu(F.linear(x, w, b))), [t(32768, 180), weight(t, 540, 180), t(540)]


@product(flops=2 * 8192 * 4096 * 4096)
def large_linear(t):
    return (lambda x, w, r: r + F.linear(x, w)), [
        t(8192, 4096),
        weight(t, 4096, 4096),
        t(8192, 4096),
    ]


@product(flops=2 * 8192 * 65536 * 128)
def nearest_neighbour(t):
    return (lambda q, keys: (q @ keys.T).amax(1)), [t(8192, 128), t(65536, 128)]


def linear_loss(x, w, target):
    return F.cross_entropy(F.linear(x, w).float(), target)


@product(flops=6 * 8192 * 1024 * 50257, backward=True)
def linear_loss_training(t):
    return linear_loss, [t(8192, 1024), weight(t, 50257, 1024), t(8192, dtype=i64, high=50257)]


# Few rows: the weights' bytes are the floor


def decode_mlp(x, norm, gate, up, down):
    return x + F.linear(gated(rms_norm(x, norm), gate, up), down)


def decode_mlp_arguments(t, rows):
    return [
        t(rows, 2048),
        t(2048),
        weight(t, 8192, 2048),
        weight(t, 8192, 2048),
        weight(t, 2048, 8192),
    ]


@product()
def decode_mlp_1(t):
    return decode_mlp, decode_mlp_arguments(t, 1)


@product()
def decode_mlp_16(t):
    return decode_mlp, decode_mlp_arguments(t, 16)


def int8_linear(x, w, scale):
    return F.linear(x, w.to(x.dtype)) * scale


@product()
def decode_int8_1(t):
    return int8_linear, [t(1, 4096), t(14336, 4096, dtype=torch.int8, high=127), t(14336)]


@product()
def decode_int8_16(t):
    return int8_linear, [t(16, 4096), t(14336, 4096, dtype=torch.int8, high=127), t(14336)]


@product()
def decode_int4_4(t):
    def fn(x, packed, scale):
        w = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), -1, 128)
        return F.linear(x, ((w.to(x.dtype) - 8) * scale).flatten(1))

    return fn, [t(4, 4096), t(14336, 2048, dtype=torch.uint8, high=256), t(14336, 32, 1)]


@product()
def decode_attention(t):
    def fn(q, k, v, hidden):
        return F.scaled_dot_product_attention(q, k, v, hidden == 0, enable_gqa=True)

    return fn, [
        t(2, 32, 1, 128),
        t(2, 8, 8192, 128),
        t(2, 8, 8192, 128),
        t(2, 1, 1, 8192, dtype=i64, high=2),
    ]


# Attention that no library call covers


@product(flops=4 * 16 * 8 * 512 * 512 * 64)
def attention_with_bias(t):
    def fn(q, k, v, bias):
        return (q @ k.mT * 0.125 + bias).float().softmax(-1).to(q.dtype) @ v

    return fn, [t(16, 8, 512, 64), t(16, 8, 512, 64), t(16, 8, 512, 64), t(8, 512, 512)]


@product(flops=4 * 4096 * 3 * 49 * 49 * 32)
def attention_in_windows(t):
    def fn(qkv, table, index):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        scores = (q * 32**-0.5) @ k.mT + table[index].permute(2, 0, 1)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    return fn, [t(4096, 49, 3, 3, 32), t(169, 3), t(49, 49, dtype=i64, high=169)]


@product(flops=4 * 8 * 2048 * 2048 * 256 + 8 * 8 * 2048 * 256 * 256)
def multihead_attention(t):
    """`nn.MultiheadAttention` with its defaults, which ask for weights that nothing reads."""

    def fn(x, w_in, b_in, w_out, b_out):
        projections = (w_in, b_in, None, None, False, 0.0, w_out, b_out)
        return F.multi_head_attention_forward(x, x, x, 256, 8, *projections, training=False)[0]

    return fn, [t(2048, 8, 256), weight(t, 768, 256), t(768), weight(t, 256, 256), t(256)]


def softcap_attention(q, k, v):
    position = torch.arange(q.shape[2], device=q.device)
    scores = torch.tanh(q @ k.mT * 0.125 / 50) * 50
    scores = scores.masked_fill(position[:, None] < position, -torch.inf)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, f32)).to(q.dtype) @ v


@product(flops=2 * 2 * 16 * 2048 * 2048 * 64)
def attention_softcap(t):
    return softcap_attention, [t(2, 16, 2048, 64) for _ in range(3)]


@product(flops=7 * 2 * 16 * 2048 * 2048 * 64, backward=True)
def attention_softcap_training(t):
    return softcap_attention, [t(2, 16, 2048, 64) for _ in range(3)]


@product(flops=4 * 16 * 8192 * 512 * 128)
def attention_sliding_window(t):
    def fn(q, k, v):
        position = torch.arange(q.shape[2], device=q.device)
        distance = position[:, None] - position
        return F.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < 512))

    return fn, [t(1, 16, 8192, 128) for _ in range(3)]


@product(flops=7 * 16 * 8 * 1024 * 1024 * 128, backward=True)
def flex_documents_training(t):
    device = t(1).device
    document = torch.arange(8192, device=device) // 1024

    def keep(b, h, i, j):
        return (i >= j) & (document[i] == document[j])

    def alibi(score, b, h, i, j):
        return score + (j - i) * torch.exp2(-(h + 1) / 2)

    mask = create_block_mask(keep, None, None, 8192, 8192, device=device)
    return (lambda q, k, v: flex_attention(q, k, v, alibi, mask)), [
        t(1, 16, 8192, 128) for _ in range(3)
    ]


# Convolutions


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@product(flops=2 * 64 * 56 * 56 * 64 * 256)
def pointwise_convolution(t):
    def fn(x, w, mean, variance, scale, shift, skip):
        return F.relu(F.batch_norm(F.conv2d(x, w), mean, variance, scale, shift) + skip)

    x, skip = channels_last(t(64, 64, 56, 56)), channels_last(t(64, 256, 56, 56))
    return fn, [x, weight(t, 256, 64, 1, 1), t(256), t(256).abs() + 1, t(256), t(256), skip]


@product()
def depthwise_convolution(t):
    def fn(x, w, b):
        return F.hardswish(F.conv2d(x, w, b, padding=1, groups=144))

    return fn, [channels_last(t(128, 144, 56, 56)), weight(t, 144, 1, 3, 3), t(144)]
