"""Lets a backend act from the start of Dynamo's tracing, long before it is given the graph."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import Any

from torch._dynamo import aot_compile, convert_frame, eval_frame

# The functions that trace a frame, and the names by which they take the backend.
_TRACERS = (
    (convert_frame, "_compile", "compiler_fn"),
    (aot_compile, "aot_compile_fullgraph", "backend"),
)


def around_each(
    backend: Callable[..., Any], *contexts: Callable[[], AbstractContextManager]
) -> None:
    """From now on, Dynamo compiles a frame in those contexts if the frame is for that backend."""

    def around(original: Callable[..., Any], parameter: str) -> Callable[..., Any]:
        @wraps(original)
        def compile_frame(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments[parameter]
            is_ours = getattr(eval_frame.innermost_backend(given), "compiler_fn", None) is backend
            with ExitStack() as stack:
                for context in contexts if is_ours else ():
                    stack.enter_context(context())
                return original(*args, **kwargs)

        return compile_frame

    for module, name, parameter in _TRACERS:
        setattr(module, name, around(getattr(module, name), parameter))
