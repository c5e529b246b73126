"""Pass pipelines as text: `builtin.module(tile{choice=1},kern.func(cse))`, or a flag per pass."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from pipeline import ir
from pipeline.opt.diagnostics import Diagnostic, Failure
from pipeline.opt.source import MAX_NESTING
from pipeline.pass_manager.base import KernelPass, Pass, Upstream
from pipeline.pass_manager.text import options_of
from pipeline.passes.registry import PASSES
from pipeline.readable import spelt
from pipeline.targets.target import Target, describe

# The bindings cannot list MLIR's passes. Any other that they hold works too.
UPSTREAM = {
    "canonicalize": "Folds constants and simplifies ops.",
    "cse": "Merges equal ops, and erases unused ones.",
    "loop-invariant-code-motion": "Hoists pure ops out of loops.",
    "sccp": "Propagates constants through control flow.",
    "strip-debuginfo": "Drops source locations.",
    "symbol-dce": "Erases unused private functions.",
}
_NAME = re.compile(r"[\w.$-]+")
BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}


def name_of(step: Pass) -> str:
    """A pass's name, without the ops that it is nested in."""
    return step.name.rpartition("(")[2].rstrip(")")


def listing() -> str:
    lines = ["passes:"]
    for name, cls in PASSES.items():
        lines.append(f"  --{name:<28}{(cls.__doc__ or '').splitlines()[0]}")
        lines += [f"      {key}={spelt(value)}" for key, value in options_of(cls).items()]
    lines += ["", "some of MLIR's own passes:"]
    lines += [f"  --{name:<28}{summary}" for name, summary in UPSTREAM.items()]
    return "\n".join(lines)


@dataclass
class Reader:
    """Makes passes of `text`. Errors point into it, as the one line of the file `origin`."""

    origin: str
    text: str
    target: str  # for passes that have this option, where the text does not set it
    offset: int = 0

    def pipeline(self) -> list[Pass]:
        if not (self._take("builtin.module") or self._take("any")) or not self._take("("):
            raise self._error("expected a pipeline of the form 'builtin.module(a,b{key=value})'", 0)
        passes = list(self._list(()))
        if self.text[self.offset :].strip():
            raise self._error("expected the end of the pipeline", self.offset)
        return passes

    def flag(self, flag: str, offset: int, other_flags: Sequence[str]) -> Pass:
        """The pass for `--name` or `--name='key=value ...'`, which stands at `offset`."""
        name, _, options = flag.lstrip("-").partition("=")
        return self._pass(name, options, (), offset, other_flags)

    def _error(self, message: str, offset: int) -> Failure:
        return Failure(Diagnostic(message, self.origin, 1, offset + 1))

    def _take(self, token: str) -> bool:
        while self.text[self.offset : self.offset + 1].isspace():
            self.offset += 1
        found = self.text.startswith(token, self.offset)
        self.offset += len(token) * found
        return found

    def _list(self, anchors: tuple[str, ...]) -> Iterator[Pass]:
        if len(anchors) >= MAX_NESTING:
            raise self._error(f"nested more than {MAX_NESTING} levels deep", self.offset)
        if self._take(")"):
            return
        while True:
            self._take("")
            name = _NAME.match(self.text, self.offset)
            if not name:
                raise self._error("expected the name of a pass", self.offset)
            self.offset = name.end()
            if self._take("("):
                yield from self._list((*anchors, name[0]))
            else:
                yield self._pass(name[0], self._braced(), anchors, name.start())
            if self._take(")"):
                return
            if not self._take(","):
                raise self._error("expected ',' or ')'", self.offset)

    def _braced(self) -> str:
        if not self._take("{"):
            return ""
        start, depth = self.offset, 1
        for end in range(start, len(self.text)):
            depth += (self.text[end] == "{") - (self.text[end] == "}")
            if not depth:
                self.offset = end + 1
                return self.text[start:end]
        raise self._error("this '{' is never closed", start - 1)

    def _pass(
        self, name: str, options: str, anchors: Sequence[str], offset: int, near: Sequence[str] = ()
    ) -> Pass:
        try:
            if name in PASSES:
                return self._ours(PASSES[name], options, anchors)
            if _NAME.fullmatch(name) and (upstream := _upstream(name, options, anchors)):
                return upstream
        except ValueError as error:
            raise self._error(str(error), offset) from None
        close = get_close_matches(name, [*PASSES, *UPSTREAM, *near], 1)
        hint = f"did you mean '{close[0]}'? The" if close else "the"
        kind = "pass or flag" if near else "pass"
        known = f"{', '.join(PASSES)}, and MLIR's own"
        raise self._error(f"unknown {kind} '{name}'; {hint} passes are {known}", offset)

    def _ours(self, cls: type[Pass], options: str, anchors: Sequence[str]) -> Pass:
        if anchors and not (issubclass(cls, KernelPass) and list(anchors) == ["kern.func"]):
            raise ValueError(f"'{cls.name}' cannot be nested in '{anchors[-1]}'")
        values = options_of(cls)
        if "target" in values:
            values["target"] = describe(self.target)
        for key, _, value in (option.partition("=") for option in options.split()):
            if key not in values:
                known = f"its options are {', '.join(values)}" if values else "it has none"
                raise ValueError(f"'{cls.name}' has no option '{key}'; {known}")
            values[key] = _converted(key, value.strip("'\""), type(values[key]))
        return cls(**{key.replace("-", "_"): value for key, value in values.items()})


def _converted(key: str, text: str, kind: type) -> object:
    if kind is Target:
        return describe(text)
    if kind is bool and text not in BOOLEANS:
        raise ValueError(f"option '{key}' must be true or false, not '{text}'")
    if kind is int and not text.isdecimal():
        raise ValueError(f"option '{key}' must be an integer from 0, not '{text}'")
    return BOOLEANS[text] if kind is bool else kind(text)


def _upstream(name: str, options: str, anchors: Sequence[str]) -> Upstream | None:
    leaf = f"{name}{{{options}}}" if options else name
    text = "".join(f"{anchor}(" for anchor in anchors) + leaf + ")" * len(anchors)
    try:
        ir.PassManager.parse(f"builtin.module({text})")
    except ValueError as error:
        if "does not refer to a registered pass" in str(error):
            return None
        reason = str(error).strip().splitlines()[0].removeprefix("<Pass-Options-Parser>: ")
        raise ValueError(f"cannot add '{name}': {reason}") from None
    return Upstream(text)
