"""Says what a product with few rows should ask L2 for, before it waits for the kernel in front.

That pays only if all its programs start at once, and L2 keeps what they ask for until they read it.
"""

from collections import Counter
from math import inf

from pipeline import cost, ir, symbolic
from pipeline.analysis.footprint import Footprint
from pipeline.dialects.kern import ALIGNMENT
from pipeline.dialects.symbols import AXIS, only
from pipeline.passes.tile.layout import Layout
from pipeline.targets.target import Target

_LEAST_BYTES = 1 << 20  # of one matrix
_LEAST_SHARE = 0.8  # of all that the kernel moves
_AT_ONCE = 8  # programs on a multiprocessor
_FITTING, _ASKED = 0.7, 1 / 3  # shares of L2: the most weights, and the most that is asked for


def early_requests(kernel: Footprint, layout: Layout, target: Target) -> list[int]:
    """For each weight: its argument, the programs, each one's share, and the bytes it asks for."""
    weights, programs = weights_of(kernel), kernel.most(symbolic.product(layout.grid))
    if layout.backwards or not starts_at_once(weights, programs, target):
        return []
    requests = []
    for pointer, size in weights.items():
        share = size // programs
        asked = min(share, int(_ASKED * target.l2_bytes) // programs // len(weights))
        number = ir.mlir.BlockArgument(pointer).arg_number
        requests += [number, programs, share - share % ALIGNMENT, asked - asked % ALIGNMENT]
    return requests


def starts_at_once(weights: dict[ir.Value, int], programs: int, target: Target) -> bool:
    fits = sum(weights.values()) <= _FITTING * target.l2_bytes
    return fits and programs <= _AT_ONCE * target.multiprocessors


def weights_of(kernel: Footprint) -> dict[ir.Value, int]:
    """The bytes of each large matrix that is read whole, if they are nearly all that is moved."""
    read: Counter[ir.Value] = Counter()
    spans: dict[ir.Value, float] = {}
    for access in kernel.accesses:
        is_plain = access.aligned and not (access.stores or access.guards or access.irregular)
        is_plain &= only(access.address.symbols, AXIS) and not ir.definition(access.pointer)
        is_plain &= all(kernel.sizes[axis].constant for axis in access.axes)
        end = (kernel.bounds.interval(access.address)[1] + 1) * access.element if is_plain else inf
        read[access.pointer] += kernel.bytes(access)
        spans[access.pointer] = max(spans.get(access.pointer, 0), end)
    whole = {pointer: n for pointer, n in read.items() if _LEAST_BYTES <= n == spans[pointer]}
    has_vector = any(not a.stores and a.axes in kernel.combined for a in kernel.accesses)
    sides = (side for p in kernel.products for side in (p.left - p.right, p.right - p.left))
    is_thin = has_vector or any(kernel.points(side) <= 2 * cost.FEW_ROWS for side in sides)
    return whole if is_thin and sum(whole.values()) > _LEAST_SHARE * read.total() else {}
