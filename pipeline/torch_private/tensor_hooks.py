"""Makes a hook on a tensor that a graph computes a real hook, for AOTAutograd to trace.

Dynamo puts a `Function` in the tensor's place. Several of those run in the wrong order, miss the
tensor's other names, and forbid a write to it. Here that `Function` only holds the traced hook.
"""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.external_utils import _ApplyBackwardHook
from torch._dynamo.variables import (
    AutogradFunctionVariable,
    ConstantVariable,
    RemovableHandleVariable,
    TensorVariable,
)
from torch._dynamo.variables.base import ValueMutationNew

from pipeline.torch_private import ties
from pipeline.torch_private.function_wiring import break_graph, break_if_allowed, example_value

_IS_HOOKED = "pipeline_is_hooked"
_original = TensorVariable._method_register_hook


def as_in_eager() -> Any:
    """The context for Dynamo's tracing."""
    return patch.object(TensorVariable, "_method_register_hook", _register)


def _register(x: Any, tx: Any, name: str, hook: Any) -> Any:
    if x.source or compiled_autograd.compiled_autograd_enabled:
        return _original(x, tx, name, hook)
    fake = example_value(x)
    if not (fake.requires_grad and torch.is_grad_enabled()):
        break_graph("A hook is registered without gradients.")
    inputs = tx.output.root_tracer.graph.find_nodes(op="placeholder")
    if any(node.meta.get("example_value") is fake for node in inputs):
        break_if_allowed(tx, "A hook on an input also sees the gradient from outside the graph.")
    holder = AutogradFunctionVariable(_ApplyBackwardHook).call_apply(tx, [x, hook], {})
    handle = _Handle(mutation_type=ValueMutationNew())
    operands = x.as_proxy(), holder.as_proxy()
    handle.attaching = tx.output.create_proxy("call_function", _attach, operands, {}).node
    return handle


class _Handle(RemovableHandleVariable):
    attaching: Any

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name != "remove":
            return super().call_method(tx, name, args, kwargs)
        if self.idx != self.REMOVED:
            self.attaching.graph.erase_node(self.attaching)
        self.idx = self.REMOVED
        return ConstantVariable.create(None)


def _attach(x: Any, holder: torch.Tensor) -> None:
    if node := x.grad_fn:  # a branch of `cond` is also traced without gradients
        node.metadata[_IS_HOOKED] = True
        x.register_hook(partial(_run, holder, holder.grad_fn))


def is_hooked(node: Any) -> bool:
    return _IS_HOOKED in node.metadata


def _run(_: torch.Tensor, node: Any, gradient: Any) -> Any:
    """The holder keeps its `node` alive."""
    if gradient is None:
        return None
    (step := ties.Step(node._sequence_nr())).begin(None)
    results = node.apply(gradient, *[None] * (len(node._input_metadata) - 1))
    return step.end([x for x in results if x is not None], [gradient])[0]
