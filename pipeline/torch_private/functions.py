"""Keeps gradients from what a user's `Function` reads without being given it, as from a module.

Eager's graph has no edge to such a tensor. Dynamo makes an argument of it, or else, if no argument
needs a gradient, traces the forward pass as plain code.
"""

from itertools import takewhile
from typing import Any
from unittest.mock import patch

from torch._dynamo.variables import AutogradFunctionVariable, TensorVariable, TupleVariable
from torch._functorch.autograd_function import autograd_function_apply

_original = AutogradFunctionVariable.call_apply


def with_own_arguments() -> Any:
    """The context for Dynamo's tracing."""
    return patch.object(AutogradFunctionVariable, "call_apply", _apply)


def _apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    graph = tx.output.graph
    before = next(iter(reversed(graph.nodes)), None)
    result = _original(self, tx, args, kwargs)
    if not (given := [x for x in (*args, *kwargs.values()) if _needs_gradient(x)]):
        return _detached(tx, result)
    for node in takewhile(lambda node: node is not before, reversed(graph.nodes)):
        if node.target is autograd_function_apply:
            _detach_others(tx, node, {id(_fake(x)) for x in given})
            break
    return result


def _fake(x: Any) -> Any:
    return x.as_proxy().node.meta["example_value"]


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, TensorVariable) and _fake(x).requires_grad


def _detached(tx: Any, x: Any) -> Any:
    if isinstance(x, TupleVariable) and any(map(_needs_gradient, x.items)):
        return TupleVariable([_detached(tx, item) for item in x.items])
    return x.call_method(tx, "detach", [], {}) if _needs_gradient(x) else x


def _detach_others(tx: Any, call: Any, given: set[int]) -> None:
    backward = tx.output.nn_modules[call.args[1].target].graph
    for operand, gradient in zip(call.args[2:], backward.output_node().args[0]):
        fake = operand.meta.get("example_value")
        if gradient is None and getattr(fake, "requires_grad", False) and id(fake) not in given:
            with call.graph.inserting_before(call), tx.output.fake_mode:
                detached = call.graph.call_method("detach", (operand,))
                detached.meta = {**call.meta, "example_value": fake.detach()}
            call.replace_input_with(operand, detached)
