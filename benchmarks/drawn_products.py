"""Draws matrix products, with what is before and after them, as `drawn.py` draws other programs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.drawn import Dice
from benchmarks.workloads import rms_norm

_WIDTHS = (64, 96, 128, 180, 256, 384, 512, 768, 1024, 2048)
_DEPTHS = (768, 1024, 2048, 3072, 4096, 8192, 11008)  # of a product with few rows

# Each takes a function that multiplies by one of two weights, the input, and a residual.
_LAYERS: dict[str, Callable[..., torch.Tensor]] = {
    "relu": lambda times, x, skip: times(x, 0).relu(),
    "gelu": lambda times, x, skip: F.gelu(times(x, 0) + skip[0]),
    "residual": lambda times, x, skip: times(x, 0) + skip,
    "gated": lambda times, x, skip: F.silu(times(x, 0)) * times(x, 1),
    "normed": lambda times, x, skip: times(rms_norm(x, x[0]), 0),
    "maximum": lambda times, x, skip: times(x, 0).amax(1),
}
# Each takes the scores of attention, the distance from each key to its query, and a bias.
_SCORES: list[Callable[..., torch.Tensor]] = [
    lambda s, distance, bias: s,
    lambda s, distance, bias: s + bias,
    lambda s, distance, bias: s.masked_fill(distance < 0, -torch.inf),
    lambda s, distance, bias: (30 * (s / 30).tanh()).masked_fill(distance.abs() > 256, -torch.inf),
]


def any_product(rng: Dice) -> Callable[..., Any]:
    return rng.choice(
        [_few_rows, _few_rows, _many_rows, _many_rows, _many_rows, _chain, _attention]
    )(rng)


def _few_rows(rng: Dice) -> Callable[..., Any]:
    depth = rng.choice(_DEPTHS)
    columns = round(rng.elements * rng.choice([0.1, 0.25, 0.6]) / depth / 128) * 128
    stored = {"dtype": torch.int8, "high": 127} if rng.random() < 0.35 else {}
    return _layer(rng, rng.choice([1, 1, 1, 4, 16, 32, 64, 200]), depth, columns, stored)


def _many_rows(rng: Dice) -> Callable[..., Any]:
    depth, columns = rng.choice(_WIDTHS), rng.choice([*_WIDTHS, 3072])
    rows = round(rng.elements * rng.choice([0.25, 1]) / (depth + columns) / 64) * 64
    return _layer(rng, rows, depth, columns, {})


def _layer(rng: Dice, rows: int, depth: int, columns: int, stored: Any) -> Callable[..., Any]:
    name, is_linear = rng.choice(list(_LAYERS)), bool(stored) or rng.random() < 0.75
    shape = (columns, depth) if is_linear else (depth, columns)

    def fn(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        *weights, skip = others

        def times(x: torch.Tensor, at: int) -> torch.Tensor:
            return x @ (weights[at].T if is_linear else weights[at]).to(x.dtype)

        return _LAYERS[name](times, x, skip)

    def build(t: Any) -> Any:
        weights = [t(*shape, **stored) for _ in range(1 + (name == "gated"))]
        return fn, [t(rows, depth), *weights, t(rows if name == "residual" else 1, columns)]

    return build


def _attention(rng: Dice) -> Callable[..., Any]:
    width, length = rng.choice([32, 64, 64, 80, 128]), rng.choice([196, 512, 1024, 2048, 4096])
    heads, change = max(8, round(rng.elements * 2 / length**2 / 8) * 8), rng.choice(_SCORES)

    def fn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        at = torch.arange(length, device=q.device)
        return change(q @ k.mT / 8, at[:, None] - at, bias).softmax(-1) @ v

    return lambda t: (fn, [*(t(heads // 8, 8, length, width) for _ in "qkv"), t(length, length)])


def _chain(rng: Dice) -> Callable[..., Any]:
    width, ratio = rng.choice([32, 64, 96, 128, 192, 256]), rng.choice([2, 4])
    rows, activation = round(rng.elements / 4 / width), rng.choice([F.relu, F.gelu])
    return lambda t: (
        lambda x, up, down: x + F.linear(activation(F.linear(x, up)), down),
        [t(rows, width), t(ratio * width, width), t(width, ratio * width)],
    )
