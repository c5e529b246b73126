"""Places in the user's source, and the lines of IR and PTX that come from each."""

import linecache
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from pipeline import ir

_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKENS = re.compile(rf"{_STRING}| loc\(|[()]")
_FILE_OR_ALIAS = re.compile(rf"({_STRING}):(\d+)|{_STRING}|(#loc\d*)")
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


def mlir_lines(text: str) -> list[Line]:
    """IR that was printed with its locations, without them."""
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))

    def resolve(location: str) -> Place | None:
        for file, line, alias in _FILE_OR_ALIAS.findall(location):
            if file:
                return Place(ir.unescaped(file[1:-1]), int(line))
            if alias and (found := resolve(aliases[alias])):
                return found
        return None

    lines: list[Line] = []
    opened: list[int] = []
    for line in text.split("\n"):
        if not line or line.startswith("#loc"):
            continue
        bare, last = _without_locations(line)
        lines.append(Line(bare, resolve(last)))
        # An op with regions has its location at its end.
        closes, opens = bare.lstrip().startswith("}"), bare.endswith("{")
        if closes and not opens and opened:
            first = opened.pop()
            lines[first] = lines[first]._replace(place=lines[-1].place)
        elif opens and not closes:
            opened.append(len(lines) - 1)
    if lines[0].text == "module {":  # the panes are narrow
        return [Line(code.removeprefix("  "), place) for code, place in lines[1:-1]]
    return lines


def _without_locations(line: str) -> tuple[str, str]:
    """The line, and the location that ends it."""
    kept, start, end, depth = "", 0, 0, 0
    for token in _TOKENS.finditer(line):
        if token[0] == " loc(" and not depth:
            kept, start, depth = kept + line[end : token.start()], token.start(), 1
        elif depth and token[0][0] != '"':
            depth, end = depth + (-1 if token[0] == ")" else 1), token.end()
    return kept + line[end:], line[start:] if end == len(line) else ""


def ptx_lines(ptx: str, places: list[Place]) -> Iterator[Line]:
    """The code, without its debugging information. `places` are those of the TTIR behind it."""
    # Triton may give a line the file of the kernel's function, so the file only breaks ties.
    files = dict(re.findall(rf"\.file\s+(\d+) ({_STRING})", ptx))
    place = None
    for line in re.split(r"\n\s*\.section\s+\.debug", ptx)[0].split("\n"):
        if found := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line):
            alike = (at for at in places if at.line == int(found[2]))
            named = files.get(found[1], "")
            place = max(alike, key=lambda at: os.path.basename(at.file) in named, default=None)
        elif line.strip() and not _PTX_CLUTTER.match(line):
            place = None if line.startswith(".") or "-- End function" in line else place
            yield Line(re.sub(r"\s+", " ", line) if line[0] == "\t" else line, place)
