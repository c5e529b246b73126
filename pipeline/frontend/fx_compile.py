"""Compiles one functional ATen graph: the step that `torch.compile` and `export` share."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from pipeline import compiler, ir, progress
from pipeline.frontend.fx.nodes import fakes_in
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.importer import Importer
from pipeline.options import Options
from pipeline.runtime import cuda
from pipeline.runtime.codegen import Contract
from pipeline.runtime.graph import CompiledGraph, Subgraph

DEFAULT_TARGET = "sm_90"
CPU = torch.device("cpu")


class Origin(NamedTuple):
    """What a graph was compiled from."""

    text: str  # of the imported module
    reasons: dict[tuple[str, str], str]  # as in `Imported`
    target: str
    options: Options


Listener = Callable[[CompiledGraph, Origin], None]
# How `explain` learns of each graph, before that graph has run.
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def main_device(gm: GraphModule) -> torch.device:
    """The GPU that holds the most of a graph's tensors, or else the CPU."""
    values = fakes_in(list(gm.graph.nodes))
    devices = Counter(v.device for v in values if isinstance(v, torch.Tensor))  # `is_cuda` is slow
    return next((device for device, _ in devices.most_common() if device.type == "cuda"), CPU)


def target_of(device: torch.device | None) -> str:
    return cuda.target_of(device.index) if device and device.type == "cuda" else DEFAULT_TARGET


def has_kernels_on(device: torch.device, options: Options) -> bool:
    """Whether a device's ops run as our kernels, on a GPU or in the interpreter."""
    return device.type == "cuda" or options.interpret or not torch.cuda.is_available()


def unguarded(gm: GraphModule) -> Contract:
    """The contract for inputs that come from other graphs, in strides that nothing guards."""
    inputs = gm.graph.find_nodes(op="placeholder")
    names = {number: f"the graph's input {node.name}" for number, node in enumerate(inputs)}
    return Contract(names, mutated_inputs(gm))


def mutated_inputs(gm: GraphModule) -> frozenset[int]:
    nodes = set(Writes(gm.graph).written_inputs())
    inputs = gm.graph.find_nodes(op="placeholder")
    return frozenset(number for number, node in enumerate(inputs) if node in nodes)


def settings_of_now() -> Callable[[], AbstractContextManager[None]]:
    """Gives a context that brings back the settings which a graph's import and passes read.

    A backward graph is compiled at its first call, but serves every later one, and Dynamo's guards
    and the key hold only the settings of the forward call.
    """
    accessors: list[Any] = [
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.get_default_dtype, torch.set_default_dtype),
        *(
            (partial(getattr, owner, "fp32_precision"), partial(setattr, owner, "fp32_precision"))
            for owner in (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
        ),
    ]
    wanted = [get() for get, _ in accessors]

    @contextmanager
    def restored() -> Iterator[None]:
        with ExitStack() as undo:
            for (get, put), value in zip(accessors, wanted):
                if (found := get()) != value:
                    undo.callback(put, found)
                    put(value)
            yield

    return restored


def compile_graph(
    gm: GraphModule,
    contract: Contract,
    options: Options,
    device: torch.device | None,
    target: str | None = None,
) -> tuple[CompiledGraph, Origin]:
    """Makes kernels of the ops on `device`. The `target` defaults to that device's own."""
    target = target or target_of(device)
    reads_storage = any("as_strided" in str(node.target) for node in gm.graph.nodes)
    contract = replace(contract, reads_storage=reads_storage)

    def compile_subgraph(inner: GraphModule) -> Subgraph:
        return Subgraph(compile_graph(inner, unguarded(inner), options, device, target)[0])

    with progress.shown(f"compiling {len(gm.graph.nodes)} ops"), ir.session():
        imported = Importer(gm, device, compile_subgraph).run()
        origin = Origin(ir.text(imported.module, True), imported.reasons, target, options)
        graph = compiler.compile_module(
            imported.module, imported.constants, contract, device, target, options, origin.text
        )
        del imported  # frees the module under the lock
    if listen := listener.get():
        listen(graph, origin)
    if graph.dump_folder:
        (graph.dump_folder / "fx.txt").write_text(gm.print_readable(False, include_stride=True))
    return graph, origin
