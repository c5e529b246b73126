"""Whole models against eager: shrunken everywhere, and at full size where there is a GPU."""

import fcntl
from copy import deepcopy
from functools import partial

import pytest
import torch
import transformers as hf
from helpers import assert_equal, needs_gpu, recording
from transformers.modeling_attn_mask_utils import _prepare_4d_causal_attention_mask

import pipeline
from benchmarks import models, shrunken
from benchmarks.agreement import disagreement, observe, prepared
from benchmarks.step_cases import FineTuning, Generation, Setting

SLOW = {models.convnext, models.deberta, models.gemma2, models.swin2sr}
CASES = [
    pytest.param(
        model.__name__,
        training,
        id=model.__name__ + "_training" * training,
        marks=[pytest.mark.slow] * (model in SLOW),
    )
    for training, listed in ((False, models.INFERENCE), (True, models.TRAINING))
    for model in listed
]


def check_model(build, training, device, dtype, reference, products="auto"):
    """The compiled model is as close as eager to a run in the wider type `reference`."""
    model, inputs = prepared(build, training, device, dtype)
    options = {"fallback": "error", "products": products}
    with recording() as record:
        actual = observe(
            pipeline.compile(deepcopy(model), fullgraph=True, options=options), inputs, training
        )
    eager = observe(deepcopy(model), inputs, training)
    precise = observe(model.to(reference), inputs, training)
    assert disagreement(actual, eager, precise) is None
    assert record.launches and not record.fallbacks
    return record


def attends(record):
    return any("scores = true" in kernel.lower.untiled for kernel in record.kernels)


@pytest.fixture
def true_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.usefixtures("true_float32")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "training"), CASES)
def test_shrunken_model(name, training, dtype, device):
    check_model(getattr(shrunken, name), training, device, dtype, torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "training"), [("gemma2", True), ("deberta", True), ("swin2sr", False)]
)
def test_shrunken_model_with_its_attention_fused(name, training, device):
    build = getattr(shrunken, name)
    assert attends(check_model(build, training, device, torch.bfloat16, torch.float64, "generate"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"],
)
def test_pretrained_model_with_its_attention_fused(name, dtype):
    """Trained weights have outliers that random ones lack."""
    text = "A compiler translates a program from one language into another. " * 6
    inputs = {
        "input_ids": hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    }
    inputs |= {"decoder_input_ids": inputs["input_ids"].clone()} if "t5" in name else {}
    model = hf.AutoModel.from_pretrained(name, attn_implementation="eager", use_cache=False).eval()
    options = {"fallback": "error", "products": "generate", "interpret": True}
    with torch.no_grad(), recording() as record:
        precise = deepcopy(model).double()(**inputs)[0]
        eager = model.to(dtype)(**inputs)[0]
        actual = pipeline.compile(model, fullgraph=True, options=options)(**inputs)[0]
    assert attends(record)
    ours, theirs = ((x - precise).abs().max() for x in (actual, eager))
    print(f"{name}, {dtype}: {ours / theirs:.2f} times eager's error")
    assert ours <= 2 * theirs


@pytest.fixture
def gpu_memory(tmp_path_factory, request):
    """A full-size model takes gigabytes, so parallel test processes take turns, three at a time."""
    turn = request.node.callspec.indices["name"] % 3
    with (tmp_path_factory.getbasetemp().parent / f"gpu_{turn}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@needs_gpu
@pytest.mark.gpu_models
@pytest.mark.usefixtures("true_float32", "gpu_memory")
@pytest.mark.parametrize(("name", "training"), CASES)
def test_full_size_model(name, training):
    check_model(getattr(models, name), training, "cuda", torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("trial", "mode"), [(FineTuning, "default"), (Generation, "reduce-overhead")]
)
def test_llama_in_use(trial, mode, device):
    trial = trial(Setting(device, is_shrunken=True))
    options = {"fallback": "error", "mode": mode}
    with recording() as record:
        trial.stepper(partial(pipeline.compile, fullgraph=True, options=options))()
        assert trial.mismatch() is None
    assert record.launches and len(record.graphs) <= 3


@pytest.mark.slow
def test_pretrained_gpt2_generates_eagers_tokens():
    name = "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt = hf.AutoTokenizer.from_pretrained(name)("A compiler is", return_tensors="pt")
    settings = {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": False, "use_cache": True}
    expected = model.generate(**prompt, **settings)
    options = {"fallback": "error", "interpret": True}
    model.forward = pipeline.compile(model.forward, fullgraph=True, options=options)
    with recording() as record:
        actual = model.generate(**prompt, **settings)
    assert actual.tolist() == expected.tolist()
    assert record.launches and len(record.graphs) <= 3  # the prompt, then the growing cache


def loss_curve(model, batches, compile):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, foreach=True)
    loss_of = compile(lambda ids: model(input_ids=ids, labels=ids).loss, fullgraph=True)
    update = compile(optimizer.step, fullgraph=False)  # PyTorch breaks the graph at its start
    losses = []
    for ids in batches:
        loss = loss_of(ids)
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def check_loss_curve(device, steps):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": 131}
    config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    model, _ = prepared(lambda: (hf.GPT2LMHeadModel(config), {}), True, device, torch.float32)
    model.loss_type = "ForCausalLM"  # else it logs a warning, which Dynamo cannot trace
    starts = torch.randint(131, (steps, 16, 1), device=device)
    batches = (starts + 7 * torch.arange(32, device=device)) % 131  # a token decides the next

    def compile(fn, fullgraph):
        return pipeline.compile(fn, fullgraph=fullgraph, options={"fallback": "error"})

    expected = loss_curve(deepcopy(model), batches, lambda fn, fullgraph: fn)
    with recording() as record:
        actual = loss_curve(model, batches, compile)
    assert len(record.graphs) == 3  # forward, backward and the optimizer
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)
    return expected


@needs_gpu
@pytest.mark.gpu_models
def test_training_with_adamw_follows_eagers_loss_curve():
    losses = check_loss_curve("cuda", 200)
    assert losses[-1] < losses[0] / 4


@pytest.mark.filterwarnings("ignore:The attention mask API")
def test_causal_mask_of_transformers(device):
    ones = torch.ones(1, 6, dtype=torch.int64, device=device)
    embeddings = torch.randn(1, 6, 8, dtype=torch.bfloat16, device=device)
    compiled = pipeline.compile(_prepare_4d_causal_attention_mask, options={"fallback": "error"})
    with recording() as record:
        actual = compiled(ones, (1, 6), embeddings, 0)
    assert_equal(actual, _prepare_4d_causal_attention_mask(ones, (1, 6), embeddings, 0), True)
    assert record.launches
