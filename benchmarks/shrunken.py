"""The models of `models.py` under the same names, so small that the interpreter runs them."""

import torch
import torchvision
import transformers as hf
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.resnet import Bottleneck

from benchmarks.models import Example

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


def convnext() -> Example:
    stages = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]
    model = torchvision.models.ConvNeXt(stages, layer_scale=0.5, num_classes=10)
    return model, {"x": torch.randn(2, 3, 16, 16)}


def deberta() -> Example:
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    config = hf.DebertaV2Config(**_ENCODER, **relative, vocab_size=VOCABULARY)
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    return hf.DebertaV2Model(config), tokens(2, 12) | {"attention_mask": mask.long()}


def gemma2() -> Example:
    """A layer with a sliding window, and one without."""
    sizes = _ENCODER | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = hf.Gemma2Config(
        **sizes,
        vocab_size=VOCABULARY,
        sliding_window=4,
        attn_implementation="eager",
        use_cache=False,
    )
    return hf.Gemma2ForCausalLM(config), tokens(2, 16)


def swin2sr() -> Example:
    """A layer with shifted windows, and one without."""
    config = hf.Swin2SRConfig(image_size=8, embed_dim=12, depths=[2], num_heads=[2], window_size=4)
    return hf.Swin2SRForImageSuperResolution(config), {"pixel_values": torch.randn(2, 3, 8, 8)}
