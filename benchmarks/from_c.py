"""Whole models from a C program, against `reduce-overhead` from Python, in bfloat16.

A job is one call of ResNet-50 or BERT, or 64 sampled tokens of a Llama after a prompt of 512. Its
time is wall time until the GPU is idle. All compile at once, and then take turns to be timed.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import pipeline
from benchmarks import decoding, models, shrunken
from benchmarks.agreement import disagreement, prepared
from benchmarks.harness import cell, names_among, positive, table
from examples.deploy.decoder import Decoder, small_llama
from pipeline.runtime import cuda
from pipeline.torch_private import pytree

RUNNER = Path(__file__).with_suffix(".c")
NAMES = ("resnet50", "bert", "llama")
_OPTIONS = {"fallback": "error", "mode": "reduce-overhead"}
_DTYPES = {torch.int64: 5, torch.bfloat16: 13, torch.float32: 14}  # as in the library's header
_WARM_UP_JOBS, _LONGEST_TURN = 3, 30  # the last in seconds


@dataclass
class Case:
    model: torch.nn.Module
    inputs: tuple[Tensor, ...]
    jobs: int
    steps: int = 1
    fed: int = 0  # the first outputs, which are the next step's first inputs
    prompt: Tensor | None = None


@torch.no_grad()
def build(name: str, device: str, tiny: bool) -> Case:
    if name != "llama":
        function = getattr(shrunken if tiny else models, name)
        model, inputs = prepared(function, False, device, torch.bfloat16)
        return Case(model, tuple(inputs.values()), 1 if tiny else 50)
    torch.manual_seed(0)
    sizes = decoding.SHARED | decoding.CONFIGS["llama_1b"] | {"tie_word_embeddings": True}
    with torch.device(device):
        if tiny:
            model, length, room = small_llama(), 5, 32
        else:
            model = hf.AutoModelForCausalLM.from_config(
                hf.LlamaConfig(**sizes), dtype=torch.bfloat16
            )
            length, room = decoding.PROMPT, decoding.ROOM
        prompt = torch.randint(model.config.vocab_size, (1, length))
        start, temperature = torch.tensor(0), torch.tensor(0.8)
    decoder = Decoder(model, batch=1, room=room).eval()
    _, start, _ = decoder(prompt[:, :-1], start, temperature)
    inputs = prompt[:, -1:].clone(memory_format=torch.contiguous_format), start, temperature
    return Case(decoder, inputs, *((1, 3) if tiny else (9, 64)), fed=2, prompt=prompt)


def export(case: Case, freezing: bool = False) -> pipeline.Program:
    target = cuda.target_of(0) if case.inputs[0].is_cuda else "sm_90"
    options = _OPTIONS | {"freezing": freezing}
    return pipeline.export(case.model, case.inputs, target=target, options=options)


def arguments(case: Case, folder: Path) -> list[str]:
    """Those of the C program. It writes the inputs that they name."""
    lines = (" ".join(map(str, [_DTYPES[x.dtype], x.ndim, *x.shape])) for x in case.inputs)
    (folder / "inputs.txt").write_text("\n".join(lines))
    for number, x in enumerate(case.inputs):
        x.cpu().flatten().view(torch.uint8).numpy().tofile(folder / f"input_{number}.bin")
    return list(map(str, [folder, case.steps, case.fed, case.jobs]))


@torch.no_grad()
def mismatch(case: Case, folder: Path) -> str | None:
    """How the C program's outputs differ from eager's, if they do. It leaves the model widened."""
    outputs = []
    for number, like in enumerate(pytree.tree_leaves(case.model(*case.inputs))):
        data = bytearray((folder / f"output_{number}.bin").read_bytes())
        steps = torch.frombuffer(data, dtype=like.dtype).view(case.steps, *like.shape)
        outputs.append(steps.to(like.device))

    def values(dtype: torch.dtype) -> dict[str, Tensor]:
        # Some buffers of a bfloat16 model, as those of a rotary embedding, must stay wider.
        model: Any = case.model.float() if dtype == torch.float32 else case.model
        if case.prompt is None:
            inputs = (x.to(dtype) if x.is_floating_point() else x for x in case.inputs)
            return {f"result {n}": x for n, x in enumerate(pytree.tree_leaves(model(*inputs)))}
        # Random numbers are not eager's, so eager follows the tokens that C drew, with no cache.
        text = torch.cat([case.prompt, outputs[0][:-1].view(1, -1)], 1)
        return {"logits": model.model(text, use_cache=False, logits_to_keep=case.steps).logits[0]}

    if case.prompt is None:
        actual = {f"result {number}": x[0] for number, x in enumerate(outputs)}
    else:
        actual = {"logits": outputs[2][:, 0]}
        if failure := _bad_draws(case, outputs[0][:, 0], actual["logits"]):
            return failure
    return disagreement(actual, values(torch.bfloat16), values(torch.float32))


def _bad_draws(case: Case, tokens: Tensor, logits: Tensor) -> str | None:
    """Tokens with equal logits may stand in for each other."""
    chances, candidates = case.model.nucleus(logits, case.inputs[2])  # type: ignore[operator]
    least = logits.gather(-1, candidates).masked_fill(chances == 0, torch.inf).amin(-1, True)
    drawn = logits.gather(-1, tokens)
    if (drawn < least).any():
        return "a token is outside the top k or the top p"
    return "every token is the likeliest" if (drawn == logits.amax(-1, True)).all() else None


def _shell(*command: Any, **settings: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def build_runner(folder: Path) -> Path:
    """The executable, from the library that `save_c` wrote there."""
    _shell("cmake", "-S", folder, "-B", built := folder / "build")
    _shell("cmake", "--build", built, "--parallel")
    flags = [f"-I{folder / 'include'}", f"-L{built}", f"-Wl,-rpath,{built}", "-lmodel", "-ldl"]
    _shell("cc", "-O2", RUNNER, "-o", runner := built / "from_c", *flags)
    if foreign := re.findall(r"lib(?:python|torch|c10|cudnn)\S*", _shell("ldd", runner)):
        raise RuntimeError(f"the C program needs {foreign}")
    return runner


def with_cublas() -> dict[str, str]:
    """This environment, with the cuBLAS that PyTorch has loaded on the library path."""
    loaded = re.findall(r"(/\S+)/libcublas\.so", Path("/proc/self/maps").read_text())
    paths = [*loaded[:1], os.environ.get("LD_LIBRARY_PATH")]
    return os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}


# A side compiles, and gives the function that times it.


def from_c(case: Case, folder: Path, freezing: bool) -> Callable[[], dict[str, Any]]:
    export(case, freezing).save_c(folder)
    command = build_runner(folder), *arguments(case, folder)

    def measure() -> dict[str, Any]:
        _shell(*command, env=with_cublas(), timeout=_LONGEST_TURN)
        return {"ms": float((folder / "time.txt").read_text()), "error": mismatch(case, folder)}

    return measure


def from_python(case: Case, _: Path, freezing: bool) -> Callable[[], dict[str, Any]]:
    options = _OPTIONS | {"freezing": freezing}
    compiled = pipeline.compile(case.model, fullgraph=True, options=options)

    @torch.no_grad()
    def job() -> float:
        inputs = list(case.inputs)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(case.steps):
            torch.compiler.cudagraph_mark_step_begin()
            outputs = compiled(*inputs)
            inputs[: case.fed] = [outputs[number].clone() for number in range(case.fed)]
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    def measure() -> dict[str, Any]:
        times = [job() for _ in range(_WARM_UP_JOBS + case.jobs)]
        return {"ms": statistics.median(times[_WARM_UP_JOBS:])}

    for _ in range(_WARM_UP_JOBS):
        job()
    return measure


def _serve(pipe: Any, name: str, side: Callable, folder: Path, options: Any) -> None:
    """Sends a result once it has compiled, and another after its turn."""
    try:
        start = time.monotonic()
        measure = side(build(name, "cuda", options.tiny), folder, options.freezing)
        pipe.send({"seconds": time.monotonic() - start})
        pipe.recv()
        pipe.send(measure())
    except Exception:
        pipe.send({"error": traceback.format_exc()[-3000:]})
    pipe.recv()  # since ending a CUDA context may disturb another's timing


def _receive(pipe: Any, patience: float) -> dict[str, Any]:
    try:
        return pipe.recv() if pipe.poll(max(patience, 0)) else {"error": "it timed out"}
    except (EOFError, OSError):
        return {"error": "its process crashed"}


def run(options: argparse.Namespace, root: Path) -> dict[tuple[str, Callable], dict[str, Any]]:
    os.environ["OMP_NUM_THREADS"] = "1"
    context, children = multiprocessing.get_context("spawn"), {}
    try:
        for key in ((name, side) for name in options.models for side in (from_c, from_python)):
            pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, *key, root / key[0], options))
            process.start()
            theirs.close()
            children[key] = pipe, process
        deadline, results = time.monotonic() + options.timeout, {}
        for key, (pipe, process) in children.items():
            results[key] = _receive(pipe, deadline - time.monotonic())
            if "error" in results[key]:
                process.kill()
        for key, (pipe, _) in children.items():
            if "error" not in results[key]:
                pipe.send(None)
                results[key] |= _receive(pipe, 2 * _LONGEST_TURN)
            print(f"{key[0]}, {key[1].__name__}: {cell(results[key].get('ms'))} ms", flush=True)
        return results
    finally:
        for _, process in children.values():
            process.kill()
            process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", type=names_among(NAMES), default=list(NAMES))
    add("--freezing", action="store_true", help="on both sides")
    add("--tiny", action="store_true", help="small models, which only check the harness")
    add("--timeout", type=positive, default=150, metavar="SECONDS", help="for the compiles")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    with tempfile.TemporaryDirectory() as root:
        results = run(options, Path(root))
    rows = []
    for name in options.models:
        c, python = results[name, from_c], results[name, from_python]
        times = c.get("ms"), python.get("ms")
        ratio = times[0] / times[1] if all(times) and not c.get("error") else None
        verdict = "no" if c.get("error") else "yes"
        rows.append([name, *map(cell, (*times, ratio)), verdict, cell(c.get("seconds"), 0)])
    header = ["Model", "C, ms", "reduce-overhead, ms", "Ratio", "Eager's results", "Building C, s"]
    print(f"\n{torch.cuda.get_device_name()}\n\n{table(header, rows)}\n")
    failures = {key: each["error"] for key, each in results.items() if each.get("error")}
    for (name, side), error in failures.items():
        print(f"- {name}, {side.__name__}: {error}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
