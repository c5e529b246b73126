"""Refuses to show the gradient of a graph's output where a part of it would be missing.

An output is *inner* if the graph computes other outputs from it. Autograd sees the graph as one
node, so what flows back from those never passes the inner output. The gradients of the graph's
inputs are whole. But a hook, `retain_grad` or `autograd.grad` on that output would lack a term.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch._functorch import aot_autograd

from pipeline.errors import UnsupportedError

# The outputs that are computed from each inner one. Negative positions are inputs that the graph
# writes to, counted from the end.
Inner = dict[int, list[int]]
_Edge = tuple[Any, int]  # a node of autograd's graph, and one of its outputs

_engine = torch.autograd._engine_run_backward


@contextmanager
def noted(inner: Inner) -> Iterator[None]:
    """The context for a trace, which fills in `inner`."""
    original = aot_autograd.create_functional_call

    def create(gm: Any, names: Any, own_tensors: int, **kwargs: Any) -> Any:
        call = original(gm, names, own_tensors, **kwargs)

        @wraps(call)
        def noting(*given: Any) -> Any:
            before, inputs = set(map(_edge, given)), given[own_tensors:]
            outputs = call(*given)
            edges = enumerate(map(_edge, (*inputs, *outputs)), -len(inputs))
            made = {at: edge for at, edge in edges if edge[0] and edge not in before}
            inner.update(_inner_among(made) if len(made) > 1 else {})
            return outputs

        return noting

    with patch.object(aot_autograd, "create_functional_call", create):
        yield


def _inner_among(edges: dict[int, _Edge]) -> Inner:
    nodes = {node for node, _ in _behind(edges.values())} | {node for node, _ in edges.values()}
    starts: dict[Any, int] = {}  # for each edge and node, a bit for each output that leads to it
    for bit, (node, _) in enumerate(edges.values()):
        starts[node] = starts.get(node, 0) | 1 << bit
    for node in sorted(nodes, key=lambda node: -node._sequence_nr()):  # the latest first
        for edge in node.next_functions:
            for key in (edge, edge[0]):
                starts[key] = starts.get(key, 0) | starts.get(node, 0)
    return {
        at: [later for bit, later in enumerate(edges) if starts[edge] >> bit & 1]
        for at, edge in edges.items()
        if edge in starts
    }


def _behind(roots: Iterable[_Edge]) -> Iterator[_Edge]:
    """The edges that a backward pass from `roots` takes."""
    seen = {node for node, _ in roots if node}
    pending = list(seen)
    while pending:
        for edge in pending.pop().next_functions:
            if node := edge[0]:
                yield edge
                if node not in seen:
                    seen.add(node)
                    pending.append(node)


def _edge(x: Any) -> _Edge:
    if isinstance(x, Tensor):
        return x.grad_fn, x.output_nr
    return x[:2] if isinstance(x, torch.autograd.graph.GradientEdge) else (None, 0)


def _name(edge: _Edge) -> tuple[int, int]:
    """Unlike the edge, it does not keep the node alive."""
    return edge[0]._sequence_nr() if edge[0] else -1, edge[1]


class _Hooks(OrderedDict[int, Callable[..., Any]]):
    """Where `register_hook` puts those of an inner output. Its node keeps them after the tensor."""

    def __init__(self, x: Tensor, later: Iterable[Tensor]) -> None:
        self.tensor, self.name = weakref.ref(x), _name(_edge(x))
        self.later = {_name(_edge(y)) for y in later}

    def is_retained(self) -> bool:
        return (x := self.tensor()) is not None and x.retains_grad and _name(_edge(x)) == self.name

    def is_bypassed(self, taken: dict[tuple[int, int], _Edge]) -> bool:
        """The gradient of a plain view of this output does come back to it."""
        later = (taken[name] for name in self.later if name in taken)
        return any(self.name not in map(_name, _behind([edge])) for edge in later)


_live = weakref.WeakValueDictionary[int, _Hooks]()


def watching(compiled: Callable[..., Any], inner: Inner) -> Callable[..., Any]:
    """`compiled`, whose inner outputs every backward pass of the process then looks at."""
    if not inner:
        return compiled
    torch.autograd._engine_run_backward = _run_backward

    def call(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        values = *outputs, *inputs
        for at, later in inner.items():
            x = values[at]
            if x._backward_hooks is None and x.grad_fn:
                x._backward_hooks = hooks = _Hooks(x, map(values.__getitem__, later))
                x.grad_fn._register_hook_dict(x)
                _live[id(hooks)] = hooks
        return outputs

    return call


def _run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
    blinded = _blind(roots, wanted=args[3])
    try:
        return _engine(roots, *args, **kwargs)
    finally:
        for hooks, key, hook in blinded:
            if key in hooks:
                hooks[key] = hook


skip_code(_run_backward.__code__)


@torch.compiler.disable
def _blind(roots: Sequence[Any], wanted: Sequence[Any]) -> list[tuple[_Hooks, int, Any]]:
    """Raises for a gradient that would be short, and keeps one from the hooks that it returns.

    A hook need not read its gradient. Those of FSDP only want to know when the pass arrives.
    """
    asked = {_name(_edge(x)) for x in wanted}
    shown = [h for ref in _live.valuerefs() if (h := ref()) is not None]
    if not (shown := [h for h in shown if h or h.name in asked or h.is_retained()]):
        return []
    starts = list(map(_edge, roots))
    taken = {_name(edge): edge for edge in (*starts, *_behind(starts))}
    short = [hooks for hooks in shown if hooks.is_bypassed(taken)]
    if any(hooks.name in asked or hooks.is_retained() for hooks in short):
        _refuse()
    blinded = [(hooks, key, hook) for hooks in short for key, hook in hooks.items()]
    for hooks, key, hook in blinded:
        hooks[key] = _without_gradient(hook)
    return blinded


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
