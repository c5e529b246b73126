"""What every kind of fused attention shares: when it pays, and how its steps enter a graph."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline import cost
from pipeline.frontend.fx.editing import emit, insert, new_fake, replace
from pipeline.frontend.fx.nodes import HALVES, fake_of, hint_of, is_backward, is_plain, results
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rules import attention as rules
from pipeline.frontend.rules.products import takes_tf32

FUSED = "it is attention, whose scores are never stored"
_LEAST_SCORES = 1 << 20
_LEAST_SIDE = 16  # queries and keys
_LEAST_SEARCHED = 1024
_LEAST_ROWS = 8192
_MOST_STORED = 1 << 30  # scores in float32, which the library multiplies much faster

Emit = Callable[..., Any]


@dataclass(frozen=True)
class Policy:
    wish: str  # the option "products"
    device: torch.device
    is_exported: bool = False  # no guard may narrow its sizes

    def is_short(self, width: Any) -> bool:
        holds = proved if self.is_exported else guard_or_false
        return hint_of(width) > 1 and holds(width <= cost.LONGEST_HELD_AXIS)

    def searches(self, mask: Node, scores: Node) -> bool:
        """Whether a pass over a mask, to find what it keeps, is likely to pay."""
        (*shared, _, _), (*batch, queries, keys) = (
            [1, 1, *map(hint_of, fake_of(x).shape)] for x in (mask, scores)
        )
        is_large = min(queries, keys) >= _LEAST_SEARCHED and prod(batch) >= 4 * prod(shared)
        return (is_large or self.wish == "generate") and masks.depends_on_data(mask)

    def takes_any_weights(self, weights: Any, values: Any) -> bool:
        """Without a sum between them, two products must be shaped as those of attention are."""
        if weights.ndim < 3:
            return False
        (batch, queries, keys), width = map(hint_of, weights.shape), hint_of(values.size(-1))
        length = min(queries, keys)
        fills_gpu = length >= 2 * width and batch * length >= _LEAST_ROWS
        return keys > cost.LONGEST_HELD_ROW and (fills_gpu or self.wish == "generate")

    def can_compute(self, fakes: Iterable[Any]) -> bool:
        fakes = list(fakes)
        is_reached = all(is_plain(x) and x.device == self.device for x in fakes)
        is_filled = is_reached and all(hint_of(size) for x in fakes for size in x.shape)
        return is_filled and {x.dtype for x in fakes} in ({d} for d in (*HALVES, torch.float32))

    def obstacle(self, q: Any, v: Any, narrow: torch.dtype | None = None) -> str | None:
        """From the left operand of the first product, and the right one of the second.

        Both will have the dtype `narrow`, if there is one.
        """
        if not all(map(self.can_compute, [[q], [v]] if narrow else [[q, v]])):
            return "only float16, bfloat16 and float32 on the GPU are generated"
        *batch, queries, _ = map(hint_of, q.shape)
        keys = hint_of(v.size(-2))
        if min(queries, keys) < (2 if self.wish == "generate" else _LEAST_SIDE):
            return "it has too few queries or keys"
        count, is_exact = prod(batch) * queries * keys, (narrow or q.dtype) == torch.float32
        if self.wish == "auto" and count < _LEAST_SCORES:
            return "its scores are too few to matter"
        is_slow = is_exact and not takes_tf32(self.device, False)
        if self.wish == "auto" and is_slow and count <= _MOST_STORED:
            return "float32 without TF32 is faster in the library"
        if not self.is_short(q.size(-1)) or not self.is_short(v.size(-1)):
            return f"its heads are not 2 to {cost.LONGEST_HELD_AXIS} wide"
        return None


def size_of(at: Emit, x: Node, dim: int) -> Any:
    size = fake_of(x).size(dim)
    return size if isinstance(size, int) else at(aten.sym_size.int, x, dim)


def positions(at: Emit, scores: Node, dim: int) -> Node:
    """Along one dimension, in int32. A negative `dim` is their first. They read only a size."""
    fake = fake_of(scores)
    size = size_of(at, scores, dim % fake.ndim)
    steps = at(aten.arange.default, size, dtype=torch.int32, device=fake.device)
    dims = range(fake.ndim) if dim >= 0 else range(dim, 0)
    return at(aten.view.default, steps, [-1 if own == dim else 1 for own in dims])


class Rows(NamedTuple):
    """What the backward pass needs of a softmax."""

    shift: Node
    inverse: Node
    is_fast: bool

    def weights(self, at: Emit, scores: Node) -> Node:
        below = at(rules.exponentials, scores, self.shift, self.is_fast)
        return at(rules.scale_rows, below, self.inverse, torch.float32)


def pinned(node: Node) -> Node:
    """Keeps the partitioner from computing a node in the forward graph, and saving it."""
    node.meta["partitioner_tag"] = "must_be_in_backward"
    node.meta.pop("recompute", None)
    return node


def emitter(before: Node) -> Emit:
    def at(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = emit(before, op, *args, **kwargs)
        return pinned(node) if is_backward(before) else node

    return at


def cast_as(node: Node, value: Node) -> Node:
    """A `value` with the dtype and the strides that were traced for `node`, just before it."""
    fake = fake_of(node)
    return insert(node, aten._to_copy.default, (value,), fake, dtype=fake.dtype)


def copied(node: Node, before: Node, copies: dict[Node, Node]) -> Node:
    """It reads the `copies` of its operands."""
    with node.graph.inserting_before(before):
        new = node.graph.node_copy(node, lambda x: copies.get(x, x))
    if is_plain(fake := fake_of(node)):
        new.meta["val"] = new_fake(fake, fake.stride())
    return new


def again(mask: Node, before: Node) -> Node:
    """A mask for the backward pass. One that is made from positions is made anew."""
    copies: dict[Node, Node] = {}
    for step in masks.from_positions(mask):
        copies[step] = pinned(copied(step, before, copies))
    return copies.get(mask, mask)


def softmax(
    at: Emit, scores: Node, is_fast: bool, is_safe: bool, sinks: Node | None = None
) -> tuple[Node, Rows]:
    """The weights before their division, and the statistics of their rows."""
    shift = at(rules.shift, scores)
    below = at(rules.exponentials, scores, shift, is_fast)
    others = sinks and at(rules.sink_terms, sinks, shift)
    return below, Rows(shift, at(rules.inverse_total, below, is_safe, others), is_fast)


def summed(at: Emit, x: Node, dims: Iterable[int]) -> Node:
    """In float32, and first along the keys or the queries alone, which a kernel loops over."""
    rank = fake_of(x).ndim
    *others, last = sorted(dim % rank for dim in dims)
    for group in ([last], others) if others and last >= rank - 2 else ([*others, last],):
        x = at(aten.sum.dim_IntList, x, group, True, dtype=torch.float32)
    return x


class Heads(NamedTuple):
    """The operands of one of PyTorch's ops for attention, as [batch, heads, length, width]."""

    q: Node
    k: Node
    v: Node
    scale: float

    def scores(self, at: Emit) -> Node:
        keys = at(aten.transpose.int, at(rules.for_heads, self.k, self.q), 2, 3)
        (product := at(rules.scores, self.q, keys)).meta["why"] = FUSED
        return at(aten.mul.Tensor, product, self.scale)

    def forward(self, at: Emit, scores: Node) -> tuple[Node, Rows]:
        below, rows = softmax(at, scores, fake_of(self.q).dtype in HALVES, is_safe=True)
        sums = at(rules.weighted, below, at(rules.for_heads, self.v, self.q))
        return at(rules.scale_rows, sums, rows.inverse, fake_of(self.q).dtype), rows

    def weight_slopes(self, at: Emit, grad: Node) -> Node:
        values = at(aten.transpose.int, at(rules.for_heads, self.v, self.q), 2, 3)
        return at(rules.scores, grad, values)

    def gradients(self, at: Emit, grad: Node, weights: Node, slopes: Node) -> list[Node]:
        """Those of q, k and v, from the `slopes` of the scaled scores."""
        for_q = at(rules.weighted, slopes, at(rules.for_heads, self.k, self.q))
        for_k = at(rules.weighted, at(aten.transpose.int, slopes, 2, 3), self.q)
        for_v = at(rules.weighted, at(aten.transpose.int, weights, 2, 3), grad)
        for_q, for_k = (at(aten.mul.Tensor, x, self.scale) for x in (for_q, for_k))
        return [for_q, at(rules.of_heads, for_k, self.k), at(rules.of_heads, for_v, self.v)]


def backward_of(call: Node) -> list[Node]:
    """The calls that read its row statistics, its second result, to compute gradients."""
    found, pending = [], [pick for number, pick in results(call) if number == 1]
    while pending:
        for user in pending.pop().users:
            if _is_alias(user):
                pending.append(user)
            elif str(user.target).removesuffix(".default").endswith("_backward"):
                found += [user] * ("attention" in str(user.target))
    return found


def replace_results(call: Node, new: Iterable[Any]) -> None:
    """Each keeps the dtype and the strides that were traced. The others must have no reader."""
    new = list(new)
    for number, pick in results(call):
        if number < len(new) and isinstance(new[number], list):
            replace_results(pick, new[number])
        elif number < len(new) and new[number]:
            replace(pick, cast_as(pick, new[number]))
    erase_unread(call, _is_pick)


def _is_pick(node: Node) -> bool:
    return node.target is operator.getitem or _is_alias(node)


def erase_unread(node: Node, follows: Callable[[Node], bool]) -> None:
    """With those of its users that `follows` picks, and theirs, as far as nothing reads them."""
    for user in [user for user in node.users if follows(user)]:
        erase_unread(user, follows)
    if not node.users:
        node.graph.erase_node(node)


def _is_alias(node: Node) -> bool:
    return node.target in (aten.detach.default, aten.alias.default)
