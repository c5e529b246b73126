"""A bug in the compiler names its stage and the user's line, and leaves a reproducer."""

import logging
import re
import shlex
import tempfile

import pytest
import torch

import pipeline
from pipeline import failures, ir
from pipeline.frontend.fx import registry
from pipeline.opt.driver import run as opt
from pipeline.passes.bufferize import Bufferize
from pipeline.passes.peel import Peel
from pipeline.scalar_code import scalars


@pytest.fixture(autouse=True)
def _private_files(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PIPELINE_VERIFY", "0")


def program(x):
    y = x.sin()
    y = y.tanh()
    return y + 1


def line(number):
    return f"{__file__}:{program.__code__.co_firstlineno + number}"


def message_of(device):
    """With fallbacks allowed, which must not hide the failure."""
    with pytest.raises(Exception, match="This is a bug in the compiler") as failure:
        pipeline.compile(program)(torch.randn(3000, device=device))
    return str(failure.value)


def replayed(message, capsys):
    status = opt(shlex.split(re.search("To repeat it: pipeline-opt (.*)", message)[1]))
    return status, capsys.readouterr().err


def test_the_op_at_fault_is_named_and_the_reproducer_replays(device, monkeypatch, capsys):
    real = scalars.pointwise
    with monkeypatch.context() as bug:
        bug.setattr(scalars, "pointwise", lambda *a: 1 / 0 if a[1] == "tanh" else real(*a))
        message = message_of(device)
        assert "'fuse' failed with ZeroDivisionError" in message
        assert f"It was compiling {line(2)}.\n" in message
        status, errors = replayed(message, capsys)
        assert status == 1 and "'fuse' failed with ZeroDivisionError" in errors
    assert replayed(message, capsys) == (0, "")


def test_a_kernel_s_pass_gives_the_kernel_s_lines(device, monkeypatch, capsys):
    monkeypatch.setattr(Peel, "run_on_kernel", lambda *_: 1 / 0)
    message = message_of(device)
    assert "'peel' failed" in message and all(line(n) in message for n in (1, 2, 3))
    assert "'peel' failed" in replayed(message, capsys)[1]


def test_the_pass_that_spoilt_the_ir_is_blamed_and_not_the_one_that_met_it(
    device, monkeypatch, capsys
):
    def spoil(self, module):
        alloc = next(op for op in ir.walk(module.operation) if op.name == "host.alloc")
        alloc.move_before(ir.ops(alloc.block)[-1])

    monkeypatch.setattr(Bufferize, "run", spoil)
    message = message_of(device)
    assert "'bufferize' failed" in message and "does not dominate" in message
    assert "'bufferize' left this invalid IR" in replayed(message, capsys)[1]


def test_a_broken_rule_is_no_fallback(device, monkeypatch):
    op = next(op for op in registry.RULES if str(op) in ("aten.tanh", "aten.tanh.default"))
    monkeypatch.setitem(registry.RULES, op, lambda *_: 1 / 0)
    message = message_of(device)
    assert "the import of aten.tanh.default failed" in message and line(2) in message
    with open(re.search("The graph is in (.*)", message)[1]) as graph:
        assert "aten.tanh" in graph.read()


def test_the_error_survives_a_folder_that_cannot_be_written(device, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr(Bufferize, "run", lambda *_: 1 / 0)
    with pytest.raises(pipeline.InternalError, match=r"(?s)'bufferize' failed.*No reproducer"):
        pipeline.export(program, (torch.ones(4, device=device),))


def test_any_file_name_is_read_back():
    with ir.session():
        text = str(ir.source_location("sin", 'modèle "β"\\.py', 7))
    assert failures.lines_in(text) == ['modèle "β"\\.py:7']


def test_the_compile_is_logged(device, caplog):
    caplog.set_level(logging.DEBUG, "pipeline")
    pipeline.compile(program)(torch.ones(4, device=device))
    assert "1 launches of 1 kernels" in caplog.text and "eliminate-masks took" in caplog.text
