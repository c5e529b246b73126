"""Every private name of PyTorch that the compiler uses, so that an upgrade has one folder to read.

This module has those that the runtime needs, and questions about ops and tensors. `tracing` and
`autograd` serve the frontend; `caching`, `explaining` and `exporting` each serve one feature.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._higher_order_ops import auto_functionalize
from torch._inductor import inductor_prims
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.fx import Graph, GraphModule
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
backward_pass_number = torch._C._current_graph_task_id  # one for each `backward`; -1 outside them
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


def layout_check(
    tensors: Sequence[Any], sizes: Any = None, strides: Any = None
) -> Callable[..., bool]:
    """One C call that tells whether its arguments are like `tensors` in all but their memory.

    It is false if two of them are one object. In `sizes` and `strides`, None allows any value.
    """
    check = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return check.check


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


def returns_alias(op: Any) -> bool:
    return any(result.alias_info for result in op._schema.returns)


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


def returns_no_list(op: Any) -> bool:
    kinds = (str(result.type) for result in op._schema.returns)
    return all(kind in ("Tensor", "Optional[Tensor]", "int", "float", "bool") for kind in kinds)


def binding_of(op: Any) -> Callable[..., Any]:
    """What an overload calls. One that takes objects of TorchScript has more to do."""
    return op._op if type(op) is torch._ops.OpOverload else op


def higher_order_name(target: Any) -> str:
    """Such as "cond"; empty for any other kind of target."""
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else ""


def graphs_of(gm: GraphModule) -> list[Graph]:
    """Its own graph, and those of its higher-order ops at any depth."""
    return [module.graph for module in gm.modules() if isinstance(module, GraphModule)]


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


# Tensors

is_view = torch.Tensor._is_view
# Subclasses may have no memory of their own to give a kernel.
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a view views; any other tensor itself."""
    return tensor if tensor._base is None else tensor._base


def is_plain_fake(value: Any) -> bool:
    """Whether `value` is a fake tensor, and neither a subclass's wrapper nor a transform's."""
    return type(value) is torch._subclasses.FakeTensor and not value.is_nested


def has_own_dispatch(kind: Any) -> bool:
    """Whether a tensor subclass runs its ops itself, and so may have no memory of its own."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(x: Any) -> bool:
    owns_its_data = isinstance(x, torch.Tensor) and not has_own_dispatch(type(x))
    return owns_its_data and x.layout == torch.strided and not x.is_nested


def strided_as(x: torch.Tensor, dtype: torch.dtype, *place: Any) -> torch.Tensor:
    """`x.as_strided(*place)` in any dtype, whose elements the strides and the offset count."""
    if dtype != x.dtype:  # any dtype can view the empty start of a storage
        x = x.as_strided((0,), (1,), 0).view(dtype)
    return x.as_strided(*place)


def python_text(expression: Any) -> str:
    """A SymPy expression as Python, which may use `math` and `torch`."""
    return PythonPrinter().doprint(expression)


def intercepted(handler: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which `handler(op, args, kwargs)` runs in place of each ATen op."""

    class Interceptor(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(op, args, kwargs or {})

    return Interceptor()


# Saved programs

container_named = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get


def container_name(kind: Any) -> str | None:
    """The name under which a class is registered as a pytree, if it has one."""
    known = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
    name = known and known.serialized_type_name
    return None if name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND else name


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


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def cuda_graph() -> Any:
    """Of the base class, whose methods `hidden_writes` does not watch."""
    return torch._C._CUDAGraph(False)


def end_allocation_to_pool(device: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device, pool)
