"""`multinomial` and `rrelu`, traced as plain random numbers and the ops that use them."""

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.registry import aten

_MOST_CATEGORIES = 2**24  # eager's limit
_TICKETS = 2.0**38  # of the likeliest category, so that those of a row add up to less than 2^63
_INVALID = "weights of multinomial that are negative, not finite, or all 0"


def multinomial(
    x: torch.Tensor, count: int, replacement: bool = False, generator: Any = None
) -> Any:
    """A call that eager refuses stays whole, for PyTorch to raise its error."""
    if generator is not None or x.ndim not in (1, 2) or not x.is_floating_point():
        return NotImplemented
    categories = x.shape[-1]
    limits = (count > 0, categories > 0, replacement or count <= categories)
    if not all(map(guard_or_true, limits)):
        return NotImplemented
    if isinstance(categories, int) and categories > _MOST_CATEGORIES:
        return NotImplemented
    weights = x.to(dtypes.compute_type(x.dtype))
    is_single = isinstance(count, int) and count == 1
    if replacement and not is_single:
        return _by_lottery(weights, count)
    return _by_race(weights, count)


def _by_race(weights: torch.Tensor, count: int) -> torch.Tensor:
    """Each category arrives after an exponential time, at the rate of its weight."""
    scores = weights.log() - aten.exponential.default(weights).log()
    best, drawn = scores.max(-1, True) if guard_or_false(count == 1) else scores.topk(count)
    # A negative weight gives NaN, which both ops put first.
    aten._assert_async.msg((best[..., 0].abs() < math.inf).all(), _INVALID)
    return drawn.contiguous()


def _by_lottery(weights: torch.Tensor, count: int) -> torch.Tensor:
    """Tickets are whole, since a running sum of floats may rise by rounding at a weight of 0."""
    least, most = weights.aminmax(dim=-1, keepdim=True)
    aten._assert_async.msg(((least >= 0) & (most > 0) & (most < math.inf)).all(), _INVALID)
    ends = (weights / most * _TICKETS).ceil().long().cumsum(-1)
    total = ends[..., -1:]
    share = torch.rand([*weights.shape[:-1], count], dtype=torch.float64, device=weights.device)
    return torch.searchsorted(ends, (share * total).long().minimum(total - 1), right=True)


def rrelu(
    x: torch.Tensor,
    noise: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    """The result, and the slope of each element."""
    if generator is not None or not x.is_floating_point():
        return NotImplemented
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2).contiguous(), noise.clone()
    slopes = torch.where(x <= 0, aten.uniform(x, lower, upper), 1)
    return (x * slopes).contiguous(), aten.copy(noise, slopes)
