"""The cost model: how long a kernel takes, from the `Demands` that it makes on the GPU.

`targets/prices.py` has the price of each demand in microseconds. The resources work at once, so the
busiest one all but decides the time. `tile` counts the demands of each schedule that it considers.
`fuse` has no schedule yet, so it counts those that no schedule avoids, from a kernel's `Work`.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from pipeline.dialects.kern import ALIGNMENT, SIZE_MULTIPLE
from pipeline.symbolic import INF
from pipeline.targets.prices import OVERLAP, PRICES
from pipeline.targets.product_prices import GENERATED, LATE_LOADS, LIBRARY, Shares
from pipeline.targets.target import Target

INDEXED_INSTRUCTIONS = 6  # for an element of a pad, a `cat` or a gather: its address and its mask
MOST_STREAMS = 24  # tensors of which a thread's registers hold 8 elements each
FEW_ROWS = 32  # of a product that only waits for its weights
LONGEST_HELD_AXIS = 256  # of a product, whose tile has all of it while a loop takes another
LONGEST_HELD_ROW = 128  # of results that something else needs whole: a norm, or a second product

_DEEPEST = 1 << 15  # of a layer. A deeper product with few rows is a gradient of weights.
_TILE = 128  # rows and columns, of a typical product
_TRIP_BYTES = 5120  # that a program has in flight, in practice
_NARROW_SHARE = 0.6  # of those, where it loads one element at a time

Demands: TypeAlias = dict[str, dict[str, float]]  # by resource, then by what is counted


def busy_us(demands: Demands, prices: Demands = PRICES) -> dict[str, float]:
    """The time of each resource, were it the only one."""
    return {
        resource: sum(own[name] * counts[name] for name in own if name in counts)
        for resource, own in prices.items()
        if (counts := demands.get(resource))
    }


def total_us(demands: Demands, prices: Demands = PRICES) -> float:
    """Without the launch. The time that is `exposed` overlaps with nothing."""
    times = busy_us(demands, prices)
    exposed = times.pop("exposed", 0)
    return exposed + sum(time**OVERLAP for time in times.values()) ** (1 / OVERLAP)


@dataclass(frozen=True)
class Work:
    """What a kernel does."""

    bytes: float  # to and from memory
    points: float = 0
    instructions: float = 0  # at each point
    streams: int = 0  # the large tensors that it touches
    reduces: bool = False
    programs: float = INF  # that it has independent work for
    narrow: bool = False
    row: int = 0  # the points of a reduction whose result is used along the same row
    row_loads: int = 0  # the tensors that both passes over that row read
    row_bytes: float = 0  # of those, in all


def kernel_us(work: Work, target: Target) -> float:
    return target.launch_us + waiting_us(work.instructions) + running_us(work, target)


def waiting_us(instructions: float) -> float:
    """The time of one point alone, which is all that a tiny kernel takes."""
    return total_us({"latency": {"chain": instructions}})


def running_us(work: Work, target: Target) -> float:
    """What registers cannot hold moves again: spilled values, and rows that are too long."""
    moved = work.bytes * (1 + 2 * max(0, 1 - MOST_STREAMS / max(work.streams, 1)))
    reread = 0.0
    if work.row > longest_held_row(target, work.row_loads):
        at_once = min(1, target.multiprocessors * work.row / max(work.points, 1))
        reread = work.row_bytes * evicted(work.row_bytes * at_once, target)
    trip = _TRIP_BYTES * (_NARROW_SHARE if work.narrow else 1)
    warps = work.points / (target.warp * target.multiprocessors)
    memory = {"loads": moved / target.bytes_per_us, "reread": reread / target.bytes_per_us}
    demands = {
        "memory": memory,
        "issue": {"functions": warps * work.instructions},
        "latency": {"round trips": moved / work.programs / trip},
        "exposed": {"barred warps": memory["loads"] * work.reduces},
    }
    return total_us(demands)


def evicted(waiting_bytes: float, target: Target) -> float:
    """The share that L2 loses of rows that wait for a second pass. Each half of it keeps a copy."""
    return min(1, max(0, waiting_bytes / target.l2_bytes - 0.3) / 0.9)


def longest_held_row(target: Target, loads: int, value_bytes: int = 4) -> int:
    """Half of a multiprocessor's registers can hold values from one pass to the next."""
    return target.registers // 2 * 4 // value_bytes // (1, 1, 2, 2, 4)[min(loads, 4)]


def whole_row_programs(width: int) -> int:
    """Each multiprocessor's programs, for a kernel that reduces rows and sums columns too."""
    if width % SIZE_MULTIPLE:
        return ragged_row_programs(width).each
    return max(1, min(32 if width <= 256 else 8, 8192 // width))


class Waves(NamedTuple):
    each: int  # the programs that a multiprocessor runs
    at_once: int
    warps: int  # of each program


def ragged_row_programs(width: int) -> Waves:
    """For such a kernel with ragged rows. Registers allow few programs, so waves are whole."""
    if 16 < width <= 64:  # a row is about one warp wide, and a second warp would only add barriers
        return Waves(16, 16, 1)
    if width <= 512:
        return Waves(16 if width <= 256 else 8, 8, 2)
    if width <= 4096:
        return Waves(3, 3, 4) if width <= 3072 else Waves(2, 2, 4)
    return Waves(1, 1, 8 if width <= 8192 else 16)


def longest_nested_row(target: Target) -> int:
    """A row that is reduced in two ways is held beside the state of the second reduction."""
    return longest_held_row(target, 2)


class Product(NamedTuple):
    """A batch of matrix products, before any fusion."""

    batch: int
    rows: int
    depth: int
    columns: int
    element: int  # bytes
    alignment: int  # the bytes on which all rows begin, up to 16
    kind: str  # on the tensor "cores", "exact" in float32, or a depthwise "window"


def flops_per_us(target: Target, element: int, on_tensor_cores: bool) -> float:
    """The nominal speed of products. A multiprocessor's own 128 lanes run at about 1.7 GHz."""
    if on_tensor_cores:
        return target.tensor_cores.teraflops * 1e6 * 2 / element
    return target.multiprocessors * 128 * 2 * 1700


def product_us(product: Product, moved: int, target: Target, late: int = 0) -> float:
    """Of a generated kernel that moves so many bytes, and then waits for the `late` ones."""
    kind, is_thin = product.kind, product.rows <= 2 * FEW_ROWS and product.batch == 1
    kind = "few rows" if is_thin and kind == "cores" and product.depth <= _DEEPEST else kind
    shares = GENERATED["vector" if is_thin and product.rows == 1 else kind]
    narrowing = min(1, product.alignment / 8) if kind in ("cores", "few rows") else 1
    slowed = shares._replace(misaligned=shares.misaligned * narrowing)
    waiting = late / target.bytes_per_us * LATE_LOADS[product.depth > LONGEST_HELD_AXIS]
    return _product_us(product, moved, target, slowed) + waiting


def library_us(product: Product, moved: int, target: Target) -> float:
    """It may be given aligned copies."""
    shares, aligned = LIBRARY[product.kind], product._replace(alignment=ALIGNMENT)
    padded = _product_us(aligned, moved, target, shares) + 3 * kernel_us(Work(moved / 2), target)
    return min(padded, _product_us(product, moved, target, shares))


def _product_us(product: Product, moved: int, target: Target, shares: Shares) -> float:
    batch, rows, depth, columns, element, alignment, kind = product
    rate = flops_per_us(target, element, kind == "cores") * shares.cores
    rate *= 1 if alignment == ALIGNMENT else shares.misaligned
    multiplying = 2 * batch * rows * depth * columns / rate
    # The last tiles of the result leave multiprocessors idle, for as long as one tile takes.
    tile = 2 * min(rows, _TILE) * depth * min(columns, _TILE) / rate * target.multiprocessors
    moving = moved / target.bytes_per_us / shares.memory
    busy = (multiplying**OVERLAP + moving**OVERLAP) ** (1 / OVERLAP)
    return shares.fixed_us + busy + shares.idle * min(tile, 4 * multiplying)
