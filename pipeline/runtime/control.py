"""What host code calls to run higher-order ops. Subgraphs return tuples."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from pipeline.torch_private import pytree

Function: TypeAlias = Callable[..., Sequence[Any]]


def cond(condition: Any, then: Function, otherwise: Function, operands: Sequence[Any]) -> Any:
    return then(*operands) if condition else otherwise(*operands)


def invoke_subgraph(subgraph: Function, identifier: str, *operands: Any) -> Any:
    return subgraph(*operands)


def while_loop(test: Function, body: Function, carried: Any, fixed: Sequence[Any]) -> Any:
    if not test(*carried, *fixed)[0]:
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in carried]
    carried = body(*carried, *fixed)
    while test(*carried, *fixed)[0]:
        carried = body(*carried, *fixed)
    return carried


def while_loop_stack_output(test: Function, body: Function, carried: Any, fixed: Any) -> Any:
    """The values after every step, for the backward graph; with no step, the first values."""
    steps = []
    while test(*carried, *fixed)[0]:
        steps.append(carried := body(*carried, *fixed))
    histories = zip(*(steps or [carried]))
    return [torch.stack(xs) if isinstance(xs[0], torch.Tensor) else xs[-1] for xs in histories]


def scan(body: Function, carried: Any, xs: Sequence[torch.Tensor], fixed: Sequence[Any]) -> Any:
    """The last values that `body` carries, and then its other results for each row, stacked."""
    count, steps = len(carried), []
    for rows in zip(*(x.unbind() for x in xs)):
        results = body(*carried, *rows, *fixed)
        carried = results[:count]
        steps.append(results[count:])
    if not steps:
        raise RuntimeError("scan and map need at least one row")
    return [*carried, *(None if ys[0] is None else torch.stack(ys) for ys in zip(*steps))]


def map_rows(body: Function, xs: Sequence[torch.Tensor], fixed: Sequence[Any]) -> Any:
    return scan(body, (), xs, fixed)


def call_nested(name: str, structure: Any, *leaves: Any) -> Any:
    """Calls one of PyTorch's higher-order ops, with its tuples and dicts put together again."""
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    if name == "flex_attention_backward":
        args = _asking_for_gradients(*args)
    result = getattr(torch.ops.higher_order, name)(*args, **kwargs)
    return list(result.values()) if isinstance(result, dict) else result


def _asking_for_gradients(*args: Any) -> tuple[Any, ...]:
    """PyTorch gives a tensor that `score_mod` captures its gradient only if it `requires_grad`.

    None that a graph computes does, so the traced derivative of `score_mod` decides.
    """
    joint, (*others, captured, for_mask) = args[8], args
    gradients = joint.graph.output_node().args[0][5:]  # after those of the score and its indices
    marked = tuple(
        x.detach().requires_grad_(gradient is not None) if isinstance(x, torch.Tensor) else x
        for x, gradient in zip(captured, gradients, strict=True)
    )
    return (*others, marked, for_mask)
