"""The host code that runs a graph, from hand-written `host` IR."""

import ctypes
import struct
import threading
from types import SimpleNamespace

import pytest
import torch

from pipeline import PipelineError, UnsupportedError, ir, symbolic, torch_private
from pipeline.dialects.kern import Facts
from pipeline.runtime import cuda
from pipeline.runtime.codegen import Contract
from pipeline.runtime.graph import CompiledGraph
from pipeline.runtime.kernel import Kernel, Variant
from pipeline.runtime.plan import read_plan
from pipeline.targets.binary import Binary

CPU = torch.device("cpu")


def buffer(shape, strides, dtype="f32"):
    return f'!host.buffer<"{shape}", "{strides}", {dtype}, "cpu">'


def graph_of(arguments, write, contract=None, kernels=None, constants=None):
    """`write(builder, *arguments)` builds the function's body and returns its results."""
    with ir.session():
        module = ir.new_module()
        top = ir.Builder(module.body)
        main = top.op("func.func", attributes={"sym_name": "main"}, regions=1)
        block = top.block(main, arguments)
        build = ir.Builder(block)
        build.op("func.return", write(build, *block.arguments))
        plan = read_plan(main)
    return CompiledGraph(plan, kernels or {}, constants or {}, contract or Contract(), CPU)


def call(build, target, operands, results, arguments='[[{"operand": 0}], {}]', writes=()):
    attributes = {"target": target, "kind": "fallback", "arguments": arguments, "writes": writes}
    return build.op("host.call", operands, results, attributes).results


def test_symbols_are_solved_from_sizes_and_scalars():
    def write(b, *_):
        return [b.value("host.alloc", [], buffer("s0, s1, s2", "1, s0, s0*s1"))]

    types = [buffer("s0*s2, 2*s1 + 1", "2*s1 + 1, 1"), '!host.scalar<"s0">']
    arguments = [torch.empty(12, 11), 3]
    (out,) = graph_of(types, write).entry()(arguments)
    assert (out.shape, out.stride(), arguments) == ((3, 5, 4), (1, 3, 15), [])


def test_a_symbol_that_nothing_shows_is_an_error():
    graph = graph_of([], lambda b: [b.value("host.alloc", [], buffer("s7", "1"))])
    with pytest.raises(UnsupportedError, match="s7"):
        graph.entry()


def test_views_start_from_their_source_and_may_change_type():
    def write(b, x):
        same = b.value("host.view", [x], buffer("2", "2"), offset="1")
        return [same, b.value("host.view", [x], buffer("4", "1", "i16"), offset="2")]

    x = torch.arange(8.0)[3:]
    same, halves = graph_of([buffer("5", "1")], write).entry()([x])
    assert same.tolist() == [4, 6] and halves.data_ptr() == x[1:].data_ptr()
    assert torch.equal(halves, x[1:3].view(torch.int16))


def test_a_result_gets_the_strides_of_its_type():
    def write(b, x):
        return call(b, "aten.neg.default", [x], [buffer("2, 1, 3", "1, 77, 2")])

    x = torch.randn(2, 1, 3)
    (out,) = graph_of([buffer("2, 1, 3", "3, 3, 1")], write).entry()([x])
    assert out.stride() == (1, 77, 2) and torch.equal(out, -x)


def test_a_result_of_the_wrong_size_is_never_read():
    def write(b, x):
        (result,) = call(b, "shorten", [x], [buffer("4", "1")])
        return [b.value("host.view", [result], buffer("2", "1"), offset="2")]

    graph = graph_of([buffer("4", "1")], write, constants={"shorten": lambda x: x[:2].clone()})
    with pytest.raises(PipelineError, match=r"shorten returned .* shape \(2,\)"):
        graph.entry()([torch.ones(4)])


def test_an_unguarded_input_is_laid_out_again_and_written_back():
    def write(b, x):
        row = b.value("host.view", [x], buffer("3", "1"), offset="3")
        call(b, "aten.neg_.default", [row], [], writes=[0])
        b.op("host.free", [x, row])
        return []

    graph = graph_of([buffer("2, 3", "3, 1")], write, Contract({0: "x"}, frozenset([0])))
    x = torch.arange(6.0).view(3, 2).t()
    graph.entry()([x])
    assert x.tolist() == [[0, 2, 4], [-1, -3, -5]]


# The GPU's launch path, against a stand-in for the driver that reads what the real one would.


@pytest.fixture
def driver(monkeypatch):
    seen = SimpleNamespace(launches=[], statuses=[], contexts=0)

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
    def launch(config, function, parameters, extra):
        slots = (ctypes.c_void_p * 6).from_address(parameters)
        values = [
            struct.unpack(f, ctypes.string_at(p, struct.calcsize(f)))
            for f, p in zip("PPifPP", slots)
        ]
        fields = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        seen.launches.append((fields, function, [value for (value,) in values], extra))
        return seen.statuses.pop(0) if seen.statuses else 0

    def enter_context(_):
        seen.contexts += 1

    library = SimpleNamespace(cuLaunchKernelEx=launch, cuGetErrorString=lambda *_: 0)
    monkeypatch.setattr(cuda, "driver", lambda: library)
    monkeypatch.setattr(cuda, "target_of", lambda _: "sm_90")
    monkeypatch.setattr(cuda, "_room", lambda _: (132, 228 << 10))
    monkeypatch.setattr(cuda, "_enter_context", enter_context)
    monkeypatch.setattr(cuda, "_load", lambda binary, _: ctypes.c_void_p(1 << 40))
    monkeypatch.setattr(cuda, "per_thread", cuda._PerThread())
    monkeypatch.setattr(torch.cuda, "device", lambda _: threading.Lock())
    monkeypatch.setattr(torch_private, "current_cuda_device", lambda: 0)
    monkeypatch.setattr(torch_private, "current_raw_stream", lambda _: 1 << 41)
    monkeypatch.setattr(torch_private, "empty_strided_cuda", torch_private.empty_strided_cpu)
    return seen


def launching_graph():
    def lower(facts):
        binaries = {"sm_90": Binary("k", "", b"", 128, 512, waits=True)}
        signature = ("!tt.ptr<f32>", "!tt.ptr<f32>", "i32", "f32")
        return Variant("", signature, symbolic.parse_list("(a2 + 7) // 8, 3"), 4, None, binaries)

    def write(b, x, scale):
        tail = b.value("host.view", [x], buffer("s0 - 4", "1"), offset="4")
        b.op("host.free", [x])
        out = b.value("host.alloc", [], buffer("s0 - 4", "1"))
        b.op("host.launch", [tail, out], attributes={"kernel": "k", "scalars": "s0 - 4, f0"})
        return [out]

    types = ("!kern.ptr<f32>", "!kern.ptr<f32>", "index", "f32")
    kernel = Kernel(
        "k", 0, 0, "sm_90", types, (Facts(16), Facts(16), Facts.of_size(20), Facts()), lower
    )
    graph = graph_of([buffer("s0", "1"), '!host.scalar<"f0">'], write, kernels={"k": kernel})
    return graph.entry(torch.device("cuda:0")), kernel


def test_a_launch_packs_its_geometry_stream_and_arguments(driver):
    (run, _), x = launching_graph(), torch.ones(24)
    (out,) = run([x, 0.5])
    config = (3, 3, 1, 128, 1, 1, 114 << 10, 1 << 41, ctypes.addressof(cuda._EARLY_START), 1)
    arguments = [x.data_ptr() + 16, out.data_ptr(), 20, 0.5, 0, 0]
    assert driver.launches == [(config, 1 << 40, arguments, None)]


def test_variants_follow_alignment_and_size_class(driver):
    (run, kernel), x = launching_graph(), torch.ones(64)
    for view in (x[:24], x[:25], x[4:28], x[1:25], x[:20], x[:4]):
        run([view, 1.0])
    found = [(facts[0].multiple, facts[2].multiple, facts[2].max) for facts in kernel.variants]
    assert found == [(16, 1, 32), (1, 1, 32), (16, 8, 16), (16, 1, 0)]
    assert len(driver.launches) == 5  # the empty grid is not launched


def test_each_thread_enters_the_context_once(driver):
    run, _ = launching_graph()
    run([torch.ones(24), 1.0])
    thread = threading.Thread(target=lambda: [run([torch.ones(24), 1.0]) for _ in range(2)])
    thread.start()
    thread.join()
    assert (len(driver.launches), driver.contexts) == (3, 2)


def test_a_failed_launch_raises_unless_the_context_was_the_cause(driver):
    run, _ = launching_graph()
    driver.statuses += [201, 0, 701]
    run([torch.ones(24), 1.0])
    assert driver.launches[0] == driver.launches[1]
    with pytest.raises(PipelineError, match="CUDA error 701 while launching k"):
        run([torch.ones(24), 1.0])
