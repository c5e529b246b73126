"""Gives attention the arguments that let PyTorch choose its fastest kernel.

A mask that keeps every score is dropped, and a causal one becomes `is_causal`. Keys and values that
were repeated for groups of heads are passed as they were before. This works on Dynamo's graph and
on an exported one, where attention is still one call. Only methods of tensors are added to them.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, is_plain, name_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import are_equal
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites import evaluation
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.by_hand import name_softmaxes

_TARGETS = (
    torch.nn.functional.scaled_dot_product_attention,
    aten.scaled_dot_product_attention,
    aten.scaled_dot_product_attention.default,
)
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HARMLESS = {"getitem", "unsqueeze", "expand", "reshape", "view", "flatten", "repeat_interleave"}


def simplify_attention(graph: Graph, is_exported: bool = False) -> bool:
    """Returns whether the graph has changed."""
    calls, has_changed = calls_of(graph, *_TARGETS), name_softmaxes(graph)
    # A user who names the kernel may have named one that cannot take the new arguments.
    if not calls or any(name_of(node) == "_sdpa_kernel" for node in graph.nodes):
        return has_changed
    writes = Writes(graph, inputs_may_overlap=True)
    pattern_of = cache(partial(masks.pattern_of, writes=writes))
    return any([_simplify(call, pattern_of, writes, is_exported) for call in calls]) or has_changed


def _simplify(call: Node, pattern_of: Callable, writes: Writes, is_exported: bool) -> bool:
    given: dict[str, Any] = {**dict(zip(_PARAMETERS, call.args)), **call.kwargs}
    operands = [given.get(name) for name in _PARAMETERS[:4]]
    if not all(is_plain(fake_of(x)) for x in (call, *operands) if x is not None):
        return False
    if given.get("is_causal", False) is not False and given.get("attn_mask") is not None:
        return False
    order, mask = None, given.get("attn_mask")
    # An exported program enforces the traced strides when it runs.
    needs_layout = not is_exported and not _forgets_layout(call, writes)
    if needs_layout and (order := _order(fake_of(call))) is None:
        return False
    changes: dict[str, Any] = {}
    if mask is not None and (pattern := pattern_of(mask)):
        changes = {"attn_mask": None, "is_causal": pattern is masks.Pattern.CAUSAL}
    if not is_exported:
        changes |= _grouped(call, given | changes, writes)
    if not changes:
        return False
    given |= changes
    call.args, call.kwargs = tuple(given.pop(name) for name in _PARAMETERS[:3]), given
    _restore(call, order, is_packed="query" in changes)
    _erase_unused(operands, evaluation.recipe(mask) if mask and "is_causal" in changes else [])
    return True


# Grouped heads


def _grouped(call: Node, given: dict[str, Any], writes: Writes) -> dict[str, Any]:
    """The arguments that replace repeated keys and values, if a fused kernel takes them."""
    key, value = (_before_repeating(given[name], call, writes) for name in ("key", "value"))
    if key is None or value is None or given.get("enable_gqa", False) is not False:
        return {}
    q, k, v, mask = map(fake_of, (given["query"], key, value, given.get("attn_mask")))
    repeated = fake_of(given["key"]), fake_of(given["value"])
    if q.ndim != 4 or not proved(k.size(1) == v.size(1)):
        return {}
    if not all(proved(x.size(1) == q.size(1)) for x in repeated):
        return {}
    is_causal = given.get("is_causal", False)
    if mask is None and _takes_groups(q, k, v, fake_of(call).dtype, is_causal):
        return {**_private(call, writes, key=key, value=value), "enable_gqa": True}
    # With one query for each head, a group's heads can pass for the queries of one head.
    ones = [q.size(2), *(mask.shape[-3:-1] if mask is not None else ())]
    if is_causal is False and isinstance(k.size(1), int) and all(proved(n == 1) for n in ones):
        queries = _method(call, given["query"], "squeeze", 2)
        queries = _method(call, queries, "unflatten", 1, (k.size(1), -1))
        return {"query": queries, **_private(call, writes, key=key, value=value)}
    return {}


def _private(call: Node, writes: Writes, **heads: Node) -> dict[str, Node]:
    """The backward pass reads these too, by when the caller may have written to its own."""
    for name, x in heads.items():
        if fake_of(call).requires_grad and (writes.is_from_outside(x) or writes.has_identity(x)):
            heads[name] = _method(call, x, "clone")
    return heads


def _takes_groups(q: Any, k: Any, v: Any, dtype: torch.dtype, is_causal: Any) -> bool:
    """Whether flash attention is sure to serve. The other kernels do not all know groups."""
    if not all(proved(x.stride(-1) == 1) and proved(x.size(0) == q.size(0)) for x in (q, k, v)):
        return False
    if not proved(q.size(-1) == v.size(-1)) or not torch.backends.cuda.flash_sdp_enabled():
        return False
    return q.is_cpu or (
        q.is_cuda
        and dtype in HALVES
        and proved(q.size(-1) <= 128)
        and (is_causal is False or proved(q.size(2) == k.size(2)))
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def _before_repeating(node: Any, call: Node, writes: Writes) -> Node | None:
    """The tensor of which `node` holds each head several times in a row."""
    if fake_of(node).ndim != 4 or not node.args or not isinstance(source := node.args[0], Node):
        return None
    first = node  # of the steps that repeat it
    if name_of(node) == "repeat_interleave":
        given = {**dict(zip(("input", "repeats", "dim"), node.args)), **node.kwargs}
        is_repeat = isinstance(given.get("repeats"), int) and given.get("dim") in (1, -3)
    elif name_of(node) in ("reshape", "view", "flatten") and name_of(source) == "expand":
        first = source.all_input_nodes[0]
        wide, source = fake_of(source), _without_new_axis(first)
        is_repeat = source is not None and wide.ndim == 5
        is_repeat = is_repeat and are_equal(wide.shape[:2] + wide.shape[3:], fake_of(source).shape)
    else:
        return None
    if not is_repeat or not is_plain(heads := fake_of(source)) or heads.ndim != 4:
        return None
    ends = [[x.size(0), *x.shape[2:]] for x in (heads, fake_of(node))]
    if not are_equal(*ends) or heads.dtype != fake_of(node).dtype or writes.writers(node):
        return None
    has_other_uses = any(user.target not in _TARGETS for user in node.users)
    if has_other_uses or heads.requires_grad != fake_of(node).requires_grad:
        return None
    # A cache may be written before it is repeated, but not until attention has last read it.
    return None if writes.may_change([source], after=first, before=call) else source


def _without_new_axis(node: Any) -> Any:
    """`x`, if `node` is `x[:, :, None]`."""
    if not node.args or not isinstance(node.args[0], Node):
        return None
    if name_of(node) == "unsqueeze":
        return node.args[0] if (*node.args[1:], *node.kwargs.values()) in ((2,), (-3,)) else None
    index = node.args[1] if node.target is operator.getitem else None
    whole = slice(None)
    if not isinstance(index, tuple) or index[:3] != (whole, whole, None):
        return None
    return node.args[0] if all(item in (whole, ...) for item in index[3:]) else None


# Editing


def _method(before: Node, x: Node, name: str, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_method(name, (x, *args))
    node.meta["stack_trace"] = before.meta.get("stack_trace", "")
    return node


def _order(fake: torch.Tensor) -> list[int] | None:
    """The axes of a dense tensor, from the outermost in memory."""
    order: list[int] = []
    step: Any = 1
    left = list(range(fake.ndim))[::-1]
    while left:
        fits = (d for d in left if proved(fake.stride(d) == step) or proved(fake.size(d) == 1))
        if (dim := next(fits, None)) is None:
            return None
        left.remove(dim)
        order.insert(0, dim)
        step *= fake.size(dim)
    return order


def _restore(call: Node, order: list[int] | None, is_packed: bool) -> None:
    """Another kernel may lay its result out differently, which later views must not notice."""
    users, result, after = list(call.users), call, call.next
    if is_packed:
        result = _method(after, _method(after, result, "flatten", 1, 2), "unsqueeze", 2)
    if order is not None:
        result = _method(after, _method(after, result, "permute", order), "contiguous")
        result = _method(after, result, "permute", [order.index(d) for d in range(len(order))])
    if result is not call:
        result.meta["example_value"] = fake_of(call)
    for user in users:
        user.replace_input_with(call, result)


def _forgets_layout(node: Node, writes: Writes) -> bool:
    """Whether every use is made contiguous first, in a tensor that stays as it is."""
    return all(
        (name_of(user) in ("transpose", "permute") and _forgets_layout(user, writes))
        or (name_of(user) == "contiguous" and not user.kwargs and not writes.writers(user))
        for user in node.users
    )


def _erase_unused(operands: list[Any], pure: list[Node]) -> None:
    """Saves tracing them. Dynamo's graph has effects, so only what is known to be pure may go."""
    dead = set(pure)
    for node in operands[1:3]:
        while isinstance(node, Node) and name_of(node) in _HARMLESS and node.args:
            dead.add(node)
            node = node.args[0]
    for node in sorted(dead, reverse=True):
        if not node.users and node.op != "placeholder":
            node.graph.erase_node(node)
