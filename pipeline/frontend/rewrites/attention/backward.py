"""The backward pass of attention in plain ops.

It gets copies of the forward steps, so that no scores are saved. The gradient ops that autograd
traced stay, and the products among them are generated.
"""

from typing import Any

from torch.fx import Node

from pipeline.frontend.fx.editing import insert, new_fake, replace
from pipeline.frontend.fx.nodes import fake_of, is_backward, is_plain, packet_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import are_equal
from pipeline.frontend.rewrites.attention.chains import (
    CASTS,
    PRODUCTS,
    RESHAPES,
    TRANSPOSES,
    Attention,
    as_scores,
    leading_to,
    passes,
)
from pipeline.frontend.rewrites.attention.steps import (
    FUSED,
    Rows,
    again,
    cast_as,
    copied,
    emitter,
    pinned,
    summed,
)
from pipeline.frontend.rules import attention as rules
from pipeline.frontend.rules.products import GENERATED


def fuse_backward(
    found: Attention, forward: list[Node], readers: list[Any], rows: Rows, out: Node
) -> dict[Node, Node]:
    """`readers` are its nodes that read `forward` ones. Returns the copy of each of those."""
    old, first, copies = found.softmax, readers[0], dict[Any, Node]()
    for node in forward:
        if node is old:
            copies[node] = rows.weights(emitter(first), copies[old.args[0]], fake_of(old).dtype)
        else:
            copies[node] = pinned(copied(node, first, copies))
    for reader in readers:
        for operand in filter(copies.__contains__, reader.all_input_nodes):
            reader.replace_input_with(operand, copies[operand])
    scored = set(copies.values())
    for node in [user for weights in _with_views(copies[old]) for user in weights.users]:
        if packet_of(node) is aten._softmax_backward_data:
            scored.update(_use_result(node, found, out))
    _generate_readers(scored)
    for node in sorted(scored):
        for operand in (x for x in node.all_input_nodes if x not in scored and not is_backward(x)):
            copies[operand] = copies.get(operand) or again(operand, node)
            node.replace_input_with(operand, copies[operand])
    return copies


def _with_views(node: Node) -> list[Node]:
    views = (user for user in node.users if user.target is aten.detach.default)
    return [node, *(each for view in views for each in _with_views(view))]


def _use_result(node: Any, found: Attention, out: Node) -> list[Node]:
    """The gradient of the weights is recomputed as scores are, and needs no sum over the keys."""
    grad, weights = node.args[:2]
    steps: list[Any] = leading_to(grad, is_backward)
    # A hook, or a function with a gradient of its own, may have changed it on the way.
    expected = _factors(found.after[::-1], [found.softmax, *found.after])
    if not steps or _factors(steps[1:], steps) != expected:
        return []
    if not are_equal(fake_of(steps[0].args[0]).shape, fake_of(out).shape):
        return []
    args = (grad, weights, steps[0].args[0], out)
    replace(node, insert(node, rules.softmax_slopes, args, fake_of(node)))
    return as_scores(steps[0])[:1]


def _factors(steps: list[Any], chain: list[Node]) -> list[Any]:
    """What linear steps do to the `chain`, in a form that is the same for their gradients."""

    def original(x: Any) -> Any:
        return original(x.args[0]) if getattr(x, "target", None) is aten.detach.default else x

    return [
        (packet_of(step), [original(x) for x in step.args if x not in chain], step.kwargs)
        for step in steps
        if packet_of(step) not in (*RESHAPES, *TRANSPOSES, *CASTS)
    ]


def _generate_readers(scored: set[Node]) -> None:
    """Follows the scores through the backward pass, to the products and sums that end them."""
    pending = sorted(scored)
    while pending:
        node = pending.pop()
        for user in [u for u in node.users if u not in scored and is_plain(fake_of(u))]:
            is_step = user.target in (rules.softmax_slopes, rules.scale_rows, rules.exponentials)
            if user.target in PRODUCTS and node in user.args[-2:]:
                user.target, user.meta["why"] = GENERATED[user.target], FUSED
            elif is_step or packet_of(user) in TRANSPOSES or passes(user, node):
                scored.add(user)
                pending.append(user)
            elif user.target in (aten.sum.dim_IntList, aten.sum.default):
                _sum_in_steps(user)
            elif user.target not in GENERATED.values():
                fake = new_fake(fake_of(node), fake_of(node).stride())
                scored.add(memory := insert(user, rules.stored, (node,), fake))
                user.replace_input_with(node, memory)


def _sum_in_steps(node: Any) -> None:
    x, dims, keeps = node.args[0], *[*node.args[1:], None, None][:2]
    at, dims = emitter(node), dims or range(fake_of(x).ndim)
    total = summed(at, x, dims)
    total = total if keeps else at(aten.squeeze.dims, total, list(dims))
    replace(node, cast_as(node, total))
