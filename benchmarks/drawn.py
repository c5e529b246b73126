"""Memory-bound programs drawn from a seed, so that speed is measured where nobody tuned.

`draw(seed, count)` gives workloads in the format of `workloads.py`. Each is a common step of real
models, with sizes, axes, layout and dtype drawn anew, and inputs of about 100 MB.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.workloads import Workload, f32, i64

SMALL = [2, 3, 4, 5, 6, 8, 12, 16, 21, 24]
MIDDLE = [7, 14, 19, 28, 32, 35, 49, 56, 58, 64, 77, 96, 100, 128, 180, 197, 224, 256]
LARGE = [320, 384, 500, 640, 768, 1000, 1025, 1280, 1500, 2049, 2560, 3584, 5000, 9001]
FAMILIES = []
COUNT = 72  # of the programs that the benchmark draws


def family(make):
    FAMILIES.append(make)
    return make


class Dice(random.Random):
    elements = 48e6  # of a program's main input


def sizes(rng, *kinds):
    """One size from each list, after a batch that makes the wanted number of elements of them."""
    while math.prod(rest := [rng.choice(kind) for kind in kinds]) > rng.elements / 2:
        pass
    return [round(rng.elements / math.prod(rest)), *rest]


def any_sizes(rng):
    kinds = rng.choices([SMALL, MIDDLE, MIDDLE, LARGE], k=rng.randint(1, 3))
    fits = math.prod(map(min, kinds)) <= rng.elements / 2
    return sizes(rng, *kinds) if fits else any_sizes(rng)


def image(rng):
    """The shape of a batch of feature maps, and a function that gives it its layout."""
    batch, channels, side = sizes(rng, rng.choice([SMALL, MIDDLE, MIDDLE]), MIDDLE)
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    return (max(1, batch // side), channels, side, side), lambda x: x.contiguous(
        memory_format=layout
    )


@family
def permute(rng):
    shape = any_sizes(rng)
    order = list(range(len(shape)))
    while order == sorted(order):
        rng.shuffle(order)
    return lambda t: ((lambda x: (x.permute(order) * 2).contiguous()), [t(*shape)])


@family
def broadcast(rng):
    shape = any_sizes(rng)
    a, b = ([rng.choice([1, size]) for size in shape] for _ in range(2))
    return lambda t: ((lambda x, a, b: F.silu(x * a + b)), [t(*shape), t(*a), t(*b)])


@family
def shuffle(rng):
    (n, c, h, w), laid = image(rng)
    r = rng.choice([2, 2, 3, 4])
    fn, shape = rng.choice([
        (lambda x: F.pixel_shuffle(x.relu(), r), (n, c * r * r, h // r, w // r)),
        (lambda x: F.pixel_unshuffle(x.relu(), r), (n, c, h // r * r, w // r * r)),
        (lambda x: x.relu().unflatten(1, (r, -1)).transpose(1, 2).flatten(1, 2),
         (max(1, n // r), c * r, h, w)),
    ])  # fmt: skip
    return lambda t: (fn, [laid(t(*shape))])


@family
def join(rng):
    shape = any_sizes(rng)
    count, dim = rng.randint(2, 4), rng.randrange(1, len(shape))
    shape[0] = max(1, shape[0] // count)
    how = rng.choice([torch.cat, torch.stack])
    dim += how is torch.stack
    return lambda t: (
        (lambda *xs: how([x.relu() for x in xs], dim)),
        [t(*shape) for _ in range(count)],
    )


@family
def window(rng):
    shape, laid = image(rng)
    size, stride = rng.choice([(2, 2), (3, 1), (3, 2), (5, 1)])
    pool = rng.choice([F.avg_pool2d, F.max_pool2d])
    return lambda t: ((lambda x: pool(x.relu(), size, stride, (size - 1) // 2)), [laid(t(*shape))])


@family
def resample(rng):
    (n, c, h, w), laid = image(rng)
    mode, factor = rng.choice(["nearest", "bilinear"]), rng.choice([2, 4])
    shape = (n, c, h // factor + 1, w // factor + 1)
    return lambda t: (
        (lambda x: F.interpolate(x, scale_factor=factor, mode=mode) + 1),
        [laid(t(*shape))],
    )


@family
def reduce(rng):
    shape = any_sizes(rng)
    dims = sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape) - 1)))
    how = rng.choice([torch.sum, torch.amax, torch.var])
    return lambda t: (
        (lambda x: how(x.to(torch.promote_types(x.dtype, f32)) * 2, dims)),
        [t(*shape)],
    )


@family
def normalize(rng):
    shape = any_sizes(rng)
    dim = rng.randrange(1, len(shape))
    how = rng.choice([F.softmax, F.log_softmax, F.normalize])
    return lambda t: ((lambda x: how(x * 0.5, dim=dim)), [t(*shape)])


@family
def image_norm_training(rng):
    shape, laid = image(rng)
    norm = rng.choice([
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: F.group_norm(x, math.gcd(shape[1], 8), w, b),
    ])  # fmt: skip
    return lambda t: ((lambda *xs: F.silu(norm(*xs))), [laid(t(*shape)), t(shape[1]), t(shape[1])])


@family
def row_norm_training(rng):
    rows, width = sizes(rng, MIDDLE + LARGE + LARGE)
    norm = rng.choice([F.layer_norm, F.rms_norm])
    return lambda t: (
        (lambda x, r, w: norm(x + r, (width,), w)),
        [t(rows, width), t(rows, width), t(width)],
    )


@family
def gather(rng):
    rows, width = sizes(rng, MIDDLE + LARGE)

    def fn(x, index):
        return (x + x.gather(1, index.expand(rows, -1))).softmax(1)

    return lambda t: (fn, [t(rows, width), t(1, width, dtype=i64, high=width)])


@family
def scan(rng):
    shape = any_sizes(rng)
    dim = rng.randrange(len(shape))
    shape[0] = max(1, shape[0] // 2)
    return lambda t: ((lambda x: x.abs().cumsum(dim)), [t(*shape, dtype=f32)])


@family
def pad(rng):
    shape, laid = image(rng)
    mode, edges = rng.choice(["constant", "reflect", "replicate"]), rng.choices(range(4), k=4)
    return lambda t: ((lambda x: F.pad(x.relu(), edges, mode)), [laid(t(*shape))])


@family
def gate(rng):
    rows, width = sizes(rng, MIDDLE + LARGE)
    split = rng.choice([lambda x: x.chunk(2, 1), lambda x: (x[:, ::2], x[:, 1::2])])
    act = rng.choice([F.silu, F.gelu, torch.sigmoid])

    def fn(x):
        a, b = split(x)
        return act(a) * b

    return lambda t: (fn, [t(rows // 2, width * 2)])


@family
def shift(rng):
    shape = any_sizes(rng)
    dim = rng.randrange(1, len(shape))
    how = rng.choice(
        [lambda x: x.roll(1, dim) + x, lambda x: x.diff(dim=dim), lambda x: x.flip(dim) * 2]
    )
    return lambda t: (how, [t(*shape)])


@family
def distance(rng):
    shape = any_sizes(rng)
    dim = rng.randrange(1, len(shape))
    shape[0] = max(1, shape[0] // 2)
    how = rng.choice([
        lambda a, b: F.cosine_similarity(a.float(), b.float(), dim),
        lambda a, b: (a - b).abs().float().mean(dim),
        lambda a, b: (a + b).float().logsumexp(dim),
    ])  # fmt: skip
    return lambda t: (how, [t(*shape), t(*shape)])


def draw(
    seed: int, count: int, elements: float = Dice.elements, families: Sequence[Callable] = FAMILIES
) -> list[Workload]:
    rng, drawn = random.Random(seed), []
    for number in range(count):
        make = families[number % len(families)]
        name, trains = f"{make.__name__}_{seed}_{number}", make.__name__.endswith("_training")
        drawn.append(Workload(name, partial(_build, make, rng.getrandbits(32), elements), trains))
    return drawn


def _build(make, seed, elements, t):
    """Draws only when it is called, so that a workload can be sent to another process."""
    rng = Dice(seed)
    rng.elements = elements
    build, dtype = make(rng), rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, f32])
    return build(partial(t, dtype=dtype))
