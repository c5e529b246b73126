"""How users extend the compiler: a rule for their own op, and a pass of their own."""

import re
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from pipeline.frontend.capture import user_rules
from pipeline.frontend.capture.user_rules import USER_RULES
from pipeline.pass_manager.inserted import INSERTED, UserPass
from pipeline.passes.order import stage_names

Function = Callable[..., Any]


class Registration:
    """A registered function. It can still be called, and `remove()` takes it out again."""

    def __init__(self, function: Function, undo: Callable[[], object]) -> None:
        update_wrapper(self, function)
        self._function, self._undo = function, [undo]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()


def register_rule(op: Any) -> Callable[[Function], Registration]:
    """A decorator: later compiles trace the function in place of your `op`, so that it fuses.

    It takes the op's arguments, and computes its results with PyTorch's ops. It writes in place to
    those that the op writes to. It may return `NotImplemented` to leave a call as it is. Like a
    fake implementation it needs the op's defaults, since PyTorch leaves out an argument that equals
    its default.
    """
    user_rules.overload_of(op)

    def register(rule: Function) -> Registration:
        overload = user_rules.overload_of(op)
        USER_RULES[overload] = _callable(rule)
        return Registration(rule, lambda: USER_RULES.pop(overload))

    return register


def register_pass(*, after: str) -> Callable[[Function], Registration]:
    """A decorator: later compiles give the function their MLIR module, to change in place.

    It runs `after` "import", or after the first of the compiler's passes that has that name.
    """
    if after not in (stages := stage_names()):
        raise ValueError(f"unknown stage {after!r}; the stages are {', '.join(stages)}")

    def register(function: Function) -> Registration:
        name = re.sub(r"\W+", "", getattr(function, "__name__", type(function).__name__))
        INSERTED.append(step := UserPass(_callable(function), name, after))
        return Registration(function, lambda: INSERTED.remove(step))

    return register


def _callable(function: Function) -> Function:
    if not callable(function):
        raise TypeError(f"expected a function, not {type(function).__name__}")
    return function
