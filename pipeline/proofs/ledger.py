"""Obligations, and the record of which were proved."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline import ir
from pipeline.proofs.solver import DEFAULT_LIMIT, Solver
from pipeline.proofs.terms import TRUE, Term


@dataclass(frozen=True)
class Obligation:
    """`goal` must hold wherever `premise` does. `claim` says so in words, of `op`."""

    kind: str  # "mask", "index", "narrowing", "divisibility" or "coverage"
    op: ir.Op
    claim: str
    premise: Term
    goal: Term


@dataclass(frozen=True)
class Finding:
    """An obligation that was not proved."""

    stage: str
    kind: str
    message: str
    location: ir.Location
    counterexample: dict[str, int] | None = None


class UnmodelledError(Exception):
    """The checker gives no meaning to something at `op`, so it proves nothing of the kernel."""

    def __init__(self, op: ir.Op, reason: str) -> None:
        super().__init__(reason)
        self._name, self._location = op.name, op.location  # the op may not outlive the check

    def finding(self, stage: str) -> Finding:
        message = f"'{self._name}' op in {stage}: cannot prove anything of {self}"
        return Finding(stage, "unmodelled", message, self._location)


class Ledger:
    """`proved` counts, by kind, the obligations that were not true on their face."""

    def __init__(self, limit: int = DEFAULT_LIMIT) -> None:
        self.solver = Solver(limit)
        self.stage = "the input"
        self.proved: Counter[str] = Counter()
        self.findings: list[Finding] = []
        self._seen: set[tuple[Term, Term]] = set()

    def holds(self, kind: str, premise: Term, goal: Term) -> bool:
        """Tries a step that a proof may do without."""
        is_proved = self.solver.decide(premise, goal).is_proved
        if is_proved and goal is not TRUE and (premise, goal) not in self._seen:
            self._seen.add((premise, goal))
            self.proved[kind] += 1
        return is_proved

    def settle(self, obligations: Iterable[Obligation]) -> None:
        for one in obligations:
            if self.holds(one.kind, one.premise, one.goal):
                continue
            example = self.solver.decide(one.premise, one.goal).counterexample
            if example is None:
                reason = "z3 reached its limit"
            else:
                example = {name: n for name, n in example.items() if name.isidentifier()}
                values = ", ".join(f"{name} = {n}" for name, n in example.items())
                # Little is known of data, so real data may never take such values.
                reason = "it may fail" if one.goal.is_opaque else "it fails"
                reason += f" for {values}" if values else ""
            message = f"'{one.op.name}' op in {self.stage}: cannot prove that {one.claim}: {reason}"
            finding = Finding(self.stage, one.kind, message, one.op.location, example)
            if finding not in self.findings:
                self.findings.append(finding)
