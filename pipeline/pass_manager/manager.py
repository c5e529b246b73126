"""Runs passes for the compiler, and finds the one to blame for a failure.

`PIPELINE_VERIFY=1` verifies the IR after every pass.
"""

import logging
import os
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pipeline import failures, ir, readable
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.pass_manager.base import Pass
from pipeline.pass_manager.inserted import UserPass, UserPassError
from pipeline.pass_manager.text import reproducer

log = logging.getLogger(__name__)


def run_passes(
    module: ir.Module,
    start: str,
    passes: Sequence[Pass],
    dump_folder: Path | None = None,
    read: Callable[[ir.Module], Any] = lambda module: None,
    text: str | None = None,
) -> Any:
    """`start` names the stage that made `module`. Returns what `read` makes of the result.

    A failure is traced from the module's `text`, which a caller that has it may pass.
    """
    verify = os.environ.get("PIPELINE_VERIFY", "0") not in ("", "0")
    given = text or ir.text(module, locations=True)
    for number, step in enumerate([None, *passes]):
        name, began = step.name if step else start, time.perf_counter()
        try:
            if step:
                step.run(module)
            if verify:
                ir.verify(module)
        except (UnsupportedError, UserPassError):
            raise
        except Exception as failure:
            raise _blame(given, start, passes[:number], failure) from failure
        log.debug("%s took %.1f ms", name, 1e3 * (time.perf_counter() - began))
        if dump_folder:
            dump = dump_folder / f"{number:02}_{name}.mlir"
            dump.write_text(readable.named(module, locations=True), "utf-8")
    try:
        return read(module)
    except Exception as failure:
        raise _blame(given, start, passes, failure) from failure


def _blame(given: str, start: str, passes: Sequence[Pass], failure: Exception) -> PipelineError:
    """Runs `passes` on `given` again, verifying: a failure may stem from an earlier pass's IR."""
    name, before, culprits = start, given, list[Pass]()
    try:
        module = ir.parse(given)
        for step in passes:
            name, before, culprits = step.name, ir.text(module, locations=True), [step]
            step.run(module)
            ir.verify(module)
    except Exception as again:
        failure = again
    lines = _line_at_work(failure) or failures.lines_in(before)
    what = f"the stage '{name}' failed with {type(failure).__name__}: {failure}"
    replay = reproducer(before, [step for step in culprits if not isinstance(step, UserPass)])
    return failures.internal_error(what, lines, replay, "--run-reproducer")


def _line_at_work(failure: Exception) -> list[str]:
    """The source line of what the innermost frame had in hand.

    Ops are not asked for theirs, since the pass may have erased them.
    """
    for frame, _ in reversed(list(traceback.walk_tb(failure.__traceback__))):
        for local in reversed(list(frame.f_locals.values())):
            if type(local).__module__.startswith("pipeline."):
                local = getattr(local, "location", None)
            if isinstance(local, ir.Location) and (source := ir.source_of(local))[1]:
                return [f"{source[1]}:{source[2]}"]
    return []
