"""Compares a tiled kernel with what a pass made of it, op by op.

The ops were numbered before the pass. One that has a number stands for its original; one that has
none is new, and must be pure. The two kernels agree if each access runs as often and in the same
order, each load reads only what was read before, and stores and assertions are as they were.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from pipeline import ir
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects import kern
from pipeline.dialects.lanes import CROSS_LANE, DeadLanes
from pipeline.dialects.symbols import LANE, PROGRAM
from pipeline.proofs import terms
from pipeline.proofs.ledger import Ledger, UnmodelledError
from pipeline.proofs.machine import Machine
from pipeline.proofs.reading import EFFECTS, ORIGIN, Reading, bits, opaque, signature
from pipeline.proofs.terms import FALSE, TRUE, ZERO, Term, choose, equal, every, implies

# These mean the same at every width, for operands that fit.
_ANY_WIDTH = (
    *("arith.cmpi", "arith.sitofp", "scf.for", "kern.lane", "kern.program_id"),
    *("kern.load", "kern.store", "kern.advance", "kern.pick"),
)


def check(before: ir.Op, after: ir.Op, ledger: Ledger) -> None:
    original = Reading(before)
    original.run()
    comparison = _Comparison(after, original, ledger)
    comparison.run()
    ledger.settle(comparison.obligations)


def _origin(value: ir.Value) -> int | None:
    op = ir.definition(value)
    return None if op is None else ir.get(op, ORIGIN)


def _is_bounded(kernel: ir.Op) -> bool:
    """Whether every index has limits. If not, only the dialect says that it fits in 64 bits."""
    pairs = zip(ir.body(kernel).arguments, kern.facts_of(kernel))
    if any(ir.type_of(v) == "index" and None in (f.min, f.max) for v, f in pairs):
        return False
    known = ("arith.constant", "kern.index", "kern.clamp", "kern.lane", "kern.program_id")
    others = (v for op in ir.walk(kernel) if op.name not in known for v in op.results)
    return not any(ir.type_of(value) == "index" for value in others)


class _Comparison(Machine):
    def __init__(self, kernel: ir.Op, old: Reading, ledger: Ledger) -> None:
        super().__init__(kernel)
        self.old, self.ledger = old, ledger
        self.originals = {ir.get(op, ORIGIN): op for op in ir.walk(old.kernel)}
        self.numbers |= old.numbers
        self.checks_64_bits = _is_bounded(old.kernel)
        self.varies = Uniformity(kernel)  # a hint
        self.dropped: dict[Term, None] = {}  # conditions that loads have lost
        self.copies: dict[int, list[ir.Op]] = defaultdict(list)
        for op in ir.walk(kernel):
            self.copies[ir.get(op, ORIGIN)].append(op)
        self._unknowns = 0
        self._ranges: dict[ir.Op, Term] = {}  # the iterations of each piece of a loop
        self._trust: dict[tuple[ir.Block, ir.Op], list[Term]] = {}  # see `_carry`

    def run(self) -> None:
        kernel, old = self.kernel, self.old
        if signature(kernel) != signature(old.kernel):
            raise UnmodelledError(kernel, "a change to the kernel's attributes")
        # The launch passes an argument at its new width, which is therefore no premise.
        self.premise = self.launch = old.launch
        for new, was in zip(ir.body(kernel).arguments, ir.body(old.kernel).arguments, strict=True):
            if new.type != was.type:
                what = f"the argument {old.values[was].label}"
                self.require_fit(kernel, what, old.values[was], new)
        super().run()
        self._check_order(ir.body(kernel), -1)
        for number, op in self.originals.items():
            if op.name in EFFECTS:
                self._check_count(op, self.copies[number])

    def _check_count(self, original: ir.Op, copies: list[ir.Op]) -> None:
        def runs(premise: Term) -> Term:
            always = terms.conjuncts(self.launch)
            return every(c for c in terms.conjuncts(premise) if c not in always)

        times = terms.count(runs(self.premises[copy]) for copy in copies)
        goal = equal(times, terms.count([runs(self.old.premises[original])]))
        self.require("coverage", original, "it runs exactly once wherever it ran", goal)

    def _check_order(self, block: ir.Block, last: int) -> int:
        """Accesses must keep rising numbers, and none may come between the pieces of a loop."""
        previous = None
        for op in ir.ops(block):
            number = ir.get(op, ORIGIN)
            if op.name in (*EFFECTS, "scf.for"):
                earlier = self._earlier_pieces(op) if op.name == "scf.for" else []
                if earlier[-1] != previous if earlier else number <= last:
                    raise UnmodelledError(op, "a change in the order of accesses")
                last = max(last, number)
            if op.name in EFFECTS or len(op.regions):
                start, previous = number if op.name == "scf.for" else last, op
                ends = [self._check_order(b, start) for b in ir.blocks(op)]
                last = max([last, *ends])
        return last

    def _unknown(self, like: ir.Value) -> Term:
        self._unknowns += 1
        lanes = [terms.variable(LANE(axis)) for axis in range(len(self.tile))]
        return opaque(f"unknown {self._unknowns}", lanes, like)

    def visit(self, op: ir.Op) -> Sequence[Term]:
        original = self.originals.get(ir.get(op, ORIGIN))
        if original is None:
            return self._new(op)
        self._check_same_op(op, original)
        operands, were = self._operands_like(op, original), self.old.operands(original)
        self.modular.update(v for v, w in zip(op.results, original.results) if v.type != w.type)
        match op.name:
            case "scf.for":
                return self._loop_like(op, original, operands, were)
            case "scf.if":
                return self.branch(op, operands[0])
            case "kern.load":
                self._check_load(op, operands, were)
            case "kern.store":
                self._check_store(op, operands, were)
            case "kern.assert":
                fails, failed = (mask & ~holds for holds, mask in (operands, were))
                self.require("mask", op, "it fails exactly where it did", equal(fails, failed))
            case name if name in CROSS_LANE and operands != were:
                return self._across_lanes(op, original, operands, were)
        if operands == were:
            return [self.old.values[result] for result in original.results]
        return self.meaning(original, operands)

    def _new(self, op: ir.Op) -> Sequence[Term]:
        if op.name in (*EFFECTS, "scf.for", *CROSS_LANE):
            raise UnmodelledError(op, "a new op of this kind")
        if op.name == "scf.if" and self.lanes_of(self.operands(op)):
            raise UnmodelledError(op, "a branch that differs between lanes")
        result = self.arithmetic(op)
        return super().visit(op) if result is None else [result]

    def _check_same_op(self, op: ir.Op, original: ir.Op) -> None:
        new, old = ([*one.operands, *one.results] for one in (op, original))
        if signature(op) != signature(original) or len(new) != len(old):
            raise UnmodelledError(op, "a change to this op's attributes")
        for value, was in zip(new, old):
            is_widened = ir.type_of(was) == "index" and bits(value) == 64
            is_resized = op.name in _ANY_WIDTH and bits(value)
            if value.type != was.type and not (is_widened or is_resized):
                raise UnmodelledError(op, "a change to this op's types")

    def _operands_like(self, op: ir.Op, original: ir.Op) -> list[Term]:
        """The operands' terms. Each one replaced by an equal one keeps its original's."""
        operands = self.operands(op)
        for at, (value, was) in enumerate(zip(op.operands, original.operands)):
            new, old = operands[at], self.old.values[was]
            if new is old or (_origin(value) == _origin(was) and _origin(was) is not None):
                continue
            is_index = ir.type_of(was) == "index"
            if self.ledger.holds("index" if is_index else "mask", self.premise, equal(new, old)):
                operands[at] = old
        return operands

    def _check_load(self, op: ir.Op, new: list[Term], old: list[Term]) -> None:
        address, was, mask, live = new[0] + new[1], old[0] + old[1], new[2], old[2]
        same = implies(live, equal(address, was))
        self.require("index", op, "its address is the same in each live lane", same)
        if mask is live:
            return
        self.require("mask", op, "each live lane still loads", implies(live, mask))
        self.dropped |= {c: None for c in terms.conjuncts(live) if c not in terms.conjuncts(mask)}
        first = {LANE(a): ZERO for a in range(len(self.tile)) if a not in self.varies[op.result]}
        was_read = terms.substitute(live, first) & equal(terms.substitute(was, first), address)
        claim = "it reads only addresses that live lanes read"
        self.require("mask", op, claim, implies(mask, live | was_read))

    def _check_store(self, op: ir.Op, new: list[Term], old: list[Term]) -> None:
        self.require("mask", op, "its mask is the same in every lane", equal(new[2], old[2]))
        same = implies(old[2], equal(new[0] + new[1], old[0] + old[1]))
        self.require("index", op, "its address is the same in each live lane", same)
        same = implies(old[2], equal(new[3], old[3]))
        self.require("mask", op, "its value is the same in each live lane", same)

    def _across_lanes(
        self, op: ir.Op, original: ir.Op, new: list[Term], old: list[Term]
    ) -> list[Term]:
        """A result is as it was, unless the inputs differ in some lane, the `suspect`."""
        own, suspect = self.named_lanes(op), {}
        is_prefix = CROSS_LANE[op.name].dead_lanes is DeadLanes.ANYTHING
        others = list(dict.fromkeys(chain(*self.result_lanes(op, new, old))))
        for lane in own:
            self._unknowns += 1
            last = terms.variable(lane) if is_prefix else self.sizes[lane] - 1
            any_lane = terms.function(f"unknown {self._unknowns}", others)
            suspect[lane] = terms.maximum(terms.minimum(any_lane, last), ZERO)
        same = every(map(equal, new, old))
        same = TRUE if self.ledger.holds("mask", self.premise, same) else same
        same = terms.substitute(same, suspect)
        return [choose(same, self.old.values[v], self._unknown(v)) for v in original.results]

    # Loops

    def _pieces(self, loop: ir.Op) -> list[ir.Op]:
        return [op for op in self.copies[ir.get(loop, ORIGIN)] if op.block == loop.block]

    def _earlier_pieces(self, loop: ir.Op) -> list[ir.Op]:
        pieces = self._pieces(loop)
        return pieces[: pieces.index(loop)]

    def _loop_like(
        self, op: ir.Op, original: ir.Op, new: list[Term], old: list[Term]
    ) -> list[Term]:
        """One of the pieces that a loop has become, which share its counter's variable."""
        inside, counter = self.iterations(op, new), terms.variable(self.counters[op])
        outer, self.premise = self.premise, self.premise & inside
        if bits(op.operands[0]) != bits(original.operands[0]):
            self.require_fit(op, "its next counter", counter + new[2], op.operands[0])
        self.premise = outer
        self._ranges[op] = inside
        if not (earlier := self._earlier_pieces(op)):
            self._trust[op.block, original] = [
                TRUE if a is b or self.ledger.holds("mask", outer, equal(a, b)) else equal(a, b)
                for a, b in zip(new[3:], old[3:])
            ]
        elif list(op.operands)[3:] != list(earlier[-1].results):
            raise UnmodelledError(op, "a loop that does not go on from its earlier piece")
        for piece in earlier:
            then = terms.variable("earlier")
            before = terms.substitute(self._ranges[piece], {self.counters[op]: then})
            goal = implies(before & inside, then < counter)
            self.require("coverage", op, "its pieces run in order", goal)
        trust = self._trust[op.block, original] = self._carry(op, original, inside)
        if op != self._pieces(op)[-1]:
            return [self._unknown(result) for result in op.results]
        self._check_iterations(op, original, old)
        pairs = zip(trust, original.results)
        return [choose(same, self.old.values[v], self._unknown(v)) for same, v in pairs]

    def _check_iterations(self, op: ir.Op, original: ir.Op, old: list[Term]) -> None:
        times = terms.count(self._ranges[piece] for piece in self._pieces(op))
        goal = equal(times, terms.count([self.old.iterations(original, old)]))
        self.require("coverage", op, "each iteration runs exactly once", goal)

    def _carry(self, op: ir.Op, original: ir.Op, inside: Term) -> list[Term]:
        """For each carried value, a condition on lanes under which it always is as it was.

        Each is assumed, then proved of the next iteration, or else weakened.
        """
        trust, start = list(self._trust[op.block, original]), len(self.obligations)
        were = [self.old.values[v] for v in list(ir.body(original).arguments)[1:]]
        yields = self.old.operands(ir.ops(ir.body(original))[-1])
        carried = list(ir.body(op).arguments)[1:]
        self.modular.update(v for v, w in zip(carried, original.results) if v.type != w.type)
        while True:
            del self.obligations[start:]
            for value, same, was in zip(carried, trust, were):
                self.values[value] = choose(same, was, self._unknown(value))
            kept = map(implies, trust, map(equal, self.block(ir.body(op), inside), yields))
            premise = self.premise & inside
            weaker = [
                same if self.ledger.holds("mask", premise, goal) else self._weaken(same, was)
                for same, goal, was in zip(trust, kept, were)
            ]
            if weaker == trust:
                return trust
            trust = weaker

    def _weaken(self, trust: Term, carried: Term) -> Term:
        """Leaves out the lanes in which loads now give data, and at last all."""
        fixed = self.premise.variables - set(self.sizes) | carried.variables
        fixed |= {name for name in self.sizes if name in PROGRAM}
        weaker = trust & every(c for c in self.dropped if not c.is_opaque and c.variables <= fixed)
        return FALSE if weaker is trust else weaker
