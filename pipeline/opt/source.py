"""The input: reading, splitting and parsing it."""

import codecs
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from pipeline import ir
from pipeline.ir import mlir
from pipeline.opt.diagnostics import PARSED, Diagnostic, Failure

SPLIT_MARKER = "// -----"
MAX_BYTES = 16 << 20
MAX_NESTING = 200  # MLIR's parser and printer recurse into each bracket

# Strings, comments, arrows and comparisons are matched so that their brackets do not count.
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//.*|->|>=|<=|(?P<open>[(\[{<])|(?P<close>[)\]}>])')
_BYTECODE_MAGIC = b"ML\xefR"
_REPRODUCER = re.compile(
    r'\{-#\s*external_resources: \{\s*mlir_reproducer: \{\s*pipeline: "(.*)"[^#]*#-\}'
)


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    bytecode: bytes = b""
    pipeline: str | None = None  # that of a reproducer

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def parts(self, split: bool) -> list[range]:
        """The line numbers of each part that is processed by itself."""
        marks = [n for n, line in enumerate(self.lines, 1) if line.strip() == SPLIT_MARKER]
        ends = [0, *(marks if split else ()), len(self.lines) + 1]
        return [range(before + 1, after) for before, after in pairwise(ends)]

    def parse(self, part: range) -> ir.Module:
        """Parses and verifies a part, whose ops get their places in the whole file."""
        if self.bytecode:
            return ir.parse(self.bytecode)  # type: ignore[arg-type]
        text = "\n" * (part.start - 1) + "\n".join(self.lines[part.start - 1 : part.stop - 1])
        self._check_nesting(text)
        module = ir.parse(text)
        for op in (module.operation, *ir.walk(module.operation)):
            op.location = self._named(op.location)
            for block in ir.blocks(op):
                for argument in block.arguments:
                    argument.set_location(self._named(argument.location))
        return module

    def _check_nesting(self, text: str) -> None:
        depth = 0
        for token in _TOKEN.finditer(text):
            depth = max(0, depth + bool(token["open"]) - bool(token["close"]))
            if depth > MAX_NESTING:
                message = f"nested more than {MAX_NESTING} levels deep, which is the limit"
                raise Failure(Diagnostic(message, self.name, *_place(text, token.start())))

    def _named(self, place: ir.Location) -> ir.Location:
        if isinstance(place, mlir.FileLineColLoc) and place.filename == PARSED:
            return mlir.Location.file(self.name, place.start_line, place.start_col)
        return place


def _place(text: str, offset: int) -> tuple[int, int]:
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)


def read(path: str) -> Source:
    name = "<stdin>" if path == "-" else path.encode(errors="replace").decode()
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Failure(Diagnostic(f"cannot read '{name}': {error.strerror}")) from None
    if len(data) > MAX_BYTES:
        message = f"the input is larger than {MAX_BYTES >> 20} MiB, which is the limit"
        raise Failure(Diagnostic(message, name, 1, 1))
    if data.startswith(_BYTECODE_MAGIC):
        return Source(name, "", data)
    text = _decode(data, name).replace("\r\n", "\n")
    if found := _REPRODUCER.search(text):
        blank = "\n" * found[0].count("\n")
        return Source(name, text.replace(found[0], blank), pipeline=found[1].replace("\\22", '"'))
    return Source(name, text)


def _decode(data: bytes, name: str) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_wide else "utf-8"
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        valid = data[: error.start].decode(encoding, errors="replace")
        message = f"the input is not valid {encoding.upper()}"
        raise Failure(Diagnostic(message, name, *_place(valid, len(valid)))) from None
