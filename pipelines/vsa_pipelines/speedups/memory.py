"""How much of the GPU's memory a pass and a decode take, and how much there is."""

from typing import Any

import torch
from diffusers import AutoencoderKLWan

from vsa_backend.models._internal import DECODE_METHOD
from vsa_pipelines.machine import GIB

# Bytes for each token and channel, from Wan 14B at 720p on an H200. A pass allocates 12 if its blocks are compiled,
# and up to 27 if not. PyTorch then reserves 30 and 46.
LEAST_BYTES, _FUSED_BYTES, _EAGER_BYTES = 12, 32, 46
# A block's backward allocates up to 68 in Wan 14B and 78 in 1.3B, by a count of its tensors. The rest is for reserving.
_BACKWARD_BYTES = 96
_HINT_BYTES = 2  # VACE holds the output of every hint block
SPARE_BYTES = GIB  # for kernels, the libraries' workspaces, and a weight that is being widened
TILED_DECODE_BYTES = 4 * GIB
# Bytes for each pixel of a frame, from Wan 2.1's VAE at 480p: 3.2 GiB fused, and 8.8 GiB in fp32.
_FUSED_PIXEL_BYTES, _FLOAT32_PIXEL_BYTES = 8_600, 23_600


def free_bytes(device: torch.device) -> int:
    """With what PyTorch has reserved and does not use. Only NVIDIA's and AMD's GPUs say."""
    if device.type != "cuda":
        return 0
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def pass_bytes(transformer: Any, elements: int, is_fused: bool = False) -> int:
    """The room to leave for a pass over hidden states of so many elements."""
    hints = len(getattr(transformer, "vace_blocks", ()))
    return elements * ((_FUSED_BYTES if is_fused else _EAGER_BYTES) + _HINT_BYTES * hints) + SPARE_BYTES


def backward_bytes(elements: int) -> int:
    """The room to leave for running one checkpointed block again, and for its backward."""
    return elements * _BACKWARD_BYTES + SPARE_BYTES


def decode_bytes(vae: Any, latents: torch.Tensor) -> int | None:
    """Without tiles. None for a VAE that was not measured, and for a video too short to fill its caches."""
    if type(vae) is not AutoencoderKLWan or vae.config.base_dim != 96 or latents.shape[2] < 3:
        return None
    pixels = latents.shape[3] * latents.shape[4] * vae.config.scale_factor_spatial**2
    is_fused = DECODE_METHOD in vars(vae)
    return pixels * (_FUSED_PIXEL_BYTES if is_fused else _FLOAT32_PIXEL_BYTES * vae.dtype.itemsize // 4)
