"""The gradient of `x[mask] = values`, with sizes that do not depend on the mask.

PyTorch's is `grad[mask]`, which tracing refuses or leaves to `nonzero`.
"""

from typing import Any

import torch

from pipeline.frontend.fx.nodes import example_of
from pipeline.frontend.fx.registry import aten
from pipeline.torch_private import is_plain_fake, tracing


def index_put(op: Any, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    """Stands in for autograd's kernel of `op`, which is `index_put` or `index_put_`."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    is_masked = len(given) == 1 and given[0][1].dtype == torch.bool and given[0][1].ndim
    if is_masked and torch.is_grad_enabled() and values.requires_grad:
        (dim, mask), are_known = given[0], all(map(example_of, values.shape))
        are_plain = all(is_plain_fake(tracing.functional_value(t)) for t in (x, mask, values))
        if are_known and are_plain and x.device == mask.device == values.device:
            result = _MaskedWrite.apply(x, values, mask, dim, accumulate)
            return x.copy_(result) if op is aten.index_put_.default else result
    return tracing.with_own_gradient(op, x, indices, values, accumulate)


class _MaskedWrite(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, values: Any, mask: Any, dim: int, accumulate: bool) -> Any:
        context.save_for_backward(mask)
        context.settings = values.shape, dim, accumulate
        return aten.index_put(x, [*[None] * dim, mask], values, accumulate)

    @staticmethod
    def backward(context: Any, grad: Any) -> Any:  # type: ignore[override]
        (mask,), (shape, dim, accumulate) = context.saved_tensors, context.settings
        trailing = grad.ndim - dim - mask.ndim
        spread = mask.reshape([*mask.shape, *[1] * trailing])
        rows = shape[-trailing - 1] if len(shape) > trailing else 1
        if rows == 1:
            picked = grad.where(spread, 0).flatten(dim, dim + mask.ndim - 1).sum(dim, keepdim=True)
        else:
            hits = torch.nonzero_static(mask.flatten(), size=rows, fill_value=0)[:, 0]
            picked = grad.flatten(dim, dim + mask.ndim - 1).index_select(dim, hits)
        of_values = picked.sum_to_size(shape[-picked.ndim :]).reshape(shape)
        return grad if accumulate else grad.masked_fill(spread, 0), of_values, None, None, None
