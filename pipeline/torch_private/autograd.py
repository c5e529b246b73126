"""What the backend asks of AOTAutograd and its partitioner, and what it tells them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.backends.common import aot_autograd as aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._functorch._aot_autograd import descriptors
from torch._guards import TracingContext
from torch.autograd import grad_mode

from pipeline.torch_private import pytree, set_grad_enabled

min_cut_partition = partitioners.min_cut_rematerialization_partition


def boxed(function: Any) -> Any:
    """Tells AOTAutograd that `function` takes its arguments as one list, which it may empty."""
    function._boxed_call = True
    return function


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to which tensors that have a `__torch_function__` are plain ones."""
    # AOTAutograd's check of custom ops, at the first call, fails on any op that gets such a tensor.
    check = "check_custom_op_aliasing"
    unchecked = {check: False} if hasattr(functorch_config, check) else {}

    def call(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass(), functorch_config.patch(unchecked):
            return function(*args)

    return call


def _metadata() -> Any:
    """What AOTAutograd knows of the graph now being compiled. None outside a compile."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def reassigns_an_input() -> bool:
    """Whether the trace gives an input other memory, as an assignment to its `.data` does."""
    meta = _metadata()
    return meta is not None and any(x.mutates_storage_metadata for x in meta.input_info)


def needs_runtime_wrapper() -> bool:
    """Whether AOTAutograd has more to do than count versions, for the graph now being compiled."""
    meta = _metadata()
    return not meta or bool(
        any(i.mutates_metadata or i.mutation_inductor_storage_resize for i in meta.input_info)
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
    return list(_metadata().mutated_graph_handled_indices_seen_by_autograd)


def is_weight(placeholder: Any) -> bool:
    """Whether an input of Dynamo's graph is a parameter, a buffer or marked static."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def weights_of(graph: Any, captured: Any) -> list[Any]:
    """The placeholders that are weights in Dynamo's graph."""
    static = {n for n, x in enumerate(captured.find_nodes(op="placeholder")) if is_weight(x)}
    return [node for node in graph.find_nodes(op="placeholder") if input_position(node) in static]


def aliases_of_mutated_inputs(input_count: int) -> list[tuple[int, int, int | None]]:
    """For each output of the forward graph now being compiled that views a mutated input.

    Gives its position, the input's, and that of the input's new value if the graph returns it.
    """
    meta = _metadata()
    if not meta or len(meta.tokens) + len(meta.input_info) != input_count:
        return []  # tensor subclasses have been taken apart
    first, returned = len(meta.tokens), meta.mutated_inp_runtime_indices
    new_values = {number: first + at for at, number in enumerate(returned)}
    return [
        (first + len(returned) + at, first + out.base_idx, new_values.get(out.base_idx))
        for at, out in enumerate(meta.output_info)
        if out.output_type.name == "alias_of_input" and meta.input_info[out.base_idx].mutates_data
    ]


def differentiable_outputs() -> dict[int, bool]:
    """Whether each result of the forward graph now being compiled needs a gradient, by position.

    After the user's come the bases from which AOTAutograd takes some of those as views.
    """
    if not (meta := _metadata()):
        return {}
    needs = [out.requires_grad for out in meta.output_info] + [True] * meta.num_intermediate_bases
    return dict(enumerate(needs, len(meta.tokens) + meta.num_mutated_inp_runtime_indices))


def differentiable_views_of_written_inputs() -> dict[int, bool]:
    """Such outputs of the graph now being compiled, and whether each is taken from its input again.

    One of several results of a view, as of `chunk`, is not.
    """
    meta, kinds = _metadata(), ("alias_of_input", "non_alias")
    return {
        at: out.output_type.name == "alias_of_input"
        for at, out in enumerate(meta.output_info if meta else ())
        if out.output_type.name in kinds and out.base_idx is not None and out.requires_grad
        if meta.input_info[out.base_idx].mutates_data
    }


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


def has_traced(function: Callable[..., Any]) -> bool:
    """Whether Dynamo has gone into `function` for the graph now being compiled."""
    context = TracingContext.try_get()
    return context is not None and function.__code__ in context.traced_code


def new_grad_mode(captured: Any) -> bool | None:
    """Whether Dynamo's graph leaves gradients on. None if it leaves them as they are now."""
    modes = [torch.is_grad_enabled()]  # one more for each open block of `inference_mode`
    for node in captured.nodes:
        if node.target is set_grad_enabled:
            modes[-1] = node.args[0]
        elif node.target is grad_mode._enter_inference_mode:
            modes.append(not node.args[0])
        elif node.target is grad_mode._exit_inference_mode and len(modes) > 1:
            modes.pop()
    return None if modes[-1] == torch.is_grad_enabled() else modes[-1]


def correct_metadata(new_mode: bool | None) -> None:
    """Tells AOTAutograd three things about the graph now being compiled."""
    if meta := _metadata():
        # It forgets a new grad mode once it finds that no output needs a gradient.
        meta.grad_enabled_mutation = new_mode
        # It hides that an output is a view, and with that any write to it. Ours are none.
        meta.num_unsafe_view_outputs = 0
        # No backward graph overwrites a saved tensor. One that may do so cannot run twice.
        meta.bw_donated_idxs = []


@contextmanager
def partitioner_ops(fused: set[Any], cheap: set[Any], views: set[Any]) -> Iterator[None]:
    """Tells the partitioner which ops fuse, and which it may recompute, in place of Inductor's."""
    default = partitioners.get_default_op_list
    with patch.object(partitioners, "pointwise_ops", list):  # which would load every ATen op
        ops: Any = default()
    ops.fusible_ops, ops.view_ops = fused, views
    ops.recomputable_ops = cheap | {
        op for op in ops.recomputable_ops if not hasattr(op, "overloads")
    }
    with patch.object(partitioners, "get_default_op_list", lambda: ops):
        yield
