"""Gives a graph's outputs the errors that stand in for their histories, which autograd cannot see.

An output is *inner* if the graph computes other outputs from it. Autograd sees the graph as one
node, so what flows back from those never passes the inner output. The gradients of the graph's
inputs are whole. But a hook, `retain_grad` or `autograd.grad` on that output would lack a term.

A *piece* is one of several views from one op, such as `unbind`. It has no gradient after a write to
its memory.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from pipeline.errors import UnsupportedError
from pipeline.torch_private import engine
from pipeline.torch_private.engine import Edge, behind, edge_of

_views: Any = torch._C._autograd
_PIECE = _views.CreationMeta.MULTI_OUTPUT_NODE


@dataclass
class Histories:
    """Negative positions are those of inputs that the graph writes to, counted from the end."""

    inner: dict[int, list[int]] = field(default_factory=dict)  # with the outputs computed from each
    pieces: list[int] = field(default_factory=list)

    def note(self, graph: Callable[..., Any], *inputs: Any) -> Any:
        """Runs the graph as it is traced."""
        before = set(map(edge_of, inputs))
        outputs = graph(*inputs)
        edges = enumerate(map(edge_of, (*inputs, *outputs)), -len(inputs))
        made = {at: edge for at, edge in edges if edge[0] and edge not in before}
        self.inner = _inner_among(made) if len(made) > 1 else {}
        self.pieces = [at for at in made if at >= 0 and _is_piece(outputs[at])]
        return outputs

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        if self.inner:
            engine.add(_check)
        return partial(self._call, compiled) if self.inner or self.pieces else compiled

    def _call(self, compiled: Callable[..., Any], *inputs: Any) -> list[Any]:
        outputs = list(compiled(*inputs))
        for at in self.pieces:
            with torch.enable_grad():
                outputs[at] = outputs[at][...]
            _views._set_creation_meta(outputs[at], _PIECE)
        values = *outputs, *inputs
        for at, later in self.inner.items():
            if at >= -len(inputs) and (x := values[at]).grad_fn and x._backward_hooks is None:
                x._backward_hooks = hooks = _Hooks(x, map(values.__getitem__, later))
                x.grad_fn._register_hook_dict(x)
                _live[id(hooks)] = hooks
        return outputs


def _is_piece(y: Tensor) -> bool:
    return y._is_view() and _views._get_creation_meta(y) == _PIECE


def _inner_among(edges: dict[int, Edge]) -> dict[int, list[int]]:
    starts = engine.leading_to(list(edges.values()))
    return {
        at: [later for bit, later in enumerate(edges) if starts[edge] >> bit & 1]
        for at, edge in edges.items()
        if edge in starts
    }


def _name(edge: Edge) -> tuple[int, int]:
    """Unlike the edge, it does not keep the node alive."""
    return edge[0]._sequence_nr() if edge[0] else -1, edge[1]


class _Hooks(OrderedDict[int, Callable[..., Any]]):
    """Where `register_hook` puts those of an inner output. Its node keeps them after the tensor."""

    def __init__(self, x: Tensor, later: Iterable[Tensor]) -> None:
        self.tensor, self.name = weakref.ref(x), _name(edge_of(x))
        self.later = {_name(edge_of(y)) for y in later}

    def is_retained(self) -> bool:
        x = self.tensor()
        return x is not None and x.retains_grad and _name(edge_of(x)) == self.name

    def is_bypassed(self, coming: engine.Pass) -> bool:
        """The gradient of a plain view of this output does come back to it."""
        later = (edge for edge in coming.taken if _name(edge) in self.later)
        return any(self.name not in map(_name, behind([edge])) for edge in later)


_live = weakref.WeakValueDictionary[int, _Hooks]()


@contextmanager
def _check(coming: engine.Pass) -> Iterator[None]:
    """Raises for a gradient that would be short, and keeps such a one from hooks.

    A hook need not read its gradient. Those of FSDP only want to know when the pass arrives.
    """
    live = [hooks for ref in _live.valuerefs() if (hooks := ref()) is not None]
    asked = {_name(edge_of(x)) for x in coming.inputs} if live else ()
    read = [hooks for hooks in live if hooks.name in asked or hooks.is_retained()]
    if any(hooks.is_bypassed(coming) for hooks in read):
        _refuse()
    short = [hooks for hooks in live if hooks and hooks.is_bypassed(coming)]
    replaced = [(hooks, key, hook) for hooks in short for key, hook in hooks.items()]
    for hooks, key, hook in replaced:
        hooks[key] = _without_gradient(hook)
    try:
        yield
    finally:
        for hooks, key, hook in replaced:
            if key in hooks:
                hooks[key] = hook


def _refuse() -> NoReturn:
    raise UnsupportedError(
        "a hook, retain_grad or autograd.grad asks for the gradient of a tensor from which its "
        "compiled graph computes another output. The part from that output cannot be shown: "
        "call torch._dynamo.graph_break() after the tensor is made"
    )


class _Withheld(Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()


def _without_gradient(hook: Callable[..., Any]) -> Callable[[Any], None]:
    stand_in = torch.empty(0).as_subclass(_Withheld)

    def call(_: Any) -> None:
        if (result := hook(stand_in)) is not None and result is not stand_in:
            _refuse()

    return call
