"""Every pass by name, and the order in which the compiler runs them."""

from pipeline import ir
from pipeline.dialects import kern
from pipeline.lower_to_ttir import LowerToTtir
from pipeline.passes.base import Pass, Upstream
from pipeline.passes.batch_launches import BatchLaunches
from pipeline.passes.bufferize import Bufferize
from pipeline.passes.eliminate_masks import EliminateMasks
from pipeline.passes.fuse import Fuse
from pipeline.passes.inserted import inserted_after, with_inserted
from pipeline.passes.lower_indices import LowerIndices
from pipeline.passes.overwrite_inputs import OverwriteInputs
from pipeline.passes.peel import Peel
from pipeline.passes.print_ranges import PrintRanges
from pipeline.passes.scalar_analysis import ScalarAnalysis
from pipeline.passes.tile import Tile
from pipeline.passes.verify_masks import VerifyMasks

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
        VerifyMasks,
    )
}
_CLEAN_UP = (Upstream("canonicalize"), Upstream("cse"))


def graph_passes(target: str, remarks: bool = False) -> list[Pass]:
    """From an imported graph to a host function and untiled kernels."""
    return inserted_after("import") + with_inserted(_graph_passes(target, remarks), ())


def kernel_passes(target: str, choice: int = 0, remarks: bool = False) -> list[Pass]:
    """From untiled kernels to TTIR, with the schedule that the cost model ranks at `choice`."""
    earlier = (step.name for step in _graph_passes(target, remarks))
    return with_inserted(_kernel_passes(target, choice, remarks), earlier)


def remaining_kernel_passes(kernels: list[ir.Op], target: str, choice: int = 0) -> list[Pass]:
    """From the level of the least lowered of `kernels`."""
    passes = kernel_passes(target, choice)
    if not all(map(kern.is_tiled, kernels)):
        return passes
    values = (result for kernel in kernels for op in ir.walk(kernel) for result in op.results)
    arguments = (argument for kernel in kernels for argument in ir.body(kernel).arguments)
    has_indices = any(ir.type_of(value) == "index" for value in (*values, *arguments))
    done = "tile" if has_indices else "lower-indices"
    return passes[[step.name for step in passes].index(done) + 1 :]


def stage_names() -> list[str]:
    """The import, and each pass of the compiler's own."""
    passes = _graph_passes("", False) + _kernel_passes("", 0, False)
    return list(dict.fromkeys(["import", *(step.name for step in passes)]))


def _graph_passes(target: str, remarks: bool) -> list[Pass]:
    return [Upstream("cse"), Fuse(target, remarks), OverwriteInputs(), BatchLaunches(), Bufferize()]


def _kernel_passes(target: str, choice: int, remarks: bool) -> list[Pass]:
    return [
        Tile(target, choice, remarks),
        *_CLEAN_UP,
        Peel(),
        ScalarAnalysis(),
        EliminateMasks(remarks),
        LowerIndices(),
        *_CLEAN_UP,
        Upstream("loop-invariant-code-motion"),
        LowerToTtir(),
        Upstream("cse"),
    ]
