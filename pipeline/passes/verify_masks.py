"""Proves with z3 that what the compiler would do to the masks and indices of this IR is right.

The passes that the IR still needs run on a copy, and `pipeline.proofs` compares each kernel before
and after each of them. The IR itself does not change. Whatever is refuted, reaches z3's `limit` or
has no meaning to the checker is an error at its op. docs/proofs.md lists the obligations.
"""

from dataclasses import dataclass

from pipeline import ir
from pipeline.analysis.ranges import Ranges
from pipeline.pass_manager.base import KernelPass, Pass
from pipeline.passes.order import graph_passes, remaining_kernel_passes
from pipeline.passes.tile import Tile
from pipeline.passes.tile.witness import Witness
from pipeline.proofs import claims, machine, reading, rewrites, tiling
from pipeline.proofs.ledger import Ledger, UnmodelledError
from pipeline.proofs.solver import DEFAULT_LIMIT, import_z3
from pipeline.targets.target import DEFAULT, Target

_COMPARED = ("peel", "eliminate-masks", "lower-indices")
_TRUSTED = ("pack-loads", "scalar-analysis")  # the first comes before there is any mask of a tile
_UNKNOWN_PASS = (
    "a pass that the proofs do not know. If it changes only masks and indices, add its name to "
    "`_COMPARED` in passes/verify_masks.py. If it changes the arithmetic on data, move it to the "
    "graph's list in passes/order.py, after `fuse`"
)


@dataclass(frozen=True)
class VerifyMasks(Pass):
    """Proves the removal of masks, and the rewriting and narrowing of indices, with z3."""

    name = "verify-masks"
    target: Target = DEFAULT
    choice: int = 0  # as for `tile`
    limit: int = DEFAULT_LIMIT  # z3's steps for each obligation

    def run(self, module: ir.Module) -> None:
        import_z3()
        copy = ir.new_module(*ir.ops(module.body))
        if any(op.name.startswith("graph.") for op in ir.walk(copy.operation)):
            for step in graph_passes(self.target.name):
                step.run(copy)
        errors = []
        for kernel in ir.top_level(copy, "kern.func"):
            findings = self.prove(kernel).findings
            for finding in findings:
                finding.location.emit_error(finding.message)
            count = f"{len(findings)} obligation" + "s" * (len(findings) > 1)
            errors += [(kernel, f"has {count} that could not be proved")] if findings else []
        for kernel, message in errors[:-1]:
            kernel.location.emit_error(f"'{kernel.name}' op {message}")
        if errors:
            raise ir.error(*errors[-1])

    def prove(self, kernel: ir.Op) -> Ledger:
        """What was proved of one kernel, and what was not."""
        ledger, module = Ledger(self.limit), ir.new_module(kernel)
        steps = remaining_kernel_passes([kernel], self.target.name, self.choice)
        try:
            ledger.settle(machine.of_input(kernel))
            for step in steps:
                if ledger.findings:  # each pass relies on what came before
                    break
                ledger.stage = step.name
                _run_checked(step, module, ledger)
        except UnmodelledError as error:
            ledger.findings.append(error.finding(ledger.stage))
        return ledger


def _function(module: ir.Module) -> ir.Op:
    (function,) = ir.ops(module.body)
    return function


def _run_checked(step: Pass, module: ir.Module, ledger: Ledger) -> None:
    """Runs a pass on a module of one kernel. MLIR's own passes are trusted."""
    if not isinstance(step, KernelPass) or step.name in _TRUSTED:
        step.run(module)
        return
    if step.name in _COMPARED:
        reading.mark(_function(module))
    before = ir.new_module(_function(module))
    step.run(module)
    old, new = _function(before), _function(module)
    if isinstance(step, Tile):
        _check_tiling(step, before, new, ledger)
    elif step.name == "lower-to-ttir":
        claims.check(old, new, ledger)
    elif step.name in _COMPARED:
        rewrites.check(old, new, ledger)
        reading.unmark(new)
    else:
        raise UnmodelledError(old, _UNKNOWN_PASS)


def _check_tiling(step: Tile, module: ir.Module, tiled: ir.Op, ledger: Ledger) -> None:
    """Tiles the kernel once more, this time with a witness."""
    kernel = _function(module)
    ranges = Ranges(kernel)
    witness = Witness(kernel, ranges, step.plan(kernel, ranges))
    if ir.text(ir.new_module(witness.tiled)) != ir.text(ir.new_module(tiled)):
        raise UnmodelledError(kernel, "a tiling that has no witness")
    tiling.check(kernel, witness.tiled, witness.sites, ledger)
