"""Rules that users give for their own ops: PyTorch code that is traced in the op's place."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from pipeline import torch_private
from pipeline.errors import PipelineError
from pipeline.frontend.building.calls import is_built_in
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import same_sizes
from pipeline.torch_private import tracing

USER_RULES: dict[Any, Callable[..., Any]] = {}


def overload_of(op: Any) -> Any:
    """The one overload that `op` stands for, if it can have a rule."""
    overload = torch_private.only_overload(op)
    if overload is None:
        raise TypeError(
            "a rule is for a torch.library.custom_op, or for one overload such as "
            f"torch.ops.mine.scale.default, not for {op!r}"
        )
    if is_built_in(overload):
        raise ValueError(f"{overload} is one of PyTorch's own ops; a rule is for your own")
    if torch_private.is_mutating(overload) or overload.is_view:
        raise ValueError(f"{overload} changes or views an argument, so it cannot have a rule")
    if overload in USER_RULES:
        raise ValueError(f"{overload} already has a rule; remove() that one first")
    return overload


def traced(op: Any, rule: Callable[..., Any]) -> Callable[..., Any]:
    """`rule` as a decomposition. Autograd has seen the op itself, and so keeps its gradient."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        found = rule(*args, **kwargs)
        if tracing.any_functionalized_write((args, kwargs)):
            raise PipelineError(f"the rule for {op} changes an argument, which the op does not")
        return found

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        with disable_proxy_modes_tracing():
            wanted = op(*args, **kwargs)
        found = tracing.functionalized(checked)(*args, **kwargs)
        if found is NotImplemented:
            return found
        if not isinstance(wanted, list | tuple):
            return _like(op, wanted, found)
        if not isinstance(found, list | tuple) or len(found) != len(wanted):
            raise PipelineError(f"the rule for {op} must return {len(wanted)} results")
        return type(wanted)(_like(op, *pair) for pair in zip(wanted, found))

    return decomposition


def _like(op: Any, wanted: Any, found: Any) -> Any:
    """`found` in new memory, with the strides that the rest of the graph was traced with."""
    if not isinstance(wanted, torch.Tensor):
        return found
    if not isinstance(found, torch.Tensor) or not _is_alike(wanted, found):
        raise PipelineError(
            f"the rule for {op} returns {_described(found)}, but the op gives {_described(wanted)}"
        )
    return aten.copy(found.new_empty_strided(found.shape, wanted.stride()), found)


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and same_sizes(a.shape, b.shape)


def _described(x: Any) -> str:
    return f"{x.dtype} {list(x.shape)} on {x.device}" if isinstance(x, torch.Tensor) else repr(x)
