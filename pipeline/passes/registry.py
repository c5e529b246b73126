"""Every pass by name, for `pipeline-opt` and the reference."""

from pipeline.pass_manager.base import Pass, Upstream
from pipeline.passes.order import own_passes
from pipeline.passes.print_ranges import PrintRanges
from pipeline.passes.verify_masks import VerifyMasks

# Those in the compiler's order are found there. These two run only on request.
PASSES: dict[str, type[Pass]] = {
    step.name: type(step)
    for step in (*own_passes(), PrintRanges(), VerifyMasks())
    if not isinstance(step, Upstream)
}
