"""Moves work into or out of a matrix product's epilogue, whichever saves a pass over memory."""

import math
from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pipeline.frontend.fx.editing import emit, insert, replace
from pipeline.frontend.fx.nodes import (
    HALVES,
    calls_of,
    fake_of,
    is_fused,
    is_plain,
    is_view,
    packet_of,
)
from pipeline.frontend.fx.registry import aten, rule_for

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_MOST_GELU_OPS = 16

# A polynomial in x and t, which is the tanh of one in x: the coefficient for each pair of powers.
Polynomial = dict[tuple[int, int], float]
_SCALE = math.sqrt(2 / math.pi)
_GELU_INNER: Polynomial = {(1, 0): _SCALE, (3, 0): _SCALE * 0.044715}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}


def split_matrix_biases(graph: Graph) -> None:
    """cuBLAS adds only a row in its epilogue. PyTorch first copies any other bias to the result."""
    for node in calls_of(graph, aten.addmm.default):
        bias, a, b = node.args
        fake = fake_of(bias)
        is_float = is_plain(fake) and fake.is_floating_point()
        is_matrix = is_float and fake.ndim == 2 and not statically_known_true(fake.size(0) == 1)
        if is_matrix and not node.kwargs and is_fused(node):
            product = emit(node, aten.mm.default, a, b)
            replace(node, insert(node, aten.add.Tensor, (product, bias), fake_of(node)))


def join_residuals(graph: Graph) -> None:
    """That copy moves less than a kernel would that only adds a matrix to the product."""
    for node in calls_of(graph, aten.mm.default):
        total, *others = node.users or [node]
        if total.target is not aten.add.Tensor or total.kwargs or others or is_fused(total):
            continue
        for residual in (x for x in total.all_input_nodes if x is not node):
            is_alike = is_plain(fake_of(residual)) and _same_layout(residual, node)
            if is_alike and _same_layout(total, node) and _is_in_memory(residual):
                replace(
                    total, insert(total, aten.addmm.default, (residual, *node.args), fake_of(total))
                )
                graph.erase_node(node)


def _is_in_memory(node: Any) -> bool:
    return _is_in_memory(node.args[0]) if is_view(node) else not rule_for(node.target)


def fuse_activations(graph: Graph) -> None:
    """The epilogue has ReLU, and GELU in its tanh form. It keeps nothing for a backward pass."""
    for node in calls_of(graph, aten.addmm.default):
        if found := activation_of(node):
            _fuse(*found)


def activation_of(node: Node) -> tuple[list[Node], list[Node]] | None:
    """If the library's epilogue can take one: the product with its views, and that one's steps."""
    if node.target is not aten.addmm.default or node.kwargs:
        return None
    fake, bias = fake_of(node), fake_of(node.args[0])
    if not is_plain(fake) or bias.ndim != 1 or fake.dtype not in HALVES:
        return None
    views = [node]
    while len(views[-1].users) == 1 and next(iter(views[-1].users)).target in _RESHAPES:
        views += views[-1].users
    steps = _relu(views[-1]) or _gelu(views[-1])
    # A kernel of ours that reads the result anyway computes the activation for nothing.
    is_taken = steps and not is_fused(steps[-1]) and _same_layout(views[-1], steps[-1])
    return (views, steps) if is_taken else None


def _same_layout(a: Node, b: Node) -> bool:
    return len({str((x.shape, x.stride(), x.dtype)) for x in map(fake_of, (a, b))}) == 1


def _fuse(views: list[Node], steps: list[Node]) -> None:
    """The product takes on the activation's memory, which later views of it are traced on."""
    product, result = views[0], steps[-1]
    product.target = aten._addmm_activation.default
    product.kwargs = {"use_gelu": result.target is not aten.relu.default}
    for view in views:
        with fake_of(result).fake_mode:
            view.meta["val"] = fake_of(result).view(fake_of(view).shape)
    result.replace_all_uses_with(views[-1])
    for step in steps[::-1]:
        step.graph.erase_node(step)


def _relu(x: Node) -> list[Node]:
    return list(x.users) if [user.target for user in x.users] == [aten.relu.default] else []


def _gelu(x: Node) -> list[Node]:
    """The nodes that compute GELU of `x`, however it is written, if nothing else reads them."""
    values: dict[Node, Polynomial] = {x: {(1, 0): 1.0}}
    pending = set(x.users)
    while pending and len(values) <= _MOST_GELU_OPS:
        step = min(pending)
        if (value := _polynomial(step, values)) is None:
            break
        values[step] = value
        pending.remove(step)
        if not pending and _close(value, _GELU):
            return list(values)[1:]
        pending.update(step.users)
    return []


def _polynomial(node: Node, values: dict[Node, Polynomial]) -> Polynomial | None:
    op = packet_of(node)
    operands: list[Any] = [
        {(0, 0): x} if isinstance(x, int | float) else isinstance(x, Node) and values.get(x)
        for x in node.args
    ]
    if not operands or not all(operands):
        return None
    if op is aten.gelu and node.kwargs == {"approximate": "tanh"}:
        return _GELU if _close(operands[0], {(1, 0): 1.0}) else None
    if node.kwargs:
        return None
    if op is aten.tanh:
        return {(0, 1): 1.0} if _close(operands[0], _GELU_INNER) else None
    if op is aten.add and len(operands) == 2:
        return _collected([term for operand in operands for term in operand.items()])
    if op is aten.mul:
        return _product(*operands)
    if op is aten.pow and node.args[1] in (2, 3):
        square = _product(operands[0], operands[0])
        return square if node.args[1] == 2 else _product(square, operands[0])
    return None


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected([((i + k, j + n), a[i, j] * b[k, n]) for i, j in a for k, n in b])


def _collected(terms: list[tuple[tuple[int, int], float]]) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for powers, coefficient in terms:
        total[powers] += coefficient
    return dict(total)


def _close(a: Polynomial, b: Polynomial) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[key], b[key], rel_tol=1e-6) for key in a)
