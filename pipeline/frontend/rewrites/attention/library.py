"""Gives cuDNN the plain attention that it runs faster: scaled, perhaps causal, and with wide heads.

Each function that matches returns None for anything else, which then gets kernels of ours.
"""

import operator
from math import isclose
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipeline.frontend.fx.editing import emit, insert, new_fake, replace
from pipeline.frontend.fx.nodes import HALVES, fake_of, is_backward, is_view, packet_of
from pipeline.frontend.fx.registry import aten, rule_for
from pipeline.frontend.fx.strides import agree, are_equal, contiguous, layout
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites import evaluation
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.chains import (
    RESHAPES,
    SOFTMAXES,
    TRANSPOSES,
    as_scores,
    factor_of,
    forward_readers,
    hidden_by,
    is_idle,
    kept_by,
    leading_to,
    with_aliases,
)
from pipeline.frontend.rewrites.attention.steps import Emit, cast_as, emitter
from pipeline.runtime import attention

# By the least width of a head: from how many keys on its lead repays the copy of one operand.
_KEYS_FOR_A_COPY = {128: 400, 64: 1100}
_LEAST_KEYS = 256


class _Gradient(NamedTuple):
    grad: Node
    products: list[Node | None]  # for q, for k transposed, and for v


def give_to_library(nodes: list[Any], second: Any, trains: bool) -> bool:
    """`nodes` lead from a product to the `second`. Returns whether a call has replaced them."""
    operands = [*nodes[0].args[-2:], second.args[1]]
    # cuDNN would compile again for each new size.
    is_static = all(evaluation.is_static(x) and x.ndim == 3 for x in map(fake_of, operands))
    if not is_static or not (settings := _settings(nodes)):
        return False
    scale, is_causal = settings
    gradient = _gradient(nodes, second, scale) if trains else None
    if trains and (not gradient or torch.are_deterministic_algorithms_enabled()):
        return False
    sources = [_before_flattening(x) for x in operands]
    if not all(are_equal(fake_of(x).shape[:-2], fake_of(sources[0]).shape[:-2]) for x in sources):
        sources = operands
    q, k, v = (x if x.ndim == 4 else x.unsqueeze(1) for x in map(fake_of, sources))
    if not _pays(sources[0], q, k.mT, v, is_causal):
        return False
    at = emitter(second)
    q, k, v = (x if fake_of(x).ndim == 4 else at(aten.unsqueeze.default, x, 1) for x in sources)
    heads = q, at(aten.transpose.int, k, 2, 3), v
    call = at(attention.forward, *heads, is_causal, scale)
    out = _pick(call, 0)
    if gradient:
        _call_backward(gradient, call, out)
    _hand_on(second, out, trains)
    as_scores(nodes[0])  # which vanishes if nothing reads it, as a call would not
    return True


def _settings(nodes: list[Any]) -> tuple[float, bool] | None:
    """The scale, and whether it is causal."""
    first, *steps = nodes
    if first.target is not aten.bmm.default and first.kwargs.get("beta", 1):
        return None
    scale, is_causal, is_weights = first.kwargs.get("alpha", 1), False, False
    for before, step in zip(nodes, steps):
        if forward_readers(before) != [step]:
            return None
        if step.target in SOFTMAXES and not is_weights:
            is_weights = True
        elif factor_of(step) and not is_weights and not is_causal:
            scale *= factor_of(step)
        elif not is_idle(step):
            if is_weights or not (pattern := _pattern(step, before, first)):
                return None
            is_causal |= pattern is masks.Pattern.CAUSAL
    return (float(scale), is_causal) if is_weights and scale > 0 else None


def _pattern(step: Any, scores: Node, product: Node) -> masks.Pattern | None:
    is_added = step.target is aten.add.Tensor and not step.kwargs and step.args[0] is scores
    mask = step.args[1] if is_added else hidden_by(step)
    if not isinstance(mask, Node) or masks.depends_on_data(mask):
        return None
    if not are_equal(fake_of(step).shape[-2:], fake_of(product).shape[-2:]):
        return None
    if is_added:
        return masks.pattern_of(mask, None) if fake_of(mask).is_floating_point() else None
    return masks.pattern_of(kept_by(emitter(step), step), None)


def _before_flattening(operand: Any) -> Node:
    """With the batch and the heads that `matmul` has joined, perhaps in a copy."""
    source = operand.args[0] if packet_of(operand) in RESHAPES else operand
    source = source.args[0] if packet_of(source) is aten.clone else source
    x = fake_of(source)
    return source if x.ndim == 4 and are_equal(x.shape[2:], fake_of(operand).shape[1:]) else operand


def _pays(queries: Node, q: Any, k: Any, v: Any, is_causal: bool) -> bool:
    """Computed keys and values are stored for a kernel of ours too, but queries are not."""

    def is_computed(x: Any) -> bool:
        return is_computed(x.args[0]) if is_view(x) else bool(rule_for(x.target))

    if not all(map(evaluation.is_static, (q, k, v))) or (is_causal and q.size(2) != k.size(2)):
        return False
    keys, width = k.shape[2:]
    each = next((n for least, n in _KEYS_FOR_A_COPY.items() if width >= least), None)
    if each is None or keys < max(_LEAST_KEYS, each * is_computed(queries)):
        return False
    steps = [step for x in (q, k, v) for step in x.stride()[:3]]
    is_aligned = all(step and step % 8 == 0 for step in steps) and q.dtype in HALVES
    return is_aligned and has_kernel(q, k, v, is_causal)


def has_kernel(q: Any, k: Any, v: Any, is_causal: bool) -> bool:
    """On the GPUs where it was measured."""
    if not q.is_cuda or torch.cuda.get_device_capability(q.device)[0] != 9:
        return False
    cuda = torch.backends.cuda
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, is_causal, False))


def _pick(call: Node, number: int) -> Node:
    call.append(pick := insert(call, operator.getitem, (call, number), fake_of(call)[number]))
    return pick


def _laid_out(at: Emit, x: Node, strides: Any) -> Node:
    if agree(layout(fake_of(x)), strides):
        return x
    copy = at(aten.clone.default, x)
    copy.meta["val"] = new_fake(fake_of(x), strides)
    return copy


def _flattened(at: Emit, heads: Node) -> Node:
    dense = _laid_out(at, heads, contiguous(fake_of(heads).shape))
    return at(aten.view.default, dense, [-1, *fake_of(heads).shape[2:]])


def _hand_on(second: Any, out: Node, is_saved: bool) -> None:
    """The copy that lays the result out by token is needless where cuDNN has done so."""
    chain, writes = [second], Writes(second.graph)
    while len(chain) < 4 and len(chain[-1].users) == 1:
        chain += chain[-1].users
    split, swap, copy = chain[1:] if len(chain) == 4 else [second] * 3
    if packet_of(copy) is aten.clone and packet_of(swap) in TRANSPOSES:
        is_split = are_equal(fake_of(split).shape, fake_of(out).shape)
        if is_split and packet_of(split) in RESHAPES and not writes.has_identity(copy):
            swapped = emit(copy, swap.target, out, *swap.args[1:])
            if agree(layout(fake_of(swapped)), fake_of(copy).stride()):
                copy.replace_all_uses_with(swapped)
    flat = _flattened(emitter(second), out)
    replace(second, cast_as(second, flat) if is_saved and writes.has_identity(second) else flat)


# The backward pass


def _gradient(nodes: list[Any], second: Any, scale: float) -> _Gradient | None:
    """If it is just as autograd traces it, with no hook or function of the user's on the way."""
    first, weights, aliases = nodes[0], second.args[0], with_aliases(nodes)
    readers = [u for node in aliases for u in node.users if is_backward(u) and u not in aliases]
    slopes = [u for u in readers if packet_of(u) is aten._softmax_backward_data]
    if first.target is not aten.bmm.default or len(slopes) != 1:
        return None
    start, *steps = list[Any](leading_to(slopes[0].args[0], is_backward) or slopes)
    if not all(map(is_idle, steps)) or not _is_transposed(start.args[-1], second.args[1]):
        return None
    last, factor, hiding = slopes[0], 1.0, {hidden_by(node) for node in nodes}
    while len(last.users) == 1 and (step := next(iter(last.users))).target is not aten.bmm.default:
        is_mask = packet_of(step) in (aten.masked_fill, aten.where) and not hiding.isdisjoint(
            step.args[:2]
        )
        if not (is_idle(step) or factor_of(step) or is_mask):
            return None
        last, factor = step, factor * (factor_of(step) or 1)
    grad, (q, k) = start.args[0], first.args
    wanted = [
        (last, lambda a, b: a is last and _is_transposed(b, k)),
        (last, lambda a, b: b is last and _is_transposed(a, q)),
        (grad, lambda a, b: b is grad and _is_transposed(a, weights)),
    ]
    products = [
        next((u for u in x.users if u.target is aten.bmm.default and fits(*u.args)), None)
        for x, fits in wanted
    ]
    is_whole = set(last.users) <= {*products}
    return _Gradient(grad, products) if is_whole and isclose(factor, scale) else None


def _is_transposed(node: Any, x: Node) -> bool:
    return getattr(node, "target", None) is aten.transpose.int and node.args == (x, 1, 2)


def _call_backward(gradient: _Gradient, call: Any, out: Node) -> None:
    at = emitter(min(filter(None, gradient.products)))
    grad = _laid_out(at, gradient.grad, contiguous(fake_of(gradient.grad).shape))
    grad = _laid_out(
        at, at(aten.view.default, grad, list(fake_of(out).shape)), fake_of(out).stride()
    )
    back = at(attention.backward, grad, *call.args[:3], out, _pick(call, 1), *call.args[3:])
    for number, product in enumerate(gradient.products):
        if product:
            at, heads = emitter(product), _pick(back, number)
            heads = at(aten.transpose.int, heads, 2, 3) if number == 1 else heads
            replace(product, _flattened(at, heads))
