"""Writes a program as a C library: the files of `library/`, and what depends on the program."""

import os
import re
from pathlib import Path

from pipeline.c_host.binaries import LIBRARY, Binaries
from pipeline.c_host.description import program_text
from pipeline.c_host.rebuild import for_c
from pipeline.c_host.weights import Weights
from pipeline.errors import UnsupportedError
from pipeline.runtime.exported import Exported

_FROM_FILE = (
    "A loaded program keeps its library calls. Attention, convolutions and sorting become kernels "
    "only if save_c is called on the program that export returned."
)


def save(program: Exported, folder: str | os.PathLike[str], name: str) -> None:
    """Nothing is written unless the whole program can run from C."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name must be a C identifier that begins with a letter, not {name!r}")
    weights, binaries = Weights(), Binaries(program.target)
    try:
        texts = {"program.c": program_text(for_c(program), weights, binaries)}
    except UnsupportedError as failure:
        if program.standalone or "needs PyTorch" not in str(failure):
            raise
        raise UnsupportedError(f"{failure}\n{_FROM_FILE}") from None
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
