"""Schedules of kernels that combine nothing across lanes."""

from pipeline.passes.tile.draft import IDLE, Draft, apart, clamp2, in_order
from pipeline.passes.tile.layout import Schedule

_BYTES_IN_FLIGHT = 32  # for each thread
_LONG_ROW = 2048  # from here on, aligning each row costs less than a division by its length


def pointwise(draft: Draft) -> Schedule:
    if not draft.axes:
        return Schedule((), 1)
    vector, inner = draft.vector, draft.axes[-1]
    across = [
        axis for axis in draft.axes[:-1] if any(inner in a.axes for a in draft.contiguous(axis))
    ]
    if across:
        return _transpose(draft, across[-1], inner)
    least = min(draft.line, 64)

    def poor(axes: list[int]) -> bool:
        if access := draft.ragged(axes):
            size, outer = draft.size(axes), draft.axes[draft.axes.index(axes[0]) - 1]
            per_row = any(a.axes and inner not in a.axes for a in draft.kernel.accesses)
            cheap = draft.most(axes) <= _LONG_ROW or (size.constant is not None and not per_row)
            flatten = cheap and access.stride(outer) == size
            return flatten or draft.aligned(draft.dim(axes, "grid", 1)).start is None
        return draft.idle(axes, draft.width(axes, least, least)) > 2 * IDLE

    *outer, innermost = draft.group_inner(draft.axes, poor)
    warps, work = 4, _work(draft, inner)
    shares_columns = outer and draft.per_column(inner)
    width = draft.width(
        innermost, draft.warp * warps * (min(work, vector) if shares_columns else work), least
    )
    if outer and draft.warp * vector <= width < draft.warp * vector * warps:
        # With all threads along the row, what is loaded for a column serves several rows.
        warps = width // (draft.warp * vector)
        work *= 2 if warps == 1 else 1
    dim = draft.dim(innermost, "grid", width)
    dims = [
        *draft.spread(outer, draft.warp * warps * work // width),
        draft.aligned(dim) if outer else dim,
    ]
    return Schedule(tuple(dims), draft.filled(warps, dims))


def _work(draft: Draft, inner: int) -> int:
    """The elements of each thread."""
    kernel, vector = draft.kernel, draft.vector
    strides = [access.stride(inner) for access in draft.loads]
    streamed = sum(access.element for access, stride in zip(draft.loads, strides) if stride == 1)
    work = clamp2(_BYTES_IN_FLIGHT / (streamed or 2), vector, 2 * vector)
    if sum(stride is not None and stride not in (0, 1, -1) for stride in strides) >= 4:
        work = 2  # a window: neighbouring threads should take neighbouring elements
    enough_programs = kernel.points(draft.axes) / (draft.warp * 4 * draft.target.multiprocessors)
    return clamp2(min(work, enough_programs), 1, 64)


def _transpose(draft: Draft, across: int, inner: int) -> Schedule:
    """A tile that is a cache line long in both directions."""
    lanes = draft.line * 64
    while (
        lanes > 256 and draft.kernel.points(draft.axes) < lanes * 2 * draft.target.multiprocessors
    ):
        lanes //= 2
    first = draft.width([across], min(64, lanes // 16), 32)
    second = draft.width([inner], lanes // first, 32)
    first = draft.width([across], lanes // second, first)
    rest = [axis for axis in draft.axes if axis not in (across, inner)]
    dims = [draft.dim([across], "grid", first), draft.dim([inner], "grid", second)]
    dims += draft.spread(apart(rest), lanes // (first * second))
    return Schedule(in_order(dims), draft.filled(4, dims))
