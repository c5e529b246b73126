"""Schedules of kernels with products, ranked by the cost model.

Kept axes that the same operands have are flattened into one dimension. The tile is ordered as rows,
depth, columns, and its first dimension becomes the rows of the tensor cores. Those need many rows,
so a product of few has its weights first. Of two groups of combined axes, one is held in a tile.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise, product
from math import prod

from pipeline import cost
from pipeline.analysis.footprint import Footprint
from pipeline.analysis.uniformity import Axes
from pipeline.dialects.symbols import AXIS
from pipeline.passes.tile.draft import Draft, ceil2
from pipeline.passes.tile.layout import Dim, Schedule, joined_axes
from pipeline.passes.tile.product_demands import ProductTally, ProductTile
from pipeline.passes.tile.streams import Traffic
from pipeline.targets.product_prices import PRICES
from pipeline.targets.target import Target

_LEAST = 16  # lanes in each dimension of a product
_WIDTHS = (16, 32, 64, 128, 256)
_DEEP = 64  # lanes of the depth, beyond which a tile takes no second axis for more
_STAGES = (2, 3, 4, 5)


def ranked(kernel: Footprint, target: Target) -> list[Schedule]:
    """The fastest first. One that does not fit the GPU comes only if no other does."""
    traffic, tallies = Traffic(kernel), list[ProductTally]()
    for dims in dict.fromkeys(_tiles(Draft(kernel, target))):
        tile = ProductTile(traffic, target, dims)
        tallies += (ProductTally(tile, schedule) for schedule in _schedules(tile))
    least = min(tally.excess for tally in tallies)
    fitting = (tally for tally in tallies if tally.excess == least)
    return [t.schedule for t in sorted(fitting, key=lambda t: cost.total_us(t.demands(), PRICES))]


def _schedules(tile: ProductTile) -> Iterator[Schedule]:
    # Warps that share rows would each compute those rows' operand.
    is_large = tile.sides[0][0] >= 2 * tile.target.tensor_cores.rows
    warps, prefetch = (4, 8)[: 1 + is_large], (False, True)[: 1 + bool(tile.late)]
    # Under a mask from data `peel` makes three short loops, and each must first fill its stages.
    is_cut = tile.kernel.band and any(tail.limits for tail in tile.kernel.band.tails)
    stages = _STAGES[: 2 if is_cut else None] if tile.looped else (1,)
    for settings in product(warps, prefetch, stages):
        yield Schedule(tile.dims, *settings)


def _tiles(draft: Draft) -> Iterator[tuple[Dim, ...]]:
    kernel = draft.kernel
    groups = list(dict.fromkeys(crossing.own for crossing in kernel.crossings))
    depths = [product.own for product in kernel.products if product.is_scores]
    kept = []
    for axes in _by_role(kernel, draft.parallel):
        # A mask of attention is decided tile by tile only where the tile follows one axis.
        longest = max(axes, key=lambda axis: draft.most([axis]))
        own = [longest] if depths and draft.most([longest]) >= _WIDTHS[-1] else axes
        kept += [[draft.dim([axis], "grid", 1)] for axis in axes if axis not in own]
        kept.append(_kept(draft, own))

    def need_of_loop(own: Axes) -> tuple[bool, bool, int]:
        return (
            own not in depths,
            own == kernel.split,
            prod(ceil2(draft.most([axis])) for axis in own),
        )

    looped = max(groups, key=need_of_loop)
    instances = [draft.dim([axis], "grid", 1) for axis in sorted(kernel.picked)]
    for chosen, depth in product(product(*kept), _WIDTHS):
        combined = [d for own in groups for d in _combined(draft, own, depth * (own == looped))]
        dims = sorted(
            chosen, key=lambda dim: (dim.width > 1, dim.width < draft.target.tensor_cores.rows)
        )
        first = sum(dim.width == 1 for dim in dims) + 1
        yield (*instances, *dims[:first], *combined, *dims[first:])


def _by_role(kernel: Footprint, axes: Iterable[int]) -> list[list[int]]:
    """Groups the axes that the same operands have, and the same stores."""
    shapes = [side for p in kernel.products for side in (p.left, p.right)]
    shapes += [access.shape for access in kernel.accesses if access.stores]
    roles = defaultdict[object, list[int]](list)
    for axis in sorted(axes):
        roles[tuple(axis in shape for shape in shapes)].append(axis)
    return list(roles.values())


def _is_batch(kernel: Footprint, axis: int) -> bool:
    return any(axis in p.left & p.right - p.own for p in kernel.products)


def _has_reduced_neighbour(kernel: Footprint, axis: int) -> bool:
    """Whether its side of each product has the lanes of a reduction too, as that over a head."""
    reduced = frozenset().union(*kernel.combined)
    sides = (side - p.own for p in kernel.products for side in (p.left, p.right) if axis in side)
    return all(not reduced.isdisjoint(side) for side in sides)


def _kept(draft: Draft, axes: list[int]) -> list[Dim]:
    """The ways to cover them."""
    kernel, whole = draft.kernel, max(_LEAST, ceil2(draft.most(axes)))
    if any(axes[0] not in access.shape for access in kernel.accesses if access.stores):
        return [draft.dim(axes, "grid", whole)]  # a second program would repeat a store
    is_alone = _is_batch(kernel, axes[0]) or _has_reduced_neighbour(kernel, axes[0])
    widths = [1] if is_alone else [w for w in _WIDTHS if w <= whole]
    return [draft.dim(axes, "grid", width) for width in widths]


def _combined(draft: Draft, axes: Axes, lanes: int) -> list[Dim]:
    """Loops with so many `lanes` for each role, or a single tile if that is 0 or enough."""
    kernel, dims = draft.kernel, list[Dim]()
    least = max([_LEAST, *(p.least_depth for p in kernel.products if p.own == axes)])
    for role in _by_role(kernel, axes):
        if _is_batch(kernel, role[0]):
            dims.insert(0, draft.dim(role, "loop", 1))
            continue
        room = max(lanes, least) if lanes else 1 << 30
        groups, own = _flattened(kernel, role), list[Dim]()
        for group in reversed(groups):
            whole, is_last = ceil2(draft.most(group)), group is groups[0]
            whole = max(whole, is_last * least // prod(dim.width for dim in own))
            is_held = whole <= room and not (is_last and axes == kernel.split)
            own.insert(0, draft.dim(group, "held" if is_held else "loop", min(whole, room)))
            room = 1 if lanes and own[0].width >= _DEEP else room // own[0].width
        dims += own
    loops = [dim for dim in dims if dim.kind == "loop"]
    shared = dict(zip(loops, draft.shared_out(loops))) if axes == kernel.split else {}
    return [shared.get(dim, dim) for dim in dims]


def _flattened(kernel: Footprint, axes: list[int]) -> list[list[int]]:
    """As far as that hides from Triton neither which elements are adjacent, nor a guard's lanes."""
    sizes = {axis: kernel.sizes[axis] for axis in axes}
    loads = [access for access in kernel.accesses if not access.stores]
    ends = {group[-1] for load in loads for group in joined_axes(load.address, sizes)}
    guarded = {name for load in loads for margin in load.guards for name in margin.symbols}
    groups = [axes[:1]]
    for outer, inner in pairwise(axes):
        is_cut = outer in ends or not guarded.isdisjoint(map(AXIS, (outer, inner)))
        groups[-1:] = [groups[-1], [inner]] if is_cut else [[*groups[-1], inner]]
    return groups
