"""Token-by-token generation: one step of a transformers decoder over a static cache, in bfloat16.

`build(name, batch)` gives the step, which takes and returns the last tokens, and the bytes of the
weights that it reads. The weights are random, and the prompt has 512 tokens.
"""

import argparse
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers as hf

import pipeline
from benchmarks.harness import cell, names_among, positive, table

PROMPT, ROOM = 512, 1024
SHARED = dict(vocab_size=128256, num_attention_heads=32, num_key_value_heads=8)
CONFIGS = {
    "llama_1b": dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16),
    "llama_8b_int8": dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
}


class Int8Linear(torch.nn.Module):
    """Weight-only quantisation in plain PyTorch."""

    def __init__(self, linear):
        super().__init__()
        scale = linear.weight.abs().amax(1) / 127
        self.register_buffer("scale", scale)
        self.register_buffer(
            "weight", (linear.weight / scale[:, None]).round().clamp(-127, 127).to(torch.int8)
        )

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


@torch.no_grad()
def build(name, batch, device="cuda", **changes):
    config = hf.LlamaConfig(**SHARED | CONFIGS[name] | changes)
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if name.endswith("int8"):
        for parent in list(model.modules()):
            for key, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, key, Int8Linear(child))
    cache = hf.StaticCache(config=config, max_cache_len=ROOM)
    prompt = torch.randint(config.vocab_size, (batch, PROMPT), device=device)
    model(prompt, past_key_values=cache, logits_to_keep=1)

    def step(tokens):
        return model(tokens, past_key_values=cache).logits.argmax(-1)

    read = [x for key, x in model.state_dict().items() if "embed_tokens" not in key]
    return step, prompt[:, -1:].clone(), sum(x.numel() * x.element_size() for x in read)


def _ours(products: str) -> Callable[[Callable], Callable]:
    options = {"fallback": "error", "mode": "reduce-overhead", "products": products}
    return lambda step: pipeline.compile(step, fullgraph=True, options=options)


_INDUCTORS_BEST = {"triton.cudagraphs": True, "coordinate_descent_tuning": True}
CONTENDERS: dict[str, Callable[[Callable], Callable]] = {
    "inductor": lambda step: torch.compile(step, fullgraph=True, options=_INDUCTORS_BEST),
    "pipeline": _ours("auto"),
    "pipeline-generate": _ours("generate"),
}
_WARM_UP, _STEPS = 8, 200  # together they fit in the cache's room


@torch.no_grad()
def measure(
    name: str, batch: int, contender: str, device: str = "cuda", **changes: int
) -> tuple[float, float, float]:
    """Steps a second, the weights' TB/s, and the share of the first tokens that are eager's.

    Random weights give nearly equal logits, so a different rounding may change a token.
    """
    torch.compiler.reset()
    torch.manual_seed(0)
    step, tokens, _ = build(name, batch, device, **changes)
    expected = step(tokens)
    del step
    torch.manual_seed(0)
    step, tokens, read = build(name, batch, device, **changes)
    step, start = CONTENDERS[contender](step), 0.0
    agreement = (step(tokens) == expected).float().mean().item()
    for number in range(-_WARM_UP, _STEPS):
        if number == 0:
            tokens.sum().item()  # waits for the GPU
            start = time.perf_counter()
        torch.compiler.cudagraph_mark_step_begin()
        tokens = step(tokens).clone()
    tokens.sum().item()
    rate = _STEPS / (time.perf_counter() - start)
    return rate, rate * read / 1e12, agreement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument(
        "--contenders", type=names_among(CONTENDERS), default=["inductor", "pipeline"]
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    rows = [
        [who, *map(cell, measure(options.model, options.batch, who))] for who in options.contenders
    ]
    print(table(["", "Steps a second", "Weights, TB/s", "First tokens like eager's"], rows))


if __name__ == "__main__":
    main()
