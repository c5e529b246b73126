"""Random scenarios equal eager, and their check sees what it should. tools/fuzz.py runs more."""

import pytest
import torch
from random_programs import drawn
from random_scenarios import KINDS, Referee, Scenario, Undefined
from scenario_runs import Mismatch, Run
from verdicts import STRATEGIES, judge


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_random_scenario(device, kind, seed):
    scenario = drawn(f"{kind}:{seed}", STRATEGIES[kind])
    verdict = judge(scenario, device)
    assert verdict.status in ("passed", "apart"), f"{scenario}\n{verdict.detail}"


@pytest.mark.parametrize("kind", KINDS)
def test_eager_passes_for_the_compiler(device, kind):
    scenarios = {drawn(seed, STRATEGIES[kind]) for seed in range(4)}
    assert len(scenarios) == 4
    for scenario in scenarios:
        scenario.check(device, Run)


SCENARIO = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        self.count.add_(1)
        return x * 2, x[1:], x * 2, x.detach(), x.detach()
def scenario(s):
    model = Model()
    model.count = torch.nn.Buffer(s.tensor([4], 0))
    s.compile(model)
    s.backward(*s.call(s.tensor([4], 1, grad="leaf"), grad=True))
    s.call_in_error(s.tensor([], 2))
"""


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("the value of call 1, output 0", lambda model, y: (y[0] + 1, *y[1:])),
        ("the value of count", lambda model, y: (model.count.add_(1), y)[1]),
        ("the gradient", lambda model, y: (2 * y[0] - y[0].detach(), *y[1:])),
        ("requires_grad", lambda model, y: (y[0].detach(), *y[1:])),
        ("the sharing of memory", lambda model, y: (y[0], y[1].clone(), *y[2:])),
        ("the sharing of memory", lambda model, y: (y[0], y[1], y[0][:], *y[3:])),
        ("the identity of tensors", lambda model, y: (*y[:4], y[3])),
    ],
)
def test_a_planted_fault_is_named(device, name, fault):
    class Faulty(Run):
        def invoke(self, function, inputs):
            return fault(self.model, function(*inputs))

    with pytest.raises(Mismatch, match=name):
        Scenario("buffers", SCENARIO).check(device, Faulty)


def test_a_missing_error_is_named():
    class Lenient(Run):
        def call_in_error(self, x):
            super().call_in_error(x[None])

    with pytest.raises(Mismatch, match="the error of a bad call"):
        Scenario("indices", SCENARIO).check("cpu", Lenient)


def test_a_write_that_races_with_its_own_reads_is_not_drawn():
    x = torch.zeros(4, 4)
    with Referee(), pytest.raises(Undefined):
        x[:, 1:].add_(x[:, :-1])
