"""`pipeline.export`: traces a model once, ahead of time, and compiles it to a `Program`."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node, map_arg

from pipeline import compiler, torch_private
from pipeline.errors import UnsupportedError
from pipeline.frontend import fx_compile, rewrites, user_kernels
from pipeline.frontend.decompositions import decompositions
from pipeline.frontend.registry import aten
from pipeline.frontend.tracing import amended_tracing
from pipeline.options import Options
from pipeline.runtime.codegen import Contract
from pipeline.runtime.graph import CompiledGraph, Entry
from pipeline.runtime.program import Interface, Program
from pipeline.targets.gpu import describe


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = fx_compile.DEFAULT_TARGET,
    options: Mapping[str, Any] | None = None,
) -> Program:
    """Compiles a module or function for the GPU `target`, which this machine need not have.

    `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`.
    """
    settings = Options.parse(options)
    describe(target)
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of example inputs, not {type(args).__name__}")
    with user_kernels.traceable(target, direct_calls=True):
        traced = _trace(model, args, dict(kwargs or {}), dynamic_shapes)
    state, interface = _state(traced), _interface(traced, tuple(kwargs or ()))
    gm = _plain_graph(traced)
    user_kernels.guard_constants(gm)
    rewrites.for_export(gm)
    given = [name for number, name in enumerate(interface.names) if number not in interface.fixed]
    contract = Contract(
        dict(enumerate(given, len(state))),
        fx_compile.mutated_inputs(gm),
        from_user=True,
        conditions=torch_private.size_conditions(traced),
    )
    device = fx_compile.main_device(gm)
    texts: list[str] = []

    def keep_text(_: CompiledGraph, origin: fx_compile.Origin) -> None:
        texts.append(origin.text)

    graph = fx_compile.compile_graph(gm, contract, settings, device, target, keep_text)

    def entry_on(place: torch.device) -> Entry:
        if fx_compile.has_kernels_on(place, settings):
            return graph.replaying_entry(place) if settings.replays else graph.entry(place)
        return fx_compile.compile_graph(gm, contract, settings, None, target).entry()

    text_after = compiler.stages_of(texts[0], target, settings)
    return Program(graph, state, interface, entry_on, text_after, target, settings.replays)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = _as_forward(function)


def _as_forward(function: Any) -> Callable[..., Any]:
    """Keeps the signature, which `dynamic_shapes` refers to, if there is one."""
    if inspect.isbuiltin(function):
        return lambda *args, **kwargs: function(*args, **kwargs)
    if not inspect.isfunction(function):
        return function
    # Export records the source lines of no function but one of this name.
    code = function.__code__.replace(co_name="forward")
    renamed = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    renamed.__kwdefaults__ = function.__kwdefaults__
    vars(renamed).update(vars(function))
    return renamed


def _trace(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    if not callable(model):
        raise TypeError(f"the model must be a module or a function, not {type(model).__name__}")
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows tensors by identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    args, kwargs = torch_private.pytree.tree_map_only(torch.Tensor, _apart, (args, kwargs))
    table = {**torch_private.composite_decompositions(), **decompositions()}
    # Whole, attention picks its kernel on the device where it runs.
    table.pop(aten.scaled_dot_product_attention.default, None)
    with torch.no_grad(), amended_tracing():
        traced = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
        return traced.run_decompositions(table, decompose_custom_triton_ops=True)


def _apart(example: torch.Tensor) -> torch.Tensor:
    """An alias that tracing ties to no other input, as it would a view or a repeated tensor."""
    alias = example.detach()
    vars(alias).update(vars(example))  # the marks of dynamic sizes
    return alias


def _state(traced: ExportedProgram) -> list[Any]:
    """The graph's leading arguments: parameters, buffers and constants."""
    values = {**traced.state_dict, **traced.constants}
    state = []
    for spec in traced.graph_signature.input_specs:
        if spec.kind == InputKind.TOKEN:
            state.append(torch.empty(0))
        elif spec.kind != InputKind.USER_INPUT:
            value = values[spec.target]
            state.append(value.detach() if isinstance(value, torch.Tensor) else value)
    return state


def _interface(traced: ExportedProgram, keywords: tuple[str, ...]) -> Interface:
    specs = traced.graph_signature.input_specs
    inputs = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
    return Interface(
        traced.call_spec.in_spec,
        traced.call_spec.out_spec,
        keywords,
        tuple(f"input '{given.name}'" for given in inputs),
        {n: given.value for n, given in enumerate(inputs) if isinstance(given, ConstantArgument)},
    )


def _plain_graph(traced: ExportedProgram) -> GraphModule:
    """The graph as AOTAutograd would give it: mutations are trailing copies, not outputs."""
    gm, signature = traced.graph_module, traced.graph_signature
    graph, output = gm.graph, gm.graph.output_node()
    inputs = list(zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True))
    state = {spec.target: node for spec, node in inputs}
    given = {spec.arg.name: node for spec, node in inputs}
    results = []
    for spec, value in zip(signature.output_specs, output.args[0], strict=True):  # type: ignore[arg-type]
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.kind.name.endswith("_MUTATION"):
            mutated = (given if spec.kind == OutputKind.USER_INPUT_MUTATION else state)[spec.target]
            with graph.inserting_before(output):
                copy = graph.call_function(aten.copy_.default, (mutated, value))
            copy.meta["val"] = mutated.meta["val"]
        elif spec.kind != OutputKind.TOKEN:
            raise UnsupportedError(f"cannot export an output of the kind {spec.kind.name}")
    output.args = (tuple(results),)
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for given_spec, node in inputs:
        if isinstance(given_spec.arg, ConstantArgument):
            _inline(node, given_spec.arg.value)
    gm.recompile()
    return gm


def _inline(node: Node, constant: Any) -> None:
    for user in list(node.users):
        arguments = user.args, user.kwargs
        user.args, user.kwargs = map_arg(arguments, lambda n: constant if n is node else n)
    node.graph.erase_node(node)
