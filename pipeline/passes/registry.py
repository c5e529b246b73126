"""Every pass by name, and the order in which the compiler runs them."""

from pipeline.lower_to_ttir import LowerToTtir
from pipeline.passes.base import Pass, Upstream
from pipeline.passes.batch_launches import BatchLaunches
from pipeline.passes.bufferize import Bufferize
from pipeline.passes.eliminate_masks import EliminateMasks
from pipeline.passes.fuse import Fuse
from pipeline.passes.lower_indices import LowerIndices
from pipeline.passes.overwrite_inputs import OverwriteInputs
from pipeline.passes.peel import Peel
from pipeline.passes.print_ranges import PrintRanges
from pipeline.passes.scalar_analysis import ScalarAnalysis
from pipeline.passes.tile import Tile

PASSES: dict[str, type[Pass]] = {
    cls.name: cls
    for cls in (
        Fuse,
        OverwriteInputs,
        BatchLaunches,
        Bufferize,
        Tile,
        Peel,
        ScalarAnalysis,
        PrintRanges,
        EliminateMasks,
        LowerIndices,
        LowerToTtir,
    )
}
_CLEAN_UP = (Upstream("canonicalize"), Upstream("cse"))


def graph_passes(target: str) -> list[Pass]:
    """From an imported graph to a host function and untiled kernels."""
    return [Upstream("cse"), Fuse(target), OverwriteInputs(), BatchLaunches(), Bufferize()]


def kernel_passes(target: str, choice: int = 0) -> list[Pass]:
    """From untiled kernels to TTIR, with the schedule that the cost model ranks at `choice`."""
    return [
        Tile(target, choice),
        *_CLEAN_UP,
        Peel(),
        ScalarAnalysis(),
        EliminateMasks(),
        LowerIndices(),
        *_CLEAN_UP,
        Upstream("loop-invariant-code-motion"),
        LowerToTtir(),
        Upstream("cse"),
    ]
