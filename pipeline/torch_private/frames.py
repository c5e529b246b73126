"""Lets a backend act from the start of Dynamo's tracing, long before it is given the graph."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

from torch._dynamo import convert_frame, eval_frame


def around_each(backend: Callable[..., Any], context: Callable[[], AbstractContextManager]) -> None:
    """From now on, Dynamo compiles a frame in that context if the frame is for that backend."""
    original = convert_frame._compile

    @wraps(original)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments["compiler_fn"]
        is_ours = getattr(eval_frame.innermost_backend(given), "compiler_fn", None) is backend
        with context() if is_ours else nullcontext():
            return original(*args, **kwargs)

    convert_frame._compile = compile_frame
