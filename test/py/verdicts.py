"""Decides whether a random program or scenario passed, failed, or met a fault of PyTorch's own."""

import re
import traceback
from functools import partial
from typing import NamedTuple
from unittest import mock

import random_programs
import random_scenarios
import torch
from scenario_runs import Mismatch, Refusal, Traced

import pipeline
from pipeline.runtime.interpreter import InterpreterError

STRATEGIES = {
    "inference": random_programs.programs,
    **{kind: partial(random_scenarios.scenarios, kind) for kind in random_scenarios.KINDS},
}


class Verdict(NamedTuple):
    status: str  # "passed", "failed", "apart", or "fatal" if the GPU is of no more use
    name: str = ""  # the same for errors that are alike
    detail: str = ""


def judge(case, device):
    """A failure is set apart if PyTorch's tracing has it with no compiler behind it."""
    if not (ours := _error_of(partial(case.check, device))):
        return Verdict("passed")
    name = _name(ours)
    detail = str(ours) if isinstance(ours, Mismatch) else "".join(traceback.format_exception(ours))
    if _error_of(lambda: torch.ones(1, device=device).item()):
        return Verdict("fatal", name, detail)
    is_apart = isinstance(ours, Refusal) or _is_shared(ours, case, device)
    return Verdict("apart" if is_apart else "failed", name, detail)


def _is_shared(ours, case, device):
    cause = getattr(ours, "inner_exception", ours)
    if isinstance(cause, pipeline.InternalError | InterpreterError) or "a bad call" in str(cause):
        return False
    if case.kind == "inference":
        traced = partial(torch.compile, backend="aot_eager", fullgraph=True)
        with mock.patch("pipeline.compile", lambda function, **_: traced(function)):
            theirs = _error_of(partial(case.check, device))
    else:
        theirs = _error_of(partial(case.check, device, Traced))
    if not theirs or _is_eagers(theirs):
        return False
    # A wrong result must be the very same one. An error may stand for any fault of theirs.
    return str(ours) == str(theirs) if isinstance(ours, Mismatch) else True


def _is_eagers(error):
    """A program that eager refuses is the generator's fault, and must not go unseen."""
    lines = "".join(traceback.format_tb(error.__traceback__))
    return "expected = _run(" in lines or "scenario(eagers)" in lines


def _error_of(action):
    try:
        action()
    except Exception as error:
        return error


def _name(error):
    error = getattr(error, "inner_exception", error)
    line = re.sub(r"\d+", "N", str(error).strip().partition("\n")[0])
    if isinstance(error, Mismatch):
        return re.sub(r"call N, | after (the backward pass of )?call N| x?N", "", line)
    return f"{type(error).__name__}: {line[:90]}"
