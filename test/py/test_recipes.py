"""Runs each section of docs/recipes.md as it stands, and again with every compile switched off."""

import re
from collections import Counter
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import recording
from test_docs import BLOCK, ROOT

from pipeline.frontend import backend
from pipeline.torch_private import autograd

accelerate = pytest.importorskip("accelerate")

_PARTS = re.split(r"(?m)^## (.*)", (ROOT / "docs" / "recipes.md").read_text("utf-8"))
CODE = {
    heading: "\n".join(text for _, kind, text in BLOCK.findall(body) if kind == "python")
    for heading, body in zip(["Setup", *_PARTS[1::2]], _PARTS[::2])
}


def run(code, stance="force_eager", prepare=""):
    """The variables that a recipe leaves, and the model's weights `before` it."""
    names = {}
    torch.manual_seed(0)
    exec(CODE["Setup"] + prepare, names)
    before = deepcopy(names["model"].state_dict())
    try:
        with torch.compiler.set_stance(stance), torch.backends.cudnn.flags(True, allow_tf32=False):
            exec(code, names)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
    return SimpleNamespace(**names, before=before)


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Gives the compiled run and eager's. `runs` is how often each graph must have run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.CompileConfig, "_compile_all_devices", True)
    calls, entry_of = Counter(), backend._entry

    def counting(options, graph):
        entry = entry_of(options, graph)
        return autograd.boxed(lambda arguments: calls.update([graph]) or entry(arguments))

    def compare(heading, runs, prepare=""):
        eager = run(CODE[heading], prepare=prepare)
        with recording() as record:
            ours = run(CODE[heading], "default", prepare)
        assert [calls[graph] for graph in record.graphs] == runs
        assert all(graph.kernels for graph in record.graphs) and not record.fallbacks
        return ours, eager

    monkeypatch.setattr(backend, "_entry", counting)
    return compare


def update(outcome):
    """All that training has added to the weights."""
    after = outcome.model.state_dict()
    return torch.cat([(after[name] - old).flatten() for name, old in outcome.before.items()])


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5)


def test_each_section_has_its_test():
    assert all(f"test_{heading.lower()}" in globals() for heading in CODE.keys() - {"Setup"})


def test_trainer(both):
    ours, eager = both("Trainer", runs=[2, 2, 1])
    assert_close(ours.loss, eager.loss)
    assert (update(ours) - update(eager)).norm() < 1e-3 * update(eager).norm()
    saved = transformers.LlamaForCausalLM.from_pretrained("trained").to(ours.device)
    torch.testing.assert_close(saved.state_dict(), ours.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_checkpointing(both):
    outcomes = both("Checkpointing", runs=[1, 1])
    assert_close(*([x.loss, *(p.grad for p in x.model.parameters())] for x in outcomes))


def test_generate(both):
    wanted = "return_dict_in_generate=True, output_logits=True, eos_token_id=None"
    ours, eager = both("Generate", runs=[5], prepare=f"model.generation_config.update({wanted})")
    assert torch.equal(ours.generated.sequences, eager.generated.sequences)
    assert_close(ours.generated.logits, eager.generated.logits)


def test_accelerate(both):
    ours, eager = map(update, both("Accelerate", runs=[4, 4]))
    precise = update(run(CODE["Accelerate"].replace('"bf16"', '"no"')))
    assert (ours - precise).norm() <= 2 * (eager - precise).norm() < 0.1 * precise.norm()


def test_lora(both):
    pytest.importorskip("peft")
    ours, eager = both("LoRA", runs=[2, 2, 1])
    trained = [p for name, p in ours.model.named_parameters() if "lora_B" in name]
    assert trained and all(p.any() for p in trained)
    assert_close(ours.model.state_dict(), eager.model.state_dict())
    assert_close(ours.logits, eager.logits)


def test_diffusers(both):
    pytest.importorskip("diffusers")
    ours, eager = both("Diffusers", runs=[2, 1])
    assert eager.images.std() > 0.01
    assert_close(ours.images, eager.images)
