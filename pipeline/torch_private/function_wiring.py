"""Joins the traced passes of a user's `Function` to the graph around it, as eager's autograd would.

Dynamo makes an output of every tensor in the forward pass, and one operand of equal arguments.
Autograd knows a tensor by its identity, so either would lose gradients.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch._C._functorch import is_functorch_wrapped_tensor
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import (
    BaseListVariable,
    TensorVariable,
    TupleVariable,
    higher_order_ops,
)
from torch._functorch import config as functorch_config
from torch.fx import Graph, Proxy

from pipeline.torch_private import disable_autocast, late_reads


def as_in_eager() -> Any:
    """The context for Dynamo's tracing."""
    return patch.object(higher_order_ops, "AutogradFunctionApplyVariable", _Apply)


class _Apply(higher_order_ops.AutogradFunctionApplyVariable):
    """Dynamo numbers outputs by their places in the result, so it is shown them all as that."""

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        super().call_function(tx, args, kwargs)
        for x, attributes in self._passed_through:
            vars(x).update(attributes)
        return self._result

    def trace_forward_graph(self, tx: Any, ctx: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        traced: Any = super().trace_forward_graph(tx, ctx, tracer, args, kwargs)
        function, self._result, graph, inputs, outputs = traced
        results = _differentiable(self._result, ctx.non_differentiable or (), inputs)
        _check_traceable(tx, ctx, results)
        others = {
            at: x
            for at, x in enumerate(outputs)
            if holds_floats(x) and not any(x is y for y in results)
        }
        with tx.output.fake_mode:
            _detach_outputs(graph, others)
        ctx.non_differentiable = [x.proxy for x in others.values()]
        self._passed_through = [
            (x, dict(vars(x))) for x in others.values() if x.proxy.tracer is not tracer
        ]
        return function, TupleVariable(list(outputs)), graph, inputs, outputs

    def trace_backward_graph(self, tx: Any, ctx: Any, tracer: Any, _: Any, function: Any) -> Any:
        self._reads = late_reads.Reads(tx)
        with self._reads.noting(), _backward_autocast():
            traced = super().trace_backward_graph(tx, ctx, tracer, self._result, function)
        if self._reads.have_state(traced[3], ctx.saved_tensors.tensors):
            break_if_allowed(tx, "A backward pass reads state, which may change before it runs.")
        return traced

    def handle_saved_tensors_wiring(self, _: Any, *rest: Any) -> Any:  # type: ignore[override]
        forward, backward = super().handle_saved_tensors_wiring(self._result, *rest)
        self._reads.leave_in(backward)
        return forward, backward

    def rewire_bwd_graph_outputs(self, inputs: Any, *rest: Any) -> None:  # type: ignore[override]
        """Gives a repeated argument an operand of its own, which only takes its gradient."""
        gradients, graph, saved, (*args,) = rest
        seen = set()
        for at, x in enumerate(args):
            if x.is_tensor():
                if x.proxy in seen:
                    tracer: Any = inputs[x.proxy].tracer
                    operand = tracer.parent.maybe_lift_tracked_freevar_to_input(x.proxy)
                    again = Proxy(operand.node, operand.tracer)
                    tracer.lift_tracked_freevar_to_input(again)
                    args[at] = SimpleNamespace(proxy=again, is_tensor=x.is_tensor)
                seen.add(x.proxy)
        super().rewire_bwd_graph_outputs(inputs, gradients, graph, saved, args)


def _backward_autocast() -> Any:
    """Dynamo would trace that pass under the forward's autocast, and fix the dtypes that it saw."""
    is_chosen = not isinstance(functorch_config.backward_pass_autocast, str)
    return nullcontext() if is_chosen else disable_autocast()


def example_value(x: Any) -> Any:
    """The fake tensor of one of Dynamo's variables."""
    return x.as_proxy().node.meta["example_value"]


def identity(node: Any) -> int:
    """Tells the tensors of a forward pass apart. Dynamo returns an input as a view of itself."""
    is_input = node.target == "view_as" and node.args[0] is node.args[1]
    return id((node.args[0] if is_input else node).meta["example_value"])


def needs_gradient(x: Any) -> bool:
    return isinstance(x, TensorVariable) and example_value(x).requires_grad


def holds_floats(x: Any) -> bool:
    """A tensor of a transform within the forward pass is of no more use after it."""
    if not x.is_tensor() or is_functorch_wrapped_tensor(example_value(x)):
        return False
    return x.dtype.is_floating_point or x.dtype.is_complex


def _differentiable(result: Any, marked: Any, inputs: dict[Proxy, Proxy]) -> list[Any]:
    """Autograd looks into no container."""
    left_out = {identity(inputs.get(x, x).node) for x in marked}
    items: Any = result.items if isinstance(result, BaseListVariable) else [result]
    return [x for x in items if holds_floats(x) and identity(x.proxy.node) not in left_out]


def _check_traceable(tx: Any, ctx: Any, results: list[Any]) -> None:
    """Breaks the graph where the traced backward pass would not be given what eager's is."""
    settings = tx.output.side_effects.store_attr_mutations.get(ctx, {})
    takes_none = "materialize_grads" in settings and not settings["materialize_grads"].value
    if len(set(map(id, results))) < len(results):
        break_graph("A Function returns one tensor twice.")
    if takes_none and len(results) > 1:
        break_if_allowed(tx, "A Function's backward pass may be given None for an output.")


def may_break(tx: Any) -> bool:
    return not (tx.output.root_tx.one_graph or tx.output.root_tx.error_on_graph_break)


def break_if_allowed(tx: Any, reason: str) -> None:
    if may_break(tx):
        break_graph(reason)


def break_graph(reason: str) -> None:
    unimplemented(gb_type="Gradients unlike eager's", context="", explanation=reason, hints=[])


def _detach_outputs(graph: Graph, positions: Any) -> None:
    output: Any = graph.output_node()
    results = list(output.args[0])
    with graph.inserting_before(output):
        for at in positions:
            meta = results[at].meta
            results[at] = graph.call_method("detach", (results[at],))
            results[at].meta = {**meta, "example_value": meta["example_value"].detach()}
    output.args = (tuple(results),)
