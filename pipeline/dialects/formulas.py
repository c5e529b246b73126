"""A kind of scan that is spelt out, as a user's `associative_scan` needs.

    (f32, f32) -> (t0, t2): t0 f32 = mul a0 b0; t1 f32 = mul a1 b0; t2 f32 = add t1 b1

That has the types of a state, the values of the combined state, and the steps to them. The earlier
state is `a0, a1, ...` and the later one `b0, b1, ...`. A step is pointwise, or a `constant`.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from pipeline.dialects.base import ELEMENT_BYTES, is_float, require

_FORM = re.compile(r"\(([\w, ]+)\) -> \(([\w, ]+)\):(.*)")
_STEP = re.compile(r" (t\d+) (\w+) = (\w+) (.+)")


class Step(NamedTuple):
    name: str
    dtype: str
    fn: str
    args: tuple[str, ...]

    @property
    def number(self) -> float:
        """Of a constant."""
        return float(self.args[0]) if is_float(self.dtype) else int(self.args[0])


class Formula(NamedTuple):
    dtypes: tuple[str, ...]
    results: tuple[str, ...]
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        steps = ";".join(f" {s.name} {s.dtype} = {s.fn} {' '.join(s.args)}" for s in self.steps)
        return f"({', '.join(self.dtypes)}) -> ({', '.join(self.results)}):{steps}"

    @property
    def inputs(self) -> list[str]:
        return [f"{side}{number}" for side in "ab" for number in range(len(self.dtypes))]

    @property
    def types(self) -> dict[str, str]:
        """Of each value, by its name."""
        return dict(zip(self.inputs, self.dtypes * 2)) | {s.name: s.dtype for s in self.steps}

    def check(self, arities: dict[str, int]) -> None:
        known, types = set(self.inputs), self.types
        require(set(types.values()) <= set(ELEMENT_BYTES), "has a formula with an unknown type")
        for step in self.steps:
            if step.fn == "constant":
                step.number  # noqa: B018 (raises if it is none)
            else:
                is_valid = arities.get(step.fn) == len(step.args) and known.issuperset(step.args)
                require(is_valid, f"has a formula whose step '{step.name}' is not valid")
            known.add(step.name)
        is_closed = tuple(map(types.get, self.results)) == self.dtypes
        require(is_closed, "expects a formula that gives a state of the types that it takes")


@lru_cache(maxsize=256)
def parse(kind: str) -> Formula | None:
    """None if `kind` is no formula."""
    if not (whole := _FORM.fullmatch(kind)):
        return None
    found = [_STEP.fullmatch(text) for text in whole[3].split(";") if text]
    steps = tuple(Step(m[1], m[2], m[3], tuple(m[4].split())) for m in found if m)
    dtypes, results = (tuple(whole[group].split(", ")) for group in (1, 2))
    return Formula(dtypes, results, steps) if len(steps) == len(found) else None
