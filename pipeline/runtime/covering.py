"""A few variants of a kernel that serve every size and alignment that a plan permits.

A host that cannot compile takes, for each launch, the first variant whose facts hold.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import gcd
from typing import Any, TypeAlias

from pipeline import symbolic
from pipeline.dialects.host import declared_bounds
from pipeline.dialects.kern import SIZE_MULTIPLE, Facts
from pipeline.errors import PipelineError
from pipeline.runtime.kernel import Kernel, Variant, assemble
from pipeline.runtime.plan import Plan
from pipeline.symbolic import Bounds, Expr

_INT32_MAX = 2**31 - 1

# Variants in the order of preference, each under its facts about the launch's arguments.
Cases: TypeAlias = dict[tuple[Facts, ...], Variant]


class Covered(Kernel):
    """A kernel whose `variants` are all its cases, and whose `lower` only refuses."""

    def variant_for(self, arguments: Sequence[Any]) -> Variant:
        for facts, variant in self.variants.items():
            if all(_holds(*pair) for pair in zip(facts, arguments, strict=True)):
                return variant
        return self.lower(self.facts_for(arguments))


def cover(plan: Plan, kernels: Iterable[Kernel], target: str) -> dict[str, Cases]:
    """The cases of each kernel, by its name, with their binaries for `target`.

    Those for the example inputs come first. The last assumes nothing but the declared ranges.
    """
    bounds, cases = declared_bounds(plan.symbols), {}

    def variants() -> Iterator[Variant]:
        for kernel in kernels:
            if isinstance(kernel, Covered):
                cases[kernel.name] = kernel.variants
            else:
                every = _covering_facts(kernel, plan, bounds)
                cases[kernel.name] = {facts: _variant(kernel, facts) for facts in every}
                for variant in cases[kernel.name].values():
                    _forget_folders(variant)
            yield from cases[kernel.name].values()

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
        addresses = (Facts.of_address(bounds.multiple(x)) for t, x in pairs if t[0] == "!")
        scalars = (_narrow(known) for t, known in zip(kernel.types, generic) if t[0] != "!")
        aligned.append((*addresses, *scalars))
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
    most = _INT32_MAX if declared.max is None else min(declared.max, _INT32_MAX)
    return replace(declared, max=most)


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
