"""One run of the tool, from its arguments to its exit status."""

import io
import logging
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from pipeline import ir
from pipeline.errors import InvalidIRError
from pipeline.opt import diagnostics, emit, pipelines
from pipeline.opt import flags as command_line
from pipeline.opt.diagnostics import Diagnostic, Failure
from pipeline.opt.runner import Runner
from pipeline.opt.source import SPLIT_MARKER, Source, read
from pipeline.pass_manager.base import Pass

_SEPARATOR = f"{SPLIT_MARKER}\n".encode()


def run(argv: Sequence[str]) -> int:
    with ir.session() as context:
        try:
            flags, passes = command_line.parse(argv)
            if answer := _answer(flags):
                print(answer)
                return 0
            context.allow_unregistered_dialects = flags.allow_unregistered_dialect
            for name in command_line.names_in(flags.debug_only):
                logging.basicConfig(format="[%(name)s] %(message)s")
                logging.getLogger(f"pipeline.{name}").setLevel(logging.DEBUG)
            return _process(flags, passes, context)
        except Failure as failure:
            problems = failure.diagnostics
        except OSError as error:
            problems = (Diagnostic(f"cannot write '{error.filename or '-'}': {error.strerror}"),)
        except Exception as error:
            logging.getLogger(__name__).debug("failed", exc_info=True)
            problems = (Diagnostic(f"{type(error).__name__}: {error}"),)
        finally:
            context.allow_unregistered_dialects = False
    for problem in problems:
        print(problem.render(), file=sys.stderr)
    return 1


def _answer(flags: Namespace) -> str | None:
    """The reply to a flag that reads no input."""
    if flags.help:
        return command_line.parser().format_help()
    if flags.version:
        ours, bindings = map(_version, ("torch-ttir-pipeline", "torch-mlir"))
        return f"pipeline-opt {ours} (MLIR from torch-mlir {bindings})"
    if flags.list_passes:
        return pipelines.listing()
    if flags.show_dialects:
        names = sorted(("builtin", *ir.DIALECTS, *ir.UPSTREAM_DIALECTS))
        return f"Available Dialects: {','.join(names)}"
    return None


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _process(flags: Namespace, passes: list[Pass], context: Any) -> int:
    if command_line.is_binary(flags) and flags.output == "-" and sys.stdout.isatty():
        raise Failure(Diagnostic("the output is binary; name a file for it with -o"))
    source = read(flags.file)
    if flags.run_reproducer:
        if source.pipeline is None:
            raise Failure(Diagnostic("the input is not a reproducer", source.name, 1, 1))
        passes = pipelines.Reader("<reproducer>", source.pipeline, flags.target).pipeline()
    runner, outputs, failed = Runner(flags, source.name), [], False
    for part in source.parts(flags.split_input_file):
        output, produced = _diagnosed(source, part, passes, runner, context)
        if flags.verify_diagnostics:
            produced = diagnostics.mismatches(produced, source.name, source.lines, part)
        for diagnostic in produced:
            print(diagnostic.render(source.name, source.lines), file=sys.stderr)
            failed |= diagnostic.severity == "error"
        outputs.append(output)
    runner.report()
    if flags.output == "-":
        sys.stdout.buffer.write(_SEPARATOR.join(outputs))
        sys.stdout.buffer.flush()
    elif not failed:
        Path(flags.output).write_bytes(_SEPARATOR.join(outputs))
    return int(failed)


def _diagnosed(
    source: Source, part: range, passes: list[Pass], runner: Runner, context: Any
) -> tuple[bytes, list[Diagnostic]]:
    """A part's output, which is empty after an error, and all that was reported of it."""
    produced: list[Diagnostic] = []

    def collect(reported: Any) -> bool:
        produced.extend(diagnostics.from_mlir(reported, source.name))
        return True

    with context.attach_diagnostic_handler(collect):
        try:
            with runner.timed("(parser)"):
                module = source.parse(part)
            return _output(module, passes, runner), produced
        except InvalidIRError as error:
            return b"", produced + diagnostics.from_error(error, source.name)
        except Failure as failure:
            return b"", [*produced, *failure.diagnostics]


def _output(module: ir.Module, passes: list[Pass], runner: Runner) -> bytes:
    flags = runner.flags
    if passes or not flags.emit:
        runner.run(module, passes)
    if flags.emit_bytecode:
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
        return stream.getvalue()
    if not flags.emit:
        return f"{runner.text(module)}\n".encode()
    runner.run(module, emit.remaining_passes(module, flags.target))
    kernels = emit.kernel_modules(module, flags.kernel, only_one=flags.emit == "cubin")
    if flags.emit == "ttir":
        return _SEPARATOR.join(f"{runner.text(kernel)}\n".encode() for kernel in kernels)
    with runner.timed("(Triton)"):
        return _SEPARATOR.join(emit.compiled(k, flags.emit, flags.target) for k in kernels)
