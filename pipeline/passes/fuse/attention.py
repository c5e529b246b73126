"""What fusion does differently for nodes that compute `graph.scores`.

Each such node has its own copy of the scores, so attention is right however its nodes are grouped.
Those that combine along the same axes share a kernel, in which the copies become one.
"""

from collections.abc import Sequence
from dataclasses import replace

from pipeline import cost
from pipeline.passes.fuse.evaluator import Symbols
from pipeline.passes.fuse.nest import Node
from pipeline.passes.fuse.products import Rename, lanes, operand_axes
from pipeline.passes.fuse.steps import Axes, Combine, Constant, Pointwise, Reduce, Scores, Step

_HALVES = ("f16", "bf16")
_CAST, _ADD, _MUL = map(Pointwise, ("cast", "add", "mul"))
_WIDENED = tuple(map(Pointwise, ("add", "sub", "mul", "div", "neg", "min", "max", "select")))


def without_rounding(body: list[Step]) -> list[Step]:
    """Keeps what is made of scores in f32, up to the step that needs 16 bits."""
    if not any(isinstance(step.op, Scores) for step in body):
        return body
    result: list[Step] = []
    scores: set[Step] = set()
    wide: dict[Step, Step] = {}  # for a step of 16 bits, the same value before its rounding
    alias: dict[Step, Step] = {}

    def added(step: Step) -> Step:
        result.append(step)
        return step

    def widened(x: Step) -> Step:
        is_narrow = x.dtype in _HALVES
        return wide.get(x) or (added(Step(_CAST, "f32", x.location, (x,))) if is_narrow else x)

    for step in body:
        step.args = tuple(alias.get(arg, arg) for arg in step.args)
        added(step)
        if isinstance(step.op, Scores):
            scores.add(step)
        if scores.isdisjoint(step.args) or isinstance(step.op, Combine):
            continue
        scores.add(step)
        if step.op == _CAST and step.dtype in _HALVES and widened(step.args[0]).dtype == "f32":
            wide[step] = widened(step.args[0])
        elif step.op == _CAST and step.dtype == "f32" and step.args[0] in wide:
            alias[step] = wide[step.args[0]]
        elif step.op == _ADD and step.dtype == "f32":
            _contract(step, scores)
        elif step.op in _WIDENED and step.dtype in _HALVES:
            wide[step] = added(replace(step, dtype="f32", args=tuple(map(widened, step.args))))
            scores.add(wide[step])
    return result


def _contract(step: Step, scores: set[Step]) -> None:
    """A scale and a bias take one instruction."""
    for scaled, bias in (step.args, step.args[::-1]):
        if scaled in scores and scaled.op == _MUL and isinstance(scaled.args[1].op, Constant):
            step.op, step.args = Pointwise("fma"), (*scaled.args, bias)
            return


def obstacle(nodes: Sequence[Node], every: Axes, rename: Rename, symbols: Symbols) -> str | None:
    """Why `tile` would have no schedule: it loops over one group of axes, and holds the depths."""
    matrices, loops, depths, others = set[Axes](), set[Axes](), set[Axes](), list[Node]()
    for node in nodes:
        combines = [step.op for step in node.steps if isinstance(step.op, Combine)]
        if not any(isinstance(op, Scores) for op in combines):
            others.append(node)
            continue
        loops.add(
            rename(frozenset().union(*(op.axes for op in combines if type(op) is not Scores)))
        )
        for product, left, right in operand_axes(node, symbols):
            if isinstance(product, Scores):
                depths.add(rename(product.axes))
                matrices.add(rename((left | right) - product.axes))
    if len(matrices) > 1 or len(loops) > 1:
        return "they combine scores along different axes"
    (matrix,), (loop,), depth = matrices, loops, frozenset().union(*depths)
    columns = every - matrix - depth
    are_apart = sum(map(len, depths)) == len(depth) and depth.isdisjoint(matrix)
    is_held = lanes(symbols, columns) <= cost.LONGEST_HELD_AXIS and (loop or not columns)
    widths = {rename(node.domain) - matrix for node in nodes if node not in others}
    if not (are_apart and is_held and widths <= {frozenset(), columns, *depths}):
        return "a tile would not hold the widths of the heads"
    for node in others:
        domain = rename(node.domain)
        if domain & matrix != matrix - loop or domain - matrix not in {frozenset(), *widths}:
            return "one has other axes than the result of attention"
        for op in (step.op for step in node.steps if isinstance(step.op, Combine)):
            if type(op) is not Reduce or node.partial or rename(op.axes) not in depths:
                return "they combine along different axes"
    return None
