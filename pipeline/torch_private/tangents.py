"""Watches what autograd gives a backward graph, which gets zeros for the tangents that it lacks.

A *tangent* is the gradient of one of a forward graph's outputs. They are numbered as in the
backward graph's inputs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.eval_frame import skip_code
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from pipeline.torch_private import engine, second_derivatives, unreached

_OWN_OUTPUTS = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
_current_node = torch._C._current_autograd_node


def placeholders(backward: Graph) -> list[Node]:
    inputs = backward.find_nodes(op="placeholder")
    return [x for x in inputs if x.name.startswith("tangents_") and "token" not in x.name]


def step_of(node: Node) -> Any:
    """The node of autograd's graph that an op belongs to. A sum of two terms is one of its own."""
    return node if node.meta.get("is_gradient_acc") else node.meta.get("seq_nr", node)


def missing() -> frozenset[int]:
    """The tangents of the backward graph now running whose outputs the loss does not depend on."""
    return getattr(_current_node(), "missing_tangents", frozenset())


def withhold(reach: Sequence[frozenset[int]]) -> None:
    """Makes None of the gradients of the backward graph now running that only `missing` reaches.

    `reach` has the tangents that each of its results depends on.
    """
    node: Any = _current_node()
    node.reach = reach


@contextmanager
def watched() -> Iterator[None]:
    """For the making of AOTAutograd's wrappers, so that `missing` knows of their calls."""
    original = runtime_wrappers._create_runtime_wrapper

    def create(apply: Any, **settings: Any) -> Any:
        if settings["trace_joint"]:
            _watch(apply.__self__)
            name = "indices_of_inps_to_detach"
            settings[name] = unreached.inputs_to_detach(apply.__self__.metadata, settings[name])
        return original(apply, **settings)

    with patch.object(runtime_wrappers, "_create_runtime_wrapper", create):
        yield


def _owners(kinds: Sequence[Any]) -> list[int]:
    """Whose each of the graph's inputs or results is. A subclass is several of those."""
    return [at for at, kind in enumerate(kinds) for _ in range(getattr(kind, "arg_count", 1))]


def _watch(function: Any) -> None:
    meta, forward, backward = function.metadata, function.forward, function.backward
    written = [meta.input_info[at] for at in meta.mutated_inp_runtime_indices]
    has_tangent = [x.mutates_data and x.requires_grad for x in written]
    has_tangent += [y.output_type in _OWN_OUTPUTS and y.requires_grad for y in meta.output_info]
    has_tangent += [True] * meta.num_intermediate_bases
    positions = [at for at, has in enumerate(has_tangent) if has]
    wrapping = [at for at, x in zip(positions, meta.subclass_tangent_meta) if hasattr(x, "attrs")]
    if subclasses := function.maybe_subclass_metadata:
        positions = [positions[at] for at in _owners(meta.subclass_tangent_meta)]
    hook = partial(_note, positions, meta.routes)
    owners = subclasses and _owners(subclasses.grad_input_metas)
    refusing = partial(second_derivatives.refusing, backward)

    def watching(node: Any, *inputs: Any) -> Any:
        node.register_prehook(hook)
        results = forward(node, *inputs)
        if wrapping:  # autograd's zeros are a plain tensor, unless the output is jagged
            node.makers = {at: _maker(results[at]) for at in wrapping if not results[at].is_nested}
        return results

    @torch.compiler.disable  # for a compiled function that calls `backward`
    def conforming(node: Any, *given: Any) -> Any:
        run = refusing if torch.is_grad_enabled() else backward
        tangents = [x if x is None else _for_kernels(x) for x in given]
        if wrapping:
            for at in node.makers.keys() & {positions[n] for n in missing()}:
                tangents[at] = torch.zeros_like(node.makers[at]())
        gradients = run(node, *tangents)
        if not (reach := vars(node).pop("reach", None)):
            return gradients
        parts = [(at, own) for at, own in zip(owners or itertools.count(), reach) if own]
        reached = {at for at, own in parts if not own <= node.missing_tangents}
        withheld = {at for at, _ in parts} - reached
        return tuple(None if at in withheld else x for at, x in enumerate(gradients))

    if len(positions) > 1:
        engine.add(unreached.following)
    function.forward, function.backward = staticmethod(watching), staticmethod(conforming)


def _note(positions: list[int], routes: list[int], given: Sequence[Any]) -> None:
    if not torch.compiler.is_compiling():  # compiled autograd runs PyTorch's own backward graph
        node: Any = _current_node()
        node.missing_tangents = frozenset(n for n, at in enumerate(positions) if given[at] is None)
        if node.missing_tangents:
            unreached.skip_behind(node, routes, [positions[n] for n in node.missing_tangents])


skip_code(_note.__code__)  # `disable` would break the graph of compiled autograd


def _maker(x: Any) -> Callable[[], torch.Tensor]:
    """What makes an empty tensor of the class and layout of `x`, and holds none of its memory."""
    layout = x.shape, x.stride()
    if not is_traceable_wrapper_subclass(x):
        return partial(torch.empty_strided, *layout, dtype=x.dtype, device=x.device)
    names, context = x.__tensor_flatten__()
    wrap: Any = type(x).__tensor_unflatten__
    parts = {name: _maker(getattr(x, name)) for name in names}
    return lambda: wrap({name: make() for name, make in parts.items()}, context, *layout)


def _for_kernels(tangent: torch.Tensor) -> torch.Tensor:
    if tangent._is_zerotensor():  # which has no memory
        return tangent.clone()
    return tangent.to_dense() if tangent.is_sparse else tangent
