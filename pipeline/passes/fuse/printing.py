"""Fusion's decisions as text, for `fuse{print=...}`. Values go by MLIR's numbers, not by name."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from pipeline import ir, symbolic
from pipeline.passes.fuse.dag import Dag
from pipeline.passes.fuse.groups import Pair
from pipeline.passes.fuse.nest import Nest
from pipeline.passes.fuse.program import Def, Place, Program
from pipeline.passes.fuse.steps import Indirect, Step


class Printer:
    def __init__(self, program: Program) -> None:
        self._name = ir.names(program.function)
        self._defs = {value: self._name(result) for result, value in program.defs.items()}

    def anchors(self) -> Iterator[str]:
        for value in self._defs:
            if not value.users or not (value.operands or value.anchor):
                continue
            what = value.attributes.get("fn", value.kind)
            fate = f"is an anchor: {value.anchor.value}" if value.anchor else "is recomputed"
            yield f"{self._defs[value]} ({what}) {fate}"

    def nests(self, dag: Dag, apart: dict[Pair, str]) -> Iterator[str]:
        numbers = dict(zip((v.item for v in dag.schedule() if isinstance(v.item, Nest)), count()))
        for nest, number in numbers.items():
            yield from self._nest(nest, number)
        pairs = {tuple(sorted(numbers[v.current().item] for v in p)): apart[p] for p in apart}
        for (a, b), reason in pairs.items():
            yield from [f"nests {a} and {b} stay apart: {reason}"] * (a != b)

    def _nest(self, nest: Nest, number: int) -> Iterator[str]:
        steps = {step: f"t{at}" for at, step in enumerate(nest.steps())}
        indices = [step.op.name for step in steps if isinstance(step.op, Indirect)]
        local = {name: f"x{at}" for at, name in enumerate(nest.axes)}
        local |= {name: f"y{at}" for at, name in enumerate(indices)}
        values = {name: symbolic.symbol(short) for name, short in local.items()}

        def text(value: Any) -> str:
            match value:
                case Step():
                    return steps[value]
                case Def():  # one that the input lacks holds the parts of a split reduction
                    return self._defs.setdefault(value, f"%parts{len(self._defs)}")
                case Place():
                    return self._name(value.root)
                case symbolic.Expr():
                    return f"[{value.substitute(values)}]"
                case tuple():
                    return f"[{symbolic.join(entry.substitute(values) for entry in value)}]"
                case frozenset():
                    return f"{{{', '.join(sorted(map(text, value)))}}}"
            return local.get(value, repr(value) if " " in str(value) else str(value))

        axes = ", ".join(f"{local[axis]} < {nest.symbols.sizes[axis]}" for axis in nest.axes)
        split = f", in parts along {text(nest.split)}" if nest.split else ""
        yield f"nest {number} over {axes or 'one point'}{split}"
        for step, name in steps.items():
            fields = (value for key, value in vars(step.op).items() if key != "copy" or value)
            words = [type(step.op).__name__.lower(), *map(text, fields)]
            words += [*map(text, step.args), *(["if", text(step.mask)] if step.mask else [])]
            yield f"  {name} = {' '.join(words)}" + f" : {step.dtype}" * bool(step.dtype)
