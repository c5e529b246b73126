"""Loads interleaved elements as one word, where an untiled kernel takes every part of that word.

    %a = kern.load %x[2*i] : bf16                %word = kern.load %x[i] : i32
    %b = kern.load %x[2*i + 1] : bf16      ->    %a = bitcast (trunci %word)
                                                 %b = bitcast (trunci (shrui %word, 16))

Neighbouring lanes then load neighbouring words, which Triton joins into accesses of 16 bytes. The
pointer changes its type, so it must be aligned, and all that it is used for must be such loads.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from pipeline import ir
from pipeline.analysis.ranges import Ranges, conjuncts
from pipeline.dialects import kern
from pipeline.dialects.base import ELEMENT_BYTES, is_float
from pipeline.pass_manager.base import KernelPass
from pipeline.scalar_code.indexing import build_index
from pipeline.symbolic import Expr

_WORD_BYTES = (8, 4, 2)

# By a word's address and the conditions of its mask: each load, and the part that it takes.
_Words: TypeAlias = dict[tuple[Expr, frozenset[ir.Value]], dict[ir.Op, int]]


@dataclass(frozen=True)
class PackLoads(KernelPass):
    """Joins the loads of neighbouring elements in one lane."""

    name = "pack-loads"

    def run_on_kernel(self, kernel: ir.Op) -> None:
        if kern.is_tiled(kernel):
            return
        ranges, users = Ranges(kernel), defaultdict[ir.Value, list[ir.Op]](list)
        for op in ir.walk(kernel):
            for pointer in filter(kern.pointee, op.operands):
                users[pointer].append(op)
        for pointer, facts in zip(ir.body(kernel).arguments, kern.facts_of(kernel)):
            loads, size = users[pointer], ELEMENT_BYTES.get(kern.pointee(pointer) or "", 0)
            if len(loads) < 2 or any(op.name != "kern.load" for op in loads):
                continue
            for width in (n for n in _WORD_BYTES if n > size and facts.multiple % n == 0):
                if words := _whole_words(loads, width // size, ranges):
                    _pack(pointer, words, f"i{8 * width}", ranges)
                    break


def _whole_words(loads: list[ir.Op], parts: int, ranges: Ranges) -> _Words | None:
    words: _Words = defaultdict(dict)
    for load in loads:
        address = ranges[load.operands[1]]
        part = address.terms.get((), 0) % parts
        if any(factor % parts for factor in (address - part).terms.values()):
            return None
        words[(address - part) // parts, frozenset(conjuncts(load.operands[2]))][load] = part
    return words if all(len(set(taken.values())) == parts for taken in words.values()) else None


def _pack(pointer: ir.Value, words: _Words, type: str, ranges: Ranges) -> None:
    element = kern.pointee(pointer) or ""
    bits = 8 * ELEMENT_BYTES[element]
    pointer.set_type(ir.type_(kern.pointer_type(type)))
    for (address, _), taken in words.items():
        first = next(iter(taken))
        build = ir.Builder(first, first.location)
        access = pointer, build_index(build, address, ranges.values), first.operands[2]
        word = build.value("kern.load", access, type)
        for load, part in taken.items():
            build = ir.Builder(load, load.location)
            value = build.arith("shrui", word, bits * part) if part else word
            value = build.value("arith.trunci", [value], f"i{bits}")
            value = build.value("arith.bitcast", [value], element) if is_float(element) else value
            load.result.replace_all_uses_with(value)
    for load in (load for taken in words.values() for load in taken):
        ir.erase(load)
