"""Surviving a lack of memory in decoding, which would otherwise lose the run after its last step."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook

from vsa_pipelines.machine import release_memory
from vsa_pipelines.speedups.memory import decode_bytes, free_bytes


def is_out_of_memory(error: BaseException) -> bool:
    # Apple GPUs raise a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def guard_decoding(vae: Any, folder: Path) -> None:
    """Make `vae.decode` use tiles if it must, and failing that the CPU, with the weights in `folder`."""
    vae.decode = partial(_guarded_decode, vae, folder)


def _guarded_decode(vae: Any, folder: Path, *args: Any, **kwargs: Any) -> Any:
    decode = partial(type(vae).decode, vae, *args, **kwargs)
    is_too_large = bool(args) and not vae.use_tiling and _needs_tiles(vae, args[0])
    if not is_too_large and (video := _if_it_fits(decode)) is not None:
        return video
    if not vae.use_tiling:
        if is_too_large:
            warnings.warn("the VAE would run out of memory, so it is decoding in tiles.", stacklevel=2)
        else:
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


@apply_forward_hook  # so that offloading has made room by now
def _needs_tiles(vae: Any, latents: torch.Tensor) -> bool:
    needed = decode_bytes(vae, latents)
    return latents.is_cuda and needed is not None and needed > free_bytes(latents.device)


def _if_it_fits(decode: Callable[[], Any]) -> Any:
    try:
        return decode()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback holds the failed attempt's tensors.
    release_memory()
    return None
