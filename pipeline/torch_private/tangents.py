"""Finds the tangents that a backward pass lacks, which autograd would pass as plain zeros.

A *tangent* is the gradient of one of a forward graph's outputs. They are numbered as in the
backward graph's inputs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, Node

_OWN_OUTPUTS = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
_current_node = torch._C._current_autograd_node


def placeholders(backward: Graph) -> list[Node]:
    inputs = backward.find_nodes(op="placeholder")
    return [x for x in inputs if x.name.startswith("tangents_") and "token" not in x.name]


def missing() -> frozenset[int]:
    """The tangents of the backward graph now running whose outputs the loss does not depend on."""
    return getattr(_current_node(), "missing_tangents", frozenset())


@contextmanager
def watched() -> Iterator[None]:
    """For the making of AOTAutograd's wrappers, so that `missing` knows of their calls."""
    original = runtime_wrappers._create_runtime_wrapper

    def create(apply: Any, **settings: Any) -> Any:
        if settings["trace_joint"] and apply.__self__.maybe_subclass_metadata is None:
            _watch(apply.__self__)
        return original(apply, **settings)

    with patch.object(runtime_wrappers, "_create_runtime_wrapper", create):
        yield


def _watch(function: Any) -> None:
    meta, forward = function.metadata, function.forward
    written = [meta.input_info[at] for at in meta.mutated_inp_runtime_indices]
    has_tangent = [x.mutates_data and x.requires_grad for x in written]
    has_tangent += [y.output_type in _OWN_OUTPUTS and y.requires_grad for y in meta.output_info]
    has_tangent += [True] * meta.num_intermediate_bases
    hook = partial(_note, [at for at, has in enumerate(has_tangent) if has])

    def watching(node: Any, *inputs: Any) -> Any:
        node.register_prehook(hook)
        return forward(node, *inputs)

    function.forward = staticmethod(watching)


def _note(positions: list[int], given: Sequence[Any]) -> Any:
    if torch.compiler.is_compiling():  # compiled autograd runs PyTorch's own backward graph
        return None
    node: Any = _current_node()
    node.missing_tangents = frozenset(n for n, at in enumerate(positions) if given[at] is None)
    if not torch.is_grad_enabled():
        return None
    # AOTAutograd refuses a second derivative only if an input of this pass needs a gradient.
    # Otherwise it would count as zero.
    return tuple(x if x is None or x.requires_grad else x.detach().requires_grad_() for x in given)
