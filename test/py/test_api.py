"""`pipeline.compile` and `torch.compile(backend="pipeline")`: options, errors and dumps."""

import gc
import warnings

import pytest
import torch
from helpers import assert_equal, check, recording
from torch._dynamo.comptime import comptime

import pipeline
from pipeline.options import MODES, Options

STRICT = {"fullgraph": True, "options": {"fallback": "error"}}


def multiply_add(x, y):
    return x + y * y


def spectrum(x):
    return torch.fft.rfft(x + 1).real * 2


def test_every_way_to_compile(device):
    x, y = torch.randn(2, 40, device=device)
    ways = [
        pipeline.compile(multiply_add),
        pipeline.compile(**STRICT)(multiply_add),
        torch.compile(multiply_add, backend="pipeline", mode="reduce-overhead"),
    ]
    for compiled in ways:
        torch._dynamo.reset()
        with recording() as record:
            assert_equal(compiled(x, y), multiply_add(x, y), exact=True)
        assert record.launches == 1


@pytest.mark.parametrize("backend", ["pipeline", "eager"])
@pytest.mark.parametrize("collects", [True, False])
def test_the_collector_pauses_only_while_a_frame_is_compiled_for_us(device, backend, collects):
    seen = []

    def note(_):
        seen.append(gc.isenabled())

    def fn(x):
        comptime(note)
        return x + 1

    gc.enable() if collects else gc.disable()
    try:
        torch.compile(fn, backend=backend, fullgraph=True)(torch.ones(2, device=device))
        assert gc.isenabled() == collects
    finally:
        gc.enable()
    assert seen == [collects and backend != "pipeline"]


def test_modes_and_inductors_names():
    assert [Options.parse({"mode": mode}).mode for mode in MODES] == list(MODES)
    assert Options.parse({"triton.cudagraphs": True}).mode == "reduce-overhead"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert Options.parse({"shape_padding": True}) == Options.parse({"shape_padding": False})
    assert [str(w.message) for w in caught if "pipeline" in str(w.message)] == [
        "pipeline ignores Inductor's options: shape_padding"
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fallbak": "error"}}, "'fallbak'; the options are fallback, freezing"),
        ({"options": {"fallback": "never"}}, "must be 'allow' or 'error', not 'never'"),
        ({"options": {"schedule": -1}}, "'schedule' must be an integer from 0"),
        ({"mode": "fast"}, "must be one of default"),
    ],
)
def test_bad_options_fail_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        pipeline.compile(multiply_add, **settings)


def test_fallbacks_are_listed_or_refused_with_their_line(device):
    x = torch.randn(16, device=device)
    assert "aten._fft_r2c.default" in check(spectrum, x, fallback="allow").fallbacks
    line = spectrum.__code__.co_firstlineno + 1
    with pytest.raises(Exception, match=rf"aten._fft_r2c.default at .*test_api.py:{line}"):
        pipeline.compile(spectrum, **STRICT)(x)


def test_every_stage_is_dumped(device, monkeypatch, tmp_path):
    monkeypatch.setenv("PIPELINE_DUMP_DIR", str(tmp_path))
    check(multiply_add, *torch.randn(2, 8, device=device))
    names = " ".join(path.name for path in tmp_path.rglob("*.*"))
    for part in ("fx.txt", "import.mlir", "fuse.mlir", "tile.mlir", ".ptx", ".cubin", "host_"):
        assert part in names
    tiled = next(tmp_path.rglob("*_tile.mlir")).read_text()
    assert "%load = " in tiled and 'test_api.py":' in tiled and '"load"' not in tiled


def test_training_with_a_tangent_in_other_strides(device):
    def fn(x, w):
        return (x @ w).relu() * x

    x, w = (torch.randn(6, 6, device=device, requires_grad=True) for _ in range(2))
    check(fn, x, w, backward=True)
    tangent = torch.randn(6, 6, device=device).t()
    ours, eager = (
        torch.autograd.grad(f(x, w), (x, w), tangent) for f in (pipeline.compile(fn, **STRICT), fn)
    )
    torch.testing.assert_close(ours, eager)


def test_later_calls_in_other_sizes_and_alignments(device):
    compiled = pipeline.compile(multiply_add, dynamic=True, **STRICT)
    x, y = torch.randn(2, 256, device=device)
    with recording() as record:
        for part in (slice(4, 68), slice(5, 69), slice(8, 41), slice(8, 43)):
            a, b = x[part].detach(), y[part].detach()
            assert_equal(compiled(a, b), multiply_add(a, b), exact=True)
    assert len(record.graphs) == 1 and len(record.variants) == 3


def test_mutation_aliasing_and_strides_follow_eager(device):
    def fn(x, y):
        x.mul_(2)
        return x[1], y + 1

    check(fn, torch.randn(3, 8, device=device)[:, 2:], torch.randn(4, 5, device=device).t())


def test_a_view_of_an_input_that_overlaps_another(device):
    def fn(a, b):
        a.add_(1)
        return b * 2, a[1:]

    x = torch.randn(10, device=device)
    check(fn, x[:6], x[3:], exact=True)


def test_a_detached_result_tracks_no_gradient(device):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    assert not check(lambda x: x.detach() @ x.detach(), x).output.requires_grad
