"""Rewrites of attention.

`arguments` helps the library to its fastest kernel. The others take attention from the library, or
from plain ops, and write it in the steps of `rules/attention.py`, which never store the scores:
`plain` and `backward` find it among ordinary ops, `calls` and `flex` open the ops of PyTorch, and
`decoding` splits that of few queries over the keys.
"""

from torch.fx import GraphModule

from pipeline.frontend.rewrites.attention.calls import fuse_masked_calls
from pipeline.frontend.rewrites.attention.flex import fuse_flex
from pipeline.frontend.rewrites.attention.plain import fuse_plain
from pipeline.frontend.rewrites.attention.steps import Policy


def fuse_attention(gm: GraphModule, policy: Policy) -> None:
    """In a graph without gradients, or in a joint one."""
    fuse_flex(gm, policy)
    if policy.wish != "library":
        fuse_masked_calls(gm.graph, policy)
        fuse_plain(gm.graph, policy)
