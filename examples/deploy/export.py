"""Exports a transformer's MLP block as a C library, with eager's results to compare against.

python examples/deploy/export.py build/mlp
cmake -S examples/deploy -B build/deploy -DPROGRAM=$PWD/build/mlp
cmake --build build/deploy && build/deploy/run_mlp build/mlp
"""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

import pipeline

WIDTH, HIDDEN, BATCHES = 512, 1408, (1, 37, 256)


@triton.autotune(
    [triton.Config({"BLOCK": 256}, num_warps=2), triton.Config({"BLOCK": 1024}, num_warps=4)],
    key=["count"],
)
@triton.jit
def cap_kernel(source, gate, result, count, limit, KIND: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, at < count).to(tl.float32)
    if gate is not None:
        x *= tl.load(gate + at, at < count)
    if KIND == "soft":
        x = x / (1 + tl.abs(x) / limit)
    tl.store(result + at, tl.minimum(tl.maximum(x, -limit), limit), at < count)


def soft_cap(x, limit):
    if not x.is_cuda and not torch.compiler.is_compiling():  # eager Triton needs a GPU
        return (x.float() / (1 + x.float().abs() / limit)).to(x.dtype)
    result, count = torch.empty_like(x), x.numel()
    launch = cap_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)]
    launch(x, None, result, count, limit, KIND="soft")
    return result


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(WIDTH, eps=1e-6)
        self.gate = torch.nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = torch.nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = torch.nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        hidden = torch.nn.functional.silu(self.gate(normed)) * self.up(normed)
        return x + self.down(soft_cap(hidden, 0.5))


@torch.no_grad()
def main(folder):
    device, target = "cpu", "sm_90"
    if torch.cuda.is_available():
        device, target = "cuda", "sm_{}{}".format(*torch.cuda.get_device_capability())
    torch.manual_seed(0)
    block = Block().to(device)
    inputs = [torch.randn(batch, WIDTH, device=device) for batch in BATCHES]
    shapes = ({0: torch.export.Dim("batch", max=4096)},)
    program = pipeline.export(block, (inputs[-1],), dynamic_shapes=shapes, target=target)
    program.save_c(folder, name="mlp")
    for x in inputs:
        x.cpu().numpy().tofile(folder / f"input_{len(x)}.bin")
        block(x).cpu().numpy().tofile(folder / f"eager_{len(x)}.bin")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
