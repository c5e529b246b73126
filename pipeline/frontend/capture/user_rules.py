"""Rules that users give for their own ops: PyTorch code that is traced in the op's place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from pipeline import torch_private
from pipeline.errors import PipelineError
from pipeline.frontend.building.calls import is_built_in
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import same_sizes
from pipeline.torch_private import pytree, tracing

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
    if torch_private.returns_alias(overload):
        raise ValueError(
            f"{overload} returns an argument or a view of one, so it cannot have a rule"
        )
    if overload in USER_RULES:
        raise ValueError(f"{overload} already has a rule; remove() that one first")
    return overload


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Those of the ops that change nothing. Autograd has seen each op, and keeps its gradient."""
    pure = (op for op in USER_RULES if not torch_private.is_mutating(op))
    return {op: partial(_decomposed, op) for op in pure}


def _decomposed(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with disable_proxy_modes_tracing():
        wanted = op(*args, **kwargs)
    return _conformed(op, wanted, tracing.functionalized(partial(_run, op))(*args, **kwargs))


def in_place_of(proceed: tracing.Proceed, op: Any, args: Any, kwargs: Any) -> Any:
    """Makes a call functional. The rule of an op that writes runs here, where a write still can."""
    if op not in USER_RULES or not torch_private.is_mutating(op):
        return proceed(op, *args, **kwargs)
    value = partial(tracing.functional_value, refresh=True)
    fake_args, fake_kwargs = pytree.tree_map_only(torch.Tensor, value, (args, kwargs))
    with disable_proxy_modes_tracing():
        wanted = op(*fake_args, **fake_kwargs)
    with proceed.mode:
        found = _conformed(op, wanted, _run(op, *args, **kwargs))
    return proceed(op, *args, **kwargs) if found is NotImplemented else found


def _run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What the rule gives. It may write only to the memory that the op declares."""
    tensors = _tensors((args, kwargs))
    before = list(map(tracing.writes_to, tensors))
    found = USER_RULES[op](*args, **kwargs)
    changed = [x for x, count in zip(tensors, before) if tracing.writes_to(x) != count]
    if changed and found is NotImplemented:
        raise PipelineError(f"the rule for {op} changes an argument, and then declines the call")
    declared = {
        x.untyped_storage() for x in _tensors(torch_private.written_arguments(op, args, kwargs))
    }
    if any(x.untyped_storage() not in declared for x in changed):
        raise PipelineError(f"the rule for {op} changes an argument, which the op does not")
    return found


def _tensors(nested: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(nested) if isinstance(x, torch.Tensor)]


def _conformed(op: Any, wanted: Any, found: Any) -> Any:
    if found is NotImplemented:
        return found
    if wanted is None:
        return None
    if not isinstance(wanted, list | tuple):
        return _like(op, wanted, found)
    if not isinstance(found, list | tuple) or len(found) != len(wanted):
        raise PipelineError(f"the rule for {op} must return {len(wanted)} results")
    return type(wanted)(_like(op, *pair) for pair in zip(wanted, found))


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
