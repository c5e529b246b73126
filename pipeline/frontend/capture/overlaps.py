"""Guards how a mutated input overlaps the other inputs, which tracing assumes and Dynamo ignores.

A graph traced for `f(a, b)` reads `b` before it updates `a`, so it is wrong for `f(a, a[1])`. One
traced for that call has the row's place built in, so it is wrong for `f(a, a[2])`. So has a graph
in which `as_strided` counts from the start of an input's storage.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from pipeline import torch_private
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.frontend.capture.functionalization import StorageError
from pipeline.frontend.fx.nodes import example_of, fake_of, fakes_in, leaves, name_of, storages
from pipeline.frontend.fx.writes import Writes
from pipeline.runtime.tensors import Tensor, byte_range
from pipeline.torch_private import PLAIN_TYPES, autograd, is_dense, outputs

log = logging.getLogger(__name__)

_MOST_GRAPHS = 8

Function = Callable[..., Any]
# For each input on the storage of a written one: its position, the first such, and its place there.
Overlaps = tuple[tuple[int, ...], ...]


class Written(NamedTuple):
    """The inputs of Dynamo's graph that a trace of it writes to."""

    positions: frozenset[int] = frozenset()
    is_merged: bool = False  # the trace needs them on one storage, even where they do not overlap


def written_by(forward: Graph, examples: Sequence[Any]) -> Written:
    for base in filter(autograd.merges_inputs, forward.find_nodes(op="placeholder")):
        # The fake of a tensor that is no view ends where its storage does. The real one may not.
        x, size = examples[autograd.input_position(base) or 0], example_of(fake_of(base).numel())
        if not torch_private.is_view(x) and size != x.untyped_storage().nbytes() // x.itemsize:
            raise StorageError("cannot trace a write to inputs that overlap in a longer storage")
    inputs = Writes(forward).written_inputs()
    positions = frozenset(at for at in map(autograd.input_position, inputs) if at is not None)
    return Written(positions, any(map(autograd.merges_inputs, inputs)))


def check_writable(examples: Sequence[Any], written: Written) -> None:
    """Leaves it to PyTorch to refuse a write to an inference tensor."""
    is_inference = any(examples[at].is_inference() for at in written.positions)
    if is_inference and not torch.is_inference_mode_enabled():
        raise StorageError("cannot write to an inference tensor outside inference mode")


def check_returned_views(gm: GraphModule) -> None:
    """Refuses an output on a written input that would lose its memory or its gradient."""
    for at, is_taken_again in autograd.differentiable_views_of_written_inputs().items():
        if not is_taken_again:
            raise StorageError("cannot return a split of a written input that needs a gradient")
        base = torch_private.base_of(fake_of(leaves(gm.graph.output_node().args[0])[at]))
        inputs = fakes_in(gm.graph.find_nodes(op="placeholder"))
        if not any(torch_private.base_of(x) is base for x in inputs if isinstance(x, Tensor)):
            raise StorageError("cannot return a detached input to which a write gave a gradient")


def unmerged(compiled: Function, merged: outputs.Merged) -> Function:
    """Returns a merged input itself, and has autograd see the writes to it, through outputs too."""

    def call(*inputs: Any) -> Any:
        written = [inputs[at] for at in merged.unseen if at >= -len(inputs)]
        torch.autograd.graph.increment_version(written)  # before the call can save one
        owners = {x.untyped_storage(): x for x in written}
        results = list(compiled(*inputs))
        for at, y in enumerate(results):
            if at in merged.returned and merged.returned[at] >= -len(inputs):
                results[at] = inputs[merged.returned[at]]
                continue
            is_view = is_dense(y) and y.untyped_storage() in owners
            if is_view and y.is_leaf and not any(y is x for x in inputs):
                view = outputs.taken_from(owners[y.untyped_storage()].detach(), y)
                results[at] = view.requires_grad_(y.requires_grad)
        return results

    return call if merged.unseen or merged.returned else compiled


def anchored_positions(gm: GraphModule) -> list[int]:
    """The inputs of Dynamo's graph whose offsets a trace builds in, for an `as_strided`."""
    calls = [n for n in gm.graph.nodes if n.op != "placeholder" and "as_strided" in name_of(n)]
    calls = [n for n in calls if len(n.args) > 3 or "storage_offset" in n.kwargs]
    viewed = storages([call.all_input_nodes for call in calls])
    return [
        at
        for at, x in enumerate(gm.graph.find_nodes(op="placeholder") if viewed else ())
        if storages(x) & viewed and isinstance(fake_of(x).storage_offset(), int)
    ]


@autograd.without_overrides
def share_memory(inputs: Sequence[Any]) -> bool:
    dense = list(filter(is_dense, inputs))
    return len({tensor.untyped_storage() for tensor in dense}) < len(dense)


def is_untraceable(failure: Exception, inputs: Sequence[Any]) -> bool:
    """Whether tracing has failed for the way in which memory is shared or written.

    It takes the gradient of every output at once, where eager only fails on those that are taken.
    """
    if isinstance(failure, PipelineError):
        return isinstance(failure, StorageError)
    is_refusal = type(failure) in (AssertionError, RuntimeError)
    writes = ("set_ on a graph input", "modified by an inplace operation")
    return is_refusal and (share_memory(inputs) or any(text in str(failure) for text in writes))


class Watch:
    """`key_of` tells how a call's inputs overlap. A trace serves those whose key is `traced`."""

    def __init__(self, gm: GraphModule, examples: Sequence[Any], written: Written) -> None:
        self._anchored, self._last_apart = anchored_positions(gm), tuple[Any, ...]()
        self.key_of: Function = self._key
        if any(isinstance(x, Tensor) and type(x) not in PLAIN_TYPES for x in examples):
            self.key_of = autograd.without_overrides(self._key)
        autograd.without_overrides(self._watch)(examples, written)
        self.traced: Overlaps | None = self.key_of(examples)

    def _watch(self, examples: Sequence[Any], written: Written) -> None:
        memory = {at: x.untyped_storage() for at, x in enumerate(examples) if is_dense(x)}
        changed = {memory.get(at) for at in written.positions}
        self._written = [at for at in memory if memory[at] in changed]
        self._read = [at for at in memory if memory[at] not in changed]
        self._sizes = [at for at, x in enumerate(examples) if not isinstance(x, Tensor)]
        self._merged = self._places(examples) if written.is_merged else ()

    def _key(self, inputs: Sequence[Any]) -> Overlaps | None:
        """Empty if a graph for separate inputs will do, and None if no graph will."""
        found: Overlaps | None = ()
        apart = {inputs[at].untyped_storage() for at in self._read}
        count = len(apart) + len(self._written)
        for at in self._written:
            if (storage := inputs[at].untyped_storage()).resizable():  # unlike one that NumPy has
                apart.add(storage)
        if len(apart) < count:
            found = self._overlaps(inputs)
        if self._anchored and found is not None:
            found += tuple((inputs[at].storage_offset(),) for at in self._anchored)
        return found

    def _overlaps(self, inputs: Sequence[Any]) -> Overlaps | None:
        # Many views of one flat buffer tend to come again, and are slow to compare.
        dense = list(map(inputs.__getitem__, self._written + self._read))
        sizes = [x for at in self._sizes if type(x := inputs[at]) is int]
        key = *map(Tensor.data_ptr, dense), *map(Tensor.storage_offset, dense), *sizes
        if key == self._last_apart:
            return ()
        found, pairs = self._places(inputs), list(self._meeting(inputs))
        if any(a.untyped_storage() is not b.untyped_storage() for a, b in pairs):
            return None
        if pairs or (found and found == self._merged):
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

    def _meeting(self, inputs: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """The pairs in which one is written, and reaches into the bytes of the other."""
        watched, written = self._written + self._read, set(self._written)
        spans = {at: byte_range(x) for at in watched if (x := inputs[at]).numel() and not x.is_meta}
        reaching: list[int] = []
        for at in sorted(spans, key=lambda at: spans[at].start):
            reaching = [other for other in reaching if spans[other].stop > spans[at].start]
            yield from ((inputs[at], inputs[n]) for n in reaching if {at, n} & written)
            reaching.append(at)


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
        watch = Watch(gm, examples, written)
        self._key_of = watch.key_of
        self._graphs = {} if watch.traced is None else {watch.traced: compiled}

    def __call__(self, *inputs: Any) -> Any:
        key = self._key_of(inputs)
        return (self._graphs.get(key) or self._new_graph(key))(*inputs)

    def _new_graph(self, key: Overlaps | None) -> Function:
        if key is None:
            problem = "a mutated input overlaps one that is on another storage"
        elif any(name_of(node) == "_enter_autocast" for node in self._gm.graph.nodes):
            problem = "the inputs overlap in a new way, and autocast cannot be traced again"
        elif len(self._graphs) >= _MOST_GRAPHS:
            problem = f"a mutated input has overlapped the others in more than {_MOST_GRAPHS} ways"
            if anchored_positions(self._gm):
                problem += ", or one of as_strided has had as many offsets"
        else:
            # Dynamo keeps its graphs by code object, so each needs one of its own.
            self._graphs[key] = self._compile_again(_as_new_function(self._gm))
            return self._graphs[key]
        if not self._may_fall_back:
            raise UnsupportedError(f'fallback="error", but {problem}')
        log.info("PyTorch runs a graph, because %s", problem)
        return self._gm


def _place_of(x: Tensor, first: Tensor) -> tuple[int, ...]:
    """The graph is given the base of inputs that it has merged, and takes them from that."""
    base = torch_private.base_of(x)
    kinship = base is x, base is torch_private.base_of(first)
    offsets = int(x.storage_offset()), int(base.storage_offset())
    return *kinship, *offsets, *base.shape, *base.stride()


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
