"""Packs temporaries into one workspace, whose sizes are known only at run time.

Packing the typical sizes fixes an order. At run time each block begins where those end that are
below it and alive with it, which is right for any sizes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pipeline.symbolic import Bounds, Expr


@dataclass(eq=False)
class Block:
    name: str
    size: Expr  # in bytes
    first: int  # the steps between which it is alive, both included
    last: int

    def meets(self, other: "Block") -> bool:
        return self.first <= other.last and other.first <= self.last


def pack(blocks: Iterable[Block], bounds: Bounds) -> Iterator[tuple[Block, list[Block]]]:
    """Each block, from the bottom up, with the blocks that it must lie above."""
    sizes = {block: max(bounds.hint(block.size), 1) for block in blocks}
    offsets: dict[Block, int] = {}
    for block in sorted(sizes, key=lambda block: -sizes[block]):
        offset = 0
        for other in sorted(filter(block.meets, offsets), key=offsets.__getitem__):
            if offset + sizes[block] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[block] = offset
    order = sorted(offsets, key=offsets.__getitem__)
    for at, block in enumerate(order):
        yield block, list(filter(block.meets, order[:at]))
