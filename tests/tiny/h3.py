"""MiniMax H3, as a modular pipeline. As in the real model, a token is 32x32 pixels."""

import json
from importlib.util import find_spec

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny.parts import CHANNELS, TEXT_DIM, build, letter_tokenizer, seeded

FASTH3_RECIPE = {  # the fields of FastH3 8-Step V2's file
    "schema_version": "fasth3-inference-contract-v1",
    "attention_backend": "VIDEO_SPARSE_ATTN_H3",
    "dmd_denoising_steps": [999, 874, 749, 624, 500, 375, 250, 125],
    "num_inference_steps": 9,
    "transformer_forwards": 8,
    "guidance_scale": 1.0,
    "task": "t2av",
    "video_scheduler_shift": 10.0,
    "audio_scheduler_shift": 3.0,
    "vsa_sparsity": 0.8,
    "vsa_tile_size": 64,
}


def tiny_h3_transformer(**config):
    size = {"num_attention_heads": 2, "attention_head_dim": 16, "hidden_size": 24, "num_layers": 2}
    return build(
        diffusers.MiniMaxH3Transformer3DModel, num_refiner_layers=1, ffn_dim=16, in_channels=CHANNELS,
        audio_in_channels=CHANNELS, text_dim=TEXT_DIM, freq_dim=8, time_embed_hidden_dim=8, time_embed_dim=8,
        rope_freq_dim=2, **size | config,
    )  # fmt: skip


def _text_encoder(layers):
    width = {"hidden_size": TEXT_DIM, "intermediate_size": 8}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"num_hidden_layers": layers, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Qwen3VLConfig(
        text_config=width | text | {"vocab_size": 40, "rope_parameters": rope},
        vision_config=width
        | {"depth": 1, "num_heads": 2, "out_hidden_size": TEXT_DIM, "deepstack_visual_indexes": []},
    )
    return build(transformers.Qwen3VLForConditionalGeneration, config)


def _processor():
    """The release's class needs torchvision. On a prompt of text alone, any processor does the same."""
    if not find_spec("torchvision"):
        return transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), letter_tokenizer())
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, letter_tokenizer(), videos)


def tiny_h3_pipeline(**config):
    statistics = {
        "latent_channels": CHANNELS,
        "latents_mean": (0.0,) * CHANNELS,
        "latents_std": (1.0,) * CHANNELS,
    }
    vae = build(
        diffusers.AutoencoderKLMiniMaxH3, block_out_channels=(4,) * 6, layers_per_block=1, norm_num_groups=2,
        decoder_num_layers=1, decoder_num_attention_heads=1, decoder_attention_head_dim=8, **statistics,
    )  # fmt: skip
    audio_vae = build(
        diffusers.AutoencoderKLMiniMaxH3Audio, encoder_dim=2, encoder_rates=(10, 20), latent_dim=8,
        num_attention_heads=1, decoder_dim=8, decoder_rates=(20, 10), decoder_kernel_sizes=(40, 20),
        resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1,),), sampling_rate=8000, **statistics,
    )  # fmt: skip
    pipe = diffusers.MiniMaxH3ModularPipeline()
    pipe.update_components(
        transformer=tiny_h3_transformer(**config), vae=vae, audio_vae=audio_vae,
        text_encoder=_text_encoder(pipe.text_encoder_layer + 1), tokenizer=letter_tokenizer(), processor=_processor(),
        scheduler=diffusers.MiniMaxH3Scheduler(shift=12.0), audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
    )  # fmt: skip
    return pipe


def make_fasth3(folder, **recipe):
    """Give the H3 in `folder` what FastH3's releases add: gates with no bias, and the recipe. Returns the gates."""
    file = folder / "transformer" / "diffusion_pytorch_model.safetensors"
    weights = load_file(file)
    with seeded(6):
        gates = {
            name.replace("to_q", "to_gate_compress"): 0.3 * torch.randn_like(weight)
            for name, weight in weights.items()
            if name.startswith("transformer_blocks") and name.endswith("to_q.weight")
        }
    save_file({name: weight.clone() for name, weight in weights.items()} | gates, file)
    (folder / "fastvideo_inference.json").write_text(json.dumps(FASTH3_RECIPE | recipe))
    return gates
