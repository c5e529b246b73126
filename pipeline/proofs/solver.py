"""Asks z3 whether a formula always holds. This is the one module that imports it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UnsupportedError
from pipeline.proofs import quotients, terms
from pipeline.proofs.terms import TRUE, Term

# In z3's own steps, which unlike seconds do not depend on the machine or its load.
DEFAULT_LIMIT = 2_000_000

# No one procedure decides products of unknowns. Each gets this share of the limit, in turn.
_STRATEGIES = (
    ("(check-sat)", 0.02),
    ("(check-sat-using (then (with simplify :som true) solve-eqs smt))", 0.1),
    ("(check-sat-using (then (with simplify :som true) (with smt :arith.solver 2)))", 0.1),
    ("(check-sat-using qfnra-nlsat)", 0.2),
    ("(check-sat-using (then simplify (with smt :random_seed 1)))", 0.58),
)
_VALUE = re.compile(r"\(\|?([^\s()|]+)\|? (\(- )?(\d+)")


@dataclass(frozen=True)
class Verdict:
    """Neither proved nor with a counterexample, if z3 reached its limit."""

    is_proved: bool
    counterexample: dict[str, int] | None = None


def import_z3() -> Any:
    try:
        import z3
    except ImportError:
        message = "proofs need z3: pip install z3-solver, or this package's 'verify' extra"
        raise UnsupportedError(message) from None
    return z3


class Solver:
    def __init__(self, limit: int = DEFAULT_LIMIT) -> None:
        self._z3 = import_z3()
        self._context, self._limit = self._z3.Context(), limit
        self._verdicts: dict[tuple[Term, Term], Verdict] = {}

    def decide(self, premise: Term, goal: Term) -> Verdict:
        """Whether `goal` holds for all values of the variables that meet `premise`."""
        if goal is TRUE:
            return Verdict(True)
        if (premise, goal) not in self._verdicts:
            # Most claims hold for any data, and long chains of gathers would only distract z3.
            is_easy = goal.is_opaque and self._search([premise, _any_data(~goal)], 2).is_proved
            verdict = Verdict(True) if is_easy else self._search([premise, ~goal], len(_STRATEGIES))
            self._verdicts[premise, goal] = verdict
        return self._verdicts[premise, goal]

    def _run(self, commands: str) -> str:
        return self._z3.Z3_eval_smtlib2_string(self._context.ref(), commands).strip()

    def _search(self, formulas: Sequence[Term], tries: int) -> Verdict:
        names = sorted(frozenset().union(*(formula.variables for formula in formulas)))
        self._run(f"(push)\n{_script(formulas)}")
        try:
            for command, share in _STRATEGIES[:tries]:
                answer = self._check(command, min(max(int(self._limit * share), 1), 2**32 - 1))
                if answer == "unsat":
                    return Verdict(True)
                if answer == "sat":
                    return Verdict(False, self._model(names))
            return Verdict(False)
        finally:
            self._run("(pop)")

    def _check(self, command: str, limit: int) -> str:
        try:
            return self._run(f"(set-option :rlimit {limit}){command}")
        except self._z3.Z3Exception:  # how a tactic gives up
            return "unknown"
        finally:
            self._run("(set-option :rlimit 0)")

    def _model(self, names: Sequence[str]) -> dict[str, int]:
        text = self._run(f"(get-value ({' '.join(f'|{n}|' for n in names)}))") if names else ""
        return {name: -int(n) if minus else int(n) for name, minus, n in _VALUE.findall(text)}


def _is_datum(term: Term) -> bool:
    return term.op == "function" or (term.op == "ite" and term.args[2].op == "function")


def _any_data(formula: Term) -> Term:
    """With a new variable for each datum, so that it can hold wherever `formula` can."""
    new: dict[Term, Term] = {}
    for old in terms.walk([formula], _is_datum):
        if _is_datum(old):
            new[old] = terms.variable(f"@datum{len(new)}")
        else:
            new[old] = terms.rebuilt(old, (new[arg] for arg in old.args))
    return new[formula]


def _script(formulas: Sequence[Term]) -> str:
    """SMT-LIB that asserts `formulas`."""
    formulas, lines = quotients.defined(formulas), []
    names: dict[Term, str] = {}
    functions: dict[tuple[object, int], str] = {}
    for found in terms.walk(formulas):
        name, args = f"t!{len(names)}", [names[arg] for arg in found.args]
        op = "ite" if found.op == "if" else found.op
        if found.constant is not None:
            name = str(found.constant) if found.constant >= 0 else f"(- {-found.constant})"
        elif op == "variable":
            name = f"|{found.label}|"
            lines.append(f"(declare-const {name} Int)")
        else:
            if op == "function":
                key = found.label, len(args)
                if key not in functions:
                    functions[key] = f"f!{len(functions)}"
                    lines.append(f"(declare-fun {functions[key]} ({' Int' * len(args)}) Int)")
                op = functions[key]
            sort = "Bool" if found.is_boolean else "Int"
            body = f"({op} {' '.join(args)})" if args else op
            lines.append(f"(define-fun {name} () {sort} {body})")
        names[found] = name
    return "\n".join([*lines, *(f"(assert {names[formula]})" for formula in formulas)])
