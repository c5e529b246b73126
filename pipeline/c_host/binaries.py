"""The GPU binaries that a C library holds."""

import struct
from functools import cache
from pathlib import Path

from pipeline.c_host.expressions import string
from pipeline.runtime.kernel import Variant
from pipeline.targets.binary import MAX_EARLY_PROGRAMS, Binary

LIBRARY = Path(__file__).with_name("library")


@cache
def copy_kernel(itemsize: int) -> Variant:
    """What `copy` in steps.c launches."""
    element = f"i{8 * itemsize}"
    ttir = (LIBRARY / "copy.ttir").read_text().replace("ELEMENT", element)
    return Variant(ttir, (f"!tt.ptr<{element}>",) * 2 + ("i64",) * 8, (), warps=4)


@cache
def seed_kernel() -> Variant:
    """What `next_seed` in steps.c launches."""
    return Variant((LIBRARY / "seed.ttir").read_text(), ("!tt.ptr<i64>",) * 2, (), warps=1)


class Binaries:
    def __init__(self, target: str) -> None:
        self.target = target
        self.numbers: dict[Binary, int] = {}

    def number(self, variant: Variant) -> int:
        return self.numbers.setdefault(variant.binary(self.target), len(self.numbers))

    def definitions(self) -> str:
        lines, entries = ["/* Generated: the kernels' cubins. */", '#include "host.h"', ""], []
        for binary, number in self.numbers.items():
            padded = binary.cubin + bytes(-len(binary.cubin) % 8)
            words = [f"{word:#x}," for (word,) in struct.iter_unpack("<Q", padded)]
            lines.append(f"static const uint64_t cubin{number}[] = {{")
            lines += ["".join(words[at : at + 8]) for at in range(0, len(words), 8)]
            lines.append("};")
            early = MAX_EARLY_PROGRAMS if binary.waits else 0
            fields = f"cubin{number}, {binary.threads}, {binary.shared_bytes}, {early}"
            entries.append(f"  {{{string(binary.name)}, {fields}}},")
        return "\n".join([*lines, "const Binary binaries[] = {", *entries, "  {0}};", ""])
