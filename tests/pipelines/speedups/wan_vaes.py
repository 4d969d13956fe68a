"""Wan's three kinds of VAE, small, with norms that do something."""

from types import SimpleNamespace

import torch
from diffusers import AutoencoderKLWan
from diffusers.video_processor import VideoProcessor

from tests.tiny.parts import build

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATCHES = {"patch_size": 2, "in_channels": 12, "out_channels": 12}
KINDS = {
    "2.1": {"dim_mult": [1, 2, 4, 4]},
    "2.2": {"dim_mult": [1, 2, 4, 4], "is_residual": True, "scale_factor_spatial": 16, **PATCHES},
    "demo": {"dim_mult": [1, 2, 2], "decoder_base_dim": 6, "temperal_downsample": [True, True], **PATCHES},
}


def decoding_pipeline(kind="demo", dtype=torch.float32, **config):
    """The two parts of a pipeline that turn latents into its output."""
    config = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1} | KINDS[kind] | config
    vae = build(AutoencoderKLWan, **config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in vae.named_parameters():
        if name.endswith("gamma"):
            weight.uniform_(0.5, 2.5, generator=generator)
    return SimpleNamespace(vae=vae.to(DEVICE).type(dtype), video_processor=VideoProcessor())


def latents(frames=3, height=2, width=3, batch=1, dtype=torch.float32):
    return torch.randn(batch, 4, frames, height, width).to(DEVICE, dtype)
