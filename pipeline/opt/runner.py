"""Runs passes, with the dumps, checks and reports that the flags ask for."""

import logging
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline import ir, readable
from pipeline.errors import InvalidIRError, UnsupportedError
from pipeline.opt import diagnostics
from pipeline.opt.diagnostics import Diagnostic, Failure
from pipeline.opt.flags import names_in
from pipeline.opt.pipelines import name_of
from pipeline.pass_manager.base import Pass
from pipeline.pass_manager.text import pipeline_text, reproducer, text_of

_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, flags: Namespace, file: str) -> None:
        self.flags, self.file = flags, file
        self._seconds: list[tuple[str, float]] = []
        self._statistics: list[str] = []
        self._dumps = 0

    def text(self, module: ir.Module, is_valid: bool = True) -> str:
        flags = self.flags
        if flags.readable and is_valid:
            return readable.view(module).rstrip("\n")
        printer = readable.named if flags.name_values and is_valid else ir.text
        return printer(
            module,
            flags.mlir_print_debuginfo,
            print_generic_op_form=flags.mlir_print_op_generic or not is_valid,
            use_local_scope=flags.mlir_print_local_scope,
        ).rstrip("\n")

    @contextmanager
    def timed(self, label: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds.append((label, time.perf_counter() - start))

    def run(self, module: ir.Module, passes: Sequence[Pass]) -> None:
        flags = self.flags
        if flags.dump_pass_pipeline:
            print(pipeline_text(passes), file=sys.stderr)
        before, after = names_in(flags.mlir_print_ir_before), names_in(flags.mlir_print_ir_after)
        on_change = flags.mlir_print_ir_after_change
        after_all = flags.mlir_print_ir_after_all or (on_change and not after)
        for step in passes:
            name = name_of(step)
            if flags.mlir_print_ir_before_all or name in before:
                self._dump("Before", name, self.text(module))
            old = self.text(module) if on_change else None
            counts = _op_counts(module) if flags.mlir_pass_statistics else None
            self._run_one(module, step)
            if counts is not None:
                self._count(name, counts, _op_counts(module))
            if (after_all or name in after) and (new := self.text(module)) != old:
                self._dump("After", name, new)

    def report(self) -> None:
        if self.flags.mlir_pass_statistics:
            print("Pass statistics report", *self._statistics, sep="\n", file=sys.stderr)
        if self.flags.mlir_timing:
            total = sum(seconds for _, seconds in self._seconds)
            print("Execution time report", file=sys.stderr)
            for label, seconds in (*self._seconds, ("Total", total)):
                print(f"  {seconds:8.4f} s {seconds / (total or 1):7.1%}  {label}", file=sys.stderr)

    def _run_one(self, module: ir.Module, step: Pass) -> None:
        path = self.flags.mlir_pass_pipeline_crash_reproducer
        given = ir.text(module, locations=True) if path else ""
        _log.debug("running %s", text_of(step))
        try:
            self._apply(module, step)
        except Failure as failure:
            if self.flags.mlir_print_ir_after_failure:
                self._dump("After", f"{name_of(step)} Failed", self.text(module, is_valid=False))
            if not path:
                raise
            Path(path).write_text(reproducer(given, [step]), "utf-8")
            note = Diagnostic(f"--run-reproducer replays this from '{path}'", severity="note")
            raise Failure(*failure.diagnostics, note) from None

    def _apply(self, module: ir.Module, step: Pass) -> None:
        name = name_of(step)
        first = next(iter(ir.ops(module.body)), module.operation)
        crash = diagnostics.at(first, "")  # now, since a pass that fails may have erased the op
        place = crash.file, crash.line, crash.column
        try:
            with self.timed(name):
                step.run(module)
        except InvalidIRError as error:
            raise Failure(*diagnostics.from_error(error, self.file)) from None
        except UnsupportedError as error:
            raise Failure(Diagnostic(f"'{name}' cannot handle this: {error}", *place)) from None
        except Exception as error:
            _log.debug("%s failed", name, exc_info=True)
            message = (
                f"the pass '{name}' failed with {type(error).__name__}: {error}\n"
                "The IR breaks an assumption that no verifier checks, or the pass has a bug. "
                "--debug-only=opt shows where."
            )
            raise Failure(Diagnostic(message, *place)) from None
        if not self.flags.verify_each:
            return
        try:
            with self.timed("(verifier)"):
                ir.verify(module)
        except InvalidIRError as error:
            note = Diagnostic(f"the pass '{name}' left this invalid IR", *place, "note")
            raise Failure(*diagnostics.from_error(error, self.file), note) from None

    def _dump(self, when: str, name: str, text: str) -> None:
        dump = f"// -----// IR Dump {when} {name} //----- //\n{text}\n"
        if not self.flags.mlir_print_ir_tree_dir:
            print(dump, file=sys.stderr, flush=True)
            return
        folder = Path(self.flags.mlir_print_ir_tree_dir)
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"{self._dumps:02} {when} {name}".lower().replace(" ", "_")
        (folder / f"{stem}.mlir").write_text(dump, "utf-8")
        self._dumps += 1

    def _count(self, name: str, old: Counter[str], new: Counter[str]) -> None:
        self._statistics.append(f"  {name}: {old.total()} ops -> {new.total()}")
        changes = {op: new[op] - old[op] for op in sorted(old | new)}
        self._statistics += [f"    {change:+6} {op}" for op, change in changes.items() if change]


def _op_counts(module: ir.Module) -> Counter[str]:
    return Counter(op.name for op in ir.walk(module.operation))
