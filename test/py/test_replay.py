"""`mode="reduce-overhead"`. Without a GPU, a stand-in captures the interpreter's launches."""

import ctypes
import logging
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import needs_gpu
from helpers import recording as compiled_graphs
from torch.testing import assert_close

import pipeline
from pipeline import torch_private
from pipeline.runtime import capturable, cuda, recording, replay
from pipeline.runtime.graph import CompiledGraph
from pipeline.runtime.kernel import Kernel


def compiled(function, dynamic=False, fallback="error"):
    options = {"mode": "reduce-overhead", "fallback": fallback}
    return pipeline.compile(function, fullgraph=True, dynamic=dynamic, options=options)


def install_stand_in(monkeypatch):
    """Like a CUDA graph, it keeps addresses and scalars, and its pool; not the tensors."""
    active, interpret, empty = [], Kernel.interpret, torch_private.empty_strided_cpu

    class Graph:
        def __init__(self, function, draws):
            self.launches, self.pool = [], []
            active.append(self)
            try:
                function()
            finally:
                active.pop()
            self.bytes = sum(storage.nbytes() for storage in self.pool)

        def replay(self):
            for launch in self.launches:
                interpret(*launch)

        def wait_for(self, stream):
            pass

        @staticmethod
        def budget(device):
            return 1 << 30

    def by_address(x):
        storage = x.untyped_storage()
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        return torch.frombuffer(memory, dtype=x.dtype).as_strided(
            x.shape, x.stride(), x.storage_offset()
        )

    def launch(kernel, buffers, scalars):
        if not active:
            return interpret(kernel, buffers, scalars)
        active[0].launches.append((kernel, list(map(by_address, buffers)), scalars))

    def allocate(*layout):
        x = empty(*layout)
        if active:
            active[0].pool.append(x.untyped_storage())
        return recording._apart(x) if active else x

    monkeypatch.setattr(recording, "CudaGraph", Graph)
    monkeypatch.setattr(recording.Recording, "_graph_skips", lambda *_: False)
    monkeypatch.setattr(Kernel, "interpret", launch)
    monkeypatch.setattr(CompiledGraph, "replaying_entry", lambda g, *_: g._replaying(g.entry(), 0))
    monkeypatch.setattr(cuda, "is_capturing", lambda: False)
    monkeypatch.setattr(torch_private, "empty_strided_cpu", allocate)
    monkeypatch.setattr(torch_private, "current_cuda_device", lambda: 0)
    monkeypatch.setattr(torch_private, "current_raw_stream", lambda _: 0)


@pytest.fixture(autouse=True)
def seen(monkeypatch, device, caplog):
    """Lists the recording of each replay. Tensors of over 1 KB count as large."""
    if device == "cpu":
        install_stand_in(monkeypatch)
    seen = SimpleNamespace(replays=[], log=caplog)
    original = recording.Recording.replay

    def counted(self, arguments):
        seen.replays.append(self)
        return original(self, arguments)

    monkeypatch.setattr(recording.Recording, "replay", counted)
    monkeypatch.setattr(recording, "_SMALL_OUTPUT_BYTES", 1024)
    monkeypatch.setattr(replay, "_SMALL_INPUT_BYTES", 1024)
    caplog.set_level(logging.DEBUG, replay.log.name)  # a failure shows this log
    return seen


def scale(x, w):
    return (x * w).sin()


def test_the_usual_loop_alternates_between_two_recordings(device, seen):
    fast, w = compiled(scale), torch.randn(16, 64, device=device)
    for x in [torch.randn(64, device=device) for _ in range(10)]:
        out = fast(x, w)
        assert_close(out, scale(x, w))
    assert (len(seen.replays), len(set(seen.replays))) == (9, 2)
    assert [len(made._inputs) for made in set(seen.replays)] == [1, 1]


@pytest.mark.parametrize(
    "keep", [lambda y: y, lambda y: y[3].detach(), torch.Tensor.untyped_storage]
)
def test_no_output_is_overwritten(device, seen, keep):
    def read(kept):
        return kept if torch.is_tensor(kept) else torch.empty(0, device=device).set_(kept)

    fast, w = compiled(scale), torch.randn(16, 64, device=device)
    inputs = torch.randn(8, 64, device=device).unbind()
    kept = [keep(fast(x, w)) for x in inputs]
    assert len(seen.replays) == 3 and "still in use" in seen.log.text
    seen.replays.clear()
    torch._dynamo.reset()  # the outputs outlive their recordings
    for x, out in zip(inputs, kept):
        assert_close(read(out), read(keep(scale(x, w))))


def test_small_outputs_may_be_kept_and_aliases_follow_the_arguments(device, seen):
    def function(x, n):
        y = x.sum(0) * n
        return y, y[2:], x[1].view(torch.int32), x, n + 1

    fast = compiled(function, dynamic=True)
    inputs = [torch.randn(4, 8, device=device) for _ in range(6)]
    numbers = [3, 3, 3, 5, 5, 3]
    for x, n, out in zip(inputs, numbers, [fast(*pair) for pair in zip(inputs, numbers)]):
        assert_close(out, function(x, n))
        assert out[1].data_ptr() == out[0].data_ptr() + 8 and out[2].data_ptr() == x[1].data_ptr()
    assert (len(seen.replays), len(set(seen.replays))) == (4, 2)


def test_a_small_output_is_copied_whole_beside_a_view_of_a_wider_dtype(device, seen):
    def function(x):
        y = x + 1
        return y[:4].view(torch.int32), y

    fast, x = compiled(function), torch.arange(7, dtype=torch.uint8, device=device)
    for _ in range(3):
        assert_close(fast(x.add_(10)), function(x))
    assert len(seen.replays) == 2


def test_weights_and_caches_are_not_copied_when_one_graph_serves_many_blocks(device, seen):
    def block(x, weight, table, cache):
        cache.add_(x)
        return (x * weight + table.sum(0) + cache).tanh()

    def state():
        torch.manual_seed(1)
        shapes = [(64,), (16, 64), (64,)]
        blocks = [[torch.randn(shape, device=device) for shape in shapes] for _ in range(3)]
        return [(torch.nn.Parameter(w, False), table, cache) for w, table, cache in blocks]

    fast, ours, theirs = compiled(block), state(), state()
    history = []
    for _ in range(5):
        seen.replays.clear()
        x = y = torch.randn(64, device=device)
        for mine, other in zip(ours, theirs):
            history.append(x := fast(x, *mine))
            y = block(y, *other)
        assert_close((x, ours), (y, theirs), rtol=1e-4, atol=1e-4)
    assert [len(made._inputs) for made in seen.replays] == [1, 1, 1]


def test_a_replayed_backward_pass_follows_which_outputs_are_used(device, seen):
    def function(x):
        return x.sum(), x.abs().sum().log()

    fast = compiled(function)
    for step in range(12):
        is_used = step % 3 == 2
        x = torch.full((8,), float(is_used), device=device, requires_grad=True)
        losses = (sum(each(x)[: 1 + is_used]) for each in (fast, function))
        assert_close(*(torch.autograd.grad(loss, x) for loss in losses))
    assert len(seen.replays) > 12


def test_training_replays_both_graphs_and_copies_no_activation(device, seen):
    def loss_of(x, w):
        return ((x * w).softmax(-1) * x).sum(0).exp().sum()

    w = torch.nn.Parameter(torch.randn(16, 64, device=device))
    fast, reference = compiled(loss_of), torch.nn.Parameter(w.detach().clone())
    for step, x in enumerate([torch.randn(64, device=device) for _ in range(9)]):
        seen.replays.clear()
        for function, weight in ((fast, w), (loss_of, reference)):
            if step % 3 == 0:
                weight.grad = None
            (
                function(x, weight) + function(-x, weight) if step == 4 else function(x, weight)
            ).backward()
        assert_close(w.grad, reference.grad, rtol=1e-4, atol=1e-4)
    assert len(seen.replays) == 2
    assert all(x.nbytes <= 1024 for made in seen.replays for _, x in made._inputs)


def test_a_replayed_output_is_borrowed_without_a_copy(device, seen):
    first, second = compiled(lambda x: x * 2), compiled(lambda x: (x + 1).sin())
    x = torch.randn(130, 128, device=device, requires_grad=True)
    for _ in range(3):
        between = y = None
        y = second(between := first(x))
    assert recording.is_lent(between)
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors] == [between.data_ptr()]


def test_recordings_are_bounded_and_idle_ones_give_way(device, seen, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_SIGNATURES", 2)
    monkeypatch.setattr(replay, "_IDLE_CALLS", 12)
    fast = compiled(lambda x: x + 1, dynamic=True)
    inputs = [torch.randn(size, device=device) for size in (9, 10, 11, 12)]
    for x in inputs * 4:
        assert_close(fast(x), x + 1)
    assert len(set(seen.replays)) == 2 and "too many recordings" in seen.log.text
    for _ in range(14):
        assert_close(fast(inputs[3]), inputs[3] + 1)
    assert len(set(seen.replays)) == 3


def test_threads_and_streams(device, seen):
    # With `dynamic` or `fullgraph`, each call changes Dynamo's settings, and threads restore them
    # out of order. The count of replays shows that the graph is whole.
    fast = pipeline.compile(scale, options={"mode": "reduce-overhead", "fallback": "error"})
    w = torch.randn(16, 64, device=device)
    inputs, results = torch.randn(3, 6, 64, device=device), {}
    fast(inputs[0, 0].clone(), w)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            outputs = torch.stack([fast(x.clone(), w).clone() for x in inputs[number]])
            results[number] = outputs.cpu()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    if device == "cuda":
        torch.cuda.synchronize()
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for number in range(3):
        assert_close(results[number], scale(inputs[number, :, None], w).cpu())
    assert len(seen.replays) >= 9


def test_a_replay_waits_for_the_streams_that_an_output_was_recorded_on(device, seen, monkeypatch):
    waits, side = [], torch.Stream(device)
    monkeypatch.setattr(recording.CudaGraph, "wait_for", lambda _, stream: waits.append(stream))
    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", lambda *_: None, "CPU")
    fast, x, w = compiled(scale), torch.randn(64, device=device), torch.randn(16, 64, device=device)
    for step in range(5):
        out = fast(x, w)
        assert waits == [side] * (step >= 3)
        if step == 2:
            out[3:].record_stream(side)
        del out
    assert len(set(seen.replays)) == 1


@needs_gpu
def test_record_stream_protects_an_output_from_the_next_replay(seen):
    fast, side, copies = compiled(lambda x: x + 1), torch.cuda.Stream(), []
    x = torch.zeros(4096, device="cuda")
    for step in range(6):
        out = fast(x.fill_(step))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            copies.append(out.clone())
        out.record_stream(side)
        del out
    torch.cuda.synchronize()
    assert [copy.unique().tolist() for copy in copies] == [[step + 1] for step in range(6)]
    assert len(seen.replays) == 5


def test_a_recording_lends_gradients_once_in_a_backward_pass(device, seen, monkeypatch):
    monkeypatch.setattr(replay, "_SMALL_INPUT_BYTES", 1 << 20)
    fast, x = compiled(lambda x: x * 2), torch.ones(1024, device=device, requires_grad=True)
    for _ in range(4):
        loss, x.grad = (fast(fast(x * 3) * 3) * 3).sum(), None
        seen.replays.clear()
        loss.backward()
        assert x.grad.unique().tolist() == [108]
    assert len(seen.replays) == len(set(seen.replays)) == 2


def test_an_exported_program_still_checks_its_inputs(device, seen):
    x = torch.randn(4, 8, device=device)
    program = pipeline.export(lambda x: x.cos(), (x,), options={"mode": "reduce-overhead"})
    for _ in range(3):
        assert_close(program(x), x.cos())
    assert len(seen.replays) == 2
    with pytest.raises(ValueError, match="float32"):
        program(x.view(torch.int32))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0].sum(), "waits for the GPU"),
        (lambda x: x * x.sum().long().item(), "waits for the GPU"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "is run by the host"),
    ],
)
def test_what_needs_the_host_runs_uncaptured(device, seen, function, reason):
    fast, x = compiled(function, fallback="allow"), torch.randn(32, device=device)
    with compiled_graphs() as record:
        for _ in range(3):
            assert_close(fast(x.neg_()), function(x))
    graph = record.graphs[-1]
    assert reason in capturable.obstacle(graph.plan, graph.constants, graph.device)
    assert not seen.replays and reason in seen.log.text


@needs_gpu
def test_cpu_scalars_are_fresh(seen):
    fast, x, rate = compiled(lambda x, r: x * (r + 1)), torch.randn(8).cuda(), torch.tensor(0.0)
    for value in (1, 1, 1, 2, 3, 3, 3, 1):
        assert_close(fast(x, rate.fill_(value)), x * (value + 1))
    assert len(seen.replays) == 5


@needs_gpu
def test_random_numbers_differ_between_replays_and_follow_the_seed(seen):
    fast, x = compiled(lambda x: x + torch.rand_like(x)), torch.zeros(64, device="cuda")
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(torch.stack([fast(x) for _ in range(4)]))
    assert len(seen.replays) == 7 and len(runs[0].unique(dim=0)) == 4
    assert torch.equal(*runs)


@needs_gpu
def test_a_capture_that_fails_leaves_the_process_sound(seen):
    @torch.library.custom_op("replay_test::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        return x * x.max().item()

    waits.register_fake(torch.empty_like)
    fast, x = compiled(lambda x: waits(x + 1)), torch.randn(8, device="cuda")
    for _ in range(4):
        assert_close(fast(x), waits(x + 1))
    assert not seen.replays and "the capture failed" in seen.log.text
    other = compiled(lambda x: x - 1)
    for _ in range(3):
        assert_close(other(x.copy_(torch.randn_like(x))), x - 1)
    assert len(seen.replays) == 2
    torch.cuda.empty_cache()


@needs_gpu
def test_inside_a_users_own_capture(seen):
    fast, x = compiled(lambda x: x * 2), torch.ones(8, device="cuda")
    for _ in range(3):
        fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fast(x)
    x.fill_(3)
    graph.replay()
    assert out.tolist() == [6] * 8 and len(seen.replays) == 2


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_and_a_convolution_train_as_they_do_uncaptured(seen, dtype):
    def train(mode):
        torch.manual_seed(0)
        torch._dynamo.reset()
        layer = torch.nn.TransformerEncoderLayer(64, 2, 128, dropout=0, batch_first=True)
        model = torch.nn.Sequential(torch.nn.Conv1d(16, 16, 1), torch.nn.BatchNorm1d(16), layer)
        fast = pipeline.compile(model.to("cuda", dtype), fullgraph=True, mode=mode)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(8):
            seen.replays.clear()
            x = torch.randn(4, 16, 64, device="cuda", dtype=dtype)
            losses.append((fast(x) - x).float().square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    assert_close(train("default"), train("reduce-overhead"), rtol=1e-2, atol=0)
    assert len(seen.replays) == 2


@pytest.mark.parametrize("width", [4, 512], ids=["copied", "lent"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_autograd_sees_a_write_through_another_replayed_output(device, seen, dtype, width):
    fast = compiled(lambda x: ((y := x * 2)[1].view(dtype)[1:], y))
    x = torch.randn(2, width, device=device)
    for _ in range(3):
        row, y = fast(x)
        assert_close((row, y), ((x[1] * 2).view(dtype)[1:], x * 2))
        loss = (y * torch.ones_like(y, requires_grad=True)).sum()
        row.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert seen.replays
