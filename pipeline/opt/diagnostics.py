"""Located messages: collecting them, printing them, and matching them to `expected-*` comments."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline import ir
from pipeline.errors import InvalidIRError
from pipeline.ir import mlir

PARSED = "-"  # the file name that MLIR gives to text that it parses from memory
_WIDEST_QUOTE = 400
_PASS_ERROR = re.compile(r"(?:(.*?):(\d+):(\d+): )?error: (.*)", re.DOTALL)
_EXPECTATION = re.compile(
    r"expected-(error|warning|remark|note)(-re)? *(?:@([+-]\d+|above|below|unknown))? *\{\{(.*)\}\}"
)


@dataclass(frozen=True)
class Diagnostic:
    message: str
    file: str = ""  # empty where the place is unknown
    line: int = 0
    column: int = 0
    severity: str = "error"

    def render(self, file: str = "", lines: Sequence[str] = ()) -> str:
        """The message, with the line that it is about if that is one of `lines` in `file`."""
        place = f"{self.file}:{self.line}:{self.column}" if self.line else self.file or file
        text = f"{place or 'pipeline-opt'}: {self.severity}: {self.message}"
        if self.file == file and 0 < self.line <= len(lines):
            quote = lines[self.line - 1]
            if quote.strip() and len(quote) <= _WIDEST_QUOTE:
                # MLIR counts columns in bytes.
                before = quote.encode()[: max(self.column - 1, 0)].decode(errors="ignore")
                text += f"\n{quote}\n" + re.sub(r"[^\t]", " ", before) + "^"
        return text


class Failure(Exception):
    """Ends the work on one input."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        self.diagnostics = diagnostics


def from_mlir(reported: Any, file: str) -> Iterator[Diagnostic]:
    """One of MLIR's diagnostics and its notes."""
    if reported.message.startswith("see current operation"):
        return
    # A diagnostic's location comes without its subclass, unlike the child of a named one.
    place = mlir.Location.name("", reported.location).child_loc
    while isinstance(place, mlir.NameLoc):
        place = place.child_loc
    severity = reported.severity.name.lower()
    if isinstance(place, mlir.FileLineColLoc):
        name = file if place.filename == PARSED else place.filename
        yield Diagnostic(reported.message, name, place.start_line, place.start_col, severity)
    else:
        yield Diagnostic(reported.message, severity=severity)
    for note in reported.notes:
        yield from from_mlir(note, file)


def from_error(error: InvalidIRError, file: str) -> list[Diagnostic]:
    """What the parser, a verifier or a pass objected to."""
    reports = getattr(error.__cause__, "error_diagnostics", ())
    if found := [one for reported in reports for one in from_mlir(reported, file)]:
        return found
    if match := _PASS_ERROR.fullmatch(str(error)):
        return [Diagnostic(match[4], match[1] or "", int(match[2] or 0), int(match[3] or 0))]
    return [Diagnostic(str(error))]


def at(op: ir.Op, message: str) -> Diagnostic:
    _, file, line = ir.source_of(op.location)
    return Diagnostic(message, file or "", line, getattr(op.location, "start_col", 0))


@dataclass(frozen=True)
class _Expectation:
    severity: str
    line: int  # 0 for a diagnostic with no place in the file
    pattern: re.Pattern[str]
    unmet: Diagnostic


def _expectations(file: str, lines: Sequence[str], numbers: range) -> Iterator[_Expectation]:
    comments = {n: match for n in numbers if (match := _EXPECTATION.search(lines[n - 1]))}
    for number, match in comments.items():
        severity, is_regex, where, text = match.groups()
        if where in ("above", "below"):
            line, step = number, 1 if where == "below" else -1
            while line in comments:
                line += step
        else:
            line = 0 if where == "unknown" else number + int(where or 0)
        # In the "-re" form, the parts in double braces are regular expressions.
        parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
        source = "".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts))
        place = file, number, match.start() + 1
        try:
            pattern = re.compile(source)
        except re.error as error:
            raise Failure(Diagnostic(f"invalid regular expression: {error.msg}", *place)) from None
        unmet = Diagnostic(f'expected {severity} "{text}" was not produced', *place)
        yield _Expectation(severity, line, pattern, unmet)


def mismatches(
    produced: Sequence[Diagnostic], file: str, lines: Sequence[str], numbers: range
) -> list[Diagnostic]:
    """Each diagnostic that no comment on the lines `numbers` expects, and each unmet comment."""
    expected, met, wrong = list(_expectations(file, lines, numbers)), set(), []
    for one in produced:
        key = one.severity, one.line if one.file == file else 0
        here = (e for e in expected if (e.severity, e.line) == key)
        fits = {e for e in here if e.pattern.search(one.message)}
        met |= fits
        if not fits:
            message = f"unexpected {one.severity}: {one.message}"
            wrong.append(Diagnostic(message, one.file, one.line, one.column))
    return wrong + [e.unmet for e in expected if e not in met]
