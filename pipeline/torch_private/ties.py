"""Makes what a user's `Function` gives in its backward pass depend on all that it is given.

Such a gradient may be made up, as for an auxiliary loss. It must count exactly when eager would
have run that `Function`, which nothing else in a traced graph tells. The same holds for the zeros
that a few of PyTorch's own formulas give, as that of `x ** 0` does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch.autograd.function import BackwardCFunction
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from pipeline.torch_private.engine import edge_of, edges_from


@torch.library.custom_op("pipeline::tied", mutates_args=())
def _tied(gradient: Tensor, given: Sequence[Tensor]) -> Tensor:
    """Only compiled autograd runs it."""
    return gradient.clone()


_tied.register_fake(lambda gradient, _: gradient.detach())  # so that dropping it moves no view
tied = torch.ops.pipeline.tied.default


def is_users(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"


def tying(graph: Callable[..., Any], *inputs: Any) -> Any:
    """Runs the graph as it is traced."""
    before = set(map(edge_of, inputs))
    outputs = graph(*inputs)
    roots = list(map(edge_of, (*outputs, *inputs)))  # it may have written to an input
    may_go_unused = get_proxy_mode() and len({edge for edge in roots if edge[0]} - before) > 1
    for node in {node for node, _ in edges_from(roots)}:
        if is_users(node) or may_go_unused:
            node.register_prehook((step := Step(node._sequence_nr())).begin)
            node.register_hook(step.end if is_users(node) else step.tie_constants)
    return outputs


@dataclass
class Step:
    """Goes around the traced backward pass of one of autograd's nodes, or a hook."""

    number: int
    before: Any = None  # the last op that was traced before that pass

    def begin(self, _: Any) -> None:
        if mode := get_proxy_mode():
            self.before = next(iter(reversed(mode.tracer.graph.nodes)))

    def end(self, gradients: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...]:
        parts = [part for x in given for part in _parts(x)]
        results = tuple(_tie(x, parts) for x in gradients)
        for op in self._ops():
            op.meta["seq_nr"] = self.number  # tracing gives those of all `Function`s one number
        return results

    def tie_constants(self, gradients: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...]:
        parts = [part for x in given for part in _parts(x)]
        reached, sources = _ops_of(parts), [_ops_of(_parts(x)) for x in gradients]
        for op in self._ops():
            if not reached.isdisjoint(op.all_input_nodes):
                reached.add(op)
        pairs = zip(gradients, sources)
        return tuple(_tie(x, parts) if reached and own - reached else x for x, own in pairs)

    def _ops(self) -> Iterator[Node]:
        op = self.before
        while op and (op := op.next).op != "root":
            yield op


def _ops_of(tensors: Sequence[Tensor]) -> set[Node]:
    mode: Any = get_proxy_mode()
    traced: list[Any] = list(map(from_fun, tensors))
    slots = (get_proxy_slot(x, mode.tracer, None) for x in traced)
    return {slot.proxy.node for slot in slots if slot}


def _tie(x: Any, given: list[Tensor]) -> Any:
    if is_traceable_wrapper_subclass(x):
        return transform_subclass(x, lambda _, inner: _tie(inner, given))
    return tied(x, given) if _parts(x) else x


def _parts(x: Any) -> list[Tensor]:
    """The dense tensors of numbers that a gradient consists of."""
    if is_traceable_wrapper_subclass(x):
        return [part for name in x.__tensor_flatten__()[0] for part in _parts(getattr(x, name))]
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided
    return [x] if is_dense and (x.is_floating_point() or x.is_complex()) else []
