"""How each kind of reduction and scan combines two states, and the state that changes nothing."""

from collections.abc import Sequence
from math import inf

from pipeline import ir
from pipeline.dialects import formulas
from pipeline.dialects.base import is_float
from pipeline.scalar_code import scalars

State = Sequence[ir.Value]
EXPONENTIALS = {"softmax": "exp", "fast_softmax": "fast_exp"}


class Arithmetic:
    """`graph.POINTWISE` functions on scalar values and numbers: `op("add", x, 1)`."""

    def __init__(self, build: ir.Builder) -> None:
        self.build = build

    def __call__(self, fn: str, *operands: ir.Value | float) -> ir.Value:
        values = [v for v in operands[fn == "select" :] if not isinstance(v, int | float)]
        type = ir.type_of(values[0])
        args = [self.build.constant(v, type) if isinstance(v, int | float) else v for v in operands]
        return scalars.pointwise(self.build, fn, args, type, type)

    def shift(self, top: ir.Value) -> ir.Value:
        """What to subtract before `exp`, given the maximum; -inf would make NaN of -inf."""
        return self("select", self("eq", top, -inf), 0, top)


def identity(build: ir.Builder, kind: str, types: Sequence[str]) -> list[ir.Value]:
    """That of a formula is not known, so its state gets a flag: whether anything is in it."""
    if formulas.parse(kind):
        return [build.constant(0, type) for type in (*types, "i1")]
    highest = [inf if is_float(type) else 2 ** (int(type[1:]) - 1) - 1 for type in types]
    lowest = -highest[0] - 1
    numbers: dict[str, Sequence[float]] = {
        "sum": [0],
        "prod": [1],
        "max": [lowest],
        "min": highest,
        "argmax": [lowest, highest[-1]],
        "argmin": highest,
        **{softmax: [lowest, 0] for softmax in EXPONENTIALS},
        "moments": [0, 0, 0],
        "logaddexp": [lowest],
    }
    return [build.constant(number, type) for number, type in zip(numbers[kind], types)]


def combine(build: ir.Builder, kind: str, a: State, b: State, scan: bool = False) -> list[ir.Value]:
    """In a scan, `a` comes before `b`."""
    op = Arithmetic(build)
    if formula := formulas.parse(kind):
        combined = _evaluate(build, formula, [*a[: len(b)], *b])
        return [op("select", a[-1], *x) for x in zip(combined, b)] if len(a) > len(b) else combined
    if kind in ("argmax", "argmin"):
        takes_b = _beats(op, "gt" if kind == "argmax" else "lt", a, b, scan)
        return [op("select", takes_b, new, old) for old, new in zip(a, b)]
    if kind == "moments":  # Chan's update
        count, delta = op("add", a[2], b[2]), op("sub", b[0], a[0])
        share = op("fast_div", b[2], op("max", count, 1))
        weighted = op("mul", delta, op("mul", a[2], share))
        mean = op("fma", delta, share, a[0])
        return [mean, op("fma", weighted, delta, op("add", a[1], b[1])), count]
    if kind in EXPONENTIALS:
        top = op("max", a[0], b[0])
        shift = op.shift(top)
        old, new = (op(EXPONENTIALS[kind], op("sub", state[0], shift)) for state in (a, b))
        return [top, op("fma", a[1], old, op("mul", b[1], new))]
    if kind == "logaddexp":
        high, low = op("max", a[0], b[0]), op("min", a[0], b[0])
        gap = op("select", op("eq", high, low), 0, op("sub", low, high))  # equal infinities
        return [op("add", high, op("log1p", op("exp", gap)))]
    return [op({"sum": "add", "prod": "mul"}.get(kind, kind), a[0], b[0])]


def _evaluate(build: ir.Builder, formula: formulas.Formula, inputs: State) -> list[ir.Value]:
    values, types = dict(zip(formula.inputs, inputs)), formula.types
    for step in formula.steps:
        if step.fn == "constant":
            values[step.name] = scalars.constant(build, step.number, step.dtype)
        else:
            args, source = [values[name] for name in step.args], types[step.args[-1]]
            values[step.name] = scalars.pointwise(build, step.fn, args, source, step.dtype)
    return [values[name] for name in formula.results]


def _beats(op: Arithmetic, better: str, a: State, b: State, scan: bool) -> ir.Value:
    wins, ties = op(better, b[0], a[0]), op("eq", b[0], a[0])
    if is_float(ir.type_of(a[0])):
        a_nan, b_nan = op("ne", a[0], a[0]), op("ne", b[0], b[0])
        wins = op("or", wins, op("and", b_nan, op("not", a_nan)))
        ties = op("or", ties, op("and", a_nan, b_nan))
    return op("or", wins, ties if scan else op("and", ties, op("lt", b[1], a[1])))


def across_lanes(
    build: ir.Builder, kind: str, state: State, axes: Sequence[int], op: str = "reduce"
) -> State:
    if not axes:
        return state
    attributes = {"kind": kind, "axes": sorted(axes)}
    return list(build.op(f"kern.{op}", state, [value.type for value in state], attributes).results)
