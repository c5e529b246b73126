"""Random programs of views, pads, reductions, gathers and updates in place, over awkward tensors.

The data are small integers, so that every order of summation gives the same result exactly.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 33, 64, 130)
LONG_SIZES = (257, 520, 768, 1025, 4100, 9001, 40000)
DTYPES = (torch.float32, torch.float32, torch.int64, torch.int32, torch.bfloat16, torch.float64)
MOST_ELEMENTS = 250_000


class Program:
    """Each step is a function of some earlier values. Its text is the failure's reproducer."""

    def __init__(self):
        self.steps, self.outputs = [], []

    def __call__(self, *inputs):
        values = list(inputs)
        for function, operands, settings in self.steps:
            values.append(function(*[values[at] for at in operands], *settings))
        return [values[at] for at in self.outputs]

    def __repr__(self):
        lines = [f"{f.__name__}{operands} {settings}" for f, operands, settings in self.steps]
        return "\n".join([*lines, f"return {self.outputs}"])


def awkward_tensor(rng, shape, dtype, device):
    """In a random order of dimensions, perhaps with gaps, and perhaps off its alignment."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    strides, extent = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = extent
        extent *= shape[dim] + (rng.choice((1, 8)) if rng.random() < 0.1 else 0)
    offset = rng.choice((0, 0, 0, 1, 3, 8))
    generator = torch.Generator().manual_seed(rng.randrange(1 << 30))
    data = torch.randint(-3, 4, (extent + offset,), generator=generator)
    return data.to(device, dtype).as_strided(shape, strides, offset)


def generate(rng, device):
    """Returns a program and its inputs. `rng` is a `random.Random`."""
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    if rng.random() < 0.35:
        shape[rng.randrange(len(shape))] = rng.choice(LONG_SIZES)
    while math.prod(shape) > MOST_ELEMENTS:
        shape.remove(sorted(shape)[-2])
    dtype = rng.choice(DTYPES)
    shapes = [shape, shape, [rng.choice((1, size)) for size in shape[rng.randrange(len(shape)) :]]]
    inputs = [awkward_tensor(rng, sizes, dtype, device) for sizes in shapes]
    program, values = Program(), [x.clone() for x in inputs]
    for _ in range(rng.randint(2, 12)):
        at = len(values) - 1 if rng.random() < 0.55 else rng.randrange(len(values))
        function, others, settings = rng.choice(_STEPS)(rng, values[at], values)
        operands = (at, *others)
        result = function(*(values[n].clone() for n in operands), *settings)
        if result.ndim and 0 < result.numel() <= 2 * MOST_ELEMENTS:
            program.steps.append((function, operands, settings))
            values.append(result)
    program.outputs = sorted({len(values) - 1, *rng.sample(range(len(values)), rng.randint(0, 3))})
    return program, inputs


def _bounded(x):
    return (x % 7 - 3).to(x.dtype)


def _summed(x):
    return x.to(torch.float32 if x.dtype == torch.bfloat16 else x.dtype)


def binary(x, y, name):
    return getattr(torch, name)(x, y).clamp(-9, 9)


def reduce(x, name, dims, keepdim):
    if name == "argmax":
        return _bounded(x.argmax(dims[0], keepdim)).to(x.dtype)
    return _bounded(getattr(_summed(x), name)(dims, keepdim)).to(x.dtype)


def center(x, name, dims):
    return x - reduce(x, name, dims, True)


def scan(x, dim):
    return _bounded(_summed(x).cumsum(dim)).to(x.dtype)


def cut(x, dim, start, step):
    return x[(slice(None),) * dim + (slice(start, None, step),)]


def regroup(x, dim, inner):
    return x.flatten(dim, min(dim + 1, x.ndim - 1)).unflatten(dim, (-1, inner))


def pad(x, amounts):
    return F.pad(x, amounts, value=2)


def cat(x, y, dim):
    return torch.cat((x, y, -x), dim)


def gather(x, y, dim):
    return x.gather(dim, (y.long() * 5 + 1) % x.shape[dim])


def scatter_add(x, y, dim):
    return _bounded(_summed(x).scatter_add(dim, y.long() % x.shape[dim], _summed(y))).to(x.dtype)


def update(x, y, dim, start):
    cut(x, dim, start, 1).copy_(cut(y.flip(dim) if start else -y, dim, start, 1))
    return x


def _alike(rng, x, values, same=True):
    def fits(y):
        pairs = zip(reversed(x.shape), reversed(y.shape))
        return y.shape == x.shape if same else all(a == b or 1 in (a, b) for a, b in pairs)

    return (rng.choice([at for at, y in enumerate(values) if fits(y)]),)


def _dims(rng, x):
    return sorted(rng.sample(range(x.ndim), min(x.ndim, rng.choice((1, 1, 2, 3)))))


def _binary(rng, x, values):
    return binary, _alike(rng, x, values, False), (rng.choice(("add", "sub", "maximum")),)


def _reduce(rng, x, values):
    return reduce, (), (rng.choice(("sum", "amax", "argmax")), _dims(rng, x), rng.random() < 0.5)


def _regroup(rng, x, values):
    dim = rng.randrange(x.ndim)
    size = math.prod(x.shape[dim : dim + 2])
    return regroup, (), (dim, rng.choice([n for n in range(1, 131) if size % n == 0]))


def _with_other(function, rng, x, values, *settings):
    return function, _alike(rng, x, values), (rng.randrange(x.ndim), *settings)


_STEPS = (
    *[_binary, _reduce, _regroup] * 2,
    *(partial(_with_other, function) for function in (cat, gather, scatter_add)),
    lambda rng, x, values: _with_other(update, rng, x, values, rng.randrange(2)),
    lambda rng, x, _: (center, (), (rng.choice(("sum", "amax")), _dims(rng, x))),
    lambda rng, x, _: (center, (), ("sum", [x.ndim - 1])),
    lambda rng, x, _: (scan, (), (rng.randrange(x.ndim),)),
    lambda rng, x, _: (cut, (), (rng.randrange(x.ndim), rng.randrange(3), rng.randint(1, 3))),
    lambda rng, x, _: (torch.permute, (), (rng.sample(range(x.ndim), x.ndim),)),
    lambda rng, x, _: (torch.flip, (), (_dims(rng, x),)),
    lambda rng, x, _: (torch.roll, (), (rng.randint(1, 5), rng.randrange(x.ndim))),
    lambda rng, x, _: (pad, (), ([rng.randrange(4) for _ in range(2 * min(2, x.ndim))],)),
)
