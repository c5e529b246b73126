"""A `Program` that is served: what it says of itself, new weights, and the ways to export one."""

import zipfile
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from helpers import needs_gpu
from stand_in_cuda import Driver, Library
from torch import nn
from torch.export import Dim

import pipeline
from pipeline import compiler
from pipeline.runtime import cuda
from pipeline.runtime.ports import Port, Size
from pipeline.saving import archive
from pipeline.targets import triton_private

STRICT, FROZEN = {"fallback": "error"}, {"fallback": "error", "freezing": True}
DATA = Path(__file__).parent / "data"
TARGET = cuda.target_of(0) if torch.cuda.is_available() else "sm_90"


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Model(nn.Module):
    """It has siblings, a batch norm, tied weights, and a buffer of each kind."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.tied = nn.Linear(8, 8, bias=False)
        self.tied.weight = self.a.weight
        self.norm.running_var.uniform_(0.5, 2)
        self.register_buffer("steps", torch.arange(8.0), persistent=False)
        self.eval()

    def forward(self, x):
        return self.tied(self.norm(self.a(x) * self.b(x))) + self.steps


def made(device):
    with torch.device(device):
        return Model(), torch.randn(3, 8)


def round_trip(program, folder):
    program.save(folder / "program")
    return pipeline.load(folder / "program")


def assert_state(program, expected):
    torch.testing.assert_close(program.state_dict(), dict(expected), rtol=0, atol=0)


def forbid_compiles(monkeypatch):
    monkeypatch.delattr(triton_private, "compile_ttir")
    monkeypatch.delattr(compiler, "compile_module")


# What it takes and returns


def test_inputs_and_outputs(device, tmp_path):
    def function(x, flag, *, more):
        return {"y": x[:, 1:].half(), "rest": (torch.cat([x, x]).argmax(1), more["z"] * flag)}

    x, z = torch.ones(4, 3, device=device), torch.ones(5, dtype=torch.int32, device=device)
    shapes = {
        "x": {0: Dim("batch", min=2, max=6)},
        "flag": None,
        "more": {"z": {0: Dim.AUTO(min=2)}},
    }
    program = pipeline.export(function, (x, 2), {"more": {"z": z}}, shapes, TARGET)
    batch, length = Size("batch", 2, 6), Size("more_z.shape[0]", 2, None)
    for each in (program, round_trip(program, tmp_path)):
        assert each.inputs == (("x", torch.float32, (batch, 3)), ("more_z", torch.int32, (length,)))
        assert each.outputs == (
            Port("y", torch.float16, (batch, 2)),
            Port("rest_0", torch.int64, (Size("batch*2", 4, 12),)),
            Port("rest_1", torch.int32, (length,)),
        )


def test_a_range_begins_at_the_least_size_that_runs():
    for function, least in [(lambda x: x.t(), 0), (lambda x: x[0], 1)]:
        program = pipeline.export(function, (torch.ones(4, 3),), None, [{0: Dim("rows", max=9)}])
        assert program.inputs[0].shape == (("rows", least, 9), 3)


def test_format_1_describes_itself_but_has_no_names_for_weights():
    program = pipeline.load(DATA / "format_1.pipeline")
    (x,) = program.inputs
    assert (x.name, x.dtype, x.shape[0].max, x.shape[1]) == ("x", torch.float32, 64, 3)
    assert [port.name for port in program.outputs] == ["y", "rows"]
    for attempt in (program.state_dict, lambda: program.load_state_dict({})):
        with pytest.raises(pipeline.UnsupportedError, match="has format 1"):
            attempt()


# New weights


@pytest.mark.parametrize("options", [STRICT, FROZEN], ids=["plain", "frozen"])
def test_weights_are_replaced_with_no_compile(device, tmp_path, monkeypatch, options):
    (model, x), (other, _) = made(device), made(device)
    shapes = [{0: Dim("batch", min=1, max=4)}]
    program = pipeline.export(model, (x,), None, shapes, TARGET, options)
    assert bool(program._graph.folding) == (options is FROZEN)
    loaded = round_trip(program, tmp_path)
    for each in (program, loaded):
        assert list(each.state_dict()) == list(model.state_dict())
        torch.testing.assert_close([each(x), each(x[:1])], [model(x), model(x[:1])])
    forbid_compiles(monkeypatch)
    for each in (program, loaded):
        assert each.load_state_dict(other.state_dict()) == ([], [])
        assert_state(each, other.state_dict())
        torch.testing.assert_close([each(x), each(x[:1])], [other(x), other(x[:1])])
    torch.testing.assert_close(round_trip(loaded, tmp_path)(x), other(x))


@pytest.fixture(scope="module")
def served():
    """A frozen program, the model whose weights it shares, and an input."""
    model, x = made("cuda" if torch.cuda.is_available() else "cpu")
    return pipeline.export(model, (x,), target=TARGET, options=FROZEN), model, x


def test_a_frozen_program_follows_writes_to_the_model(served):
    program, model, x = served
    program(x)
    model.b.weight.data.neg_()
    program.state_dict()["norm.running_mean"].add_(1)
    torch.testing.assert_close(program(x), model(x))


def test_a_refused_state_changes_nothing(served):
    program, model, _ = served
    before, good, last = deepcopy(model.state_dict()), Model().state_dict(), "norm.running_var"
    for state, error, message in [
        ({k: v for k, v in good.items() if k != last}, ValueError, f"lacks '{last}'"),
        (good | {"c.weight": good[last]}, ValueError, "unexpected 'c.weight'"),
        (good | {last: torch.ones(1)}, ValueError, r"of shape \(8,\), not .* \(1,\)"),
        (
            good | {last: good[last].half()},
            ValueError,
            "must be torch.float32 .* not torch.float16",
        ),
        (good | {last: good[last].to("meta")}, ValueError, "on the meta device"),
        (good | {last: good[last].to_sparse()}, TypeError, "sparse"),
        (good | {last: [1.0] * 8}, TypeError, "list"),
        (good | {"tied.weight": torch.ones(8, 8)}, ValueError, "tied, but are given different"),
        (model, TypeError, "must be a dict"),
    ]:
        with pytest.raises(error, match=message):
            program.load_state_dict(state)
        assert_state(program, before)


def test_a_state_may_be_partial_or_the_programs_own(served):
    program, model, x = served
    before, own = deepcopy(model.state_dict()), program.state_dict()
    swapped = {"a.bias": own["b.bias"], "b.bias": own["a.bias"], "b.weight": own["b.weight"].T}
    expected = before | {name: value.clone() for name, value in swapped.items()}
    missing, unexpected = program.load_state_dict(swapped | {"c": x}, strict=False)
    assert "a.weight" in missing and "a.bias" not in missing and unexpected == ["c"]
    assert_state(program, expected)
    del before["tied.weight"]  # as a safetensors file has tied weights once
    program.load_state_dict(before)
    torch.testing.assert_close(program(x), model(x))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x.add_(1) * self.weight.exp2()) + 0


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=needs_gpu)])
def test_state_that_the_program_writes_is_read_and_reset(device, mode):
    """With a GPU, the program runs on a copy of the weights."""
    model, options = Counter(), FROZEN | {"mode": mode}
    program = pipeline.export(model, (torch.ones(4),), target=TARGET, options=options)
    x = torch.empty(4, device=device)
    for weight, total in [(1.0, 6), (2.0, 12)]:
        program.load_state_dict({"weight": torch.full((4,), weight), "total": torch.zeros(4)})
        *_, last = (program(x.zero_()).tolist() for _ in range(3))
        assert last == program.state_dict()["total"].tolist() == [total] * 4


def test_a_written_input_may_not_be_a_folded_weight(device):
    model = Counter().to(device)
    program = pipeline.export(model, (torch.ones(4, device=device),), target=TARGET, options=FROZEN)
    with pytest.raises(ValueError, match="shares memory with a parameter"):
        program(model.weight.detach())


# From the meta device


@pytest.mark.parametrize("options", [STRICT, FROZEN], ids=["plain", "frozen"])
def test_weights_come_after_the_export(device, tmp_path, monkeypatch, options):
    (empty, example), (model, x) = made("meta"), made(device)
    program = pipeline.export(empty, (example,), target=TARGET, options=options)
    assert empty.a.weight.is_meta and empty.tied.weight is empty.a.weight
    loaded = round_trip(program, tmp_path)
    assert not archive.read(tmp_path / "program")[1][archive.WEIGHTS]
    monkeypatch.delattr(compiler, "compile_module")
    for each in (program, loaded):
        assert all(value.is_meta for value in each.state_dict().values())
        with pytest.raises(ValueError, match=r"lacks 'steps' .*named_buffers"):
            each.load_state_dict(model.state_dict())
        each.load_state_dict(model.state_dict(), strict=False)
        for attempt, argument in [(each, x), (each.save_c, tmp_path / "c")]:
            with pytest.raises(pipeline.PipelineError, match="no values for 'steps'"):
                attempt(argument)
        each.load_state_dict({"steps": model.steps}, strict=False)
        torch.testing.assert_close([each(x), round_trip(each, tmp_path)(x)], [model(x)] * 2)


def test_a_meta_tensor_that_cannot_be_loaded_is_named():
    model, x = made("meta")
    model.b.mask = torch.ones(3, device="meta")
    with pytest.raises(ValueError, match=r"b\.mask is on the meta device"):
        pipeline.export(model, (x,))
    assert model.a.weight.is_meta


# From an ExportedProgram


def test_an_exported_program_keeps_its_names_ranges_and_lines(device, tmp_path):
    model, x = made(device)
    traced = torch.export.export(model, (x,), dynamic_shapes=[{0: Dim("batch", min=1, max=7)}])
    torch.export.save(traced, tmp_path / "model.pt2")
    for given in (traced, torch.export.load(tmp_path / "model.pt2").run_decompositions()):
        program = pipeline.export(given, target=TARGET, options=FROZEN)
        assert program.inputs == (("x", torch.float32, (Size("x.shape[0]", 1, 7), 8)),)
        assert_state(program, model.state_dict())
        torch.testing.assert_close([program(x[:1]), program(x)], [model(x[:1]), model(x)])
        assert Path(__file__).name in program.kernels[-1].ttir
    with pytest.raises(TypeError, match="has its own args"):
        pipeline.export(traced, (x,))


def test_an_exported_program_keeps_its_conditions_and_its_writes(device):
    class Related(Counter):
        def forward(self, pair, scale, *, count):
            self.total.add_(scale)
            return pair[0].sum() + count + self.total, pair[1] + torch.ones(
                1, device=pair[1].device
            )

    def arguments(device, *lengths):
        return [torch.ones(n, device=device) for n in lengths], 2.0

    size = Dim("size", min=2, max=9)
    shapes = {"pair": [{0: size}, {0: size + 1}], "scale": None, "count": Dim.DYNAMIC}
    model = Related().to("meta")
    traced = torch.export.export(
        model, arguments("meta", 3, 4), {"count": 5}, dynamic_shapes=shapes
    )
    code = traced.graph_module.code
    program, model = pipeline.export(traced, target=TARGET, options=STRICT), Related().to(device)
    assert traced.graph_module.code == code and traced.state_dict["total"].is_meta
    program.load_state_dict(model.state_dict())
    for _ in range(2):
        given = arguments(device, 5, 6)
        torch.testing.assert_close(program(*given, count=7), model(*given, count=7))
    with pytest.raises(ValueError, match="pair_1"):
        program(*arguments(device, 5, 5), count=7)


# Several targets


def test_one_file_serves_several_targets(device, tmp_path, monkeypatch):
    (model, x), (other, _), targets = made(device), made(device), ["sm_75", TARGET]
    program = pipeline.export(model, (x,), target=targets, options=FROZEN)
    loaded = round_trip(program, tmp_path)
    assert loaded.targets == program.targets == targets
    with zipfile.ZipFile(tmp_path / "program") as file:
        ptx = b"".join(file.read(name) for name in file.namelist() if name.endswith(".ptx"))
    assert all(f".target {target}".encode() in ptx for target in targets)
    stored = archive.read(tmp_path / "program")[1][archive.WEIGHTS]
    assert len(stored) == len([*model.parameters(), *model.buffers()])
    forbid_compiles(monkeypatch)
    loaded.load_state_dict(other.state_dict())
    monkeypatch.setattr(pipeline.program, "_target_of", lambda device: TARGET)
    torch.testing.assert_close(loaded(x), other(x))
    assert loaded._others[TARGET]._loaded and not loaded._loaded
    monkeypatch.setattr(cuda, "target_of", lambda device: "sm_86")
    with pytest.raises(pipeline.PipelineError, match=f"sm_75 and {TARGET}, but cuda:0 is sm_86"):
        loaded._exported.entry_on(torch.device("cuda:0"))
    for wrong in (None, "sm_86"):
        with pytest.raises(ValueError, match=f"must be one of sm_75, {TARGET}"):
            program.save_c(tmp_path / "c", target=wrong)


@pytest.mark.slow
def test_c_gets_the_folding_of_the_weights_last_loaded(tmp_path):
    (empty, example), (model, x) = made("meta"), made("cpu")
    program = pipeline.export(empty, (example,), target="sm_90", options=FROZEN)
    driver = Driver(tmp_path)
    for number, each in enumerate([program, round_trip(program, tmp_path)]):
        each.load_state_dict(model.state_dict() | {"steps": model.steps})
        each(x)
        each.load_state_dict((model := Model()).state_dict())
        library = Library(each, tmp_path / str(number), driver)
        torch.testing.assert_close(library.run(library.load(), *library.prepare(x)), [model(x)])


@pytest.mark.parametrize("target", [[], [90], None, ["sm_90", "gfx942"]])
def test_bad_targets_are_refused(target):
    with pytest.raises((TypeError, ValueError), match="target"):
        pipeline.export(torch.sin, (torch.ones(1),), target=target)
