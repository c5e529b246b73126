"""Where eager raises, compiled code raises too.

A failed assertion ends a CUDA context, so bad data runs in the interpreter, on any machine.
"""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import check, needs_gpu
from torch import tensor

import pipeline
from pipeline.runtime.interpreter import DeviceAssertionError

INTERPRETED = {"interpret": True}
TABLE, COLUMN = torch.arange(12.0).view(3, 4), torch.ones(1, 4)
GOOD, BAD = tensor([0, 0]), tensor([0, 5])
CHANCES = tensor([0.2, 0.5, 0.7])


def unpool(x, indices):
    return F.max_unpool1d(x, indices, 2, output_size=[4])


def repeat(x, repeats):
    return x.repeat_interleave(repeats, output_size=4)


def search(x, sorter):
    return torch.searchsorted(x, x[:1], sorter=sorter)


# A function, its first argument, and a valid and an invalid second one.
BAD_DATA = {
    "size_one": (lambda x, i: x[i], COLUMN, GOOD, BAD),
    "embedding_of_one_row": (lambda x, i: F.embedding(i, x), COLUMN, GOOD, BAD),
    "expanded": (lambda x, i: x.expand(3, 4)[i], COLUMN, GOOD, BAD),
    "constant": (lambda x, i: torch.ones_like(x)[i], TABLE, GOOD, BAD),
    "unused_element": (lambda x, i: x[i][0] + 1, TABLE, GOOD, BAD),
    "cropped": (lambda x, i: F.pad(x[i], (0, 0, 1, -1)), TABLE, GOOD, BAD),
    "cut_from_a_cat": (lambda x, i: torch.cat([x, x[i]])[:4] * 2, TABLE, GOOD, BAD),
    "gathered_again": (lambda x, i: x[i][i * 0], TABLE, GOOD, BAD),
    "power_of_zero": (lambda x, i: x[i] ** 0, TABLE, GOOD, BAD),
    "only_its_shape": (lambda x, i: torch.zeros_like(x[i]), TABLE, GOOD, BAD),
    "scatter_to_one_row": (lambda x, i: x.index_add(0, i, x.expand(2, 4)), COLUMN, GOOD, BAD),
    "one_class": (lambda x, y: F.cross_entropy(x.T[:2], y), COLUMN, GOOD, BAD),
    "one_hot": (lambda x, y: F.one_hot(y, 4) * x, COLUMN, GOOD, BAD),
    "one_hot_negative": (lambda x, y: F.one_hot(y, 4) * x, COLUMN, GOOD, -BAD),
    "unpool": (unpool, TABLE[None, :2, :2], tensor([[[0, 3], [1, 2]]]), tensor([[[0, 4], [1, 2]]])),
    "too_many_repeats": (repeat, CHANCES, tensor([1, 2, 1]), tensor([1, 2, 3])),
    "negative_repeats": (repeat, CHANCES, tensor([1, 2, 1]), tensor([2, -1, 3])),
    "sorter": (search, CHANCES, tensor([0, 1, 2]), tensor([0, 1, 3])),
    "bce_target": (lambda x, y: F.binary_cross_entropy(x, y), CHANCES, CHANCES, CHANCES * 255),
    "bce_input": (lambda y, x: F.binary_cross_entropy(x, y), CHANCES, CHANCES, -CHANCES),
    "bernoulli": (lambda x, p: p.bernoulli() + x, CHANCES, torch.ones(3), CHANCES * 2),
    "normal": (lambda x, std: torch.normal(x, std), CHANCES, torch.zeros(3), -CHANCES),
    "overflow": (lambda x, n: x.masked_fill(x > 1, n), TABLE.half(), tensor(-1e4), tensor(-1e9)),
    "assertion": (lambda x, y: (torch._assert_async(y), x + y)[1], TABLE, tensor(1), tensor(0)),
    "cholesky": (
        lambda x, a: torch.linalg.cholesky(a).sum() + x,
        CHANCES,
        torch.eye(3),
        -torch.eye(3),
    ),
    "inverse": (
        lambda x, a: torch.linalg.inv(a).sum() + x,
        CHANCES,
        torch.eye(3),
        torch.zeros(3, 3),
    ),
}


@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data_fails_an_assertion(device, case):
    function, x, valid, invalid = BAD_DATA[case]
    fallback = "allow" if case in ("cholesky", "inverse") else "error"
    options = {**INTERPRETED, "fallback": fallback}
    compiled = pipeline.compile(function, fullgraph=True, options=options)
    torch.testing.assert_close(compiled(x, valid), function(x, valid))
    with pytest.raises((RuntimeError, IndexError)):
        function(x, invalid)
    with pytest.raises(DeviceAssertionError, match=r" at test_errors.py:\d+"):
        compiled(x, invalid)
    if device == "cuda":
        check(function, x.cuda(), valid.cuda(), fallback=fallback)


@pytest.mark.parametrize("case", ["unused_element", "bce_target", "cholesky"])
def test_assertions_survive_export_and_training(case):
    function, x, valid, invalid = BAD_DATA[case]
    exported = pipeline.export(function, (x, valid), options=INTERPRETED)
    trained = pipeline.compile(function, fullgraph=True, dynamic=True, options=INTERPRETED)
    trained(x.clone().requires_grad_(), valid).sum().backward()
    for compiled, first in ((exported, x), (trained, x.clone().requires_grad_())):
        with pytest.raises(DeviceAssertionError):
            compiled(first, invalid)


@needs_gpu
def test_a_value_outside_the_domain_asserts_on_the_gpu():
    script = (
        "import torch, pipeline\n"
        "loss = lambda x, y: torch.nn.functional.binary_cross_entropy(x, y)\n"
        "x = torch.rand(100, device='cuda')\n"
        "print(pipeline.compile(loss, options={'fallback': 'error'})(x, x + 1))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0
    assert "device-side assert" in run.stderr


ONE_KERNEL = {
    "embedding": lambda x, i: F.embedding(i, x).flatten(0, 1).T * 2,
    "halves": lambda x, i: x[i][..., :8] * x[i][..., 8:],
    "joined": lambda x, i: torch.cat([x[i], x[i + 1]], 1),
    "few_summed": lambda x, i: x[i].sum(1),
    "flipped_and_padded": lambda x, i: F.pad(x[i].flip(1), (0, 0, 1, 1)),
    "repeated": lambda x, i: x[i].repeat(2, 1, 1).repeat_interleave(2, 1),
    "one_hot": lambda x, i: F.one_hot(i, 20).float(),
    "filled": lambda x, i: x.half().masked_fill(x > 0.5, x[0, 0]),
    "bce": lambda x, i: F.binary_cross_entropy(x.sigmoid(), x, reduction="none"),
}


@pytest.mark.parametrize("case", ONE_KERNEL)
def test_checks_add_no_launch(device, case):
    x, index = torch.rand(20, 16, device=device), torch.randint(19, (6, 4), device=device)
    torch._dynamo.mark_dynamic(index, 0)
    assert check(ONE_KERNEL[case], x, index).launches == 1


# A function of a tensor and a setting, the tensor's dtype, and a valid and an invalid setting.
BAD_SETTINGS = {
    "masked_fill": (lambda x, n: x.masked_fill(x > 1, n), torch.half, -1e4, -1e9),
    "clamp": (lambda x, n: x.clamp(max=n), torch.int8, 100, 1000),
    "full_like": (lambda x, n: torch.full_like(x, n), torch.uint8, 200, 300),
    "full": (lambda x, n: x + x.new_full((3,), n), torch.uint8, 200, 300),
    "pad": (lambda x, n: F.pad(x, (1, 1), value=n), torch.half, 1e4, 1e9),
    "smooth_l1": (lambda x, beta: F.smooth_l1_loss(x, x * 2, beta=beta), torch.float, 1.0, -1.0),
    "celu": (lambda x, alpha: F.celu(x, alpha), torch.float, 1.0, 0.0),
    "integer_power": (lambda x, power: x**power, torch.long, 2, -1),
    "side": (lambda x, side: torch.searchsorted(x, x, side=side), torch.float, "left", "top"),
    "dimension": (lambda x, dim: x.sum().softmax(dim), torch.float, 0, 3),
    "index_type": (
        lambda x, dtype: F.embedding(x.to(dtype), x.view(3, 1)),
        torch.float,
        torch.long,
        torch.float,
    ),
    "padding": (lambda x, n: F.unfold(x.expand(1, 1, 3, 3), 1, padding=n), torch.float, 1, -1),
    "divisor": (
        lambda x, n: F.avg_pool3d(x.view(1, 1, 1, 3), 1, divisor_override=n),
        *(torch.float, 2, 0),
    ),
}


@pytest.mark.parametrize("case", BAD_SETTINGS)
def test_a_bad_setting_raises_eagers_error(device, case):
    function, dtype, valid, invalid = BAD_SETTINGS[case]
    x = torch.arange(3, device=device).to(dtype)
    check(function, x, valid)
    with pytest.raises((RuntimeError, IndexError)) as eagers:
        function(x, invalid)
    torch._dynamo.reset()
    with pytest.raises(eagers.type) as ours:
        pipeline.compile(function, fullgraph=True)(x, invalid)
    assert str(eagers.value).splitlines()[0] in str(ours.value)


@pytest.mark.parametrize(("case", "limits"), [("full_like", "to 255"), ("integer_power", "from 0")])
def test_a_dynamic_integer_is_checked_in_each_call(device, case, limits):
    function, dtype, valid, invalid = BAD_SETTINGS[case]
    x = torch.arange(3, device=device).to(dtype)
    options = {"fallback": "error"}
    compiled = pipeline.compile(function, fullgraph=True, dynamic=True, options=options)
    for number in (valid, valid + 1):
        torch.testing.assert_close(compiled(x, number), function(x, number))
    with pytest.raises(RuntimeError, match=limits):
        compiled(x, invalid)


@pytest.mark.parametrize("dynamic", [False, True])
def test_padding_cannot_crop_more_than_there_is(device, dynamic):
    def shift(x):
        return F.pad(x, (-3, 3))

    compiled = pipeline.compile(shift, fullgraph=True, dynamic=dynamic)
    for x in (torch.randn(7, device=device), torch.randn(3, device=device)):
        torch.testing.assert_close(compiled(x), shift(x))
    with pytest.raises(RuntimeError, match="crops more than dimension 0 holds"):
        compiled(torch.randn(2, device=device))


def test_padding_cannot_crop_an_empty_tensor(device):
    compiled = pipeline.compile(lambda x: F.pad(x, (1, -1)), fullgraph=True)
    with pytest.raises(RuntimeError, match="crops more than dimension 0 holds"):
        compiled(torch.ones(0, device=device))


OUTSIDE = {
    "select": lambda x, n: x.select(1, n) + 1,
    "select_from_the_end": lambda x, n: x[1:].select(1, -n) + 1,
    "select_scatter": lambda x, n: x.select_scatter(x[:, 0], 1, n),
    "as_strided": lambda x, n: (x + 1).as_strided((4,), (n * 4000,)) + 1,
}


@pytest.mark.parametrize("case", OUTSIDE)
def test_a_view_outside_its_source_is_refused(device, case):
    function, x = OUTSIDE[case], torch.randn(10000, 4, device=device)
    compiled = pipeline.compile(function, fullgraph=True)
    torch.testing.assert_close(compiled(x, 3), function(x, 3))
    with pytest.raises((RuntimeError, IndexError), match=r"out of (range|bounds)"):
        compiled(x, 5)


AT = tensor([0, 2, 1, 1])
OVERLAPS = {
    "shifted": lambda x: x[1:].add_(x[:-1]),
    "copied": lambda x: x[1:].copy_(x[:-1]),
    "transposed": lambda x: x.view(2, -1).mul_(x.view(2, -1).t()),
    "scattered": lambda x: x.scatter_add_(0, AT, x),
    "expanded": lambda x: x[:1].expand(4).add_(x.flip(0)),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_a_write_that_overlaps_its_source_or_itself(name):
    with pytest.raises(RuntimeError, match="unsupported operation"):
        OVERLAPS[name](torch.arange(4.0))
    x = torch.arange(4.0)
    with pytest.raises(RuntimeError, match=r"clone \w+ first"):
        pipeline.compile(OVERLAPS[name], fullgraph=True, dynamic=True, options=INTERPRETED)(x)
    assert x.tolist() == [0, 1, 2, 3]


def test_a_write_that_overlaps_its_source_only_at_a_later_size(device):
    def fn(x):
        y = x * 2
        y[:4] += y[-4:]
        return y

    apart, overlapping, same = (torch.randn(n, 3, device=device) for n in (16, 6, 4))
    compiled = pipeline.compile(fn, fullgraph=True, dynamic=True, options={"fallback": "error"})
    program = pipeline.export(fn, (apart,), dynamic_shapes=({0: torch.export.Dim("n", min=4)},))
    for run, message in [(compiled, "clone that first"), (program, "input 'x'")]:
        assert torch.equal(run(apart), fn(apart))
        with pytest.raises((RuntimeError, ValueError), match=message):
            run(overlapping)
        assert torch.equal(run(same), fn(same))
    with pytest.raises(RuntimeError, match="unsupported operation"):
        fn(overlapping)


def test_a_write_whose_overlap_depends_on_data(device):
    def fn(x, start):
        torch._check((n := start.item()) >= 0)
        torch._check(n <= 4)
        y = x * 2
        y.narrow(0, n, 4).add_(y[:4])
        return y

    x = torch.randn(8, 3, device=device)
    same, overlapping, apart = (torch.tensor(n, device=device) for n in (0, 2, 4))
    compiled, program = pipeline.compile(fn, fullgraph=True), pipeline.export(fn, (x, apart))
    for run, message in [(fn, "unsupported"), (compiled, "clone that"), (program, "assertion")]:
        assert all(torch.equal(run(x, start), fn(x, start)) for start in (same, apart))
        with pytest.raises(RuntimeError, match=message):
            run(x, overlapping)


def test_writes_that_only_seem_to_overlap(device):
    def fn(x):
        x.mul_(x)
        x[:2].copy_(x[2:])
        x[::2].add_(x[1::2])
        x[1:].add_(x[:-1].clone())
        return x.copy_(x)

    check(fn, torch.arange(4.0, device=device), exact=True)
