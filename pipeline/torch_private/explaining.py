"""For `explain`, which compiles and runs a function and then leaves no sign of having done so."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch import config as functorch_config
from torch._guards import TracingContext

from pipeline.torch_private import has_own_dispatch, higher_order_name, pytree, written_arguments

compiled_versions = torch._C._dynamo.eval_frame._debug_get_cache_entry_list  # of a code object
forget_compiles = torch._C._dynamo.eval_frame.reset_code
outside_dispatch_modes = torch.utils._python_dispatch._disable_current_modes


def compile_settings(compiled: Any) -> tuple[Any, Any]:
    """What `torch.compile` was given: the function or module, and the backend if there is one."""
    frames: Any = torch._dynamo.eval_frame
    if isinstance(compiled, frames.OptimizedModule):
        original, context = compiled._orig_mod, compiled.dynamo_ctx
    elif (original := frames.innermost_fn(compiled)) is not compiled:
        context = inspect.getclosurevars(compiled).nonlocals.get("self")
    else:
        return compiled, None
    wrapper = getattr(context, "callback", None)
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend  # type: ignore[union-attr]
    return original, getattr(wrapper, "compiler_fn", None)


def replaced_backend(backend: Any, stand_in: Callable[..., Any]) -> Any:
    """A context in which, on this thread, `stand_in` gets the graphs meant for `backend`."""
    thread, original = threading.current_thread(), torch._TorchCompileWrapper.__call__

    def call(wrapper: Any, gm: Any, inputs: Any) -> Any:
        if wrapper.compiler_fn is backend and threading.current_thread() is thread:
            return stand_in(gm, inputs, **wrapper.kwargs)
        return original(wrapper, gm, inputs)

    return patch.object(torch._TorchCompileWrapper, "__call__", call)


def graph_breaks(note: Callable[[str, list[Any]], None]) -> Any:
    """A context in which `note` gets the reason and the user's stack at each graph break."""
    translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    original = translator.log_graph_break

    def log(*args: Any, **kwargs: Any) -> None:
        cause = inspect.signature(original).bind(*args, **kwargs).arguments["exc"]
        note(str(cause), getattr(cause, "real_stack", None) or TracingContext.extract_stack())
        original(*args, **kwargs)

    return patch.object(translator, "log_graph_break", log)


def stack_at_the_end(gm: Any) -> list[Any]:
    """The user's stack at the break that has ended a graph of Dynamo's; empty if none has."""
    reason = getattr(gm, "compile_subgraph_reason", None)
    return reason.user_stack if reason and reason.graph_break else []


def only_computes(op: Any) -> bool:
    """Whether an op gives new tensors or numbers, and is declared to write to nothing."""
    return bool(op._schema.returns) and not op._schema.is_mutable and not op.is_view


def traced_code() -> list[Any]:
    """The code objects that Dynamo has been asked to compile."""
    return [code for weak in torch._dynamo.convert_frame.input_codes.seen if (code := weak())]


def compiling_all_now() -> Any:
    """A context in which a backward graph does not wait for its first use."""
    return functorch_config.patch(force_non_lazy_backward_lowering=True)


@contextmanager
def no_sizes_seen() -> Iterator[None]:
    """Sets aside Dynamo's record of the sizes that it has met, by which it makes them dynamic."""
    pgo = torch._dynamo.pgo
    with (
        patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
        torch._dynamo.config.patch(automatic_dynamic_local_pgo=False),
    ):
        yield


def watching_ops(note: Callable[[list[Any], list[Any]], None], made: Any, ran: Any) -> Any:
    """A context that Dynamo compiles in. Before each op, `note` gets its arguments and those that
    it may change. After it, `made` gets the arguments that its results may share, and the results.
    Unless it is of higher order, `ran` then gets the op, its two sets of arguments and its results.
    """

    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
            given = written = pytree.tree_leaves((args, kw := kw or {}))
            if not higher_order_name(op):
                if any(map(has_own_dispatch, types)):
                    return NotImplemented  # the subclass comes back with plain tensors
                # Batch norms do not declare that they update their statistics.
                named = zip(op._schema.arguments, args)
                statistics = [x for declared, x in named if declared.name.startswith("running_")]
                written = pytree.tree_leaves([written_arguments(op, args, kw), statistics])
            note(given, written)
            result = op(*args, **kw)
            is_literal = op is torch.ops.aten.lift_fresh.default
            made([] if is_literal else given, results := pytree.tree_leaves(result))
            if not higher_order_name(op):
                ran(op, args, kw, results)
            return result

    return Watcher()


def version_of(tensor: torch.Tensor) -> int | None:
    """The count of a tensor's changes in place, by which autograd finds stale saved tensors."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
