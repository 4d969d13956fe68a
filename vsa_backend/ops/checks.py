"""Checks of arguments that several stages share."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from vsa_backend.tiles import Tiling, as_integer, as_shape


def describe(x: Tensor) -> str:
    return f"{tuple(x.shape)} {x.dtype} on {x.device}"


def check_alike(**tensors: Tensor | None) -> None:
    """All are [batch, tokens, heads, head_dim], with one shape, dtype and device."""
    (first_name, first), *others = [(name, x) for name, x in tensors.items() if x is not None]
    if first.ndim != 4 or not first.is_floating_point() or first.numel() == 0:
        raise ValueError(
            f"{first_name} must be a float tensor [batch, tokens, heads, head_dim] that is not empty, "
            f"got {describe(first)}"
        )
    for name, x in others:
        if x.shape != first.shape or x.dtype != first.dtype or x.device != first.device:
            raise ValueError(f"{name} must be like {first_name}, {describe(first)}, got {describe(x)}")


def check_shape(name: str, x: Tensor, shape: tuple[int, ...], meaning: str, device: torch.device) -> None:
    if x.shape != shape or x.device != device:
        raise ValueError(f"{name} must be {meaning}, here {shape} on {device}, got {describe(x)}")


def checked_k(k: int, tiles: int, name: str = "k") -> int:
    if isinstance(k, bool) or not isinstance(k, int | torch.SymInt | Integral) or not 1 <= k <= tiles:
        raise ValueError(f"{name} must be an integer from 1 to the number of tiles, {tiles}, got {k!r}")
    return as_integer(k)


def checked_tiling(
    x: Tensor,
    grid: Sequence[int] | int,
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
) -> Tiling:
    tiling = Tiling(as_shape(grid), text_tokens, text_first)
    if text_tokens < 0:
        raise ValueError(f"text_tokens cannot be negative, got {text_tokens}")
    if x.shape[1] != tiling.tokens:
        text = f" and there are {text_tokens} of text" if text_tokens else ""
        raise ValueError(
            f"grid {tiling.grid} has {tiling.video_tokens} tokens{text}, but the input {tuple(x.shape)} has "
            f"{x.shape[1]}. Tensors are [batch, tokens, heads, head_dim], and the grid counts tokens, not pixels."
        )
    if text_mask is not None:
        check_shape("text_mask", text_mask, (len(x), text_tokens), "[batch, text_tokens]", x.device)
        if text_mask.dtype != torch.bool:
            raise TypeError(f"text_mask must be bool, true for valid text, got {text_mask.dtype}")
    return tiling
