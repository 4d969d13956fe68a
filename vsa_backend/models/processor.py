"""The processor of the fused families, which does a layer's projections, QK norm and RoPE around its attention."""

import math
from typing import Any

import torch
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from vsa_backend import ops
from vsa_backend.config import (
    Ramp,
    check_tolerance_suits,
    checked_settings,
    read_mode,
    read_sparsity,
    resolve_mode,
)
from vsa_backend.models import compat
from vsa_backend.models.families import family_of_layer, stock_processor_of
from vsa_backend.models.families.family import Family, FusedFamily, LayerInputs, Rotary
from vsa_backend.models.grid import GridReader, refuse_shard
from vsa_backend.models.layer import ALL_LAYERS, Forward, Processor, split_text, text_mask_of
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.indexer import INDEXERS
from vsa_backend.notices import Notices
from vsa_backend.ops.backend import check_backend
from vsa_backend.precision import read_precision
from vsa_backend.selection import DEFAULT_SPARSITY, budget_of
from vsa_backend.tiles import Tiling

_BARE = (
    "VSAAttnProcessor on its own makes every step and layer sparse. Only apply_vsa(pipe) adds the dense "
    "first steps that stock weights need, and loads a checkpoint's gates."
)


class VSAAttnProcessor(Processor):
    """Video Sparse Attention for `transformer.set_attn_processor(...)`. It makes every step and layer sparse.

    Cross-attention and text layers that are given this processor behave as stock.

    Args:
        sparsity: the share of key tiles that each query tile drops, at least 0 and below 1. Default 0.875.
        mode: "vsa" for weights trained with VSA, "grouped" for stock weights, "pooled", or "auto", which is
            "vsa" where the layer has a gate, "pooled" where it has an indexer, and otherwise "grouped".
        backend: "triton", "torch", or "auto" for Triton on a GPU. Where its kernels cannot run there, "auto"
            leaves a layer without a gate dense.
        precision: "int8" attends in INT8 and FP8, for inference. None or "native" is the model's dtype.
        tolerance: in "grouped" mode, in place of `sparsity`: the relative error that each head may have.

    Raises:
        ValueError: if a setting is out of range.

    Example:
        >>> pipe.transformer.set_attn_processor(VSAAttnProcessor(sparsity=0.9))
    """

    def __init__(
        self,
        *,
        sparsity: float | None = None,
        mode: str = "auto",
        backend: str = "auto",
        precision: str | None = None,
        tolerance: float | None = None,
    ) -> None:
        super().__init__(None, Notices())
        check_backend(backend)
        given = checked_settings(sparsity=sparsity, tolerance=tolerance)
        if any(isinstance(value, Ramp) for value in given.values()):
            raise ValueError(
                "a Ramp follows a pipeline's steps, which a processor cannot see: give it to apply_vsa(pipe)"
            )
        self.tolerance: float | None = given.get("tolerance")
        self.sparsity = None if self.tolerance else read_sparsity(given.get("sparsity", DEFAULT_SPARSITY))
        self.mode = read_mode(mode)
        check_tolerance_suits(self.mode, self.tolerance)
        self.backend = backend
        self.precision = read_precision(precision or "native")
        self._read_grid = GridReader()

    def __repr__(self) -> str:
        precision = "" if self.precision == "native" else f", precision={self.precision!r}"
        budget = f"sparsity={self.sparsity}" if self.tolerance is None else f"tolerance={self.tolerance}"
        return f"VSAAttnProcessor({budget}, mode={self.mode!r}, backend={self.backend!r}{precision})"

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,  # diffusers passes it only to a parameter of this name
        *more: Any,  # an unknown layer may pass more, and should get our error, not Python's
        **keywords: Any,
    ) -> Any:
        rotary, sent = image_rotary_emb, None
        if isinstance(rotary, tuple) and isinstance(rotary[-1], Forward):
            rotary, sent = image_rotary_emb[:-1] or None, image_rotary_emb[-1].in_layer()
        inputs = LayerInputs(hidden_states, encoder_hidden_states, attention_mask, rotary)
        family = self._family or family_of_layer(attn, inputs)
        if family is None or more or keywords or (sent is not None and sent.baseline):
            stock = stock_processor_of(attn, inputs) if family is None else family.stock_processor
            return compat.inherit_configuration(stock(), self)(attn, *inputs, *more, **keywords)

        forward = (
            sent if sent is not None and self._family is not None else self._own_forward(attn, inputs, sent)
        )
        forward = self._on_this_device(forward, attn, hidden_states, attn.inner_dim // attn.heads)
        if forward.baseline:
            return compat.inherit_configuration(family.stock_processor(), self)(attn, *inputs)
        ulysses, (batch, tokens, _) = self._ulysses(forward), hidden_states.shape
        expected = forward.tokens if ulysses is None else ulysses.share
        if tokens != expected:
            raise ValueError(
                f"The grid {'x'.join(map(str, forward.grid))} gives this layer {expected} video tokens, but it got "
                f"{tokens}. If the processor was set after enable_parallelism, call apply_vsa(pipe) instead"
            )
        text_tokens = 0 if inputs.text is None else inputs.text.shape[1]
        text_mask = text_mask_of(family, inputs.mask, batch, tokens, text_tokens)
        tensors = _project_qkv(family, attn, inputs, forward.backend)
        if forward.mode == "vsa" and hasattr(attn, GATES.attribute):
            gate = getattr(attn, GATES.attribute)(_join(family, inputs.video, inputs.text))
            tensors.append(gate.unflatten(2, (attn.heads, -1)))
        out = self._attention(family, attn, forward, ulysses, text_mask, tensors)
        del tensors  # or q, k and v would still be held in the output projection, and raise peak memory
        return _project_out(family, attn, out, tokens)

    def _only_attends(self, sent: Forward | None) -> bool:
        """Whether `sent` alone decides what a call launches, and the call leaves nothing but its output."""
        if sent is None or self._family is None:
            return False
        return not sent.measure and sent.rule is None and self._watcher is None

    def _own_forward(self, attn: Any, inputs: LayerInputs, sent: Forward | None) -> Forward:
        """From the processor's own settings, and only the grid and the dense steps of an earlier `apply_vsa`."""
        if sent is None:
            self._notices.warn(_BARE)
        mode = resolve_mode(
            self.mode, gated=hasattr(attn, GATES.attribute), indexed=hasattr(attn, INDEXERS.attribute)
        )
        check_tolerance_suits(mode, self.tolerance)
        if sent is not None and (mode == "grouped" or not Tiling(sent.grid).is_flat):
            grid = sent.grid
        elif mode == "grouped":
            refuse_shard(inputs.rotary)
            grid = (inputs.video.shape[1],)
        else:
            grid = self._read_grid(inputs.rotary)
        is_dense_step = sent is not None and len(sent.budgets) == 0
        return Forward(
            grid=grid, tokens=math.prod(grid), budgets=(budget_of(self.sparsity, self.tolerance),) * (self._slot + 1),
            dense_layers=ALL_LAYERS if is_dense_step else 0, mode=mode, backend=self.backend, precision=self.precision,
            measure=sent is not None and sent.measure,
        )  # fmt: skip


def _project_qkv(family: FusedFamily, attn: Any, inputs: LayerInputs, backend: str) -> list[Tensor]:
    """q, k and v as [batch, tokens, heads, head_dim], normalised and rotated, with any text tokens joined."""
    two_streams = getattr(attn, "add_q_proj", None) is not None
    states = inputs.video if two_streams else _join(family, inputs.video, inputs.text)
    q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in _linear_qkv(family, attn, states))

    rotary = None if inputs.rotary is None else _per_head(inputs.rotary, q)
    start = states.shape[1] - inputs.video.shape[1] if family.text == "first" else 0
    rotation = {"start": start, "interleaved": family.interleaved, "backend": backend}
    q = _norm_and_rotate(q, attn.norm_q, rotary, rotation)
    k = _norm_and_rotate(k, attn.norm_k, rotary, rotation)
    if not two_streams:
        return [q, k, v]

    linears = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
    text_q, text_k, text_v = (linear(inputs.text).unflatten(2, (attn.heads, -1)) for linear in linears)
    text_q = _norm_and_rotate(text_q, attn.norm_added_q, None, rotation)
    text_k = _norm_and_rotate(text_k, attn.norm_added_k, None, rotation)
    return [_join(family, q, text_q), _join(family, k, text_k), _join(family, v, text_v)]


def _project_out(family: Family, attn: Any, out: Tensor, video_tokens: int) -> Tensor | tuple[Tensor, Tensor]:
    """What the block expects back: the video tokens, and in joint attention the text tokens too."""
    out = out.flatten(2)
    if family.text is None:
        return _to_out(attn, out)
    if attn.to_add_out is None:
        return split_text(family, _to_out(attn, out), video_tokens)
    video, text = split_text(family, out, video_tokens)
    return _to_out(attn, video), attn.to_add_out(text)


def _linear_qkv(family: FusedFamily, attn: Any, states: Tensor) -> tuple[Tensor, ...]:
    linears = (attn.to_q, attn.to_k, attn.to_v)
    if not (family.fuses_qkv and attn.fused_projections):
        return tuple(linear(states) for linear in linears)
    if any(hasattr(linear, "lora_A") and not linear.merged for linear in linears):
        raise RuntimeError(
            "fuse_qkv_projections() bypasses this model's LoRA: call unfuse_qkv_projections(), "
            "and fuse_lora() before fusing again"
        )
    return attn.to_qkv(states).chunk(3, dim=-1)


def _norm_and_rotate(x: Tensor, norm: Any, rotary: Rotary | None, rotation: dict[str, Any]) -> Tensor:
    if _is_plain_rms_norm(norm):
        if rotary is None:
            return ops.rms_norm(x, norm.weight, eps=norm.eps, backend=rotation["backend"])
        return ops.rms_norm(x, norm.weight, eps=norm.eps, rotary=rotary, **rotation)
    if norm is not None:
        across_heads = norm.weight is not None and norm.weight.shape[0] != x.shape[-1]
        x = (norm(x.flatten(2)).view_as(x) if across_heads else norm(x)).to(x.dtype)
    return x if rotary is None else ops.rope(x, *rotary, **rotation)


def _is_plain_rms_norm(norm: Any) -> bool:
    """An offloaded norm must be called as a module: only then does its weight come to the device."""
    if not isinstance(norm, (nn.RMSNorm, RMSNorm)):
        return False
    return norm.weight is not None and not compat.has_hooks(norm)


def _per_head(rotary: Rotary, q: Tensor) -> Rotary:
    """Tables of [batch, tokens, heads * head_dim] are split like q."""
    cos, sin = (table.unflatten(2, q.shape[2:]) if table.ndim == 3 else table for table in rotary)
    return cos.to(q.device), sin.to(q.device)


def _to_out(attn: Any, x: Tensor) -> Tensor:
    if attn.to_out is None:
        return x
    linear, dropout = attn.to_out
    return dropout(linear(x))


def _join(family: Family, video: Tensor, text: Tensor | None) -> Tensor:
    if text is None:
        return video
    return torch.cat([text, video] if family.text == "first" else [video, text], dim=1)
