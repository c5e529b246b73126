"""Calls a function under Dynamo, and collects the graphs that the compiler makes of it.

Each graph is compiled as usual, but eager PyTorch computes its results: the code after a graph
break needs real values, and the interpreter would be slow. On a GPU the compiled graph also runs
once on the side, forward and backward, so that its kernels and calls are timed on real arguments.
"""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from pipeline.frontend import backend, fx_compile
from pipeline.report.breaks import Break, Breaks
from pipeline.report.isolation import fresh_dynamo
from pipeline.report.times import Stopwatch, Use, bytes_of, dense_tensors, estimate
from pipeline.report.undo import Journal, same_random_state, stand_in, storages
from pipeline.runtime import autotune, cuda
from pipeline.runtime.graph import CompiledGraph
from pipeline.runtime.kernel import Kernel
from pipeline.targets.target import describe
from pipeline.torch_private import backward_pass_number, explaining, pytree

log = logging.getLogger(__name__)

# These options would replay launches unseen, time other schedules, or refuse what is to be shown.
_DROPPED_OPTIONS = ("mode", "triton.cudagraphs", "max_autotune", "fallback")


@dataclass
class Frame:
    """One graph of Dynamo's."""

    ended_by: Break | None
    graphs: list[CompiledGraph] = field(default_factory=list)  # each after its subgraphs
    runs: int = 0


class Capture:
    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.frames: list[Frame] = []
        self.origins: dict[CompiledGraph, fx_compile.Origin] = {}
        self.breaks, self.stopwatch = Breaks(), Stopwatch()
        self.microseconds: dict[Kernel, float | None] = {}
        self._journal, self._is_in_graph = Journal(), False
        self._inputs: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages that graphs are given

        original, its_backend = explaining.compile_settings(fn)
        compiled = fn if its_backend is backend.backend else backend.compile(original)
        args, kwargs = _cut_from_history((args, kwargs))
        self._journal.keep(original, args, kwargs)
        with (
            same_random_state(),
            fresh_dynamo(),
            explaining.replaced_backend(backend.backend, self._backend),
            explaining.graph_breaks(self.breaks.note),
            self._journal.undoing(self._note_op),
        ):
            compiled(*args, **kwargs)

    def _time_op(self, op: Any, *use: Any) -> None:
        self.stopwatch.measure(op, Use(str(op), *use))

    def _note_op(self, op: Any, *parts: Any) -> None:
        """Eager's backward pass stands in for the backward graphs, so none of it is counted."""
        if self._is_in_graph or torch.compiler.is_compiling() or backward_pass_number() >= 0:
            return
        if (use := Use(str(op), *parts)).tensors and not _is_free(op):
            self.stopwatch.measure(op, use)
            device = use.tensors[0].device
            time = self.stopwatch.time_of(use, describe(fx_compile.target_of(device)), device)
            self.breaks.note_op(use.target.removesuffix(".default"), time)

    def _backend(
        self,
        gm: Any,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        frame = Frame(self.breaks.ending(explaining.stack_at_the_end(gm)))
        kept = {k: v for k, v in (options or {}).items() if k not in _DROPPED_OPTIONS}
        listening = fx_compile.listener.set(partial(self._note_graph, frame))
        try:
            with explaining.compiling_all_now():
                compiled = backend.backend(gm, inputs, options=kept)
        finally:
            fx_compile.listener.reset(listening)
        self.frames.append(frame)
        return partial(self._run, frame, gm, compiled)

    def _note_graph(self, frame: Frame, graph: CompiledGraph, origin: fx_compile.Origin) -> None:
        frame.graphs.append(graph)
        self.origins[graph], graph.probe = origin, self._probe

    def _run(self, frame: Frame, gm: Any, compiled: Any, *inputs: Any) -> Any:
        frame.runs += 1
        held = [*gm.parameters(), *gm.buffers()]  # such as those that an optimizer updates
        self._inputs.update(storages([*inputs, *held]))
        if frame.runs == 1 and _is_on_gpu(frame):
            self._rehearse(compiled, inputs, held)
        # PyTorch could not run a user's kernel without a GPU.
        has_users = any(k.configs for graph in frame.graphs for k in graph.kernels.values())
        outer, self._is_in_graph = self._is_in_graph, True
        try:
            results = (compiled if has_users else gm)(*inputs)
        finally:
            self._is_in_graph = outer
        if found := frame.ended_by:
            size = sum(map(bytes_of, dense_tensors(results)))
            target = describe(
                fx_compile.target_of(frame.graphs[0].device if frame.graphs else None)
            )
            found.ended_runs += 1
            found.stored_bytes += size
            found.storing_microseconds += estimate(2 * size, 0, target).microseconds
        return results

    def _rehearse(self, compiled: Any, inputs: Sequence[Any], held: list[torch.Tensor]) -> None:
        outer, self._journal = self._journal, Journal()
        try:
            with explaining.outside_dispatch_modes():
                self._journal.keep(*held)
                twins = list(map(stand_in, inputs))
                with same_random_state(), self._journal.undoing(self._time_op):
                    _forward_and_backward(compiled, twins)
        except torch.OutOfMemoryError:
            log.warning("pipeline: some kernels are not timed, for lack of GPU memory")
        finally:
            self._journal = outer

    def _probe(
        self,
        kernel: Kernel,
        owners: Sequence[torch.Tensor],
        launches: cuda.Launches | None,
        arguments: Sequence[Any],
    ) -> None:
        written = (owners[number] for number in kernel.written)
        self._journal.will_write(x for x in written if x.untyped_storage() in self._inputs)
        if launches is not None and self.microseconds.get(kernel) is None:
            with explaining.outside_dispatch_modes(), torch.no_grad():
                ms = autotune.time_launch(launches, owners, arguments)
            self.microseconds[kernel] = ms and ms * 1000


def _is_on_gpu(frame: Frame) -> bool:
    return any(g.device and g.device.type == "cuda" for g in frame.graphs)


def _is_free(op: Any) -> bool:
    """Whether an op launches nothing."""
    name = op.overloadpacket.__name__
    return op.is_view or name == "_unsafe_view" or "empty" in name or op.namespace == "prim"


def _forward_and_backward(compiled: Any, inputs: list[Any]) -> None:
    outputs = [x for x in compiled(*inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])


def _cut_from_history(arguments: Any) -> Any:
    """A `backward` in the function would otherwise run, and free, the caller's own graph."""

    def has_history(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_leaf

    twin = cache(stand_in)

    def cut(argument: Any) -> Any:
        if any(map(has_history, pytree.tree_leaves(argument))):
            return pytree.tree_map_only(has_history, twin, argument)
        return argument  # a container that is not rebuilt keeps its identity

    args, kwargs = arguments
    return tuple(map(cut, args)), {name: cut(value) for name, value in kwargs.items()}
