"""`program.save` and `pipeline.load`."""

import json
import os
import subprocess
import sys
import tracemalloc
import zipfile
from collections import OrderedDict, namedtuple
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import needs_gpu
from torch.export import Dim

import pipeline
from pipeline.runtime import cuda
from pipeline.saving import archive
from pipeline.targets import triton_private

STRICT = {"fallback": "error"}
ROOT = Path(__file__).parents[2]
# Written by the first release, from `format_1_model`. It must never be made again.
FORMAT_1 = Path(__file__).parent / "data" / "format_1.pipeline"


def format_1_model(x, *, scale):
    weight = torch.tensor([[1.0, -2.0], [0.5, 3.0], [4.0, 0.25]], device=x.device)
    y = (x @ weight)[:, 1:] * scale
    return {"y": torch.cond(x.sum() > 0, torch.relu, torch.neg, (y,)), "rows": x.shape[0]}


# Written frozen, for sm_80 and sm_90, from `format_2_model`. It must never be made again either.
FORMAT_2 = FORMAT_1.with_name("format_2.pipeline")


def format_2_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).eval()
    for number, weight in enumerate(model.state_dict().values(), 1):
        weight.copy_(torch.arange(weight.numel()).view_as(weight) + number)
    return model


def round_trip(program, folder):
    program.save(folder / "program")
    return pipeline.load(folder / "program")


def test_format_1_still_runs():
    program = pipeline.load(FORMAT_1)
    for x in (torch.rand(4, 3), -torch.rand(7, 3)):
        torch.testing.assert_close(program(x, scale=0.5), format_1_model(x, scale=0.5))


def test_format_2_still_runs(device):
    program, model, x = pipeline.load(FORMAT_2), format_2_model(), torch.rand(4, 3)
    assert program.targets == ["sm_80", "sm_90"]
    assert program.inputs == (("input", torch.float32, (("batch", 2, 8), 3)),)
    torch.testing.assert_close(program.state_dict(), dict(model.state_dict()))
    is_served = device == "cpu" or cuda.target_of(0) in program.targets
    for _ in range(2):
        torch.testing.assert_close(program(x.to(device) if is_served else x).cpu(), model(x))
        model[1].running_var.add_(1)
        program.load_state_dict(model.state_dict())


@needs_gpu
def test_format_1_still_runs_on_its_gpu():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the file is for sm_90")
    x = torch.rand(7, 3, device="cuda")
    torch.testing.assert_close(pipeline.load(FORMAT_1)(x, scale=0.5), format_1_model(x, scale=0.5))


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
        self.second.weight = torch.nn.Parameter(self.first.weight.detach().T)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        return self.second(self.first(x).softmax(-1)), self.calls * 2


def test_weights_and_state_survive_with_no_compile(device, tmp_path, monkeypatch):
    with torch.device(device):  # moving the model would untie its weights
        model, x = Tied(), torch.randn(5, 16)
    program = pipeline.export(model, (x,), options=STRICT)
    expected, _ = program(x)
    program.save(tmp_path / "program")
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.delattr(triton_private, "compile_ttir")
    loaded = pipeline.load(str(tmp_path / "program"))
    for calls in (2, 3):
        result, count = loaded(x)
        assert torch.equal(result, expected) and count == 2 * calls
    assert [(k.name, k.ptx, k.binary) for k in loaded.kernels] == [
        (k.name, k.ptx, k.binary) for k in program.kernels
    ]
    assert round_trip(loaded, tmp_path)(x)[1] == 8
    manifest, _ = archive.read(tmp_path / "program")
    assert len({value["tensor"]["storage"] for value in manifest["state"]}) == 4
    assert all(v["waits"] for k in manifest["graph"]["kernels"] for v in k["variants"])


def test_weights_pass_through_in_pieces_as_safetensors(device, tmp_path):
    """Python counts the bytes objects that a file is written from or read to, but no tensor."""
    model, index = torch.nn.Embedding(8192, 2048).to(device), torch.tensor([8191], device=device)
    program = pipeline.export(model, (index,), options=STRICT)
    round_trip(program, tmp_path)  # compiles and imports all that is needed
    tracemalloc.start()
    try:
        loaded = round_trip(program, tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < model.weight.nbytes / 4 and torch.equal(loaded(index), model(index))
    with zipfile.ZipFile(tmp_path / "program") as file:
        (stored,) = safetensors.torch.load(file.read(archive.WEIGHTS)).values()
    assert torch.equal(stored.view(torch.float32), model.weight.cpu().flatten())


def test_variants_cover_the_declared_range(device, tmp_path):
    def function(x):
        return (x * 2).softmax(-1)

    sizes = [{0: Dim("rows"), 1: Dim("columns", max=3000)}]
    example = torch.randn(4, 64, device=device)
    loaded = round_trip(
        pipeline.export(function, (example,), None, sizes, options=STRICT), tmp_path
    )
    for rows, columns, offset in [(4, 64, 0), (1, 1, 0), (70, 8, 0), (2, 2999, 0), (4, 64, 1)]:
        x = torch.randn(rows * columns + offset, device=device)[offset:].view(rows, columns)
        torch.testing.assert_close(loaded(x), function(x))


def test_loops_and_sizes_that_depend_on_data(device, tmp_path):
    pair = namedtuple("Pair", "doubled chosen")

    def function(x, count):
        steps = (torch.zeros_like(count), x)
        _, y = torch.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, y * 2), steps)
        return pair(y, OrderedDict(positive=x[x > 0] + 1, top=x.max(0)))

    x, count = torch.randn(9, device=device), torch.tensor(3, device=device)
    result = round_trip(pipeline.export(function, (x, count)), tmp_path)(x, count)
    torch.testing.assert_close(result.doubled, x * 8)
    torch.testing.assert_close(result.chosen["positive"], x[x > 0] + 1)
    assert result.chosen["top"].indices == x.argmax()


def test_wrong_inputs_are_named(monkeypatch):
    program, x = pipeline.load(FORMAT_1), torch.ones(4, 3)
    for wrong, message in [
        (x.double(), "input 'x' must be a float32 .* not a float64"),
        (torch.ones(4, 5), r"shape \(4, 3\) on cpu, not .* shape \(4, 5\)"),
        (x.to("meta"), "on cpu, not .* on meta"),
        (torch.ones(65, 3), "<= 64, but .* dimension 0 of input 'x'.* is 65"),
    ]:
        with pytest.raises(ValueError, match=message):
            program(wrong, scale=0.5)
    with pytest.raises(ValueError, match=r"exported as the constant 0\.5"):
        program(x, scale=2.0)
    monkeypatch.setattr(cuda, "target_of", lambda device: "sm_80")
    with pytest.raises(pipeline.PipelineError, match="architecture sm_90, but cuda:0 is sm_80"):
        program._exported.entry_on(torch.device("cuda:0"))


def test_bad_files_are_named(tmp_path):
    path, whole = tmp_path / "program", FORMAT_1.read_bytes()

    def rewritten(name, change):
        with zipfile.ZipFile(FORMAT_1) as old, zipfile.ZipFile(path, "w") as new:
            for member in old.namelist():
                data = old.read(member)
                new.writestr(member, change(data) if member == name else data)
        return path.read_bytes()

    def newer(data):
        return json.dumps(json.loads(data) | {"format": archive.FORMAT + 1})

    at = len(whole) // 2
    for contents, message in [
        (b"", "not a program file"),
        (whole[:at], "truncated"),
        (whole[:-1], "truncated"),
        (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], "damaged or was altered"),
        (rewritten("kernels/0.cubin", lambda data: data + b"0"), "0.cubin does not match"),
        (rewritten("manifest.json", lambda data: data.replace(b"0.5", b"0.6")), "altered"),
        (rewritten("manifest.json", newer), "newer than this release"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(pipeline.PipelineError, match=message):
            pipeline.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space")

    path = tmp_path / "program"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        pipeline.load(FORMAT_1).save(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_what_cannot_be_stored_is_named(tmp_path):
    class Hinted(torch.nn.Module):
        def forward(self, x):
            return torch.ops.higher_order.hints_wrapper(lambda y: y + 1, (x,), {}, hints={})

    program = pipeline.export(Hinted(), (torch.ones(3),))
    with pytest.raises(pipeline.UnsupportedError, match=r"cannot save the call of .*hints_wrapper"):
        program.save(tmp_path / "program")


LOAD_AND_RUN = """
import sys, time, torch, pipeline
import transformers.modeling_outputs
from pipeline.targets import triton_private

del triton_private.compile_ttir
tokens, expected = torch.load(sys.argv[2])
load = pipeline.load
start = time.perf_counter()
program = load(sys.argv[1])
loaded = time.perf_counter()
logits = program(input_ids=tokens).logits
torch.cuda.synchronize()
print(f"load: {loaded - start:.2f} s, first call: {time.perf_counter() - loaded:.2f} s")
assert torch.equal(logits[:, ::32], expected)
assert "pipeline.compiler" not in sys.modules
"""


@needs_gpu
@pytest.mark.gpu_models
def test_gpt2_runs_in_a_new_process(tmp_path, capsys):
    from benchmarks.models import gpt2

    with torch.device("cuda"):
        model, inputs = gpt2()
    model, tokens = model.bfloat16().eval(), inputs["input_ids"]
    target = cuda.target_of(tokens.device.index)
    program = pipeline.export(model, (), {"input_ids": tokens}, target=target)
    program.save(tmp_path / "gpt2")
    logits = program(input_ids=tokens).logits[:, ::32].clone()
    with torch.no_grad():
        eager = model(input_ids=tokens).logits[:, ::32]
    assert (logits - eager).float().norm() < 0.05 * eager.float().norm()
    torch.save((tokens, logits), tmp_path / "expected")
    command = [sys.executable, "-c", LOAD_AND_RUN, tmp_path / "gpt2", tmp_path / "expected"]
    env = {**os.environ, "PIPELINE_CACHE_DIR": str(tmp_path / "empty")}
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "empty").exists()
    with capsys.disabled():
        print(f"\ngpt2, {(tmp_path / 'gpt2').stat().st_size >> 20} MiB: {done.stdout}")


def test_a_saved_program_names_files_but_no_folder(device, tmp_path):
    def function(x, index):
        return (x[index] @ x.T).sin()

    x, index = torch.randn(5, 8, device=device), torch.tensor([0, 4], device=device)
    loaded = round_trip(pipeline.export(function, (x, index), options=STRICT), tmp_path)
    with zipfile.ZipFile(tmp_path / "program") as file:
        contents = b"".join(map(file.read, file.namelist()))
    for folder in (Path(__file__).parent, Path.cwd(), Path(sys.prefix)):
        assert bytes(folder) not in contents
    line = function.__code__.co_firstlineno + 1
    assert any(f"in index at test_saving.py:{line}" in kernel.ttir for kernel in loaded.kernels)


@pytest.mark.slow
def test_two_gigabytes_of_weights_add_under_a_quarter_to_the_peak(capsys):
    command = [sys.executable, "-m", "benchmarks.weight_memory"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    with capsys.disabled():
        print(f"\n{done.stdout}")
