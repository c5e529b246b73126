"""Gives activation checkpoints eager's gradients, though Dynamo traces both kinds as plain code.

The reentrant kind is a `Function`, which has an edge from each result to each argument, and
differentiates an unused result with zeros.
"""

from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.exc import SkipFrame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import LambdaVariable, TensorVariable, TupleVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.fx import GraphModule

from pipeline.torch_private import engine, graphs_of
from pipeline.torch_private.function_wiring import (
    break_if_allowed,
    example_value,
    holds_floats,
    may_break,
    needs_gradient,
)

_original = CheckpointHigherOrderVariable._call_function


def as_functions() -> Any:
    """The context for Dynamo's tracing."""
    return patch.object(CheckpointHigherOrderVariable, "_call_function", _checkpoint)


def skip_frame_with_one(gm: GraphModule) -> None:
    """For a graph that PyTorch is to run, in which a checkpoint would compute nothing again."""
    targets = (node.target for graph in graphs_of(gm) for node in graph.nodes)
    if tag_activation_checkpoint in targets and may_break(InstructionTranslator.current_tx()):
        raise SkipFrame("PyTorch runs its checkpoints")


def drop_policies(gm: GraphModule) -> None:
    """For a graph that PyTorch may run. A selective checkpoint would draw other random numbers."""
    for module in gm.modules():
        getattr(module, "meta", {}).pop("_checkpoint_context_fn", None)


def _checkpoint(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    kind = kwargs.get("use_reentrant")
    if kind is not None and kind.as_python_constant() is False:
        return _original(self, tx, args, kwargs)
    result = _original(self, tx, [LambdaVariable(partial(_body, tx, args[0])), *args[1:]], kwargs)
    joined = set(map(id, _items(result))) if any(map(needs_gradient, args[1:])) else set()
    parts: list[Any] = []
    TensorVariable.visit(parts.append, result)
    if any(needs_gradient(x) for x in parts if not x.source and id(x) not in joined):
        break_if_allowed(tx, "A reentrant checkpoint gives one of its results no gradient.")
    return result


def _items(result: Any) -> list[Any]:
    return result.items if isinstance(result, TupleVariable) else [result]


def _body(tx: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Ends in a `_Join`, unless plain code has the same edges."""
    result = function.call_function(tx, list(args), kwargs)
    given = [x for x in args if needs_gradient(x)]
    outputs = {id(y): y for y in _items(result) if holds_floats(y)}
    if not (given and outputs and torch.is_grad_enabled()):
        return result
    first, *others = outputs.values()
    if not others and all(_leads_to(example_value(first), example_value(x)) for x in given):
        return result
    operands = len(outputs), *(x.as_proxy() for x in (first, *others, *given))
    call: Any = wrap_fx_proxy(tx, tx.output.create_proxy("call_function", _join, operands, {}))
    joined = dict(zip(outputs, call.items))
    items = [joined.get(id(y), y) for y in _items(result)]
    return TupleVariable(items) if isinstance(result, TupleVariable) else items[0]


def _leads_to(y: torch.Tensor, x: torch.Tensor) -> bool:
    start, end = engine.edge_of(y), engine.edge_of(x)
    if x.is_leaf:
        return x is y or any(getattr(n, "variable", None) is x for n, _ in engine.behind([start]))
    return end in chain([start], engine.behind([start]))


def _join(count: int, *tensors: torch.Tensor) -> Any:
    return _Join.apply(count, *tensors)


class _Join(torch.autograd.Function):
    """Passes on the first `count` tensors, and has an edge to the others too."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> Any:
        ctx.others = len(tensors) - count
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, *gradients, *[None] * ctx.others
