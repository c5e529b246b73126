"""Moves updates such as a batch norm's `count += 1` together, for one launch to do."""

from torch.fx import Graph, Node

from pipeline.frontend.registry import aten
from pipeline.frontend.rewrites.nodes import calls_of


def gather_counters(graph: Graph) -> None:
    copies = calls_of(graph, aten.copy_.default)
    for copy in copies:
        counter, update = copy.args[:2]
        if not isinstance(update, Node) or update.target is not aten.add.Tensor:
            continue
        is_own = update.all_input_nodes == [counter] and list(update.users) == [copy]
        if is_own and update.all_input_nodes[0].op == "placeholder" and update < copies[0]:
            copies[0].prepend(update)
