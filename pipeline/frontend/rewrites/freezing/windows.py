"""Lays the weight of a generated depthwise convolution out as its kernel would on each call."""

from collections.abc import Sequence

from torch.fx import Graph, Node

from pipeline.frontend.fx.editing import insert, new_fake
from pipeline.frontend.fx.nodes import calls_of, fake_of, hint_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.fx.strides import contiguous
from pipeline.frontend.fx.writes import Writes
from pipeline.frontend.rewrites.freezing.constants import constants
from pipeline.frontend.rules.products import GENERATED


def lay_out_windows(graph: Graph, weights: Sequence[Node]) -> None:
    known = constants(graph, weights, Writes(graph))
    for node in calls_of(graph, GENERATED[aten.convolution.default]):
        weight, groups = node.args[1], node.args[8]
        if groups > 1 and weight in known and hint_of(fake_of(node).stride(1)) == 1:
            channels, *taps = fake_of(weight).shape
            like = new_fake(fake_of(weight), [1, *contiguous([*taps, channels])[:-1]])
            node.update_arg(1, insert(node, aten.clone.default, (weight,), like))
