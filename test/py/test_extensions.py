"""Users' own rules and passes."""

import runpy
from pathlib import Path

import pytest
import torch
from helpers import check

import pipeline
from pipeline import ir
from pipeline.frontend.capture.user_rules import USER_RULES
from pipeline.pass_manager.inserted import INSERTED

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _no_extension_stays():
    yield
    USER_RULES.clear()
    INSERTED.clear()


@torch.library.custom_op("extension_test::cube", mutates_args=())
def cube(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return (x * x * x * scale).contiguous()


cube.register_fake(lambda x, scale=1.0: x.new_empty(x.shape))
# Not the true gradient, so that a test can tell it from that of the rule's own ops.
cube.register_autograd(lambda context, grad: (grad * 7, None))


@torch.library.custom_op("extension_test::both", mutates_args=())
def both(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), x.sum(0)


both.register_fake(lambda x: (torch.empty_like(x), x.new_empty(x.shape[1:])))


@torch.library.custom_op("extension_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def append(
    cache: torch.Tensor, totals: list[torch.Tensor], at: torch.Tensor, row: torch.Tensor
) -> torch.Tensor:
    cache[at] = row
    for total in totals:
        total[1:].add_(row[1:])
    return row * 2


append_op = torch.library.custom_op(
    "extension_test::append", append, mutates_args=["cache", "totals"]
)
append_op.register_fake(lambda cache, totals, at, row: torch.empty_like(row))
torch.library.define("extension_test::head", "(Tensor(a) x) -> Tensor(a)")


def cube_rule(x, scale=1.0):
    return x * x * x * scale


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("custom_rule", "kernels without the rule: 2\nkernels with the rule: 1\n"),
        ("custom_pass", "fast_exp after import: False\nfast_exp after approximate_exp: True\n"),
    ],
)
def test_the_examples(name, printed, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("op", [cube, torch.ops.extension_test.cube])
def test_a_rule_fuses_until_it_is_removed(device, op):
    def fn(x):
        return cube(x.t() + 1, scale=0.5).view(-1) * 2

    x = torch.randn(5, 7, device=device)
    rule = pipeline.register_rule(op)(cube_rule)
    record = check(fn, x, dynamic=True)
    assert (record.launches, record.calls, rule(2)) == (1, [], 8)
    rule.remove()
    torch._dynamo.reset()
    assert check(fn, x).calls == ["extension_test.cube.default"]


def test_an_op_keeps_its_own_gradient(device):
    pipeline.register_rule(cube)(cube_rule)
    x = torch.randn(9, device=device, requires_grad=True)
    assert not check(lambda x: cube(x.sin()), x, backward=True).calls


def test_a_rule_may_return_several_results_and_its_argument(device):
    pipeline.register_rule(both)(lambda x: (x, x.sum(0)))
    assert not check(lambda x: both(x), torch.randn(4, 6, device=device)).calls


def test_a_rule_may_use_composite_ops_and_update_its_own_temporaries(device):
    @pipeline.register_rule(cube)
    def rule(x, scale=1.0):
        y = torch.square(x.reshape(-1))
        y[:3] *= scale
        y[3:].mul_(scale)
        return y.reshape(x.shape) * x

    x = torch.randn(4, 6, device=device).t()
    assert not check(lambda x: cube(x, 2.0), x).calls
    torch.testing.assert_close(pipeline.export(lambda x: cube(x, 2.0), (x,))(x), cube(x, 2.0))


def test_a_rule_may_decline(device):
    pipeline.register_rule(cube)(lambda x, scale=1.0: x**3 if scale == 1 else NotImplemented)
    record = check(lambda x: cube(x) + cube(x, 2.0), torch.randn(8, device=device))
    assert record.calls == ["extension_test.cube.default"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            lambda x: x.double(),
            r"returns torch.float64 \[3\] on .*, but the op gives torch.float32",
        ),
        (lambda x: x[1:], r"returns torch.float32 \[2\]"),
        (lambda x: None, "returns None"),
        (lambda x: x.add_(1), "changes an argument"),
    ],
)
def test_a_rule_that_disagrees_with_its_op(device, rule, message):
    pipeline.register_rule(cube)(rule)
    with pytest.raises(Exception, match=f"the rule for extension_test.cube.default {message}"):
        pipeline.compile(lambda x: cube(x), fullgraph=True)(torch.ones(3, device=device))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rule_may_write_where_its_op_does(device, dynamic):
    def fn(cache, total, at, x):
        own = x.cos()
        before = cache.sum(0)
        return append_op(cache[1], [total, own], at, x.sin()) + own, before, cache.amax(0)

    pipeline.register_rule(append_op)(append)
    cache, total, x = (torch.randn(shape, device=device) for shape in [(2, 5, 3), (3,), (3,)])
    assert not check(fn, cache, total, torch.tensor([3], device=device), x, dynamic=dynamic).calls


def test_a_rule_that_writes_serves_training_and_export(device):
    def fn(steps, x):
        bump(steps)
        return x * steps

    pipeline.register_rule(bump)(lambda x: x.add_(1))
    steps, x = torch.zeros(3, device=device), torch.randn(3, device=device)
    assert not check(fn, steps, x.clone().requires_grad_(), backward=True).calls
    program = pipeline.export(fn, (steps.clone(), x))
    assert "extension_test" not in program.ir(after="import")
    torch.testing.assert_close((program(steps, x), steps), (x, torch.ones_like(x)))


def test_a_rule_that_writes_may_decline(device):
    pipeline.register_rule(bump)(lambda x: NotImplemented)
    assert check(lambda x: bump(x), torch.ones(3, device=device)).calls == [
        "extension_test.bump.default"
    ]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda cache, totals, at, row: row[:].mul_(2), "which the op does not"),
        (lambda cache, *_: (cache.zero_(), NotImplemented)[1], "and then declines"),
    ],
)
def test_a_rule_that_writes_where_it_may_not(device, rule, message):
    pipeline.register_rule(append_op)(rule)
    cache, at = torch.ones(2, 3, device=device), torch.tensor([0], device=device)
    with pytest.raises(Exception, match=f"changes an argument, {message}"):
        pipeline.compile(lambda *xs: append_op(*xs), fullgraph=True)(cache, [], at, cache[0] + 1)


def test_what_cannot_have_a_rule():
    pipeline.register_rule(cube)(cube_rule)
    for op, message in [
        (cube, "already has a rule"),
        (torch.ops.extension_test.head, "returns an argument or a view of one"),
        (torch.ops.aten.sin.default, "PyTorch's own"),
        (torch.sin, "a rule is for a torch.library.custom_op"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pipeline.register_rule(op)


def subtract_instead(module):
    for op in ir.walk(module.operation):
        if op.name == "graph.pointwise" and ir.get(op, "fn") == "add":
            ir.put(op, fn="sub")


def test_a_pass_changes_the_program_whatever_the_cache_holds(device):
    def result():
        torch._dynamo.reset()
        return pipeline.compile(lambda x, y: x + y, fullgraph=True)(x, y)

    x, y = torch.randn(8, device=device), torch.randn(8, device=device)
    assert torch.equal(result(), x + y)
    inserted = pipeline.register_pass(after="import")(subtract_instead)
    assert torch.equal(result(), x - y)
    inserted.remove()
    assert torch.equal(result(), x + y)


def test_each_pass_runs_once_at_its_level(device):
    seen = []
    for stage in ("lower-to-ttir", "cse", "tile", "fuse"):
        pipeline.register_pass(after=stage)(
            lambda module, stage=stage: seen.append(
                (stage, [op.name for op in ir.ops(module.body)])
            )
        )
    check(torch.neg, torch.randn(8, device=device))
    assert seen == [
        ("cse", ["func.func"]),
        ("fuse", ["func.func", "kern.func"]),
        ("tile", ["kern.func"]),
        ("lower-to-ttir", ["tt.func"]),
    ]


def test_a_pass_that_goes_wrong_is_named(device):
    def raises(module):
        raise KeyError("oops")

    def spoils(module):
        for op in ir.walk(module.operation):
            if op.name == "graph.pointwise":
                ir.put(op, fn="nonsense")

    for function, message in [(raises, "failed with KeyError"), (spoils, "left invalid IR")]:
        inserted = pipeline.register_pass(after="import")(function)
        with pytest.raises(
            pipeline.PipelineError, match=f"'{function.__name__}' {message}"
        ) as error:
            pipeline.export(torch.neg, (torch.ones(3, device=device),))
        assert not isinstance(error.value, pipeline.InternalError)
        inserted.remove()
    with pytest.raises(
        ValueError, match=r"unknown stage 'fuze'; the stages are import, fold-positions, .* fuse,"
    ):
        pipeline.register_pass(after="fuze")
