"""Finds the integers of a tiled kernel whose divisibility Triton would overstate.

For a run such as 16, 17, 18, Triton records what divides its first element. Where an op breaks the
run, as `32 - run` does, it keeps that number, and now takes it to divide every element. From this
it concludes that neighbouring lanes share a comparison's result, or that an access is aligned.
"""

from pipeline import ir
from pipeline.analysis.uniformity import UNIFORM, Axes, Uniformity

_KEEP_RUNS = {
    *("addi", "subi", "select", "extsi", "extui", "trunci"),
    *("minsi", "maxsi", "minui", "maxui", "remsi", "remui"),
}
_MAKE_STEPS = ("divsi", "divui", "shrsi", "shrui", "cmpi")  # whose neighbouring lanes may be equal


def broken_runs(kernel: ir.Op, varies: Uniformity) -> set[ir.Value]:
    runs: dict[ir.Value, Axes] = {}  # the axes along which a value may have runs
    stepped, broken = set[ir.Value](), set[ir.Value]()
    for op in ir.walk(kernel):
        name, operands = op.name.removeprefix("arith."), list(op.operands)
        if name in _MAKE_STEPS or not stepped.isdisjoint(operands):
            stepped.update(op.results)
        if name == "kern.lane":
            runs[op.result] = varies[op.result]
        elif name in _KEEP_RUNS and not runs.keys().isdisjoint(operands):
            own = [runs.get(operand, UNIFORM) for operand in operands]
            every, (first, second, *_) = UNIFORM.union(*own), [*own, UNIFORM]
            lost = second if name in ("subi", "remsi", "remui") else UNIFORM
            if name == "select":
                lost = varies[operands[0]]
            elif name in ("addi", "subi"):
                pairs = zip((first, second), reversed(operands))
                lost = lost.union(*(run & varies[x] for run, x in pairs if x not in stepped))
            if every <= lost:
                broken.add(op.result)
            else:
                runs[op.result] = every - lost
    return broken
