"""Splits a joint graph into forward and backward, and so decides what is saved between them."""

from typing import Any

from torch.fx import GraphModule

from pipeline.torch_private import min_cut_rematerialization_partition


def partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    return min_cut_rematerialization_partition(joint, inputs, **settings)
