"""The message of an internal failure: its stage, the user's lines, and a file that repeats it."""

import os
import re
import shlex
import tempfile
from collections.abc import Sequence

from pipeline import ir
from pipeline.errors import InternalError

_MOST_LINES = 4


def lines_in(text: str) -> list[str]:
    """Each "file:line" among the locations of printed IR."""
    found = re.findall(r'"((?:[^"\\]|\\.)+)":(\d+):\d+', text)
    return list(dict.fromkeys(f"{ir.unescaped(file)}:{line}" for file, line in found))


def internal_error(
    what: str, lines: Sequence[str], evidence: str, flags: str | None = None
) -> InternalError:
    """Saves `evidence`. With `flags` it is IR, which `pipeline-opt` replays under them."""
    more = f", and {len(lines) - _MOST_LINES} more" if len(lines) > _MOST_LINES else ""
    place = f"\nIt was compiling {', '.join(lines[:_MOST_LINES])}{more}." if lines else ""
    try:
        path = shlex.quote(_save(evidence, ".mlir" if flags else ".txt"))
        help = f"To repeat it: pipeline-opt {path} {flags}" if flags else f"The graph is in {path}"
    except OSError as error:
        help = f"No reproducer could be written: {error}"
    return InternalError(f"{what}{place}\nThis is a bug in the compiler. {help}")


def _save(text: str, suffix: str) -> str:
    folder = os.environ.get("PIPELINE_DUMP_DIR") or None
    handle, path = tempfile.mkstemp(suffix, "pipeline_reproducer_", folder)
    with open(handle, "w", encoding="utf-8", errors="replace") as file:
        file.write(text)
    return path
