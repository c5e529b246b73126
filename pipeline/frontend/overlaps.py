"""Guards how a mutated input overlaps the other inputs, which tracing assumes and Dynamo ignores.

A graph traced for `f(a, b)` reads `b` before it updates `a`, so it is wrong for `f(a, a[1])`. One
traced for that call has the row's place built in, so it is wrong for `f(a, a[2])`.
"""

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch.fx import GraphModule

from pipeline import torch_private
from pipeline.errors import UnsupportedError
from pipeline.runtime.tensors import PLAIN_TYPES, Tensor, byte_range

log = logging.getLogger(__name__)

_MOST_GRAPHS = 8

Function = Callable[..., Any]
Overlaps = tuple[tuple[int, ...], ...]  # two positions, their offsets, and the storage's size


def is_dense(x: Any) -> bool:
    return type(x) in PLAIN_TYPES and x.layout == torch.strided


def mutated_positions(gm: GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Of a graph of Dynamo's."""
    fakes = (node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder"))
    return {
        at
        for at, (x, fake) in enumerate(zip(inputs, fakes))
        if is_dense(x) and isinstance(fake, Tensor) and torch_private.was_written(fake)
    }


class Guarded:
    """Calls `compiled` if the inputs overlap as the examples did, and else compiles `gm` again."""

    def __init__(
        self,
        gm: GraphModule,
        examples: Sequence[Any],
        mutated: set[int],
        compiled: Function,
        compile_again: Callable[[Function], Function],
        may_fall_back: bool,
    ) -> None:
        self._gm, self._mutated = gm, mutated
        self._compile_again, self._may_fall_back = compile_again, may_fall_back
        # Weights are most of a model's inputs, and watching one costs time on each call.
        written = {examples[at].untyped_storage() for at in mutated}
        self._dense = [
            at
            for at, x in enumerate(examples)
            if is_dense(x) and (type(x) is Tensor or x.untyped_storage() in written)
        ]
        self._sizes = [at for at, x in enumerate(examples) if not isinstance(x, Tensor)]
        self._last: tuple[Any, Overlaps] = None, ()
        self._graphs = {self._overlaps(examples): compiled}

    def __call__(self, *inputs: Any) -> Any:
        overlaps = self._overlaps(inputs)
        return (self._graphs.get(overlaps) or self._new_graph(overlaps))(*inputs)

    def _overlaps(self, inputs: Sequence[Any]) -> Overlaps:
        dense = list(map(inputs.__getitem__, self._dense))
        storages = list(map(Tensor.untyped_storage, dense))
        if len(set(storages)) == len(storages):
            return ()
        # Many views of one flat buffer tend to come again, and are slow to compare.
        sizes = [x for at in self._sizes if type(x := inputs[at]) is int]
        key = *map(Tensor.data_ptr, dense), *map(Tensor.storage_offset, dense), *sizes
        last_key, found = self._last
        if key != last_key:
            found = self._compare(dict(zip(self._dense, dense)))
            self._last = key, found
        return found

    def _compare(self, tensors: dict[int, Tensor]) -> Overlaps:
        spans = {at: byte_range(x) for at, x in tensors.items() if x.numel()}
        found: list[tuple[int, ...]] = []
        reaching: list[int] = []
        for at in sorted(spans, key=lambda at: spans[at].start):
            reaching = [other for other in reaching if spans[other].stop > spans[at].start]
            for other in reaching:
                if self._mutated & {at, other}:
                    offsets = (int(tensors[n].storage_offset()) for n in (other, at))
                    found.append((other, at, *offsets, tensors[at].untyped_storage().nbytes()))
            reaching.append(at)
        return tuple(found)

    def _new_graph(self, overlaps: Overlaps) -> Function:
        if len(self._graphs) < _MOST_GRAPHS:
            # Dynamo keeps its graphs by code object, so each needs one of its own.
            self._graphs[overlaps] = self._compile_again(_as_new_function(self._gm))
            return self._graphs[overlaps]
        problem = f"a mutated input has overlapped the others in more than {_MOST_GRAPHS} ways"
        if not self._may_fall_back:
            raise UnsupportedError(f'fallback="error", but {problem}')
        log.info("PyTorch runs a graph, because %s", problem)
        return self._gm


def _as_new_function(gm: GraphModule) -> Function:
    plain = GraphModule(gm, deepcopy(gm.graph))  # Dynamo will not trace its own kind

    def call(*inputs: Any) -> Any:
        return plain(*inputs)

    call.__code__ = call.__code__.replace()
    return call
