"""Moves updates such as a batch norm's `count += 1` together, for one launch to do."""

from torch.fx import Graph, Node

from pipeline.frontend.fx.nodes import calls_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.writes import Writes


def gather_counters(graph: Graph) -> None:
    copies = calls_of(graph, aten.copy_.default)
    if not copies:
        return
    writes = Writes(graph)
    for copy in copies:
        counter, update = copy.args[:2]
        if not isinstance(update, Node) or update.target is not aten.add.Tensor:
            continue
        is_own = update.all_input_nodes == [counter] and list(update.users) == [copy]
        if not is_own or update.all_input_nodes[0].op != "placeholder" or update > copies[0]:
            continue
        if not writes.may_change(update.all_input_nodes, after=update, before=copies[0]):
            copies[0].prepend(update)
