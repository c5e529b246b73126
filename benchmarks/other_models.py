"""A dozen more models, from transformers, timm and diffusers, in the form of `models.py`."""

import diffusers
import timm
import torch
import transformers as hf

from benchmarks.models import Example, padded, tokens


def t5() -> Example:
    model = hf.T5Model(hf.T5Config(use_cache=False))
    return model, padded(16, 512) | {"decoder_input_ids": tokens(16, 128)["input_ids"]}


def qwen3() -> Example:
    config = hf.Qwen3Config(
        vocab_size=32000,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=8,
        use_cache=False,
    )
    return hf.Qwen3ForCausalLM(config), tokens(4, 2048)


def modernbert() -> Example:
    return hf.ModernBertModel(hf.ModernBertConfig(num_hidden_layers=6)), padded(8, 2048)


def whisper() -> Example:
    encoder = hf.WhisperModel(hf.WhisperConfig()).encoder
    return encoder, {"input_features": torch.randn(32, 80, 3000)}


def wav2vec2() -> Example:
    model = hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=6))
    return model, {"input_values": torch.randn(16, 160000)}


def segformer() -> Example:
    return hf.SegformerModel(hf.SegformerConfig()), {"pixel_values": torch.randn(16, 3, 512, 512)}


def _from_timm(name: str, batch: int) -> Example:
    return timm.create_model(name), {"x": torch.randn(batch, 3, 224, 224)}


def efficientnet() -> Example:
    return _from_timm("efficientnet_b0", 128)


def regnet() -> Example:
    return _from_timm("regnety_016", 128)


def swin() -> Example:
    return _from_timm("swin_tiny_patch4_window7_224", 64)


def unet() -> Example:
    model = diffusers.UNet2DModel(
        block_out_channels=(128, 256, 512),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=64,
    )
    return model, {"sample": torch.randn(16, 3, 64, 64), "timestep": torch.randint(1000, (16,))}


def vae() -> Example:
    model = diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
    )
    return model.decoder, {"sample": torch.randn(4, 4, 64, 64)}


def dit() -> Example:
    model = diffusers.DiTTransformer2DModel(num_layers=6)
    steps, labels = torch.randint(1000, (2, 32))
    return model, {
        "hidden_states": torch.randn(32, 4, 32, 32),
        "timestep": steps,
        "class_labels": labels,
    }
