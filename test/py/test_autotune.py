"""`mode="max-autotune"`: its logic, with stand-ins for the driver and the timer, and on a GPU."""

import logging
from types import SimpleNamespace

import pytest
import torch
from helpers import check, needs_gpu
from test_runtime import buffer, driver, graph_of  # noqa: F401

from pipeline import InternalError, symbolic
from pipeline.dialects.kern import Facts
from pipeline.runtime import autotune, cuda
from pipeline.runtime.kernel import Kernel, Variant
from pipeline.targets.binary import Binary


@pytest.fixture
def timer(driver, monkeypatch, tmp_path):  # noqa: F811
    """Schedules are told apart by their threads. `ms` has the time of each."""
    seen = SimpleNamespace(ms={}, trials=[], capturing=False, lowered=[], driver=driver)

    def time(launcher, launches, trial):
        threads = [cuda._GEOMETRY.unpack(launch.geometry)[3] for launch in launches]
        seen.trials.append(threads)
        return [seen.ms.get(count, 1.0) for count in threads]

    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "times_of", time)
    monkeypatch.setattr(cuda, "name_of", lambda _: "a GPU")
    monkeypatch.setattr(cuda, "is_capturing", lambda: seen.capturing)
    return seen


def tuned_entry(timer, threads=(32, 64, 32, 128, None), keyed=()):
    """A kernel that reads `x[:-4]` and writes `x[4:]`. A schedule of None does not compile."""

    def schedule(count):
        def lower(facts):
            timer.lowered.append(count)
            if count is None:
                raise InternalError("no such schedule")
            binaries = {"sm_90": Binary("k", "", b"", count, 0)}
            signature = ("!tt.ptr<f32>", "!tt.ptr<f32>", "i32", "f32")
            grid = symbolic.parse_list("a2")
            return Variant(f"{count} {facts}", signature, grid, 1, None, binaries)

        return lower

    def write(b, x, scale):
        tail = b.value("host.view", [x], buffer("s0 - 4", "1"), offset="4")
        b.op("host.launch", [x, tail], attributes={"kernel": "k", "scalars": "s0 - 4, f0"})
        return []

    types = ("!kern.ptr<f32>", "!kern.ptr<f32>", "index", "f32")
    facts = (Facts(16), Facts(16), Facts.of_size(20), Facts())
    first, *others = map(schedule, threads)
    kernel = Kernel("k", 0, 0, "sm_90", types, facts, first, written=(1,), alternatives=others)
    kernel.keyed = keyed
    graph = graph_of([buffer("s0", "1"), '!host.scalar<"f0">'], write, kernels={"k": kernel})
    return graph.entry(torch.device("cuda:0"))


def last_threads(timer):
    return timer.driver.launches[-1][0][3]


def test_a_bug_in_one_schedule_is_told(timer, caplog):
    tuned_entry(timer)
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "schedule 4 of" in warning.message and "no such schedule" in warning.message


def test_the_fastest_distinct_schedule_is_timed_once_for_each_variant(timer):
    timer.ms = {64: 0.5}
    run, x = tuned_entry(timer), torch.ones(100)
    for size in (24, 24, 25, 4):
        run([x[:size], 1.0])
    assert timer.trials == [[32, 64, 128]] and last_threads(timer) == 64
    timer.ms = {128: 0.995}  # within the noise
    run([x, 1.0])
    assert len(timer.trials) == 2 and last_threads(timer) == 32


def test_each_value_of_a_key_has_its_own_winner(timer):
    x, fastest = torch.ones(100), {24: 64, 25: 128, 26: 32}
    for run in (tuned_entry(timer, keyed=(2,)), tuned_entry(timer, keyed=(2,))):
        for size, threads in [*fastest.items()] * 2:
            timer.ms = {threads: 0.5}
            run([x[:size], 1.0])
            assert last_threads(timer) == threads
    assert timer.trials == [[32, 64, 128]] * 3  # the second entry reads the disk


def test_trials_write_to_a_copy_with_the_same_alignment_and_overlap(timer):
    x = torch.ones(25)[1:]
    tuned_entry(timer)([x, 1.0])
    *trials, real = [arguments[:2] for _, _, arguments, _ in timer.driver.launches]
    assert real == [x.data_ptr(), x.data_ptr() + 16] and len(trials) == 3
    for source, target in trials:
        assert source != real[0] and source % 16 == 4 and target == source + 16


def test_the_choice_comes_from_the_disk_next_time(timer):
    timer.ms = {128: 0.5}
    tuned_entry(timer)([torch.ones(24), 1.0])
    timer.lowered.clear()
    tuned_entry(timer)([torch.ones(24), 1.0])
    assert (len(timer.trials), timer.lowered, last_threads(timer)) == (1, [32, 128], 128)


def test_tuning_waits_for_the_end_of_a_capture(timer):
    timer.ms, timer.capturing = {64: 0.5}, True
    run = tuned_entry(timer)
    run([torch.ones(24), 1.0])
    assert (timer.trials, len(timer.driver.launches), last_threads(timer)) == ([], 1, 32)
    timer.capturing = False
    run([torch.ones(24), 1.0])
    assert last_threads(timer) == 64


def test_a_schedule_that_cannot_launch_is_left_out(timer):
    timer.driver.statuses += [0, 701]
    tuned_entry(timer)([torch.ones(24), 1.0])
    assert timer.trials == [[32, 128]]


def test_mutated_inputs_and_atomics_are_updated_once(device, caplog, monkeypatch, tmp_path):
    def step(x, total, index, counts):
        x.mul_(2)
        total.index_add_(0, index, counts)
        return x.softmax(-1), index.add_(1)

    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))
    rows = 4096 if device == "cuda" else 8
    x, total = torch.randn(rows, 512, device=device), torch.zeros(9, dtype=int, device=device)
    index, counts = torch.randint(9, (2, rows * 16), device=device)
    with caplog.at_level(logging.INFO, autotune.log.name):
        options = {"mode": "max-autotune-no-cudagraphs"}
        record = check(step, x, total, index.clone(), counts.clone(), options=options)
    assert all(len(k.alternatives) == 5 and k.written for k in record.kernels)
    if device == "cuda":
        assert all(kernel.tuned for kernel in record.kernels), caplog.text
        assert "takes schedule" in caplog.text and "cannot run" not in caplog.text, caplog.text


@needs_gpu
def test_training_with_tuning_and_cuda_graphs():
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.LayerNorm(256)).cuda()
    x = torch.randn(512, 256, device="cuda")
    check(model, x, backward=True, options={"mode": "max-autotune"})
