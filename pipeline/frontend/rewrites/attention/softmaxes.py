"""Takes a softmax apart into the steps of `rules/attention.py`, and its gradient too.

A softmax may have *sinks*: further logits that are joined to the scores, and whose weights are cut
off again. They only add to the sum of each row.
"""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import insert, replace
from pipeline.frontend.fx.nodes import HALVES, fake_of, hint_of, is_backward, packet_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.attention.chains import (
    CASTS,
    SOFTMAXES,
    forward_readers,
    is_cast,
    is_last,
    leading_to,
    uncast,
    with_aliases,
)
from pipeline.frontend.rewrites.attention.steps import cast_as, emitter, erase_unread, softmax
from pipeline.frontend.rules import attention as rules


def open_softmax(call: Any, is_fast: bool) -> list[Node]:
    """Returns the steps that have the size of the scores."""
    is_safe, fake = call.target is aten._safe_softmax.default, fake_of(call)
    below, rows = softmax(emitter(call), call.args[0], is_fast, is_safe)
    weights = insert(call, rules.scale_rows, (below, rows.inverse, fake.dtype), fake)
    for gradient in _gradients(call):
        replace(gradient, cast_as(gradient, _slopes(gradient, gradient.args[0], weights)[0]))
    replace(call, weights)
    return [below, weights]


def _gradients(call: Node) -> list[Any]:
    users = (user for alias in with_aliases([call]) for user in alias.users)
    return [user for user in users if packet_of(user) is aten._softmax_backward_data]


def _slopes(gradient: Node, grad: Node, weights: Node) -> tuple[Node, Node]:
    mean = (at := emitter(gradient))(rules.row_sums, grad, weights)
    return at(rules.softmax_slopes, grad, weights, mean), mean


def open_sinks(call: Any) -> None:
    """Does nothing unless the softmax has sinks, and its other logits come from a product."""
    joined, kept = uncast(call.args[0]), _reader(call)
    if joined.target is not aten.cat.default or len(joined.args) < 2 or len(joined.args[0]) != 2:
        return
    is_along = is_last(joined.args[1], joined) and is_last(call.args[1], call)
    if not is_along or _reader(joined) is not call or (part := _part(kept, joined)) is None:
        return
    scores, sinks = joined.args[0][part], joined.args[0][1 - part]
    fakes = list(map(fake_of, (scores, sinks, call)))
    if not all(x.dtype in (*HALVES, torch.float32) and hint_of(x.numel()) for x in fakes):
        return
    steps, gradients = leading_to(scores, bool), _gradients(call)
    if not steps or not all(_is_cut(gradient, joined) for gradient in gradients):
        return
    is_safe, fake = call.target is aten._safe_softmax.default, fake_of(kept)
    is_fast, at = fake_of(steps[0]).dtype in HALVES, emitter(kept)
    below, rows = softmax(at, scores, is_fast, is_safe, sinks)
    replace(
        kept, weights := insert(kept, rules.scale_rows, (below, rows.inverse, fake.dtype), fake)
    )
    for gradient in gradients:
        back = emitter(gradient)
        slopes, mean = _slopes(gradient, uncast(gradient.args[0]).args[0], weights)
        shares = back(aten.mul.Tensor, back(rules.sink_terms, sinks, rows.shift), rows.inverse)
        for_sinks = back(rules.scale_rows, back(aten.neg.default, shares), mean, torch.float32)
        for cut in _cuts(gradient):
            replace(cut, cast_as(cut, slopes if _part(cut, joined) == part else for_sinks))
        erase_unread(uncast(gradient.args[0]), _is_of_softmax)
    erase_unread(joined, _is_of_softmax)


def _reader(node: Node) -> Any:
    """The only one in the forward pass, after any casts."""
    readers = forward_readers(node)
    return None if len(readers) != 1 else _reader(readers[0]) if is_cast(readers[0]) else readers[0]


def _cuts(node: Node) -> list[Node]:
    return [cut for u in node.users for cut in (_cuts(u) if is_cast(u) else [u])]


def _part(cut: Any, joined: Any) -> int | None:
    """Which of two joined tensors a slice is."""
    if cut is None or cut.target is not aten.slice.Tensor or not is_last(cut.args[1], joined):
        return None
    start, _, step = map(fake_of, [*cut.args[2:], None, None, None][:3])
    size, (first, second) = fake_of(cut).size(-1), (fake_of(x).size(-1) for x in joined.args[0])
    if step not in (None, 1):
        return None
    if proved((start or 0) == 0) and proved(size == first):
        return 0
    return 1 if start is not None and proved(start == first) and proved(size == second) else None


def _is_cut(gradient: Any, joined: Node) -> bool:
    """Whether it is as autograd traces it: from the kept weights alone, and for each part."""
    is_padded = uncast(gradient.args[0]).target is aten.slice_backward.default
    return is_padded and all(_part(cut, joined) is not None for cut in _cuts(gradient))


def _is_of_softmax(node: Node) -> bool:
    """Whether it is a softmax or its gradient, or else a cast, an alias or a size around one."""
    is_gradient = is_backward(node) and packet_of(node) is aten._softmax_backward_data
    is_around = packet_of(node) in (*CASTS, aten.detach, aten.sym_size)
    return node.target in SOFTMAXES or is_gradient or is_around
