"""Wan. As in the real model, a token is 16x16 pixels and 4 frames: 80x96x17 is the grid 5x5x6, 8 tiles."""

from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
)
from transformers import CLIPVisionConfig, CLIPVisionModel, UMT5EncoderModel

from tests.tiny.parts import (
    CHANNELS,
    SIZE,
    TEXT_DIM,
    build,
    clip_image_processor,
    letter_tokenizer,
    quiet,
    t5_encoder,
)

CONFIG = SIZE | {"text_dim": TEXT_DIM, "freq_dim": 16, "ffn_dim": 32, "rope_max_seq_len": 128}
IMAGE_DIM = 8
I2V_CHANNELS = 2 * CHANNELS + 4  # noise, image, and a mask for each of a latent's frames
VACE_CHANNELS = 2 * CHANNELS + 64  # kept video, masked video, and a mask for each of a latent's pixels


def tiny_wan_transformer(**config):
    return build(WanTransformer3DModel, **CONFIG | config)


def tiny_wan_i2v_transformer(**config):
    config = CONFIG | {"in_channels": I2V_CHANNELS, "image_dim": IMAGE_DIM} | config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    return tiny_wan_transformer(added_kv_proj_dim=width, **config)


def tiny_wan_vace_transformer(**config):
    return build(
        WanVACETransformer3DModel, **CONFIG | {"vace_layers": [0], "vace_in_channels": VACE_CHANNELS} | config
    )


def wan_parts():
    vae = build(
        AutoencoderKLWan,
        base_dim=3,
        z_dim=CHANNELS,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.1, -0.2, 0.3, -0.4],
        latents_std=[1.5, 0.5, 2.0, 1.25],
    )
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    text_encoder = t5_encoder(UMT5EncoderModel)
    return {"tokenizer": letter_tokenizer(), "text_encoder": text_encoder, "vae": vae, "scheduler": scheduler}


def tiny_wan_pipeline(*, boundary_ratio=None, expand_timesteps=False, **config):
    """`boundary_ratio` adds A14B's `transformer_2`; `expand_timesteps` is TI2V-5B's timestep per token."""
    pipe = WanPipeline(
        **wan_parts(),
        transformer=tiny_wan_transformer(**config),
        transformer_2=None if boundary_ratio is None else tiny_wan_transformer(**config | {"seed": 1}),
        boundary_ratio=boundary_ratio,
        expand_timesteps=expand_timesteps,
    )
    return quiet(pipe)


def tiny_wan22_i2v_pipeline(boundary_ratio=0.9, **config):
    """I2V-A14B: two experts, and no image encoder."""
    high, low = (tiny_wan_transformer(in_channels=2 * CHANNELS + 4, seed=seed, **config) for seed in (0, 1))
    return quiet(
        WanImageToVideoPipeline(
            **wan_parts(), transformer=high, transformer_2=low, boundary_ratio=boundary_ratio
        )
    )


def tiny_wan_i2v_pipeline(**config):
    """Like the real one, it needs the default text length of 512."""
    vision = CLIPVisionConfig(
        hidden_size=IMAGE_DIM,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=8,
    )
    pipe = WanImageToVideoPipeline(
        **wan_parts(),
        transformer=tiny_wan_i2v_transformer(**config),
        image_encoder=build(CLIPVisionModel, vision),
        image_processor=clip_image_processor(size=16, crop_size=16),
    )
    return quiet(pipe)


def tiny_wan_vace_pipeline(**config):
    return quiet(WanVACEPipeline(**wan_parts(), transformer=tiny_wan_vace_transformer(**config)))
