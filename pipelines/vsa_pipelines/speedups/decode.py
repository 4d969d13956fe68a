"""`--decode`: Wan's VAE in bf16."""

from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import nn

from vsa_pipelines.speedups.speedup import Speedup, Target


class Decode(Speedup):
    values, off, can_be_removed = ("fast", "native"), "native", False

    def obstacle(self, target: Target) -> str | None:
        if not isinstance(target.parts.get("vae"), AutoencoderKLWan):
            return "it is for Wan's VAE alone"
        if target.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            return "this GPU has no bf16"
        return None

    def apply(self, pipe: Any, target: Target) -> None:
        if pipe.vae.decoder.conv_in.weight.dtype == torch.float32:
            decode_in_bf16(pipe.vae)


def decode_in_bf16(vae: Any) -> None:
    """For Wan's VAE. Channels last spares cuDNN a transpose around each convolution. Encoding stays in fp32."""
    vae.decoder.to(torch.bfloat16)
    for layer in vae.decoder.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layout = torch.channels_last if isinstance(layer, nn.Conv2d) else torch.channels_last_3d
            layer.weight.data = layer.weight.data.contiguous(memory_format=layout)
    vae.decoder.register_forward_pre_hook(_narrow_input)
    vae.decoder.register_forward_hook(_widen_output)


def _narrow_input(decoder: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0].bfloat16(), *args[1:]


def _widen_output(decoder: nn.Module, args: tuple[Any, ...], frames: torch.Tensor) -> torch.Tensor:
    return frames.float()
