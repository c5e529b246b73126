"""Triton's compile step, its worker processes and the disk cache."""

import inspect
import io
import logging
import os
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import wraps
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import check, recording
from torch.nn.attention import SDPBackend, sdpa_kernel

import pipeline
from pipeline import InternalError, progress
from pipeline.cache import main
from pipeline.frontend import backend
from pipeline.frontend.capture.decompositions import decompositions
from pipeline.frontend.fx.registry import RULES
from pipeline.runtime.recording import _watch_streams
from pipeline.targets import cache, cubin, triton_private, workers
from pipeline.targets.binary import Request
from pipeline.torch_private.tracing import python_kernels


def request(name="scale", op="math.absf", target="sm_90", warps=1):
    ttir = f"""
    tt.func public @{name}(%p: !tt.ptr<f32>) {{
      %x = tt.load %p : !tt.ptr<f32>
      %y = {op} %x : f32
      tt.store %p, %y : !tt.ptr<f32>
      tt.return
    }}"""
    return Request(ttir, warps, target)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def test_a_second_compile_reads_the_cache(folder, monkeypatch):
    first = cubin.compile_one(request())
    assert first.cubin.startswith(b"\x7fELF") and (first.name, first.threads) == ("scale", 32)
    monkeypatch.setattr(cubin, "_compile_here", lambda _: pytest.fail("compiled again"))
    assert cubin.compile_one(request()) == first


def test_each_target_and_warp_count_has_its_entry(folder):
    requests = [request(), request(target="sm_80"), request(warps=2), request()]
    binaries = cubin.compile_all(requests)
    assert [b.threads for b in binaries] == [32, 32, 64, 32]
    assert ".target sm_80" in binaries[1].ptx and ".target sm_90" in binaries[3].ptx
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.write("kernels", "key", b"the whole payload")
    assert cache.read("kernels", "key") == b"the whole payload"
    (folder / "key").write_bytes(damage((folder / "key").read_bytes()))
    assert cache.read("kernels", "key") is None


def _give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 65534, 65534)


EXPOSURES = {
    "group": lambda path: path.chmod(0o770),
    "others": lambda path: path.chmod(0o707),
    "owner": _give_away,
}


@pytest.mark.parametrize("how", EXPOSURES)
@pytest.mark.parametrize("level", ["entry", "kind", "cache"])
def test_an_entry_that_another_user_could_have_written_is_a_miss(folder, caplog, how, level):
    key = cache.key_of()
    cache.write("kernels", key, b"code")
    EXPOSURES[how]({"entry": folder / key, "kind": folder, "cache": folder.parent}[level])
    assert cache.read("kernels", key) is None and cache.read("kernels", key) is None
    cache.write("kernels", key, b"new")
    recovers = level == "entry" or (level == "kind" and how != "owner")
    assert cache.read("kernels", key) == (b"new" if recovers else None)
    assert caplog.text.count("another user can write") == (not recovers)


def test_a_link_is_not_followed(folder):
    cache.write("kernels", "key", b"code")
    (folder / "key").symlink_to((folder / "key").rename(folder / "elsewhere"))
    assert cache.read("kernels", "key") is None


def test_a_generous_umask_exposes_no_entry():
    umask = os.umask(0)
    try:
        cache.write("kernels", "key", b"code")
    finally:
        os.umask(umask)
    assert cache.read("kernels", "key") == b"code"


def test_a_cache_that_cannot_be_written_fails_no_compile(folder):
    folder.parent.write_text("a file where the folder should be")
    assert cubin.compile_one(request()).name == "scale"


def test_many_kernels_come_back_in_order():
    names = [f"k{number}" for number in range(8)]
    assert [binary.name for binary in cubin.compile_all(map(request, names))] == names


def test_a_worker_process_compiles():
    assert workers.compile_alone(request()).cubin.startswith(b"\x7fELF")


def test_tritons_diagnostics_are_in_the_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PIPELINE_DUMP_DIR", str(tmp_path))
    with pytest.raises(InternalError, match=r"(?s)no_such_op.*pipeline-opt \S+ --emit=ptx"):
        cubin.compile_one(request(op="math.no_such_op"))


def test_the_ir_layer_and_the_workers_import_no_torch():
    code = "import sys, pipeline.ir, pipeline.targets.workers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_readers_see_whole_entries_while_others_write():
    payloads = [bytes([number]) * 100_000 for number in range(8)]

    def work(payload):
        return {
            cache.write("kernels", "k", payload) or cache.read("kernels", "k") for _ in range(9)
        }

    with ThreadPoolExecutor(8) as threads:
        assert set().union(*threads.map(work, payloads)) <= set(payloads)


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch, capsys):
    keys = [cache.key_of(number) for number in range(5)]
    for age, key in enumerate(keys[:4]):
        cache.write("kernels", key, bytes(250_000))
        os.utime(folder / key, (age, age))
    (folder / "notes.txt").write_text("not an entry")
    cache.read("kernels", keys[0])
    monkeypatch.setenv("PIPELINE_CACHE_MB", "1")
    cache.write("graphs", keys[4], bytes(250_000))
    assert {file.path.name for file in cache.files()} == {keys[0], keys[3], keys[4]}
    main([])
    assert "kernels 2 entries 0.5 MB" in " ".join(capsys.readouterr().out.split())
    main(["--clear"])
    assert not cache.files() and (folder / "notes.txt").exists()


# Whole graphs


@pytest.fixture
def traces(monkeypatch, caplog):
    """Lists the graphs that the cache did not serve."""
    seen, trace = [], backend._trace
    monkeypatch.setattr(backend, "_trace", lambda gm, *rest: seen.append(gm) or trace(gm, *rest))
    monkeypatch.setattr(cache, "is_source_unchanged", lambda: True)
    caplog.set_level(logging.INFO, "pipeline")
    return seen


def check_anew(*args, **settings):
    torch._dynamo.reset()
    return check(*args, **settings)


def update(x, total):
    total.add_(x.sum(0))
    return (x * 2).softmax(-1), total[1:]


def branch(x, total):
    return torch.cond(x.sum() > 0, lambda: x + total, lambda: x - x.new_tensor([2.0]))


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (lambda x, y: x * y + torch.tensor([1.0, 2, 3, 4], device=x.device), {}),
        (update, {"dynamic": True}),
        (update, {"backward": True}),
        (lambda x, y: (x @ x.T).relu().sum(0), {"backward": True, "dynamic": True}),
        (lambda x, y: (x @ x.T).relu(), {"backward": True, "options": {"products": "generate"}}),
        (branch, {}),
    ],
)
def test_a_graph_is_traced_once(device, traces, function, settings):
    x = torch.randn(3, 4, device=device, requires_grad="backward" in settings)
    cold, warm = (check_anew(function, x, torch.ones(4).to(x), **settings) for _ in range(2))
    assert len(traces) == 1
    assert {k.ttir for k in warm.kernels} == {k.ttir for k in cold.kernels} != set()


def test_a_cached_backward_graph_can_name_each_op_of_the_compilers_own():
    own = [op for op in RULES if inspect.isfunction(op)]
    assert own and pickle.loads(pickle.dumps(own)) == own


def test_compiled_autograd_takes_a_cached_backward_graph(device, traces):
    def attend(x):
        return F.layer_norm((x @ x.mT).tanh().softmax(-1) @ x, (16,)).sin().sum()

    x = torch.randn(2, 16, 16, device=device, requires_grad=True)
    for _ in range(2):
        torch._dynamo.reset()
        fast = pipeline.compile(attend, fullgraph=True, options={"products": "generate"})
        (expected,) = torch.autograd.grad(fast(x), x)
    assert len(traces) == 1
    loss = fast(x)
    with torch._dynamo.compiled_autograd._enable(pipeline.compile):
        loss.backward()
    torch.testing.assert_close(x.grad, expected, rtol=1e-3, atol=1e-3)


def test_vmap_and_cuda_graphs_leave_the_cache_on(device, traces):
    x = torch.ones(4, 4, device=device)
    check_anew(F.mish, x)
    torch.vmap(torch.sin)(x)
    _watch_streams()
    check_anew(F.mish, x)
    assert len(traces) == 1


def test_a_cached_graph_keeps_its_guards_and_may_run_backward_twice(device, traces):
    def function(x):
        return x.exp().sin().reshape(2, -1)[:, :5] * 2

    for _ in range(2):
        torch._dynamo.reset()
        fast = pipeline.compile(function, dynamic=True, fullgraph=True)
        for size in (16, 6):
            x = torch.randn(size, device=device, requires_grad=True)
            ours, theirs = fast(x), function(x)
            torch.testing.assert_close(ours, theirs)
            torch.autograd.grad(ours.sum(), x, retain_graph=True)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
    assert len(traces) == 2


def test_whatever_decides_the_code_is_in_the_key(device, traces, monkeypatch, tmp_path):
    def function(x):
        return x @ x, torch.zeros(2, device=x.device) + zero

    x, zero = torch.ones(4, 4, device=device), 0.0
    check_anew(function, x)
    check_anew(function, x.t())
    check_anew(function, x, options={"schedule": 1})
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(device, dtype):
            check_anew(function, x)
    zero = -0.0
    check_anew(function, x)
    (tmp_path / "module.py").write_text("")
    monkeypatch.setattr(cache, "_SOURCE", cache._hash_source(tmp_path))
    check_anew(function, x)
    assert len(traces) == 7 == len([f for f in cache.files() if f.path.parent.name == "graphs"])
    (tmp_path / "module.py").write_text("#")
    assert cache._hash_source(tmp_path) != cache._SOURCE


def test_a_users_op_is_not_cached_and_a_bad_entry_is_replaced(device, traces, folder):
    @torch.library.custom_op("cache_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    x, function = torch.ones(4, device=device), lambda x: x + 1
    check_anew(lambda x: twice(x), x)
    check_anew(function, x)
    (entry,) = (folder.parent / "graphs").iterdir()
    cache.write("graphs", entry.name, b"no pickle")
    check_anew(function, x)
    check_anew(function, x)
    assert len(traces) == 3


def test_a_backward_graph_is_compiled_in_the_mode_of_its_forward_call(device, traces):
    table = torch.zeros(2, 4, device=device, requires_grad=True)
    rows = torch.randint(2, (300,), device=device)
    for is_deterministic in (False, True):
        torch._dynamo.reset()
        try:
            torch.use_deterministic_algorithms(True)
            with recording() as record:
                picked = pipeline.compile(lambda table, rows: table[rows])(table, rows)
                torch.use_deterministic_algorithms(is_deterministic)
                (gradient,) = torch.autograd.grad(picked, table, torch.ones_like(picked))
            assert torch.are_deterministic_algorithms_enabled() == is_deterministic
        finally:
            torch.use_deterministic_algorithms(False)
        assert gradient[:, 0].tolist() == rows.bincount().tolist()
        assert len(record.graphs) == 2 and not any("atomic" in k.ttir for k in record.kernels)
    assert len(traces) == 1


def test_a_backward_graph_that_a_users_pass_saw_is_not_kept(device, traces):
    x = torch.ones(4, device=device, requires_grad=True)
    y = pipeline.compile(lambda x: x.sin())(x)
    registration = pipeline.register_pass(after="import")(lambda module: None)
    try:
        y.sum().backward()
    finally:
        registration.remove()
    assert not [file for file in cache.files() if file.path.parent.name == "graphs"]


def doubled(x, dim, *_, **__):
    return (x * 2).log_softmax(dim).exp()


@contextmanager
def kernel_of(name, function, key):
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, function, key)
        yield
    finally:
        library._destroy()


def python_kernel(op, function):
    return python_kernels({op: {"CompositeImplicitAutograd": function}})


CHANGES = {
    "method": lambda: patch.object(torch.Tensor, "softmax", doubled),
    "another method": lambda: patch.object(torch.Tensor, "softmax", torch.Tensor.log_softmax),
    "wrapped": lambda: patch.object(torch.Tensor, "softmax", wraps(torch.Tensor.softmax)(half)),
    "decorated": lambda: patch.object(torch.Tensor, "softmax", torch.enable_grad()(doubled)),
    "helper": lambda: patch.object(F, "_get_softmax_dim", lambda *_: 0),
    "kernel": lambda: kernel_of("softmax.int", doubled, "CompositeImplicitAutograd"),
    "python kernel": lambda: python_kernel(torch.ops.aten.softmax.int, doubled),
}


def half(x, dim):
    return torch.softmax(x, dim) / 2


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("change", CHANGES)
def test_what_changes_the_code_beneath_a_function_shares_no_entry(device, traces, change):
    def function(x):
        return F.softmax(x)

    def result(backend):
        torch._dynamo.reset()
        return torch.compile(function, backend=backend, fullgraph=True)(x)

    x = torch.randn(2, 4, device=device)
    for _ in range(2):
        with CHANGES[change]():
            changed = result(backend.backend)
            torch.testing.assert_close(changed, result("aot_eager"))
        torch.testing.assert_close(result(backend.backend), function(x))
        assert not torch.allclose(changed, function(x))
    assert len(traces) == (2 if change == "another method" else 3)


def test_a_users_function_in_pytorchs_tables_and_settings_leaves_no_entry(device, traces):
    decompositions()  # copied from PyTorch's at the first use, so not while that is changed
    table = torch._decomp.decomposition_table
    for change in (
        patch.dict(table, {torch.ops.aten.rot90.default: doubled}),
        torch._functorch.config.patch(joint_custom_pass=lambda graph, inputs: graph),
    ):
        with change:
            check_anew(lambda x: x + 1, torch.ones(4, device=device))
        assert not [file for file in cache.files() if file.path.parent.name == "graphs"]


@pytest.mark.parametrize(
    "name", ["DISABLE_PTXAS_OPT", "PTXAS_OPTIONS", "TRITON_DISABLE_LINE_INFO", "TRITON_PTXAS_PATH"]
)
def test_tritons_variables_are_in_the_key(monkeypatch, name):
    before = triton_private.fingerprint()
    monkeypatch.setenv(name, "1")
    assert triton_private.fingerprint() != before


def test_a_replaced_tool_is_in_the_key(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tool := tmp_path / "ptxas"))
    tool.write_text("one")
    before = triton_private.fingerprint()
    tool.write_text("another")
    assert triton_private.fingerprint() != before


def train_once(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).to(device)
    check(model, torch.randn(3, 8, device=device), dynamic=True, backward=True)


_WARM_START = """
import logging, sys, torch, test_cache
from pipeline import compiler

logging.basicConfig()
logging.getLogger("pipeline").setLevel("INFO")
test_cache.backend._trace = test_cache.cubin._compile_here = None
if torch.cuda.is_available():
    compiler.run_passes = None  # for the interpreter, a kernel is lowered at its first launch
test_cache.train_once(sys.argv[1])
"""


def test_the_order_of_attention_libraries_is_in_the_key_of_attention_alone(device, traces):
    x = torch.randn(1, 2, 8, 8, device=device)
    F.scaled_dot_product_attention(x, x, x)  # the first call on a GPU overrides any order
    libraries = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    for order, count in [(libraries, 2), (libraries[::-1], 3)]:
        with sdpa_kernel(order, set_priority=True):
            for fn in (lambda x: x.sin(), lambda x: F.scaled_dot_product_attention(x, x, x)):
                check_anew(fn, x)
        assert len(traces) == count


def test_a_warm_start_in_a_new_process_traces_nothing(device, traces):
    F.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 8, device=device))  # unlike the new one
    train_once(device)
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _WARM_START, device]
    assert subprocess.run(command, env=os.environ | paths).returncode == 0


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_alone(monkeypatch, is_terminal):
    written = threading.Event()

    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

        def flush(self):
            written.set()

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    with progress.shown("tracing"), progress.shown("tracing"):
        assert not is_terminal or written.wait(60)
    text = stream.getvalue()
    assert "pipeline: tracing" in text and text.endswith("\r\x1b[K") if is_terminal else not text
