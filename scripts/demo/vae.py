"""The demo model's VAE: its size, its training and its check."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, patchify, unpatchify
from torch import Tensor, nn

from demo.clips import BACKGROUND, Painter
from demo.judge import accuracy, psnr, read_clip, write_sheet
from demo.latents import CELL, CHANNELS, FRAME_STEP, LatentCode
from demo.training import Budget, Losses, MuonWithAdam, autocast, train
from vsa_pipelines.demo.prompts import PROMPTS

_PATCH = 2
_OVERHANG = 0.2  # shapes also cross the border here, so that every pixel learns to draw them
_LATENT_NOISE = 0.15  # at most: the decoder must forgive the transformer's errors
_FOREGROUND_WEIGHT = 3.0


@torch.no_grad()
def build_vae() -> AutoencoderKLWan:
    vae = AutoencoderKLWan(
        base_dim=16,
        decoder_base_dim=24,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        patch_size=_PATCH,
        in_channels=3 * _PATCH**2,
        out_channels=3 * _PATCH**2,
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
        scale_factor_spatial=CELL,
        scale_factor_temporal=FRAME_STEP,
    )
    _start_shallow(vae)
    for convolution in (vae.quant_conv, vae.post_quant_conv):
        nn.init.dirac_(convolution.weight)
    # The posterior has no spread, and no loss reaches its log-variance.
    vae.quant_conv.weight[CHANNELS:] = 0
    vae.quant_conv.bias[CHANNELS:] = -20
    for network in (vae.encoder, vae.decoder):
        nn.init.normal_(network.conv_in.bias, std=0.5)  # or the norms would magnify a latent of zero
        network.conv_out.weight *= 0.1
    vae.decoder.conv_out.bias.copy_(torch.tensor(BACKGROUND).repeat_interleave(_PATCH**2))
    return vae


def _start_shallow(vae: AutoencoderKLWan) -> None:
    """Convolutions keep their input's scale and see only the present frame. Residual branches are silent."""
    for name, module in vae.named_modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            for parameter in module.parameters():
                parameter.zero_()
            if not name.endswith((".conv2", ".proj")):
                present = module.weight[:, :, -1] if isinstance(module, nn.Conv3d) else module.weight
                present.normal_(std=present[0].numel() ** -0.5)


def encode_at_once(vae: AutoencoderKLWan, clips: Tensor) -> Tensor:
    """The posterior's mean, as `vae.encode` gives it."""
    return vae.quant_conv(_in_two_chunks(vae.encoder, patchify(clips, _PATCH)))[:, :CHANNELS]


def decode_at_once(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """`vae.decode` without its clamp, which would stop the gradient of a pixel that overshoots."""
    return unpatchify(_in_two_chunks(vae.decoder, vae.post_quant_conv(latents)), _PATCH)


def _in_two_chunks(network: nn.Module, video: Tensor) -> Tensor:
    """diffusers runs a chunk for each latent frame, but only the first frame needs one of its own."""
    cache = [None] * sum(isinstance(module, WanCausalConv3d) for module in network.modules())
    chunks = video[:, :, :1], video[:, :, 1:]
    return torch.cat([network(chunk, feat_cache=cache, feat_idx=[0]) for chunk in chunks], dim=2)


def train_vae(vae: AutoencoderKLWan, painter: Painter, budget: Budget) -> dict[str, float]:
    """Teach the encoder to give the latent code, and the decoder to undo it."""
    code = LatentCode().to(painter.device)

    def losses() -> Losses:
        labels = painter.random_labels(budget.batch_size)
        clips = painter(labels, painter.random_midpoints(labels, _OVERHANG))
        latents = code(clips[:, :, ::FRAME_STEP])
        noise = _LATENT_NOISE * torch.rand_like(latents[:, :1, :1, :1, :1]) * torch.randn_like(latents)
        with autocast(painter.device):
            encoded = encode_at_once(vae, clips)
            decoded = decode_at_once(vae, latents + noise)
        # Cells with a shape in them, and their neighbours: both sides of an edge weigh the same.
        near_shape = F.max_pool3d((latents[:, :3].abs().amax(1, keepdim=True) > 0.01).float(), 3, 1, 1)
        weights = 1 + _FOREGROUND_WEIGHT * F.interpolate(near_shape, clips.shape[2:])
        errors = F.smooth_l1_loss(decoded.float(), clips, reduction="none", beta=0.1)
        return {
            "encoder": F.smooth_l1_loss(encoded.float(), latents, beta=0.1),
            "decoder": (weights * errors).mean() / weights.mean(),
        }

    hidden = [weight for name, weight in vae.named_parameters() if _is_hidden(name)]
    return train(losses, MuonWithAdam(list(vae.parameters()), hidden), budget)


def _is_hidden(name: str) -> bool:
    return name.endswith("weight") and "quant_conv" not in name


@torch.no_grad()
def check_vae(vae: AutoencoderKLWan, painter: Painter, sheet: Path) -> dict[str, Any]:
    """Reconstruct a clip for every prompt through diffusers' own methods."""
    labels = torch.arange(len(PROMPTS), device=painter.device)
    clips = painter(labels, painter.random_midpoints(labels))
    latents = LatentCode().to(painter.device)(clips[:, :, ::FRAME_STEP])
    decoded = {
        "reconstructed": vae.decode(vae.encode(clips).latent_dist.mode()).sample,
        "from_code": vae.decode(latents).sample,
        "from_noisy_code": vae.decode(latents + _LATENT_NOISE * torch.randn_like(latents)).sample,
    }
    columns = {name: videos[::5] for name, videos in {"true": clips, **decoded}.items()}
    write_sheet(sheet, columns, [prompt.caption for prompt in PROMPTS[::5]])
    return {
        name: {"psnr": psnr(videos, clips), "accuracy": accuracy(list(map(read_clip, videos)), PROMPTS)}
        for name, videos in decoded.items()
    }
