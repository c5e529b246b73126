"""Keeps a backward pass from running the nodes in front of a graph that eager's would not reach.

A graph's node has an edge to each input that needs a gradient, even if no used output depends on
it. Autograd follows that edge, and gives a `Function` zeros, of which it may make anything. So the
trace notes each input's *route*, which has a bit for each output that eager's graph joins to it.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, wraps
from itertools import compress
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch._aot_autograd import graph_capture
from torch.autograd.function import BackwardCFunction

from pipeline.torch_private import engine


def noting_routes() -> Any:
    """The context for a trace, whose metadata then has `routes`."""
    prepare = partial(_with_routes, graph_capture.fn_prepped_for_autograd)
    return patch.object(graph_capture, "fn_prepped_for_autograd", prepare)


def _with_routes(prepare: Callable[..., Any], fn: Any, descs: Any, meta: Any, *rest: Any) -> Any:
    prepared = prepare(fn, descs, meta, *rest)

    @wraps(prepared)
    def forward(*inputs: Any) -> Any:
        keys = list(map(_key, inputs))
        (outputs, has_tangent), _ = result = prepared(*inputs)
        roots = [y if has else None for y, has in zip(outputs, has_tangent)]
        bits = engine.leading_to(list(map(engine.edge_of, roots)))
        bits |= {id(x.variable): own for x, own in bits.items() if hasattr(x, "variable")}
        for at, key in compress(enumerate(map(_key, roots)), has_tangent):
            bits[key] = bits.get(key, 0) | 1 << at
        meta.routes = [bits.get(key, 0) for key in keys]
        return result

    return forward


def _key(x: Any) -> engine.Edge | int:
    return edge if (edge := engine.edge_of(x))[0] else id(x)


def inputs_to_detach(meta: Any, without_gradients: Sequence[int]) -> list[int]:
    """Those with no route. Eager goes on to an input for which a `Function` gives None."""
    return [
        at
        for at, x in enumerate(meta.input_info)
        if x.requires_grad and not meta.routes[at]
        if at in without_gradients or not (x.mutates_data or x.mutates_metadata)
    ]


class _Pass:
    def __init__(self, coming: engine.Pass) -> None:
        self._roots, self.changes = coming.roots, ExitStack()

    @cached_property
    def ways(self) -> Counter[Any]:
        """How many edges still lead to each node, and to each of its outputs."""
        edges = [*self._roots, *engine.behind(self._roots)]
        return Counter([*edges, *(node for node, _ in edges)])

    def cut(self, edges: list[engine.Edge]) -> None:
        while edges:
            node, _ = edge = edges.pop()
            self.ways.subtract([edge, node])
            if node and not self.ways[node]:
                self._skip(node)
                edges += node.next_functions

    def _skip(self, node: Any) -> None:
        """The engine has counted on the node already, so it stays, and does nothing."""
        change = self.changes.enter_context
        if hasattr(node, "variable"):  # the hooks of a leaf's node may count on every call
            change(patch.dict(node.variable._backward_hooks or {}, clear=True))
            return
        for register in (node.register_prehook, node.register_hook):
            with register(_no_gradients) as handle:
                hooks = handle.hooks_dict_ref()
            change(patch.dict(hooks, clear=True))
        change(node.register_hook(_no_gradients))  # for a `Function` in C++
        if isinstance(node, BackwardCFunction):
            change(patch.object(node, "apply", partial(_no_gradients, node.needs_input_grad)))


def _no_gradients(like: Sequence[Any], *_: Any) -> tuple[None, ...]:
    return (None,) * len(like)


_passes: list[_Pass] = []
_lock = threading.Lock()  # a pass has a thread for each device


@contextmanager
def following(coming: engine.Pass) -> Iterator[None]:
    _passes.append(own := _Pass(coming))
    try:
        yield
    finally:
        _passes.remove(own)
        own.changes.close()


@torch.compiler.disable
def skip_behind(node: Any, routes: Sequence[int], missing: Sequence[int]) -> None:
    """For a graph's `node`, which is about to run with no gradient for its `missing` outputs."""

    def unreached(outputs: Iterable[int]) -> list[engine.Edge]:
        others = ~sum(1 << at for at in set(outputs))
        if all(route & others for route in set(routes) - {0}):
            return []
        edges = (edge for edge in node.next_functions if edge[0])
        routed = zip(edges, compress(routes, node.needs_input_grad))
        return [edge for edge, route in routed if not route & others]

    if any(x.next_functions or _has_hooks(x) for x, _ in unreached(missing)):
        with _lock:
            if own := next((each for each in _passes[::-1] if each.ways[node]), None):
                # An output may also lack its gradient because a `Function` has given None.
                own.cut(unreached(at for at in missing if not own.ways[node, at]))


def _has_hooks(node: Any) -> bool:
    return hasattr(node, "variable") and bool(node.variable._backward_hooks)
