"""Decides whether a random program or scenario passed, failed, or met a fault of PyTorch's own."""

import re
import traceback
from functools import partial
from typing import NamedTuple
from unittest import mock

import random_attention
import random_programs
import random_scenarios
import torch
from scenario_runs import Lenient, Mismatch, Refusal, Traced

import pipeline
from pipeline.frontend.capture.functionalization import StorageError
from pipeline.runtime.interpreter import InterpreterError

STRATEGIES = {
    "inference": random_programs.programs,
    "softmax": random_attention.attentions,
    **{kind: partial(random_scenarios.scenarios, kind) for kind in random_scenarios.KINDS},
}
# Wrong results of PyTorch's tracing, each with a pattern for the program and what differs.
KNOWN = {"strides that tracing misstates": r"strides are \(.*\), but eager's are"}


class Verdict(NamedTuple):
    status: str  # "passed", "failed", "apart", or "fatal" if the GPU is of no more use
    name: str = ""  # the same for errors that are alike
    detail: str = ""


def judge(case, device):
    """A failure is set apart if PyTorch's tracing has it with no compiler behind it.

    That holds for an error. A wrong result is set apart only if it is one of `KNOWN`.
    """
    if not (ours := _error_of(partial(case.check, device))):
        return Verdict("passed")
    if case.kind != "inference" and isinstance(getattr(ours, "inner_exception", 0), StorageError):
        refusal, ours = ours, _error_of(partial(case.check, device, Lenient))
        if not ours:
            return Verdict("apart", "right, but run by PyTorch", str(refusal))
    name, is_wrong = _name(ours), isinstance(ours, Mismatch)
    detail = str(ours) if is_wrong else "".join(traceback.format_exception(ours))
    if _error_of(lambda: torch.ones(1, device=device).item()):
        return Verdict("fatal", name, detail)
    if isinstance(ours, Refusal):
        return Verdict("apart", name, detail)
    if _is_ours(ours) or not (theirs := _error_of_tracing(case, device)) or _is_eagers(theirs):
        return Verdict("failed", name, detail)
    # `helpers.check`, which runs a single inference call, asserts what differs.
    if not is_wrong and not (case.kind == "inference" and type(ours) is AssertionError):
        return Verdict("apart", name, detail)
    for known, pattern in KNOWN.items():
        if re.search(pattern, f"{case}\n{ours}", re.DOTALL):
            return Verdict("apart", known, detail)
    return Verdict("failed", f"{name}, with aot_eager too", detail)


def _is_ours(error):
    """What the backward pass reads is the partitioner's choice, and so this compiler's."""
    cause = getattr(error, "inner_exception", error)
    is_overwritten = cause is error and "modified by an inplace operation" in str(error)
    return is_overwritten or isinstance(cause, pipeline.InternalError | InterpreterError)


def _error_of_tracing(case, device):
    if case.kind != "inference":
        return _error_of(partial(case.check, device, Traced))
    traced = partial(torch.compile, backend="aot_eager", fullgraph=True)
    with mock.patch("pipeline.compile", lambda function, **_: traced(function)):
        return _error_of(partial(case.check, device))


def _is_eagers(error):
    """A program that eager refuses is the generator's fault, and must not go unseen."""
    lines = "".join(traceback.format_tb(error.__traceback__))
    return "expected = _run(" in lines or "scenario(eagers)" in lines


def _error_of(action):
    try:
        action()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # or a `checkpoint` would keep its hooks on
        return error


def _name(error):
    error = getattr(error, "inner_exception", error)
    line = re.sub(r"\d+", "N", str(error).strip().partition("\n")[0])
    if isinstance(error, Mismatch):
        return re.sub(r"call N, | after (the backward pass of )?call N| N", "", line)
    return f"{type(error).__name__}: {line[:90]}"
