"""Writes a program as a C library: the files of `library/`, and what depends on the program."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.c_host.binaries import LIBRARY, Binaries
from pipeline.c_host.generate import generate
from pipeline.c_host.support import refuse_unsupported
from pipeline.c_host.weights import Weights
from pipeline.runtime.graph import CompiledGraph


def save(
    graph: CompiledGraph,
    state: Sequence[Any],
    target: str,
    folder: str | os.PathLike[str],
    name: str,
) -> None:
    """Nothing is written unless the whole program can run from C."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name must be a C identifier that begins with a letter, not {name!r}")
    refuse_unsupported(graph, len(state))
    weights, binaries = Weights(graph, state), Binaries(target)
    texts = {"program.c": generate(graph, len(state), weights, binaries)}
    texts["binaries.c"] = binaries.definitions()
    for file in LIBRARY.iterdir():
        if file.suffix != ".ttir":
            texts[file.name] = file.read_text().replace("NAME", name)
    # Apart from the rest, and included by its path, so that its name can be that of any other.
    texts[f"include/{name}.h"] = texts.pop("NAME.h")
    root = Path(folder)
    (root / "include").mkdir(parents=True, exist_ok=True)
    weights.write(root / f"{name}.weights")
    for path, text in texts.items():
        (root / path).write_text(text)
