"""Runs the part of a graph that depends on no input, while compiling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from pipeline import torch_private
from pipeline.frontend.fx import nodes
from pipeline.frontend.fx.nodes import fake_of, fakes_in, is_plain
from pipeline.frontend.fx.registry import aten

# These bound the time: each op that may be evaluated is linear in its result's size.
_MOST_NODES = 256
_MOST_BYTES = 1 << 28

# Ops that take only a shape, a type or a device from their first operand.
_BLIND = {"new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like"}
_DETERMINISTIC = {
    *(getattr(aten, name) for name in _BLIND),
    *(aten.arange, aten.linspace, aten.eye, aten.full, aten.ones, aten.zeros, aten.scalar_tensor),
    *(aten._to_copy, aten._unsafe_view, aten.cat, aten.stack, aten.repeat, aten.flip, aten.roll),
    *(aten.tril, aten.triu, aten.index, aten.gather, aten.index_select, aten.constant_pad_nd),
    *(aten.cumsum, aten.sum, aten.amax, aten.amin, aten.any, aten.all, aten.floor_divide),
}


class NotConstant(Exception):
    """A value cannot be known while compiling."""


def is_deterministic(op: Any) -> bool:
    if not nodes.is_aten(op) or torch_private.is_mutating(op) or nodes.is_random(op):
        return False
    return op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket in _DETERMINISTIC


def sources(node: Node) -> list[Node]:
    """The operands whose elements `node` reads."""
    operands = node.all_input_nodes
    if nodes.name_of(node) in _BLIND and node.args:
        operands = [operand for operand in operands if operand is not node.args[0]]
    return [operand for operand in operands if not isinstance(fake_of(operand), int | torch.SymInt)]


def recipe(node: Node) -> list[Node]:
    """The nodes that compute `node` from sizes alone, in order."""
    found, pending = {node}, [node]
    while pending:
        step = pending.pop()
        if step.op not in ("call_function", "call_method") or len(found) > _MOST_NODES:
            raise NotConstant
        pending += [source for source in sources(step) if source not in found]
        found.update(pending)
    # Anything else, such as a call for its effect, must not run once more.
    if not all(map(is_plain, fakes_in(list(found)))):
        raise NotConstant
    return sorted(found)


def _run(node: Node, args: Any, kwargs: Any) -> Any:
    """What `node` gives for these arguments."""
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def replay(steps: Sequence[Node], outside: Callable[[Node], Any], on_op: Callable[..., Any]) -> Any:
    """The last step's value. `on_op(op, args, kwargs)` runs each ATen op that the steps come to."""

    def checked(op: Any, args: Any, kwargs: Any) -> Any:
        if getattr(op, "namespace", "") == "prim":  # a query, as of a fake tensor's device
            return op(*args, **kwargs)
        if not is_deterministic(op):
            raise NotConstant
        return on_op(op, args, kwargs)

    values: dict[Node, Any] = {}
    for step in steps:
        arguments = step.args, step.kwargs
        args, kwargs = map_arg(arguments, lambda n: values[n] if n in values else outside(n))
        with torch.no_grad(), torch_private.intercepted(checked):
            values[step] = _run(step, args, kwargs)
        results = nodes.leaves(values[step])
        if [x.dtype for x in results] != [x.dtype for x in fakes_in(step)]:
            raise NotConstant  # it was traced under other settings, such as autocast
    return values[steps[-1]]


def is_static(fake: torch.Tensor) -> bool:
    return all(isinstance(number, int) for number in (*fake.shape, *fake.stride()))


def evaluate(steps: Sequence[Node]) -> torch.Tensor:
    """What eager gives for the last step, on the device that it would use."""
    fakes = fakes_in(steps)
    if not all(is_static(fake) and fake.nbytes <= _MOST_BYTES for fake in fakes):
        raise NotConstant
    if any(fake.is_meta or (fake.is_cuda and not torch.cuda.is_available()) for fake in fakes):
        raise NotConstant

    def stand_in(node: Node) -> Any:
        fake = fake_of(node)
        if isinstance(fake, int):
            return fake
        if not is_plain(fake) or not is_static(fake):
            raise NotConstant
        return torch.zeros((), dtype=fake.dtype, device=fake.device).expand(fake.shape)

    try:
        with torch_private.unset_fake_temporarily():
            return replay(steps, stand_in, lambda op, args, kwargs: op(*args, **kwargs))
    except (RuntimeError, IndexError) as failure:  # the compiled graph will report it, if it must
        raise NotConstant from failure
