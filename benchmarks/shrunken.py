"""The models of `models.py` under the same names, so small that the interpreter runs them."""

import torch
import torchvision
import transformers as hf
from torchvision.models.resnet import Bottleneck

VOCABULARY = 131  # odd, as gpt2's is
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokens(batch, length):
    return {"input_ids": torch.randint(VOCABULARY, (batch, length))}


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64, "vocab_size": VOCABULARY}
    config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return hf.GPT2LMHeadModel(config), tokens(2, 16)


def bert():
    return hf.BertModel(hf.BertConfig(**_ENCODER, vocab_size=VOCABULARY)), tokens(3, 12)


def bert_one_query():
    return bert()[0], tokens(1, 8)


def llama():
    sizes = _ENCODER | {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(**sizes, vocab_size=VOCABULARY, use_cache=False)
    return hf.LlamaForCausalLM(config), tokens(2, 16)


def vit():
    config = hf.ViTConfig(**_ENCODER, image_size=16, patch_size=4)
    return hf.ViTModel(config), {"pixel_values": torch.randn(2, 3, 16, 16)}


def resnet50():
    """The stem, and a stage whose first block projects its shortcut and whose second does not."""
    model = torchvision.models.ResNet(Bottleneck, [2, 1, 1, 1])
    model.layer2 = model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(256, 10)
    return model, {"x": torch.randn(2, 3, 24, 24)}
