"""Has Dynamo differentiate a user's `Function` for exactly the tensors that eager does.

Eager's graph has no edge to what a `Function` reads without being given it, as from a module.
Dynamo makes an argument of such a tensor. If it sees no argument that needs a gradient, as under a
transform, it traces the forward pass as plain code.
"""

from itertools import takewhile
from typing import Any
from unittest.mock import patch

import torch
from torch._C import _functorch
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import AutogradFunctionVariable, TensorVariable, TupleVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.misc import produce_trampoline_autograd_apply
from torch._functorch.autograd_function import autograd_function_apply
from torch.autograd import forward_ad

from pipeline.torch_private.function_wiring import break_if_allowed, example_value, needs_gradient

_original = AutogradFunctionVariable.call_apply


def with_own_arguments() -> Any:
    """The context for Dynamo's tracing."""
    return patch.object(AutogradFunctionVariable, "call_apply", _apply)


def _apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if forward_ad._current_level >= 0 or any(map(_is_transformed, (*args, *kwargs.values()))):
        break_if_allowed(tx, "A Function is differentiated under a transform of torch.func.")
        whole = produce_trampoline_autograd_apply(self.fn_cls)  # which AOTAutograd traces
        call = tx.output.create_proxy("call_function", whole, *proxy_args_kwargs(args, kwargs))
        return wrap_fx_proxy(tx, call)
    graph = tx.output.graph
    before = next(iter(reversed(graph.nodes)), None)
    result = _original(self, tx, args, kwargs)
    if not (given := [x for x in (*args, *kwargs.values()) if needs_gradient(x)]):
        return _detached(tx, result)
    for node in takewhile(lambda node: node is not before, reversed(graph.nodes)):
        if node.target is autograd_function_apply:
            _detach_others(tx, node, {id(example_value(x)) for x in given})
            break
    return result


def _is_transformed(x: Any) -> bool:
    """Whether a transform hides from Dynamo that `x` has a derivative."""
    fake = example_value(x) if isinstance(x, TensorVariable) else None
    while fake is not None and _functorch.is_functorch_wrapped_tensor(fake):
        has_own, fake = _functorch.is_gradtrackingtensor(fake), _functorch.get_unwrapped(fake)
        if has_own or (fake.requires_grad and torch.is_grad_enabled()):
            return True
    return False


def _detached(tx: Any, x: Any) -> Any:
    if isinstance(x, TupleVariable) and any(map(needs_gradient, x.items)):
        return TupleVariable([_detached(tx, item) for item in x.items])
    return x.call_method(tx, "detach", [], {}) if needs_gradient(x) else x


def _detach_others(tx: Any, call: Any, given: set[int]) -> None:
    backward = tx.output.nn_modules[call.args[1].target].graph
    for operand, gradient in zip(call.args[2:], backward.output_node().args[0]):
        fake = operand.meta.get("example_value")
        if gradient is None and getattr(fake, "requires_grad", False) and id(fake) not in given:
            with call.graph.inserting_before(call), tx.output.fake_mode:
                detached = call.graph.call_method("detach", (operand,))
                detached.meta = {**call.meta, "example_value": fake.detach()}
            call.replace_input_with(operand, detached)
