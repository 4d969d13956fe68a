"""Decoding in bf16, and surviving a lack of memory, which would otherwise lose the run after its last step."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vsa_pipelines.machine import release_memory


def is_out_of_memory(error: BaseException) -> bool:
    # Apple GPUs raise a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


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


def guard_decoding(vae: Any, folder: Path) -> None:
    """Make `vae.decode` retry in tiles, and then on the CPU with the weights in `folder`."""
    vae.decode = partial(_decode, vae, folder)


def _decode(vae: Any, folder: Path, *args: Any, **kwargs: Any) -> Any:
    decode = partial(type(vae).decode, vae, *args, **kwargs)
    if (video := _if_it_fits(decode)) is not None:
        return video
    if not vae.use_tiling:
        warnings.warn("the VAE ran out of memory, so it is decoding again in tiles.", stacklevel=2)
        vae.enable_tiling()
        try:
            if (video := _if_it_fits(decode)) is not None:
                return video
        finally:
            vae.disable_tiling()
    warnings.warn("the VAE ran out of memory in tiles, so it is decoding on the CPU, slowly.", stacklevel=2)
    on_cpu = type(vae).from_pretrained(folder, use_safetensors=True)  # a copy has no offloading hooks
    on_cpu.enable_tiling()
    return on_cpu.decode(*(arg.cpu().float() if torch.is_tensor(arg) else arg for arg in args), **kwargs)


def _if_it_fits(decode: Callable[[], Any]) -> Any:
    try:
        return decode()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback holds the failed attempt's tensors.
    release_memory()
    return None
