"""The order in which the compiler runs its passes."""

from pipeline import ir
from pipeline.dialects import kern
from pipeline.lower_to_ttir import LowerToTtir
from pipeline.pass_manager.base import Pass, Upstream
from pipeline.pass_manager.inserted import inserted_after, with_inserted
from pipeline.passes.batch_launches import BatchLaunches
from pipeline.passes.bufferize import Bufferize
from pipeline.passes.eliminate_masks import EliminateMasks
from pipeline.passes.fold_positions import FoldPositions
from pipeline.passes.fuse import Fuse
from pipeline.passes.lower_indices import LowerIndices
from pipeline.passes.overwrite_inputs import OverwriteInputs
from pipeline.passes.pack_loads import PackLoads
from pipeline.passes.peel import Peel
from pipeline.passes.reduce_by_rows import ReduceByRows
from pipeline.passes.scalar_analysis import ScalarAnalysis
from pipeline.passes.tile import Tile
from pipeline.targets.target import DEFAULT, Target, describe

_CLEAN_UP = (Upstream("canonicalize"), Upstream("cse"))


def graph_passes(target: str, remarks: bool = False) -> list[Pass]:
    """From an imported graph to a host function and untiled kernels."""
    return inserted_after("import") + with_inserted(_graph_passes(describe(target), remarks), ())


def kernel_passes(
    target: str, choice: int = 0, remarks: bool = False, shown: bool = True
) -> list[Pass]:
    """From untiled kernels to TTIR, with the schedule of the number `choice`.

    No pass reads the marks of `scalar-analysis`, so it runs only if the IR is `shown` or a pass of
    the user's follows it.
    """
    passes = _kernel_passes(describe(target), choice, remarks)
    if not shown and not inserted_after(ScalarAnalysis.name):
        passes.remove(ScalarAnalysis())
    return with_inserted(passes, (step.name for step in _graph_passes(DEFAULT, remarks)))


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


def own_passes() -> list[Pass]:
    """All of them, without the user's."""
    return _graph_passes(DEFAULT, False) + _kernel_passes(DEFAULT, 0, False)


def stage_names() -> list[str]:
    return list(dict.fromkeys(["import", *(step.name for step in own_passes())]))


def _graph_passes(target: Target, remarks: bool) -> list[Pass]:
    return [
        FoldPositions(),
        ReduceByRows(target),
        Upstream("cse"),
        Fuse(target, remarks),
        OverwriteInputs(),
        BatchLaunches(),
        Bufferize(),
    ]


def _kernel_passes(target: Target, choice: int, remarks: bool) -> list[Pass]:
    return [
        PackLoads(),
        Tile(target, choice, remarks),
        *_CLEAN_UP,
        Peel(target),
        ScalarAnalysis(),
        EliminateMasks(remarks),
        LowerIndices(target),
        *_CLEAN_UP,
        Upstream("loop-invariant-code-motion"),
        LowerToTtir(target),
        Upstream("cse"),
    ]
