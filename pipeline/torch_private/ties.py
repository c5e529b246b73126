"""Makes what a user's `Function` gives in its backward pass depend on all that it is given.

Such a gradient may be made up, as for an auxiliary loss. It must count exactly when eager would
have run that `Function`, which nothing else in a traced graph tells.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode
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
    outputs = graph(*inputs)
    roots = map(edge_of, (*outputs, *inputs))  # it may have written to an input
    for node in filter(is_users, {node for node, _ in edges_from(roots)}):
        node.register_prehook((step := Step(node._sequence_nr())).begin)
        node.register_hook(step.end)
    return outputs


@dataclass
class Step:
    """Goes around the traced backward pass of a `Function`, or a hook."""

    number: int
    before: Any = None  # the last op that was traced before the backward pass of the `Function`

    def begin(self, _: Any) -> None:
        if mode := get_proxy_mode():
            self.before = next(iter(reversed(mode.tracer.graph.nodes)))

    def end(self, gradients: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...]:
        parts = [part for x in given for part in _parts(x)]
        results = tuple(_tie(x, parts) for x in gradients)
        op = self.before
        while op and (op := op.next).op != "root":
            op.meta["seq_nr"] = self.number  # tracing gives those of all `Function`s one number
        return results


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
