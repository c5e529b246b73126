"""Compares the TTIR of two checkouts, locations aside. The exit status is 1 if it differs.

Both compile the corpus of this tool's own checkout, through the package's public names alone. No
kernel runs and no cubin is made.
"""

import argparse
import difflib
import fnmatch
import importlib
import itertools
import json
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
RECORD = "ttir.json"
INFERENCE = ("gpt2", "bert", "bert_one_query", "llama", "vit", "resnet50")
TRAINING = ("gpt2", "llama", "resnet50")
SEEDS = range(200)
QUICK = ("workloads/*/static", "random/?/*", "random/[12]?/*", "training/llama/*")
DIFF_LINES = 20

_STRING = r'"(?:[^"\\]|\\.)*"'
_kernels: list[Any] = []  # those that this process has made for the program in hand


class Result(NamedTuple):
    source: str  # of a random program, so that a record outlives a change to their generator
    text: str  # each kernel's TTIR, or the error
    seconds: float


# The corpus. A program's name is "part/which/variant".


def all_names() -> list[str]:
    from benchmarks.workloads import WORKLOADS

    return [
        *(f"workloads/{w.name}/{shapes}" for w in WORKLOADS for shapes in ("static", "dynamic")),
        *(f"inference/{model}/static" for model in INFERENCE),
        *(f"training/{model}/static" for model in TRAINING),
        *("inference/llama/dynamic", "inference/resnet50/dynamic", "training/gpt2/dynamic"),
        *("inference/bert/exported", "inference/resnet50/exported"),
        *(f"random/{seed}/{'dynamic' if seed % 3 == 2 else 'drawn'}" for seed in SEEDS),
    ]


def source_of(name: str) -> str:
    part, seed, _ = name.split("/")
    if part != "random":
        return ""
    from random_programs import drawn

    program = drawn(int(seed))
    return "\n".join(
        [
            f"def program({', '.join(name for name, _ in program.inputs)}):",
            *(f"    {line}" for line in program.lines),
            f"args = [{', '.join(f'tensor({layout})' for _, layout in program.inputs)}]",
            f"options = {{'schedule': {program.schedule}}}",
        ]
    )


class Case(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]


def _case(part: str, which: str, source: str) -> Case:
    if part == "random":
        from random_programs import tensor

        names = {"torch": torch, "F": torch.nn.functional, "tensor": tensor}
        exec(compile(source, "program.py", "exec"), names)
        return Case(names["program"], names["args"], {}, names["options"])
    if part == "workloads":
        from benchmarks.workloads import WORKLOADS

        (workload,) = (w for w in WORKLOADS if w.name == which)
        function, args = workload.build(_untouched)
        for x in args:
            x.requires_grad_(workload.backward and x.is_floating_point())
        return Case(function, args, {}, {})
    from benchmarks import agreement, shrunken

    build, trains = getattr(shrunken, which), part == "training"
    model, inputs = agreement.prepared(build, trains, "cpu", torch.bfloat16, dropout=True)
    return Case(model, (), inputs, {})


def _untouched(*shape: int, dtype: torch.dtype = torch.bfloat16, high: int = 0) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)  # pages that nothing reads take no memory


# One side, in processes of its own.


class _Compiled(BaseException):
    """Ends a call between its compile and its run."""


def _stop(*_: Any) -> None:
    raise _Compiled


def _start(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    pipeline = importlib.import_module("pipeline")
    sys.path.remove(str(checkout))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    # `compile` does not hand out its kernels, but they are of the class that `export` shows.
    kind = type(pipeline.export(lambda x: x + 1, (torch.ones(2),)).kernels[0])
    initialize = kind.__init__

    def note(kernel: Any, *args: Any, **kwargs: Any) -> None:
        initialize(kernel, *args, **kwargs)
        _kernels.append(kernel)

    kind.__init__ = note


def _compile(name: str, source: str) -> Result:
    import pipeline

    part, which, variant = name.split("/")
    function, args, kwargs, options = _case(part, which, source)
    torch.compiler.reset()
    _kernels.clear()
    began = time.process_time()
    try:
        if variant == "exported":
            pipeline.export(function, tuple(args), kwargs, options=options)
        else:
            dynamic = variant == "dynamic" or None
            with (
                torch.compiler.config.patch(force_disable_caches=True),
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
                torch._dynamo.convert_frame.register_bytecode_hook(_stop),
                torch.set_grad_enabled(part != "inference"),
                suppress(_Compiled),
            ):
                fast = pipeline.compile(function, fullgraph=True, dynamic=dynamic, options=options)
                fast(*args, **kwargs)
        text = "\n".join(without_locations(kernel.ttir) for kernel in _kernels)
    except Exception as failure:
        text = f"error: {type(failure).__name__}: {str(failure).strip().splitlines()[:1]}"
    return Result(source, text, time.process_time() - began)


def without_locations(ttir: str) -> str:
    """Also drops the places that assertions' messages name."""
    text = re.sub(r"(?m)^#loc\d* = .*\n?", "", ttir)
    text = re.sub(rf" loc\((?:{_STRING}|\([^()]*\)|[^()\"])*\)", "", text)
    return re.sub(r"[^\s\"(]+\.py:\d+", "<place>", text).strip()


def compile_side(checkout: Path, corpus: dict[str, str], jobs: int) -> dict[str, Result]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, _start, (checkout.resolve(),)) as pool:
        return dict(zip(corpus, pool.map(_compile, corpus, corpus.values())))


def read_record(folder: Path) -> dict[str, Result]:
    return {name: Result(*row) for name, row in json.loads((folder / RECORD).read_text()).items()}


def report(sides: Sequence[Path], results: Sequence[dict[str, Result]]) -> int:
    """Prints the differences and the totals, and counts the programs that differ."""
    old, new = results[0], results[-1]
    differing = [name for name in old if old[name].text != new[name].text]
    for name in differing:
        texts = [old[name].text, new[name].text]
        nameless = [re.sub(r"%\w+", "%", text) for text in texts]  # one new op renumbers the rest
        texts = texts if nameless[0] == nameless[1] else nameless
        lines = difflib.unified_diff(*(text.splitlines() for text in texts), n=1, lineterm="")
        shown = [line[:200] for line in itertools.islice(lines, 2, 2 + DIFF_LINES)]
        print(f"{name} differs", *shown, "", sep="\n")
    for side, found in zip(sides, results):
        kernels = sum(result.text.count("tt.func") for result in found.values())
        seconds = sum(result.seconds for result in found.values())
        print(f"{side}: {len(found)} programs, {kernels} kernels, {seconds:.1f} s to compile")
        for name, result in found.items():
            if result.text.startswith("error: "):
                print(f"  {name}: {result.text}")
    if len(results) > 1:
        print(f"{len(differing)} of {len(old)} programs differ")
    return len(differing)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="a checkout, or the folder of a record")
    parser.add_argument("new", type=Path, nargs="?", default=ROOT, help="by default, this checkout")
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="only record `old` there")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="as 'training/*'")
    parser.add_argument("--quick", action="store_const", const=QUICK, dest="only", help="a share")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes compile")
    options = parser.parse_args(arguments)
    sides = [options.old] if options.record else [options.old, options.new]
    records = {side: read_record(side) for side in sides if (side / RECORD).is_file()}
    for side in sides:
        if side not in records and not (side / "pipeline" / "__init__.py").is_file():
            parser.error(f"{side} is neither a checkout nor a record")

    names = [n for n in all_names() if any(fnmatch.fnmatch(n, glob) for glob in options.only)]
    if not names:
        parser.error("no program has such a name; one is workloads/swiglu/static")
    recorded = {name: r.source for found in records.values() for name, r in found.items()}
    corpus = {name: recorded[name] if name in recorded else source_of(name) for name in names}
    for side, found in records.items():
        if lacking := [n for n in names if n not in found or found[n].source != corpus[n]]:
            parser.error(f"the record in {side} lacks {lacking[0]}: record again, or choose fewer")

    results = [
        {name: records[side][name] for name in names}
        if side in records
        else compile_side(side, corpus, options.jobs)
        for side in sides
    ]
    if options.record:
        options.record.mkdir(parents=True, exist_ok=True)
        (options.record / RECORD).write_text(json.dumps(results[0], indent=0))
    return int(report(sides, results) > 0)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.path[:0] = [str(ROOT), str(ROOT / "test" / "py")]  # each side's processes inherit these
    sys.exit(main())
