"""Every private name of PyTorch that the compiler uses, so that an upgrade has one folder to read.

`caching`, `explaining` and `exporting` have those that only the cache, `explain` or `export` needs.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch._decomp import get_decompositions as get_decompositions
from torch._decomp.decompositions import (
    upsample_compute_output_size as upsample_compute_output_size,
)
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd as aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._functorch._aot_autograd import descriptors
from torch._functorch.partitioners import (
    min_cut_rematerialization_partition as min_cut_rematerialization_partition,
)
from torch._guards import TracingContext
from torch._higher_order_ops import auto_functionalize
from torch._inductor import inductor_prims
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses import functional_tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.fx import Node
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from pipeline import forks

forks.waited_for(compile_lock)  # which Dynamo holds while it traces and its backend compiles

# In torch 2.11, export copies PyTorch's own deprecated class, and so warns of what no user did.
warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`", FutureWarning, "copyreg")

pytree = _pytree
check = torch._check  # on symbolic sizes, it leaves a guard or a run-time assertion
fma = inductor_prims.fma  # after torch 2.11, Dynamo traces `addcmul_` and its kin as this op
data_of = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]

# The host path. Each of these takes a fraction of the time of its public counterpart.
_guards: Any = torch._C._dynamo.guards
empty_strided_cpu = _guards._empty_strided_cpu
empty_strided_cuda = _guards._empty_strided_cuda  # on the current device
reinterpret_tensor = _guards._reinterpret_tensor  # its offset adds to the source's
copy_each = torch._foreach_copy_
set_grad_enabled = torch._C._set_grad_enabled
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
disable_autocast = torch._C._DisableAutocast
# A build without CUDA lacks these two.
current_cuda_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

profiler_state = torch.autograd.profiler  # has the flag below, which is the quickest to read
PROFILER_IS_ON = "_is_profiler_enabled"
profiled_range = torch._C._profiler._RecordFunctionFast


@contextmanager
def patched(module: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while, on every thread."""
    saved = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, saved)


def inductor_option_names() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def operator_database() -> list[Any]:
    """PyTorch's `op_db`. Importing it changes global settings, so do that in a spare process."""
    from torch.testing._internal import common_methods_invocations as database

    # Its random ops set the seed first, which Dynamo cannot trace.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return database.op_db


# Ops and their schemas


def is_overload(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_built_in(function: Any) -> bool:
    """Whether it is one of Python's or PyTorch's own functions that are not written in Python."""
    owner = getattr(function, "__objclass__", function)
    module = (getattr(owner, "__module__", None) or "").partition(".")[0]
    is_native = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    return is_native and module in ("torch", "_operator", "builtins", "math")


def only_overload(op: Any) -> Any:
    """What a custom op, an overload, or a packet with one overload stands for; else None."""
    if isinstance(op, torch._ops.OpOverloadPacket) and len(op.overloads()) == 1:
        return getattr(op, op.overloads()[0])
    op = op._opoverload if isinstance(op, torch.library.CustomOpDef) else op
    return op if is_overload(op) else None


def is_mutating(target: Any) -> bool:
    return is_overload(target) and target._schema.is_mutable


def written_arguments(target: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an op's schema says it changes."""
    if not is_mutating(target):
        return []
    return [
        args[number] if number < len(args) else kwargs.get(argument.name)
        for number, argument in enumerate(target._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def argument_types(op: Any) -> dict[str, str]:
    """By name, in order. The type of a `Scalar` is "number"."""
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


@contextmanager
def untraced() -> Iterator[None]:
    """A context in which ops run eager's own kernels, even while a graph is being compiled."""
    with _disable_current_modes(), torch._C._DisablePythonDispatcher(), disable_autocast():
        yield


def result_count(op: Any) -> int:
    return len(op._schema.returns)


def higher_order_name(target: Any) -> str:
    """Such as "cond"; empty for any other kind of target."""
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else ""


def mutated_names(op: Any) -> list[str]:
    return auto_functionalize.get_mutable_args(op)[0]


def pop_mutated_views(op: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """From the keywords of `auto_functionalized_v2`: which view of a base each argument is."""
    names, types = auto_functionalize.get_mutable_args(op)
    return auto_functionalize.read_view_information_from_args(names, types, kwargs, [])


def traced_triton_call(call: Any) -> tuple[Any, dict[str, Any]]:
    """From the keywords of a traced kernel's call: the kernel, and the arguments kept aside."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table

    return table.get_kernel(call["kernel_idx"]), table.get_constant_args(call["constant_args_idx"])


@contextmanager
def tracing_kernels(
    amend: Callable[[Any], Any], find_writes: Callable[[Any], list[str] | None]
) -> Iterator[None]:
    """Both get the keywords of a kernel's call, before it is made functional.

    `amend` gives new keywords, and `find_writes` names the tensors that it writes, if it can.
    """
    from torch._higher_order_ops import triton_kernel_wrap as module

    op: Any = module.triton_kernel_wrapper_mutation
    proceed, guess, is_impure = type(op).__call__, module.get_mutated_tensors, Node.is_impure
    names = "kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata"

    def call(self: Any, *args: Any, **keywords: Any) -> Any:
        return proceed(self, *args, **(keywords if args else amend(keywords)))

    def written(*call: Any) -> list[str]:
        found = find_writes(dict(zip(names, call)))
        return guess(*call) if found is None else found

    def has_effect(node: Node, *args: Any, **kwargs: Any) -> bool:
        """Export would otherwise drop a call from a subgraph, as dead code."""
        if node.target is not op:
            return is_impure(node, *args, **kwargs)
        node.meta.setdefault("val", None)  # which export asks of each node that it keeps
        return True

    with (
        patched(type(op), "__call__", call),
        patched(module, "get_mutated_tensors", written),
        patched(Node, "is_impure", has_effect),
    ):
        yield


# Tensors and their tracing


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a view views; any other tensor itself."""
    return tensor if tensor._base is None else tensor._base


def is_plain_fake(value: Any) -> bool:
    """Whether `value` is a fake tensor, and neither a subclass's wrapper nor a transform's."""
    return type(value) is torch._subclasses.FakeTensor and not value.is_nested


def owns_its_data(value: Any) -> bool:
    """Whether it is a real tensor, which neither wraps others nor has ops of its own."""
    plain = torch.Tensor.__torch_dispatch__
    return isinstance(value, torch.Tensor) and type(value).__torch_dispatch__ is plain


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def python_text(expression: Any) -> str:
    """A SymPy expression as Python, which may use `math` and `torch`."""
    return PythonPrinter().doprint(expression)


def intercepted(handler: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which `handler(op, args, kwargs)` runs in place of each ATen op."""

    class Interceptor(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(op, args, kwargs or {})

    return Interceptor()


@contextmanager
def python_kernels(changes: dict[Any, dict[str, Callable[..., Any] | None]]) -> Iterator[None]:
    """Replaces what ops do under tracing, by op and dispatch key. None leaves a key to C++."""
    saved = {op: dict(op.py_kernels) for op in changes}

    def install(op: Any, kernels: dict[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update({key: kernel for key, kernel in kernels.items() if kernel})
        op._dispatch_cache.clear()

    for op, kernels in changes.items():
        install(op, saved[op] | {getattr(torch._C.DispatchKey, k): f for k, f in kernels.items()})
    try:
        yield
    finally:
        for op, kernels in saved.items():
            install(op, kernels)


def amending_fakes(handler: Callable[[Any, Any, Any, Any], Any]) -> Any:
    """A context in which `handler(run, op, args, kwargs)` gives each op's fake result.

    It does not see the ops that `run` decomposes one into.
    """
    mode = torch._subclasses.FakeTensorMode
    original: Any = mode.dispatch
    is_inside = ContextVar("is_inside", default=False)

    def dispatch(self: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_inside.get():
            return original(self, op, types, args, kwargs)

        def run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            return original(self, op, types, args, kwargs)

        token = is_inside.set(True)
        try:
            return handler(run, op, args, kwargs or {})
        finally:
            is_inside.reset(token)

    return patched(mode, "dispatch", dispatch)


def without_guards(fake: Any) -> Any:
    """A context in which questions about sizes are answered for the example, and leave no guard."""
    env = fake.fake_mode.shape_env if is_plain_fake(fake) else None
    return env.suppress_guards() if env else nullcontext()


# Functionalization


def functionalizing(handler: Callable[[Any, Any, Any, Any], Any]) -> Any:
    """A context in which `handler(proceed, op, args, kwargs)` gets each op to functionalize."""
    mode = torch._subclasses.functional_tensor.FunctionalTensorMode
    original: Any = mode.__torch_dispatch__

    def dispatch(self: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def proceed(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            return original(self, op, types, args, kwargs)

        return handler(proceed, op, args, kwargs or {})

    return patched(mode, "__torch_dispatch__", dispatch)


def functional_value(x: Any, refresh: bool = False) -> Any:
    """The fake tensor that stands for `x` in the functional graph, or None if there is none."""
    if not isinstance(x, torch._subclasses.functional_tensor.FunctionalTensor):
        return None
    if refresh:  # after writes to other views of its memory
        torch._sync(x)
    value = torch._from_functional_tensor(x.elem)
    return value if is_plain_fake(value) and value.layout == torch.strided else None


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its updates in place traced as new values, from within a decomposition."""
    return functional_tensor.dispatch_functionalize(
        function, functional_tensor.FunctionalTensorMode()
    )


def any_functionalized_write(nested: Any) -> bool:
    """Whether a `functionalized` function has changed one of these arguments of its own."""
    tensors = [x for x in pytree.tree_leaves(nested) if isinstance(x, torch.Tensor)]
    return any(torch._functionalize_has_data_mutation(x.elem) for x in tensors)  # type: ignore[attr-defined]


# AOTAutograd


def boxed(function: Any) -> Any:
    """Tells AOTAutograd that `function` takes its arguments as one list, which it may empty."""
    function._boxed_call = True
    return function


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to which tensors that have a `__torch_function__` are plain ones."""
    # AOTAutograd's check of custom ops, at the first call, fails on any op that gets such a tensor.
    unchecked = {
        name: False for name in ["check_custom_op_aliasing"] if hasattr(functorch_config, name)
    }

    def call(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass(), functorch_config.patch(unchecked):
            return function(*args)

    return call


def needs_runtime_wrapper() -> bool:
    """Whether AOTAutograd has more to do than count versions, for the graph now being compiled."""
    context = TracingContext.try_get()
    meta = context and context.fw_metadata
    return not meta or bool(
        any(i.mutates_metadata or i.mutation_inductor_storage_resize for i in meta.input_info)
        or any(i.mutates_storage_metadata for i in meta.input_info)
        or meta.num_mutated_inp_runtime_indices
        or meta.num_outputs_aliased
        or meta.num_intermediate_bases
        or meta.tokens
        or meta.dynamic_outputs
        or meta.grad_enabled_mutation is not None
        or functorch_config.functionalize_rng_ops
    )


def versioned_inputs() -> list[int]:
    """The inputs that the graph now being compiled changes in a way that autograd must see."""
    meta: Any = TracingContext.get().fw_metadata
    return list(meta.mutated_graph_handled_indices_seen_by_autograd)


def aliases_of_mutated_inputs(input_count: int) -> list[tuple[int, int, int | None]]:
    """For each output of the forward graph now being compiled that views a mutated input.

    Gives its position, the input's, and that of the input's new value if the graph returns it.
    """
    context = TracingContext.try_get()
    meta: Any = context and context.fw_metadata
    if not meta or len(meta.tokens) + len(meta.input_info) != input_count:
        return []  # tensor subclasses have been taken apart
    first, returned = len(meta.tokens), meta.mutated_inp_runtime_indices
    new_values = {number: first + at for at, number in enumerate(returned)}
    return [
        (first + len(returned) + at, first + out.base_idx, new_values.get(out.base_idx))
        for at, out in enumerate(meta.output_info)
        if out.output_type.name == "alias_of_input" and meta.input_info[out.base_idx].mutates_data
    ]


def _source_of(description: Any) -> Any:
    """Which input of Dynamo's graph an input of AOTAutograd's, or its new value, comes from."""
    for link in ("base", "base_of", "mutated_input"):
        if hasattr(description, link):
            return _source_of(getattr(description, link))
    return description


def input_position(placeholder: Any) -> int | None:
    """Among the inputs of Dynamo's graph. For inputs that were merged, it is that of one."""
    source = _source_of(placeholder.meta.get("desc"))
    return source.idx if isinstance(source, descriptors.PlainAOTInput) else None


def merges_inputs(placeholder: Any) -> bool:
    """Whether it is the base from which the graph takes several inputs, at the traced offsets."""
    return hasattr(placeholder.meta.get("desc"), "base_of")


def inputs_written_afterwards(graph: Any) -> list[Any]:
    """The placeholders whose new values a graph returns, for AOTAutograd to put in place."""
    sources = map(_source_of, graph.output_node().meta.get("desc") or ())
    written = {source for source in sources if isinstance(source, descriptors.AOTInput)}
    inputs = graph.find_nodes(op="placeholder")
    return [node for node in inputs if _source_of(node.meta.get("desc")) in written]


def inputs_without_gradients(joint: Any) -> list[Any]:
    """The placeholders of a joint graph that come from Dynamo's and get no gradient."""
    output = joint.output_node()
    described = zip(pytree.tree_leaves(output.args[0]), output.meta.get("desc") or ())
    having = {_source_of(getattr(desc, "grad_of", None)) for node, desc in described if node}
    inputs = [n for n in joint.find_nodes(op="placeholder") if input_position(n) is not None]
    return [node for node in inputs if _source_of(node.meta["desc"]) not in having]


def keep_version_counters() -> None:
    """AOTAutograd hides that an output is a view, and with that any write to it. Ours are none."""
    if (context := TracingContext.try_get()) and context.fw_metadata:
        context.fw_metadata.num_unsafe_view_outputs = 0


def keep_graphs_in_order() -> None:
    """Has Dynamo try a function's graphs from the oldest on, and not from the last one used."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


_guarding_module_tensors = ExitStack()


def guard_module_tensors(always: bool) -> None:
    """Whether the guards that Dynamo builds next check a module's tensors on every call.

    By default they check one only once it has been replaced, which saves 0.2 us a tensor.
    """
    _guarding_module_tensors.close()
    if always:
        setting = torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False)
        _guarding_module_tensors.enter_context(setting)


def reassigns_an_input() -> bool:
    """Whether the trace gives an input other memory, as an assignment to its `.data` does."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    return metadata is not None and any(x.mutates_storage_metadata for x in metadata.input_info)


def refuse_donated_buffers() -> None:
    """No backward graph overwrites a saved tensor. One that may do so cannot run twice."""
    if (context := TracingContext.try_get()) and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


@contextmanager
def partitioner_ops(fused: set[Any], cheap: set[Any], views: set[Any]) -> Iterator[None]:
    """Tells the partitioner which ops fuse, and which it may recompute, in place of Inductor's."""
    default = partitioners.get_default_op_list
    with patched(partitioners, "pointwise_ops", list):  # which would load every ATen op
        ops: Any = default()
    ops.fusible_ops, ops.view_ops = fused, views
    ops.recomputable_ops = cheap | {
        op for op in ops.recomputable_ops if not hasattr(op, "overloads")
    }
    with patched(partitioners, "get_default_op_list", lambda: ops):
        yield


# Saved programs


def container_name(kind: Any) -> str | None:
    """The name under which a class is registered as a pytree, if it has one."""
    known = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
    name = known and known.serialized_type_name
    return None if name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND else name


def container_named(name: str) -> Any:
    return pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)


# CUDA graphs


def storage_handle(storage: Any) -> int:
    return storage._cdata


storage_users = torch._C._storage_Use_Count  # by handle: its Python object, tensors and storages


def watching_record_stream(notice: Callable[[Any, torch.Stream], None]) -> Any:
    """While the result lives, each `record_stream` first calls `notice(storage, stream)`."""
    op, key = torch.ops.aten.record_stream.default, torch._C.DispatchKey.BackendSelect

    def kernel(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
        if torch._C._has_storage(tensor):
            notice(tensor.untyped_storage(), stream)
        op.redispatch(keys.remove(key), tensor, stream)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, key.name, with_keyset=True)  # every call passes this key
    return library


def backward_pass_number() -> int:
    """Tells one call of `backward` from another; -1 outside them."""
    return torch._C._current_graph_task_id()


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def end_allocation_to_pool(device: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device, pool)
