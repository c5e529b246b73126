"""Whole models from C: on the GPU as a program of their own, and else on the stand-in driver."""

import re
from ctypes import c_uint64, c_void_p

import pytest
import torch
from stand_in_cuda import STREAM, Driver, Library
from torch import nn

from benchmarks import from_c
from examples.deploy import decoder

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("driver"))


def check(case, driver, folder, freezing=False):
    if case.inputs[0].is_cuda:
        assert from_c.from_c(case, folder, freezing)()["error"] is None
        return
    library = Library(from_c.export(case, freezing), folder, driver)
    library.run_main(from_c.RUNNER, from_c.arguments(case, folder))
    assert from_c.mismatch(case, folder) is None


@pytest.mark.parametrize(
    ("name", "freezing"),
    [
        ("llama", False),
        pytest.param("bert", False, marks=slow),
        pytest.param("resnet50", False, marks=slow),
        *(pytest.param(name, True, marks=slow) for name in from_c.NAMES),
    ],
)
def test_model_gives_eagers_results(name, freezing, device, driver, tmp_path):
    check(from_c.build(name, device, tiny=True), driver, tmp_path, freezing)


def test_biases_and_activations_join_their_products(device, driver, tmp_path):
    layers = nn.Linear(24, 33), nn.ReLU(), nn.Linear(33, 16), nn.GELU("tanh"), nn.Linear(16, 7)
    model, x = nn.Sequential(*layers), torch.randn(5, 24)
    case = from_c.Case(model.to(device, torch.bfloat16), (x.to(device, torch.bfloat16),), jobs=1)
    check(case, driver, tmp_path)
    epilogues = re.findall(r"EPILOGUE_(\w+)", (tmp_path / "program.c").read_text())
    assert epilogues == ["RELU", "GELU", "BIAS"]


@slow
@torch.no_grad()
def test_prompts_and_tokens_share_one_cache(driver, tmp_path):
    model = decoder.Decoder(decoder.small_llama(), batch=2, room=48).eval()
    library = Library(decoder.export(model), tmp_path, driver)
    loaded = library.load()

    def generate(prompt, seed):
        library.call("seed", loaded, c_uint64(seed), c_void_p(STREAM))
        text, tokens, start = prompt, prompt, torch.tensor(0)
        for _ in range(3):
            given = library.prepare(tokens, start, torch.tensor(2.0))
            tokens, start, logits = library.run(loaded, *given)
            eager = model.model(text, use_cache=False).logits[:, -1]
            torch.testing.assert_close(logits, eager, rtol=2**-6, atol=2**-7)
            text = torch.cat([text, tokens], 1)
        return text.tolist()

    prompt = torch.randint(300, (2, 21))
    first = generate(prompt, 1)
    generate(prompt[:, :4], 1)
    assert generate(prompt, 1) == first != generate(prompt, 2)
