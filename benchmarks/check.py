"""Whether a contender's results are eager's."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _close(actual: Tensor, eager: Tensor) -> bool:
    if torch.equal(actual, eager):
        return True
    if not eager.is_floating_point():
        return False
    # The absolute tolerance follows the data: a wide softmax is below any fixed one.
    typical = eager.abs().mean(dtype=torch.float32).nan_to_num(0, 0).item()
    rtol = 2 * torch.finfo(eager.dtype).eps
    return torch.allclose(actual, eager, rtol, 1e-6 * typical, equal_nan=True)


def _excess_error(actual: Tensor, eager: Tensor, exact: Tensor) -> str | None:
    """Allows twice eager's error against float64, or one unit in the last place."""
    exact = exact.double()
    unit = torch.finfo(eager.dtype).eps if eager.is_floating_point() else 0
    errors = [(actual - exact).abs_(), (eager - exact).abs_(), exact.abs()]
    # The mean catches small elements that are wrong, which the largest error hides.
    limits: list[tuple[str, Callable, int]] = [("largest", torch.max, 2), ("mean", torch.mean, 4)]
    for name, statistic, factor in limits if unit else limits[:1]:
        ours, eagers, size = (statistic(error).item() for error in errors)
        if not ours <= max(factor * eagers, unit * size):
            return f"its {name} error against float64 is {ours:.3g}, and eager's {eagers:.3g}"
    return None


def mismatch(
    actual: Sequence[Tensor], eager: Sequence[Tensor], in_float64: Callable[[], Sequence[Tensor]]
) -> str | None:
    """Describes the first result that is wrong, if any."""
    if len(actual) != len(eager):
        return f"{len(actual)} results, and eager has {len(eager)}"
    exact = functools.cache(in_float64)
    for position, (ours, eagers) in enumerate(zip(actual, eager)):
        if (ours.shape, ours.dtype) != (eagers.shape, eagers.dtype):
            found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (ours, eagers))
            return f"result {position} is {found}, and eager's {wanted}"
        if not _close(ours, eagers) and (excess := _excess_error(ours, eagers, exact()[position])):
            return f"result {position}: {excess}"
    return None
