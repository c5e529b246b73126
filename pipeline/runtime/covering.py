"""A few variants of a kernel that serve every size and alignment that a plan permits.

A host that cannot compile takes, for each launch, the first variant whose facts hold.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, NoReturn

from pipeline import symbolic
from pipeline.dialects.host import declared_bounds
from pipeline.dialects.kern import SIZE_MULTIPLE, Facts
from pipeline.errors import PipelineError
from pipeline.runtime.kernel import Kernel, Variant, assemble
from pipeline.runtime.plan import Plan
from pipeline.symbolic import Bounds, Expr

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Case:
    facts: tuple[Facts, ...]  # of each of the launch's arguments
    variant: Variant

    def admits(self, arguments: Sequence[Any]) -> bool:
        """Whether it is valid for a launch on these addresses and scalars."""
        return all(_holds(*pair) for pair in zip(self.facts, arguments, strict=True))


class Covered(Kernel):
    """A kernel that has these variants, and cannot compile others."""

    def __init__(
        self,
        name: str,
        flops: int,
        bytes_moved: int,
        target: str,
        types: tuple[str, ...],
        written: tuple[int, ...],
        cases: list[Case],
    ) -> None:
        super().__init__(name, flops, bytes_moved, target, types, cases[0].facts, self._refuse)
        self.written, self.cases = written, cases
        self.variants = {case.facts: case.variant for case in cases}

    def variant_for(self, arguments: Sequence[Any]) -> Variant:
        found = next((case.variant for case in self.cases if case.admits(arguments)), None)
        return found or self._refuse(self.facts_for(arguments))

    def _refuse(self, facts: tuple[Facts, ...]) -> NoReturn:
        raise ValueError(f"a size is outside the range that {self.name} was saved for: {facts}")


def cover(plan: Plan, kernels: Iterable[Kernel], target: str) -> dict[str, list[Case]]:
    """The cases of each kernel, by its name, with their binaries for `target`.

    Those for the example inputs come first. The last assumes nothing but the declared ranges.
    """
    bounds, cases = declared_bounds(plan.symbols), {}

    def variants() -> Iterator[Variant]:
        for kernel in kernels:
            if isinstance(kernel, Covered):
                cases[kernel.name] = kernel.cases
            else:
                every = _covering_facts(kernel, plan, bounds)
                cases[kernel.name] = [Case(facts, _variant(kernel, facts)) for facts in every]
                for case in cases[kernel.name]:
                    _forget_folders(case.variant)
            yield from (case.variant for case in cases[kernel.name])

    assemble(variants(), target)
    return cases


def _forget_folders(variant: Variant) -> None:
    """Binaries that may be given away name the author's files, but not where those lie."""
    ttir = re.sub(r'"[^"\n]*/([^"/\n]*":\d+:\d+)', r'"\1', variant.ttir)
    if ttir != variant.ttir:
        variant.ttir, variant.binaries = ttir, {}


def _variant(kernel: Kernel, facts: tuple[Facts, ...]) -> Variant:
    """A user's kernel keeps, at other sizes, the config that timing chose."""
    winners = {tuned: variant for (tuned, _), variant in kernel.tuned.items()}
    if facts in winners:
        return winners[facts]
    if config := max((variant.config for variant in winners.values()), default=0):
        with suppress(PipelineError):
            return kernel.alternatives[config - 1](facts)
    return kernel.variant(facts)


def _covering_facts(kernel: Kernel, plan: Plan, bounds: Bounds) -> list[tuple[Facts, ...]]:
    launches = [s for s in plan.named("host.launch") if s.attributes["kernel"] == kernel.name]
    if not launches:
        return [kernel.example_facts]
    offsets = {view.results[0]: plan.byte_offset(view) for view in plan.named("host.view")}
    rows = [
        [offsets.get(buffer, symbolic.expr(0)) for buffer in launch.operands]
        + list(symbolic.parse_list(launch.attributes["scalars"]))
        for launch in launches
    ]
    generic = tuple(
        _declared(values, bounds) if type == "index" else Facts()
        for type, values in zip(kernel.types, zip(*rows), strict=True)
    )
    examples, alike, aligned = [], [], []
    for row in rows:
        pairs = list(zip(kernel.types, row))
        example = kernel.facts_for([bounds.hint(x) if _has_facts(t) else 0 for t, x in pairs])
        examples.append(example)
        alike.append(tuple(map(_alike, example, generic)))
        aligned.append(
            tuple(
                Facts.of_address(bounds.multiple(x)) if type[0] == "!" else _narrow(declared)
                for (type, x), declared in zip(pairs, generic)
            )
        )
    special = dict.fromkeys([*examples, *alike, *aligned])
    return [*(facts for facts in special if facts != generic), generic]


def _has_facts(type: str) -> bool:
    return type == "index" or type[0] == "!"


def _declared(values: Sequence[Expr], bounds: Bounds) -> Facts:
    lows, highs = zip(*map(bounds.interval, values))
    low, high = (end if abs(end) < 2**63 else None for end in (min(lows), max(highs)))
    return Facts(gcd(SIZE_MULTIPLE, *map(bounds.multiple, values)), low, high)


def _narrow(declared: Facts) -> Facts:
    """The part of a range that fits 32 bits."""
    if declared.min is None or declared.min >= _INT32_MAX:
        return declared
    return replace(
        declared, max=_INT32_MAX if declared.max is None else min(declared.max, _INT32_MAX)
    )


def _alike(example: Facts, declared: Facts) -> Facts:
    """The example's alignment or divisor, over the declared range."""
    wide, multiple = _narrow(declared), max(example.multiple, declared.multiple)
    if wide.min is not None and wide.max is not None and wide.max - wide.max % multiple < wide.min:
        return wide
    return replace(wide, multiple=multiple)


def _holds(facts: Facts, value: Any) -> bool:
    return (
        (facts.multiple == 1 or value % facts.multiple == 0)
        and (facts.min is None or value >= facts.min)
        and (facts.max is None or value <= facts.max)
    )
