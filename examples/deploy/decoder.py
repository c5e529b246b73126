"""A transformers decoder with its KV cache as state, which samples the next token.

Run as a script, it writes a small Llama with random weights as a C library. One call of that takes
a whole prompt, and each later call the token and the position that the last one gave.
"""

import sys
from pathlib import Path

import torch
import transformers as hf
from torch.export import Dim

import pipeline


class LayerCache(torch.nn.Module):
    def __init__(self, shape: tuple[int, ...], like: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("keys", like.new_zeros(shape), persistent=False)
        self.register_buffer("values", like.new_zeros(shape), persistent=False)


class CacheAt:
    """What attention asks of a cache, for the tokens at these positions."""

    def __init__(self, layers: torch.nn.ModuleList, positions: torch.Tensor) -> None:
        self.layers, self.positions = layers, positions

    def update(self, keys, values, layer, *_, **__):
        cache = self.layers[layer]
        cache.keys.index_copy_(2, self.positions, keys)
        cache.values.index_copy_(2, self.positions, values)
        return cache.keys, cache.values


class Decoder(torch.nn.Module):
    def __init__(self, model, batch: int, room: int, top_k: int = 50, top_p: float = 0.9) -> None:
        super().__init__()
        self.model, self.room, self.top_k, self.top_p = model, room, top_k, top_p
        config, like = model.config, model.lm_head.weight.detach()
        shape = (batch, config.num_key_value_heads, room, config.head_dim)
        layers = (LayerCache(shape, like) for _ in range(config.num_hidden_layers))
        self.cache = torch.nn.ModuleList(layers)

    def forward(self, tokens: torch.Tensor, start: torch.Tensor, temperature: torch.Tensor):
        """Gives the next tokens, the position of those, and the logits that they were drawn by."""
        positions = start + torch.arange(tokens.shape[1], device=tokens.device)
        is_seen = torch.arange(self.room, device=tokens.device) <= positions[:, None]
        logits = self.model(
            tokens,
            attention_mask=is_seen[None, None],
            position_ids=positions[None],
            past_key_values=CacheAt(self.cache, positions),
            logits_to_keep=1,
        ).logits[:, 0]
        chances, candidates = self.nucleus(logits, temperature)
        drawn = candidates.gather(-1, torch.multinomial(chances, 1))
        return drawn, start + tokens.shape[1], logits

    def nucleus(self, logits: torch.Tensor, temperature: torch.Tensor):
        """The chances of the top k tokens, with 0 for those past the top p, and those tokens."""
        best, candidates = logits.topk(self.top_k)
        chances = (best.float() / temperature).softmax(-1)
        return chances.masked_fill(chances.cumsum(-1) - chances > self.top_p, 0), candidates


def small_llama():
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=1, vocab_size=300)
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def export(decoder: Decoder, target: str = "sm_90"):
    """For prompts of any length that fits the cache, and for single tokens."""
    batch, device = len(decoder.cache[0].keys), decoder.model.device
    example = torch.zeros(batch, 16, dtype=torch.int64), torch.tensor(0), torch.tensor(1.0)
    return pipeline.export(
        decoder,
        tuple(x.to(device) for x in example),
        dynamic_shapes=({1: Dim("length", min=1, max=decoder.room - 1)}, None, None),
        target=target,
        options={"fallback": "error", "mode": "reduce-overhead"},
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: decoder.py FOLDER")
    export(Decoder(small_llama(), batch=1, room=64)).save_c(Path(sys.argv[1]), name="llama")
