"""The summary that a report opens with, and `to_dict`."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import needs_gpu
from test_explain import flowed, line_of, normalize, normalize_inputs, saved
from torch.utils.flop_counter import FlopCounterMode

import pipeline
from pipeline.report import capture, times
from pipeline.runtime import autotune
from pipeline.targets.target import DEFAULT


@pytest.fixture
def estimated(monkeypatch):
    """Even on a GPU, no op is timed."""
    monkeypatch.setattr(times, "_gpu_of", lambda use: None)


def layers(x, w, small):
    for _ in range(3):
        x = (x @ w).tanh()
    little = torch.linalg.matrix_exp(small)
    return torch.linalg.matrix_exp(x[:64, :64]), little


def test_the_costliest_steps_and_fallbacks_come_first(device, estimated, tmp_path):
    x, w, small = (torch.randn(n, n, device=device) for n in (1024, 1024, 4))
    fast = pipeline.compile(layers, options={"products": "library"})
    report = pipeline.explain(fast, x, w, small)
    summary = report.to_dict()["summary"]
    first = summary["costs"][0]
    assert (first["name"], first["count"]) == ("aten.mm", 3)
    assert first["place"]["line"] == line_of(layers, "x @ w")
    lines = [cost["place"]["line"] for cost in summary["fallbacks"]]
    assert lines == [line_of(layers, "return"), line_of(layers, "little =")]
    total = pytest.approx(summary["microseconds"])
    assert sum(summary["by_kind"].values()) == total
    assert sum(cost["microseconds"] for cost in summary["costs"]) == total
    opening = flowed(report).partition("\n== ")[0]
    words = ("Where the time", "by kind", "aten.mm x3", "cost most", "because the compiler")
    page = saved(report, tmp_path).html.partition('id="overview"')[2].partition("</div>")[0]
    for text in (opening, page):
        assert [text.index(x) for x in words] == sorted(text.index(x) for x in words)


def looping(x):
    for _ in range(4):
        x = (x + 1).view(-1)
        print(end="")
    return x


def block(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()


def test_graph_breaks_are_ranked_by_what_they_cost(device, estimated):
    def model(small, large):
        return block(small), looping(large)

    small, large = torch.ones(4, device=device), torch.ones(1 << 22, device=device)
    report = pipeline.explain(model, small, large)
    data = report.to_dict()
    loop, plain = data["graph_breaks"]
    assert loop["place"]["text"] == 'print(end="")' and loop["uncompiled_ops"] == 4
    assert (plain["ended_runs"], plain["stored_bytes"], plain["uncompiled_ops"]) == (1, 16, 0)
    assert loop["microseconds"] == pytest.approx(data["summary"]["by_kind"]["uncompiled"])
    (added,) = (cost for cost in data["summary"]["costs"] if cost["kind"] == "uncompiled")
    assert added["count"] == 4 and added["place"]["line"] == line_of(looping, "x + 1")
    assert "leaves 4 ops outside graphs" in flowed(report)


def test_each_run_of_a_graph_counts_and_no_gradient_counts_twice(device):
    def step(x):
        for _ in range(3):
            x = block(x * 1)
        x.sum().backward()

    data = pipeline.explain(step, torch.ones(4, device=device, requires_grad=True)).to_dict()
    assert data["graph_breaks"][0]["ended_runs"] == 3
    counts = {"kernel": [], "uncompiled": []}
    for cost in data["summary"]["costs"]:
        counts[cost["kind"]].append((cost["name"], cost["count"]))
    assert [count for _, count in counts["kernel"]] == [3] * 4
    outside = {("aten.mul.Tensor", 3), ("aten.sum", 1), ("aten.ones_like", 1)}
    assert set(counts["uncompiled"]) == outside


OPS = {
    "linear": (F.linear, (6, 8), (5, 8), (5,)),
    "batched": (torch.matmul, (2, 6, 8), (2, 8, 5)),
    "convolution": (lambda x, w: F.conv2d(x, w, stride=2), (2, 4, 9, 9), (6, 4, 3, 3)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), (2, 4, 5, 5), (4, 6, 3, 3)),
}


@pytest.mark.parametrize("name", OPS)
def test_the_flop_of_a_call_are_those_that_pytorch_counts(monkeypatch, name):
    function, *shapes = OPS[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        function(*inputs).sum().backward()
    monkeypatch.setattr(times, "estimate", lambda moved, flops, *_: times.Time(flops))
    options = {"products": "library", "interpret": True}
    fast = pipeline.compile(function, dynamic=name == "batched", options=options)
    by_kind = pipeline.explain(fast, *inputs).to_dict()["summary"]["by_kind"]
    assert by_kind["library"] == counter.get_total_flops()


def test_an_estimate_is_a_launch_and_the_slower_of_bytes_and_flop():
    assert times.estimate(3_000_000, 10, DEFAULT) == (3, False)
    assert times.estimate(10, 989_000_000, DEFAULT, tensor_core_bytes=2) == (3, False)


def test_a_call_is_timed_once_on_real_arguments_unless_it_writes(monkeypatch):
    def cold_times(device, actions):
        timed.append((actions[0].func, actions[0]()))
        return [0.25]

    @torch.compiler.disable
    def outside(y):
        return y.add_(1).neg()

    def function(x, w):
        return outside(x @ w @ w)

    timed, x, w = [], torch.ones(2, 4), torch.eye(4)
    monkeypatch.setattr(autotune, "cold_times", cold_times)
    monkeypatch.setattr(times, "_gpu_of", lambda use: 0)
    monkeypatch.setattr(capture, "_is_on_gpu", lambda frame: True)
    summary = pipeline.explain(function, x, w).to_dict()["summary"]
    found = [(str(op), result.unique().item()) for op, result in timed]
    assert found == [("aten.mm.default", 1), ("aten.neg.default", -2)]
    assert summary["measured_microseconds"] == 750 < summary["microseconds"]


def test_the_data_is_plain_and_says_what_the_text_does(device):
    report = pipeline.explain(normalize, *normalize_inputs(device))
    data = report.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    (graph,) = data["graphs"]
    (kernel,), (launch, call) = graph["kernels"], graph["steps"]
    assert kernel["name"] == launch["name"] == "sum_exp_div_0" and kernel["bytes_moved"] == 51200
    assert "y = x.exp()" in [place["text"] for place in kernel["source"]]
    assert (call["kind"], call["name"], call["reads"]) == ("library", "aten.mm", [0])
    assert all(mask["reason"] in flowed(report) for mask in kernel["masks"]) and kernel["masks"]
    graph["steps"].clear()
    assert report.to_dict()["graphs"][0]["steps"]


def test_a_function_without_tensors_has_an_empty_summary():
    report = pipeline.explain(lambda: 1)
    assert report.to_dict()["summary"]["costs"] == [] and "time" not in str(report)


@needs_gpu
def test_library_calls_and_fallbacks_are_measured():
    def function(x, w):
        q = (x @ w).tanh().view(2, 4, 64, 64)
        return torch.linalg.matrix_exp(F.scaled_dot_product_attention(q, q, q).float())

    x = torch.randn(512, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    fast = pipeline.compile(function, options={"products": "library"})
    data = pipeline.explain(fast, x, x[:64].detach().clone()).to_dict()
    steps = [step for step in data["graphs"][0]["steps"] if step["kind"] != "host"]
    assert {step["kind"] for step in steps} == {"kernel", "library", "fallback"}
    assert [step["name"] for step in steps if not step["is_measured"]] == []
    assert x.grad is None
