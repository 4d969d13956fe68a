"""LTX-2. As in the real model, a token is 32x32 pixels and 8 frames."""

import diffusers
import transformers
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder

from tests.tiny.parts import CHANNELS, SIZE, TEXT_DIM, build, letter_tokenizer, quiet


def tiny_ltx2_transformer(**config):
    config = SIZE | config
    heads = config["num_attention_heads"]
    return build(
        diffusers.LTX2VideoTransformer3DModel, caption_channels=TEXT_DIM,
        cross_attention_dim=heads * config["attention_head_dim"], audio_cross_attention_dim=heads * 4,
        audio_in_channels=CHANNELS, audio_out_channels=CHANNELS, audio_num_attention_heads=heads,
        audio_attention_head_dim=4, **config,
    )  # fmt: skip


def _connectors():
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 8,
        "num_layers": 1,
        "num_learnable_registers": None,
    }
    config = {
        f"{stream}_connector_{name}": size for stream in ("video", "audio") for name, size in sizes.items()
    }
    return build(diffusers.LTX2TextConnectors, caption_channels=TEXT_DIM, text_proj_in_factor=2, **config)


def _text_encoder():
    size = {"hidden_size": TEXT_DIM, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=size | {"vocab_size": 32, "num_key_value_heads": 1, "head_dim": 8},
        vision_config=size | {"image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    return build(transformers.Gemma3ForConditionalGeneration, config)


def tiny_ltx2_pipeline(**config):
    vae = build(
        diffusers.AutoencoderKLLTX2Video, latent_channels=CHANNELS, block_out_channels=(8,) * 4,
        decoder_block_out_channels=(16, 32, 64), layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4,
        decoder_spatial_padding_mode="zeros", spatial_compression_ratio=32, temporal_compression_ratio=8,
    )  # fmt: skip
    audio_vae = build(
        diffusers.AutoencoderKLLTX2Audio, base_channels=4, num_res_blocks=1, latent_channels=2, mel_bins=8
    )
    vocoder = build(
        LTX2Vocoder, in_channels=16, hidden_channels=8, upsample_kernel_sizes=[32, 15], upsample_factors=[16, 15],
        resnet_kernel_sizes=[3], resnet_dilations=[[1]],
    )  # fmt: skip
    pipe = diffusers.LTX2Pipeline(
        transformer=tiny_ltx2_transformer(**config), vae=vae, audio_vae=audio_vae, vocoder=vocoder,
        connectors=_connectors(), text_encoder=_text_encoder(), tokenizer=letter_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )  # fmt: skip
    return quiet(pipe)
