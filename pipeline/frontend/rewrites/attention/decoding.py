"""Takes attention of a few queries from the library, whose kernels leave most of the GPU idle."""

from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline.frontend.fx.editing import insert, replace
from pipeline.frontend.fx.nodes import calls_of, fake_of, fakes_in, hint_of, is_plain
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.rewrites.attention import masks
from pipeline.frontend.rewrites.attention.calls import (
    CALLS,
    arguments,
    has_few_queries,
    has_only_bias,
    scale_of,
)
from pipeline.frontend.rewrites.attention.steps import emitter
from pipeline.frontend.rewrites.product_costs import bytes_of
from pipeline.frontend.rules.decoding import KEYS_IN_PART, attention

_LEAST_SKIPPED = 2 << 20  # bytes of keys. Their loads then wait for the mask's.


def split_attention(graph: Graph, wish: str) -> None:
    """`wish` is the option "products"."""
    for node in calls_of(graph, *CALLS) if wish != "library" else ():
        given = arguments(node)
        q, k, v = given["query"], given["key"], given["value"]
        if not _is_plain_attention(node, given) or not has_few_queries(*map(fake_of, (q, k, v))):
            continue
        if wish == "generate" or hint_of(fake_of(k).size(2)) > 2 * KEYS_IN_PART:
            args = (q, k, v, given["bias"], scale_of(given), _unread(node, given, wish))
            new = insert(node, attention, args, fakes_in(node)[0])
            for result in list(node.users):
                replace(result, new)
            graph.erase_node(node)


def _unread(node: Node, given: dict[str, Any], wish: str) -> Node | None:
    """The keys that a mask hides from all queries, as it does the unfilled part of a cache."""
    if not given["bias"] or (wish != "generate" and bytes_of(given["key"]) < _LEAST_SKIPPED):
        return None
    mask = fake_of(masks.unexpanded(given["bias"]))
    if mask.ndim != 4 or not proved(mask.size(1) == 1) or proved(mask.size(3) == 1):
        return None
    return (at := emitter(node))(aten.all.dim, masks.outweighed(at, given["bias"]), 2, True)


def _is_plain_attention(node: Node, given: dict[str, Any]) -> bool:
    """With no dropout and no causal mask, and with nothing read but its result."""
    if not has_only_bias(given):
        return False
    tensors = fakes_in(node.all_input_nodes)
    is_read_whole = all(user.args[1:] == (0,) for user in node.users)
    return is_read_whole and all(is_plain(x) and x.is_floating_point() for x in tensors)
