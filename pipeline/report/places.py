"""Places in the user's source, and the lines of IR and PTX that come from each."""

import linecache
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from pipeline import failures, ir, readable
from pipeline.errors import InvalidIRError

_PTX_CLUTTER = re.compile(r"\s*(// (begin|end) inline asm|\$L__(tmp|func))")


class Place(NamedTuple):
    file: str
    line: int

    @staticmethod
    def parse(text: str) -> "Place | None":
        file, _, line = text.rpartition(":")
        return Place(file, int(line)) if file else None

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line}"


class Line(NamedTuple):
    text: str
    place: Place | None


def short_path(file: str) -> str:
    """From the folder of installed packages, or from the current one, if it lies within either."""
    return file.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)


def mlir_lines(module: ir.Module) -> list[Line]:
    """The view for reading. Of a call's several places, the innermost counts."""
    return [
        Line(code, next(map(Place.parse, failures.lines_in(str(location))), None))
        for code, location in readable.lines(module)
    ]


def ttir_lines(ttir: str, is_users: bool) -> list[Line]:
    with ir.session() as context:
        if not is_users:
            return mlir_lines(ir.parse(ttir))
        # A user's kernel may have ops that our `tt` lacks, so it is read as an unknown dialect.
        context.allow_unregistered_dialects = True
        try:
            lines = mlir_lines(ir.parse(re.sub(r'(["!#])tt\.(?=\w)', r"\1unknown.", ttir)))
        except InvalidIRError:  # Triton's MLIR and ours differ in one of their own ops
            return [Line(code, None) for code in ttir.splitlines()]
        finally:
            context.allow_unregistered_dialects = False
    return [Line(code.replace("unknown.", "tt."), place) for code, place in lines]


def ptx_lines(ptx: str, places: list[Place]) -> Iterator[Line]:
    """The code, without its debugging information. `places` are those of the TTIR behind it."""
    # Triton may give a line the file of the kernel's function, so the file only breaks ties.
    files = dict(re.findall(r'\.file\s+(\d+) (".*")', ptx))
    place = None
    for line in re.split(r"\n\s*\.section\s+\.debug", ptx)[0].split("\n"):
        if found := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line):
            alike = (at for at in places if at.line == int(found[2]))
            named = files.get(found[1], "")
            place = max(alike, key=lambda at: os.path.basename(at.file) in named, default=None)
        elif line.strip() and not _PTX_CLUTTER.match(line):
            place = None if line.startswith(".") or "-- End function" in line else place
            yield Line(re.sub(r"\s+", " ", line) if line[0] == "\t" else line, place)
