"""Collectives, DDP and FSDP2: on two gloo processes, and with NCCL where there is a GPU.

Each rank runs this file as a script.
"""

import os
import subprocess
import sys
from copy import deepcopy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from helpers import assert_equal, recording
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import pipeline

OPTIONS = {"fallback": "error"}


def traced_collectives(device):
    def fn(x, state):
        sent = x.sin()
        gathered = collectives.all_gather_tensor(sent, 0, dist.group.WORLD)
        total = (x * 2).t().contiguous()
        dist.all_reduce(total)
        scattered = collectives.reduce_scatter_tensor(gathered + 1, "sum", 0, dist.group.WORLD)
        dist.all_reduce(state, dist.ReduceOp.MAX)
        return total.cos(), scattered * sent, gathered.sum(0)

    torch.manual_seed(dist.get_rank())
    x, state = torch.randn(4, 6, device=device), torch.randn(5, device=device)
    wanted_state = state.clone()
    expected = fn(x, wanted_state)
    with recording() as record:
        results = pipeline.compile(fn, fullgraph=True, options=OPTIONS)(x, state)
    for got, want in zip((*results, state), (*expected, wanted_state)):
        assert_equal(got, want)
    started = [target.split(".")[1] for target in record.calls if "wait_tensor" not in target]
    assert started == [
        "all_gather_into_tensor",
        "all_reduce",
        "reduce_scatter_tensor",
        "all_reduce",
    ]
    assert len(record.calls) == 2 * len(started)


def with_ddp(model, device, compile):
    # Small buckets make Dynamo split the graph, so that transfers overlap the backward pass.
    return compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def with_fsdp(model, device, compile):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for number, block in enumerate(model):
        model[number] = fully_shard(compile(block), mesh=mesh)
    return fully_shard(model, mesh=mesh)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.up, self.down = nn.Linear(16, 8192), nn.Linear(8192, 16)  # a bucket of DDP's

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def training(parallel, device):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 16, device=device)).square().mean().backward()
            optimizer.step()
        return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]

    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block()).to(device)
    expected = train(parallel(deepcopy(model), device, lambda module: module))
    with recording() as record:
        actual = train(parallel(model, device, pipeline.compile(options=OPTIONS)))
    assert record.kernels and len(record.graphs) >= 2
    for got, want in zip(actual, expected, strict=True):
        assert_equal(got, want)


def collectives_between_the_passes(device):
    """They write to an input that eager does not save, and leave its version as it is."""
    size, fast = dist.get_world_size(), pipeline.compile(lambda x: (x + 1).sin(), options=OPTIONS)
    for write in (
        dist.all_reduce,
        lambda x: dist.broadcast(x, 0),
        lambda x: dist.all_to_all_single(x, torch.ones_like(x)),
    ):
        x = (torch.randn(4 * size, device=device) + dist.get_rank()).requires_grad_()
        slope, y = (x.detach() + 1).cos(), fast(x)
        write(x.detach())
        y.sum().backward()
        assert_equal(x.grad, slope)


def an_unused_sharded_output(device):
    def fn(x, w):
        scores = x @ w  # a partial sum on each rank
        return (scores + 1).sin().sum().full_tensor(), scores, x.exp()

    def gradients(function):
        torch.manual_seed(0)
        leaves = [
            distribute_tensor(torch.randn(4, 4, device=device), mesh, [Shard(dim)]).requires_grad_()
            for dim in (1, 0)
        ]
        return [x.full_tensor() for x in torch.autograd.grad(function(*leaves)[0], leaves)]

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    fast = pipeline.compile(fn, fullgraph=True, options=OPTIONS)
    torch.testing.assert_close(gradients(fast), gradients(fn))


def run_rank(device, store, rank, size):
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        f"file://{store}",
        timedelta(seconds=120),
        world_size=int(size),
        rank=int(rank),
    )
    traced_collectives(device)
    collectives_between_the_passes(device)
    an_unused_sharded_output(device)
    for parallel in (with_ddp, with_fsdp):
        torch._dynamo.reset()
        training(parallel, device)
    dist.destroy_process_group()


@pytest.mark.parametrize("device, size", [("cpu", 2), ("cuda", 1)])
def test_collectives_ddp_and_fsdp(device, size, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, __file__, device, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank), str(size)], env=env) for rank in range(size)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
