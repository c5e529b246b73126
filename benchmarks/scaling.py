"""Shows that the backend's time and memory grow in step with the graph. It needs no GPU.

    python -m benchmarks.scaling [case ...]

Each case is compiled at one size and at ten times that size, and may then cost twelve times as
much. The backend is everything after PyTorch's tracing and partitioning: the rewrites, the import,
the passes, each kernel's TTIR and the host code. Time is the processor's, the least of several
runs. Memory is the peak of Python's allocations, so MLIR's own are left out.
"""

import argparse
import copy
import gc
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from pipeline.frontend import fx_compile, rewrites
from pipeline.frontend.capture.decompositions import decompositions
from pipeline.options import Options
from pipeline.runtime import codegen

FACTOR, LIMIT = 10, 12

Case = tuple[Callable[..., Any], list[Tensor]]


def _block(x: Tensor, norm: Tensor, qkv: Tensor, up: Tensor, down: Tensor) -> Tensor:
    q, k, v = (nn.functional.layer_norm(x, norm.shape, norm) @ qkv).chunk(3, -1)
    x = x + (q @ k.mT / 16).softmax(-1) @ v
    return x + nn.functional.gelu(nn.functional.layer_norm(x, norm.shape, norm) @ up) @ down


def layers(scale: int) -> Case:
    """A transformer of 12 layers, or 120."""

    def forward(x: Tensor, *weights: Tensor) -> Tensor:
        for start in range(0, len(weights), 4):
            x = _block(x, *weights[start : start + 4])
        return x

    shapes = [(256,), (256, 768), (256, 1024), (1024, 256)] * 12 * scale
    return forward, [torch.empty(shape) for shape in [(8, 128, 256), *shapes]]


def chain(scale: int) -> Case:
    """One chain of 300 pointwise ops, or 3000."""

    def forward(x: Tensor, y: Tensor) -> Tensor:
        for step in range(100 * scale):
            x = (x * y).sin() + step
        return x

    return forward, [torch.empty(512, 512), torch.empty(512)]


def reductions(scale: int) -> Case:
    """One chain with 20 reductions along its rows, or 200."""

    def forward(x: Tensor) -> Tensor:
        for _ in range(20 * scale):
            x = (x - x.mean(-1, keepdim=True)).tanh()
        return x

    return forward, [torch.empty(512, 512)]


def tensors(scale: int) -> Case:
    """An optimizer's step over 40 tensors, or 400."""

    def forward(*values: Tensor) -> list[Tensor]:
        return [p - 0.1 * g / (g.abs() + 1) for p, g in zip(values[::2], values[1::2])]

    return forward, [torch.empty(64, 64) for _ in range(80 * scale)]


CASES = {case.__name__: case for case in (layers, chain, reductions, tensors)}


def _backend(gm: GraphModule) -> None:
    rewrites.for_inference(gm, Options())
    options, cpu = Options(fallback="error"), fx_compile.CPU
    graph, _ = fx_compile.compile_graph(gm, codegen.Contract(), options, cpu)
    for kernel in graph.kernels.values():
        kernel.variant(kernel.example_facts)
    graph.entry()


def measure(case: Case, runs: int) -> tuple[float, int]:
    """The backend's seconds and bytes."""
    function, inputs = case
    traced = make_fx(torch.func.functionalize(function), decompositions(), "fake")(*inputs)
    seconds = []
    for _ in range(runs):
        gm = GraphModule(traced, copy.deepcopy(traced.graph))
        gc.collect()
        start = time.process_time()
        _backend(gm)
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    _backend(traced)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(seconds), peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown case {unknown.pop()!r}")
    print("| Case | Seconds | At ten times | Ratio | MB | At ten times | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    worst = 0.0
    for name in arguments.cases or CASES:
        (t, m), (big_t, big_m) = (measure(CASES[name](n), arguments.runs) for n in (1, FACTOR))
        times = f"{t:.2f} | {big_t:.2f} | {big_t / t:.1f}"
        print(f"| {name} | {times} | {m / 1e6:.1f} | {big_m / 1e6:.1f} | {big_m / m:.1f} |")
        worst = max(worst, big_t / t, big_m / m)
    return int(worst > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
