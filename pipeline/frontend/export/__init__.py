"""`pipeline.export`: traces a model once, ahead of time, and compiles it to a `Program`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node, map_arg

from pipeline import compiler
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.frontend import fx_compile, rewrites
from pipeline.frontend.capture.decompositions import decompositions
from pipeline.frontend.capture.tracing import amended_tracing
from pipeline.frontend.export import aliases, meta, retracing
from pipeline.frontend.export.sizes import Example, SmallExamples
from pipeline.frontend.export.strides import anchored_inputs, marking_questions, pinned_inputs
from pipeline.frontend.fx.editing import insert, rebased
from pipeline.frontend.fx.nodes import calls_of, fake_of, storages
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.importer import user_kernels
from pipeline.options import Options
from pipeline.program import Program
from pipeline.runtime.codegen import Contract
from pipeline.runtime.exported import Exported, Interface, Key, SmallSizes
from pipeline.runtime.graph import Entry
from pipeline.runtime.weights import Weights
from pipeline.targets.target import describe
from pipeline.torch_private import exporting, pytree


def export(
    model: Callable[..., Any] | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | Sequence[str] = fx_compile.DEFAULT_TARGET,
    options: Mapping[str, Any] | None = None,
) -> Program:
    """Compiles a module or function for one `target` or several, which this machine need not have.

    `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`. What that function
    returns can be the `model` too, and then holds all three.
    """
    settings, targets = Options.parse(options), _targets(target)
    # Tracing patches PyTorch for all threads, so exports take turns with each other and Dynamo.
    with exporting.compile_lock:
        module, example = _module_and_example(model, Example(args, kwargs, dynamic_shapes))  # type: ignore[arg-type]
        device = _device_of(module, example)
        if isinstance(model, ExportedProgram):
            retracing.leave_meta(module, device)  # type: ignore[arg-type]
        with meta.allocated(module, device) as absent:
            example = _example(module, example, device)
            first, *others = (_export(module, example, each, settings) for each in targets)
            named = {name: _alias(weight) for name, weight in meta.named_weights(module)}
        return Program(first, Weights(named, exporting.transient_buffers(module), absent), others)


def _targets(target: Any) -> list[str]:
    targets = list(target) if isinstance(target, list | tuple) else [target]
    if not targets or not all(isinstance(name, str) for name in targets):
        raise TypeError(f'target must be a name such as "sm_90" or a list of some, not {target!r}')
    return [describe(name).name for name in dict.fromkeys(targets)]


def _module_and_example(model: Any, given: Example) -> tuple[torch.nn.Module, Example]:
    if isinstance(model, ExportedProgram):
        if any(part is not None for part in given):
            raise TypeError("an ExportedProgram has its own args, kwargs and dynamic_shapes")
        return retracing.module_and_example(model)
    if not isinstance(given.args, tuple):
        raise TypeError(f"args must be a tuple of example inputs, not {type(given.args).__name__}")
    if not callable(model):
        raise TypeError(f"the model must be a module or a function, not {type(model).__name__}")
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    return module, given._replace(kwargs=dict(given.kwargs or {}))


def _export(module: torch.nn.Module, example: Example, target: str, settings: Options) -> Exported:
    keywords = tuple(example.kwargs)
    build = partial(_build, keywords, target, settings)
    traced = _trace(module, example, target)
    fakes, fixed = list(map(fake_of, _user_inputs(traced))), _interface(traced, keywords).fixed
    varying = [number for number in range(len(fakes)) if number not in fixed]
    examples = SmallExamples(module, example, fakes, varying)
    small, modes = SmallSizes(examples.dimensions), _current_modes()
    program = build(traced, small)
    traces: dict[Key, ExportedProgram | str] = {}
    for key, smaller in examples:
        # The model is run now, since it may change. The rest can wait for such a call.
        try:
            with exporting.quiet_failures():
                traces[key] = _trace(module, smaller, target)
        except Exception as failure:  # as eager raises, for the first row of an empty tensor
            traces[key] = _in_brief(failure)

    def cases(build: Callable[..., Exported]) -> dict[Key, Any]:
        later = partial(_build_small, build, modes)
        return {key: x if isinstance(x, str) else partial(later, x) for key, x in traces.items()}

    def standalone() -> Exported:
        again = partial(build, is_standalone=True)
        with exporting.compile_lock, modes():
            return again(traced, SmallSizes(small.dimensions, cases(again)))

    small.cases.update(cases(build))
    interface = replace(program.interface, size_names=examples.names)
    return replace(program, interface=interface, standalone=standalone)


def _current_modes() -> Callable[[], Any]:
    """The means to trace later under the present settings, inference mode and autocast."""
    settings, is_inference = fx_compile.settings_of_now(), torch.is_inference_mode_enabled()
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    casts = {device: torch.get_autocast_dtype(device) for device in enabled}

    @contextmanager
    def modes() -> Iterator[None]:
        with settings(), torch.inference_mode(is_inference), ExitStack() as stack:
            for device in ("cpu", "cuda"):
                if device in casts or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, casts.get(device), device in casts))
            yield

    return modes


def _in_brief(failure: Exception) -> str:
    first_line = str(failure).strip().partition("\n")[0]
    return f"tracing the model for them raised {type(failure).__name__}: {first_line}"


def _build_small(
    build: Callable[..., Exported], modes: Any, traced: ExportedProgram
) -> Exported | str:
    try:
        with exporting.compile_lock, exporting.quiet_failures(), modes():
            return build(traced, SmallSizes())
    except Exception as failure:
        return str(failure) if isinstance(failure, PipelineError) else _in_brief(failure)


@contextmanager
def _tracing(target: str) -> Iterator[None]:
    with user_kernels.traceable(target, direct_calls=True), torch.no_grad(), amended_tracing():
        yield


def _trace(module: torch.nn.Module, example: Example, target: str) -> ExportedProgram:
    """Runs the model's Python. What becomes of the model afterwards does not change the result."""
    with _tracing(target), marking_questions(), aliases.tracing_data():
        traced = torch.export.export(module, *example[:2], dynamic_shapes=example.dynamic_shapes)
    own: dict[int, torch.Tensor] = {}  # moving or casting the model changes its own tensors
    for table in (traced.state_dict, traced.constants):
        for name, value in table.items():
            if isinstance(value, torch.Tensor):
                table[name] = own.setdefault(id(value), _alias(value))
    with user_kernels.traceable(target):
        aliases.merge_second_names(traced)
    return traced


def _alias(weight: torch.Tensor) -> torch.Tensor:
    if not isinstance(weight, torch.nn.Parameter):
        return weight.detach()
    with torch.inference_mode(weight.is_inference()):
        return torch.nn.Parameter(weight.detach(), weight.requires_grad)


def _decomposed(traced: ExportedProgram, target: str) -> ExportedProgram:
    table = {**exporting.composite_decompositions(), **decompositions()}
    # Whole, attention picks its kernel on the device where it runs.
    table.pop(aten.scaled_dot_product_attention.default, None)
    with _tracing(target), exporting.keeping_copies():
        try:
            return traced.run_decompositions(table, decompose_custom_triton_ops=True)
        except AssertionError:
            aliases.explain_untraceable_writes(traced.graph_module)
            raise


def _build(
    keywords: tuple[str, ...],
    target: str,
    settings: Options,
    original: ExportedProgram,
    small: SmallSizes,
    is_standalone: bool = False,
) -> Exported:
    interface = _interface(original, keywords)
    inputs = [x for n, x in enumerate(_user_inputs(original)) if n not in interface.fixed]
    with user_kernels.traceable(target):
        pinned = pinned_inputs(original.graph_module, inputs)
    offsets = anchored_inputs(original.graph_module, inputs)
    aliases.keep_replaced_buffers(original.graph_module)
    aliasing = aliases.outputs_on_arguments(original.graph_module)
    returned = storages(original.graph.output_node().args)
    traced = _decomposed(original, target)
    state, gm = _state(traced), _plain_graph(traced, aliasing)
    user_kernels.guard_constants(gm)
    weights = list(gm.graph.find_nodes(op="placeholder"))[: len(state)]
    folding = rewrites.for_export(gm, target, settings, weights, is_standalone)
    given = [name for number, name in enumerate(interface.names) if number not in interface.fixed]
    first = len(gm.graph.find_nodes(op="placeholder")) - len(given)
    contract = Contract(
        dict(enumerate(given, first)),
        fx_compile.mutated_inputs(gm),
        from_user=True,
        conditions=exporting.size_conditions(traced, [inputs[number] for number in pinned]),
        pinned={first + number: reason for number, reason in pinned.items()},
        offsets={first + number: offset for number, offset in offsets.items()},
        returned=frozenset(n for n, x in enumerate(inputs, first) if returned & storages(x)),
    )
    device = fx_compile.main_device(gm)
    graph, origin = fx_compile.compile_graph(gm, contract, settings, device, target)
    graph.folding = folding

    def entry_on(place: torch.device) -> Entry:
        if fx_compile.has_kernels_on(place, settings):
            return graph.replaying_entry(place) if settings.replays else graph.entry(place)
        return fx_compile.compile_graph(gm, contract, settings, None, target)[0].entry()

    renewed = aliases.conflated_outputs(original.graph_module, graph.plan)
    interface = replace(interface, renewed=renewed)
    text_after = compiler.stages_of(origin.text, target, settings)
    return Exported(graph, state, interface, small, target, settings.replays, entry_on, text_after)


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


def _device_of(module: torch.nn.Module, example: Example) -> torch.device:
    """The one that the meta device stands for."""
    tensors = [*module.parameters(), *module.buffers(), *pytree.tree_leaves(tuple(example[:2]))]
    devices = (x.device for x in tensors if isinstance(x, torch.Tensor) and not x.is_meta)
    return next(devices, fx_compile.CPU)


def _example(module: torch.nn.Module, given: Example, device: torch.device) -> Example:
    args, kwargs, dynamic_shapes = given
    if isinstance(dynamic_shapes, torch.export.AdditionalInputs | torch.export.ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)  # by their identity
    args, kwargs = pytree.tree_map_only(torch.Tensor, partial(_apart, device), (args, kwargs))
    return Example(args, kwargs, dynamic_shapes)


def _apart(device: torch.device, example: torch.Tensor) -> torch.Tensor:
    """An alias that tracing ties to no other input, as it would a view or a repeated tensor.

    An example on the meta device stands for one on `device`.
    """
    alias = example.detach()
    if example.is_meta:
        alias = alias.new_empty_strided(example.shape, example.stride(), device=device)
    vars(alias).update(vars(example))  # the marks of dynamic sizes
    return alias


def _user_inputs(traced: ExportedProgram) -> list[Node]:
    pairs = zip(traced.graph_signature.input_specs, traced.graph.find_nodes(op="placeholder"))
    return [node for spec, node in pairs if spec.kind == InputKind.USER_INPUT]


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


def _plain_graph(traced: ExportedProgram, aliasing: set[int]) -> GraphModule:
    """The graph as AOTAutograd would give it: mutations are trailing copies, not outputs.

    In eager, the outputs at the positions `aliasing` share memory with an argument.
    """
    gm, signature = traced.graph_module, traced.graph_signature
    graph, output = gm.graph, gm.graph.output_node()
    inputs = list(zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True))
    state = {spec.target: node for spec, node in inputs}
    given = {spec.arg.name: node for spec, node in inputs}
    results, copies = [], {}  # for each new value, the node that copies it to its argument
    for spec, value in zip(signature.output_specs, output.args[0], strict=True):  # type: ignore[arg-type]
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.kind.name.endswith("_MUTATION"):
            mutated = (given if spec.kind == OutputKind.USER_INPUT_MUTATION else state)[spec.target]
            copies[value] = insert(output, aten.copy_.default, (mutated, value), fake_of(mutated))
        elif spec.kind != OutputKind.TOKEN:
            raise UnsupportedError(f"cannot export an output of the kind {spec.kind.name}")
    for at in aliasing:
        results[at] = rebased(results[at], copies)
    output.args = (tuple(results),)
    for node in calls_of(graph, aten._assert_tensor_metadata.default):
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
