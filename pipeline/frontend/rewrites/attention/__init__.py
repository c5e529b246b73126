"""Rewrites of attention.

`arguments` helps the library to its fastest kernel, and `by_hand` names softmaxes, before tracing.
The others write attention in the steps of `rules/attention.py`, which never store the scores.
`calls` and `flex` open the ops of PyTorch, and `decoding` splits that of few queries over the keys.
`plain` finds it among ordinary ops, with `chains`, `softmaxes`, `narrowing` and `backward`, and
offers it to the `library` first. `masks` and `searching` tell what a mask keeps.
"""

from torch.fx import GraphModule

from pipeline.frontend.rewrites.attention.calls import fuse_masked_calls
from pipeline.frontend.rewrites.attention.flex import fuse_flex
from pipeline.frontend.rewrites.attention.plain import fuse_plain
from pipeline.frontend.rewrites.attention.searching import assure_comparisons
from pipeline.frontend.rewrites.attention.steps import Policy


def fuse_attention(gm: GraphModule, policy: Policy) -> None:
    """In a graph without gradients, or in a joint one."""
    fuse_flex(gm, policy)
    if policy.wish != "library":
        fuse_masked_calls(gm.graph, policy)
        fuse_plain(gm.graph, policy)
    assure_comparisons(gm.graph)
