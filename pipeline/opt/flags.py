"""The command line. Whatever looks like a flag and is not declared here names a pass."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from pipeline.opt import pipelines, source
from pipeline.opt.diagnostics import Diagnostic, Failure
from pipeline.pass_manager.base import Pass
from pipeline.targets.target import describe

COMMAND_LINE = "<command line>"

# By group: each flag, with a placeholder if it takes a value, and what it does.
_FLAGS = {
    "input and output": {
        "allow-unregistered-dialect": "accept ops of unknown dialects",
        "emit=ttir|ttgir|ptx|cubin": "also run what the input still needs, and write its kernels",
        "target=GPU": "the GPU for --emit and for passes (default: sm_90)",
        "kernel=NAME": "the one kernel that --emit writes",
        "emit-bytecode": "write MLIR bytecode",
    },
    "pipelines": {
        "pass-pipeline=TEXT": "run, for example, 'builtin.module(tile{choice=1},kern.func(cse))'",
        "dump-pass-pipeline": "print the pipeline before it runs",
    },
    "discovery": {
        "help": "print this and exit",
        "version": "print the versions and exit",
        "list-passes": "print the passes with their options and exit",
        "show-dialects": "print the dialects and exit",
    },
    "testing": {
        "split-input-file": f"treat the parts between '{source.SPLIT_MARKER}' lines separately",
        "verify-diagnostics": "match diagnostics to expected-* comments",
        "verify-each": "verify after each pass (the default; turn off with =false)",
    },
    "printing": {
        "name-values": "name each value after its op, as in %%lane or %%load",
        "readable": "print a short view for reading only, which does not parse",
        "mlir-print-op-generic": "print every op in generic form",
        "mlir-print-debuginfo": "print source locations",
        "mlir-print-local-scope": "print locations and attributes in place, with no aliases",
    },
    "dumps, to standard error": {
        "mlir-print-ir-before=PASSES": "before each of these passes",
        "mlir-print-ir-after=PASSES": "after each of these passes",
        "mlir-print-ir-before-all": "before every pass",
        "mlir-print-ir-after-all": "after every pass",
        "mlir-print-ir-after-change": "only after a pass that changed the IR",
        "mlir-print-ir-after-failure": "after a pass that failed",
        "mlir-print-ir-module-scope": "dump the whole module (always so)",
        "mlir-print-ir-tree-dir=FOLDER": "write the dumps to numbered files instead",
    },
    "debugging": {
        "mlir-timing": "report the time of each step",
        "mlir-pass-statistics": "report the ops that each pass added and removed",
        "mlir-disable-threading": "use one thread (always so)",
        "debug-only=NAMES": "show the debug log of these modules of the package, such as 'opt'",
        "mlir-pass-pipeline-crash-reproducer=FILE": "if a pass fails, write its input there",
        "run-reproducer": "run the pipeline that such a file holds",
    },
}
_TAKES_VALUE = {flag.partition("=")[0]: "=" in flag for group in _FLAGS.values() for flag in group}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Failure(Diagnostic(message))


def parser() -> argparse.ArgumentParser:
    made = _Parser(
        "pipeline-opt",
        usage="%(prog)s [flags] [--PASS[='key=value ...']]... [file]",
        description="Reads MLIR, verifies it, runs passes in the order given, and prints it.\n"
        f"The input may have {source.MAX_BYTES >> 20} MiB and {source.MAX_NESTING} nested levels.",
        epilog=pipelines.listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    made.add_argument("file", nargs="?", default="-", help="the input (default: standard input)")
    made.add_argument("-o", dest="output", metavar="FILE", default="-", help="the output")
    for title, flags in _FLAGS.items():
        group = made.add_argument_group(title)
        for flag, purpose in flags.items():
            name, _, value = flag.partition("=")
            if value.isupper():
                action = "append" if value.endswith("S") else "store"
                group.add_argument(f"--{name}", metavar=value, action=action, help=purpose)
            elif value:
                group.add_argument(f"--{name}", choices=value.split("|"), help=purpose)
            else:
                group.add_argument(f"--{name}", action="store_true", help=purpose)
    made.set_defaults(target="sm_90", verify_each=True)
    return made


def names_in(values: Sequence[str] | None) -> list[str]:
    """The names of a flag that takes a list with commas, and may be repeated."""
    return [name for value in values or () for name in value.split(",")]


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[Pass]]:
    """The flags, and the passes that they ask for. As in LLVM, one dash does as well as two."""
    declared, pass_flags, switches, offset = [], [], {}, 0
    for word in argv:
        name, equals, value = ("help" if word == "-h" else word.lstrip("-")).partition("=")
        if not re.match(r"--?\w", word):
            declared.append(word)
        elif name == "o" or _TAKES_VALUE.get(name):
            declared.append(f"{'-' if name == 'o' else '--'}{name}{equals}{value}")
        elif name not in _TAKES_VALUE:
            pass_flags.append((word, offset))
        elif value.lower() in pipelines.BOOLEANS:
            switches[name.replace("-", "_")] = pipelines.BOOLEANS[value.lower()]
        else:
            raise Failure(Diagnostic(f"--{name} takes true or false, not '{value}'"))
        offset += len(word) + 1
    flags = parser().parse_args(declared)
    vars(flags).update(switches)
    try:
        describe(flags.target)
    except ValueError as error:
        raise Failure(Diagnostic(str(error))) from None
    reader = pipelines.Reader(COMMAND_LINE, " ".join(argv), flags.target)
    passes = [reader.flag(word, offset, list(_TAKES_VALUE)) for word, offset in pass_flags]
    for name in names_in(flags.mlir_print_ir_before) + names_in(flags.mlir_print_ir_after):
        reader.flag(name, reader.text.find(name), ())
    _refuse_conflicts(flags, bool(passes))
    if flags.pass_pipeline is not None:
        passes = pipelines.Reader("<pass-pipeline>", flags.pass_pipeline, flags.target).pipeline()
    return flags, passes


def is_binary(flags: argparse.Namespace) -> bool:
    return flags.emit == "cubin" or flags.emit_bytecode


def _refuse_conflicts(flags: argparse.Namespace, has_pass_flags: bool) -> None:
    sources = has_pass_flags + (flags.pass_pipeline is not None) + flags.run_reproducer
    conflicts = {
        "give only one of pass flags, --pass-pipeline and --run-reproducer": sources > 1,
        "give only one of --emit and --emit-bytecode": flags.emit and flags.emit_bytecode,
        "--readable shows neither locations nor the generic form": flags.readable
        and (flags.mlir_print_debuginfo or flags.mlir_print_op_generic),
        "--kernel needs --emit": flags.kernel and not flags.emit,
        "binary output cannot hold the parts of --split-input-file": flags.split_input_file
        and is_binary(flags),
    }
    for message, holds in conflicts.items():
        if holds:
            raise Failure(Diagnostic(message))
