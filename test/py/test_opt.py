"""`pipeline-opt` as a command: inputs, flags, errors and exit statuses. test/lit has the passes."""

import codecs
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from pipeline.opt import driver, source
from pipeline.passes.order import graph_passes, kernel_passes
from pipeline.passes.registry import PASSES

TOOL = Path(__file__).parents[2] / "tools" / "opt.py"

GRAPH = """\
!buffer = !host.buffer<"1025", "1", f32, "cpu">
!tensor = !graph.tensor<"1025", f32>
func.func @main(%x: !buffer, %y: !buffer) {
  %a = "graph.read"(%x) : (!buffer) -> !tensor
  %b = "graph.pointwise"(%a) {fn = "exp"} : (!tensor) -> !tensor
  "graph.write"(%y, %b) : (!buffer, !tensor) -> ()
  return
}
"""
INVALID = GRAPH.replace('"exp"', '"gelu"')


class Outcome(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()


@pytest.fixture
def opt(tmp_path, monkeypatch, capfdbinary):
    """Runs the tool in this process, on a file that holds `content`."""
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, name="in.mlir"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        status = driver.run([*flags, name])
        out, err = capfdbinary.readouterr()
        return Outcome(status, out, err.decode())

    return run


def assert_refused(outcome, start, *words):
    assert outcome.status == 1
    assert outcome.err.startswith(start), outcome.err
    assert all(word in outcome.err for word in words), outcome.err
    assert "Traceback" not in outcome.err


def test_command_reads_stdin_with_neither_torch_nor_triton():
    command = [sys.executable, "-X", "importtime", TOOL, "--emit=ttir"]
    done = subprocess.run(command, input=GRAPH, capture_output=True, text=True, check=True)
    assert '"tt.store"' in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch_mlir" in imported
    assert not imported & {"torch", "triton"}


def test_native_crash_becomes_a_message():
    crashing = (
        "import os, sys; from pipeline import opt; from pipeline.opt import driver; "
        "driver.run = lambda _: os.abort(); sys.exit(opt.main())"
    )
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable, "-c", crashing]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("pipeline-opt: error: stopped by SIGABRT")


def test_bytecode_is_written_and_read(opt):
    bytecode = opt(GRAPH, "--emit-bytecode").data
    assert bytecode.startswith(b"ML\xefR")
    assert opt(bytecode, "--fuse") == opt(GRAPH, "--fuse")


def test_input_that_overflows_the_stack_ends_in_a_message():
    aliases = "#a0 = []\n" + "".join(f"#a{n + 1} = [#a{n}]\n" for n in range(50_000))
    command = ["sh", "-c", 'ulimit -c 0; ulimit -s 1024; exec "$@"', "sh", sys.executable, TOOL]
    text = aliases + "module attributes {a.b = #a50000} {}"
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("pipeline-opt: error: stopped by SIGSEGV")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_line_ends_marks_and_names_change_nothing(opt, encoding):
    def odd(text):
        return text.replace("\n", " // größe\r\n").encode(encoding)

    assert opt(odd(GRAPH), name="größe 文.mlir") == opt(GRAPH)
    assert_refused(opt(odd(INVALID), name="größe 文.mlir"), "größe 文.mlir:5:8: error: ", "gelu")


def test_path_that_is_not_utf8(opt):
    assert_refused(opt(INVALID, name=os.fsdecode(b"\xff.mlir")), "?.mlir:5:8: error: ")


@pytest.mark.parametrize(
    ("content", "flags", "start"),
    [
        ("\nfunc.func @f() { x }", [], "in.mlir:2:18: error: custom op 'x' is unknown"),
        (
            '"other.op"() : () -> ()',
            [],
            "in.mlir:1:11: error: operation being parsed with an unreg",
        ),
        (b"//\n// \xff", [], "in.mlir:2:4: error: the input is not valid UTF-8"),
        (codecs.BOM_UTF8 + b"x", [], "in.mlir:1:1: error: "),
        (b"ML\xefR", [], "in.mlir: error: "),
        (GRAPH, ["--bufferize"], "in.mlir:6:3: error: 'graph.write' op must be fused"),
        (GRAPH, ["--cse", "--fuze"], "<command line>:1:7: error: unknown pass or flag 'fuze'; did"),
        (GRAPH, ["--mlir-print-ir-after=fuze"], "<command line>:1:23: error: unknown pass 'fuze'"),
        (GRAPH, ["--tile=width=1"], "<command line>:1:1: error: 'tile' has no option 'width'; its"),
        (GRAPH, ["--tile=choice=-1"], "<command line>:1:1: error: option 'choice' must be an int"),
        (GRAPH, ["--fuse=target=x"], "<command line>:1:1: error: unknown target 'x'; the targets"),
        (GRAPH, ["--cse=x=1"], "<command line>:1:1: error: cannot add 'cse': no such option x"),
        (GRAPH, ["--target=x"], "pipeline-opt: error: unknown target 'x'; the targets are sm_75"),
        (GRAPH, ["--emit=sass"], "pipeline-opt: error: argument --emit: invalid choice"),
        (GRAPH, ["--cse", "--pass-pipeline=any()"], "pipeline-opt: error: give only one of"),
        (GRAPH, ["--readable", "--mlir-print-debuginfo"], "pipeline-opt: error: --readable shows"),
        (GRAPH, ["--emit=ttir", "--kernel=k"], "in.mlir: error: no kernel is named 'k'"),
        (GRAPH, ["-o", "missing/out"], "pipeline-opt: error: cannot write 'missing/out'"),
        (GRAPH, ["--run-reproducer"], "in.mlir:1:1: error: the input is not a reproducer"),
        ("", ["--emit=ptx"], "in.mlir: error: the input has no kernel to emit"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input(opt, content, flags, start):
    assert_refused(opt(content, *flags), start)


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("cse", "1:1: error: expected a pipeline of the form"),
        ("builtin.module(cse, nothing)", "1:21: error: unknown pass 'nothing'"),
        ("builtin.module(cse", "1:19: error: expected ',' or ')'"),
        ("builtin.module(cse,)", "1:20: error: expected the name of a pass"),
        ("builtin.module(tile{choice=1)", "1:20: error: this '{' is never closed"),
        ("builtin.module(cse))", "1:20: error: expected the end"),
        ("builtin.module(func.func(fuse))", "1:26: error: 'fuse' cannot be nested in 'func.func'"),
    ],
)
def test_bad_pipeline(opt, text, start):
    assert_refused(opt(GRAPH, "--pass-pipeline", text), f"<pass-pipeline>:{start}")


def test_missing_file(capsys):
    assert driver.run(["no such file.mlir"]) == 1
    assert "cannot read 'no such file.mlir'" in capsys.readouterr().err


def test_limits(opt):
    def nested(depth):
        return "module {\n" * depth + "}\n" * depth

    limit = source.MAX_NESTING
    assert opt(nested(limit), "--cse").status == 0
    assert opt(f'// {"(" * 999}\nmodule attributes {{a.b = "{"[" * 999}"}} {{}}').status == 0
    assert_refused(opt(nested(50_000)), f"in.mlir:{limit + 1}:8: error: nested more than {limit}")
    product = "*".join(f"(a{n} + 1)" for n in range(64))
    for size, reason in ((product, "4096 terms"), ("-" * 99_999, "expression"), ("\\FF", "malf")):
        assert_refused(opt(GRAPH.replace("1025", size)), "in.mlir:4:8: error: ", reason)
    assert_refused(opt(b" " * (source.MAX_BYTES + 1)), "in.mlir:1:1: error: ", "16 MiB")


def test_split_parts_keep_their_lines_and_outlive_an_error(opt):
    text = f"{INVALID}// -----\n{GRAPH}// -----\n{INVALID}"
    outcome = opt(text, "--split-input-file", "--mlir-print-debuginfo")
    assert_refused(outcome, "in.mlir:5:8: error: ", "\nin.mlir:23:8: error: ")
    assert 'loc("in.mlir":14:8)' in outcome.out


def test_failure_leaves_the_output_file_alone(opt):
    assert opt(GRAPH, "-o", "out.mlir") == (0, b"", "")
    assert opt(INVALID, "-o", "out.mlir").status == 1
    assert Path("out.mlir").read_text() == opt(GRAPH).out


@pytest.mark.parametrize(
    ("line", "comment", "complaint"),
    [
        (5, "expected-error {{unknown function}}", ""),
        (4, "expected-error@+1 {{gelu}}", ""),
        (7, "expected-error @-2 {{gelu}}", ""),
        (4, "expected-error @below {{gelu}}", ""),
        (6, "expected-error @above {{gelu}}", ""),
        (5, "expected-error-re {{function '{{[a-z]+}}'}}", ""),
        (5, "expected-error {{relu}}", 'expected error "relu" was not produced'),
        (4, "expected-error {{gelu}}", "in.mlir:5:8: error: unexpected error: "),
        (5, "expected-warning {{gelu}}", 'expected warning "gelu" was not produced'),
        (5, "expected-error-re {{{{[}}}}", "invalid regular expression"),
    ],
)
def test_verify_diagnostics(opt, line, comment, complaint):
    lines = INVALID.split("\n")
    lines[line - 1] += f" // {comment}"
    outcome = opt("\n".join(lines), "--verify-diagnostics")
    assert outcome.status == bool(complaint)
    assert complaint in outcome.err


def test_crash_names_the_pass_and_leaves_a_reproducer(opt, monkeypatch):
    monkeypatch.setattr(PASSES["tile"], "run_on_kernel", lambda self, kernel: {}["axis"])
    flags = "--mlir-pass-pipeline-crash-reproducer=saved.mlir", "--mlir-print-ir-after-failure"
    crashed = opt(GRAPH, "--fuse", "--tile=choice=2", *flags)
    message = "in.mlir:3:1: error: the pass 'tile' failed with KeyError: 'axis'"
    assert_refused(crashed, "// -----// IR Dump After tile Failed", message)
    saved = Path("saved.mlir").read_text()
    assert_refused(opt(saved, "--run-reproducer", name="saved.mlir"), message)
    monkeypatch.setattr(PASSES["tile"], "run_on_kernel", lambda self, kernel: None)
    replayed = opt(saved, "--run-reproducer", "--dump-pass-pipeline")
    assert (replayed.status, replayed.err) == (0, "builtin.module(tile{target=sm_90 choice=2})\n")


def test_invalid_result_names_the_pass(opt, monkeypatch):
    def spoil(self, kernel):
        del kernel.attributes["facts"]

    monkeypatch.setattr(PASSES["peel"], "run_on_kernel", spoil)
    assert_refused(opt(GRAPH, "--fuse", "--peel"), "in.mlir:", "'peel' left this invalid IR")
    assert opt(GRAPH, "--fuse", "--peel", "--verify-each=false").status == 0


def test_dumps_and_statistics(opt):
    def titles(*flags):
        lines = opt(GRAPH, "--cse", "--fuse", *flags).err.splitlines()
        return [" ".join(line.split()[4:6]) for line in lines if "IR Dump" in line]

    assert titles("--mlir-print-ir-before-all") == ["Before cse", "Before fuse"]
    assert titles("--mlir-print-ir-after=cse") == ["After cse"]
    assert titles("--mlir-print-ir-after-change") == ["After fuse"]
    assert not titles("--mlir-print-ir-after-all", "--mlir-print-ir-tree-dir=dumps")
    assert sorted(os.listdir("dumps")) == ["00_after_cse.mlir", "01_after_fuse.mlir"]
    assert "+1 host.launch" in opt(GRAPH, "--fuse", "--mlir-pass-statistics").err


def test_discovery(opt):
    assert all(f"--{name} " in opt("", "--list-passes").out for name in PASSES)
    assert "--split-input-file" in opt("", "--help").out
    assert "kern" in opt("", "--show-dialects").out
    assert opt("", "--version").out.startswith("pipeline-opt ")
    assert opt('"other.op"() : () -> ()', "--allow-unregistered-dialect").status == 0


def test_emit_resumes_from_every_stage(opt):
    def accesses(text):
        outcome = opt(text, "--emit=ttir")
        assert outcome.status == 0, outcome.err
        return [outcome.out.count(f'"tt.{name}"') for name in ("func", "load", "store")]

    text, expected = GRAPH, accesses(GRAPH)
    assert all(expected)
    for step in graph_passes("sm_90") + kernel_passes("sm_90"):
        text = opt(text, f"--{step.name}").out
        assert accesses(text) == expected, step.name


@pytest.mark.parametrize("form", [[], ["--mlir-print-local-scope"], ["--mlir-print-op-generic"]])
def test_names_change_neither_ops_nor_locations(opt, form):
    odd = GRAPH.replace("return", 'return loc("50%done"("a%0.py":3:0))')
    flags = "--mlir-print-debuginfo", *form
    plain = opt(odd, "--fuse", "--tile", *flags).out
    named = opt(odd, "--fuse", "--tile", "--name-values", *flags).out
    assert "%lane = " in named and "%lane" not in plain and '"a%0.py":3:0' in named
    assert opt(named, *flags).out == opt(plain, *flags).out


def test_emit_cubin(opt):
    assert opt(GRAPH, "--emit=cubin", "--target=sm_100").data.startswith(b"\x7fELF")
    two = GRAPH + GRAPH[GRAPH.index("func.func") :].replace("main", "other").replace("exp", "log")
    assert_refused(opt(two, "--emit=cubin"), "in.mlir: error: a cubin holds one kernel")
