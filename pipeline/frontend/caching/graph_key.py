"""The key of a graph of Dynamo's in the disk cache: all that decides what it compiles to."""

import os
import re
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from pipeline import torch_private
from pipeline.frontend import fx_compile
from pipeline.frontend.caching import patches
from pipeline.frontend.caching.patches import LITERALS, NoKeyError
from pipeline.frontend.capture.decompositions import decompositions
from pipeline.frontend.capture.user_rules import USER_RULES
from pipeline.options import Options
from pipeline.pass_manager.inserted import INSERTED
from pipeline.targets import cache, triton_private
from pipeline.torch_private import PLAIN_TYPES, autograd, caching

_HIGHER_ORDER = ("cond", "while_loop", "tag_activation_checkpoint")
_ATTENTION = re.compile("attention|transformer|sdp")  # in the names of the functions that run it
# PyTorch's C++ reads some of these. Those that name a file, or only choose logs, decide no trace.
_VARIABLE = re.compile(r"(PY)?TORCH_(?!LOGS|NCCL|SHOW|CPP_LOG)\w+=[^/]*")


class Compiler(NamedTuple):
    """The code that compiles a graph, apart from this package's own."""

    tracing: Any
    triton: str


def compiler_state() -> Compiler:
    """Raises unless a graph that is compiled now may be cached."""
    if cache.is_disabled() or fx_compile.listener.get() or os.environ.get("PIPELINE_DUMP_DIR"):
        raise NoKeyError("every graph is to be compiled")
    if INSERTED:
        raise NoKeyError("a user's pass may do something else tomorrow")
    if modes := caching.users_modes():
        raise NoKeyError(f"it is compiled under a {type(modes[0]).__name__}")
    table = {op: f for op, f in decompositions().items() if op not in USER_RULES}
    return Compiler(patches.traced_code(table), triton_private.fingerprint())


def key_of(gm: GraphModule, inputs: Sequence[Any], options: Options, compiler: Compiler) -> str:
    if (state := caching.tracing_state()) is None:
        raise NoKeyError("it is traced within another transformation")
    placeholders = gm.graph.find_nodes(op="placeholder")
    traced = [(_input(x.meta["example_value"]), autograd.is_weight(x)) for x in placeholders]
    if any(type(x) not in (*PLAIN_TYPES, int, torch.SymInt) for x in inputs):
        raise NoKeyError("an input is no plain tensor or integer")
    given = list(map(_input, inputs))
    graph, around = _graph(gm), (state, compiler, _homes(gm), _settings(), _machine())
    attends = any(_ATTENTION.search(str(target)) for target in _targets(gm))
    order = caching.attention_order() if attends else None
    return cache.key_of(graph, traced, given, options, around, order)


def _input(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x, x.node.hint if isinstance(x, torch.SymInt) else None
    flags = x.requires_grad, x.is_leaf, x.is_conj(), x.is_neg(), x.is_inference()
    kind = isinstance(x, torch.nn.Parameter), torch_private.is_view(x), x.dtype, x.device
    storage = x.storage_offset(), x.untyped_storage().nbytes()
    return kind, flags, x.is_leaf and getattr(x, "grad_dtype", None), x.shape, x.stride(), storage


def _graph(gm: GraphModule) -> list[Any]:
    if [*gm.parameters(), *gm.buffers()] or hasattr(gm, "saved_tensors_hooks_pack_0"):
        raise NoKeyError("it holds tensors or hooks")
    if gm.meta.get("_checkpoint_context_fn"):
        raise NoKeyError("a function decides what it saves")
    numbers = {node: number for number, node in enumerate(gm.graph.nodes)}

    def leaf(value: Any) -> Any:
        if isinstance(value, Node):
            return {numbers[value]}  # no literal is a set
        if type(value) not in LITERALS:
            raise NoKeyError(f"an op takes a {type(value).__name__}")
        return value

    # The source lines end up in messages and in the binaries' line information.
    return [
        (
            node.op,
            _target(gm, node),
            map_aggregate((node.args, node.kwargs), leaf),
            node.meta.get("stack_trace"),
            node.meta.get("custom"),
        )
        for node in numbers
    ]


def _target(gm: GraphModule, node: Node) -> Any:
    target: Any = node.target
    if node.op in ("placeholder", "output"):
        return None
    if node.op in ("get_attr", "call_module"):
        if not isinstance(inner := getattr(gm, target), GraphModule):
            raise NoKeyError(f"it holds a {type(inner).__name__}")
        return _graph(inner)
    if name := torch_private.higher_order_name(target):
        if name not in _HIGHER_ORDER:
            raise NoKeyError(f"it calls {name}")
        return name
    caching.require_cacheable(node)
    if node.op == "call_method":
        return target
    module = getattr(target, "__module__", None) or ""
    if module.startswith(("torch._ops", "torch.ops")):
        if str(target).partition(".")[0] not in caching.NAMESPACES:
            raise NoKeyError(f"it calls {target}")
        return str(target)
    if module.partition(".")[0] not in ("torch", "_operator", "math", "builtins"):
        raise NoKeyError(f"it calls {target}")
    return patches.described(target)


def _targets(gm: GraphModule) -> list[Any]:
    graphs = torch_private.graphs_of(gm)
    return [node.target for graph in graphs for node in graph.nodes if node.op != "placeholder"]


def _homes(gm: GraphModule) -> dict[str, Any]:
    """The modules of the Python functions that a graph calls, which hold those that these call."""
    functions = (target for target in _targets(gm) if type(target) is FunctionType)
    homes = {f.__globals__["__name__"]: f.__globals__ for f in functions}
    return {name: patches.names_in(names) for name, names in homes.items()}


def _settings() -> Any:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        (torch.get_default_dtype(), torch.get_default_device()),
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        (torch.is_autocast_cache_enabled(), torch.is_anomaly_enabled()),
        (torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory),  # type: ignore[attr-defined]
        (cuda.matmul.fp32_precision, cuda.matmul.allow_fp16_reduced_precision_reduction),
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
        (torch.backends.mkldnn.enabled, torch.backends.opt_einsum.enabled),
        (torch.backends.opt_einsum.strategy, torch.compiler.config.cache_key_tag),
        (cuda.matmul.allow_fp16_accumulation, cudnn.benchmark),
        (torch.backends.mha.get_fastpath_enabled(), torch.is_anomaly_check_nan_enabled()),
        patches.described(caching.configuration()),
        sorted(item for item in os.environ.items() if _VARIABLE.fullmatch("=".join(item))),
    )


def _machine() -> Any:
    gpus: Any = torch.cuda.is_available()
    if torch.cuda.is_initialized():
        names = list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
        gpus = names, torch.cuda.current_device(), torch.backends.cudnn.version()
    versions = sys.version, torch.__version__, torch.version.git_version
    return gpus, versions, list(map(cache.version, ("sympy", "networkx", "opt_einsum")))
