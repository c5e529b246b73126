"""The `torch.compile` backend: AOTAutograd makes functional ATen graphs, and each is compiled."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from pipeline import collector, progress, torch_private
from pipeline.errors import UnsupportedError
from pipeline.frontend import fx_compile, rewrites
from pipeline.frontend.building.in_place import note_inference
from pipeline.frontend.caching import graph_cache, precompiled
from pipeline.frontend.capture import overlaps
from pipeline.frontend.capture.decompositions import decompositions
from pipeline.frontend.capture.dirty_marks import keep_dirty_marks
from pipeline.frontend.capture.functionalization import StorageError
from pipeline.frontend.capture.tracing import amended_tracing
from pipeline.frontend.importer import user_kernels
from pipeline.frontend.importer.aliases import note_aliases, part_from_differentiable
from pipeline.frontend.training import random
from pipeline.frontend.training.gates import add_gates
from pipeline.frontend.training.partition import partition
from pipeline.options import Options
from pipeline.runtime import borrowing
from pipeline.runtime.codegen import Contract
from pipeline.runtime.folding import Folder, Folding
from pipeline.runtime.graph import CompiledGraph, Entry
from pipeline.runtime.reach import Reach
from pipeline.targets import cubin
from pipeline.torch_private import (
    PLAIN_TYPES,
    autograd,
    caching,
    checkpoints,
    frames,
    function_wiring,
    functions,
    guards,
    late_reads,
    outputs,
    tangents,
    tensor_hooks,
    ties,
    unreached,
)

log = logging.getLogger(__name__)

_NODES_PER_WORKER = 24  # of Dynamo's graph; a smaller one compiles before a worker has started


def compile(model: Any = None, **settings: Any) -> Any:
    """`torch.compile` with this compiler. It takes the same arguments, and is also a decorator.

    The `options` are "fallback", "freezing", "interpret", "mode", "products" and "schedule".
    """
    if "backend" in settings:
        raise TypeError("pipeline.compile() takes no 'backend': it is one")
    Options.parse(settings.get("options"), settings.get("mode"))  # fails now, not at the first call
    return torch.compile(model, backend=backend, **settings)


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="pipeline")` calls with each graph that Dynamo captures."""
    settings = Options.parse(options, mode)
    keep_dirty_marks(gm)
    if caching.is_precompiling():
        with _compiling("tracing"), user_kernels.traceable(fx_compile.DEFAULT_TARGET):
            return precompiled.precompile(gm, example_inputs, settings, _trace, _entry)
    run = _runner(gm, example_inputs, settings)
    checkpoints.drop_policies(gm)
    return late_reads.checked(gm, run)


def _runner(
    gm: GraphModule, example_inputs: Sequence[Any], settings: Options
) -> Callable[..., Any]:
    slot, is_strict = graph_cache.Slot(), settings.fallback == "error"
    guards.guard_held(gm)
    if reason := _hidden_derivatives(example_inputs):
        if is_strict:
            raise UnsupportedError(f'fallback="error", but {reason}')
        log.info("PyTorch runs a graph, because %s", reason)
        return gm
    if not overlaps.share_memory(example_inputs):  # for which tracing adds guards of another kind
        slot.find(gm, example_inputs, settings)
    if _needs_gradients(example_inputs):
        # Checkpointing runs a call again, and needs the same tensors saved, so the same graph.
        guards.keep_graphs_in_order()
    try:
        with _compiling("tracing"), user_kernels.traceable(fx_compile.DEFAULT_TARGET):
            run = slot.load(partial(_entry, settings)) or _trace(gm, example_inputs, settings, slot)
        written = slot.compiled.written
        overlaps.check_writable(example_inputs, written)
    except Exception as failure:
        if not overlaps.is_untraceable(failure, example_inputs):
            raise
        if is_strict:
            raise StorageError(f'fallback="error", but tracing refuses: {failure}') from failure
        log.info("PyTorch runs a graph, because of this: %s", failure)
        checkpoints.skip_frame_with_one(gm)
        run, written = gm, overlaps.Written(frozenset(range(len(example_inputs))), is_merged=True)
    if not written.positions and not overlaps.anchored_positions(gm):
        return run
    again = partial(compile, fullgraph=is_strict, options=asdict(settings))
    return overlaps.Guarded(gm, example_inputs, written, run, again, not is_strict)


frames.around_each(
    backend,
    collector.paused,
    functions.with_own_arguments,
    checkpoints.as_functions,
    function_wiring.as_in_eager,
    tensor_hooks.as_in_eager,
)


@contextmanager
def _compiling(activity: str) -> Iterator[None]:
    with collector.paused(), progress.shown(activity):
        yield


def _trace(
    gm: GraphModule, example_inputs: Sequence[Any], settings: Options, slot: graph_cache.Slot
) -> Callable[..., Any]:
    if any(isinstance(value, torch.Tensor) and value.is_cuda for value in example_inputs):
        cubin.pool.start(len(gm.graph.nodes) // _NODES_PER_WORKER)  # while AOTAutograd traces
    rewrites.before_tracing(gm)
    is_plain, input_count = _has_plain_inputs(example_inputs), len(example_inputs)
    compiled, forward_settings = slot.compiled, fx_compile.settings_of_now()
    grad_mode = autograd.new_grad_mode(gm.graph)
    examples = list(example_inputs)
    unwrapped: list[Entry] = []
    # Dynamo has traced what these do, which the graph's own calls must not do again.
    overrides = any(map(_may_override_functions, example_inputs))

    def forward(graph: GraphModule, inputs: Sequence[Any]) -> Entry:
        note_aliases(graph.graph)
        part_from_differentiable(graph.graph)
        return finish(graph)

    def finish(graph: GraphModule, folding: Folding | None = None) -> Entry:
        if autograd.reassigns_an_input():  # its views, and writes to it, lose the old memory
            raise StorageError("cannot trace an assignment to an input's .data; use copy_")
        overlaps.check_returned_views(gm)
        autograd.correct_metadata(grad_mode)
        compiled.written = overlaps.written_by(graph.graph, examples)
        return _compile(graph, Contract(shown=graph.meta.get("shown")), settings, compiled, folding)

    def backward(graph: GraphModule, inputs: Sequence[Any]) -> Entry:
        with _compiling("the backward graph"), forward_settings():
            reach = add_gates(graph.graph)
            entry = _compile(graph, fx_compile.unguarded(graph), settings, compiled, reach=reach)
        return autograd.boxed(autograd.without_overrides(entry)) if overrides else entry

    def inference(graph: GraphModule, inputs: Sequence[Any]) -> Entry:
        if fx_compile.has_kernels_on(device := fx_compile.main_device(graph), settings):
            random.split_seeds(graph, device)
        note_aliases(graph.graph)
        folding = rewrites.for_inference(
            graph, settings, autograd.weights_of(graph.graph, gm.graph)
        )
        note_inference(graph.graph)
        entry = finish(graph, folding)
        if is_plain and len(inputs) == input_count and not autograd.needs_runtime_wrapper():
            unwrapped.append(entry)
            compiled.is_bare, compiled.versioned = True, autograd.versioned_inputs()
        return entry

    trace = autograd.aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=inference,
        decompositions=decompositions(),
        partition_fn=partial(partition, settings, gm.graph),
        keep_inference_input_mutations=True,
    )
    # AOTAutograd merges inputs that share memory, then replays an output's views on the wrong base.
    is_merged = overlaps.share_memory(example_inputs)
    fixes: dict[str, Any] = {"view_replay_for_aliased_outputs": False} if is_merged else {}
    if autograd.functorch_config.backward_pass_autocast == "same_as_forward":
        fixes["backward_pass_autocast"] = "off"  # or the gradients of float32 regions lose bits
    with (
        autograd.functorch_config.patch(fixes),
        outputs.as_in_eager() as merged,
        outputs.around_graph(compiled.histories.note),
        outputs.around_graph(ties.tying),
        tangents.watched(),
        unreached.noting_routes(),
        amended_tracing(),
        slot.keeping(compiled),
    ):
        wrapped = trace(gm, example_inputs)
    examples.clear()  # AOTAutograd keeps the functions above for as long as the graph lives
    wrapped = compiled.histories.around(overlaps.unmerged(wrapped, merged))
    if not unwrapped:
        return autograd.without_overrides(wrapped) if overrides else wrapped
    # AOTAutograd's wrappers have next to nothing to do here, and would take as long as a launch.
    (entry,) = unwrapped
    return graph_cache.unboxed(entry, compiled.versioned)


def _hidden_derivatives(inputs: Sequence[Any]) -> str | None:
    """Why the graph would have to carry derivatives of which AOTAutograd knows nothing."""
    if guards.guard_forward_mode():
        return "kernels have no forward-mode derivatives"
    if any(isinstance(x, torch.Tensor) and torch.func.debug_unwrap(x) is not x for x in inputs):
        return "a transform of torch.func has wrapped one of its inputs"
    return None


def _needs_gradients(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def _may_override_functions(value: Any) -> bool:
    """AOTAutograd takes apart a subclass that wraps tensors. Any other reaches the graph."""
    is_subclass = isinstance(value, torch.Tensor) and type(value) not in PLAIN_TYPES
    is_stand_in = torch_private.is_plain_fake(value)  # as DDP gives the parts of a graph
    return is_subclass and not is_stand_in and not hasattr(value, "__tensor_flatten__")


def _has_plain_inputs(inputs: Sequence[Any]) -> bool:
    """Whether ops on these inputs involve neither autograd, autocast nor a tensor subclass."""
    tensors = [value for value in inputs if not isinstance(value, int | torch.SymInt)]
    return (
        all(type(tensor) in PLAIN_TYPES for tensor in tensors)
        and not _needs_gradients(tensors)
        and not torch_private.is_any_autocast_enabled()
    )


def _compile(
    gm: GraphModule,
    contract: Contract,
    options: Options,
    compiled: graph_cache.Compiled,
    folding: Folding | None = None,
    reach: Reach | None = None,
) -> Entry:
    device = fx_compile.main_device(gm)
    kernel_device = device if fx_compile.has_kernels_on(device, options) else None
    graph, _ = fx_compile.compile_graph(gm, contract, options, kernel_device)
    graph.folding, graph.reach, graph.borrowed = folding, reach, gm.meta.get("borrowed", ())
    entry = _entry(options, graph)
    compiled.graphs.append(graph)
    return entry


def _entry(options: Options, graph: CompiledGraph) -> Entry:
    entry = graph.replaying_entry() if options.replays else graph.entry()
    entry = graph.reach.around(entry) if graph.reach else entry
    entry = borrowing.around(entry, graph.borrowed) if graph.borrowed else entry
    return autograd.boxed(Folder(graph.folding).before(entry) if graph.folding else entry)
