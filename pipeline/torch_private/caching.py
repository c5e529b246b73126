"""For the disk cache: the records that AOTAutograd's own cache would hold, and what decides them.

They go under our keys and into our files. Its own keys take seconds to make, and leave out settings
such as autocast's type.
"""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.aot_compile_types import SerializableCallable as SerializableCallable
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch.utils._device import DeviceContext

from pipeline.torch_private import outputs, tangents
from pipeline.torch_private.autograd import boxed, functorch_config

# Tracing raises this to have Dynamo start again, with more of the Python floats as constants.
Restart = TensorifyScalarRestartAnalysis

# A user's op may have another gradient or shape function tomorrow, under the same name.
NAMESPACES = ("aten", "prims", "_c10d_functional")
_TRACED_KEYS = re.compile("$|CPU|Auto|Composite|Func|Python|ADInplaceOrView|BackendSelect")
_READ_FROM_DYNAMO = (
    *("capture_scalar_outputs", "capture_dynamic_output_shape_ops", "specialize_float"),
    *("fake_tensor_disable_inference_mode", "trace_autograd_ops"),
)
_READ_FROM_INDUCTOR = (
    *("enable_auto_functionalized_v2", "fallback_random", "freezing"),
    *("post_grad_fusion_options", "unbacked_symint_fallback"),
)


class _Loadable:
    """Stands in a record for a compiled graph, which is stored apart."""

    function: Any = None

    def __init__(self, symint_count: int = 0) -> None:
        self.num_symints_saved_for_bw_ = symint_count
        self.backward_state_indices: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": None}

    def load(self, _: Any) -> Any:
        return self.function

    def post_compile(self, function: Any, _: Any) -> Any:
        return function


@contextmanager
def autograd_records(keep: Callable[[Callable[[], Any]], None]) -> Iterator[None]:
    """Once all graphs of a trace are compiled, gives `keep` a function that makes its record."""
    from torch._functorch._aot_autograd import aot_autograd_result as results
    from torch._functorch._aot_autograd import graph_compile

    def sanitized(config: Any) -> Any:
        if hasattr(config, "to_cacheable"):
            return config.to_cacheable()
        return graph_compile.sanitize_aot_config(config)  # torch 2.11

    def serialized(backward: Any) -> Any:
        """Compiled autograd loads it by tracing its code, which must not go into our own ops."""
        backward.meta = {}
        for node in backward.graph.nodes:
            home = getattr(node.target, "__module__", None) or ""
            node.meta = {"is_wrapped": home.startswith("pipeline.")}
        backward.recompile()
        return results.SerializedGraphModule(backward)

    def record(given: dict[str, Any], backward: Any) -> Any:
        if given["fw_metadata"].tokens or given["fw_metadata"].num_graphsafe_rng_states:
            raise ValueError("its wrappers cannot be rebuilt")
        values = dict.fromkeys(f.name for f in dataclasses.fields(results.AOTAutogradResult))
        values.update(
            compiled_fw=_Loadable(),
            compiled_bw=backward and _Loadable(given["num_symints_saved_for_bw"]),
            runtime_metadata=given["fw_metadata"],
            dispatch_wrappers=given["wrappers"],
            num_fw_outs_saved_for_bw=given.get("num_fw_outs_saved_for_bw"),
            indices_of_inps_to_detach=given.get("_indices_of_inps_to_detach", []),
            sanitized_aot_config=sanitized(given["aot_config"]),
            serialized_bw_module=backward and serialized(backward),
        )
        return results.AOTAutogradResult(**values)  # type: ignore[arg-type]

    def hook(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        outcome = original(*args, **kwargs)
        given.pop("flat_args", None)
        if "bw_module" in given and given["compiled_bw_func"] is None:  # it is compiled lazily
            return lambda _, backward, *rest: keep(partial(record, given, backward)), None
        keep(partial(record, given, given.get("bw_module")))
        return outcome

    with ExitStack() as patches:
        for name in ("_cache_inference_info", "_cache_autograd_info"):
            if original := getattr(graph_compile, name, None):
                patches.enter_context(patch.object(graph_compile, name, partial(hook, original)))
        yield


def from_autograd_record(record: Any, forward: Any, backward: Any) -> Callable[..., Any]:
    """Puts AOTAutograd's wrappers around boxed functions, as the trace of the record did."""
    record.compiled_fw.function = forward
    if backward:
        record.compiled_bw.function = boxed(torch.compiler.disable(backward))
    with outputs.taking_views(), tangents.watched():
        wrapped = record.wrap_post_compile([], record.sanitized_aot_config, {})
    return torch.compiler.disable(lambda *arguments: wrapped(list(arguments)))


def is_precompiling() -> bool:
    """Whether the graph comes from `aot_compile`, which needs a `SerializableCallable` for it."""
    names = "force_autograd_cache", "strict_autograd_cache", "bundled_autograd_cache"
    return all(getattr(functorch_config, name) for name in names)


def without_autograd_cache() -> Any:
    """A context that undoes `aot_compile`'s demand for that cache, which cannot hold our graphs."""
    return functorch_config.patch(force_autograd_cache=False, bundled_autograd_cache=False)


def require_cacheable(node: torch.fx.Node) -> None:
    """Raises unless the name of a node's target says all that it does."""
    from torch._functorch._aot_autograd.autograd_cache import check_node_safe

    check_node_safe(node)


def tracing_state() -> Any:
    """What decides a trace, of the settings that have no public name. None if it has no key."""
    context = TracingContext.try_get()
    env = context and context.fake_mode and context.fake_mode.shape_env
    if not context or not env or context.fakify_first_call or context.ddp_optimizer_ctx:
        return None
    if torch._C._functorch.peek_interpreter_stack() or torch._dynamo.config.compiled_autograd:
        return None
    return (
        env.settings,
        [guard.expr for guard in env.guards],
        env.var_to_range,
        sorted(constant_floats()),
        env.var_to_hint_override,
        torch.autograd.forward_ad._current_level,
        (torch._C._is_fwd_grad_enabled(), torch._C._is_view_replay_enabled()),
        (torch._C._get_nnpack_enabled(), torch._C._is_torch_function_enabled()),
    )


def attention_order() -> list[int]:
    """Of its libraries. PyTorch changes that order when a process first runs attention on a GPU."""
    return torch._C._get_sdp_priority_order()


def configuration() -> list[dict[str, Any]]:
    """The settings that PyTorch's tracing reads. Some of them may be a user's functions."""
    fx: Any = torch.fx.experimental._config
    return [
        {name: getattr(functorch_config, name) for name in functorch_config._config},  # type: ignore[attr-defined]
        fx.save_config_portable(),
        {name: getattr(torch._dynamo.config, name, None) for name in _READ_FROM_DYNAMO},
        {name: getattr(inductor_config, name, None) for name in _READ_FROM_INDUCTOR},
    ]


def users_modes() -> list[Any]:
    """Dynamo sets them aside for its backend, but they are active while a backward compiles."""
    functions = torch.overrides._get_current_function_mode_stack()
    dispatches = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return [
        *(mode for mode in functions if type(mode) is not DeviceContext),
        *(mode for mode in dispatches if not mode.is_infra_mode()),
    ]


def traced_namespaces() -> list[Mapping[str, Any]]:
    """Where the functions in a graph, and PyTorch's decompositions, find those that they call."""
    modules = (
        *(torch, torch.functional, torch.linalg, torch.fft, torch.special, torch._VF),
        *(torch._tensor, torch.nn.functional, torch.nn.modules.utils, torch.nn._reduction),
        *(torch._C._nn, torch._C._linalg, torch._C._fft, torch._C._special),  # type: ignore[attr-defined]
    )
    return [{**vars(torch._C.TensorBase), **vars(torch.Tensor)}, *map(vars, modules)]


def is_op(value: Any) -> bool:
    return isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def registered_functions() -> Iterator[Any]:
    """The Python functions that stand for built-in ops, or give their shapes, under tracing."""
    for module in (torch._refs, torch._decomp.decompositions, torch.autograd):  # they call these
        yield from filter(inspect.isfunction, list(vars(module).values()))
    for table in torch._decomp.global_decomposition_table.values():
        yield from (f for op, f in table.items() if getattr(op, "namespace", "") in NAMESPACES)
    for name, entry in list(torch._library.simple_registry.singleton._data.items()):
        if name.partition("::")[0] in NAMESPACES and (kernel := entry.fake_impl.kernel):
            yield kernel.func
    for name in NAMESPACES:
        for packet in filter(callable, list(vars(getattr(torch.ops, name)).values())):
            yield packet
            for overload in getattr(packet, "_dir", ()):
                yield from getattr(packet, overload).py_kernels.values()


def registered_kernels() -> tuple[list[str], list[str]]:
    """The kernels that Python has given ATen's ops: those that tracing runs, and all of them.

    Those that the first `vmap` and the first CUDA graph add are left out: they change no trace.
    """
    kernels = sorted(name for name in list(torch.library._impls) if name.startswith("aten/"))
    traced = [name for name in kernels if _TRACED_KEYS.match(name.rpartition("/")[2])]
    known = set(filter(_is_known_kernel, traced))
    return [x for x in traced if x not in known], [x for x in kernels if x not in known]


def _is_known_kernel(name: str) -> bool:
    namespace, op, key = name.split("/")
    table = torch._C._dispatch_dump(f"{namespace}::{op}")
    folders = (Path(torch._functorch.__file__).parent, Path(__file__).parent)
    return any(f"\n{key}: registered at {folder}/" in table for folder in folders)


def constant_floats() -> set[str]:
    """Their names, in a set that the caller may add to."""
    return TensorifyState.force_specializations


def shape_environment() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
