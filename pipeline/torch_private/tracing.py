"""The hooks by which the frontend amends how PyTorch traces ops and makes them functional."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._decomp import decompositions
from torch._decomp import get_decompositions as get_decompositions
from torch._higher_order_ops import auto_functionalize
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses import functional_tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx import Node

from pipeline.torch_private import is_plain_fake

upsample_compute_output_size = decompositions.upsample_compute_output_size
Handler = Callable[[Any, Any, Any, Any], Any]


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


def with_own_gradient(op: Any, *args: Any) -> Any:
    """Calls autograd's kernel of an op, for a Python kernel that has taken its place."""
    return op._op_dk(torch._C.DispatchKey.Autograd, *args)


class Proceed(NamedTuple):
    """Runs an op as the dispatch mode would have. `with mode:` has the mode see further ops."""

    mode: Any
    method: Callable[..., Any]
    types: Any

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(self.mode, op, self.types, args, kwargs)


def _handling(mode: type, method: str, handler: Handler) -> Any:
    """Has `handler(proceed, op, args, kwargs)` get the ops that reach a dispatch mode's method."""
    original = getattr(mode, method)

    def dispatch(self: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handler(Proceed(self, original, types), op, args, kwargs or {})

    return patch.object(mode, method, dispatch)


def amending_fakes(handler: Handler) -> Any:
    """A context in which `handler(run, op, args, kwargs)` gives each op's fake result.

    It does not see the ops that `run` decomposes one into.
    """
    is_inside = ContextVar("is_inside", default=False)

    def outermost(run: Any, op: Any, args: Any, kwargs: Any) -> Any:
        if is_inside.get():
            return run(op, *args, **kwargs)
        token = is_inside.set(True)
        try:
            return handler(run, op, args, kwargs)
        finally:
            is_inside.reset(token)

    return _handling(torch._subclasses.FakeTensorMode, "dispatch", outermost)


def finding_slices(find: Callable[[Any, Any], tuple[int, Any, Any] | None]) -> Any:
    """A context in which `find(base, view)` describes each view that a custom op writes.

    It gives the dimension, the start and the end of a slice, or None to have `as_strided` used.
    """
    return patch.object(auto_functionalize, "try_use_slice", find)


def without_guards(fake: Any) -> Any:
    """A context in which questions about sizes are answered for the example, and leave no guard."""
    env = fake.fake_mode.shape_env if is_plain_fake(fake) else None
    return env.suppress_guards() if env else nullcontext()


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
        patch.object(type(op), "__call__", call),
        patch.object(module, "get_mutated_tensors", written),
        patch.object(Node, "is_impure", has_effect),
    ):
        yield


# Functionalization


def functionalizing(handler: Handler) -> Any:
    """A context in which `handler(proceed, op, args, kwargs)` gets each op to functionalize."""
    return _handling(FunctionalTensorMode, "__torch_dispatch__", handler)


def functional_value(x: Any, refresh: bool = False) -> Any:
    """The fake tensor that stands for `x` in the functional graph, or None if there is none."""
    if not isinstance(x, functional_tensor.FunctionalTensor):
        return None
    if refresh:  # after writes to other views of its memory
        torch._sync(x)
    value = torch._from_functional_tensor(x.elem)
    return value if is_plain_fake(value) and value.layout == torch.strided else None


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its updates in place traced as new values, from within a decomposition."""
    return functional_tensor.dispatch_functionalize(function, FunctionalTensorMode())


def writes_to(x: Any) -> int:
    """How often a tensor's memory has been written while it was being made functional."""
    is_functional = isinstance(x, functional_tensor.FunctionalTensor)
    return torch._functionalize_mutation_counter(x.elem) if is_functional else 0
