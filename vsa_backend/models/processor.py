"""The attention processor: one layer's work, from its projections through attention to its output."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from vsa_backend import ops
from vsa_backend.attention import DENSE_WINS_BELOW, attend
from vsa_backend.config import read_mode, read_sparsity, resolve_mode
from vsa_backend.models import compat
from vsa_backend.models.families import family_of_layer, stock_processor_of
from vsa_backend.models.families.family import Family, FusedFamily, LayerInputs, Rotary
from vsa_backend.models.grid import GridReader, refuse_shard
from vsa_backend.models.ulysses import Ulysses
from vsa_backend.models.watching import LayerView, Watcher
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.indexer import INDEXERS, selector_of
from vsa_backend.ops.backend import check_backend
from vsa_backend.ops.stages import Inputs
from vsa_backend.precision import read_precision
from vsa_backend.selection import DEFAULT_SPARSITY, kept_tiles
from vsa_backend.tiles import Shape, Tiling

_BARE = (
    "VSAAttnProcessor on its own makes every step and layer sparse. Only apply_vsa(pipe) adds the dense "
    "first steps that stock weights need, and loads a checkpoint's gates."
)
_SHORT = (
    "This video has fewer than {:,} tokens, and at that size dense attention is faster "
    "than VSA. Sparsity pays on longer or larger videos."
)


class ForwardSettings(NamedTuple):
    """What one forward runs with. A checkpointed block is recomputed with its own forward's, whatever has changed.

    In a `FusedFamily` it is appended to the rotary tables, the one argument that every block hands on. It is a named
    tuple because FSDP, the offload hooks and torch.compile all pass those on intact.
    """

    grid: Shape
    kept: tuple[int, ...]  # tiles, for each layer; compiled blocks take changing integers, but not floats
    mode: str
    backend: str
    precision: str
    dense_step: bool = False
    baseline: bool = False  # run the stock processor
    # From `Family.segments`. The first is the prompt's, and is left out: compiled blocks would depend on its length.
    segment_tokens: int = 0
    later_segments: tuple[int, ...] | None = None
    sparsities: tuple[
        float, ...
    ] = ()  # in place of `grid` and `kept`, where only a layer sees the video's length

    def appended_to(self, rotary: Rotary | None) -> tuple[Any, ...]:
        return (*(rotary or ()), self)


def _split_off_settings(rotary: Any) -> tuple[Rotary | None, ForwardSettings | None]:
    if isinstance(rotary, tuple) and isinstance(rotary[-1], ForwardSettings):
        return rotary[:-1] or None, rotary[-1]
    return rotary, None


class ShortSequenceWarning(UserWarning):
    """The video has too few tokens for sparse attention to pay."""


class Notices:
    """Gives each warning once, not in every layer and step. Compiled code gives none, as that would break its graph."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        if not torch.compiler.is_compiling() and message not in self._said:
            self._said.add(message)
            warnings.warn(message, category, stacklevel=2)


class VSAAttnProcessor(compat.DiffusersProcessor):
    """Video Sparse Attention for `transformer.set_attn_processor(...)`. It makes every step and layer sparse.

    Cross-attention and text layers that are given this processor behave as stock.

    Args:
        sparsity: the share of key tiles that each query tile drops, at least 0 and below 1.
        mode: "vsa" for weights trained with VSA, "grouped" for stock weights, "pooled", or "auto", which is
            "vsa" where the layer has a gate, "pooled" where it has an indexer, and otherwise "grouped".
        backend: "triton", "torch", or "auto" for Triton wherever its kernels cover the input.
        precision: "int8" attends in eight bits, for inference. None or "native" is the model's dtype.

    Raises:
        ValueError: if a setting is out of range.

    Example:
        >>> pipe.transformer.set_attn_processor(VSAAttnProcessor(sparsity=0.9))
    """

    # apply_vsa writes these: the layer's family, that it follows the transformer's settings, and
    # which entry of `ForwardSettings.kept` is the layer's.
    _family: Any = None
    _patched = False
    _slot = 0

    _watcher: Watcher | None = None  # watch_layers writes this

    def __init__(
        self,
        *,
        sparsity: float = DEFAULT_SPARSITY,
        mode: str = "auto",
        backend: str = "auto",
        precision: str | None = None,
    ) -> None:
        check_backend(backend)
        self.sparsity = read_sparsity(sparsity)
        self.mode = read_mode(mode)
        self.backend = backend
        self.precision = read_precision(precision or "native")
        self._read_grid = GridReader()
        self._notices = Notices()

    def __repr__(self) -> str:
        precision = "" if self.precision == "native" else f", precision={self.precision!r}"
        return f"VSAAttnProcessor(sparsity={self.sparsity}, mode={self.mode!r}, backend={self.backend!r}{precision})"

    def __call__(
        self,
        attn: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,  # diffusers passes it only to a parameter of this name
        *more: Any,  # only from layers that it cannot run, so that these get as far as the error
        **keywords: Any,
    ) -> Any:
        rotary, settings = _split_off_settings(image_rotary_emb)
        inputs = LayerInputs(hidden_states, encoder_hidden_states, attention_mask, rotary)
        family = self._family or family_of_layer(attn, inputs)
        if family is None or more or keywords or (settings is not None and settings.baseline):
            stock = stock_processor_of(attn, inputs) if family is None else family.stock_processor
            return compat.inherit_configuration(stock(), self)(attn, *inputs, *more, **keywords)
        if settings is None or not self._patched:
            settings = self._own_settings(attn, inputs, settings)

        ulysses = self._ulysses(settings)
        _check_tokens(settings.grid, hidden_states.shape[1], ulysses)
        text_tokens = 0 if inputs.text is None else inputs.text.shape[1]
        text_mask = text_mask_of(family, inputs.mask, len(hidden_states), hidden_states.shape[1], text_tokens)
        tensors = _project_qkv(family, attn, inputs, settings.backend)
        if settings.mode == "vsa" and hasattr(attn, GATES.attribute):
            tensors.append(_project_gate(family, attn, inputs))
        out = self._attention_across_ranks(family, attn, settings, ulysses, text_mask, tensors)
        return _project_out(family, attn, out, hidden_states.shape[1])

    def _ulysses(self, settings: ForwardSettings) -> Ulysses | None:
        if (parallel := compat.context_parallel_config(self)) is None:
            return None
        return Ulysses(parallel, math.prod(settings.grid) + settings.segment_tokens)

    def _attention_across_ranks(
        self,
        family: Family,
        attn: nn.Module,
        settings: ForwardSettings,
        ulysses: Ulysses | None,
        text_mask: Tensor | None,
        tensors: list[Tensor],
    ) -> Tensor:
        """`tensors` are q, k, v and any gate. They and the result hold this rank's tokens, with all heads."""
        if ulysses is None:
            return self._attention(family, attn, settings, 0, text_mask, *tensors)
        first_head = ulysses.rank * tensors[0].shape[2] // ulysses.ranks
        whole = [ulysses.gather_tokens(x) for x in tensors]
        return ulysses.gather_heads(self._attention(family, attn, settings, first_head, text_mask, *whole))

    def _own_settings(
        self, attn: nn.Module, inputs: LayerInputs, sent: ForwardSettings | None
    ) -> ForwardSettings:
        """A processor that was set by hand takes only the grid and the dense steps from an earlier `apply_vsa`."""
        if sent is None:
            self._notices.warn(_BARE)
        mode = resolve_mode(
            self.mode, gated=hasattr(attn, GATES.attribute), indexed=hasattr(attn, INDEXERS.attribute)
        )
        if sent is not None and (mode == "grouped" or not Tiling(sent.grid).is_flat):
            grid = sent.grid
        elif mode == "grouped":
            refuse_shard(inputs.rotary)
            grid = (inputs.video.shape[1],)
        else:
            grid = self._read_grid(inputs.rotary)
        kept = kept_tiles(self.sparsity, Tiling(grid).in_mode(mode).video_tiles)
        return ForwardSettings(
            grid, (kept,), mode, self.backend, self.precision, dense_step=sent is not None and sent.dense_step
        )

    def _attention(
        self,
        family: Family,
        attn: nn.Module,
        settings: ForwardSettings,
        first_head: int,
        text_mask: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Over all tokens, and the heads from `first_head` on."""
        mode, tokens, selector = settings.mode, math.prod(settings.grid), selector_of(attn, first_head)
        tiling = Tiling(settings.grid, q.shape[1] - tokens, family.text == "first").in_mode(mode)
        kept = tiling.video_tiles if settings.dense_step else settings.kept[self._slot]
        if kept < tiling.video_tiles and tokens < DENSE_WINS_BELOW[mode]:
            self._notices.warn(_SHORT.format(DENSE_WINS_BELOW[mode]), ShortSequenceWarning)
        inputs = Inputs(
            q=q, k=k, v=v, gate=gate, text_mask=text_mask, grid=() if tiling.is_flat else tiling.grid,
            text_tokens=tiling.text_tokens, text_first=tiling.text_first, mode=mode, top_k=kept,
            int8=settings.precision == "int8", backend=settings.backend,
        )  # fmt: skip
        if self._watcher is not None:  # under autocast, q and k may still be wider than v
            self._watcher(LayerView(attn, inputs._replace(q=q.to(v.dtype), k=k.to(v.dtype)), selector))
        later = None if gate is None else settings.later_segments
        lengths = () if later is None else (tiling.text_tokens - sum(later), *later)
        segments = [length for length in lengths if length > 0]
        return attend(inputs, selector=selector, segments=segments, dense=self._dense)

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return dispatch_attention_fn(q, k, v, attn_mask=mask, backend=compat.attention_backend(self))


def _check_tokens(grid: Shape, tokens: int, ulysses: Ulysses | None) -> None:
    expected = math.prod(grid) if ulysses is None else ulysses.share
    if tokens != expected:
        raise ValueError(
            f"The grid {'x'.join(map(str, grid))} gives this layer {expected} video tokens, but it got "
            f"{tokens}. If the processor was set after enable_parallelism, call apply_vsa(pipe) instead"
        )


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


def _project_gate(family: Family, attn: Any, inputs: LayerInputs) -> Tensor:
    """Shaped like q."""
    return attn.to_gate_compress(_join(family, inputs.video, inputs.text)).unflatten(2, (attn.heads, -1))


def _project_out(family: Family, attn: Any, out: Tensor, video_tokens: int) -> Tensor | tuple[Tensor, Tensor]:
    """What the block expects back: the video tokens, and in joint attention the text tokens too."""
    out = out.flatten(2)
    if family.text is None:
        return _to_out(attn, out)
    if attn.to_add_out is None:
        return _split(family, _to_out(attn, out), video_tokens)
    video, text = _split(family, out, video_tokens)
    return _to_out(attn, video), attn.to_add_out(text)


def text_mask_of(
    family: Family, mask: Tensor | None, batch: int, video_tokens: int, text_tokens: int
) -> Tensor | None:
    """The layer's mask as [batch, text_tokens]. Hiding text keys is all that a mask may do."""
    if mask is None:
        return None
    if family.text is not None and text_tokens > 0 and mask.dtype == torch.bool:
        if mask.shape == (batch, text_tokens):
            return mask
        if mask.shape == (batch, 1, 1, video_tokens + text_tokens):
            video, text = _split(family, mask[:, 0, 0], video_tokens)
            torch._assert_async(video.all(), "VSA cannot honour an attention mask that hides video tokens")
            return text
    raise ValueError(
        f"VSA cannot honour this attention mask ({mask.dtype}, shape {tuple(mask.shape)}) in {family.name}'s "
        "video attention: only a boolean mask over the text keys of joint attention is supported, "
        "not a causal or block mask. Call remove_vsa(pipe) for such a call"
    )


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


def _split(family: Family, joined: Tensor, video_tokens: int) -> tuple[Tensor, Tensor]:
    """(video, text)"""
    if family.text == "first":
        return joined[:, -video_tokens:], joined[:, :-video_tokens]
    return joined[:, :video_tokens], joined[:, video_tokens:]
