"""`pipeline.export` and the program that it makes."""

import copy
import threading

import pytest
import torch
from helpers import assert_equal
from torch._subclasses import FakeTensorMode
from torch.export import Dim

import pipeline
from pipeline import ir
from pipeline.errors import UnsupportedError

STRICT = {"fallback": "error", "interpret": True}


def scaled(x, y, *, factor=1):
    return {"sum": x + y * factor, "rest": (None, y[1:])}


def add(x, y):
    return x + y


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 4)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("shift", torch.ones(4), persistent=False)

    def forward(self, x):
        self.calls.add_(1)
        return self.linear(x).relu() * self.calls + self.shift


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_kernels_need_no_gpu(target):
    program = pipeline.export(add, (torch.ones(64), torch.ones(64)), target=target, options=STRICT)
    (kernel,) = program.kernels
    assert f".target {target}" in kernel.ptx and kernel.name in kernel.ttir
    assert kernel.binary.startswith(b"\x7fELF") and kernel.bytes_moved == 3 * 64 * 4
    assert program.fallbacks == []


def test_the_ir_has_names_and_a_view_but_kernels_keep_their_text():
    program = pipeline.export(add, (torch.ones(8), torch.ones(8)), options=STRICT)
    assert '%load = "kern.load"(%arg0, %axis0, %true)' in program.ir(after="fuse")
    assert "%load = kern.load %arg0[%axis0]" in program.ir(after="fuse", readable=True)
    for stage in ("import", "bufferize", "tile", "lower-indices", "lower-to-ttir"):
        view = program.ir(after=stage, readable=True)
        assert "does not parse" in view and '"' not in view and ": i64" not in view
    assert "%load" not in program.kernels[0].ttir


def test_the_ir_of_each_stage_parses():
    program = pipeline.export(add, (torch.ones(8), torch.ones(8)), options=STRICT)
    marks = {"import": "graph.", "bufferize": "host.launch", "tile": "kern.lane"}
    for stage, mark in (*marks.items(), ("lower-to-ttir", "tt.func")):
        assert mark in program.ir(after=stage)
        with ir.session():
            ir.verify(ir.parse(program.ir(after=stage)))
    with pytest.raises(ValueError, match="unknown stage 'fuze'; the stages are import"):
        program.ir(after="fuze")


def test_keywords_constants_and_nested_outputs(device):
    x, y = torch.randn(5, device=device), torch.randn(5, device=device)
    program = pipeline.export(scaled, (x,), {"y": x, "factor": 2}, options=STRICT)
    torch.testing.assert_close(program(x, factor=2, y=y), scaled(x, y, factor=2))
    with pytest.raises(ValueError, match="'factor' was exported as the constant 2, not 3"):
        program(x, y=y, factor=3)
    with pytest.raises(TypeError, match="the program takes"):
        program(x, y)


def test_parameters_and_mutated_buffers(device):
    model, x = Counter().to(device), torch.randn(3, 8, device=device)
    reference = copy.deepcopy(model)
    program = pipeline.export(model, (x,), options=STRICT)
    for _ in range(2):
        assert_equal(program(x), reference(x))
    assert model.calls == 2 and not program(x).requires_grad


def test_dynamic_sizes_and_checked_inputs(device):
    def rows(count, columns=4, **settings):
        return torch.randn(count, columns, device=device, **settings)

    batch = {0: Dim("batch", max=16)}
    program = pipeline.export(add, (rows(3), rows(3)), None, (batch, batch), options=STRICT)
    for x, y in [(rows(1), rows(1)), (rows(16), rows(4, 16).t()), (rows(2), rows(1).expand(2, 4))]:
        assert_equal(program(x, y), x + y, exact=True)
    bad = [
        (ValueError, r"'y' must be a float32 tensor of shape \(3, 4\)", rows(3), rows(5)),
        (ValueError, "not a float64 tensor", rows(3), rows(3, dtype=torch.float64)),
        (ValueError, r"<= 16, but .* dimension 0 of input 'x'\) is 17", rows(17), rows(17)),
        (ValueError, "'x' must have 2 dimensions", rows(3)[0], rows(3)),
        (TypeError, "'y' must be a plain, dense tensor, not a value of type int", rows(3), 1),
    ]
    for error, message, *inputs in bad:
        with pytest.raises(error, match=message):
            program(*inputs)


def test_an_input_is_mutated_in_any_strides_but_not_through_an_alias(device):
    def accumulate(total, x):
        total.add_(x.t())
        return x * 2

    total, x = (torch.randn(4, 4, device=device) for _ in range(2))
    program = pipeline.export(accumulate, (total, x), options=STRICT)
    expected = total.t() + x.t()
    program(total.t(), x)
    assert_equal(total.t(), expected, exact=True)
    with pytest.raises(ValueError, match="shares memory"):
        program(total, total)


def test_an_expanded_example_does_not_stand_for_a_full_tensor(device):
    x = torch.randn(3, 4, device=device)
    program = pipeline.export(add, (x[:1].expand(3, 4), x), options=STRICT)
    with pytest.raises(ValueError, match="elements share memory"):
        program(x, x)


def test_a_program_from_the_cpu_runs_attention_on_any_device(device):
    def attend(q, k):
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True) + 1

    q, k = torch.randn(1, 2, 8, 16), torch.randn(1, 2, 8, 16)
    program = pipeline.export(attend, (q, k), options=STRICT)
    assert "aten.scaled_dot_product_attention.default" in program.ir()
    q, k = q.to(device), k.to(device)
    assert_equal(program(q, k), attend(q, k))


def test_a_refusal_names_the_line_of_a_plain_function():
    def spectrum(x, *, scale=2):
        return torch.fft.rfft(x * scale)

    line = spectrum.__code__.co_firstlineno + 1
    with pytest.raises(UnsupportedError, match=rf"fft.*test_export.py:{line}"):
        pipeline.export(spectrum, (torch.ones(8),), options={"fallback": "error"})


def test_a_meta_example_stands_for_a_tensor_beside_the_weights(device):
    model, x = torch.nn.LayerNorm(8, device=device), torch.randn(4, 8, device=device)
    program = pipeline.export(model, (x.to("meta"),), options=STRICT)
    assert program.kernels
    assert_equal(program(x), model(x))


def test_cpu_examples_give_the_kernels_that_gpu_examples_give():
    def network(x, weight, bias):
        x = torch.nn.functional.conv2d(x, weight, bias, padding=1).relu()
        return torch.nn.functional.conv2d(x, weight, bias, padding=1).relu()

    def examples(device):
        shapes = (8, 64, 32, 32), (64, 64, 3, 3), (64,)
        return tuple(torch.empty(shape, dtype=torch.float16, device=device) for shape in shapes)

    with FakeTensorMode():
        on_gpu = examples("cuda")
    from_gpu, from_cpu = (pipeline.export(network, given) for given in (on_gpu, examples("cpu")))
    assert [k.name for k in from_cpu.kernels] == [k.name for k in from_gpu.kernels]


def test_exports_from_two_threads_leave_pytorch_as_it_was(device):
    x, dispatch, results = torch.ones(4, device=device), FakeTensorMode.dispatch, {}
    began, ended = threading.Event(), threading.Event()

    def second(x):
        began.set()
        ended.wait(1)
        return x * 3

    def first(x):
        other.start()
        began.wait(1)  # in vain, since exports take turns
        return x + 1

    def export(function):
        results[function] = pipeline.export(function, (x,), options=STRICT)

    other = threading.Thread(target=export, args=(second,))
    export(first)
    ended.set()
    other.join()
    assert FakeTensorMode.dispatch is dispatch
    assert results[first](x).tolist() == [2] * 4 and results[second](x).tolist() == [3] * 4
