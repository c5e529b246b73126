"""Measures what saving and loading a program add to the peak memory, beyond its weights.

The weights are on the GPU if there is one. It fails if a step adds a quarter of their size, on the
host and the GPU together.
"""

import argparse
import gc
import mmap
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import pipeline
from benchmarks.harness import positive, table
from pipeline.runtime import cuda

_WIDTH = 1024


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _measured(step: Callable[[], Any], on_gpu: bool) -> tuple[Any, list[int], float]:
    """The result, how far the host's and the GPU's memory rose, and the seconds."""
    gc.collect()
    samples, done = [_resident()], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(_resident())

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    sampler, start = threading.Thread(target=sample), time.monotonic()
    sampler.start()
    try:
        result = step()
    finally:
        done.set()
        sampler.join()
    gpu = torch.cuda.max_memory_allocated() - before if on_gpu else 0
    return result, [max(*samples, _resident()) - samples[0], gpu], time.monotonic() - start


def _export(rows: int, device: str) -> tuple[Any, Any, torch.Tensor]:
    """All the weights are one tensor, which is the worst case for a copy of one at a time."""
    model = torch.nn.Embedding(rows, _WIDTH, device=device).requires_grad_(False)
    index = torch.tensor([0, rows - 1], device=device)
    target = cuda.target_of(index.device.index) if index.is_cuda else "sm_90"
    return pipeline.export(model, (index,), target=target), model, index


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=positive, default=2048, help="of weights, in MiB")
    size, on_gpu = parser.parse_args().megabytes << 20, torch.cuda.is_available()
    program, model, index = _export(size // (4 * _WIDTH), "cuda" if on_gpu else "cpu")
    rows, worst = [], 0

    def record(name: str, step: Callable[[], Any], new_weights: int = 0) -> Any:
        nonlocal worst
        result, added, seconds = _measured(step, on_gpu)
        added[on_gpu] -= new_weights
        rows.append([name, *(f"{max(n, 0) / 2**20:.0f}" for n in added), f"{seconds:.1f}"])
        worst = max(worst, sum(max(n, 0) for n in added))
        return result

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pipeline")
        record("save", lambda: program.save(path))
        loaded = record("load", lambda: pipeline.load(path), size)
    assert torch.equal(loaded(index), model(index))
    state = {"weight": model.weight.neg_().cpu()}
    record("load_state_dict", lambda: loaded.load_state_dict(state))
    assert torch.equal(loaded(index), model(index))
    print(table([f"{size >> 20} MiB on {index.device}", "Host, MiB", "GPU, MiB", "Seconds"], rows))
    return int(4 * worst >= size)


if __name__ == "__main__":
    sys.exit(main())
