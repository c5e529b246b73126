"""Guards how a mutated input overlaps the other inputs, which tracing assumes and Dynamo ignores.

A graph traced for `f(a, b)` reads `b` before it updates `a`, so it is wrong for `f(a, a[1])`. One
traced for that call has the row's place built in, so it is wrong for `f(a, a[2])`. So has a graph
in which `as_strided` counts from the start of an input's storage.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from pipeline import torch_private
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.frontend.editing import fake_of, name_of
from pipeline.frontend.functionalization import StorageError
from pipeline.frontend.writes import Writes, storages
from pipeline.runtime.tensors import PLAIN_TYPES, Tensor, byte_range

log = logging.getLogger(__name__)

_MOST_GRAPHS = 8

Function = Callable[..., Any]
# For each input on the storage of a written one: its position, the first such, and its place there.
Overlaps = tuple[tuple[int, ...], ...]


class Written(NamedTuple):
    """The inputs of Dynamo's graph that a trace of it writes to."""

    positions: frozenset[int] = frozenset()
    is_merged: bool = False  # the trace needs them on one storage, even where they do not overlap


def written_by(forward: Graph) -> Written:
    inputs = Writes(forward).written_inputs()
    positions = frozenset(at for at in map(torch_private.input_position, inputs) if at is not None)
    return Written(positions, any(map(torch_private.merges_inputs, inputs)))


def anchored_positions(gm: GraphModule) -> list[int]:
    """The inputs of Dynamo's graph whose offsets a trace builds in, for an `as_strided`."""
    calls = [n for n in gm.graph.nodes if n.op != "placeholder" and "as_strided" in name_of(n)]
    calls = [n for n in calls if len(n.args) > 3 or "storage_offset" in n.kwargs]
    viewed = {s for call in calls for x in call.all_input_nodes for s in storages(x)}
    return [
        at
        for at, x in enumerate(gm.graph.find_nodes(op="placeholder") if viewed else ())
        if storages(x) & viewed and isinstance(fake_of(x).storage_offset(), int)
    ]


def is_dense(x: Any) -> bool:
    return type(x) in PLAIN_TYPES and x.layout == torch.strided


def share_memory(inputs: Sequence[Any]) -> bool:
    dense = list(filter(is_dense, inputs))
    return len({tensor.untyped_storage() for tensor in dense}) < len(dense)


def is_untraceable(failure: Exception, inputs: Sequence[Any]) -> bool:
    """Whether tracing has failed for the way in which memory is shared."""
    if isinstance(failure, PipelineError):
        return isinstance(failure, StorageError)
    is_refusal = type(failure) in (AssertionError, RuntimeError)
    return is_refusal and (share_memory(inputs) or "set_ on a graph input" in str(failure))


class Guarded:
    """Calls `compiled` if the inputs overlap as the examples did, and else compiles `gm` again."""

    def __init__(
        self,
        gm: GraphModule,
        examples: Sequence[Any],
        written: Written,
        compiled: Function,
        compile_again: Callable[[Function], Function],
        may_fall_back: bool,
    ) -> None:
        self._gm, self._compile_again, self._may_fall_back = gm, compile_again, may_fall_back
        memory = {at: x.untyped_storage() for at, x in enumerate(examples) if is_dense(x)}
        changed = {memory.get(at) for at in written.positions}
        self._written = [at for at in memory if memory[at] in changed]
        self._read = [at for at in memory if memory[at] not in changed]
        self._sizes = [at for at, x in enumerate(examples) if not isinstance(x, Tensor)]
        self._last_apart: tuple[int, ...] = ()
        self._merged = self._places(examples) if written.is_merged else ()
        self._anchored = anchored_positions(gm)
        self._graphs = {self._overlaps(examples) + self._offsets(examples): compiled}

    def __call__(self, *inputs: Any) -> Any:
        overlaps = self._overlaps(inputs)
        if self._anchored:
            overlaps += self._offsets(inputs)
        return (self._graphs.get(overlaps) or self._new_graph(overlaps))(*inputs)

    def _offsets(self, inputs: Sequence[Any]) -> Overlaps:
        return tuple((inputs[at].storage_offset(),) for at in self._anchored)

    def _overlaps(self, inputs: Sequence[Any]) -> Overlaps:
        """Nothing, if a graph for separate inputs will do."""
        pick = inputs.__getitem__
        changed = set(map(Tensor.untyped_storage, map(pick, self._written)))
        others = map(Tensor.untyped_storage, map(pick, self._read))
        if len(changed) == len(self._written) and changed.isdisjoint(others):
            return ()
        # Many views of one flat buffer tend to come again, and are slow to compare.
        dense = list(map(pick, self._written + self._read))
        sizes = [x for at in self._sizes if type(x := inputs[at]) is int]
        key = *map(Tensor.data_ptr, dense), *map(Tensor.storage_offset, dense), *sizes
        if key == self._last_apart:
            return ()
        found = self._places(inputs)
        if found == self._merged or self._any_meet({at: inputs[at] for at, *_ in found}):
            return found
        self._last_apart = key
        return ()

    def _places(self, inputs: Sequence[Any]) -> Overlaps:
        groups: dict[torch.UntypedStorage, list[int]] = defaultdict(list)
        for at in self._written + self._read:
            groups[inputs[at].untyped_storage()].append(at)
        written = set(self._written)
        return tuple(
            (at, group[0], storage.nbytes(), *_place_of(inputs[at], inputs[group[0]]))
            for storage, group in groups.items()
            if len(group) > 1 and group[0] in written
            for at in group
        )

    def _any_meet(self, tensors: dict[int, Tensor]) -> bool:
        """Whether a written one reaches into the bytes of another."""
        spans = {at: byte_range(x) for at, x in tensors.items() if x.numel()}
        written = set(self._written)
        reaching: list[int] = []
        for at in sorted(spans, key=lambda at: spans[at].start):
            reaching = [other for other in reaching if spans[other].stop > spans[at].start]
            if reaching and not written.isdisjoint([at, *reaching]):
                return True
            reaching.append(at)
        return False

    def _new_graph(self, overlaps: Overlaps) -> Function:
        if len(self._graphs) < _MOST_GRAPHS:
            # Dynamo keeps its graphs by code object, so each needs one of its own.
            self._graphs[overlaps] = self._compile_again(_as_new_function(self._gm))
            return self._graphs[overlaps]
        problem = f"a mutated input has overlapped the others in more than {_MOST_GRAPHS} ways"
        if self._anchored:
            problem += ", or one of as_strided has had as many offsets"
        if not self._may_fall_back:
            raise UnsupportedError(f'fallback="error", but {problem}')
        log.info("PyTorch runs a graph, because %s", problem)
        return self._gm


def _place_of(x: Tensor, first: Tensor) -> tuple[int, ...]:
    """The graph is given the base of inputs that it has merged, and takes them from that."""
    base = torch_private.base_of(x)
    kinship = base is x, base is torch_private.base_of(first)
    return (
        *kinship,
        int(x.storage_offset()),
        int(base.storage_offset()),
        *base.shape,
        *base.stride(),
    )


def _as_new_function(gm: GraphModule) -> Function:
    graph = deepcopy(gm.graph)
    for node in graph.nodes:
        if node.target is torch_private.data_of:  # which Dynamo writes, but cannot read
            node.target, node.args = getattr, (*node.args, "data")
    plain = GraphModule(gm, graph)  # Dynamo will not trace its own kind

    def call(*inputs: Any) -> Any:
        return plain(*inputs)

    call.__code__ = call.__code__.replace()
    return call
