"""Refuses the derivative of a gradient that a compiled graph gave.

AOTAutograd does so only where a saved input leads to it. Elsewhere it would count as zero.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from pipeline.torch_private import engine

_live = weakref.WeakSet[Any]()


def refusing(backward: Callable[..., Any], node: Any, *tangents: Any) -> Any:
    """Runs the backward pass of `node`, when it is asked to create a graph."""
    engine.add(_check)
    return _Final.apply(torch.empty(0, requires_grad=True), backward, node, *tangents)


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Any, backward: Callable[..., Any], node: Any, *tangents: Any) -> Any:
        ctx.source = node
        _live.add(ctx)
        return backward(node, *tangents)

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise RuntimeError("a compiled graph does not currently support double backward")


_NODE = _Final._backward_cls  # type: ignore[attr-defined]


@contextmanager
def _check(coming: engine.Pass) -> Iterator[None]:
    """No edge leads from a gradient to the graph's inputs, so a pass to those would not meet it."""
    if _live and coming.inputs:
        sources = [(node.source, 0) for node, _ in coming.taken if isinstance(node, _NODE)]
        if coming.asks_for_any(engine.behind(sources)):
            _Final.backward()
    yield
