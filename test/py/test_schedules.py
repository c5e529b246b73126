"""Every point of the space of schedules is right, and the model tells good ones from bad."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import check

import pipeline
from benchmarks import drawn
from pipeline.passes.tile import Tile
from pipeline.passes.tile.draft import Draft
from pipeline.passes.tile.schedules import by_rule
from pipeline.passes.tile.space import Space
from pipeline.passes.tile.streams import Traffic

PROGRAMS = {
    "permute": (lambda x: x.permute(2, 0, 3, 1).contiguous() * 2, (3, 19, 6, 5)),
    "shuffle": (lambda x: F.pixel_shuffle(x + 1, 2), (2, 12, 5, 7)),
    "stack": (lambda x: torch.stack((x, x * 2, -x), 2), (9, 35)),
    "window": (lambda x: F.max_pool2d(x, 3, 2, 1), (2, 3, 13, 11)),
    "stencil": (lambda x: F.avg_pool2d(x, 3, 1, 1) - x, (2, 3, 13, 11)),
    "ragged rows": (lambda x: x + x[0], (3, 515)),
    "in place": (lambda x: x.mul_(x.sum(1, keepdim=True)), (7, 19, 3)),
    "softmax": (lambda x: x.softmax(1), (5, 601)),
    "middle": (lambda x: x.max(1), (3, 77, 21)),
    "two axes": (
        lambda x: (x - x.mean((0, 2), keepdim=True)) * x.var((0, 2), keepdim=True),
        (6, 5, 28),
    ),
    "split": (lambda x: x.sum((0, 2)), (700, 2, 197)),
    "scan": (lambda x: x.cumsum(1), (5, 45, 3)),
    "gather": (lambda x: x.gather(1, x.long().abs()).sum(1), (19, 12)),
    "rows and columns": (lambda x: (x * x.sum(1, keepdim=True)).sum(0), (2000, 77)),
}


def wandering(seed):
    """A `Tile.schedule` that takes a random walk through the space."""
    rng = random.Random(seed)

    def schedule(self, kernel):
        draft = Draft(kernel, self.target)
        space, here = Space(draft, Traffic(kernel).streams), by_rule(draft)
        here = rng.choice([here, *filter(None, space.starts(here))])
        for _ in range(rng.randrange(8)):
            here = rng.choice([here, *filter(None, space.neighbours(here))])
        return here

    return schedule


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_schedule_gives_eagers_result(name, device, monkeypatch, tmp_path):
    fn, shape = PROGRAMS[name]
    for seed in range(2):
        torch._dynamo.reset()
        monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / str(seed)))
        monkeypatch.setattr(Tile, "schedule", wandering(f"{name} {seed}"))
        assert check(fn, torch.randint(-4, 5, shape, device=device).float()).kernels


def in_strips(self, kernel):
    draft = Draft(kernel, self.target)
    starts = filter(None, Space(draft, Traffic(kernel).streams).starts(by_rule(draft)))
    return next(s for s in starts if any(dim.tiles == 4 and dim.parts > 1 for dim in s.dims))


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_strip_loads_each_row_of_its_windows_once(device, monkeypatch, tmp_path, pool, layout):
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Tile, "schedule", in_strips)
    x = torch.randn(2, 4, 12, 8, device=device).contiguous(memory_format=layout)
    (variant,) = check(lambda x: pool(x, 3, 1, 1), x).variants
    copies = 1 + variant.ttir.count("scf.if")
    assert variant.ttir.count('"tt.load"') == copies * (4 + 2) * 3


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int32])
@pytest.mark.parametrize(("start", "loads"), [(0, 1), (1, 2)])
def test_interleaved_elements_load_as_one_word_where_it_is_aligned(device, dtype, start, loads):
    x = (torch.rand(1025, device=device) * 200).to(dtype)[start : start + 1024].view(32, 32)
    record = check(lambda x: x[:, ::2] - x[:, 1::2], x, exact=True)
    assert record.variants[-1].ttir.count('"tt.load"') == loads


def test_a_word_is_aligned_by_its_address_and_not_by_its_storage():
    memory = torch.arange(80, dtype=torch.int16)
    x = torch.from_numpy(memory.numpy()[1:])[7:71]
    compiled = pipeline.compile(lambda x: x[::2] * 3 + x[1::2], options={"interpret": True})
    assert torch.equal(compiled(x), x[::2] * 3 + x[1::2])


def test_a_seed_draws_every_family_and_the_same_programs():
    def shapes(seed):
        def meta(*shape, dtype, high=0):
            return torch.empty(shape, dtype=dtype, device="meta")

        built = (workload.build(meta) for workload in drawn.draw(seed, len(drawn.FAMILIES)))
        return [fn(*args).shape for fn, args in built]

    assert shapes(1) == shapes(1) != shapes(2)
