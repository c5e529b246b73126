"""Takes attention of a few queries from the library, whose kernels leave most of the GPU idle."""

from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as proved

from pipeline import cost
from pipeline.frontend.fx.editing import insert, replace
from pipeline.frontend.fx.nodes import HALVES, calls_of, fake_of, fakes_in, hint_of, is_plain
from pipeline.frontend.rewrites.attention.calls import CALLS, arguments, has_only_bias
from pipeline.frontend.rules.decoding import KEYS_IN_PART, attention

_WIDEST_HEAD = 128  # whose keys and values fit in any GPU's shared memory


def split_attention(graph: Graph, wish: str) -> None:
    """`wish` is the option "products"."""
    for node in calls_of(graph, *CALLS) if wish != "library" else ():
        given = arguments(node)
        q, k, v = given["query"], given["key"], given["value"]
        if not _is_plain_attention(node, given) or not _has_few_queries(*map(fake_of, (q, k, v))):
            continue
        if wish == "generate" or hint_of(fake_of(k).size(2)) > 2 * KEYS_IN_PART:
            scale = given.get("scale")
            scale = fake_of(q).size(3) ** -0.5 if scale is None else scale
            new = insert(node, attention, (q, k, v, given["bias"], scale), fakes_in(node)[0])
            for result in list(node.users):
                replace(result, new)
            graph.erase_node(node)


def _is_plain_attention(node: Node, given: dict[str, Any]) -> bool:
    """With no dropout and no causal mask, and with nothing read but its result."""
    if not has_only_bias(given):
        return False
    tensors = fakes_in(node.all_input_nodes)
    is_read_whole = all(user.args[1:] == (0,) for user in node.users)
    return is_read_whole and all(is_plain(x) and x.is_floating_point() for x in tensors)


def _has_few_queries(q: Any, k: Any, v: Any) -> bool:
    fixed = q.size(1), k.size(1), q.size(2), q.size(3), v.size(3)
    if q.dtype not in HALVES or not all(type(size) is int and size > 0 for size in fixed):
        return False
    heads, groups, queries, *widths = fixed
    are_alike = proved(q.size(0) == k.size(0)) and k.shape[:2] == v.shape[:2]
    if not are_alike or heads % groups or not proved(k.size(2) > 0):
        return False
    return 1 < heads // groups * queries <= cost.FEW_ROWS and max(widths) <= _WIDEST_HEAD
