"""CogVideoX-5B. `use_rotary_positional_embeddings=False` makes it 2B, and `patch_size_t=2` makes it 1.5."""

from diffusers import (
    AutoencoderKLCogVideoX,
    CogVideoXDDIMScheduler,
    CogVideoXImageToVideoPipeline,
    CogVideoXPipeline,
    CogVideoXTransformer3DModel,
)
from transformers import T5EncoderModel

from tests.tiny.parts import CHANNELS, SIZE, TEXT_DIM, build, letter_tokenizer, quiet, t5_encoder

CONFIG = SIZE | {
    "text_embed_dim": TEXT_DIM,
    "time_embed_dim": 8,
    "sample_frames": 17,
    "sample_height": 16,
    "sample_width": 16,
    "use_rotary_positional_embeddings": True,
}


def tiny_cogvideox_transformer(**config):
    return build(CogVideoXTransformer3DModel, **CONFIG | config)


def tiny_cogvideox_pipeline(**config):
    vae = build(
        AutoencoderKLCogVideoX,
        latent_channels=CHANNELS,
        block_out_channels=(2, 2, 2, 2),
        layers_per_block=1,
        norm_num_groups=1,
    )
    pipe = CogVideoXPipeline(
        transformer=tiny_cogvideox_transformer(**config),
        vae=vae,
        scheduler=CogVideoXDDIMScheduler(),
        text_encoder=t5_encoder(T5EncoderModel),
        tokenizer=letter_tokenizer(),
    )
    return quiet(pipe)


def tiny_cogvideox_i2v_pipeline():
    return quiet(
        CogVideoXImageToVideoPipeline(**tiny_cogvideox_pipeline(in_channels=2 * CHANNELS).components)
    )
