"""PyTorch's own ways to handle caches: its artifacts, `force_disable_caches` and `aot_compile`."""

import io
import os
import subprocess
import sys

import pytest
import torch
from helpers import check, recording
from test_cache import request
from test_explain import double
from torch.autograd import forward_ad
from torch.compiler._cache import CacheArtifactManager
from torch.testing._internal.two_tensor import TwoTensor

import pipeline
from pipeline import compiler
from pipeline.errors import UnsupportedError
from pipeline.frontend import backend
from pipeline.targets import cache, cubin


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "is_source_unchanged", lambda: True)
    monkeypatch.setattr(cache, "_adopted", {})
    return tmp_path / "cache"


def work(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    check(lambda x: (x * 2).softmax(-1), x, backward=True)
    cubin.compile_one(request())


def forbid_compiles(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(backend, "_trace", lambda *_: pytest.fail("traced again"))
    monkeypatch.setattr(cubin, "_compile_here", lambda _: pytest.fail("compiled again"))


def entries():
    return {f"{file.path.parent.name}/{file.path.name}" for file in cache.files()}


@pytest.mark.parametrize("is_writable", [True, False])
def test_artifacts_fill_another_cache(device, monkeypatch, tmp_path, is_writable):
    work(device)
    data, saved = torch.compiler.save_cache_artifacts()
    made = entries()
    assert set(saved.pipeline_artifacts) == made and len(made) >= 2
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "other"))
    if not is_writable:
        (tmp_path / "other").write_text("a file where the folder should be")
    assert set(torch.compiler.load_cache_artifacts(data).pipeline_artifacts) == made
    assert entries() == (made if is_writable else set())
    forbid_compiles(monkeypatch)
    work(device)


def test_artifacts_hold_what_was_found_in_the_cache_and_nothing_unused():
    cubin.compile_one(request())
    used = entries()
    cubin.compile_one(request("unused"))
    with CacheArtifactManager.with_fresh_cache():
        cubin.compile_one(request())
        assert set(torch.compiler.save_cache_artifacts()[1].pipeline_artifacts) == used


def test_an_entry_that_another_user_could_have_written_is_no_artifact(folder):
    cache.write("kernels", key := cache.key_of(), b"code")
    (folder / "kernels" / key).chmod(0o666)
    with CacheArtifactManager.with_fresh_cache():
        assert cache.read("kernels", key) is None
        assert torch.compiler.save_cache_artifacts() is None


@pytest.mark.parametrize("name", ["kernels/../notes.txt", "notes/" + "0" * 64, "kernels"])
def test_an_artifact_with_another_name_is_refused(tmp_path, name):
    CacheArtifactManager.record_artifact("pipeline", name, b"text")
    with pytest.raises(ValueError, match="is not the name of an entry"):
        torch.compiler.load_cache_artifacts(torch.compiler.save_cache_artifacts()[0])
    assert not list(tmp_path.iterdir())


def test_force_disable_caches_reads_and_writes_nothing(device, monkeypatch):
    with torch.compiler.config.patch(force_disable_caches=True):
        work(device)
    assert not entries() and torch.compiler.save_cache_artifacts() is None
    work(device)
    with torch.compiler.config.patch(force_disable_caches=True):
        assert entries() and not any(cache.read(*name.split("/")) for name in entries())


# aot_compile


def precompiled(function, *args, **settings):
    settings = {"fullgraph": True, "options": {"fallback": "error"}, **settings}
    with recording() as record, torch._dynamo.config.patch(enable_aot_compile=True):
        function = pipeline.compile(function, **settings).aot_compile((args, {}))
    assert record.launches
    return function


def reloaded(function, monkeypatch, tmp_path):
    function.save_compiled_function(tmp_path / "function")
    forbid_compiles(monkeypatch)
    monkeypatch.setattr(compiler, "compile_module", None)
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "empty"))
    with (tmp_path / "function").open("rb") as file:
        return torch.compiler.load_compiled_function(file, f_globals=globals())


def layer(x, w):
    return (x @ w).softmax(-1), x[1:]


@pytest.mark.parametrize("trains", [False, True])
def test_a_precompiled_function_runs_and_is_saved(device, monkeypatch, tmp_path, trains):
    x, w = (torch.randn(n, 8, device=device, requires_grad=trains) for n in (4, 8))
    made = precompiled(layer, x, w)

    def results(function):
        y, rest = function(x, w)
        return y, rest, *(torch.autograd.grad((y * y).sum(), (x, w)) if trains else ())

    torch.testing.assert_close(results(made), results(layer))
    loaded = reloaded(made, monkeypatch, tmp_path)
    torch.testing.assert_close(results(loaded), results(layer))
    with pytest.raises(RuntimeError, match="size mismatch"):
        loaded(x[:2], w)
    torch.testing.assert_close(results(reloaded(loaded, monkeypatch, tmp_path)), results(layer))


def test_a_precompiled_function_takes_other_dynamic_sizes(device, monkeypatch, tmp_path):
    x, w = torch.randn(40, 8, device=device), torch.randn(8, 8, device=device)
    torch._dynamo.mark_dynamic(example := x[:5].clone(), 0)
    made, compile_kernel = precompiled(layer, example, w), cubin._compile_here
    loaded = reloaded(made, monkeypatch, tmp_path)
    monkeypatch.setattr(cubin, "_compile_here", compile_kernel)  # for the new size's variant
    torch.testing.assert_close(loaded(x, w), layer(x, w))


def test_a_precompiled_function_refuses_what_its_guards_miss(device, monkeypatch, tmp_path):
    x, w = (torch.randn(n, 8, device=device) for n in (4, 8))
    loaded = reloaded(precompiled(layer, x, w), monkeypatch, tmp_path)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="dual level"):
        loaded(forward_ad.make_dual(x, x), w)
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    with hook, pytest.raises(UnsupportedError, match="global module hooks"):
        loaded(x, w)
    torch.testing.assert_close(loaded(x, w), layer(x, w))


def accumulate(total, x):
    total.add_(x)
    return total * x


def test_a_precompiled_function_refuses_inputs_that_overlap_anew(device, monkeypatch, tmp_path):
    total, x = torch.ones(2, 4, device=device), torch.full((4,), 2.0, device=device)
    made = precompiled(accumulate, total, x)
    for function, expected in ((made, 3), (reloaded(made, monkeypatch, tmp_path), 5)):
        assert (function(total, x) == 2 * expected).all()
        with pytest.raises(pipeline.UnsupportedError, match="overlaps another"):
            function(total, total[1])
        assert (total == expected).all()


@torch.library.custom_op("conventions_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def shifted(x):
    return twice(x) + 1


def test_a_precompiled_function_may_call_a_users_op(device, monkeypatch, tmp_path):
    x = torch.ones(4, device=device)
    loaded = reloaded(precompiled(shifted, x), monkeypatch, tmp_path)
    assert loaded(x).tolist() == [3] * 4


def test_aot_compile_says_what_it_cannot_store(device):
    x = torch.ones(2, 4, device=device)
    with pytest.raises(pipeline.UnsupportedError, match=r"cannot store .* is a TwoTensor"):
        precompiled(accumulate, x, TwoTensor(x.clone(), x.clone()))
    with pytest.raises(pipeline.UnsupportedError, match=r"cannot store .* shares memory"):
        precompiled(accumulate, x, x[:])
    with pytest.raises(pipeline.UnsupportedError, match=r"cannot store .* float to be constant"):
        precompiled(lambda x, slope: torch.nn.functional.leaky_relu(x, slope), x, 0.5, dynamic=True)


def test_aot_compile_names_a_users_kernel(device, monkeypatch):
    def function(x):
        double[(1,)](x, 8)

    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda **_: True)  # even with no GPU
    with pytest.raises(pipeline.UnsupportedError, match="your Triton kernel user_double"):
        precompiled(function, torch.ones(8, device=device))


def test_a_function_of_another_release_is_refused(device, monkeypatch, tmp_path):
    x = torch.ones(4, 4, device=device)
    saved = precompiled(layer, x, x.clone()).save_compiled_function(tmp_path / "function")
    monkeypatch.setattr(cache, "_SOURCE", "another")
    with pytest.raises(pipeline.PipelineError, match="another release"):
        torch.compiler.load_compiled_function(io.BytesIO(saved.serialized_data))


_FIRST_PROCESS = """
import pathlib, sys, torch, pipeline
import test_conventions as tests

device, folder = sys.argv[1], pathlib.Path(sys.argv[2])
tests.work(device)
(folder / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
x, w = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
tests.precompiled(tests.layer, x, w).save_compiled_function(folder / "function")
"""
_NEW_PROCESS = """
import pathlib, sys, torch, pipeline

device, folder = sys.argv[1], pathlib.Path(sys.argv[2])
assert torch.compiler.load_cache_artifacts((folder / "artifacts").read_bytes()).pipeline_artifacts

import test_conventions as tests

tests.backend._trace = tests.cubin._compile_here = None
tests.work(device)
with (folder / "function").open("rb") as file:
    function = torch.compiler.load_compiled_function(file)
x, w = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
losses = (f(x, w)[0].square().sum() for f in (function, tests.layer))
torch.testing.assert_close(*(torch.autograd.grad(loss, w) for loss in losses))
"""


def test_a_new_process_with_an_empty_cache_compiles_nothing(device, tmp_path):
    """What other tests have registered with PyTorch would be in the keys of this process."""
    for name, script in {"first": _FIRST_PROCESS, "new": _NEW_PROCESS}.items():
        changes = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PIPELINE_CACHE_DIR": str(tmp_path / name),
        }
        subprocess.run(
            [sys.executable, "-c", script, device, tmp_path], env=os.environ | changes, check=True
        )


def apply(model, x):
    return model(x)


@torch.no_grad()
def test_a_precompiled_function_that_is_frozen_sees_new_weights(device, monkeypatch, tmp_path):
    def build():
        layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.SiLU()
        return torch.nn.Sequential(*layers).to(device).eval()

    x, model = torch.randn(3, 4, device=device), build()
    made = precompiled(apply, build(), x, options={"freezing": True})
    loaded = reloaded(made, monkeypatch, tmp_path)
    for _ in range(2):
        torch.testing.assert_close(loaded(model, x), model(x))
        model[1].running_var.mul_(3)
