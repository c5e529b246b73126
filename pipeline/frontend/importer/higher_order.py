"""Higher-order ops. Wrappers of one op are taken off, and control flow gets compiled subgraphs.

PyTorch runs any other as it is.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch.fx import Graph, GraphModule, Node

from pipeline import torch_private
from pipeline.frontend.building.calls import Call, is_library
from pipeline.frontend.building.in_place import writable
from pipeline.frontend.fx.editing import emit, insert, replace, traced
from pipeline.frontend.fx.nodes import results
from pipeline.frontend.fx.registry import aten
from pipeline.runtime import control
from pipeline.torch_private import higher_order_name, pytree

_CONTROL: dict[str, Callable[..., Any]] = {
    "cond": control.cond,
    "invoke_subgraph": control.invoke_subgraph,
    "map_impl": control.map_rows,
    "scan": control.scan,
    "while_loop": control.while_loop,
    "while_loop_stack_output": control.while_loop_stack_output,
}
_BRANCHES = ("cond", "invoke_subgraph")
# The wrappers that replay a random op under checkpointing, and which of their arguments is the op.
_REPLAYS = {"run_and_save_rng_state": 0, "run_with_rng_state": 1, "graphsafe_run_with_rng_state": 0}
TRITON_LAUNCH = "triton_kernel_wrapper_mutation"  # has Triton itself launch a kernel, in place
_USERS_OWN = ("triton_kernel_wrapper_functional", TRITON_LAUNCH, "call_torchbind")


def describe_call(name: str, args: Any, kwargs: Any, compile: Any = None) -> Call:
    """How the host runs a higher-order op. `compile` takes a subgraph."""

    def compiled(values: Any) -> list[Any]:
        return [compile(value) if isinstance(value, GraphModule) else value for value in values]

    label = f"higher_order.{name}"
    if name in _CONTROL:
        return Call(_CONTROL[name], compiled(args), kwargs, label, "library")
    if name == "flex_attention":
        message = "pipeline: flex_attention is not fused; PyTorch computes all of its scores"
        warnings.warn(message, stacklevel=1)
    library = name in _USERS_OWN
    if name in _REPLAYS:
        op = args[_REPLAYS[name]]
        label, library = f"{label}({op})", is_library(op)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    if name == "auto_functionalized_v2" and higher_order_name(args[0]) in _BRANCHES:
        # A subgraph that changes its operands. PyTorch gives it copies.
        leaves, library = compiled(leaves), True
    kind = "host" if name == "print" else "library" if library else "fallback"
    return Call(_runner(name, label), [structure, *leaves], {}, label, kind)


@cache
def _runner(name: str, label: str) -> Callable[..., Any]:
    """One object for each label, since the table of constants gives an object one name."""
    return partial(control.call_nested, name)


def unwrap(graph: Graph) -> None:
    """Leaves ops that mutate or have effects in `graph`, so its dead code may not be removed."""
    for node in list(graph.nodes):
        name = higher_order_name(node.target)
        if name == "with_effects":
            _unwrap_effect(node)
        elif name in _REPLAYS and "val" not in node.meta:
            _trace_replay(node, name)
        elif name == "auto_functionalized" or (
            name == "auto_functionalized_v2" and not higher_order_name(node.args[0])
        ):
            _unwrap_mutation(node)


def _unwrap_effect(node: Any) -> None:
    """Calls run in program order, so the token that orders them can pass straight through."""
    token, op, *args = node.args
    call = insert(node, op, tuple(args), tuple(node.meta["val"][1:]), **node.kwargs)
    _forward_results(node, [token, *[call] * len(call.meta["val"])], first=1)


def _forward_results(node: Node, sources: list[Any], first: int) -> None:
    """Removes `node`. A source with several results gives them in order, from number `first`."""
    for number, pick in results(node):
        if isinstance(sources[number], list | tuple):
            _forward_results(pick, sources[number], 0)
        elif isinstance(sources[number].meta["val"], tuple):
            pick.args = (sources[number], number - first)
        else:
            replace(pick, sources[number])
    node.graph.erase_node(node)


def _unwrap_mutation(node: Any) -> None:
    """Calls the op on `writable` versions of what it changes, which need not be copies."""
    op, kwargs, fakes = node.args[0], dict(node.kwargs), node.meta["val"]
    count = max(torch_private.result_count(op), 1)

    def own(base: Any, fake: Any) -> Any:
        if isinstance(base, list | tuple):
            return list(map(own, base, fake))
        return base and insert(node, writable, (base,), fake)

    if "_all_bases" in kwargs:
        changed = list(map(own, kwargs.pop("_all_bases"), fakes[count:]))
        for name, views in torch_private.pop_mutated_views(op, kwargs).items():
            kwargs[name] = pytree.tree_map(partial(_view, node, changed), views)
    else:
        names = torch_private.mutated_names(op)
        changed = [own(kwargs[name], fake) for name, fake in zip(names, fakes[count:])]
        kwargs.update(zip(names, changed))
    call = insert(node, op, (), tuple(fakes[:count]), **kwargs)
    _forward_results(node, [*[call] * count, *changed], first=0)


def _view(before: Node, bases: list[Node], view: Any) -> Node | None:
    if view is None:
        return None
    base = bases[view.base_index]
    if hasattr(view, "stride"):
        op, args = aten.as_strided.default, (base, view.size, view.stride, view.storage_offset)
    elif hasattr(view, "dim"):
        op, args = aten.slice.Tensor, (base, view.dim, view.start, view.end)
    else:
        return base
    return emit(before, op, *args)


def _trace_replay(node: Any, name: str) -> None:
    """The partitioner makes these nodes with no fake result."""
    op, *args = node.args[_REPLAYS[name] :]
    kwargs = {key: value for key, value in node.kwargs.items() if key != "rng_state"}
    node.meta["val"] = traced(node, op, args, kwargs)
    if name == "run_and_save_rng_state":
        state = next(pick for pick in node.users if pick.args[1] == 0)
        node.meta["val"] = state.meta["val"], node.meta["val"]
