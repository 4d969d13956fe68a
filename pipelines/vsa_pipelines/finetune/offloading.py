"""Training on a GPU that cannot hold everything.

Frozen blocks are streamed as for generating. What else waits for a later part of the step waits on the host too: the
blocks' inputs, until the backward, and the optimizer's moments. No value changes.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from vsa_pipelines.speedups import memory
from vsa_pipelines.speedups.speedup import blocks_of
from vsa_pipelines.speedups.streaming import stream

MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's
# PyTorch rounds pinned memory up to a power of two, so a tensor is moved in pieces of one. Smaller tensors stay.
_PIECE_BYTES = 2**26


def _must_stream(offload: str, parts: Mapping[str, Any], device: torch.device, work: int) -> bool:
    """`work` is the memory that they need beside their weights."""
    if offload != "auto" or device.type != "cuda":
        return offload == "group"
    weights = (
        weight for part in parts.values() if isinstance(part, nn.Module) for weight in part.parameters()
    )
    return sum(weight.nbytes for weight in weights) + work > memory.free_bytes(device)


def place(parts: Mapping[str, Any], device: torch.device, offload: str, work: int) -> None:
    """For running them, and not for training."""
    if _must_stream(offload, parts, device, work):
        stream(parts, device)
        return
    for part in parts.values():
        if isinstance(part, nn.Module):
            part.to(device)


def stream_if_needed(
    transformers: Mapping[str, Any], offload: str, device: torch.device, elements: int
) -> None:
    """For training on hidden states of so many elements. The trained weights stay on the device."""
    trained = [
        weight for each in transformers.values() for weight in each.parameters() if weight.requires_grad
    ]
    inputs = 2 * elements * max(len(blocks_of(each)) for each in transformers.values())  # in 16 bits
    gradients_and_moments = 3 * sum(weight.nbytes for weight in trained)
    work = inputs + memory.backward_bytes(elements) + gradients_and_moments
    if _must_stream(offload, transformers, device, work):
        stream(transformers, device)
        for weight in trained:  # a streamed block takes what is on the device as it is
            weight.data = weight.data.to(device)


class _OnHost(NamedTuple):
    pieces: list[Tensor]
    layout: Tensor  # on the meta device


def inputs_on_host(device: torch.device, gradient_bytes: int) -> AbstractContextManager[None]:
    """Around a checkpointed forward. Once the room for a backward runs short, what it saves goes to the host."""

    def pack(saved: Tensor) -> Tensor | _OnHost:
        room = memory.backward_bytes(saved.numel()) + gradient_bytes
        if saved.nbytes < _PIECE_BYTES or memory.free_bytes(device) >= room:
            return saved.detach()
        layout = torch.empty_like(saved, device="meta")
        if layout.stride() != saved.stride():  # it has gaps, and is part of a larger tensor
            return saved.detach()
        return _OnHost([piece.to("cpu", non_blocking=True, copy=True) for piece in _pieces(saved)], layout)

    def unpack(packed: Tensor | _OnHost) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        saved = torch.empty_like(packed.layout, device=device)
        for piece, on_host in zip(_pieces(saved), packed.pieces, strict=True):
            piece.copy_(on_host, non_blocking=True)
        return saved

    return saved_tensors_hooks(pack, unpack)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views of its memory, in the order in which that lies."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).split(_PIECE_BYTES // tensor.itemsize)


def move_moments(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """Those of 14B's gates take 8 GiB, and are needed only when the activations are gone."""
    for state in optimizer.state.values():
        for name in MOMENTS:
            state[name] = state[name].to(device, non_blocking=True)
