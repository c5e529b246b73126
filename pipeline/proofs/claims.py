"""Checks what a kernel's TTIR tells Triton of its arguments against the kernel's facts."""

from pipeline import ir
from pipeline.dialects import kern
from pipeline.dialects.symbols import ARGUMENT
from pipeline.proofs import terms
from pipeline.proofs.ledger import Ledger, Obligation, UnmodelledError
from pipeline.proofs.reading import EXTREMES, permitted
from pipeline.proofs.terms import equal

_DIVISIBILITY = "tt.divisibility"


def check(kernel: ir.Op, function: ir.Op, ledger: Ledger) -> None:
    arguments = list(ir.body(function).arguments)
    values = {argument: terms.variable(ARGUMENT(at)) for at, argument in enumerate(arguments)}
    facts = terms.every(map(permitted, values.values(), kern.facts_of(kernel)))
    obligations = []
    for value, claims in zip(values.values(), ir.get(function, "arg_attrs"), strict=True):
        if (divisor := claims.get(_DIVISIBILITY)) is not None:
            claim = f"the argument {value.label} is a multiple of {divisor}"
            goal = equal(value % divisor, 0)
            obligations.append(Obligation("divisibility", kernel, claim, facts, goal))
    for op in ir.walk(function):
        if _DIVISIBILITY in op.attributes:
            raise UnmodelledError(op, "a claim of divisibility inside a kernel")
    # The clamps of sizes are the minima and maxima that come before the kernel's own.
    own, extremes = ([op for op in ir.body(f) if op.name in EXTREMES] for f in (kernel, function))
    for op in extremes[: len(extremes) - len(own)]:
        size, limit = values.get(op.operands[0]), ir.constant_of(op.operands[1])
        if size is None or limit is None:
            raise UnmodelledError(op, "a new op of this kind")
        values[op.result] = size
        claim = f"its clamp leaves the argument {size.label} as it is"
        goal = equal(EXTREMES[op.name](size, terms.term(limit)), size)
        obligations.append(Obligation("index", kernel, claim, facts, goal))
    ledger.settle(obligations)
