"""Triton's compile step, its worker processes and the disk cache."""

import subprocess
import sys

import pytest

from pipeline import InternalError
from pipeline.targets import cache, cubin, workers
from pipeline.targets.binary import Request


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


def test_a_cache_that_cannot_be_written_fails_no_compile(folder):
    folder.parent.write_text("a file where the folder should be")
    assert cubin.compile_one(request()).name == "scale"


def test_many_kernels_come_back_in_order():
    names = [f"k{number}" for number in range(8)]
    assert [binary.name for binary in cubin.compile_all(map(request, names))] == names


def test_a_worker_process_compiles():
    assert workers.compile_alone(request()).cubin.startswith(b"\x7fELF")


def test_tritons_diagnostics_are_in_the_error():
    with pytest.raises(InternalError, match="no_such_op"):
        cubin.compile_one(request(op="math.no_such_op"))


def test_the_ir_layer_and_the_workers_import_no_torch():
    code = "import sys, pipeline.ir, pipeline.targets.workers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
