"""cuDNN's attention with no mask and no dropout, for code that was written in plain ops.

Unlike cuDNN, those ops take tensors that begin at any address.
"""

from typing import Any

import torch
from torch import Tensor

from pipeline.dialects.kern import ALIGNMENT

aten = torch.ops.aten


def _aligned(*tensors: Tensor) -> list[Tensor]:
    return [x.clone() if x.storage_offset() * x.itemsize % ALIGNMENT else x for x in tensors]


def _forward(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> Any:
    attend = aten._scaled_dot_product_cudnn_attention.default
    return attend(*_aligned(q, k, v), None, True, 0.0, is_causal, scale=scale)[:2]


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logs: Tensor, *settings: Any
) -> Any:
    (is_causal, scale), seed = settings, q.new_empty((), dtype=torch.int64)
    unused, sizes = (seed, seed, None, None, None), (q.size(2), k.size(2))
    return aten._scaled_dot_product_cudnn_attention_backward.default(
        *_aligned(grad, q, k, v), out, logs, *unused, *sizes, 0.0, is_causal, scale=scale
    )


_library = torch.library.Library("pipeline", "FRAGMENT")
_HEADS, _SETTINGS = "Tensor q, Tensor k, Tensor v", "bool is_causal, float scale"
_library.define(f"cudnn_attention({_HEADS}, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    f"cudnn_attention_backward(Tensor grad, {_HEADS}, Tensor out, Tensor logs, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("cudnn_attention", _forward, "CompositeExplicitAutograd")
_library.impl("cudnn_attention_backward", _backward, "CompositeExplicitAutograd")
forward = torch.ops.pipeline.cudnn_attention.default
backward = torch.ops.pipeline.cudnn_attention_backward.default
