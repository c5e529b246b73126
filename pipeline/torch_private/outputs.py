"""Mends how AOTAutograd hands back the outputs that share memory with an input or each other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from operator import is_
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import collect_metadata_analysis as analysis
from torch._functorch._aot_autograd import graph_capture, runtime_wrappers
from torch._functorch._aot_autograd.functional_utils import ViewMetaSequence
from torch._functorch._aot_autograd.schemas import OutputAliasInfo, OutputType

from pipeline.torch_private import strided_as, tensor_hooks, ties
from pipeline.torch_private.engine import edge_of


@dataclass
class Merged:
    """Inputs that AOTAutograd has merged into one tensor, which may count its versions by itself.

    Their positions count from the end, since the graph's own tensors come before its inputs.
    """

    unseen: list[int] = field(default_factory=list)  # those whose writes autograd misses
    returned: dict[int, int] = field(default_factory=dict)  # by the number of the output


@contextmanager
def as_in_eager() -> Iterator[Merged]:
    """The context for a trace, which fills in what it gives."""
    found = Merged()
    with (
        taking_views(),
        around_graph(_keeping_histories),
        _in_their_places(),
        _merged_inputs_apart(found),
        patch.object(analysis, "ViewMetaSequence", lambda output: output),
        patch.object(analysis, "OutputAliasInfo", _described),
    ):
        yield found


@contextmanager
def taking_views() -> Iterator[None]:
    """For the making of AOTAutograd's wrappers, which take some outputs from their bases again.

    Where they cannot repeat the view's steps, they get its dtype and its conjugation wrong.
    """
    original = runtime_wrappers.make_output_handler

    def make(info: Any, *args: Any) -> Any:
        handler, steps = original(info, *args), info.view_meta_sequence
        if not hasattr(handler, "replay_views"):
            return handler
        if (
            handler.replay_views
            and steps
            and not any(s.has_symbolic_inputs for s in steps.sequence)
        ):
            return handler

        def take(inputs: Any, outputs: Any, output: Any) -> Any:
            if info.output_type is OutputType.alias_of_input:
                base = inputs[handler.base_idx]
            else:
                base = handler._unwrap_aliased_base_tensor(outputs[handler.base_idx])
            view = handler.unwrap_out(output)
            if _reading(base) == _reading(view):
                return handler(inputs, outputs, output)
            return taken_from(base if info.requires_grad else base.detach(), view)

        return take

    with patch.object(runtime_wrappers, "make_output_handler", make):
        yield


def taken_from(base: Tensor, view: Tensor) -> Tensor:
    """The `view`, which lies on the storage of `base`, as one that autograd knows to do so."""
    base, dtype = _flipped(base, base), view.dtype
    shape, strides, offset = view.shape, view.stride(), view.storage_offset()
    if base.is_complex() and base.dtype != dtype:
        base = torch.view_as_real(base)
    if dtype.is_complex and base.dtype == dtype.to_real():
        pairs = base.as_strided((*shape, 2), (*(2 * step for step in strides), 1), 2 * offset)
        return _flipped(torch.view_as_complex(pairs), view)
    return _flipped(strided_as(base, dtype, shape, strides, offset), view)


def _reading(x: Tensor) -> tuple[torch.dtype, bool, bool]:
    return x.dtype, x.is_conj(), x.is_neg()


def _flipped(x: Tensor, like: Tensor) -> Tensor:
    """Conjugates and negates `x` lazily, where `like` is so."""
    x = x.conj() if like.is_conj() else x
    return torch._neg_view(x) if like.is_neg() else x


class _Apart(torch.autograd.Function):
    """The same memory and the same gradient, in a tensor that is no view."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Any:
        return gradients


def around_graph(wrapper: Callable[..., Any]) -> Any:
    """A context in which AOTAutograd calls `wrapper(graph, *inputs)` for Dynamo's graph."""
    original = aot_autograd.create_functional_call

    def create(*args: Any, **kwargs: Any) -> Any:
        graph = original(*args, **kwargs)
        return wraps(graph)(lambda *inputs: wrapper(graph, *inputs))

    return patch.object(aot_autograd, "create_functional_call", create)


def _keeping_histories(graph: Callable[..., Any], *inputs: Any) -> list[Any]:
    """A view that is taken from its base again has no gradient but that of a plain view.

    So AOTAutograd must not see one with a hook, or made in another grad mode or by a `Function`.
    """
    given, keep = set(map(id, inputs)), partial(_with_history, torch.is_grad_enabled())
    return [y if id(y) in given else keep(y) for y in graph(*inputs)]


def _with_history(has_gradients: bool, y: Any) -> Any:
    if not isinstance(y, Tensor) or not y.requires_grad or y._base is None:
        return y
    if y.grad_fn is None:
        return y.detach() if has_gradients else y
    edge = edge_of(y)
    while (node := edge[0]) and edge != edge_of(y._base) and node.next_functions:
        if ties.is_users(node) or tensor_hooks.is_hooked(node) or not has_gradients:
            with torch.enable_grad():
                return _Apart.apply(y)
        edge = node.next_functions[0]
    return y


def _described(*, view_meta_sequence: Any, **fields: Any) -> OutputAliasInfo:
    """AOTAutograd takes a view from its base again, but by all the steps since the allocation.

    The `view_meta_sequence` is here the output itself, if it is such a view.
    """
    info, output = OutputAliasInfo(**fields), view_meta_sequence
    is_of_output = info.output_type is OutputType.alias_of_intermediate_base_is_user_output
    if is_of_output and not info.requires_grad:  # that output only has the same sizes and strides
        return replace(info, output_type=OutputType.non_alias, base_idx=None)
    if output is None:
        return info
    steps = ViewMetaSequence(output)
    if info.output_type is not OutputType.alias_of_input:
        taken = ViewMetaSequence(output._base).sequence
        if len(taken) > len(steps.sequence) or not all(map(is_, taken, steps.sequence)):
            return info  # the base's sizes have changed since; the output's strides will serve
        steps.sequence = steps.sequence[len(taken) :]
    return replace(info, view_meta_sequence=steps)


@contextmanager
def _merged_inputs_apart(found: Merged) -> Iterator[None]:
    """For a returned input, AOTAutograd may give the whole base into which it has merged that."""
    original = runtime_wrappers.create_synthetic_base_metadata

    def described(meta: Any, places: Any, inputs: Any, *args: Any) -> Any:
        merged = [at for at, place in enumerate(places) if isinstance(place, tuple)]
        for at in merged:
            info = meta.input_info[at]
            is_counted = info.mutates_data and not info.mutations_hidden_from_autograd
            if is_counted and inputs[at]._base is None:
                found.unseen.append(at - len(places))
        meta = copy(meta)
        meta.output_info = list(meta.output_info)
        for at, info in enumerate(meta.output_info):
            if info.output_type is OutputType.is_input and info.base_idx in merged:
                found.returned[at] = info.base_idx - len(places)
                meta.output_info[at] = replace(info, output_type=OutputType.alias_of_input)
        return original(meta, places, inputs, *args)

    with patch.object(runtime_wrappers, "create_synthetic_base_metadata", described):
        yield


@contextmanager
def _in_their_places() -> Iterator[None]:
    """Keeps a written input that is returned from taking the place of another output.

    AOTAutograd puts it at its output's number, and forgets the new values of other inputs that the
    graph returns first. Where there are such values, it is told of no returned input. Its runtime
    wrapper still returns the input itself.
    """
    original = graph_capture.create_functionalized_fn

    def functionalized(*args: Any, meta: Any, **kwargs: Any) -> Any:
        if meta.num_mutated_inp_runtime_indices:
            meta, plain = copy(meta), OutputType.non_alias
            meta.output_info = [replace(info, output_type=plain) for info in meta.output_info]
        return original(*args, meta=meta, **kwargs)

    with patch.object(graph_capture, "create_functionalized_fn", functionalized):
        yield
