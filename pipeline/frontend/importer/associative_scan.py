"""`associative_scan` as a `graph.scan`, whose kind spells out the user's pointwise combiner."""

from collections.abc import Sequence
from typing import Any

from pipeline import ir
from pipeline.dialects import graph
from pipeline.dialects.formulas import Formula, Step
from pipeline.errors import UnsupportedError
from pipeline.frontend.building.builder import Builder
from pipeline.frontend.building.tensor import Tensor
from pipeline.frontend.fx import dtypes


def scan(g: Builder, combiner: ir.Block, xs: Sequence[Tensor], captured: Sequence[Any]) -> Any:
    """`combiner` is the imported function of an earlier slice, a later one and what it captures.

    A captured tensor that it reads becomes one more state, which is the same in every slice.
    """
    shape, count, arguments = xs[0].shape, len(xs), list(combiner.arguments)
    if any(x.shape != shape for x in xs):
        raise UnsupportedError("tensors of different shapes")
    reads = {op.operands[0] for op in ir.ops(combiner) if op.name == "graph.read"}
    extra = {a: x for a, x in zip(arguments[2 * count :], captured) if a in reads}
    states = [x.accumulator().expand(shape) for x in (*xs, *extra.values())]
    names = {
        arguments[at * count + n]: f"{s}{n}" for at, s in enumerate("ab") for n in range(count)
    }
    names |= {argument: f"b{number}" for number, argument in enumerate(extra, count)}
    speller, types = _Speller(names), tuple(dtypes.NAMES[state.dtype] for state in states)
    results = [speller.step(t, "cast", speller.name(x)) for x, t in zip(_results(combiner), types)]
    results += [names[argument] for argument in extra]
    formula = Formula(types, tuple(results), tuple(speller.steps))
    return g.scan(str(formula), states, 0)[:count]


def _results(combiner: ir.Block) -> list[ir.Value]:
    """The tensors that the function writes to the buffers which it returns."""
    *ops, returned = ir.ops(combiner)
    written = {op.operands[0]: op.operands[1] for op in ops if op.name == "graph.write"}
    has_effects = any(op.name in ("host.call", "graph.scatter", "graph.assert") for op in ops)
    if has_effects or written.keys() != set(returned.operands):
        raise UnsupportedError("a combiner that is not pointwise")
    return [written[buffer] for buffer in returned.operands]


class _Speller:
    """Lists the steps to a value. `states` names the state that each of some buffers stands for."""

    def __init__(self, states: dict[ir.Value, str]) -> None:
        self.states, self.steps, self._names = states, list[Step](), dict[ir.Value, str]()

    def step(self, dtype: str, fn: str, *args: str) -> str:
        self.steps.append(Step(f"t{len(self.steps)}", dtype, fn, args))
        return self.steps[-1].name

    def name(self, value: ir.Value) -> str:
        if value not in self._names:
            self._names[value] = self._spell(value.owner, graph.tensor_of(value).dtype)
        return self._names[value]

    def _spell(self, op: ir.Op, dtype: str) -> str:
        if op.name == "graph.read" and op.operands[0] in self.states:
            return self.step(dtype, "cast", self.states[op.operands[0]])
        if op.name == "graph.constant":
            return self.step(dtype, "constant", repr(ir.get(op, "value")))
        if op.name == "graph.pointwise":
            return self.step(dtype, ir.get(op, "fn"), *map(self.name, op.operands))
        if op.name == "graph.view" and not graph.tensor_of(op.operands[0]).shape:
            return self.name(op.operands[0])
        raise UnsupportedError("a combiner that is not pointwise")
