"""The GPUs that can be compiled for, and what each kernel's binary keeps of its schedule."""

import re

import pytest
import torch
from helpers import assert_equal, recording

import pipeline
from pipeline import ir
from pipeline.analysis.uniformity import Uniformity
from pipeline.dialects import kern, lanes
from pipeline.errors import InvalidIRError
from pipeline.opt.driver import run as opt
from pipeline.targets.triton_private import compiles_for

STRICT = {"fallback": "error"}


def softmax(target):
    return pipeline.export(lambda x: x.softmax(1), (torch.randn(8, 64),), target=target)


@pytest.mark.parametrize("target", ["sm_75", "sm_87", "sm_88", "sm_110", "sm_121"])
def test_a_gpu_that_triton_compiles_for_is_a_target(target):
    if not compiles_for(target):
        pytest.skip(f"this release of Triton cannot compile for {target}")
    (kernel,) = softmax(target).kernels
    assert f".target {target}" in kernel.ptx and kernel.binary.startswith(b"\x7fELF")


def test_a_kernel_compiles_where_tritons_removal_of_layout_conversions_fails(device):
    def fn(x):
        change = x + (x > 0).any(0, keepdim=True) - x
        largest, noise = change.square().amax((0, 1)), torch.rand_like(x)
        return change, largest, noise, (noise + largest).relu()

    x = torch.randn(6, 3, 7, device=device)
    with recording() as record:
        *results, noise, noisy = pipeline.compile(fn, fullgraph=True, options=STRICT)(x)
    assert record.variants
    assert all(variant.binary("sm_90").cubin.startswith(b"\x7fELF") for variant in record.variants)
    change, largest, *_ = fn(x)
    for got, want in zip([*results, noisy], [change, largest, noise + largest], strict=True):
        assert_equal(got, want, exact=True)


def test_any_other_gpu_is_refused():
    with pytest.raises(pipeline.UnsupportedError, match="Triton cannot compile for sm_99"):
        _ = softmax("sm_99").kernels[0].binary
    with pytest.raises(ValueError, match="unknown target 'sm_70'"):
        softmax("sm_70")


@pytest.mark.parametrize("stage", ["import", "lower-to-ttir", "one kernel"])
def test_emitted_ptx_has_the_register_cap_of_the_kernel_that_runs(stage, tmp_path):
    def limits(ptx):
        return re.findall(r"^\.(?:maxnreg|reqntid) .*", ptx, re.MULTILINE)

    examples = torch.empty(256, 4096), torch.empty(77)
    program = pipeline.export(lambda x, y: (x.sum(0), y.exp()), examples, target="sm_90")
    kernels = program.kernels[:1] if stage == "one kernel" else program.kernels
    assert [".maxnreg" in kernel.ptx for kernel in program.kernels] == [True, False]
    source, output = tmp_path / "in.mlir", tmp_path / "out.ptx"
    source.write_text(kernels[0].ttir if stage == "one kernel" else program.ir(after=stage))
    assert opt([str(source), "--emit=ptx", "--target=sm_90", "-o", str(output)]) == 0
    assert limits(output.read_text()) == limits("".join(kernel.ptx for kernel in kernels))


def test_the_table_of_lanes_has_every_op_of_a_kernel():
    names = {getattr(cls, "OPERATION_NAME", "kern.func") for cls in vars(kern).values()}
    assert names - {"kern.func"} == {*lanes.LANE_WISE, *lanes.CROSS_LANE}


def test_an_op_that_the_table_of_lanes_lacks_is_an_error(monkeypatch):
    untiled = softmax("sm_90").ir(after="fuse")
    monkeypatch.delitem(lanes.CROSS_LANE, "kern.reduce")
    with ir.session(), pytest.raises(InvalidIRError, match="nothing says how it treats lanes"):
        module = ir.parse(untiled)
        Uniformity(ir.top_level(module, "kern.func")[0])
