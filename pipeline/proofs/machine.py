"""Index arithmetic in 32 or 64 bits, read as arithmetic on integers.

A value's term is what exact arithmetic would give, and the machine holds that modulo 2^width. Sums,
products and truncations keep this true even if they wrap. Every other use reads the bits as a
number, so it obliges the op that made them not to have overflowed.
"""

from pipeline import ir
from pipeline.proofs import terms
from pipeline.proofs.ledger import Obligation
from pipeline.proofs.reading import EXTREMES, RING, Reading, bits, fits
from pipeline.proofs.terms import ZERO, Term, choose, equal, within


class Machine(Reading):
    def __init__(self, kernel: ir.Op) -> None:
        super().__init__(kernel)
        self.modular: set[ir.Value] = set()
        self.checks_64_bits = False

    def operands(self, op: ir.Op) -> list[Term]:
        return [self.signed(operand, op) for operand in op.operands]

    def signed(self, value: ir.Value, user: ir.Op) -> Term:
        if value in self.modular:
            self.require_fit(ir.definition(value) or user, "its result", self.values[value], value)
        return self.values[value]

    def require_fit(self, op: ir.Op, what: str, number: Term, like: ir.Value) -> None:
        width = bits(like)
        if width and (width < 64 or self.checks_64_bits):
            self.require("narrowing", op, f"{what} fits in {width} bits", fits(number, width))

    def _unsigned(self, value: ir.Value, user: ir.Op) -> Term:
        number, width = self.values[value], bits(value) or 64
        if number.constant is not None:
            return number % 2**width
        goal = within(number, 0, 2**width) if width < 64 or self.checks_64_bits else number >= 0
        self.require("narrowing", user, f"its operands fit in {width} bits without a sign", goal)
        return number

    def arithmetic(self, op: ir.Op) -> Term | None:
        """The result of an op of fixed width; None if it is not one that indices are made of."""
        width = bits(op.result) if len(op.results) == 1 else None
        if width is None or (result := self._result(op, width)) is None:
            return None
        if op.name not in ("arith.extsi", *EXTREMES):
            self.modular.add(op.result)
        return result

    def _result(self, op: ir.Op, width: int) -> Term | None:
        name, inputs = op.name, [self.values[operand] for operand in op.operands]
        if any(value.is_boolean for value in inputs):
            return None
        if name in RING:
            return RING[name](*inputs)
        if name in EXTREMES:
            return EXTREMES[name](*self.operands(op))
        match name:
            case "arith.trunci":
                return inputs[0]
            case "arith.extsi":
                return self.operands(op)[0]
            case "arith.divui" | "arith.remui":
                a, b = (self._unsigned(operand, op) for operand in op.operands)
                self.require("index", op, "its divisor is positive", b > 0)
                return a // b if name == "arith.divui" else a % b
            case "arith.shrsi" if inputs[1].constant == width - 1:
                return choose(self.operands(op)[0] < 0, terms.term(-1), ZERO)
            case "arith.xori" if inputs[1].op == "ite" and inputs[1].args[1:] == _SIGNS:
                return choose(inputs[1].args[0], ZERO - inputs[0] - 1, inputs[0])
            case "kern.math" if ir.get(op, "fn") == "mulhi":
                x, factor = (self._unsigned(operand, op) for operand in op.operands)
                return self._high_half(op, x, factor, 2**width)
        return None

    def _high_half(self, op: ir.Op, x: Term, factor: Term, scale: int) -> Term:
        """z3 finds that a product by a reciprocal is a quotient only when asked that alone."""
        quotient = factor.args[0] if factor.op == "+" else factor
        if quotient.op != "div" or factor is not _reciprocal(quotient.args[1], scale):
            return x * factor // scale
        divisor = quotient.args[1]
        claim = "a product by the reciprocal is the quotient"
        self.require("index", op, claim, _is_small(x, divisor, scale))
        n, d = terms.variable("n"), terms.variable("d")
        exact = equal(n * _reciprocal(d, scale) // scale, n // d)
        self.obligations.append(Obligation("index", op, claim, _is_small(n, d, scale), exact))
        return x // divisor


_SIGNS = (terms.term(-1), ZERO)


def _reciprocal(divisor: Term, scale: int) -> Term:
    return terms.term(scale - 1) // divisor + 1


def _is_small(x: Term, divisor: Term, scale: int) -> Term:
    return (x >= 0) & (divisor > 0) & (x * divisor < scale)


class _Offsets(Machine):
    """Reads as indices the arithmetic of fixed width behind offsets and the limits of loops."""

    def __init__(self, kernel: ir.Op) -> None:
        super().__init__(kernel)
        accesses = ("kern.load", "kern.store", "kern.advance")
        stack = [op.operands[1] for op in ir.walk(kernel) if op.name in accesses]
        stack += [v for op in self.counters for v in list(op.operands)[:3]]
        self._sources: set[ir.Op] = set()
        while stack:
            op = ir.definition(value := stack.pop())
            if op is None or op in self._sources or not bits(value) or op.name == "kern.load":
                continue
            self._sources.add(op)
            # What is clamped in 64 bits is data, which may wrap.
            is_clamp = op.name == "arith.minsi" and bits(value) == 64
            stack += list(op.operands)[is_clamp:]

    def visit(self, op: ir.Op) -> list[Term]:
        if op in self._sources and (result := self.arithmetic(op)) is not None:
            return [result]
        return list(super().visit(op))


def of_input(kernel: ir.Op) -> list[Obligation]:
    """What a kernel owes as it stands: positive divisors, and no offset or cast that overflows."""
    reading = _Offsets(kernel)
    reading.run()
    return reading.obligations
