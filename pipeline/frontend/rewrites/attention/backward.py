"""The backward pass of attention in plain ops.

It gets copies of the forward steps, so that no scores are saved. The gradient ops that autograd
traced stay, and the products among them are generated.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline import cost
from pipeline.frontend.fx.editing import insert, new_fake, replace
from pipeline.frontend.fx.nodes import fake_of, is_backward, is_plain, packet_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import are_equal
from pipeline.frontend.rewrites.attention.chains import (
    CASTS,
    PRODUCTS,
    RESHAPES,
    TRANSPOSES,
    as_scores,
    factor_of,
    is_idle,
    leading_to,
    passes,
    rows_after,
)
from pipeline.frontend.rewrites.attention.steps import (
    FUSED,
    again,
    cast_as,
    copied,
    emitter,
    pinned,
    summed,
)
from pipeline.frontend.rules import attention as rules
from pipeline.frontend.rules.products import GENERATED, takes_tf32


class Divided(NamedTuple):
    """A softmax whose weights reach the second product through linear steps."""

    weights: Node
    steps: list[Node]
    out: Node


def fuse_backward(
    forward: list[Node], readers: list[Any], divided: Divided | None
) -> dict[Node, Node]:
    """`readers` are its nodes that read `forward` ones. Returns the copy of each of those."""
    copies: dict[Any, Node] = {}
    for node in forward:
        copies[node] = pinned(copied(node, readers[0], copies))
    for reader in readers:
        for operand in filter(copies.__contains__, reader.all_input_nodes):
            reader.replace_input_with(operand, copies[operand])
    scored = set(copies.values())
    if divided and not _is_exact(fake_of(divided.out)):
        for mean in [u for u in copies[divided.weights].users if u.target is rules.row_sums]:
            if not any(map(_is_summed_by_rows, mean.users)):
                _use_result(mean, divided)
    _generate_readers(scored, fake_of(forward[0]).shape)
    for node in sorted(scored):
        for operand in (x for x in node.all_input_nodes if x not in scored and not is_backward(x)):
            copies[operand] = copies.get(operand) or again(operand, node)
            node.replace_input_with(operand, copies[operand])
    return copies


def _is_exact(out: Any) -> bool:
    """Then its rounding would show in the gradient, whose terms must cancel in each row."""
    return out.dtype == torch.float32 and not takes_tf32(out.device, False)


def _is_summed_by_rows(slopes: Any) -> bool:
    """For a bias that all keys share. Nothing but the result's rounding would be left of that."""
    for user in slopes.users:
        if packet_of(user) is aten.sum:
            dims, rank = (*user.args, None)[1], fake_of(slopes).ndim
            if not dims or {-1, rank - 1} & set(dims):
                return True
        is_mask = packet_of(user) in (aten.where, aten.masked_fill)
        if (is_mask or is_idle(user) or factor_of(user)) and _is_summed_by_rows(user):
            return True
    return False


def _use_result(mean: Any, divided: Divided) -> None:
    """The sum of the weights times their gradients is that of the result times its gradient."""
    steps: list[Any] = leading_to(mean.args[0], is_backward)
    # A hook, or a function with a gradient of its own, may have changed it on the way.
    expected = _factors(divided.steps[::-1], [divided.weights, *divided.steps])
    if not steps or _factors(steps[1:], steps) != expected:
        return
    if are_equal(fake_of(grad := steps[0].args[0]).shape, fake_of(divided.out).shape):
        at = emitter(mean)
        replace(mean, rows_after(at, at(rules.row_sums, grad, divided.out), steps))


def _factors(steps: list[Any], chain: list[Node]) -> list[Any]:
    """What linear steps do to the `chain`, in a form that is the same for their gradients."""

    def original(x: Any) -> Any:
        return original(x.args[0]) if getattr(x, "target", None) is aten.detach.default else x

    return [
        (packet_of(step), [original(x) for x in step.args if x not in chain], step.kwargs)
        for step in steps
        if packet_of(step) not in (*RESHAPES, *TRANSPOSES, *CASTS)
    ]


def _generate_readers(scored: set[Node], shape: Any) -> None:
    """Follows the scores through the backward pass, to the products and sums that end them."""
    pending = sorted(scored)
    while pending:
        node = pending.pop()
        for user in [u for u in node.users if u not in scored and is_plain(fake_of(u))]:
            if user.target in PRODUCTS and node in user.args[-2:]:
                user.target, user.meta["why"] = GENERATED[user.target], FUSED
            elif packet_of(user) in TRANSPOSES or passes(user, node):
                new = [user, *_weight_slopes(user, shape)]
                scored.update(new)
                pending += new
            elif user.target in (aten.sum.dim_IntList, aten.sum.default):
                _sum_in_steps(user)
            elif user.target not in (*GENERATED.values(), rules.row_sums):
                fake = new_fake(fake_of(node), fake_of(node).stride())
                scored.add(memory := insert(user, rules.stored, (node,), fake))
                user.replace_input_with(node, memory)


def _weight_slopes(step: Node, shape: Any) -> list[Node]:
    """The gradient of the weights is a product that is computed again, as the scores are."""
    products = [x for x in leading_to(step, is_backward, shape) if x.target in PRODUCTS]
    short = (x for x in products if proved(fake_of(x.args[-1]).size(-2) <= cost.LONGEST_HELD_AXIS))
    return [as_scores(product)[0] for product in short]


def _sum_in_steps(node: Any) -> None:
    x, dims, keeps = node.args[0], *[*node.args[1:], None, None][:2]
    at, dims = emitter(node), dims or range(fake_of(x).ndim)
    total = summed(at, x, dims)
    total = total if keeps else at(aten.squeeze.dims, total, list(dims))
    replace(node, cast_as(node, total))
