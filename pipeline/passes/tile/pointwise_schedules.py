"""Schedules of kernels that combine nothing across lanes."""

from pipeline.passes.tile.layout import Schedule
from pipeline.passes.tile.planner import IDLE, Planner, apart, clamp2, in_order
from pipeline.targets.gpu import WARP

_BYTES_IN_FLIGHT = 32  # for each thread
_LONG_ROW = 2048  # from here on, aligning each row costs less than a division by its length


def pointwise(plan: Planner) -> Schedule:
    if not plan.axes:
        return Schedule((), 1)
    vector, inner = plan.vector, plan.axes[-1]
    across = [
        axis for axis in plan.axes[:-1] if any(inner in a.axes for a in plan.contiguous(axis))
    ]
    if across:
        return _transpose(plan, across[-1], inner)
    least = min(plan.line, 64)

    def poor(axes: list[int]) -> bool:
        if access := plan.ragged(axes):
            size, outer = plan.size(axes), plan.axes[plan.axes.index(axes[0]) - 1]
            per_row = any(a.axes and inner not in a.axes for a in plan.kernel.accesses)
            cheap = plan.most(axes) <= _LONG_ROW or (size.constant is not None and not per_row)
            flatten = (cheap and access.stride(outer) == size) != plan.knobs.other_ends
            return flatten or plan.aligned(plan.dim(axes, "grid", 1)).start is None
        return plan.idle(axes, plan.width(axes, least, least)) > 2 * IDLE

    *outer, innermost = plan.group_inner(plan.axes, poor)
    warps, work = plan.warps(4), _work(plan, inner)
    shares_columns = bool(outer and plan.per_column(inner)) != plan.knobs.other_shape
    width = plan.width(
        innermost, WARP * warps * (min(work, vector) if shares_columns else work), least
    )
    if outer and WARP * vector <= width < WARP * vector * warps:
        # With all threads along the row, what is loaded for a column serves several rows.
        warps = width // (WARP * vector)
        work *= 2 if warps == 1 else 1
    dim = plan.dim(innermost, "grid", width)
    dims = [*plan.spread(outer, WARP * warps * work // width), plan.aligned(dim) if outer else dim]
    return Schedule(tuple(dims), plan.filled(warps, dims))


def _work(plan: Planner, inner: int) -> int:
    """The elements of each thread."""
    kernel, vector = plan.kernel, plan.vector
    strides = [access.stride(inner) for access in plan.loads]
    streamed = sum(access.element for access, stride in zip(plan.loads, strides) if stride == 1)
    work = clamp2(_BYTES_IN_FLIGHT / (streamed or 2), vector, 2 * vector)
    if sum(stride is not None and stride not in (0, 1, -1) for stride in strides) >= 4:
        work = 2  # a window: neighbouring threads should take neighbouring elements
    enough_programs = kernel.points(plan.axes) / (WARP * 4 * plan.gpu.multiprocessors)
    return clamp2(min(work * plan.knobs.work, enough_programs), 1, 64)


def _transpose(plan: Planner, across: int, inner: int) -> Schedule:
    """A tile that is a cache line long in both directions."""
    lanes = int(plan.line * 64 * plan.knobs.work)
    while lanes > 256 and plan.kernel.points(plan.axes) < lanes * 2 * plan.gpu.multiprocessors:
        lanes //= 2
    first = plan.width([across], min(64, lanes // 16), 32)
    second = plan.width([inner], lanes // first, 32)
    first = plan.width([across], lanes // second, first)
    rest = [axis for axis in plan.axes if axis not in (across, inner)]
    dims = [plan.dim([across], "grid", first), plan.dim([inner], "grid", second)]
    dims += plan.spread(apart(rest), lanes // (first * second))
    return Schedule(in_order(dims), plan.filled(plan.warps(4), dims))
