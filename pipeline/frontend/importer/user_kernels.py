"""Imports calls of users' `@triton.jit` kernels, which tracing has made functional.

    new = functional(kwargs={"x": x, "out": out}, tensors_to_clone=["out"])["out"]

becomes `new = writable(out)`, which is `out` itself where that is dead, and `launch(x, new)`.
What cannot be launched so, such as a kernel with tensor descriptors, is a call to Triton that
writes in place too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from pipeline import symbolic, torch_private
from pipeline.dialects import kern
from pipeline.dialects.symbols import ARGUMENT
from pipeline.frontend.building.calls import Call, Constants
from pipeline.frontend.building.in_place import writable
from pipeline.frontend.building.memory import Layout, Placed
from pipeline.frontend.building.symbols import Symbols, is_symbolic
from pipeline.frontend.fx import dtypes
from pipeline.frontend.fx.editing import insert, replace
from pipeline.frontend.fx.nodes import fake_of, packet_of, results
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.importer import higher_order
from pipeline.runtime import cuda
from pipeline.runtime.user_kernels import Config, Pointer, UserKernel, can_launch, surveys
from pipeline.symbolic import Expr
from pipeline.targets import triton_private
from pipeline.torch_private import tracing

_FUNCTIONAL = "triton_kernel_wrapper_functional"
_VIEWS = "pipeline.views"  # among a kernel's arguments: see `_on_bases`
_EMPTY = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted),
    *(aten.new_empty, aten.new_empty_strided),
}


def launch(*_: Any, **__: Any) -> None:
    """Stands in a graph for a kernel that works in place."""


def allocate() -> None:
    """Stands in a graph for memory that a kernel is the first to write."""


@contextmanager
def traceable(target: str, direct_calls: bool = False) -> Iterator[None]:
    """Lets PyTorch trace kernels with no GPU and, where Dynamo is not used, `direct_calls`."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(triton_private.without_gpu(target))
        stack.enter_context(tracing.tracing_kernels(_on_bases, written_names))
        if direct_calls:
            stack.enter_context(triton_private.redirected_launches(torch.library.wrap_triton))
        yield


def guard_constants(gm: GraphModule) -> None:
    """Makes conditions of what heuristics have computed from symbolic sizes."""
    for graph in torch_private.graphs_of(gm):
        for node in _calls(graph):
            _configs(node.kwargs)


def _calls(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if torch_private.higher_order_name(n.target) == _FUNCTIONAL]


def _configs(call: Any) -> tuple[Any, list[dict[str, Any]]]:
    """The function, and for each config the keywords that the graph does not hold."""
    kernel, constants = torch_private.traced_triton_call(call)
    function, configs = triton_private.split_autotuner(kernel)
    return function, [
        {k: guard_scalar(v) if is_symbolic(v) else v for k, v in (constants | config).items()}
        for config in configs
    ]


def _surveys(call: Any, target: str) -> list[triton_private.Survey]:
    """What each valid config does, whatever the values of the symbolic numbers."""
    kernel, constants = torch_private.traced_triton_call(call)
    function, configs = triton_private.split_autotuner(kernel)
    constexprs = triton_private.constexpr_names(function)

    given = dict(call["kwargs"])
    views = given.pop(_VIEWS, {})

    def stand_in(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor | Placed):
            kind, details = call["tma_descriptor_metadata"].get(name, (None, None))
            dtype = views[name][0] if name in views else value.dtype
            return Pointer(dtype, tuple(map(int, details[0])) if kind else ())
        if not is_symbolic(value):
            return value
        if name in constexprs or not value.node.expr.free_symbols:
            return guard_scalar(value)
        return {torch.SymInt: 3, torch.SymBool: True}.get(type(value), 0.5)

    calls = ((constants | config | given).items() for config in configs)
    return surveys(function, [{k: stand_in(k, v) for k, v in each} for each in calls], target)


def written_names(call: Any) -> list[str] | None:
    """PyTorch would look at the first config alone, and take every symbolic number to be 2."""
    found = _surveys(call, triton_private.current_target())
    return [n for n in call["kwargs"] if any(n in s.written for s in found)] if found else None


def _on_bases(call: Any) -> Any:
    """Passes a written view as its base, and notes its dtype, sizes, strides and offset.

    A kernel gets a pointer, which reaches all of the base, and the other views that it is given.
    """
    tensors = {name: x for name, x in call["kwargs"].items() if isinstance(x, torch.Tensor)}
    is_traced = all(tracing.functional_value(x) is not None for x in tensors.values())
    if not is_traced or not any(map(torch_private.is_view, tensors.values())):
        return call
    if _VIEWS in call["kwargs"] or not all(x.dtype in dtypes.NAMES for x in tensors.values()):
        return call
    bases, views = {name: torch_private.base_of(x) for name, x in tensors.items()}, {}
    for written in written_names(call) or tensors:
        base, size = bases[written], tensors[written].numel() * tensors[written].itemsize
        group = {name: x for name, x in tensors.items() if bases[name] is base}
        if len(group) > 1 or not statically_known_true(size == base.numel() * base.itemsize):
            for name, x in group.items():
                offset = x.storage_offset() - base.storage_offset() * base.itemsize // x.itemsize
                views[name] = x.dtype, tuple(x.shape), x.stride(), offset
    return call | {"kwargs": call["kwargs"] | {n: bases[n] for n in views} | {_VIEWS: views}}


def _on_views(call: Any, symbols: Symbols) -> Any:
    """Undoes `_on_bases`, once each tensor has its place in memory."""
    given = dict(call["kwargs"])
    for name, (dtype, *numbers, offset) in given.pop(_VIEWS, {}).items():
        shape, strides = (tuple(map(symbols.expr, each)) for each in numbers)
        layout = Layout(shape, strides, dtype, given[name].layout.device)
        given[name] = given[name].strided(layout, symbols.expr(offset))
    return {**call, "kwargs": given}


def unwrap(graph: Graph, device: torch.device | None) -> None:
    """Like `higher_order.unwrap`, it leaves nodes that must not be removed as dead."""
    for node in _calls(graph):
        tensors = [x for x in map(fake_of, node.all_input_nodes) if isinstance(x, torch.Tensor)]
        if tensors and all(t.dtype in dtypes.NAMES for t in tensors):
            _unwrap(node, all(t.device == device for t in tensors))


def _is_launchable(call: Any, device: torch.device) -> bool:
    function, configs = _configs(call)
    given = [item for keywords in (call["kwargs"], *configs) for item in keywords.items()]
    constexprs = triton_private.constexpr_names(function)
    target = cuda.target_of(device.index) if device.type == "cuda" else "sm_90"
    return (
        all(v.dtype in dtypes.IN_KERNELS for _, v in given if isinstance(v, Placed))
        and not any(isinstance(v, tuple | list) and name not in constexprs for name, v in given)
        and not triton_private.is_gluon(function)
        and not call["tma_descriptor_metadata"]
        and all(config.get("num_ctas", 1) == 1 for config in configs)
        and not {"ir_override", "launch_cooperative_grid"} & dict(given).keys()
        and all(map(can_launch, _surveys(call, target)))
    )


def _unwrap(node: Any, is_on_device: bool) -> None:
    given, fakes = dict(node.kwargs["kwargs"]), node.meta["val"]
    owned: dict[Node, Node] = {}  # a tensor that is passed twice stays one tensor
    for name in node.kwargs["tensors_to_clone"]:
        if (source := given[name]) not in owned:
            is_new = _is_uninitialised(source) and name not in given.get(_VIEWS, ())
            target, args = (allocate, ()) if is_new else (writable, (source,))
            owned[source] = insert(node, target, args, fakes[name])
    given = {k: owned.get(v, v) if isinstance(v, Node) else v for k, v in given.items()}
    settings = {k: v for k, v in node.kwargs.items() if k not in ("tensors_to_clone", "kwargs")}
    insert(node, launch, (is_on_device, *owned.values()), None, **settings, kwargs=given)
    for name, pick in results(node):
        replace(pick, given[name])
    node.graph.erase_node(node)


def _is_uninitialised(node: Any) -> bool:
    """Whether it is the result of `empty`, or a view of one. Nothing changes a functional node."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return packet_of(node) in _EMPTY


def describe_call(args: Any, call: Any, symbols: Symbols, constants: Constants) -> Call:
    """The `host.call` for a `launch` node, from the values of its arguments."""
    (is_on_device, *owned), call = args, _on_views(call, symbols)
    function, configs = _configs(call)
    given, constexprs = call["kwargs"], triton_private.constexpr_names(function)
    tensors = list({id(v): v for v in given.values() if isinstance(v, Placed)}.values())
    written = [x for x in tensors if any(x.storage is base.storage for base in owned)]
    if not is_on_device or not _is_launchable(call, tensors[0].layout.device):
        by_triton = higher_order.describe_call(higher_order.TRITON_LAUNCH, (), call)
        return by_triton._replace(written=written)
    positions = {id(tensor): at for at, tensor in enumerate(tensors)}
    scalars: dict[Expr, str] = {}

    def argument(value: Expr, type: str = "index") -> int:
        scalars.setdefault(value, type)
        return len(tensors) + list(scalars).index(value)

    def over_arguments(size: Expr) -> Expr:
        names = sorted(size.symbols)
        return size.substitute({n: ARGUMENT.symbol(argument(symbolic.symbol(n))) for n in names})

    numbers, known = {}, {}
    for name, value in given.items():
        if isinstance(value, Placed):
            numbers[name] = positions[id(value)]
        elif not is_symbolic(value):
            known[name] = value
        elif name in constexprs or not value.node.expr.free_symbols:
            known[name] = guard_scalar(value)
        else:
            type = {torch.SymInt: "index", torch.SymBool: "i1"}.get(value.__class__, "f64")
            numbers[name] = argument(symbols.expr(value), type)
    grids = [tuple(over_arguments(symbols.expr(n)) for n in grid) for grid in call["grid"]]
    facts = [kern.Facts(kern.ALIGNMENT)] * len(tensors) + [
        kern.Facts.of_size(symbols.bounds.hint(value)) if type == "index" else kern.Facts()
        for value, type in scalars.items()
    ]
    keys = triton_private.tuning_keys(torch_private.traced_triton_call(call)[0])
    sizes = [numbers[k] for k in keys if k in numbers and isinstance(given[k], torch.SymInt)]
    kernel = UserKernel(
        function,
        (*(kern.pointer_type(dtypes.NAMES[t.dtype]) for t in tensors), *scalars.values()),
        numbers,
        tuple(Config(config | known, grid) for config, grid in zip(configs, grids, strict=True)),
        tuple(sorted({positions[id(tensor)] for tensor in written})),
        tuple(facts),
        tuple(sizes),
    )
    # Layers that make the same call share a kernel. The text tells 1 from 1.0 and from True.
    earlier = (other for other in constants.table.values() if isinstance(other, UserKernel))
    kernel = next((k for k in earlier if k == kernel and repr(k) == repr(kernel)), kernel)
    name, keywords = f"user_{function.__name__}", {"scalars": symbolic.join(scalars)}
    return Call(kernel, tensors, keywords, name, "library", written)
