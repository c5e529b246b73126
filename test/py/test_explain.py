"""`pipeline.explain`, its page, and what profilers see of kernels."""

import copy
import inspect
import random
import re
import runpy
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from helpers import needs_gpu, recording
from test_runtime import driver, launching_graph  # noqa: F401
from torch import nn

import pipeline
from pipeline.report import capture, places
from pipeline.runtime import autotune
from pipeline.runtime.graph import CompiledGraph
from pipeline.runtime.kernel import Kernel
from pipeline.targets import triton_private


def line_of(fn, words):
    lines, first = inspect.getsourcelines(fn)
    return first + next(at for at, line in enumerate(lines) if words in line)


def quoted(fn, words):
    return f"test_explain.py:{line_of(fn, words)}  {words}"


def flowed(report):
    """The text without its line breaks."""
    return re.sub(r"\n {17,}", " ", str(report))


def normalize(x, w):
    y = x.exp()
    total = y.sum(1, keepdim=True)
    shares = y / total
    return shares @ w


def normalize_inputs(device):
    return torch.randn(64, 100, device=device), torch.randn(100, 8, device=device)


def test_a_kernel_has_its_lines_figures_schedule_and_masks(device):
    report = pipeline.explain(normalize, *normalize_inputs(device))
    assert repr(report) == str(report)
    kernel, calls = flowed(report).partition("\n== ")[2].split("Library calls")
    assert "1 kernel in 1 launch, 1 library call, 0 fallbacks" in kernel
    assert re.search(r"sum_exp_div_0: 1 launch of [\d.]+ kFLOP and 51.2 kB", kernel)
    for words in ("y = x.exp()", "total = y.sum(1, keepdim=True)", "shares = y / total"):
        assert quoted(normalize, words) in kernel
    assert "@ w" not in kernel and quoted(normalize, "return shares @ w") in calls
    assert re.search(r"schedule +\w", kernel)
    assert re.search(r"masks removed .*< 64 .*: \w", kernel)
    assert re.search(r"masks kept .*< 100 .*: \w", kernel)
    assert ("from a cold L2" in kernel) == (device == "cuda")


def test_neighbours_and_fallbacks_have_reasons(device):
    def fn(x, h):
        rolled = x.cumsum(0).cumsum(1)
        inverse = torch.linalg.matrix_exp(rolled)
        return inverse, h.median(0)

    inputs = torch.randn(8, 8, device=device), torch.randn(65, device=device)
    text = flowed(pipeline.explain(pipeline.compile(fn, options={"fallback": "error"}), *inputs))
    assert re.search(r"not fused with +cumsum_\d: \w", text)
    assert quoted(fn, "inverse = torch.linalg.matrix_exp(rolled)") in text
    assert "because the compiler has no rule for it" in text
    assert "a row that may have more than 64 elements" in text


def test_a_neighbour_that_overwrites_its_input_is_named(device):
    def centred(x, w):
        y = x @ w
        return y - y.mean()

    x, w = torch.ones(4096, 1, device=device), torch.ones(1, 2048, device=device)
    assert re.search(r"\w+_over_\d+: [a-z]", str(pipeline.explain(centred, x, w)))


def test_graph_breaks_backward_graphs_and_branches_are_shown(device):
    def fn(x, *, scale):
        y = x.sin() * scale
        print(end="")
        return torch.cond(y.sum() > 0, lambda y: y.exp(), lambda y: y.tanh(), (y.detach(),))

    text = flowed(pipeline.explain(fn, torch.ones(8, device=device, requires_grad=True), scale=2))
    titles = re.findall(r"^== (.*?):", text, re.MULTILINE)
    branches = [f"Graph 2, subgraph {number} of cond" for number in (1, 2)]
    assert titles == ["Graph 1 forward", "Graph 1 backward", "Graph 2", *branches]
    assert re.search(re.escape(quoted(fn, 'print(end="")')) + r"\n +because .*print", text)
    assert all(re.search(rf"^\w*{op}\w*: 1 launch", text, re.M) for op in ("cos", "exp", "tanh"))


def test_a_break_that_skips_a_whole_function_is_shown():
    def fn(x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x

    text = str(pipeline.explain(fn, torch.ones(2)))
    assert "nothing is compiled" in text and quoted(fn, 'print(end="")') in text


def test_repeated_layers_are_told_once(device):
    def lines(depth):
        layers = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(depth)]
        with torch.no_grad():
            model = nn.Sequential(*layers).to(device)
            return str(pipeline.explain(model, torch.ones(4, 8, device=device))).split("\n")

    deep = lines(12)
    assert len(deep) == len(lines(2)) and any(": 12 launches of" in line for line in deep)


def test_the_settings_of_a_compiled_function_apply(device):
    compiled = pipeline.compile(lambda x: x * 2, dynamic=True, mode="reduce-overhead")
    x = torch.ones(4096, device=device)
    dynamic, static = (flowed(pipeline.explain(fn, x)) for fn in (compiled, lambda x: x * 2))
    assert "< arg" in dynamic and "< 4096" in static


def test_only_functions_and_modules_are_taken():
    with pytest.raises(TypeError, match="takes a function or a module, not 3"):
        pipeline.explain(3)


def test_no_kernel_is_interpreted(device, monkeypatch):
    monkeypatch.delattr(Kernel, "interpret")
    x = torch.ones(2048, 4096, device=device)
    assert "67.1 MB" in str(pipeline.explain(lambda x: x.softmax(1), x))


# What it leaves behind.


@pytest.fixture(params=["as usual", "with the run that times kernels"])
def either_way(request, monkeypatch):
    if request.param != "as usual":
        monkeypatch.setattr(capture, "_is_on_gpu", lambda frame: True)


def test_a_training_step_is_undone(device, either_way):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).to(device)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, 0.9), []

    def step(x):
        optimizer.zero_grad()
        loss = model(x.mul_(2)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss + random.uniform(0, 1))

    def state():
        generator = torch.cuda if device == "cuda" else torch
        gradients = [p.grad for p in model.parameters()]
        return copy.deepcopy([x, model.state_dict(), gradients, generator.get_rng_state()])

    x = torch.randn(6, 4, device=device)
    model(x).square().sum().backward()
    pending = model(x).sum()
    before, python_state = state(), random.getstate()
    text = str(pipeline.explain(step, x))
    assert "backward:" in text and "sgd.py" in text
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert not losses and not optimizer.state and random.getstate() == python_state
    pending.backward()  # autograd would refuse if it had seen a write to what it saved


def test_an_optimizer_keeps_its_state(device, either_way):
    weight = nn.Parameter(torch.ones(4, device=device))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.AdamW([weight], foreach=True)
    optimizer.step()
    before = copy.deepcopy([weight, optimizer.state[weight]])
    assert "adam.py" in str(pipeline.explain(optimizer.step))
    torch.testing.assert_close([weight, optimizer.state[weight]], before, rtol=0, atol=0)


def test_writes_are_undone_after_an_error_and_outside_graphs(device):
    @torch.compiler.disable
    def spoil(x, generator):
        x[1:].normal_(generator=generator)
        x.unsqueeze_(0)
        raise KeyError("spoilt")

    x, generator = torch.ones(3, device=device), torch.Generator(device)
    before = generator.get_state()
    with pytest.raises(KeyError, match="spoilt"):
        pipeline.explain(lambda x: spoil(x.add_(1), generator), x)
    assert x.tolist() == [1, 1, 1] and torch.equal(generator.get_state(), before)


def test_an_argument_keeps_its_history(device, either_way):
    leaf = torch.zeros(3, device=device, requires_grad=True)
    x = leaf.exp() * 1
    history = x.grad_fn
    pipeline.explain(lambda x: x.mul_(3).sum().backward(), x)
    assert leaf.grad is None and x.grad_fn is history and x.tolist() == [1, 1, 1]
    x.sum().backward()
    assert leaf.grad.tolist() == [1, 1, 1]


@triton.jit
def double(pointer, N: tl.constexpr):
    at = pointer + tl.arange(0, N)
    tl.store(at, tl.load(at) * 2)


def test_a_users_kernel_is_listed_and_undone(device, tmp_path, monkeypatch):
    def fn(x):
        double[(1,)](x, 8)

    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda **_: True)  # even with no GPU
    x = torch.ones(8, device=device)
    report = pipeline.explain(fn, x)
    assert "your Triton kernel, 1 launch" in str(report) and x.tolist() == [1] * 8
    assert "tl.store(at" in "".join(text for _, text in saved(report, tmp_path).lines["source"])


@triton.jit
def square(pointer, N: tl.constexpr):
    at = pointer + tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    matrix = tl.load(at)
    tl.store(at, tl.dot(matrix, tl.trans(matrix)))


def test_ops_that_only_triton_knows_are_linked_to_their_lines():
    values = {"pointer": torch.ones(16, 16), "N": 16}
    request, _ = triton_private.user_ttir(square, values, {}, "sm_90")
    lines = places.ttir_lines(request.ttir, is_users=True)
    (place,) = (place for code, place in lines if "= tt.dot %" in code)
    assert place == (__file__, line_of(square.fn, "tl.dot"))


def test_a_global_optimizer_is_found_and_undone(device, monkeypatch):
    weight = nn.Parameter(torch.ones(4, device=device))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 0.1, 0.9)
    monkeypatch.setitem(globals(), "OPTIMIZER", optimizer)
    pipeline.explain(lambda: OPTIMIZER.step())  # noqa: F821
    assert not optimizer.state and weight.tolist() == [1] * 4


def test_compiled_functions_keep_their_caches_and_the_disk_cache_hides_nothing(device):
    def fn(x):
        y = x + 1
        print(end="")
        return y * 3

    def explained(size):
        """Without the times, and the summary that they order."""
        text = flowed(pipeline.explain(fn, ones(size)))
        return re.sub(r"(?s:Where the time goes.*?(?=== Graph 1))| +time .*\n", "", text)

    def ones(size):
        return torch.ones(size, device=device)

    first, code, compiled = explained(8), fn.__code__, pipeline.compile(fn)
    with torch._dynamo.config.patch(recompile_limit=1):
        with recording() as record:
            compiled(ones(16))
        assert len(record.graphs) == 2 and not any(graph.plan.symbols for graph in record.graphs)
        assert "2 kernels" in explained(16) and explained(8) == first
        with recording() as record:
            assert compiled(ones(16)).tolist() == [6] * 16
    assert not record.graphs and fn.__code__ is code


# The page


class Page(HTMLParser):
    """`lines` has each pane's lines, with the number that links them."""

    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.lines, self._pane, self._line = html, [], {}, None, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes := dict(attributes)))
        if tag == "section":
            self._pane = self.lines.setdefault(attributes["id"], [])
        elif tag == "p" and self._pane is not None:
            self._pane.append(line := [attributes.get("data-at"), ""])
            self._line = line

    def handle_endtag(self, tag):
        self._line = None if tag == "p" else self._line

    def handle_data(self, data):
        if self._line:
            self._line[1] += data

    def linked(self, words, pane):
        (number,) = (at for at, text in self.lines["source"] if words in text and at)
        return "\n".join(text for at, text in self.lines[pane] if at == number)


def saved(report, folder):
    report.save(folder / "report.html")
    return Page((folder / "report.html").read_text("utf-8"))


def test_the_page_links_every_level_and_loads_nothing(device, tmp_path):
    page = saved(pipeline.explain(normalize, *normalize_inputs(device)), tmp_path)
    for pane in ("graph", "untiled", "tiled", "optimised", "ttir", "ptx"):
        assert "div" in page.linked("shares = y / total", pane)
        assert "div" not in page.linked("y = x.exp()", pane)
        assert not any("loc(" in text for _, text in page.lines[pane])
    assert "kern.math exp %load" in page.linked("y = x.exp()", "optimised")
    assert "aten.mm" in page.linked("return shares @ w", "host")
    boxes = [attributes["class"] for tag, attributes in page.tags if tag == "g"]
    assert boxes == ["node kernel", "node library"]
    assert [a["data-ends"] for tag, a in page.tags if tag == "path"] == ["0 1"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert not re.search(r"https?:|url\(|@import", page.html)


def test_users_text_stays_text(device, tmp_path):
    words = """return x.exp()  # </script><script>alert("é 日本")</script> &amp; <!-- '"""
    file = tmp_path / "é 日本" / "<img src=x onerror='a'> é & loc(.py"
    file.parent.mkdir()
    file.write_text(f"def fn(x):\n    {words}\n", "utf-8")
    fn = runpy.run_path(str(file))["fn"]
    fn.__name__ = '</title><script>alert("name")</script>'
    report = pipeline.explain(fn, torch.ones(4, device=device))
    assert f"{file}:2  {words}" in str(report)
    page = saved(report, tmp_path)
    tags = [tag for tag, _ in page.tags]
    assert tags.count("script") == 1 and "img" not in tags and "<!--" not in page.html
    assert ("h3", {"title": str(file)}) in page.tags
    assert "ex2" in page.linked(words, "ptx")


# Times


def test_a_probe_sees_each_launch_and_times_it_on_copies(driver, monkeypatch):  # noqa: F811
    def time(launches, chosen, trial):
        launches.start(chosen[0], trial.arguments)
        return [0.25]

    def probe(kernel, owners, launches, arguments):
        times.append(autotune.time_launch(launches, owners, arguments))

    monkeypatch.setattr(autotune, "times_of", time)
    monkeypatch.setattr(CompiledGraph, "entry", lambda graph, _: graph)
    (graph, kernel), times = launching_graph(), []
    graph.probe, kernel.written = probe, (1,)
    graph._build(torch.device("cuda:0"))([torch.ones(24), 0.5])
    (_, _, trial, _), (_, _, real, _) = driver.launches
    assert times == [0.25] and [a == b for a, b in zip(trial[:4], real)] == [1, 0, 1, 1]


@needs_gpu
def test_kernels_are_timed_against_the_floor_and_harm_nothing():
    x = torch.ones(4096, 4096, device="cuda")
    weight = torch.ones(4096, device="cuda", requires_grad=True)
    counts = torch.zeros(1 << 20, device="cuda")
    text = flowed(pipeline.explain(lambda x: (counts.add_(1), (x * weight).tanh()), x))
    times = re.findall(r"time +([\d.]+) us from a cold L2, [\d.]+ times the floor of \d", text)
    assert len(times) == text.count("\n  schedule ") and "backward:" in text
    assert all(float(time) > 0 for time in times)
    assert not counts.any() and weight.grad is None


# Profilers


def here(x):
    return x.sin() + 1


def there(x):
    return x.sin() + 1


def test_binaries_have_their_own_lines_even_from_the_disk_cache(device, monkeypatch, tmp_path):
    def kernel_of(fn):
        torch._dynamo.reset()
        with recording() as record:
            pipeline.compile(fn, fullgraph=True)(torch.ones(8, device=device))
        (kernel,) = record.kernels
        return kernel

    cold = {fn: kernel_of(fn).binary for fn in (here, there)}
    monkeypatch.delattr(triton_private, "compile_ttir")
    for fn, binary in cold.items():
        kernel, line = kernel_of(fn), str(line_of(fn, "return"))
        assert kernel.name == "sin_add_0" and kernel.binary == binary
        assert re.findall(r'\.file\s+1 "(.*?)"', kernel.ptx) == [__file__]
        assert set(re.findall(r"\.loc\s+1 (\d+)", kernel.ptx)) - {"0"} == {line}
        (tmp_path / "kernel.cubin").write_bytes(binary)
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
        listing = subprocess.check_output([tool, "-g", "-c", tmp_path / "kernel.cubin"], text=True)
        assert f'File "{__file__}", line {line}' in listing


def test_a_kernel_from_two_files_has_the_lines_of_both(device, tmp_path):
    (file := tmp_path / "other.py").write_text("def inner(x):\n    return x.exp()\n")
    inner = runpy.run_path(str(file))["inner"]
    with recording() as record:
        pipeline.compile(lambda x: here(inner(x)), fullgraph=True)(torch.ones(8, device=device))
    ptx = record.kernels[0].ptx
    files = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx))
    found = {(files[n], int(line)) for n, line in re.findall(r"\.loc\s+(\d+) ([1-9]\d*)", ptx)}
    assert found == {(str(file), 2), (__file__, line_of(here, "return"))}


def profiled(device, *activities):
    compiled, inputs = pipeline.compile(normalize, fullgraph=True), normalize_inputs(device)
    expected = compiled(*inputs)
    with torch.profiler.profile(activities=activities) as profile:
        assert torch.equal(compiled(*inputs), expected)
    return profile.events()


def test_a_profile_has_the_source_line_of_each_launch_and_call(device):
    names = [event.name for event in profiled(device, torch.profiler.ProfilerActivity.CPU)]
    assert f"aten.mm.default (test_explain.py:{line_of(normalize, '@ w')})" in names
    assert f"sum_exp_div_0 (test_explain.py:{line_of(normalize, 'y / total')})" in names


@needs_gpu
def test_a_profile_has_the_kernels_name():
    kinds = torch.profiler.ProfilerActivity
    events = profiled("cuda", kinds.CPU, kinds.CUDA)
    on_gpu = [event.name for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    assert "sum_exp_div_0" in on_gpu
